"""What the changes that wait need, so that new leases and jobs cannot starve them. A need ends with its process."""

import time
from dataclasses import dataclass, field

from migd.core.frozen import frozen
from migd.state import store
from migd.system import locks, process
from migd.system.host import Host

RESET_CLAIM = 15.0  # a change that waits reads the GPUs every 2 or 3 s


@frozen
class Need:
    process: str
    gpus: list[str]  # the UUIDs of those that it will change
    devices: list[str]  # and of the slices and whole GPUs that will go
    names: list[str] = field(default_factory=list)  # those that it will give, for which `migd run` may wait
    # While it waits for a reset, users do not open the GPUs. So it tells them what its own last reading showed.
    reset_asked: float | None = None  # when it last said so; both times are on the monotonic clock
    jobs: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # by address and by the UUID of each device
    read_at: float = 0.0  # when that reading began

    @property
    def awaits_reset(self) -> bool:
        """Only while it goes on reading. A change that pauses for hours must not keep users away for as long."""
        return self.reset_asked is not None and time.monotonic() - self.reset_asked < RESET_CLAIM


@dataclass
class Needs(store.Record):
    PATHS = (f"{store.RUNTIME}/needs.json",)
    needs: list[Need] = field(default_factory=list)


def living(host: Host) -> list[Need]:
    return [need for need in store.load(host, Needs).needs if process.alive(need.process)]


def declare(host: Host, need: Need) -> None:
    """In place of that process's earlier need. With no GPUs, that is withdrawn."""
    own = [need] if need.gpus else []
    if own != [other for other in store.load(host, Needs).needs if other.process == need.process]:
        with locks.needs_lock(host):
            store.save(host, Needs([other for other in living(host) if other.process != need.process] + own))


def withdraw(host: Host, owner: str) -> None:
    declare(host, Need(owner, [], []))
