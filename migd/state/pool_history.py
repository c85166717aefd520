"""The pool's jobs that have ended, one to a line. Anybody may read it, so it has no command."""

import json
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, get_origin

from migd.core.frozen import frozen
from migd.state import store
from migd.state.node import present_driver_load
from migd.state.pool import Job, Term
from migd.system import files, log
from migd.system.host import Host

PATH = f"{store.STATE}/pool-history.jsonl"
MOST_BYTES = 2**24  # beyond this the older half goes; a job takes about 200 bytes

# Why a job has ended.
FINISHED, TIME_LIMIT, CANCELLED, SERVICE_STOPPED = "finished", "time limit", "cancelled", "service stopped"
REBOOT, DRIVER_RELOAD, UNKNOWN = "reboot", "driver reload", "unknown"


@frozen
class PastJob:
    name: str
    id: str
    user: str
    profile: str
    gb: int
    gpus: list[int]
    since: float
    ended: float  # for one that runs, when it was last seen to
    why: str


_TYPES: dict[str, Any] = {each.name: get_origin(each.type) or each.type for each in fields(PastJob)}


@dataclass
class OpenJobs(store.Record):
    """Those that run. A reboot takes their own records away, and these then tell for how long they ran."""

    PATHS = (f"{store.STATE}/pool-running.json",)
    jobs: list[PastJob] = field(default_factory=list)
    boot: str = ""
    driver: str = ""
    last_number: int = 0  # that a request has been given

    def vanished(self, host: Host, recorded: Collection[str]) -> list[PastJob]:
        """Those that have no record any more, and whose end nobody has seen."""
        if not (gone := [job for job in self.jobs if job.name not in recorded]):
            return []
        same_boot = DRIVER_RELOAD if self.driver != present_driver_load(host) else UNKNOWN
        return [replace(job, why=REBOOT if self.boot != present_boot(host) else same_boot) for job in gone]


def present_boot(host: Host) -> str:
    return files.kernel_text(host.path("/proc/sys/kernel/random/boot_id"))


def so_far(job: Job, now: float) -> PastJob:
    return PastJob(job.name, job.id, job.user, job.profile, job.gb, job.indexes, _tenths(job.since), _tenths(now), "")


def ended(host: Host, job: Job, term: Term, now: float) -> PastJob:
    was_ended_by_systemd = term.deadline is None and term.until is not None and now >= term.until and job.scope
    usual = FINISHED if job.counts_in(present_driver_load(host)) else DRIVER_RELOAD
    return replace(so_far(job, now), why=term.why or (TIME_LIMIT if was_ended_by_systemd else usual))


def save_open(host: Host, record: OpenJobs) -> None:
    """It is not synced, since the pool's loop would wait for the disk."""
    path = host.path(OpenJobs.PATHS[0])
    try:
        files.write(path, store.encoded(record), durable=False)
    except OSError as error:
        log.warning(f"cannot write {path}: {error.strerror}")


def append(host: Host, jobs: Sequence[PastJob]) -> None:
    """Like any record, it costs a warning and never a job."""
    path, new = host.path(PATH), b"".join(store.encoded(job) + b"\n" for job in jobs)
    try:
        with open(files.open_file(path, os.O_RDWR | os.O_APPEND | os.O_CREAT), "r+b") as file:
            os.fchmod(file.fileno(), 0o644)
            size = file.seek(0, os.SEEK_END)
            # A line that was cut short has no end, and must not swallow the next.
            file.write(new if not size or os.pread(file.fileno(), 1, size - 1) == b"\n" else b"\n" + new)
        if size + len(new) > MOST_BYTES:
            files.write(path, _tail(host, MOST_BYTES // 2), durable=False)
    except OSError as error:
        log.warning(f"cannot write {path}: {error.strerror}")


def read(host: Host, most_bytes: int | None = None) -> list[PastJob]:
    """Oldest first. A damaged line costs no other. A crash may have had a job written twice."""
    found: dict[str, PastJob] = {}
    for line in _tail(host, most_bytes or 2 * MOST_BYTES).split(b"\n"):
        # By hand, since dacite would take seconds over a full file.
        with suppress(ValueError, RecursionError):
            data = json.loads(line.strip(b"\0"))  # a power cut can leave zeros in a file
            is_known = isinstance(data, dict) and data.get("version") == store.VERSION
            if is_known and all(isinstance(data.get(key), kind) for key, kind in _TYPES.items()):
                found.setdefault(data["name"], PastJob(**{key: data[key] for key in _TYPES}))
    return [*found.values()]


def _tail(host: Host, most_bytes: int) -> bytes:
    """Whole lines."""
    try:
        with open(files.open_file(host.path(PATH)), "rb") as file:
            is_cut = file.seek(max(file.seek(0, os.SEEK_END) - most_bytes, 0))
            return file.read().partition(b"\n")[2] if is_cut else file.read()
    except FileNotFoundError:
        return b""


def _tenths(time: float) -> float:
    return round(float(time), 1)
