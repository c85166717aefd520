"""What systemd's dependencies make of a stop or a start."""

import os
import re
from collections.abc import Collection, Iterable, Sequence

from migd.core.blockers import Stop, StopCause
from migd.core.errors import MigdError
from migd.core.model import Holder
from migd.core.slices import name_of_unit, slice_unit
from migd.system import procfs
from migd.system.host import Host
from migd.system.systemd import Systemd, Unit

# systemd stops these along with a unit, and starts none of them again.
_DEPENDENTS = ("RequiredBy", "BoundBy", "ConsistsOf", "RequisiteOf", "PropagatesStopTo")
_STOPS_WITH = ("Requires", "Requisite", "BindsTo", "PartOf")
_NEEDS = ("Requires", "Requisite", "BindsTo", "Wants")
_NEEDED_BY = ("RequiredBy", "RequisiteOf", "BoundBy", "WantedBy", "UpheldBy")
_CONTAINER_TOOLS = ("docker", "podman", "nerdctl")
_RUNS_CONTAINER = re.compile(rf"\b({'|'.join(_CONTAINER_TOOLS)})\b.*\s(run|start|up)\b")


def going_down(host: Host, systemd: Systemd, names: Iterable[str]) -> tuple[Stop, ...]:
    """The running units among these, with their triggers and everything that would stop with them."""
    found: dict[str, Stop] = {}
    queue = [(unit, StopCause.LISTED) for unit in systemd.units(names) if unit.running]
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


def waiting_for(systemd: Systemd, slices: Iterable[str]) -> list[str]:
    """The units of these slices that were started too early and failed, with the enabled units bound to them."""
    found = []
    for unit in systemd.units(map(slice_unit, slices)):
        if unit.state == "failed":
            bound = [other for other in systemd.related(unit, "RequiredBy", "BoundBy") if not other.running]
            found += [unit.name, *(unit.name for unit in bound if _starts_at_boot(systemd, unit))]
    return found


def _starts_at_boot(systemd: Systemd, unit: Unit) -> bool:
    """A generated unit, such as one of Podman's Quadlet, is never `enabled`, but its target wants it all the same."""
    wanted = any(other.running or other.job == "start" for other in systemd.related(unit, "WantedBy"))
    return wanted or systemd.get(unit, "UnitFileState") == "enabled"


def can_start_alone(systemd: Systemd, unit: Unit, coming: Sequence[str]) -> bool:
    """Whether all that a unit requires is up or about to be.

    An ordinary start brings up all that the unit wants too, even what an administrator has stopped. So it is kept
    for a service that requires something more: a helper that runs at each start, or anything after a reboot.
    """
    if unit.name.endswith(".target"):
        return True
    return all(
        other.running or other.job or other.name in coming for other in systemd.related(unit, "Requires", "BindsTo")
    )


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
