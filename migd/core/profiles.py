"""Profiles as a layout asks for them, by name or by id, and as a GPU offers them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from migd.core.errors import Impossible
from migd.core.model import Profile

SIZE_TOLERANCE = 0.05  # drivers round the same card's memory differently: 7g.79gb and 7g.80gb
_NAME = re.compile(r"(?:([1-9])c\.)?([1-9])g(?:\.(0|[1-9][0-9]{0,3})gb)?([+.]me\.all|[+.]me|[+.]gfx|-me)?")
# What others put before a name: nvidia-smi's `MIG`, Kubernetes' `nvidia.com/mig-`, Slurm's `gpu:nvidia_a100_`.
# A model must look like one, or a slice's mistyped name, such as chta_1g, would pass for a profile.
_MODEL = r"nvidia[a-z0-9_-]{0,60}[_-]|(?:g?[abh][0-9]{2,3}|rtx)[a-z0-9_]{0,50}_"
_PREFIX = rf"(?:nvidia\.com/|(?:gres[/:])?gpu:)?(?:{_MODEL})?(?:mig-?)?"
_ENUM_SUFFIXES = {"+me": (7, 8), "+gfx": (10, 11, 12, 17), "-me": (13, 14), "+me.all": (15, 16)}

_ID = re.compile(r"\s*([0-9]{1,3})\s*(?:@\s*([0-9]{1,2})\s*)?")


class Name(NamedTuple):
    """`[Nc.]Ng[.Ngb][suffix]`. With no size, it means the profile that has the least memory.

    A GPU with no memory of its own, such as Jetson Thor's, gives every profile the size `0gb`.
    """

    compute: int
    slices: int
    gb: int | None
    suffix: str

    def __str__(self) -> str:
        compute = f"{self.compute}c." if self.compute != self.slices else ""
        size = "" if self.gb is None else f".{self.gb}gb"
        return f"{compute}{self.slices}g{size}{self.suffix}"

    def means(self, profile: str) -> bool:
        """Whether a slice of this profile is what somebody asks for by this name."""
        offered = parse_name(profile)
        if not offered or offered._replace(gb=None) != self._replace(gb=None):
            return False
        return self.gb is None or abs((offered.gb or 0) - self.gb) <= SIZE_TOLERANCE * (offered.gb or 0)


def parse_name(text: str) -> Name | None:
    """As migd, nvidia-smi or a scheduler writes it. Kubernetes allows no `+`, and has a dot in its place."""
    text = "".join(text.lower().split())
    # The second pattern is compiled only if it is needed.
    match = _NAME.fullmatch(text) or re.fullmatch(_PREFIX + _NAME.pattern, text)
    if not match or int(match[1] or 0) > int(match[2]):
        return None
    suffix = match[4] or ""
    suffix = f"+{suffix[1:]}" if suffix.startswith(".") else suffix
    return Name(int(match[1] or match[2]), int(match[2]), int(match[3]) if match[3] else None, suffix)


def parse_pinned(text: str) -> tuple[Name, int | None] | None:
    """A profile, and the memory slice after its `@` if it has one."""
    profile, at, start = text.partition("@")
    name = parse_name(profile)
    if not name or (at and not re.fullmatch(r"[0-9]{1,2}", start.strip())):
        return None
    return name, int(start) if at else None


def guess_name(text: str) -> Name | None:
    """The name that a near miss, such as `3g20gb` or `1g.5gb_me`, probably means."""
    text = text[:80].lower()
    numbers = re.findall(r"[0-9]+", text)
    ending = next((ending for ending in ("-me", "all", "me", "gfx") if ending in text), "")
    suffix = {"all": "+me.all", "me": "+me", "gfx": "+gfx"}.get(ending, ending)
    return parse_name(f"{numbers[0]}g.{numbers[1]}gb{suffix}") if len(numbers) == 2 else None


def name_advice(text: str) -> str:
    """How to mend a name that does not parse."""
    if "@" in text and parse_name(text.partition("@")[0]):
        return "; after '@' comes the memory slice at which it starts, as in 3g.40gb@4"
    if meant := guess_name(text.partition("@")[0]):
        return f"; did you mean '{meant}'?"
    return "; profiles look like 1g.10gb, 1g, 1g.10gb+me or 1c.3g.40gb"


def derive_name(enum: int, slices: int, memory_mib: int, total_mib: int) -> str:
    """The name that the driver would give: the share of memory in eighths, times the whole GPU's GiB."""
    eighths = -(-memory_mib * 8 // total_mib) if total_mib else 0
    gb = (eighths * -(-total_mib // 1024) + 4) // 8
    return f"{slices}g.{gb}gb" + next((text for text, enums in _ENUM_SUFFIXES.items() if enum in enums), "")


def match_name(name: Name, profiles: Sequence[Profile]) -> tuple[Profile, bool]:
    """The profile that `name` means, and whether its size had to be taken loosely."""
    sizes = {
        profile: offered.gb or 0
        for profile in sorted(profiles, key=lambda other: other.memory_mib)
        if (offered := parse_name(profile.name)) and (offered.slices, offered.suffix) == (name.slices, name.suffix)
    }
    exact = [profile for profile, gb in sizes.items() if name.gb in (None, gb)]
    close = [profile for profile, gb in sizes.items() if abs(gb - (name.gb or 0)) <= SIZE_TOLERANCE * gb]
    if not exact and len(close) != 1:
        if sizes:
            alike = " or ".join(profile.device_name(name.compute) for profile in sizes)
            raise Impossible(f"there is no profile {name}; use {alike}")
        raise Impossible(f"there is no profile {name}; it has {', '.join(profile.name for profile in profiles)}")
    profile = (exact or close)[0]
    if all(kind.slices != name.compute for kind in profile.computes):
        offers = ", ".join(profile.device_name(kind.slices) for kind in profile.computes)
        raise Impossible(f"there is no compute instance {name}; it has {offers}")
    return profile, not exact


class ProfileId(NamedTuple):
    """The number that `nvidia-smi mig -cgi` takes. It means a whole GPU instance, and only a card can say which."""

    id: int

    def __str__(self) -> str:
        return str(self.id)


ProfileKind = Name | ProfileId


class Resolved(NamedTuple):
    profile: Profile
    compute: int  # the compute slices of each device
    loose: bool  # whether the size in a name had to be taken loosely


def parse_kind(text: str) -> tuple[ProfileKind, int | None] | None:
    """`3g.40gb` or `9`, and the memory slice after its `@` if it has one."""
    if match := _ID.fullmatch(text):
        return ProfileId(int(match[1])), int(match[2]) if match[2] else None
    return parse_pinned(text)


def most_at_one_pin(kind: ProfileKind) -> int:
    """How many such devices one GPU instance can hold."""
    return 1 if isinstance(kind, ProfileId) else kind.slices // kind.compute


def resolve_kind(kind: ProfileKind, profiles: Sequence[Profile]) -> Resolved:
    """What a kind means on a GPU with these profiles. Raises Impossible if it has no such thing."""
    if isinstance(kind, Name):
        profile, loose = match_name(kind, profiles)
        return Resolved(profile, kind.compute, loose)
    for profile in profiles:
        if profile.id == kind.id:
            return Resolved(profile, profile.slices, loose=False)
    offered = ", ".join(f"{profile.id} ({profile.name})" for profile in profiles)
    raise Impossible(f"there is no profile with the id {kind}; it has {offered}")
