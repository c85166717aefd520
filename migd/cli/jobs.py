"""`migd jobs`, `migd cancel` and `migd extend`. They need no root."""

import math
import re
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import field

from migd.cli import output
from migd.core.errors import BadInput, quote
from migd.core.frozen import frozen
from migd.core.model import name_gpus
from migd.gpu import holders
from migd.pool import wire
from migd.state import pool, pool_history, store
from migd.state.pool_history import TIME_LIMIT, OpenJobs, PastJob
from migd.system import procfs
from migd.system.host import Host

RUNNING, WAITING, ENDED = "running", "waiting", "ended"
# Without --since, a note tells of the jobs that a limit has ended this lately.
LATELY, LATELY_BYTES, MOST_NOTED = 86400.0, 2**18, 5
MOST_PROCESSES_SHOWN, MOST_CHARACTERS = 10, 60


@frozen
class JobProcess:
    pid: int
    command: str | None  # None where /proc hides it


@frozen
class JobRow:
    """The fields are those of `--json`."""

    id: str
    user: str
    state: str
    profile: str  # for one that waits, what it has asked for
    since: float
    gb: int | None = None
    gpus: list[int] = field(default_factory=list)
    until: float | None = None
    ended: float | None = None
    why: str | None = None  # it has ended, or is being ended
    pids: list[int] = field(default_factory=list)
    processes: list[JobProcess] = field(default_factory=list)


@frozen
class UserTotal:
    user: str
    jobs: int
    hours: float
    gb_hours: float


def jobs(options: Namespace, host: Host) -> None:
    now = time.time()
    running, just_ended = _of_the_records(host, now)
    # A request is still in the line while its job is being started.
    line = [waiter for waiter in pool.waiters(host) if waiter.number not in {row.id for row in running}]
    waiting = [JobRow(w.number, holders.user_name(host, w.uid), WAITING, w.wanted, w.since) for w in line]
    start = now - (LATELY if options.since is None else options.since)
    past = pool_history.read(host, LATELY_BYTES if options.since is None else None)
    written = {job.name for job in past}
    past += [job for job in just_ended if job.name not in written]
    ended = [_ended(job) for job in sorted(past, key=lambda job: job.ended) if job.ended >= start]
    rows = [*running, *waiting, *(() if options.since is None else ended)]
    totals = None if options.since is None else _totals([*running, *ended], start, now)
    if options.json:
        output.emit(host, {"jobs": rows, "users": totals})
        return
    _show(rows) if rows else print("no job runs or waits" if pool.exists(host) else "this node has no pool")
    if totals:
        print()
        sums = [(total.user, total.jobs, f"{total.hours:.1f}", f"{total.gb_hours:.1f}") for total in totals]
        output.table([("user", "jobs", "hours", "gigabyte-hours"), *sums])
    for row in [row for row in ended if row.why == TIME_LIMIT and options.since is None][-MOST_NOTED:]:
        output.say(f"its time limit ended job {row.id} of {row.user} at {output.moment(row.ended or 0)}", "Note: ")


def cancel(options: Namespace, host: Host) -> None:
    _order(host, wire.Order(wire.CANCEL, options.id))


def extend(options: Namespace, host: Host) -> None:
    if not options.time:
        raise BadInput("the time to add must be more than 0")
    _order(host, wire.Order(wire.EXTEND, options.id, math.ceil(options.time)))


def _order(host: Host, order: wire.Order) -> None:
    if not re.fullmatch(wire.JOB_ID, order.id):
        raise BadInput(f"{quote(order.id)} is no job's id; `migd jobs` shows those")
    if host.simulated:
        from migd.pool.simulated import give_order
    else:
        from migd.pool.client import give_order
    output.say(give_order(host, order))


def _of_the_records(host: Host, now: float) -> tuple[list[JobRow], list[PastJob]]:
    """Those that run, and those whose end the service may not have written down yet, as after a reboot."""
    stored, present, terms = pool.stored_jobs(host), pool.jobs(host), store.load(host, pool.Terms)
    running, ended = [], store.load(host, OpenJobs).vanished(host, {job.name for job in stored})
    for job in sorted(stored, key=lambda job: job.since):
        term = terms.of(job)
        if pids := job.pids(host) if job in present else []:
            processes = [JobProcess(pid, procfs.command_line(host, pid) or None) for pid in pids]
            facts = (job.profile, job.since, job.gb, job.indexes, term.until)
            running.append(JobRow(job.id, job.user, RUNNING, *facts, None, term.why or None, pids, processes))
        elif job.process:
            ended.append(pool_history.ended(host, job, term, now))
    return running, ended


def _ended(job: PastJob) -> JobRow:
    return JobRow(job.id, job.user, ENDED, job.profile, job.since, job.gb, job.gpus, ended=job.ended, why=job.why)


def _totals(rows: Sequence[JobRow], start: float, now: float) -> list[UserTotal]:
    """Only the hours since the start count, so that the sums of two months add up."""
    by_user: dict[str, list[tuple[float, int]]] = {}
    for row in rows:
        hours = max((row.ended or now) - max(row.since, start), 0) / 3600
        by_user.setdefault(row.user, []).append((hours, row.gb or 0))
    totals = [
        UserTotal(user, len(own), sum(hours for hours, _ in own), sum(hours * gb for hours, gb in own))
        for user, own in by_user.items()
    ]
    return sorted(totals, key=lambda total: -total.gb_hours)


def _show(rows: Sequence[JobRow]) -> None:
    cells: list[tuple[str, ...]] = [("id", "user", "slice", "GPU", "start", "end", "state")]
    for row in rows:
        end, where = row.ended or row.until, name_gpus(row.gpus).partition(" ")[2].replace(" ", "")
        state = row.why if row.ended else f"ending: {row.why}" if row.why else row.state
        times = (output.moment(row.since), output.moment(end) if end else "-")
        cells.append((row.id, row.user, row.profile, where or "-", *times, state or ""))
    output.table(cells, below=[[], *map(_processes, rows)])


def _processes(row: JobRow) -> list[str]:
    lines = [f"{each.pid} {each.command or ''}".strip() for each in row.processes[:MOST_PROCESSES_SHOWN]]
    lines = [line if len(line) <= MOST_CHARACTERS else f"{line[: MOST_CHARACTERS - 3]}..." for line in lines]
    rest = len(row.processes) - len(lines)
    return [*lines, f"and {rest} more"] if rest else lines
