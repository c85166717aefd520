"""One pass of the daemon, in its child process. Most begin with a probe, and make a run only if need be."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from migd.consumers import units, unitwatch
from migd.core.errors import Interrupted, MigdError, NotReady, OnTrial
from migd.daemon.gate import open_gate
from migd.daemon.messages import Message, PassReason, PassRequest, PassResult, Retry, Settled, StepTaken, retry_after
from migd.daemon.probe import Prober
from migd.gpu import holders
from migd.gpu.machine import Machine
from migd.run import drain, standing
from migd.run.goal import Goal, read_inputs, resolve
from migd.run.outcome import Outcome
from migd.run.steps import Report, carry_out
from migd.state import drain as stored_drain
from migd.state import needs, store
from migd.state.faults import Crash
from migd.state.journal import Journal, require_no_trial
from migd.state.node import Counters, GateClosed
from migd.status.assess import facts_of_the_node
from migd.status.conditions import recorded_verdict
from migd.status.metrics import write_metrics
from migd.system import log, process
from migd.system.host import Host

_OUTRANKED_BY_AN_EDIT = (PassReason.BUSY, PassReason.DRIFT, PassReason.LOOK, PassReason.CATCH_UP, PassReason.UNDRAIN)


def run_pass(host: Host, pass_request: PassRequest, send: Callable[[Message], None]) -> PassResult:
    try:
        inputs = read_inputs(host, pass_request.request)
        with Machine(host, inputs.daemon_settings, lambda *step: send(StepTaken(*step))) as machine:
            for warning in (*machine.settings.warnings, *machine.settings.overridden, *inputs.selection.notes):
                log.warning(warning)
            goal = resolve(inputs, replace(pass_request.request, stamps=inputs.stamps))
            if pass_request.reason is PassReason.OWED:
                return _finish_owed_work(machine, goal, pass_request.owes_undrain)
            return _see_to_the_selection(machine, goal, pass_request, send)
    except Interrupted:
        return PassResult(None)


def _see_to_the_selection(
    machine: Machine, goal: Goal, pass_request: PassRequest, send: Callable[[Message], None]
) -> PassResult:
    host, meaning, reason = machine.host, _meaning(goal), pass_request.reason
    if meaning == pass_request.meaning and reason is PassReason.EDIT:
        return PassResult(None)
    if pass_request.meaning not in ("", meaning):
        reason = PassReason.EDIT if reason in _OUTRANKED_BY_AN_EDIT else reason
        if goal.request.command in ("", "boot"):
            goal = replace(goal, request=replace(goal.request, command="edit"))

    def settled(report: Report) -> bool:
        result = _result(machine, report, reason)
        if goal.request.booting and result.worth_holding_the_boot:
            return False  # the consumers' starts are queued behind migd's own, which is not over
        send(Settled(result))
        return True

    report = _keep(machine, goal, reason, pass_request.despite_drift, settled)
    result = _result(machine, report, reason)
    if result.retry is Retry.AFTER_THE_TRIAL:
        return result  # with no meaning, so that an edit is still new to the next pass
    if reason is not PassReason.LOOK and not report.outcome.holders:
        needs.withdraw(host, goal.request.owner)
    if reason is not PassReason.STOP:
        _open_gate_if_ready(machine, result)
    return replace(result, meaning=meaning, failed_looks=store.load(host, Counters).failed_looks)


def _meaning(goal: Goal) -> str:
    """What the site's files say to this node, whatever their comments, order and times."""
    selection = goal.selection
    settings = replace(selection.settings, origins={}, files={}, overridden=(), warnings=())
    return repr((settings, selection.fingerprint, str(selection.problem), selection.idle_problem, goal.hooks))


def _keep(
    machine: Machine, goal: Goal, reason: PassReason, despite_drift: bool, settled: Callable[[Report], bool]
) -> Report:
    try:
        if reason is not PassReason.STOP:
            require_no_trial(machine.host)
        outcome = None if reason is PassReason.APPLY else Prober(machine, goal).take(reason, despite_drift)
        return Report(outcome) if outcome else carry_out(machine, goal.request, settled)
    except Interrupted:
        raise
    except OnTrial as error:
        return Report(Outcome(goal, (error,)))
    except MigdError as error:  # the lock could not be had
        outcome = Outcome(goal, (error,))
        standing.record_outcome(machine, outcome)
        return Report(outcome)


def _finish_owed_work(machine: Machine, goal: Goal, owes_undrain: bool) -> PassResult:
    host = machine.host
    if unitwatch.are_owed(host):
        try:
            with machine.locked(looking=True):
                require_no_trial(host)
                units.Units(machine, Journal(host, takes_over=False)).start_owed()
        except Interrupted:
            raise
        except OnTrial:
            pass
        except MigdError as error:
            log.warning(str(error))
    errors = drain.leave(machine, Outcome(goal)) if owes_undrain and stored_drain.not_ready(host) else ()
    result = _result(machine, Report(Outcome(goal, errors)), PassReason.OWED)
    if store.load(host, GateClosed).closed:
        _open_gate_if_ready(machine, result)
    return result


def _open_gate_if_ready(machine: Machine, result: PassResult) -> None:
    if machine.systemd and result.verdict and result.verdict.ready and not process.stopping():
        open_gate(machine.host, machine.systemd)


def _result(machine: Machine, report: Report, reason: PassReason) -> PassResult:
    """The verdict comes from the records, as that of `migd status` does, so that the two agree."""
    host, outcome = machine.host, report.outcome
    retry = retry_after(host, outcome)
    if reason not in (PassReason.LOOK, PassReason.OWED) and retry is not Retry.AFTER_THE_TRIAL:
        store.save(host, Crash())
    with suppress(MigdError):
        unitwatch.refresh(host, machine.systemd, machine.settings.unit_timeout)
    selection = standing.present_selection(outcome.goal.inputs)
    # No metric may say "in place" with nobody keeping it so. The record stays, for the next daemon.
    unwatched = replace(facts_of_the_node(host, selection), daemon_runs=False) if reason is PassReason.STOP else None
    verdict = recorded_verdict(host, selection, unwatched)
    write_metrics(host, selection.settings, lambda: verdict)
    return PassResult(
        verdict=verdict,
        reason=reason,
        retry=retry,
        label=selection.label,
        reached=outcome.reached,
        disturbed=outcome.disturbed,
        awaited=holders.traces(outcome.holders),
        rebooting=report.rebooting,
        cluster_outage=outcome.cluster_outage,
        undrain_owed=any(isinstance(error, NotReady) for error in outcome.errors),
    )
