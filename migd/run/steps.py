"""One run, in the steps of docs/how-apply-works.md. The daemon and every command that changes GPUs call `carry_out`."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from migd.core import saved
from migd.core.errors import (
    Busy,
    DevicesLate,
    GpuFault,
    Impossible,
    Interrupted,
    MigdError,
    RebootNeeded,
    errors_of,
)
from migd.core.frozen import frozen
from migd.core.model import Gpu, faults
from migd.core.planner import Target
from migd.gpu import unlisted
from migd.gpu.machine import Machine
from migd.run import change, drain, history, pool, record, standing
from migd.run.consumers import Consumers
from migd.run.goal import Goal, GoalKind, Request, fall_back, read_inputs, resolve
from migd.run.outcome import Ending, GpuResult, Outcome
from migd.run.reboot import reboot_once
from migd.run.survey import Survey, Surveyor, batches, declare_need, require_no_job_in_units, still_busy
from migd.slices import toolkit
from migd.state import needs
from migd.state.journal import Journal
from migd.state.node import is_same_driver, present_driver_load, running_daemon
from migd.system import log, process


@frozen
class Report:
    outcome: Outcome
    rebooting: bool = False


def carry_out(
    machine: Machine, request: Request, settled: Callable[[Report], bool] | None = None, only_owed_work: bool = False
) -> Report:
    """Raises only if it could not begin. Any later error is in the outcome.

    `settled` hears the report as soon as consumers may start, and answers whether they are free to. With
    `only_owed_work` it finishes what an earlier run left, and applies no layout.
    """
    # 1. Take the lock, and work out the goal.
    with machine.locked(looking=request.kind.is_daemons):
        goal = work_out_goal(machine, request)
        run = Run(machine, replace(goal, kind=GoalKind.RECOVERY, layout=None, exact=None) if only_owed_work else goal)
        try:
            begin(run)
            for part in parts(run):
                try:
                    # 2. Read the GPUs, and plan the whole node.
                    read_gpus(run, part)
                    plan(run, part)
                    # 3. Drain, and look for blockers.
                    join_drain(run, part)
                    close_leases(run, part.whole)
                    require_no_blockers(part)
                    # 4. Clear the way.
                    clear_the_way(run, part)
                    # 5. Change one GPU at a time.
                    change_gpus(run, part)
                except MigdError as error:
                    part.errors.append(error)  # it came before the change, so every GPU is left alone
            # 6. Record the layout.
            save_selection(run)
            history.keep_undo_point(machine.host, run.outcome())
            assign_names(run)
            note_needs(run)
            record_layout(run)
            # 7. Bring everything back.
            publish(run)
        finally:
            give_back(run)  # even after a bug in migd, what it stopped comes back
        outcome = _excusing_late_devices(end(run))
        if request.waits and outcome.blocked:
            drain.stay(machine.host)
        standing.record_run(machine.host, outcome)
        if request.booting and reboot_once(machine, outcome):
            return Report(outcome, rebooting=True)

    # Consumers are ordered after migd. Waiting for one while it waits for the lock, or for READY=1, would deadlock.
    if settled and not settled(Report(outcome)):
        return Report(outcome)
    outcome = outcome.adding(error for error in run.consumers.confirm() if not isinstance(error, Interrupted))
    outcome = _excusing_late_devices(outcome)
    if not (request.waits and outcome.blocked):
        outcome = outcome.adding(drain.leave(machine, outcome))
    if not settled and not standing.was_confined(outcome):
        standing.renew_metrics(machine, outcome.goal.inputs)
    return Report(outcome)


class GoalProgress:
    """One goal's way through steps 2 to 5. A run has one for its own goal, and one for half-done GPUs."""

    whole: Survey  # all that the goal asks
    free: Survey  # the part of that which may change now

    def __init__(self, goal: Goal, surveyor: Surveyor) -> None:
        self.goal, self.surveyor = goal, surveyor
        self.gpus: tuple[Gpu, ...] | None = None
        self.targets: dict[int, Target] | None = None  # None until there is a plan
        self.results: dict[int, GpuResult] = {}  # also of GPUs that only shared a reset
        self.waiting: list[Busy] = []  # in a roll, why the other GPUs cannot change yet
        self.errors: list[MigdError] = []

    def ended(self, *endings: Ending) -> list[GpuResult]:
        return [result for result in self.results.values() if result.ending in endings]


