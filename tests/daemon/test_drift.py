"""With MIGD_DRIFT_ACTION=report, slices that were made by hand go only when somebody asks for that."""

import os
import signal

import pytest

from migd.daemon import loop, schedule
from tests.support.harness import BALANCED, SEVEN, THIRDS, entry
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

BY_HAND = {"7g.40gb": 1}
MINE = [entry("all", BALANCED)]


@pytest.fixture
def bench(node, monkeypatch):
    """It lists in /passes each pass that saw to the selection, once the daemon has taken in its result.

    The end of the pass itself is too early: a daemon that is killed just then still owes what it was asked for.
    """
    made, real = node("2xa100-40gb"), loop.Daemon._listen

    def listen(self, others, timeout):
        child = self._child
        real(self, others, timeout)
        if child and not self._child and child.pass_request.reason not in loop._SIDE_PASSES:
            with open(made.host.path("/passes"), "a") as file:
                print(child.pass_request.reason.value, file=file)

    monkeypatch.setattr(loop.Daemon, "_listen", listen)
    made.labels(mine=MINE)
    made.select("mine")
    return made


@pytest.fixture
def daemon(bench):
    """It has put the selection in place, and then somebody has cut GPU 1 anew."""
    running = after(bench, bench.daemon)
    bench.seed({0: "7g.40gb"}, 1)
    return running


def after(bench, action):
    """Do something, and wait until the daemon has made a pass."""
    before = len(bench.lines("/passes"))
    result = action()
    eventually(lambda: len(bench.lines("/passes")) > before)
    return result


IDLE_EDITS = {
    "chmod": lambda bench: bench.host.path("/etc/migd.conf").chmod(0o640),
    "the same bytes": lambda bench: bench.select("mine"),
    "a comment": lambda bench: bench.select("mine", "# Reviewed in March"),
    "a setting": lambda bench: bench.select("mine", "MIGD_HOOK_TIMEOUT=5m"),
    "a drop-in": lambda bench: bench.write("/etc/migd.conf.d/site.conf", "MIGD_SELECTED_CONFIG=mine"),
    "an ignored card": lambda bench: bench.select("mine", "MIGD_IGNORE_GPUS=0"),
    "a hook": lambda bench: bench.hooks(apply_exit="true"),
    "another label": lambda bench: bench.labels(mine=MINE, other=[entry("all", None)]),
    "another node's cards": lambda bench: bench.labels(mine=[*MINE, entry([7], SEVEN)]),
    "other words": lambda bench: bench.labels(mine=[entry([0, 1], {"3g": 1, "2g": 1, "1g": 2})]),
    "an equal label": lambda bench: bench.select("all-balanced"),
}


@pytest.mark.parametrize("edit", sampled(IDLE_EDITS, quick=[0, 3, 6, 9, 10]))
def test_an_edit_that_leaves_this_nodes_layout_alone_repairs_nothing(bench, daemon, edit):
    after(bench, lambda: IDLE_EDITS[edit](bench))
    assert bench.layout() == [BALANCED, BY_HAND]
    assert bench.status()["state"] == "drifted"


def test_a_slip_that_is_taken_back_repairs_nothing(bench, daemon):
    for label in ("mien", "mine"):
        after(bench, lambda label=label: bench.select(label))
    assert bench.layout() == [BALANCED, BY_HAND]


def test_an_edit_of_this_nodes_layout_is_applied_in_full(bench, daemon):
    after(bench, lambda: bench.labels(mine=[*MINE, entry([0], THIRDS)]))
    assert bench.layout() == [THIRDS, BALANCED]


def test_selecting_a_label_after_none_applies_it(bench, daemon):
    after(bench, lambda: bench.write("/etc/migd.conf", "#MIGD_SELECTED_CONFIG=mine"))
    after(bench, lambda: bench.select("mine"))
    assert bench.layout() == [BALANCED] * 2


@pytest.mark.parametrize("cause", ["a crash", "an update"])
def test_a_restart_that_nobody_asked_for_repairs_nothing(bench, daemon, cause):
    daemon.stop(signal.SIGKILL if cause == "a crash" else signal.SIGTERM)
    if cause == "an update":
        bench.write("/run/migd/upgraded", "")
    after(bench, bench.daemon).says("drifted")
    assert bench.layout() == [BALANCED, BY_HAND]


def ask(bench, daemon, how):
    if how == "reload":
        os.kill(daemon.pid, signal.SIGHUP)
        return daemon
    daemon.stop()
    return bench.daemon()


@pytest.mark.parametrize("how", ["reload", "restart"])
def test_a_reload_or_a_restart_applies_the_selection_even_if_it_has_to_wait(bench, daemon, how):
    job = bench.job(1, 0)
    daemon = ask(bench, daemon, how)
    daemon.says("waiting")
    bench.end(job)
    daemon.says("in place")
    assert bench.layout() == [BALANCED] * 2

    bench.seed({0: "7g.40gb"}, 1)
    bench.select("mine", "MIGD_HOOK_TIMEOUT=5m")
    daemon.says("drifted")


def test_a_reload_is_tried_again_after_a_passing_failure(bench, daemon):
    bench.fault("NO_PERMISSION", on="init")
    ask(bench, daemon, "reload")
    eventually(lambda: bench.layout() == [BALANCED] * 2)


def test_the_next_try_for_a_lost_gpu_repairs_nothing_on_the_others(bench, monkeypatch):
    for pauses in ("BACKOFF", "STEEP_BACKOFF"):
        monkeypatch.setattr(schedule, pauses, (3600,))
    bench.set(0, lost=True)
    after(bench, bench.daemon)
    bench.seed({0: "7g.40gb"}, 1)
    after(bench, lambda: IDLE_EDITS["a setting"](bench))
    assert bench.layout()[1] == BY_HAND


def test_cleaning_up_after_a_killed_command_that_touched_no_gpu_repairs_nothing(bench, daemon):
    gate = bench.gate()
    bench.unit("nvidia-dcgm.service")
    after(bench, lambda: bench.hooks(drain="touch drained", undrain="rm drained", pre_apply_config=gate.script))
    switch = bench.start("switch", "all-1g")
    gate.reached()
    switch.stop(signal.SIGKILL)
    gate.open()
    eventually(lambda: not bench.has("/drained"))
    assert bench.layout() == [BALANCED, BY_HAND]
    assert bench.active("nvidia-dcgm.service")
    assert not bench.has("/run/migd/closed.json")
    daemon.says("drifted")


def test_only_an_edit_that_says_something_new_ends_the_pause_after_a_failure(bench, monkeypatch):
    monkeypatch.setattr(schedule, "BACKOFF", (3600,))
    bench.hooks(apply_start="echo >>tries; false")
    after(bench, bench.daemon)
    for edit in ("chmod", "the same bytes", "a comment"):
        after(bench, lambda edit=edit: IDLE_EDITS[edit](bench))
    assert len(bench.lines("/tries")) == 1
    after(bench, lambda: IDLE_EDITS["a setting"](bench))
    assert len(bench.lines("/tries")) == 2


def test_a_touch_does_not_cancel_the_next_try(bench, monkeypatch):
    monkeypatch.setattr(schedule, "BACKOFF", (1,))
    bench.hooks(apply_start="test -e mended")
    daemon = after(bench, bench.daemon)
    after(bench, lambda: IDLE_EDITS["chmod"](bench))
    bench.write("/mended", "")
    daemon.says("in place")
