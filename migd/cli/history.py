"""`migd history`."""

from datetime import datetime

from migd.cli import output
from migd.cli.context import Context
from migd.core.model import name_gpus, summarise
from migd.run.history import FORGOTTEN, recorded_changes
from migd.run.outcome import Ending
from migd.state import history as stored_history
from migd.system import log


def history(context: Context) -> None:
    changes, unreadable = recorded_changes(context.host)
    if unreadable:
        file = context.host.path(stored_history.PATH)
        log.warning(f"{file}: left out {output.plural(unreadable, 'line')} that this migd cannot read")
    if context.options.json:
        output.emit(context.host, {"changes": changes})
        return
    for number, change in enumerate(changes):
        if number:
            print()
        _show(change)
    if not changes:
        output.say("No change has been recorded.")


def _show(change: stored_history.HistoryLine) -> None:
    ending = change.state.replace("in-place", "done").replace("-", " ")
    output.say(f"{change.label}: {ending}", f"{_local(change.time)}  ", "bold")
    output.say(change.who, "  by: ")
    groups: dict[str, list[int]] = {}
    for gpu in change.gpus:
        if gpu.ending == FORGOTTEN:
            output.say(f"the GPU at {gpu.address} ({gpu.uuid or 'UUID unknown'}) was written off", "  ")
            continue
        remark = "" if gpu.ending == Ending.CHANGED.value else f" ({gpu.ending})"
        groups.setdefault(f"{_layout(gpu.before)} -> {_layout(gpu.after)}{remark}", []).append(gpu.index)
    for text, indexes in groups.items():
        output.say(text, f"  {name_gpus(indexes)}: ")
    for text in change.names:
        output.say(text, "  ")
    if change.error:
        output.say(change.error, "  why: ")


def _local(utc: str) -> str:
    try:
        return datetime.strptime(utc, "%Y-%m-%dT%H:%M:%S%z").astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    except (ValueError, OverflowError):
        return utc


def _layout(side: stored_history.GpuLayout | None) -> str:
    if side is None:
        return "unknown"
    if side.pool:
        return f"{summarise(side.devices)} + a pool" if side.devices else "a pool"
    return summarise(side.devices) if side.mig else "MIG off"
