"""What a node holds, in NVIDIA's words: GPU, profile, GPU instance, compute instance."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from migd.core.frozen import frozen

MOST_JOBS_NAMED = 8  # one on each GPU of a usual node
MOST_OWNERS_NAMED = 4
OUT_OF_REACH = "out of reach from here, as in a job or a container that was given other devices"


def bits(start: int, size: int) -> int:
    """A placement as a mask with one bit per slice."""
    return ((1 << size) - 1) << start


class ComputeProfile(NamedTuple):
    enum: int
    slices: int
    max_count: int
    size: int
    starts: tuple[int, ...]


class Profile(NamedTuple):
    """A kind of GPU instance. NVML takes `enum` to describe a profile and `id` for everything else."""

    name: str
    enum: int
    id: int
    slices: int  # compute slices
    max_count: int
    memory_mib: int
    sm: int
    engines: tuple[int, ...]  # decoders, encoders, JPEG, optical flow
    size: int  # memory slices
    starts: tuple[int, ...]
    computes: tuple[ComputeProfile, ...]

    @property
    def plain(self) -> bool:
        return self.name.endswith("gb")

    def device_name(self, slices: int) -> str:
        return self.name if slices == self.slices else f"{slices}c.{self.name}"


class Compute(NamedTuple):
    """A compute instance, which users see as a MIG device. One that is only planned has no id yet."""

    slices: int
    start: int
    enum: int | None = None
    id: int | None = None
    uuid: str = ""
    sm: int = 0
    best_sm: int = 0  # what migd would get in its place, if the GPU instance offers several profiles of this size

    @property
    def place(self) -> tuple[int, int]:
        return self.slices, self.start


class Instance(NamedTuple):
    """A GPU instance. One that is only planned has no id yet."""

    profile: Profile
    start: int
    computes: tuple[Compute, ...] = ()
    id: int | None = None

    @property
    def place(self) -> tuple[int, int]:
        return self.profile.enum, self.start


class Process(NamedTuple):
    """A process with a context on a GPU, and the ids of its instances when MIG is on."""

    pid: int
    instance: int | None
    compute: int | None


class DriverCall(NamedTuple):
    """One call of NVML, with NVML's name for its answer, such as SUCCESS."""

    name: str
    answer: str
    seconds: float


class Fault(Enum):
    """Why there is no whole reading of a GPU."""

    LOST = "lost"  # the driver cannot reach it
    UNREADABLE = "unreadable"  # it is there, and a call has failed
    OUT_OF_REACH = "out of reach"  # this process may not open it, as under a job's device filter


@frozen
class Gpu:
    index: int
    address: str
    name: str = "unknown"
    uuid: str = ""
    pci_id: int = 0
    subsystem: int = 0
    minor: int | None = None
    memory_mib: int = 0
    mode: bool | None = None  # None: the GPU has no MIG
    pending: bool | None = None
    needs_reset: bool = False
    aligned: bool = False  # its compute instances lie on aligned slots, as from Hopper on
    passthrough: bool = False
    profiles: tuple[Profile, ...] = ()  # empty if the driver hides them and the catalogue lacks the model
    profiles_live: bool = False
    instances: tuple[Instance, ...] = ()
    processes: tuple[Process, ...] = ()
    jobs_unknown: str = ""  # why the driver does not list its processes
    is_pool: bool = False
    # The slices of pool jobs are kept apart, so that nothing saves, names, exports or remakes them.
    pooled: tuple[Instance, ...] = ()
    fault: str = ""  # why it could not be read; its instances are then unknown
    fault_kind: Fault | None = None
    ignored: bool = False  # MIGD_IGNORE_GPUS lists it, so no layout selects it
    absent_before: int = 0  # how many remembered cards that come before it have left
    display_mode: bool = False  # a workstation card that will have MIG once it is put in compute mode

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.address})"

    @property
    def layout_index(self) -> int:
        """Its index in layouts and settings, where an index goes on meaning the card for which it was written."""
        return self.index + self.absent_before

    @property
    def is_lost(self) -> bool:
        return self.fault_kind is Fault.LOST

    def failing(self, kind: Fault, why: str) -> "Gpu":
        return replace(self, fault=why, fault_kind=kind, instances=())

    def in_order(self, places: Sequence[tuple[int, int]]) -> "Gpu":
        """With its instances in the order of these places, and any others after them."""
        ranks = {place: rank for rank, place in enumerate(places)}
        return replace(self, instances=tuple(sorted(self.instances, key=lambda i: ranks.get(i.place, len(places)))))


