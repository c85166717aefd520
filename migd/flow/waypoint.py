"""The ledger's part that keeps the way back for `migd undo`.

A change is what somebody chose: a command, an edit or a node label. A boot, a repair and a recovery only bring back
what was chosen, so they leave the way back as it is. A change that takes several runs, as a roll does, is one.
"""

from collections.abc import Sequence
from dataclasses import replace

from migd.core import naming, saved
from migd.core.model import Gpu, Instance
from migd.core.results import Ending
from migd.core.saved import Saved
from migd.edges import namebook, store
from migd.edges.host import Host
from migd.flow import recall
from migd.flow.goal import Goal, Kind
from migd.flow.outcome import Outcome
from migd.formats import checkpoint


def draft(host: Host, goal: Goal, gpus: Sequence[Gpu], owed: Saved) -> None:
    """Before these GPUs are changed. The draft counts only once one of them has been."""
    last = store.load(host, store.Undo)
    placements = {gpu.uuid: owed.get(gpu.uuid) or saved.save(gpu) for gpu in gpus}
    if goal.kind is Kind.SELECTED and not recall.begun(host):
        # The boot has wiped the GPUs. What somebody would want back is what they had before it.
        placements |= {uuid: layout for uuid, layout in goal.last_placements.items() if uuid in placements}

    if _goes_on(goal, last):
        record = replace(last, devices=checkpoint.dump(placements | checkpoint.load(last.devices)))
    elif _is_chosen(goal, last):
        record = store.Undo(
            label=_label_before(host, goal, last),
            devices=checkpoint.dump(placements),
            names=names(namebook.homes(host, namebook.Current) or namebook.homes(host, namebook.LastGood)),
            now_label=goal.selection.label if goal.selection.layout else last.now_label,
            now_fingerprint=goal.selection.fingerprint,
            unfinished=goal.kind is Kind.SELECTED,
            owner="" if goal.kind is Kind.SELECTED else goal.request.owner,
        )
    else:
        return
    store.save(host, store.UndoDraft(**vars(record)))


def _goes_on(goal: Goal, last: store.Undo) -> bool:
    if goal.kind is Kind.MANUAL:
        return last.owner == goal.request.owner
    return last.unfinished and goal.is_selection and last.now_fingerprint == goal.selection.fingerprint


def _is_chosen(goal: Goal, last: store.Undo) -> bool:
    if goal.kind is Kind.SELECTED:
        return goal.request.reload or last.now_fingerprint != goal.selection.fingerprint
    return goal.kind in (Kind.SWITCH, Kind.MANUAL)


def _label_before(host: Host, goal: Goal, last: store.Undo) -> str:
    if goal.kind is not Kind.SELECTED and not goal.selection.problem:
        return goal.selection.label
    good = recall.last_good(host)
    return last.now_label or (good.label if good.selected else "")  # the first release kept only the latter


def keep(host: Host, outcome: Outcome) -> None:
    """At the end of a run."""
    goal, selection = outcome.goal, outcome.goal.selection
    record, drafted = store.load(host, store.Undo), store.load(host, store.UndoDraft)
    moved = bool(outcome.changed or outcome.ended(Ending.STRANDED))
    took_effect = goal.is_selection and (outcome.reached or moved or goal.saved)

    if moved and drafted != store.UndoDraft():
        record = store.Undo(**vars(drafted))
    elif took_effect and record.now_label and record.now_label != selection.label:
        record = store.Undo(label=record.now_label)  # only the selection has changed, so far
    if took_effect:
        is_new = record.now_fingerprint != selection.fingerprint
        unfinished = not outcome.reached and (record.unfinished or is_new or goal.saved)
        record = replace(record, now_label=selection.label, now_fingerprint=selection.fingerprint)
        record = replace(record, unfinished=unfinished)
    elif goal.request.kind is Kind.SELECTED and not selection.label and not selection.problem and record.now_label:
        record = store.Undo(label=record.now_label)  # the selection has been removed
    store.save(host, record)
    store.save(host, store.UndoDraft())


def current(host: Host) -> store.Undo:
    """With no run in progress, a draft is of one that was killed, and that may have changed any of its GPUs."""
    drafted = store.load(host, store.UndoDraft)
    if drafted == store.UndoDraft() or recall.step_in_progress(host):
        return store.load(host, store.Undo)
    return store.Undo(**vars(drafted))


def adopt_draft(host: Host) -> None:
    """Of a run that was killed."""
    drafted = store.load(host, store.UndoDraft)
    if drafted != store.UndoDraft():
        store.save(host, store.Undo(**vars(drafted)))
        store.save(host, store.UndoDraft())


def names(homes: naming.Homes) -> dict[str, str]:
    return {name: _where(spot) for name, spot in homes.items()}


def names_on(gpu: Gpu, stored: dict[str, str], layout: Sequence[Instance]) -> dict[str, str]:
    """Those of the stored names that were on this layout, as a label gives them."""
    pins = {_where(spot): f"{spot.profile}@{spot.start}" for spot in naming.spots(gpu, layout)}
    return {name: pins[where] for name, where in stored.items() if where in pins}


def _where(spot: naming.Spot) -> str:
    return f"{spot.gpu} {spot.profile}@{spot.start}"
