"""systemd units, and the one kernel module, that have to be out of the way during a change."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from migd.consumers import unitgraph, unitwatch
from migd.consumers.protocol import Consumer
from migd.core import blockers
from migd.core.blockers import Impact, Inspection, Stop, StopCause
from migd.core.errors import MigdError, UnitsDown, errors_of
from migd.core.model import Holder
from migd.core.settings import PERSISTENCED
from migd.gpu import holders
from migd.gpu.holders import DRM
from migd.gpu.machine import Machine
from migd.state import names as stored_names
from migd.state import units as stored_units
from migd.state.journal import Journal
from migd.state.units import AwaitedUnit, AwaitedUnits, Stage
from migd.system import log, process, sysfs
from migd.system.bus import CallRefused
from migd.system.systemd import Systemd, Unit

POLL = 0.05
SETTLE = 0.3  # a service that dies at once is `active` for a moment


class Units(Consumer):
    name = "units"

    def __init__(self, machine: Machine, journal: Journal) -> None:
        self._machine, self.journal = machine, journal
        self.stopped: list[str] = []
        self.started: list[str] = []  # or restarted
        self._stop_deadline: float | None = None
        self.refused: list[str] = []  # for the first time
        self._were_up: list[str] = []

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        """It comes last, since the other consumers may ask for units too."""
        settings = self._machine.settings
        if not self._machine.systemd:
            return replace(found, stop_units=(), restart_units=())
        restart = tuple(self._machine.systemd.expand([*settings.restart_units, *found.restart_units]))
        found = replace(found, restart_units=restart, bounced=self.going_down(restart))
        if impact.second_look:
            return found
        stops = self.going_down([*settings.stop_units, *self._holding_a_reset(impact), *found.stop_units], True)
        return replace(found, stops=stops, prepares=found.prepares or bool(stops))

    def _holding_a_reset(self, impact: Impact) -> list[str]:
        in_reset = [
            holder for holder in impact.holders if holder.gpu in impact.resets and not blockers.is_persistenced(holder)
        ]
        candidates = self.going_down(self._machine.settings.reset_stop_units) if in_reset else ()
        return [unit.name for unit in candidates if unit.cause is StopCause.LISTED and any(map(unit.excuses, in_reset))]

    def prepare(self, impact: Impact, found: Inspection) -> None:
        self.stop(found.stops)

    def remedies(self, jobs: Sequence[Holder]) -> Iterator[None]:
        """After a reset was refused as in use: remove one possible cause at each step, if the site allows it.

        These two are rarely in the way, and removing them has a price, so they are not removed beforehand.
        Without nvidia-persistenced, idle GPUs lose their power limits.
        """
        host, settings = self._machine.host, self._machine.settings
        if settings.unload_drm and holders.drm_may_hold(host) and not sysfs.module_users(host, DRM):
            self.journal.owe_module(DRM)
            self._machine.report(f"unloading {DRM}")
            self._tool("rmmod", DRM)
            yield
        is_listed = any(fnmatchcase(PERSISTENCED, pattern) for pattern in settings.reset_stop_units)
        stops = self.going_down([PERSISTENCED]) if is_listed else ()
        harmful = [
            unit
            for unit in stops
            if unit.cause is not StopCause.LISTED and (unit.transient or any(map(unit.ends, jobs)))
        ]
        if stops and not harmful:
            self.stop(stops)
            yield

    def give_back(self) -> None:
        errors = errors_of(self._load_modules) + errors_of(self._queue_starts)
        self.journal.save()
        if errors:
            kind = UnitsDown if all(isinstance(error, UnitsDown) for error in errors) else MigdError
            raise kind("\n".join(map(str, errors)))

    def start_owed(self) -> None:
        """With no run, since the next try of a change may be hours away. The caller holds the lock."""
        host, systemd, journal = self._machine.host, self._machine.systemd, self.journal
        # A bound service has to wait for the run that gives its name a slice again, and a restart for a whole layout.
        lacking = unitgraph.lacking_a_slice(systemd, journal.start, stored_names.published(host)) if systemd else []
        restart, journal.restart = journal.restart, []
        journal.start = [name for name in journal.start if name not in lacking]
        errors = errors_of(self._load_modules) + errors_of(self._queue_starts)
        journal.restart = restart
        journal.owe_units(lacking)
        for error in errors:
            log.warning(str(error))

    def owe_the_failed(self) -> None:
        """Before a change of the GPUs, which may well bring back what a unit failed for want of."""
        if failed := self._awaited().at(Stage.FAILED):
            self.journal.owe_units(failed)

    def up_before(self) -> list[str]:
        """Of the units that this run is about to start or restart."""
        return list(dict.fromkeys([*self._were_up, *self._up(self._with_dependents(self.journal.restart))]))

    def _up(self, names: Sequence[str]) -> list[str]:
        systemd = self._machine.systemd
        return [unit.name for unit in systemd.units(names) if unitwatch.is_up(systemd, unit)] if systemd else []

    def _with_dependents(self, names: Sequence[str]) -> list[str]:
        """systemd restarts those along with these."""
        return [unit.name for unit in self.going_down(names) if unit.cause is not StopCause.TRIGGER]

    def owe_again(self, names: Sequence[str]) -> None:
        """Those that were up before a trial. That they have failed in it says nothing of the layout that comes back."""
        if names and (systemd := self._machine.systemd):
            # One that runs needs a restart, if anything, which a start that is owed would take the place of.
            running = [unit.name for unit in systemd.units(names) if unit.state == "active"]
            self.journal.owe_units([name for name in names if name not in running])
            with stored_units.editing(self._machine.host) as record:
                record.units = {name: unit for name, unit in record.units.items() if name not in names}

    def let_go(self) -> None:
        """On a reload, of the units that were down before it and could not be started even now."""
        if stored_units.load(self._machine.host).at(Stage.REFUSED, Stage.FAILED):
            with stored_units.editing(self._machine.host) as record:
                for name in set(record.at(Stage.REFUSED, Stage.FAILED)) - {*self.refused, *self.started}:
                    del record.units[name]
                for name in set(record.at(Stage.FAILED)) & set(self.started):
                    record.units[name] = AwaitedUnit(Stage.STARTED, started=record.units[name].started)

    def confirm(self) -> None:
        """A unit that fails any later is a condition, for which no command waits."""
        systemd = self._machine.systemd
        if not systemd or not self.started:
            return
        deadline = time.monotonic() + self._machine.settings.unit_timeout
        self._await_jobs(systemd, deadline)
        process.pause(SETTLE)
        self._await_jobs(systemd, deadline)
        record = self._awaited()
        down = [unit.name for unit in self._still_ours(systemd) if unit.state != "active"]
        if failed := [name for name in record.at(Stage.FAILED) if name in down]:
            lines = [f"{record.units[name].describe(name)}; see `systemctl status {name}`" for name in failed]
            raise UnitsDown("\n".join(lines))

    def _awaited(self) -> AwaitedUnits:
        return unitwatch.refresh(self._machine.host, self._machine.systemd, self._machine.settings.unit_timeout)

    def _await_jobs(self, systemd: Systemd, deadline: float) -> None:
        def all_done() -> bool:
            return not any(unit.job for unit in self._still_ours(systemd))

        process.wait_until(all_done, deadline - time.monotonic(), POLL)

    def _still_ours(self, systemd: Systemd) -> list[Unit]:
        """The units that this run started, less any that the next run has stopped again and now answers for."""
        earlier = Journal(self._machine.host)
        units = systemd.units(self.started)
        later = Journal(self._machine.host)  # read on both sides, as that run may begin or end in between
        taken = {*earlier.start, *earlier.restart, *later.start, *later.restart}
        self.started = [unit.name for unit in units if unit.name not in taken]
        return [unit for unit in units if unit.name not in taken]

    def going_down(self, names: Sequence[str], keep_down: bool = False) -> tuple[Stop, ...]:
        systemd = self._machine.systemd
        return unitgraph.going_down(self._machine.host, systemd, names, keep_down) if systemd else ()

    def stop(self, stops: Sequence[Stop]) -> None:
        systemd, timeout = self._machine.systemd, self._machine.settings.unit_timeout
        if not systemd or not stops:
            return
        names = [unit.name for unit in stops]
        self.journal.targets = unitgraph.main_targets(systemd)
        self.journal.owe_units(names)
        self.stopped += names
        self._were_up += self._up(names)
        self._machine.report(f"stopping {', '.join(names)}")

        # Triggers go first, or a client of a socket would bring its service back.
        triggers = [unit.name for unit in stops if unit.cause is StopCause.TRIGGER]
        deadline = self._stop_deadline = time.monotonic() + timeout
        for group in (triggers, [name for name in names if name not in triggers]):
            for name in group:
                try:
                    systemd.stop(name)
                except CallRefused as error:
                    raise MigdError(f"cannot stop {name}: {error}") from None
            if left := _await_stops(systemd, group, deadline - time.monotonic()):
                raise MigdError(f"{', '.join(left)} did not stop within {timeout:g} s (MIGD_UNIT_TIMEOUT)")
            if back := [unit.name for unit in systemd.units(group) if unit.running or unit.job]:
                raise MigdError(f"{', '.join(back)} was started again at once, by hand or by another unit's Upholds=")

    def _load_modules(self) -> None:
        if DRM in self.journal.modules:
            self._tool("modprobe", DRM)
        self.journal.modules = []

    def _queue_starts(self) -> None:
        """If the bus is away, this raises with the units still in the journal, for the next run."""
        systemd, journal = self._machine.systemd, self.journal
        awaited, began = self._awaited(), time.monotonic()
        refused: dict[str, str] = {}
        put_off: dict[str, str] = {}
        owed = [*journal.start, *awaited.at(Stage.REFUSED)]
        targets = journal.targets if journal.start else awaited.targets
        # A start in a shutdown would hold that up, and the next boot starts what is enabled.
        if systemd and (owed or journal.restart) and systemd.system_state() != "stopping":
            to_start = self._to_start(systemd, owed, targets)
            running = [unit for unit in systemd.units(journal.restart) if unit.running and unit.job != "stop"]
            to_restart = [unit for unit in running if unit not in to_start]
            put_off = self._unsafe_to_restart(systemd, to_restart)
            for unit in (*to_start, *(unit for unit in to_restart if unit.name not in put_off)):
                try:
                    along = [] if unit in to_start else self._with_dependents([unit.name])
                    if unit not in to_start:
                        systemd.restart_if_running(unit.name)
                    coming = [other.name for other in to_start if other.name not in refused]
                    for needed in unitgraph.with_requirements(systemd, unit, coming) if unit in to_start else ():
                        systemd.start(needed.name)
                    self.started = list(dict.fromkeys([*self.started, unit.name, *along]))
                except CallRefused as error:
                    refused[unit.name] = str(error)
            if self.started:
                self._machine.report(f"starting {', '.join(self.started)}")
        if owed or self.started:
            self._note_starts(owed, refused, targets, began)
        # If /run has no room for that, the journal has the daemon take them over.
        recorded = stored_units.load(self._machine.host).units if self.started or refused else {}
        journal.start = [name for name in (*self.started, *refused) if name not in recorded]
        journal.restart = list(put_off)
        self.refused = [name for name in refused if name not in awaited.at(Stage.REFUSED)]
        lines = [f"{name} is not restarted yet: {why}" for name, why in put_off.items()]
        lines += [f"cannot start {name}: {refused[name]}; migd goes on trying" for name in self.refused]
        if lines:
            raise (MigdError if put_off else UnitsDown)("\n".join(lines))

    def _note_starts(self, owed: Sequence[str], refused: Mapping[str, str], targets: list[str], began: float) -> None:
        with stored_units.editing(self._machine.host) as record:
            earlier, record.targets = dict(record.units), targets
            record.units = {name: unit for name, unit in earlier.items() if name not in owed}
            for name, why in refused.items():
                since = earlier[name].since if name in earlier else None
                record.units[name] = AwaitedUnit(Stage.REFUSED, why, since or time.time())
            for name in self.started:
                # One that has failed counts as failed until it has stayed up for a while.
                has_failed = name in earlier and earlier[name].stage is Stage.FAILED
                entry = earlier[name] if has_failed else AwaitedUnit(Stage.STARTED)
                record.units[name] = replace(entry, started=began, restarted=0.0)

    def _to_start(self, systemd: Systemd, owed: Sequence[str], targets: Sequence[str]) -> list[Unit]:
        # A socket cannot be started while its service is still stopping, as after Ctrl-C.
        deadline = self._stop_deadline or time.monotonic() + self._machine.settings.unit_timeout
        with process.uninterrupted():
            if any(name.endswith(".socket") for name in owed):
                _await_stops(systemd, owed, deadline - time.monotonic())
        units = unitgraph.in_start_order(systemd, owed)
        isolated = not set(targets) <= set(unitgraph.main_targets(systemd))
        left = [unit for unit in units if isolated and not unitgraph.outlives_isolate(systemd, unit)]
        if left:
            log.info(f"systemd has gone to another target, so not starting {', '.join(unit.name for unit in left)}")
        return [unit for unit in units if unit not in left]

    def _unsafe_to_restart(self, systemd: Systemd, units: Sequence[Unit]) -> dict[str, str]:
        """With the reason. A restart may be owed long after the survey, so the jobs are read again."""
        if not units:
            return {}
        try:
            jobs = holders.jobs(self._machine.host, self._machine.observe())
        except MigdError as error:
            return {unit.name: str(error) for unit in units}
        finally:
            self._machine.driver.release()
        unsafe = {}
        for unit in units:
            bounced = self.going_down([unit.name])
            if ended := [job for job in jobs if any(stop.ends(job) for stop in bounced)]:
                unsafe[unit.name] = f"that would end a job; {ended[0].describe()}"
            elif rival := unitgraph.ended_by_restart(systemd, unit):
                unsafe[unit.name] = f"that would end {rival}, which conflicts with a unit that it wants"
        return unsafe

    def _tool(self, *argv: str) -> None:
        try:
            status, output = self._machine.host.run(list(argv), self._machine.settings.driver_timeout)
        except TimeoutError:
            status, output = 1, "it did not finish in time"
        if status:
            raise MigdError(f"`{' '.join(argv)}` failed: {output}")


def _await_stops(systemd: Systemd, names: Sequence[str], seconds: float) -> list[str]:
    """Gives those that have not stopped in that time."""

    def left() -> list[str]:
        return [unit.name for unit in systemd.units(names) if unit.job == "stop" or unit.state == "deactivating"]

    return [] if process.wait_until(lambda: not left(), seconds, POLL) else left()
