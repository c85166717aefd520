"""What an apply changes, what it leaves, and who it gives way to."""

import os

import pytest

from migd.core import catalogue
from migd.sim.node import cap_minor
from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, THIRDS, entry
from tests.support.sweeps import sampled
from tests.support.waiting import eventually


@pytest.mark.parametrize("driver", sampled([535, 580], quick=[1]))
def test_every_model_is_partitioned_and_a_second_apply_touches_nothing(node, driver):
    bench = node(",".join(catalogue.models()), driver=driver)
    bench.ok("apply", "-c", "all-balanced")
    assert [each and sum(each.values()) for each in bench.layout()] == [
        4,
        4,
        3,
        *[4] * 11,
        3,
        *[4] * 6,
        2,
        2,
        2,
        None,
        None,
    ]
    bench.changes()
    assert bench.ok("apply", "-c", "all-balanced", "--json").json["changed"] is False
    assert (bench.changes(), bench.attached()) == ([], [])


def test_only_what_differs_is_changed(node):
    bench = node("3xa100-40gb")
    bench.seed(BALANCED_AT)
    result = bench.apply(entry([0], BALANCED), entry([1], {"2g.10gb": 2, "3g.20gb": 1}), flags=["--json"]).json
    assert (result["changed_gpus"], result["created"], result["destroyed"]) == ([1], 1, 2)
    assert [gpu for _, gpu in bench.changes()] == [1] * 6


def test_an_impossible_layout_changes_no_gpu_and_names_what_would_work(node):
    bench = node("2xa100-80gb", driver=535)
    result = bench.apply(entry([0], {"1g": 7}), entry([1], {"2g.10gb": 3}))
    assert (result.code, bench.changes()) == (2, [])
    assert "GPU 1 (NVIDIA A100-SXM4-80GB): there is no profile 2g.10gb; use 2g.20gb" in result.err


@pytest.mark.parametrize("driver", [535, 580])
def test_a_gpu_that_the_catalogue_lacks_works(node, driver):
    bench = node("h200", driver=driver)
    bench.set(0, pci_id=0x7FFF10DE)
    assert (bench.apply(entry("all", {"1g.5gb": 7})).code != 0, bench.layout()) == (True, [None])
    bench.ok("apply", "-c", "all-1g.18gb")
    assert bench.layout() == [{"1g.18gb": 7}]


def test_gpus_are_selected_by_uuid_and_address(node):
    bench = node("3xa100-40gb")
    bench.apply(entry(bench.card(2)["uuid"].upper(), SEVEN), entry([bench.card(0)["address"]], THIRDS))
    assert bench.layout() == [THIRDS, None, SEVEN]


def test_an_empty_instance_is_filled_or_removed(node):
    bench = node()
    bench.seed({0: ("2g.10gb", []), 4: ("3g.20gb", [])})
    bench.apply(entry("all", {"3g.20gb": 1}))
    assert [kind for kind, _ in bench.changes()] == ["destroy-gi", "create-ci"]


def test_a_job_keeps_its_compute_instance_while_its_neighbours_change(node):
    bench = node()
    bench.seed({0: ("4g.20gb", [(0, 0), (0, 1), (0, 2), (0, 3)])})
    bench.job(0, 0, compute=3)
    wanted = {"2c.4g.20gb": 1, "1c.4g.20gb": 1}
    assert (bench.apply(entry("all", wanted)).code, bench.layout()) == (0, [wanted])


def test_a_job_in_the_way_is_named_and_no_gpu_changes(node):
    bench = node("2xa100-40gb")
    bench.seed(BALANCED_AT)
    job = bench.job(1, 4)
    result = bench.apply(entry("all", SEVEN))
    assert (result.code, bench.changes()) == (3, [])
    assert f"GPU 1 3g.20gb at slice 4 is in use by PID {job.pid} (sleep, user " in result.err


def test_an_open_capability_blocks_only_its_own_instance(node):
    bench = node()
    bench.seed(BALANCED_AT)
    bench.monitor()
    holder = bench.holder(f"/dev/nvidia-caps/nvidia-cap{cap_minor(bench.card(), 4)}")
    assert f"PID {holder.pid}" in bench.apply(entry("all", SEVEN)).err
    assert bench.apply(entry("all", {"3g.20gb": 1, "1g.5gb": 4})).code == 0


def test_wait_applies_once_the_job_ends_and_gives_up_at_its_deadline(node):
    bench = node("h200")
    job = bench.job()
    assert bench.migd("apply", "-c", "all-enabled", "--wait", "0.2").code == 3
    run = bench.start("switch", "--wait", "all-enabled")
    eventually(lambda: f"waiting: GPU 0 is in use by PID {job.pid}" in run.text())
    bench.end(job)
    assert (run.wait().code, bench.layout()) == (0, [{}])


def test_a_monitor_blocks_a_reset_but_not_a_hopper_mode_change(node):
    bench = node("a100-40gb,h200")
    monitor = bench.monitor(0)
    bench.monitor(1)
    result = bench.migd("apply", "-c", "all-enabled")
    assert (result.code, bench.changes(), f"PID {monitor.pid}" in result.err) == (3, [], True)
    assert (bench.apply(entry([1], {})).code, bench.layout()) == (0, [None, {}])


