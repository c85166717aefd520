"""The records of how the node stands, which run/record.py writes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from migd.core.saved import Saved
from migd.formats import checkpoint
from migd.state import store
from migd.state.store import RUNTIME, STATE, Record
from migd.system import process, sysfs
from migd.system.host import Host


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
class StoredVerdict(Record):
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


def running_daemon(host: Host) -> DaemonInfo | None:
    """The running daemon, if there is one."""
    stored = store.load(host, DaemonInfo)
    return stored if process.alive(stored.process) else None


def daemon_environment(host: Host) -> Mapping[str, str] | None:
    running = running_daemon(host)
    return running.environment if running else None


def step_in_progress(host: Host) -> str:
    progress = store.load(host, Progress)
    return progress.step if process.alive(progress.process) else ""


def load_last_good(host: Host) -> LastGood:
    return store.load(host, LastGood)


def load_last_placements(host: Host) -> Saved:
    return checkpoint.load(load_last_good(host).devices)


def last_switch(host: Host) -> Switched:
    return store.load(host, Switched)


def open_roll(host: Host, fingerprint: str) -> Roll | None:
    """The rolling switch to this selection, while it is unfinished."""
    stored = store.load(host, Roll)
    return stored if fingerprint and stored.fingerprint == fingerprint else None


def is_same_driver(host: Host) -> bool:
    """Whether the driver has stayed loaded since a run last reached its goal."""
    return _is_this_load(host, store.load(host, Applied).driver)


def has_begun(host: Host) -> bool:
    """Whether any run has taken up a usable layout since the driver was loaded."""
    applied = store.load(host, Applied)
    return _is_this_load(host, applied.begun) or _is_this_load(host, applied.driver)


def is_mode_pending(host: Host) -> bool:
    return _is_this_load(host, store.load(host, Applied).mode_pending)


def manual_layout(host: Host, fingerprint: str) -> str:
    """What was applied by hand and still outranks the selection. A broken edit, with no fingerprint, ends nothing."""
    applied = store.load(host, Applied)
    same_selection = fingerprint in (applied.selection, "")
    return applied.manual if same_selection and _is_this_load(host, applied.driver) else ""


def _is_this_load(host: Host, stored: str) -> bool:
    return stored == present_driver_load(host)


def present_driver_load(host: Host) -> str:
    """Differs after every load of the driver. A container may hide the module, but this is never empty."""
    return sysfs.driver_identity(host) or "unseen"
