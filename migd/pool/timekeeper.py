"""When jobs are ended: at their time, at their user's word, or with their service.

The deadlines are kept here and not by systemd, since version 252 cannot lengthen the time of a running scope.
"""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

from migd.core.errors import BadInput, MigdError
from migd.core.settings import Settings
from migd.core.times import spell_seconds
from migd.pool import origin
from migd.pool.queue import unknown_limits
from migd.state import store
from migd.state.pool import Job, NotStored, Term, Terms
from migd.state.pool_history import CANCELLED, SERVICE_STOPPED, TIME_LIMIT
from migd.system import log, procfs
from migd.system.bus import CallRefused, SystemBus
from migd.system.host import Host
from migd.system.scopes import Scopes

KILL_AFTER = 30.0  # from the SIGTERM to the SIGKILL
KILL_AGAIN = 60.0  # a process that is stuck in the driver can take long to die
SETTLE_TIME = 5.0  # for the processes of a stopped service to die, so that its next life finds their room


class Blow(NamedTuple):
    """A signal that is due."""

    job: Job
    number: signal.Signals


class Timekeeper:
    def __init__(self, host: Host) -> None:
        self._host, self.terms = host, store.load(host, Terms)
        self._settles: dict[str, float] = {}  # by job

    def due(self, living: Sequence[Job], now: float) -> list[Blow]:
        blows = []
        for job in living:
            term, has_members = self.terms.of(job), bool(job.scope and procfs.members(self._host, job.scope))
            if not term.why and term.deadline is not None and now >= term.deadline:
                limit = spell_seconds(round((term.until or 0) - job.since))
                log.info(f"job {job.id} of {job.user} has reached its time limit of {limit}, and is being ended")
                self._set(job, term := replace(term, why=TIME_LIMIT))
            # Members show that the cgroups can be seen at all, so that one which is missing has really gone.
            if job.tie and has_members and job.name not in self._settles and origin.has_lapsed(self._host, job.tie):
                log.info(f"job {job.id} of {job.user} is killed, since its service has stopped and left it behind")
                self._settles[job.name] = now + SETTLE_TIME
                self._set(job, term := replace(term, why=term.why or SERVICE_STOPPED, kill_at=now))
            if term.why and (has_members or not job.scope) and (term.kill_at is None or now >= term.kill_at):
                blows.append(Blow(job, signal.SIGTERM if term.kill_at is None else signal.SIGKILL))
        return blows

    def note_sent(self, blow: Blow, now: float) -> None:
        """A job's time to stop counts from its SIGTERM, however late an outage has made that."""
        term = self.terms.of(blow.job)
        if blow.number == signal.SIGKILL:
            self._set(blow.job, replace(term, kill_at=now + KILL_AGAIN))
        elif term.kill_at is None:
            self._set(blow.job, replace(term, kill_at=now + KILL_AFTER))

    def is_settling(self, now: float) -> bool:
        return any(now < until for until in self._settles.values())

    def keep_only(self, jobs: Sequence[Job]) -> None:
        names = {job.name for job in jobs}
        self._settles = {name: until for name, until in self._settles.items() if name in names}
        if self.terms.changed.keys() - names:
            self.terms = Terms({name: term for name, term in self.terms.changed.items() if name in names})
            store.save(self._host, self.terms)

    def cancel(self, job: Job, uid: int) -> str:
        require_owner(job.id, job.uid, uid)
        if job.has_left_its_scope(self._host):
            raise MigdError(f"job {job.id} has left its scope, so migd cannot end it; `kill {job.pid}` does")
        if self.terms.of(job).why:
            return f"job {job.id} is being ended already"
        log.info(f"job {job.id} of {job.user} is cancelled by {job.user if uid == job.uid else 'root'}")
        self._set(job, replace(self.terms.of(job), why=CANCELLED))
        return f"job {job.id} gets SIGTERM now, and SIGKILL in {KILL_AFTER:g} s if it still runs"

    def extend(self, job: Job, uid: int, seconds: int, settings: Settings) -> str:
        require_owner(job.id, job.uid, uid)
        term = self.terms.of(job)
        if term.why:
            raise BadInput(f"job {job.id} is being ended already")
        if term.until is None:
            raise BadInput(f"job {job.id} has no time limit")
        if term.deadline is None:
            raise BadInput(f"job {job.id} was started by an earlier release of migd, and its time cannot be changed")
        total, most = round(term.until - job.since) + seconds, settings.pool_max_time
        if uid != 0 and (unknown := unknown_limits(settings)):
            raise unknown
        if uid != 0 and most and total > most:
            raise BadInput(
                f"job {job.id} would run for {spell_seconds(total)}, and only root may give it more than "
                f"{spell_seconds(most)} (MIGD_POOL_MAX_TIME)"
            )
        if not self._set(job, Term(term.until + seconds, term.deadline + seconds)):
            self._set(job, term)  # or a restart of the service would break the promise
            raise NotStored(f"cannot write {self._host.path(Terms.PATHS[0])}")
        end = time.strftime("%b %d %H:%M", time.localtime(term.until + seconds))
        log.info(text := f"job {job.id} of {job.user} may now run for {spell_seconds(total)}, until {end}")
        return text

    def _set(self, job: Job, term: Term) -> bool:
        self.terms = Terms(self.terms.changed | {job.name: term})
        return store.save(self._host, self.terms)


def require_owner(id_: str, owner: int, uid: int) -> None:
    if uid not in (0, owner):
        raise BadInput(f"job {id_} is not yours; only its user and root may change it")


def send(host: Host, blow: Blow) -> None:
    """Through systemd, since the service may signal no user. SIGCONT lets a job that is stopped act on its SIGTERM."""
    numbers = [blow.number, signal.SIGCONT] if blow.number == signal.SIGTERM else [blow.number]
    if host.simulated:
        for pid in blow.job.pids(host):
            with suppress(ProcessLookupError):
                for number in numbers:
                    os.kill(pid, number)
        return
    with closing(Scopes(SystemBus())) as scopes, suppress(CallRefused):  # it has ended by itself meanwhile
        for number in numbers:
            scopes.signal(os.path.basename(blow.job.scope), number)
