"""The site's own units that change MIG at boot, and so would undo the selection."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from migd.core.errors import BadInput, printable
from migd.edit import unit_files
from migd.edit.mig_commands import CommandSearch, MigCommand
from migd.edit.unit_files import LINK_FOLDERS, UnitLine, followed, in_force
from migd.system import log
from migd.system.child import Channel, Child
from migd.system.host import Host
from migd.system.systemd import MIG_MANAGER

TIMEOUT = 20.0  # a script may lie on a file server that is away

# With the generators' folders, where /etc/rc.local and init scripts get their units.
_FOLDERS = ("/run/systemd/generator.late", *unit_files.FOLDERS[:-2], "/run/systemd/generator", *unit_files.FOLDERS[-2:])
_AT_START = ("ExecCondition", "ExecStartPre", "ExecStart", "ExecStartPost")
_AT_STOP = ("ExecStop", "ExecStopPost")
_PULLS_IN = ("Wants", "Requires", "BindsTo", "Upholds")
_STOPS_WITH = ("Requires", "Requisite", "BindsTo", "PartOf")
_TRIGGERS = (".timer", ".path")


class Rival(NamedTuple):
    text: str
    remedy: str


class _BootUnit(NamedTuple):
    name: str
    lines: list[UnitLine]
    started_by: str  # the other unit that starts it, unless it is enabled itself
    can_be_disabled: bool  # a package's or a generator's own link cannot be taken away


def find(host: Host, mode_only: bool) -> list[Rival]:
    """With `mode_only`, another program is meant to make the slices, so only one that sets the mode is a rival."""

    def search(parent: Channel) -> None:
        units = list(_boot_units(host))
        relations = [line for unit in units for line in unit.lines if line.key in _STOPS_WITH]
        required = {name for line in relations for name in line.value.split()}
        required |= {link.name for link in in_force(host, "*.requires/*", _FOLDERS)}
        for unit in units:
            if rival := _as_rival(host, unit, mode_only, is_required=unit.name in required):
                parent.send(rival)
        parent.send(None)

    child, found = Child(search), list[Rival]()
    try:
        with suppress(EOFError):
            while child.has_message(TIMEOUT):
                if not (rival := child.receive()):
                    return found
                found.append(rival)
    finally:
        child.kill()
    log.warning("not every unit's scripts could be read; see for yourself whether another one changes MIG")
    return found


def _as_rival(host: Host, unit: _BootUnit, mode_only: bool, is_required: bool) -> Rival | None:
    at_start, at_stop = (list(_mig_commands(host, unit, keys)) for keys in (_AT_START, _AT_STOP))
    counted = [command for command in (*at_start, *at_stop) if command.sets_mode or not mode_only]
    if not counted:
        return None
    how = f"is started by {unit.started_by}" if unit.started_by else "is enabled"
    text = f"{unit.name} {how}, and changes MIG with `{counted[0].words}` in {counted[0].file}"
    return Rival(printable(text), printable(_remedy(unit, bool(at_stop), is_required)))


def _remedy(unit: _BootUnit, stop_changes_mig: bool, is_required: bool) -> str:
    """It never advises a stop that would remove slices, or take another service down."""
    name = shlex.quote(unit.name)
    if unit.started_by.endswith(_TRIGGERS):
        action = f"run `systemctl disable --now {shlex.quote(unit.started_by)}`"
    elif unit.started_by:
        action = f"run `systemctl disable {name}`, and take it out of the dependencies of {unit.started_by}"
    elif not unit.can_be_disabled:
        action = f"run `systemctl mask {name}`"
    else:
        action = f"run `systemctl disable {'' if stop_changes_mig or is_required else '--now '}{name}`"
    warning = "; do not stop it, since its ExecStop= would remove the slices" if stop_changes_mig else ""
    return f"remove its MIG commands, or if it does nothing else, {action}{warning}"


def _mig_commands(host: Host, unit: _BootUnit, keys: Sequence[str]) -> Iterator[MigCommand]:
    variables = {}
    with suppress(BadInput, OSError):  # a file of secrets that only root may read
        variables = unit_files.environment(host, unit.lines)
    folders = [line.value.removeprefix("-") for line in _in_effect(unit.lines, "WorkingDirectory")]
    search = CommandSearch(host, variables, os.path.join("/", *folders[-1:]))
    for key in keys:
        for line in _in_effect(unit.lines, key):
            yield from search.in_text(_as_shell(line.value), line.path)


def _as_shell(command: str) -> str:
    """Near enough for finding programs. After the prefix `@`, the second word is only a name for the process."""
    bare = command.lstrip("@-:+!|")
    if "@" in command.removesuffix(bare):
        bare = re.sub(r"^(\S+)\s+\S+", r"\1", bare)
    return bare.replace("$$", "$")


def _in_effect(lines: Sequence[UnitLine], key: str) -> list[UnitLine]:
    """An empty assignment drops those before it."""
    found: list[UnitLine] = []
    for line in lines:
        if line.key == key:
            found = [*found, line] if line.value else []
    return found


def _boot_units(host: Host) -> Iterator[_BootUnit]:
    """Each unit that has a link in a folder such as `multi-user.target.wants`, and each that those start in turn."""
    links = [link for suffix in LINK_FOLDERS for link in in_force(host, f"*{suffix}/*", _FOLDERS)]
    enabled = {link.name for link in links if link.is_relative_to(host.path("/etc"))}
    queue = [(name, "") for name in sorted({link.name for link in links}) if "@." not in name]
    seen = {MIG_MANAGER, *(name for name, _ in queue)}
    for name, started_by in queue:
        if name == MIG_MANAGER:
            continue  # migd knows that one by name
        lines = _lines_of(host, name)
        yield _BootUnit(name, lines, started_by, name in enabled)
        others = [other for line in lines if line.key in _PULLS_IN for other in line.value.split()]
        if lines and name.endswith(_TRIGGERS):
            others += [line.value for line in _in_effect(lines, "Unit")] or [f"{name.rpartition('.')[0]}.service"]
        queue += [(other, name) for other in dict.fromkeys(others) if other not in seen and "/" not in other]
        seen.update(others)


def _lines_of(host: Host, name: str) -> list[UnitLine]:
    """Those of its file and then of its drop-ins, with its instance filled in. One that is masked has none."""
    stem = name.rpartition(".")[0]
    instance = stem.partition("@")[2]
    names = dict.fromkeys([name.replace(f"@{instance}.", "@."), name])  # an instance outranks its template
    places = [host.path(f"{folder}/{each}") for each in names for folder in _FOLDERS]
    file = next((followed(host, place) for place in reversed(places) if os.path.lexists(place)), None)
    if not file or not os.path.isfile(file):
        return []
    drop_ins = {path.name: path for place in places for path in Path(f"{place}.d").glob("*.conf")}
    lines: list[UnitLine] = []
    for path in (file, *(followed(host, drop_ins[each]) for each in sorted(drop_ins))):
        with suppress(BadInput):  # a drop-in that is masked, or that only root may read
            lines += unit_files.lines(path)
    specifiers = {"%i": instance, "%I": instance.replace("-", "/"), "%n": name, "%N": stem, "%%": "%"}
    return [
        line._replace(value=re.sub("%.", lambda found: specifiers.get(found[0], found[0]), line.value))
        for line in lines
    ]
