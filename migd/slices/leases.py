"""Leases: one user's claim on one slice, as a flock on an empty file of root's.

Users can only open these files for reading, so root never reads, follows or writes anything of theirs. Nor does
root ever wait for one of these locks: it only asks whether they are held.

A run and a new lease cannot miss each other, because each announces itself before it looks for the other. The run
closes a GPU and then looks for leases. The user locks a file and then looks whether its GPU is closed.
"""

import errno
import fcntl
import math
import os
import re
import select
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from migd.core.errors import MigdError
from migd.core.model import Fault, Gpu, Holder, Instance, known_devices
from migd.state import pool, store
from migd.system import files, log, process
from migd.system.host import Host
from migd.system.locks import try_lock

FOLDER = f"{store.RUNTIME}/leases"
UNKNOWN_HOLDER = "a lease of `migd run`"
UNRECORDED_JOB = "a pool job whose record is lost"
PROBE_TRIES, PROBE_PAUSE = 10, 0.002  # asking about a lease holds its lock for a few microseconds
TABLE_READINGS = 5
_BYTE_LOCK = struct.Struct("hhqqi4x")  # struct flock
KEEPER_POLL = 0.05  # only on kernels before 5.3, which cannot signal the end of another process


def path(host: Host, uuid: str) -> Path:
    return host.path(FOLDER) / uuid.replace("/", "_")  # before R470, a slice's UUID had slashes


def offer(host: Host, gpus: Sequence[Gpu]) -> None:
    """Leave one file for each slice and whole GPU. One that is in use stays: its GPU may only be out of reach."""
    wanted = {path(host, compute.uuid) for gpu in gpus for instance in gpu.instances for compute in instance.computes}
    wanted |= {path(host, gpu.uuid) for gpu in gpus if not gpu.mode and not gpu.fault}
    try:
        present = set(host.path(FOLDER).glob("*"))
        for file in wanted - present:
            descriptor = files.open_file(file, os.O_RDONLY | os.O_CREAT)
            os.fchmod(descriptor, 0o644)
            os.close(descriptor)
        for file in present - wanted:
            if not _is_held(file):
                files.remove(file)
    except (OSError, MigdError) as error:
        log.warning(f"cannot offer slices to `migd run`: {error}")


def find(host: Host, gpus: Sequence[Gpu]) -> list[Holder]:
    """Each lease, as a job on its slice."""
    found, jobs = [], pool.whole_gpu_jobs(host)
    for gpu in gpus:
        # Such a job has the lock too, but that names a helper process, which its user could end.
        if gpu.uuid in jobs:
            found.append(jobs[gpu.uuid].as_holder(host, gpu.index))
        elif gpu.uuid and not gpu.mode and (lease := holder(host, gpu.index, gpu.uuid, "")):
            found.append(lease)
        for instance in gpu.instances:
            device = f"{instance.profile.name} at slice {instance.start}"
            for compute in instance.computes:
                if lease := holder(host, gpu.index, compute.uuid, device):
                    found.append(lease._replace(instance=instance.id, compute=compute.id))
    return found + of_the_pool(host, gpus) + _on_unreadable_gpus(host, gpus)


def _on_unreadable_gpus(host: Host, gpus: Sequence[Gpu]) -> list[Holder]:
    """Their slices are unknown, so a lease of a slice that is on no other GPU may be there."""
    found = []
    for gpu in (gpu for gpu in gpus if gpu.fault_kind is Fault.UNREADABLE):
        offered = {file.name for file in host.path(FOLDER).glob("*")}
        uuids = sorted(offered - (known_devices(gpus) - {gpu.uuid}))
        found += [lease for uuid in uuids if (lease := holder(host, gpu.index, uuid, ""))]
        found += [job.as_holder(host, gpu.index) for job in pool.jobs(host) if gpu.uuid in job.gpus]
    return found


def of_the_pool(host: Host, gpus: Sequence[Gpu]) -> list[Holder]:
    """Each job in a pool, whether or not it has opened its slice."""
    jobs = pool.jobs(host) if any(gpu.pooled for gpu in gpus) else []

    def holder_of(gpu: Gpu, instance: Instance) -> Holder:
        unknown = Holder(
            gpu.index, UNRECORDED_JOB, job=True, device=f"{instance.profile.name} at slice {instance.start}"
        )
        found = next((job.as_holder(host, gpu.index) for job in jobs if job.has(gpu, instance)), unknown)
        return found._replace(instance=instance.id)

    return [holder_of(gpu, instance) for gpu in gpus for instance in gpu.pooled]


