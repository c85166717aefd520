"""The exact search for where instances go on one GPU.

Each profile's ways to lie on the GPU are listed with their cost. The ways are then combined, keeping only
the cheapest for each set of occupied slices, so the search is complete and still small.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import combinations
from operator import add, or_
from typing import NamedTuple

from migd.core.model import Compute, ComputeProfile, Instance, Profile, bits

Sizes = tuple[int, ...]  # the slices of each compute instance, in ascending order
Wanted = Mapping[Profile, Sizes]
InUse = frozenset[tuple[int, int | None]]  # instance id, and compute id or None for the instance itself
Pins = Mapping[tuple[Profile, int], Sizes]  # the wanted devices that have to be in the instance at one start

# Compared in order, lowest wins: busy things kept, named devices kept, devices kept, instances needed, instances kept.
Cost = tuple[int, ...]
_FREE: Cost = (0, 0, 0, 0, 0)


class _Way(NamedTuple):
    cost: Cost
    instances: tuple[Instance, ...]

    def joined(self, other: "_Way") -> "_Way":
        return _Way(tuple(map(add, self.cost, other.cost)), self.instances + other.instances)


def sizes_of(instances: Sequence[Instance]) -> dict[Profile, Sizes]:
    found: dict[Profile, list[int]] = {}
    for instance in instances:
        found.setdefault(instance.profile, []).extend(compute.slices for compute in instance.computes)
    return {profile: tuple(sorted(sizes)) for profile, sizes in found.items()}


def satisfies(instances: Sequence[Instance], wanted: Wanted, pins: Pins | None = None) -> bool:
    for (profile, start), sizes in (pins or {}).items():
        there = sizes_of([instance for instance in instances if instance.start == start])
        if not _includes(there.get(profile, ()), sizes):
            return False
    return all(instance.computes for instance in instances) and sizes_of(instances) == wanted


def _includes(sizes: Sizes, part: Sizes) -> bool:
    return Counter(part) <= Counter(sizes)


def budget(profiles: Sequence[Profile]) -> tuple[int, ...]:
    """The compute slices and media engines of the whole GPU.

    Each is the most that any profile has, since the largest profile need not be the one with the media engines.
    """
    return tuple(map(max, zip(*((profile.slices, *profile.engines) for profile in profiles), strict=True)))


def mask_of(instances: Iterable[Instance]) -> int:
    return reduce(or_, (bits(instance.start, instance.profile.size) for instance in instances), 0)


def needs_of(instances: Iterable[Instance], width: int) -> tuple[int, ...]:
    """What they take of a `budget` of this many numbers."""
    rows = [(instance.profile.slices, *instance.profile.engines) for instance in instances]
    return tuple(map(sum, zip((0,) * width, *rows, strict=True)))


def place(
    wanted: Wanted,
    profiles: Sequence[Profile],
    existing: Sequence[Instance] = (),
    busy: InUse = frozenset(),
    pins: Pins | None = None,
    keep: frozenset[str] = frozenset(),
    pooled: Sequence[Instance] | None = None,
) -> tuple[Instance, ...] | None:
    """The best layout that has exactly the wanted devices, or None if there is none.

    `keep` has the UUIDs of the devices that should stay if they can. Only those that are busy matter more.
    On a pool, the layout goes around the `pooled` slices of jobs, and leaves the largest placement that it can.
    """
    if satisfies(existing, wanted, pins):
        return tuple(existing)
    if not wanted:
        return ()
    limit = budget(profiles)
    of_jobs = mask_of(pooled or ())
    best = {(of_jobs, needs_of(pooled or (), len(limit))): _Way(_FREE, ())}
    for profile in sorted(wanted, key=lambda profile: (-profile.size, -profile.slices, profile.enum)):
        pinned = {start: sizes for (other, start), sizes in (pins or {}).items() if other == profile}
        ways = list(_ways(profile, wanted[profile], existing, busy, pinned, keep))
        before, best = best, {}
        for (taken, used), so_far in before.items():
            for mask, way in ways:
                if mask & taken:
                    continue
                need = (len(way.instances) * engine for engine in (profile.slices, *profile.engines))
                key = taken | mask, tuple(map(add, used, need))
                if all(use <= most for use, most in zip(key[1], limit, strict=True)):
                    joined = so_far.joined(way)
                    if key not in best or joined.cost < best[key].cost:
                        best[key] = joined
    if not best:
        return None

    # Among equals, leave the most room for instances that a later edit may add.
    placements = [bits(start, profile.size) for profile in profiles if profile.plain for start in profile.starts]

    def largest_left(taken: int) -> tuple[int, int]:
        if pooled is None:
            return 0, 0
        fixed = taken & ~of_jobs
        free = [kind for kind in profiles if any(not bits(start, kind.size) & fixed for start in kind.starts)]
        return max(((kind.size, kind.slices) for kind in free), default=(0, 0))

    def rank(key: tuple[int, tuple[int, ...]]) -> tuple[object, ...]:
        size, slices = largest_left(key[0])
        return best[key].cost, -size, -slices, sum(bool(slots & key[0]) for slots in placements), key[0]

    winner = min(best, key=rank)
    return best[winner].instances


def fill(profile: Profile, start: int, sizes: Sizes, old: Instance | None, busy: InUse) -> Instance | None:
    """One instance with exactly these compute instances, keeping what it can of `old`."""
    if not sizes:
        return Instance(profile, start)
    way = _fillings(profile, start, sizes, old, busy, frozenset()).get(sizes)
    return way.instances[0] if way else None


def _ways(
    profile: Profile,
    sizes: Sizes,
    existing: Sequence[Instance],
    busy: InUse,
    pinned: Mapping[int, Sizes],
    keep: frozenset[str],
) -> Iterator[tuple[int, _Way]]:
    """For each set of starts that can hold these devices: its mask, and the cheapest way to fill it."""
    if sum(sizes) > profile.max_count * profile.slices:
        return
    old = {instance.start: instance for instance in existing if instance.profile.enum == profile.enum}
    fillings = {start: _fillings(profile, start, sizes, old.get(start), busy, keep) for start in profile.starts}
    for start, part in pinned.items():
        fillings[start] = {held: way for held, way in fillings.get(start, {}).items() if _includes(held, part)}
    fewest = -(-sum(sizes) // profile.slices)
    for count in range(fewest, min(len(sizes), profile.max_count) + 1):
        for starts in combinations(profile.starts, count):
            if any(start not in starts for start in pinned):
                continue
            mask = sum(bits(start, profile.size) for start in starts)
            if mask.bit_count() != count * profile.size:  # a carry means two of them overlap
                continue
            held: dict[Sizes, _Way] = {(): _Way(_FREE, ())}
            for start in starts:
                before, held = held, {}
                for have, so_far in before.items():
                    for more, way in fillings[start].items():
                        key, joined = tuple(sorted(have + more)), so_far.joined(way)
                        if key not in held or joined.cost < held[key].cost:
                            held[key] = joined
            if sizes in held:
                yield mask, held[sizes]


def _fillings(
    profile: Profile, start: int, sizes: Sizes, old: Instance | None, busy: InUse, keep: frozenset[str]
) -> dict[Sizes, _Way]:
    """The cheapest way to put each part of `sizes` into one instance."""
    present = {compute.place: compute for compute in old.computes} if old else {}
    best: dict[Sizes, _Way] = {}
    for part, layout in _compute_layouts(profile.computes, sizes):
        kept = [present[compute.place] for compute in layout if compute.place in present]
        ids = [None, *(compute.id for compute in kept)]
        in_use = sum((old.id, device_id) in busy for device_id in ids) if old else 0
        named = sum(compute.uuid in keep for compute in kept) if keep else 0
        cost = (-in_use, -named, -len(kept), 1, -1 if old else 0)
        if part not in best or cost < best[part].cost:
            best[part] = _Way(cost, (Instance(profile, start, layout),))
    return best


@cache
def _compute_layouts(kinds: tuple[ComputeProfile, ...], sizes: Sizes) -> list[tuple[Sizes, tuple[Compute, ...]]]:
    """Every way to lay some of these compute instances side by side."""
    layouts: list[tuple[int, tuple[Compute, ...]]] = [(0, ())]
    for kind in sorted(kinds, key=lambda kind: -kind.slices):
        most = min(kind.max_count, sizes.count(kind.slices))
        for start in kind.starts:
            slots = bits(start, kind.size)
            layouts += [
                (mask | slots, (*layout, Compute(kind.slices, start)))
                for mask, layout in layouts
                if not mask & slots and sum(compute.slices == kind.slices for compute in layout) < most
            ]
    return [(tuple(sorted(compute.slices for compute in layout)), layout) for _, layout in layouts[1:]]
