#!/bin/sh
# stage.sh PYTHON DIR: lay out in DIR the files that both packages install, except the units.
set -eu
umask 022
python=$1 root=$2
private=$root/usr/share/migd
docs=$root/usr/share/doc/migd
downloads=build/bundled

if ! cmp -s packaging/bundled.txt $downloads/bundled.txt; then
    rm -rf $downloads
    "$python" -m pip download --quiet --no-deps --require-hashes -r packaging/bundled.txt -d $downloads
    for wheel in "$downloads"/*.whl; do "$python" -m zipfile -e "$wheel" $downloads; done
    tar -x -C $downloads --strip-components=1 --no-same-owner -f "$downloads"/sdnotify-*.tar.gz
    cp packaging/bundled.txt $downloads
fi

mkdir -p "$private/licenses" "$docs" "$root/etc/migd/config.d" "$root/etc/migd.conf.d"
# systemd makes it at the first start, but cannot on an image whose disk is read-only by then.
mkdir -p "$root/var/lib/migd"
cp -r migd hooks $downloads/sdnotify $downloads/pynvml.py $downloads/typing_extensions.py "$private"
# Without their .dist-info folders, which dh_python3 would turn into dependencies.
for module in dacite dbus_next anyio certifi exceptiongroup h11 h2 hpack httpcore httpx hyperframe idna; do
    cp -r "$downloads/$module" "$private"
done
find $downloads -path '*.dist-info/*' -type f -name 'LICENSE*' | while read -r licence; do
    wheel=${licence#"$downloads"/}
    cp "$licence" "$private/licenses/$(echo "${wheel%%-*}" | tr _ -)"
done
cp $downloads/LICENSE.txt "$private/licenses/sdnotify"
sed -n '2,/^#####/s/^# \{0,1\}//p' $downloads/pynvml.py | sed '$d' >"$private/licenses/nvidia-ml-py"
grep -o '^[a-z0-9-]*==[^ ]*' packaging/bundled.txt >"$private/licenses/versions"
cp -r README.md CHANGELOG.md CONTRIBUTING.md docs examples "$docs"
# Not among the docs, which a slim image leaves out: the deb makes /etc/migd.conf from it.
cp packaging/migd.conf "$private"
cp packaging/motd "$private"
PYTHONPATH=$private "$python" packaging/manuals.py "$root/usr/share"

find "$root" \( -name __pycache__ -o -name py.typed \) -prune -exec rm -r {} +
find "$root" -type d -exec chmod 755 {} + -o -type f -exec chmod 644 {} +
# Every mode was just reset, so that no umask shows in a package. The ready-made hooks are programs.
find hooks -type f -perm -u+x -exec sh -c 'chmod 755 "$1/$2"' sh "$private" {} \;
install -D packaging/migd "$root/usr/bin/migd"
install -D packaging/needrestart.sh "$root/etc/needrestart/restart.d/migd.service"
