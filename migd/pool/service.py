"""migd-pool.service: one loop that keeps the queue. It never waits for a user or for the driver.

Whatever takes the lock, the driver or the bus is done by a child, one at a time.
"""

import math
import os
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
from migd.core.pool import PoolGpu
from migd.pool import jobs, scope, wire
from migd.pool.queue import WHOLE_GPU, Choice, Obstacle, PoolSnapshot, Queue, QueueEntry
from migd.pool.scope import Caller
from migd.pool.watcher import Watcher
from migd.slices.cdi import JOBS_KIND
from migd.state import pool, store
from migd.state.pool import Job, StoredQueue, Waiter
from migd.status.metrics import write_metrics_again
from migd.system import bus, log, process, procfs
from migd.system.child import Channel, Child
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
    entry: QueueEntry | None = None
    since: float = field(default_factory=time.time)
    told: tuple[int, str] | None = None  # its place, and why it has to wait


@dataclass
class Task:
    """A child at work."""

    child: Child
    client: Client | None = None  # None: it destroys slices
    choice: Choice | None = None


class TaskFailure(NamedTuple):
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
        self._task: Task | None = None
        self._called: Client | None = None  # it has been told that its turn has come
        self._call_ends = 0.0
        self._release_due: dict[str, float] = {}  # by job
        self._obstacles: list[Obstacle] = []
        self._shown: StoredQueue | None = None

    def run(self) -> None:
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        process.defer_stop_signals()
        self._listener.setblocking(False)
        while self._task or not process.stopping():
            is_idle = self._step()
            ready = select.poll()
            for descriptor in (wake, self._listener.fileno(), *self._clients):
                ready.register(descriptor, select.POLLIN)
            if self._task:
                ready.register(self._task.child.fileno(), select.POLLIN)
            for descriptor, _ in ready.poll(None if is_idle else TICK * 1000):
                if descriptor == wake:
                    os.read(wake, 64)
                elif descriptor == self._listener.fileno():
                    self._accept_all()
                elif self._task and descriptor == self._task.child.fileno():
                    self._hear_child(self._task)
                elif descriptor in self._clients:
                    self._hear(self._clients[descriptor])
        store.save(self._host, StoredQueue())

    def _step(self) -> bool:
        """Do what is due. Says whether nothing will be until somebody connects."""
        now = time.monotonic()
        self._obstacles = [obstacle for obstacle in self._obstacles if obstacle.until > now]
        for client in [client for client in self._clients.values() if not client.entry and now > client.deadline]:
            self._drop(client)
        if self._called and now > self._call_ends:
            self._pass_over(self._called)
        is_at_work = self._task or self._called or process.stopping()
        if not is_at_work and not self._release(now) and self._queue.entries:
            self._serve(self._watcher.snapshot(self._obstacles), now)
        self._publish_queue()
        return not (self._clients or self._task or self._watcher.jobs())

    def _release(self, now: float) -> bool:
        """Before anybody is served or refused, so that a job which has just ended makes room. Says whether it began."""
        ended = [job.name for job in self._watcher.jobs() if self._watcher.is_over(job)]
        self._release_due = {name: self._release_due.get(name, now) for name in ended}
        if due := [name for name, when in self._release_due.items() if when <= now]:
            self._release_due |= dict.fromkeys(due, math.inf)
            self._begin(partial(jobs.release_ended, self._host, self._watcher.settings(), due))
        return bool(due)

    def _serve(self, snapshot: PoolSnapshot, now: float) -> None:
        is_gone = not snapshot.pool_gpus and not pool.exists(self._host)
        for client, entry in self._waiting():
            entry.is_stopped = procfs.is_stopped(self._host, client.caller.pid)
            if error := Busy([], "this node no longer has a pool") if is_gone else snapshot.never(entry.request):
                self._refuse(client, error)
        if chosen := self._queue.next_to_start(snapshot, now):
            self._called = next(client for client, entry in self._waiting() if entry is chosen[0])
            self._call_ends = now + ANSWER_TIME
            self._send(self._called, wire.TURN)
            return
        self._put_off(snapshot.why_not, now)

    def _put_off(self, why_not: Callable[[QueueEntry], str], now: float) -> None:
        """Nobody can start just now."""
        for client, entry in self._waiting():
            if now >= client.deadline:
                self._refuse(client, Busy([], f"the pool cannot give {entry.request.word} now: {why_not(entry)}"))
        for place, (client, entry) in enumerate(self._waiting(), 1):
            if not (entry.is_absent or entry.is_stopped) and (update := (place, why_not(entry))) != client.told:
                client.told = update
                self._send(client, wire.PLACE, place=place, why=update[1])

    def _waiting(self) -> list[tuple[Client, QueueEntry]]:
        by_entry = {client.entry: client for client in self._clients.values()}
        return [(by_entry[entry], entry) for entry in self._queue.entries]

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
        if not client.entry and (request := wire.parse_request(data)):
            client.entry, client.deadline = QueueEntry(client.caller.uid, request), time.monotonic() + request.timeout
            self._queue.entries.append(client.entry)
            if f"/{scope.PREFIX}" in procfs.cgroup(self._host, client.caller.pid):
                self._refuse(client, BadInput(scope.NESTED))
        elif client.entry and data == wire.HERE and client is self._called:
            self._called = None
            self._start(client, client.entry)
        elif client.entry and data == wire.HERE and client.entry.is_absent:
            client.entry.is_absent = False
        else:
            self._drop(client)  # it has left, or talks nonsense

    def _pass_over(self, client: Client) -> None:
        """Its user's other requests are likely not to answer either."""
        self._called = None
        if client.entry:
            client.entry.is_absent = True
            self._queue.end_turn(client.entry)

    def _start(self, client: Client, entry: QueueEntry) -> None:
        snapshot = self._watcher.snapshot(self._obstacles)
        chosen = self._queue.next_to_start(snapshot, time.monotonic())
        if chosen and chosen[0] is entry:
            limit = entry.request.limit or math.ceil(snapshot.settings.pool_max_time)
            self._begin(
                partial(jobs.start, self._host, snapshot.settings, client.caller, *chosen[1], limit), client, chosen[1]
            )

    def _begin(
        self, work: Callable[[], Job | None], client: Client | None = None, choice: Choice | None = None
    ) -> None:
        def in_the_child(service: Channel) -> None:
            # A user who leaves must be seen to have left, and a child that hangs must not keep the socket open.
            for connection in (self._listener, *(other.connection for other in self._clients.values())):
                connection.close()
            with process.uninterrupted():
                try:
                    answer: Job | TaskFailure | None = work()
                except MigdError as error:
                    answer = TaskFailure(type(error), str(error), error.exit_code, getattr(error, "mask", 0))
                service.send(answer)

        self._task = Task(Child(in_the_child), client, choice)

    def _hear_child(self, task: Task) -> None:
        """It sends its answer as it ends."""
        try:
            answer = task.child.receive()
        except EOFError:
            answer = TaskFailure(MigdError, "the pool's service failed", 1)
        task.child.wait()
        self._task = None
        now = time.monotonic()
        if not task.client or not task.choice:
            self._release_due = {name: min(when, now + RELEASE_AGAIN) for name, when in self._release_due.items()}
            if answer:
                log.warning(f"cannot destroy the slices of jobs that have ended: {answer.text}")
        elif isinstance(answer, Job):
            self._grant(task.client, answer)
        else:
            self._hear_failure(task.client, task.choice[0], answer, now)

    def _hear_failure(self, client: Client, pool_gpu: PoolGpu, failure: TaskFailure, now: float) -> None:
        if failure.kind is jobs.Outdated:
            return
        if failure.kind is jobs.Changing:
            self._put_off(lambda _: failure.text, now)
            return
        log.warning(f"no slice for PID {client.caller.pid} on GPU {pool_gpu.index}: {failure.text}")
        if failure.kind is jobs.InTheWay:
            self._obstacles.append(Obstacle(pool_gpu.uuid, failure.mask, failure.text, now + OBSTACLE_TIME))
            return
        if issubclass(failure.kind, DriverError | DriverHung):
            why = f"GPU {pool_gpu.index} has failed: {failure.text}"
            self._obstacles.append(Obstacle(pool_gpu.uuid, WHOLE_GPU, why, now + FAILURE_TIME, is_doubtful=True))
            if client.told:
                return  # one failing GPU must not cost everybody who has waited their place
        self._send(client, wire.REFUSED, text=failure.text, status=failure.status)
        self._drop(client)

    def _grant(self, client: Client, job: Job) -> None:
        wanted = client.entry.request.wanted if client.entry else None
        note = sizes.shortfall(wanted, job.place.profile, job.place.memory_mib) if isinstance(wanted, float) else ""
        device = f"{JOBS_KIND}={job.name}" if self._watcher.settings().cdi else ""
        uuid = job.slice.uuid if job.slice else ""
        self._send(client, wire.GRANTED, uuid=uuid, device=device, scope=job.scope, files=[*job.grants], note=note)
        if client.entry:
            self._queue.end_turn(client.entry)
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
        if client.entry in self._queue.entries:
            self._queue.entries.remove(client.entry)
        if client is self._called:
            self._called = None

    def _publish_queue(self) -> None:
        told = [(client, entry) for client, entry in self._waiting() if client.told]
        waiters = [Waiter(entry.uid, entry.request.word, client.since) for client, entry in told]
        stored = StoredQueue(waiters, process.own_identity()) if waiters else StoredQueue()
        if stored != self._shown and store.save(self._host, stored):
            self._shown = stored
            write_metrics_again(self._host, self._watcher.settings())


def _pidfd(connection: socket.socket, pid: int) -> int:
    """Where the kernel cannot tell which process connected, the one with that id has to prove to be the same user's."""
    try:
        return connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
    except OSError:
        return process.pidfd(pid)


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
