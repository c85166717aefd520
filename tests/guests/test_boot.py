"""The boot, on real systemd."""

import json
import re
import shutil
import subprocess

from tests.support.waiting import eventually

GATED = "Requires=migd-ready.service\nAfter=migd-ready.service"


def test_consumers_see_the_slices_at_their_start_and_a_reboot_brings_them_back(node):
    node.idler("kubelet")
    node.holder("nvidia-dcgm")
    node.idler("needs-dcgm", "Requires=nvidia-dcgm.service\nAfter=nvidia-dcgm.service")
    node.settle("all-1g.5gb")
    eventually(lambda: node.active("nvidia-dcgm", "needs-dcgm"))
    assert (node.starts("nvidia-dcgm"), node.starts("kubelet")) == ([8, 14], [8])
    order = [[each["start"] for each in card["instances"]] for card in node.sim()["cards"]]

    node.reboot()
    assert [node.starts(name) for name in ("kubelet", "nvidia-dcgm", "needs-dcgm")] == [[14]] * 3
    assert [[each["start"] for each in card["instances"]] for card in node.sim()["cards"]] == order
    assert order[0][:2] == [2, 3]  # those that were kept come first
    assert node.ask("systemctl is-system-running") == "running"
    assert node.active("migd-ready")


def test_persistenced_is_stopped_at_boot_only_if_it_has_made_a_reset_fail(machines):
    node = machines()
    node.holder("nvidia-persistenced")
    node.idler("kubelet")
    node.sh("systemctl stop migd")
    node.select("all-balanced")
    node.reboot()
    assert (node.starts("nvidia-persistenced"), node.starts("kubelet")) == ([0, 8], [8])
    node.reboot()
    assert node.starts("nvidia-persistenced") == [0]


def test_a_broken_conf_at_boot_brings_the_last_good_layout(node):
    node.idler("gated", GATED)
    node.write("/etc/migd.conf", "MIGD_SELECTED_CONFG=all-1g.5gb\n")
    node.reboot()
    status = node.run("migd status")
    assert (node.starts("gated"), status.returncode) == ([8], 1)
    assert "did you mean 'MIGD_SELECTED_CONFIG'" in " ".join(status.stdout.split())
    assert "unknown setting" in node.journal("-p err -u migd")


def test_a_failure_fails_the_gate_but_not_the_boot_and_the_gate_recovers(node):
    node.idler("gated", GATED)
    node.idler("kubelet")
    node.fault("NO_PERMISSION", times=1000)
    node.reboot()
    assert "migd-ready.service" in node.sh("systemctl --failed")
    assert (node.active("migd", "kubelet"), node.starts("gated")) == (True, [])
    node.fault("NO_PERMISSION", times=0)
    eventually(lambda: node.active("migd-ready"), 60)
    node.sh("systemctl start gated; systemctl restart migd")
    assert node.starts("gated") == [8]


def test_a_power_cut_in_a_change_and_a_late_driver_do_not_deadlock_the_boot(node):
    node.holder("nvidia-dcgm")
    node.idler("kubelet")
    node.fault("hang", skip=3)
    node.select("all-1g.5gb")
    eventually(node.struck)
    node.fault("DRIVER_NOT_LOADED", on="init", times=4)
    node.power_off()
    node.boot()
    assert (node.starts("kubelet"), node.starts("nvidia-dcgm")) == ([14], [14])


def test_a_hung_driver_does_not_hold_the_boot(node):
    node.idler("kubelet")
    node.settle("all-balanced", "MIGD_DRIVER_TIMEOUT=2")
    node.fault("hang", on="init", times=1000)
    node.reboot()
    assert node.active("migd", "kubelet")
    assert "did not answer" in node.log()


def test_the_watchdog_is_fed_during_a_long_pass(node):
    node.write("/etc/systemd/system/migd.service.d/fast.conf", "[Service]\nWatchdogSec=8\n")
    node.write("/etc/migd/hooks.yaml", "hooks: {pre-apply-config: [{command: sleep, args: [12]}]}")
    node.sh("systemctl daemon-reload; systemctl restart migd")
    node.settle("all-1g.5gb")
    assert node.show("migd", "NRestarts") == "0"


def test_the_start_timeout_is_extended_while_there_is_progress(node):
    node.write("/etc/systemd/system/migd.service.d/fast.conf", "[Service]\nTimeoutStartSec=8\n")
    node.write("/etc/migd/hooks.yaml", "hooks: {pre-apply-config: [{command: sleep, args: [12]}]}")
    node.reboot()
    assert (node.slices(), node.show("migd", "NRestarts"), node.active("migd-ready")) == (8, "0", True)


