"""The environment that systemd gives a service, whether or not that runs."""

import shlex
from contextlib import suppress
from typing import NamedTuple

from migd.system import files
from migd.system.host import Host
from migd.system.systemd import Systemd, Unit


class Variable(NamedTuple):
    value: str
    place: str  # where somebody would go to remove it


def variables(host: Host, systemd: Systemd, unit: Unit) -> dict[str, Variable]:
    """In systemd's own order of rank: the manager's, then Environment=, then EnvironmentFile=."""
    found = _assigned(systemd.manager_environment(), "systemd's own environment (`systemctl show-environment`)")
    paths = [systemd.get(unit, "FragmentPath"), *systemd.get(unit, "DropInPaths")]
    texts = {path: files.text_if_any(host.path(path)) for path in paths if path}
    for name, variable in _assigned(systemd.get(unit, "Environment", "Service"), unit.name).items():
        places = [path for path, text in texts.items() if f"{name}=" in text]
        found[name] = variable._replace(place=places[-1]) if places else variable
    for path, _ in systemd.get(unit, "EnvironmentFiles", "Service"):
        for line in files.text_if_any(host.path(path)).split("\n"):
            name, equals, value = line.partition("=")
            with suppress(ValueError):  # quotes that do not pair up
                if equals and name.strip().isidentifier():
                    found[name.strip()] = Variable(" ".join(shlex.split(value)), path)
    return found


def _assigned(assignments: list[str], place: str) -> dict[str, Variable]:
    pairs = (assignment.partition("=") for assignment in assignments)
    return {name: Variable(value, place) for name, _, value in pairs}
