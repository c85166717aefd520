"""Root moves only the process that asked, and sees it confined. tests/guests/test_pool.py has real systemd."""

import os
import subprocess
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from migd.core.errors import MigdError
from migd.core.model import Gpu
from migd.pool import scope
from migd.pool.origin import Origin
from migd.pool.scope import Caller
from migd.system import process
from migd.system.bus import BusOutage, CallRefused

REFUSAL = "has ended, or is no longer that user's"
ANN = 1000
JOB = SimpleNamespace(
    scope="/user.slice/migd-job-1.scope", id="1", profile="1g.5gb", indexes=[0], uid=ANN, grants={}, device_files=[]
)
UNKNOWN_PROPERTY = CallRefused("Cannot set property", "org.freedesktop.DBus.Error.PropertyReadOnly")


class Asker:
    """A real process, which the node's /proc shows as Ann's."""

    def __init__(self, bench):
        self.bench, self.process = bench, subprocess.Popen(["sleep", "3600"])
        self.caller = Caller(ANN, self.process.pid, process.pidfd(self.process.pid))
        self.show("status", f"Uid:\t{ANN}\t{ANN}\t{ANN}\t{ANN}\n")

    def show(self, file, text):
        self.bench.write(f"/proc/{self.process.pid}/{file}", text)

    def hands_its_id_on(self):
        """To another of Ann's processes, so that /proc looks as it did."""
        self.process.kill()
        self.process.wait()

    def runs_sudo(self):
        self.show("status", f"Uid:\t{ANN}\t0\t0\t0\n")


@pytest.fixture
def asker(node):
    made = Asker(node())
    yield made
    made.hands_its_id_on()
    os.close(made.caller.pidfd)


def move_in(asker, at_each_start, group=JOB.scope, state=lambda: "active"):
    """Gives the ways in which systemd was asked to move a process, and the error if there was one."""
    asked = []

    def start(name, properties, with_units):
        asked.append("PIDs" if "PIDs" in properties else "PIDFDs")
        at_each_start(asked[-1])
        asker.show("cgroup", f"0::{group}\n")

    scopes = SimpleNamespace(start=start, get=lambda *_: state())
    try:
        scope.move_in(asker.bench.host, scopes, asker.caller, Origin(), JOB, [Gpu(0, "0000:07:00.0", minor=0)])
    except MigdError as error:
        return asked, str(error)
    return asked, ""


def test_the_process_that_asked_is_moved(asker):
    assert move_in(asker, lambda way: None) == (["PIDFDs"], "")


@pytest.mark.parametrize("change", [Asker.hands_its_id_on, Asker.runs_sudo])
def test_a_process_that_is_no_longer_the_one_that_asked_is_not_moved(asker, change):
    change(asker)
    asked, error = move_in(asker, lambda way: None)
    assert asked == [] and REFUSAL in error


def test_an_older_systemd_is_not_given_an_id_that_has_been_handed_on(asker):
    def refuse_pidfds(way):
        asker.hands_its_id_on()
        raise UNKNOWN_PROPERTY

    asked, error = move_in(asker, refuse_pidfds)
    assert asked == ["PIDFDs"] and REFUSAL in error


def test_no_job_begins_if_its_process_changes_during_the_move(asker):
    assert REFUSAL in move_in(asker, lambda way: asker.runs_sudo())[1]


def test_no_job_begins_outside_its_scope_or_before_that_has_its_filter(asker, monkeypatch):
    monkeypatch.setattr(scope, "MOVE_TIMEOUT", 0)
    assert "did not move the job" in move_in(asker, lambda way: None, group="/user.slice/session-1.scope")[1]
    assert "did not start" in move_in(asker, lambda way: None, state=lambda: "failed")[1]


def test_an_outage_of_the_bus_after_the_move_is_waited_out(asker):
    state = Mock(side_effect=[BusOutage("it is away"), "active"])
    assert move_in(asker, lambda way: None, state=state) == (["PIDFDs"], "")
