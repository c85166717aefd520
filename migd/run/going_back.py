"""Putting the journal's GPUs back as they were."""

from dataclasses import replace
from functools import partial

from migd.core import saved
from migd.core.errors import (
    Busy,
    GpuFault,
    Impossible,
    errors_of,
)
from migd.core.model import faults
from migd.run import change
from migd.run.outcome import Ending
from migd.run.progress import GoalProgress, Run
from migd.run.towards import change_towards
from migd.system import log, process


def put_back(run: Run) -> None:
    """The GPUs of a switch that is not saved, and those that an earlier run left half done."""
    if not run.begun or run.on_trial:
        return
    unsaved, is_own = run.journal.unsaved, run.goal.is_whole
    seen_to = {result.before.uuid for result in run.own.ended(Ending.STRANDED, Ending.MODE_PENDING)}
    owed = {uuid: layout for uuid, layout in run.journal.gpus.items() if uuid not in seen_to}
    # A switch goes back after any failure but one that would strand the next GPU too.
    fatal = [error for error in run.own.errors if isinstance(error, change.Halted) or not (unsaved and is_own)]
    halted = run.outcome().touched and any(map(change.ends_the_run, fatal))
    if halted or run.machine.driver.hung or process.stopping():
        return
    # Even with every GPU whole, the closing hooks of the run that died are owed, and they need a reading.
    if owed or (run.gpus is None and (unsaved or not run.goal.kind.has_layout)):
        if unsaved and is_own:
            run.machine.report(f"{unsaved.label} is not saved, so the node goes back")
        run.recovery = run.part_for(run.goal.back_to(owed))
        change_towards(run, run.recovery)
        _end_recovery(run, run.recovery)
        if is_own:
            _count_as_put_back(run.own, run.recovery)


def _count_as_put_back(own: GoalProgress, back: GoalProgress) -> None:
    for index, there in own.results.items():
        if there.touched and (result := back.results.get(index)) and result.ending is not Ending.NOT_BEGUN:
            own.results[index] = replace(
                there,
                after=result.after,
                ending=Ending.PUT_BACK if result.as_wanted else Ending.STRANDED,
                created=there.created + result.created,
                destroyed=there.destroyed + result.destroyed,
            )
            del back.results[index]


def _end_recovery(run: Run, part: GoalProgress) -> None:
    """Forget each card that is ignored, has left the node, or does not fit its record."""
    for error in part.errors:
        # A job on such a GPU, or its loss, is no fault of this run. The journal keeps the GPU for the next.
        if isinstance(error, Busy | Impossible | GpuFault):
            log.warning(f"a GPU cannot be put back now:\n{error}")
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