def passthrough(machines):
    node = machines("a100-40gb", passthrough=True)
    node.unit("kubelet", "ExecStart=/bin/sh -c 'fake-gpus count >>/var/kubelet-saw; exec sleep infinity'", enable=False)
    node.sh("systemctl enable kubelet")
    node.select("all-1g.5gb", "MIGD_ALLOW_REBOOT=yes")
    node.says("reboot needed")
    node.sh("systemctl restart migd")
    assert "not rebooting: the boot is over" in node.log()
    cards = [card | {"pending": False} for card in node.sim()["cards"]]
    node.sh("systemctl stop migd")
    node.set_cards(cards)
    node.sh("systemctl --no-block reboot")
    node.process.wait(60)
    node.power_off()
    node.power_on(wait=False)
    assert node.process.wait(60) != 0  # it asked for a reboot by itself
    node.power_off()
    assert not node.path("/var/kubelet-saw").exists()
    return node


def test_an_allowed_reboot_comes_before_any_consumer_and_finishes_the_change(machines):
    node = passthrough(machines)
    node.boot()
    eventually(lambda: node.ask("cat /var/kubelet-saw") == "7")
    assert not node.path("/var/lib/migd/reboot-guard.json").exists()


def test_a_reboot_that_does_not_help_is_not_repeated(machines):
    node = passthrough(machines)
    for _ in range(2):
        node.set_cards([card | {"pending": False} for card in node.sim()["cards"]])
        node.boot()
        assert "a reboot has been tried" in node.log()
        assert node.active("kubelet")
        node.power_off()


def test_there_is_no_reboot_if_the_state_folder_is_in_memory(machines):
    node = machines("a100-40gb", passthrough=True)
    node.sh("systemctl stop migd; echo tmpfs /var/lib/migd tmpfs mode=755 >>/etc/fstab")
    node.select("all-1g.5gb", "MIGD_ALLOW_REBOOT=yes")
    node.reboot()
    assert "would not outlast it" in node.log()


def test_only_a_start_by_the_boot_itself_may_reboot(machines):
    node = machines("a100-40gb", passthrough=True)
    node.unit("first-boot", "Type=oneshot\nExecStart=/bin/sh -e /root/first-boot", enable=False)
    node.sh("systemctl enable first-boot")
    select = "printf 'MIGD_SELECTED_CONFIG=all-1g.5gb\\nMIGD_ALLOW_REBOOT=yes\\n' >/etc/migd.conf"
    # The first two scripts do not wait inside systemctl, so that nothing but systemd's times can tell who started migd.
    wait = "until journalctl -b -u migd | grep -q rebooting; do sleep 0.2; done"
    held_back = (
        "[Service]\nExecStartPre=/bin/sh -c 'until grep -qs [m]igd /proc/$(pidof -s systemctl)/cmdline; do :; done'"
    )
    cases = [
        ("systemctl disable migd", f"{select}; systemctl enable --now --no-block migd; {wait}"),
        ("", f"systemctl start migd; systemctl stop migd; {select}; systemctl start --no-block migd; {wait}"),
        ("mv /root/held-back.conf /etc/systemd/system/migd.service.d", f"{select}; systemctl start migd"),
    ]
    node.write("/root/held-back.conf", held_back)
    for before, script in cases:
        node.sh(f"systemctl stop migd; echo '# nothing' >/etc/migd.conf; {before}")
        node.write("/root/first-boot", script)
        node.set_cards([card | {"pending": False} for card in node.sim()["cards"]])
        node.reboot()
        assert "not rebooting: migd was not started by the boot alone" in node.log(), script
        assert node.show("first-boot", "Result") == "success"


def test_doctor_names_the_services_that_could_spoil_the_next_boot(node):
    node.holder("serve")
    node.holder("without-docker", unit="After=docker.service")
    node.holder("nvidia-persistenced")
    node.idler("pve-guests")
    node.holder("behind-proxmox", unit="After=pve-guests.service")
    node.holder("by-hand", enable=False)
    node.sh("systemctl start by-hand")
    node.write("/etc/rc.local", "#!/bin/sh\nexit 0\nnvidia-smi mig -cgi 9,9 -C\n", 0o755)
    node.sh("systemctl daemon-reload")

    def named(check):
        findings = json.loads(node.ask("migd doctor --json"))["findings"]
        return [each["text"].split()[0] for each in findings if (each["check"], each["level"]) == (check, "warn")]

    assert named("order") == ["serve.service", "without-docker.service"]
    assert named("rival") == ["rc-local.service"]
    node.write("/etc/systemd/system/serve.service.d/override.conf", "[Unit]\nAfter=migd.service\n")
    node.sh("systemctl daemon-reload")
    assert named("order") == ["without-docker.service"]


