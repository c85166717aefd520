"""How records are stored: as versioned JSON.

A record that cannot be read or written costs a warning, never the run.
"""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

from migd.core.saved import Saved
from migd.formats import checkpoint
from migd.system import files, log
from migd.system.host import Host

VERSION = 1
STATE, RUNTIME = "/var/lib/migd", "/run/migd"


class Record:
    """The base of a dataclass whose fields all have defaults. A record with only those has no file."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    PATHS: ClassVar[tuple[str, ...]]  # the first that can be written is used
    IS_REMEMBERED: ClassVar[bool] = False  # the same bytes give the same object, which is not checked anew


class RunRecord(Record):
    """A frozen one that nobody else writes while a run holds the lock, so the run reads it once."""


R = TypeVar("R", bound=Record)
T = TypeVar("T")

_kept: dict[type[Record], Record] | None = None
_remembered: dict[type[Record], tuple[bytes, Record]] = {}


class Refused(NamedTuple):
    """A record for which /run had no room. It holds for as long as nobody else has written that file."""

    record: Record
    stamps: tuple[files.Stamp | None, ...]


refused: dict[type[Record], Refused] | None = None  # only the daemon and its passes live to write them again


def _stamps(host: Host, kind: type[Record]) -> tuple[files.Stamp | None, ...]:
    return tuple(files.stamp(host.path(path)) for path in kind.PATHS)


def _still_refused(host: Host, kind: type[Record]) -> Record | None:
    if not refused or kind not in refused:
        return None
    if refused[kind].stamps != _stamps(host, kind):
        del refused[kind]
        return None
    return refused[kind].record


def write_refused(host: Host) -> None:
    """The caller holds the run's lock."""
    for kind in list(refused or ()):
        if record := _still_refused(host, kind):
            save(host, record)


@contextmanager
def under_the_lock() -> Iterator[None]:
    global _kept
    _kept = {}
    try:
        yield
    finally:
        _kept = None


def load(host: Host, kind: type[R]) -> R:
    """The stored record, or an empty one."""
    if _kept is None or not issubclass(kind, RunRecord):
        return _read(host, kind)
    if kind not in _kept:
        _kept[kind] = _read(host, kind)
    return cast(R, _kept[kind])


def _read(host: Host, kind: type[R]) -> R:
    if unsaved := _still_refused(host, kind):
        return cast(R, copy.deepcopy(unsaved))
    for path in map(host.path, reversed(kind.PATHS)):
        try:
            os.lstat(path)  # most records are absent, and opening one safely takes a call for each folder
            content = files.content(path)
            last_content, last_record = _remembered.get(kind, (None, None))
            if content == last_content:
                return cast(R, last_record)
            data = json.loads(content)
            if not _is_newer(path, data):
                record = checked(kind, data)
                if kind.IS_REMEMBERED:
                    _remembered[kind] = content, record
                return record
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            log.warning(f"cannot read {path}: {error.strerror}")
        except (ValueError, RecursionError) as error:
            log.warning(f"ignoring {path}, which is damaged: {error}")
    return kind()


def checked(kind: type[T], data: Any) -> T:
    """Raises ValueError unless the data has this version and this dataclass's types."""
    import dacite

    if not isinstance(data, dict) or data.get("version") != VERSION:
        raise ValueError("it has no known version")
    try:
        return dacite.from_dict(kind, data, dacite.Config(type_hooks={Saved: checkpoint.load}, cast=[Enum]))
    except (dacite.DaciteError, TypeError) as error:
        raise ValueError(str(error)[:200]) from None


def encoded(record: Any) -> bytes:
    """The reverse of `checked`."""
    data: dict[str, Any] = {"version": VERSION}
    for field in fields(record):
        value = getattr(record, field.name)
        data[field.name] = checkpoint.dump(value) if field.type == Saved else value
    return json.dumps(data, default=lambda inner: inner.value if isinstance(inner, Enum) else vars(inner)).encode()


def save(host: Host, record: Record) -> bool:
    """Store a record in the first place that takes it, or remove it if it is empty. Says whether that worked."""
    # An empty one may stand for a damaged file, which has to go.
    if _kept is not None and _kept.get(type(record)) == record != type(record)():
        return True
    saved = _write(host, record)
    if refused is not None and record.PATHS[-1].startswith(RUNTIME):
        refused.pop(type(record), None)
        if not saved:
            refused[type(record)] = Refused(record, _stamps(host, type(record)))
            (_kept or {}).pop(type(record), None)
    if _kept is not None and saved and isinstance(record, RunRecord):
        _kept[type(record)] = record
    return saved


def _write(host: Host, record: Record) -> bool:
    data = encoded(record)
    wanted = None if record == type(record)() else data
    saved = False
    for name in record.PATHS:
        path = host.path(name)
        try:
            old = files.content(path) if path.exists() else None
            with suppress(ValueError, RecursionError):
                if old and _is_newer(path, json.loads(old)):
                    continue
            if wanted is None and old is not None:
                files.remove(path, durable=name.startswith(STATE))
            elif wanted is not None and wanted != old:
                files.write(path, wanted, durable=name.startswith(STATE))
        except OSError as error:
            log.warning(f"cannot write {path}: {error.strerror}")
            # A stale file may stay behind here. `load` prefers the later place, so even an empty record goes there.
            wanted = data
        else:
            saved, wanted = True, None
    return saved


def _is_newer(path: Path, data: Any) -> bool:
    version = data.get("version") if isinstance(data, dict) else None
    if newer := isinstance(version, int) and version > VERSION:
        log.warning(f"{path} is from a newer migd (format {version}); it is neither used nor changed")
    return newer
