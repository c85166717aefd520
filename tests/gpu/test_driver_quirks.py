"""Drivers and cards as they come, seen through the driver edge and through the commands."""

import os
import time
from contextlib import contextmanager

import pytest

from migd.core import catalogue, labels
from migd.core.errors import DriverError
from migd.core.model import Compute
from migd.core.planner import Step
from migd.core.profiles import parse_name
from migd.gpu.driver import Driver
from migd.system import process, sysfs
from tests.support.harness import SEVEN, config, entry

UNKNOWN_CARD = 0x7FFF10DE
PLACEMENT_CALLS = ("GpuInstanceGetComputeInstancePossiblePlacements", "GpuInstanceCreateComputeInstanceWithPlacement")


@contextmanager
def attached(bench, record=None):
    """The driver, and its first GPU."""
    driver = Driver(bench.host, 30, record)
    try:
        yield driver, driver.observe()[0]
    finally:
        driver.release()


@pytest.mark.parametrize(("modeset", "release", "blocks"), [("Y", 580, True), ("N", 580, False), ("Y", 595, False)])
def test_the_drm_module_blocks_a_reset_only_with_modeset_on_older_drivers(node, modeset, release, blocks):
    bench = node(driver=release)
    bench.write("/sys/module/nvidia_drm/parameters/modeset", f"{modeset}\n")
    with attached(bench) as (driver, gpu):
        driver.set_mode(gpu, True)
        assert driver.refresh(gpu).mode != blocks
        if blocks:
            with pytest.raises(DriverError, match="In use"):
                driver.reset([gpu])


def test_the_persistence_daemon_gives_way_to_a_reset_but_not_to_a_mode_switch(node):
    bench = node()
    bench.set(persistenced=[process.identity(bench.holder().pid)])
    with attached(bench) as (driver, gpu):
        driver.set_mode(gpu, True)
        assert (bench.card()["mode"], bench.card()["pending"]) == (False, True)
        driver.reset([gpu])
        assert driver.refresh(gpu).mode


def test_an_ignored_call_answers_well_and_changes_nothing(node):
    bench = node("2xa100-40gb")
    bench.seed({0: ("3g.20gb", [(0, 0)])}, 0)
    before = bench.sim.read()["cards"]
    bench.fault("ignore", times=4)
    with attached(bench) as (driver, gpu):
        instance = gpu.instances[0]
        driver.take(gpu, Step("destroy", instance, instance.computes[0]))
        driver.take(gpu, Step("create", instance, Compute(1, 1)), exact=False)
        driver.set_mode(driver.observe()[1], True)
        driver.reset([gpu])
    assert (bench.struck(), bench.changes(), bench.sim.read()["cards"]) == (True, [], before)


def test_a_slow_call_works_in_the_end(node):
    bench = node("h200")
    bench.fault("slow", on="set-mode", seconds=0.3)
    with attached(bench) as (driver, gpu):
        began = time.monotonic()
        driver.set_mode(gpu, True)
        assert time.monotonic() - began >= 0.3 and driver.refresh(gpu).mode


def divisions(bench):
    """For each GPU instance of the first card, its compute instances as (enum, start)."""
    instances = bench.card()["instances"]
    return {each["start"]: sorted((c["enum"], c["start"]) for c in each["computes"]) for each in instances}


def test_an_instance_that_is_not_divided_needs_neither_placement_call(node):
    bench = node(answers=dict.fromkeys(PLACEMENT_CALLS, "UNKNOWN"))
    bench.seed({0: "7g.40gb"})
    bench.ok("apply", "-c", "all-2g.10gb")
    assert bench.layout() == [{"2g.10gb": 3}]


