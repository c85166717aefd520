"""The daemon's child processes: a pass, and the watch of the cluster.

The daemon can abandon either, does not keep their memory, and never waits for the driver or the network itself.
"""

import os
import pickle
import signal
import time

from migd.core.settings import Settings
from migd.daemon.messages import Crashed, Errand, Finished, Message
from migd.state import cluster as stored_cluster
from migd.state import store
from migd.system import log, process
from migd.system.host import Host

RESTART = 5.0  # between two starts, should it keep dying


class Child:
    def __init__(self, host: Host, errand: Errand) -> None:
        self.errand = errand
        self.heard = time.monotonic()
        self.pipe, writing = os.pipe()

        def work() -> None:
            os.close(self.pipe)
            _make_pass(host, errand, writing)

        self._pid = process.fork(work, if_orphaned=signal.SIGTERM)
        os.close(writing)
        self.identity = process.identity(self._pid)
        self.settled = False  # it has done its work on the GPUs
        self.ended = ""  # how
        os.set_blocking(self.pipe, False)
        self._unread = b""

    def messages(self) -> list[Message]:
        """What has arrived. Once the process is gone, `ended` is set, and this was the last of it."""
        gone = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        try:
            while data := os.read(self.pipe, 2**16):
                self._unread += data
        except BlockingIOError:
            pass
        else:
            time.sleep(0.002)  # the pipe closes just before the exit can be seen
        *lines, self._unread = self._unread.split(b"\n")
        if lines:
            self.heard = time.monotonic()
        if gone:
            status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self.ended = f"signal {-status}" if status < 0 else f"status {status}"
            os.close(self.pipe)
        return [pickle.loads(bytes.fromhex(line.decode())) for line in lines]

    def signal(self, number: int) -> None:
        os.kill(self._pid, number)


def _make_pass(host: Host, errand: Errand, pipe: int) -> None:
    def send(message: Message) -> None:
        try:
            with open(pipe, "w", closefd=False) as stream:
                stream.write(pickle.dumps(message).hex() + "\n")
        except OSError:  # the daemon is gone; what was begun must still be finished
            pass

    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    process.defer_stop_signals()
    log.forget_warnings(except_for=list(errand.warned))
    try:
        from migd.daemon import passes

        result = passes.make_pass(host, errand, send)
    except BaseException as error:
        send(Crashed(repr(error)))
        raise
    send(Finished(result, tuple(log.warnings_given())))


class Follower:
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
