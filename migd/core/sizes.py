"""Sizes and counts as people and schedulers write them. It imports little, since `migd run` needs it."""

import re

from migd.core.profiles import Name, parse_name

MOST_CHARACTERS = 200  # of one size or counted thing; a longer text is none, and is not searched
SHORT_PERCENT = 5  # most slices have a little less than their name says, and nobody needs to hear of that

# Profiles' names say "gb" and count GiB, as Slurm's G does. So every spelling of a unit is the binary one.
_GB_IN = {"k": 2.0**-20, "m": 2.0**-10, "g": 1.0, "t": 2.0**10}
_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,3})?) ?([kmgt])i?b?")
# In this order, so that between two numbers `19*7` has its count last, and `7x19` has it first.
_COUNTED = (
    r"(?P<thing>.+?) ?\* ?(?P<count>[0-9]{1,4})",
    r"(?P<count>[0-9]{1,4}) ?[x*] ?(?P<thing>.+)",
    r"(?P<thing>.+?) ?x ?(?P<count>[0-9]{1,4})",
)


def plain(text: str) -> str:
    """In lower case, with single spaces, and with an x for the multiplication sign of a pasted text."""
    return " ".join(text.lower().replace("\u00d7", "x").split())


def bare_gres(text: str) -> str:
    """`gpu:h100:8` for what scontrol shows, as in `Gres=gpu:h100:8(S:0-1)`. Any other text stays as it is."""
    return re.sub(r"(?i)^gres=|\((?:S|IDX):[0-9,-]{1,80}\)", "", text.strip())


def parse_size(text: str) -> float | None:
    """`10gb`, `10G`, `10Gi`, `10240M` or `10 GB`, in the gb of profiles' names. A bare number is no size."""
    match = _SIZE.fullmatch(plain(text)) if len(text) <= MOST_CHARACTERS else None
    return float(match[1]) * _GB_IN[match[2]] if match else None


def parse_size_or_profile(text: str) -> float | Name | None:
    """What `run` and `suggest` ask for. `3G` could be either, and is a size; `mig-3g` is the profile."""
    size = parse_size(text)
    return parse_name(text) if size is None else size


def split_count(text: str) -> tuple[str, int]:
    """`THING*7`, `7xTHING` or `THING x 7` as the thing, made plain, and its count. With no count, that is 1."""
    text = plain(text)
    for pattern in _COUNTED if len(text) <= MOST_CHARACTERS else ():
        if match := re.fullmatch(pattern, text):
            return match["thing"], int(match["count"])
    return text, 1


def named_gb(profile: str) -> int:
    """The size in a profile's name, which is what a size is matched with."""
    name = parse_name(profile)
    return (name.gb or 0) if name else 0


def real_size(memory_mib: int) -> str:
    return f"{memory_mib / 1024:.1f} GiB"


def shortfall(asked_gb: float, profile: str, memory_mib: int) -> str:
    """What to tell somebody whose slice has much less memory than they asked for, or nothing."""
    if not memory_mib or 100 * memory_mib >= (100 - SHORT_PERCENT) * asked_gb * 1024:
        return ""
    return f"{profile} really has {real_size(memory_mib)}, less than the {round(asked_gb, 2):g} GiB asked for"
