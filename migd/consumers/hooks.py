"""The site's hooks: when they run, what they are told and what `inspect` may answer."""

import os
import select
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from migd.consumers.protocol import Consumer, News
from migd.core.blockers import Allocation, Impact, Inspection
from migd.core.errors import MigdError, quote
from migd.core.settings import unit_names
from migd.formats.hooks import Hook, HookPoint, Hooks
from migd.gpu.machine import Machine
from migd.system import log, process
from migd.system.host import search_path

_TIDYING = (HookPoint.POST_APPLY, HookPoint.APPLY_EXIT, HookPoint.UNDRAIN)  # all of these run, even if one fails

MOST_OUTPUT = 256 * 2**10  # of each stream; the rest is read and dropped
STOP_GRACE = 8.0  # how long a hook may still run after SIGTERM


class SiteHooks(Consumer):
    name = "hooks"

    def __init__(self, machine: Machine, hooks: Hooks, variables: Mapping[str, str]) -> None:
        self._machine, self._hooks, self._variables = machine, hooks, variables
        self.drains = bool(hooks.get(HookPoint.DRAIN))

    def begin(self) -> None:
        self._run(HookPoint.APPLY_START, {})

    def drain(self, impact: Impact) -> None:
        self._run(HookPoint.DRAIN, _before(impact))

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        for line in self._run(HookPoint.INSPECT, _before(impact)):
            found = _with_answer(found, line)
        return replace(found, prepares=True) if self._due(impact) else found

    def prepare(self, impact: Impact, found: Inspection) -> None:
        for point in self._due(impact):
            self._run(point, _before(impact))

    def publish(self, news: News) -> None:
        self._run(HookPoint.POST_APPLY, _after(news))

    def end(self, news: News) -> None:
        self._run(HookPoint.APPLY_EXIT, _after(news))

    def undrain(self, news: News) -> None:
        self._run(HookPoint.UNDRAIN, _after(news))

    def _due(self, impact: Impact) -> list[HookPoint]:
        points = []
        if any(change.switches_mode for change in impact.changes):
            points.append(HookPoint.PRE_APPLY_MODE)
        if any(change.steps for change in impact.changes):
            points.append(HookPoint.PRE_APPLY_CONFIG)
        return [point for point in points if self._hooks.get(point)]

    def _run(self, point: HookPoint, facts: Mapping[str, str]) -> list[str]:
        """Run every hook of one point, and give their output."""
        machine, output, errors = self._machine, [], []
        variables = {**self._variables, "MIGD_RUN_HOOK": point.value, **facts}
        for hook in self._hooks.get(point, ()):
            if not machine.host.runs_hooks:
                log.info(f"simulating, so not running the {point.value} hook {hook.command}")
                continue

            machine.report(f"running the {point.value} hook {hook.command}", quietly=True)
            try:
                output += run_hook(point, hook, variables, machine.settings.hook_timeout)
            except MigdError as error:
                if point not in _TIDYING:
                    raise
                errors.append(str(error))
        if errors:
            raise MigdError("\n".join(errors))
        return output


def _before(impact: Impact) -> dict[str, str]:
    return {"MIGD_RUN_GPUS": " ".join(map(str, impact.indexes)), "MIGD_RUN_UUIDS": " ".join(impact.devices)}


def _after(news: News) -> dict[str, str]:
    return {
        "MIGD_RUN_GPUS": " ".join(map(str, news.touched)),
        "MIGD_RUN_CHANGED": str(bool(news.touched)).lower(),
        "MIGD_RUN_SUCCEEDED": str(news.succeeded).lower(),
        "MIGD_RUN_FIRST": str(news.first).lower(),
    }


def _with_answer(found: Inspection, line: str) -> Inspection:
    verb, _, rest = line.partition(" ")
    try:
        if verb == "allocated" and rest:
            return replace(found, allocations=(*found.allocations, Allocation(rest[:200])))
        if verb == "will-stop":
            return replace(found, will_stop=found.will_stop | {int(rest)})
        if verb == "stop-unit":
            return replace(found, stop_units=found.stop_units + unit_names(rest))
        if verb == "restart-unit":
            return replace(found, restart_units=found.restart_units + unit_names(rest))
    except ValueError:
        pass
    raise MigdError(f"an inspect hook gave an answer that migd does not know: {quote(line)}")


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


def run_hook(point: HookPoint, hook: Hook, variables: Mapping[str, str], timeout: float) -> list[str]:
    """Gives the lines of its standard output. The answer of `inspect` is kept out of the log."""
    import shutil
    import subprocess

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
