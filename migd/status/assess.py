"""How the selection stands: the facts that `judge` needs, and the answer of `migd status`."""

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from migd.consumers import units
from migd.core.entries import is_listed, spell_device
from migd.core.errors import GpuFault, Impossible, MigdError, Trouble
from migd.core.frozen import frozen
from migd.core.labels import indexes_note
from migd.core.model import Gpu, faults
from migd.core.planner import Plan, Selected, plan_node
from migd.core.seen import SeenGpu
from migd.core.settings import CONF, ENVIRONMENT, Settings
from migd.core.slices import names_are_given
from migd.core.verdict import Facts, State, Verdict, judge, manual_reason
from migd.gpu import cards, inventory, unlisted
from migd.gpu.machine import Machine
from migd.site.inputs import Inputs, Selection
from migd.site.slurm import NO_ROLL_UNDER_SLURM, under_slurm
from migd.slices import availability
from migd.slices.names import services_without_a_name
from migd.state import cluster as stored_cluster
from migd.state import drain, pool, store
from migd.state import names as stored_names
from migd.state.journal import Down, Journal
from migd.state.node import (
    Cards,
    DaemonInfo,
    Seen,
    StoredVerdict,
    is_same_driver,
    load_last_good,
    manual_layout,
    open_roll,
    run_in_progress,
    running_daemon,
)
from migd.status.metrics import out_of_reach
from migd.system import files, sysfs, systemd
from migd.system.host import Host

MIG_MANAGER_REASON = (
    f"{systemd.MIG_MANAGER} is enabled, so the daemon changes nothing; "
    "run `migd import`, disable and mask that service, then `systemctl reload migd`"
)


@frozen
class Status:
    label: str
    source: str
    verdict: Verdict
    daemon: bool
    live: bool  # the GPUs were read from the driver just now, and are not as the last run saw them
    notes: list[str]
    gpus: list[SeenGpu]
    absent: list[Gpu]  # the cards that have left the bus since the last good layout
    privileged: bool

    @property
    def is_underway(self) -> bool:
        return self.verdict.state is State.APPLYING or (self.daemon and self.verdict.state.passing)


def assess(host: Host, own_environment: Mapping[str, str]) -> Status:
    _require_readable(host)
    inputs = Inputs(host, if_no_daemon=own_environment)
    selection, settings = inputs.selection, inputs.daemon_settings
    privileged = host.simulated or os.geteuid() == 0
    progress = run_in_progress(host)
    gpus: tuple[Gpu, ...] | None = None
    errors: list[MigdError] = []
    down, orphans = store.load(host, Down), list[str]()
    with Machine(host, settings) as machine:
        try:
            gpus = machine.observe() if privileged and (not progress or progress.looking) else None
        except MigdError as error:
            errors.append(error)
        if gpus and unlisted.out_of_reach(gpus):
            gpus = None  # root in a job knows no more than a user does
        with suppress(MigdError):
            down = units.still_down(host, machine.systemd)
            orphans = [] if progress else services_without_a_name(machine)

    notes = _notes(inputs, gpus, errors, is_running=bool(progress)) + orphans
    known = facts_from_a_reading(host, selection, gpus, errors if selection.label else (), down)
    known = replace(known, daemon_runs=inputs.daemon is not None)
    label, source = selection.label, selection.source
    if not privileged and selection.problem and selection.problem.trouble is Trouble.DENIED:
        # The files are fine for all that this user can tell, so the last verdict is all there is.
        stored = store.load(host, StoredVerdict)
        label, source = stored.label, stored.source
        known = Facts(daemon_runs=known.daemon_runs, same_driver=known.same_driver, absences=known.absences)
        known = replace(known, last=verdict_of(stored), obstacle=units.trouble(down))
    if (owed := Journal(host).start) and not progress and not inputs.daemon:
        stopped = f"a run that did not finish has stopped {', '.join(owed)}; `systemctl start migd` brings that back"
        notes.append(stopped)
        known = replace(known, obstacle=known.obstacle or MigdError(stopped))

    if gpus is not None:
        shown = inventory.describe(host, gpus)
    elif errors:
        shown = []  # the driver has just failed, so what it once said is no guide
    else:
        shown = availability.stored_gpus(host)
    verdict = judge(known)
    if progress and not (progress.looking and verdict.state.well):
        verdict = judge(replace(known, step=progress.step))
    absent = absent_cards(host, settings, gpus)
    for gpu in absent:
        if gpu.ignored or not verdict.only_absence:
            notes.append(cards.describe_absence(gpu) + ("; it is ignored" if gpu.ignored else ""))
    return Status(label, source, verdict, known.daemon_runs, gpus is not None, notes, shown, absent, privileged)


