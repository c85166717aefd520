"""The daemon holds the lock for a moment to find that it has nothing to do. That hides nothing from `status`."""

import os

import pytest

from migd.state import store
from migd.state.journal import JournalRecord
from migd.state.node import Progress
from migd.system import process
from tests.support.names import LABELS, bind_chat


@pytest.fixture
def lab(node):
    bench = node()
    bench.labels(**LABELS)
    bench.ok("switch", "lab")
    return bench


def begin_a_look(bench):
    store.save(bench.host, Progress(process.identity(os.getpid()), "reading the GPUs", looking=True))


def test_a_well_node_stays_well(lab):
    begin_a_look(lab)
    assert lab.migd("status").code == 0


def test_a_mistake_is_not_shown_as_applying(lab):
    lab.select("mistyped")
    begin_a_look(lab)
    assert lab.status()["state"] == "failed"


def test_a_service_whose_name_has_gone_is_still_named(lab):
    bind_chat(lab)
    lab.ok("switch", "plain")
    begin_a_look(lab)
    assert "chat.service is bound to the name chat" in lab.migd("status").said


def test_a_unit_that_a_killed_run_left_stopped_does_not_pass_for_well(lab):
    lab.unit("nvidia-dcgm.service", state="inactive")
    store.save(lab.host, JournalRecord(start=["nvidia-dcgm.service"], process="1:0"))
    begin_a_look(lab)
    assert not lab.status()["ok"]


def test_a_user_still_sees_that_a_card_is_lost(lab, monkeypatch):
    lab.set(0, lost=True)
    begin_a_look(lab)
    monkeypatch.setattr(lab.host, "simulated", False)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert [kind for kind, _ in lab.conditions()] == ["gpu-lost"]
