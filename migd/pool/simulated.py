"""A pool on a simulated node, which has no service. The command does that work itself, and confines nobody."""

import math
import os
import signal
import time
from typing import Any

from migd.core.errors import BadInput
from migd.pool import jobs, timekeeper, wire
from migd.pool.obstacles import Obstacles
from migd.pool.queue import QueueEntry, refusal
from migd.pool.scope import Caller
from migd.pool.watcher import Watcher
from migd.slices.cdi import JOBS_KIND
from migd.state import pool, pool_history, store
from migd.state.pool import Terms
from migd.system import log, process
from migd.system.host import Host

POLL = 0.1


def request_slice(host: Host, word: str, timeout: float, limit: float) -> dict[str, Any]:
    if not (request := wire.parse_request(wire.encode_request(word, 0, math.ceil(limit)))):
        raise BadInput("that is no size or profile")
    watcher, obstacles, identity = Watcher(host), Obstacles(host), process.own_identity()
    entry = QueueEntry(os.getuid(), request, time.monotonic() + timeout)

    def release() -> None:
        if ended := [job for job in watcher.jobs() if watcher.is_over(job)]:
            terms, began = store.load(host, Terms), [job for job in ended if job.process and not job.stuck]
            pool_history.append(host, [pool_history.ended(host, job, terms.of(job), time.time()) for job in began])
            jobs.release_ended(host, watcher.settings(), [job.name for job in ended])

    def keep() -> None:
        process.wait_until(lambda: not process.alive(identity), math.inf, POLL)
        release()

    process.detach(keep)
    while True:
        release()
        now = time.monotonic()
        snapshot = watcher.snapshot(obstacles.standing(now), Terms(), request.is_whole)
        if error := snapshot.never(request):
            raise error
        if chosen := snapshot.first_fit(entry, now):
            try:
                job = jobs.start(host, snapshot.settings, Caller(entry.uid, os.getpid(), -1), chosen, request.limit)
                break
            except jobs.InTheWay as error:
                obstacles.add(error, time.monotonic())
            except jobs.Outdated:
                continue
        elif now >= entry.deadline:
            why, status = snapshot.why_not(entry)
            raise refusal(f"the pool cannot give {word} now: {why}", status)
        else:
            process.pause(POLL)
    obstacles.note_success(job.gpus, job.place.mask)
    log.warning("in a simulation the job runs unconfined, with no time limit and no line")
    return wire.grant(job, request.wanted, f"{JOBS_KIND}={job.name}") | {"limit": 0}


def give_order(host: Host, order: wire.Order) -> str:
    job = next((job for job in pool.jobs(host) if job.id == order.id and job.pids(host)), None)
    if not job:
        raise BadInput(f"no job {order.id} runs; `migd jobs` lists those that do")
    if order.verb == wire.EXTEND:
        raise BadInput("in a simulation a job has no time limit")
    keeper = timekeeper.Timekeeper(host)
    keeper.keep_only(pool.jobs(host))
    keeper.cancel(job, os.getuid())
    timekeeper.send(host, timekeeper.Blow(job, signal.SIGTERM))
    return f"job {job.id} has been sent SIGTERM, which is all that a simulation does"


def is_in_a_job(host: Host) -> bool:
    """There is no cgroup to tell by."""
    return any(os.environ.get("MIGD_DEVICE") == f"{JOBS_KIND}={job.name}" for job in pool.jobs(host))
