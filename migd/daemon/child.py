"""The daemon's child processes: a pass, the closing of the gate, and the watch of the cluster.

The daemon can abandon each, does not keep their memory, and never waits for the driver or the network itself.
"""

import os
import signal
import time
from contextlib import suppress
from functools import partial

from migd.core.settings import Settings
from migd.daemon.gate import GATE, close_gate
from migd.daemon.messages import Crashed, Finished, Message, PassRequest
from migd.state import cluster as stored_cluster
from migd.state import store
from migd.system import log, process
from migd.system.child import Channel, Child
from migd.system.host import Host

RESTART = 5.0  # between two starts, should it keep dying


class RunningPass(Child):
    def __init__(self, host: Host, pass_request: PassRequest) -> None:
        super().__init__(partial(_run_pass, host, pass_request), if_orphaned=signal.SIGTERM)
        self.pass_request = pass_request
        self.heard = time.monotonic()
        self.identity = process.identity(self.pid, until_reaped=True)  # on a busy node it may be over already
        self.settled = False  # it has done its work on the GPUs
        self.ended = ""  # how

    def messages(self) -> list[Message]:
        """What has arrived. Once the process is gone, `ended` is set, and this was the last of it."""
        has_ended, arrived = self.has_ended(), []
        try:
            while self.has_message(0):
                arrived.append(self.receive())
                self.heard = time.monotonic()
        except EOFError:
            time.sleep(0.002)  # the pipe closes just before the exit can be seen
        if has_ended:
            status = self.wait()
            self.ended = f"signal {-status}" if status < 0 else f"status {status}"
        return arrived


def _run_pass(host: Host, pass_request: PassRequest, daemon: Channel) -> None:
    def send(message: Message) -> None:
        with suppress(OSError):  # the daemon is gone; what was begun must still be finished
            daemon.send(message)

    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    process.defer_stop_signals()
    log.forget_warnings(except_for=list(pass_request.warned))
    try:
        from migd.daemon import passes

        result = passes.run_pass(host, pass_request, send)
    except BaseException as error:
        send(Crashed(repr(error)))
        raise
    send(Finished(result, tuple(log.warnings_given()), store.refused))


class GateCloser:
    """It is no pass, since the gate must not wait for one that is busy."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._pids: list[int] = []

    def start(self) -> None:
        try:
            self._pids.append(process.fork(partial(close_gate, self._host)))
        except OSError as error:
            log.error(f"cannot stop {GATE}: {error.strerror}")

    def has_ended(self) -> bool:
        """True once for each start."""
        before, self._pids = self._pids, [pid for pid in self._pids if not os.waitpid(pid, os.WNOHANG)[0]]
        return self._pids != before


class ClusterWatch:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._pid = 0
        self._following: tuple[str, ...] = ()
        self._not_before = 0.0

    def tend(self, settings: Settings) -> None:
        """Have one running if these settings call for it, and with these settings."""
        subjects = (stored_cluster.followed_label(settings), stored_cluster.followed_configmap(settings))
        wanted = (*subjects, settings.kubeconfig) if any(subjects) else ()
        if wanted != self._following:
            self.end()
            self._following, self._not_before = wanted, 0.0
        if self._pid and os.waitpid(self._pid, os.WNOHANG)[0]:
            log.error("the watch of the cluster has ended; starting it again")
            self._pid = 0
        if wanted and not self._pid and time.monotonic() >= self._not_before:
            self._not_before = time.monotonic() + RESTART
            self._start(settings)

    def end(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)  # it replaces each of its files whole, so it has nothing to finish
            os.waitpid(self._pid, 0)
            self._pid = 0
            store.save(self._host, stored_cluster.WatchTrouble())

    def _start(self, settings: Settings) -> None:
        def work() -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            from migd.daemon.cluster import follow

            follow(self._host, settings)

        try:
            self._pid = process.fork(work, "migd-watch")
        except OSError as error:
            log.error(f"cannot start the watch of the cluster: {error.strerror}")
