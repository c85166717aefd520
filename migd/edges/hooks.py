"""Running one hook: with a deadline, its output in the log, and no children left behind."""

import os
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress

from migd.core.errors import MigdError
from migd.core.hooks import Hook, HookPoint
from migd.edges import log, process
from migd.edges.host import search_path

MOST_OUTPUT = 256 * 2**10  # of each stream; the rest is read and dropped
STOP_GRACE = 8.0  # how long a hook may still run after SIGTERM


class _Stream:
    def __init__(self, title: str, logged: bool) -> None:
        self.title, self.logged = title, logged
        self.lines: list[str] = []
        self.size = 0
        self.rest = b""

    def feed(self, data: bytes) -> None:
        """Takes more output; an empty piece ends it."""
        self.size += len(data)
        if self.size - len(data) > MOST_OUTPUT and data:
            return
        *lines, self.rest = (self.rest + (data or b"\n")).split(b"\n")
        for line in filter(None, (each.decode(errors="replace").rstrip() for each in lines)):
            self.lines.append(line)
            (log.info if self.logged else log.debug)(f"{self.title}: {line}")


def run(point: HookPoint, hook: Hook, variables: Mapping[str, str], timeout: float) -> list[str]:
    """Gives the lines of its standard output. The answer of `inspect` is kept out of the log."""
    title = f"{point.value} hook {hook.command}"
    found = shutil.which(hook.command, path=search_path())
    parent = os.getpid()
    try:
        child = subprocess.Popen(
            [hook.command if "/" in hook.command else found or hook.command, *hook.args],
            env=dict(hook.envs) | dict(variables),
            cwd=hook.workdir or None,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=lambda: process.end_with(parent),
        )
    except (OSError, ValueError) as error:
        raise MigdError(f"{title} cannot run: {error}") from None
    assert child.stdout
    assert child.stderr
    output, errors = _Stream(title, point is not HookPoint.INSPECT), _Stream(title, True)
    streams = {child.stdout.fileno(): output, child.stderr.fileno(): errors}
    deadline = time.monotonic() + timeout
    try:
        # WNOWAIT keeps its id, and so its session's, from being reused before the session is ended.
        while not (ended := os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            if process.stopping():
                deadline = min(deadline, time.monotonic() + STOP_GRACE)
            if time.monotonic() > deadline:
                break
            _read(streams, 0.05 if streams else 0.002)
    finally:
        _end_session(child.pid)
        deadline = time.monotonic() + 1
        while _read(streams, 0) and time.monotonic() < deadline:
            pass
        output.feed(b"")
        errors.feed(b"")
        child.stdout.close()
        child.stderr.close()
        with suppress(subprocess.TimeoutExpired):
            child.wait(1)
    if not ended:
        process.check_stop()
        raise MigdError(f"{title} timed out after {timeout:g} s (MIGD_HOOK_TIMEOUT)")
    if child.returncode:
        last = (errors.lines or output.lines)[-1:]
        raise MigdError(": ".join([f"{title} failed with status {child.returncode}", *(each[:300] for each in last)]))
    return output.lines


def _end_session(leader: int) -> None:
    """Its own group first, then those that programs such as `timeout` make for themselves."""
    with suppress(ProcessLookupError, PermissionError):  # without CAP_KILL, one that changed user is out of reach
        os.killpg(leader, signal.SIGKILL)
    for pid in process.pids():
        with suppress(OSError):
            if os.getsid(pid) == leader:
                os.killpg(os.getpgid(pid), signal.SIGKILL)


def _read(streams: dict[int, _Stream], timeout: float) -> bool:
    ready = select.select(list(streams), [], [], timeout)[0]
    for descriptor in ready:
        if data := os.read(descriptor, 2**16):
            streams[descriptor].feed(data)
        else:
            del streams[descriptor]
    return bool(ready)
