"""Stopping and starting units around a change, on real systemd and a real bus."""

import json
import time

import pytest

from tests.support.waiting import eventually


def test_what_ran_comes_back_with_its_socket_and_dependents_and_nothing_else_starts(node):
    node.write("/etc/systemd/system/nvidia-dcgm.socket", "[Socket]\nListenStream=/run/dcgm.sock\n")
    node.sh("systemctl daemon-reload; systemctl start nvidia-dcgm.socket || true")
    node.holder(
        "nvidia-dcgm", service="Restart=always", unit="StartLimitBurst=1\nStartLimitIntervalSec=600", enable=False
    )
    node.sh("ln -s nvidia-dcgm.service /etc/systemd/system/dcgm.service; systemctl mask nvsm")
    node.sh("systemctl start nvidia-dcgm.socket nvidia-dcgm")
    dependents = {
        "a": "Requires=nvidia-dcgm",
        "b": "BindsTo=a",
        "c": "PartOf=nvidia-dcgm",
        "d": "Requisite=nvidia-dcgm",
    }
    for name, relation in dependents.items():
        node.idler(name, f"{relation}.service")
    node.idler("dcgm-exporter", enable=False)
    node.idler("plugin")
    node.write(
        "/etc/migd/hooks.yaml",
        "hooks: {pre-apply-config: [{command: sh, args: [-c, '! systemctl is-active nvidia-dcgm.socket a >/run/x']}]}",
    )
    node.settle(
        "all-1g.5gb", "MIGD_STOP_UNITS=dcgm nvsm dcgm-exporter missing", "MIGD_RESTART_UNITS=plugin dcgm-exporter"
    )
    eventually(lambda: node.active("nvidia-dcgm", "nvidia-dcgm.socket", "plugin", *dependents))
    assert node.sh("cat /run/x").split() == ["inactive"] * 2
    assert [node.starts(name) for name in ("nvidia-dcgm", "plugin", *dependents)] == [[8, 14]] * 6
    assert node.starts("dcgm-exporter") == []


def test_nothing_is_stopped_for_no_change_an_impossible_layout_or_a_blocked_one(node):
    node.holder("nvidia-dcgm")
    node.holder("training", "1 4")
    assert [node.run(f"migd switch {label}").returncode for label in ("all-balanced", "all-6g")] == [0, 2]
    plan = json.loads(node.sh("migd plan -c all-1g.5gb --json"))
    assert (plan["stop_units"], plan["blockers"][0]["unit"]) == (["nvidia-dcgm.service"], "training.service")
    node.select("all-1g.5gb")
    node.says(f"PID {node.show('training', 'MainPID')} (fake-gpus, user root, unit training.service)")
    assert node.starts("nvidia-dcgm") == [8]
    node.sh("systemctl stop training")
    eventually(lambda: node.starts("nvidia-dcgm") == [8, 14])


def test_a_child_that_would_outlive_its_listed_unit_is_a_job(node):
    node.unit("launcher", "KillMode=process\nExecStart=/bin/sh -c 'fake-gpus hold 0 4 & exec sleep infinity'")
    eventually(lambda: node.sim()["cards"][0]["jobs"])
    result = node.run("MIGD_STOP_UNITS=launcher migd apply -c all-1g.5gb")
    assert (result.returncode, node.starts("launcher")) == (3, [8])


@pytest.mark.parametrize("relation", ["Requires", "StopPropagatedFrom"])
def test_a_job_in_a_dependent_unit_is_not_ended_with_it(node, relation):
    node.holder("nvidia-dcgm")
    node.holder("training", "0 2", unit=f"{relation}=nvidia-dcgm.service")  # on a slice that would stay
    result = node.run("migd apply -c all-1g.5gb")
    assert (result.returncode, node.starts("training")) == (3, [8])


def test_a_job_in_a_dependent_scope_is_not_ended_with_it(node):
    node.holder("nvidia-dcgm")
    node.sh("systemd-run --scope -u training -p BindsTo=nvidia-dcgm.service fake-gpus hold 0 2 >/dev/null 2>&1 &")
    eventually(lambda: node.sim()["cards"][0]["jobs"])
    result = node.run("migd apply -c all-1g.5gb")
    assert (result.returncode, "unit training.scope" in result.stderr, node.active("training.scope")) == (3, True, True)


def test_a_dependent_target_comes_back_without_what_the_administrator_stopped(node):
    node.holder("nvidia-dcgm")
    node.idler("parked", enable=False)
    node.write("/etc/systemd/system/site.target", "[Unit]\nRequires=nvidia-dcgm.service\nWants=parked.service\n")
    node.sh("systemctl daemon-reload; systemctl start site.target; systemctl stop parked; migd switch all-1g.5gb")
    assert (node.active("site.target", "nvidia-dcgm"), node.active("parked")) == (True, False)


