"""Finding a slice for `migd run`, from what migd last stored. It asks neither the driver nor the daemon."""

import time
from typing import NamedTuple

from migd.core.errors import BadInput, Busy, nearest, quote
from migd.core.profiles import parse_name
from migd.core.slices import size_in_gb
from migd.slices import leases
from migd.state import store
from migd.state.journal import Closed
from migd.state.node import Seen
from migd.system import log
from migd.system.host import Host

POLL = 0.2
CHANGE_GRACE = 5.0  # most changes are over by then, and one that only found a busy GPU takes a moment


class Slice(NamedTuple):
    """In this order of fields, the smallest sorts first."""

    gb: int
    compute_slices: int
    gpu: int
    start: int
    uuid: str
    gpu_uuid: str
    profile: str
    name: str | None


def take(host: Host, wanted: str, patience: float) -> str:
    """Lease a slice for the life of this process, and give its UUID. `wanted` is a name or a size."""
    began = time.monotonic()
    told = False
    while True:
        suitable = _suitable(host, wanted)
        for candidate in suitable:
            if _try(host, wanted, candidate):
                return candidate.uuid
        closed = store.load(host, Closed).uuids
        changing = any(candidate.gpu_uuid in closed for candidate in suitable)
        left = began + max(patience, CHANGE_GRACE if changing else 0) - time.monotonic()
        if left <= 0:
            raise _refusal(host, wanted, suitable, closed)
        if patience and not told:
            log.info(f"waiting: {_refusal(host, wanted, suitable, closed)}")
            told = True
        time.sleep(min(POLL, left))


def _try(host: Host, wanted: str, candidate: Slice) -> bool:
    with leases.attempt(host, candidate.uuid) as lock:
        if lock is None:
            return False
        # In this order: a run stores the new slices before it opens their GPU again.
        if candidate.gpu_uuid in store.load(host, Closed).uuids or candidate not in _suitable(host, wanted):
            return False
        leases.keep_for_life(lock)
        return True


def _suitable(host: Host, wanted: str) -> list[Slice]:
    every = _slices(host)
    size = size_in_gb(wanted)
    if size is not None:
        return sorted(candidate for candidate in every if not candidate.name and candidate.gb >= size)
    if found := [candidate for candidate in every if candidate.name == wanted]:
        return found
    guess = nearest(wanted, [candidate.name for candidate in every if candidate.name])
    advice = guess or "; give a name that `migd status` shows, or a size such as 10gb"
    raise BadInput(f"no slice is called {quote(wanted)}{advice}")


def _slices(host: Host) -> list[Slice]:
    return [
        Slice(
            gb=profile.gb or 0,
            compute_slices=profile.compute,
            gpu=gpu.index,
            start=slice_.start,
            uuid=uuid,
            gpu_uuid=gpu.uuid,
            profile=slice_.profile,
            name=slice_.name,
        )
        for gpu in store.load(host, Seen).gpus
        if not gpu.ignored
        for uuid, slice_ in gpu.devices.items()
        if (profile := parse_name(slice_.profile))
    ]


def _refusal(host: Host, wanted: str, suitable: list[Slice], closed: list[str]) -> Busy:
    if not suitable:
        return Busy([], f"this node has no unnamed slice of at least {wanted}; `migd status` shows what it has")
    what = wanted if suitable[0].name else f"an unnamed slice of at least {wanted}"
    lines, holders = [f"cannot lease {what}, since no such slice is free"], []
    for candidate in suitable:
        place = f"{candidate.profile} at slice {candidate.start}"
        if holder := leases.holder(host, candidate.gpu, candidate.uuid, place):
            holders.append(holder)
        elif candidate.gpu_uuid in closed:
            lines.append(f"GPU {candidate.gpu} is being changed")
        elif not leases.path(host, candidate.uuid).exists():
            lines.append(
                f"GPU {candidate.gpu} has slices that migd has not offered yet; `systemctl reload migd` does that"
            )
        else:
            lines.append(f"GPU {candidate.gpu} {place} was locked without a lease; try again")
    return Busy(holders, "\n".join(dict.fromkeys(lines)))
