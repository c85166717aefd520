"""Who starts next, and where. Pure: whoever fits starts, in order of arrival, at the first placement that fits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from migd.core.errors import BadInput, Busy, MigdError
from migd.core.frozen import frozen
from migd.core.pool import Place, PoolGpu, choices
from migd.core.profiles import Name
from migd.core.settings import Settings
from migd.core.times import spell_seconds
from migd.pool.wire import SliceRequest
from migd.state.pool import Job

Choice = tuple[PoolGpu, Place]
WHOLE_GPU = -1  # as a mask of memory slices


@dataclass(eq=False)
class QueueEntry:
    """One request in the queue."""

    uid: int
    request: SliceRequest
    is_absent: bool = False  # it did not answer when its turn came, and has not been heard of since
    is_stopped: bool = False  # as by Ctrl-Z


class Obstacle(NamedTuple):
    """What a request has met that the records do not show. It is believed only for a while."""

    gpu: str
    mask: int
    why: str
    until: float
    is_doubtful: bool = False  # the driver failed there, so whoever cannot wait may as well try


@frozen
class PoolSnapshot:
    """The pool at one moment."""

    pool_gpus: Sequence[PoolGpu]
    jobs: Sequence[Job]
    settings: Settings
    closed: Collection[str] = ()  # GPUs that a change is about, or waits for
    obstacles: Sequence[Obstacle] = ()
    # A long queue asks for few sizes, so each is worked out once.
    _suiting: dict[float | Name, list[Choice]] = field(default_factory=dict)
    _fitting: dict[float | Name, list[Choice]] = field(default_factory=dict)

    def never(self, request: SliceRequest) -> MigdError | None:
        """Why no amount of waiting would help."""
        most_time, most_memory = self.settings.pool_max_time, self.settings.pool_user_memory
        if most_time and request.limit > most_time:
            return BadInput(f"a job may run for at most {spell_seconds(most_time)} here (MIGD_POOL_MAX_TIME)")
        if not self.pool_gpus:
            return None  # the driver has been loaded again, and the pool is yet to be opened
        if not (found := self._choices(request)):
            offers = dict.fromkeys(
                place.profile for pool_gpu in self.pool_gpus for place in pool_gpu.places if pool_gpu.fits(place)
            )
            has = ", ".join(offers) or "no room"
            return Busy([], f"the pool cannot give {request.word} even when it is empty; it has {has}")
        if most_memory and found[0][1].gb > most_memory:
            return Busy([], f"one user may have at most {most_memory:g}gb here (MIGD_POOL_USER_MEMORY)")
        return None

    def is_within_bound(self, entry: QueueEntry) -> bool:
        bound, found = self.settings.pool_user_memory, self._choices(entry.request)
        has = sum(job.place.gb for job in self.jobs if job.uid == entry.uid and not job.stuck)
        return not bound or not found or has + found[0][1].gb <= bound

    def first_fit(self, entry: QueueEntry, held: Choice | None = None) -> Choice | None:
        free = self._free(entry.request) if self.is_within_bound(entry) else []
        free = [choice for choice in free if not held or self._leaves_whole(choice, held)]
        clear = [choice for choice in free if not self._obstacles_at(choice)]
        if not clear and not entry.request.timeout:
            clear = [choice for choice in free if all(met.is_doubtful for met in self._obstacles_at(choice))]
        return clear[0] if clear else None

    def emptiest(self, entry: QueueEntry) -> Choice | None:
        def busy(choice: Choice) -> int:
            return sum((other.mask & choice[1].mask).bit_count() for other in self._taken(choice[0]))

        return min(
            (choice for choice in self._open(entry.request) if not self._obstacles_at(choice)), key=busy, default=None
        )

    def why_not(self, entry: QueueEntry) -> str:
        if not self.is_within_bound(entry):
            return f"that would be more than the {self.settings.pool_user_memory:g}gb that one user may have"
        if not self._open(entry.request):
            return "its GPUs are being changed"
        if not (free := self._free(entry.request)):
            return "there is no room for that size"
        if self.first_fit(entry):
            return "the room for it is held for a request that has waited long"
        return self._obstacles_at(free[0])[0].why

    def _choices(self, request: SliceRequest) -> list[Choice]:
        if request.wanted not in self._suiting:
            self._suiting[request.wanted] = choices(self.pool_gpus, request.wanted)
        return self._suiting[request.wanted]

    def _open(self, request: SliceRequest) -> list[Choice]:
        return [(pool_gpu, place) for pool_gpu, place in self._choices(request) if pool_gpu.uuid not in self.closed]

    def _free(self, request: SliceRequest) -> list[Choice]:
        if request.wanted not in self._fitting:
            found = [
                (pool_gpu, place)
                for pool_gpu, place in self._open(request)
                if pool_gpu.fits(place, self._taken(pool_gpu))
            ]
            self._fitting[request.wanted] = found
        return self._fitting[request.wanted]

    def _leaves_whole(self, choice: Choice, held: Choice) -> bool:
        """The memory that is held, and also its compute slices."""
        pool_gpu, place = choice
        if pool_gpu.uuid != held[0].uuid:
            return True
        return pool_gpu.fits(
            place, [*(other for other in self._taken(pool_gpu) if not other.mask & held[1].mask), held[1]]
        )

    def _obstacles_at(self, choice: Choice) -> list[Obstacle]:
        return [met for met in self.obstacles if met.gpu == choice[0].uuid and met.mask & choice[1].mask]

    def _taken(self, pool_gpu: PoolGpu) -> list[Place]:
        return [job.place for job in self.jobs if job.gpu == pool_gpu.uuid]


class Queue:
    def __init__(self) -> None:
        self.entries: list[QueueEntry] = []
        self._first: QueueEntry | None = None
        self._first_since = 0.0

    def next_to_start(self, snapshot: PoolSnapshot, now: float) -> tuple[QueueEntry, Choice] | None:
        """Once a request has been first for long enough, the emptiest placement for it is held."""
        awake = [entry for entry in self.entries if not (entry.is_absent or entry.is_stopped)]
        present = list(filter(snapshot.is_within_bound, awake))
        first = present[0] if present else None
        if first is not self._first:
            self._first, self._first_since = first, now
        held = (
            snapshot.emptiest(first) if first and now - self._first_since >= snapshot.settings.pool_hold_after else None
        )
        for entry in present:
            if choice := snapshot.first_fit(entry, None if entry is first else held):
                return entry, choice
        return None

    def end_turn(self, entry: QueueEntry) -> None:
        """Its user's later requests go to the back, so that one with many does not keep the others waiting."""
        if entry in self.entries:
            at = self.entries.index(entry)
            self.entries[at:] = sorted(self.entries[at:], key=lambda other: other.uid == entry.uid)
