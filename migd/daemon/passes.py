"""One pass of the daemon, in its child process. Most begin with a probe, and make a run only if need be."""

from collections.abc import Callable
from dataclasses import replace

from migd.consumers import units
from migd.core.errors import Interrupted, MigdError, NotReady
from migd.daemon.gate import revive_gate
from migd.daemon.messages import Message, PassReason, PassRequest, PassResult, Settled, StepTaken, retry_after
from migd.daemon.probe import Prober
from migd.gpu import holders
from migd.gpu.machine import Machine
from migd.run import drain
from migd.run.goal import Goal, read_inputs, resolve
from migd.run.outcome import Outcome, facts_after_a_run
from migd.run.record import record_verdict
from migd.run.steps import Report, carry_out
from migd.state import drain as stored_drain
from migd.state import needs, store
from migd.state.journal import Journal
from migd.state.node import Counters
from migd.system import log, process
from migd.system.host import Host

_OUTRANKED_BY_AN_EDIT = (PassReason.BUSY, PassReason.DRIFT, PassReason.METRICS, PassReason.CATCH_UP, PassReason.UNDRAIN)


def run_pass(host: Host, pass_request: PassRequest, send: Callable[[Message], None]) -> PassResult:
    def settled(report: Report) -> bool:
        result = _result(host, report)
        if pass_request.request.booting and result.worth_holding_the_boot:
            return False  # the consumers' starts are queued behind migd's own, which is not over
        send(Settled(result))
        return True

    try:
        inputs = read_inputs(host, pass_request.request)
    except Interrupted:
        return PassResult(None)
    pass_request = replace(pass_request, request=replace(pass_request.request, stamps=inputs.stamps))
    with Machine(host, inputs.daemon_settings, lambda *step: send(StepTaken(*step))) as machine:
        for warning in (*machine.settings.warnings, *machine.settings.overridden, *inputs.selection.notes):
            log.warning(warning)
        goal = resolve(inputs, pass_request.request)
        meaning, reason = _meaning(goal), pass_request.reason
        try:
            if pass_request.only_owed_work:
                return _finish_owed_work(machine, goal)
            if meaning == pass_request.meaning and reason is PassReason.EDIT:
                return PassResult(None)
            if pass_request.meaning not in ("", meaning) and reason in _OUTRANKED_BY_AN_EDIT:
                reason = PassReason.EDIT
            result = _result(host, _keep(machine, goal, reason, pass_request.is_asked, settled))
        except Interrupted:
            return PassResult(None)
        if not result.verdict or not result.verdict.holders:
            needs.withdraw(host, pass_request.request.owner)
        return replace(result, meaning=meaning, failed_looks=store.load(host, Counters).failed_looks)


def _meaning(goal: Goal) -> str:
    """What the site's files say to this node, whatever their comments, order and times."""
    selection = goal.selection
    settings = replace(selection.settings, origins={}, files={}, overridden=(), warnings=())
    return repr((settings, selection.fingerprint, str(selection.problem), goal.hooks))


def _finish_owed_work(machine: Machine, goal: Goal) -> PassResult:
    host, verdict = machine.host, None
    if units.are_owed(host):
        _start_owed_units(machine)
        verdict = Prober(machine, goal).after_units()
    errors = drain.leave(machine, Outcome(goal)) if stored_drain.not_ready(host) else ()
    return PassResult(
        verdict, label=goal.selection.label, undrain_owed=any(isinstance(error, NotReady) for error in errors)
    )


def _start_owed_units(machine: Machine) -> None:
    try:
        with machine.locked(looking=True):
            owed = units.Units(machine, Journal(machine.host))
            owed.start_owed()
        owed.confirm()
    except Interrupted:
        raise
    except MigdError as error:
        log.warning(str(error))


def _result(host: Host, report: Report) -> PassResult:
    outcome = report.outcome
    return PassResult(
        verdict=report.verdict,
        retry=retry_after(host, outcome),
        label=outcome.goal.selection.label,
        reached=outcome.reached,
        disturbed=outcome.disturbed,
        awaited=holders.traces(outcome.holders),
        rebooting=report.rebooting,
        cluster_outage=outcome.cluster_outage,
        undrain_owed=any(isinstance(error, NotReady) for error in outcome.errors),
    )


def _keep(
    machine: Machine, goal: Goal, reason: PassReason, is_asked: bool, settled: Callable[[Report], bool]
) -> Report:
    """Raises Interrupted if there is nothing to report."""
    try:
        report = None if reason is PassReason.APPLY else Prober(machine, goal).take(reason, is_asked)
        report = report or carry_out(machine, goal.request, settled)
    except Interrupted:
        raise
    except MigdError as error:  # the lock could not be had
        outcome = Outcome(goal, (error,))
        return Report(outcome, record_verdict(machine, goal.selection, facts_after_a_run(machine.host, outcome)))
    if report.verdict.ready and not process.stopping() and reason is not PassReason.STOP:
        revive_gate(machine)
    return report
