"""The locks. They are flocks that only root can open, and they end with their last holder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from migd.core.errors import MigdError
from migd.system import files, log, process
from migd.system.host import Host

_RUN = "/run/migd/lock"  # one run at a time
_DRAIN = "/run/migd/drain.lock"  # one drain or undrain at a time
_NEEDS = "/run/migd/needs.lock"  # one writer at a time of what waiting changes need
_UNITS = "/run/migd/units.lock"  # one writer at a time of the units that are awaited
_GPUS = "/run/migd/gpus.lock"  # keeps migd's own readers off the GPUs during a change


@contextmanager
def run_lock(host: Host, timeout: float) -> Iterator[None]:
    """A driver worker inherits this lock, so one that hangs keeps the next run out until it has died."""
    with _exclusive(host, _RUN, timeout) as descriptor:
        process.held_locks.append(descriptor)
        try:
            yield
        finally:
            process.held_locks.remove(descriptor)


@contextmanager
def run_lock_if_free(host: Host) -> Iterator[bool]:
    """Says whether it was had. This is for a moment's writing, so it neither waits long nor tells of waiting."""
    try:
        descriptor = _open(host, _RUN)
    except OSError:
        yield True  # then no run can begin either
        return
    try:
        yield _take(descriptor, fcntl.LOCK_EX, 0.5)
    finally:
        os.close(descriptor)


@contextmanager
def drain_lock(host: Host, timeout: float) -> Iterator[None]:
    """Drains begin and end outside the run's lock too. Without this, one run could undrain under another."""
    with _exclusive(host, _DRAIN, timeout):
        yield


@contextmanager
def needs_lock(host: Host) -> Iterator[None]:
    with _exclusive(host, _NEEDS, 10.0):
        yield


@contextmanager
def units_lock(host: Host) -> Iterator[None]:
    """A unit has to be started again even if a stop has been asked for, or /run has no room for this lock."""
    with ExitStack() as stack:
        with suppress(MigdError), process.uninterrupted():
            stack.enter_context(_exclusive(host, _UNITS, 10.0))
        yield


@contextmanager
def _exclusive(host: Host, name: str, timeout: float) -> Iterator[int]:
    try:
        descriptor = _open(host, name)
    except OSError as error:
        raise MigdError(f"cannot open the lock {host.path(name)}: {error.strerror}") from None
    try:
        if not _take(descriptor, fcntl.LOCK_EX, 0.5):
            log.info("waiting for another run of migd to finish")
            if not _take(descriptor, fcntl.LOCK_EX, timeout - 0.5):
                raise MigdError(
                    f"another run of migd still holds {host.path(name)} after {timeout:g} s; "
                    "`migd status` shows what it is doing"
                )
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def gpus_lock(host: Host, timeout: float, changing: bool) -> Iterator[None]:
    """A courtesy, since an attached reader would make a reset fail. Without it, things go on all the same."""
    try:
        descriptor = _open(host, _GPUS)
    except OSError:
        yield
        return
    try:
        _take(descriptor, fcntl.LOCK_EX if changing else fcntl.LOCK_SH, timeout)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _open(host: Host, name: str) -> int:
    return files.open_file(host.path(name), os.O_RDONLY | os.O_CREAT)


def _take(descriptor: int, kind: int, timeout: float) -> bool:
    return process.wait_until(lambda: try_lock(descriptor, kind), timeout, every=0.02)


def try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
