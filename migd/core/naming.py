"""Which slice gets which name."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from migd.core import names
from migd.core.errors import Impossible
from migd.core.model import Gpu, Instance
from migd.core.slicenames import SliceName


class Spot(NamedTuple):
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

    def accepts(self, spot: Spot) -> bool:
        return spot.profile == self.profile and self.start in (None, spot.start)


Homes = Mapping[str, Spot]  # by name


def spots(gpu: Gpu, instances: Iterable[Instance] | None = None) -> dict[Spot, str]:
    """The slices of a GPU, or of a layout that is planned for it, with their UUIDs."""
    return {
        Spot(gpu.uuid, instance.profile.device_name(compute.slices), instance.start, compute.start): compute.uuid
        for instance in (gpu.instances if instances is None else instances)
        for compute in instance.computes
    }


def uuids(homes: Homes, gpus: Sequence[Gpu]) -> dict[str, str]:
    """The UUID of each name whose slice exists."""
    present = {spot: uuid for gpu in gpus for spot, uuid in spots(gpu).items()}
    return {name: present[spot] for name, spot in homes.items() if spot in present}


def claims(wanted: Iterable[SliceName], gpu: Gpu) -> list[Claim]:
    """A config's names, in this GPU's own words for the profiles."""
    found = []
    for each in wanted:
        try:
            profile, _ = names.match(each.profile, gpu.profiles)
        except Impossible:
            continue  # the driver hides the profiles while MIG is off; any other misfit was refused before
        found.append(Claim(each.name, profile.device_name(each.profile.compute), each.start))
    return found


def assign(
    wanted: Sequence[Claim], slices: Iterable[Spot], now: Homes, earlier: Homes, in_use: Collection[Spot] = ()
) -> dict[str, Spot]:
    """Give each name a slice of one GPU: the one that it has now, else the one that it had earlier, else a free one."""
    free = sorted(slices)
    given: dict[str, Spot] = {}

    def give(claim: Claim, spot: Spot | None) -> None:
        if claim.name not in given and spot is not None and spot in free and claim.accepts(spot):
            given[claim.name] = spot
            free.remove(spot)

    spoken_for = {now.get(claim.name) for claim in wanted}
    # Pinned names have the least choice, so they go first.
    pinned = [claim for claim in wanted if claim.start is not None]
    for group in (pinned, wanted):
        for homes in (now, earlier):
            for claim in group:
                give(claim, homes.get(claim.name))
        for claim in group:
            suitable = filter(claim.accepts, free)
            give(claim, min(suitable, key=lambda spot: (spot in spoken_for, spot in in_use), default=None))
    return given


def on_gpu(homes: Homes, gpu: Gpu) -> dict[str, Spot]:
    return {name: spot for name, spot in homes.items() if spot.gpu == gpu.uuid}


def are_given(wanted: Iterable[SliceName], gpu: Gpu, homes: Homes) -> bool:
    """Whether this GPU has exactly these names, each on a slice of its kind."""
    here, asked = on_gpu(homes, gpu), claims(wanted, gpu)
    return here.keys() == {each.name for each in asked} and all(each.accepts(here[each.name]) for each in asked)


def replacing(homes: Homes, by_gpu: Mapping[str, Homes]) -> dict[str, Spot]:
    """With new names for some cards. A name that one of them takes is gone from any other."""
    kept = {name: spot for name, spot in homes.items() if spot.gpu not in by_gpu}
    return kept | {name: spot for new in by_gpu.values() for name, spot in new.items()}
