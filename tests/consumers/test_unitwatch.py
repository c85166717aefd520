"""A unit that migd has started again, and that fails a little later."""

import os
import signal
import time

import pytest

from migd.consumers import unitwatch
from migd.state import store
from migd.state.units import AwaitedUnits
from tests.support.harness import BALANCED_AT
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

MODEL = "model.service"


@pytest.fixture
def bench(node):
    """A change has just started the unit again."""
    made = node()
    made.seed(BALANCED_AT)
    made.unit(MODEL)
    made.select("all-balanced", "MIGD_STOP_UNITS=model")
    made.ok("switch", "all-1g")
    made.unit_log()
    return made


def is_down(bench):
    return any(kind == "unit-down" and MODEL in text for kind, text in bench.conditions())


def stop_with_an_error(bench):
    times = {"InactiveExitTimestampMonotonic": 1, "ActiveExitTimestampMonotonic": 2}
    bench.alter_unit(MODEL, "failed", Result="exit-code", ExecMainExitTimestampMonotonic=3, **times)


EVENTS = {
    "it fails": (lambda bench: bench.alter_unit(MODEL, "failed"), True),
    "systemd has restarted it": (lambda bench: bench.alter_unit(MODEL, "active", NRestarts=1), True),
    "systemd is about to": (lambda bench: bench.alter_unit(MODEL, "activating", substate="auto-restart"), True),
    "it exits cleanly": (lambda bench: bench.alter_unit(MODEL, "inactive"), False),
    "it is stopped by hand, and exits with an error": (stop_with_an_error, False),
}


@pytest.mark.parametrize("event", EVENTS)
def test_what_counts_as_failing(bench, event):
    befall, counts = EVENTS[event]
    befall(bench)
    assert is_down(bench) == counts
    assert bench.migd("status").code == counts
    assert bench.migd("status", "--ready").code == 0
    assert (f"systemctl status {MODEL}" in bench.migd("doctor").said) == counts


def test_a_failure_long_after_the_change_is_not_migds(bench):
    later = int((time.monotonic() + 121) * 1e6)
    bench.unit(MODEL, state="failed", InactiveEnterTimestampMonotonic=later)
    assert not is_down(bench)


def test_the_daemon_tells_of_it_even_with_nothing_selected(bench):
    bench.write("/etc/migd.conf", "MIGD_STOP_UNITS=model")
    daemon = bench.daemon().ready()
    bench.alter_unit(MODEL, "failed")
    daemon.says(f"failed: {MODEL}")


def test_a_switch_that_changes_nothing_leaves_it_and_a_change_starts_it_again(bench, monkeypatch):
    bench.alter_unit(MODEL, "failed")
    bench.ok("switch", "all-1g")
    assert is_down(bench)
    assert bench.unit_log() == []
    bench.ok("undo")
    assert bench.active(MODEL)
    assert is_down(bench)
    monkeypatch.setattr(unitwatch, "STEADY", 0)
    eventually(lambda: not is_down(bench))


@pytest.mark.parametrize("how", ["mask", "reset-failed", "reset-failed after a restart", "reload"])
def test_the_administrator_lets_it_go(bench, how):
    daemon = bench.daemon().ready()
    bench.alter_unit(MODEL, "active", NRestarts=1) if "restart" in how else bench.alter_unit(MODEL, "failed")
    daemon.says(MODEL)
    if how == "reload":
        os.kill(daemon.pid, signal.SIGHUP)
    elif how == "mask":
        bench.alter_unit(MODEL, load="masked")
    else:
        bench.host.systemd.call("", "", "", "ResetFailedUnit", "s", MODEL)
    eventually(lambda: not is_down(bench), 5)


def test_if_run_has_no_room_for_the_record_the_daemon_takes_the_unit_over(bench, monkeypatch):
    with monkeypatch.context() as patch:
        real = store.save
        bench.host.path("/run/migd/units.json").unlink()
        patch.setattr(store, "save", lambda host, record: not isinstance(record, AwaitedUnits) and real(host, record))
        bench.ok("switch", "all-2g")
    daemon = bench.daemon().ready()
    daemon.says("in place")
    bench.alter_unit(MODEL, "failed")
    daemon.says(f"failed: {MODEL}")


def test_the_records_of_an_earlier_release_are_taken_over(node):
    bench = node()
    for name in ("late", "refused"):
        bench.unit(f"{name}.service", state="failed" if name == "late" else "inactive")
    bench.write("/run/migd/down.json", '{"version": 1, "refused": {"refused.service": "no"}, "late": ["late.service"]}')
    assert [text.count(".service") for _, text in bench.conditions()] == [1, 1]
    bench.ok("switch", "all-1g")
    assert sorted(bench.unit_log()) == ["start late.service", "start refused.service"]
    assert not bench.has("/run/migd/down.json")


def test_a_pattern_in_a_list_stands_for_the_units_that_it_matches(node):
    bench = node()
    for name in ("vllm@0", "vllm@1", "other", "migd-pool"):
        bench.unit(f"{name}.service")
    stopped = bench.ok("switch", "all-1g", "--json", env={"MIGD_STOP_UNITS": "vllm@* m*"}).json["stopped_units"]
    assert stopped == ["vllm@0.service", "vllm@1.service"]