@pytest.mark.parametrize("quirks", [[], ["last-fit"]], ids=["first-fit", "last-fit"])
@pytest.mark.parametrize("answer", ["NOT_SUPPORTED", "FUNCTION_NOT_FOUND"])
def test_instances_are_divided_wherever_the_driver_would_put_them_itself(node, answer, quirks):
    """The 3c must have the upper half, or the two 2c find no room."""
    bench = node("h100-80gb", answers=dict.fromkeys(PLACEMENT_CALLS, answer), quirks=quirks)
    wanted = {"3c.7g.80gb": 1, "2c.7g.80gb": 2}
    assert (bench.apply(entry("all", wanted)).code, bench.layout()) == (0, [wanted])
    bench.changes()
    assert (bench.apply(entry("all", wanted)).code, bench.changes()) == (0, [])


@pytest.mark.parametrize("model", ["a100-80gb", "h100-80gb"])
def test_a_rollback_brings_back_compute_placements_that_the_driver_would_not_pick(node, model):
    bench = node(model, answers=dict.fromkeys(PLACEMENT_CALLS, "NOT_SUPPORTED"))
    bench.seed({0: ("7g.80gb", [(2, 4), (0, 2)])})
    bench.fault("UNKNOWN", on="create-gi", times=2)
    result = bench.migd("apply", "-c", "all-1g.10gb")
    assert (result.code, divisions(bench)) == (1, {0: [(0, 2), (2, 4)]})
    assert "rollback failed" not in result.said


def test_steering_a_compute_instance_leaves_a_job_beside_it_alone(node):
    bench = node(answers=dict.fromkeys(PLACEMENT_CALLS, "NOT_SUPPORTED"), quirks=["last-fit"])
    bench.seed({0: ("4g.20gb", [(0, 1)])})
    bench.job(0, 0)
    held = bench.card()["instances"][0]["computes"][0]
    assert bench.apply(entry("all", {"1c.4g.20gb": 2})).code == 0
    assert bench.layout() == [{"1c.4g.20gb": 2}] and held in bench.card()["instances"][0]["computes"]


TIGHT_SPLIT = entry("all", {"3c.7g": 2, "1c.7g": 1})


@pytest.mark.parametrize("state", ["off", "on", "divided"])
@pytest.mark.parametrize("known", [True, False], ids=["catalogued", "unknown"])
def test_a_split_that_aligned_slots_cannot_hold_touches_nothing(node, known, state):
    bench = node("h100-80gb", answers=dict.fromkeys(PLACEMENT_CALLS, "NOT_SUPPORTED"))
    if not known:
        bench.set(0, pci_id=UNKNOWN_CARD)
    if state != "off":
        bench.seed({0: "3g.40gb" if state == "on" else ("7g.80gb", [(2, 0)])})
    result = bench.apply(TIGHT_SPLIT)
    assert (result.code, bench.changes(), "does not fit" in result.said) == (2, [], True)


@pytest.mark.parametrize(("model", "code"), [("a100-80gb", 0), ("h100-80gb", 2), ("b200", 2)])
def test_check_knows_which_models_have_aligned_slots(node, model, code):
    assert node().migd("check", "-", "--gpus", model, stdin=config(tight=[TIGHT_SPLIT])).code == code


def test_ampere_holds_the_split_that_hopper_cannot(node):
    bench = node("a100-80gb")
    assert (bench.apply(TIGHT_SPLIT).code, bench.layout()) == (0, [{"3c.7g.80gb": 2, "1c.7g.80gb": 1}])


def test_an_empty_index_may_answer_invalid_argument(node):
    bench = node(quirks=["empty-slot"])
    bench.seed({0: ("3g.20gb", [(0, 2), (1, 0)]), 4: "2g.10gb"})
    with attached(bench) as (_, gpu):
        seen = [compute.uuid for instance in gpu.instances for compute in instance.computes]
    assert seen == [compute["uuid"] for instance in bench.card()["instances"] for compute in instance["computes"]]


@pytest.mark.parametrize(("label", "layout"), [("all-1g.6gb", {"1g.6gb": 4}), ("all-1c.4g", {"1c.4g.24gb": 4})])
def test_low_counts_on_an_a30_are_not_believed(node, label, layout):
    bench = node("a30", quirks=["low-counts"])
    bench.seed({0: "4g.24gb"})
    bench.ok("apply", "-c", label)
    assert bench.layout() == [layout]


