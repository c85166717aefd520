"""A pool on a simulated node, which has no service. The command does that work itself, and confines nobody."""

import math
import os
import time

from migd.core import sizes
from migd.core.errors import BadInput, Busy
from migd.pool import jobs, wire
from migd.pool.queue import Obstacle, QueueEntry
from migd.pool.scope import Caller
from migd.pool.watcher import Watcher
from migd.slices.cdi import JOBS_KIND
from migd.system import log, process
from migd.system.host import Host

POLL = 0.1


def request_slice(host: Host, word: str, timeout: float, limit: float) -> dict[str, str]:
    if not (request := wire.parse_request(wire.encode_request(word, 0, math.ceil(limit)))):
        raise BadInput("that is no size or profile")
    watcher, entry, deadline = Watcher(host), QueueEntry(os.getuid(), request), time.monotonic() + timeout
    identity = process.own_identity()
    obstacles: list[Obstacle] = []

    def release() -> None:
        if ended := [job.name for job in watcher.jobs() if watcher.is_over(job)]:
            jobs.release_ended(host, watcher.settings(), ended)

    def keep() -> None:
        process.wait_until(lambda: not process.alive(identity), math.inf, POLL)
        release()

    process.detach(keep)
    while True:
        release()
        snapshot = watcher.snapshot(obstacles)
        if error := snapshot.never(request):
            raise error
        if choice := snapshot.first_fit(entry):
            try:
                job = jobs.start(host, snapshot.settings, Caller(entry.uid, os.getpid(), -1), *choice, request.limit)
                break
            except jobs.InTheWay as error:
                obstacles.append(Obstacle(choice[0].uuid, error.mask, str(error), math.inf))
            except jobs.Outdated:
                continue
        elif time.monotonic() >= deadline:
            raise Busy([], f"the pool cannot give {word} now: {snapshot.why_not(entry)}")
        process.pause(POLL)
    log.warning("in a simulation the job runs unconfined, with no time limit and no line")
    if isinstance(request.wanted, float) and (
        note := sizes.shortfall(request.wanted, job.place.profile, job.place.memory_mib)
    ):
        log.warning(note)
    return {"CUDA_VISIBLE_DEVICES": (job.slice and job.slice.uuid) or "", "MIGD_DEVICE": f"{JOBS_KIND}={job.name}"}