def test_a_holder_that_nobody_can_see_leaves_no_pending_mode(node):
    bench = node()
    bench.monitor()
    bench.host.path("/dev/nvidia0").rename(bench.host.path("/dev/elsewhere"))
    result = bench.migd("apply", "-c", "all-enabled")
    assert (result.code, bench.card()["pending"], "In use by another client" in result.err) == (1, False, True)


def test_nvidia_drm_is_named_or_on_request_unloaded_and_loaded(node):
    bench = node()
    module = bench.write("/sys/module/nvidia_drm/refcnt", "0").parent
    result = bench.migd("apply", "-c", "all-enabled")
    assert (result.code, "nvidia_drm" in result.err) == (3, True)
    bench.ok("apply", "-c", "all-enabled", env={"MIGD_UNLOAD_DRM": "yes"})
    assert (bench.layout(), module.exists()) == ([{}], True)


def test_only_pending_gpus_are_reset(node):
    bench = node("2xa100-40gb", manual_reset=True)
    bench.seed(BALANCED_AT, 0)
    bench.job(0, 0)
    assert bench.apply(entry("all", BALANCED)).code == 0
    assert [gpu for kind, gpu in bench.changes() if kind == "reset"] == [1]


def test_linked_gpus_are_reset_together_only_when_all_are_idle(node):
    bench = node("3xa100-40gb", manual_reset=True, nvswitch=True)
    bench.seed({4: "2g.10gb"}, 0)
    job = bench.job(0, 4)
    assert (bench.apply(entry([1, 2], SEVEN)).code, bench.changes()) == (3, [])
    bench.end(job)
    assert bench.apply(entry([1, 2], SEVEN)).code == 0
    assert (bench.placements(0), bench.layout()[1:]) == ({4: "2g.10gb"}, [SEVEN] * 2)
    assert [kind for kind, _ in bench.changes()].count("reset") == 1


def test_passthrough_exits_4_and_finishes_after_a_reboot(node):
    bench = node(passthrough=True)
    result = bench.migd("switch", "all-1g.5gb")
    assert (result.code, "needs a reboot" in result.err, bench.card()["pending"]) == (4, True, True)
    assert bench.migd("status", "--json").json["state"] == "reboot-needed"
    bench.sim.reboot()
    bench.ok("apply")
    assert bench.layout() == [SEVEN]


def test_a_skipped_reset_exits_0_and_its_pending_mode_can_be_withdrawn(node):
    bench = node(manual_reset=True)
    bench.ok("apply", "-c", "all-enabled", "--skip-reset")
    assert (bench.card()["mode"], bench.card()["pending"]) == (False, True)
    bench.job()
    bench.ok("apply", "-c", "all-disabled")
    assert (bench.card()["mode"], bench.card()["pending"]) == (False, False)


def test_a_lost_gpu_shifts_no_index_and_fails_only_a_run_that_selects_it(node):
    bench = node("3xa100-40gb")
    bench.set(0, lost=True)
    assert bench.apply(entry([2], THIRDS)).code == 0
    result = bench.apply(entry([0, 1], SEVEN))
    assert (result.code, bench.layout()) == (1, [None, SEVEN, THIRDS])
    assert "GPU 0 (0000:07:00.0): the GPU has fallen off the bus" in result.err


class Bar0:
    """A file in place of an unbound A100's registers."""

    def __init__(self, bench, gpu=0, chip=0x170000A1):
        self.folder = bench.host.path(f"/sys/bus/pci/devices/{bench.card(gpu)['address']}")
        self.file = self.folder / "resource0"
        self.file.write_bytes(bytes(0x119000))
        self[0], self[0x118234], self[0x118F78] = chip, 0x3FF, 0x21

    def __getitem__(self, offset):
        return int.from_bytes(self.file.read_bytes()[offset : offset + 4], "little")

    def __setitem__(self, offset, value):
        with self.file.open("r+b") as file:
            os.pwrite(file.fileno(), value.to_bytes(4, "little"), offset)


DRIVERLESS = ("apply", "--mode-only", "--driverless", "-c")


def test_driverless_writes_the_request_resets_and_reads_back(node):
    bench = node(loaded=False)
    bar = Bar0(bench)
    (bar.folder / "reset").touch()
    assert bench.migd(*DRIVERLESS, "all-enabled").code == 4  # a file does not reset
    assert (bar[0x118F78], (bar.folder / "reset").read_text()) == (0xC021, "1")
    bar[0x1404] = 1 << 15
    assert bench.ok(*DRIVERLESS, "all-enabled", "--json").json["changed"] is False
    bench.ok(*DRIVERLESS, "all-disabled", "--skip-reset")
    assert bar[0x118F78] == 0x8021


def test_driverless_refuses_a_bound_device_and_other_chips_before_any_write(node):
    bench = node("2xa100-40gb")
    bars = Bar0(bench, 0), Bar0(bench, 1, chip=0x180000A1)
    assert "is bound to nvidia" in bench.migd(*DRIVERLESS, "all-enabled").err
    bench.sim.load_driver(False)
    assert "GA100 chip only" in bench.migd(*DRIVERLESS, "all-enabled").err
    assert "needs --mode-only" in bench.migd("apply", "--driverless", "-c", "all-enabled").err
    assert "driver is not loaded" in bench.migd("apply", "-m", "-c", "all-enabled").err
    assert [bar[0x118F78] for bar in bars] == [0x21, 0x21]
