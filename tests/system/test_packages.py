"""The deb and the rpm, through their whole life."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from gpu_node import REPOSITORY, build

# Debian has no rpm database to satisfy the rpm's dependencies, so those stay untested.
VERBS = {
    "deb": {"install": "dpkg -i", "upgrade": "dpkg -i", "remove": "dpkg -r migd", "purge": "dpkg -P migd"},
    "rpm": {
        "install": "rpm -i --nodeps",
        "upgrade": "rpm -U --nodeps",
        "remove": "rpm -e migd",
        "purge": "rm /etc/migd.conf.rpmsave; rm -r /etc/migd",  # rpm keeps what the administrator wrote
    },
}


@pytest.mark.parametrize("kind", VERBS)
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

    entry = "{devices: all, mig-enabled: true, mig-devices: {2g: 3}, names: {chat%i: 2g}}"
    node.write("/etc/migd/config.yaml", f"mig-configs: {{mine: [{entry}]}}")
    node.sh("sed -i 's/^#MIGD_SELECTED_CONFIG=/MIGD_SELECTED_CONFIG=mine/' /etc/migd.conf")
    node.says("mine: in place")
    node.reboot()
    assert node.starts("kubelet") == [6]

    node.holder("nvidia-dcgm")
    node.idler("gated", "Requires=migd-ready.service\nAfter=migd-ready.service")
    cards = node.sim()["cards"]
    cards[0]["instances"].pop()  # drift, which an upgrade must not take as its business
    node.set_cards(cards)
    kept = "cat /etc/migd.conf /etc/migd/config.yaml /var/lib/migd/last-good.json /run/starts"
    before, daemon, gate = node.sh(kept), node.show("migd", "MainPID"), node.show("migd-ready", "InvocationID")
    node.sh(f"{verbs['upgrade']} /root/2.{kind}")
    assert (node.sh(kept), node.slices(), node.active("migd")) == (before, 5, True)
    assert (node.show("migd", "MainPID") != daemon, node.show("migd-ready", "InvocationID")) == (True, gate)
    node.sh("migd apply")

    assert (node.sh("ls /run/cdi"), node.active("migd-cdi.path")) == ("migd.json", True)
    node.sh(verbs["remove"])
    assert (node.sh("ls /run/cdi"), node.active("migd-cdi.path")) == ("", False)
    assert (node.active("migd"), node.active("gated", "kubelet"), node.slices()) == (False, True, 6)
    node.sh(verbs["purge"])
    foreign = "! -path /etc/systemd/system/migd.service.d ! -path '*/fake-gpus/*' ! -path '/run/systemd/*'"
    assert node.sh(f"find /etc /usr /var /run -xdev -name '*migd*' {foreign}") == ""


@pytest.mark.parametrize("kind", VERBS)
def test_it_installs_in_a_chroot_with_no_systemd_or_driver(machines, tmp_path, kind):
    node = machines(bare=True)
    shutil.copy(build(kind, tmp_path), node.path(f"/root/migd.{kind}"))
    inside = f"{VERBS[kind]['install']} /root/migd.{kind}; migd --version; systemctl is-enabled migd"
    assert node.sh(f"mount --bind / /mnt; mount --bind /dev /mnt/dev; chroot /mnt sh -ec '{inside}'").endswith(
        "enabled"
    )
    assert not node.active("migd")


@pytest.mark.parametrize("kind", VERBS)
def test_two_builds_are_identical_and_pass_the_linter(tmp_path, kind):
    first, second = (build(kind, tmp_path / name) for name in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()
    linters = {
        "deb": ["lintian", "--allow-root", "--fail-on", "error,warning"],
        "rpm": ["rpmlint", "--strict", "-c", REPOSITORY / "packaging/rpm/rpmlint.toml"],
    }
    subprocess.run([*linters[kind], first], check=True)


@pytest.mark.parametrize("kind", VERBS)
def test_the_ready_made_hooks_are_installed_with_their_executable_bits(machines, tmp_path, kind):
    node = machines(bare=True)
    shutil.copy(build(kind, tmp_path), node.path(f"/root/migd.{kind}"))
    node.sh(f"{VERBS[kind]['install']} /root/migd.{kind}")
    sources = [path for path in (REPOSITORY / "hooks").iterdir() if path.is_file()]
    wanted = {f"{path.name} {755 if path.stat().st_mode & 0o100 else 644} root" for path in sources}
    assert set(node.sh("find /usr/share/migd/hooks -maxdepth 1 -type f -printf '%f %m %u\\n'").split("\n")) == wanted


def test_contents_and_completion(deb, tmp_path):
    subprocess.run(["dpkg-deb", "-x", deb, tmp_path], check=True)
    share = tmp_path / "usr/share"
    assert not [path for path in tmp_path.rglob("*nvidia*") if "licenses" not in path.parts]
    assert "Redistribution and use" in (share / "migd/licenses/nvidia-ml-py").read_text()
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


def test_the_packages_suit_every_architecture_and_the_oldest_python(deb, tmp_path):
    fields = subprocess.check_output(["dpkg-deb", "--field", deb, "Architecture", "Depends"], text=True)
    assert set(re.findall(r"python3[\w-]*|Architecture: \w+", fields)) == {
        "Architecture: all",
        "python3",
        "python3-yaml",
    }
    assert build("rpm", tmp_path).name.endswith(".noarch.rpm")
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
