"""Where migd keeps the slices' names: its own records, and the files that services read."""

from collections.abc import Iterable, Mapping
from dataclasses import field

from migd.core.errors import MigdError
from migd.core.frozen import frozen
from migd.core.slices import NamedSlices, SlicePosition, name_fault
from migd.state import store
from migd.system import files
from migd.system.host import Host

FOLDER = f"{store.RUNTIME}/names"


@frozen
class StoredName:
    name: str
    gpu: str
    profile: str
    start: int
    compute_start: int
    uuid: str

    def __post_init__(self) -> None:
        if fault := name_fault(self.name):  # it becomes a path and a unit
            raise ValueError(fault)

    @property
    def position(self) -> SlicePosition:
        return SlicePosition(self.gpu, self.profile, self.start, self.compute_start)


@frozen
class _StoredNames(store.RunRecord):
    gpus: list[StoredName] = field(default_factory=list)


@frozen
class CurrentNames(_StoredNames):
    """The names of this boot. One whose slice is missing stays here with no UUID, in case the slice comes back."""

    PATHS = (f"{store.RUNTIME}/names.json",)


@frozen
class LastGoodNames(_StoredNames):
    """The names that go with the last good layout."""

    PATHS = (f"{store.STATE}/last-good-names.json",)


def named_slices(host: Host, kind: type[_StoredNames]) -> dict[str, SlicePosition]:
    return {row.name: row.position for row in store.load(host, kind).gpus}


def uuids(host: Host) -> dict[str, str]:
    """The UUID of each name that has a slice, as the last run left it."""
    return {row.name: row.uuid for row in store.load(host, CurrentNames).gpus if row.uuid}


def by_slice(host: Host) -> dict[tuple[SlicePosition, str], str]:
    """Each name by its position and UUID. It takes both, since a driver may give an old UUID to a new slice."""
    return {(row.position, row.uuid): row.name for row in store.load(host, CurrentNames).gpus}


def save(host: Host, kind: type[_StoredNames], named: NamedSlices, uuid_of: Mapping[str, str]) -> None:
    store.save(host, kind(as_rows(named, uuid_of)))


def as_rows(named: NamedSlices, uuid_of: Mapping[str, str]) -> list[StoredName]:
    return [StoredName(name, *position, uuid_of.get(name, "")) for name, position in sorted(named.items())]


def published(host: Host) -> list[str]:
    return [path.stem for path in host.path(FOLDER).glob("*.env")]


def publish_blanks(host: Host, names: Iterable[str]) -> None:
    """Give each of these names that has no file one that offers no device, until the next `publish`."""
    try:
        for name in set(names) - set(published(host)):
            files.write(host.path(FOLDER) / f"{name}.env", b"CUDA_VISIBLE_DEVICES=\n", durable=False)
    except OSError as error:
        raise MigdError(f"cannot write the names in {host.path(FOLDER)}: {error.strerror}") from None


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
