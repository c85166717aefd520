"""Everything that a change would take, found out before any of it is done. Nothing here changes the node."""

import time
from collections.abc import Collection, Sequence
from dataclasses import field, replace

from migd.core import blockers
from migd.core.blockers import Impact, Inspection
from migd.core.errors import Busy
from migd.core.frozen import frozen
from migd.core.model import Gpu, Holder, name_gpus
from migd.core.planner import Change, Plan, Selected, plan_node
from migd.gpu import holders
from migd.gpu.machine import Machine
from migd.run.consumers import Consumers
from migd.run.goal import Goal
from migd.state import needs
from migd.state.journal import Journal
from migd.state.node import is_mode_pending
from migd.system import log, sysfs
from migd.system.host import Host

Batch = tuple[int, ...]  # one GPU, or those that share a reset


@frozen
class Survey:
    selected: Selected
    plan: Plan
    impact: Impact | None = None  # None if nobody could notice the plan
    linked: bool = False  # the GPUs that need a reset can only be reset together
    inspection: Inspection = field(default_factory=Inspection)
    blockers: tuple[Holder, ...] = ()
    still_serving: frozenset[str] = frozenset()  # in a roll, named slices that stay until their successors can be made


class Surveyor:
    """A run, a preview and a look at a busy node all ask the same questions of it, so they cannot disagree."""

    def __init__(self, machine: Machine, goal: Goal, journal: Journal, consumers: Consumers) -> None:
        self._machine, self._goal, self._journal, self._consumers = machine, goal, journal, consumers

    def read_gpus(self) -> tuple[Gpu, ...]:
        return tuple(map(self._goal.in_creation_order, self._machine.observe()))

    def plan(self, gpus: Sequence[Gpu], second_look: bool = False, only: Collection[int] | None = None) -> Survey:
        """Plan the whole node, or `only` some GPUs. Raises Impossible if the goal does not fit."""
        machine, host = self._machine, self._machine.host
        selected = self._goal.select(host, gpus, self._journal.gpus)
        selected = self._consumers.names.keeping(selected if only is None else selected.only(only), gpus)
        plan = plan_node(gpus, selected)
        for warning in (*plan.warnings, *self._goal.remarks_on(gpus)):
            log.warning(warning)
        if not plan.disruptive:
            return Survey(selected, plan)
        if machine.systemd:
            machine.systemd.system_state()  # without the bus, nothing may change, even if no unit is listed
        # A fallback is not vetted, since the node would else be left with no slices at all.
        if self._goal.kind.has_layout and not self._goal.kind.stands_in and only is None and not second_look:
            self._consumers.vet(plan)

        # Only now is it worth going through every process. Of equal instances, the new plan keeps those in use.
        using = tuple(holders.find(host, gpus))
        if using:
            plan = plan_node(gpus, selected, using)
        may_reset = not self._goal.request.skip_reset
        resets = [change.gpu.index for change in plan.disruptive if change.needs_reset and may_reset]
        linked = bool(resets) and sysfs.has_nvswitch(host) and not holders.fabric_manager_runs(host)
        if linked:
            peers = [gpu.index for gpu in gpus if gpu.needs_reset and not gpu.fault and not gpu.ignored]
            resets = sorted({*resets, *peers})
        impact = Impact(plan.gpus, tuple(plan.disruptive), tuple(resets), using, selected.targets, second_look)
        return Survey(selected, plan, impact, linked)

    def inspect(self, survey: Survey) -> Survey:
        """Ask the consumers, plan around what they have allocated, and find who is in the way."""
        if not survey.impact:
            return survey
        plan, impact = survey.plan, survey.impact
        if impact.needs_reset:
            # A user's query that is slow to start gives way once a run has said that a reset is due.
            impact = replace(impact, holders=tuple(holders.without_usage_queries(impact.holders)))
        inspection = self._consumers.inspect(impact)
        if impact.holders or inspection.allocations or inspection.leases:
            plan = plan_node(plan.gpus, survey.selected, blockers.staying(impact, inspection))
        impact = replace(impact, changes=tuple(plan.disruptive))
        if impact.devices != survey.impact.devices:
            inspection = self._consumers.inspect(impact)  # their answers were about devices that now stay
        in_the_way = tuple(blockers.find(impact, inspection))
        survey = replace(survey, plan=plan, impact=impact, inspection=inspection, blockers=in_the_way)
        if self._goal.rolling:
            return replace(survey, still_serving=self._consumers.names.still_serving(plan, _held_back(survey)))
        return survey

    def free_part(self, whole: Survey) -> Survey:
        """What may change now. That is all or nothing, unless the goal rolls. Raises Busy if it is nothing."""
        if not whole.blockers:
            return whole
        if not self._goal.rolling:
            raise Busy(whole.blockers)
        free, second_look = whole, bool(whole.impact and whole.impact.second_look)
        while held := _held_back(free):
            held |= self._consumers.names.awaiting(whole.plan, held)
            # With fewer GPUs, other units may have to stop.
            free = self.inspect(self.plan(whole.plan.gpus, second_look, only=free.selected.targets.keys() - held))
        if not self._goal.required <= free.selected.targets.keys():
            raise Busy(whole.blockers)
        # A blocker that is still there is in the way of any change: a scheduler, or a job in a unit that must stop.
        if free.blockers or all(_waits_for_a_reboot(self._machine.host, change) for change in free.plan.changes):
            raise still_busy(whole, None)
        return free


