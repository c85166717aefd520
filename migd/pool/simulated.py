"""A pool on a simulated node, which has no service. The command does that work itself, and confines nobody."""

import math
import os
import time

from migd.core import sizes
from migd.core.errors import BadInput, Busy
from migd.pool import jobs, wire
from migd.pool.floor import Watcher
from migd.pool.line import Obstacle, Ticket
from migd.pool.scope import Caller
from migd.slices.cdi import JOBS_KIND
from migd.system import log, process
from migd.system.host import Host

POLL = 0.1


def request(host: Host, word: str, patience: float, limit: float) -> dict[str, str]:
    if not (ask := wire.parse_ask(wire.encode_ask(word, 0, math.ceil(limit)))):
        raise BadInput("that is no size or profile")
    watcher, ticket, deadline = Watcher(host), Ticket(os.getuid(), ask), time.monotonic() + patience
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
        floor = watcher.floor(obstacles)
        if error := floor.never(ask):
            raise error
        if choice := floor.first_fit(ticket):
            try:
                job = jobs.start(host, floor.settings, Caller(ticket.uid, os.getpid(), -1), *choice, ask.limit)
                break
            except jobs.InTheWay as error:
                obstacles.append(Obstacle(choice[0].uuid, error.mask, str(error), math.inf))
            except jobs.Outdated:
                continue
        elif time.monotonic() >= deadline:
            raise Busy([], f"the pool cannot give {word} now: {floor.why_not(ticket)}")
        process.pause(POLL)
    log.warning("in a simulation the job runs unconfined, with no time limit and no line")
    if isinstance(ask.wanted, float) and (note := sizes.shortfall(ask.wanted, job.place.profile, job.place.memory_mib)):
        log.warning(note)
    return {"CUDA_VISIBLE_DEVICES": (job.slice and job.slice.uuid) or "", "MIGD_DEVICE": f"{JOBS_KIND}={job.name}"}
