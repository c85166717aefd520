"""What a slice may be called, and which slice gets which name."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from migd.core.errors import Impossible, quote
from migd.core.model import Gpu, Instance
from migd.core.profiles import Name, match_name

GPU_INDEX = "%i"
MOST_CHARACTERS = 64

# What a unit instance, a file name and a CDI device all allow with no escaping.
_VALID = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?")
_SIZE = re.compile(r"([0-9]{1,4}(?:\.[0-9]{1,3})?)gi?b", re.IGNORECASE)
_UNIT = re.compile(r"migd-slice@(.+)\.service")


class SliceName(NamedTuple):
    """One item of an entry's `names`."""

    name: str
    profile: Name
    start: int | None = None  # the pin of the slice that is meant, if it matters which
    origin: str = ""  # the file and line

    def on_gpu(self, index: int) -> "SliceName":
        return self._replace(name=self.name.replace(GPU_INDEX, str(index)))


def name_fault(name: str) -> str:
    """Why this cannot be a name, or nothing. It may still hold `%i`."""
    filled = name.replace(GPU_INDEX, "00")
    if len(filled) > MOST_CHARACTERS:
        return f"the name {quote(name)} is longer than {MOST_CHARACTERS} characters"
    if not _VALID.fullmatch(filled):
        return (
            f"{quote(name)} is not a valid name; use letters, digits and {GPU_INDEX}, with '-', '_' or '.' between them"
        )
    if size_in_gb(filled) is not None:
        return f"{quote(name)} is not a valid name, because `migd run` would take it for a size"
    return ""


def repeated_names(names: Iterable[tuple[int, SliceName]]) -> list[str]:
    """A problem for each name that two slices would get. Each name comes with its GPU's index, already filled in."""
    first: dict[str, tuple[int, SliceName]] = {}
    problems: dict[str, str] = {}
    for index, named in names:
        key = named.name.lower()
        if key not in first:
            first[key] = index, named
            continue
        first_index, earlier = first[key]
        if earlier.origin == named.origin and first_index != index:
            how = f"would be on GPU {first_index} and on GPU {index}; put {GPU_INDEX} in it, which is the GPU's index"
        else:
            how = f"is given twice; first at {earlier.origin}"
        problems.setdefault(key, f"{named.origin}: the name {quote(named.name)} {how}")
    return list(problems.values())


def size_in_gb(text: str) -> float | None:
    match = _SIZE.fullmatch(text)
    return float(match[1]) if match else None


def slice_unit(name: str) -> str:
    return f"migd-slice@{name}.service"


def name_of_unit(unit_name: str) -> str:
    """The name that a unit stands for, or nothing if it is some other unit."""
    match = _UNIT.fullmatch(unit_name)
    return match[1] if match else ""


class SlicePosition(NamedTuple):
    """Where a slice lies. Unlike its UUID, this is known beforehand, and outlasts a rollback or a reboot."""

    gpu: str  # the card's UUID
    profile: str  # as the MIG device is called, such as 1c.3g.40gb
    start: int
    compute_start: int


class Claim(NamedTuple):
    """A name that wants a slice of one kind."""

    name: str
    profile: str
    start: int | None = None

    def accepts(self, position: SlicePosition) -> bool:
        return position.profile == self.profile and self.start in (None, position.start)


NamedSlices = Mapping[str, SlicePosition]  # by name


def positions_of(gpu: Gpu, instances: Iterable[Instance] | None = None) -> dict[SlicePosition, str]:
    """The slices of a GPU, or of a layout that is planned for it, with their UUIDs."""
    return {
        SlicePosition(
            gpu.uuid, instance.profile.device_name(compute.slices), instance.start, compute.start
        ): compute.uuid
        for instance in (gpu.instances if instances is None else instances)
        for compute in instance.computes
    }


def uuids_by_name(named: NamedSlices, gpus: Sequence[Gpu]) -> dict[str, str]:
    """The UUID of each name whose slice exists."""
    present = {position: uuid for gpu in gpus for position, uuid in positions_of(gpu).items()}
    return {name: present[position] for name, position in named.items() if position in present}


