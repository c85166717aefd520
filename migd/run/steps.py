"""One run, in the steps of docs/inside/runs.md. The daemon and every command that changes GPUs call `carry_out`."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from migd.core.errors import (
    Busy,
    DevicesLate,
    Interrupted,
    MigdError,
    RebootNeeded,
    errors_of,
)
from migd.core.frozen import frozen
from migd.gpu.machine import Machine
from migd.run import change, drain, history, pool, record, standing
from migd.run.goal import Goal, GoalKind, Request, read_inputs, resolve
from migd.run.going_back import put_back
from migd.run.outcome import Ending, Outcome
from migd.run.progress import Run
from migd.run.reboot import reboot_once
from migd.run.survey import declare_need
from migd.run.towards import change_towards, read_gpus
from migd.slices import toolkit
from migd.state import needs
from migd.state.journal import require_no_trial
from migd.state.node import present_driver_load, running_daemon
from migd.system import log, process


@frozen
class Report:
    outcome: Outcome
    rebooting: bool = False


def carry_out(
    machine: Machine,
    request: Request,
    settled: Callable[[Report], bool] | None = None,
    only_owed_work: bool = False,
    tried: Outcome | None = None,
) -> Report:
    """Raises only if it could not begin. Any later error is in the outcome.

    `settled` hears the report as soon as consumers may start, and answers whether they are free to. With
    `only_owed_work` it finishes what an earlier run left, and applies no layout. With `tried` it ends that trial.
    """
    with ExitStack() as going_back:
        # 1. Take the lock, and work out the goal.
        with machine.locked(looking=request.kind.is_daemons):
            goal = work_out_goal(machine, request, tried)
            if only_owed_work:
                goal = replace(goal, kind=GoalKind.RECOVERY, layout=None, exact=None)
            run = Run(machine, goal)
            try:
                begin(run)
                # 2 to 5. Plan, look for blockers, clear the way, and change one GPU at a time.
                if tried:
                    take_up_trial(run, tried)
                elif run.begun and goal.kind.has_layout:
                    change_towards(run, run.own)
                # 6. Keep the change or go back, and record the layout.
                save_selection(run)
                if run.journal.unsaved and not run.on_trial:
                    going_back.enter_context(process.until_a_second_stop())
                put_back(run)
                history.keep_undo_point(machine.host, run.outcome())
                assign_names(run)
                note_needs(run)
                record_layout(run)
                # 7. Bring everything back.
                publish(run)
                begin_trial(run)
            finally:
                give_back(run)  # even after a bug in migd, what it stopped comes back
            outcome = _excusing_late_devices(end(run))
            if request.waits and outcome.blocked:
                drain.stay(machine.host)
            standing.record_run(machine, outcome)
            if request.booting and reboot_once(machine, outcome):
                return Report(outcome, rebooting=True)

        # Consumers are ordered after migd. Waiting for one while it waits for the lock, or READY=1, would deadlock.
        if settled and not settled(Report(outcome)):
            return Report(outcome)
        outcome = outcome.adding(error for error in run.consumers.confirm() if not isinstance(error, Interrupted))
        outcome = _excusing_late_devices(outcome)
        if not (run.on_trial or (request.waits and outcome.blocked)):
            outcome = outcome.adding(drain.leave(machine, outcome))
    if not settled and not standing.was_confined(outcome):
        standing.renew_metrics(machine, outcome.goal.inputs)
    return Report(outcome)


def work_out_goal(machine: Machine, request: Request, tried: Outcome | None) -> Goal:
    """From the files as they are now, since the last holder of the lock may have changed them."""
    host = machine.host
    if not tried:
        require_no_trial(host)
    inputs = read_inputs(host, request)
    if request.reload:
        record.record_reload(inputs)
    if not tried:
        history.adopt_drafts(host, inputs.selection)
    goal = resolve(inputs, request)
    if tried:
        # Only what was tried may be saved, and it has to go back whatever has become of the files.
        then, now = (each.layout and each.layout.fingerprint for each in (tried.goal, goal))
        edited = None if now == then else MigdError(f"{goal.label} was edited during its trial")
        goal = replace(tried.goal, inputs=inputs, problem=goal.problem or edited)
    machine.use(goal.settings)
    return goal


def begin(run: Run) -> None:
    unsaved, selection = run.journal.unsaved, run.goal.selection
    if unsaved and (unsaved.label, unsaved.fingerprint) == (selection.label, selection.fingerprint):
        run.journal.keep_switch()  # the command was killed just after it had saved its label
    if not run.journal.empty and not (unsaved and unsaved.process == run.goal.request.owner):
        run.machine.report("recovering from a run that did not finish")
    run.journal.amend_unsaved(until=None)
    if run.has_work:
        run.refusals = errors_of(run.consumers.begin)
        run.begun = not run.refusals


def take_up_trial(run: Run, tried: Outcome) -> None:
    """In the place of steps 2 to 5, which that run has taken."""
    part, run.tried = run.own, tried
    part.targets, part.results = dict(tried.targets), {result.index: result for result in tried.every_result}
    part.errors += tried.errors
    if run.goal.problem:
        part.errors.append(MigdError(str(run.goal.problem)))
    try:
        if run.begun and not part.errors:
            read_gpus(run, part)
            if not part.surveyor.plan(run.gpus or ()).plan.in_place:
                raise MigdError(f"the GPUs no longer have {run.goal.label}, which was on trial")
    except MigdError as error:
        part.errors.append(MigdError(str(error)))


def save_selection(run: Run) -> None:
    """A switch is saved if its layout is in place, or only waits for a reboot or for the rest of its roll.

    What fails later has no say.
    """
    goal, part = run.goal, run.own
    if not run.begun or not goal.kind.saves_label:
        return
    left_out = any(result.index in goal.required for result in part.ended(Ending.NOT_BEGUN, Ending.PUT_BACK))
    excused = (RebootNeeded, Busy) if goal.rolling and not left_out else (RebootNeeded,)
    if run.tries_out and any(isinstance(error, RebootNeeded) for error in part.errors):
        part.errors.append(MigdError(f"{goal.label} has failed its trial, since it needs a reboot"))
    if run.tries_out and not part.errors:
        run.on_trial = True
        return run.journal.save()
    if all(isinstance(error, excused) for error in part.errors):
        try:
            run.journal.save()  # with the GPUs that are finished, for a kill just after the label is saved
            run.goal = record.save_selection(goal)
            return run.journal.keep_switch()
        except MigdError as error:
            part.errors.append(error)
    run.journal.give_up_switch()
    for result in [] if goal.is_selection else part.ended(Ending.MODE_PENDING):
        # A mode that was pending before this switch belongs to the selection, and stays.
        if result.before.pending != result.after.pending:
            back = change.withdraw_mode(run.machine, run.journal, run.consumers.units, run.gpus or (), result)
            part.errors = [error for error in (*part.errors, back.error) if error and error is not result.error]
            run.note(part, [back])


def assign_names(run: Run) -> None:
    run.machine.driver.release()
    run.unpublished = tuple(sorted(run.journal.unpublished))
    if run.gpus is None:
        return
    names, unsaved = run.consumers.names, None if run.on_trial else run.journal.unsaved
    errors = errors_of(partial(names.put_back, run.gpus, unsaved.names)) if unsaved else ()
    if unsaved:
        errors += errors_of(partial(run.consumers.units.owe_again, unsaved.units))
    if unsaved and not errors:
        run.journal.unsaved = replace(unsaved, units=[]) if run.journal.gpus else None
    run.errors += errors + errors_of(partial(names.assign, run.outcome().summary, run.own.targets or {}))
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


def begin_trial(run: Run) -> None:
    """Before the units are started, so that a kill from here on has them started again on the old layout."""
    if run.on_trial and (unsaved := run.journal.unsaved):
        run.journal.amend_unsaved(until=time.time() + (run.goal.request.trial or 0.0))
        try:
            run.journal.amend_unsaved(units=list(dict.fromkeys([*unsaved.units, *run.consumers.units.up_before()])))
        except MigdError as error:
            run.errors.append(error)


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
