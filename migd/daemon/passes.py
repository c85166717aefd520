"""One pass of the daemon, in its child process. Most begin with a look, and make a run only if need be."""

import os
from collections.abc import Callable
from dataclasses import replace

from migd.core.errors import BeingEdited, DriverError, Interrupted, MigdError, NotReady
from migd.core.verdict import State, judge
from migd.daemon.messages import Errand, Message, Occasion, PassResult, Retry, Settled, StepTaken, retry_after
from migd.gpu import holders
from migd.gpu.machine import Machine
from migd.run import drain
from migd.run.goal import Goal, Kind, Request, resolve
from migd.run.inputs import load_settings
from migd.run.outcome import Outcome
from migd.run.reboot import revive_gate
from migd.run.record import record_cards, record_gpus, record_verdict, write_metrics
from migd.run.status import facts_after_a_run, facts_at_a_look, facts_of_the_node
from migd.run.steps import Report, Session, run
from migd.slices import leases
from migd.state.journal import Journal
from migd.state.node import is_same_driver, manual_layout, step_in_progress
from migd.system import log, process, sysfs
from migd.system.host import Host


def make_pass(host: Host, errand: Errand, send: Callable[[Message], None]) -> PassResult:
    def settled(report: Report) -> bool:
        result = _result(host, report)
        if errand.request.booting and result.worth_holding_the_boot:
            return False  # the consumers' starts are queued behind migd's own, which is not over
        send(Settled(result))
        return True

    with Machine(host, lambda: load_settings(host, os.environ), lambda *step: send(StepTaken(*step))) as machine:
        for warning in (*machine.settings.warnings, *machine.settings.overridden):
            log.warning(warning)
        if errand.only_undrain:
            errors = drain.leave(machine, Outcome(resolve(host, machine.settings, errand.request)))
            return PassResult(None, undrain_owed=any(isinstance(error, NotReady) for error in errors))
        try:
            return _result(host, _keep(machine, errand.request, errand.occasion, settled))
        except BeingEdited:
            return PassResult(None, Retry.WHEN_QUIET)
        except Interrupted:
            return PassResult(None)


def _result(host: Host, report: Report) -> PassResult:
    outcome = report.outcome
    return PassResult(
        verdict=report.verdict,
        retry=retry_after(host, outcome),
        label=outcome.goal.selection.label,
        disturbed=outcome.disturbed,
        awaited=holders.traces(outcome.holders),
        rebooting=report.rebooting,
        outage=outcome.cut_off,
        undrain_owed=any(isinstance(error, NotReady) for error in outcome.errors),
    )


def _keep(machine: Machine, request: Request, occasion: Occasion, settled: Callable[[Report], bool]) -> Report:
    """Raises Interrupted or BeingEdited if there is nothing to report."""
    try:
        report = _without_a_run(machine, request, occasion) or run(machine, request, settled)
    except (Interrupted, BeingEdited):
        raise
    except MigdError as error:  # the lock could not be had
        return _conclude(machine, Outcome(resolve(machine.host, machine.settings, request), (error,)))
    if report.verdict.ready and not process.stopping() and occasion is not Occasion.STOP:
        revive_gate(machine)
    return report


def _without_a_run(machine: Machine, request: Request, occasion: Occasion) -> Report | None:
    """Gives None if a run is called for."""
    if occasion is Occasion.APPLY:
        return None
    goal = resolve(machine.host, machine.settings, request)
    if occasion is Occasion.STOP:
        return _stop(machine, goal)
    if occasion is Occasion.DRIVER_GONE or (occasion is Occasion.UNDRAIN and _driver_has_gone(machine.host)):
        return _driver_gone(machine, goal)
    if occasion is Occasion.UNDRAIN:
        return _still_not_ready(machine, goal)
    if goal.kind is not Kind.SELECTED:
        return None
    if occasion is Occasion.BUSY:
        return _still_busy(machine, goal)
    return _check_for_drift(
        machine, goal, repair=occasion is Occasion.DRIFT and machine.settings.drift_action == "repair"
    )


def _still_busy(machine: Machine, goal: Goal) -> Report | None:
    """A run would call the site's hooks at each look, and hold the lock against commands."""
    session = Session(machine, goal)
    try:
        found = session.look(draining=True)
        busy = session.hindrance(found)
    except MigdError as error:
        return _conclude(machine, Outcome(goal, (error,))) if _driver_is_absent(error) else None
    record_gpus(machine.host, found.plan.gpus)
    return _conclude(machine, Outcome(goal, (busy,))) if busy else None


