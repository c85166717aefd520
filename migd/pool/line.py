"""Who starts next, and where. Pure: whoever fits starts, in order of arrival, at the first placement that fits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from migd.core.errors import BadInput, Busy, MigdError
from migd.core.pool import Place, Room, choices
from migd.core.settings import Settings
from migd.pool.wire import Ask
from migd.state.pool import Job

Choice = tuple[Room, Place]


@dataclass(eq=False)
class Ticket:
    """One request in the line."""

    uid: int
    ask: Ask
    is_absent: bool = False  # it did not answer when its turn came, and has not been heard of since


@dataclass(frozen=True)
class Floor:
    """The pool at one moment."""

    rooms: Sequence[Room]
    jobs: Sequence[Job]
    settings: Settings
    closed: Collection[str] = ()  # GPUs that a change is about, or waits for
    shunned: Collection[tuple[str, int]] = ()  # GPUs and starts whose device files somebody has open

    def never(self, ask: Ask) -> MigdError | None:
        """Why no amount of waiting would help."""
        most_time, most_memory = self.settings.pool_max_time, self.settings.pool_user_memory
        if most_time and ask.limit > most_time:
            return BadInput(f"a job may run for at most {most_time:g} s here (MIGD_POOL_MAX_TIME)")
        if not self.rooms:
            return None  # the driver has been loaded again, and the pool is yet to be opened
        if not (found := choices(self.rooms, ask.wanted)):
            largest = max((place.gb for room in self.rooms for place in room.places if room.fits(place)), default=0)
            return Busy([], f"the pool cannot give {ask.word} even when it is empty; its largest size is {largest}gb")
        if most_memory and all(place.gb > most_memory for _, place in found):
            return Busy([], f"one user may have at most {most_memory:g}gb here (MIGD_POOL_USER_MEMORY)")
        return None

    def allowed(self, ticket: Ticket) -> list[Choice]:
        """What would do, and keep its user within their bound."""
        bound = self.settings.pool_user_memory
        has = sum(job.place.gb for job in self.jobs if job.uid == ticket.uid and not job.stuck)
        found = choices(self.rooms, ticket.ask.wanted)
        return [(room, place) for room, place in found if not bound or has + place.gb <= bound]

    def first_fit(self, ticket: Ticket, held: Choice | None = None) -> Choice | None:
        for room, place in self._open(ticket):
            taken = self._taken(room)
            if room.fits(place, taken) and (room.uuid, place.start) not in self.shunned:
                # It must leave what is held whole: the memory, and also the compute slices.
                beside = [other for other in taken if held and not other.mask & held[1].mask]
                if not held or held[0].uuid != room.uuid or room.fits(place, [*beside, held[1]]):
                    return room, place
        return None

    def emptiest(self, ticket: Ticket) -> Choice | None:
        def busy(choice: Choice) -> int:
            return sum((other.mask & choice[1].mask).bit_count() for other in self._taken(choice[0]))

        return min(self._open(ticket), key=busy, default=None)

    def why_not(self, ticket: Ticket) -> str:
        if self.rooms and not self.allowed(ticket):
            return f"that would be more than the {self.settings.pool_user_memory:g}gb that one user may have"
        if not self._open(ticket):
            return "its GPUs are being changed"
        return "the room for it is held for a request that has waited long" if self.first_fit(ticket) else "it is full"

    def _open(self, ticket: Ticket) -> list[Choice]:
        return [(room, place) for room, place in self.allowed(ticket) if room.uuid not in self.closed]

    def _taken(self, room: Room) -> list[Place]:
        return [job.place for job in self.jobs if job.gpu == room.uuid]


class Queue:
    def __init__(self) -> None:
        self.tickets: list[Ticket] = []
        self._first: Ticket | None = None
        self._first_since = 0.0

    def next_to_start(self, floor: Floor, now: float) -> tuple[Ticket, Choice] | None:
        """Once a request has been first for long enough, the emptiest placement for it is held."""
        present = [ticket for ticket in self.tickets if not ticket.is_absent and floor.allowed(ticket)]
        first = present[0] if present else None
        if first is not self._first:
            self._first, self._first_since = first, now
        held = floor.emptiest(first) if first and now - self._first_since >= floor.settings.pool_hold_after else None
        for ticket in present:
            if choice := floor.first_fit(ticket, None if ticket is first else held):
                return ticket, choice
        return None

    def send_to_the_back(self, uid: int) -> None:
        """Users take turns, so that one with many requests does not keep the others waiting."""
        self.tickets.sort(key=lambda ticket: ticket.uid == uid)
