"""Which signals reach a job through its keeper. tests/guests/test_pool_living.py has real systemd."""

import os
import signal
import socket
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from migd.pool import keeper
from migd.sim.host import SimulatedHost
from migd.state import store
from migd.state.pool import Term, Terms

MAIN, WORKER, SYSTEMD, SOMEBODY = 7, 8, 1, 9


@pytest.fixture
def passed_on(tmp_path, monkeypatch):
    host, sent = SimulatedHost(tmp_path), []
    members, own_group = host.path("/sys/fs/cgroup/job/cgroup.procs"), host.path("/proc/self/cgroup")
    for path in (members, own_group):
        path.parent.mkdir(parents=True)

    def passed_on(unit, *received):
        left = list(received)

        def sigtimedwait(numbers, _):
            sender, number = left.pop(0) if left else (0, 0)
            members.write_text(f"{MAIN}\n{WORKER}\n" if number else "")
            return SimpleNamespace(si_pid=sender, si_signo=number) if number in numbers else None

        members.write_text(f"{MAIN}\n")
        own_group.write_text(f"0::/{unit}\n")
        with monkeypatch.context() as patch:
            patch.setattr(signal, "sigtimedwait", sigtimedwait)
            patch.setattr(os, "kill", lambda pid, number: sent.append((pid, number)))
            keeper._pass_signals_on(host, "/job", [MAIN], 0)
        return sent

    return passed_on


def test_a_services_signals_reach_all_but_its_main_process_and_a_stop_only_once(passed_on):
    numbers = (SIGUSR1, SIGUSR1, SIGHUP, SIGINT, SIGTERM)
    received = [(SYSTEMD, number) for number in (*numbers, SIGINT, SIGTERM)]
    assert passed_on("train.service", *received) == [(WORKER, number) for number in numbers]


def test_neither_a_logins_hangup_nor_anybody_elses_signal_is_passed_on(passed_on):
    assert passed_on("session-1.scope", (SYSTEMD, SIGHUP), (SOMEBODY, SIGTERM)) == []


def test_a_job_that_root_is_ending_gets_no_second_sigterm(passed_on, tmp_path):
    store.save(SimulatedHost(tmp_path), Terms({"job": Term(None, None, "cancelled")}))
    assert passed_on("train.service", (SYSTEMD, SIGTERM), (SYSTEMD, SIGUSR1)) == [(WORKER, SIGUSR1)]


@pytest.mark.parametrize(
    ("group", "is_told"),
    [("user@7.service/app.slice/own.service", True), ("user@7.service/tab.scope", False), ("own.service", False)],
)
def test_the_log_of_a_users_own_service_leads_to_its_jobs_output(tmp_path, monkeypatch, group, is_told):
    host, journal = SimulatedHost(tmp_path), MagicMock()
    host.path("/proc/self").mkdir(parents=True)
    host.path("/proc/self/cgroup").write_text(f"0::/{group}\n")
    monkeypatch.setattr(keeper.process, "detach", lambda work, _: work())
    monkeypatch.setattr(socket, "socketpair", lambda *_: (None, MagicMock()))
    monkeypatch.setattr(socket, "recv_fds", lambda *_: (b'["/migd-job-1.scope", []]', [], 0, None))
    monkeypatch.setattr(socket, "socket", lambda *_: journal)
    keeper.start(host)
    sent = [call.args[0] for call in journal.__enter__().sendto.call_args_list]
    assert [b"-u migd-job-1.scope" in entry and b"\nUSER_UNIT=own.service\n" in entry for entry in sent] == [
        True
    ] * is_told
