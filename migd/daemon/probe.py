"""The probes: those parts of a pass that read the node, and leave the GPUs as they are."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from migd.consumers import units
from migd.core.errors import DriverError, MigdError, NotReady, Trouble
from migd.core.model import Gpu
from migd.core.verdict import Facts, State, Verdict, judge
from migd.daemon.messages import PassReason
from migd.gpu.machine import Machine
from migd.run import drain
from migd.run.goal import Goal
from migd.run.outcome import Outcome, facts_after_a_run
from migd.run.preview import preview
from migd.run.record import (
    meanings,
    record_cards,
    record_driver_gone,
    record_failed_probe,
    record_gpus,
    record_verdict,
    right_to_record,
    verdict_stamp,
)
from migd.run.steps import Report, carry_out
from migd.slices import leases
from migd.state import drain as stored_drain
from migd.state import store
from migd.state.journal import Journal
from migd.state.node import Applied, is_same_driver, run_in_progress
from migd.status.assess import facts_from_a_reading, facts_of_the_node, plan_of
from migd.status.metrics import write_metrics
from migd.system import log, sysfs
from migd.system.host import Host


class Prober:
    """Each method gives None if a run for the selection is called for after all."""

    def __init__(self, machine: Machine, goal: Goal) -> None:
        self._machine, self._host, self._goal, self._selection = machine, machine.host, goal, goal.selection
        self._since = verdict_stamp(machine.host)

    def take(self, reason: PassReason, is_asked: bool) -> Report | None:
        if reason is PassReason.STOP:
            return self._stop()
        if reason is PassReason.DRIVER_GONE or (reason is PassReason.UNDRAIN and _driver_has_gone(self._host)):
            return self._driver_gone()
        if reason is PassReason.METRICS:
            return self._for_the_metrics()
        report = self._still_not_ready() if reason is PassReason.UNDRAIN else None
        if report or not self._goal.kind.is_daemons:
            return report
        repairs = self._goal.settings.drift_action == "repair"
        if reason is PassReason.BUSY:
            report = self._still_busy()
        elif reason in (PassReason.DRIFT, PassReason.CATCH_UP):
            report = self._check_for_drift(repair=repairs and reason is PassReason.DRIFT)
        return report or (None if repairs or is_asked else self._spare_drift())

    def after_units(self) -> Verdict | None:
        """The verdict anew, if the units are all that it may have to tell of."""
        known = facts_from_a_reading(self._host, self._selection, None)
        if known.last and (known.last.trouble is Trouble.UNITS_DOWN or known.last.state.well):
            return self._record(known)
        return None

    def _spare_drift(self) -> Report | None:
        """Only an edit that changes this node's layout is a wish to have the GPUs put right."""
        host, request, gpus = self._host, self._goal.request, self._merely_drifted()
        if gpus and not Journal(host).empty and not run_in_progress(host):
            report = carry_out(self._machine, request, lambda _: not request.booting, only_owed_work=True)
            if report.outcome.errors:
                return report
            self._since = verdict_stamp(host)
            gpus = self._merely_drifted()
        if not gpus:
            return None
        self._record_gpus(gpus)
        outcome = Outcome(self._goal)
        outcome = outcome.adding(drain.leave(self._machine, outcome))
        known = facts_from_a_reading(host, self._selection, gpus)
        return Report(outcome, self._record(replace(known, errors=(), last=Verdict(State.DRIFTED))))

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

    def _for_the_metrics(self) -> Report:
        try:
            self._record_gpus(self._machine.observe())
        except MigdError as error:
            log.warning(f"cannot read the GPUs: {error}")
            record_failed_probe(self._host)
        verdict = judge(facts_from_a_reading(self._host, self._selection, None))
        write_metrics(self._host, self._selection.settings, verdict)
        return Report(Outcome(self._goal), verdict)

    def _still_busy(self) -> Report | None:
        try:
            found = preview(self._machine, self._goal, draining=True)
        except MigdError as error:
            return self._conclude(Outcome(self._goal, (error,))) if error.trouble is Trouble.NO_DRIVER else None
        self._record_gpus(found.whole.plan.gpus)
        return self._conclude(Outcome(self._goal, (found.busy,))) if found.busy else None

    def _check_for_drift(self, repair: bool) -> Report | None:
        host, goal, selection = self._host, self._goal, self._selection
        last = facts_from_a_reading(host, selection, None).last
        was_in_place = last is not None and last.is_watched and is_same_driver(host)
        owed = (not Journal(host).empty and not run_in_progress(host)) or stored_drain.is_left_to(
            host, goal.request.owner
        )
        if not last or not was_in_place or owed or stored_drain.not_ready(host):
            return None
        try:
            gpus = self._machine.observe()
        except MigdError as error:
            if error.trouble is Trouble.NO_DRIVER:
                return self._conclude(self._with_follow_up(Outcome(goal, (error,))))
            return self._failed_probe(last, f"cannot check for drift: {error}")
        with right_to_record(host, self._since) as may_record:
            if not may_record:
                return Report(Outcome(goal), last)  # a command got in between, and the daemon will hear of its verdict
            record_gpus(host, gpus)
            known = facts_from_a_reading(host, selection, gpus)
            # After an upgrade from the first release, no run has done these two things yet.
            if known.differing == ():
                record_cards(host, selection, gpus)
            if not host.path(leases.FOLDER).exists():
                leases.offer(host, gpus)
        plan = plan_of(host, selection, gpus) if known.differing else None
        drifted = set(known.differing or ()) - {gpu.index for gpu in plan.faulty} if plan else set()
        if drifted and repair:
            return self._still_busy()
        outcome = self._with_follow_up(Outcome(goal, known.errors))
        if drifted:
            # A lost GPU calls for a run, which would repair the others unasked.
            known, outcome = replace(known, errors=()), Outcome(goal)
        return Report(outcome, self._record(known))

    def _failed_probe(self, last: Verdict, why: str) -> Report:
        """One failure says nothing about the layout, so the verdict stands. After two, nobody knows that it does."""
        log.warning(why)
        with right_to_record(self._host, self._since) as may_record:
            if may_record and record_failed_probe(self._host) > 1 and last.in_place:
                unknown = MigdError(why).caused_by(Trouble.UNREAD)
                known = replace(facts_from_a_reading(self._host, self._selection, None), obstacle=unknown)
                last = record_verdict(self._machine, self._selection, known)
            elif may_record:
                write_metrics(self._host, self._selection.settings, last)
        return Report(Outcome(self._goal), last)

    def _still_not_ready(self) -> Report | None:
        """Asks the schedulers alone, with no driver call. Once they are content, a run clears the verdict."""
        errors = drain.leave(self._machine, Outcome(self._goal))
        if not errors or not all(isinstance(error, NotReady) for error in errors):
            return None
        known = facts_from_a_reading(self._host, self._selection, None)
        still_in_place = known.last is not None and known.last.in_place
        known = replace(known, differing=() if still_in_place else None)
        return Report(Outcome(self._goal, errors), self._record(known))

    def _driver_gone(self) -> Report:
        """It makes no driver call, which would load the module again in the middle of an upgrade."""
        with right_to_record(self._host, self._since) as may_record:
            if may_record:
                record_driver_gone(self._host)
        gone = DriverError("the NVIDIA driver was unloaded; waiting for it", "DRIVER_NOT_LOADED")
        return self._conclude(self._with_follow_up(Outcome(self._goal, (gone,) if self._selection.label else ())))

    def _with_follow_up(self, outcome: Outcome) -> Outcome:
        """An outage that a probe finds must keep jobs away as one that a run finds does."""
        if not outcome.gpu_outage or self._goal.request.booting:
            return outcome
        return outcome.adding(drain.leave(self._machine, outcome))

    def _stop(self) -> Report:
        """Withdraw a change that was waiting, and leave no metric that says "in place" with nobody keeping it so."""
        if units.are_owed(self._host):
            with suppress(MigdError), self._machine.locked(looking=True):
                units.Units(self._machine, Journal(self._host)).start_owed()
        unwatched = replace(facts_of_the_node(self._host, self._selection), daemon_runs=False)
        if self._goal.request.owner in stored_drain.waiters(self._host):
            for error in drain.leave(self._machine, Outcome(self._goal)):
                log.error(str(error))
            return Report(Outcome(self._goal), self._record(unwatched))
        # The stored verdict stays, since it tells the next daemon that an upgrade is no reason to change a GPU.
        write_metrics(self._host, self._selection.settings, judge(unwatched))
        return Report(Outcome(self._goal), judge(unwatched))

    def _conclude(self, outcome: Outcome) -> Report:
        return Report(outcome, self._record(facts_after_a_run(self._host, outcome)))

    def _record_gpus(self, gpus: Sequence[Gpu]) -> None:
        with right_to_record(self._host, self._since) as may_record:
            if may_record:
                record_gpus(self._host, gpus)

    def _record(self, known: Facts) -> Verdict:
        with right_to_record(self._host, self._since) as may_record:
            return record_verdict(self._machine, self._selection, known) if may_record else judge(known)


def _driver_has_gone(host: Host) -> bool:
    return not sysfs.driver_identity(host) and bool(sysfs.gpus(host))
