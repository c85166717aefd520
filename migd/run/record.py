"""The one writer of what runs leave behind: the selection, stored layouts, and the verdict."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from migd.core import labels, saved
from migd.core.entries import is_counted_on, is_listed, pci_address
from migd.core.errors import BadInput, MigdError, OutOfReach
from migd.core.model import Gpu, name_gpus
from migd.core.planner import Target
from migd.core.pool import PoolGpu
from migd.core.settings import Settings
from migd.core.verdict import Facts, State, Verdict, judge
from migd.gpu import caps, cards, grants, inventory, unlisted
from migd.gpu.machine import Machine
from migd.run import history
from migd.run.goal import Goal
from migd.run.outcome import Ending, Outcome, facts_after_a_run
from migd.site.inputs import Inputs, Selection
from migd.slices import cdi
from migd.state import pool, store
from migd.state.journal import Down
from migd.state.node import (
    Applied,
    Cards,
    Counters,
    DaemonInfo,
    LastGood,
    RebootGuard,
    Roll,
    Seen,
    StoredVerdict,
    Switched,
    load_last_good,
    manual_layout,
    open_roll,
    present_driver_load,
)
from migd.status.assess import facts_from_a_reading, selected_by, verdict_of
from migd.status.metrics import write_metrics
from migd.system import files, locks, log, process
from migd.system.host import Host


def save_selection(goal: Goal) -> Goal:
    """Make the label of a switch the selection. Gives the goal as it is now that it is selected."""
    host = goal.inputs.host
    try:
        inputs = goal.inputs.save_selection(goal.label, goal.own_labels)
    except MigdError as error:
        raise MigdError(f"{error}; the layout will not outlast a reboot") from None
    store.save(host, Switched(goal.label, goal.request.began, time.monotonic()))
    if goal.layout and not goal.layout.entries:
        _accept_built_in(host)
    if goal.rolling and goal.layout:
        store.save(host, Roll(goal.layout.fingerprint, goal.layout.shape, _roller(host, goal)))
        _end_manual(host)  # even if every GPU is busy, or the daemon would not go on with the roll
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
    _end_manual(inputs.host)
    with suppress(BadInput):
        # While a file defines the label, a reload says nothing of its later loss.
        if labels.find(settings.selected_config, inputs.labels(settings)).entries:
            return
    _accept_built_in(inputs.host)


def _end_manual(host: Host) -> None:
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


def record_driver_gone(host: Host) -> None:
    store.save(host, replace(store.load(host, Seen), gpus=[]))


def record_failed_probe(host: Host) -> int:
    """Gives how many have failed in a row."""
    counters = store.load(host, Counters)
    store.save(host, replace(counters, failed_looks=counters.failed_looks + 1))
    return counters.failed_looks + 1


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
            record_cards(host, goal.selection, outcome.gpus, write_off=goal.kind.saves_label and bool(outcome.gpus))
            _record_last_good(host, outcome)
    elif goal.kind.is_a_choice:
        if changed:
            applied = replace(applied, begun=load)
        # A switch that failed part of the way was not meant to stand, so it counts as drift.
        if outcome.reached or (changed and goal.kind.outranks_selection):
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


def record_cards(host: Host, selection: Selection, gpus: Sequence[Gpu], write_off: bool = False) -> None:
    """A card that has left the bus stays on the list, or the first boot without it would hide the loss.

    A switch writes it off, since somebody has then chosen a layout for the node as it is. It is remembered even so
    while an index in that layout or in MIGD_IGNORE_GPUS counts on it, which would else come to mean another card.
    """
    stored, ignored = store.load(host, Cards), selection.settings.ignore_gpus
    gone = cards.departed(host, gpus)
    moved = selection.layout.moved_by_closing_up(gpus) if selection.layout else []
    listed, retired = list(gpus), []
    for gpu in gone:
        is_missed = not cards.is_on_the_bus(host, gpu) and gpu.address not in stored.retired
        if is_missed and write_off and not is_listed(gpu, ignored):
            log.warning(f"{cards.describe_absence(gpu)}; from now on the node counts as whole without it")
            is_missed = False
        if is_missed or moved or is_counted_on(gpu, ignored):
            listed.append(gpu)
            retired += [] if is_missed else [gpu.address]
    if (shifted := [gpu.index for gpu in gpus if gpu.absent_before]) and len(listed) == len(gpus):
        log.warning(
            f"the indexes close up, which changes nothing in {selection.label}; in any other layout, "
            f"{name_gpus(shifted)} will go by the index that `migd status` shows"
        )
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


def record_run(machine: Machine, outcome: Outcome) -> Verdict:
    """At the end of a run, under the lock."""
    host, goal, selection = machine.host, outcome.goal, outcome.goal.selection
    history.keep_line(host, outcome)
    if _was_confined(outcome):
        return judge(facts_from_a_reading(host, selection, None))
    if goal.kind.is_a_choice and outcome.reached:
        store.save(host, replace(store.load(host, Down), late=[]))
    _count(host, failed=bool(goal.problem) or outcome.state is State.FAILED, outcome=outcome)
    if goal.request.kind.is_daemons:
        if not manual_layout(host, selection.fingerprint):
            _end_manual(host)  # or it would stand again if the edit that ended it were undone
        if not selection.problem and not open_roll(host, selection.layout) and store.load(host, Roll) != Roll():
            log.info("an edit has ended the rolling change, so the GPUs that are left will change together")
            store.save(host, Roll())  # likewise
        if not selection.label and not selection.problem:
            store.save(host, replace(load_last_good(host), selected=False))  # so that no boot falls back to it
            store.save(host, replace(store.load(host, Applied), targets={}))  # and the next selection is a new wish

    if _speaks_for_the_selection(outcome):
        return record_verdict(machine, selection, facts_after_a_run(host, outcome))
    # This run was about something else. It bears on the selection only through what it did to the GPUs.
    known = facts_from_a_reading(host, selection, outcome.gpus)
    if outcome.reached:
        return record_verdict(machine, selection, replace(known, last=None))
    return record_verdict(machine, selection, known) if outcome.touched else judge(known)


def _was_confined(outcome: Outcome) -> bool:
    """A command under a device filter has learned nothing of the node. For the daemon, that is how the node stands."""
    return not outcome.goal.request.kind.is_daemons and any(isinstance(error, OutOfReach) for error in outcome.errors)


def _speaks_for_the_selection(outcome: Outcome) -> bool:
    if outcome.goal.request.kind.is_daemons:
        return True
    if _was_confined(outcome):
        return False
    # `waiting` means that the daemon waits, as it does for the rest of a roll.
    return outcome.goal.is_selection and (not outcome.blocked or outcome.goal.saved)


def record_aftermath(machine: Machine, outcome: Outcome, verdict: Verdict) -> Verdict:
    """Units come up and drains end once the lock is free. If a newer run has had its say by then, that stands."""
    if not _speaks_for_the_selection(outcome):
        return verdict
    selection, known = outcome.goal.selection, facts_after_a_run(machine.host, outcome)
    stored = store.load(machine.host, StoredVerdict)
    same_selection = stored.fingerprint == selection.fingerprint
    overtaken = not same_selection or stored.in_place != verdict.in_place
    if overtaken or judge(known) == verdict_of(stored):
        return judge(known)
    return record_verdict(machine, selection, known)


def verdict_stamp(host: Host) -> files.Stamp | None:
    return files.stamp(host.path(StoredVerdict.PATHS[0]))


@contextmanager
def right_to_record(host: Host, since: files.Stamp | None) -> Iterator[bool]:
    """For a look, which holds no lock. It has none if a run is under way, or has had its say since the look began."""
    with locks.run_lock_if_free(host) as is_free:
        yield is_free and verdict_stamp(host) == since


def record_verdict(machine: Machine, selection: Selection, known: Facts) -> Verdict:
    verdict = judge(known)
    store.save(machine.host, _stored(verdict, selection))
    write_metrics(machine.host, selection.settings, verdict, machine.settings)
    return verdict


def record_crash(host: Host, settings: Settings, reason: str) -> Verdict:
    """For a pass that died. It reads none of the site's files, since they may be what killed the pass."""
    verdict = judge(Facts(obstacle=MigdError(reason)))
    selection = Selection(settings)
    _count(host, failed=True)
    store.save(host, replace(_stored(verdict, selection), crashed=True))
    write_metrics(host, settings, verdict)
    return verdict


def record_daemon(host: Host, environment: Mapping[str, str] | None) -> bool:
    """That this process is the daemon, or with None, that it no longer is. Says whether that could be stored."""
    if environment is None:
        return store.save(host, DaemonInfo())
    return store.save(host, DaemonInfo(process.own_identity(), dict(environment), time.time()))


def _stored(verdict: Verdict, selection: Selection) -> StoredVerdict:
    return StoredVerdict(
        state=verdict.state.value,
        reason=verdict.reason,
        trouble=verdict.trouble,
        label=selection.label,
        source=selection.source,
        fingerprint=selection.fingerprint,
        in_place=verdict.in_place,
        only_absence=verdict.only_absence,
        holders=list(verdict.holders),
        time=time.time(),
        process=process.own_identity(),
    )


def _count(host: Host, failed: bool, outcome: Outcome | None = None) -> None:
    counters = store.load(host, Counters)
    if failed:
        counters = replace(counters, failures=counters.failures + 1)
    if outcome and outcome.touched:
        counters = replace(counters, last_apply=time.time(), last_seconds=outcome.seconds)
    store.save(host, counters)