class Holder(NamedTuple):
    """Something that uses a GPU: a process, a kernel module or a scheduler's allocation."""

    gpu: int | None
    command: str
    pid: int | None = None
    user: str = ""
    unit: str = ""
    cgroup: str = ""
    instance: int | None = None
    compute: int | None = None
    job: bool = False  # it has a context, as opposed to only watching
    device: str = ""
    hosts_own: bool = False  # a process that only watches, and whose name can be believed
    module: str = ""  # the name of a kernel module
    alias: str = ""  # what people know it by if its user says nothing: a container, or a service with DynamicUser=
    since: float | None = None

    @property
    def who(self) -> str:
        if self.pid is None:
            return f"{self.command} (user {self.user})" if self.user else self.command
        details = [self.command, self.alias or (self.user and f"user {self.user}"), self.unit and f"unit {self.unit}"]
        return f"PID {self.pid} ({', '.join(filter(None, details))})"

    def describe(self) -> str:
        where = "the node" if self.gpu is None else f"GPU {self.gpu}"
        return f"{where}{self.device and f' {self.device}'} is in use by {self.who}"


def by_owner(holders: Iterable[Holder]) -> str:
    """Such as `alice has 9, bob has 4, and 6 others have 7`."""
    owners = Counter(holder.alias or holder.user or "somebody" for holder in holders).most_common()
    named = owners if len(owners) <= MOST_OWNERS_NAMED + 1 else owners[:MOST_OWNERS_NAMED]
    rest = [count for _, count in owners[len(named) :]]
    others = f", and {len(rest)} others have {sum(rest)}" if rest else ""
    return ", ".join(f"{owner} has {count}" for owner, count in named) + others


def describe_holders(holders: Sequence[Holder]) -> list[str]:
    """A line for each, but only one for all the jobs of a full node."""
    jobs = [holder for holder in holders if holder.job and holder.pid and holder.gpu is not None]
    if len(jobs) <= MOST_JOBS_NAMED:
        return [holder.describe() for holder in holders]
    where = name_gpus(job.gpu or 0 for job in jobs)
    folded = f"{len(jobs)} jobs use {where}: {by_owner(jobs)}; `migd status` lists them"
    return [folded, *(holder.describe() for holder in holders if holder not in jobs)]


def faults(gpus: Iterable[Gpu]) -> list[str]:
    """A line for each of these GPUs that could not be read, unless it is ignored."""
    return [f"{gpu}: {gpu.fault}" for gpu in gpus if gpu.fault and not gpu.ignored]


def known_devices(gpus: Sequence[Gpu]) -> set[str]:
    """The UUIDs of these GPUs, and of each MIG device that was read on them."""
    slices = {c.uuid for gpu in gpus for instance in (*gpu.instances, *gpu.pooled) for c in instance.computes}
    return slices | {gpu.uuid for gpu in gpus}


def devices(instances: Iterable[Instance]) -> dict[str, int]:
    """How many MIG devices of each name there are, as `mig-devices` would list them."""
    ordered = sorted(
        instances, key=lambda instance: (instance.profile.slices, instance.profile.size, instance.profile.enum)
    )
    return dict(Counter(instance.profile.device_name(c.slices) for instance in ordered for c in instance.computes))


def summarise(counts: dict[str, int]) -> str:
    return " + ".join(f"{count} x {name}" for name, count in counts.items()) or "no instances"


def name_gpus(indexes: Iterable[int]) -> str:
    """`GPU 3`, or `GPUs 0-2, 5`."""
    ordered = sorted(set(indexes))
    runs: list[list[int]] = []
    for index in ordered:
        if runs and runs[-1][-1] == index - 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    return f"GPU{'s' * (len(ordered) != 1)} " + ", ".join("-".join(map(str, run)) for run in runs)
