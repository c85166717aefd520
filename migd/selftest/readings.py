"""The assumptions that one reading of a GPU can confirm. They are given no driver, so they can change nothing."""

import stat
from collections.abc import Callable
from itertools import combinations

from migd.core.model import OUT_OF_REACH, Fault, Gpu, Instance, Profile, bits
from migd.core.placement import place
from migd.core.profiles import SIZE_TOLERANCE, derive_name
from migd.core.sizes import named_gb
from migd.gpu import caps
from migd.gpu.usage import RESET_DUE
from migd.selftest.report import Contradicted, Inapplicable
from migd.selftest.users import UserUsage
from migd.system import sysfs
from migd.system.host import Host


def the_gpu_can_be_read(host: Host, gpu: Gpu) -> str:
    if gpu.fault:
        raise (Inapplicable if gpu.fault_kind is Fault.OUT_OF_REACH else Contradicted)(gpu.fault)
    if gpu.jobs_unknown:
        raise Contradicted(gpu.jobs_unknown)
    if not gpu.uuid.startswith("GPU-"):
        raise Contradicted("its UUID does not begin with GPU-")
    if gpu.mode is None:
        return "it is in display mode, and so has no MIG" if gpu.display_mode else "it has no MIG"
    return f"MIG is {'on' if gpu.mode else 'off'}{', and a change is pending' if gpu.mode != gpu.pending else ''}"


def the_kernel_agrees(host: Host, gpu: Gpu) -> str:
    known = sysfs.information(host, gpu.address)
    if gpu.fault or not known.uuid or known.minor is None:
        raise Inapplicable("one of the two does not give them")
    if known.uuid.lower() != gpu.uuid.lower():
        raise Contradicted("the UUIDs differ")
    if known.minor != gpu.minor:
        raise Contradicted(f"the kernel has the minor {known.minor}, and NVML {gpu.minor}")
    return "both are the same"


def the_counts_fit(host: Host, gpu: Gpu) -> str:
    profiles = _profiles(gpu)
    for profile in profiles:
        if not place({profile: (profile.slices,) * profile.max_count}, profiles):
            raise Contradicted(f"{profile.max_count} x {profile.name} do not fit the driver's own placements")
    return f"the counts of {len(profiles)} profiles fit"


def names_follow_from_memory(host: Host, gpu: Gpu) -> str:
    """migd relies on this where the driver gives no names, as it does not while MIG is off."""
    profiles = _profiles(gpu)
    if not gpu.mode or not gpu.memory_mib:
        raise Inapplicable("this needs MIG on, and a GPU with memory of its own")
    for profile in profiles:
        derived = derive_name(profile.enum, profile.slices, profile.memory_mib, gpu.memory_mib)
        if abs(named_gb(derived) - named_gb(profile.name)) > SIZE_TOLERANCE * named_gb(profile.name):
            raise Contradicted(f"migd would have called {profile.name} {derived}")
    return f"{len(profiles)} names were compared"


def instances_lie_at_placements(host: Host, gpu: Gpu) -> str:
    instances = _instances(gpu)
    for instance in instances:
        if instance.start not in instance.profile.starts:
            raise Contradicted(f"a {instance.profile.name} starts at {instance.start}")
    for one, other in combinations(instances, 2):
        if bits(one.start, one.profile.size) & bits(other.start, other.profile.size):
            raise Contradicted(f"the instances at {one.start} and {other.start} overlap")
    return f"{len(instances)} instances were read"


def slices_can_be_reached(host: Host, gpu: Gpu) -> str:
    slices = [(instance, compute) for instance in _instances(gpu) for compute in instance.computes]
    table = caps.minors(host)
    if not slices or not table:
        raise Inapplicable("the driver's table of capabilities is not here" if slices else "its instances are empty")
    for instance, compute in slices:
        if not compute.uuid:
            raise Contradicted(f"the compute instance in the {instance.profile.name} has no MIG device")
        if not {(gpu.minor, instance.id, None), (gpu.minor, instance.id, compute.id)} <= table.keys():
            raise Contradicted(f"the table has no line for the ids {instance.id} and {compute.id}")
    return f"{len(slices)} slices have both"


def jobs_lie_in_slices(host: Host, gpu: Gpu) -> str:
    ids = {(instance.id, compute.id) for instance in _instances(gpu) for compute in instance.computes}
    if not gpu.processes:
        raise Inapplicable("no job runs")
    for job in gpu.processes:
        if (job.instance, job.compute) not in ids:
            raise Contradicted(f"a job is listed with the ids {job.instance} and {job.compute}")
    return f"{len(gpu.processes)} jobs were listed"


READINGS: dict[str, Callable[[Host, Gpu], str]] = {
    "The driver gives the GPU's UUID and its MIG mode, if it has one": the_gpu_can_be_read,
    "The kernel and NVML give the same UUID and device minor": the_kernel_agrees,
    "Each profile's count fits the placements that the driver lists": the_counts_fit,
    "The size in a profile's name follows from its share of the memory": names_follow_from_memory,
    "Instances lie at listed placements, and do not overlap": instances_lie_at_placements,
    "Each slice has a UUID, and its lines in the table of capabilities": slices_can_be_reached,
    "Each running job is listed with the ids of a slice": jobs_lie_in_slices,
}


USER_SEES_SLICES = "A user sees each slice that anybody may open, and what runs on it"


def a_user_sees_the_slices(host: Host, gpu: Gpu, usage: UserUsage) -> str:
    """It needs no reading of root's, and so also tells something where that is refused."""
    if gpu.is_lost:
        raise Inapplicable("the GPU is lost")
    if why := usage.unknown.get(gpu.address):
        raise (Inapplicable if why in (OUT_OF_REACH, RESET_DUE) else Contradicted)(why)
    seen, table = usage.jobs[gpu.address], caps.minors(host)

    def is_open(instance: int | None, compute: int | None) -> bool:
        path = host.path(caps.node(table.get((gpu.minor, instance, compute), -1)))
        return not path.exists() or bool(path.stat().st_mode & stat.S_IROTH)

    expected = {c.uuid for i in gpu.instances for c in i.computes if is_open(i.id, None) and is_open(i.id, c.id)}
    if gpu.uuid and not gpu.mode and not gpu.fault:
        expected = {gpu.uuid}
    if missing := expected - seen.keys():
        raise Contradicted(f"{len(missing)} of {len(expected)} devices are not listed")
    return f"{len(seen)} devices were listed, with {sum(map(len, seen.values()))} jobs"


def _profiles(gpu: Gpu) -> tuple[Profile, ...]:
    if not gpu.profiles_live:
        raise Inapplicable("the driver lists no profiles")
    return gpu.profiles


def _instances(gpu: Gpu) -> tuple[Instance, ...]:
    if not gpu.instances:
        raise Inapplicable("no instance is listed")
    return gpu.instances
