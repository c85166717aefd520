"""What a slice may be called, and what the name stands for elsewhere."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from migd.core.errors import quote
from migd.core.names import Name

INDEX = "%i"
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
        return self._replace(name=self.name.replace(INDEX, str(index)))


def fault(name: str) -> str:
    """Why this cannot be a name, or nothing. It may still hold `%i`."""
    filled = name.replace(INDEX, "00")
    if len(filled) > MOST_CHARACTERS:
        return f"the name {quote(name)} is longer than {MOST_CHARACTERS} characters"
    if not _VALID.fullmatch(filled):
        return f"{quote(name)} is not a valid name; use letters, digits and {INDEX}, with '-', '_' or '.' between them"
    if size_in_gb(filled) is not None:
        return f"{quote(name)} is not a valid name, because `migd run` would take it for a size"
    return ""


def repeats(names: Iterable[tuple[int, SliceName]]) -> list[str]:
    """A problem for each name that two slices would get. Each name comes with its GPU's index, already filled in."""
    first: dict[str, tuple[int, SliceName]] = {}
    problems: dict[str, str] = {}
    for index, each in names:
        key = each.name.lower()
        if key not in first:
            first[key] = index, each
            continue
        first_index, earlier = first[key]
        if earlier.origin == each.origin and first_index != index:
            how = f"would be on GPU {first_index} and on GPU {index}; put {INDEX} in it, which is the GPU's index"
        else:
            how = f"is given twice; first at {earlier.origin}"
        problems.setdefault(key, f"{each.origin}: the name {quote(each.name)} {how}")
    return list(problems.values())


def size_in_gb(text: str) -> float | None:
    match = _SIZE.fullmatch(text)
    return float(match[1]) if match else None


def unit(name: str) -> str:
    return f"migd-slice@{name}.service"


def of_unit(unit_name: str) -> str:
    """The name that a unit stands for, or nothing if it is some other unit."""
    match = _UNIT.fullmatch(unit_name)
    return match[1] if match else ""