class Run:
    """It gathers results and errors as the steps go, and `outcome` freezes them."""

    def __init__(self, machine: Machine, goal: Goal) -> None:
        self.machine, self.host = machine, machine.host
        self.journal = Journal(machine.host)
        self.goal = goal
        self.consumers = Consumers(machine, goal, self.journal)
        self.own = self.part_for(goal)
        self.has_work = goal.kind.has_layout or not self.journal.empty
        self.begun = False  # the opening hooks have let it go on
        self.recovery: GoalProgress | None = None
        self.gpus: tuple[Gpu, ...] | None = None  # as last read
        self.driver_load = ""
        self.unpublished: tuple[int, ...] = ()
        self.prepared = False
        self.refusals: tuple[MigdError, ...] = ()  # of the opening hooks
        self.errors: list[MigdError] = []  # of all that comes after the goal's own change
        self._first, self._began = not is_same_driver(machine.host), time.monotonic()

    def fall_back_to(self, goal: Goal) -> None:
        """Before anything has been done for the selection. The hooks hear of the new label from here on."""
        self.goal = self.own.goal = goal
        self.consumers = Consumers(self.machine, goal, self.journal)
        self.own.surveyor = Surveyor(self.machine, goal, self.journal, self.consumers)

    def part_for(self, goal: Goal) -> GoalProgress:
        return GoalProgress(goal, Surveyor(self.machine, goal, self.journal, self.consumers))

    def note(self, part: GoalProgress, results: list[GpuResult]) -> None:
        part.results |= {result.index: result for result in results}
        after = {result.index: result.after for result in results}
        self.gpus = tuple(after.get(gpu.index, gpu) for gpu in self.gpus or ())

    def outcome(self) -> Outcome:
        own, targets = [result for _, result in sorted(self.own.results.items())], self.own.targets
        recovered = [result for result in self.recovery.results.values() if result.touched] if self.recovery else []
        problems = [self.goal.problem] if self.goal.problem and not self.goal.kind.has_layout else []
        return Outcome(
            self.goal,
            opening_errors=self.refusals,
            closing_errors=tuple(self.errors) if self.begun or self.errors else None,
            gpus=self.gpus,
            driver_load=self.driver_load,
            first=self._first,
            results=None if targets is None else tuple(result for result in own if result.index in targets),
            targets=targets or {},
            side_results=(*(result for result in own if result.index not in (targets or {})), *recovered),
            unpublished=self.unpublished,
            half_done=frozenset(self.journal.gpus),
            stopped=tuple(self.consumers.units.stopped),
            prepared=self.prepared,
            renamings=tuple(self.consumers.names.renamings),
            seconds=time.monotonic() - self._began,
        ).adding([*self.own.errors, *problems, *self.refusals, *self.errors])


def work_out_goal(machine: Machine, request: Request) -> Goal:
    """From the files as they are now, since the last holder of the lock may have changed them."""
    host, inputs = machine.host, read_inputs(machine.host, request)
    if request.reload:
        record.record_reload(inputs)
    history.adopt_drafts(host, inputs.selection)
    goal = resolve(inputs, request)
    machine.use(goal.settings)
    return goal


def begin(run: Run) -> None:
    if not run.journal.empty:
        run.machine.report("recovering from a run that did not finish")
    if run.has_work:
        run.refusals = errors_of(run.consumers.begin)
        run.begun = not run.refusals


def parts(run: Run) -> Iterator[GoalProgress]:
    """The run's own goal. Then the GPUs that an earlier run left half done, and that this goal has not seen to."""
    if not run.begun:
        return
    if run.goal.kind.has_layout:
        yield run.own
    seen_to = {result.before.uuid for result in run.own.ended(Ending.STRANDED, Ending.MODE_PENDING)}
    owed = {uuid: layout for uuid, layout in run.journal.gpus.items() if uuid not in seen_to}
    halted = run.outcome().touched and any(map(change.ends_the_run, run.own.errors))
    # Even with every GPU whole, the closing hooks of the run that died are owed, and they need a reading.
    if (owed or not run.goal.kind.has_layout) and not (halted or run.machine.driver.hung or process.stopping()):
        run.recovery = run.part_for(run.goal.back_to(owed))
        yield run.recovery
        _end_recovery(run, run.recovery)