def _require_readable(host: Host) -> None:
    """As under SELinux, for a confined user. A record that may not be read is not an empty one."""
    for path in (host.path(record.PATHS[0]) for record in (StoredVerdict, DaemonInfo, Seen)):
        try:
            os.close(files.open_file(path))
        except PermissionError:
            raise MigdError(f"cannot tell how the node stands, since this user may not read {path}") from None
        except OSError:
            continue


def _notes(inputs: Inputs, gpus: Sequence[Gpu] | None, errors: Sequence[MigdError], is_running: bool) -> list[str]:
    host, selection, settings = inputs.host, inputs.selection, inputs.daemon_settings
    notes = [*settings.overridden, *settings.warnings, *selection.notes, *stored_cluster.watch_trouble(host)]
    if selection.source == ENVIRONMENT and (inputs.daemon or host.system_bus()):
        notes.append(f"the selection is set in {inputs.place_of('selected_config')}")
    if trouble := out_of_reach(host, settings):
        notes.append(trouble)
    for job in filter(lambda job: job.stuck, pool.jobs(host)):
        notes.append(f"a job of {job.user} has ended, and its slice cannot be destroyed yet: {job.stuck}")
    if drain.is_open(host):
        notes.append("the node is still drained for a change")
    if Journal(host).gpus and not is_running:
        notes.append("a run left a GPU half done; the next one that can will finish or undo that")
    with suppress(Impossible):  # the verdict has it
        plan = plan_of(host, selection, gpus)
        notes += plan.warnings if plan else ()
    if not selection.label:
        # With nothing selected, neither of these is a fault.
        notes += [manual_reason(manual)] if (manual := manual_layout(host, "")) else []
        notes += map(str, errors)
    if settings.rolling and under_slurm(host, settings):
        notes.append(NO_ROLL_UNDER_SLURM)
    notes += cards.doubts(host, gpus, settings.ignore_gpus) + indexes_note(selection.layout, gpus) if gpus else []
    if open_roll(host, selection.layout) and not inputs.daemon:
        notes.append("no daemon runs, so only the next boot or switch goes on with the rolling change")
    return notes


def with_users(host: Host, status: Status, settings: Settings) -> list[SeenGpu]:
    """The GPUs with their leases, and with None for the users that cannot be known."""
    if status.live:
        gpus = status.gpus
    else:
        gpus = availability.with_present_users(host, status.gpus, settings, may_ask=not run_in_progress(host))
    return availability.with_pool_jobs(host, availability.with_leases(host, gpus))


def facts_of_the_node(
    host: Host, selection: Selection, gpus: Sequence[Gpu] | None = None, down: Down | None = None
) -> Facts:
    """What holds whoever asks."""
    driver_not_asked = gpus is None and bool(sysfs.driver_identity(host))
    has_gpus = bool(gpus) or driver_not_asked or bool(sysfs.gpus(host))
    gone = absent_cards(host, selection.settings, gpus)
    missed = [gpu for gpu in gone if not gpu.ignored]
    # The first release remembered no cards.
    had_gpus = bool(missed) or (not store.load(host, Cards).uuids and bool(load_last_good(host).devices))
    obstacle = drain.not_ready(host) or units.trouble(down or store.load(host, Down))
    return Facts(
        selected=bool(selection.label),
        problem=str(selection.problem or ""),
        obstacle=MigdError(MIG_MANAGER_REASON) if systemd.mig_manager_enabled(host) else obstacle,
        manual=manual_layout(host, selection.fingerprint),
        has_gpus=has_gpus,
        had_gpus=had_gpus,
        absences=(*map(cards.describe_absence, missed), ways_out(selection, missed)) if missed else (),
        daemon_runs=running_daemon(host) is not None,
        same_driver=is_same_driver(host),
    )


