"""The one record of the units that migd has yet to see running. A boot starts afresh.

While a run has a unit stopped, that is in its journal, which must outlast a power cut. The run's end moves it here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum

from migd.core.frozen import frozen
from migd.state import store
from migd.state.store import RUNTIME, Record
from migd.system import locks
from migd.system.host import Host


class Stage(Enum):
    NO_SLICE = "no slice"  # it is bound to a name that no slice has, and starts when that comes back
    REFUSED = "refused"  # it cannot be started, which is tried again
    STARTED = "started"  # and is watched for MIGD_UNIT_TIMEOUT
    FAILED = "failed"  # within that time


@frozen
class AwaitedUnit:
    stage: Stage
    why: str = ""
    since: float | None = None
    started: float = 0.0  # when migd started it, on the monotonic clock
    lasted: float = 0.0  # how long it ran before it failed
    restarted: float = 0.0  # when systemd was last seen to restart it, on the monotonic clock

    def describe(self, name: str) -> str:
        return f"cannot start {name}: {self.why}" if self.stage is Stage.REFUSED else f"{name} {self.why}"


@dataclass
class AwaitedUnits(Record):
    PATHS = (f"{RUNTIME}/units.json",)
    units: dict[str, AwaitedUnit] = field(default_factory=dict)
    targets: list[str] = field(default_factory=list)  # as in the journal, for those that were refused

    def at(self, *stages: Stage) -> list[str]:
        return [name for name, unit in self.units.items() if unit.stage in stages]


@dataclass
class _EarlierDown(Record):
    """Releases up to 0.3.0 kept this record and the next in its place."""

    PATHS = (f"{RUNTIME}/down.json",)
    refused: dict[str, str] = field(default_factory=dict)
    late: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)


@dataclass
class _EarlierParked(Record):
    PATHS = (f"{RUNTIME}/parked.json",)
    units: list[str] = field(default_factory=list)


def load(host: Host) -> AwaitedUnits:
    record, down = store.load(host, AwaitedUnits), store.load(host, _EarlierDown)
    earlier = {name: AwaitedUnit(Stage.NO_SLICE) for name in store.load(host, _EarlierParked).units}
    earlier |= {name: AwaitedUnit(Stage.FAILED, "did not start again") for name in down.late}
    earlier |= {name: AwaitedUnit(Stage.REFUSED, why) for name, why in down.refused.items()}
    return AwaitedUnits(earlier | record.units, record.targets or down.targets)


@contextmanager
def editing(host: Host) -> Iterator[AwaitedUnits]:
    """Units are watched outside the run's lock too. Ask systemd nothing in here, since others wait meanwhile."""
    with locks.units_lock(host):
        record = load(host)
        before = AwaitedUnits(dict(record.units), record.targets)
        yield record
        if not record.at(Stage.REFUSED):
            record.targets = []
        if record != before and store.save(host, record):
            store.save(host, _EarlierDown())
            store.save(host, _EarlierParked())
