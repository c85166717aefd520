"""systemd units, and the one kernel module, that have to be out of the way during a change."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from migd.consumers import unitgraph
from migd.consumers.protocol import Consumer
from migd.core import blockers
from migd.core.blockers import Impact, Inspection, Stop, StopCause
from migd.core.errors import MigdError, UnitsDown, errors_of
from migd.core.model import Holder
from migd.core.settings import PERSISTENCED
from migd.gpu import holders
from migd.gpu.holders import DRM
from migd.gpu.machine import Machine
from migd.state.journal import Journal
from migd.system import process, sysfs
from migd.system.bus import Refused
from migd.system.systemd import Systemd, Unit

POLL = 0.05
SETTLE = 0.3  # a service that dies at once is `active` for a moment


class Units(Consumer):
    name = "units"

    def __init__(self, machine: Machine, journal: Journal) -> None:
        self._machine, self.journal = machine, journal
        self.stopped: list[str] = []
        self._starting: list[str] = []

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        """It comes last, since the other consumers may ask for units too."""
        settings = self._machine.settings
        if not self._machine.systemd:
            return replace(found, stop_units=(), restart_units=())
        restart = (*settings.restart_units, *found.restart_units)
        found = replace(found, restart_units=restart, bounced=self.going_down(restart))
        if impact.second_look:
            return found
        stops = self.going_down([*settings.stop_units, *self._holding_a_reset(impact), *found.stop_units])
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
        stops = self.going_down([PERSISTENCED]) if PERSISTENCED in settings.reset_stop_units else ()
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
            raise MigdError("\n".join(map(str, errors)))

    def confirm(self) -> None:
        systemd = self._machine.systemd
        if not systemd or not self._starting:
            return
        deadline = time.monotonic() + self._machine.settings.unit_timeout
        self._await_jobs(systemd, deadline)
        process.pause(SETTLE)
        self._await_jobs(systemd, deadline)
        if down := [unit.name for unit in self._still_ours(systemd) if not _came_up(systemd, unit)]:
            raise UnitsDown(f"{', '.join(down)} did not start again; see `systemctl status`")

    def _await_jobs(self, systemd: Systemd, deadline: float) -> None:
        def all_done() -> bool:
            return not any(unit.job for unit in self._still_ours(systemd))

        process.wait_until(all_done, deadline - time.monotonic(), POLL)

    def _still_ours(self, systemd: Systemd) -> list[Unit]:
        """The units that this run started, less any that the next run has stopped again and now answers for."""
        earlier = Journal(self._machine.host)
        units = systemd.units(self._starting)
        later = Journal(self._machine.host)  # read on both sides, as that run may begin or end in between
        taken = {*earlier.start, *earlier.restart, *later.start, *later.restart}
        self._starting = [unit.name for unit in units if unit.name not in taken]
        return [unit for unit in units if unit.name not in taken]

    def going_down(self, names: Sequence[str]) -> tuple[Stop, ...]:
        systemd = self._machine.systemd
        return unitgraph.going_down(self._machine.host, systemd, names) if systemd else ()

    def stop(self, stops: Sequence[Stop]) -> None:
        systemd, timeout = self._machine.systemd, self._machine.settings.unit_timeout
        if not systemd or not stops:
            return
        names = [unit.name for unit in stops]
        self.journal.owe_units(names)
        self.stopped += names
        self._machine.report(f"stopping {', '.join(names)}")

        # Triggers go first, or a client of a socket would bring its service back.
        triggers = [unit.name for unit in stops if unit.cause is StopCause.TRIGGER]
        deadline = time.monotonic() + timeout
        for group in (triggers, [name for name in names if name not in triggers]):
            for name in group:
                try:
                    systemd.stop(name)
                except Refused as error:
                    raise MigdError(f"cannot stop {name}: {error}") from None
            if left := _await_stops(systemd, group, deadline - time.monotonic()):
                raise MigdError(f"{', '.join(left)} did not stop within {timeout:g} s (MIGD_UNIT_TIMEOUT)")

    def _load_modules(self) -> None:
        if DRM in self.journal.modules:
            self._tool("modprobe", DRM)
        self.journal.modules = []

    def _queue_starts(self) -> None:
        """If the bus is away, this raises with the units still in the journal, for the next run."""
        systemd, journal, refusals = self._machine.systemd, self.journal, []
        put_off: dict[str, str] = {}
        if systemd and (journal.start or journal.restart):
            to_start = unitgraph.in_start_order(systemd, journal.start)
            to_restart = [unit for unit in systemd.units(journal.restart) if unit.running and unit not in to_start]
            put_off = self._unsafe_to_restart(to_restart)
            refusals += [f"{name} is not restarted yet: {why}" for name, why in put_off.items()]
            for unit in (*to_start, *(unit for unit in to_restart if unit.name not in put_off)):
                try:
                    if unit in to_start:
                        systemd.start(unit.name, alone=unitgraph.can_start_alone(systemd, unit, journal.start))
                    else:
                        systemd.restart_if_running(unit.name)
                    self._starting.append(unit.name)
                except Refused as error:
                    refusals.append(f"cannot start {unit.name}: {error}")
            if self._starting:
                self._machine.report(f"starting {', '.join(self._starting)}")
        journal.start, journal.restart = [], list(put_off)
        if refusals:
            raise MigdError("\n".join(refusals))

    def _unsafe_to_restart(self, units: Sequence[Unit]) -> dict[str, str]:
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
        return [unit.name for unit in systemd.units(names) if not _is_down(unit)]

    return [] if process.wait_until(lambda: not left(), seconds, POLL) else left()


def _is_down(unit: Unit) -> bool:
    return not unit.job and unit.state in ("inactive", "failed")


def _came_up(systemd: Systemd, unit: Unit) -> bool:
    if unit.state == "active":
        return True
    ended = unit.name.endswith(".service") and unit.state == "inactive" and not unit.job
    return ended and systemd.get(unit, "Type", "Service") == "oneshot"
