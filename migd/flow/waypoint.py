"""The ledger's part that keeps the way back for `migd undo`.

A change is what somebody chose: a command, an edit or a node label. A boot, a repair and a recovery only bring back
what was chosen, so they leave the way back as it is. A change that takes several runs is one, be it a roll or a
switch that failed and was tried again.

A run drafts the new way back before it touches a GPU. The draft counts once a GPU has changed, or the run was killed.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from migd.core import saved
from migd.core.model import Gpu
from migd.core.results import Ending
from migd.core.saved import Saved
from migd.edges import store, undobook
from migd.edges.host import Host
from migd.edges.undobook import Draft, WayBack
from migd.flow import recall
from migd.flow.goal import Goal, Kind
from migd.flow.inputs import Selection
from migd.flow.outcome import Outcome
from migd.formats import checkpoint


def recorded(host: Host, selection: Selection) -> WayBack:
    """The first release kept no way back, but what it did keep tells which selection was last in place."""
    record = store.load(host, WayBack)
    if record != WayBack() or not (good := recall.last_good(host)).selected:
        return record
    presumed = selection.fingerprint if selection.label == good.label else ""
    fingerprint = store.load(host, store.Applied).selection or presumed or "unknown"
    return WayBack(now_label=good.label, now_fingerprint=fingerprint)


def current(host: Host, selection: Selection) -> WayBack:
    """For one who may not hold the lock. With no run in progress, a draft is of one that was killed."""
    killed = None if recall.step_in_progress(host) else _drafted(host, label_saved=False)
    return killed or recorded(host, selection)


def adopt_draft(host: Host) -> None:
    """Of a run that was killed, and that may have changed any of its GPUs."""
    if killed := _drafted(host, label_saved=False):
        store.save(host, killed)
    store.save(host, Draft())


def draft(host: Host, goal: Goal, gpus: Sequence[Gpu], changing: Collection[int], owed: Saved) -> None:
    """Before some of the node's GPUs are changed. `owed` has those that an earlier run left half done."""
    if record := _way_back_from(host, goal, gpus, changing, owed):
        store.save(host, Draft(**vars(record)))


def keep(host: Host, outcome: Outcome) -> None:
    """At the end of a run."""
    goal, selection = outcome.goal, outcome.goal.selection
    last = recorded(host, selection)
    moved = bool(outcome.changed or outcome.ended(Ending.STRANDED))
    took_effect = goal.is_selection and (outcome.reached or moved or goal.saved)
    removed = goal.request.kind is Kind.SELECTED and not selection.label and not selection.problem

    record = _drafted(host, goal.saved) if moved else None
    if goal.saved and not moved and not outcome.reached:  # a roll that found every GPU busy
        record = _way_back_from(host, goal, outcome.gpus or (), outcome.ended(Ending.NOT_BEGUN), {})
    if not record:
        only_the_selection_changed = (took_effect or removed) and last.now_label not in ("", selection.label)
        record = WayBack(label=last.now_label) if only_the_selection_changed else last

    if took_effect:
        is_new = goal.saved or record.now_fingerprint != selection.fingerprint
        record = replace(
            record,
            now_label=selection.label,
            now_fingerprint=selection.fingerprint,
            unfinished=not outcome.reached and (record.unfinished or is_new),
            unsaved="",
        )
    store.save(host, record)
    store.save(host, Draft())


def _drafted(host: Host, label_saved: bool) -> WayBack | None:
    """An undo that stopped part of the way leaves the way back alone, so that the next undo finishes it."""
    found = store.load(host, Draft)
    if found == Draft() or (found.unsaved == "undo" and not label_saved):
        return None
    return WayBack(**vars(found))


def _way_back_from(
    host: Host, goal: Goal, gpus: Sequence[Gpu], changing: Collection[int], owed: Saved
) -> WayBack | None:
    """None if this run is no change that somebody chose."""
    selection, by_daemon = goal.selection, goal.kind is Kind.SELECTED
    last = recorded(host, selection)
    if _is_part_of(last, goal):
        start = last
    elif _is_chosen(last, goal):
        start = WayBack(label=_label_before(last, goal), names=undobook.names_now(host))
    else:
        return None

    placements = _placements(host, gpus, changing, goal.last_placements if start.label else {}, owed)
    return replace(
        start,
        devices=checkpoint.dump(placements | checkpoint.load(start.devices)),
        now_label=selection.label if selection.layout else last.now_label,
        now_fingerprint=selection.fingerprint,
        unfinished=by_daemon or start.unfinished,
        unsaved=goal.request.command if goal.kind is Kind.SWITCH else "",
        owner="" if by_daemon else goal.request.owner,
    )


def _is_part_of(last: WayBack, goal: Goal) -> bool:
    if last.unfinished and goal.is_selection and last.now_fingerprint == goal.selection.fingerprint:
        return True
    if goal.kind is Kind.MANUAL:
        return last.owner == goal.request.owner
    return bool(last.unsaved) and _is_chosen(last, goal)  # nobody wants to go back to half of a switch


def _is_chosen(last: WayBack, goal: Goal) -> bool:
    if goal.kind is Kind.SELECTED:
        return goal.request.reload or last.now_fingerprint != goal.selection.fingerprint
    return goal.kind in (Kind.SWITCH, Kind.MANUAL)


def _label_before(last: WayBack, goal: Goal) -> str:
    """The conf tells it, unless it has the new label already, or one that cannot be used."""
    return last.now_label if goal.is_selection or goal.selection.problem else goal.selection.label


def _placements(host: Host, gpus: Sequence[Gpu], changing: Collection[int], last_good: Saved, owed: Saved) -> Saved:
    """Also of the old label's other GPUs, which an undo would otherwise plan anew from that label."""
    wiped = not recall.begun(host)
    placements = {}
    for gpu in gpus:
        if gpu.lost or gpu.ignored or not (gpu.index in changing or gpu.uuid in last_good):
            continue
        if wiped and not gpu.instances and gpu.uuid in last_good:
            placements[gpu.uuid] = last_good[gpu.uuid]  # what somebody would want back is what it had before the boot
        else:
            placements[gpu.uuid] = owed.get(gpu.uuid) or saved.save(gpu)
    return placements
