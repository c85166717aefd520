"""One pass of the daemon, in its child process: hand the occasion to the flow, and tell the loop how it went."""

import os
from collections.abc import Callable

from migd.core.errors import BeingEdited, Interrupted, NotReady
from migd.daemon.messages import Job, Message, Result, Settled, Step
from migd.edges import holders, log
from migd.edges.conf import load_settings
from migd.edges.host import Host
from migd.edges.machine import Machine
from migd.flow import drain
from migd.flow.goal import resolve
from migd.flow.keep import keep
from migd.flow.outcome import Outcome
from migd.flow.retry import Retry, retry_after
from migd.flow.run import Report


def run(host: Host, job: Job, send: Callable[[Message], None]) -> Result:
    def settled(report: Report) -> bool:
        result = _result(host, report)
        if job.request.booting and result.worth_holding_the_boot:
            return False  # the consumers' starts are queued behind migd's own, which is not over
        send(Settled(result))
        return True

    with Machine(host, lambda: load_settings(host, os.environ), lambda *step: send(Step(*step))) as machine:
        for warning in (*machine.settings.warnings, *machine.settings.overridden):
            log.warning(warning)
        if job.only_undrain:
            errors = drain.leave(machine, Outcome(resolve(host, machine.settings, job.request)))
            return Result(None, undrain_owed=any(isinstance(error, NotReady) for error in errors))
        try:
            return _result(host, keep(machine, job.request, job.occasion, settled))
        except BeingEdited:
            return Result(None, Retry.WHEN_QUIET)
        except Interrupted:
            return Result(None)


def _result(host: Host, report: Report) -> Result:
    outcome = report.outcome
    return Result(
        verdict=report.verdict,
        retry=retry_after(host, outcome),
        label=outcome.goal.selection.label,
        disturbed=outcome.disturbed,
        awaited=holders.traces(outcome.holders),
        rebooting=report.rebooting,
        outage=outcome.cut_off,
        undrain_owed=any(isinstance(error, NotReady) for error in outcome.errors),
    )
