"""migd asks NVIDIA's library as NVIDIA's own programs do, and has a way on where it asks for more."""

import os
import signal

import pytest

from migd.gpu import worker
from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, entry
from tests.support.waiting import eventually

PLACED_COMPUTE = "GpuInstanceCreateComputeInstanceWithPlacement"
PROCESS_LIST = "DeviceGetComputeRunningProcesses"
FOUR = (0, 2, 4, 6)
SHORT_OF_SMS = dict.fromkeys(FOUR, ("1g.20gb", [(0, 0)]))  # as mig-parted makes them


def compute_enums(bench):
    return [compute["enum"] for instance in bench.card()["instances"] for compute in instance["computes"]]


def sessions(bench):
    return bench.sim.read().get("sessions", 0)


def test_slices_of_one_profile_are_made_and_read_on_gpus_of_one_model(node):
    bench = node("2xh100-80gb")
    bench.ok("switch", "all-1g.10gb")
    assert bench.layout() == [{"1g.10gb": 7}] * 2
    bench.ok("assert", "-c", "all-1g.10gb")


@pytest.mark.parametrize(("gpus", "expected"), [("3xh100-80gb", 1), ("3xa100-40gb", 4)])
def test_the_driver_is_opened_anew_only_after_a_change_of_mode_on_ampere(node, gpus, expected):
    bench = node(gpus)
    bench.ok("switch", "all-balanced")
    assert sessions(bench) == expected


def test_no_session_is_begun_between_a_change_of_mode_and_its_reset(node):
    bench = node(manual_reset=True)
    bench.ok("switch", "all-balanced")
    assert sessions(bench) == 2


def test_ctrl_c_after_a_change_of_mode_does_not_kill_the_process_that_holds_the_driver(node):
    bench = node("2xa100-40gb")
    gate = bench.gate()
    bench.fault("slow", on="set-mode", seconds=f"trap '' INT; {gate.script}")
    run = bench.start("apply", "-c", "all-balanced")
    gate.reached()
    os.killpg(run.pid, signal.SIGINT)
    gate.open()
    result = run.wait()
    assert "crashed" not in result.said
    assert bench.layout() == [BALANCED, None]


def test_a_change_of_mode_keeps_its_time_after_sigterm(node, monkeypatch):
    monkeypatch.setattr(worker, "STOP_GRACE", 0)
    bench = node("rtx-pro-4500")
    gate = bench.gate_in_driver("set-mode")
    run = bench.start("selftest", 0, "--report", bench.host.root / "report.md", stdin="erase GPU 0\n")
    gate.reached()
    os.kill(run.pid, signal.SIGTERM)
    with pytest.raises(AssertionError):
        eventually(lambda: "did not answer" in run.text(), 0.5)
    gate.open()
    assert "nvmlDeviceSetMigMode" not in run.wait().said


@pytest.mark.parametrize("kind", ["set-mode", "create-gi", "create-ci", "destroy-ci", "destroy-gi"])
def test_a_change_that_may_have_been_made_is_not_repeated_before_a_new_reading(node, kind):
    bench = node("h100-80gb")
    if kind != "set-mode":
        bench.seed({0: "7g.80gb"})
    bench.fault("doubt", on=kind)
    assert bench.apply(entry("all", {"1c.3g.40gb": 1})).code == 0
    assert bench.layout() == [{"1c.3g.40gb": 1}]
    assert [made for made, _ in bench.changes()].count(kind) == 1


def test_an_a30_is_planned_from_the_catalogue_until_mig_is_on(node):
    bench = node("a30")
    bench.ok("set", "0", "14,14")
    assert bench.layout() == [{"1g.6gb": 2}]


def test_the_catalogue_has_the_placements_that_the_driver_refuses(node):
    bench = node(answers={"DeviceGetGpuInstancePossiblePlacements": "NOT_SUPPORTED"})
    bench.ok("switch", "all-balanced")
    assert bench.layout() == [BALANCED]


def test_a_profile_with_no_placements_is_skipped_and_its_instances_are_not(node):
    bench = node()
    bench.seed({0: "3g.20gb"})
    bench.set(0, pci_id=0x7FFF10DE, unplaced=["3g.20gb", "2g.10gb"])
    assert [each["profile"] for each in bench.status()["gpus"][0]["slices"]] == ["3g.20gb"]
    assert bench.apply(entry("all", SEVEN)).code == 0


