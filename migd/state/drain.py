"""The records of the node's one drain, which run/drain.py opens and ends."""

from dataclasses import dataclass, field

from migd.core.errors import NotReady, Trouble
from migd.state import store
from migd.state.faults import Failure
from migd.state.store import RUNTIME, STATE, Record
from migd.system import process
from migd.system.host import Host


@dataclass
class Drained(Record):
    PATHS = (f"{STATE}/drained.json", f"{RUNTIME}/drained.json")
    drained: bool = False
    process: str = ""  # the one waiter that the first release recorded; only read
    waiters: list[str] = field(default_factory=list)  # the processes that need the drain to stay
    # Whoever ends the drain undrains through these, even if it has other settings or hooks itself.
    shipped: list[str] = field(default_factory=list)
    hooks_files: list[str] = field(default_factory=list)

    @property
    def everyone_waiting(self) -> list[str]:
        return [waiter for waiter in (*self.waiters, self.process) if waiter]


@dataclass
class Unready(Record):
    """Why a scheduler has not taken the node back. It outlasts each run that asks again, so no status flickers."""

    PATHS = (f"{RUNTIME}/unready.json",)
    reason: str = ""
    trouble: Trouble = Trouble.OTHER
    since: float = 0.0
    failures: list[Failure] = field(default_factory=list)  # whatever else went wrong there, such as an undrain hook


def is_open(host: Host) -> bool:
    return store.load(host, Drained).drained


def waiters(host: Host) -> list[str]:
    """Dead or alive."""
    return store.load(host, Drained).everyone_waiting


def is_left_to(host: Host, owner: str) -> bool:
    """Whether a drain is open that nobody else is waiting behind."""
    return is_open(host) and not any(process.alive(waiter) for waiter in waiters(host) if waiter != owner)


def not_ready(host: Host) -> NotReady | None:
    stored = store.load(host, Unready)
    return NotReady(stored.reason).caused_by(stored.trouble) if stored.reason else None
