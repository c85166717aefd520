"""systemd's unit files and links. They are read from disk, so that this needs no bus."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from migd.core.errors import BadInput
from migd.formats.text import decode
from migd.system import files, trust
from migd.system.host import Host
from migd.system.systemd import UNIT_FOLDERS

# In rising rank.
FOLDERS = (*UNIT_FOLDERS[:-1], "/usr/local/lib/systemd/system", "/run/systemd/system", UNIT_FOLDERS[-1])
LINK_FOLDERS = (".requires", ".wants", ".upholds")


class UnitLine(NamedTuple):
    """One assignment in a unit file or a drop-in."""

    unit: str
    path: Path
    number: int
    key: str
    value: str


def in_force(host: Host, pattern: str, folders: Sequence[str] = FOLDERS) -> list[Path]:
    """Of files with the same name, systemd takes only the one in the folder of the highest rank."""
    found: dict[Path, Path] = {}
    for folder in map(host.path, folders):
        found |= {path.relative_to(folder): path for path in folder.glob(pattern)}
    return [found[name] for name in sorted(found)]


def followed(host: Host, path: Path) -> Path:
    """Where a link leads on this host, which may be a simulated one."""
    for _ in range(trust.MOST_LINKS):
        try:
            target = os.readlink(path)
        except (OSError, ValueError):
            break
        path = host.path(target) if target.startswith("/") else path.parent / target
    return path


def lines(path: Path) -> Iterator[UnitLine]:
    """A line that ends in a backslash goes on in the next one that is not a comment."""
    unit = path.parent.stem if path.suffix == ".conf" else path.name
    text, first = "", 0
    for number, line in enumerate([*decode(str(path), files.read(path)).split("\n"), ""], 1):
        if line.lstrip().startswith(("#", ";")):
            continue
        first = first or number
        if line.endswith("\\"):
            text += line[:-1] + " "
            continue
        key, equals, value = (text + line).partition("=")
        if equals:
            yield UnitLine(unit, path, first, key.strip(), value.strip())
        text, first = "", 0


def environment(host: Host, assignments: Iterable[UnitLine]) -> dict[str, str]:
    """The variables that these lines set, in systemd's order."""
    found: dict[str, str] = {}
    from_files: dict[str, str] = {}
    for line in assignments:
        if line.key == "Environment":
            found = found | _variables(line.path, line.value) if line.value else {}
        elif line.key == "EnvironmentFile" and not line.value:
            from_files = {}
        elif line.key == "EnvironmentFile" and (named := host.path(line.value.removeprefix("-"))).exists():
            from_files |= _variables(named, decode(str(named), files.read(named)))
    return found | from_files


def _variables(path: Path, text: str) -> dict[str, str]:
    try:
        return dict(word.partition("=")[::2] for word in shlex.split(re.sub(r"(?m)^[ \t]*[#;].*", "", text)))
    except ValueError as error:
        raise BadInput(f"{path}: cannot read its variables: {error}") from None
