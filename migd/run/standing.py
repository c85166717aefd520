"""What a run or a look stores of how the node stands: the layout's state, and each fault in its own record."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from migd.consumers import ordering
from migd.core.errors import MigdError, NotReady, OutOfReach
from migd.core.settings import Settings
from migd.core.verdict import LayoutFacts, LayoutState, State, Verdict, judge, layout_state
from migd.gpu.machine import Machine
from migd.run import drain, history
from migd.run.outcome import Outcome, facts_after_a_run, failed_steps
from migd.run.record import end_manual
from migd.site.inputs import Inputs, Selection
from migd.state import store
from migd.state.faults import Crash, FailedSteps, Unread, failures_of
from migd.state.journal import trial_in_progress
from migd.state.node import (
    Applied,
    Counters,
    DaemonInfo,
    Roll,
    StoredLayout,
    is_same_driver,
    load_last_good,
    manual_layout,
    open_roll,
    present_driver_load,
)
from migd.state.pool import FaultyGpus
from migd.status.assess import facts_from_a_reading
from migd.status.conditions import crashed_pass, recorded_verdict, unread_after
from migd.status.metrics import write_metrics
from migd.system import files, locks, log, process
from migd.system.host import Host
from migd.system.systemd import DAEMON


def record_run(machine: Machine, outcome: Outcome) -> None:
    """At the end of a run, under the lock."""
    host, goal, selection = machine.host, outcome.goal, outcome.goal.selection
    if outcome.on_trial:
        return  # the trial's end tells how it went
    history.keep_line(host, outcome)
    if was_confined(outcome):
        return
    _count(host, failed=bool(goal.problem) or outcome.state is State.FAILED, outcome=outcome)
    if goal.request.kind.is_daemons:
        _end_what_an_edit_has_ended(host, selection)
    _record_failed_steps(host, outcome)
    if outcome.changed or goal.request.reload:
        # Only a request can tell whether a GPU still fails, and an idle pool may get none for days.
        store.save(host, FaultyGpus())
    if waiting := [error for error in outcome.errors if isinstance(error, NotReady)]:
        drain.note_not_ready(host, waiting)

    if _speaks_for_the_selection(outcome):
        record_outcome(machine, outcome)
    elif outcome.gpus is not None:
        # This run was about something else. It bears on the selection only through what it did or saw.
        known = facts_from_a_reading(host, selection, outcome.gpus)
        if outcome.reached and goal.kind.outranks_selection:
            known = replace(known, recorded=None)
        # Each new record wakes the daemon, which must not bring a failed change forward for a mere refusal.
        is_news = not known.recorded or layout_state(known).state is not known.recorded.state
        if outcome.reached or outcome.touched or is_news:
            record_layout_state(host, selection, known)


def _end_what_an_edit_has_ended(host: Host, selection: Selection) -> None:
    if not manual_layout(host, selection.fingerprint):
        end_manual(host)  # or it would stand again if the edit that ended it were undone
    if not selection.problem and not open_roll(host, selection.layout) and store.load(host, Roll) != Roll():
        log.info("an edit has ended the rolling change, so the GPUs that are left will change together")
        store.save(host, Roll())  # likewise
    if not selection.label and not selection.problem:
        store.save(host, replace(load_last_good(host), selected=False))  # so that no boot falls back to it
        store.save(host, replace(store.load(host, Applied), targets={}))  # and the next selection is a new wish
        store.save(host, Unread())  # and migd needs no driver


def _record_failed_steps(host: Host, outcome: Outcome) -> None:
    """A failure stands until its step has been taken again, or a reload finds no such step to take."""
    request, stored = outcome.goal.request, store.load(host, FailedSteps)
    if request.hooks_file:
        return  # those are not the node's hooks, and the daemon could never try them again
    opening, closing = stored.opening, stored.closing
    # A hook that turns down some other layout has done its job.
    has_refused = outcome.opening_errors and _speaks_for_the_selection(outcome)
    if has_refused or request.reload or outcome.closing_errors is not None:
        opening = failures_of(outcome.opening_errors, opening)
    failed = failures_of(failed_steps(outcome), closing)
    if request.reload or (outcome.closing_errors is not None and outcome.gpus is not None):
        closing = failed
    else:
        closing = [*closing, *(failure for failure in failed if failure not in closing)]
    store.save(host, FailedSteps(opening, closing))


def was_confined(outcome: Outcome) -> bool:
    """A command under a device filter has learned nothing of the node. For the daemon, that is how the node stands."""
    return not outcome.goal.request.kind.is_daemons and any(isinstance(error, OutOfReach) for error in outcome.errors)


def _speaks_for_the_selection(outcome: Outcome) -> bool:
    if outcome.goal.request.kind.is_daemons:
        return True
    # `waiting` means that the daemon waits, as it does for the rest of a roll.
    return outcome.goal.is_selection and (not outcome.blocked or outcome.goal.saved)


def record_outcome(machine: Machine, outcome: Outcome) -> None:
    """Of a run or a probe on the selection's behalf."""
    host, facts = machine.host, facts_after_a_run(machine.host, outcome)
    if outcome.read_error:
        record_unread(host, outcome.read_error)
    early = _started_before_the_layout(machine, outcome)
    lines = [f"{name} started before the layout was there, since it lacks After={DAEMON}" for name in early]
    remedy = "; ".join(f"stop {name} for now, and {ordering.remedy(name)}" for name in early)
    record_layout_state(host, outcome.goal.selection, facts, lines, remedy)


