"""The daemon's child processes."""

import os

from migd.daemon import child
from migd.system import process


def test_a_pass_that_is_over_before_the_daemon_looks_is_still_known_as_its_own(monkeypatch):
    """Or the daemon would take its records for another run's, and cut the pause after a failure short."""
    fork = process.fork

    def fork_and_lag(*args):
        pid = fork(*args)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        return pid

    monkeypatch.setattr(process, "fork", fork_and_lag)
    monkeypatch.setattr(child, "_run_pass", lambda host, request, daemon: daemon.send(process.own_identity()))
    running = child.RunningPass(None, None)
    assert running.messages() == [running.identity]
