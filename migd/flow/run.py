"""One run. The daemon and every command that changes GPUs call `run`, and docs/how-apply-works.md follows it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from migd.core.errors import BeingEdited, DevicesLate, Impossible, Interrupted
from migd.core.state import Verdict
from migd.edges import conf, log
from migd.edges.machine import Machine
from migd.flow import boot, drain, ledger
from migd.flow.goal import Goal, Kind, Request, fall_back, resolve
from migd.flow.outcome import Outcome
from migd.flow.session import Session


@dataclass(frozen=True)
class Report:
    outcome: Outcome  # of the goal
    verdict: Verdict  # on the selection
    rebooting: bool = False


def run(machine: Machine, request: Request, settled: Callable[[Report], bool] | None = None) -> Report:
    """Raises only if it could not begin. Any later error is in the outcome.

    `settled` hears the report as soon as consumers may start, and answers whether they are free to.
    """
    host = machine.host
    with machine.locked():
        settings = machine.read_settings_again()  # the last holder of the lock may have changed them
        if request.stamps is not None and conf.stamps(host, settings) != request.stamps:
            raise BeingEdited("the configuration is being edited")
        ledger.record_killed_run(host)
        if request.reload:
            ledger.record_reload(host)

        session = Session(machine, resolve(host, settings, request))
        outcome = _excusing_late_devices(session.carry_out())
        if fallback := _fallback_after(machine, outcome):
            ledger.record_before_fallback(host, outcome)
            session = Session(machine, fallback)
            outcome = session.carry_out()

        if request.waits and outcome.blocked:
            drain.stay(host)
        report = Report(outcome, ledger.record_run(machine, outcome))
        if request.booting and boot.reboot_once(machine, outcome):
            return replace(report, rebooting=True)

    # Consumers are ordered after migd. Waiting for one while it waits for the lock, or for READY=1, would deadlock.
    if settled and not settled(report):
        return report
    outcome = outcome.adding(each for each in session.consumers.confirm() if not isinstance(each, Interrupted))
    outcome = _excusing_late_devices(outcome)
    if not (request.waits and outcome.blocked):
        outcome = outcome.adding(drain.leave(machine, outcome))
    return Report(outcome, ledger.record_aftermath(machine, outcome, report.verdict))


def _excusing_late_devices(outcome: Outcome) -> Outcome:
    """Whoever goes on waiting keeps the drain anyway. A plugin may well offer nothing until a roll is over."""
    late = [each for each in outcome.errors if isinstance(each, DevicesLate)]
    rest = replace(outcome, errors=tuple(each for each in outcome.errors if each not in late))
    if not (outcome.goal.request.waits and rest.blocked):
        return outcome
    for error in late:
        log.warning(str(error))
    return rest


def _fallback_after(machine: Machine, outcome: Outcome) -> Goal | None:
    """That the selection does not fit shows only once the GPUs have been read."""
    misfit = next((each for each in outcome.errors if isinstance(each, Impossible)), None)
    return fall_back(machine.host, outcome.goal, misfit) if misfit and outcome.goal.kind is Kind.SELECTED else None
