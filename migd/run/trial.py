"""The trial of a switch: its layout is in place and unsaved, and the lock is free, since the units may need it."""

import time
from contextlib import suppress
from dataclasses import replace

from migd.consumers.hooks import SiteHooks
from migd.core.errors import MigdError, UnitsDown
from migd.core.times import spell_seconds
from migd.gpu.machine import Machine
from migd.run.goal import hook_variables
from migd.run.outcome import Outcome
from migd.state.journal import Journal
from migd.system import locks, log, process
from migd.system.systemd import Systemd, Unit

POLL = 0.5
LAST_LINES = 20  # up to six of them are systemd's own
JOURNAL_TIMEOUT = 10.0
SYNC_TIMEOUT = 3.0  # a slow disk must not keep the node from going back


def sit_out(machine: Machine, outcome: Outcome) -> Outcome:
    """Gives the outcome of the change, with what has failed the trial."""
    goal = outcome.goal
    unsaved = Journal(machine.host).unsaved
    watched = [name for name in outcome.started if unsaved and name in unsaved.units]
    # Of the units, only those count that were up before, and the watch finds them.
    errors = [error for error in outcome.errors if not isinstance(error, UnitsDown)]
    errors += [UnitsDown(f"cannot start {name} again") for name in outcome.refused if unsaved and name in unsaved.units]
    try:
        if not errors:
            _watch(machine, watched, goal.request.trial or 0.0, goal.label)
            SiteHooks(machine, goal.hooks, hook_variables(goal)).verify(outcome.summary)
    except MigdError as error:
        errors.append(error)
    if errors:
        errors = [MigdError("\n".join([f"{goal.label} has failed its trial:", *map(str, errors)]))]
    return replace(outcome, errors=tuple(errors))


def _watch(machine: Machine, names: list[str], seconds: float, label: str) -> None:
    with locks.run_lock(machine.host, machine.settings.lock_timeout):
        Journal(machine.host).amend_unsaved(until=time.time() + seconds)
    log.info(f"{label} is on trial for {spell_seconds(seconds)}" + (f"; watching {', '.join(names)}" if names else ""))
    systemd, up_since = machine.systemd, dict[str, int]()

    def failures() -> list[str]:
        units = systemd.units(names) if systemd else []
        found = {unit.name: why for unit in units if systemd and (why := _failure(systemd, unit, up_since))}
        if found:
            _let_the_journal_catch_up(machine)
        return [line for name, why in found.items() for line in (f"{name} {why}", *_last_lines(machine, name))]

    if lines := process.wait_until(failures, seconds, POLL):
        raise MigdError("\n".join(lines))


def _failure(systemd: Systemd, unit: Unit, up_since: dict[str, int]) -> str:
    is_service = unit.name.endswith(".service")
    if unit.state == "failed":
        return "has failed"
    if unit.substate.startswith("auto-restart") or (is_service and systemd.get(unit, "NRestarts", "Service")):
        return "has ended, and systemd restarts it"
    if is_service and (systemd.get(unit, "Type", "Service") == "oneshot" or systemd.get(unit, "TriggeredBy")):
        return ""  # it may come and go by design
    if unit.state not in ("active", "reloading", "refreshing"):
        return "has not finished starting" if unit.state == "activating" else "has stopped"
    entered = systemd.get(unit, "ActiveEnterTimestampMonotonic")
    return "" if up_since.setdefault(unit.name, entered) == entered else "has been restarted"


def _let_the_journal_catch_up(machine: Machine) -> None:
    """On a busy node, the cause of a failure may not be written yet."""
    with suppress(MigdError), process.uninterrupted():
        machine.host.ask(["journalctl", "--sync"], SYNC_TIMEOUT)


def _last_lines(machine: Machine, name: str) -> list[str]:
    """With `--since`, journalctl would give the first lines from that time on, and not the last."""
    argv = ["journalctl", f"--unit={name}", f"--lines={LAST_LINES}", "--output=cat", "-q"]
    with suppress(MigdError), process.uninterrupted():
        return [f"  {line[:300]}" for line in machine.host.ask(argv, JOURNAL_TIMEOUT).splitlines()]
    return []
