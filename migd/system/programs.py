"""The one way to run another program: in a session of its own, with a deadline that holds even if it hangs."""

import os
import select
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from migd.system import process

MOST_OUTPUT = 32 * 2**20  # of each stream; the rest is read and dropped
STOP_GRACE = 8.0  # how long a stoppable program may still run after migd's SIGTERM
OUTPUT, ERRORS = 1, 2

Hearer = Callable[[int, bytes], None]  # gets the number of a stream and more of its text; an empty piece ends it


class Exit(NamedTuple):
    status: int | None  # None: its time ran out
    output: str
    errors: str

    @property
    def said(self) -> str:
        """All of it, on one line."""
        return " ".join(f"{self.output} {self.errors}".split())


def run(
    argv: Sequence[str],
    timeout: float,
    environment: Mapping[str, str],
    folder: str | None = "/",
    keeps_lock: bool = False,
    stoppable: bool = False,
    hear: Hearer | None = None,
) -> Exit:
    """Raises OSError if it cannot be started. Whatever it leaves running is ended.

    One that `keeps_lock` keeps the next run out for as long as it hangs. One that is `stoppable` ends with migd. Any
    other is out of reach of Ctrl-C, which must not cut a GPU reset short.
    """
    import subprocess

    child = subprocess.Popen(
        argv,
        env=environment,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        pass_fds=process.held_locks if keeps_lock else (),
        preexec_fn=partial(process.end_with, os.getpid()) if stoppable else None,
    )
    assert child.stdout
    assert child.stderr
    streams = _Streams({child.stdout.fileno(): OUTPUT, child.stderr.fileno(): ERRORS}, hear)
    deadline = time.monotonic() + timeout
    with child.stdout, child.stderr:
        try:
            # WNOWAIT keeps its id, and so its session's, from being reused before the session is ended.
            while not (ended := os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                if stoppable and process.stopping():
                    deadline = min(deadline, time.monotonic() + STOP_GRACE)
                if time.monotonic() > deadline:
                    break
                streams.read(0.05 if streams.open else 0.002)
        finally:
            _end_session(child.pid)
            streams.finish()
            with suppress(subprocess.TimeoutExpired):
                child.wait(1)  # no longer, since one that is stuck in the driver cannot die
    return Exit(child.returncode if ended else None, streams.text(OUTPUT), streams.text(ERRORS))


class _Streams:
    def __init__(self, numbers: dict[int, int], hear: Hearer | None) -> None:
        self.open = numbers  # by descriptor
        self._hear = hear or (lambda number, piece: None)
        self._data = {OUTPUT: bytearray(), ERRORS: bytearray()}

    def read(self, timeout: float) -> bool:
        ready = select.select(list(self.open), [], [], timeout)[0]
        for descriptor in ready:
            number, piece = self.open[descriptor], os.read(descriptor, 2**16)
            if not piece:
                del self.open[descriptor]
            elif len(self._data[number]) < MOST_OUTPUT:
                self._data[number] += piece
                self._hear(number, piece)
        return bool(ready)

    def finish(self) -> None:
        deadline = time.monotonic() + 1  # a child in another session may go on writing
        while self.read(0) and time.monotonic() < deadline:
            pass
        for number in self._data:
            self._hear(number, b"")

    def text(self, number: int) -> str:
        return self._data[number].decode(errors="replace")


def _end_session(leader: int) -> None:
    """Its own group first, then those that programs such as `timeout` make for themselves."""
    with suppress(ProcessLookupError, PermissionError):  # without CAP_KILL, one that changed user is out of reach
        os.killpg(leader, signal.SIGKILL)
    for pid in process.pids():
        with suppress(OSError):
            if os.getsid(pid) == leader:
                os.killpg(os.getpgid(pid), signal.SIGKILL)