def claims_of(wanted: Iterable[SliceName], gpu: Gpu) -> list[Claim]:
    """A config's names, in this GPU's own words for the profiles."""
    found = []
    for named in wanted:
        try:
            profile, _ = match_name(named.profile, gpu.profiles)
        except Impossible:
            continue  # the driver hides the profiles while MIG is off; any other misfit was refused before
        found.append(Claim(named.name, profile.device_name(named.profile.compute), named.start))
    return found


def assign_positions(
    wanted: Sequence[Claim],
    slices: Iterable[SlicePosition],
    now: NamedSlices,
    earlier: NamedSlices,
    in_use: Collection[SlicePosition] = (),
) -> dict[str, SlicePosition]:
    """Give each name a slice of one GPU: the one that it has now, else the one that it had earlier, else a free one."""
    free = sorted(slices)
    given: dict[str, SlicePosition] = {}

    def give(claim: Claim, position: SlicePosition | None) -> None:
        if claim.name not in given and position is not None and position in free and claim.accepts(position):
            given[claim.name] = position
            free.remove(position)

    spoken_for = {now.get(claim.name) for claim in wanted}
    # Pinned names have the least choice, so they go first.
    pinned = [claim for claim in wanted if claim.start is not None]
    for group in (pinned, wanted):
        for named in (now, earlier):
            for claim in group:
                if named is now or named.get(claim.name) not in in_use:
                    give(claim, named.get(claim.name))
        for claim in group:
            suitable = filter(claim.accepts, free)
            give(claim, min(suitable, key=lambda position: (position in spoken_for, position in in_use), default=None))
    return given


def without_size(text: str) -> str:
    """A new driver may give the same profile another size in its name, as NVIDIA has done on the GB300."""
    return re.sub(r"\.[0-9]+gb", "", text)


def as_called_now(named: NamedSlices, gpus: Sequence[Gpu]) -> dict[str, SlicePosition]:
    """Where the driver no longer knows a position's profile, the slice of the same shape at that place is meant."""

    def shape(position: SlicePosition) -> SlicePosition:
        return position._replace(profile=without_size(position.profile))

    def is_known(position: SlicePosition) -> bool:
        return any(
            position.profile.endswith(known.name) for gpu in gpus if gpu.uuid == position.gpu for known in gpu.profiles
        )

    by_shape = {shape(position): position for gpu in gpus for position in positions_of(gpu)}
    return {
        name: position if is_known(position) else by_shape.get(shape(position), position)
        for name, position in named.items()
    }


class Renaming(NamedTuple):
    """A name that comes, goes or moves."""

    name: str
    before: SlicePosition | None
    after: SlicePosition | None

    def describe(self, gpus: Sequence[Gpu]) -> str:
        if not self.after:
            return f"the name {self.name} goes"
        card = next((f"GPU {gpu.index}" for gpu in gpus if gpu.uuid == self.after.gpu), self.after.gpu)
        where = f"{card}, {self.after.profile} at slice {self.after.start}"
        return f"the name {self.name} {'moves' if self.before else 'comes'} to {where}"


def renamings(before: NamedSlices, after: NamedSlices, gpus: Sequence[Gpu]) -> list[Renaming]:
    """`gpus` are as they are afterwards."""
    before = as_called_now(before, gpus)
    found = [Renaming(name, before.get(name), after.get(name)) for name in sorted({*before, *after})]
    return [renaming for renaming in found if renaming.before != renaming.after]


def names_on_gpu(named: NamedSlices, gpu: Gpu) -> dict[str, SlicePosition]:
    return {name: position for name, position in named.items() if position.gpu == gpu.uuid}


def names_are_given(wanted: Iterable[SliceName], gpu: Gpu, named: NamedSlices) -> bool:
    """Whether this GPU has exactly these names, each on a slice of its kind."""
    here, asked = names_on_gpu(named, gpu), claims_of(wanted, gpu)
    return here.keys() == {claim.name for claim in asked} and all(claim.accepts(here[claim.name]) for claim in asked)


def replacing_names(named: NamedSlices, by_gpu: Mapping[str, NamedSlices]) -> dict[str, SlicePosition]:
    """With new names for some cards. A name that one of them takes is gone from any other."""
    kept = {name: position for name, position in named.items() if position.gpu not in by_gpu}
    return kept | {name: position for new in by_gpu.values() for name, position in new.items()}
