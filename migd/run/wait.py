"""A command's run, which with --wait is tried again once the GPUs are free and the cluster answers."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from migd.core.errors import Interrupted, MigdError, OnTrial, Trouble
from migd.gpu import holders
from migd.gpu.machine import Machine
from migd.run import drain, trial
from migd.run.goal import Request, read_inputs, resolve
from migd.run.outcome import Outcome
from migd.run.preview import preview
from migd.run.steps import carry_out
from migd.state import store
from migd.state.journal import describe_trial, require_no_trial, trial_in_progress
from migd.state.node import WaitingCommand, WaitingCommands, waiting_commands
from migd.system import locks, log, process
from migd.system.host import Host

POLL = 2.0
HIDDEN_HOLDER_PAUSE = 300.0


def run_when_free(machine: Machine, request: Request, timeout: float) -> Outcome:
    deadline = time.monotonic() + timeout
    outcome = _try(machine, request, deadline)
    request = replace(request, selected_then=outcome.goal.selection.label, stamps=outcome.goal.inputs.stamps)
    # An outage that struck once the way was being cleared could do so at every try, and bounce the units each time.
    while request.waits and (outcome.blocked or (outcome.cluster_outage and not outcome.disturbed)):
        with _shown_as_waiting(machine.host, request, outcome):
            outcome, worth_a_try = _wait(machine, request, outcome, deadline)
        if not worth_a_try:
            return outcome.adding(drain.leave(machine, outcome))
        try:
            outcome = _following(outcome, _try(machine, request, deadline))
        except MigdError as error:  # the lock could not be had
            return replace(outcome, errors=(error, *drain.leave(machine, outcome)))
    return outcome


def _try(machine: Machine, request: Request, deadline: float) -> Outcome:
    while True:
        await_trial(machine.host, deadline - time.monotonic())
        with suppress(OnTrial):  # another began just now
            outcome = carry_out(machine, request).outcome
            break
    if not outcome.on_trial:
        return outcome
    tried, request = trial.sit_out(machine, outcome), replace(request, selected_then=outcome.goal.selection.label)
    with process.until_a_second_stop():
        return carry_out(machine, request, tried=tried).outcome


def await_trial(host: Host, seconds: float) -> None:
    """Another command's. Raises OnTrial if it outlasts this time."""
    if seconds > 0 and (other := trial_in_progress(host)):
        log.info(f"waiting: {describe_trial(other)}")
        process.wait_until(lambda: not trial_in_progress(host), seconds, trial.POLL)
    require_no_trial(host)


@contextmanager
def _shown_as_waiting(host: Host, request: Request, outcome: Outcome) -> Iterator[None]:
    """For `migd status`, since the node will change when nobody is typing."""

    def store_own(*own: WaitingCommand) -> None:
        with suppress(MigdError), locks.needs_lock(host):
            others = [command for command in waiting_commands(host) if command.process != request.owner]
            store.save(host, WaitingCommands([*others, *own]))

    store_own(WaitingCommand(request.owner, f"`migd {request.command}` to {outcome.goal.label} by {request.user}"))
    try:
        yield
    finally:
        store_own()


def _following(earlier: Outcome, later: Outcome) -> Outcome:
    """What earlier tries did is part of the command's answer."""
    # Of a switch that went back, a GPU that had to wait is the later try's or the daemon's to answer for.
    done = () if earlier.goal.is_whole else tuple(result for result in earlier.every_result if result.changed)
    stopped = tuple(dict.fromkeys(earlier.stopped + later.stopped))
    return replace(
        later, side_results=done + later.side_results, stopped=stopped, renamings=earlier.renamings + later.renamings
    )


def _wait(machine: Machine, request: Request, outcome: Outcome, deadline: float) -> tuple[Outcome, bool]:
    """Look without the lock until another try is worth it. If none is, the outcome names who is still in the way."""
    host = machine.host
    # A holder that showed only once units were stopped, or to the driver, would be missed by a look and show
    # again. Trying at each look would bounce the units, so wait for its end, or a good while.
    hidden = holders.traces(outcome.holders) if outcome.disturbed else ()
    pause_ends = time.monotonic() + HIDDEN_HOLDER_PAUSE
    told = ""
    while time.monotonic() < deadline:
        if outcome.reason != told:
            told = outcome.reason
            log.info("\n".join(f"waiting: {line}" for line in told.split("\n")))
        try:
            process.pause(min(POLL, deadline - time.monotonic()))
            goal = resolve(read_inputs(host, request), request)
            request = replace(request, stamps=goal.inputs.stamps)
            if goal.settings.emptied.keys() - outcome.goal.settings.emptied.keys():
                continue  # it is a bad edit, which a switch from before it must not accept
            machine.use(goal.settings)
            if goal.problem:
                return outcome, True  # the try reports it
            same_layout = goal.layout == outcome.goal.layout
            if same_layout and time.monotonic() < pause_ends and any(holders.remains(host, trace) for trace in hidden):
                continue
            busy = preview(machine, goal, draining=True).busy
        except Interrupted:
            break
        except MigdError as error:
            if error.trouble is Trouble.CLUSTER_AWAY:
                outcome = replace(outcome, errors=(error,))
                continue
            return outcome, not process.stopping()  # the try reports it, under the lock
        if not busy:
            return outcome, True
        outcome = replace(outcome, errors=(busy,))
    return outcome, False
