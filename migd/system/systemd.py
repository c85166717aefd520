"""systemd: units over the system bus, and notifications. The one importer of sdnotify.

Jobs are polled, not awaited through signals. That cannot miss a job that ends early, and it survives a
restart of the bus.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from migd.core.errors import printable
from migd.core.settings import is_pattern
from migd.system.bus import Bus, CallRefused
from migd.system.host import Host

DAEMON = "migd.service"
MIG_MANAGER = "nvidia-mig-manager.service"
UNIT_FOLDERS = ("/lib/systemd/system", "/usr/lib/systemd/system", "/etc/systemd/system")  # in rising rank

_OWN_UNITS = ("migd.", "migd-")
_NEWER_RELATIONS = ("PropagatesStopTo", "UpheldBy")  # from systemd 249 on
_SYSTEMD = "org.freedesktop.systemd1"
_MANAGER = _SYSTEMD, "/org/freedesktop/systemd1", f"{_SYSTEMD}.Manager"
_LOGIND = "org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"


class Unit(NamedTuple):
    name: str  # its own, whichever alias was asked for
    load: str
    state: str
    path: str
    job: str  # the kind of job that is queued, if any
    substate: str = ""

    @property
    def running(self) -> bool:
        return self.state in ("active", "activating", "reloading", "refreshing")


def mig_manager_enabled(host: Host) -> bool:
    """Read from the links that `systemctl enable` makes, so that it needs no bus."""
    folder = host.path("/etc/systemd/system")
    masked = os.path.realpath(folder / MIG_MANAGER) == os.devnull
    return not masked and any(os.path.lexists(wants / MIG_MANAGER) for wants in folder.glob("*.wants"))


def _units(rows: Iterable[Any]) -> list[Unit]:
    return list({row[0]: Unit(row[0], row[2], row[3], row[6], row[8], row[4]) for row in rows}.values())


class Systemd:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    def units(self, names: Iterable[str]) -> list[Unit]:
        asked = list(dict.fromkeys(names))
        rows = self._bus.call(*_MANAGER, "ListUnitsByNames", "as", asked) if asked else []
        return _units(rows)

    def matching(self, pattern: str) -> list[Unit]:
        """Only of those that systemd has loaded."""
        return _units(self._bus.call(*_MANAGER, "ListUnitsByPatterns", "asas", [], [pattern]))

    def expand(self, names: Iterable[str]) -> list[str]:
        """With the loaded units that a pattern matches in its place, as systemctl has it, but none of migd's own."""
        found: list[str] = []
        for name in names:
            matches = sorted(unit.name for unit in self.matching(name)) if is_pattern(name) else [name]
            found += [match for match in matches if match == name or not match.startswith(_OWN_UNITS)]
        return found

    def get(self, unit: Unit, name: str, interface: str = "Unit") -> Any:
        return self._property(unit.path, f"{_SYSTEMD}.{interface}", name)

    def related(self, unit: Unit, *relations: str) -> list[Unit]:
        """The units that these properties, such as RequiredBy, name."""
        names: list[str] = []
        for relation in relations:
            try:
                names += self.get(unit, relation)
            except CallRefused:
                if relation not in _NEWER_RELATIONS:
                    raise
        return self.units(names)

    def system_state(self) -> str:
        return str(self._property(_MANAGER[1], _MANAGER[2], "SystemState"))

    def manager_environment(self) -> list[str]:
        return list(self._property(_MANAGER[1], _MANAGER[2], "Environment"))

    def stop(self, name: str) -> None:
        self._bus.call(*_MANAGER, "StopUnit", "ss", name, "replace")

    def stop_alone(self, name: str) -> None:
        """The units that require it run on."""
        self._bus.call(*_MANAGER, "StopUnit", "ss", name, "ignore-dependencies")

    def start(self, name: str) -> None:
        """Queue a start. Waiting for it here would deadlock with a unit that is ordered after migd.

        It is of this unit alone, though ordering still holds. An ordinary start would bring up all that the unit
        wants, cancel the stops of those, and end whatever conflicts with any of them.
        """
        self._queue("StartUnit", name, "ignore-requirements")

    def start_with_its_wants(self, name: str) -> None:
        """Queue an ordinary start. systemd refuses it if that would cancel a job that is queued already."""
        self._queue("StartUnit", name, "fail")

    def restart(self, name: str) -> None:
        self._queue("RestartUnit", name, "fail")

    def restart_if_running(self, name: str) -> None:
        self._queue("TryRestartUnit", name, "fail")

    def reboot(self) -> None:
        self._bus.call(*_LOGIND, "Reboot", "b", False)

    def close(self) -> None:
        self._bus.close()

    def _queue(self, member: str, name: str, mode: str) -> None:
        with suppress(CallRefused):
            self._bus.call(*_MANAGER, "ResetFailedUnit", "s", name)  # also clears the start limit
        self._bus.call(*_MANAGER, member, "ss", name, mode)

    def _property(self, path: str, interface: str, name: str) -> Any:
        return self._bus.call(_SYSTEMD, path, "org.freedesktop.DBus.Properties", "Get", "ss", interface, name)


def tell_journal(host: Host, text: str) -> None:
    """For a command, whose own output goes to a terminal. `journalctl -u migd` shows it too."""
    import socket

    fields = {"MESSAGE": printable(text), "PRIORITY": 5, "SYSLOG_IDENTIFIER": "migd", "OBJECT_SYSTEMD_UNIT": DAEMON}
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as journal:
        entry = "".join(f"{name}={value}\n" for name, value in fields.items())
        journal.sendto(entry.encode(errors="replace"), str(host.path("/run/systemd/journal/socket")))


class Notifier:
    def __init__(self) -> None:
        import sdnotify

        self._notifier = sdnotify.SystemdNotifier()
        if socket := self._notifier.socket:
            socket.settimeout(5)

    def send(self, **fields: object) -> None:
        # A newline would start a field of its own, and sdnotify drops a whole message that is not Latin-1.
        lines = (f"{key}={' '.join(str(value).split())}"[:900] for key, value in fields.items())
        safe = ("".join(char if " " <= char <= "~" else ascii(char)[1:-1] for char in line) for line in lines)
        self._notifier.notify("\n".join(line[:1000] for line in safe))
