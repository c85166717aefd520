"""How records are stored: as versioned JSON.

A record that cannot be read or written costs a warning, never the run.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from migd.formats import checkpoint
from migd.system import files, log
from migd.system.host import Host

VERSION = 1
STATE, RUNTIME = "/var/lib/migd", "/run/migd"


@dataclass
class Record:
    PATHS: ClassVar[tuple[str, ...]]  # the first that can be written is used


R = TypeVar("R", bound=Record)


def load(host: Host, kind: type[R]) -> R:
    """The stored record, or an empty one."""
    for path in map(host.path, reversed(kind.PATHS)):
        try:
            data = json.loads(files.content(path))
            if not _is_newer(path, data):
                return _checked(kind, data)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            log.warning(f"cannot read {path}: {error.strerror}")
        except (ValueError, RecursionError) as error:
            log.warning(f"ignoring {path}, which is damaged: {error}")
    return kind()


def save(host: Host, record: Record) -> bool:
    """Store a record in the first place that takes it, or remove it if it is empty. Says whether that worked."""
    data = json.dumps({"version": VERSION} | vars(record)).encode()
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


def _checked(kind: type[R], data: Any) -> R:
    if not isinstance(data, dict) or data.get("version") != VERSION:
        raise ValueError("it has no known version")
    record = kind()
    for name, default in dict(vars(record)).items():
        value = data.get(name, default)
        if type(value) is not type(default):
            raise ValueError(f"'{name}' is of the wrong type")
        inner = dict if name in ("devices", "holders", "gpus") else str
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if not all(isinstance(item, inner) for item in items):
            raise ValueError(f"'{name}' holds something of the wrong type")
        if name == "devices":
            checkpoint.load(value)
        setattr(record, name, value)
    return record
