"""`migd undo`: the selection and the placements before the last change."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from migd.core import labels, saved
from migd.core.errors import BadInput, Impossible, MigdError
from migd.core.model import Gpu
from migd.core.planner import Selected, Target, plan_gpu
from migd.core.saved import Saved
from migd.edit import own_labels
from migd.edit.own_labels import GpuEntry, by_index, compose
from migd.run import history
from migd.run.goal import Proposal
from migd.site.inputs import Inputs
from migd.state import history as stored_history
from migd.state.history import UndoPoint
from migd.state.node import load_last_good
from migd.state.store import STATE
from migd.status.assess import plan_of
from migd.system import log


def propose_undo(gpus: Sequence[Gpu], asked: UndoPoint, inputs: Inputs) -> Proposal:
    """`asked` is the record as it was when the command began."""
    host, selection = inputs.host, inputs.selection
    record = history.undo_point(host, selection)
    if (record.label, record.devices) != (asked.label, asked.devices):
        raise MigdError("the layout was changed while this undo waited, so it gives way")
    present = {gpu.uuid: saved.save(gpu) for gpu in gpus if gpu.mode is not None and not (gpu.fault or gpu.ignored)}

    is_unfollowed = bool(record.now_label) and record.now_fingerprint != selection.fingerprint
    if is_unfollowed:
        # The last change is an edit that no GPU has followed yet, so the GPUs stay as they are.
        label, placements, names = record.now_label, present, stored_history.names_now(host)
    elif record.label or record.devices:
        label, placements, names = record.label, record.devices, record.names
    else:
        raise MigdError(f"there is no change to undo, or none could be stored in {host.path(STATE)}")

    last = [line for line in history.recorded_changes(host)[0] if line.cause not in history.RESTORING_CAUSES][-1:]
    # A roll that has changed nothing yet has no line, so the last one may be of an earlier selection.
    is_current = any(line.label == selection.label or line.cause in ("apply", "restore") for line in last)
    if not is_unfollowed and record.devices and is_current and not last[0].gpus:
        log.warning(f"going back past the last change, to {last[0].label}, which only renamed slices")
    base, selected = _earlier_label(inputs, label, gpus)
    if not base:
        # The new label is all that will keep the selection's other GPUs over a reboot. The rest are not migd's.
        kept = load_last_good(host).devices
        placements = {uuid: layout for uuid, layout in present.items() if uuid in kept} | placements
    exact: Saved = {}
    changed = {}
    for gpu in gpus:
        if gpu.uuid not in placements or gpu.ignored:
            continue
        exact[gpu.uuid] = placements[gpu.uuid]
        if gpu.fault:
            continue
        before, target = saved.target(placements[gpu.uuid], gpu), selected.targets.get(gpu.index)
        if not base or (target and not _describes(target, before, gpu)):
            exact[gpu.uuid] = _without_empty_instances(placements[gpu.uuid], gpu)
            changed[gpu.index] = GpuEntry(by_index(gpu), _pinned(before, gpu, names))
    if is_unfollowed and (changed or label == selection.label) and _is_in_place(inputs, gpus):
        raise MigdError(
            f"the change to {selection.label} has no undo point, as when {host.path(STATE)} was full or read-only; "
            f"`migd switch {label}` selects that label again, with any placements"
        )
    if not base and not changed:
        raise Impossible("none of the GPUs of the last change is here now")
    return compose(inputs, base, gpus, changed, "undo")._replace(exact=exact)


def _is_in_place(inputs: Inputs, gpus: Sequence[Gpu]) -> bool:
    with suppress(Impossible):
        plan = plan_of(inputs.host, inputs.selection, gpus)
        return bool(plan and plan.selected and not plan.changes)
    return False


def _earlier_label(inputs: Inputs, label: str, gpus: Sequence[Gpu]) -> tuple[labels.Layout | None, Selected]:
    """As the files define it now. It may have been removed since, or edited until it does not fit."""
    settings = inputs.daemon_settings
    known = inputs.labels(settings)
    with suppress(BadInput):
        layout = labels.find(label, known)
        selected = layout.select(gpus)
        if not selected.problems:
            return layout, selected.modes_only() if settings.mode_only else selected
    return None, Selected({})


def _describes(target: Target, before: Target, gpu: Gpu) -> bool:
    """Whether the GPU as it was would count as in place, or the daemon would call it drift."""
    if before.layout is None:
        return target.enabled == before.enabled  # the driver hides the profiles until MIG is on again
    as_it_was = replace(
        gpu, mode=before.enabled, pending=before.enabled, instances=before.layout, is_pool=bool(before.pool), pooled=()
    )
    try:
        return not plan_gpu(as_it_was, target).needed
    except Impossible:
        return False


def _pinned(before: Target, gpu: Gpu, names: dict[str, str]) -> own_labels.Body:
    if not before.enabled:
        return own_labels.entry_body(None)
    if before.layout is None:
        raise Impossible(f"{gpu}: the driver hides its profiles while MIG is off; run `migd set {gpu.index} on` first")
    return own_labels.pinned_body(before.layout, stored_history.names_on(gpu, names, before.layout), bool(before.pool))


def _without_empty_instances(layout: saved.SavedGpu, gpu: Gpu) -> saved.SavedGpu:
    filled = tuple(instance for instance in layout.instances if instance.computes)
    if filled != layout.instances:
        log.warning(f"{gpu} had a GPU instance with no compute instance, which no label can keep; it is left out")
    return layout._replace(instances=filled)
