"""Who is in the way of a change. This is where "never end a job" is decided."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from enum import Enum
from typing import NamedTuple

from migd.core.frozen import frozen
from migd.core.model import Fault, Gpu, Holder, known_devices
from migd.core.planner import Change, Target
from migd.core.settings import PERSISTENCED, SCHEDULER_UNITS

_CONTAINER_CGROUP = re.compile(r"/(docker[-/]|libpod-|nerdctl-)")
_PERSISTENCED_COMMAND = "nvidia-persiste"  # the kernel cuts names at 15 characters


@frozen
class Impact:
    """What a change does to the node, as its consumers hear of it."""

    gpus: tuple[Gpu, ...]  # all of them, as they are now
    changes: tuple[Change, ...]  # those that others could notice
    resets: tuple[int, ...]  # the GPUs that will be reset, with peers that must share the reset
    holders: tuple[Holder, ...]  # every process that has a GPU open
    targets: Mapping[int, Target] = field(default_factory=dict)  # by index, also of selected GPUs that do not change
    second_look: bool = False  # the way has been cleared, so nothing more will be stopped

    @property
    def needs_reset(self) -> bool:
        """Also where migd is to skip its own, since the driver then tries one."""
        return bool(self.resets) or any(change.needs_reset for change in self.changes)

    @property
    def whole_gpus(self) -> list[int]:
        """Those that lose every device, through a reset or a change of mode."""
        return sorted({*self.resets, *(change.gpu.index for change in self.changes if change.switches_mode)})

    @property
    def indexes(self) -> list[int]:
        return sorted({*self.whole_gpus, *(change.gpu.index for change in self.changes)})

    @property
    def devices(self) -> list[str]:
        """The UUIDs of the GPUs and MIG devices that go."""
        whole = [self.gpus[index] for index in self.whole_gpus]
        going = [gpu.uuid for gpu in whole]
        going += [compute.uuid for gpu in whole for instance in gpu.instances for compute in instance.computes]
        for change in self.changes:
            going += [step.compute.uuid for step in change.steps if step.action == "destroy" and step.compute]
            going += [compute.uuid for instance in change.awaits for compute in instance.computes]
        return list(dict.fromkeys(going))


class Allocation(NamedTuple):
    """What a scheduler has given out. It is busy whether or not a process has opened it."""

    who: str
    devices: frozenset[str] | None = None  # UUIDs; None if the scheduler does not say, so that any change waits


class StopCause(Enum):
    LISTED = "listed"  # the site named it, or bound it to a named slice, and so allows its processes to be ended
    TRIGGER = "trigger"  # a socket, timer or path that would start a stopped unit again
    DEPENDENT = "dependent"  # systemd stops it along with another


class Stop(NamedTuple):
    """A running unit that will be down during the change."""

    name: str
    cause: StopCause
    cgroup: str = ""
    main_pid: int = 0
    ends_all: bool = False  # stopping it ends every process in it, not only the main one
    runs_container: bool = False  # it wraps `docker run`, so its real work lies outside its cgroup
    transient: bool = False  # systemd forgets it once it stops, so it cannot be started again
    bound_to: str = ""  # the name of the slice with which it stops

    def ends(self, holder: Holder) -> bool:
        """Whether stopping this unit would, or for all that migd can tell might, end that process."""
        if holder.pid == self.main_pid:
            return True
        if self.ends_all and self.cgroup and f"{holder.cgroup}/".startswith(f"{self.cgroup}/"):
            return True
        if self.name == "docker.service":
            return "docker" in holder.cgroup  # dockerd stops its containers as it goes
        # Nothing ties a container to the unit that ran it. The site has answered for the units that it listed.
        return self.runs_container and self.cause is not StopCause.LISTED and in_container(holder)

    def excuses(self, holder: Holder) -> bool:
        """Whether that process is no blocker, because it may end with this unit."""
        if self.runs_container and in_container(holder):
            return not holder.job  # it may be another unit's container, which the second look would show
        if not self.ends(holder):
            return False
        if self.name in SCHEDULER_UNITS and holder.pid != self.main_pid:
            return False
        return self.cause is StopCause.LISTED or not holder.job


@frozen
class Inspection:
    """What the consumers answer when they hear of an impact. Each adds to what those before it found."""

    allocations: tuple[Allocation, ...] = ()
    leases: tuple[Holder, ...] = ()  # each counts as a job, whether or not its process has opened the slice
    displaced: Mapping[str, str] = field(default_factory=dict)  # the names that lose their slice, with its UUID
    will_stop: frozenset[int] = frozenset()  # processes that only watch, and that a consumer will end itself
    stop_units: tuple[str, ...] = ()
    restart_units: tuple[str, ...] = ()
    stops: tuple[Stop, ...] = ()  # all that goes down with the units to stop
    bounced: tuple[Stop, ...] = ()  # all that goes down for a moment with the units to restart
    prepares: bool = False  # some consumer has work to do before a GPU is touched


def staying(impact: Impact, inspection: Inspection) -> list[Holder]:
    """Who will still use the GPUs once the way has been cleared."""

    def is_its_container(unit: Stop, holder: Holder) -> bool:
        """A container on the very slice that the unit is bound to, however the unit started it.

        If it is another's, the second look shows it.
        """
        if unit.bound_to not in inspection.displaced or not in_container(holder):
            return False
        named = _locate(Allocation("", frozenset([inspection.displaced[unit.bound_to]])), impact.gpus)
        return (holder.gpu, holder.instance, holder.compute) in [(on.gpu, on.instance, on.compute) for on in named]

    containers = {job.pid for job in impact.holders if any(is_its_container(unit, job) for unit in inspection.stops)}

    awaited = [(change.gpu.index, instance.id) for change in impact.changes for instance in change.awaits]

    def leaves(holder: Holder) -> bool:
        if impact.second_look:
            return False  # it has had its chance
        if holder.job and (holder.gpu, holder.instance) in awaited:
            return False  # a pool job's slice cannot go during a run, so its unit would be stopped for nothing
        promised = holder.pid in inspection.will_stop and not holder.job
        return promised or holder.pid in containers or any(unit.excuses(holder) for unit in inspection.stops)

    processes = [holder for holder in (*impact.holders, *inspection.leases) if not leaves(holder)]
    return processes + [holder for allocation in inspection.allocations for holder in _locate(allocation, impact.gpus)]


def find(impact: Impact, inspection: Inspection) -> list[Holder]:
    """Everyone for whom the change has to wait."""

    def blocks(holder: Holder) -> bool:
        if holder.gpu is None:
            return True
        # Even a job on a slice that stays is lost if its unit goes down.
        if holder.job and any(unit.ends(holder) for unit in (*inspection.stops, *inspection.bounced)):
            return True
        return in_the_way(holder, impact.changes, impact.resets)

    found = once_each(filter(blocks, staying(impact, inspection)))
    lost_for_good = [unit for unit in inspection.stops if unit.transient and unit.cause is not StopCause.LISTED]
    lost_for_good += [unit for unit in inspection.bounced if unit.name.endswith(".scope")]
    for unit in lost_for_good:
        if not any(map(unit.ends, found)):
            why = "which would stop with the listed units, and cannot be started again"
            found.append(Holder(None, f"{unit.name}, {why}", unit=unit.name))
    return found


def in_the_way(holder: Holder, changes: Iterable[Change], resets: Sequence[int]) -> bool:
    if holder.gpu in resets and not is_persistenced(holder):
        return True  # any open handle makes a reset fail
    return any(change.disturbs(holder) for change in changes)


def is_persistenced(holder: Holder) -> bool:
    """It keeps every GPU open, but lets go when nvidia-smi asks."""
    by_name = holder.hosts_own and holder.command == _PERSISTENCED_COMMAND
    return not holder.job and (by_name or holder.unit == PERSISTENCED)


def once_each(holders: Iterable[Holder]) -> list[Holder]:
    """A process shows up through NVML and through several files; the first sighting says the most."""
    first: dict[object, Holder] = {}
    for holder in holders:
        first.setdefault((holder.gpu, holder.pid or holder.command), holder)
    return list(first.values())


def in_container(holder: Holder) -> bool:
    return bool(_CONTAINER_CGROUP.search(holder.cgroup))


def _locate(allocation: Allocation, gpus: Sequence[Gpu]) -> list[Holder]:
    """An allocation as jobs on its devices, which is how the planner comes to keep them."""
    if allocation.devices is None:
        return [Holder(None, allocation.who, job=True)]
    found = []
    unplaced = allocation.devices - known_devices(gpus)
    for gpu in gpus:
        # The slices of an unreadable GPU are unknown, so one that is on no other GPU may be there.
        if gpu.uuid in allocation.devices or (unplaced and gpu.fault_kind is Fault.UNREADABLE):
            found.append(Holder(gpu.index, allocation.who, job=True))
        for instance in gpu.instances:
            device = f"{instance.profile.name} at slice {instance.start}"
            found += [
                Holder(gpu.index, allocation.who, instance=instance.id, compute=compute.id, job=True, device=device)
                for compute in instance.computes
                if compute.uuid in allocation.devices
            ]
    return found
