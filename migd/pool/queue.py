"""Who starts next, and where. Pure: whoever fits starts, in order of arrival, at the first placement that fits."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from migd.core.errors import BadInput, Busy, MigdError
from migd.core.frozen import frozen
from migd.core.pool import Place, PoolGpu, choices
from migd.core.settings import Settings
from migd.core.times import spell_seconds
from migd.pool.wire import SliceRequest, WholeGpus, Wish
from migd.state.pool import Job, Terms

Choice = tuple[PoolGpu, Place]
Holds = Mapping[str, Place]  # by GPU
WHOLE_GPU = -1  # as a mask of memory slices


@dataclass(eq=False)
class QueueEntry:
    """One request in the queue."""

    uid: int
    request: SliceRequest
    deadline: float = math.inf  # of its wait
    is_absent: bool = False  # it did not answer when its turn came, and has not been heard of since
    is_stopped: bool = False  # as by Ctrl-Z
    failure: str = ""  # why its last start failed, for a cause that may be its own
    rests_until: float = 0.0  # after that
    first_since: float | None = None  # while it is the first of its kind


class Obstacle(NamedTuple):
    """What a request has met that the records do not show. It is believed only for a while."""

    gpu: str
    mask: int
    why: str
    met: float
    until: float
    status: int = Busy.exit_code  # for a request that it leaves with nothing


def refusal(text: str, status: int) -> MigdError:
    error = MigdError(text)
    error.exit_code = status
    return error


def unknown_limits(settings: Settings) -> MigdError | None:
    """A limit that cannot be read must not pass for none."""
    unknown = [f"MIGD_{name.upper()}" for name in ("pool_max_time", "pool_user_memory") if name in settings.unknown]
    advice = "tell your administrator, for whom `migd status` names the line"
    return MigdError(f"the pool is closed, since {' and '.join(unknown)} cannot be read; {advice}") if unknown else None


@frozen
class PoolSnapshot:
    """The pool at one moment."""

    pool_gpus: Sequence[PoolGpu]
    jobs: Sequence[Job]
    settings: Settings
    closed: Collection[str] = ()  # GPUs that a change is about, or waits for
    obstacles: Sequence[Obstacle] = ()
    whole_gpus: Sequence[PoolGpu] = ()
    strays: Mapping[str, Sequence[Place]] = field(default_factory=dict)  # by GPU
    terms: Terms = field(default_factory=Terms)
    escaped: Collection[str] = ()  # jobs that have left their scopes, so that nothing ends them
    # A long queue asks for few sizes and has few users, so each is worked out once.
    _suiting: dict[Wish, list[Choice]] = field(default_factory=dict)
    _fitting: dict[Wish, list[Choice]] = field(default_factory=dict)
    _allowed: dict[int, float] = field(default_factory=dict)

    def never(self, request: SliceRequest) -> MigdError | None:
        """Why no amount of waiting would help."""
        most_time, most_memory = self.settings.pool_max_time, self.settings.pool_user_memory
        if unknown := unknown_limits(self.settings):
            return unknown
        if most_time and request.limit > most_time:
            return BadInput(f"a job may run for at most {spell_seconds(most_time)} here (MIGD_POOL_MAX_TIME)")
        if not self.pool_gpus:
            return None  # the driver has been loaded again, and the pool is yet to be opened
        if len(found := self._choices(request)) < request.number:
            return Busy([], f"the pool cannot give {request.word} even when it is empty; {self._offer(request)}")
        if most_memory and _gb(found[: request.number]) > most_memory:
            return Busy([], f"one user may have at most {most_memory:g}gb here (MIGD_POOL_USER_MEMORY)")
        return None

    def is_within_bound(self, entry: QueueEntry) -> bool:
        return _gb(self._choices(entry.request)[: entry.request.number]) <= self._allowance(entry.uid)

    def first_fit(self, entry: QueueEntry, now: float = 0.0, held: Holds | None = None) -> list[Choice]:
        """A placement, or as many whole GPUs as it asks for, or nothing."""
        free = self._free(entry.request)
        if held:
            free = [(gpu, at) for gpu, at in free if gpu.uuid not in held or self._spares(gpu, at, held[gpu.uuid])]
        clear = [choice for choice in free if not self._obstacles_at(choice)]
        if now >= entry.deadline:
            # Whoever can wait no longer sees for themselves, once, whether what others have met is still there.
            doubtful = [choice for choice in free if choice not in clear]
            clear += [at for at in doubtful if all(old.met < entry.deadline for old in self._obstacles_at(at))]
        chosen = clear[: entry.request.number]
        return chosen if len(chosen) == entry.request.number and _gb(chosen) <= self._allowance(entry.uid) else []

    def to_hold(self, entry: QueueEntry) -> dict[str, Place]:
        """Where the jobs end first, and among equals where the least memory is in use."""

        def rank(choice: Choice) -> tuple[float, int]:
            busy = sum((other.mask & choice[1].mask).bit_count() for other in self._taken(choice[0]))
            return self._free_at(*choice), busy

        chosen: list[Choice] = []
        clear = [choice for choice in self._open(entry.request) if not self._obstacles_at(choice)]
        for choice in sorted(clear, key=rank):
            if _gb([*chosen, choice]) <= self._allowance(entry.uid):
                chosen.append(choice)
            if len(chosen) == entry.request.number:
                return {pool_gpu.uuid: place for pool_gpu, place in chosen}
        return {}

    def why_not(self, entry: QueueEntry) -> tuple[str, int]:
        """With the exit status for one who waits no longer."""
        number, free = entry.request.number, self._free(entry.request)
        if _gb((free if len(free) >= number else self._choices(entry.request))[:number]) > self._allowance(entry.uid):
            why = f"that would be more than the {self.settings.pool_user_memory:g}gb that one user may have"
        elif len(self._open(entry.request)) < number:
            why = "its GPUs are being changed"
        elif len(free) < number:
            why = "too few whole GPUs are free" if entry.request.is_whole else "there is no room for that size"
        elif entry.failure:
            return entry.failure, MigdError.exit_code
        elif not self.first_fit(entry) and (met := [met for choice in free for met in self._obstacles_at(choice)]):
            return met[0].why, met[0].status
        elif entry.is_absent or entry.is_stopped:
            why = "this command missed its turn, since it was stopped or slow to answer"
        else:
            why = "the room for it is held for a request that has waited long"
        return why, Busy.exit_code

    def _offer(self, request: SliceRequest) -> str:
        if request.is_whole:
            return f"the number of whole GPUs here is {len(self.whole_gpus)}"
        offers = dict.fromkeys(place.profile for gpu in self.pool_gpus for place in gpu.places if gpu.fits(place))
        return f"it has {', '.join(offers) or 'no room'}"

    def _allowance(self, uid: int) -> float:
        if uid not in self._allowed:
            has = sum(job.gb for job in self.jobs if job.uid == uid and (job.is_kept or not job.stuck))
            self._allowed[uid] = (self.settings.pool_user_memory or math.inf) - has
        return self._allowed[uid]

    def _choices(self, request: SliceRequest) -> list[Choice]:
        wanted = request.wanted
        if wanted not in self._suiting and isinstance(wanted, WholeGpus):
            gpus = [gpu for gpu in self.whole_gpus if wanted.uuid in ("", gpu.uuid.lower())]
            self._suiting[wanted] = [(gpu, gpu.places[0]) for gpu in gpus]
        elif wanted not in self._suiting and not isinstance(wanted, WholeGpus):
            self._suiting[wanted] = choices(self.pool_gpus, wanted)
        return self._suiting[wanted]

    def _open(self, request: SliceRequest) -> list[Choice]:
        found = self._choices(request)
        return [choice for choice in found if choice[0].uuid not in self.closed] if self.closed else found

    def _free(self, request: SliceRequest) -> list[Choice]:
        if request.wanted not in self._fitting:
            found = [(gpu, place) for gpu, place in self._open(request) if gpu.fits(place, self._taken(gpu))]
            self._fitting[request.wanted] = found
        return self._fitting[request.wanted]

    def _spares(self, pool_gpu: PoolGpu, place: Place, held: Place) -> bool:
        return pool_gpu.fits_beside(place, self._taken(pool_gpu), held)

    def _free_at(self, pool_gpu: PoolGpu, place: Place) -> float:
        """When the time limits will have made room. A job may be in the way by its compute slices or engines too."""

        def end(job: Job) -> float:
            term = self.terms.of(job)
            return math.inf if job.stuck or job.name in self.escaped else 0.0 if term.why else term.until or math.inf

        ends = [(end(job), job.place) for job in self.jobs if pool_gpu.uuid in job.gpus]
        strays = self.strays.get(pool_gpu.uuid, ())
        for moment in sorted({-math.inf, *(until for until, _ in ends)}):
            if pool_gpu.fits(place, [*strays, *(other for until, other in ends if until > moment)]):
                return moment
        return math.inf

    def _obstacles_at(self, choice: Choice) -> list[Obstacle]:
        return [met for met in self.obstacles if met.gpu == choice[0].uuid and met.mask & choice[1].mask]

    def _taken(self, pool_gpu: PoolGpu) -> list[Place]:
        return [*self.strays.get(pool_gpu.uuid, ()), *(job.place for job in self.jobs if pool_gpu.uuid in job.gpus)]


def _gb(chosen: Sequence[Choice]) -> int:
    return sum(place.gb for _, place in chosen)


class Queue:
    def __init__(self) -> None:
        self.entries: list[QueueEntry] = []
        self.held: dict[str, Place] = {}  # as of the last choice

    def next_to_start(self, snapshot: PoolSnapshot, now: float) -> tuple[QueueEntry, list[Choice]] | None:
        """Once a request has been first for long enough, room is held for it."""
        awake = [entry for entry in self.entries if not (entry.is_absent or entry.is_stopped)]
        present = list(filter(snapshot.is_within_bound, awake))
        # Slices and whole GPUs do not compete, so each kind of request has its own first.
        firsts = {entry.request.is_whole: entry for entry in reversed(present)}
        since = {first: now if first.first_since is None else first.first_since for first in firsts.values()}
        for entry in self.entries:
            entry.first_since = since.get(entry)
        self.held = {}
        for first, began in since.items():
            if now - began >= snapshot.settings.pool_hold_after:
                self.held |= snapshot.to_hold(first)
        tried = set()
        for entry in (entry for entry in present if now >= entry.rests_until):
            # One user's many requests for one size fare alike.
            if (alike := (entry.uid, entry.request.wanted, now >= entry.deadline and entry)) in tried:
                continue
            tried.add(alike)
            if chosen := snapshot.first_fit(entry, now, None if entry in firsts.values() else self.held):
                return entry, chosen
        return None

    def end_turn(self, entry: QueueEntry) -> None:
        """Its user's later requests go to the back, so that one with many does not keep the others waiting."""
        if entry in self.entries:
            at = self.entries.index(entry)
            self.entries[at:] = sorted(self.entries[at:], key=lambda other: other.uid == entry.uid)