def test_a_job_is_not_ended_by_a_restart_either(node):
    node.idler("plugin")
    node.holder("training", "0 2", unit="Requires=plugin.service")
    result = node.run("MIGD_RESTART_UNITS=plugin migd apply -c all-1g.5gb")
    assert (result.returncode, node.starts("training")) == (3, [8])


def test_an_edit_does_not_wait_behind_a_unit_that_is_slow_to_start(node):
    node.idler("nvidia-dcgm", service="ExecStartPre=/bin/sh -c 'mkdir /run/once || sleep 600'")
    node.settle("all-1g.5gb")
    node.select("all-2g.10gb")
    eventually(lambda: node.slices() == 6)


def test_the_fabric_manager_is_neither_stopped_nor_a_blocker(machines):
    node = machines(manual_reset=True)
    node.unit("nvidia-fabricmanager", "ExecStart=/bin/sh -c 'exec sleep infinity </dev/nvidia0'")
    node.settle("all-balanced")
    assert node.starts("nvidia-fabricmanager") == [0]


def test_a_job_that_starts_while_units_stop_is_seen(node):
    start_job = "systemd-run --wait -q systemctl start training"
    node.holder("training", "0 4", enable=False)
    node.idler("nvidia-dcgm", service=f"ExecStop=/usr/bin/{start_job}")
    result = node.run("migd apply -c all-1g.5gb")
    assert (result.returncode, node.slices(), node.active("nvidia-dcgm", "training")) == (3, 8, True)


def test_a_failing_change_starts_units_again_and_backs_off(node):
    node.holder("nvidia-dcgm")
    node.write("/etc/migd/hooks.yaml", "hooks: {pre-apply-config: [{command: 'false'}]}")
    node.select("all-1g.5gb")
    eventually(lambda: node.starts("nvidia-dcgm") == [8] * 4, 90)
    time.sleep(15)  # the next try is minutes away
    assert (node.starts("nvidia-dcgm"), node.active("nvidia-dcgm")) == ([8] * 4, True)


@pytest.mark.parametrize("ending", ["systemctl kill -s KILL migd", "systemctl stop migd"])
def test_units_come_back_when_the_daemon_is_ended_in_a_change(node, ending):
    node.holder("nvidia-dcgm")
    node.fault("hang", skip=3)
    node.select("all-1g.5gb", "MIGD_DRIVER_TIMEOUT=5")  # a stop waits out the hung call
    eventually(node.struck)
    assert not node.active("nvidia-dcgm")
    node.sh(ending)
    eventually(lambda: node.active("nvidia-dcgm"))
    node.sh("systemctl start migd; migd status --wait 30")
    assert node.slices() == 14


def test_the_daemon_cleans_up_after_a_killed_command(node):
    node.holder("nvidia-dcgm")
    node.fault("hang", skip=3)
    node.sh("systemd-run -u by-hand migd apply -c all-1g.5gb")
    eventually(node.struck)
    node.sh("systemctl kill -s KILL by-hand")
    eventually(lambda: node.active("nvidia-dcgm") and node.slices() == 8)


def test_a_unit_that_will_not_stop_ends_the_change(node):
    node.idler("nvidia-dcgm", service="ExecStop=/bin/sleep 4")
    result = node.run("MIGD_UNIT_TIMEOUT=1 migd apply -c all-1g.5gb")
    assert (result.returncode, node.slices()) == (1, 8)
    assert "nvidia-dcgm.service did not stop within 1 s" in result.stderr
    eventually(lambda: node.active("nvidia-dcgm") and node.starts("nvidia-dcgm") == [8, 8])


def test_a_unit_that_will_not_start_is_reported(node):
    node.unit("nvidia-dcgm", "ExecStart=/bin/sh -c 'mkdir /run/once && exec sleep infinity'")
    node.select("all-1g.5gb")
    node.says("nvidia-dcgm.service did not start again")
    assert (node.slices(), node.run("migd status").returncode, node.run("migd status --ready").returncode) == (14, 1, 0)


def test_restart_and_reload_do_not_deadlock(node):
    node.holder("nvidia-dcgm")
    node.sh("systemctl stop migd")
    node.select("all-1g.5gb")
    node.sh("timeout 30 systemctl restart migd")
    eventually(lambda: node.starts("nvidia-dcgm") == [8, 14] and node.active("nvidia-dcgm"))
    node.sh("migd apply -c all-2g.10gb; timeout 30 systemctl reload migd")
    eventually(lambda: node.starts("nvidia-dcgm") == [8, 14, 6, 14])


