# Scriptlets and paths are spelled out, since a Debian host that builds this has no systemd macros.
%global _unitdir /usr/lib/systemd/system
%global _presetdir /usr/lib/systemd/system-preset
%global private /usr/share/migd
%global _buildhost reproducible
%global _binary_payload w6.xzdio
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1
%global __brp_python_bytecompile %{nil}
%global __brp_compress %{nil}
%global __brp_mangle_shebangs %{nil}

Name: migd
Version: %{migd_version}
Release: %{migd_release}
Summary: Keeps NVIDIA GPUs partitioned (MIG) as /etc/migd.conf says
License: Apache-2.0 AND BSD-3-Clause AND MIT AND MPL-2.0 AND PSF-2.0
Group: System Environment/Daemons
Packager: %{migd_maintainer}
BuildArch: noarch
AutoReqProv: no
# The command starts in python3, and hands over to a python3.N if that is too old, as RHEL 9's is.
Requires: /usr/bin/python3
# rpm has no wildcard for N, so the versions are listed. Each PyYAML package requires its own interpreter.
# 3.12 leads because RHEL 9 and 10 both have it. The last choice covers any later system Python.
Requires: (python3.12dist(pyyaml) or python3.10dist(pyyaml) or python3.11dist(pyyaml) or python3.13dist(pyyaml) or python3.14dist(pyyaml) or python3.15dist(pyyaml) or (python3 >= 3.10 and python3dist(pyyaml)))
Requires(posttrans): /usr/bin/find
Requires(preun): /usr/bin/find

%description
migd applies a MIG layout at boot, before anything uses the GPUs, and again at
each edit. It changes only what it must, never ends a job, and puts a GPU back
if a change fails. It reads the files of nvidia-mig-parted.

%prep

%build

%install
cp -a %{_sourcedir}/root/. %{buildroot}
install -Dpm 644 -t %{buildroot}%{_unitdir} %{_sourcedir}/*.service %{_sourcedir}/*.socket
install -Dpm 644 -t %{buildroot}%{_presetdir} %{_sourcedir}/*.preset
install -pm 644 -t %{buildroot}/etc %{buildroot}%{private}/migd.conf
install -Dpm 644 -t %{buildroot}/usr/share/licenses/migd %{_sourcedir}/LICENSE
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions
gzip -9n %{buildroot}/usr/share/man/man?/*

%pre
# The daemon imports modules late, so it must not run while they are replaced.
if [ "$1" != 1 ] && [ -d /run/systemd/system ] && systemctl --quiet is-active migd.service; then
    touch /run/migd/stopped-for-upgrade
    systemctl stop migd.service || :
fi

%post
# For every interpreter that the command may choose among the distribution's.
for python in /usr/bin/python3.[1-9][0-9]; do
    [ ! -x "$python" ] || "$python" -I -m compileall -qf %{private} || :
done
if [ "$1" = 1 ]; then
    # Not `preset`: whoever installs migd wants it at boot. An upgrade leaves the administrator's choice alone.
    systemctl --no-reload --quiet enable migd.service || :
elif [ -d /run/migd ]; then
    # Tells the daemon that its next start is no reason to change a GPU.
    touch /run/migd/upgraded
    # The pool's service of 0.3.0 removes its line as it stops, and the waiters would lose their places.
    ln -f /run/migd/pool-line.json /run/migd/pool-line.json.kept 2>/dev/null || :
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    [ "$1" != 1 ] || systemctl start migd.service || :
    # The pool's socket puts this line there only as it starts, and it stays open through an upgrade.
    if systemctl --quiet is-active migd-pool.socket; then
        install -D -m 644 %{private}/motd /run/motd.d/migd-pool || :
    fi
fi

%preun
if [ "$1" = 0 ]; then
    systemctl --no-reload --quiet disable migd.service || :
    # Not migd-ready.service: that would stop the consumers which require it.
    [ ! -d /run/systemd/system ] || systemctl stop migd.service || :
    # Nothing keeps the devices of named slices true any more, and a later slice would reuse their numbers.
    [ ! -d /run/systemd/system ] || systemctl stop migd-cdi.path 2>/dev/null || :
    # A pool's jobs are in scopes of their own, and run on.
    [ ! -d /run/systemd/system ] || systemctl stop migd-pool.socket migd-pool.service || :
    [ ! -d /run/systemd/system ] || migd pool --give-back || :
    find /run/cdi/migd.json /run/cdi/migd-jobs.json -delete 2>/dev/null || :
    find %{private} -path '*/__pycache__*' -delete || :
    # The daemon's last metrics would raise an alert for ever. The stored state stays: slurmd may include its gres.conf.
    metrics=$(cat /var/lib/migd/metrics-path 2>/dev/null) || :
    case $metrics in /*) rm -f "$metrics" || : ;; esac
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    # For a daemon that has not been stopped, as one that was still starting, or in a downgrade to 0.2.0.
    [ "$1" = 0 ] || systemctl try-restart migd.service || :
    # Its socket stays open meanwhile, and its jobs run on.
    [ "$1" = 0 ] || systemctl try-restart migd-pool.service || :
fi

%posttrans
# rpm does not own the bytecode, so that of a module which an upgrade dropped would keep its folder for ever.
find %{private} -name '*.pyc' | while read -r compiled; do
    name=${compiled##*/}
    [ -e "${compiled%%/__pycache__/*}/${name%%%%.*}.py" ] || find "$compiled" -delete
done
find %{private} -type d -empty -delete || :
# Only now, since the old package's last script would restart it once more.
if [ -e /run/migd/stopped-for-upgrade ]; then
    find /run/migd/stopped-for-upgrade -delete
    systemctl start migd.service || :
fi
# The daemon takes this mark away as it starts. One that is left would hold back a start by hand.
find /run/migd/upgraded -delete 2>/dev/null || :

%files
%license /usr/share/licenses/migd
%doc /usr/share/doc/migd
# missingok keeps an upgrade from bringing back a deleted conf. To the daemon a missing conf means
# "keep the last good layout", and the commented one means "nothing is selected".
%config(noreplace,missingok) /etc/migd.conf
%dir /etc/migd
%dir /etc/migd/config.d
%dir /etc/migd.conf.d
# needrestart is in EPEL, and may or may not be installed.
%dir /etc/needrestart
%dir /etc/needrestart/restart.d
%config(noreplace) /etc/needrestart/restart.d/migd.service
%dir /var/lib/migd
/usr/bin/migd
%{private}
%{_unitdir}/migd*.service
%{_unitdir}/migd-pool.socket
%{_presetdir}/50-migd.preset
/usr/share/man/man5/migd.conf.5*
/usr/share/man/man8/migd.8*
/usr/share/bash-completion/completions/migd
/usr/share/zsh/site-functions/_migd

%changelog
* %{migd_date} %{migd_maintainer} - %{migd_version}-%{migd_release}
- Version %{migd_version}.
