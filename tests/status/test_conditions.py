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
    ("mended", "other"), sampled([*PAIRS, *(pair[::-1] for pair in PAIRS)], quick=[0, 13]), ids=lambda fault: fault.kind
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
