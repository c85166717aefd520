"""A user's query of the GPUs: it makes no busy slice free, and is never in the way of a reset."""

import os
import signal

import pytest

from migd.core.settings import Settings
from migd.slices import availability, pick
from migd.state import needs
from tests.support.harness import entry
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

HALVES = {"3g.20gb": 2}
SAY = ("printenv", "CUDA_VISIBLE_DEVICES")


@pytest.fixture
def lab(node):
    bench = node("2xa100-40gb")
    bench.labels(halves=[entry("all", HALVES)], first_off=[entry([0], None), entry([1], HALVES)])
    bench.ok("switch", "halves")
    return bench


def sessions(bench):
    return bench.sim.read()["sessions"]


def uuid_at(bench, gpu, start):
    return next(each["computes"][0]["uuid"] for each in bench.card(gpu)["instances"] if each["start"] == start)


@pytest.mark.parametrize("fault", ["hang", "crash", "UNKNOWN"])
def test_a_query_that_fails_gives_no_lease(lab, fault):
    lab.select("halves", "MIGD_DRIVER_TIMEOUT=0.2")
    lab.fault(fault, on="init", times=99)
    result = lab.migd("run", "20gb", "--", *SAY)
    assert result.code == 3
    assert "not known to be free" in result.said
    assert not lab.attached()


def test_a_slice_whose_jobs_cannot_be_listed_is_passed_over(lab):
    lab.set(0, answers={"DeviceGetComputeRunningProcesses": "UNKNOWN"})
    assert lab.ok("run", "20gb", "--", *SAY).out.strip() == uuid_at(lab, 1, 0)


def test_nobody_opens_any_gpu_while_a_run_resets_one(lab, monkeypatch):
    monkeypatch.setattr(pick, "RESET_GRACE", 0)
    gate = lab.gate_in_driver("set-mode")
    change = lab.start("switch", "first_off")
    gate.reached()
    before = sessions(lab)
    refused = lab.migd("run", "20gb", "--", "true")
    assert refused.code == 3
    assert "needs a reset" in refused.said
    assert sessions(lab) == before
    gate.open()
    assert change.wait().code == 0


def test_while_a_change_waits_for_a_reset_leases_go_by_its_readings(lab):
    lab.job(0, 0)
    change = lab.start("switch", "first_off", "--wait")
    eventually(lambda: "waiting" in change.text())
    lab.job(1, 0)
    lease = lab.ok("run", "20gb", "--", *SAY)
    assert lease.out.strip() == uuid_at(lab, 1, 4)


def test_while_a_change_waits_for_a_reset_a_user_does_not_open_the_gpus(lab, monkeypatch):
    monkeypatch.setattr(pick, "RESET_GRACE", 0.3)
    lab.job(0, 0)
    change = lab.start("switch", "first_off", "--wait")
    eventually(lambda: "waiting" in change.text())
    os.killpg(change.pid, signal.SIGSTOP)  # so that it makes no new reading
    before = sessions(lab)
    assert lab.migd("run", "20gb", "--", "true").code == 3
    assert sessions(lab) == before


def test_a_query_that_is_slow_to_start_gives_way_to_a_reset(lab):
    lab.fault("hang", on="init")
    user = lab.start("run", "20gb", "--wait", "--", *SAY, env={"MIGD_DRIVER_TIMEOUT": "3600"})
    eventually(lab.struck)
    (looking,) = set(user.children()) - {user.pid}
    lab.hooks(pre_apply_mode=f"while kill -0 {looking}; do sleep 0.02; done")
    lab.select("halves", "MIGD_HOOK_TIMEOUT=10")
    lab.ok("switch", "first_off")
    assert user.wait().out.strip() == uuid_at(lab, 1, 0)


def test_a_change_that_has_stopped_reading_keeps_no_user_away(lab, monkeypatch):
    monkeypatch.setattr(needs, "RESET_CLAIM", 0.3)
    lab.job(0, 0)
    change = lab.start("switch", "first_off", "--wait")
    eventually(lambda: "waiting" in change.text())
    os.killpg(change.pid, signal.SIGSTOP)
    assert lab.ok("run", "20gb", "--", *SAY).out.strip() == uuid_at(lab, 1, 0)


def test_a_slice_whose_users_are_unknown_is_not_shown_as_free(lab):
    lab.set(answers={"DeviceGetComputeRunningProcesses": "UNKNOWN"})
    gpus = availability.with_present_users(lab.host, availability.stored_gpus(lab.host), Settings(), may_ask=True)
    assert availability.free(lab.host, gpus) == []