def read_gpus(run: Run, part: GoalProgress) -> None:
    gpus = part.surveyor.read_gpus()
    unlisted.require_reach(gpus)
    run.gpus = part.gpus = gpus
    if part is run.own or not run.driver_load:
        run.driver_load = present_driver_load(run.host)
    process.check_stop()


def plan(run: Run, part: GoalProgress) -> None:
    """That the selection does not fit shows only now, so this is the last chance for the fallback."""
    try:
        part.whole = part.surveyor.plan(run.gpus or ())
    except Impossible as misfit:
        if not part.goal.kind.is_daemons or not (fallback := fall_back(run.host, part.goal, misfit)):
            raise
        run.fall_back_to(fallback)
        part.whole = part.surveyor.plan(run.gpus or ())
    part.targets = part.whole.selected.targets
    run.note(part, change.unchanged_results(part.whole.plan))
    if part.goal.kind.stands_in:
        run.machine.report(f"applying the last good layout, {part.goal.label}")
    if part.goal.kind.is_a_choice:
        for advice in run.consumers.advise(part.whole.plan):
            log.warning(advice)


def join_drain(run: Run, part: GoalProgress) -> None:
    if part.whole.impact:
        drain.join(run.machine, part.goal, run.consumers, part.whole.impact)


def close_leases(run: Run, survey: Survey) -> None:
    """Before the look for leases, so that none can begin unseen."""
    if survey.impact:
        run.journal.close([survey.impact.gpus[index] for index in survey.impact.indexes], survey.impact.needs_reset)


def require_no_blockers(part: GoalProgress) -> None:
    part.whole = part.surveyor.inspect(part.whole)
    part.free = part.surveyor.free_part(part.whole)
    if part.whole.blockers:
        part.waiting.append(still_busy(part.whole, part.free.plan))


def clear_the_way(run: Run, part: GoalProgress) -> None:
    if not part.free.impact or not part.free.inspection.prepares:
        return
    require_no_job_in_units(run.machine, part.free)
    run.prepared = True
    run.machine.driver.release()  # a hook may need the GPUs to itself
    run.consumers.prepare(part.free.impact, part.free.inspection)

    # That took time. A job may have started, and a process that was to end may have lived on.
    read_gpus(run, part)
    # A GPU that has fallen free meanwhile still waits, since the way was not cleared for it.
    admitted = part.free.selected.targets.keys() if part.whole.blockers else None
    again = part.surveyor.plan(run.gpus or (), second_look=True, only=admitted)
    close_leases(run, again)
    again = part.surveyor.inspect(again)
    part.free = part.surveyor.free_part(again)
    if again.blockers:
        part.waiting.append(Busy(again.blockers))


def change_gpus(run: Run, part: GoalProgress) -> None:
    free, journal = part.free, run.journal
    part.targets = {**part.whole.selected.targets, **free.selected.targets}
    run.note(part, change.unchanged_results(free.plan))
    for result in part.ended(Ending.KEPT):
        journal.settle(result.before.uuid)  # an earlier run may have finished it just before it died
    if free.plan.changes:
        history.draft(run.host, part.goal, free.plan, part.whole.plan, journal.gpus)
        run.consumers.units.owe_the_failed()
    results, errors = change.Changer(run.machine, journal, run.consumers.units, part.goal, free).change(batches(free))
    run.note(part, results)
    part.errors += [*errors, *part.waiting, *map(GpuFault, faults(free.plan.faulty))]


def _end_recovery(run: Run, part: GoalProgress) -> None:
    """Forget each card that is ignored, has left the node, or does not fit its record."""
    for error in part.errors:
        # A job on such a GPU, or its loss, is no fault of this run. The journal keeps the GPU for the next.
        if isinstance(error, Busy | Impossible | GpuFault):
            log.warning(f"a GPU that an earlier run left half done cannot be put back now:\n{error}")
        else:
            run.errors.append(error)
    present = {gpu.uuid: gpu for gpu in part.gpus or ()}
    for gpu in present.values():
        if gpu.ignored:
            run.journal.settle(gpu.uuid)
    if part.gpus is None or faults(run.gpus or ()):
        return  # a doubtful reading proves nothing
    for uuid, layout in (part.goal.exact or {}).items():
        card = present.get(uuid)
        if not card or (card.mode is not None and errors_of(partial(saved.target, layout, card))):
            run.journal.settle(uuid)


