"""migd-pool.service: one loop that keeps the line. It never waits for a user or for the driver.

Whatever takes the lock, the driver or the bus is done by a child, one at a time.
"""

import math
import os
import pickle
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from migd.core import sizes
from migd.core.errors import BadInput, Busy, DriverError, DriverHung, MigdError
from migd.core.pool import Room
from migd.pool import jobs, scope, wire
from migd.pool.floor import Watcher
from migd.pool.line import WHOLE_GPU, Choice, Floor, Obstacle, Queue, Ticket
from migd.pool.scope import Caller
from migd.run.metrics import write_metrics_again
from migd.slices.cdi import JOBS_KIND
from migd.state import pool, store
from migd.state.pool import Job, Line, Waiter
from migd.system import bus, log, process, procfs
from migd.system.host import Host

TICK = 0.5  # between looks at the jobs and the records, while there are any jobs or requests
ANSWER_TIME = 2.0  # for a request to be sent, and for a waiter to say that it is there
PLACES_PER_USER = 16
MOST_CONNECTIONS = 2000
MOST_AT_ONCE = 200
RELEASE_AGAIN = 5.0  # while the driver says that a slice is in use
OBSTACLE_TIME = 10.0  # before room that could not be used is tried again
FAILURE_TIME = 60.0  # for which a GPU on which the driver has failed comes last
_SO_PEERPIDFD = 77  # from Linux 6.5 on


@dataclass(eq=False)
class Client:
    connection: socket.socket
    caller: Caller
    deadline: float  # for its request, and then for its wait
    ticket: Ticket | None = None
    since: float = field(default_factory=time.time)
    told: tuple[int, str] | None = None  # its place, and why it has to wait


@dataclass
class Errand:
    """A child at work."""

    pid: int
    pipe: int
    client: Client | None = None  # None: it destroys slices
    choice: Choice | None = None


class Failure(NamedTuple):
    """A child's error, as it comes through the pipe."""

    kind: type[MigdError]
    text: str
    status: int
    mask: int = 0


