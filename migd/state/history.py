"""The history, with one JSON object to a line so that a damaged line costs no other, and the undo point."""

import json
from collections.abc import Sequence
from dataclasses import field

from migd.core.frozen import frozen
from migd.core.model import Gpu, Instance
from migd.core.saved import Saved
from migd.core.slices import SlicePosition, positions_of, without_size
from migd.state import names as stored_names
from migd.state import store
from migd.state.journal import JournalRecord
from migd.state.store import RUNTIME, STATE, RunRecord
from migd.system import files, log
from migd.system.host import Host

PATH = f"{store.STATE}/history.jsonl"
DRAFT = f"{store.STATE}/history-draft.json"  # the line for the run in progress, should it be killed
MOST_BYTES = 2**20  # beyond this the older half goes; a change of eight GPUs takes about 4 KiB


@frozen
class GpuLayout:
    """A GPU before a change, or after it."""

    mig: bool | None
    devices: dict[str, int]
    placements: list[str]
    pool: bool = False


@frozen
class GpuChange:
    index: int
    address: str
    uuid: str
    before: GpuLayout | None
    after: GpuLayout | None  # None: unknown
    ending: str


@frozen
class HistoryLine:
    """The fields are those of `migd history --json`."""

    time: str
    label: str
    who: str
    cause: str
    user: str | None
    state: str
    error: str | None
    gpus: list[GpuChange]
    names: list[str] = field(default_factory=list)


def line(change: HistoryLine) -> bytes:
    return store.encoded(change) + b"\n"


def append(host: Host, change: HistoryLine) -> None:
    """Like any record, it costs a warning and never the run."""
    path = host.path(PATH)
    new = line(change)
    try:
        old = _tail(host)
        if len(old) + len(new) > MOST_BYTES:
            old = old[-MOST_BYTES // 2 :].partition(b"\n")[2]
        # A line that was cut short has no end, and must not swallow this one.
        files.write(path, old + (b"\n" if old and not old.endswith(b"\n") else b"") + new)
    except OSError as error:
        log.warning(f"cannot write {path}: {error.strerror}")


def save_draft(host: Host, change: HistoryLine) -> None:
    """It outlasts a reboot. It is not synced, since every boot would wait for that."""
    try:
        files.write(host.path(DRAFT), line(change), durable=False)
    except OSError as error:
        log.warning(f"cannot write {host.path(DRAFT)}: {error.strerror}")


def draft(host: Host) -> HistoryLine | None:
    try:
        return parse(files.content(host.path(DRAFT)).decode(errors="replace"))
    except OSError:
        return None


def take_draft(host: Host) -> HistoryLine | None:
    """None if it cannot be removed, or every later run would add it to the history again."""
    change = draft(host)
    try:
        files.remove(host.path(DRAFT))
    except OSError:
        return None
    return change


def read(host: Host) -> tuple[list[HistoryLine], int]:
    """The changes, oldest first, and how many lines could not be read."""
    lines = [text for text in _tail(host).decode(errors="replace").split("\n") if text.strip()]
    changes = [change for change in map(parse, lines) if change]
    return changes, len(lines) - len(changes)


def _tail(host: Host) -> bytes:
    try:
        with open(files.open_file(host.path(PATH)), "rb") as file:
            file.seek(max(file.seek(0, 2) - 2 * MOST_BYTES, 0))
            return file.read()
    except FileNotFoundError:
        return b""


def parse(text: str) -> HistoryLine | None:
    try:
        return store.checked(HistoryLine, json.loads(text.strip("\0")))  # a power cut can leave zeros in a file
    except (ValueError, RecursionError):
        return None


@frozen
class UndoPoint(RunRecord):
    """The last change that somebody chose."""

    PATHS = (f"{STATE}/undo.json", f"{RUNTIME}/undo.json")
    # How things were before it.
    label: str = ""
    devices: Saved = field(default_factory=dict)  # the GPUs of that label, and those that changed
    names: dict[str, str] = field(default_factory=dict)  # where each named slice was
    # The selection since then.
    now_label: str = ""
    now_fingerprint: str = ""
    # Which later runs are part of it.
    unfinished: bool = False  # that selection is not in place yet, so each run for it is
    unsaved: str = ""  # this switch, set or undo did not get as far as the conf, so the next choice is
    owner: str = ""  # the process of the command, whose later tries are
    saving: str = ""  # the fingerprint that such a command was to save, in case it is killed just after it has


@frozen
class UndoDraft(UndoPoint):
    """What the undo point becomes if the run in progress changes a GPU."""

    PATHS = (f"{STATE}/undo-draft.json", f"{RUNTIME}/undo-draft.json")


def names_now(host: Host) -> dict[str, str]:
    """Where each named slice is, or was before a boot wiped it, or before a switch that is to go back."""
    if unsaved := store.load(host, JournalRecord).unsaved:
        return {row.name: _where(row.position) for row in unsaved.names}
    named = stored_names.named_slices(host, stored_names.CurrentNames) or stored_names.named_slices(
        host, stored_names.LastGoodNames
    )
    return {name: _where(position) for name, position in named.items()}


def names_on(gpu: Gpu, stored: dict[str, str], layout: Sequence[Instance]) -> dict[str, str]:
    """Those of the stored names that were on this layout, as a label gives them."""
    pins = {
        without_size(_where(position)): f"{position.profile}@{position.start}" for position in positions_of(gpu, layout)
    }
    return {name: pins[without_size(where)] for name, where in stored.items() if without_size(where) in pins}


def _where(position: SlicePosition) -> str:
    return f"{position.gpu} {position.profile}@{position.start}"
