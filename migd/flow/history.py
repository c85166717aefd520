"""The ledger's part that tells who changed what, for `migd history`."""

import time
from collections.abc import Sequence
from typing import Any

from migd.core.model import Gpu, devices
from migd.core.results import Ending
from migd.edges import history, kubestore, store
from migd.edges.host import Host
from migd.flow import recall, waypoint
from migd.flow.goal import Goal, Kind, Request
from migd.flow.outcome import Outcome

INTERRUPTED = "interrupted"


def begin(host: Host, goal: Goal, gpus: Sequence[Gpu]) -> None:
    """Before these GPUs are changed, note what the history is to say if the run is killed."""
    if history.draft(host):
        return  # the run has gone on from its goal to a recovery
    cause, user = _cause(host, goal)
    change = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "label": goal.label,
        "who": f"{user} (migd {cause})" if user else cause,
        "cause": cause,
        "user": user or None,
        "state": INTERRUPTED,
        "error": None,
        "gpus": [_gpu(gpu, None, INTERRUPTED) for gpu in gpus],
    }
    history.save_draft(host, change)


def keep(host: Host, outcome: Outcome) -> None:
    """At the end of a run. One that the driver was never asked to change anything in is left out."""
    change = history.take_draft(host)
    if not change or not outcome.touched:
        return
    results = sorted((each for each in outcome.every_result if each.touched), key=lambda each: each.index)
    gpus = [
        _gpu(each.before, None if each.ending is Ending.STRANDED else each.after, each.ending.value) for each in results
    ]
    history.append(host, change | {"state": outcome.state.value, "error": outcome.reason[:2000] or None, "gpus": gpus})


def adopt_draft(host: Host) -> None:
    """Of a run that was killed."""
    if change := history.take_draft(host):
        history.append(host, change)


def changes(host: Host) -> tuple[list[history.Change], int]:
    """Oldest first, and how many lines could not be read. A run that was killed counts even if none has followed."""
    found, unreadable = history.read(host)
    killed = None if recall.step_in_progress(host) else history.draft(host)
    return [*found, killed] if killed else found, unreadable


def _cause(host: Host, goal: Goal) -> tuple[str, str]:
    """What brought this run about, and the user if it was a command."""
    request, selection = goal.request, goal.selection
    if goal.kind is Kind.RECOVERY:
        return "recovery", ""
    if request.kind is not Kind.SELECTED:
        return request.command, request.user
    wiped = not recall.begun(host)
    if request.booting and wiped:
        return "boot", ""
    if (roll := recall.roll(host, selection.fingerprint)) and roll.user:
        return "switch", roll.user
    last = waypoint.recorded(host, selection)
    if goal.kind is Kind.SELECTED and (last.now_fingerprint != selection.fingerprint or last.unfinished):
        return "node label" if selection.source.startswith(kubestore.LABEL_SOURCE) else "edit", ""
    if wiped:
        return "driver load", ""
    if _was_edited(host, request):
        return "edit", ""
    return "reload" if request.reload else "repair", ""


def _was_edited(host: Host, request: Request) -> bool:
    """Since the last verdict. A setting such as MIGD_IGNORE_GPUS can change GPUs and leave the label as it is."""
    judged = store.load(host, store.Verdict).time
    return any(0 < judged < stamp.changed_ns / 1e9 for stamp in request.stamps or () if stamp)


def _gpu(before: Gpu, after: Gpu | None, ending: str) -> dict[str, Any]:
    return {
        "index": before.index,
        "address": before.address,
        "uuid": before.uuid,
        "before": _layout(before),
        "after": after and _layout(after),
        "ending": ending,
    }


def _layout(gpu: Gpu) -> dict[str, Any]:
    ordered = sorted(gpu.instances, key=lambda each: each.start)
    placements = [f"{each.profile.name}@{each.start}" for each in ordered]
    return {"mig": gpu.mode, "devices": devices(ordered), "placements": placements}
