"""Which GPUs of a survey may change now: all or none, or in a roll the free ones."""

from collections.abc import Callable, Collection

from migd.core.errors import Busy
from migd.core.model import name_gpus
from migd.core.planner import Change, Plan
from migd.edges.host import Host
from migd.flow import recall
from migd.flow.goal import Goal
from migd.flow.survey import Survey


def free_part(host: Host, goal: Goal, whole: Survey, survey_only: Callable[[Collection[int]], Survey]) -> Survey:
    """Raises Busy if it is nothing. `survey_only` plans and inspects again, for some of the GPUs."""
    if not whole.blockers:
        return whole
    if not goal.rolling:
        raise Busy(whole.blockers)

    found = whole
    while held := _held_back(found):
        found = survey_only(found.selected.targets.keys() - held)  # with fewer GPUs, other units may have to stop
    if not goal.required <= found.selected.targets.keys():
        raise Busy(whole.blockers)
    # A blocker that is still there is in the way of any change: a whole scheduler, or a job in a unit that must stop.
    if found.blockers or all(_waits_for_a_reboot(host, change) for change in found.plan.changes):
        raise still_busy(whole, None)
    return found


def _held_back(found: Survey) -> set[int]:
    """The selected GPUs that have to wait."""
    held = {holder.gpu for holder in found.blockers if holder.gpu is not None}
    if found.linked and found.impact and held & set(found.impact.resets):
        held |= set(found.impact.resets)
    return held & found.selected.targets.keys()


def _waits_for_a_reboot(host: Host, change: Change) -> bool:
    """Such a GPU is free at every look, and a try for its sake alone would bounce the units for nothing."""
    return change.switches_mode and change.gpu.pending == change.target.enabled and recall.mode_pending(host)


def still_busy(whole: Survey, going: Plan | None) -> Busy:
    """Says which GPUs wait for whom, once those of `going` have been changed."""
    done = {change.gpu.index for change in going.changes} if going else set()
    waiting = [change.gpu.index for change in whole.plan.changes if change.gpu.index not in done]
    lines = [f"still to change: {name_gpus(waiting)}"]
    if whole.linked and whole.impact and set(whole.impact.resets) & set(waiting):
        lines.append(f"{name_gpus(whole.impact.resets)} can only be reset together")
    return Busy(whole.blockers, "\n".join(lines))
