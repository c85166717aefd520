"""The way back for `migd undo`, as it is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from migd.core import naming
from migd.core.model import Gpu, Instance
from migd.edges import namebook
from migd.edges.host import Host
from migd.edges.store import RUNTIME, STATE, Record


@dataclass
class WayBack(Record):
    """The last change that somebody chose."""

    PATHS = (f"{STATE}/undo.json",)

    # How things were before it.
    label: str = ""
    devices: list[dict[str, Any]] = field(default_factory=list)  # the GPUs of that label, and those that changed
    names: dict[str, str] = field(default_factory=dict)  # where each named slice was

    # The selection since then.
    now_label: str = ""
    now_fingerprint: str = ""

    # Which later runs are part of it.
    unfinished: bool = False  # that selection is not in place yet, so each run for it is
    unsaved: str = ""  # this switch, set or undo did not get as far as the conf, so the next choice is
    owner: str = ""  # the process of the command, whose later tries are


@dataclass
class Draft(WayBack):
    """What the way back becomes if the run in progress changes a GPU."""

    PATHS = (f"{RUNTIME}/undo-draft.json",)


def names_now(host: Host) -> dict[str, str]:
    """Where each named slice is, or was before a boot wiped it."""
    homes = namebook.homes(host, namebook.Current) or namebook.homes(host, namebook.LastGood)
    return {name: _where(spot) for name, spot in homes.items()}


def names_on(gpu: Gpu, stored: dict[str, str], layout: Sequence[Instance]) -> dict[str, str]:
    """Those of the stored names that were on this layout, as a label gives them."""
    pins = {_where(spot): f"{spot.profile}@{spot.start}" for spot in naming.spots(gpu, layout)}
    return {name: pins[where] for name, where in stored.items() if where in pins}


def _where(spot: naming.Spot) -> str:
    return f"{spot.gpu} {spot.profile}@{spot.start}"
