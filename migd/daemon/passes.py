"""One pass of the daemon, in its child process. Most begin with a look, and make a run only if need be."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from migd.core.errors import DriverError, Interrupted, MigdError, NotReady, Trouble
from migd.core.model import Gpu
from migd.core.verdict import Facts, State, Verdict, judge
from migd.daemon.messages import Errand, Message, Occasion, PassResult, Settled, StepTaken, retry_after
from migd.gpu import holders
from migd.gpu.machine import Machine
from migd.run import drain
from migd.run.goal import Goal, read_inputs, resolve
from migd.run.inputs import Inputs
from migd.run.look import look
from migd.run.outcome import Outcome
from migd.run.reboot import revive_gate
from migd.run.record import record_cards, record_gpus, record_verdict, right_to_record, verdict_stamp, write_metrics
from migd.run.status import facts_after_a_run, facts_at_a_look, facts_of_the_node
from migd.run.steps import Report, carry_out
from migd.slices import leases
from migd.state.journal import Journal
from migd.state.node import is_same_driver, run_in_progress
from migd.system import log, process, sysfs
from migd.system.host import Host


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
        for warning in (*machine.settings.warnings, *machine.settings.overridden):
            log.warning(warning)
        if errand.only_undrain:
            errors = drain.leave(machine, Outcome(resolve(inputs, errand.request)))
            return PassResult(None, undrain_owed=any(isinstance(error, NotReady) for error in errors))
        try:
            return _result(host, _keep(machine, inputs, errand, settled))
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
        cluster_outage=outcome.cluster_outage,
        undrain_owed=any(isinstance(error, NotReady) for error in outcome.errors),
    )


def _keep(machine: Machine, inputs: Inputs, errand: Errand, settled: Callable[[Report], bool]) -> Report:
    """Raises Interrupted if there is nothing to report."""
    request, occasion = errand.request, errand.occasion
    try:
        report = None if occasion is Occasion.APPLY else _Look(machine, resolve(inputs, request)).take(occasion)
        report = report or carry_out(machine, request, settled)
    except Interrupted:
        raise
    except MigdError as error:  # the lock could not be had
        outcome = Outcome(resolve(inputs, request), (error,))
        return Report(outcome, record_verdict(machine, inputs.selection, facts_after_a_run(machine.host, outcome)))
    if report.verdict.ready and not process.stopping() and occasion is not Occasion.STOP:
        revive_gate(machine)
    return report


class _Look:
    """The part of a pass that needs no run. Each method gives None if one is called for after all."""

    def __init__(self, machine: Machine, goal: Goal) -> None:
        self._machine, self._host, self._goal, self._selection = machine, machine.host, goal, goal.selection
        self._since = verdict_stamp(machine.host)

    def take(self, occasion: Occasion) -> Report | None:
        if occasion is Occasion.STOP:
            return self._stop()
        if occasion is Occasion.DRIVER_GONE or (occasion is Occasion.UNDRAIN and _driver_has_gone(self._host)):
            return self._driver_gone()
        if occasion is Occasion.UNDRAIN:
            return self._still_not_ready()
        if not self._goal.kind.is_daemons:
            return None
        if occasion is Occasion.BUSY:
            return self._still_busy()
        return self._check_for_drift(repair=occasion is Occasion.DRIFT and self._goal.settings.drift_action == "repair")

    def _still_busy(self) -> Report | None:
        try:
            found = look(self._machine, self._goal, draining=True)
        except MigdError as error:
            return self._conclude(Outcome(self._goal, (error,))) if error.trouble is Trouble.NO_DRIVER else None
        self._record_gpus(found.whole.plan.gpus)
        return self._conclude(Outcome(self._goal, (found.busy,))) if found.busy else None

    def _check_for_drift(self, repair: bool) -> Report | None:
        host, goal, selection = self._host, self._goal, self._selection
        last = facts_at_a_look(host, selection, None).last
        was_in_place = last is not None and (last.in_place or last.state is State.DRIFTED) and is_same_driver(host)
        owed = (not Journal(host).empty and not run_in_progress(host)) or drain.is_left_to(host, goal.request.owner)
        if not last or not was_in_place or owed or drain.not_ready(host):
            return None
        try:
            gpus = self._machine.observe()
        except MigdError as error:
            if error.trouble is Trouble.NO_DRIVER:
                return self._conclude(self._with_follow_up(Outcome(goal, (error,))))
            log.warning(f"cannot check for drift: {error}")  # that says nothing about the layout, so the verdict stands
            return Report(Outcome(goal), last)
        with right_to_record(host, self._since) as may_record:
            if not may_record:
                return Report(Outcome(goal), last)  # a command got in between, and the daemon will hear of its verdict
            record_gpus(host, gpus)
            known = facts_at_a_look(host, selection, gpus)
            # After an upgrade from the first release, no run has done these two things yet.
            if known.differing == ():
                record_cards(host, selection, gpus)
            if not host.path(leases.FOLDER).exists():
                leases.offer(host, gpus)
        drifted = [index for index in known.differing or () if not gpus[index].lost]
        if drifted and repair:
            return self._still_busy()
        outcome = self._with_follow_up(Outcome(goal, known.errors))
        if drifted:
            # A lost GPU calls for a run, which would repair the others unasked.
            known, outcome = replace(known, errors=()), Outcome(goal)
        return Report(outcome, self._record(known))

    def _still_not_ready(self) -> Report | None:
        """Asks the schedulers alone, with no driver call. Once they are content, a run clears the verdict."""
        errors = drain.leave(self._machine, Outcome(self._goal))
        if not errors or not all(isinstance(error, NotReady) for error in errors):
            return None
        known = facts_at_a_look(self._host, self._selection, None)
        still_in_place = known.last is not None and known.last.in_place
        known = replace(known, differing=() if still_in_place else None)
        return Report(Outcome(self._goal, errors), self._record(known))

    def _driver_gone(self) -> Report:
        """It makes no driver call, which would load the module again in the middle of an upgrade."""
        self._record_gpus(())
        gone = DriverError("the NVIDIA driver was unloaded; waiting for it", "DRIVER_NOT_LOADED")
        return self._conclude(self._with_follow_up(Outcome(self._goal, (gone,) if self._selection.label else ())))

    def _with_follow_up(self, outcome: Outcome) -> Outcome:
        """An outage that a look finds must keep jobs away as one that a run finds does."""
        if not outcome.gpu_outage or self._goal.request.booting:
            return outcome
        return outcome.adding(drain.leave(self._machine, outcome))

    def _stop(self) -> Report:
        """Withdraw a change that was waiting, and leave no metric that says "in place" with nobody keeping it so."""
        unwatched = replace(facts_of_the_node(self._host, self._selection), daemon_runs=False)
        if self._goal.request.owner in drain.waiters(self._host):
            for error in drain.leave(self._machine, Outcome(self._goal)):
                log.error(str(error))
            return Report(Outcome(self._goal), self._record(unwatched))
        # The stored verdict stays, since it tells the next daemon that an upgrade is no reason to change a GPU.
        write_metrics(self._host, self._machine.settings, self._selection.label, judge(unwatched))
        return Report(Outcome(self._goal), judge(unwatched))

    def _conclude(self, outcome: Outcome) -> Report:
        return Report(outcome, self._record(facts_after_a_run(self._host, outcome)))

    def _record_gpus(self, gpus: Sequence[Gpu]) -> None:
        with right_to_record(self._host, self._since) as may_record:
            if may_record:
                record_gpus(self._host, gpus)

    def _record(self, known: Facts) -> Verdict:
        with right_to_record(self._host, self._since) as may_record:
            return record_verdict(self._machine, self._selection, known) if may_record else judge(known)


def _driver_has_gone(host: Host) -> bool:
    return not sysfs.driver_identity(host) and bool(sysfs.gpus(host))
