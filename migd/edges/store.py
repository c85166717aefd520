"""What migd remembers, as versioned JSON.

A record that cannot be read or written costs a warning, never the run.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from migd.edges import files, log
from migd.edges.host import Host
from migd.formats import checkpoint

VERSION = 1
STATE, RUNTIME = "/var/lib/migd", "/run/migd"


@dataclass
class Record:
    PATHS: ClassVar[tuple[str, ...]]  # the first that can be written is used


@dataclass
class LastGood(Record):
    """The selected layout as it last stood, with placements in creation order."""

    PATHS = (f"{STATE}/last-good.json",)
    label: str = ""
    from_file: bool = False  # as opposed to built in
    file: str = ""  # the one that defined it
    mode_only: bool = False
    selected: bool = False  # false once the selection was removed on purpose
    devices: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Cards(Record):
    """The cards that were here at the last good layout, with any that have left since and are not yet written off."""

    PATHS = (f"{STATE}/cards.json",)
    uuids: dict[str, str] = field(default_factory=dict)  # by PCI address


@dataclass
class Journal(Record):
    """What a run in progress owes: GPUs as they were before, units to start and modules to load."""

    PATHS = (f"{STATE}/journal.json", f"{RUNTIME}/journal.json")
    devices: list[dict[str, Any]] = field(default_factory=list)
    start: list[str] = field(default_factory=list)
    restart: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    untold: list[str] = field(default_factory=list)  # indexes of GPUs whose change no post-apply hook has heard of
    process: str = ""  # the run that wrote this


@dataclass
class Drained(Record):
    PATHS = (f"{STATE}/drained.json", f"{RUNTIME}/drained.json")
    drained: bool = False
    process: str = ""  # the one waiter that the first release recorded; only read
    waiters: list[str] = field(default_factory=list)  # the processes that need the drain to stay
    # Whoever ends the drain undrains through these, even if it has other settings or hooks itself.
    shipped: list[str] = field(default_factory=list)
    hooks_files: list[str] = field(default_factory=list)


@dataclass
class Unready(Record):
    """Why a scheduler has not taken the node back. It outlasts each run that asks again, so no status flickers."""

    PATHS = (f"{RUNTIME}/unready.json",)
    reason: str = ""


@dataclass
class RebootGuard(Record):
    PATHS = (f"{STATE}/reboot-guard.json",)
    tried: list[str] = field(default_factory=list)


@dataclass
class Roll(Record):
    """A `switch --rolling` that has GPUs left to change. The daemon finishes it, whatever MIGD_ROLLING says."""

    PATHS = (f"{STATE}/roll.json", f"{RUNTIME}/roll.json")
    fingerprint: str = ""  # of the selection that it saved
    user: str = ""


@dataclass
class Applied(Record):
    """What runs have done to the GPUs. A field that holds a load of the driver counts only during that load."""

    PATHS = (f"{RUNTIME}/applied.json",)
    driver: str = ""  # the load in which a run last reached its goal
    begun: str = ""  # the load in which a usable layout was last taken up, however that ended
    mode_pending: str = ""  # the load in which a run left a mode waiting for a reboot
    manual: str = ""  # what was applied by hand, while it stands
    selection: str = ""  # the fingerprint of the selection at that time


@dataclass
class Switched(Record):
    """The last switch that was saved, for those that still wait. Times are on the monotonic clock."""

    PATHS = (f"{RUNTIME}/switched.json",)
    label: str = ""
    began: float = 0.0
    ended: float = 0.0


@dataclass
class Verdict(Record):
    """How the selection stood after the last look."""

    PATHS = (f"{RUNTIME}/status.json",)
    state: str = ""
    reason: str = ""
    label: str = ""
    source: str = ""
    fingerprint: str = ""
    in_place: bool = False
    holders: list[dict[str, Any]] = field(default_factory=list)
    time: float = 0.0
    process: str = ""
    only_absence: bool = False  # nothing is wrong but a card that has left, which every look finds out anew
    crashed: bool = False  # the daemon's pass died, so there is no fingerprint


@dataclass
class Seen(Record):
    """The GPUs as last observed, for `status` without root and for the consumers."""

    PATHS = (f"{RUNTIME}/gpus.json",)
    gpus: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Tally(Record):
    PATHS = (f"{RUNTIME}/tally.json",)
    failures: int = 0
    last_apply: float = 0.0
    last_seconds: float = 0.0


@dataclass
class Progress(Record):
    """Exists while a run holds the lock. One whose process is gone marks a crash."""

    PATHS = (f"{RUNTIME}/progress.json",)
    process: str = ""
    step: str = ""


@dataclass
class DaemonInfo(Record):
    PATHS = (f"{RUNTIME}/daemon.json",)
    process: str = ""
    environment: dict[str, str] = field(default_factory=dict)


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
