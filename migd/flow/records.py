"""What a run leaves behind for later runs, for `status` and for monitoring."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace

from migd.core import saved as saved_layouts
from migd.core.errors import Busy, Impossible, RebootNeeded
from migd.core.model import Gpu, Holder
from migd.core.planner import plan_node
from migd.edges import files, log, process, store, sysfs
from migd.edges.host import Host
from migd.flow import describe
from migd.flow.inputs import Selection
from migd.flow.machine import Machine
from migd.flow.request import Outcome
from migd.formats import checkpoint, metrics


def state_of(outcome: Outcome) -> str:
    states = {0: "in-place", Busy.exit_code: "waiting", RebootNeeded.exit_code: "reboot-needed"}
    state = states.get(outcome.exit_code, "failed")
    return "reboot-needed" if state == "in-place" and outcome.errors else state


def matches(selection: Selection, gpus: Sequence[Gpu] | None) -> bool:
    if not selection.layout or gpus is None:
        return False
    try:
        return plan_node(gpus, selection.layout.select(gpus)).in_place
    except Impossible:
        return False


def same_driver(host: Host) -> bool:
    """Whether the driver has stayed loaded since a run last reached its goal."""
    return store.load(host, store.Applied).driver == sysfs.driver_identity(host)


def standing(host: Host, selection: Selection) -> str:
    """What was applied by hand and still outranks the selection, if anything. A broken edit does not end it."""
    applied = store.load(host, store.Applied)
    same = selection.fingerprint == applied.selection or not selection.layout
    return applied.manual if same and applied.driver == sysfs.driver_identity(host) else ""


def manual_reason(name: str) -> str:
    return f"{name} was applied by hand; `migd switch` or `systemctl reload migd` ends that"


def note_applied(host: Host, selection: Selection, manual: str = "") -> None:
    store.save(host, store.Applied(sysfs.driver_identity(host), manual, selection.fingerprint))


def note_selected(machine: Machine, selection: Selection, outcome: Outcome) -> None:
    """After a run towards the selection: keep the placements if it got there."""
    host = machine.host
    if not outcome.reached or outcome.gpus is None:
        return
    note_applied(host, selection)
    store.save(host, store.RebootGuard())
    from_file = bool(selection.layout and selection.layout.entries)
    old = checkpoint.load(store.load(host, store.LastGood).devices)
    selected = [outcome.gpus[index] for index in outcome.selected]
    new = {gpu.uuid: old[gpu.uuid] for gpu in selected if gpu.lost and gpu.uuid in old}
    new |= {gpu.uuid: saved_layouts.save(gpu) for gpu in selected if not gpu.lost}
    for gpu in selected:
        if gpu.uuid in old:
            _log_new_uuids(gpu, old[gpu.uuid])
    store.save(host, store.LastGood(outcome.request.label, from_file, True, checkpoint.dump(new)))


def _log_new_uuids(gpu: Gpu, old: saved_layouts.SavedGpu) -> None:
    known = {(i.enum, i.start, c.enum, c.start): c.uuid for i in old.instances for c in i.computes}
    for instance in gpu.instances:
        for compute in instance.computes:
            before = known.get((*instance.place, compute.enum or 0, compute.start), compute.uuid)
            if before != compute.uuid:
                name = f"{instance.profile.device_name(compute.slices)} at slice {instance.start}"
                log.warning(f"{gpu}: the UUID of {name} changed from {before} to {compute.uuid}")


def count(host: Host, outcome: Outcome, failed: bool = False) -> None:
    tally = store.load(host, store.Tally)
    tally.failures += failed or state_of(outcome) == "failed"
    if outcome.touched:
        tally.last_apply, tally.last_seconds = time.time(), outcome.seconds
    store.save(host, tally)


def conclude(
    machine: Machine,
    selection: Selection,
    state: str,
    reason: str = "",
    in_place: bool = False,
    holders: Sequence[Holder] = (),
) -> store.Verdict:
    """Record how the selection stands."""
    host, settings = machine.host, machine.settings
    verdict = store.Verdict(
        state,
        reason,
        selection.label,
        selection.source,
        selection.fingerprint,
        in_place,
        [*map(describe.holder, holders)],
        time.time(),
        process.identity(os.getpid()),
    )
    store.save(host, verdict)
    if settings.metrics_file:
        tally, path = store.load(host, store.Tally), host.setting_path(settings, "metrics_file")
        gpus = store.load(host, store.Seen).gpus
        text = metrics.render(
            verdict.label, state, in_place, gpus, tally.failures, tally.last_apply, tally.last_seconds
        )
        try:
            files.write(path, text.encode(errors="replace"), durable=False)
        except OSError as error:
            log.warning(f"cannot write the metrics to {path}: {error.strerror}")
    return verdict


def conclude_run(machine: Machine, selection: Selection, outcome: Outcome) -> store.Verdict:
    reason = "\n".join(dict.fromkeys(map(str, outcome.errors)))
    return conclude(machine, selection, state_of(outcome), reason, outcome.in_place, outcome.holders)


def note_towards(machine: Machine, selection: Selection, outcome: Outcome) -> None:
    """After the command line has run the selection itself. That ends a manual apply, unless it did nothing."""
    if outcome.reached or outcome.changed:
        store.save(machine.host, replace(store.load(machine.host, store.Applied), manual=""))
    note_selected(machine, selection, outcome)
    if outcome.exit_code != Busy.exit_code:  # nobody is waiting on its behalf
        conclude_run(machine, selection, outcome)
