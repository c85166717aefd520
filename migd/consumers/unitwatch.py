"""Whether the units that migd has started stay up. systemd remembers enough that nobody has to watch all the time."""

import time
from dataclasses import replace

from migd.state import store
from migd.state import units as stored_units
from migd.state.journal import JournalRecord
from migd.state.units import AwaitedUnit, AwaitedUnits, Stage
from migd.system import process
from migd.system.host import Host
from migd.system.systemd import Systemd, Unit

STEADY = 10.0  # the least time for which a unit that has failed must stay up; twice its last life, if that is more


def current(host: Host, systemd: Systemd | None, timeout: float) -> AwaitedUnits:
    """The record as systemd's answers make it. Nothing is stored."""
    record = stored_units.load(host)
    _update(record, _news(host, systemd, record, timeout))
    return record


def refresh(host: Host, systemd: Systemd | None, timeout: float) -> AwaitedUnits:
    """The same, and it is stored."""
    record = stored_units.load(host)
    if news := _news(host, systemd, record, timeout):
        with stored_units.editing(host) as latest:
            _update(latest, {name: new for name, new in news.items() if latest.units.get(name) == record.units[name]})
        return latest
    return record


def are_owed(host: Host) -> bool:
    """Whether units are down for migd's sake, with no run that is about to start them."""
    journal = store.load(host, JournalRecord)
    is_abandoned = bool(journal.start or journal.modules) and not process.alive(journal.process)
    return is_abandoned or bool(stored_units.load(host).at(Stage.REFUSED))


def are_watched(host: Host) -> bool:
    return bool(stored_units.load(host).at(Stage.STARTED, Stage.FAILED))


def is_up(systemd: Systemd, unit: Unit) -> bool:
    """A crash loop mostly shows as active."""
    if unit.state != "active" or not unit.name.endswith(".service") or not systemd.get(unit, "NRestarts", "Service"):
        return unit.state == "active"
    return time.monotonic() - _moment(systemd, unit, "ActiveEnter") >= STEADY


def _update(record: AwaitedUnits, news: dict[str, AwaitedUnit | None]) -> None:
    record.units = {name: new for name, old in record.units.items() if (new := news.get(name, old))}


def _news(host: Host, systemd: Systemd | None, record: AwaitedUnits, timeout: float) -> dict[str, AwaitedUnit | None]:
    """The entries that no longer hold, with None for a unit that needs none."""
    names = record.at(Stage.REFUSED, Stage.STARTED, Stage.FAILED)
    if not systemd or not names:
        return {}
    earlier = store.load(host, JournalRecord)
    news = {
        name: _follow(systemd, unit, record.units[name], timeout) for name in names for unit in systemd.units([name])
    }
    later = store.load(host, JournalRecord)  # read on both sides, as a run may begin or end in between
    taken = {*earlier.start, *earlier.restart, *later.start, *later.restart}  # that run answers for these
    return {name: new for name, new in news.items() if name not in taken and new != record.units[name]}


def _follow(systemd: Systemd, unit: Unit, awaited: AwaitedUnit, timeout: float) -> AwaitedUnit | None:
    if awaited.stage is Stage.REFUSED:
        return None if unit.state == "active" else awaited
    if unit.load != "loaded":
        return None  # it has been masked or removed

    now, has_failed = time.monotonic(), awaited.stage is Stage.FAILED
    restarts = systemd.get(unit, "NRestarts", "Service") if unit.name.endswith(".service") else 0

    def failing(why: str, at: float) -> AwaitedUnit | None:
        if has_failed:
            return awaited
        lasted = max(at - awaited.started, 0.0) / max(restarts, 1)
        if lasted > timeout and (restarts or unit.state == "failed"):
            return None  # it failed long after the change, and nobody has looked in between
        return replace(awaited, stage=Stage.FAILED, why=why, since=time.time() - (now - at), lasted=lasted)

    if unit.job or unit.state in ("activating", "deactivating"):
        if restarts or unit.substate.startswith("auto-restart"):
            return failing("did not stay up, and systemd restarts it", now)
        is_late = now > awaited.started + timeout and unit.job == "start"
        return failing("did not start again in time (MIGD_UNIT_TIMEOUT)", now) if is_late else awaited
    if unit.state == "failed":
        ended = _moment(systemd, unit, "InactiveEnter")
        is_excused = not has_failed and _was_stopped(systemd, unit)
        return None if is_excused else failing("did not start again, or did not stay up", ended)
    if not unit.running:
        # A clean exit, a stop by hand and `systemctl reset-failed` all leave it so. So does a start that never ran.
        broken = [other.name for other in systemd.related(unit, "Requires", "BindsTo") if other.state == "failed"]
        return failing(f"did not start again, since {broken[0]} has failed", now) if broken else None

    up_since = _moment(systemd, unit, "ActiveEnter")
    if restarts and up_since != awaited.restarted:
        if not (restarted := failing("did not stay up, and systemd restarts it", up_since)):
            return None
        awaited = replace(restarted, restarted=up_since)
    if awaited.stage is Stage.FAILED:
        was_reset = not restarts and up_since == awaited.restarted
        if not was_reset and now - up_since < min(max(STEADY, 2 * awaited.lasted), timeout):
            return awaited
        awaited = AwaitedUnit(Stage.STARTED, started=up_since, restarted=up_since)
    return awaited if now < awaited.started + timeout else None


def _was_stopped(systemd: Systemd, unit: Unit) -> bool:
    """Many a service exits with an error when it is told to stop. It then left `active` before its process ended."""
    if not unit.name.endswith(".service") or systemd.get(unit, "Result", "Service") in ("watchdog", "oom-kill"):
        return False
    began, left = _moment(systemd, unit, "InactiveExit"), _moment(systemd, unit, "ActiveExit")
    return began < left < _moment(systemd, unit, "ExecMainExit", "Service")


def _moment(systemd: Systemd, unit: Unit, event: str, interface: str = "Unit") -> float:
    return float(systemd.get(unit, f"{event}TimestampMonotonic", interface)) / 1e6
