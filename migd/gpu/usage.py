"""What runs on the GPUs now, as far as the driver tells anybody.

The driver's library opens every GPU as it starts, which would fail a reset. So a query stays away while a change needs
one, and leaves at once if it learns of one in the middle of a slow start.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from migd.core.errors import DEAD_CARD, DriverError, MigdError
from migd.core.model import OUT_OF_REACH
from migd.state import needs, store
from migd.state.journal import Closed
from migd.state.node import run_in_progress
from migd.system.host import Host

if TYPE_CHECKING:
    from migd.core.settings import Settings
    from migd.gpu.worker import Worker

_LOST = (*DEAD_CARD, "DRIVER_NOT_LOADED")
RESET_DUE = "a change needs a reset, which a look at any GPU would hinder"

Processes = dict[str, list[int]]  # by the UUID of each device that a GPU has


def is_reset_due(host: Host) -> bool:
    is_running = store.load(host, Closed).resets and run_in_progress(host) is not None
    return is_running or any(need.awaits_reset for need in needs.living(host))


class UsageQuery:
    """Use it in a `with`, and briefly. `settings` is called only if they are needed, since reading them takes time."""

    def __init__(self, host: Host, settings: Callable[[], "Settings"]) -> None:
        self._host, self._settings = host, cache(settings)
        self._worker: Worker | None = None
        self._answers: dict[str, Processes | None] = {}
        self._failure = ""  # which holds for every GPU
        self.lost: dict[str, str] = {}  # why, by address
        self.unknown: dict[str, str] = {}  # likewise

    def __enter__(self) -> "UsageQuery":
        return self

    def __exit__(self, *_: object) -> None:
        self.let_go()

    def let_go(self) -> None:
        if self._worker:
            self._worker.end()
        self._worker = None

    def at(self, address: str) -> Processes | None:
        """Empty for a GPU that is lost, and None if nothing can be told of it."""
        if address not in self._answers:
            self._answers[address] = self._ask(address)
        return self._answers[address]

    def _ask(self, address: str) -> Processes | None:
        try:
            if not self._failure:
                return self._jobs_by_device(address)
        except DriverError as error:
            if error.code in _LOST:
                self.lost[address] = str(error)
                return {}
            if error.code not in ("CRASHED", "LIBRARY_NOT_FOUND"):
                self.unknown[address] = OUT_OF_REACH if error.code == "NOT_FOUND" else str(error)
                return None
            self._failure = str(error)
        except (MigdError, OSError) as error:
            self._failure = str(error)
        self.let_go()
        self.unknown[address] = self._failure
        return None

    def _jobs_by_device(self, address: str) -> Processes:
        from migd.gpu.worker import Worker  # not before now, since a request to the pool asks no driver

        if not self._worker:
            self._give_way()
            self._worker = Worker(self._host, lambda: self._settings().driver_timeout)
        try:
            answer: Processes = self._worker.call("jobs_by_device", address, meanwhile=self._give_way)
        except DriverError as error:
            if error.code != "LIBRARY_NOT_FOUND" or self._host.driver_root == self._settings().driver_root:
                raise
            self.let_go()
            self._host.driver_root = self._settings().driver_root
            return self._jobs_by_device(address)
        return answer

    def _give_way(self) -> None:
        if is_reset_due(self._host):
            raise MigdError(RESET_DUE)
