"""A rolling change: which GPUs have to wait while the others go ahead."""

from migd.core.errors import StillBusy
from migd.core.model import name_gpus
from migd.core.planner import Plan
from migd.flow.survey import Survey


def held_back(found: Survey) -> frozenset[int]:
    """The GPUs that have to wait. A blocker that is on no GPU, such as a whole scheduler, holds back them all."""
    if any(holder.gpu is None for holder in found.blockers):
        return frozenset(found.plan.indexes)
    held = {holder.gpu for holder in found.blockers if holder.gpu is not None}
    if found.linked and found.impact and held & set(found.impact.resets):
        held |= set(found.impact.resets)
    return frozenset(held)


def still_busy(whole: Survey, going: Plan | None) -> StillBusy:
    """Says which GPUs wait for whom, once those of `going` have been changed."""
    done = {change.gpu.index for change in going.changes} if going else set()
    waiting = [change.gpu.index for change in whole.plan.changes if change.gpu.index not in done]
    lines = [f"still to change: {name_gpus(waiting)}"]
    if whole.linked and whole.impact and set(whole.impact.resets) & set(waiting):
        lines.append(f"{name_gpus(whole.impact.resets)} can only be reset together")
    return StillBusy(whole.blockers, "\n".join(lines))