def test_an_instance_is_listed_though_it_lies_at_none_of_its_profiles_placements(node):
    bench = node()
    bench.seed({0: "1g.5gb", 4: "3g.20gb"})
    with bench.sim.edit() as state:
        state["cards"][0]["instances"].append({"id": 9, "profile": 5, "start": 1, "size": 4, "computes": []})
    assert len(bench.status()["gpus"][0]["slices"]) == 3


def test_compute_instances_stay_where_the_driver_puts_them(node):
    bench = node(quirks=["last-fit"], answers={PLACED_COMPUTE: "UNKNOWN"})
    bench.seed({})
    assert bench.apply(entry("all", {"1c.4g.20gb": 2})).code == 0
    assert [kind for kind, _ in bench.changes()] == ["create-gi", "create-ci", "create-ci"]


def test_a_boot_asks_for_no_placement_that_the_plain_call_gives(node):
    bench = node(answers={PLACED_COMPUTE: "UNKNOWN"})
    bench.ok("switch", "all-1c.7g.40gb")
    bench.boot()
    assert bench.layout() == [{"1c.7g.40gb": 7}]


def test_a_new_slice_has_all_its_sms(node):
    bench = node("h100-80gb")
    bench.ok("switch", "all-1g.20gb")
    assert compute_enums(bench) == [7] * 4
    assert "SMs" not in bench.migd("doctor").said


def test_the_usual_compute_profile_will_do_if_the_larger_is_refused(node):
    bench = node("h100-80gb")
    bench.fault("NOT_SUPPORTED", on="create-ci")
    assert bench.apply(entry("all", {"1g.20gb": 1})).code == 0
    assert compute_enums(bench) == [0]


@pytest.mark.parametrize("selected", ["all-1g.20gb", "mistyped"], ids=["selection", "fallback"])
def test_slices_that_are_short_of_sms_are_named_and_stay_until_the_next_boot(node, selected):
    bench = node("h100-80gb")
    bench.seed(SHORT_OF_SMS)
    bench.ok("switch", "all-1g.20gb")
    assert bench.changes() == []
    assert "1g.20gb at slice 0 has 16 of its 26 SMs" in bench.migd("doctor").said
    bench.select(selected)
    bench.boot()
    assert compute_enums(bench) == [7] * 4


def test_restore_brings_back_slices_that_are_short_of_sms(node):
    bench = node("h100-80gb")
    bench.seed(SHORT_OF_SMS)
    bench.ok("checkpoint", "-f", bench.host.root / "before.json")
    bench.ok("switch", "all-enabled")
    bench.ok("restore", "-f", bench.host.root / "before.json")
    assert compute_enums(bench) == [0] * 4


@pytest.mark.parametrize("answer", ["UNKNOWN", "NO_PERMISSION"])
def test_a_gpu_whose_jobs_cannot_be_listed_is_changed_while_nobody_has_it_open(node, answer):
    bench = node("h100-80gb", answers={PROCESS_LIST: answer})
    bench.ok("switch", "all-7g.80gb")
    (gpu,) = bench.status()["gpus"]
    assert gpu["lost"] is None
    assert gpu["slices"][0]["users"] is None
    assert f"nvml{PROCESS_LIST}" in bench.migd("doctor").said


def test_where_jobs_cannot_be_listed_whoever_has_the_gpu_open_counts_as_one(node):
    bench = node(answers={PROCESS_LIST: "UNKNOWN"})
    bench.seed(BALANCED_AT)
    holder = bench.holder("/dev/nvidia0")
    result = bench.apply(entry("all", SEVEN))
    assert result.code == 3
    assert f"PID {holder.pid}" in result.said
    assert bench.changes() == []


@pytest.mark.parametrize("has_a_job", [False, True])
def test_the_list_of_mps_clients_matters_only_where_a_server_may_run(node, has_a_job):
    bench = node(answers={"DeviceGetMPSComputeRunningProcesses": "UNKNOWN"})
    if has_a_job:
        bench.job()
    assert (bench.status()["gpus"][0]["users"] is None) == has_a_job


@pytest.mark.parametrize(("release", "is_warned"), [(86, True), (104, False)])
def test_doctor_warns_of_the_drivers_whose_process_lists_are_broken(node, release, is_warned):
    assert ("535.104 can list" in node(driver=535, release=release).migd("doctor").said) == is_warned


def test_vera_rubin_has_the_profiles_that_were_read_from_a_tray(node):
    listed = node().ok("list", "--gpus", "Vera Rubin").out
    assert "all-1g.35gb.me.all" in listed
    assert "all-7g.280gb" in listed
