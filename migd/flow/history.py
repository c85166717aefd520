"""The ledger's part that tells who changed what, for `migd history`."""

import time
from collections.abc import Sequence
from typing import Any

from migd.core.model import Gpu, devices
from migd.core.results import Ending
from migd.edges import history, kubestore, store
from migd.edges.host import Host
from migd.flow import recall
from migd.flow.goal import Goal, Kind
from migd.flow.outcome import Outcome

INTERRUPTED = "interrupted"


def begin(host: Host, goal: Goal, gpus: Sequence[Gpu]) -> None:
    """Before these GPUs are changed, note what the history is to say if the run is killed."""
    if store.load(host, store.HistoryDraft).change:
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
    store.save(host, store.HistoryDraft(history.line(change)))


def keep(host: Host, outcome: Outcome) -> None:
    """At the end of a run. One that the driver was never asked to change anything in is left out."""
    change = _take_draft(host)
    if not change or not outcome.touched:
        return
    results = sorted((each for each in outcome.every_result if each.touched), key=lambda each: each.index)
    gpus = [
        _gpu(each.before, None if each.ending is Ending.STRANDED else each.after, each.ending.value) for each in results
    ]
    history.append(host, change | {"state": outcome.state.value, "error": outcome.reason[:2000] or None, "gpus": gpus})


def adopt_draft(host: Host) -> None:
    """Of a run that was killed."""
    if change := _take_draft(host):
        history.append(host, change)


def changes(host: Host) -> tuple[list[history.Change], int]:
    """Oldest first, and how many lines could not be read. A run that was killed counts even if none has followed."""
    found, unreadable = history.read(host)
    killed = None if recall.step_in_progress(host) else _draft(host)
    return [*found, killed] if killed else found, unreadable


def _draft(host: Host) -> history.Change | None:
    return history.parse(store.load(host, store.HistoryDraft).change)


def _take_draft(host: Host) -> history.Change | None:
    change = _draft(host)
    store.save(host, store.HistoryDraft())
    return change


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
    if roll := recall.roll(host, selection.fingerprint):
        return "switch", roll.user
    last = store.load(host, store.Undo)
    if goal.kind is Kind.SELECTED and (last.now_fingerprint != selection.fingerprint or last.unfinished):
        return "node label" if selection.source.startswith(kubestore.LABEL_SOURCE) else "edit", ""
    return "driver load" if wiped else "reload" if request.reload else "repair", ""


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
