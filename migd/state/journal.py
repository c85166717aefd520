"""What a run owes the node. Each item is on disk before the step that makes it owed, so a crash loses none."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from migd.core import saved
from migd.core.errors import OnTrial
from migd.core.frozen import frozen
from migd.core.model import Gpu
from migd.core.saved import Saved
from migd.state import store
from migd.state.names import StoredName
from migd.state.store import RUNTIME, STATE, Record, RunRecord
from migd.system import process
from migd.system.host import Host


@frozen
class UnsavedSwitch:
    """A switch, set or undo whose label is not saved. Until it is, the journal keeps every GPU that it has changed."""

    label: str
    fingerprint: str
    who: str
    process: str
    since: float
    driver: str  # the load of the driver
    names: list[StoredName]  # as they were before
    finished: list[str] = field(default_factory=list)  # the UUIDs of the GPUs that are whole, with either layout
    units: list[str] = field(default_factory=list)  # those that were up before its trial
    until: float | None = None  # the end of its trial, while the command sits that out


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
    unsaved: UnsavedSwitch | None = None


def trial_in_progress(host: Host) -> UnsavedSwitch | None:
    unsaved = store.load(host, JournalRecord).unsaved
    return unsaved if unsaved and unsaved.until is not None and process.alive(unsaved.process) else None


def describe_trial(trial: UnsavedSwitch) -> str:
    return f"{trial.label} is on trial until {time.strftime('%H:%M:%S', time.localtime(trial.until))}, by {trial.who}"


def require_no_trial(host: Host) -> None:
    if trial := trial_in_progress(host):
        raise OnTrial(describe_trial(trial))


@frozen
class Closed(RunRecord):
    """The UUIDs of the GPUs on which no lease may begin, because a run is about to change them."""

    PATHS = (f"{RUNTIME}/closed.json",)
    uuids: list[str] = field(default_factory=list)
    resets: bool = False  # then nobody may start the driver's library, which opens every GPU


class Journal:
    """Opens with whatever an earlier run left unpaid. Only the holder of the run's lock may write it."""

    def __init__(self, host: Host, takes_over: bool = True) -> None:
        """One who only pays a part does not take over, so that the daemon still sees whose run has died."""
        self._host = host
        stored = store.load(host, JournalRecord)
        self._earlier_owner = "" if takes_over else stored.process
        self._stored: JournalRecord | None = None  # as this run last wrote it
        self.gpus = dict(stored.devices)  # by UUID, as they were before their change began
        self.start = stored.start  # units that migd stopped
        self.targets = stored.targets
        self.restart = stored.restart  # units that have not yet seen the new layout
        self.modules = stored.modules  # kernel modules that migd unloaded
        self.unpublished = {int(index) for index in stored.untold if index.isdecimal()}  # GPUs that were touched
        self.unsaved = stored.unsaved
        self._keeps_all = False  # this run's own switch is the unsaved one, and has yet to succeed or fail
        self.closed = store.load(host, Closed).uuids  # GPUs whose leases and names are held back for a change

    @property
    def empty(self) -> bool:
        owed = (self.gpus, self.start, self.restart, self.modules, self.unpublished, self.closed, self.unsaved)
        return not any(owed)

    def begin_switch(self, switch: UnsavedSwitch) -> None:
        """One that follows a switch which is not back yet would go back to before that one."""
        if self.unsaved:
            switch = replace(switch, names=self.unsaved.names, units=self.unsaved.units)
        self.unsaved, self._keeps_all = switch, True

    def amend_unsaved(self, **fields: Any) -> None:
        if self.unsaved:
            self.unsaved = replace(self.unsaved, **fields)
            self.save()

    def keep_switch(self) -> None:
        """Its label is saved, so there is no going back."""
        for uuid in self.unsaved.finished if self.unsaved else ():
            self.gpus.pop(uuid, None)
        self.unsaved, self._keeps_all = None, False

    def give_up_switch(self) -> None:
        """From now on, a GPU that is settled is back."""
        self._keeps_all = False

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
        if self.unsaved and self._keeps_all:
            self.unsaved = replace(self.unsaved, finished=[*self.unsaved.finished, uuid])
        else:
            self.gpus.pop(uuid, None)

    def save(self) -> None:
        record = JournalRecord(
            devices=dict(self.gpus),
            start=self.start,
            targets=self.targets if self.start else [],
            restart=self.restart,
            modules=self.modules,
            untold=[str(index) for index in sorted(self.unpublished)],
            process="" if self.empty else self._earlier_owner or process.own_identity(),
            unsaved=self.unsaved,
        )
        if record != self._stored and store.save(self._host, record):
            self._stored = record