def test_a_config_that_the_sandbox_hides_is_not_called_well(node):
    node.write("/root/layouts.yaml", "version: v1\nmig-configs: {mine: [{devices: all, mig-enabled: false}]}\n")
    node.sh("ln -sf /root/layouts.yaml /etc/migd/config.yaml")
    results = [node.run(f"migd {command} 2>&1") for command in ("status", "doctor", "switch mine")]
    said = [(each.returncode, "sandbox hides" in " ".join(each.stdout.split())) for each in results]
    assert (said, node.slices()) == ([(1, True), (1, True), (2, True)], 8)


def test_a_hook_may_change_user_once_the_sandbox_is_widened_as_the_manual_says(node):
    script = "setpriv --reuid=65534 id -u >/run/ids; runuser -u nobody -- id -u >>/run/ids"
    node.write("/etc/migd/hooks.yaml", f"hooks: {{apply-exit: [{{command: sh, args: [-ec, '{script}']}}]}}")
    node.says("apply-exit hook sh failed")
    node.write(
        "/etc/systemd/system/migd.service.d/wider.conf", "[Service]\nCapabilityBoundingSet=CAP_SETUID CAP_SETGID"
    )
    node.sh("systemctl daemon-reload; systemctl restart migd; migd status")
    assert node.sh("cat /run/ids").split() == ["65534"] * 2


def test_the_sandbox_scores_as_the_manual_says_and_hooks_work_in_it(node):
    score = re.search(r"Overall exposure level for migd.service: ([0-9.]+)", node.sh("systemd-analyze security migd"))
    assert float(score[1]) <= 4.1
    node.sh("cp /usr/share/doc/migd/examples/hooks.yaml /etc/migd")
    node.settle("all-1g.5gb")
    assert "all-1g.5gb: changed=true succeeded=true" in node.sh("cat /var/log/migd-runs.log")

    node.write("/etc/migd/hooks.yaml", "hooks: {apply-exit: [{command: touch, args: [/srv/mark]}]}")
    node.says("Read-only file system")
    node.write("/etc/systemd/system/migd.service.d/wider.conf", "[Service]\nReadWritePaths=/srv\n")
    node.sh("systemctl daemon-reload; systemctl restart migd; test -e /srv/mark")


def test_there_is_no_ordering_cycle_with_the_real_units(node, tmp_path):
    subprocess.run(["apt-get", "download", "docker.io", "containerd"], cwd=tmp_path, check=True)
    for package in tmp_path.glob("*.deb"):
        unpack = f"dpkg-deb --fsys-tarfile {package} | tar -x --wildcards '*/systemd/system/*'"
        subprocess.run(unpack, shell=True, cwd=tmp_path, check=True)
    for unit in tmp_path.glob("lib/systemd/system/*"):
        shutil.copy(unit, node.path("/usr/lib/systemd/system"))
    node.sh("ln -s /bin/true /usr/sbin/dockerd; ln -s /bin/true /usr/bin/containerd; ln -s /bin/true /sbin/modprobe")
    node.sh("systemctl enable docker.socket docker containerd slurmd; systemctl daemon-reload")
    verified = node.run("systemd-analyze verify --man=no multi-user.target migd.service migd-ready.service")
    assert "cycle" not in verified.stdout + verified.stderr
    assert "it starts before slurmd.service, docker.service, containerd.service" in " ".join(
        node.sh("migd doctor").split()
    )


def test_status_works_without_root_and_apply_says_that_root_is_needed(node):
    nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups"
    assert "4 x 1g.5gb + 2 x 2g.10gb + 2 x 3g.20gb" in node.sh(f"{nobody} migd status")
    assert node.sh(f"{nobody} migd status --json").count('"MIG-') == 8
    assert "root is needed" in node.run(f"{nobody} migd switch all-1g").stderr
    node.sh(f"XDG_STATE_HOME=/tmp/nobody {nobody} migd --simulate h200 switch all-balanced")


def test_a_full_or_read_only_disk_costs_no_layout(node):
    node.sh("systemctl stop migd; mount -t tmpfs -o size=4k tmpfs /var/lib/migd; head -c 4k /dev/zero >/var/lib/migd/x")
    assert "No space left on device" in node.sh("migd switch all-1g.5gb 2>&1")
    node.sh("mount -o remount,ro /var/lib/migd")
    assert "Read-only file system" in node.sh("migd switch all-2g.10gb 2>&1")
    assert node.slices() == 6
