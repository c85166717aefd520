"""What systemd's dependencies make of a stop or a start."""

import os
import re
from collections.abc import Collection, Iterable, Sequence

from migd.core.blockers import Stop, StopCause
from migd.core.errors import MigdError
from migd.core.model import Holder
from migd.core.slices import name_of_unit, slice_unit
from migd.system import procfs
from migd.system.bus import CallRefused
from migd.system.host import Host
from migd.system.systemd import Systemd, Unit

# systemd stops these along with a unit, and starts none of them again.
_DEPENDENTS = ("RequiredBy", "BoundBy", "ConsistsOf", "RequisiteOf", "PropagatesStopTo")
_STOPS_WITH = ("Requires", "Requisite", "BindsTo", "PartOf")
_NEEDS = ("Requires", "Requisite", "BindsTo", "Wants")
_NEEDED_BY = ("RequiredBy", "RequisiteOf", "BoundBy", "WantedBy", "UpheldBy")
_CONTAINER_TOOLS = ("docker", "podman", "nerdctl")
_RUNS_CONTAINER = re.compile(rf"\b({'|'.join(_CONTAINER_TOOLS)})\b.*\s(run|start|up)\b")


def going_down(host: Host, systemd: Systemd, names: Iterable[str], keep_down: bool = False) -> tuple[Stop, ...]:
    """The running units among these, with their triggers and everything that would stop with them.

    To `keep_down` those that are idle, their triggers go too.
    """
    found: dict[str, Stop] = {}
    listed = systemd.units(systemd.expand(names))
    queue = [(unit, StopCause.LISTED) for unit in listed if unit.running]
    for idle in [unit for unit in listed if keep_down and unit.load == "loaded" and not unit.running]:
        queue += [(unit, StopCause.TRIGGER) for unit in systemd.related(idle, "TriggeredBy") if unit.running]
    bound: dict[str, str] = {}
    while queue:
        unit, cause = queue.pop(0)
        if unit.name in found:
            continue
        found[unit.name] = _describe(host, systemd, unit, cause)._replace(bound_to=bound.get(unit.name, ""))
        queue += [(other, StopCause.TRIGGER) for other in systemd.related(unit, "TriggeredBy") if other.running]
        dependents = [other for other in systemd.related(unit, *_DEPENDENTS) if other.running or other.job == "start"]
        if cause is StopCause.LISTED and (name := name_of_unit(unit.name)):
            # Binding a service to a slice is as good as listing it, unless it could not be started again.
            # These go to the front, so that no weaker cause reaches them first.
            consenting = [unit for unit in dependents if not systemd.get(unit, "Transient")]
            bound |= {unit.name: name for unit in consenting}
            queue[:0] = [(unit, StopCause.LISTED) for unit in consenting]
        dependents += [other for other in systemd.related(unit, *_NEEDS) if _left_unneeded(systemd, other, found)]
        queue += [(unit, StopCause.DEPENDENT) for unit in dependents]

    itself = Holder(None, "migd", os.getpid(), cgroup=procfs.cgroup(host, "self"))
    if fatal := [unit.name for unit in found.values() if unit.ends(itself)]:
        raise MigdError(f"the units to stop or restart would take down {fatal[0]}, and migd with it")
    return tuple(found.values())


def _left_unneeded(systemd: Systemd, unit: Unit, stopping: Iterable[str]) -> bool:
    # A slice empties only once its units have stopped, so nothing ends with it.
    if not unit.running or unit.name.endswith(".slice") or not systemd.get(unit, "StopWhenUnneeded"):
        return False
    return all(other.name in stopping for other in systemd.related(unit, *_NEEDED_BY) if other.running)


def _describe(host: Host, systemd: Systemd, unit: Unit, cause: StopCause) -> Stop:
    transient = bool(systemd.get(unit, "Transient"))
    if unit.name.endswith(".scope"):
        return Stop(unit.name, cause, systemd.get(unit, "ControlGroup", "Scope"), ends_all=True, transient=True)
    if not unit.name.endswith(".service"):
        return Stop(unit.name, cause, transient=transient)

    cgroup, main_pid = (systemd.get(unit, name, "Service") for name in ("ControlGroup", "MainPID"))
    ends_all = systemd.get(unit, "KillMode", "Service") in ("control-group", "mixed")
    commands = [" ".join(argv) for _, argv, *_ in systemd.get(unit, "ExecStart", "Service")]
    runs_container = any(map(_RUNS_CONTAINER.search, commands)) or procfs.command(host, main_pid) in _CONTAINER_TOOLS
    return Stop(unit.name, cause, cgroup, main_pid, ends_all, runs_container, transient)


def in_start_order(systemd: Systemd, names: Sequence[str]) -> list[Unit]:
    """Each unit after those that it needs or is ordered after. Order holds only among jobs that are queued already."""
    units = {unit.name: unit for unit in systemd.units(names)}
    ordered: dict[str, Unit] = {}
    visited = set()

    def visit(unit: Unit) -> None:
        visited.add(unit.name)  # before the others, since units may require each other
        for relation in ("After", "Requires", "Requisite", "BindsTo"):
            for name in systemd.get(unit, relation):
                if name in units and name not in visited:
                    visit(units[name])
        ordered[unit.name] = unit

    # A socket cannot be started while its service runs.
    for unit in sorted(units.values(), key=lambda unit: not unit.name.endswith(".socket")):
        if unit.name not in visited:
            visit(unit)
    return list(ordered.values())


