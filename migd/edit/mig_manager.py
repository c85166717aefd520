"""What systemd's files say about nvidia-mig-manager."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from migd.core.errors import BadInput
from migd.core.settings import MIG_MANAGER_FOLDER
from migd.edit import unit_files
from migd.edit.unit_files import LINK_FOLDERS, UnitLine, in_force
from migd.system import log
from migd.system.host import Host
from migd.system.systemd import MIG_MANAGER

_UNIT_KINDS = (".service", ".socket", ".target", ".timer", ".path", ".mount", ".slice")
_RELATIONS = ("Requires", "Requisite", "BindsTo", "PartOf", "Wants", "Upholds", "After", "Before")
_INSTALLED_AS = ("RequiredBy", "WantedBy", "UpheldBy")


class Link(NamedTuple):
    """A link in a folder such as `slurmd.service.requires`."""

    unit: str
    path: Path


def unit_file(host: Host) -> Path | None:
    """The one that systemd would load, were the service not masked."""
    found = [path for folder in unit_files.FOLDERS if (path := host.path(f"{folder}/{MIG_MANAGER}")).is_file()]
    return found[-1] if found else None


def drop_ins(host: Host) -> list[Path]:
    return in_force(host, f"{MIG_MANAGER}.d/*.conf")


def installed(host: Host) -> bool:
    return bool(unit_file(host) or drop_ins(host) or host.path(MIG_MANAGER_FOLDER).is_dir())


def environment(host: Host) -> dict[str, str]:
    """The variables that the unit and its drop-ins set, in systemd's order."""
    paths = filter(None, [unit_file(host), *drop_ins(host)])
    return unit_files.environment(host, [line for path in paths for line in unit_files.lines(path)])


def lines_naming_it(host: Host) -> list[UnitLine]:
    """Where another unit depends on the service, or is ordered against it."""
    units = [path for path in in_force(host, "*") if path.suffix in _UNIT_KINDS]
    by_real_path = {os.path.realpath(path): path for path in sorted(units, key=lambda file: not file.is_symlink())}
    lines = _readable_lines([*sorted(by_real_path.values()), *in_force(host, "*.d/*.conf")])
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
    paths = [path for suffix in LINK_FOLDERS for path in in_force(host, f"*{suffix}/*") if path.name == MIG_MANAGER]
    return [Link(path.parent.stem, path) for path in paths]


def _readable_lines(paths: Iterable[Path]) -> Iterator[UnitLine]:
    for path in filter(Path.is_file, paths):  # a masked unit is a link to /dev/null
        try:
            yield from unit_files.lines(path)
        except BadInput as error:
            log.warning(f"{error}; see for yourself whether it names {MIG_MANAGER}")
