"""One run. The daemon and every command that changes GPUs call `run`, and docs/how-apply-works.md follows it."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from migd.consumers.hooks import SiteHooks
from migd.consumers.units import Units
from migd.core import saved
from migd.core.errors import (
    BeingEdited,
    Busy,
    DevicesLate,
    GpuLost,
    Impossible,
    Interrupted,
    MigdError,
    RebootNeeded,
    errors_of,
)
from migd.core.model import Gpu, losses
from migd.core.verdict import Verdict
from migd.gpu.machine import Machine
from migd.run import change, drain, inputs
from migd.run.consumers import Consumers
from migd.run.goal import Goal, Kind, Request, fall_back, hook_variables, resolve
from migd.run.outcome import Ending, Outcome
from migd.run.reboot import reboot_once
from migd.run.record import (
    record_aftermath,
    record_before_fallback,
    record_intent,
    record_killed_run,
    record_layout,
    record_reload,
    record_run,
    save_selection,
)
from migd.run.survey import Survey, batches, free_part, inspect, read_gpus, require_no_job_in_units, still_busy, survey
from migd.state.journal import Journal
from migd.state.node import is_same_driver, present_driver_load
from migd.system import log, process


@dataclass(frozen=True)
class Report:
    outcome: Outcome  # of the goal
    verdict: Verdict  # on the selection
    rebooting: bool = False


def run(machine: Machine, request: Request, settled: Callable[[Report], bool] | None = None) -> Report:
    """Raises only if it could not begin. Any later error is in the outcome.

    `settled` hears the report as soon as consumers may start, and answers whether they are free to.
    """
    host = machine.host
    with machine.locked():
        settings = machine.read_settings_again()  # the last holder of the lock may have changed them
        if request.stamps is not None and inputs.file_stamps(host, settings) != request.stamps:
            raise BeingEdited("the configuration is being edited")
        record_killed_run(host)
        if request.reload:
            record_reload(host)

        session = Session(machine, resolve(host, settings, request))
        outcome = _excusing_late_devices(session.carry_out())
        if fallback := _fallback_after(machine, outcome):
            record_before_fallback(host, outcome)
            session = Session(machine, fallback)
            outcome = session.carry_out()

        if request.waits and outcome.blocked:
            drain.stay(host)
        report = Report(outcome, record_run(machine, outcome))
        if request.booting and reboot_once(machine, outcome):
            return replace(report, rebooting=True)

    # Consumers are ordered after migd. Waiting for one while it waits for the lock, or for READY=1, would deadlock.
    if settled and not settled(report):
        return report
    outcome = outcome.adding(each for each in session.consumers.confirm() if not isinstance(each, Interrupted))
    outcome = _excusing_late_devices(outcome)
    if not (request.waits and outcome.blocked):
        outcome = outcome.adding(drain.leave(machine, outcome))
    return Report(outcome, record_aftermath(machine, outcome, report.verdict))


def _excusing_late_devices(outcome: Outcome) -> Outcome:
    """Whoever goes on waiting keeps the drain anyway. A plugin may well offer nothing until a roll is over."""
    late = [each for each in outcome.errors if isinstance(each, DevicesLate)]
    rest = replace(outcome, errors=tuple(each for each in outcome.errors if each not in late))
    if not (outcome.goal.request.waits and rest.blocked):
        return outcome
    for error in late:
        log.warning(str(error))
    return rest


def _fallback_after(machine: Machine, outcome: Outcome) -> Goal | None:
    """That the selection does not fit shows only once the GPUs have been read."""
    misfit = next((each for each in outcome.errors if isinstance(each, Impossible)), None)
    return fall_back(machine.host, outcome.goal, misfit) if misfit and outcome.goal.kind is Kind.SELECTED else None


class Session:
    """One goal with its journal and its consumers, from the first hook to the last."""

    def __init__(self, machine: Machine, goal: Goal) -> None:
        self._machine, self._goal = machine, goal
        self._journal = Journal(machine.host)
        hooks = SiteHooks(machine, goal.hooks, hook_variables(machine.host, machine.settings, goal))
        self.consumers = Consumers(machine, Units(machine, self._journal), hooks)

    def look(self, draining: bool) -> Survey:
        """What the goal would take, with no lock: for a preview, and for waiting until a GPU is free."""
        found = self._survey(self._goal, read_gpus(self._machine, self._goal))
        if draining and found.impact:
            drain.join(self._machine, self._goal, self.consumers, found.impact)
        return inspect(found, self.consumers)

    def hindrance(self, found: Survey) -> Busy | None:
        """Why a run would change nothing now, if that is so."""
        try:
            self.free_part(self._goal, found)
        except Busy as busy:
            return busy
        return None

    def free_part(self, goal: Goal, whole: Survey) -> Survey:
        """What may change now. That is all or nothing, unless the goal rolls. Raises Busy if it is nothing."""
        second_look = bool(whole.impact and whole.impact.second_look)

        def survey_only(indexes: Collection[int]) -> Survey:
            return inspect(self._survey(goal, whole.plan.gpus, second_look, only=indexes), self.consumers)

        return free_part(self._machine.host, goal, whole, survey_only)

    def _survey(
        self, goal: Goal, gpus: Sequence[Gpu], second_look: bool = False, only: Collection[int] | None = None
    ) -> Survey:
        selected = goal.select(self._machine.host, gpus, self._journal.gpus)
        if only is not None:
            selected = selected.only(only)
        return survey(self._machine, goal, gpus, self.consumers.steer(selected, gpus), second_look)

    def carry_out(self) -> Outcome:
        """The caller holds the lock."""
        machine, goal, journal, consumers = self._machine, self._goal, self._journal, self.consumers
        began = time.monotonic()
        outcome = Outcome(goal, first=not is_same_driver(machine.host))
        if goal.kind is Kind.RECOVERY and goal.problem:
            outcome = outcome.adding([goal.problem])
        if goal.kind is Kind.RECOVERY and journal.empty:
            return outcome
        if not journal.empty:
            machine.report("recovering from a run that did not finish")
        if goal.kind is Kind.FALLBACK:
            machine.report(f"applying the last good layout, {goal.label}")

        refusals = errors_of(consumers.begin)
        try:
            outcome = outcome.adding(refusals) if refusals else self._publish(self._see_to_the_gpus(outcome))
        finally:
            unpaid = consumers.give_back()  # even after a bug in migd, what it stopped comes back
        outcome = outcome.adding(unpaid)
        if not refusals:
            outcome = outcome.adding(consumers.end(outcome.news))

        if outcome.gpus is not None and outcome.driver_load != present_driver_load(machine.host):
            log.warning("the driver was unloaded during this run, and its instances went with it")
        return replace(
            outcome,
            half_done=frozenset(journal.gpus),
            stopped=tuple(consumers.units.stopped),
            seconds=time.monotonic() - began,
        )

    def _see_to_the_gpus(self, outcome: Outcome) -> Outcome:
        if self._goal.kind is not Kind.RECOVERY:
            outcome = self._pursue(outcome)
        if self._goal.kind is Kind.SWITCH:
            outcome = self._save_or_withdraw(outcome)
        for result in outcome.results or ():
            if result.ending is Ending.MODE_PENDING:
                self._journal.settle(result.before.uuid)  # the one exception to "old or new": a reboot finishes it
        outcome = self._recover(outcome)

        self._machine.driver.release()
        outcome = replace(outcome, unpublished=tuple(sorted(self._journal.unpublished)))
        if outcome.gpus is not None:
            outcome = outcome.adding(self.consumers.remember(outcome.news))
        # In this order, a crash between the two has a finished GPU looked at again, and never forgotten.
        record_layout(self._machine.host, outcome)
        self._journal.save()
        return outcome

    def _pursue(self, outcome: Outcome) -> Outcome:
        """Read, plan, drain, clear the way, look again, change. An error before the change leaves every GPU alone."""
        machine, goal, consumers = self._machine, outcome.goal, self.consumers
        try:
            gpus = read_gpus(machine, goal)
            outcome = replace(outcome, gpus=gpus, driver_load=present_driver_load(machine.host))
            process.check_stop()
            found = self._survey(goal, gpus)
            outcome = outcome.planned(found.selected.targets, change.untouched(found.plan))
            if goal.kind in (Kind.SWITCH, Kind.MANUAL):
                for advice in consumers.advise(found.plan):
                    log.warning(advice)
            if found.impact:
                drain.join(machine, goal, consumers, found.impact)
            whole = inspect(found, consumers)
            found = self.free_part(goal, whole)
            waiting = [still_busy(whole, found.plan)] if whole.blockers else []

            if found.impact and found.inspection.prepares:
                require_no_job_in_units(machine, found)
                outcome = replace(outcome, prepared=True)
                machine.driver.release()  # a hook may need the GPUs to itself
                consumers.prepare(found.impact, found.inspection)
                # That took time. A job may have started, and a process that was to end may have lived on.
                gpus = read_gpus(machine, goal)
                outcome = replace(outcome, gpus=gpus, driver_load=present_driver_load(machine.host))
                # A GPU that has fallen free meanwhile still waits, since the way was not cleared for it.
                admitted = found.selected.targets.keys() if whole.blockers else None
                again = inspect(self._survey(goal, gpus, second_look=True, only=admitted), consumers)
                found = self.free_part(goal, again)
                waiting += [Busy(again.blockers)] if again.blockers else []
        except MigdError as error:
            return outcome.adding([error])
        return self._change(outcome, whole, found).adding([*waiting, *map(GpuLost, losses(found.plan.lost))])

    def _change(self, outcome: Outcome, whole: Survey, free: Survey) -> Outcome:
        """Change the GPUs of `free`. In a roll, `whole` has those that wait as well."""
        machine, goal, journal = self._machine, outcome.goal, self._journal
        results = change.untouched(free.plan)
        results += [each for each in change.untouched(whole.plan) if each.index not in free.selected.targets]
        for result in results:
            if result.ending is Ending.KEPT:
                journal.settle(result.before.uuid)  # an earlier run may have finished it just before it died
        if free.plan.changes:
            record_intent(machine.host, goal, free.plan, whole.plan, journal.gpus)
        begun, errors = change.Changer(machine, journal, self.consumers.units, goal, free).change(batches(free))
        targets = {**whole.selected.targets, **free.selected.targets}
        return outcome.planned(targets, results).with_results(begun).adding(errors)

    def _save_or_withdraw(self, outcome: Outcome) -> Outcome:
        """A switch is saved if its layout is in place, or only waits for a reboot or for the rest of its roll.

        What fails later has no say.
        """
        left_out = outcome.goal.required.intersection(outcome.ended(Ending.NOT_BEGUN) + outcome.ended(Ending.PUT_BACK))
        excused = (RebootNeeded, Busy) if outcome.goal.rolling and not left_out else (RebootNeeded,)
        if all(isinstance(error, excused) for error in outcome.errors):
            try:
                return replace(outcome, goal=save_selection(self._machine.host, outcome.goal))
            except MigdError as error:
                outcome = outcome.adding([error])
        if outcome.goal.is_selection:
            return outcome
        for result in outcome.results or ():
            # A mode that was pending before this switch belongs to the selection, and stays.
            if result.ending is Ending.MODE_PENDING and result.before.pending != result.after.pending:
                units, gpus = self.consumers.units, outcome.gpus or ()
                back = change.withdraw_mode(self._machine, self._journal, units, gpus, result)
                errors = [each for each in outcome.errors if str(each) != str(result.error)]
                outcome = replace(outcome, errors=(*errors, *filter(None, [back.error]))).with_results([back])
        return outcome

    def _recover(self, outcome: Outcome) -> Outcome:
        """Put back the GPUs that an earlier run left half done, and that the goal has not seen to."""
        journal = self._journal
        just_stranded = {each.before.uuid for each in outcome.every_result if each.ending is Ending.STRANDED}
        owed = {uuid: layout for uuid, layout in journal.gpus.items() if uuid not in just_stranded}
        # Even with every GPU whole, the closing hooks of the run that died are owed, and they need a reading.
        unread = self._goal.kind is Kind.RECOVERY
        halted = outcome.touched and any(map(change.ends_the_run, outcome.errors))
        if not (owed or unread) or halted or self._machine.driver.hung or process.stopping():
            return outcome

        back = self._pursue(Outcome(outcome.goal.back_to(owed)))
        self._forget_what_cannot_return(back)
        # A job on such a GPU, or its loss, is no fault of this run. The journal keeps the GPU for the next.
        excused = [each for each in back.errors if isinstance(each, Busy | Impossible | GpuLost)]
        for error in excused:
            log.warning(f"a GPU that an earlier run left half done cannot be put back now:\n{error}")
        if back.gpus is not None:
            outcome = replace(outcome, gpus=back.gpus, driver_load=outcome.driver_load or back.driver_load)
        side_results = outcome.side_results + tuple(each for each in back.every_result if each.touched)
        outcome = replace(outcome, side_results=side_results, prepared=outcome.prepared or back.prepared)
        return outcome.adding(each for each in back.errors if each not in excused)

    def _forget_what_cannot_return(self, back: Outcome) -> None:
        """A card that is ignored, has left the node, or does not fit its record. A doubtful reading proves nothing."""
        if back.gpus is None:
            return
        for gpu in back.gpus:
            if gpu.ignored:
                self._journal.settle(gpu.uuid)
        if losses(back.gpus):
            return
        present = {gpu.uuid: gpu for gpu in back.gpus}
        for uuid, record in (back.goal.exact or {}).items():
            card = present.get(uuid)
            if not card or (card.mode is not None and errors_of(partial(saved.target, record, card))):
                self._journal.settle(uuid)

    def _publish(self, outcome: Outcome) -> Outcome:
        if outcome.gpus is None:
            return outcome
        errors = self.consumers.publish(outcome.news)
        if not errors:
            self._journal.unpublished.clear()
        return outcome.adding(errors)