def lacking_a_slice(systemd: Systemd, names: Sequence[str], slices: Collection[str]) -> list[str]:
    """Those of these units that need a slice whose name is not in `slices`, directly or through one another."""
    needs = {
        unit.name: {other for relation in (*_STOPS_WITH, "Triggers") for other in systemd.get(unit, relation)}
        for unit in systemd.units(names)
    }
    mentioned = set(names).union(*needs.values())
    lacking = {name for name in mentioned if name_of_unit(name) not in ("", *slices)}
    while more := {name for name, others in needs.items() if others & lacking} - lacking:
        lacking |= more
    return [name for name in names if name in lacking]


def waiting_for(systemd: Systemd, slices: Iterable[str], arrived: Collection[str]) -> list[str]:
    """The units of these slices that were started too early and failed, with the enabled units bound to them.

    Where a name has `arrived` on a new slice, also the bound units that crashed on its old one.
    """
    found = []
    for unit in systemd.units(map(slice_unit, slices)):
        if name_of_unit(unit.name) in arrived:
            found += [bound.name for bound in systemd.related(unit, "RequiredBy", "BoundBy") if bound.state == "failed"]
        if unit.state == "failed":
            bound = [other for other in systemd.related(unit, "RequiredBy", "BoundBy") if not other.running]
            found += [unit.name, *(unit.name for unit in bound if _starts_at_boot(systemd, unit))]
    return found


def orphans(systemd: Systemd, slices: Collection[str], parked: Collection[str]) -> dict[str, str]:
    """Each service that is meant to run, and is bound to a name that is not among `slices`; with that name."""
    found: dict[str, str] = {}
    for unit in systemd.matching(slice_unit("*")):
        if (name := name_of_unit(unit.name)) not in slices:
            bound = systemd.related(unit, "RequiredBy", "BoundBy")
            found |= {other.name: name for other in bound if other.running or _starts_at_boot(systemd, other)}
    for unit in systemd.units(parked):
        needed = [name_of_unit(other) for relation in _STOPS_WITH for other in systemd.get(unit, relation)]
        if missing := [name for name in needed if name and name not in slices]:
            found[unit.name] = missing[0]
    return found


def _starts_at_boot(systemd: Systemd, unit: Unit) -> bool:
    """A generated unit, such as one of Podman's Quadlet, is never `enabled`, but its target wants it all the same."""
    wanted = any(other.running or other.job == "start" for other in systemd.related(unit, "WantedBy"))
    return wanted or systemd.get(unit, "UnitFileState") == "enabled"


def with_requirements(systemd: Systemd, unit: Unit, coming: Collection[str]) -> list[Unit]:
    """What to start for this unit: itself, after all that it requires and that is neither up nor about to be.

    Raises Refused if one of those starts would override what systemd has been told since.
    """
    found, names = [unit], {unit.name, *coming}
    for needing in found:
        if rival := _in_conflict_with(systemd, needing):
            raise CallRefused(f"it conflicts with {rival}, which runs")
        for other in [] if needing.name.endswith(".target") else systemd.related(needing, "Requires", "BindsTo"):
            if other.name not in names and other.job == "stop":
                raise CallRefused(f"it requires {other.name}, which is being stopped")
            if other.name not in names and not (other.running or other.job):
                names.add(other.name)
                found.append(other)
    return found[::-1]


def ended_by_restart(systemd: Systemd, unit: Unit) -> str:
    """A restart also starts each idle unit that this one wants, and so ends any that conflicts with one of those."""
    found, names = [unit], {unit.name}
    for wanting in found:
        for other in systemd.related(wanting, "Requires", "BindsTo", "Wants"):
            if other.name not in names and not other.running:
                names.add(other.name)
                found.append(other)
    return next(filter(None, (_in_conflict_with(systemd, idle) for idle in found[1:])), "")


def _in_conflict_with(systemd: Systemd, unit: Unit) -> str:
    others = systemd.related(unit, "Conflicts", "ConflictedBy")
    return next((other.name for other in others if other.running or other.job == "start"), "")


def main_targets(systemd: Systemd) -> list[str]:
    """Those that are up, or that a boot is on its way to. One that goes is the sign of `systemctl isolate`."""
    targets = systemd.units(["default.target", "multi-user.target", "graphical.target"])
    return [target.name for target in targets if _is_meant_to_run(target)]


def outlives_isolate(systemd: Systemd, unit: Unit) -> bool:
    wanting = systemd.related(unit, "WantedBy", "RequiredBy")
    return bool(systemd.get(unit, "IgnoreOnIsolate")) or any(map(_is_meant_to_run, wanting))


def _is_meant_to_run(unit: Unit) -> bool:
    return (unit.running and unit.job != "stop") or unit.job == "start"


def ordering_cycle(systemd: Systemd, start: Unit) -> list[str]:
    """The shortest chain of After= from a unit back to itself, through units that a boot would start."""
    chains = [[start]]
    seen = {start.name}
    for chain in chains:
        for unit in systemd.related(chain[-1], "After"):
            if unit.name == start.name:
                return [unit.name for unit in (*chain, start)]
            if unit.name not in seen and unit.load == "loaded":
                seen.add(unit.name)
                if unit.running or systemd.get(unit, "WantedBy") or systemd.get(unit, "RequiredBy"):
                    chains.append([*chain, unit])
    return []
