"""A kind of MIG device as a layout asks for it: by the profile's name, or by the id that the card gives it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from migd.core import names
from migd.core.errors import Impossible
from migd.core.model import Profile

_ID = re.compile(r"\s*([0-9]{1,3})\s*(?:@\s*([0-9]{1,2})\s*)?")


class ProfileId(NamedTuple):
    """The number that `nvidia-smi mig -cgi` takes. It means a whole GPU instance, and only a card can say which."""

    id: int

    def __str__(self) -> str:
        return str(self.id)


Kind = names.Name | ProfileId


class Resolved(NamedTuple):
    profile: Profile
    compute: int  # the compute slices of each device
    loose: bool  # whether the size in a name had to be taken loosely


def parse(text: str) -> tuple[Kind, int | None] | None:
    """`3g.40gb` or `9`, and the memory slice after its `@` if it has one."""
    if match := _ID.fullmatch(text):
        return ProfileId(int(match[1])), int(match[2]) if match[2] else None
    return names.parse_pinned(text)


def most_at_one_pin(kind: Kind) -> int:
    """How many such devices one GPU instance can hold."""
    return 1 if isinstance(kind, ProfileId) else kind.slices // kind.compute


def resolve(kind: Kind, profiles: Sequence[Profile]) -> Resolved:
    """What a kind means on a GPU with these profiles. Raises Impossible if it has no such thing."""
    if isinstance(kind, names.Name):
        profile, loose = names.match(kind, profiles)
        return Resolved(profile, kind.compute, loose)
    for profile in profiles:
        if profile.id == kind.id:
            return Resolved(profile, profile.slices, loose=False)
    offered = ", ".join(f"{each.id} ({each.name})" for each in profiles)
    raise Impossible(f"there is no profile with the id {kind}; it has {offered}")
