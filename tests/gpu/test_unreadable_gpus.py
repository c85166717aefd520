"""A GPU on which a reading fails is not lost, and turning its MIG off is still tried."""

import json

import pytest

from migd.core import blockers
from migd.core.blockers import Allocation, Impact, Inspection
from migd.core.model import Fault, Gpu
from migd.core.planner import Target, plan_gpu
from migd.state import pool
from tests.support.harness import BALANCED, BALANCED_AT
from tests.support.names import CHAT, LABELS, bind_chat
from tests.support.waiting import eventually

FAILING = "GpuInstanceGetComputeInstances"


def spoil(bench, call=FAILING):
    bench.set(0, answers={call: "UNKNOWN"})
    bench.changes()


@pytest.fixture
def bench(node):
    made = node("2xa100-40gb")
    made.ok("switch", "all-balanced")
    return made


@pytest.mark.parametrize("call", [FAILING, "DeviceGetGpuInstances", "DeviceGetName", "DeviceGetPciInfo"])
def test_it_is_not_lost_and_the_call_is_named(bench, call):
    spoil(bench, call)
    status = bench.status()
    assert status["state"] == "failed"
    assert f"nvml{call}" in status["reason"]
    assert status["gpus"][0]["lost"] is None
    assert f"nvml{call}" in status["gpus"][0]["unreadable"]
    assert " lost" not in bench.migd("status").said + bench.migd("doctor").said


def test_the_metrics_do_not_count_it_as_lost_or_usable(bench):
    bench.select("all-balanced", "MIGD_METRICS_FILE=/run/migd.prom")
    spoil(bench)
    bench.daemon().says("failed")
    assert {"migd_gpus_lost 0", "migd_gpus_unreadable 1", "migd_gpus_usable 1"} <= set(bench.lines("/run/migd.prom"))


def test_no_other_layout_touches_it(bench):
    spoil(bench)
    assert bench.migd("apply", "-c", "all-1g.5gb").code == 1
    assert {gpu for _, gpu in bench.changes()} == {1}


@pytest.mark.parametrize("call", [FAILING, "DeviceGetGpuInstances", "DeviceGetGpuInstanceProfileInfoV"])
def test_all_disabled_clears_it(bench, call):
    spoil(bench, call)
    bench.ok("switch", "all-disabled")
    assert bench.layout() == [None, None]
    assert bench.status()["state"] == "in-place"


def test_a_failure_to_clear_it_names_both_calls(bench):
    spoil(bench)
    bench.fault("NOT_SUPPORTED", on="destroy-ci", gpu=0)
    result = bench.migd("switch", "all-disabled")
    assert result.code == 1
    assert f"nvml{FAILING}" in result.said
    assert "nvmlComputeInstanceDestroy" in result.said
    assert bench.placements() == BALANCED_AT


def test_a_job_keeps_it_from_being_cleared(bench):
    bench.job(0, 4)
    spoil(bench)
    assert bench.migd("switch", "all-disabled").code == 3
    assert bench.changes() == []


def test_a_lease_keeps_it_from_being_cleared(bench):
    lease = bench.start("run", "20gb", "--", "sh", "-c", "echo started; exec sleep 3600")
    eventually(lambda: lease.text(1))
    spoil(bench)
    assert bench.migd("switch", "all-disabled").code == 3
    assert bench.layout() == [BALANCED] * 2


def test_a_slice_that_a_scheduler_has_given_out_keeps_it_from_being_cleared():
    unreadable = Gpu(0, "a", uuid="GPU-0", mode=True, pending=True).failing(Fault.UNREADABLE, "a call failed")
    healthy = Gpu(1, "b", uuid="GPU-1", mode=False, pending=False)
    impact = Impact((unreadable, healthy), (plan_gpu(unreadable, Target(False)),), (), ())

    def blocks(uuid):
        return bool(blockers.find(impact, Inspection(allocations=(Allocation("a pod", frozenset([uuid])),))))

    assert blocks("MIG-of-no-gpu-that-was-read")
    assert not blocks("GPU-1")


def test_a_job_in_its_pool_keeps_it_from_being_cleared(bench):
    bench.ok("switch", "all-pool")
    job = bench.start("run", "20gb", "--", "sh", "-c", "echo started; exec sleep 3600")
    eventually(lambda: job.text(1))
    spoil(bench)
    assert bench.migd("switch", "all-disabled").code == 3
    bench.set(0, answers={})
    job.stop()
    eventually(lambda: not pool.jobs(bench.host))


def test_root_whom_one_instance_refuses_goes_on_with_the_other_gpus(bench):
    bench.set(0, answers={FAILING: "NO_PERMISSION"})
    assert [bool(gpu["unreadable"]) for gpu in bench.status()["gpus"]] == [True, False]


def test_the_daemon_does_not_clear_it_unasked(node, quick):
    bench = node()
    bench.select("all-disabled", "MIGD_DRIFT_INTERVAL=0.1")
    daemon = bench.daemon().ready()
    bench.seed(BALANCED_AT)
    daemon.says("drifted")
    spoil(bench)
    seen = bench.sim.read()["sessions"]
    eventually(lambda: bench.sim.read()["sessions"] > seen + 3)
    assert bench.placements() == BALANCED_AT


def test_whoever_has_one_of_its_slices_open_keeps_it_from_being_cleared(node):
    bench = node("h100-80gb")
    bench.ok("switch", "all-balanced")
    bench.holder(*bench.status()["gpus"][0]["slices"][-1]["files"])
    spoil(bench)
    assert bench.migd("switch", "all-disabled").code == 3
    assert bench.changes() == []


def test_it_shares_the_reset_of_the_gpus_that_it_is_linked_with(node):
    bench = node("2xa100-40gb", nvswitch=True, manual_reset=True)
    bench.ok("switch", "all-balanced")
    spoil(bench)
    bench.ok("switch", "all-disabled")
    assert bench.layout() == [None, None]


def test_a_mode_that_fails_after_it_was_cleared_is_not_left_pending(bench):
    bench.set(manual_reset=True)
    spoil(bench)
    bench.fault("UNKNOWN", on="reset", times=99)
    assert bench.migd("switch", "all-disabled").code == 1
    assert bench.card(0)["pending"]


def test_one_that_refuses_root_keeps_no_other_gpu_from_being_cleared(bench):
    bench.set(0, answers=dict.fromkeys([FAILING, "GpuInstanceGetComputeInstanceById"], "NO_PERMISSION"))
    assert bench.migd("apply", "-c", "all-disabled").code == 1
    assert bench.layout() == [BALANCED, None]


def test_one_that_stays_unreadable_is_said_to_have_been_cleared(bench):
    spoil(bench, "DeviceGetName")
    assert "MIG is off now" in bench.migd("apply", "-c", "all-disabled").said
    assert bench.layout() == [None, None]


def test_bound_services_stop_and_hooks_run_before_it_is_cleared(node):
    bench = node()
    bench.labels(**LABELS)
    bench.ok("switch", "lab")
    bind_chat(bench)
    bench.hooks(pre_apply_config="cp systemd.json units-then.json")
    spoil(bench)
    bench.ok("switch", "all-disabled")
    assert json.loads(bench.host.path("/units-then.json").read_text())["units"][CHAT]["state"] != "active"
