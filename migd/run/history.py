"""Who changed what, for `migd history`, and the undo point, for `migd undo`.

To `undo`, a change is what somebody chose: a command, an edit or a node label. A boot, a repair and a recovery only
bring back what was chosen, so they leave the undo point as it is. A change that takes several runs, such as a roll,
is one.

A run drafts both before it touches a GPU. A draft counts once a GPU has changed, or the run was killed.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from migd.core import saved
from migd.core.model import Gpu, devices, name_gpus
from migd.core.planner import Plan
from migd.core.saved import Saved
from migd.core.verdict import State
from migd.run.goal import Goal
from migd.run.outcome import Ending, Outcome
from migd.site.inputs import Selection
from migd.state import cluster as stored_cluster
from migd.state import history as stored_history
from migd.state import store
from migd.state.history import GpuChange, GpuLayout, HistoryLine, UndoDraft, UndoPoint
from migd.state.journal import trial_in_progress
from migd.state.node import Applied, has_begun, load_last_good, open_roll, run_in_progress
from migd.system import systemd
from migd.system.host import Host

INTERRUPTED, FORGOTTEN = "interrupted", "forgotten"
RESTORING_CAUSES = ("boot", "driver load", "repair", "recovery", "forget")  # none of these chooses a layout


def draft(host: Host, goal: Goal, now: Plan, whole: Plan, owed: Saved) -> None:
    """Just before GPUs are changed: those of `now` in this run, and the rest of `whole` as a roll goes on.

    `owed` has those that an earlier run left half done.
    """
    draft_line(host, goal, [change.gpu for change in now.changes])
    changing = {change.gpu.index for change in (*whole.changes, *now.changes)}
    if point := _undo_point_from(host, goal, now.gpus, changing, owed):
        store.save(host, UndoDraft(**vars(point)))


def adopt_drafts(host: Host, selection: Selection) -> None:
    """First under the lock, where any draft must be of a run that was killed, and may have changed its GPUs."""
    if change := stored_history.take_draft(host):
        stored_history.append(host, change)
    if killed := _killed_draft(host, selection):
        store.save(host, killed)
    store.save(host, UndoDraft())


def draft_line(host: Host, goal: Goal, gpus: Sequence[Gpu]) -> None:
    """Before these GPUs are changed, note what the history is to say if the run is killed."""
    if stored_history.draft(host):
        return  # the run has gone on from its goal to a recovery
    stored_history.save_draft(host, _line(host, goal, gpus))


def note_renaming(host: Host, outcome: Outcome) -> None:
    if outcome.renamings and (outcome.goal.request.kind.is_a_choice or not outcome.first):
        draft_line(host, outcome.goal, [])


def _line(host: Host, goal: Goal, gpus: Sequence[Gpu]) -> HistoryLine:
    cause, user = _cause(host, goal)
    return HistoryLine(
        time=_now(),
        label=goal.label,
        who=f"{user} (migd {cause})" if user else cause,
        cause=cause,
        user=user or None,
        state=INTERRUPTED,
        error=None,
        gpus=[_gpu(gpu, None, INTERRUPTED) for gpu in gpus],
    )


def keep_forgetting(host: Host, label: str, user: str, card: Gpu) -> None:
    gpu = GpuChange(card.index, card.address, card.uuid, None, None, FORGOTTEN)
    who = f"{user} (migd forget)"
    stored_history.append(host, HistoryLine(_now(), label, who, "forget", user, State.IN_PLACE.value, None, [gpu]))
    systemd.tell_journal(host, f"{who} wrote off the GPU at {card.address}")


def _now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def keep_line(host: Host, outcome: Outcome) -> None:
    """At the end of a run. One that changed no name, and never asked the driver to change anything, is left out."""
    change = stored_history.take_draft(host)
    if not change or not (outcome.touched or outcome.renamings):
        return
    results = sorted((result for result in outcome.every_result if result.touched), key=lambda result: result.index)
    gpus = [
        _gpu(result.before, None if result.ending is Ending.STRANDED else result.after, result.ending.value)
        for result in results
    ]
    error = outcome.reason[:2000] or None
    stored_history.append(
        host, replace(change, state=outcome.state.value, error=error, gpus=gpus, names=list(outcome.renamings))
    )
    if outcome.goal.request.kind.is_a_choice:  # the daemon's own log goes there anyway
        which = name_gpus(gpu.index for gpu in gpus) if gpus else "the names"
        systemd.tell_journal(host, f"{change.who} changed {which} to {change.label}: {outcome.state.value}")


def recorded_changes(host: Host) -> tuple[list[HistoryLine], int]:
    """Oldest first, and how many lines could not be read. A run that was killed counts even if none has followed."""
    found, unreadable = stored_history.read(host)
    killed = stored_history.draft(host)
    if _is_under_way(host) or killed != stored_history.draft(host):  # read twice, as its run may have ended just now
        killed = None
    return [*found, killed] if killed else found, unreadable


def _is_under_way(host: Host) -> bool:
    return bool(run_in_progress(host) or trial_in_progress(host))


def _cause(host: Host, goal: Goal) -> tuple[str, str]:
    """What brought this run about, and the user if it was a command."""
    request, selection = goal.request, goal.selection
    if not goal.kind.has_layout:
        return "recovery", ""
    if request.kind.is_a_choice:
        return request.command, request.user
    if request.command == "boot":
        return "boot", ""
    if (roll := open_roll(host, selection.layout)) and roll.user:
        return "switch", roll.user
    # A selection that has never been in place was edited, whatever has woken the daemon.
    last = stored_undo_point(host, selection)
    if goal.kind.is_daemons and (last.now_fingerprint != selection.fingerprint or last.unfinished):
        return "node label" if selection.source.startswith(stored_cluster.LABEL_SOURCE) else "edit", ""
    return request.command or ("repair" if has_begun(host) else "driver load"), ""


def _gpu(before: Gpu, after: Gpu | None, ending: str) -> GpuChange:
    return GpuChange(before.index, before.address, before.uuid, _side(before), _side(after) if after else None, ending)


def _side(gpu: Gpu) -> GpuLayout:
    ordered = sorted(gpu.instances, key=lambda instance: instance.start)
    placements = [f"{instance.profile.name}@{instance.start}" for instance in ordered]
    return GpuLayout(gpu.mode, devices(ordered), placements, gpu.is_pool)


def stored_undo_point(host: Host, selection: Selection) -> UndoPoint:
    """The first release kept no undo point, but what it did keep tells which selection was last in place."""
    record = store.load(host, UndoPoint)
    if record != UndoPoint() or not (good := load_last_good(host)).selected:
        return record
    presumed = selection.fingerprint if selection.label == good.label else ""
    fingerprint = store.load(host, Applied).selection or presumed or "unknown"
    return UndoPoint(now_label=good.label, now_fingerprint=fingerprint)


def undo_point(host: Host, selection: Selection) -> UndoPoint:
    """For one who may not hold the lock. With no run in progress, a draft is of one that was killed."""
    killed = None if _is_under_way(host) else _killed_draft(host, selection)
    return killed or stored_undo_point(host, selection)


def keep_undo_point(host: Host, outcome: Outcome) -> None:
    """As soon as the GPUs are changed and the label is saved, since the closing hooks may never end."""
    goal, selection = outcome.goal, outcome.goal.selection
    if goal.is_whole:  # it has gone back, or will, unless it passes its trial
        if not outcome.on_trial:
            store.save(host, UndoDraft())
        return
    last = stored_undo_point(host, selection)
    moved = bool(outcome.changed or outcome.ended(Ending.STRANDED))
    took_effect = goal.is_selection and (outcome.reached or moved or goal.saved)
    removed = goal.request.kind.is_daemons and not selection.label and not selection.problem

    record = _drafted(host, goal.saved) if moved else None
    if goal.saved and not moved and not outcome.reached:  # a roll that found every GPU busy
        record = _undo_point_from(host, goal, outcome.gpus or (), outcome.ended(Ending.NOT_BEGUN), {})
    if not record:
        only_the_selection_changed = (took_effect or removed) and last.now_label not in ("", selection.label)
        record = UndoPoint(label=last.now_label) if only_the_selection_changed else last

    if took_effect:
        is_new = goal.saved or record.now_fingerprint != selection.fingerprint
        record = replace(
            record,
            now_label=selection.label,
            now_fingerprint=selection.fingerprint,
            unfinished=not outcome.reached and (record.unfinished or is_new),
            unsaved="",
            saving="",
        )
    store.save(host, record)
    store.save(host, UndoDraft())


def _killed_draft(host: Host, selection: Selection) -> UndoPoint | None:
    """The conf tells whether that run got as far as saving its label."""
    found = store.load(host, UndoDraft)
    label_saved = bool(found.saving) and found.now_fingerprint != found.saving == selection.fingerprint
    point = _drafted(host, label_saved)
    if point and label_saved:
        return replace(point, now_label=selection.label, now_fingerprint=point.saving, unfinished=True, unsaved="")
    return point


def _drafted(host: Host, label_saved: bool) -> UndoPoint | None:
    """A switch to another layout is none unless it was saved. Nor is an undo, so that the next one finishes it."""
    found = store.load(host, UndoDraft)
    must_be_saved = found.unsaved == "undo" or (bool(found.unsaved) and found.saving != found.now_fingerprint)
    if found == UndoDraft() or (must_be_saved and not label_saved):
        return None
    return UndoPoint(**vars(found))


def _undo_point_from(
    host: Host, goal: Goal, gpus: Sequence[Gpu], changing: Collection[int], owed: Saved
) -> UndoPoint | None:
    """None if this run is no change that somebody chose."""
    selection, by_daemon = goal.selection, goal.kind.is_daemons
    last = stored_undo_point(host, selection)
    if _is_part_of(host, last, goal):
        start = last
    elif _is_chosen(last, goal):
        start = UndoPoint(label=_label_before(last, goal), names=stored_history.names_now(host))
    else:
        return None

    placements = _placements(host, gpus, changing, goal.last_placements if start.label else {}, owed)
    return replace(
        start,
        devices=placements | start.devices,
        now_label=selection.label if selection.layout else last.now_label,
        now_fingerprint=selection.fingerprint,
        unfinished=by_daemon or start.unfinished,
        unsaved=goal.request.command if goal.kind.saves_label else "",
        saving=goal.layout.fingerprint if goal.layout and goal.kind.saves_label else "",
        owner="" if by_daemon else goal.request.owner,
    )


def _is_part_of(host: Host, last: UndoPoint, goal: Goal) -> bool:
    # A roll outlasts an edit of its names, though that changes the fingerprint.
    is_the_same = last.now_fingerprint == goal.selection.fingerprint or open_roll(host, goal.selection.layout)
    if last.unfinished and goal.is_selection and is_the_same:
        return True
    if goal.kind.outranks_selection:
        return last.owner == goal.request.owner
    return bool(last.unsaved) and _is_chosen(last, goal)  # nobody wants to go back to half of a switch


def _is_chosen(last: UndoPoint, goal: Goal) -> bool:
    if goal.kind.is_daemons:
        return goal.request.reload or last.now_fingerprint != goal.selection.fingerprint
    return goal.kind.is_a_choice


def _label_before(last: UndoPoint, goal: Goal) -> str:
    """The conf tells it, unless it has the new label already, or one that cannot be used."""
    return last.now_label if goal.is_selection or goal.selection.problem else goal.selection.label


def _placements(host: Host, gpus: Sequence[Gpu], changing: Collection[int], last_good: Saved, owed: Saved) -> Saved:
    """Also of the old label's other GPUs, which an undo would otherwise plan anew from that label."""
    wiped = not has_begun(host)
    placements = {}
    for gpu in gpus:
        if gpu.fault or gpu.ignored or not (gpu.index in changing or gpu.uuid in last_good):
            continue
        if wiped and not gpu.instances and gpu.uuid in last_good:
            placements[gpu.uuid] = last_good[gpu.uuid]  # what somebody would want back is what it had before the boot
        else:
            placements[gpu.uuid] = owed.get(gpu.uuid) or saved.save(gpu)
    return placements