def test_the_daemon_can_start_while_the_command_line_holds_the_lock(node):
    node.holder("nvidia-dcgm")
    node.sh("systemctl stop migd")
    node.write("/etc/hooks.yaml", "hooks: {pre-apply-config: [{command: systemctl, args: [start, --no-block, migd]}]}")
    node.sh("timeout 60 migd apply -c all-1g.5gb -k /etc/hooks.yaml")
    assert (node.active("migd", "nvidia-dcgm"), node.slices()) == (True, 14)
    node.says("applied by hand")


def test_a_restart_of_the_bus_is_survived_even_within_a_change(node):
    node.holder("nvidia-dcgm")
    node.write("/etc/migd/hooks.yaml", "hooks: {pre-apply-config: [{command: systemctl, args: [restart, dbus]}]}")
    node.settle("all-1g.5gb")
    eventually(lambda: node.starts("nvidia-dcgm") == [8, 14])


def test_without_the_bus_nothing_changes(node):
    node.sh("systemctl mask --now dbus.socket dbus.service")
    result = node.run("migd apply -c all-1g.5gb")
    assert (result.returncode, node.slices()) == (1, 8)
    assert "the system bus cannot be reached" in result.stderr and "Traceback" not in result.stderr


def test_the_daemon_starts_the_units_that_a_command_could_not_while_the_bus_was_away(node):
    node.holder("nvidia-dcgm")
    away = "{command: systemctl, args: [mask, --now, dbus.socket, dbus.service]}"
    node.write("/etc/hooks.yaml", f"hooks: {{post-apply: [{away}]}}")
    assert (node.run("migd apply -c all-1g.5gb -k /etc/hooks.yaml").returncode, node.starts("nvidia-dcgm")) == (1, [8])
    node.sh("systemctl unmask dbus.socket dbus.service; systemctl start dbus.socket dbus.service")
    eventually(lambda: node.starts("nvidia-dcgm") == [8, 14], 60)


def test_a_stop_during_a_slow_call_finishes_the_gpu_and_brings_the_units_back(node):
    node.holder("nvidia-dcgm")
    slow = {"on": "change", "skip": 1, "times": 1, "do": "slow", "seconds": 10}  # longer than a reading is given
    node.sh(f"fake-gpus set '{json.dumps({'faults': [slow]})}'")
    node.select("all-1g.5gb")
    eventually(node.struck)
    node.sh("systemctl stop migd")
    eventually(lambda: node.starts("nvidia-dcgm") == [8, 7 + 4])
    assert node.show("migd", "Result") == "success"


def test_an_override_in_the_unit_is_told_and_refuses_a_switch(node):
    node.write(
        "/etc/systemd/system/migd.service.d/env.conf", "[Service]\nEnvironment=MIGD_SELECTED_CONFIG=all-1g.5gb\n"
    )
    node.sh("systemctl daemon-reload; systemctl restart migd")
    assert "in the environment overrides /etc/migd.conf:1" in node.sh("migd status")
    assert (node.run("migd switch all-2g").returncode, node.slices()) == (2, 14)


def hold_a_change(node, *settings, label="all-1g.5gb"):
    """Have the daemon stop its units, and then wait until /run/go is there."""
    script = "touch /run/held; until test -e /run/go; do sleep 0.1; done"
    hook = {"command": "/bin/sh", "args": ["-c", script], "envs": {"PATH": "/usr/bin"}}
    node.write("/etc/migd/hooks.yaml", json.dumps({"hooks": {"pre-apply-config": [hook]}}))
    node.select(label, *settings)
    eventually(node.path("/run/held").exists)


@pytest.mark.parametrize("obstacle", ["masked", "away"])
def test_a_unit_that_cannot_be_started_is_owed_through_a_restart_until_it_can(node, obstacle):
    block, unblock = {
        "masked": ("systemctl mask --runtime nvidia-dcgm", "systemctl unmask --runtime nvidia-dcgm"),
        "away": (
            "mv /lib/systemd/system/nvidia-dcgm.service /root",
            "mv /root/nvidia-dcgm.service /lib/systemd/system",
        ),
    }[obstacle]
    node.holder("nvidia-dcgm", enable=False)
    node.sh("mv /etc/systemd/system/nvidia-dcgm.service /lib/systemd/system; systemctl daemon-reload")
    node.sh("systemctl start nvidia-dcgm")
    hold_a_change(node)
    node.sh(f"{block}; systemctl daemon-reload; touch /run/go")
    node.says("cannot start nvidia-dcgm.service")
    node.sh("systemctl stop migd")
    status = node.run("migd status")
    assert status.returncode == 1
    assert "cannot start nvidia-dcgm.service" in status.stdout
    node.sh(f"systemctl start migd; {unblock}; systemctl daemon-reload")
    node.says("in place")
    eventually(lambda: node.starts("nvidia-dcgm") == [8, 14])


