"""Whether a boot starts a unit only after migd, and what to add if it does not."""

import re
import shlex

from migd.system.systemd import DAEMON, Systemd, Unit

_PULLED_IN_BY = ("WantedBy", "RequiredBy", "BoundBy", "UpheldBy")


def is_after_migd(systemd: Systemd, unit: Unit) -> bool:
    """Directly, or through other units."""
    return _waits_for(systemd, unit, systemd.units([DAEMON])[0])


def is_before_migd(systemd: Systemd, unit: Unit) -> bool:
    """As nvidia-persistenced is. The `remedy` would give such a unit an ordering cycle."""
    return _waits_for(systemd, systemd.units([DAEMON])[0], unit)


def remedy(name: str) -> str:
    """For a unit that is not ordered after migd. A template's drop-in serves all its instances."""
    edited = shlex.quote(re.sub(r"@.*\.", "@.", name))
    return f"run `systemctl edit {edited}`, and add a drop-in with the lines `[Unit]` and `After={DAEMON}`"


def starts_with_the_boot(systemd: Systemd, unit: Unit, along_with: str = "") -> bool:
    """Whether it is enabled, or pulled in by a unit that is, by the default target, or by the unit `along_with`."""
    first = {along_with, *(target.name for target in systemd.units(["default.target"]))}
    found = [unit]
    for each in found:
        if each.load != "loaded":
            continue
        if each.name in first or systemd.get(each, "UnitFileState") in ("enabled", "enabled-runtime"):
            return True
        known = {other.name for other in found}
        found += [other for other in systemd.related(each, *_PULLED_IN_BY) if other.name not in known]
    return False


def _waits_for(systemd: Systemd, late: Unit, early: Unit) -> bool:
    """Order passes only through units that start too. `After=docker.service` is worth nothing without Docker."""
    found, seen = [early], {early.name}
    for each in found:
        following = [unit for unit in systemd.related(each, "Before") if unit.name not in seen]
        if any(unit.name == late.name for unit in following):
            return True
        seen |= {unit.name for unit in following}
        found += [unit for unit in following if starts_with_the_boot(systemd, unit, along_with=late.name)]
    return False
