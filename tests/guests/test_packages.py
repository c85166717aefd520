"""The deb and the rpm, through their whole life."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.guests.gpu_node import REPOSITORY, build
from tests.guests.releases import SOURCES
from tests.support.waiting import eventually

# Debian has no rpm database to satisfy the rpm's dependencies, so those stay untested.
VERBS = {
    "deb": {"install": "dpkg -i", "upgrade": "dpkg -i", "remove": "dpkg -r migd", "purge": "dpkg -P migd"},
    "rpm": {
        "install": "rpm -i --nodeps",
        "upgrade": "rpm -U --nodeps",
        "remove": "rpm -e migd",
        "purge": "rm -r /etc/migd* /var/lib/migd /run/migd",  # rpm has no such verb
    },
}
NAMED = "mig-configs: {mine: [{devices: all, mig-enabled: true, mig-devices: {2g: 3}, names: {chat%i: 2g}}]}"
NEEDRESTART = """needrestart
    libintl-perl libmodule-find-perl libproc-processtable-perl libsort-naturally-perl libterm-readkey-perl"""


@pytest.fixture(scope="session")
def packages(deb, tmp_path_factory):
    return {"deb": deb, "rpm": build("rpm", tmp_path_factory.mktemp("rpm"))}


@pytest.fixture(params=VERBS)
def kind(request):
    return request.param


@pytest.fixture
def bare(machines, packages, kind):
    """A guest without migd, which has the package as /root/migd.KIND."""
    node = machines(bare=True)
    shutil.copy(packages[kind], node.path(f"/root/migd.{kind}"))
    return node


def install(node, kind):
    node.sh(f"{VERBS[kind]['install']} /root/migd.{kind}")


def take_a_slice_away(node):
    cards = node.sim()["cards"]
    cards[0]["instances"].pop()
    node.set_cards(cards)


def test_life_of_the_package(machines, tmp_path, kind):
    node, verbs = machines(bare=True), VERBS[kind]
    for release in (1, 2):
        shutil.copy(build(kind, tmp_path, release), node.path(f"/root/{release}.{kind}"))
    node.idler("kubelet")

    node.sh(f"{verbs['install']} /root/1.{kind}")
    assert node.sh("systemctl is-enabled migd migd-ready").split() == ["enabled"] * 2
    assert (node.active("migd"), node.sim()["changes"]) == (True, [])
    node.write("/root/shadow/pynvml.py", "raise SystemExit('shadowed')")
    node.write("/root/shadow/yaml.py", "raise SystemExit('shadowed')")
    assert "all-balanced" in node.sh("cd /root/shadow; PYTHONPATH=. PYTHONUSERBASE=. migd plan -c all-balanced")

    node.write("/etc/migd/config.yaml", NAMED)
    node.sh("sed -i 's/^#MIGD_SELECTED_CONFIG=/MIGD_SELECTED_CONFIG=mine/' /etc/migd.conf")
    node.says("mine: in place")
    node.reboot()
    assert node.starts("kubelet") == [6]

    node.holder("nvidia-dcgm")
    node.idler("gated", "Requires=migd-ready.service\nAfter=migd-ready.service")
    take_a_slice_away(node)  # drift, which an upgrade must not take as its business
    kept = "cat /etc/migd.conf /etc/migd/config.yaml /var/lib/migd/last-good.json /run/starts"
    before, daemon, gate = node.sh(kept), node.show("migd", "MainPID"), node.show("migd-ready", "InvocationID")
    node.sh(f"{verbs['upgrade']} /root/2.{kind}")
    assert (node.sh(kept), node.slices(), node.active("migd")) == (before, 5, True)
    assert (node.show("migd", "MainPID") != daemon, node.show("migd-ready", "InvocationID")) == (True, gate)
    node.sh("migd apply")

    assert (node.sh("ls /run/cdi"), node.active("migd-cdi.path")) == ("migd.json", True)
    node.sh("echo '# ours' >/etc/migd.conf.d/site.conf")
    node.sh(verbs["remove"])
    assert node.path("/etc/migd.conf.d/site.conf").exists()
    assert node.path("/var/lib/migd/last-good.json").exists()
    assert (node.sh("ls /run/cdi"), node.active("migd-cdi.path")) == ("", False)
    assert (node.active("migd"), node.active("gated", "kubelet"), node.slices()) == (False, True, 6)
    node.sh(verbs["purge"])
    foreign = "! -path /etc/systemd/system/migd.service.d ! -path '*/fake-gpus/*' ! -path '/run/systemd/*'"
    assert node.sh(f"find /etc /usr /var /run -xdev -name '*migd*' {foreign}") == ""


def test_an_image_that_was_built_in_a_chroot_gets_its_layout_on_a_read_only_disk(bare, kind):
    inside = f"{VERBS[kind]['install']} /root/migd.{kind}; migd --version; systemctl is-enabled migd"
    said = bare.sh(f"mount --bind / /mnt; mount --bind /dev /mnt/dev; chroot /mnt sh -ec '{inside}'")
    assert said.endswith("enabled")
    assert not bare.active("migd")

    bare.select("all-balanced")
    bare.write("/etc/fstab", "/var/lib /var/lib none bind,ro\ntmpfs /var/lib/fake-gpus tmpfs mode=755\n")
    bare.reboot()
    assert bare.run("touch /var/lib/migd/probe").returncode
    assert bare.slices() == 8
    assert bare.active("migd", "migd-ready")


def test_a_reinstall_brings_the_container_devices_back(bare, kind):
    bare.write("/etc/migd/config.yaml", NAMED)
    bare.write("/etc/migd.conf.d/site.conf", "MIGD_SELECTED_CONFIG=mine\n")
    install(bare, kind)
    bare.says("mine: in place")
    spec, changes = bare.sh("cat /run/cdi/migd.json"), bare.sim()["changes"]
    bare.sh(VERBS[kind]["remove"])
    install(bare, kind)
    eventually(lambda: bare.active("migd-cdi.path"))
    assert bare.sh("cat /run/cdi/migd.json") == spec
    assert bare.sim()["changes"] == changes


@pytest.mark.parametrize("form", ["file", "link"])
def test_a_removal_takes_the_metrics_file_along_and_nothing_else(bare, kind, form):
    bare.sh("mkdir '/run/text files'; echo kept >'/run/text files/other.prom'")
    bare.select("all-balanced", "MIGD_METRICS_FILE='/run/text files/migd.prom'")
    install(bare, kind)
    eventually(bare.path("/run/text files/migd.prom").exists)
    if form == "link":
        bare.sh("systemctl stop migd; ln -sf other.prom '/run/text files/migd.prom'")
    bare.sh(VERBS[kind]["remove"])
    assert bare.sh("cd '/run/text files'; ls; cat other.prom").split() == ["other.prom", "kept"]


def test_needrestart_restarts_the_daemon_and_repairs_no_drift(bare, kind, tmp_path):
    subprocess.run(["apt-get", "download", "-qq", *NEEDRESTART.split()], cwd=tmp_path, check=True)
    for package in tmp_path.glob("*.deb"):
        shutil.copy(package, bare.path("/root/part.deb"))
        bare.sh("dpkg-deb -x /root/part.deb /")
    bare.write("/etc/needrestart/conf.d/only.conf", "$nrconf{override_rc} = {qr(^(?!migd)) => 0};\n")
    bare.select("all-balanced")
    install(bare, kind)
    bare.says("all-balanced: in place")
    take_a_slice_away(bare)
    daemon = bare.show("migd", "MainPID")

    bare.sh("cd /usr/lib/*-linux-gnu; cp -p libc.so.6 new; mv new libc.so.6; needrestart -l -r a")
    assert bare.show("migd", "MainPID") not in (daemon, "0")
    assert bare.slices() == 7

    # It may come to a daemon that has been stopped since. A start by hand still applies the selection.
    bare.sh("systemctl stop migd; /etc/needrestart/restart.d/migd.service")
    assert not bare.active("migd")
    bare.sh("systemctl start migd")
    assert bare.slices() == 8


def test_debhelper_writes_nothing_about_the_gate(deb, tmp_path):
    """Up to 13.6 it stops at removal a unit that it was told never to start, and so all that requires that unit."""
    subprocess.run(["dpkg-deb", "--control", deb, tmp_path], check=True)
    scripts = "".join(path.read_text() for path in tmp_path.glob("p*"))
    written = "".join(re.findall(r"(?s)# Automatically added by dh_installsystemd.*?# End automatically", scripts))
    assert set(re.findall(r"migd[\w@-]*\.\w+", written)) == {"migd.service"}


def test_make_passes_over_a_python_that_is_too_old_and_builds_with_pip_alone(tmp_path):
    subprocess.run(["cp", "-a", "Makefile", "pyproject.toml", *SOURCES, tmp_path], cwd=REPOSITORY, check=True)
    old = tmp_path / "old/bin"
    subprocess.run(["micromamba", "create", "-qy", "-p", old.parent, "-c", "conda-forge", "python=3.9"], check=True)

    def make(*words):
        environment = {"PATH": f"{old}:/usr/bin:/bin", "MAKEFLAGS": "--no-print-directory"}
        return subprocess.run(["make", *words], cwd=tmp_path, env=os.environ | environment, capture_output=True)

    for target in ("deb", "rpm", "demo", "test"):
        refused = make(target, "PYTHON=python3")
        assert refused.returncode
        assert refused.stderr.count(b"\n") == 1
        assert b"install python3-venv" in refused.stderr
    assert make("rpm").returncode == 0
    assert list(tmp_path.glob("dist/*.rpm"))
    assert {path.name.split("-")[0] for path in tmp_path.glob("**/venv/**/*.dist-info")} <= {"pip", "setuptools"}
    assert not (tmp_path / ".venv").exists()


def test_two_builds_are_identical_and_pass_the_linter(tmp_path, kind):
    first, second = (build(kind, tmp_path / name) for name in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()
    linters = {
        "deb": ["lintian", "--allow-root", "--fail-on", "error,warning"],
        "rpm": ["rpmlint", "--strict", "-c", REPOSITORY / "packaging/rpm/rpmlint.toml"],
    }
    subprocess.run([*linters[kind], first], check=True)


def test_the_ready_made_hooks_are_installed_with_their_executable_bits(bare, kind):
    install(bare, kind)
    sources = [path for path in (REPOSITORY / "hooks").iterdir() if path.is_file()]
    wanted = {f"{path.name} {755 if path.stat().st_mode & 0o100 else 644} root" for path in sources}
    assert set(bare.sh("find /usr/share/migd/hooks -maxdepth 1 -type f -printf '%f %m %u\\n'").split("\n")) == wanted


def test_contents_and_completion(deb, tmp_path):
    subprocess.run(["dpkg-deb", "-x", deb, tmp_path], check=True)
    share = tmp_path / "usr/share"
    assert not [path for path in tmp_path.rglob("*nvidia*") if "licenses" not in path.parts]
    assert "Redistribution and use" in (share / "migd/licenses/nvidia-ml-py").read_text()
    assert "### Upgrade steps" in (share / "doc/migd/CHANGELOG.md").read_text()
    pages = [page.relative_to(REPOSITORY) for page in REPOSITORY.glob("docs/**/*.md")]
    assert [page for page in pages if not (share / "doc/migd" / page).exists()] == []
    for page, word in (("man8/migd.8.gz", "--driverless"), ("man5/migd.conf.5.gz", "MIGD_DRIVER_TIMEOUT")):
        shown = subprocess.run(["man", "--warnings", "-l", share / "man" / page], capture_output=True, text=True)
        assert (word in shown.stdout, shown.stderr) == (True, "")

    migd = f'migd() {{ XDG_STATE_HOME={tmp_path} {sys.executable} -m migd --simulate a30 "$@"; }}'
    bash = f"{migd}; . {share}/bash-completion/completions/migd; COMP_WORDS=(migd switch all-2); COMP_CWORD=2; _migd"
    offered = subprocess.check_output(["bash", "-c", f'{bash}; echo "${{COMPREPLY[@]}}"'], text=True)
    assert offered.split() == ["all-2g.12gb", "all-2g.12gb.me"]

    setup = f"{migd}; fpath=({share}/zsh/vendor-completions $fpath); autoload compinit; compinit -uD"
    (tmp_path / ".zshrc").write_text(setup)
    keys = "zpty -w z $'migd switch all-bal\\t--json'; zpty -r z seen '*in-place*'; print -r -- $seen"
    script = f"zmodload zsh/zpty; zpty z ZDOTDIR={tmp_path} zsh -di; {keys}"
    assert '"label": "all-balanced"' in subprocess.check_output(["zsh", "-fc", script], text=True, timeout=60)


def test_the_packages_suit_every_architecture_and_the_oldest_python(deb, packages, tmp_path):
    fields = subprocess.check_output(["dpkg-deb", "--field", deb, "Architecture", "Depends"], text=True)
    assert set(re.findall(r"python3[\w-]*|Architecture: \w+", fields)) == {
        "Architecture: all",
        "python3",
        "python3-yaml",
    }
    assert packages["rpm"].name.endswith(".noarch.rpm")
    subprocess.run(["dpkg-deb", "-x", deb, tmp_path / "root"], check=True)
    assert not list((tmp_path / "root").rglob("*.so"))

    oldest = tmp_path / "python"
    subprocess.run(
        ["micromamba", "create", "-qy", "-p", oldest, "-c", "conda-forge", "python=3.10", "pyyaml"], check=True
    )
    python, private = oldest / "bin/python", tmp_path / "root/usr/share/migd"
    subprocess.run([python, "-m", "compileall", "-q", private], check=True)
    # httpx imports its transport only when a client is made.
    script = "import migd.daemon.cluster, h2.connection, httpx, anyio; httpx.Client(); print(httpx.__file__)"
    assert subprocess.check_output([python, "-Esc", script], cwd=private, text=True).startswith(str(private))


def test_a_wheel_runs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "-q", f"git+file://{REPOSITORY}"], check=True)
    command = [tmp_path / "venv/bin/migd", "--simulate", "h200", "switch", "all-balanced", "--json"]
    assert json.loads(subprocess.check_output(command, cwd=tmp_path, env={"XDG_STATE_HOME": tmp_path}))["created"] == 4