def holder(host: Host, index: int, uuid: str, device: str) -> Holder | None:
    """Who leases this slice, if anyone does."""
    if not is_leased(host, uuid):
        return None
    from migd.gpu import holders  # not before now, since a free slice should cost `migd run` no time

    pid = _locker(host, path(host, uuid))
    found = holders.job_of(host, index, pid, device) if pid else Holder(index, UNKNOWN_HOLDER, job=True, device=device)
    if signature := _signature(path(host, uuid)):
        found = found._replace(user=found.user or holders.user_name(host, signature[0]), since=signature[1])
    return found


def sign(descriptor: int) -> None:
    """Say who has a lease and since when, for readers from whom /proc hides other users.

    A user cannot write to the file, but can lock one byte of it, and anybody can ask which. The kernel drops that lock
    together with the lease, so it is never stale. It is the user's own word, and only ever shown.
    """
    where = (os.getuid() % 2**31) << 32 | int(time.time())
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _BYTE_LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, where, 1, 0))


def _signature(file: Path) -> tuple[int, float] | None:
    if (descriptor := _open(file)) is None:
        return None
    try:
        answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _BYTE_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    except OSError:
        return None
    finally:
        os.close(descriptor)
    kind, _, where, _, _ = _BYTE_LOCK.unpack(answer)
    return (where >> 32, float(where % 2**32)) if kind == fcntl.F_RDLCK else None


def is_leased(host: Host, uuid: str) -> bool:
    return _is_held(path(host, uuid))


def can_be_had(host: Host, uuid: str) -> bool:
    return path(host, uuid).exists() and not is_leased(host, uuid)


def _is_held(file: Path) -> bool:
    descriptor = _open(file)
    if descriptor is None:
        return False
    try:
        return not try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def _locker(host: Host, file: Path) -> int:
    """The process that took the lock, by the kernel's word. It is 0 for one in a process namespace out of sight."""
    try:
        found = file.stat()
    except OSError:
        return 0
    # The kernel hands its table out in pieces. While other locks come and go, a row can show twice or not at all.
    for _ in range(TABLE_READINGS):
        pids = _listed_lockers(host, found)
        if len(pids) == 1:
            return pids.pop()
    return 0


def _listed_lockers(host: Host, file: os.stat_result) -> set[int]:
    table = files.kernel_text(host.path("/proc/locks"))
    rows = re.findall(rf"(?m)^\d+: FLOCK +\w+ +WRITE +(\d+) (\w+:\w+):{file.st_ino} ", table)
    device = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}"
    on_this_device = {int(pid) for pid, where in rows if where == device}
    # On an overlay or on btrfs, the table has another device number than stat() gives.
    return on_this_device or {int(pid) for pid, _ in rows}


@contextmanager
def attempt(host: Host, uuid: str) -> Iterator[int | None]:
    """The locked file of a slice, or None if the slice is not to be had. The lease ends here unless it is kept."""
    descriptor = _open(path(host, uuid))
    if descriptor is None:
        yield None
        return
    try:
        # A file that root has removed in the meantime is one that nobody else will look at.
        yield descriptor if _take(descriptor) and os.fstat(descriptor).st_nlink else None
    finally:
        os.close(descriptor)


def _take(descriptor: int) -> bool:
    for _ in range(PROBE_TRIES):
        if try_lock(descriptor, fcntl.LOCK_EX):
            return True
        if not try_lock(descriptor, fcntl.LOCK_SH):
            return False
        # The lock was only shared, so somebody was asking about it.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        time.sleep(PROBE_PAUSE)
    return False


def _open(file: Path) -> int | None:
    """None if there is no such lease. Only root can put a link or a FIFO here, and even those do no harm."""
    try:
        return os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise MigdError(f"cannot open the lease {file}: {error.strerror}") from None


def keep_for_life(descriptors: Sequence[int]) -> None:
    """Have a small process hold these locks for exactly as long as this one lives, whatever program it becomes.

    The command cannot simply inherit the files. It might close them, or pass them to a child that outlives it.
    """
    pid, identity = os.getpid(), process.own_identity()

    def keep() -> None:
        try:
            select.select([process.pidfd(pid)], [], [])
        except OSError:
            process.wait_until(lambda: not process.alive(identity), math.inf, KEEPER_POLL)
        for descriptor in descriptors:
            os.close(descriptor)

    process.detach(keep, descriptors)