def _started_before_the_layout(machine: Machine, outcome: Outcome) -> list[str]:
    systemd = machine.systemd
    services = [holder.unit for holder in outcome.holders if holder.unit.endswith(".service")]
    if not systemd or not services or is_same_driver(machine.host):
        return []
    with suppress(MigdError):
        return [
            unit.name
            for unit in systemd.units(services)
            if ordering.starts_with_the_boot(systemd, unit)
            and not (ordering.is_after_migd(systemd, unit) or ordering.is_before_migd(systemd, unit))
        ]
    return []


def record_unread(host: Host, error: MigdError) -> None:
    store.save(host, unread_after(host, error, time.time()))


def record_failed_probe(host: Host) -> int:
    """Gives how many have failed in a row."""
    counters = store.load(host, Counters)
    store.save(host, replace(counters, failed_looks=counters.failed_looks + 1))
    return counters.failed_looks + 1


def record_layout_state(
    host: Host, selection: Selection, facts: LayoutFacts, more: Sequence[str] = (), remedy: str = ""
) -> None:
    layout, earlier, now = layout_state(facts), store.load(host, StoredLayout), time.time()
    is_the_same = (earlier.state, earlier.fingerprint) == (layout.state.value, selection.fingerprint)
    record = StoredLayout(
        state=layout.state.value,
        reason="\n".join([layout.reason, *more]),
        remedy=remedy or layout.remedy,
        had_mistake=facts.has_mistake,
        trouble=layout.trouble,
        label=selection.label,
        source=selection.source,
        fingerprint=selection.fingerprint,
        in_place=layout.in_place,
        holders=list(layout.holders),
        time=now,
        process=process.own_identity(),
        since=earlier.since if is_the_same and earlier.since else now,
        driver=present_driver_load(host),
    )
    store.save(host, record)


def layout_stamp(host: Host) -> files.Stamp | None:
    return files.stamp(host.path(StoredLayout.PATHS[0]))


@contextmanager
def right_to_record(host: Host, since: files.Stamp | None) -> Iterator[bool]:
    """For a look, which holds no lock. It has none if a change is under way, or has ended since the look began."""
    with locks.run_lock_if_free(host) as is_free:
        yield is_free and layout_stamp(host) == since and not trial_in_progress(host)


def present_selection(inputs: Inputs) -> Selection:
    """That of these inputs, unless another run has recorded a newer one since the lock was let go."""
    stored, selection = store.load(inputs.host, StoredLayout), inputs.selection
    is_the_same = (stored.label, stored.fingerprint) == (selection.label, selection.fingerprint)
    return selection if is_the_same else inputs.afresh().selection


def renew_metrics(machine: Machine, inputs: Inputs) -> None:
    host = machine.host
    write_metrics(
        host, inputs.selection.settings, lambda: recorded_verdict(host, present_selection(inputs)), machine.settings
    )


def record_crash(host: Host, settings: Settings, reason: str, last: Verdict | None) -> Verdict:
    """For a pass that died. It reads none of the site's files, since they may be what killed the pass."""
    crash = Crash(reason, store.load(host, Crash).since or time.time())
    store.save(host, crash)
    _count(host, failed=True)
    (condition,) = crashed_pass(crash)
    # What the pass has left of the GPUs is unknown, so only a fault that was known still stands.
    layout = replace(last.layout, in_place=False) if last and last.layout.reason else LayoutState(State.PENDING)
    others = [each for each in last.faults if each.kind is not condition.kind] if last else []
    verdict = judge(layout, [condition, *others])
    write_metrics(host, settings, lambda: verdict)
    return verdict


def record_daemon(host: Host, environment: Mapping[str, str] | None) -> bool:
    """That this process is the daemon, or with None, that it no longer is. Says whether that could be stored."""
    if environment is None:
        return store.save(host, DaemonInfo())
    return store.save(host, DaemonInfo(process.own_identity(), dict(environment), time.time()))


def _count(host: Host, failed: bool, outcome: Outcome | None = None) -> None:
    counters = store.load(host, Counters)
    if failed:
        counters = replace(counters, failures=counters.failures + 1)
    if outcome and outcome.touched:
        counters = replace(counters, last_apply=time.time(), last_seconds=outcome.seconds)
    store.save(host, counters)
