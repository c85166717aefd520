"""A switch whose label is not saved leaves the node as it found it, and a boot gives each free GPU its layout."""

import os
import signal

import pytest

from tests.support.harness import BALANCED, SEVEN, THIRDS, entry
from tests.support.names import MIXED, named, published
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

DCGM = "nvidia-dcgm.service"
BY_HAND = {0: "3g.20gb", 6: "1g.5gb"}


@pytest.fixture
def bench(node):
    """GPU 0 has drifted, so that going back is not the same as applying the selection."""
    made = node("3xa100-40gb")
    made.unit(DCGM)
    made.ok("switch", "all-2g")
    made.ok("switch", "all-balanced")
    made.seed(BY_HAND, 0)
    made.before = placements(made)
    made.changes()
    made.unit_log()
    return made


def placements(bench):
    return [bench.placements(gpu) for gpu in range(len(bench.layout()))]


def test_a_failure_on_one_gpu_takes_the_earlier_ones_back_and_spares_the_later(bench):
    bench.fault("NOT_SUPPORTED", on="create-gi", gpu=1)
    result = bench.migd("switch", "all-1g", "--json")
    assert result.code == 1
    assert placements(bench) == bench.before
    assert not result.json["changed"]
    assert 2 not in {gpu for _, gpu in bench.changes()}
    assert bench.unit_log() == [f"stop {DCGM}", f"start {DCGM}"]
    assert [gpu["ending"] for gpu in bench.ok("history", "--json").json["changes"][-1]["gpus"]] == ["put back"] * 2
    bench.ok("undo")
    assert bench.layout() == [THIRDS] * 3


def test_a_conf_that_cannot_be_saved_takes_the_gpus_and_the_names_back(node):
    bench = node("2xa100-40gb")
    bench.labels(
        old=[named(MIXED, chat="1g.5gb"), entry([1], SEVEN)], new=[named(MIXED, chat="3g.20gb"), entry([1], THIRDS)]
    )
    bench.ok("switch", "old")
    names = published(bench)
    bench.hooks(pre_apply_config="mkdir -p etc/migd.conf.d; echo MIGD_SELECTED_CONFIG=old >etc/migd.conf.d/a.conf")
    assert bench.migd("switch", "new").code == 1
    assert bench.layout() == [MIXED, SEVEN]
    assert published(bench) == names


def test_a_label_that_only_renames_and_is_not_saved_gives_no_name(node):
    bench = node()
    bench.labels(old=[named(MIXED, chat="1g.5gb")], new=[named(MIXED, chat="3g.20gb")])
    bench.ok("switch", "old")
    names = published(bench)
    bench.hooks(apply_start="mkdir -p etc/migd.conf.d; echo MIGD_SELECTED_CONFIG=old >etc/migd.conf.d/a.conf")
    assert bench.migd("switch", "new").code == 1
    assert published(bench) == names


def test_no_gpu_is_taken_apart_to_go_back_while_the_driver_refuses_everything(bench):
    bench.fault("NO_PERMISSION", on="create-gi", skip=1, times=10**6)
    assert "not back yet" in bench.migd("switch", "all-7g").said
    assert bench.layout()[0] == {"7g.40gb": 1}


def test_a_switch_to_the_selected_layout_keeps_what_it_has_reached(bench):
    bench.seed(BY_HAND, 1)
    bench.fault("NOT_SUPPORTED", on="create-gi", gpu=1)
    assert bench.migd("switch", "all-balanced").code == 1
    assert bench.layout()[0] == BALANCED


def test_a_lost_gpu_is_refused_before_anything_stops(bench):
    bench.set(2, lost=True)
    assert bench.migd("switch", "all-1g").code == 2
    assert bench.changes() == bench.unit_log() == []


def test_ctrl_c_goes_back(bench):
    gate = bench.gate_in_driver(gpu=1)
    run = bench.start("switch", "all-1g")
    gate.reached()
    os.kill(run.pid, signal.SIGINT)
    gate.open()
    assert run.wait().code == 1
    assert placements(bench) == bench.before
    assert bench.active(DCGM)


