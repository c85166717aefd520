"""The node's faults. Each kind has a function that works it out from its own record, whenever somebody asks."""

from collections.abc import Collection, Iterator, Sequence

from migd.core.entries import pci_address
from migd.core.errors import MigdError, RebootNeeded
from migd.core.model import OUT_OF_REACH, Gpu, name_gpus
from migd.core.seen import SeenGpu
from migd.core.verdict import Condition, ConditionKind, LayoutFacts, State, Verdict, judge, layout_state
from migd.gpu import cards
from migd.site.inputs import Selection
from migd.slices import availability
from migd.state import pool, store
from migd.state import units as stored_units
from migd.state.drain import Unready
from migd.state.faults import Crash, FailedSteps, Failure, Unread
from migd.state.journal import JournalRecord
from migd.state.node import present_driver_load, run_in_progress
from migd.state.units import AwaitedUnits, Stage
from migd.status.assess import absent_cards, facts_from_a_reading, ignoring, ways_out
from migd.system import systemd
from migd.system.host import Host


def recorded_verdict(host: Host, selection: Selection, facts: LayoutFacts | None = None) -> Verdict:
    """From the records alone, with no call to the driver or to systemd."""
    facts = facts or facts_from_a_reading(host, selection, None)
    found = faults(host, selection, facts, availability.stored_gpus(host), stored_units.load(host), unread_gpus(host))
    return judge(layout_state(facts), found)


def faults(
    host: Host,
    selection: Selection,
    facts: LayoutFacts,
    seen: Sequence[SeenGpu],
    units: AwaitedUnits,
    unread: Unread,
    gpus: Sequence[Gpu] | None = None,
) -> list[Condition]:
    """The caller passes in what it may know better than the records do."""
    steps, unready = store.load(host, FailedSteps), store.load(host, Unready)
    journal = JournalRecord() if facts.trial or run_in_progress(host) else store.load(host, JournalRecord)
    return [
        *mistakes(selection),
        *rival_manager(facts.selected and systemd.mig_manager_enabled(host)),
        *crashed_pass(store.load(host, Crash) if facts.daemon_runs else Crash()),
        *unreadable_driver(unread if facts.has_gpus else Unread()),
        *lost_gpus(selection, seen, _ignored_now(host, selection, seen)),
        *absent_gpus(selection, absent_cards(host, selection.settings, gpus)),
        *not_put_back(journal, seen, facts.daemon_runs),
        *units_down(units),
        *units_left_stopped(journal.start, facts.daemon_runs),
        *failed_steps(steps.opening, State.FAILED),
        *failed_steps([*steps.closing, *unready.failures]),
        *scheduler_not_ready(unready),
        *faulty_in_the_pool(pool.faulty_gpus(host)),
    ]


def _ignored_now(host: Host, selection: Selection, seen: Sequence[SeenGpu]) -> list[str]:
    """The addresses. The setting may be newer than the reading."""
    if not any(gpu.fault for gpu in seen):
        return []
    gpus = tuple(Gpu(gpu.index, gpu.address, uuid=gpu.uuid) for gpu in seen)
    return [gpu.address for gpu in cards.recognise(host, gpus, selection.settings.ignore_gpus) if gpu.ignored]


def unread_gpus(host: Host) -> Unread:
    stored = store.load(host, Unread)
    return stored if stored.driver == present_driver_load(host) else Unread()


def unread_after(host: Host, error: MigdError, since: float) -> Unread:
    earlier = unread_gpus(host).since
    return Unread(
        str(error), earlier or since, error.trouble, isinstance(error, RebootNeeded), present_driver_load(host)
    )


def mistakes(selection: Selection) -> Iterator[Condition]:
    if problem := selection.problem:
        remedy = "correct that; no GPU changes meanwhile"
        yield Condition(ConditionKind.MISTAKE, str(problem), remedy, None, problem.trouble, State.FAILED)
    elif selection.idle_problem:
        yield Condition(ConditionKind.MISTAKE, selection.idle_problem, "correct that")


def rival_manager(is_enabled: bool) -> Iterator[Condition]:
    if is_enabled:
        text = f"{systemd.MIG_MANAGER} is enabled, so the daemon changes nothing"
        remedy = "run `migd import`, then disable and mask that service"
        yield Condition(ConditionKind.RIVAL, text, remedy, imposes=State.FAILED)


