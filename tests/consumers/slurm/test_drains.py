"""Drains, deletions and crashes against a stand-in Slurm, which is quick enough to try every step."""

import itertools
import json

import pytest

from migd.daemon import schedule
from tests.support.fake_slurm import TOO_LOW
from tests.support.harness import entry
from tests.support.slurm_node import LINES, RECORD, SEVEN, THREE, TWO, fails, waiting
from tests.support.sweeps import sampled
from tests.support.waiting import eventually


def boot_into(bench, slurm, label):
    """As far as READY=1, with slurmd yet to start."""
    slurm.stop()
    bench.select(label, "MIGD_SLURM=dynamic")
    bench.boot()


@pytest.mark.parametrize(("label", "value"), [("three", THREE), ("two", TWO)])
def test_a_disagreement_is_named_and_the_daemon_resumes_once_a_new_slurmd_has_registered(cluster, label, value):
    """With fewer of the same type, the controller shows the very count that it rejects."""
    bench, slurm = cluster()
    assert f"slurm.conf needs Gres={value}" in fails(bench, "switch", label)
    assert f"Gres={value}" in fails(bench, "status") and f"Gres={value} in slurm.conf" in fails(bench, "doctor")
    assert slurm.reason() == f"migd: slurm.conf needs Gres={value}"
    slurm.log()
    fails(bench, "apply")
    assert slurm.log() == []  # a restart that did not help is not repeated

    bench.daemon().ready()
    slurm.configure(value, on_the_node=False)
    eventually(lambda: slurm.offers(value) and bench.status()["ok"])
    assert slurm.log()[-1] == "resume n1"


def test_a_lower_count_keeps_the_node_drained_although_slurm_takes_it(cluster):
    bench, slurm = cluster()
    slurm.configure(TWO)
    bench.migd("switch", "two")
    assert f"needs Gres={SEVEN}" in fails(bench, "switch", "seven")
    assert (slurm.node()["rejected"], slurm.reason()) == (False, f"migd: slurm.conf needs Gres={SEVEN}")


def test_a_node_is_not_resumed_before_its_new_slurmd_has_registered(cluster):
    bench, slurm = cluster()
    fails(bench, "switch", "two")
    slurm.configure(TWO)
    slurm.update(started=1)  # which is also how it looks once the clock has been set forward
    slurm.log()
    assert "slurmd has not registered" in fails(bench, "apply")
    bench.ok("apply")
    assert slurm.log() == ["start n1", "resume n1"]


@pytest.mark.parametrize("reason", sampled(["fan", "migd: upgrade", "gres/gpu makes errors"], quick=[1]))
@pytest.mark.parametrize("when", ["before", "during"])
def test_an_administrators_drain_stays_and_gets_its_reason_back(cluster, reason, when):
    bench, slurm = cluster()
    if when == "before":
        slurm.drain(reason)
    run = waiting(bench, slurm)
    if when == "during":
        slurm.drain(reason)
    slurm.set(jobs={})
    assert (run.wait().code, slurm.reason()) == (1, reason)
    slurm.configure(THREE)
    bench.ok("apply")
    assert (slurm.reason(), slurm.node()["rejected"]) == (reason, False)


def test_a_drain_made_in_the_middle_of_the_change_is_seen_before_slurmd_restarts(cluster):
    bench, slurm = cluster()
    gate = bench.gate_in_driver()
    run = bench.start("switch", "three")
    gate.reached()
    slurm.drain("fan")
    gate.open()
    assert (run.wait().code, slurm.reason()) == (1, "fan")


def test_a_drain_of_slurms_own_is_not_lifted(cluster):
    bench, slurm = cluster()
    slurm.configure(THREE)
    assert "scontrol update NodeName=n1 State=RESUME" in fails(bench, "switch", "three")
    assert slurm.reason() == TOO_LOW


def test_a_controller_that_is_away_stops_a_change_but_does_not_end_a_wait(cluster):
    bench, slurm = cluster("example")
    slurm.set(away=True)
    bench.changes()
    assert "Unable to contact" in fails(bench, "switch", "three")
    slurm.set(away=False)
    run = waiting(bench, slurm)
    slurm.set(away=True, jobs={})
    eventually(lambda: "for all that migd can tell" in run.text())
    assert bench.changes() == []
    slurm.set(away=False)
    assert run.wait().code == 0 and slurm.offers(THREE)


