"""What fits on a GPU, and why something does not."""

from collections.abc import Sequence
from itertools import combinations

from migd.core.model import Profile, bits, devices, summarise
from migd.core.placement import Pins, Sizes, Wanted, budget, place

_RESOURCES = ("compute slices", "video decoders", "video encoders", "JPEG engines", "optical flow engines")


def whole(counts: dict[Profile, int]) -> dict[Profile, Sizes]:
    """Undivided instances as the planner takes them."""
    return {profile: (profile.slices,) * count for profile, count in counts.items() if count}


def most(profile: Profile, profiles: Sequence[Profile], compute: int | None = None) -> int:
    """How many devices of one kind fit on an empty GPU."""
    size = compute or profile.slices
    upper = profile.max_count * (profile.slices // size)
    return next((n for n in range(upper, 0, -1) if place({profile: (size,) * n}, profiles)), 0)


def width(profiles: Sequence[Profile]) -> int:
    """The number of memory slices."""
    return max(start + profile.size for profile in profiles for start in profile.starts)


def layouts(profiles: Sequence[Profile], using: Sequence[Profile]) -> list[dict[Profile, int]]:
    """Every combination of the profiles in `using` that fits, the empty one excepted."""
    found: list[dict[Profile, int]] = [{}]
    for profile in sorted(using, key=lambda profile: (-profile.slices, -profile.size, profile.enum)):
        for base in list(found):
            count = 1
            while place(whole(base | {profile: count}), profiles):
                found.append(base | {profile: count})
                count += 1
    return found[1:]


def full_layouts(profiles: Sequence[Profile], using: Sequence[Profile]) -> list[dict[Profile, int]]:
    """The layouts to which nothing in `using` can be added."""
    every = layouts(profiles, using)
    return [layout for layout in every if all(layout | {one: layout.get(one, 0) + 1} not in every for one in using)]


def explain(wanted: Wanted, profiles: Sequence[Profile]) -> str:
    """Why a layout does not fit, and the largest part of it that does."""
    asked = {p.device_name(size): sizes.count(size) for p, sizes in wanted.items() for size in sizes}
    fitting: dict[Profile, Sizes] = {}
    for profile in sorted(wanted, key=lambda profile: -profile.slices):
        for size in reversed(wanted[profile]):
            trial = fitting | {profile: (size, *fitting.get(profile, ()))}
            if place(trial, profiles):
                fitting = trial
    instead = summarise(devices(place(fitting, profiles) or ()))
    return f"{summarise(asked)} does not fit: {_shortage(wanted, profiles)}; {instead} would fit"


def explain_pins(pins: Pins, profiles: Sequence[Profile]) -> str:
    """Why a layout that would fit without its pins does not fit with them."""
    spelled = {(profile, start): f"{profile.name}@{start}" for profile, start in pins}
    for (profile, start), sizes in pins.items():
        if start not in profile.starts:
            starts = ", ".join(map(str, profile.starts))
            return f"{spelled[profile, start]} does not fit: {profile.name} may start at {starts}"
        if not place({profile: sizes}, profiles, pins={(profile, start): sizes}):
            return f"{spelled[profile, start]} does not fit: one instance cannot hold all that is pinned there"
    for one, other in combinations(pins, 2):
        if bits(one[1], one[0].size) & bits(other[1], other[0].size):
            return f"{spelled[one]} and {spelled[other]} overlap"
    return f"the other instances do not fit beside {', '.join(spelled.values())}; they would without the pins"


def _shortage(wanted: Wanted, profiles: Sequence[Profile]) -> str:
    counts = {profile: -(-sum(sizes) // profile.slices) for profile, sizes in wanted.items()}
    for profile, count in counts.items():
        if count > profile.max_count:
            return f"the GPU holds at most {profile.max_count} x {profile.name}"
    memory = sum(profile.size * count for profile, count in counts.items())
    if memory > width(profiles):
        return f"it needs {memory} memory slices and the GPU has {width(profiles)}"
    for column, (resource, limit) in enumerate(zip(_RESOURCES, budget(profiles), strict=True)):
        need = sum((profile.slices, *profile.engines)[column] * count for profile, count in counts.items())
        if need > limit:
            return f"it needs {need} {resource} and the GPU has {limit}"
    return "the placements that the driver allows would overlap"
