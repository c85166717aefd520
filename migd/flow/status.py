"""How the selection stands now: the answer of `migd status`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from migd.core.errors import Impossible, MigdError
from migd.core.model import Gpu
from migd.core.state import Facts, Verdict, judge, manual_reason
from migd.edges import cards, inventory, kubestore, store
from migd.edges.host import Host
from migd.edges.journal import Journal
from migd.edges.machine import Machine
from migd.flow import drain, facts, inputs, recall
from migd.flow.rolling import NO_ROLL_UNDER_SLURM, under_slurm


@dataclass(frozen=True)
class Status:
    label: str
    source: str
    verdict: Verdict
    daemon: bool
    live: bool  # the GPUs were read from the driver just now, and are not as the last run saw them
    notes: list[str]
    gpus: list[dict[str, Any]]
    absent: list[Gpu]  # the cards that have left the bus since the last good layout


def assess(host: Host, own_environment: Mapping[str, str]) -> Status:
    settings = inputs.daemon_settings(host, if_no_daemon=own_environment)
    selection = inputs.load_selection(host, settings)
    privileged = host.simulated or os.geteuid() == 0
    step = recall.step_in_progress(host)

    gpus: tuple[Gpu, ...] | None = None
    errors: list[MigdError] = []
    if privileged and not step:
        try:
            with Machine(host, lambda: settings) as machine:
                gpus = machine.observe()
        except MigdError as error:
            errors.append(error)

    notes = [*settings.overridden, *settings.warnings, *kubestore.watch_trouble(host)]
    if drain.is_open(host):
        notes.append("the node is still drained for a change")
    if Journal(host).gpus and not step:
        notes.append("a run left a GPU half done; the next one that can will finish or undo that")
    with suppress(Impossible):  # the verdict has it
        plan = facts.plan_of(host, selection, gpus)
        notes += plan.warnings if plan else ()
    if not selection.label:
        # With nothing selected, neither of these is a fault.
        notes += [manual_reason(manual)] if (manual := recall.manual(host, "")) else []
        notes += map(str, errors)

    if settings.rolling and under_slurm(host, settings):
        notes.append(NO_ROLL_UNDER_SLURM)
    notes += cards.unmatched(host, gpus, settings.ignore_gpus) if gpus else []

    known = facts.at_a_look(host, selection, gpus, errors if selection.label else ())
    if recall.roll(host, selection.fingerprint) and not known.daemon_runs:
        notes.append("no daemon runs, so only the next boot or switch goes on with the rolling change")
    label, source = selection.label, selection.source
    if not privileged and "Permission denied" in known.problem:
        # The files are fine for all that this user can tell, so the last verdict is all there is.
        stored = store.load(host, store.Verdict)
        label, source = stored.label, stored.source
        known = Facts(daemon_runs=known.daemon_runs, same_driver=known.same_driver, absences=known.absences)
        known = replace(known, last=facts.verdict_of(stored))

    if gpus is not None:
        shown = inventory.node(host, gpus)
    elif errors:
        shown = []  # the driver has just failed, so what it once said is no guide
    else:
        shown = store.load(host, store.Seen).gpus
    verdict = judge(replace(known, step=step))
    absent = facts.absent_cards(host, gpus)
    for gpu in absent:
        if cards.describe_absence(gpu) not in verdict.reason:
            notes.append(cards.describe_absence(gpu) + ("; it is ignored" if gpu.ignored else ""))
    return Status(label, source, verdict, known.daemon_runs, gpus is not None, notes, shown, absent)


def with_users(host: Host, found: Status) -> list[dict[str, Any]]:
    """The GPUs, with None for the users that cannot be known. Jobs come and go, so the last run's are no guide."""
    gpus = inventory.with_leases(host, found.gpus)
    if found.live:
        return gpus

    def unknown(part: dict[str, Any]) -> dict[str, Any]:
        return part | {"users": [part["lease"]] if part["lease"] else None}

    return [{"ignored": False, **gpu, "users": None, "slices": [*map(unknown, gpu["slices"])]} for gpu in gpus]