def test_a_node_that_was_resumed_during_the_wait_is_not_changed_until_it_is_drained_again(cluster):
    bench, slurm = cluster("example")
    run = waiting(bench, slurm)
    with slurm.edit() as state:
        state["read_only"] = True
        state["nodes"]["n1"].update(drained=False, reason="")
    eventually(lambda: "Invalid user id" in run.text())
    slurm.set(jobs={}, read_only=False)
    assert run.wait().code == 0 and slurm.offers(THREE)


@pytest.mark.parametrize("drop_in", ["example", "gres"])
@pytest.mark.parametrize("reason", [None, "fan"])
@pytest.mark.exhaustive
def test_a_crash_after_any_request_loses_neither_a_dynamic_node_nor_its_drain(cluster, drop_in, reason):
    bench, slurm = cluster(drop_in)
    if reason:
        slurm.drain(reason)
    for step in itertools.count(1):
        slurm.set(die_at=step)
        code = bench.migd("switch", "three").code
        slurm.set(die_at=0)
        bench.ok("apply")
        value = THREE if bench.status()["label"] == "three" else SEVEN
        assert (slurm.node()["gres"], slurm.node()["rejected"], slurm.reason()) == (value, False, reason), step
        assert "DRAIN" not in bench.lines("/var/lib/migd/gres.env")[-1]
        if code == 0:
            break
        bench.ok("switch", "seven")
    assert step > 6
    assert ("registered in service" in slurm.log()) == (drop_in == "gres" or not reason)


def test_a_drain_that_is_lifted_while_a_reservation_bars_the_deletion_does_not_come_back(cluster):
    bench, slurm = cluster("example")
    slurm.drain("fan")
    slurm.set(reserved=True)
    assert "busy" in fails(bench, "switch", "three")
    slurm.update(drained=False, reason="")
    fails(bench, "apply")
    assert slurm.reason().startswith("migd:")
    slurm.set(reserved=False)
    bench.ok("apply")
    assert slurm.offers(THREE)


def test_a_slurmd_that_ignores_the_variables_is_deleted_only_once(cluster):
    bench, slurm = cluster("gres")
    slurm.drop_in = "nothing"
    assert f"slurmd must register Gres={THREE}" in fails(bench, "switch", "three")
    fails(bench, "apply")
    assert slurm.log().count("delete") == 1


def test_a_node_is_not_deleted_if_its_slurmd_has_no_unit_to_restart(cluster):
    bench, slurm = cluster("gres")
    (cgroup,) = bench.host.path("/proc").glob("[0-9]*/cgroup")
    cgroup.write_text("0::/user.slice/session-1.scope")
    assert "slurmd has no unit" in fails(bench, "switch", "three")
    assert slurm.log() == [] and slurm.reason()


def test_other_types_are_registered_only_once_the_jobs_are_over(cluster):
    bench, slurm = cluster("example")
    slurm.set(jobs={"n1": [7]})
    bench.select("seven", "MIGD_SLURM=dynamic", "MIGD_SLURM_SHORT_TYPES=yes")
    assert "only after Slurm job 7" in fails(bench, "apply") and slurm.reason()
    slurm.set(jobs={})
    bench.ok("apply")
    assert slurm.offers("gpu:1g.5gb:7")


def test_a_boot_into_the_same_layout_does_not_ask_the_controller(cluster):
    bench, slurm = cluster("example")
    slurm.set(away=True)
    boot_into(bench, slurm, "seven")
    eventually(lambda: bench.status()["ok"])
    assert "unanswered" not in slurm.log()


@pytest.mark.parametrize("reason", sampled([None, "fan"], quick=[1]))
@pytest.mark.parametrize("diskless", [False, True])
def test_a_boot_into_another_layout_is_mended_and_keeps_an_administrators_drain(cluster, reason, diskless):
    bench, slurm = cluster("example")
    if reason:
        slurm.drain(reason)
    if diskless:
        bench.host.path(RECORD).unlink()
    slurm.set(away=True)
    boot_into(bench, slurm, "two")
    slurm.start()
    assert slurm.reason() == TOO_LOW
    slurm.set(away=False)
    eventually(lambda: "delete" in slurm.log())
    eventually(lambda: bench.status()["ok"])
    assert (slurm.node()["gres"], slurm.node()["rejected"], slurm.reason()) == (TWO, False, reason)


