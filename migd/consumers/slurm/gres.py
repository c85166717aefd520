"""A node's GPUs as Slurm's gres.conf lists them, and as the Gres= of slurm.conf counts them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from migd.core.errors import MigdError
from migd.core.model import Gpu, Instance
from migd.core.planner import Plan
from migd.core.seen import SeenGpu

Gpus = Sequence[SeenGpu]
Counts = dict[str, int]  # by type, in the order of the lines, which is the order in which Slurm numbers devices


class GresLine(NamedTuple):
    """One thing that a job can be given."""

    type: str
    files: list[str]
    address: str  # of its GPU


def type_of(model: str, profile: str | None, short: bool) -> str:
    """The long type is what Slurm detects. The short one is a part of it, so it serves under AutoDetect too."""
    name = re.sub(r"[^a-z0-9_.+-]", "_", model.lower())
    if profile:
        return profile if short else f"{name.partition('-')[0]}_{profile}"
    # The words up to the first that has a digit: h100, or rtx_pro_6000.
    family = re.match(r"(?:nvidia_|tesla_)?([a-z_]*[0-9][a-z0-9]*)", name)
    return family[1] if short and family else name


def _profile_name(profile: str, memory_mib: int, by_memory: bool) -> str:
    """`by_memory` is how Slurm detected a slice before 23.02.6: by its GPU instance's slices and rounded memory."""
    slices = re.search(r"([0-9]+)g\.", profile)
    return f"{slices[1]}g.{(memory_mib + 512) // 1024}gb" if by_memory and slices else profile


def records(gpus: Gpus, short: bool = False, by_memory: bool = False) -> list[GresLine]:
    found = []
    for gpu in gpus:
        if gpu.fault:
            continue
        for slice_ in gpu.devices.values() if gpu.mig else [None]:
            if not (files := gpu.device_files(slice_)):
                raise MigdError(f"the driver does not tell the device files of GPU {gpu.index}")
            profile = _profile_name(slice_.profile, slice_.memory_mib, by_memory) if slice_ else None
            found.append(GresLine(type_of(gpu.name, profile, short), files, gpu.address))
    return found


def counts(gpus: Gpus, short: bool = False, by_memory: bool = False) -> Counts:
    return dict(Counter(line.type for line in records(gpus, short, by_memory)))


def counts_after(plan: Plan, short: bool = False, by_memory: bool = False) -> Counts:
    """What `counts` will give once the plan has been carried out."""
    types = []
    for gpu, enabled, instances in _after(plan):
        if not enabled:
            types.append(type_of(gpu.name, None, short))
        for instance in sorted(instances, key=lambda instance: instance.start):
            for compute in instance.computes:
                profile = instance.profile.device_name(compute.slices)
                types.append(type_of(gpu.name, _profile_name(profile, instance.profile.memory_mib, by_memory), short))
    return dict(Counter(types))


def _after(plan: Plan) -> Iterator[tuple[Gpu, bool, Sequence[Instance]]]:
    """Each GPU that can be reached, with the mode and the instances that the plan leaves it."""
    changes = {change.gpu.index: change for change in plan.selected}
    for gpu in plan.gpus:
        if change := changes.get(gpu.index):
            yield gpu, change.target.enabled, change.after
        elif not gpu.fault:
            yield gpu, bool(gpu.mode), gpu.instances


def empty(gpus: Gpus) -> list[int]:
    """The indexes of the GPUs that have MIG on and no slices. They get no line."""
    return [gpu.index for gpu in gpus if gpu.mig and not gpu.devices]


def empty_after(plan: Plan) -> list[int]:
    """What `empty` will give once the plan has been carried out."""
    return [
        gpu.index
        for gpu, enabled, instances in _after(plan)
        if enabled and not any(instance.computes for instance in instances)
    ]


def empty_gpu_warnings(gpus: Gpus) -> list[str]:
    indexes = empty(gpus)
    return [
        f"GPU {gpu.index} ({gpu.address}) is left out: it has MIG on and no slices, so no job can use it"
        for gpu in gpus
        if gpu.index in indexes
    ]


def summary(counted: Counts) -> str:
    """The value of `Gres=`."""
    return ",".join(f"gpu:{kind}:{count}" for kind, count in counted.items())


def render(gpus: Gpus, short: bool = False, cores: Mapping[str, str] | None = None, by_memory: bool = False) -> str:
    """`cores` has the value of Cores= by the address of a GPU."""
    lines = [f"# In slurm.conf: Gres={summary(counts(gpus, short, by_memory))}"]
    for kind, files, address in records(gpus, short, by_memory):
        line = f"Name=gpu Type={kind} {'MultipleFiles' if len(files) > 1 else 'File'}={','.join(files)}"
        lines.append(f"{line} Cores={cores[address]}" if cores and address in cores else line)
    return "\n".join(lines) + "\n"


def entries(text: str) -> list[str]:
    """The items of a gres value, without the sockets and indexes that Slurm adds in brackets."""
    return [entry.strip() for entry in re.sub(r"\([^()]*\)", "", text).lower().split(",")]


def parse(text: str) -> Counts:
    """The GPUs in a string such as `gpu:a:2(S:0),shard:8` or `gpu:3`. An untyped count has the type ""."""
    found: Counts = {}
    for entry in entries(text):
        if match := re.fullmatch(r"gpu(?::(?![0-9]+$)([^:]+))?(?::([0-9]{1,18}))?", entry):
            kind = match[1] or ""
            found[kind] = found.get(kind, 0) + int(match[2] or 1)  # slurm.conf may leave a count of one out
    return {kind: count for kind, count in found.items() if count}


def agrees(configured: Counts, actual: Counts, detected: Counts | None = None) -> bool:
    """Whether Slurm would offer every device, and no other. `detected` is given where slurmd asks NVML itself.

    A lower count disagrees although Slurm takes it, since the devices beyond it would lie idle unnoticed.
    """
    if configured in (actual, {"": sum(actual.values())}):
        return True
    if detected is None:
        return False
    matched: Counter[str] = Counter()
    for kind, count in detected.items():
        # The longest, or 1g.10gb would claim the devices of 1g.10gb+me too.
        matched[max((name for name in configured if name in kind), key=len, default=kind)] += count
    return matched == configured
