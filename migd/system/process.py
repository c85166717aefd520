"""Signals, waiting, forking and liveness."""

import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from migd.core.errors import Interrupted
from migd.system import log
from migd.system.files import kernel_text

T = TypeVar("T")

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_SYS_PIDFD_OPEN = 434  # on every architecture that NVIDIA supports
_stop_signals: list[int] = []
_finishing = False
_tolerated = 0
held_locks: list[int] = []  # descriptors that a system tool inherits, so that one which hangs keeps the lock


def defer_stop_signals() -> None:
    """From now on SIGTERM, Ctrl-C and a lost terminal only take effect at `check_stop`."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: _stop_signals.append(received))


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Work that must be finished once it is begun. A signal that comes meanwhile takes effect afterwards."""
    global _finishing
    before, _finishing = _finishing, True
    try:
        yield
    finally:
        _finishing = before


@contextmanager
def until_a_second_stop() -> Iterator[None]:
    """Work that the first Ctrl-C calls for, and that only another one ends."""
    global _tolerated
    before, _tolerated = _tolerated, 1
    try:
        yield
    finally:
        _tolerated = before


def stopping() -> bool:
    return len(_stop_signals) > _tolerated and not _finishing


def check_stop() -> None:
    if stopping():
        raise Interrupted(f"stopped by {signal.Signals(_stop_signals[0]).name}")


def pause(seconds: float) -> None:
    """Sleep, but raise Interrupted promptly."""
    deadline = time.monotonic() + seconds
    check_stop()
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
        check_stop()


def wait_until(look: Callable[[], T], seconds: float, every: float) -> T:
    """The first answer that is true, or the last one when the time is up. Raises Interrupted."""
    deadline = time.monotonic() + seconds
    while not (answer := look()) and (left := deadline - time.monotonic()) > 0:
        pause(min(every, left))
    return answer


def fork(work: Callable[[], object], name: str = "", if_orphaned: int | None = signal.SIGKILL) -> int:
    """Do this in a child, and give its id. The child gets the signal `if_orphaned` when this process dies."""
    parent = os.getpid()
    if child := os.fork():
        return child
    status = 1
    try:
        signal.set_wakeup_fd(-1)  # or its signals would reach the daemon's loop
        if if_orphaned:
            end_with(parent, if_orphaned)
        if name:
            _rename(name)
        work()
        status = 0
    except BaseException:
        import traceback

        log.error(traceback.format_exc())
    finally:
        os._exit(status)


def detach(work: Callable[[], object], descriptors: Collection[int] = ()) -> None:
    """Do this in a process that is nobody's child, has only these files open, and has every signal blocked."""

    def middle() -> None:
        # Signals for the caller's terminal, group or unit must not end it while the caller tidies up.
        os.setsid()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        os.chdir("/")
        # Whoever reads the caller's output waits until every copy of the stream is closed.
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - set(descriptors):
            with suppress(OSError):
                os.close(descriptor)
        for _ in range(3):  # or the next files to be opened would pass for its streams
            os.open(os.devnull, os.O_RDWR)
        fork(work, if_orphaned=None)  # a second time, so that a command has no child that it did not start

    with suppress(ChildProcessError):  # the caller may have left SIGCHLD ignored
        if os.waitpid(fork(middle, if_orphaned=None), 0)[1]:
            raise OSError("cannot start the process that stays beside the command")


def end_with(parent: int, number: int = signal.SIGKILL) -> None:
    """In a new child: have the kernel send this signal when the parent dies, even by kill -9."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os._exit(1)


def _rename(name: str) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def pidfd(pid: int) -> int:
    """As `os.pidfd_open`. It raises OSError before Linux 5.3."""
    return descriptor_from_libc("syscall", _SYS_PIDFD_OPEN, pid, 0)


def descriptor_from_libc(function: str, *args: int | bytes) -> int:
    """For the calls that `os` lacks in conda's builds of Python."""
    import ctypes

    descriptor: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*args)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def pids() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())


def identity(pid: int, until_reaped: bool = False) -> str:
    """Tells a process from a later one with its id. Empty if it has ended, or else once its parent has reaped it."""
    fields = kernel_text(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()
    return f"{pid}:{fields[19]}" if fields and (until_reaped or fields[0] not in "ZX") else ""


def own_identity() -> str:
    return identity(os.getpid())


def alive(known: str) -> bool:
    pid = known.partition(":")[0]
    if not pid.isdecimal():
        return False
    return identity(int(pid)) == known or _is_hidden(int(pid))


def _is_hidden(pid: int) -> bool:
    """Where /proc hides other users' processes, the kernel still says that there is one which we may not signal."""
    try:
        os.kill(pid, 0)
    except PermissionError:
        return not identity(pid) and not os.access(f"/proc/{pid}/stat", os.R_OK)
    except (OSError, OverflowError):
        pass
    return False


def exists(pid: int) -> bool:
    return bool(identity(pid)) or _is_hidden(pid)
