"""Each fault shows beside every other, to `status`, the daemon and the metrics alike, until it is mended."""

import os
import re
import signal
from itertools import combinations
from typing import NamedTuple

import pytest

from migd.daemon import passes, schedule, signs
from migd.state import store
from migd.state.drain import Unready
from migd.state.node import present_driver_load
from migd.state.pool import FaultyGpu, FaultyGpus
from tests.support.harness import BALANCED
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

DCGM, RIVAL = "nvidia-dcgm.service", "/etc/systemd/system/multi-user.target.wants/nvidia-mig-manager.service"
SETTINGS = ("MIGD_METRICS_FILE=/migd.prom", "MIGD_DRIFT_INTERVAL=0.2")


class Fault(NamedTuple):
    kind: str
    words: str
    begin: object
    mend: object


def fail_a_hook(bench):
    bench.write("/broken", "")
    bench.migd("apply")


def mend_the_hook(bench):
    bench.host.path("/broken").unlink()
    bench.migd("apply")


def unplug(bench):
    bench.absent = bench.unplug(3)


def plug_in(bench):
    with bench.sim.edit() as state:
        state["cards"].append(bench.absent)
    bench.sim.alter(3)


# In an order in which each can be brought about beside any that comes before it.
FAULTS = [
    Fault("hook-failed", "apply-exit hook", fail_a_hook, mend_the_hook),
    Fault("unit-down", DCGM, lambda b: b.alter_unit(DCGM, "failed"), lambda b: b.alter_unit(DCGM, "inactive")),
    Fault("gpu-absent", "absent from the bus", unplug, plug_in),
    Fault("gpu-lost", "GPU 1 (", lambda b: b.set(1, lost=True), lambda b: b.set(1, lost=False)),
    Fault("layout", "no longer as selected", lambda b: b.seed({}, 0), lambda b: b.seed(b.placed, 0)),
    Fault("rival-manager", "nvidia-mig-manager", lambda b: b.write(RIVAL, ""), lambda b: b.host.path(RIVAL).unlink()),
    Fault(
        "mistake",
        "hooks.yaml",
        lambda b: b.write("/etc/migd/hooks.yaml", "hooks: ["),
        lambda b: b.hooks(apply_exit="! test -e broken"),
    ),
]


@pytest.fixture
def bench(node):
    made = node("4xa100-40gb")
    made.unit(DCGM)
    made.hooks(apply_exit="! test -e broken")
    made.select("all-balanced", *SETTINGS)
    made.ok("apply")
    made.placed = made.placements(0)
    return made


def all_agree_on(bench, daemon, *faults):
    def told():
        line = [each for each in daemon.heard if each.startswith("STATUS=")][-1]
        by_the_daemon = {fault.kind for fault in FAULTS if fault.words in line}
        metrics = set(re.findall(r'migd_condition\{kind="(.*)"\} 1', "\n".join(bench.lines("/migd.prom"))))
        return by_the_daemon, metrics

    kinds = {fault.kind for fault in faults}
    eventually(lambda: told() == (kinds, kinds) and {kind for kind, _ in bench.conditions()} == kinds)


PAIRS = list(combinations(FAULTS, 2))


@pytest.mark.parametrize(
    ("mended", "other"), sampled([*PAIRS, *(pair[::-1] for pair in PAIRS)], quick=[0]), ids=lambda fault: fault.kind
)
def test_two_faults_are_both_named_and_mending_one_removes_only_its_line(bench, mended, other):
    daemon, pair = bench.daemon().ready(), (mended, other)
    if mended.kind == "hook-failed" and other.kind in ("mistake", "layout"):
        mended, other = other, mended  # the run that tries the hook again needs good files, and repairs drift
    for fault in sorted(pair, key=FAULTS.index):
        fault.begin(bench)
    all_agree_on(bench, daemon, *pair)
    mended.mend(bench)
    all_agree_on(bench, daemon, other)


@pytest.mark.parametrize("file", ["/etc/migd.conf.d/slip.conf", "/etc/migd/config.yaml"])
def test_a_mistake_in_any_file_hides_no_drift(bench, file):
    daemon = bench.daemon().ready()
    bench.write(file, "nonsense: [")
    daemon.says(file)
    bench.seed({}, 0)
    daemon.says("no longer as selected")
    assert [kind for kind, _ in bench.conditions()] == ["layout", "mistake"]


def test_a_job_in_the_way_shows_beside_a_mistake_for_as_long_as_it_runs(bench):
    job = bench.job(0, 4)
    bench.select("all-1g")
    daemon = bench.daemon().ready()
    bench.select("all-1g", "nonsense")
    daemon.says("nonsense")
    assert [kind for kind, _ in bench.conditions()] == ["layout", "mistake"]
    bench.end(job)
    assert [kind for kind, _ in bench.conditions()] == ["mistake"]


def test_a_mistake_clears_no_failed_hook(bench):
    bench.hooks(apply_start="false")
    daemon = bench.daemon().ready()
    bench.select("all-balanced", "nonsense")
    daemon.says("nonsense")
    assert [kind for kind, _ in bench.conditions()] == ["mistake", "hook-failed"]


