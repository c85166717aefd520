"""Units around a change, on the stand-in systemd: what stops, what comes back, and that no job ends with one."""

import os
import signal

import pytest

from migd.consumers.units import Units
from migd.daemon import schedule
from migd.gpu import holders
from tests.support.harness import BALANCED, BALANCED_AT, SEVEN
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

DCGM = "nvidia-dcgm.service"
BOUNCE = [f"stop {DCGM}", f"start {DCGM}"]
RELATIONS = ["Requires", "BindsTo", "PartOf", "Requisite", "StopPropagatedFrom"]
STAYS, GOES = 2, 4  # slices of all-balanced, on the way to all-1g


@pytest.fixture
def bench(node):
    made = node()
    made.seed(BALANCED_AT)
    made.unit(DCGM)
    return made


def change(bench, *flags, **env):
    return bench.migd("apply", "-c", "all-1g", *flags, env=env)


def test_a_listed_unit_is_down_for_the_change_and_only_then(bench):
    gate = bench.gate_in_driver()
    run = bench.start("apply", "-c", "all-1g", "--json")
    gate.reached()
    assert not bench.active(DCGM)
    gate.open()
    assert (run.wait().json["stopped_units"], bench.unit_log()) == ([DCGM], BOUNCE)
    assert (change(bench).code, bench.unit_log()) == (0, [])


@pytest.mark.parametrize("relation", RELATIONS)
def test_a_dependent_comes_back_if_it_is_idle_and_blocks_if_it_has_a_job(bench, relation):
    job = bench.job(0, STAYS)
    bench.unit("between.target", **{relation: DCGM})
    bench.unit("training.service", job, **{relation: "between.target"})
    result = change(bench)
    assert (result.code, f"PID {job.pid}" in result.err, bench.unit_log(), bench.changes()) == (3, True, [], [])
    bench.end(job)
    assert (change(bench).code, bench.active("between.target"), bench.active("training.service")) == (0, True, True)


@pytest.mark.parametrize("busy", [True, False])
def test_a_dependent_scope_blocks_since_it_cannot_be_started_again(bench, busy):
    bench.unit("run-1.scope", bench.job(0, STAYS) if busy else bench.holder(), BindsTo=DCGM)
    result = change(bench)
    assert (result.code, "run-1.scope" in result.err, bench.ended_by_units()) == (3, True, [])


def test_a_job_in_a_unit_that_would_be_left_unneeded_blocks(bench):
    bench.unit(DCGM, Wants="helper.service")
    bench.unit("helper.service", bench.job(0, STAYS), StopWhenUnneeded=True)
    assert (change(bench).code, bench.ended_by_units()) == (3, [])


def test_a_dependent_target_brings_back_no_unit_that_the_administrator_stopped(bench):
    bench.unit("parked.service", state="inactive")
    bench.unit("site.target", Requires=DCGM, Wants="parked.service")
    assert (change(bench).code, bench.active("site.target"), bench.active("parked.service")) == (0, True, False)


@pytest.mark.parametrize("launcher", ["slurmd", "containerd", "kubelet"])
def test_what_a_listed_launcher_started_is_a_job(bench, launcher):
    bench.unit(f"{launcher}.service", bench.holder(), bench.job(0, GOES))
    result = change(bench, MIGD_STOP_UNITS=launcher, MIGD_SLURM="no", MIGD_KUBERNETES="no")
    assert (result.code, bench.ended_by_units()) == (3, [])


def test_the_processes_of_any_other_listed_unit_end_with_it(bench):
    bench.unit("inference.service", bench.holder(), bench.job(0, GOES))
    assert (change(bench, MIGD_STOP_UNITS="inference").code, bench.layout()) == (0, [SEVEN])


def test_a_job_that_starts_while_the_way_is_cleared_is_seen_before_any_gpu_changes(bench):
    bench.hooks(pre_apply_config="touch cleared", inspect="! test -e cleared || echo allocated job 7")
    result = change(bench)
    assert (result.code, "job 7" in result.err, bench.changes(), bench.unit_log()) == (3, True, [], BOUNCE)


def test_a_job_that_starts_in_a_dependent_during_the_drain_is_not_ended(bench):
    gate = bench.gate()
    bench.hooks(drain=gate.script)
    run = bench.start("apply", "-c", "all-1g")
    gate.reached()
    bench.unit("training.service", bench.job(0, STAYS), Requires=DCGM)
    gate.open()
    assert (run.wait().code, bench.ended_by_units()) == (3, [])


