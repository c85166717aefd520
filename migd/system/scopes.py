"""systemd's scopes and slices, as the pool makes, reads and signals them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from migd.core.errors import printable
from migd.system.bus import Bus, variant
from migd.system.host import Host

_SYSTEMD = "org.freedesktop.systemd1"
_MANAGER = _SYSTEMD, "/org/freedesktop/systemd1", f"{_SYSTEMD}.Manager"
_PROPERTIES = "org.freedesktop.DBus.Properties"


class Property(NamedTuple):
    signature: str
    value: Any


Properties = Mapping[str, Property]


class Scopes:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    def get(self, unit: str, name: str) -> Any:
        """One of the properties that every kind of unit has."""
        return self._bus.call(_SYSTEMD, _path(unit), _PROPERTIES, "Get", "ss", f"{_SYSTEMD}.Unit", name)

    def settings(self, unit: str) -> dict[str, Property]:
        """All the properties of its own kind. Which there are depends on systemd's version."""
        interface = f"{_SYSTEMD}.{unit.rpartition('.')[2].title()}"
        found = self._bus.call(_SYSTEMD, _path(unit), _PROPERTIES, "GetAll", "s", interface)
        return {name: Property(wrapped.signature, wrapped.value) for name, wrapped in found.items()}

    def start(self, name: str, properties: Properties, with_units: Mapping[str, Properties]) -> None:
        """This only queues the start. The other units are made in the same step, so none is seen half made."""
        others = [[other, _pairs(*its.items())] for other, its in with_units.items()]
        signature = "ssa(sv)a(sa(sv))"
        self._bus.call(*_MANAGER, "StartTransientUnit", signature, name, "fail", _pairs(*properties.items()), others)

    def change(self, unit: str, properties: Properties) -> None:
        """A list would be added to the present one, unless an empty one came first."""
        emptied = [(name, new._replace(value=[])) for name, new in properties.items() if isinstance(new.value, list)]
        self._bus.call(*_MANAGER, "SetUnitProperties", "sba(sv)", unit, True, _pairs(*emptied, *properties.items()))

    def signal(self, unit: str, number: int) -> None:
        self._bus.call(*_MANAGER, "KillUnit", "ssi", unit, "all", int(number))

    def close(self) -> None:
        self._bus.close()


def _pairs(*properties: tuple[str, Property]) -> list[list[object]]:
    return [[name, variant(*value)] for name, value in properties]


def _path(unit: str) -> str:
    escaped = re.sub(r"^[0-9]|[^A-Za-z0-9]", lambda found: f"_{ord(found[0]):02x}", unit)
    return f"{_MANAGER[1]}/unit/{escaped}"


def tell_log_of(host: Host, service: str, text: str) -> None:
    """`journalctl -u` shows what root says about a unit among that unit's own lines."""
    import socket

    fields = {"MESSAGE": text, "PRIORITY": "5", "SYSLOG_IDENTIFIER": "migd", "OBJECT_SYSTEMD_UNIT": service}
    entry = "".join(f"{name}={printable(value)}\n" for name, value in fields.items()).encode(errors="replace")
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as journal:
        journal.sendto(entry, str(host.path("/run/systemd/journal/socket")))