def _check_for_drift(machine: Machine, goal: Goal, repair: bool) -> Report | None:
    host, selection = machine.host, goal.selection
    last = facts_at_a_look(host, selection, None).last
    was_in_place = last is not None and (last.in_place or last.state is State.DRIFTED) and is_same_driver(host)
    someone_runs = bool(step_in_progress(host))
    owed = (not Journal(host).empty and not someone_runs) or drain.is_left_to(host, goal.request.owner)
    owed = owed or bool(drain.not_ready(host))
    if not last or not was_in_place or owed:
        return None

    try:
        gpus = machine.observe()
    except MigdError as error:
        if _driver_is_absent(error):
            return _conclude(machine, _with_follow_up(machine, Outcome(goal, (error,))))
        log.warning(f"cannot check for drift: {error}")  # that says nothing about the layout, so the verdict stands
        return Report(Outcome(goal), last)
    if step_in_progress(host) or manual_layout(host, selection.fingerprint):
        return Report(Outcome(goal), last)  # a command got in between, and the daemon will hear of its verdict
    record_gpus(host, gpus)

    known = facts_at_a_look(host, selection, gpus)
    # After an upgrade from the first release, no run has done these two things yet.
    if known.differing == ():
        record_cards(host, gpus)
    if not host.path(leases.FOLDER).exists():
        leases.offer(host, gpus)
    drifted = [index for index in known.differing or () if not gpus[index].lost]
    if drifted and repair:
        return _still_busy(machine, goal)
    outcome = _with_follow_up(machine, Outcome(goal, known.errors))
    if drifted:
        # A lost GPU calls for a run, which would repair the others unasked.
        known, outcome = replace(known, errors=()), Outcome(goal)
    return Report(outcome, record_verdict(machine, selection, known))


def _still_not_ready(machine: Machine, goal: Goal) -> Report | None:
    """Asks the schedulers alone, with no driver call. Once they are content, a run clears the verdict."""
    errors = drain.leave(machine, Outcome(goal))
    if not errors or not all(isinstance(error, NotReady) for error in errors):
        return None
    known = facts_at_a_look(machine.host, goal.selection, None)
    still_in_place = known.last is not None and known.last.in_place
    known = replace(known, differing=() if still_in_place else None)
    return Report(Outcome(goal, errors), record_verdict(machine, goal.selection, known))


def _driver_gone(machine: Machine, goal: Goal) -> Report:
    """It makes no driver call, which would load the module again in the middle of an upgrade."""
    record_gpus(machine.host, ())
    gone = DriverError("the NVIDIA driver was unloaded; waiting for it", "DRIVER_NOT_LOADED")
    return _conclude(machine, _with_follow_up(machine, Outcome(goal, (gone,) if goal.selection.label else ())))


def _driver_has_gone(host: Host) -> bool:
    return not sysfs.driver_identity(host) and bool(sysfs.gpus(host))


def _with_follow_up(machine: Machine, outcome: Outcome) -> Outcome:
    """An outage that a look finds must keep jobs away as one that a run finds does."""
    if not outcome.outage or outcome.goal.request.booting:
        return outcome
    return outcome.adding(drain.leave(machine, outcome))


def _stop(machine: Machine, goal: Goal) -> Report:
    """Withdraw a change that was waiting, and leave no metric that says "in place" with nobody keeping it so."""
    host, selection = machine.host, goal.selection
    unwatched = replace(facts_of_the_node(host, selection), daemon_runs=False)
    if goal.request.owner in drain.waiters(host):
        for error in drain.leave(machine, Outcome(goal)):
            log.error(str(error))
        return Report(Outcome(goal), record_verdict(machine, selection, unwatched))
    # The stored verdict stays, since it tells the next daemon that an upgrade is no reason to change a GPU.
    write_metrics(host, machine.settings, selection.label, judge(unwatched))
    return Report(Outcome(goal), judge(unwatched))


def _conclude(machine: Machine, outcome: Outcome) -> Report:
    known = facts_after_a_run(machine.host, outcome)
    return Report(outcome, record_verdict(machine, outcome.goal.selection, known))


def _driver_is_absent(error: MigdError) -> bool:
    return isinstance(error, DriverError) and error.no_driver