def test_a_restart_that_a_killed_run_owes_ends_no_job(bench):
    bench.unit("plugin.service")
    bench.kill_at(1, "apply", "-c", "all-1g", env={"MIGD_RESTART_UNITS": "plugin"})
    job = bench.job(0, STAYS)
    bench.unit("training.service", job, Requires="plugin.service")
    assert (f"PID {job.pid}" in change(bench, MIGD_RESTART_UNITS="plugin").err, bench.ended_by_units()) == (True, [])
    bench.end(job)
    assert (change(bench, MIGD_RESTART_UNITS="plugin").code, "start plugin.service" in bench.unit_log()) == (0, True)


def test_a_job_that_starts_in_a_dependent_during_the_change_is_not_ended_by_the_restart(bench):
    bench.unit("plugin.service")
    gate = bench.gate_in_driver()
    run = bench.start("apply", "-c", "all-1g", env={"MIGD_RESTART_UNITS": "plugin"})
    gate.reached()
    bench.unit("training.service", bench.job(0, STAYS), Requires="plugin.service")
    gate.open()
    run.wait()
    assert (bench.layout(), bench.ended_by_units()) == ([SEVEN], [])


def test_a_stop_is_in_the_journal_before_it_is_asked_for(bench):
    bench.unit(DCGM, fault="crash")
    assert (change(bench).code, bench.active(DCGM)) == (1, False)
    bench.ok("apply", "-c", "all-balanced")
    assert bench.unit_log() == BOUNCE


@pytest.mark.parametrize(("fault", "said", "layout"), [("stop", "not stop", BALANCED), ("start", "not start", SEVEN)])
def test_a_unit_that_does_not_follow_fails_the_run(bench, fault, said, layout):
    bench.unit(DCGM, fault=fault)
    result = change(bench, MIGD_UNIT_TIMEOUT="0.1")
    assert (result.code, said in result.err, bench.layout()) == (1, True, [layout])


@pytest.mark.parametrize("command", [("apply", "-c", "all-1g"), ("switch", "all-1g")], ids=["apply", "switch"])
def test_the_daemon_starts_the_units_that_a_command_could_not_for_want_of_the_bus(bench, command):
    bench.select("all-balanced")
    daemon = bench.daemon().ready()
    gate = bench.gate_in_driver()
    run = bench.start(*command)
    gate.reached()
    bench.set_systemd(away=True)
    gate.open()
    assert (run.wait().code, bench.active(DCGM)) == (1, False)
    eventually(lambda: "the system bus cannot be reached" in daemon.text())
    bench.set_systemd(away=False)
    eventually(lambda: bench.active(DCGM))
    assert bench.layout() == [SEVEN]


def test_the_daemon_starts_units_even_if_the_command_failed_before_it_touched_a_gpu(bench):
    gate = bench.gate()
    bench.hooks(pre_apply_config=gate.script)
    daemon = bench.daemon().ready()
    run = bench.start("apply", "-c", "all-1g")
    gate.reached()
    bench.set_systemd(away=True)
    gate.open()
    assert (run.wait().code, bench.changes(), bench.active(DCGM)) == (1, [], False)
    daemon.says("the system bus cannot be reached")
    bench.set_systemd(away=False)
    eventually(lambda: bench.active(DCGM))


def test_a_switch_does_not_fail_because_the_next_has_stopped_the_same_units(bench, monkeypatch):
    confirming, real = bench.gate(), Units.confirm
    with monkeypatch.context() as patch:
        patch.setattr(Units, "confirm", lambda units: (os.system(confirming.script), real(units)))
        first = bench.start("switch", "all-1g")
    confirming.reached()
    changing = bench.gate_in_driver()
    second = bench.start("switch", "all-2g")
    changing.reached()
    confirming.open()
    assert (first.wait().code, bench.active(DCGM)) == (0, False)
    changing.open()
    assert (second.wait().code, bench.active(DCGM)) == (0, True)


def test_a_holder_that_outlives_the_stop_does_not_have_units_bounced_at_each_look(node):
    bench = node()
    stranger = bench.monitor(cgroup="/system.slice/docker-1.scope")
    bench.unit(DCGM, ExecStart="docker run dcgm")
    assert (change(bench, "--wait", "0.6").code, bench.unit_log()) == (3, BOUNCE)
    run = bench.start("apply", "-c", "all-1g", "--wait")
    eventually(lambda: "waiting:" in run.text())
    bench.end(stranger)
    assert (run.wait().code, bench.unit_log()) == (0, BOUNCE * 2)


def test_the_daemon_gives_units_back_when_it_is_stopped_in_a_change(bench):
    gate = bench.gate_in_driver(skip=1)
    bench.select("all-1g")
    daemon = bench.daemon()
    gate.reached()
    os.kill(daemon.pid, signal.SIGTERM)
    eventually(lambda: "STOPPING=1" in daemon.heard)
    gate.open()
    assert (daemon.wait().code, bench.layout(), bench.unit_log()) == (0, [SEVEN], BOUNCE)