def test_a_second_ctrl_c_leaves_the_rest_to_the_daemon(bench):
    there = bench.gate_in_driver(on="create-gi", gpu=1)
    run = bench.start("switch", "all-7g")
    there.reached()
    os.kill(run.pid, signal.SIGINT)
    back = bench.gate_in_driver(on="create-gi", gpu=0)
    there.open()
    back.reached()
    os.kill(run.pid, signal.SIGINT)
    back.open()
    assert "not back yet" in run.wait().said
    assert bench.layout()[1] == {"7g.40gb": 1}
    assert bench.active(DCGM)
    bench.write("/run/migd/upgraded", "")
    bench.daemon().says("drifted: GPU 0")
    assert placements(bench) == bench.before


def test_going_back_ends_no_job_and_the_daemon_finishes_it(bench):
    bench.write("/run/migd/upgraded", "")
    daemon = bench.daemon().ready()
    gate = bench.gate_in_driver(on="create-gi", gpu=1)
    run = bench.start("switch", "all-7g")
    gate.reached()
    on_the_new_slice, late = bench.job(0, 0), bench.job(2, 4)
    gate.open()
    assert run.wait().code == 3
    assert placements(bench) == [{0: "7g.40gb"}, *bench.before[1:]]
    daemon.says("the switch to all-7g by root (migd switch) was not saved, and GPU 0 cannot go back yet")
    assert not bench.status()["ready"]
    bench.end(on_the_new_slice)
    daemon.says("drifted: GPU 0")
    assert placements(bench) == bench.before
    assert late.poll() is None


def test_a_killed_switch_is_no_undo_point_and_blames_nobody_else(bench):
    bench.ok("apply")
    bench.kill_at(25, "switch", "all-1g")
    assert "drifted" not in bench.migd("status").said
    assert "gpu-not-put-back" in dict(bench.conditions())
    assert bench.ok("undo", "--dry-run", "--json").json["label"] == "all-balanced-undo1"  # from before the apply


def test_a_switch_that_is_killed_just_after_it_has_saved_its_label_stays(bench, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("migd.state.journal.Journal.keep_switch", lambda _: os._exit(9))
        assert bench.start("switch", "all-1g").wait().code == 9
    assert bench.apply(entry("all", {"7g": 2})).code == 2  # any run would put the journal's GPUs back
    assert bench.layout() == [SEVEN] * 3


@pytest.fixture
def hoppers(node):
    made = node("2xh100-80gb")
    made.ok("switch", "all-7g")
    made.sim.reboot()
    return made


@pytest.mark.parametrize("conf", sampled(["all-7g", "a-slip"], quick=[0, 1]))
def test_a_boot_gives_the_free_gpu_its_layout_and_the_taken_one_later(hoppers, conf):
    hoppers.select(conf)
    job = hoppers.job(0)
    hoppers.daemon().ready()
    assert hoppers.layout() == [None, {"7g.80gb": 1}]
    hoppers.end(job)
    eventually(lambda: hoppers.layout() == [{"7g.80gb": 1}] * 2)


def test_a_boot_does_not_roll_under_slurm(hoppers, monkeypatch):
    monkeypatch.setattr("migd.run.goal.under_slurm", lambda *_: True)
    hoppers.job(0)
    hoppers.daemon().ready()
    assert hoppers.layout() == [None, None]


def test_a_new_selection_stays_all_or_nothing_at_boot(hoppers):
    hoppers.select("all-1g")
    hoppers.job(0)
    hoppers.daemon().ready()
    assert hoppers.layout() == [None, None]


@pytest.mark.parametrize("cut_off", sampled([False, True]), ids=["a boot", "one that cuts a switch off"])
def test_the_condition_names_the_service_that_came_too_early_and_the_line_that_it_lacks(hoppers, cut_off):
    if cut_off:
        hoppers.kill_at(3, "switch", "all-1g")
        hoppers.sim.reboot()
    hoppers.unit("migd.service")
    hoppers.unit("serve.service", hoppers.job(0))
    hoppers.unit("orderly.service", hoppers.job(1), After="migd.service")
    hoppers.daemon().ready()
    eventually(lambda: hoppers.status()["state"] == "waiting")
    condition = hoppers.status()["conditions"][0]
    assert "serve.service started before the layout was there, since it lacks After=migd.service" in condition["text"]
    assert "systemctl edit serve.service" in condition["remedy"]
    assert "orderly" not in condition["remedy"]
