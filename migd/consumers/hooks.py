"""The site's hooks: when they run, what they are told and what `inspect` may answer."""

from collections.abc import Mapping
from dataclasses import replace

from migd.consumers.protocol import ChangeSummary, Consumer
from migd.core.blockers import Allocation, Impact, Inspection
from migd.core.errors import HookFailed, MigdError, quote
from migd.core.settings import unit_names
from migd.formats.hooks import Hook, HookPoint, Hooks
from migd.gpu.machine import Machine
from migd.system import log, process, programs
from migd.system.host import search_path

_TIDYING = (HookPoint.POST_APPLY, HookPoint.APPLY_EXIT, HookPoint.UNDRAIN)  # all of these run, even if one fails

MOST_OUTPUT = 256 * 2**10  # of each stream; the rest is read and dropped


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

    def publish(self, summary: ChangeSummary) -> None:
        self._run(HookPoint.POST_APPLY, _after(summary))

    def end(self, summary: ChangeSummary) -> None:
        self._run(HookPoint.APPLY_EXIT, _after(summary))

    def verify(self, summary: ChangeSummary) -> None:
        """At the end of a trial."""
        self._run(HookPoint.VERIFY, _after(summary))

    def undrain(self, summary: ChangeSummary) -> None:
        self._run(HookPoint.UNDRAIN, _after(summary))

    def _due(self, impact: Impact) -> list[HookPoint]:
        points = []
        if any(change.switches_mode for change in impact.changes):
            points.append(HookPoint.PRE_APPLY_MODE)
        if any(change.steps or change.gpu.fault for change in impact.changes):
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
            raise HookFailed("\n".join(errors))
        return output


def _before(impact: Impact) -> dict[str, str]:
    return {"MIGD_RUN_GPUS": " ".join(map(str, impact.indexes)), "MIGD_RUN_UUIDS": " ".join(impact.devices)}


def _after(summary: ChangeSummary) -> dict[str, str]:
    return {
        "MIGD_RUN_GPUS": " ".join(map(str, summary.touched)),
        "MIGD_RUN_CHANGED": str(bool(summary.touched)).lower(),
        "MIGD_RUN_SUCCEEDED": str(summary.succeeded).lower(),
        "MIGD_RUN_FIRST": str(summary.first).lower(),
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
        for line in filter(None, (line.decode(errors="replace").rstrip() for line in lines)):
            self.lines.append(line)
            (log.info if self.logged else log.debug)(f"{self.title}: {line}")


def run_hook(point: HookPoint, hook: Hook, variables: Mapping[str, str], timeout: float) -> list[str]:
    """Gives the lines of its standard output. The answer of `inspect` is kept out of the log."""
    import shutil

    title = f"{point.value} hook {hook.command}"
    program = hook.command if "/" in hook.command else shutil.which(hook.command, path=search_path()) or hook.command
    output, errors = _Stream(title, point is not HookPoint.INSPECT), _Stream(title, True)
    try:
        status, _, _ = programs.run(
            [program, *hook.args],
            timeout,
            dict(hook.envs) | dict(variables),
            folder=hook.workdir or None,
            stoppable=True,
            hear=lambda number, piece: (output if number == programs.OUTPUT else errors).feed(piece),
        )
    except (OSError, ValueError) as error:
        raise HookFailed(f"{title} cannot run: {error}") from None
    if status is None:
        process.check_stop()
        raise HookFailed(f"{title} timed out after {timeout:g} s (MIGD_HOOK_TIMEOUT)")
    if status:
        last = (errors.lines or output.lines)[-1:]
        raise HookFailed(": ".join([f"{title} failed with status {status}", *(line[:300] for line in last)]))
    return output.lines
