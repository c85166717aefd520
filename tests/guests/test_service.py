"""What the unit and the packaged command need from the host, and what the sandbox allows a hook."""

import json
import re
import shutil
import subprocess

import pytest

from tests.guests.gpu_node import REPOSITORY, build
from tests.support.waiting import eventually

# The guest has one Python. Its copies play other installs, each told apart by the name that it is run under.
DISGUISES = """import sys
if sys.executable == "/usr/bin/python3":
    sys.version_info = (3, 9, 0, "final", 0)
if sys.executable in ("/usr/bin/python3.11", "/usr/bin/python3.14"):
    sys.modules["yaml"] = None
"""
AS_NOBODY = {
    "setpriv": ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "/usr/bin/site-hook"],
    "runuser": ["runuser", "-u", "nobody", "--", "/usr/bin/site-hook"],
    "su": ["su", "-s", "/bin/sh", "--session-command", "/usr/bin/site-hook", "nobody"],
}


def test_reload_needs_no_kill_program(node):
    node.sh("migd apply -c all-1g.5gb; rm /bin/kill; systemctl reload migd")
    eventually(lambda: node.slices() == 8)  # a reload ends a manual apply


@pytest.mark.parametrize("cdi_order", ["", "After=multi-user.target"], ids=["unordered", "after-multi-user"])
def test_cdi_refresh_and_cuda_dcgm_start_after_the_layout_with_no_cycle(node, cdi_order):
    node.unit("nvidia-cdi-refresh", "Type=oneshot\nExecStart=/bin/true", cdi_order)
    node.idler("cuda-dcgm")
    node.idler("docker")
    # A slow run, so that a unit which is not ordered after it sees no slices.
    node.write("/etc/migd/hooks.yaml", "hooks: {pre-apply-config: [{command: sleep, args: [2]}]}")
    node.reboot()
    eventually(lambda: node.starts("nvidia-cdi-refresh"))
    assert [set(node.starts(name)) for name in ("nvidia-cdi-refresh", "cuda-dcgm", "docker")] == [{8}] * 3
    assert "ordering cycle" not in node.journal()
    verified = node.run("systemd-analyze verify --man=no multi-user.target migd.service")
    assert "cycle" not in verified.stdout + verified.stderr


def test_the_manual_gives_the_sandboxs_score(node):
    score = re.search(r"exposure level for migd.service: ([0-9.]+)", node.sh("systemd-analyze security migd"))[1]
    assert f"scores {score}" in " ".join((REPOSITORY / "docs/guides/install.md").read_text().split())


def use_hook(node, command, script):
    node.write("/usr/bin/site-hook", f"#!/bin/sh\n{script}\n", 0o755)
    hook = {"command": command[0], "args": command[1:]}
    node.write("/etc/migd/hooks.yaml", json.dumps({"hooks": {"pre-apply-config": [hook]}}))


def widen_as_the_manual_says(node):
    section = (REPOSITORY / "docs/guides/install.md").read_text().partition("## The sandbox")[2]
    drop_in = next(block for block in re.findall(r"(?s)```ini\n(.*?)```", section) if "CAP_SETUID" in block)
    node.write("/etc/systemd/system/migd.service.d/wider.conf", drop_in)
    node.sh("systemctl daemon-reload; systemctl restart migd")


@pytest.mark.parametrize("tool", AS_NOBODY)
def test_a_hook_changes_user_only_once_the_sandbox_is_widened(node, tool):
    # GPU nodes often give their users higher limits than a service has, and PAM applies them for runuser and su.
    node.write("/etc/systemd/system/migd.service.d/limit.conf", "[Service]\nLimitNOFILE=1024\n")
    node.write("/etc/security/limits.d/site.conf", "* - nofile 2048\n")
    use_hook(node, AS_NOBODY[tool], 'echo "I am $(id -un)"')
    node.select("all-1g.5gb")
    node.says("failed with status")
    assert node.slices() == 8
    widen_as_the_manual_says(node)
    node.says("all-1g.5gb: in place")
    assert "I am nobody" in node.log()


@pytest.mark.parametrize("tool", AS_NOBODY)
def test_a_hook_that_changed_user_is_ended_at_its_deadline(node, tool):
    widen_as_the_manual_says(node)
    use_hook(node, AS_NOBODY[tool], "exec sleep 600")
    node.select("all-1g.5gb", "MIGD_HOOK_TIMEOUT=2")
    hook = eventually(lambda: node.ask("pgrep -u nobody -x sleep"))
    node.says("timed out after 2 s")
    eventually(lambda: not node.path(f"/proc/{hook}").exists(), 5)


