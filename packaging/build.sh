#!/bin/sh
# build.sh deb|rpm PYTHON: build a package into dist/. The same commit gives the same bytes.
set -eu
umask 022
kind=$1 python=$2
version=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' migd/__init__.py)
release=${RELEASE:-1}
maintainer=${MAINTAINER:-The migd project <migd@example.invalid>}
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || stat -c %Y migd/__init__.py)}
export SOURCE_DATE_EPOCH LC_ALL=C.UTF-8 TZ=UTC
work=$PWD/build/$kind
source=$work/migd-$version
dist=${DIST:-$PWD/dist}

rm -rf "$work"
mkdir -p "$source" "$dist"
sh packaging/stage.sh "$python" "$source/root"
install -m 644 LICENSE systemd/* "$source"

case $kind in
deb)
    cp -r packaging/deb "$source/debian"
    cp systemd/migd.service "$source/debian"
    sed -i "s|@MAINTAINER@|$maintainer|" "$source/debian/control"
    printf 'migd (%s) unstable; urgency=medium\n\n  * Version %s.\n\n -- %s  %s\n' \
        "$version-$release" "$version" "$maintainer" "$(date -Rd "@$SOURCE_DATE_EPOCH")" >"$source/debian/changelog"
    find "$source" -exec touch -d "@$SOURCE_DATE_EPOCH" {} +
    (cd "$source" && PATH=/usr/bin:/bin dpkg-buildpackage --build=binary --no-sign)
    cp "$work"/*.deb "$dist"
    ;;
rpm)
    cp packaging/rpm/*.preset "$source"
    find "$source" -exec touch -d "@$SOURCE_DATE_EPOCH" {} +
    rpmbuild -bb --quiet packaging/rpm/migd.spec \
        --define "_topdir $work" --define "_sourcedir $source" --define "migd_version $version" \
        --define "migd_release $release" --define "migd_maintainer $maintainer" \
        --define "migd_date $(date -d "@$SOURCE_DATE_EPOCH" '+%a %b %d %Y')"
    cp "$work"/RPMS/noarch/*.rpm "$dist"
    ;;
esac