def test_a_node_that_was_only_silent_does_not_register_drained(cluster):
    bench, slurm = cluster("example")
    slurm.update(base="DOWN", reason="Not responding")
    bench.ok("switch", "three")
    assert slurm.offers(THREE)


@pytest.mark.parametrize(("drop_in", "said"), [(None, f"needs Gres={THREE}"), ("gres", "slurmd is not running")])
def test_a_change_while_slurmd_is_stopped_is_not_forgotten(cluster, drop_in, said):
    bench, slurm = cluster(drop_in)
    slurm.drain("fan")
    slurm.stop()
    assert said in fails(bench, "switch", "three")
    slurm.start()
    if not drop_in:
        slurm.configure(THREE)
    bench.ok("apply")
    assert (slurm.node()["gres"], slurm.reason()) == (THREE, "fan")


def test_a_drain_that_the_first_release_left_is_ended(cluster):
    bench, slurm = cluster()
    bench.host.path(RECORD).unlink()
    bench.write("/var/lib/migd/drained.json", json.dumps({"version": 1, "drained": True, "shipped": ["slurm"]}))
    slurm.drain(f"migd: slurm.conf needs Gres={SEVEN}")
    bench.ok("apply")
    assert slurm.offers(SEVEN) and slurm.log() == ["resume n1"]


def test_a_lost_gpu_drains_the_node_as_soon_as_the_controller_is_back(cluster, monkeypatch):
    monkeypatch.setattr(schedule, "BACKOFF", (3600,))
    bench, slurm = cluster(gpus=2)
    bench.set(1, lost=True)
    slurm.set(away=True)
    bench.daemon().says("could not be drained")
    slurm.set(away=False)
    assert "GPU 1" in eventually(slurm.reason)


def test_a_lost_gpu_drains_a_node_whose_slurmd_is_stopped(cluster):
    bench, slurm = cluster(gpus=2)
    slurm.stop()
    bench.set(1, lost=True)
    fails(bench, "apply")
    assert "GPU 1" in slurm.reason()


def test_a_dynamic_node_returns_without_a_lost_gpu_that_is_written_off(cluster):
    bench, slurm = cluster("example", gpus=2)
    bench.set(1, lost=True)
    fails(bench, "apply")
    bench.select("seven", "MIGD_SLURM=dynamic", f"MIGD_IGNORE_GPUS={bench.card(1)['address']}")
    bench.ok("apply")
    assert slurm.offers(SEVEN)


def test_the_lines_stay_when_a_gpu_is_lost_that_is_not_selected(cluster):
    bench, slurm = cluster(gpus=2)
    lines = bench.lines(LINES)
    bench.labels(seven=[entry([0], {"1g.5gb": 7})])
    bench.set(1, lost=True)
    bench.ok("apply")
    assert (bench.lines(LINES), slurm.reason()) == (lines, None)


@pytest.mark.parametrize(("drop_in", "outage"), [(None, False), (None, True), ("gres", True)])
def test_the_lines_stay_under_a_job_while_its_slices_are_gone_and_are_read_anew_afterwards(cluster, drop_in, outage):
    bench, slurm = cluster(drop_in, gpus=2)
    lines = bench.lines(LINES)
    slurm.set(jobs={"n1": [7]})
    if outage:
        bench.set(1, lost=True)
        fails(bench, "apply")
        bench.set(1, lost=False)
    bench.seed({}, 1)
    assert (bench.migd("apply").code, bench.lines(LINES), bool(slurm.reason())) == (3, lines, outage)
    slurm.set(jobs={})
    slurm.log()
    bench.ok("apply")
    assert slurm.log() == ["start n1", "resume n1"]


def test_every_node_of_a_host_is_drained_waited_for_and_resumed(cluster):
    bench, slurm = cluster()
    for name in ("cpu1", "cpu2"):
        slurm.configure("", name)
        slurm.start(name)
    slurm.set(jobs={"cpu1": [8]})
    run = bench.start("switch", "two", "--wait")
    eventually(lambda: "Slurm job 8" in run.text())
    assert all(slurm.reason(name) for name in ("n1", "cpu1", "cpu2"))
    slurm.drain("fan", "cpu2")
    slurm.set(jobs={})
    assert "n1 stays drained" in run.wait().said
    slurm.configure(TWO)
    bench.ok("apply")
    assert [slurm.reason(name) for name in ("n1", "cpu1", "cpu2")] == [None, None, "fan"]
