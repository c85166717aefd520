"""What runs on the GPUs now, as far as the driver tells anybody. Each GPU is opened only if it is asked about."""

from typing import TYPE_CHECKING

from migd.core.errors import DriverError, MigdError
from migd.system import log
from migd.system.host import Host

if TYPE_CHECKING:
    from migd.gpu.worker import Worker

TIMEOUT = 10.0  # for each call; with persistence mode off, a GPU takes up to 3 s to attach
_GONE = ("GPU_IS_LOST", "NOT_FOUND", "RESET_REQUIRED", "DRIVER_NOT_LOADED")

Processes = dict[str, list[int]]  # by the UUID of each device that a GPU has


class Glance:
    """Use it in a `with`, and briefly, since it is in the way of a reset."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._worker: Worker | None = None
        self._answers: dict[str, Processes | None] = {}
        self._has_failed = False
        self.lost: dict[str, str] = {}  # why, by address

    def __enter__(self) -> "Glance":
        return self

    def __exit__(self, *_: object) -> None:
        self.let_go()

    def let_go(self) -> None:
        if self._worker:
            self._worker.end()
        self._worker = None

    def at(self, address: str) -> Processes | None:
        """Empty for a GPU that is lost, and None if the driver does not answer."""
        if address not in self._answers:
            self._answers[address] = None if self._has_failed else self._ask(address)
        return self._answers[address]

    def _ask(self, address: str) -> Processes | None:
        from migd.gpu.worker import Worker  # not before now, since a request to the pool asks no driver

        try:
            self._worker = self._worker or Worker(self._host, TIMEOUT, attach=False)
            answer: Processes = self._worker.call("glance", address)
        except (MigdError, OSError) as error:
            if isinstance(error, DriverError) and error.code in _GONE:
                self.lost[address] = str(error)
                return {}
            log.warning(f"cannot see what runs on the GPUs, so going by what migd last stored: {error}")
            self._has_failed = True
            self.let_go()
            return None
        return answer
