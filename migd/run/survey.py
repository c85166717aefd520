"""Everything that a change would take, found out before any of it is done. Nothing here changes the node."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from migd.core import blockers
from migd.core.blockers import Impact, Inspection
from migd.core.errors import Busy
from migd.core.model import Gpu, Holder, name_gpus
from migd.core.planner import Change, Plan, Selected, plan_node
from migd.gpu import holders
from migd.gpu.machine import Machine
from migd.run.consumers import Consumers
from migd.run.goal import Goal
from migd.state.node import is_mode_pending
from migd.system import log, sysfs
from migd.system.host import Host

Batch = tuple[int, ...]  # one GPU, or those that share a reset


@dataclass(frozen=True)
class Survey:
    selected: Selected
    plan: Plan
    impact: Impact | None = None  # None if nobody could notice the plan
    linked: bool = False  # the GPUs that need a reset can only be reset together
    inspection: Inspection = field(default_factory=Inspection)
    blockers: tuple[Holder, ...] = ()


def read_gpus(machine: Machine, goal: Goal) -> tuple[Gpu, ...]:
    return tuple(map(goal.in_creation_order, machine.observe()))


def survey(machine: Machine, goal: Goal, gpus: Sequence[Gpu], selected: Selected, second_look: bool = False) -> Survey:
    """Plan the whole node. Raises Impossible if the goal does not fit."""
    host = machine.host
    plan = plan_node(gpus, selected)
    for warning in plan.warnings:
        log.warning(warning)
    if not plan.disruptive:
        return Survey(selected, plan)
    if machine.systemd:
        machine.systemd.system_state()  # without the bus, nothing may change, even if no unit is listed

    # Only now is it worth going through every process. Of equal instances, the new plan keeps those in use.
    using = tuple(holders.find(host, gpus))
    if using:
        plan = plan_node(gpus, selected, using)

    resets = [] if goal.request.skip_reset else [change.gpu.index for change in plan.disruptive if change.needs_reset]
    linked = bool(resets) and sysfs.has_nvswitch(host) and not holders.fabric_manager_runs(host)
    if linked:
        resets = [gpu.index for gpu in gpus if gpu.needs_reset and not gpu.lost and not gpu.ignored]
    return Survey(selected, plan, Impact(plan.gpus, tuple(plan.disruptive), tuple(resets), using, second_look), linked)


def inspect(found: Survey, consumers: Consumers) -> Survey:
    """Ask the consumers, plan around what they have allocated, and find who is in the way."""
    if not found.impact:
        return found
    inspection = consumers.inspect(found.impact)
    plan = found.plan
    if found.impact.holders or inspection.allocations or inspection.leases:
        plan = plan_node(plan.gpus, found.selected, blockers.staying(found.impact, inspection))
    impact = replace(found.impact, changes=tuple(plan.disruptive))
    if impact.devices != found.impact.devices:
        inspection = consumers.inspect(impact)  # their answers were about devices that now stay
    in_the_way = tuple(blockers.find(impact, inspection))
    return replace(found, plan=plan, impact=impact, inspection=inspection, blockers=in_the_way)


def require_no_job_in_units(machine: Machine, found: Survey) -> None:
    """Drains and inspections take time, and a job that has started in a unit since would end with it."""
    if not found.impact or not found.inspection.stops:
        return
    gpus = machine.driver.refresh_jobs(found.plan.gpus)
    impact = replace(found.impact, holders=tuple(holders.jobs(machine.host, gpus)))
    if late := blockers.find(impact, found.inspection):
        raise Busy(late)


def batches(found: Survey) -> list[Batch]:
    together = found.impact.resets if found.impact and found.linked else ()
    alone: list[Batch] = [(change.gpu.index,) for change in found.plan.changes if change.gpu.index not in together]
    return [together, *alone] if together else alone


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
    return change.switches_mode and change.gpu.pending == change.target.enabled and is_mode_pending(host)


def still_busy(whole: Survey, going: Plan | None) -> Busy:
    """Says which GPUs wait for whom, once those of `going` have been changed."""
    done = {change.gpu.index for change in going.changes} if going else set()
    waiting = [change.gpu.index for change in whole.plan.changes if change.gpu.index not in done]
    lines = [f"still to change: {name_gpus(waiting)}"]
    if whole.linked and whole.impact and set(whole.impact.resets) & set(waiting):
        lines.append(f"{name_gpus(whole.impact.resets)} can only be reset together")
    return Busy(whole.blockers, "\n".join(lines))
