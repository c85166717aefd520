"""The answer of `migd status`: the verdict from a reading of its own, with the GPUs and the notes."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from migd.consumers import unitwatch
from migd.core.errors import Impossible, MigdError, Trouble
from migd.core.frozen import frozen
from migd.core.labels import indexes_note
from migd.core.model import Gpu
from migd.core.seen import SeenGpu
from migd.core.settings import ENVIRONMENT, Settings
from migd.core.verdict import LayoutFacts, LayoutState, State, Verdict, judge, layout_state
from migd.gpu import cards, inventory, unlisted
from migd.gpu.machine import Machine
from migd.site.inputs import Inputs, Selection
from migd.site.slurm import NO_ROLL_UNDER_SLURM, under_slurm
from migd.slices import availability
from migd.slices.names import services_without_a_name
from migd.state import cluster as stored_cluster
from migd.state import drain, pool, store
from migd.state import units as stored_units
from migd.state.faults import Unread
from migd.state.journal import JournalRecord
from migd.state.node import (
    Applied,
    Counters,
    DaemonInfo,
    Progress,
    Seen,
    StoredLayout,
    change_in_progress,
    manual_layout,
    open_roll,
    run_in_progress,
    waiting_commands,
)
from migd.status.assess import absent_cards, facts_from_a_reading, plan_of, recorded_layout
from migd.status.conditions import faults, unread_after, unread_gpus
from migd.status.metrics import out_of_reach
from migd.system import files
from migd.system.host import Host

MOST_READINGS = 3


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
    """It takes no lock, so a run may overtake the reading, which would then look like drift."""
    _require_readable(host)
    for _ in range(MOST_READINGS):
        before = _traces_of_changes(host)
        status = _assess_once(host, own_environment)
        if _traces_of_changes(host) == before:
            break
    return status


def _traces_of_changes(host: Host) -> object:
    """Not the records' times, which the daemon's probes of a busy GPU renew every few seconds."""
    layout = store.load(host, StoredLayout)
    return bool(change_in_progress(host)), store.load(host, Counters).last_apply, layout.fingerprint


def _assess_once(host: Host, own_environment: Mapping[str, str]) -> Status:
    inputs = Inputs(host, if_no_daemon=own_environment)
    selection, settings = inputs.selection, inputs.daemon_settings
    privileged = host.simulated or os.geteuid() == 0
    progress = run_in_progress(host)
    is_at_rest = not progress or progress.looking
    gpus: tuple[Gpu, ...] | None = None
    failure: MigdError | None = None
    units, orphans = stored_units.load(host), list[str]()
    with Machine(host, settings) as machine:
        try:
            gpus = machine.observe() if privileged and is_at_rest else None
        except MigdError as error:
            failure = error
        if gpus and unlisted.out_of_reach(gpus):
            gpus = None  # root in a job knows no more than a user does
        with suppress(MigdError):
            units = unitwatch.current(host, machine.systemd, settings.unit_timeout)
            orphans = services_without_a_name(machine) if is_at_rest else []

    notes = _notes(inputs, gpus) + orphans
    unread = Unread() if gpus is not None else unread_gpus(host)
    if failure and selection.label:
        unread = unread_after(host, failure, 0.0)
    elif failure and not unread.reason:
        notes.append(str(failure))  # with nothing selected, migd needs no driver

    facts = replace(facts_from_a_reading(host, selection, gpus), daemon_runs=inputs.daemon is not None)
    label, source = selection.label, selection.source
    if not privileged and selection.problem and selection.problem.trouble is Trouble.DENIED:
        # This user cannot tell what is selected, so the word of the last run is all there is.
        stored = store.load(host, StoredLayout)
        label, source = stored.label, stored.source
        selection = replace(selection, problem=None)
        facts = replace(facts, has_mistake=False, is_doubtful=False, is_unknown=False)
        facts = replace(facts, selected=bool(label), recorded=recorded_layout(host, stored))

    # After a failure of the driver, what it once said is no guide.
    shown = [] if failure else _with_users(host, gpus, inputs.command_settings)
    layout = layout_state(facts) if gpus is not None or failure else _as_a_user_sees(host, facts, shown, settings)
    found = faults(host, selection, facts, shown, units, unread, gpus)
    verdict = judge(layout, found, "" if facts.trial else _step_to_show(host, progress, layout, selection))
    absent = absent_cards(host, settings, gpus)
    notes += [f"{cards.describe_absence(gpu)}; it is ignored" for gpu in absent if gpu.ignored]
    return Status(label, source, verdict, facts.daemon_runs, gpus is not None, notes, shown, absent, privileged)


def _step_to_show(host: Host, progress: Progress | None, layout: LayoutState, selection: Selection) -> str:
    """A look is no news if it will find nothing to do: the layout is in place, or a mistake forbids any change."""
    if not progress:
        return ""
    # What an earlier run left undone is no condition while another holds the lock, so the step has to stand for it.
    journal = store.load(host, JournalRecord)
    has_work = journal.start or journal.devices or journal.unsaved or not (layout.state.well or selection.problem)
    return progress.step if has_work or not progress.looking else ""


def _as_a_user_sees(host: Host, facts: LayoutFacts, seen: Sequence[SeenGpu], settings: Settings) -> LayoutState:
    """Whoever cannot read the instances may still see that a selected card is lost, or that a slice has gone."""
    selected = store.load(host, Applied).targets or {}
    before = {gpu.uuid: gpu.devices.keys() for gpu in availability.stored_gpus(host) if not settings.mode_only}
    ours = [gpu for gpu in seen if gpu.uuid in selected and not gpu.ignored]
    gone = tuple(gpu.index for gpu in ours if not gpu.fault and set(before.get(gpu.uuid, ())) - gpu.devices.keys())
    layout = layout_state(replace(facts, differing=gone or None))
    return replace(layout, in_place=False) if any(gpu.lost for gpu in ours) else layout


def _require_readable(host: Host) -> None:
    """As under SELinux, for a confined user. A record that may not be read is not an empty one."""
    for path in (host.path(record.PATHS[0]) for record in (StoredLayout, DaemonInfo, Seen)):
        try:
            os.close(files.open_file(path))
        except PermissionError:
            raise MigdError(f"cannot tell how the node stands, since this user may not read {path}") from None
        except OSError:
            continue


def _notes(inputs: Inputs, gpus: Sequence[Gpu] | None) -> list[str]:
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
    with suppress(Impossible):  # the verdict has it
        plan = plan_of(host, selection, gpus)
        notes += plan.warnings if plan else ()
    if not selection.label and (manual := manual_layout(host, "")):
        notes.append(f"{manual} was applied by hand, and will not come back at boot")
    notes += [f"{command.text} (PID {command.process.partition(':')[0]}) waits" for command in waiting_commands(host)]
    if settings.rolling and under_slurm(host, settings):
        notes.append(NO_ROLL_UNDER_SLURM)
    notes += cards.doubts(host, gpus, settings.ignore_gpus) + indexes_note(selection.layout, gpus) if gpus else []
    if open_roll(host, selection.layout) and not inputs.daemon:
        notes.append("no daemon runs, so only the next boot or switch goes on with the rolling change")
    return notes


def _with_users(host: Host, gpus: Sequence[Gpu] | None, settings: Settings) -> list[SeenGpu]:
    """The GPUs with their leases, and with None for the users that cannot be known."""
    if gpus is not None:
        shown = inventory.describe(host, gpus)
    else:
        stored = availability.stored_gpus(host)
        shown = availability.with_present_users(host, stored, settings, may_ask=not change_in_progress(host))
    return availability.with_pool_jobs(host, availability.with_leases(host, shown))
