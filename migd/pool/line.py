"""Who starts next, and where. Pure: whoever fits starts, in order of arrival, at the first placement that fits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from migd.core.errors import BadInput, Busy, MigdError
from migd.core.frozen import frozen
from migd.core.pool import Place, Room, choices
from migd.core.profiles import Name
from migd.core.settings import Settings, spell_seconds
from migd.pool.wire import Ask
from migd.state.pool import Job

Choice = tuple[Room, Place]
WHOLE_GPU = -1  # as a mask of memory slices


@dataclass(eq=False)
class Ticket:
    """One request in the line."""

    uid: int
    ask: Ask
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
class Floor:
    """The pool at one moment."""

    rooms: Sequence[Room]
    jobs: Sequence[Job]
    settings: Settings
    closed: Collection[str] = ()  # GPUs that a change is about, or waits for
    obstacles: Sequence[Obstacle] = ()
    # A long line asks for few sizes, so each is worked out once.
    _suiting: dict[float | Name, list[Choice]] = field(default_factory=dict)
    _fitting: dict[float | Name, list[Choice]] = field(default_factory=dict)

    def never(self, ask: Ask) -> MigdError | None:
        """Why no amount of waiting would help."""
        most_time, most_memory = self.settings.pool_max_time, self.settings.pool_user_memory
        if most_time and ask.limit > most_time:
            return BadInput(f"a job may run for at most {spell_seconds(most_time)} here (MIGD_POOL_MAX_TIME)")
        if not self.rooms:
            return None  # the driver has been loaded again, and the pool is yet to be opened
        if not (found := self._choices(ask)):
            offers = dict.fromkeys(place.profile for room in self.rooms for place in room.places if room.fits(place))
            has = ", ".join(offers) or "no room"
            return Busy([], f"the pool cannot give {ask.word} even when it is empty; it has {has}")
        if most_memory and found[0][1].gb > most_memory:
            return Busy([], f"one user may have at most {most_memory:g}gb here (MIGD_POOL_USER_MEMORY)")
        return None

    def is_within_bound(self, ticket: Ticket) -> bool:
        bound, found = self.settings.pool_user_memory, self._choices(ticket.ask)
        has = sum(job.place.gb for job in self.jobs if job.uid == ticket.uid and not job.stuck)
        return not bound or not found or has + found[0][1].gb <= bound

    def first_fit(self, ticket: Ticket, held: Choice | None = None) -> Choice | None:
        free = self._free(ticket.ask) if self.is_within_bound(ticket) else []
        free = [choice for choice in free if not held or self._leaves_whole(choice, held)]
        clear = [choice for choice in free if not self._obstacles_at(choice)]
        if not clear and not ticket.ask.patience:
            clear = [choice for choice in free if all(met.is_doubtful for met in self._obstacles_at(choice))]
        return clear[0] if clear else None

    def emptiest(self, ticket: Ticket) -> Choice | None:
        def busy(choice: Choice) -> int:
            return sum((other.mask & choice[1].mask).bit_count() for other in self._taken(choice[0]))

        return min(
            (choice for choice in self._open(ticket.ask) if not self._obstacles_at(choice)), key=busy, default=None
        )

    def why_not(self, ticket: Ticket) -> str:
        if not self.is_within_bound(ticket):
            return f"that would be more than the {self.settings.pool_user_memory:g}gb that one user may have"
        if not self._open(ticket.ask):
            return "its GPUs are being changed"
        if not (free := self._free(ticket.ask)):
            return "there is no room for that size"
        if self.first_fit(ticket):
            return "the room for it is held for a request that has waited long"
        return self._obstacles_at(free[0])[0].why

    def _choices(self, ask: Ask) -> list[Choice]:
        if ask.wanted not in self._suiting:
            self._suiting[ask.wanted] = choices(self.rooms, ask.wanted)
        return self._suiting[ask.wanted]

    def _open(self, ask: Ask) -> list[Choice]:
        return [(room, place) for room, place in self._choices(ask) if room.uuid not in self.closed]

    def _free(self, ask: Ask) -> list[Choice]:
        if ask.wanted not in self._fitting:
            found = [(room, place) for room, place in self._open(ask) if room.fits(place, self._taken(room))]
            self._fitting[ask.wanted] = found
        return self._fitting[ask.wanted]

    def _leaves_whole(self, choice: Choice, held: Choice) -> bool:
        """The memory that is held, and also its compute slices."""
        room, place = choice
        if room.uuid != held[0].uuid:
            return True
        return room.fits(place, [*(other for other in self._taken(room) if not other.mask & held[1].mask), held[1]])

    def _obstacles_at(self, choice: Choice) -> list[Obstacle]:
        return [met for met in self.obstacles if met.gpu == choice[0].uuid and met.mask & choice[1].mask]

    def _taken(self, room: Room) -> list[Place]:
        return [job.place for job in self.jobs if job.gpu == room.uuid]


class Queue:
    def __init__(self) -> None:
        self.tickets: list[Ticket] = []
        self._first: Ticket | None = None
        self._first_since = 0.0

    def next_to_start(self, floor: Floor, now: float) -> tuple[Ticket, Choice] | None:
        """Once a request has been first for long enough, the emptiest placement for it is held."""
        awake = [ticket for ticket in self.tickets if not (ticket.is_absent or ticket.is_stopped)]
        present = list(filter(floor.is_within_bound, awake))
        first = present[0] if present else None
        if first is not self._first:
            self._first, self._first_since = first, now
        held = floor.emptiest(first) if first and now - self._first_since >= floor.settings.pool_hold_after else None
        for ticket in present:
            if choice := floor.first_fit(ticket, None if ticket is first else held):
                return ticket, choice
        return None

    def end_turn(self, ticket: Ticket) -> None:
        """Its user's later requests go to the back, so that one with many does not keep the others waiting."""
        if ticket in self.tickets:
            at = self.tickets.index(ticket)
            self.tickets[at:] = sorted(self.tickets[at:], key=lambda other: other.uid == ticket.uid)