def in_a_change(bench, action, start=None):
    """Act while the units are stopped, and give the run."""
    gate = bench.gate_in_driver()
    run = start() if start else bench.start("switch", "all-1g")
    gate.reached()
    action()
    gate.open()
    return run


def mask(bench):
    bench.unit(DCGM, state="inactive", load="masked")


def test_a_refused_start_stays_owed_until_it_succeeds(bench):
    assert in_a_change(bench, lambda: mask(bench)).wait().code == 1
    for _ in range(2):
        daemon = bench.daemon().ready()
        daemon.says(f"cannot start {DCGM}")
        daemon.stop()
        assert f"cannot start {DCGM}" in bench.migd("status").said
    assert bench.migd("status").code == 1
    daemon = bench.daemon().ready()
    bench.unit(DCGM, state="inactive")
    daemon.says("in place")
    assert bench.active(DCGM)


def test_a_reload_lets_go_of_a_unit_that_cannot_be_started(bench):
    in_a_change(bench, lambda: mask(bench)).wait()
    daemon = bench.daemon().ready()
    os.kill(daemon.pid, signal.SIGHUP)
    daemon.says("in place")
    bench.unit(DCGM, state="inactive")
    bench.ok("switch", "all-2g")
    assert not bench.active(DCGM)


def test_a_reload_does_not_let_go_of_a_unit_that_it_has_stopped_itself(bench):
    bench.select("all-balanced")
    daemon = bench.daemon().ready()
    bench.seed({0: "7g.40gb"})
    in_a_change(bench, lambda: mask(bench), lambda: os.kill(daemon.pid, signal.SIGHUP))
    daemon.says(f"cannot start {DCGM}")
    bench.unit(DCGM, state="inactive")
    eventually(lambda: bench.active(DCGM))


def test_a_unit_that_failed_to_start_is_named_until_somebody_has_started_it(bench):
    bench.unit(DCGM, fault="start")
    bench.select("all-1g")
    daemon = bench.daemon().ready()
    daemon.says("did not start again")
    bench.unit(DCGM)
    daemon.says("in place")


def test_status_names_the_units_that_a_killed_run_left_down_with_no_daemon(bench):
    bench.select("all-balanced")
    bench.kill_at(1, "switch", "all-1g")
    assert f"has stopped {DCGM}" in bench.migd("status").said


@pytest.mark.parametrize("mishap", ["a killed pass", "a bus outage"])
def test_units_do_not_wait_for_the_next_try_of_the_change(bench, monkeypatch, mishap):
    monkeypatch.setattr(schedule, "STEEP_BACKOFF", (3600,))
    gate = bench.gate()
    bench.hooks(pre_apply_config=gate.script + ("; kill -9 $PPID" if mishap == "a killed pass" else ""))
    bench.select("all-1g")
    daemon = bench.daemon()
    gate.reached()
    bench.set_systemd(away=mishap == "a bus outage")
    gate.open()
    daemon.says("failed")
    bench.set_systemd(away=False)
    eventually(lambda: bench.active(DCGM))
    assert bench.layout() == [BALANCED]


def begin_a_conflicting_job(bench):
    bench.unit("profiler.service", Conflicts=DCGM)


def test_a_start_waits_for_a_unit_that_conflicts_with_it(bench):
    assert in_a_change(bench, lambda: begin_a_conflicting_job(bench)).wait().code == 1
    daemon = bench.daemon().ready()
    daemon.says("conflicts with profiler.service")
    assert not bench.active(DCGM)
    bench.unit("profiler.service", state="inactive", Conflicts=DCGM)
    eventually(lambda: bench.active(DCGM))


def test_a_unit_is_not_started_without_one_that_it_requires(bench):
    bench.unit("exporter.service", Requires=DCGM)
    assert "cannot start exporter.service" in in_a_change(bench, lambda: mask(bench)).wait().said
    assert not bench.active("exporter.service")
    bench.unit(DCGM, state="inactive")
    bench.ok("apply")
    assert bench.active("exporter.service")


def test_a_restart_waits_while_what_it_would_start_conflicts_with_a_unit_that_runs(bench):
    bench.unit(DCGM, state="inactive")
    bench.unit("plugin.service", Wants=DCGM)
    begin_a_conflicting_job(bench)
    assert "that would end profiler.service" in change(bench, MIGD_RESTART_UNITS="plugin").said
    assert bench.unit_log() == []
    bench.unit("profiler.service", state="inactive", Conflicts=DCGM)
    assert change(bench).code == 0
    assert "start plugin.service" in bench.unit_log()


