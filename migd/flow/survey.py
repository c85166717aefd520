"""Everything a change would take, found out before any of it is done."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from migd.core import saved as saved_layouts
from migd.core.errors import Impossible
from migd.core.model import Gpu, Holder
from migd.core.planner import Change, Plan, Selected, Target, plan_node
from migd.edges import holders as holding
from migd.edges import log, store, sysfs
from migd.flow import hooking, units
from migd.flow.machine import Machine
from migd.flow.request import Request
from migd.formats import checkpoint

DRM = "nvidia_drm"


@dataclass
class Survey:
    plan: Plan
    holders: list[Holder] = field(default_factory=list)
    blockers: list[Holder] = field(default_factory=list)
    stop: list[units.Stop] = field(default_factory=list)
    restart: list[str] = field(default_factory=list)
    bounced: list[units.Stop] = field(default_factory=list)  # what those restarts take down for a moment
    resets: list[int] = field(default_factory=list)
    linked: bool = False  # the GPUs in `resets` can only be reset together
    unload_drm: bool = False

    @property
    def disruptive(self) -> list[Change]:
        """The changes that others could notice. Withdrawing a pending mode is not one."""
        return [change for change in self.plan.changes if change.switches_mode or change.steps]

    @property
    def facts(self) -> dict[str, str]:
        """For hooks: the GPUs that will change, and the UUIDs of the devices that will go."""
        changes, gpus = self.disruptive, self.plan.gpus
        whole = {*self.resets, *(change.gpu.index for change in changes if change.switches_mode)}
        going = [gpus[index].uuid for index in sorted(whole)]
        going += [
            each.uuid for index in sorted(whole) for instance in gpus[index].instances for each in instance.computes
        ]
        going += [s.compute.uuid for change in changes for s in change.steps if s.action == "destroy" and s.compute]
        indexes = sorted(whole | {change.gpu.index for change in changes})
        return {"MIGD_RUN_GPUS": " ".join(map(str, indexes)), "MIGD_RUN_UUIDS": " ".join(dict.fromkeys(going))}


class Aim:
    """A request's targets, steered by the placements that these very cards last had."""

    def __init__(self, machine: Machine, request: Request) -> None:
        self.request = request
        self._stored = checkpoint.load(store.load(machine.host, store.LastGood).devices)

    def select(self, gpus: Sequence[Gpu]) -> Selected:
        selected = self.request.select(gpus) if self.request.select else Selected({})
        targets = {index: self._adjust(target, gpus[index]) for index, target in selected.targets.items()}
        return replace(selected, targets=targets)

    def _adjust(self, target: Target, gpu: Gpu) -> Target:
        if self.request.mode_only:
            return Target(target.enabled, origin=target.origin)
        if target.wanted and gpu.uuid in self._stored:
            with suppress(Impossible):
                return replace(target, layout=saved_layouts.target(self._stored[gpu.uuid], gpu).layout)
        return target

    def in_creation_order(self, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
        """The driver does not tell in which order instances were made, but the stored layout may."""

        def ordered(gpu: Gpu) -> Gpu:
            saved = self._stored[gpu.uuid].instances if gpu.uuid in self._stored else ()
            return gpu.in_order([(each.enum, each.start) for each in saved])

        return tuple(map(ordered, gpus))


def survey(machine: Machine, aim: Aim, gpus: Sequence[Gpu], drain: bool = False, cleared: bool = False) -> Survey:
    """Plan, and find who is in the way. With `cleared`, all that will be stopped has been."""
    request, settings = aim.request, machine.settings
    selected = aim.select(gpus)
    found = Survey(plan_node(gpus, selected))
    for warning in found.plan.warnings:
        log.warning(warning)
    if not found.disruptive:
        return found
    if machine.systemd:
        machine.systemd.system_state()  # without the bus, nothing may change, even if no unit is listed
    if not request.skip_reset:
        _find_resets(machine, found)
    if drain:
        hooking.drain(machine, request, found.facts)

    found.holders = holding.find(machine.host, gpus)
    if machine.systemd and not cleared:
        found.stop = units.affected(machine.systemd, settings.stop_units)
    found.plan = plan_node(gpus, selected, _staying(found))

    inspection = hooking.inspect(machine, request, found.facts)
    if machine.systemd and not cleared:
        in_reset = [each for each in found.holders if each.gpu in found.resets]
        candidates = units.affected(machine.systemd, settings.reset_stop_units) if in_reset else []
        holding_one = [u.name for u in candidates if u.cause == "listed" and any(map(u.ends, in_reset))]
        if more := holding_one + inspection.stop_units:
            found.stop = units.affected(machine.systemd, [*settings.stop_units, *more])
        found.restart = [*settings.restart_units, *inspection.restart_units]
        found.bounced = units.affected(machine.systemd, found.restart)

    staying = [each for each in _staying(found) if cleared or each.job or each.pid not in inspection.will_stop]
    found.blockers = holding.once_each(each for each in staying if _blocks(found, each)) + inspection.allocations
    if found.resets and (users := sysfs.module_users(machine.host, DRM)) is not None:
        found.unload_drm = settings.unload_drm and not users and not cleared
        if not found.unload_drm:
            advice = "stop the display server" if settings.unload_drm else "unload it, or set MIGD_UNLOAD_DRM=yes"
            found.blockers.append(Holder(None, f"the kernel module {DRM}, which blocks a GPU reset; {advice}"))
    return found


def _find_resets(machine: Machine, found: Survey) -> None:
    found.resets = [change.gpu.index for change in found.disruptive if change.needs_reset]
    if found.resets and sysfs.has_nvswitch(machine.host) and not holding.fabric_manager_runs():
        found.linked = True
        found.resets = [gpu.index for gpu in found.plan.gpus if gpu.needs_reset and not gpu.lost]


def _staying(found: Survey) -> list[Holder]:
    return [holder for holder in found.holders if not any(unit.excuses(holder) for unit in found.stop)]


def _blocks(found: Survey, holder: Holder) -> bool:
    would_be_ended = holder.job and any(unit.ends(holder) for unit in (*found.stop, *found.bounced))
    return would_be_ended or holder.gpu in found.resets or any(each.disturbs(holder) for each in found.disruptive)
