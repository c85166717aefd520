"""What a run owes the node. Each item is on disk before the step that makes it owed, so a crash loses none."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from migd.core import saved
from migd.core.frozen import frozen
from migd.core.model import Gpu
from migd.core.saved import Saved
from migd.state import store
from migd.state.store import RUNTIME, STATE, Record, RunRecord
from migd.system import process
from migd.system.host import Host


@dataclass
class JournalRecord(Record):
    """What a run in progress owes: GPUs as they were before, units to start and modules to load."""

    PATHS = (f"{STATE}/journal.json", f"{RUNTIME}/journal.json")
    devices: Saved = field(default_factory=dict)
    start: list[str] = field(default_factory=list)
    restart: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    untold: list[str] = field(default_factory=list)  # indexes of GPUs whose change no post-apply hook has heard of
    process: str = ""  # the run that wrote this
    targets: list[str] = field(default_factory=list)  # systemd's main targets that were up when units were stopped


@frozen
class Closed(RunRecord):
    """The UUIDs of the GPUs on which no lease may begin, because a run is about to change them."""

    PATHS = (f"{RUNTIME}/closed.json",)
    uuids: list[str] = field(default_factory=list)
    resets: bool = False  # then nobody may start the driver's library, which opens every GPU


class Journal:
    """Opens with whatever an earlier run left unpaid. Only the holder of the run's lock may write it."""

    def __init__(self, host: Host) -> None:
        self._host = host
        stored = store.load(host, JournalRecord)
        self._stored: JournalRecord | None = None  # as this run last wrote it
        self.gpus = dict(stored.devices)  # by UUID, as they were before their change began
        self.start = stored.start  # units that migd stopped
        self.targets = stored.targets
        self.restart = stored.restart  # units that have not yet seen the new layout
        self.modules = stored.modules  # kernel modules that migd unloaded
        self.unpublished = {int(index) for index in stored.untold if index.isdecimal()}  # GPUs that were touched
        self.closed = store.load(host, Closed).uuids  # GPUs whose leases and names are held back for a change

    @property
    def empty(self) -> bool:
        return not (self.gpus or self.start or self.restart or self.modules or self.unpublished or self.closed)

    def owe_gpus(self, gpus: Sequence[Gpu], restart: Iterable[str]) -> None:
        for gpu in gpus:
            self.gpus.setdefault(gpu.uuid, saved.save(gpu))  # an earlier run's record is of a whole layout, so it stays
        self.owe_publication([gpu.index for gpu in gpus], restart)

    def owe_publication(self, indexes: Iterable[int], restart: Iterable[str]) -> None:
        """The consumers are to hear of these GPUs, and these units to be restarted."""
        self.unpublished.update(indexes)
        self.restart = list(dict.fromkeys([*self.restart, *restart]))
        self.save()

    def owe_units(self, names: Iterable[str]) -> None:
        self.start = list(dict.fromkeys([*self.start, *names]))
        self.save()

    def owe_module(self, name: str) -> None:
        self.modules = list(dict.fromkeys([*self.modules, name]))
        self.save()

    def close(self, gpus: Iterable[Gpu], resets: bool) -> None:
        """Let no lease begin on these GPUs. After a crash they stay closed until a run has read them again."""
        self.closed = list(dict.fromkeys([*self.closed, *(gpu.uuid for gpu in gpus)]))
        self.save()
        store.save(self._host, Closed(self.closed, resets))

    def reopen(self) -> None:
        self.closed = []
        store.save(self._host, Closed())

    def settle(self, uuid: str) -> None:
        """This GPU has a whole layout again. That reaches the disk with the next `save`."""
        self.gpus.pop(uuid, None)

    def save(self) -> None:
        record = JournalRecord(
            devices=dict(self.gpus),
            start=self.start,
            targets=self.targets if self.start else [],
            restart=self.restart,
            modules=self.modules,
            untold=[str(index) for index in sorted(self.unpublished)],
            process="" if self.empty else process.own_identity(),
        )
        if record != self._stored and store.save(self._host, record):
            self._stored = record
