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
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from migd.core.errors import MigdError
from migd.core.model import Gpu, Holder, Process
from migd.core.seen import SeenGpu, SeenHolder, SeenSlice
from migd.state import store
from migd.system import files, log, process
from migd.system.host import Host
from migd.system.locks import try_lock

FOLDER = f"{store.RUNTIME}/leases"
UNKNOWN_HOLDER = "a lease of `migd run`"
PROBE_TRIES, PROBE_PAUSE = 10, 0.002  # asking about a lease holds its lock for a few microseconds
TABLE_READINGS = 5
KEEPER_POLL = 0.05  # only on kernels before 5.3, which cannot signal the end of another process


def with_leases(host: Host, gpus: Sequence[SeenGpu]) -> list[SeenGpu]:
    """Leases come and go without migd, so they are never stored, and are added when somebody asks."""

    def completed(gpu: SeenGpu, slice_: SeenSlice) -> SeenSlice:
        leaser = holder(host, gpu.index, slice_.uuid, slice_.place) if slice_.uuid else None
        if not leaser:
            return slice_
        lease, users = SeenHolder.of(leaser), slice_.users or []
        if all(user.pid != lease.pid for user in users):
            users = [*users, lease]
        return replace(slice_, users=users, lease=lease)

    return [replace(gpu, slices=[completed(gpu, slice_) for slice_ in gpu.slices]) for gpu in gpus]


def path(host: Host, uuid: str) -> Path:
    return host.path(FOLDER) / uuid.replace("/", "_")  # before R470, a slice's UUID had slashes


def offer(host: Host, gpus: Sequence[Gpu]) -> None:
    """Leave one file for each slice. A file that is in use stays, since its GPU may only be out of reach for now."""
    wanted = {path(host, compute.uuid) for gpu in gpus for instance in gpu.instances for compute in instance.computes}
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
    found = []
    for gpu in gpus:
        for instance in gpu.instances:
            device = f"{instance.profile.name} at slice {instance.start}"
            for compute in instance.computes:
                if lease := holder(host, gpu.index, compute.uuid, device):
                    found.append(lease._replace(instance=instance.id, compute=compute.id))
    return found


def holder(host: Host, index: int, uuid: str, device: str) -> Holder | None:
    """Who leases this slice, if anyone does."""
    if not is_leased(host, uuid):
        return None
    pid = _locker(host, path(host, uuid))
    if not pid:
        return Holder(index, UNKNOWN_HOLDER, job=True, device=device)
    from migd.gpu import holders  # not before now, since a free slice should cost `migd run` no time

    as_a_job = Gpu(index, "", processes=(Process(pid, None, None),))
    return holders.jobs(host, [as_a_job])[0]._replace(device=device)


def is_leased(host: Host, uuid: str) -> bool:
    return _is_held(path(host, uuid))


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


def keep_for_life(descriptor: int) -> None:
    """Have a small process hold the lock for exactly as long as this one lives, whatever program it becomes.

    The command cannot simply inherit the file. It might close it, or pass it to a child that outlives it.
    """
    pid, identity = os.getpid(), process.own_identity()

    def keep() -> None:
        _await_end(pid, identity)
        os.close(descriptor)

    def detach() -> None:
        # Signals for the command's terminal, group or unit must not end the lease while the command tidies up.
        os.setsid()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.chdir("/")
        # Whoever reads the command's output waits until every copy of the stream is closed.
        highest = max(map(int, os.listdir("/proc/self/fd")))
        os.closerange(0, descriptor)
        os.closerange(descriptor + 1, highest + 1)
        process.fork(keep, if_orphaned=None)  # a second time, so that the command has no child that it did not start

    with suppress(ChildProcessError):  # the caller may have left SIGCHLD ignored
        if os.waitpid(process.fork(detach, if_orphaned=None), 0)[1]:
            raise OSError("cannot start the process that keeps the lease")


def _await_end(pid: int, identity: str) -> None:
    try:
        select.select([os.pidfd_open(pid)], [], [])
    except (AttributeError, OSError):
        process.wait_until(lambda: not process.alive(identity), math.inf, KEEPER_POLL)
