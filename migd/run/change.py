"""Changing GPUs a batch at a time, so that each ends in its old layout or its new one, never between."""

from collections.abc import Sequence
from dataclasses import replace

from migd.consumers.units import Units
from migd.core import blockers, saved
from migd.core.errors import (
    Busy,
    DriverError,
    DriverHung,
    GpuFault,
    Impossible,
    Interrupted,
    MigdError,
    ModePending,
    RebootNeeded,
    refuse,
)
from migd.core.model import Fault, Gpu, name_gpus
from migd.core.planner import Plan, Target, plan_gpu, snapshot
from migd.gpu import holders
from migd.gpu.driver import RESET_REFUSED
from migd.gpu.machine import Machine
from migd.run.converge import Converger
from migd.run.goal import Goal
from migd.run.outcome import Ending, GpuResult
from migd.run.survey import Batch, Survey
from migd.state.journal import Journal
from migd.system import locks, log, process

# These are about the driver or about migd's rights, so the next GPU would only be taken apart to fail as well.
_FATAL_CODES = ("NO_PERMISSION", "OPERATING_SYSTEM", "DRIVER_NOT_LOADED")


class Halted(MigdError):
    """A GPU is stranded, for a cause that would strike the next one too."""


def ends_the_run(error: MigdError | None) -> bool:
    """Whether no further GPU may be begun after this."""
    fatal = isinstance(error, DriverError) and error.code in _FATAL_CODES
    return fatal or isinstance(error, Busy | DriverHung | Interrupted | Halted)


def unchanged_results(plan: Plan) -> list[GpuResult]:
    """The result of each selected GPU for as long as nothing is done."""
    results = [GpuResult(gpu, gpu, Ending.FAULTY) for gpu in plan.faulty]
    for change in plan.selected:
        results.append(GpuResult(change.gpu, change.gpu, Ending.NOT_BEGUN if change.needed else Ending.KEPT))
    return sorted(results, key=lambda result: result.index)


