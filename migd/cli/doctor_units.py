"""What `migd doctor` finds among systemd's units: migd's own, and those that would spoil a boot."""

from collections.abc import Iterator, Sequence

from migd.consumers import ordering, unitgraph
from migd.consumers.protocol import Finding, Level
from migd.core.model import Gpu
from migd.core.settings import SCHEDULER_UNITS
from migd.edit import rivals
from migd.gpu import holders
from migd.gpu.machine import Machine
from migd.system.systemd import DAEMON


def own_unit(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    bus = machine.systemd
    if not bus:
        yield Finding("unit", Level.OK, "there is no systemd here, so there are no units to manage")
        return
    unit = bus.units(["migd.service"])[0]
    if unit.load != "loaded":
        yield Finding("unit", Level.FAIL, f"migd.service is {unit.load}", "install the package, or unmask the unit")
        return
    if unit.running and bus.get(unit, "UnitFileState") == "enabled":
        yield Finding("unit", Level.OK, "migd.service is enabled and running")
    else:
        text = f"migd.service is {bus.get(unit, 'UnitFileState')} and {unit.state}"
        yield Finding("unit", Level.FAIL, text, "systemctl enable --now migd")
    if cycle := unitgraph.ordering_cycle(bus, unit):
        text = f"at the next boot systemd will drop a unit to break this cycle: {' after '.join(cycle)}"
        yield Finding("unit", Level.FAIL, text, f"remove the After= that closes it; see `systemctl cat {cycle[1]}`")
    before, after = bus.get(unit, "Before"), bus.get(unit, "After")
    consumers = [unit.name for unit in bus.units([*SCHEDULER_UNITS, "nvidia-dcgm.service"]) if unit.load == "loaded"]
    for name in consumers:
        if name not in before or name in after:
            remedy = "remove what changes the order; see `systemctl cat migd` and `systemd-analyze verify migd.service`"
            yield Finding("unit", Level.FAIL, f"{name} is not ordered after migd alone", remedy)
    if all(name in before and name not in after for name in consumers):
        yield Finding(
            "unit", Level.OK, f"it starts before {', '.join(consumers) or 'the known consumers; none is installed'}"
        )


def unordered(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """The services that could take a GPU at boot before it has its slices."""
    if not (bus := machine.systemd):
        return
    settings = machine.settings
    lists = {
        "MIGD_RESTART_UNITS": settings.restart_units,
        "MIGD_RESET_STOP_UNITS": settings.reset_stop_units,
        "MIGD_STOP_UNITS": settings.stop_units,
    }
    using = [holder for holder in holders.find(machine.host, [gpu for gpu in gpus if not gpu.ignored]) if holder.unit]
    suspects = {unit.name: (unit, f"is in {key}") for key in lists for unit in bus.units(bus.expand(lists[key]))}
    suspects |= {unit.name: (unit, "has a GPU open") for unit in bus.units(holder.unit for holder in using)}
    for name, (unit, reason) in sorted(suspects.items()):
        if not name.endswith(".service") or name == DAEMON or not ordering.starts_with_the_boot(bus, unit):
            continue
        if ordering.is_after_migd(bus, unit):
            continue
        if not ordering.is_before_migd(bus, unit):
            text = f"{name} {reason}, and is not ordered after migd, so at boot it may start before the slices exist"
            yield Finding("order", Level.WARN, text, ordering.remedy(name))
        elif any(holder.job and holder.unit == name for holder in using):  # else it is part of the driver's own start
            text = f"{name} runs a job on a GPU, and at boot it starts before migd"
            yield Finding("order", Level.WARN, text, f"remove what orders it first; then {ordering.remedy(name)}")


def rival_units(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Only warnings, since a script may have a command that it never runs."""
    for rival in rivals.find(machine.host, machine.settings.mode_only):
        yield Finding("rival", Level.WARN, rival.text, rival.remedy)