def isolate(bench):
    bench.unit("multi-user.target", state="inactive")


def test_nothing_is_started_after_an_isolate_but_what_the_new_target_wants(bench):
    bench.unit("multi-user.target")
    bench.unit("nvsm.service")
    bench.unit("maintenance.target", Wants="nvsm.service")
    assert in_a_change(bench, lambda: isolate(bench)).wait().code == 0
    assert not bench.active(DCGM)
    assert bench.active("nvsm.service")


def test_an_isolate_that_comes_while_a_start_is_owed_is_not_undone_either(bench):
    bench.unit("multi-user.target")
    in_a_change(bench, lambda: begin_a_conflicting_job(bench)).wait()
    isolate(bench)
    bench.unit("profiler.service", state="inactive", Conflicts=DCGM)
    bench.ok("apply")
    assert not bench.active(DCGM)


def test_a_boot_that_is_under_way_is_no_isolate(bench):
    bench.unit("multi-user.target")
    bench.select("all-balanced")
    bench.kill_at(1, "switch", "all-1g")
    bench.unit("multi-user.target", state="inactive", job="start")
    bench.boot()
    assert bench.active(DCGM)


def test_nothing_is_started_in_a_shutdown(bench):
    assert in_a_change(bench, lambda: bench.set_systemd(system="stopping")).wait().code == 0
    assert not bench.active(DCGM)


def test_a_start_does_not_cancel_the_stop_of_a_unit_that_it_requires(bench):
    bench.unit(DCGM, Requires="base.service")
    bench.unit("base.service")
    result = in_a_change(bench, lambda: bench.unit("base.service", state="deactivating", job="stop")).wait()
    assert "base.service, which is being stopped" in result.said
    assert not bench.active("base.service")


def test_a_unit_that_comes_straight_back_fails_the_run_and_keeps_no_other_down(bench):
    bench.unit(DCGM, fault="upheld")
    bench.unit("nvsm.service")
    result = change(bench)
    assert result.code == 1
    assert "started again at once" in result.said
    assert bench.active("nvsm.service")
    assert bench.changes() == []


@pytest.mark.parametrize("kind", ["timer", "socket", "path"])
def test_an_idle_units_trigger_is_down_for_the_change_and_the_unit_stays_idle(bench, kind):
    bench.unit(DCGM, state="inactive")
    bench.unit(f"nvidia-dcgm.{kind}", Triggers=DCGM)
    assert change(bench).code == 0
    assert bench.unit_log() == [f"stop nvidia-dcgm.{kind}", f"start nvidia-dcgm.{kind}"]


def with_an_open_file(bench, path, mountinfo):
    bench.write("/proc/4242/fdinfo/3", "mnt_id:\t77\n")
    bench.write("/proc/4242/mountinfo", mountinfo)
    bench.host.path("/proc/4242/fd").mkdir()
    link = bench.host.path("/proc/4242/fd/3")
    link.symlink_to(path)
    return str(link)


@pytest.mark.parametrize("kind", ["nfs4", "fuse.sshfs", "lustre"])
def test_the_scan_for_holders_asks_no_file_server(bench, monkeypatch, kind):
    link, real = with_an_open_file(bench, "/nfs/dev/data", f"77 1 0:50 / /nfs rw - {kind} server:/ rw\n"), os.stat

    def stat(path, **how):
        assert str(path) not in (link, "/nfs/dev/data"), "this would wait for the server"
        return real(path, **how)

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", stat)
        assert change(bench).code == 0


def test_a_mount_point_with_an_odd_name_does_not_stop_a_change(bench):
    with_an_open_file(bench, "/home/dev/notes", "77 1 0:50 / /mnt/saved\r rw - tmpfs tmpfs rw\n")
    assert change(bench).code == 0


@pytest.mark.parametrize(("getent", "user"), [("echo ada:x", "ada"), ("exec sleep 600", str(os.getuid()))])
def test_a_user_has_a_name_if_the_directory_answers_and_a_number_if_not(bench, monkeypatch, getent, user):
    monkeypatch.setattr(holders, "NAME_TIMEOUT", 30 if user == "ada" else 0.1)
    monkeypatch.setattr(holders, "_user_names", {})
    bench.program("getent", getent)
    bench.job(0, GOES)
    assert [each["user"] for each in change(bench, "--json").json["holders"]] == [user]


def test_migd_stops_no_unit_that_would_take_migd_itself_down(bench):
    bench.write("/proc/self/cgroup", f"0::/system.slice/{DCGM}\n")
    assert "and migd with it" in change(bench).said
    assert bench.unit_log() == [] and bench.changes() == []
