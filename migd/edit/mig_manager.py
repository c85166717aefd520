"""What systemd's files say about nvidia-mig-manager. They are read from disk, so that this needs no bus."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from migd.core.errors import BadInput
from migd.core.settings import MIG_MANAGER_FOLDER
from migd.formats.text import decode
from migd.system import files, log
from migd.system.host import Host
from migd.system.systemd import MIG_MANAGER, UNIT_FOLDERS

_FOLDERS = (*UNIT_FOLDERS[:-1], "/usr/local/lib/systemd/system", "/run/systemd/system", UNIT_FOLDERS[-1])
_UNIT_KINDS = (".service", ".socket", ".target", ".timer", ".path", ".mount", ".slice")
_RELATIONS = ("Requires", "Requisite", "BindsTo", "PartOf", "Wants", "Upholds", "After", "Before")
_INSTALLED_AS = ("RequiredBy", "WantedBy", "UpheldBy")
_LINK_FOLDERS = (".requires", ".wants", ".upholds")


class UnitLine(NamedTuple):
    """One assignment in a unit file or a drop-in."""

    unit: str
    path: Path
    number: int
    key: str
    value: str


class Link(NamedTuple):
    """A link in a folder such as `slurmd.service.requires`."""

    unit: str
    path: Path


def unit_file(host: Host) -> Path | None:
    """The one that systemd would load, were the service not masked."""
    found = [path for folder in _FOLDERS if (path := host.path(f"{folder}/{MIG_MANAGER}")).is_file()]
    return found[-1] if found else None


def drop_ins(host: Host) -> list[Path]:
    return _in_force(host, f"{MIG_MANAGER}.d/*.conf")


def installed(host: Host) -> bool:
    return bool(unit_file(host) or drop_ins(host) or host.path(MIG_MANAGER_FOLDER).is_dir())


def environment(host: Host) -> dict[str, str]:
    """The variables that the unit and its drop-ins set, in systemd's order."""
    found: dict[str, str] = {}
    from_files: dict[str, str] = {}
    for path in filter(None, [unit_file(host), *drop_ins(host)]):
        for line in _lines(path):
            if line.key == "Environment":
                found = found | _variables(path, line.value) if line.value else {}
            elif line.key == "EnvironmentFile" and not line.value:
                from_files = {}
            elif line.key == "EnvironmentFile" and (named := host.path(line.value.removeprefix("-"))).exists():
                from_files |= _variables(named, decode(str(named), files.read(named)))
    return found | from_files


def lines_naming_it(host: Host) -> list[UnitLine]:
    """Where another unit depends on the service, or is ordered against it."""
    units = [path for path in _in_force(host, "*") if path.suffix in _UNIT_KINDS]
    by_real_path = {os.path.realpath(path): path for path in sorted(units, key=lambda file: not file.is_symlink())}
    lines = _readable_lines([*sorted(by_real_path.values()), *_in_force(host, "*.d/*.conf")])
    relations = (*_RELATIONS, *_INSTALLED_AS)
    return [
        line
        for line in lines
        if line.key in relations and MIG_MANAGER in line.value.split() and line.unit != MIG_MANAGER
    ]


def lines_added_to_it(host: Host) -> list[UnitLine]:
    """The relations that the site has given the service itself, in /etc."""
    paths = [path for path in (unit_file(host), *drop_ins(host)) if path and path.is_relative_to(host.path("/etc"))]
    return [line for line in _readable_lines(paths) if line.key in _RELATIONS]


def links_to_it(host: Host) -> list[Link]:
    paths = [path for suffix in _LINK_FOLDERS for path in _in_force(host, f"*{suffix}/*") if path.name == MIG_MANAGER]
    return [Link(path.parent.stem, path) for path in paths]


def _in_force(host: Host, pattern: str) -> list[Path]:
    """Of files with the same name, systemd takes only the one in the folder of the highest rank."""
    found: dict[Path, Path] = {}
    for folder in map(host.path, _FOLDERS):
        found |= {path.relative_to(folder): path for path in folder.glob(pattern)}
    return [found[name] for name in sorted(found)]


def _readable_lines(paths: Iterable[Path]) -> Iterator[UnitLine]:
    for path in filter(Path.is_file, paths):  # a masked unit is a link to /dev/null
        try:
            yield from _lines(path)
        except BadInput as error:
            log.warning(f"{error}; see for yourself whether it names {MIG_MANAGER}")


def _lines(path: Path) -> Iterator[UnitLine]:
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


def _variables(path: Path, text: str) -> dict[str, str]:
    try:
        return dict(word.partition("=")[::2] for word in shlex.split(re.sub(r"(?m)^[ \t]*[#;].*", "", text)))
    except ValueError as error:
        raise BadInput(f"{path}: cannot read its variables: {error}") from None