def save_selection(run: Run) -> None:
    """A switch is saved if its layout is in place, or only waits for a reboot or for the rest of its roll.

    What fails later has no say.
    """
    goal, part = run.goal, run.own
    if not run.begun or not goal.kind.saves_label:
        return
    left_out = any(result.index in goal.required for result in part.ended(Ending.NOT_BEGUN, Ending.PUT_BACK))
    excused = (RebootNeeded, Busy) if goal.rolling and not left_out else (RebootNeeded,)
    if all(isinstance(error, excused) for error in part.errors):
        try:
            run.goal = record.save_selection(goal)
            return
        except MigdError as error:
            part.errors.append(error)
    for result in [] if goal.is_selection else part.ended(Ending.MODE_PENDING):
        # A mode that was pending before this switch belongs to the selection, and stays.
        if result.before.pending != result.after.pending:
            back = change.withdraw_mode(run.machine, run.journal, run.consumers.units, run.gpus or (), result)
            part.errors = [error for error in (*part.errors, back.error) if error and error is not result.error]
            run.note(part, [back])


def assign_names(run: Run) -> None:
    run.machine.driver.release()
    run.unpublished = tuple(sorted(run.journal.unpublished))
    if run.gpus is not None:
        run.errors += errors_of(partial(run.consumers.names.assign, run.outcome().summary, run.own.targets or {}))
        history.note_renaming(run.host, run.outcome())


def note_needs(run: Run) -> None:
    """Before leases may begin again. The daemon goes on with a roll that has been saved."""
    request, outcome, daemon = run.goal.request, run.outcome(), running_daemon(run.host)
    owners = [request.owner] if request.waits else []
    owners += [daemon.process] if daemon and run.goal.saved else []
    for owner in owners:
        if any(isinstance(error, Busy) for error in run.own.errors) and outcome.results is not None:
            run.errors += errors_of(partial(declare_need, run.host, owner, run.own.whole, outcome.changed))
        else:
            run.errors += errors_of(partial(needs.withdraw, run.host, owner))


def record_layout(run: Run) -> None:
    if not run.begun:
        return
    for result in run.own.ended(Ending.MODE_PENDING):
        run.journal.settle(result.before.uuid)  # the one exception to "old or new": a reboot finishes it
    # In this order, a crash between the two has a finished GPU looked at again, and never forgotten.
    record.record_layout(run.host, run.outcome())
    run.journal.save()


def publish(run: Run) -> None:
    if run.gpus is None:
        return
    summary = run.outcome().summary
    if run.machine.settings.cdi:
        toolkit.tend_nvidias_spec(run.machine, summary)
    errors = errors_of(partial(run.consumers.names.announce, summary))
    errors += errors_of(partial(pool.open_or_close, run.machine, run.gpus, (run.own.targets or {}).values()))
    errors += run.consumers.publish(summary)
    if not errors:
        run.journal.unpublished.clear()
    run.errors += errors


def give_back(run: Run) -> None:
    if run.has_work:
        run.errors += run.consumers.give_back()
    if run.goal.request.reload:
        run.consumers.units.let_go()


def end(run: Run) -> Outcome:
    if run.begun:
        run.errors += run.consumers.end(run.outcome().summary)
    if run.gpus is not None and run.driver_load != present_driver_load(run.host):
        log.warning("the driver was unloaded during this run, and its instances went with it")
    return run.outcome()


def _excusing_late_devices(outcome: Outcome) -> Outcome:
    """Whoever goes on waiting keeps the drain anyway. A plugin may well offer nothing until a roll is over."""
    late = [error for error in outcome.errors if isinstance(error, DevicesLate)]
    rest = replace(outcome, errors=tuple(error for error in outcome.errors if error not in late))
    if not (outcome.goal.request.waits and rest.blocked):
        return outcome
    for error in late:
        log.warning(str(error))
    return rest
