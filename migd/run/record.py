"""What a run stores of the layout: the selection, the GPUs as it left them, and the last good layout."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from migd.core import labels, saved
from migd.core.entries import pci_address
from migd.core.errors import BadInput, MigdError
from migd.core.model import Gpu
from migd.core.planner import Target
from migd.core.pool import PoolGpu
from migd.gpu import caps, cards, grants, inventory, unlisted
from migd.run.goal import Goal
from migd.run.outcome import Ending, Outcome
from migd.site.inputs import Inputs, Selection
from migd.slices import cdi
from migd.state import pool, store
from migd.state.faults import Unread
from migd.state.node import (
    Applied,
    Cards,
    Counters,
    LastGood,
    RebootGuard,
    Roll,
    Seen,
    Switched,
    load_last_good,
    open_roll,
    present_driver_load,
)
from migd.status.assess import facts_from_a_reading, selected_by
from migd.system import log
from migd.system.host import Host


def save_selection(goal: Goal) -> Goal:
    """Make the label of a switch the selection. Gives the goal as it is now that it is selected."""
    host = goal.inputs.host
    try:
        inputs = goal.inputs.save_selection(goal.label, goal.own_labels)
    except MigdError as error:
        raise MigdError(str(error)) from None  # the request was good, so this is no bad input
    store.save(host, Switched(goal.label, goal.request.began, time.monotonic()))
    if goal.layout and not goal.layout.entries:
        _accept_built_in(host)
    if goal.rolling and goal.layout:
        store.save(host, Roll(goal.layout.fingerprint, goal.layout.shape, _roller(host, goal)))
        end_manual(host)  # even if every GPU is busy, or the daemon would not go on with the roll
    else:
        store.save(host, Roll())
    return replace(goal, inputs=inputs, saved=True)


def _roller(host: Host, goal: Goal) -> str:
    """Whose roll this is. A `set` changes its own GPUs at once, so what is left was asked for before it."""
    if not goal.required:
        return goal.request.user
    earlier = open_roll(host, goal.selection.layout)
    return earlier.user if earlier else ""


def record_reload(inputs: Inputs) -> None:
    """The administrator means the selection as the files have it now."""
    settings = inputs.daemon_settings
    end_manual(inputs.host)
    with suppress(BadInput):
        # While a file defines the label, a reload says nothing of its later loss.
        if labels.find(settings.selected_config, inputs.labels(settings)).entries:
            return
    _accept_built_in(inputs.host)


def end_manual(host: Host) -> None:
    store.save(host, replace(store.load(host, Applied), manual=""))


def _accept_built_in(host: Host) -> None:
    store.save(host, replace(load_last_good(host), from_file=False, file=""))


def record_gpus(host: Host, gpus: Sequence[Gpu]) -> None:
    """For `status` without root, the metrics and the consumers."""
    unlisted.require_reach(gpus)
    table = caps.minors(host)
    try:
        if grants.forget_earlier_loads(host):
            cdi.publish_jobs(host)
    except MigdError as error:
        log.warning(str(error))
    pool.save_gpus(host, [PoolGpu.of(gpu) for gpu in gpus if gpu.is_pool])
    caps.ensure_nodes(host, gpus, table)  # no record may name a device file that is not there
    store.save(host, Seen(inventory.describe(host, gpus, table), present_driver_load(host), time.time()))
    if (counters := store.load(host, Counters)).failed_looks:
        store.save(host, replace(counters, failed_looks=0))
    store.save(host, Unread())


def record_driver_gone(host: Host) -> None:
    store.save(host, replace(store.load(host, Seen), gpus=[]))


def meanings(gpus: Sequence[Gpu], targets: Mapping[int, Target]) -> dict[str, str]:
    return {gpus[index].uuid: target.meaning for index, target in targets.items() if not gpus[index].fault}


def record_layout(host: Host, outcome: Outcome) -> None:
    """Right after the change, so that nothing which happens in the closing hooks can make migd forget it."""
    if outcome.gpus is None:
        return
    goal, load = outcome.goal, outcome.driver_load
    record_gpus(host, outcome.gpus)

    applied = store.load(host, Applied)
    if outcome.ended(Ending.MODE_PENDING):
        applied = replace(applied, mode_pending=load)
    elif all(gpu.mode == gpu.pending for gpu in outcome.gpus if not gpu.ignored):
        applied = replace(applied, mode_pending="")

    changed = any(result.changed for result in outcome.results or ())
    if goal.is_selection and outcome.results is not None:
        applied = replace(applied, begun=load, manual="" if outcome.reached or changed else applied.manual)
        if outcome.reached:
            asked = outcome.targets if goal.exact is None else selected_by(host, goal.selection, outcome.gpus).targets
            targets = meanings(outcome.gpus, asked)
            applied = replace(applied, driver=load, selection=goal.selection.fingerprint, targets=targets)
            store.save(host, Roll())
        elif outcome.touched:
            applied = replace(applied, targets={})
        if outcome.reached or outcome.touched:
            record_cards(host, goal.selection, outcome.gpus)
            _record_last_good(host, outcome)
    elif goal.kind.outranks_selection:
        if changed:
            applied = replace(applied, begun=load)
        if outcome.reached or changed:
            is_as_selected = facts_from_a_reading(host, goal.selection, outcome.gpus).differing == ()
            manual = "" if is_as_selected else goal.label
            applied = replace(applied, driver=load, selection=goal.selection.fingerprint, manual=manual)
            applied = replace(applied, targets={}) if manual else applied
    store.save(host, applied)


def _record_last_good(host: Host, outcome: Outcome) -> None:
    """For each GPU by itself, so that one which fails costs no other its placements."""
    goal, results = outcome.goal, outcome.results or ()
    good = [result.after for result in results if result.as_wanted]
    if not good and (not outcome.reached or not results):  # a label that selects no GPU is nothing to fall back to
        store.save(host, replace(load_last_good(host), wishes=_wishes(host, outcome)))
        return
    devices = dict(goal.last_placements)
    if outcome.reached:
        store.save(host, RebootGuard())
        ours = {result.before.uuid for result in results} | {gpu.uuid for gpu in outcome.gpus or () if gpu.ignored}
        devices = {uuid: layout for uuid, layout in devices.items() if uuid in ours}
    for gpu in good:
        if goal.selection.mode_only:
            devices[gpu.uuid] = saved.save(replace(gpu, instances=()))  # they are another program's
            continue
        if gpu.uuid in devices:
            _warn_of_new_uuids(gpu, devices[gpu.uuid])
        devices[gpu.uuid] = saved.save(gpu)
    entries = goal.layout.entries if goal.layout else None
    record = LastGood(
        label=goal.label,
        from_file=bool(entries),
        file=entries[0].origin.rpartition(":")[0] if entries else "",
        mode_only=goal.selection.mode_only,
        selected=True,
        devices=devices,
        wishes=_wishes(host, outcome),
    )
    store.save(host, record)


def _wishes(host: Host, outcome: Outcome) -> saved.Saved:
    """The placements of each card that is away, and those that an undo asked for and a reboot is to bring."""
    goal, present = outcome.goal, {gpu.uuid for gpu in outcome.gpus or ()}
    away = set(store.load(host, Cards).uuids.values()) - present
    unfinished = {result.before.uuid for result in outcome.results or () if not result.as_wanted}
    wishes = {uuid: layout for uuid, layout in (goal.last_placements | goal.wishes).items() if uuid in away}
    return wishes | {uuid: layout for uuid, layout in (goal.wishes | (goal.exact or {})).items() if uuid in unfinished}


def record_cards(host: Host, selection: Selection, gpus: Sequence[Gpu]) -> None:
    """A card that has left stays on the list until `migd forget`, or its index would come to mean its neighbour."""
    stored, ignored = store.load(host, Cards), selection.settings.ignore_gpus
    if stored.uuids and not all(pci_address(gpu.address) for gpu in gpus):
        return  # a lost GPU that tells no address may be any of those on the list
    gone = cards.departed(host, gpus)
    listed = [*gpus, *gone]
    retired = [gpu.address for gpu in gone if cards.is_on_the_bus(host, gpu) or gpu.address in stored.retired]
    # The card that was meant stays on record, so that the warning about its successor does too.
    unmeant = cards.new_and_ignored(host, gpus, ignored)
    uuids = {
        gpu.address: gpu.uuid if gpu.uuid and gpu not in unmeant else stored.uuids.get(gpu.address, "")
        for gpu in listed
        if pci_address(gpu.address)
    }
    store.save(host, Cards(uuids, retired, cards.machine_id(host)))


def _warn_of_new_uuids(gpu: Gpu, old: saved.SavedGpu) -> None:
    known = {(i.enum, i.start, c.slices, c.start): c.uuid for i in old.instances for c in i.computes}
    for instance in gpu.instances:
        for compute in instance.computes:
            before = known.get((*instance.place, *compute.place), compute.uuid)
            if before != compute.uuid:
                name = f"{instance.profile.device_name(compute.slices)} at slice {instance.start}"
                log.warning(f"{gpu}: the UUID of {name} changed from {before} to {compute.uuid}")
