"""The node's one drain, which the daemon and any number of commands may need at the same time.

Each that needs it joins the list of waiters, and the last to leave ends it.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from migd.consumers.hooks import SiteHooks
from migd.consumers.protocol import Consumer
from migd.core.blockers import Impact
from migd.core.errors import Interrupted, MigdError, NotReady, errors_of, trouble_of
from migd.formats.hooks import HookPoint
from migd.gpu.machine import Machine
from migd.run.consumers import Consumers, managed, schedulers
from migd.run.goal import Goal, hook_variables
from migd.run.outcome import Outcome
from migd.state import store
from migd.state.drain import Drained, Unready, is_open, not_ready
from migd.state.faults import failures_of
from migd.state.journal import JournalRecord
from migd.state.node import is_mode_pending, running_daemon
from migd.system import locks, log, process
from migd.system.host import Host


def join(machine: Machine, goal: Goal, consumers: Consumers, impact: Impact) -> None:
    host = machine.host
    schedulers = [consumer for consumer in consumers.schedulers if consumer.drains]
    hooks = [consumers.hooks] if consumers.hooks.drains else []
    if not schedulers and not hooks:
        return
    with locks.drain_lock(host, machine.settings.lock_timeout):
        old = store.load(host, Drained)
        hooks_files = [os.path.abspath(goal.hooks_file)] if hooks else []
        record = Drained(
            drained=True,
            waiters=sorted({*filter(process.alive, old.everyone_waiting), goal.request.owner}),
            shipped=sorted({*old.shipped, *(consumer.name for consumer in schedulers)}),
            hooks_files=sorted({*old.hooks_files, *hooks_files}),
        )
        store.save(host, record)  # first, so that a crash cannot leave a drain that nobody knows of
        for consumer in (*schedulers, *hooks):
            consumer.drain(impact)


def stay(host: Host) -> None:
    """The drain is wanted again, so why it could not be ended earlier no longer tells how the node stands."""
    if not_ready(host) and is_open(host):
        store.save(host, Unready())


def note_not_ready(host: Host, errors: Sequence[MigdError]) -> None:
    """Why the schedulers and the hooks have not taken the node back. With no errors, they have."""
    earlier, reasons = store.load(host, Unready), [error for error in errors if isinstance(error, NotReady)]
    failures = failures_of([error for error in errors if error not in reasons], earlier.failures)
    since = (earlier.since or time.time()) if reasons else 0.0
    store.save(host, Unready("\n".join(map(str, reasons)), trouble_of(reasons), since, failures))


def leave(machine: Machine, outcome: Outcome) -> tuple[MigdError, ...]:
    """Stop waiting, tell the schedulers how things stand, and undrain if nothing else needs the drain."""
    host, schedulers = machine.host, managed(machine)
    if not (is_open(host) or schedulers or store.load(host, Unready) != Unready()):
        return ()
    errors: tuple[MigdError, ...] = ()
    try:
        with locks.drain_lock(host, machine.settings.lock_timeout):
            for consumer in schedulers:
                errors += errors_of(partial(consumer.follow_up, outcome.summary, is_open(host)))
            errors += _leave(machine, outcome)
            if not any(isinstance(error, Interrupted) for error in errors):
                note_not_ready(host, errors)
    except MigdError as error:
        errors += (error,)
    return errors


def _leave(machine: Machine, outcome: Outcome) -> tuple[MigdError, ...]:
    host = machine.host
    record = store.load(host, Drained)
    if not record.drained:
        return ()
    leaving = {outcome.goal.request.owner}
    if outcome.reached and (daemon := running_daemon(host)):
        leaving.add(daemon.process)  # what the daemon waited for has been done, or has been outranked
    others = [waiter for waiter in record.everyone_waiting if waiter not in leaving and process.alive(waiter)]
    if others or _is_unfinished(host, outcome):
        store.save(host, replace(record, process="", waiters=others))
        return ()

    # A command stays on the list until it has undrained. If it fails to, or dies, that is how the daemon notices.
    request = outcome.goal.request
    store.save(host, replace(record, process="", waiters=[] if request.kind.is_daemons else [request.owner]))
    errors: tuple[MigdError, ...] = ()
    for consumer in _those_that_drained(machine, outcome.goal, record):
        errors += errors_of(partial(consumer.undrain, outcome.summary))
    if not errors:
        store.save(host, Drained())
    return errors


def _is_unfinished(host: Host, outcome: Outcome) -> bool:
    """No work may come to a GPU that is half done, or whose mode the next reset would change."""
    half_done = set(store.load(host, JournalRecord).devices)
    if outcome.reached:
        # A card that has died must not keep the others out of service once a layout that omits it is in place.
        selected = {result.before.uuid for result in outcome.results or ()}
        half_done &= selected | {gpu.uuid for gpu in outcome.gpus or () if not gpu.fault}
    return bool(half_done) or is_mode_pending(host)


def _those_that_drained(machine: Machine, goal: Goal, record: Drained) -> list[Consumer]:
    found = schedulers(machine, record.shipped)
    variables = hook_variables(goal)
    own_file = os.path.abspath(goal.hooks_file) if goal.hooks_file else ""
    for file in record.hooks_files or [own_file]:
        if file == own_file:
            hooks = goal.hooks
        else:
            hooks = goal.inputs.hooks(goal.settings, file) if os.path.exists(file) else {}
        if record.hooks_files and not (hooks.get(HookPoint.UNDRAIN) or hooks.get(HookPoint.DRAIN)):
            log.warning(f"a drain hook of {file} has run, and the file has no undrain hook now; undrain by hand")
        found.append(SiteHooks(machine, hooks, variables))
    return found