@pytest.mark.parametrize("rival_of", ["nvidia-dcgm", "engine"])
def test_a_start_ends_no_unit_that_conflicts_with_it_or_with_what_it_requires(node, rival_of):
    node.idler("engine", "StopWhenUnneeded=yes", enable=False)
    node.idler("nvidia-dcgm", "Requires=engine.service\nAfter=engine.service")
    node.idler("profiler", f"Conflicts={rival_of}.service", enable=False)
    hold_a_change(node)
    node.sh("systemctl start profiler; touch /run/go")
    node.says("conflicts with profiler.service")
    assert node.active("profiler")
    assert not node.active("nvidia-dcgm")
    node.sh("systemctl stop profiler")
    eventually(lambda: node.active("nvidia-dcgm", "engine"))


def test_an_isolate_in_a_change_stands(node):
    node.holder("nvidia-dcgm")
    node.write("/etc/systemd/system/repair.target", "[Unit]\nWants=basic.target dbus.service\nAllowIsolate=yes\n")
    node.sh("systemctl daemon-reload")
    hold_a_change(node)
    node.sh("systemctl isolate --no-block repair.target; touch /run/go")
    eventually(lambda: node.show("migd", "ActiveState") == "inactive")
    assert "systemd has gone to another target" in node.log()
    assert node.starts("nvidia-dcgm") == [8]


def test_a_start_does_not_cancel_the_stop_of_the_daemon(node):
    node.holder("nvidia-dcgm", unit="Wants=migd.service")
    hold_a_change(node)
    node.sh("systemctl stop --no-block migd; touch /run/go")
    eventually(lambda: node.active("nvidia-dcgm") and not node.ask("systemctl list-jobs --no-legend"))
    assert node.show("migd", "ActiveState") == "inactive"


def test_no_unit_is_started_in_a_shutdown(node):
    node.idler("nvidia-dcgm", service="ExecStartPre=/bin/sh -c 'echo >>/root/starts'")
    # As with dbus-broker, the bus outlives the daemon.
    node.write("/etc/systemd/system/migd.service.d/bus.conf", "[Unit]\nAfter=dbus.service\n")
    node.sh("systemctl daemon-reload")
    hold_a_change(node)
    node.sh("systemctl --no-block poweroff; touch /run/go")
    node.process.wait(60)
    node.power_off()
    assert node.path("/root/starts").read_text() == "\n"
    assert not node.path("/var/lib/migd/journal.json").exists()


def test_a_unit_that_is_upheld_keeps_no_other_down(node):
    node.idler("nvidia-dcgm")
    node.idler("nvsm")
    node.idler("monitoring", "Upholds=nvidia-dcgm.service")
    result = node.run("MIGD_UNIT_TIMEOUT=1h migd apply -c all-1g.5gb")
    assert result.returncode == 0 or "started again at once" in result.stderr
    eventually(lambda: node.active("nvidia-dcgm", "nvsm"))


@pytest.mark.parametrize("trigger", ["[Timer]\nOnCalendar=yearly", "[Socket]\nListenStream=/run/probe.sock"])
def test_nothing_can_start_an_idle_listed_unit_in_a_change(node, trigger):
    name = "probe.timer" if "Timer" in trigger else "probe.socket"
    node.write(f"/etc/systemd/system/{name}", trigger)
    node.idler("probe", enable=False)
    node.sh(f"systemctl start {name}")
    hold_a_change(node, "MIGD_STOP_UNITS=probe")
    assert not node.active(name)
    node.sh("touch /run/go")
    eventually(lambda: node.active(name))
    assert node.starts("probe") == []


def test_a_socket_comes_back_after_ctrl_c_while_its_service_is_slow_to_stop(node):
    node.write("/etc/systemd/system/nvidia-dcgm.socket", "[Socket]\nListenStream=/run/dcgm.sock\n")
    node.idler("nvidia-dcgm", service="ExecStop=/bin/sleep 4", enable=False)
    node.sh("systemctl start nvidia-dcgm.socket; systemctl start nvidia-dcgm; systemctl stop migd")
    node.sh("systemd-run -u by-hand migd apply -c all-1g.5gb")
    eventually(lambda: node.show("nvidia-dcgm", "ActiveState") == "deactivating")
    node.sh("systemctl kill -s INT by-hand")
    eventually(lambda: node.active("nvidia-dcgm", "nvidia-dcgm.socket"))
    assert node.slices() == 8
