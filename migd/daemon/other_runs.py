"""Noticing what runs of the command line have done, from what they leave in the stored state."""

import os

from migd.state import drain as stored_drain
from migd.state import store
from migd.state import units as stored_units
from migd.state.drain import Drained, Unready
from migd.state.faults import FailedSteps, Unread
from migd.state.journal import JournalRecord, trial_in_progress
from migd.state.node import Progress, StoredLayout, is_mode_pending
from migd.state.pool import FaultyGpus
from migd.system import files, process
from migd.system.host import Host

MOST_REMEMBERED = 16  # more runs than can be unfinished at one time


class OtherRuns:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._journal = [host.path(path) for kind in (Progress, JournalRecord, Drained) for path in kind.PATHS]
        self._layout = host.path(StoredLayout.PATHS[0])
        self._stamp = files.stamp(self._layout)
        self._fault_stamps = self._stamps_of_faults()
        self._seen_to: list[str] = []
        self._drain_stamps: list[files.Stamp | None] = []

    def forget(self, own_pass: str) -> None:
        """What the daemon's own pass left is known already; its result says when to try again."""
        self._seen_to = [*self._seen_to[-MOST_REMEMBERED:], own_pass]
        if store.load(self._host, StoredLayout).process in (own_pass, process.own_identity(), ""):
            self._stamp = files.stamp(self._layout)

    def concluded(self) -> bool:
        """True once for each new record of the layout."""
        before, self._stamp = self._stamp, files.stamp(self._layout)
        return self._stamp != before

    def changed_faults(self) -> bool:
        """True once for each change of their records. The daemon's own count too, which costs one pass more."""
        before, self._fault_stamps = self._fault_stamps, self._stamps_of_faults()
        return self._fault_stamps != before

    def _stamps_of_faults(self) -> object:
        stamps = [files.stamp(self._host.path(kind.PATHS[0])) for kind in (FailedSteps, Unread, Unready, FaultyGpus)]
        # Not that record's stamp, which a crash loop renews at each look.
        units = {name: (unit.stage, unit.started) for name, unit in stored_units.load(self._host).units.items()}
        return stamps, units, trial_in_progress(self._host)

    def left_a_drain(self) -> bool:
        """True once for each drain that its last waiter has left open, since a scheduler was not ready."""
        before = self._drain_stamps
        self._drain_stamps = [files.stamp(self._host.path(path)) for path in Drained.PATHS]
        if self._drain_stamps == before or not store.load(self._host, Drained).shipped:
            return False
        return not stored_drain.waiters(self._host) and not is_mode_pending(self._host)

    def abandoned(self) -> bool:
        """True once for each run that failed or was killed with units stopped, a GPU half done or a drain open."""
        if not any(map(os.path.exists, self._journal)):
            return False
        gone = {owner for owner in self._unfinished_runs() if owner not in self._seen_to and not process.alive(owner)}
        gone &= self._unfinished_runs()  # unless it tidied up and ended just now
        self._seen_to += gone
        return bool(gone)

    def _unfinished_runs(self) -> set[str]:
        running, journal = store.load(self._host, Progress), store.load(self._host, JournalRecord)
        switch = journal.unsaved.process if journal.unsaved else ""
        return {running.process, journal.process, switch, *stored_drain.waiters(self._host)} - {""}