def ways_out(selection: Selection, missed: Sequence[Gpu]) -> str:
    """For cards that are absent. A switch is refused where something outranks the conf."""
    settings = selection.settings
    file = "the daemon's environment" if settings.origins.get("ignore_gpus") == ENVIRONMENT else CONF
    listed = ",".join([*map(spell_device, settings.ignore_gpus), *(gpu.address for gpu in missed)])
    ways = f"put a card back, or set MIGD_IGNORE_GPUS={listed} in {settings.files.get('ignore_gpus', file)}"
    if "selected_config" in settings.files or not selection.label:
        ways += f", or write it off for good with `migd switch {shlex.quote(selection.label or 'LABEL')}`"
    return ways


def absent_cards(host: Host, settings: Settings, gpus: Sequence[Gpu] | None) -> list[Gpu]:
    return [replace(gpu, ignored=is_listed(gpu, settings.ignore_gpus)) for gpu in cards.absent(host, gpus)]


def facts_from_a_reading(
    host: Host,
    selection: Selection,
    gpus: Sequence[Gpu] | None,
    errors: Sequence[MigdError] = (),
    down: Down | None = None,
) -> Facts:
    """For a reading, or for none. Why the GPUs differ is known only from the last verdict."""
    facts, differing = facts_of_the_node(host, selection, gpus, down), None
    errors = tuple(errors)
    try:
        if plan := plan_of(host, selection, gpus):
            unlike = (*plan.faulty, *(change.gpu for change in plan.changes), *_misnamed(host, plan))
            differing = tuple(sorted({gpu.index for gpu in unlike}))
            errors += tuple(map(GpuFault, faults(plan.gpus[index] for index in plan.indexes)))
    except Impossible as error:
        errors += (error,)

    stored = store.load(host, StoredVerdict)
    if stored.crashed and stored.label == selection.label:
        facts = replace(facts, obstacle=MigdError(stored.reason))
    about_this = (stored.label, stored.fingerprint) == (selection.label, selection.fingerprint)
    return replace(facts, differing=differing, errors=errors, last=verdict_of(stored) if about_this else None)


def _misnamed(host: Host, plan: Plan) -> list[Gpu]:
    """Names are part of a label. Services depend on them, though they do not show on the GPUs."""
    named = stored_names.named_slices(host, stored_names.CurrentNames)
    asked = [(change.gpu, change.target.names) for change in plan.selected]
    return [gpu for gpu, names in asked if names is not None and not names_are_given(names, gpu, named)]


def plan_of(host: Host, selection: Selection, gpus: Sequence[Gpu] | None) -> Plan | None:
    """What it would take to put the selection in place. Raises Impossible if it does not fit."""
    if not selection.layout or gpus is None:
        return None
    return plan_node(gpus, selected_by(host, selection, gpus))


def selected_by(host: Host, selection: Selection, gpus: Sequence[Gpu]) -> Selected:
    selected = selection.layout.select(gpus, sysfs.foreign(host)) if selection.layout else Selected({})
    selected = selected.refusing_pools(selection.settings.why_no_pool)
    return selected.modes_only().without_pools() if selection.mode_only else selected


def verdict_of(stored: StoredVerdict) -> Verdict | None:
    if stored.state not in [state.value for state in State]:
        return None
    if stored.only_absence:
        return Verdict(State.IN_PLACE, in_place=True)
    return Verdict(State(stored.state), stored.reason, stored.in_place, tuple(stored.holders), trouble=stored.trouble)