class Service:
    def __init__(self, host: Host, listener: socket.socket) -> None:
        self._host, self._listener, self._watcher = host, listener, Watcher(host)
        self._clients: dict[int, Client] = {}  # by descriptor
        self._queue = Queue()
        self._errand: Errand | None = None
        self._called: Client | None = None  # it has been told that its turn has come
        self._call_ends = 0.0
        self._release_due: dict[str, float] = {}  # by job
        self._obstacles: list[Obstacle] = []
        self._shown: Line | None = None

    def run(self) -> None:
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        process.defer_stop_signals()
        self._listener.setblocking(False)
        while self._errand or not process.stopping():
            is_idle = self._step()
            ready = select.poll()
            for descriptor in (wake, self._listener.fileno(), *self._clients):
                ready.register(descriptor, select.POLLIN)
            if self._errand:
                ready.register(self._errand.pipe, select.POLLIN)
            for descriptor, _ in ready.poll(None if is_idle else TICK * 1000):
                if descriptor == wake:
                    os.read(wake, 64)
                elif descriptor == self._listener.fileno():
                    self._accept_all()
                elif self._errand and descriptor == self._errand.pipe:
                    self._hear_child(self._errand)
                elif descriptor in self._clients:
                    self._hear(self._clients[descriptor])
        store.save(self._host, Line())

    def _step(self) -> bool:
        """Do what is due. Says whether nothing will be until somebody connects."""
        now = time.monotonic()
        self._obstacles = [obstacle for obstacle in self._obstacles if obstacle.until > now]
        for client in [client for client in self._clients.values() if not client.ticket and now > client.deadline]:
            self._drop(client)
        if self._called and now > self._call_ends:
            self._pass_over(self._called)
        is_at_work = self._errand or self._called or process.stopping()
        if not is_at_work and not self._release(now) and self._queue.tickets:
            self._serve(self._watcher.floor(self._obstacles), now)
        self._show_the_line()
        return not (self._clients or self._errand or self._watcher.jobs())

    def _release(self, now: float) -> bool:
        """Before anybody is served or refused, so that a job which has just ended makes room. Says whether it began."""
        ended = [job.name for job in self._watcher.jobs() if self._watcher.is_over(job)]
        self._release_due = {name: self._release_due.get(name, now) for name in ended}
        if due := [name for name, when in self._release_due.items() if when <= now]:
            self._release_due |= dict.fromkeys(due, math.inf)
            self._begin(partial(jobs.release_ended, self._host, self._watcher.settings(), due))
        return bool(due)

    def _serve(self, floor: Floor, now: float) -> None:
        is_gone = not floor.rooms and not pool.exists(self._host)
        for client, ticket in self._waiting():
            ticket.is_stopped = procfs.is_stopped(self._host, client.caller.pid)
            if error := Busy([], "this node no longer has a pool") if is_gone else floor.never(ticket.ask):
                self._refuse(client, error)
        if chosen := self._queue.next_to_start(floor, now):
            self._called = next(client for client, ticket in self._waiting() if ticket is chosen[0])
            self._call_ends = now + ANSWER_TIME
            self._send(self._called, wire.TURN)
            return
        self._put_off(floor.why_not, now)

    def _put_off(self, why_not: Callable[[Ticket], str], now: float) -> None:
        """Nobody can start just now."""
        for client, ticket in self._waiting():
            if now >= client.deadline:
                self._refuse(client, Busy([], f"the pool cannot give {ticket.ask.word} now: {why_not(ticket)}"))
        for place, (client, ticket) in enumerate(self._waiting(), 1):
            if not (ticket.is_absent or ticket.is_stopped) and (news := (place, why_not(ticket))) != client.told:
                client.told = news
                self._send(client, wire.PLACE, place=place, why=news[1])

    def _waiting(self) -> list[tuple[Client, Ticket]]:
        by_ticket = {client.ticket: client for client in self._clients.values()}
        return [(by_ticket[ticket], ticket) for ticket in self._queue.tickets]

    def _accept_all(self) -> None:
        """Up to a bound, so that a stream of connections does not keep the loop from those that it has."""
        with suppress(OSError):
            for _ in range(MOST_AT_ONCE):
                self._accept(self._listener.accept()[0])

    def _accept(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        places = [client for client in self._clients.values() if client.caller.uid == uid]
        with suppress(OSError):
            if len(places) < PLACES_PER_USER and len(self._clients) < MOST_CONNECTIONS:
                caller = Caller(uid, pid, _pidfd(connection, pid))
                self._clients[connection.fileno()] = Client(connection, caller, time.monotonic() + ANSWER_TIME)
                return
            connection.send(wire.encode_answer(wire.CROWDED, all_wait=all(client.told for client in places)))
        connection.close()

    def _hear(self, client: Client) -> None:
        try:
            data = client.connection.recv(wire.MOST_BYTES + 1)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not client.ticket and (ask := wire.parse_ask(data)):
            client.ticket, client.deadline = Ticket(client.caller.uid, ask), time.monotonic() + ask.patience
            self._queue.tickets.append(client.ticket)
            if f"/{scope.PREFIX}" in procfs.cgroup(self._host, client.caller.pid):
                self._refuse(client, BadInput(scope.NESTED))
        elif client.ticket and data == wire.HERE and client is self._called:
            self._called = None
            self._start(client, client.ticket)
        elif client.ticket and data == wire.HERE and client.ticket.is_absent:
            client.ticket.is_absent = False
        else:
            self._drop(client)  # it has left, or talks nonsense

    def _pass_over(self, client: Client) -> None:
        """Its user's other requests are likely not to answer either."""
        self._called = None
        if client.ticket:
            client.ticket.is_absent = True
            self._queue.end_turn(client.ticket)

    def _start(self, client: Client, ticket: Ticket) -> None:
        floor = self._watcher.floor(self._obstacles)
        chosen = self._queue.next_to_start(floor, time.monotonic())
        if chosen and chosen[0] is ticket:
            limit = ticket.ask.limit or math.ceil(floor.settings.pool_max_time)
            self._begin(
                partial(jobs.start, self._host, floor.settings, client.caller, *chosen[1], limit), client, chosen[1]
            )

    def _begin(
        self, work: Callable[[], Job | None], client: Client | None = None, choice: Choice | None = None
    ) -> None:
        reading, writing = os.pipe()

        def child() -> None:
            # A user who leaves must be seen to have left, and a child that hangs must not keep the socket open.
            for connection in (self._listener, *(other.connection for other in self._clients.values())):
                connection.close()
            with process.uninterrupted(), open(writing, "wb") as pipe:
                try:
                    answer: Job | Failure | None = work()
                except MigdError as error:
                    answer = Failure(type(error), str(error), error.exit_code, getattr(error, "mask", 0))
                pipe.write(pickle.dumps(answer))

        self._errand = Errand(process.fork(child), reading, client, choice)
        os.close(writing)

    def _hear_child(self, errand: Errand) -> None:
        """It writes its answer in one piece as it ends."""
        data = os.read(errand.pipe, 2**16)
        os.close(errand.pipe)
        os.waitpid(errand.pid, 0)
        self._errand = None
        answer = pickle.loads(data) if data else Failure(MigdError, "the pool's service failed", 1)
        now = time.monotonic()
        if not errand.client or not errand.choice:
            self._release_due = {name: min(when, now + RELEASE_AGAIN) for name, when in self._release_due.items()}
            if answer:
                log.warning(f"cannot destroy the slices of jobs that have ended: {answer.text}")
        elif isinstance(answer, Job):
            self._grant(errand.client, answer)
        else:
            self._hear_failure(errand.client, errand.choice[0], answer, now)

    def _hear_failure(self, client: Client, room: Room, failure: Failure, now: float) -> None:
        if failure.kind is jobs.Outdated:
            return
        if failure.kind is jobs.Changing:
            self._put_off(lambda _: failure.text, now)
            return
        log.warning(f"no slice for PID {client.caller.pid} on GPU {room.index}: {failure.text}")
        if failure.kind is jobs.InTheWay:
            self._obstacles.append(Obstacle(room.uuid, failure.mask, failure.text, now + OBSTACLE_TIME))
            return
        if issubclass(failure.kind, DriverError | DriverHung):
            why = f"GPU {room.index} has failed: {failure.text}"
            self._obstacles.append(Obstacle(room.uuid, WHOLE_GPU, why, now + FAILURE_TIME, is_doubtful=True))
            if client.told:
                return  # one failing GPU must not cost everybody who has waited their place
        self._send(client, wire.REFUSED, text=failure.text, status=failure.status)
        self._drop(client)

    def _grant(self, client: Client, job: Job) -> None:
        wanted = client.ticket.ask.wanted if client.ticket else None
        note = sizes.shortfall(wanted, job.place.profile, job.place.memory_mib) if isinstance(wanted, float) else ""
        device = f"{JOBS_KIND}={job.name}" if self._watcher.settings().cdi else ""
        uuid = job.slice.uuid if job.slice else ""
        self._send(client, wire.GRANTED, uuid=uuid, device=device, scope=job.scope, files=[*job.grants], note=note)
        if client.ticket:
            self._queue.end_turn(client.ticket)
        self._drop(client)

    def _refuse(self, client: Client, error: MigdError) -> None:
        self._send(client, wire.REFUSED, text=str(error), status=error.exit_code)
        self._drop(client)

    def _send(self, client: Client, kind: str, **fields: object) -> None:
        with suppress(OSError):  # one who has left is dropped when that is heard, and one who does not read loses out
            client.connection.send(wire.encode_answer(kind, **fields))

    def _drop(self, client: Client) -> None:
        if self._clients.pop(client.connection.fileno(), None):
            client.connection.close()
            os.close(client.caller.pidfd)
        if client.ticket in self._queue.tickets:
            self._queue.tickets.remove(client.ticket)
        if client is self._called:
            self._called = None

    def _show_the_line(self) -> None:
        told = [(client, ticket) for client, ticket in self._waiting() if client.told]
        waiters = [Waiter(ticket.uid, ticket.ask.word, client.since) for client, ticket in told]
        line = Line(waiters, process.own_identity()) if waiters else Line()
        if line != self._shown and store.save(self._host, line):
            self._shown = line
            write_metrics_again(self._host, self._watcher.settings())


def _pidfd(connection: socket.socket, pid: int) -> int:
    """Where the kernel cannot tell which process connected, the one with that id has to prove to be the same user's."""
    try:
        return connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
    except OSError:
        return os.pidfd_open(pid)


def serve(host: Host) -> None:
    if (os.environ.get("LISTEN_PID"), os.environ.get("LISTEN_FDS")) != (str(os.getpid()), "1"):
        raise BadInput("this is for migd-pool.socket to start; `migd switch all-pool` opens a pool")
    # Once here, since it would take each child longer than all the rest of a request. The bus needs no TLS, and asyncio
    # does without, which saves a tenth of this process's memory.
    sys.modules["ssl"] = None  # type: ignore[assignment]
    bus.import_library()
    listener = socket.socket(fileno=3)
    listener.set_inheritable(False)
    Service(host, listener).run()
