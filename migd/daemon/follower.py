"""The process that follows the cluster. It is apart from the loop, so that no network call can hold that up."""

import os
import signal
import time
from typing import NoReturn

from migd.core.settings import Settings
from migd.edges import kubestore, log, process, store
from migd.edges.host import Host

RESTART = 5.0  # between two starts, should it keep dying


class Follower:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._pid = 0
        self._following: tuple[str, ...] = ()
        self._not_before = 0.0

    def tend(self, settings: Settings) -> None:
        """Have one running if these settings call for it, and with these settings."""
        subjects = (kubestore.followed_label(settings), kubestore.followed_configmap(settings))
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
            store.save(self._host, kubestore.WatchTrouble())

    def _start(self, settings: Settings) -> None:
        parent = os.getpid()
        try:
            self._pid = os.fork()
        except OSError as error:
            log.error(f"cannot start the watch of the cluster: {error.strerror}")
            return
        if self._pid == 0:
            _run(self._host, settings, parent)


def _run(host: Host, settings: Settings, parent: int) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)  # or its signals would reach the daemon's loop
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        process.end_with(parent)
        process.rename("migd-watch")
        from migd.flow.follow import follow

        follow(host, settings)
    except BaseException:
        import traceback

        log.error(traceback.format_exc())
    finally:
        os._exit(1)
