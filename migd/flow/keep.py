"""What the daemon does on each occasion. Most begin with a look, which takes no lock, and run only if need be."""

from collections.abc import Callable
from dataclasses import replace

from migd.core.errors import BeingEdited, DriverError, Interrupted, MigdError, NotReady
from migd.core.state import State, judge
from migd.edges import leases, log, process, sysfs
from migd.edges.host import Host
from migd.edges.journal import Journal
from migd.edges.machine import Machine
from migd.flow import boot, drain, facts, ledger, recall
from migd.flow.goal import Goal, Kind, Request, resolve
from migd.flow.outcome import Outcome
from migd.flow.retry import Occasion
from migd.flow.run import Report, run
from migd.flow.session import Session


def keep(machine: Machine, request: Request, occasion: Occasion, settled: Callable[[Report], bool]) -> Report:
    """Raises Interrupted or BeingEdited if there is nothing to report."""
    try:
        report = _without_a_run(machine, request, occasion) or run(machine, request, settled)
    except (Interrupted, BeingEdited):
        raise
    except MigdError as error:  # the lock could not be had
        return _conclude(machine, Outcome(resolve(machine.host, machine.settings, request), (error,)))
    if report.verdict.ready and not process.stopping() and occasion is not Occasion.STOP:
        boot.revive_gate(machine)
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
    ledger.record_gpus(machine.host, found.plan.gpus)
    return _conclude(machine, Outcome(goal, (busy,))) if busy else None


def _check_for_drift(machine: Machine, goal: Goal, repair: bool) -> Report | None:
    host, selection = machine.host, goal.selection
    last = facts.at_a_look(host, selection, None).last
    was_in_place = last is not None and (last.in_place or last.state is State.DRIFTED) and recall.same_driver(host)
    someone_runs = bool(recall.step_in_progress(host))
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
    if recall.step_in_progress(host) or recall.manual(host, selection.fingerprint):
        return Report(Outcome(goal), last)  # a command got in between, and the daemon will hear of its verdict
    ledger.record_gpus(host, gpus)

    known = facts.at_a_look(host, selection, gpus)
    # After an upgrade from the first release, no run has done these two things yet.
    if known.differing == ():
        ledger.record_cards(host, gpus)
    if not host.path(leases.FOLDER).exists():
        leases.offer(host, gpus)
    drifted = [index for index in known.differing or () if not gpus[index].lost]
    if drifted and repair:
        return _still_busy(machine, goal)
    outcome = _with_follow_up(machine, Outcome(goal, known.errors))
    if drifted:
        # A lost GPU calls for a run, which would repair the others unasked.
        known, outcome = replace(known, errors=()), Outcome(goal)
    return Report(outcome, ledger.record_verdict(machine, selection, known))


def _still_not_ready(machine: Machine, goal: Goal) -> Report | None:
    """Asks the schedulers alone, with no driver call. Once they are content, a run clears the verdict."""
    errors = drain.leave(machine, Outcome(goal))
    if not errors or not all(isinstance(error, NotReady) for error in errors):
        return None
    known = facts.at_a_look(machine.host, goal.selection, None)
    still_in_place = known.last is not None and known.last.in_place
    known = replace(known, differing=() if still_in_place else None)
    return Report(Outcome(goal, errors), ledger.record_verdict(machine, goal.selection, known))


def _driver_gone(machine: Machine, goal: Goal) -> Report:
    """It makes no driver call, which would load the module again in the middle of an upgrade."""
    ledger.record_gpus(machine.host, ())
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
    unwatched = replace(facts.of_the_node(host, selection), daemon_runs=False)
    if goal.request.owner in drain.waiters(host):
        for error in drain.leave(machine, Outcome(goal)):
            log.error(str(error))
        return Report(Outcome(goal), ledger.record_verdict(machine, selection, unwatched))
    # The stored verdict stays, since it tells the next daemon that an upgrade is no reason to change a GPU.
    ledger.write_metrics(host, machine.settings, selection.label, judge(unwatched))
    return Report(Outcome(goal), judge(unwatched))


def _conclude(machine: Machine, outcome: Outcome) -> Report:
    known = facts.after_a_run(machine.host, outcome)
    return Report(outcome, ledger.record_verdict(machine, outcome.goal.selection, known))


def _driver_is_absent(error: MigdError) -> bool:
    return isinstance(error, DriverError) and error.no_driver