def require_no_job_in_units(machine: Machine, survey: Survey) -> None:
    """Drains and inspections take time, and a job that has started in a unit since would end with it."""
    if not survey.impact or not survey.inspection.stops:
        return
    gpus = machine.driver.refresh_jobs(survey.plan.gpus)
    impact = replace(survey.impact, holders=tuple(holders.jobs(machine.host, gpus)))
    if late := blockers.find(impact, survey.inspection):
        raise Busy(late)


def declare_need(host: Host, owner: str, whole: Survey, done: Collection[int] = (), read_at: float = 0.0) -> None:
    """For a change that goes on waiting, once the GPUs in `done` have been changed. `read_at` dates its reading."""
    if whole.impact:
        changes = tuple(change for change in whole.impact.changes if change.gpu.index not in done)
        left = replace(whole.impact, changes=changes, resets=tuple(set(whole.impact.resets) - set(done)))
        gpus = {left.gpus[index].uuid for index in left.indexes}
        # A pool that is empty just now would take the next job, and the change would then wait for that one.
        gpus |= {
            change.gpu.uuid for change in whole.plan.changes if change.gpu.is_pool and change.gpu.index not in done
        }
        names = [named.name for target in whole.selected.targets.values() for named in target.names or ()]
        need = needs.Need(owner, sorted(gpus), sorted(set(left.devices) - whole.still_serving), sorted(names))
        if left.needs_reset:
            need = replace(need, jobs=_jobs_by_device(left.gpus), read_at=read_at, reset_asked=time.monotonic())
        needs.declare(host, need)


def _jobs_by_device(gpus: Sequence[Gpu]) -> dict[str, dict[str, list[int]]]:
    """By address, what a user's own query would show."""

    def on(gpu: Gpu) -> dict[str, list[int]]:
        if not gpu.mode:
            return {gpu.uuid: [job.pid for job in gpu.processes]}
        return {
            compute.uuid: [
                job.pid
                for job in gpu.processes
                if job.instance in (None, instance.id) and job.compute in (None, compute.id)
            ]
            for instance in (*gpu.instances, *gpu.pooled)
            for compute in instance.computes
        }

    return {gpu.address: on(gpu) for gpu in gpus if not gpu.fault and not gpu.jobs_unknown}


def batches(survey: Survey) -> list[Batch]:
    together = survey.impact.resets if survey.impact and survey.linked else ()
    alone: list[Batch] = [(change.gpu.index,) for change in survey.plan.changes if change.gpu.index not in together]
    return [together, *alone] if together else alone


def _held_back(survey: Survey) -> set[int]:
    """The selected GPUs that have to wait."""
    held = {holder.gpu for holder in survey.blockers if holder.gpu is not None}
    if survey.linked and survey.impact and held & set(survey.impact.resets):
        held |= set(survey.impact.resets)
    return held & survey.selected.targets.keys()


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
