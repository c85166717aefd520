"""Keeping the history of the pool's jobs, and giving out their ids."""

import time
from collections.abc import Iterable, Sequence

from migd.state import pool_history, store
from migd.state.node import present_driver_load
from migd.state.pool import Job, Terms
from migd.state.pool_history import OpenJobs
from migd.system.host import Host

HEARTBEAT = 600.0  # a power cut takes at most this much off a job's hours


class Ledger:
    def __init__(self, host: Host, ids_in_use: Iterable[str]) -> None:
        self._host, self._open = host, store.load(host, OpenJobs)
        self._last_number = max([self._open.last_number, *(int(id_) for id_ in ids_in_use if id_.isdecimal())])
        self._closed: set[str] = set()  # by name, those that are in the history and still have a slice
        self._saved_at = 0.0

    def next_number(self) -> str:
        self._last_number += 1
        return str(self._last_number)

    def note(self, living: Sequence[Job], over: Sequence[Job], terms: Terms) -> None:
        """Call it before the record of a job that is over can go."""
        host, now, ran = self._host, time.time(), {job.name for job in self._open.jobs}
        # One that never had a process is a start that failed, or that is under way.
        new = [job for job in over if (job.process or job.name in ran) and not job.stuck]
        ended = [pool_history.ended(host, job, terms.of(job), now) for job in new if job.name not in self._closed]
        ended += self._open.vanished(host, {job.name for job in (*living, *over)})
        self._closed = {job.name for job in over if job in new or job.name in self._closed}
        if ended:
            pool_history.append(host, ended)
        if ended or ran != {job.name for job in living} or (living and time.monotonic() > self._saved_at + HEARTBEAT):
            self._save(living)

    def sign_off(self, jobs: Sequence[Job]) -> None:
        """As the service stops. A job that has ended just now may have been ended by a shutdown."""
        if begun := [job for job in jobs if job.process and not job.stuck and job.name not in self._closed]:
            self._save(begun)

    def _save(self, jobs: Sequence[Job]) -> None:
        host, seen = self._host, [pool_history.so_far(job, time.time()) for job in jobs]
        self._open = OpenJobs(seen, pool_history.present_boot(host), present_driver_load(host), self._last_number)
        self._saved_at = time.monotonic()
        pool_history.save_open(host, self._open)
