"""Exact layouts by GPU UUID, as a checkpoint, the journal and the last good layout keep them."""

from collections.abc import Sequence
from typing import NamedTuple

from migd.core.errors import Impossible, quote
from migd.core.model import Compute, Gpu, Instance, bits
from migd.core.placement import budget, fill
from migd.core.planner import Selected, Target

_COMPUTE_SLICES = {0: 1, 1: 2, 2: 3, 3: 4, 4: 7, 5: 8, 6: 6, 7: 1, 8: 7}


class SavedCompute(NamedTuple):
    enum: int
    start: int | None
    uuid: str

    @property
    def slices(self) -> int | None:
        return _COMPUTE_SLICES.get(self.enum)


class SavedInstance(NamedTuple):
    enum: int
    start: int
    size: int
    computes: tuple[SavedCompute, ...]


class SavedGpu(NamedTuple):
    enabled: bool
    instances: tuple[SavedInstance, ...]
    pool: bool = False


Saved = dict[str, SavedGpu]


def save(gpu: Gpu) -> SavedGpu:
    def instance(instance: Instance) -> SavedInstance:
        computes = tuple(SavedCompute(c.enum or 0, c.start, c.uuid) for c in instance.computes)
        return SavedInstance(instance.profile.enum, instance.start, instance.profile.size, computes)

    return SavedGpu(bool(gpu.mode), tuple(map(instance, gpu.instances)), gpu.is_pool)


def select(saved: Saved, gpus: Sequence[Gpu], origin: str, all_present: bool) -> Selected:
    """Targets for the GPUs that were saved. Another card in the same slot gets nothing."""
    targets, problems = {}, []
    for gpu in gpus:
        if gpu.uuid in saved and not gpu.ignored:
            try:
                targets[gpu.index] = target(saved[gpu.uuid], gpu)
            except Impossible as error:
                problems.append(f"{origin}: {gpu}: {error}")
    present = {gpu.uuid for gpu in gpus}
    absent = [f"{origin}: this node has no GPU {quote(uuid)}" for uuid in saved if uuid not in present]
    return Selected(targets, [], problems + absent) if all_present else Selected(targets, absent, problems)


def target(saved: SavedGpu, gpu: Gpu) -> Target:
    if gpu.mode is None:
        raise Impossible("it has no MIG")
    if gpu.fault or (saved.instances and not gpu.profiles):
        return Target(saved.enabled, pool=saved.pool or None)
    layout = tuple(_instance(instance, gpu) for instance in saved.instances)
    masks = [bits(instance.start, instance.profile.size) for instance in layout]
    if sum(masks).bit_count() != sum(mask.bit_count() for mask in masks):
        raise Impossible("its placements overlap")
    profiles = [instance.profile for instance in layout]
    needs = map(sum, zip(*((profile.slices, *profile.engines) for profile in profiles), strict=True))
    if layout and not {instance.place for instance in layout} <= {instance.place for instance in gpu.instances}:
        too_many = any(profiles.count(profile) > profile.max_count for profile in profiles)
        if too_many or any(need > most for need, most in zip(needs, budget(gpu.profiles), strict=True)):
            raise Impossible("it lists more instances or engines than the GPU holds")
    return Target(saved.enabled, layout=layout, pool=saved.pool or None)


def _instance(saved: SavedInstance, gpu: Gpu) -> Instance:
    profile = next((profile for profile in gpu.profiles if profile.enum == saved.enum), None)
    if not profile or saved.start not in profile.starts or saved.size != profile.size:
        raise Impossible(f"it has no profile {saved.enum} with placement {saved.start}:{saved.size}")
    if len(saved.computes) > profile.slices or any(c.enum not in _COMPUTE_SLICES for c in saved.computes):
        raise Impossible(f"{profile.name} cannot hold the compute instances listed")
    starts = [compute.start for compute in saved.computes if compute.start is not None]
    computes = [Compute(_COMPUTE_SLICES[compute.enum], compute.start or 0, compute.enum) for compute in saved.computes]
    if len(starts) == len(computes):
        return Instance(profile, saved.start, tuple(computes))

    # mig-parted records no placements for compute instances: find some, keeping those that exist.
    old = next((instance for instance in gpu.instances if instance.place == (saved.enum, saved.start)), None)
    busy = frozenset((job.instance, job.compute) for job in gpu.processes if job.instance is not None)
    computes.sort()
    filled = fill(profile, saved.start, tuple(compute.slices for compute in computes), old, busy)
    if not filled:
        raise Impossible(f"{profile.name} cannot hold the compute instances listed")
    placed = zip(sorted(filled.computes), computes, strict=True)
    return Instance(profile, saved.start, tuple(placement._replace(enum=compute.enum) for placement, compute in placed))
