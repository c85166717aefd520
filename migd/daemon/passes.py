"""One pass of the daemon, in its child process. Most begin with a look, and make a run only if need be."""

from collections.abc import Callable
from dataclasses import replace

from migd.consumers import units
from migd.core.errors import Interrupted, MigdError, NotReady
from migd.daemon.looks import Looker
from migd.daemon.messages import Errand, Message, Occasion, PassResult, Settled, StepTaken, retry_after
from migd.gpu import holders
from migd.gpu.machine import Machine
from migd.run import drain
from migd.run.goal import Goal, read_inputs, resolve
from migd.run.outcome import Outcome
from migd.run.reboot import revive_gate
from migd.run.record import record_verdict
from migd.run.status import facts_after_a_run
from migd.run.steps import Report, carry_out
from migd.state import needs, store
from migd.state.journal import Journal
from migd.state.node import Tally
from migd.system import log, process
from migd.system.host import Host

_OUTRANKED_BY_AN_EDIT = (Occasion.BUSY, Occasion.DRIFT, Occasion.LOOK, Occasion.CATCH_UP, Occasion.UNDRAIN)


def make_pass(host: Host, errand: Errand, send: Callable[[Message], None]) -> PassResult:
    def settled(report: Report) -> bool:
        result = _result(host, report)
        if errand.request.booting and result.worth_holding_the_boot:
            return False  # the consumers' starts are queued behind migd's own, which is not over
        send(Settled(result))
        return True

    try:
        inputs = read_inputs(host, errand.request)
    except Interrupted:
        return PassResult(None)
    errand = replace(errand, request=replace(errand.request, stamps=inputs.stamps))
    with Machine(host, inputs.daemon_settings, lambda *step: send(StepTaken(*step))) as machine:
        for warning in (*machine.settings.warnings, *machine.settings.overridden, *inputs.selection.notes):
            log.warning(warning)
        goal = resolve(inputs, errand.request)
        meaning, occasion = _meaning(goal), errand.occasion
        try:
            if errand.only_debts:
                return _pay_debts(machine, goal)
            if meaning == errand.meaning and occasion is Occasion.EDIT:
                return PassResult(None)
            if errand.meaning not in ("", meaning) and occasion in _OUTRANKED_BY_AN_EDIT:
                occasion = Occasion.EDIT
            result = _result(host, _keep(machine, goal, occasion, errand.is_asked, settled))
        except Interrupted:
            return PassResult(None)
        if not result.verdict or not result.verdict.holders:
            needs.withdraw(host, errand.request.owner)
        return replace(result, meaning=meaning, failed_looks=store.load(host, Tally).failed_looks)


def _meaning(goal: Goal) -> str:
    """What the site's files say to this node, whatever their comments, order and times."""
    selection = goal.selection
    settings = replace(selection.settings, origins={}, files={}, overridden=(), warnings=())
    return repr((settings, selection.fingerprint, str(selection.problem), goal.hooks))


def _pay_debts(machine: Machine, goal: Goal) -> PassResult:
    host, verdict = machine.host, None
    if units.are_owed(host):
        _start_owed_units(machine)
        verdict = Looker(machine, goal).after_units()
    errors = drain.leave(machine, Outcome(goal)) if drain.not_ready(host) else ()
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
    machine: Machine, goal: Goal, occasion: Occasion, is_asked: bool, settled: Callable[[Report], bool]
) -> Report:
    """Raises Interrupted if there is nothing to report."""
    try:
        report = None if occasion is Occasion.APPLY else Looker(machine, goal).take(occasion, is_asked)
        report = report or carry_out(machine, goal.request, settled)
    except Interrupted:
        raise
    except MigdError as error:  # the lock could not be had
        outcome = Outcome(goal, (error,))
        return Report(outcome, record_verdict(machine, goal.selection, facts_after_a_run(machine.host, outcome)))
    if report.verdict.ready and not process.stopping() and occasion is not Occasion.STOP:
        revive_gate(machine)
    return report