def test_the_counts_of_any_other_card_are_believed(node):
    with attached(node(quirks=["low-counts"])) as (_, gpu):
        assert gpu.profiles[0].max_count == 3


@pytest.mark.parametrize("trait", [{"excluded": True}, {"withheld": True}, {"bound_to": "vfio-pci"}], ids=str)
def test_a_card_that_is_left_out_on_purpose_is_not_lost_and_shifts_no_index(node, trait):
    bench = node("3xa100-40gb")
    bench.sim.alter(0, **trait)
    assert (bench.apply(entry([1], SEVEN)).code, bench.layout()) == (0, [None, None, SEVEN])
    bench.ok("apply", "-c", "all-1g.5gb")


def test_a_container_may_be_told_nothing_of_the_cards_that_it_was_not_given(node):
    bench = node("2xa100-40gb")
    bench.sim.alter(0, withheld=True)
    bench.host.path(f"/proc/driver/nvidia/gpus/{bench.card(0)['address']}/information").unlink()
    with attached(bench) as (driver, _):
        assert [gpu.uuid for gpu in driver.observe()] == [bench.card(1)["uuid"]]


@pytest.mark.parametrize("loss", ["lost", "unlisted"])
def test_a_lost_card_beside_those_left_out_is_still_lost(node, loss):
    bench = node("4xa100-40gb")
    bench.sim.alter(0, excluded=True)
    bench.sim.alter(1, withheld=True)
    bench.sim.alter(2, **{loss: True})
    with attached(bench) as (driver, _):
        seen = [(gpu.index, gpu.uuid, gpu.is_lost) for gpu in driver.observe()]
    assert seen == [(0, bench.card(2)["uuid"], True), (1, bench.card(3)["uuid"], False)]


def test_a_driver_file_that_never_answers_does_not_hang_the_run(node, monkeypatch):
    monkeypatch.setattr(sysfs, "INFORMATION_TIMEOUT", 0.2)
    bench = node("2xa100-40gb")
    bench.sim.alter(0, lost=True)
    stalled = bench.host.path(f"/proc/driver/nvidia/gpus/{bench.card(0)['address']}/information")
    stalled.unlink()
    os.mkfifo(stalled)
    assert (bench.apply(entry([1], SEVEN)).code, bench.layout()) == (0, [None, SEVEN])


def with_a_screen(node, gpus="rtx-pro-6000,a100-40gb"):
    bench = node(gpus)
    bench.sim.alter(0, display_mode=True)
    return bench


@pytest.mark.parametrize("asked", ["all-enabled", "all-balanced", "all-pool", "all"])
def test_a_card_in_display_mode_is_passed_over_where_another_can_be_meant(node, asked):
    bench = with_a_screen(node)
    result = bench.migd("apply", "-c", asked) if "-" in asked else bench.apply(entry(asked, {"1g": 1}))
    assert result.code == 0
    assert "display" not in result.said
    assert {gpu for _, gpu in bench.changes()} == {1}


@pytest.mark.parametrize(
    ("gpus", "asked"),
    [
        ("rtx-pro-6000", "all-balanced"),
        ("rtx-pro-6000,t4", "all"),
        ("rtx-pro-6000,a100-40gb", "all-1g.24gb.gfx"),
        ("rtx-pro-6000,a100-40gb", [0]),
    ],
    ids=str,
)
def test_asking_for_mig_in_display_mode_fails_and_names_the_selector(node, gpus, asked):
    bench = with_a_screen(node, gpus)
    result = bench.migd("apply", "-c", asked) if "-" in asked else bench.apply(entry(asked, {"1g": 1}))
    assert (result.code, bench.changes(), "display mode selector" in result.said) == (2, [], True)


def test_a_card_in_display_mode_is_no_obstacle_to_what_does_not_ask_it_for_mig(node):
    bench = with_a_screen(node)
    bench.ok("apply", "-c", "all-1g.5gb")
    assert bench.layout() == [None, SEVEN]
    assert "display" not in bench.ok("apply", "-c", "all-disabled").said
    assert (bench.apply(entry("all", None)).code, bench.apply(entry([0], None)).code) == (0, 0)