def test_the_command_takes_any_newer_python_that_has_pyyaml(node):
    def daemon_runs_on():
        node.sh("systemctl restart migd")
        node.says("all-balanced: in place")
        return node.sh(f"tr '\\0' '\\n' </proc/{node.show('migd', 'MainPID')}/cmdline").split()[0]

    for name in ("bin/python3.10", "bin/python3.13", "bin/python3.14"):
        node.sh(f"cp /usr/bin/python3.11 /usr/{name}")
    node.sh("ln -s /nowhere /usr/bin/python3.15; ln -s /bin/true /usr/bin/python3.16-config")
    assert daemon_runs_on() == "/usr/bin/python3"

    node.write("/usr/lib/python3/dist-packages/disguises.py", DISGUISES)
    node.write("/usr/lib/python3/dist-packages/disguises.pth", "import disguises\n")
    assert daemon_runs_on() == "/usr/bin/python3.13"
    node.sh("rm /usr/bin/python3.13")
    assert daemon_runs_on() == "/usr/bin/python3.10"
    node.sh("mv /usr/bin/python3.10 /usr/local/bin")
    assert daemon_runs_on() == "/usr/local/bin/python3.10"
    node.sh("rm /usr/local/bin/python3.10")
    refused = node.run("migd status")
    assert (refused.returncode, "needs Python 3.10 or later with PyYAML" in refused.stderr) == (1, True)


def test_the_rpm_is_content_with_any_python_from_3_10_that_has_pyyaml(machines, tmp_path):
    """A package that only provides names plays each distribution."""
    rhel9 = "python3 = 3.9.18, python3dist(pyyaml), python3.9dist(pyyaml)"
    systems = {
        rhel9: False,
        f"{rhel9}, python3.11dist(pyyaml)": True,
        f"{rhel9}, python3.12dist(pyyaml)": True,
        "python3 = 3.12.9": False,
        "python3 = 3.20.0, python3dist(pyyaml)": True,
    }
    node = machines(bare=True)
    shutil.copy(build("rpm", tmp_path), node.path("/root/migd.rpm"))
    accepted = {}
    for provided in systems:
        head = "Name: system\nVersion: 1\nRelease: 1\nSummary: -\nLicense: MIT\nBuildArch: noarch\n"
        provides = f"Provides: /bin/sh, /usr/bin/find, /usr/bin/python3, {provided}\n"
        (tmp_path / "system.spec").write_text(f"{head}{provides}%description\n%files\n")
        rpmbuild = ["rpmbuild", "-bb", "--quiet", "--define", f"_topdir {tmp_path}", tmp_path / "system.spec"]
        subprocess.run(rpmbuild, check=True)
        shutil.copy(tmp_path / "RPMS/noarch/system-1-1.noarch.rpm", node.path("/root/system.rpm"))
        accepted[provided] = node.run("rpm -i --test /root/system.rpm /root/migd.rpm").returncode == 0
    assert accepted == systems


SELECTING = "MIGD_SELECTED_CONFIG=all-1g.5gb"
DROP_IN = "/etc/systemd/system/migd.service.d/site.conf"


@pytest.mark.parametrize("place", [DROP_IN, "/etc/default/migd", "systemctl show-environment"])
def test_a_selection_in_the_units_environment_counts_while_the_daemon_is_down(node, place):
    node.sh("systemctl stop migd")
    if place == DROP_IN:
        node.write(DROP_IN, f"[Service]\nEnvironment={SELECTING}\n")
    elif place.startswith("/"):
        node.write(DROP_IN, f"[Service]\nEnvironmentFile=-{place}\n")
        node.write(place, f"# The site's own\n{SELECTING}\n")
    else:
        node.sh(f"systemctl set-environment {SELECTING}")
    node.sh("systemctl daemon-reload")
    assert node.run("migd status --ready").returncode == 1
    refused = node.run("migd switch all-2g")
    assert refused.returncode == 2
    assert place in refused.stderr
    node.sh("systemctl start migd")
    assert node.slices() == 14
    assert place in " ".join(node.sh("migd status").split())


@pytest.mark.parametrize("file", ["/etc/migd.conf", "/etc/migd.conf.d/site.conf", "/etc/migd.conf.d"])
def test_a_conf_that_the_sandbox_hides_is_not_well(node, file):
    node.write("/home/ops/site.conf", "MIGD_SELECTED_CONFIG=all-balanced\n")
    target = "/home/ops/site.conf" if file.endswith(".conf") else "/home/ops"
    node.sh(f"rm -rf {file}; mkdir -p $(dirname {file}); ln -s {target} {file}")
    for command in ("status", "switch all-balanced"):
        result = node.run(f"migd {command}")
        assert result.returncode != 0
        assert "sandbox hides /home/ops/site.conf" in " ".join((result.stdout + result.stderr).split())


def test_metrics_that_the_daemon_cannot_write_are_not_left_for_it_to_outdate(node):
    file = "/var/lib/prometheus/node-exporter/migd.prom"
    node.write(file, "migd_layout_in_place 1\n")
    node.select("all-balanced", f"MIGD_METRICS_FILE={file}")
    assert "systemctl restart migd" in node.run("migd switch all-1g").stderr
    assert not node.path(file).exists()
    assert node.run("migd doctor").returncode == 1
    node.sh("systemctl restart migd")
    assert "migd_layout_in_place 1" in node.path(file).read_text()


def test_a_commands_change_shows_in_the_daemons_journal(node):
    node.sh("SUDO_USER=ada migd switch all-1g.5gb")
    eventually(lambda: re.search(r"ada \(migd switch\) changed GPUs .* to all-1g.5gb", node.log()))
