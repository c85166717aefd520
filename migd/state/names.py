"""Where migd keeps the slices' names: its own records, and the files that services read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from migd.core.errors import MigdError
from migd.core.slices import NamedSlices, Spot, name_fault
from migd.state import store
from migd.system import files, log
from migd.system.host import Host

FOLDER = f"{store.RUNTIME}/names"


@dataclass
class _StoredNames(store.Record):
    gpus: list[dict[str, Any]] = field(default_factory=list)  # one for each name, with its card and its spot


@dataclass
class CurrentNames(_StoredNames):
    """The names of this boot. One whose slice is missing stays here with no UUID, in case the slice comes back."""

    PATHS = (f"{store.RUNTIME}/names.json",)


@dataclass
class LastGoodNames(_StoredNames):
    """The names that go with the last good layout."""

    PATHS = (f"{store.STATE}/last-good-names.json",)


@dataclass
class Parked(store.Record):
    """Units that migd stopped, and that wait for a name to come back."""

    PATHS = (f"{store.RUNTIME}/parked.json",)
    units: list[str] = field(default_factory=list)


def named_slices(host: Host, kind: type[_StoredNames]) -> dict[str, Spot]:
    return {name: spot for name, spot, _ in _load(host, kind)}


def uuids(host: Host) -> dict[str, str]:
    """The UUID of each name that has a slice, as the last run left it."""
    return {name: uuid for name, _, uuid in _load(host, CurrentNames) if uuid}


def by_slice(host: Host) -> dict[tuple[Spot, str], str]:
    """Each name by its spot and UUID. It takes both, since a driver may give an old UUID to a new slice."""
    return {(spot, uuid): name for name, spot, uuid in _load(host, CurrentNames)}


def save(host: Host, kind: type[_StoredNames], named: NamedSlices, uuid_of: Mapping[str, str]) -> None:
    rows = [{"name": name, **spot._asdict(), "uuid": uuid_of.get(name, "")} for name, spot in sorted(named.items())]
    store.save(host, kind(rows))


def _load(host: Host, kind: type[_StoredNames]) -> list[tuple[str, Spot, str]]:
    found = []
    for row in store.load(host, kind).gpus:
        values: list[Any] = [row.get(key) for key in ("name", "uuid", *Spot._fields)]
        # The name becomes a path and a unit, so it is checked here too.
        if list(map(type, values)) == [str, str, str, str, int, int] and not name_fault(values[0]):
            found.append((values[0], Spot(*values[2:]), values[1]))
        else:
            log.warning(f"ignoring a damaged name in {host.path(kind.PATHS[0])}")
    return found


def publish(host: Host, uuid_of: Mapping[str, str]) -> None:
    """Leave exactly one environment file for each of these names."""
    folder = host.path(FOLDER)
    try:
        for path in folder.glob("*.env"):
            if path.stem not in uuid_of:
                files.remove(path)
        for name, uuid in uuid_of.items():
            files.update(folder / f"{name}.env", f"CUDA_VISIBLE_DEVICES={uuid}\n".encode(), durable=False)
    except OSError as error:
        raise MigdError(f"cannot write the names in {folder}: {error.strerror}") from None
