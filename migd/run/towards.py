"""Steps 2 to 5 of a run, which take the GPUs towards one goal: the run's own, or the way back."""

import time

from migd.core.errors import (
    BadInput,
    Busy,
    GpuFault,
    Impossible,
    MigdError,
)
from migd.core.model import faults
from migd.gpu import unlisted
from migd.run import change, drain, history
from migd.run.goal import fall_back
from migd.run.outcome import Ending
from migd.run.progress import GoalProgress, Run
from migd.run.survey import Survey, batches, require_no_job_in_units, still_busy
from migd.state.journal import UnsavedSwitch
from migd.state.node import present_driver_load
from migd.system import log, process


def change_towards(run: Run, part: GoalProgress) -> None:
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
        part.errors.append(error)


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
    if part is run.own:
        _require_a_way_back(run, part)
    if part.goal.kind.stands_in:
        run.machine.report(f"applying the last good layout, {part.goal.label}")
    if part.goal.kind.is_a_choice:
        for advice in run.consumers.advise(part.whole.plan):
            log.warning(advice)


def _require_a_way_back(run: Run, part: GoalProgress) -> None:
    goal, found = part.goal, part.whole.plan
    if goal.is_whole and (lost := faults(found.faulty)):  # it could not be saved, so all would have to go back
        raise Impossible("\n".join([*lost, "list that card in MIGD_IGNORE_GPUS to go on without it"]))
    if goal.request.trial is not None:
        is_untried = goal.is_whole and run.journal.unsaved  # the GPUs may have it from a trial that is not back yet
        run.tries_out = bool(found.changes or is_untried or run.consumers.names.preview(found)[0])
    if run.tries_out and goal.is_selection:
        raise BadInput(f"{goal.label} is selected already, so a trial could not go back; give it a new name")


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
    if part.goal.is_whole and (free.plan.changes or run.tries_out):
        journal.begin_switch(_unsaved_switch(run))
    for result in part.ended(Ending.KEPT):
        journal.settle(result.before.uuid)  # an earlier run may have finished it just before it died
    if free.plan.changes:
        history.draft(run.host, part.goal, free.plan, part.whole.plan, journal.gpus)
        run.consumers.units.owe_the_failed()
    results, errors = change.Changer(run.machine, journal, run.consumers.units, part.goal, free).change(batches(free))
    run.note(part, results)
    part.errors += [*errors, *part.waiting, *map(GpuFault, faults(free.plan.faulty))]


def _unsaved_switch(run: Run) -> UnsavedSwitch:
    goal, request = run.goal, run.goal.request
    return UnsavedSwitch(
        label=goal.label,
        fingerprint=goal.layout.fingerprint if goal.layout else "",
        who=f"{request.user} (migd {request.command})",
        process=request.owner,
        since=time.time(),
        driver=run.driver_load,
        names=run.consumers.names.as_they_are(),
    )