def crashed_pass(crash: Crash) -> Iterator[Condition]:
    if crash.reason:
        remedy = "see `journalctl -u migd`; the daemon tries again, and at once on `systemctl reload migd`"
        yield Condition(ConditionKind.CRASH, crash.reason, remedy, crash.since, imposes=State.FAILED)


def unreadable_driver(unread: Unread) -> Iterator[Condition]:
    if unread.reason:
        state, remedy = (State.REBOOT_NEEDED, "reboot") if unread.needs_reboot else (State.FAILED, "see `migd doctor`")
        yield Condition(ConditionKind.UNREADABLE, unread.reason, remedy, unread.since or None, unread.trouble, state)


def lost_gpus(selection: Selection, seen: Sequence[SeenGpu], ignored: Collection[str]) -> Iterator[Condition]:
    for gpu in seen:
        if gpu.fault and gpu.fault != OUT_OF_REACH and gpu.address not in ignored:
            remedy = "see `dmesg`, and reboot"
            if pci_address(gpu.address):
                remedy += f"; to go on without it, {ignoring(selection.settings, [gpu.address])}"
            yield Condition(ConditionKind.LOST, f"GPU {gpu.index} ({gpu.address}): {gpu.fault}", remedy)


def absent_gpus(selection: Selection, absent: Sequence[Gpu]) -> Iterator[Condition]:
    missed = [gpu for gpu in absent if not gpu.ignored]
    for gpu in missed:
        yield Condition(ConditionKind.ABSENT, cards.describe_absence(gpu), ways_out(selection, missed))


def not_put_back(journal: JournalRecord, seen: Sequence[SeenGpu], daemon_runs: bool) -> Iterator[Condition]:
    owed = [gpu.index for gpu in seen if gpu.uuid in journal.devices and not gpu.ignored]
    which = name_gpus(owed) if owed else "the node"
    who = "the daemon" if daemon_runs else "`systemctl start migd`"
    remedy = f"{who} finishes that, once no job is in the way"
    if switch := journal.unsaved:
        text = f"the switch to {switch.label} by {switch.who} was not saved, and {which} cannot go back yet"
        yield Condition(ConditionKind.HALF_DONE, text, remedy, switch.since)
    elif owed:
        yield Condition(ConditionKind.HALF_DONE, f"a run left {which} half done", remedy)


def units_down(record: AwaitedUnits) -> Iterator[Condition]:
    for name, unit in record.units.items():
        if unit.stage is Stage.REFUSED:
            remedy = "migd goes on trying; `systemctl reload migd` lets it go"
            yield Condition(ConditionKind.UNIT, unit.describe(name), remedy, unit.since)
        elif unit.stage is Stage.FAILED:
            remedy = (
                f"see `systemctl status {name}`, and start it again or run `migd undo`; "
                f"`systemctl reset-failed {name}` lets it go"
            )
            yield Condition(ConditionKind.UNIT, unit.describe(name), remedy, unit.since)


def units_left_stopped(names: Sequence[str], daemon_runs: bool) -> Iterator[Condition]:
    if names:
        text = f"a run that did not finish has stopped {', '.join(names)}"
        if daemon_runs:
            yield Condition(ConditionKind.UNIT, text, "the daemon goes on trying to bring that back")
        else:
            yield Condition(ConditionKind.UNIT, text, "`systemctl start migd` brings that back", imposes=State.FAILED)


def failed_steps(failures: Sequence[Failure], imposes: State | None = None) -> Iterator[Condition]:
    for failure in failures:
        kind = ConditionKind.HOOK if failure.is_hook else ConditionKind.STEP
        remedy = "mend the cause; `systemctl reload migd` then tries again at once"
        yield Condition(kind, failure.text, remedy, failure.since, failure.trouble, imposes)


def scheduler_not_ready(unready: Unready) -> Iterator[Condition]:
    if unready.reason:
        remedy = "see `migd doctor`; the daemon asks again every few seconds"
        yield Condition(ConditionKind.SCHEDULER, unready.reason, remedy, unready.since or None, unready.trouble)


def faulty_in_the_pool(gpus: Sequence[pool.FaultyGpu]) -> Iterator[Condition]:
    for gpu in gpus:
        remedy = "see `dmesg`; once it is mended run `systemctl reload migd`, or else list it in MIGD_IGNORE_GPUS"
        yield Condition(ConditionKind.POOL, gpu.text, remedy, gpu.since)
