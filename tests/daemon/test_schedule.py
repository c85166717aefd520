"""What wakes the daemon: no deadline cancels another, and the kernel's list of instances calls for a look."""

import os
import signal

import pytest

from migd.core.settings import Settings
from migd.daemon import loop, schedule, signs
from migd.daemon.messages import PassReason
from migd.daemon.signs import Signs
from tests.support.harness import BALANCED, SEVEN, entry
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

GATE = "migd-ready.service"


@pytest.fixture
def bench(node):
    made = node("2xa100-40gb")
    made.ok("switch", "all-balanced")
    return made


def test_looks_go_on_between_the_tries_of_a_change_and_bring_no_try_forward(bench, monkeypatch):
    monkeypatch.setattr(schedule, "STEEP_BACKOFF", (3600,))
    bench.hooks(pre_apply_config="echo >>tries; false")
    bench.select("all-1g", "MIGD_DRIFT_INTERVAL=0.1", "MIGD_DRIFT_ACTION=repair")
    daemon = bench.daemon().ready()
    bench.set(1, lost=True)
    daemon.says("GPU 1 (")
    daemon.says("pre-apply-config hook")
    assert len(bench.lines("/tries")) == 1


def test_a_look_does_not_cancel_the_next_try(bench, monkeypatch):
    monkeypatch.setattr(schedule, "STEEP_BACKOFF", (0.5,))
    bench.hooks(pre_apply_config="test -e tried || ! touch tried")
    bench.select("all-1g", "MIGD_DRIFT_INTERVAL=0.05")
    bench.daemon().says("in place")


def test_a_reload_that_waits_outlasts_an_upgrade_and_keeps_its_cause(bench):
    daemon = bench.daemon().ready()
    bench.seed({0: "7g.40gb"}, 1)
    job = bench.job(1, 0)
    os.kill(daemon.pid, signal.SIGHUP)
    daemon.says("waiting")
    daemon.stop()
    bench.write(loop.UPGRADE_MARK, "")
    daemon = bench.daemon().ready()
    bench.end(job)
    daemon.says("in place")
    assert bench.layout() == [BALANCED] * 2
    assert bench.ok("history", "--json").json["changes"][-1]["cause"] == "reload"


def test_the_daemon_notices_with_no_setting_that_slices_have_gone(bench, monkeypatch):
    monkeypatch.setattr(signs, "POLL", 0.05)
    daemon = bench.daemon().ready()
    bench.seed({}, 1)
    daemon.says("drifted: GPU 1")


def test_an_interval_of_0_means_no_such_look(bench, monkeypatch):
    monkeypatch.setattr(signs, "POLL", 0)
    bench.select("all-balanced", "MIGD_DRIFT_INTERVAL=0")
    monkeypatch.setattr(loop.store, "refused", None)  # so that the daemon's own is undone after the test
    daemon = loop.Daemon(bench.host)
    daemon._schedule.begin(PassReason.APPLY)
    bench.seed({}, 1)
    daemon._notice_signs()
    assert daemon._schedule.due(0) is None


def test_such_looks_are_a_minute_apart(bench):
    plan = schedule.Schedule(bench.host, PassReason.APPLY)
    plan.begin(PassReason.APPLY)
    plan.look_unasked()
    assert plan.due(0) is PassReason.LOOK
    plan.begin(PassReason.LOOK)
    plan.look_unasked()
    assert plan.due(0) is None


def test_one_difference_calls_for_one_look(bench):
    watch = Signs(bench.host)
    assert not watch.instances_changed(Settings())
    bench.seed({0: "7g.40gb"}, 1)
    assert not watch.instances_changed(Settings(mode_only=True))
    assert watch.instances_changed(Settings())
    assert not watch.instances_changed(Settings())
    bench.ok("apply")
    bench.seed({0: "7g.40gb"}, 1)
    assert watch.instances_changed(Settings())


def test_the_daemon_looks_until_the_driver_answers_again(bench, monkeypatch):
    monkeypatch.setattr(loop, "LOOK_AGAIN", 0.05)
    monkeypatch.setattr(signs, "POLL", 0.05)
    daemon = bench.daemon().ready()
    bench.fault("UNKNOWN", on="init", times=10**6)
    bench.seed({}, 1)
    daemon.says("cannot read the GPUs")
    bench.set(faults=[])
    daemon.says("drifted")


def test_an_edit_while_the_boot_waits_for_a_job_is_an_edit(bench):
    bench.sim.reboot()
    bench.seed({0: "7g.40gb"})
    job, _ = bench.job(0, 0), bench.job(1, 0)
    daemon = bench.daemon().ready()
    bench.labels(first=[entry([0], SEVEN)])
    bench.select("first")
    daemon.says("first: waiting")
    bench.end(job)
    daemon.says("in place")
    assert bench.ok("history", "--json").json["changes"][-1]["cause"] == "edit"


@pytest.mark.parametrize("setting", ["MIGD_SELECTED_CONFIG=first", "MIGD_IGNORE_GPUS=1"])
def test_a_gpu_that_migd_leaves_alone_calls_for_no_look(bench, setting):
    bench.labels(first=[entry([0], SEVEN)])
    bench.write("/etc/migd.conf.d/site.conf", setting)
    bench.ok("apply")
    bench.seed({0: "7g.40gb"}, 1)
    assert not Signs(bench.host).instances_changed(Settings())


def test_a_pools_job_calls_for_no_look_and_a_slice_made_by_hand_does(bench):
    bench.ok("switch", "all-pool")
    run = bench.start("run", "5gb", "--", "/bin/sh", "-c", "echo ready; exec sleep 600")
    eventually(lambda: "ready" in run.text(1))
    assert not Signs(bench.host).instances_changed(Settings())
    bench.seed({0: "7g.40gb"}, bench.layout().index({}))
    assert Signs(bench.host).instances_changed(Settings())


def test_the_gate_is_shut_while_the_driver_is_away_and_no_service_stops_or_starts_for_that(bench):
    bench.unit(GATE, Wants="stopped.service")
    bench.unit("work.service", Requires=GATE)
    bench.unit("stopped.service", state="inactive", Requires=GATE)
    bench.daemon().ready()
    bench.sim.load_driver(False)
    eventually(lambda: not bench.active(GATE))
    bench.sim.load_driver()
    eventually(lambda: bench.active(GATE))
    assert bench.layout() == [BALANCED] * 2
    assert bench.unit_log() == [f"stop {GATE}", f"start {GATE}"]


def test_the_gate_does_not_wait_for_a_pass_that_is_busy(bench):
    bench.unit(GATE)
    daemon, hook = bench.daemon().ready(), bench.gate()
    bench.hooks(apply_start=hook.script)
    os.kill(daemon.pid, signal.SIGHUP)
    hook.reached()
    bench.sim.load_driver(False)
    eventually(lambda: not bench.active(GATE))
    hook.open()


def test_the_gate_stays_open_if_a_service_would_stop_with_it(bench):
    bench.unit(GATE)
    bench.unit("work.service", BindsTo=GATE)
    daemon = bench.daemon().ready()
    bench.sim.load_driver(False)
    eventually(lambda: "work.service would stop with it" in daemon.text())
    assert bench.unit_log() == []