class Changer:
    """The changes of one plan."""

    def __init__(self, machine: Machine, journal: Journal, units: Units, goal: Goal, survey: Survey) -> None:
        self._machine, self._journal, self._goal, self._survey = machine, journal, goal, survey
        self._before = survey.plan.gpus
        self._wanted = {change.gpu.index: change.target for change in survey.plan.changes}
        self._owed_before = dict(journal.gpus)
        self._in_use = blockers.staying(survey.impact, survey.inspection) if survey.impact else []
        self._converger = Converger(machine, units, self._before, self._in_use)

    def change(self, batches: Sequence[Batch]) -> tuple[list[GpuResult], list[MigdError]]:
        """Gives the results of the GPUs that were begun, and every error."""
        machine = self._machine
        results: list[GpuResult] = []
        errors: list[MigdError] = []
        put_back: list[GpuResult] = []  # of a GPU that is about to be tried again
        with locks.gpus_lock(machine.host, machine.settings.driver_timeout, changing=True):
            while batches:
                batch, *batches = batches
                try:
                    process.check_stop()
                    self._require_no_new_job([index for left in (batch, *batches) for index in left])
                except MigdError as error:
                    return results + put_back, [*errors, error]
                with process.uninterrupted():
                    done = self._change_batch(batch)
                if peers := self._peers_for_another_reset(done, batches):
                    log.warning(f"{done[0].error}\ntrying one reset of {name_gpus((*batch, *peers))} together")
                    batches = [(*batch, *peers), *(other for other in batches if other[0] not in peers)]
                    put_back = done
                    continue
                put_back = []
                results += done
                errors += [result.error for result in done if result.error]
                # A switch that cannot be saved would only have to take the next GPUs back too.
                is_doomed = self._goal.is_whole and not all(isinstance(error, RebootNeeded) for error in errors)
                if is_doomed or machine.driver.hung or any(map(ends_the_run, errors)):
                    break
        return results, errors

    def _peers_for_another_reset(self, done: Sequence[GpuResult], left: Sequence[Batch]) -> list[int]:
        """GPUs that share NVLinks may refuse to be reset singly, which is why mig-parted resets all in one command.

        Only those that this change resets anyway are taken, since nobody has cleared the way on any other.
        """
        (result, *others), impact = done, self._survey.impact
        was_refused = isinstance(result.error, DriverError) and result.error.code == RESET_REFUSED
        if others or not impact or not was_refused or result.ending is not Ending.PUT_BACK:
            return []
        return [index for batch in left for index in batch if index in impact.resets]

    def _require_no_new_job(self, indexes: Sequence[int]) -> None:
        """A job may have come since the survey. It must be seen before its GPU's idle neighbours are destroyed."""
        impact = self._survey.impact
        if not impact:
            return
        gpus = self._machine.driver.refresh_jobs([self._converger.gpus[index] for index in indexes])
        jobs = holders.jobs(self._machine.host, gpus)
        if late := [job for job in jobs if blockers.in_the_way(job, impact.changes, impact.resets)]:
            raise Busy(blockers.once_each(late))

    def _change_batch(self, batch: Batch) -> list[GpuResult]:
        converger = self._converger
        # The layout of an unreadable GPU is unknown, so there is none to journal or to go back to.
        unread = [index for index in batch if self._before[index].fault]
        old = {index: self._rollback_target(self._before[index]) for index in batch if index not in unread}
        self._journal.owe_gpus([self._before[index] for index in old], self._survey.inspection.restart_units)
        self._journal.owe_publication(unread, ())
        errors = converger.converge(batch, self._target_of, self._goal.request.skip_reset)

        failed = [index for index, error in errors.items() if not isinstance(error, ModePending)]
        uncleared = [index for index in failed if index in unread]
        # All that can be taken back of such a GPU is a pending mode.
        failed = [
            index for index in failed if index in old or converger.gpus[index].mode != converger.gpus[index].pending
        ]
        if self._machine.driver.hung:
            rollback_errors = errors  # the call may still finish, so nothing may be tried beside it
        elif failed:
            self._machine.report(f"{name_gpus(failed)}: putting the old layout back")
            # The rollback may need a reset, which wipes the healthy peers too. They are built again as they are now.
            targets = {index: snapshot(converger.gpus[index]) for index in batch if index not in errors}
            targets |= {index: old.get(index) or snapshot(self._before[index]) for index in failed}
            rollback_errors = converger.converge(sorted(targets), lambda gpu: targets[gpu.index], read_first=True)
        else:
            rollback_errors = {}

        results = [
            self._not_cleared(index, errors[index])
            if index in uncleared
            else self._result(index, errors.get(index), rollback_errors.get(index))
            for index in batch
        ]
        for result in results:
            # A pending mode stays in the journal until the run knows that its label is kept.
            still_half_done = result.ending is Ending.PUT_BACK and not old.get(result.index)
            if result.ending not in (Ending.STRANDED, Ending.MODE_PENDING) and not still_half_done:
                self._journal.settle(result.before.uuid)
        return results

    def _rollback_target(self, gpu: Gpu) -> Target | None:
        """None if a job or a lease has come since an earlier run left it half done, and is in the way of that."""
        old = _old_layout(self._journal, gpu)
        return None if any(map(plan_gpu(gpu, old).disturbs, self._in_use)) else old

    def _target_of(self, gpu: Gpu) -> Target:
        before = self._before[gpu.index]
        if gpu.index not in self._wanted:
            return _old_layout(self._journal, before)  # a peer that only shares the reset
        if gpu.profiles == before.profiles or before.fault:
            return self._wanted[gpu.index]
        # With MIG on, the driver has told profiles that it hid before, or that differ from the catalogue's.
        selected = self._goal.select(self._machine.host, self._converger.gpus, self._owed_before)
        refuse(selected.problems, Impossible)
        if gpu.index not in selected.targets:
            raise Impossible(f"{self._goal.label} does not fit the profiles that the driver now lists")
        return selected.targets[gpu.index]

    def _not_cleared(self, index: int, error: MigdError) -> GpuResult:
        before, after = self._before[index], self._converger.gpus[index]
        if after.mode is False:
            error = GpuFault(f"{before}: MIG is off now, and it still cannot be read: {error}")
        elif not isinstance(error, Busy | DriverHung):
            error = GpuFault(f"{before}: {before.fault}\n{before}: it could not be cleared either: {error}")
        return GpuResult(before, before, Ending.STRANDED, error, touched=True)

    def _result(self, index: int, error: MigdError | None, rollback_error: MigdError | None) -> GpuResult:
        converger, before = self._converger, self._before[index]
        after = converger.gpus[index]
        if isinstance(rollback_error, ModePending) and after.mode == before.mode:
            ending, error = Ending.MODE_PENDING, ModePending(f"{before}: {error}\n{rollback_error}")
        elif rollback_error:
            ending, after, error = Ending.STRANDED, _unknown(after), _stranded(before, error, rollback_error)
        elif isinstance(error, ModePending):
            ending = Ending.MODE_PENDING
        elif error:
            ending, error = Ending.PUT_BACK, _put_back(before, error)
        else:
            ending = Ending.CHANGED if index in self._wanted else Ending.KEPT
        touched = index in converger.touched
        return GpuResult(before, after, ending, error, touched, converger.created[index], converger.destroyed[index])


