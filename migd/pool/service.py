"""migd-pool.service: one loop that keeps the queue and the deadlines. It never waits for a user or for the driver.

Whatever takes the lock or the driver is done by a child, one at a time. A second child does what takes only the bus, so
that a job's end waits for no change and no driver.
"""

import math
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from migd.core.errors import BadInput, Busy, MigdError
from migd.gpu import holders
from migd.pool import connections, jobs, scope, timekeeper, wire
from migd.pool.connections import Client, Connections
from migd.pool.ledger import Ledger
from migd.pool.obstacles import Obstacles
from migd.pool.queue import PoolSnapshot, Queue, QueueEntry, refusal
from migd.pool.tasks import Outage, Task
from migd.pool.timekeeper import Blow, Timekeeper
from migd.pool.watcher import Watcher
from migd.slices.cdi import JOBS_KIND
from migd.state import pool, store
from migd.state.pool import Job, NotStored, StoredQueue, Waiter
from migd.status.metrics import write_metrics_again
from migd.system import bus, log, process, procfs
from migd.system.host import Host

TICK = 0.5  # between looks at the jobs and the records, while there are any jobs or requests
ANSWER_TIME = 2.0  # for a request to be sent, and for a waiter to say that it is there
RELEASE_AGAIN = 5.0  # while the driver says that a slice is in use
OUTAGE_REST = 1.0  # for the whole line, so that nobody gets ahead as the outage ends
FAILURE_REST = 10.0  # for one request whose start has failed, while the others go on
VETTING_TIME = 3.0  # by which a slow bus may delay a refusal
RETURN_TIME = 3.0  # after a restart, for those who were waiting to come back
# Further back than this, a waiter hears of a new place only now and then. Each is a line in somebody's log.
NEAR_THE_FRONT, TELL_AGAIN = 10, 60.0

DRIVER, BUS = "driver", "bus"  # the two children