def test_with_nothing_selected_a_mistake_and_a_failed_hook_show_until_they_are_mended(bench):
    bench.write("/etc/migd.conf", "# nothing")
    bench.write("/broken", "")
    bench.migd("apply", "-c", "all-balanced")
    bench.write("/etc/migd/hooks.yaml", "hooks: [")
    daemon = bench.daemon().ready()
    assert [kind for kind, _ in bench.conditions()] == ["mistake", "hook-failed"]
    bench.hooks(apply_exit="true")
    daemon.says("nothing selected")


def test_a_lost_card_that_is_ignored_since_the_last_reading_is_no_fault(bench):
    bench.write("/etc/migd.conf", "# nothing")
    bench.set(1, lost=True)
    bench.migd("apply", "-c", "all-balanced")
    daemon = bench.daemon().ready()
    daemon.says("GPU 1 (")
    bench.write("/etc/migd.conf", "MIGD_IGNORE_GPUS=1")
    daemon.says("nothing selected")


def test_the_daemon_applies_the_selection_once_the_rival_has_gone(bench, monkeypatch):
    monkeypatch.setattr(signs, "POLL", 0.05)
    bench.write(RIVAL, "")
    bench.select("all-7g")
    daemon = bench.daemon().ready()
    bench.host.path(RIVAL).unlink()
    daemon.says("all-7g: in place")


def test_a_refused_command_passes_on_the_drift_that_it_has_seen(bench):
    bench.seed({0: "7g.40gb"}, 0)
    bench.job(0, 0)
    assert bench.migd("switch", "all-1g").code == 3
    assert 'migd_condition{kind="layout"} 1' in bench.lines("/migd.prom")


def test_a_well_node_has_no_condition_and_a_fault_has_a_remedy_and_a_time(bench):
    assert bench.status()["conditions"] == []
    fail_a_hook(bench)
    (first,) = bench.status()["conditions"]
    assert first["remedy"] in bench.migd("status").said
    bench.migd("apply")
    assert bench.status()["conditions"] == [first]
    assert first["since"] > 0


def test_a_scheduler_that_is_not_ready_shows_while_a_run_is_under_way(bench):
    store.save(bench.host, Unready("the node stays cordoned"))
    gate = bench.gate_in_driver()
    bench.start("apply", "-c", "all-1g")
    gate.reached()
    assert ("scheduler", "the node stays cordoned") in bench.conditions()
    gate.open()


def test_an_opening_hook_that_fails_for_the_selection_shows_though_the_gpus_match(bench):
    bench.hooks(apply_start='test "$MIGD_RUN_LABEL" = all-balanced && ! test -e broken')
    assert bench.migd("switch", "all-1g").code == 1
    assert bench.conditions() == []
    fail_a_hook(bench)
    assert [kind for kind, _ in bench.conditions()] == ["hook-failed"]


def test_a_crashed_pass_hides_no_other_fault_and_no_command_clears_it(bench, monkeypatch):
    monkeypatch.setattr(schedule, "STEEP_BACKOFF", (3600,))
    real = passes._keep
    monkeypatch.setattr(passes, "_keep", lambda *args: os._exit(9) if bench.has("/crash") else real(*args))
    bench.select("all-balanced")
    unplug(bench)
    daemon = bench.daemon().ready()
    bench.write("/crash", "")
    os.kill(daemon.pid, signal.SIGHUP)
    daemon.says("ended unexpectedly")
    daemon.says("absent from the bus")
    bench.ok("apply")
    assert [kind for kind, _ in bench.conditions()] == ["daemon-crashed", "gpu-absent"]


def test_the_daemon_notices_a_card_that_leaves_with_no_look(bench, monkeypatch):
    monkeypatch.setattr(signs, "POLL", 0.05)
    bench.select("all-balanced", "MIGD_DRIFT_INTERVAL=0")
    daemon = bench.daemon().ready()
    unplug(bench)
    daemon.says("absent from the bus")


def test_a_switch_that_waits_is_a_note(bench):
    job = bench.job(0, 4)
    run = bench.start("switch", "all-1g", "--wait")
    eventually(lambda: "waiting:" in run.text())
    assert "`migd switch` to all-1g by root" in bench.ok("status").said
    run.stop()
    bench.end(job)
    assert bench.status()["notes"] == []
    assert bench.layout() == [BALANCED] * 4


@pytest.mark.parametrize("ending", sampled(["a change", "a reload", "ignoring it"], quick=[0, 1]))
def test_a_gpu_on_which_the_pool_has_failed_is_a_condition_that_no_idle_switch_ends(bench, ending):
    bench.ok("switch", "all-pool")
    daemon, faulty = bench.daemon().ready(), FaultyGpu(bench.card(0)["uuid"], 0, "GPU 0 has failed", 1.0)
    store.save(bench.host, FaultyGpus([faulty], present_driver_load(bench.host)))
    daemon.says("GPU 0 has failed")
    bench.ok("switch", "all-pool")
    assert bench.conditions() == [("pool", "GPU 0 has failed")]
    if ending == "a change":
        bench.ok("set", "3", "off")
    elif ending == "a reload":
        os.kill(daemon.pid, signal.SIGHUP)
    else:
        bench.select("all-pool", "MIGD_IGNORE_GPUS=0")
    daemon.says("in place")