def withdraw_mode(
    machine: Machine, journal: Journal, units: Units, gpus: Sequence[Gpu], result: GpuResult
) -> GpuResult:
    """Take back a pending mode, which would otherwise come true at the next boot for a label that is not kept."""
    converger, index = Converger(machine, units, gpus, ()), result.index
    old = _old_layout(journal, result.before)
    with process.uninterrupted():
        error = converger.converge([index], lambda _: old, skip_reset=True, read_first=True).get(index)
    if isinstance(error, ModePending):
        return replace(result, after=converger.gpus[index], error=error)
    if error:
        stranded = _stranded(result.before, MigdError("its new mode is pending"), error)
        return replace(result, after=_unknown(result.after), ending=Ending.STRANDED, error=stranded)
    journal.settle(result.before.uuid)
    return replace(result, after=converger.gpus[index], ending=Ending.PUT_BACK, error=None)


def _old_layout(journal: Journal, gpu: Gpu) -> Target:
    """A GPU that an earlier run left half done goes back to before that run, not to the half."""
    if gpu.uuid in journal.gpus:
        try:
            return saved.target(journal.gpus[gpu.uuid], gpu)
        except Impossible as error:
            log.warning(f"{gpu}: cannot use the journal's record of it: {error}")
            journal.settle(gpu.uuid)
    return snapshot(gpu)


def _unknown(gpu: Gpu) -> Gpu:
    """The last reading of a stranded GPU may be stale, so nobody is to be told of its slices."""
    return gpu.failing(Fault.UNREADABLE, "a change of it did not finish")


def _stranded(gpu: Gpu, error: MigdError | None, rollback_error: MigdError) -> MigdError:
    if rollback_error is error:
        return DriverHung(f"{gpu}: {error}; the next run will finish it")
    text = f"{gpu}: {error or 'it was reset with its peers'}\n{gpu}: the rollback failed too: {rollback_error}"
    return Halted(text) if ends_the_run(error) or ends_the_run(rollback_error) else MigdError(text)


def _put_back(gpu: Gpu, error: MigdError) -> MigdError:
    if isinstance(error, Busy):
        return error
    code = error.code if isinstance(error, DriverError) else ""
    message = f"{gpu}: {error}; it has its old layout"
    return RebootNeeded(message) if code == "RESET_REQUIRED" else DriverError(message, code)
