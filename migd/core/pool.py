"""Where a job's slice can go in a pool. Deciding that takes no driver, so anybody can ask at any time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import field

from migd.core.frozen import frozen
from migd.core.model import Gpu, Instance, Profile, bits
from migd.core.placement import budget
from migd.core.profiles import Name
from migd.core.seen import SeenGpu
from migd.core.sizes import named_gb

CAPABILITIES = "/proc/driver/nvidia/capabilities"
WHOLE = "gpu"  # in place of a profile, for a GPU whose MIG is off
_ALL_SLICES = 32  # more than any GPU has, so that a whole one shares memory with every placement


def instance_folder(gpu: Gpu, instance: Instance) -> str:
    """The driver has it for as long as the GPU instance exists, and anybody can look."""
    return f"{CAPABILITIES}/gpu{gpu.minor}/mig/gi{instance.id}"


@frozen
class Place:
    """One profile at one placement."""

    profile: str
    enum: int
    start: int
    size: int
    memory_mib: int
    needs: list[int]  # of the GPU's budget: compute slices, and each kind of engine

    @classmethod
    def of(cls, profile: Profile, start: int) -> "Place":
        needs = [profile.slices, *profile.engines]
        return cls(profile.name, profile.enum, start, profile.size, profile.memory_mib, needs)

    @property
    def gb(self) -> int:
        return math.ceil(self.memory_mib / 1024) if self.profile == WHOLE else named_gb(self.profile)

    @property
    def mask(self) -> int:
        return bits(self.start, self.size)


@frozen
class PoolGpu:
    """One GPU of the pool, as it was last read. One that is lost or ignored has no places."""

    uuid: str
    index: int
    address: str
    pci_id: int
    places: list[Place]
    fixed: list[Place]  # every instance that is no job's
    budget: list[int]
    folders: list[str] = field(default_factory=list)  # of those instances, in the same order; an older record has none
    strays: dict[str, Place] = field(default_factory=dict)  # by folder, the instances that no layout has asked for

    @classmethod
    def of(cls, gpu: Gpu) -> "PoolGpu":
        profiles = gpu.profiles if gpu.mode and gpu.pending and not (gpu.fault or gpu.ignored) else ()
        places = [Place.of(profile, start) for profile in profiles for start in profile.starts]
        fixed = [Place.of(instance.profile, instance.start) for instance in gpu.instances]
        folders = [instance_folder(gpu, instance) for instance in gpu.instances]
        return cls(gpu.uuid, gpu.index, gpu.address, gpu.pci_id, places, fixed, list(budget(profiles)), folders)

    @classmethod
    def whole(cls, gpu: SeenGpu) -> "PoolGpu":
        """One whose MIG is off. With its single placement it is given out by the same rules as a slice."""
        return cls(
            gpu.uuid, gpu.index, gpu.address, 0, [Place(WHOLE, -1, 0, _ALL_SLICES, gpu.memory_mib, [1])], [], [1]
        )

    def fits(self, place: Place, jobs: Iterable[Place] = ()) -> bool:
        others = [*self.fixed, *jobs]
        if any(place.mask & other.mask for other in others):
            return False
        totals = map(sum, zip(place.needs, *(other.needs for other in others), strict=True))
        return all(total <= most for total, most in zip(totals, self.budget, strict=True))

    def fits_beside(self, place: Place, taken: Sequence[Place], held: Place | None) -> bool:
        """Whether it leaves what is held whole: the memory, and also the compute slices."""
        if not self.fits(place, taken):
            return False
        return not held or self.fits(place, [held, *(other for other in taken if not other.mask & held.mask)])

    def suiting(self, wanted: float | Name) -> list[Place]:
        """For a size: the smallest profiles that have that much memory, and never larger ones."""
        if isinstance(wanted, Name):
            large = [place for place in self.places if wanted.means(place.profile)]
        else:
            large = [place for place in self.places if place.profile.endswith("gb") and place.gb >= wanted]
        least = min((place.gb for place in large), default=0)
        return [place for place in large if place.gb == least and self.fits(place)]


def choices(pool_gpus: Sequence[PoolGpu], wanted: float | Name) -> list[tuple[PoolGpu, Place]]:
    """All that would do in a pool with no jobs. The first placement comes first, with the most compute that it has."""
    found = [(pool_gpu, place) for pool_gpu in pool_gpus for place in pool_gpu.suiting(wanted)]
    least = min((place.gb for _, place in found), default=0)  # models differ in their sizes
    found = [(pool_gpu, place) for pool_gpu, place in found if place.gb == least]
    return sorted(found, key=lambda pair: (pair[0].index, pair[1].start, -pair[1].needs[0]))
