"""The probes: those parts of a pass that read the node, and leave the GPUs as they are."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from migd.consumers import units, unitwatch
from migd.core.errors import DriverError, GpuFault, Interrupted, MigdError, NotReady, Trouble
from migd.core.model import Gpu
from migd.core.verdict import LayoutFacts, LayoutState, State
from migd.daemon.messages import PassReason
from migd.gpu.machine import Machine
from migd.run import drain, standing
from migd.run.goal import Goal
from migd.run.outcome import Outcome
from migd.run.preview import preview
from migd.run.record import meanings, record_cards, record_driver_gone, record_gpus
from migd.run.standing import right_to_record
from migd.run.steps import carry_out
from migd.slices import leases
from migd.state import drain as stored_drain
from migd.state import store
from migd.state.faults import FailedSteps
from migd.state.journal import Journal
from migd.state.node import Applied, StoredLayout, is_same_driver, present_driver_load, run_in_progress
from migd.status.assess import facts_from_a_reading, facts_of_the_node, plan_of
from migd.system import log, sysfs
from migd.system.host import Host


class Prober:
    """Each method gives None if a run for the selection is called for after all."""

    def __init__(self, machine: Machine, goal: Goal) -> None:
        self._machine, self._host, self._goal, self._selection = machine, machine.host, goal, goal.selection
        self._since = standing.layout_stamp(machine.host)

    def take(self, reason: PassReason, despite_drift: bool) -> Outcome | None:
        if reason is PassReason.STOP:
            return self._stop()
        if reason is PassReason.DRIVER_GONE or (reason is PassReason.UNDRAIN and _driver_has_gone(self._host)):
            return self._driver_gone()
        if reason is PassReason.LOOK or (reason is PassReason.DRIFT and not self._goal.kind.is_daemons):
            return self._look()
        # Somebody who has asked for the selection since then gets that, with no detour.
        is_asked = self._goal.kind.is_daemons and (despite_drift or self._goal.request.command == "edit")
        if not is_asked and self._switch_is_to_go_back():
            if outcome := self._go_back():
                return outcome
            reason = PassReason.CATCH_UP
        outcome = self._still_not_ready() if reason is PassReason.UNDRAIN else None
        if outcome or not self._goal.kind.is_daemons:
            return outcome
        repairs = self._goal.settings.drift_action == "repair"
        if reason is PassReason.BUSY:
            outcome = self._still_busy()
        elif reason in (PassReason.DRIFT, PassReason.CATCH_UP):
            outcome = self._check_for_drift(repair=repairs and reason is PassReason.DRIFT)
        return outcome or (None if repairs or despite_drift else self._spare_drift())

    def _switch_is_to_go_back(self) -> bool:
        unsaved = Journal(self._host).unsaved
        if not unsaved or unsaved.fingerprint == self._selection.fingerprint:
            return False
        return unsaved.driver == present_driver_load(self._host) and not run_in_progress(self._host)

    def _go_back(self) -> Outcome | None:
        """To how that switch found the node, which need not be as selected. None once that is done."""
        host, request = self._host, self._goal.request
        with suppress(MigdError):  # the run reports it
            if busy := preview(self._machine, self._goal.back_to(Journal(host).gpus), draining=True).busy:
                return self._conclude(Outcome(self._goal, (busy,)))
        outcome = carry_out(self._machine, request, lambda _: not request.booting, only_owed_work=True).outcome
        self._since = standing.layout_stamp(host)
        return outcome if outcome.errors else None

    def _spare_drift(self) -> Outcome | None:
        """Only an edit that changes this node's layout is a wish to have the GPUs put right."""
        host, request, gpus = self._host, self._goal.request, self._merely_drifted()
        is_owed = not Journal(host).empty or store.load(host, FailedSteps) != FailedSteps()
        if gpus and is_owed and not run_in_progress(host):
            report = carry_out(self._machine, request, lambda _: not request.booting, only_owed_work=True)
            if report.outcome.errors:
                return report.outcome
            self._since = standing.layout_stamp(host)
            gpus = self._merely_drifted()
        if not gpus:
            return None
        self._record_gpus(gpus)
        outcome = Outcome(self._goal)
        outcome = outcome.adding(drain.leave(self._machine, outcome))
        self._record(replace(facts_from_a_reading(host, self._selection, gpus), recorded=LayoutState(State.DRIFTED)))
        return outcome

    def _merely_drifted(self) -> Sequence[Gpu] | None:
        """The GPUs, if they differ from the selection, and neither an edit nor an unfinished change is the cause."""
        host, applied, journal = self._host, store.load(self._host, Applied), Journal(self._host)
        if applied.targets == {} or not is_same_driver(host) or journal.gpus or journal.unpublished:
            return None
        try:
            gpus = self._machine.observe()
            plan = plan_of(host, self._selection, gpus)
        except MigdError:
            return None  # the run reports it
        if not plan or not plan.changes:
            return None
        if applied.targets is None:
            is_as_before = applied.selection == self._selection.fingerprint and not applied.manual
        else:
            asked = meanings(gpus, {change.gpu.index: change.target for change in plan.selected})
            is_as_before = asked.items() <= applied.targets.items()
        return gpus if is_as_before else None

    def _still_busy(self) -> Outcome | None:
        try:
            found = preview(self._machine, self._goal, draining=True)
        except MigdError as error:
            return self._conclude(Outcome(self._goal, (error,))) if error.trouble is Trouble.NO_DRIVER else None
        self._record_gpus(found.whole.plan.gpus)
        return self._conclude(Outcome(self._goal, (found.busy,))) if found.busy else None

    def _check_for_drift(self, repair: bool) -> Outcome | None:
        host, owner = self._host, self._goal.request.owner
        last = facts_from_a_reading(host, self._selection, None).recorded
        was_in_place = last is not None and last.is_watched and is_same_driver(host)
        owed = (not Journal(host).empty and not run_in_progress(host)) or stored_drain.is_left_to(host, owner)
        # Releases up to 0.3.0 stored a failed hook in this way, and only a run finds out whether it still fails.
        had_failed = store.load(host, StoredLayout).state == State.FAILED.value
        if not was_in_place or owed or had_failed or stored_drain.not_ready(host):
            return None
        return self._look(repair)

    def _look(self, repair: bool = False) -> Outcome | None:
        """Unless it is to repair, it never calls for a run."""
        host, goal, selection = self._host, self._goal, self._selection
        try:
            gpus = self._machine.observe()
        except Interrupted:
            raise
        except MigdError as error:
            if error.trouble is Trouble.NO_DRIVER and selection.label:
                return self._with_follow_up(self._conclude(Outcome(goal, (error,))))
            return self._failed_look(MigdError(f"cannot read the GPUs: {error}"))
        with right_to_record(host, self._since) as may_record:
            if not may_record:
                return Outcome(goal)  # a command got in between, and the daemon will hear of what it did
            record_gpus(host, gpus)
            known = facts_from_a_reading(host, selection, gpus)
            # After an upgrade from the first release, no run has done these two things yet.
            if known.differing == () and not known.has_mistake:
                record_cards(host, selection, gpus)
            if not host.path(leases.FOLDER).exists():
                leases.offer(host, gpus)
        if known.differing and repair:
            return self._still_busy()
        self._record(known)
        outcome = Outcome(goal, (*known.errors, *map(GpuFault, known.faulty)))
        if goal.request.owner not in stored_drain.waiters(host):  # else the daemon would leave a drain that it needs
            outcome = self._with_follow_up(outcome)
        # A lost GPU calls for a run, which would repair the others unasked.
        return Outcome(goal) if known.differing else outcome

    def _failed_look(self, error: MigdError) -> Outcome:
        """One failure says nothing about the layout. After two, nobody knows that it stands."""
        log.warning(str(error))
        with right_to_record(self._host, self._since) as may_record:
            if may_record and standing.record_failed_probe(self._host) > 1:
                standing.record_unread(self._host, error)
        return Outcome(self._goal)

    def _still_not_ready(self) -> Outcome | None:
        """Asks the schedulers alone, with no driver call."""
        errors = drain.leave(self._machine, Outcome(self._goal))
        return Outcome(self._goal, errors) if errors and all(isinstance(each, NotReady) for each in errors) else None

    def _driver_gone(self) -> Outcome:
        """It makes no driver call, which would load the module again in the middle of an upgrade."""
        with right_to_record(self._host, self._since) as may_record:
            if may_record:
                record_driver_gone(self._host)
        gone = DriverError("the NVIDIA driver was unloaded; waiting for it", "DRIVER_NOT_LOADED")
        return self._with_follow_up(self._conclude(Outcome(self._goal, (gone,) if self._selection.label else ())))

    def _with_follow_up(self, outcome: Outcome) -> Outcome:
        """An outage that a probe finds must keep jobs away as one that a run finds does."""
        if not outcome.gpu_outage or self._goal.request.booting:
            return outcome
        return outcome.adding(drain.leave(self._machine, outcome))

    def _stop(self) -> Outcome:
        """Start what is owed, and withdraw a change that was waiting."""
        if unitwatch.are_owed(self._host):
            with suppress(MigdError), self._machine.locked(looking=True):
                units.Units(self._machine, Journal(self._host)).start_owed()
        if self._goal.request.owner in stored_drain.waiters(self._host):
            for error in drain.leave(self._machine, Outcome(self._goal)):
                log.error(str(error))
            self._record(replace(facts_of_the_node(self._host, self._selection), daemon_runs=False))
        return Outcome(self._goal)

    def _conclude(self, outcome: Outcome) -> Outcome:
        with right_to_record(self._host, self._since) as may_record:
            if may_record:
                standing.record_outcome(self._machine, outcome)
        return outcome

    def _record_gpus(self, gpus: Sequence[Gpu]) -> None:
        with right_to_record(self._host, self._since) as may_record:
            if may_record:
                record_gpus(self._host, gpus)

    def _record(self, known: LayoutFacts) -> None:
        with right_to_record(self._host, self._since) as may_record:
            if may_record:
                standing.record_layout_state(self._host, self._selection, known)


def _driver_has_gone(host: Host) -> bool:
    return not sysfs.driver_identity(host) and bool(sysfs.gpus(host))
