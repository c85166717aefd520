"""The records of how the node stands, which run/record.py writes."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from migd.core.errors import Trouble
from migd.core.frozen import frozen
from migd.core.saved import Saved
from migd.core.seen import SeenGpu, SeenHolder
from migd.state import store
from migd.state.store import RUNTIME, STATE, Record, RunRecord
from migd.system import process, sysfs
from migd.system.host import Host

if TYPE_CHECKING:  # `migd run` reads these records, and has no time for the planner's imports
    from migd.core.labels import Layout


@frozen
class LastGood(RunRecord):
    """The selected layout as it last stood, with placements in creation order."""

    PATHS = (f"{STATE}/last-good.json",)
    label: str = ""
    from_file: bool = False  # as opposed to built in
    file: str = ""  # the one that defined it
    mode_only: bool = False
    selected: bool = False  # false once the selection was removed on purpose
    devices: Saved = field(default_factory=dict)
    # Placements that are no part of it, and that a card is to get when it is next set up: it is absent, or its mode
    # waits for a reboot.
    wishes: Saved = field(default_factory=dict)


@frozen
class Cards(RunRecord):
    """The cards that were here at the last good layout, with any that have left since and still count."""

    PATHS = (f"{STATE}/cards.json",)
    uuids: dict[str, str] = field(default_factory=dict)  # by PCI address
    retired: list[str] = field(default_factory=list)  # not missed, as when another driver has taken them
    machine: str = ""  # the id of the node that had them


@frozen
class RebootGuard(RunRecord):
    PATHS = (f"{STATE}/reboot-guard.json",)
    tried: list[str] = field(default_factory=list)


@frozen
class Roll(RunRecord):
    """A `switch --rolling` that has GPUs left to change. The daemon finishes it, whatever MIGD_ROLLING says."""

    PATHS = (f"{STATE}/roll.json", f"{RUNTIME}/roll.json")
    fingerprint: str = ""  # of the selection that it saved
    shape: str = ""  # the same without its names, an edit of which does not end the roll
    user: str = ""


@frozen
class Applied(RunRecord):
    """What runs have done to the GPUs. A field that holds a load of the driver counts only during that load."""

    PATHS = (f"{RUNTIME}/applied.json",)
    driver: str = ""  # the load in which a run last reached its goal
    begun: str = ""  # the load in which a usable layout was last taken up, however that ended
    mode_pending: str = ""  # the load in which a run left a mode waiting for a reboot
    manual: str = ""  # what was applied by hand, while it stands
    selection: str = ""  # the fingerprint of the selection at that time
    # By card, what the selection asked when it was last in place. Empty once that no longer tells how the GPUs should
    # be, and None if an earlier release wrote this.
    targets: dict[str, str] | None = None


@frozen
class Switched(RunRecord):
    """The last switch that was saved, for those that still wait. Times are on the monotonic clock."""

    PATHS = (f"{RUNTIME}/switched.json",)
    label: str = ""
    began: float = 0.0
    ended: float = 0.0


@frozen
class StoredLayout(RunRecord):
    """How the layout stood after the last run or look."""

    PATHS = (f"{RUNTIME}/status.json",)
    state: str = ""
    reason: str = ""
    trouble: Trouble = Trouble.OTHER
    label: str = ""
    source: str = ""
    fingerprint: str = ""
    in_place: bool = False
    holders: list[SeenHolder] = field(default_factory=list)
    time: float = 0.0
    process: str = ""
    remedy: str = ""
    had_mistake: bool = False  # in a file, at that time
    since: float = 0.0  # when it came into this state
    driver: str = ""  # the load of the driver; empty if an earlier release wrote this


@frozen
class Seen(RunRecord):
    """The GPUs as last observed, for `status` without root and for the consumers."""

    PATHS = (f"{RUNTIME}/gpus.json",)
    gpus: list[SeenGpu] = field(default_factory=list)
    driver: str = ""  # the load in which that was; empty if an earlier release wrote this
    time: float = 0.0


@frozen
class Counters(RunRecord):
    PATHS = (f"{RUNTIME}/tally.json",)
    failures: int = 0
    failed_looks: int = 0  # in a row
    last_apply: float = 0.0
    last_seconds: float = 0.0


@dataclass
class Progress(Record):
    """Exists while a run holds the lock. One whose process is gone marks a crash."""

    PATHS = (f"{RUNTIME}/progress.json",)
    process: str = ""
    step: str = ""
    looking: bool = False  # it is the daemon's, and has found nothing to do so far


@dataclass
class DaemonInfo(Record):
    PATHS = (f"{RUNTIME}/daemon.json",)
    process: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    heartbeat: float = 0.0


@dataclass
class Asked(Record):
    """Why the daemon is to put the selection in place, until it has. It outlasts an upgrade and a crash."""

    PATHS = (f"{RUNTIME}/asked.json",)
    cause: str = ""  # as the history gives it
    despite_drift: bool = False
    reload: bool = False  # no pass has heard of it yet


@dataclass
class GateClosed(Record):
    """The daemon has stopped migd-ready.service, and owes it a start."""

    PATHS = (f"{RUNTIME}/gate.json",)
    closed: bool = False


@frozen
class WaitingCommand:
    process: str
    text: str


@dataclass
class WaitingCommands(Record):
    PATHS = (f"{RUNTIME}/waiting.json",)
    commands: list[WaitingCommand] = field(default_factory=list)


def waiting_commands(host: Host) -> list[WaitingCommand]:
    return [command for command in store.load(host, WaitingCommands).commands if process.alive(command.process)]


def running_daemon(host: Host) -> DaemonInfo | None:
    """The running daemon, if there is one."""
    stored = store.load(host, DaemonInfo)
    return stored if process.alive(stored.process) else None


def run_in_progress(host: Host) -> Progress | None:
    progress = store.load(host, Progress)
    return progress if process.alive(progress.process) else None


def change_in_progress(host: Host) -> Progress | None:
    """A run that is more than a look."""
    progress = run_in_progress(host)
    return progress if progress and not progress.looking else None


def load_last_good(host: Host) -> LastGood:
    return store.load(host, LastGood)


def open_roll(host: Host, layout: "Layout | None") -> Roll | None:
    """The rolling switch to this layout, while it is unfinished."""
    stored = store.load(host, Roll)
    if layout and stored.fingerprint and (stored.fingerprint == layout.fingerprint or stored.shape == layout.shape):
        return stored
    return None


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