class Service:
    def __init__(self, host: Host, listener: socket.socket) -> None:
        self._host, self._connections, self._watcher = host, Connections(listener), Watcher(host)
        self._queue, self._obstacles, self._timekeeper = Queue(), Obstacles(host), Timekeeper(host)
        self._tasks: dict[str, Task] = {}
        self._called: Client | None = None  # it has been told that its turn has come
        self._call_ends = self._rests_until = self._bus_rests_until = self._looked_at_waiters = 0.0
        self._release_due: dict[str, float] = {}  # by job
        self._vetted: set[str] = set()  # the units of those who wait
        self._shown: StoredQueue | None = None
        # Those who waited before a restart, and who get their places back.
        stored = store.load(host, StoredQueue).waiters
        earlier = [waiter for waiter in stored if not waiter.process or process.alive(waiter.process)]
        self._return_ends = time.monotonic() + RETURN_TIME
        numbers = [*(job.number for job in self._watcher.jobs()), *(waiter.number for waiter in earlier)]
        self._ledger = Ledger(host, numbers)
        self._earlier = [replace(waiter, number=waiter.number or self._ledger.next_number()) for waiter in earlier]

    def run(self) -> None:
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        process.defer_stop_signals()
        listener, clients = self._connections.listener, self._connections.clients
        while self._tasks or not process.stopping():
            is_idle = self._step()
            ready, tasks = select.poll(), {task.fileno(): kind for kind, task in self._tasks.items()}
            for descriptor in (wake, *tasks, *clients, listener.fileno()):
                ready.register(descriptor, select.POLLIN)
            for descriptor, _ in ready.poll(None if is_idle else TICK * 1000):
                if descriptor == wake:
                    os.read(wake, 64)
                elif descriptor == listener.fileno():
                    self._connections.accept_all()
                elif descriptor in tasks:
                    self._tasks.pop(tasks[descriptor]).finish()
                elif descriptor in clients:
                    self._hear(clients[descriptor])
        self._ledger.sign_off(self._watcher.jobs())  # the line stays on record too, for a restart

    def _step(self) -> bool:
        """Do what is due. Says whether nothing will be until somebody connects."""
        now, clients = time.monotonic(), self._connections.clients
        for client in [client for client in clients.values() if not client.entry and now > client.came + ANSWER_TIME]:
            self._hear(client)  # the loop itself may have been slow
            if not client.entry:
                self._drop(client)
        if self._called and now > self._call_ends:
            self._pass_over(self._called)
        if not process.stopping():
            living, over = self._living_and_over()
            self._ledger.note(living, over, self._timekeeper.terms)
            self._timekeeper.keep_only([*living, *over])
            self._use_the_bus(self._timekeeper.due(living, now), now)
            is_at_work = DRIVER in self._tasks or self._called
            if not is_at_work and self._watcher.has_lost_jobs:
                self._write_back(now)
            elif not is_at_work and not self._release(over, now) and self._queue.entries and self._may_serve(now):
                self._serve(self._snapshot(now), now)
        self._publish_queue(now)
        return not (clients or self._tasks or self._watcher.jobs() or self._is_awaiting_returns(now))

    def _living_and_over(self) -> tuple[list[Job], list[Job]]:
        stored = self._watcher.jobs()
        over = {job.name: job for job in stored if self._watcher.is_over(job)}
        return [job for job in stored if job.name not in over], [*over.values()]

    def _snapshot(self, now: float) -> PoolSnapshot:
        wants_whole = any(entry.request.is_whole for entry in self._queue.entries)
        return self._watcher.snapshot(self._obstacles.standing(now), self._timekeeper.terms, wants_whole)

    def _begin(self, kind: str, work: Callable[[], object], then: Callable[[Any], None]) -> None:
        try:
            self._tasks[kind] = Task(self._connections.close_in_a_child, work, then)
        except OSError as error:
            then(Outage(f"the pool's service cannot start a process: {error.strerror}"))

    def _use_the_bus(self, blows: list[Blow], now: float) -> None:
        """To end a job; or else to refuse a waiter for its unit's filter now, and not after hours in the line."""
        if BUS in self._tasks or now < self._bus_rests_until:
            return
        if blows:
            self._begin(BUS, partial(timekeeper.send, self._host, blows[0]), partial(self._after_blow, blows[0]))
            return
        put_off = [client for client, _ in self._waiting() if client.told or client.awaits_vetting]
        units = {procfs.unit_of(client.group): client for client in put_off}
        self._vetted &= units.keys()
        if unit := next(iter(units.keys() - self._vetted - {""}), ""):
            self._begin(BUS, partial(jobs.vet, self._host, units[unit].group), partial(self._after_vetting, unit))

    def _after_blow(self, blow: Blow, error: MigdError | None) -> None:
        if error:
            log.warning(f"cannot end job {blow.job.id} yet: {error}")
            self._bus_rests_until = time.monotonic() + OUTAGE_REST
        else:
            self._timekeeper.note_sent(blow, time.monotonic())

    def _after_vetting(self, unit: str, error: MigdError | None) -> None:
        if not isinstance(error, BadInput):
            self._vetted.add(unit)
            return
        for client, _ in self._waiting():
            if procfs.unit_of(client.group) == unit:
                self._refuse(client, error)

    def _write_back(self, now: float) -> None:
        """Before any job starts, whose record would take the place of all the others."""
        if now >= self._rests_until:
            work = partial(jobs.write_back, self._host, self._watcher.settings(), self._watcher.jobs())
            self._begin(DRIVER, work, self._after_writing_back)

    def _after_writing_back(self, error: MigdError | None) -> None:
        if error:
            log.warning(f"cannot mend the records of the jobs yet: {error}")
            self._rest(error, time.monotonic())

    def _rest(self, error: MigdError, now: float) -> None:
        self._rests_until = now + OUTAGE_REST
        self._put_off(lambda _: (str(error), error.exit_code), now)

    def _release(self, over: list[Job], now: float) -> bool:
        """Before anybody is served or refused, so that a job which has just ended makes room. Says whether it began."""
        self._release_due = {job.name: self._release_due.get(job.name, now) for job in over}
        if due := [name for name, when in self._release_due.items() if when <= now]:
            self._release_due |= dict.fromkeys(due, math.inf)
            work = partial(jobs.release_ended, self._host, self._watcher.settings(), due, may_close=True)
            self._begin(DRIVER, work, partial(self._after_release, now))
        return bool(due)

    def _after_release(self, began: float, error: MigdError | None) -> None:
        """Tries on a GPU that hangs must leave most of the time to the line."""
        now = time.monotonic()
        again = now + (RELEASE_AGAIN if isinstance(error, jobs.Changing) else max(RELEASE_AGAIN, 4 * (now - began)))
        self._release_due = {name: min(when, again) for name, when in self._release_due.items()}
        if error:
            log.warning(f"cannot destroy the slices of jobs that have ended: {error}")

    def _may_serve(self, now: float) -> bool:
        return now >= self._rests_until and not self._is_awaiting_returns(now)

    def _is_awaiting_returns(self, now: float) -> bool:
        if not self._earlier or now >= self._return_ends:
            return False
        return bool({waiter.number for waiter in self._earlier} - {client.number for client, _ in self._waiting()})

    def _serve(self, snapshot: PoolSnapshot, now: float) -> None:
        is_gone = not snapshot.pool_gpus and not pool.exists(self._host)
        looks = now >= self._looked_at_waiters + TICK  # a long line must not be read from /proc at each new request
        self._looked_at_waiters = now if looks else self._looked_at_waiters
        for client, entry in self._waiting():
            entry.is_stopped = procfs.is_stopped(self._host, client.caller.pid) if looks else entry.is_stopped
            if error := Busy([], "this node no longer has a pool") if is_gone else snapshot.never(entry.request):
                self._refuse(client, error)
        if chosen := self._queue.next_to_start(snapshot, now):
            self._called = next(client for client, entry in self._waiting() if entry is chosen[0])
            self._call_ends = now + ANSWER_TIME
            self._called.send(wire.TURN)
        elif not self._timekeeper.is_settling(now):
            self._put_off(snapshot.why_not, now, vets=True)
            self._use_the_bus([], now)

    def _put_off(self, why_not: Callable[[QueueEntry], tuple[str, int]], now: float, vets: bool = False) -> None:
        """Nobody can start just now. With `vets`, one who could never start is not told to try again later."""
        for client, entry in self._waiting():
            is_in_time = vets and entry.deadline <= now < entry.deadline + VETTING_TIME
            client.awaits_vetting = is_in_time and procfs.unit_of(client.group) not in {"", *self._vetted}
            if now >= entry.deadline and not client.awaits_vetting:
                why, status = why_not(entry)
                self._refuse(client, refusal(f"the pool cannot give {entry.request.word} now: {why}", status))
        for place, (client, entry) in enumerate(self._waiting(), 1):
            is_due = not client.told or place <= NEAR_THE_FRONT or now > client.told_at + TELL_AGAIN
            if (
                is_due
                and not (entry.is_absent or entry.is_stopped or client.awaits_vetting)
                and (new := (place, why_not(entry)[0])) != client.told
            ):
                client.told, client.told_at = new, now
                client.send(wire.PLACE, place=place, why=new[1])

    def _waiting(self) -> list[tuple[Client, QueueEntry]]:
        by_entry = {client.entry: client for client in self._connections.clients.values()}
        return [(by_entry[entry], entry) for entry in self._queue.entries]

    def _hear(self, client: Client) -> None:
        if (data := client.receive()) is None:
            return
        if not client.entry and (request := wire.parse_request(data)):
            self._enqueue(client, request)
        elif not client.entry and (order := wire.parse_order(data)):
            try:
                client.send(wire.DONE, text=self._obey(order, client.caller.uid))
                self._drop(client)
            except MigdError as error:
                self._refuse(client, error)
        elif client.entry and data == wire.HERE and client is self._called:
            self._called = None
            self._start(client, client.entry)
        elif client.entry and data == wire.HERE and client.entry.is_absent:
            client.entry.is_absent = False
        else:
            self._drop(client)  # it has left, or talks nonsense

    def _enqueue(self, client: Client, request: wire.SliceRequest) -> None:
        uid, pid, entries = client.caller.uid, client.caller.pid, self._queue.entries
        client.group, client.identity = procfs.cgroup(self._host, pid), process.identity(pid)
        if pool.is_in_a_job(client.group):
            return self._refuse(client, BadInput(pool.NESTED))
        if sum(entry.uid == uid for entry in entries) >= (most := connections.PLACES_PER_USER):
            return self._refuse(client, Busy([], f"you have {most} requests in the pool's line, and may have no more"))
        client.entry, at = QueueEntry(uid, request, time.monotonic() + request.timeout), len(entries)
        if earlier := self._as_it_waited_before(client, request):
            client.number, client.since, client.entry.first_since = earlier.number, earlier.since, earlier.first_since
            place = self._earlier.index(earlier)
            self._earlier[place] = replace(earlier, process=client.identity)  # or a later request could match it too
            ahead = {waiter.number for waiter in self._earlier[:place]}
            at = max((at for at, (other, _) in enumerate(self._waiting(), 1) if other.number in ahead), default=0)
        client.number = client.number or self._ledger.next_number()
        return entries.insert(at, client.entry)

    def _as_it_waited_before(self, client: Client, request: wire.SliceRequest) -> Waiter | None:
        if time.monotonic() > self._return_ends + TELL_AGAIN:
            self._earlier = []
        alike = [waiter for waiter in self._earlier if (waiter.uid, waiter.wanted) == (client.caller.uid, request.word)]
        found = [waiter for waiter in alike if waiter.process in ("", client.identity)]
        in_use = {other.number for other, _ in self._waiting()}
        in_use |= {job.number for job in self._watcher.jobs() if job.process}
        return next((waiter for waiter in found if waiter.number not in in_use), None)

    def _obey(self, order: wire.Order, uid: int) -> str:
        for client, entry in self._waiting():
            if client.number == order.id:
                timekeeper.require_owner(order.id, entry.uid, uid)
                if order.verb == wire.EXTEND:
                    raise BadInput(f"job {order.id} has not started yet")
                self._refuse(client, MigdError("the request has been cancelled"))
                return f"request {order.id} has left the line"
        job = next((job for job in self._living_and_over()[0] if job.id == order.id), None)
        if not job:
            raise BadInput(f"no job {order.id} runs or waits; `migd jobs` lists those that do")
        if order.verb == wire.CANCEL:
            return self._timekeeper.cancel(job, uid)
        return self._timekeeper.extend(job, uid, order.seconds, self._watcher.settings())

    def _pass_over(self, client: Client) -> None:
        """Its user's other requests are likely not to answer either."""
        self._called = None
        if client.entry:
            client.entry.is_absent = True
            self._queue.end_turn(client.entry)

    def _start(self, client: Client, entry: QueueEntry) -> None:
        now = time.monotonic()
        snapshot = self._snapshot(now)
        chosen = self._queue.next_to_start(snapshot, now)
        if chosen and chosen[0] is entry and not process.stopping() and not self._watcher.has_lost_jobs:
            holders.forget_old_user_names()
            limit = entry.request.limit or math.ceil(snapshot.settings.pool_max_time)
            work = partial(jobs.start, self._host, snapshot.settings, client.caller, chosen[1], limit, client.number)
            self._begin(DRIVER, work, partial(self._after_start, client, entry))

    def _after_start(self, client: Client, entry: QueueEntry, answer: Job | MigdError) -> None:
        """Only a failure that is certain to be the caller's own costs it its place."""
        now, entry.failure = time.monotonic(), ""
        if isinstance(answer, Job):
            device = f"{JOBS_KIND}={answer.name}" if self._watcher.settings().cdi else ""
            client.send(wire.GRANTED, **wire.grant(answer, entry.request.wanted, device))
            self._queue.end_turn(entry)
            self._drop(client)
            holders.keep_user_name(answer.uid, answer.user)
            self._obstacles.note_success(answer.gpus, answer.place.mask)
        elif isinstance(answer, jobs.InTheWay):
            self._obstacles.add(answer, now)
        elif isinstance(answer, BadInput | scope.CallerGone) or self._has_been_moved(client):
            self._refuse(client, answer)
        elif isinstance(answer, jobs.Changing | Outage | NotStored | bus.BusOutage):
            if not isinstance(answer, jobs.Changing):
                log.warning(f"no job can start just now: {answer}")
            self._rest(answer, now)
        elif not isinstance(answer, jobs.Outdated):
            log.warning(f"a job cannot be started: {answer}")
            entry.failure, entry.rests_until = str(answer), now + FAILURE_REST

    def _has_been_moved(self, client: Client) -> bool:
        """There is no way back into its unit."""
        return pool.is_in_a_job(procfs.cgroup(self._host, client.caller.pid))

    def _refuse(self, client: Client, error: MigdError) -> None:
        client.send(wire.REFUSED, text=str(error), status=error.exit_code)
        self._drop(client)

    def _drop(self, client: Client) -> None:
        self._connections.drop(client)
        if client.entry in self._queue.entries:
            self._queue.entries.remove(client.entry)
        if client is self._called:
            self._called = None

    def _publish_queue(self, now: float) -> None:
        if self._is_awaiting_returns(now):
            return  # a second restart must find them too
        # Most requests are served at once, and need not be written down.
        shown = [(client, entry) for client, entry in self._waiting() if client.told or now > client.came + ANSWER_TIME]
        waiters = [Waiter(e.uid, e.request.word, c.since, c.number, c.identity, e.first_since) for c, e in shown]
        stored = StoredQueue(waiters, process.own_identity(), dict(self._queue.held)) if waiters else StoredQueue()
        if stored != self._shown and store.save(self._host, stored):
            self._shown = stored
            write_metrics_again(self._host, self._watcher.settings())


def serve(host: Host) -> None:
    if (os.environ.get("LISTEN_PID"), os.environ.get("LISTEN_FDS")) != (str(os.getpid()), "1"):
        raise BadInput("this is for migd-pool.socket to start; `migd switch all-pool` opens a pool")
    # The libraries are imported once here, since that would take each child longer than all the rest of a request. They
    # do without TLS and compression, which saves a tenth of this process's memory. No driver is loaded by this.
    sys.modules.update(dict.fromkeys(("ssl", "bz2", "lzma")))  # type: ignore[arg-type]
    bus.import_library()
    import migd.gpu.session  # noqa: F401

    listener = socket.socket(fileno=3)
    listener.set_inheritable(False)
    Service(host, listener).run()