@pytest.mark.parametrize(("user", "said", "unsaid"), [(0, "CAP_SYS_ADMIN", "root is needed"), (1000, "root", "CAP_")])
def test_a_refusal_advises_root_only_to_those_who_are_not(node, monkeypatch, user, said, unsaid):
    bench = node(answers={"DeviceGetGpuInstances": "NO_PERMISSION"})
    bench.seed({})
    monkeypatch.setattr(os, "geteuid", lambda: user)
    with pytest.raises(DriverError) as caught, attached(bench):
        pass
    assert said in str(caught.value) and unsaid not in str(caught.value)


def test_a_missing_driver_is_explained_by_the_one_that_has_the_cards(node):
    bench = node("2xh200")
    bench.sim.alter(1, bound_to="vfio-pci")
    bench.sim.load_driver(False)
    result = bench.migd("switch", "all-1g.18gb")
    assert result.code == 1 and "driver is not loaded" in result.said and "vfio-pci" in result.said
    assert bench.card(1)["address"] in result.said and bench.card(0)["address"] not in result.said


def test_no_pci_id_belongs_to_two_models():
    ids = [pci_id for model in catalogue.models().values() for pci_id in model.pci_ids]
    assert len(ids) == len(set(ids))


@pytest.mark.parametrize(("model", "label"), [("h20", "all-3g.48gb"), ("h800", "all-3g.40gb")])
def test_export_models_have_the_profiles_of_their_siblings(node, model, label):
    bench = node(model, driver=535)
    bench.ok("apply", "-c", label)
    assert bench.layout() == [{label[4:]: 2}]


@pytest.mark.parametrize("mode", [False, True], ids=["off", "on"])
def test_a_gpu_with_no_memory_of_its_own_has_0gb_profiles(node, mode):
    bench = node("rtx-pro-6000")
    bench.set(0, pci_id=UNKNOWN_CARD, unified_memory=True, mode=mode, pending=mode)
    result = bench.apply(entry("all", {"2g.0gb+gfx": 1, "1g.0gb+me": 1}))
    assert (result.code, bench.layout()) == (0, [{"2g.48gb+gfx": 1, "1g.24gb+me": 1}]), result.said
    assert "2g.0gb+gfx" in bench.ok("export").out
    assert "all-1g.0gb.me" in bench.ok("list").out
    bench.ok("suggest", "a=50%")
    assert bench.migd("suggest", "a=10gb").code == 2


def test_0gb_is_a_size_and_not_the_lack_of_one(node):
    assert (str(parse_name("1g.0gb")), parse_name("1g.00gb")) == ("1g.0gb", None)
    assert node().apply(entry("all", {"1g.0gb": 1})).code == 2


@pytest.mark.parametrize("label", ["all-1g.18gb", "mine"])
@pytest.mark.parametrize(("release", "warned"), [(535, True), (580, False)])
def test_plan_says_when_it_could_not_check_the_fit(node, label, release, warned):
    bench = node("h200", driver=release)
    bench.set(0, pci_id=UNKNOWN_CARD)
    bench.labels(mine=[entry("all", {"1g": 7})])
    assert ("could not check the fit" in bench.migd("plan", "-c", label).said) == warned


def test_a_lost_gpu_is_not_said_to_hide_its_profiles(node):
    bench = node()
    bench.set(0, lost=True)
    with attached(bench) as (_, gpu):
        assert labels.find("all-1g", {}).select([gpu]).warnings == []


def test_every_instance_is_read(node):
    """Empty ones too, and those of each profile."""
    bench = node()
    bench.seed({0: ("4g.20gb", [(1, 2), (0, 0), (0, 1)]), 4: "1g.5gb", 5: ("1g.5gb+me", []), 6: ("1g.10gb", [])})
    with attached(bench) as (_, gpu):
        assert {each.start: sorted((c.enum, c.start) for c in each.computes) for each in gpu.instances} == divisions(
            bench
        )
