"""The commands that change GPUs: apply, switch, restore and daemon."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from migd.cli import output
from migd.cli.context import Context
from migd.core import labels
from migd.core import saved as saved_layouts
from migd.core.errors import BadInput, Busy, Interrupted, MigdError, RebootNeeded, quote, refuse
from migd.core.model import name_gpus
from migd.core.settings import CONF, ENVIRONMENT
from migd.edges import conf, files, log, process, store, systemd
from migd.flow import describe, inputs, records
from migd.flow.machine import Machine
from migd.flow.reconcile import finish, probe, reconcile
from migd.flow.request import Outcome, Request, Select
from migd.formats import checkpoint

POLL = 2.0
HIDDEN_HOLDER_PAUSE = 300.0
Record = Callable[[Machine, Outcome], None]


def daemon(context: Context) -> None:
    from migd.daemon.loop import Daemon

    context.host.require_root("run the daemon")
    if inputs.daemon_environment(context.host) is not None:
        raise MigdError("another migd daemon is running")
    Daemon(context.host).run()


def apply(context: Context) -> int:
    options, layout = context.options, context.layout()
    if options.driverless and not options.mode_only:
        raise BadInput("--driverless can only set the mode, so it needs --mode-only")
    context.host.require_root("change GPUs")
    config_file = options.config_file or inputs.config_paths(context.host, context.settings)[0]
    variables = {"CONFIG_FILE": config_file, "SELECTED_CONFIG": layout.label, "SKIP_RESET": bool(options.skip_reset)}
    request = _request(context, layout.label, layout.select, variables)
    if options.driverless:
        from migd.flow import driverless

        with context.machine() as machine, machine.locked():
            outcome = driverless.apply(machine, request)
    else:
        outcome = _run(context, request, partial(_record_by_hand, context, layout.fingerprint))
    return _report(context, outcome, "MIG configuration applied successfully")


def restore(context: Context) -> int:
    file = context.options.checkpoint_file
    if not file:
        raise BadInput("restore needs a checkpoint: -f FILE")
    select = partial(saved_layouts.select, checkpoint.parse(file, files.read(file)), origin=file, all_present=True)
    context.host.require_root("change GPUs")
    request = _request(context, f"checkpoint {file}", select, {"CHECKPOINT_FILE": file})
    outcome = _run(context, request, partial(_record_by_hand, context, ""))
    return _report(context, outcome, "MIG configuration restored successfully")


def switch(context: Context) -> int:
    host = context.host
    # The daemon has to find the label again, so it is looked up as the daemon will.
    seen = context.daemon_settings()
    refuse(seen.problems)
    if seen.origins.get("selected_config") == ENVIRONMENT:
        raise BadInput(
            f"the daemon's environment selects {quote(seen.selected_config)} and overrides {CONF}; "
            "remove that with `systemctl edit migd`, and restart the daemon"
        )
    if context.settings.config_file != seen.config_file:
        log.warning(f"switch reads the daemon's labels in {inputs.config_paths(host, seen)[0]}, not this shell's")
    layout = labels.find(context.options.label, inputs.load_labels(host, seen))
    host.require_root("change GPUs")
    conf.require_writable(host)
    if systemd.rival_enabled(host):
        log.warning(f"{systemd.RIVAL} is enabled and will decide the layout at boot; see `migd import`")

    def record(machine: Machine, outcome: Outcome) -> None:
        if outcome.exit_code in (0, RebootNeeded.exit_code):
            try:
                conf.save_selection(host, layout.label)
                if not layout.entries:
                    store.save(host, replace(store.load(host, store.LastGood), from_file=False))
            except MigdError as error:
                outcome.errors.append(MigdError(f"{error}; the layout is applied, but will not outlast a reboot"))
        selection = inputs.load_selection(host, context.daemon_settings())
        if selection.fingerprint == layout.fingerprint:
            records.note_towards(machine, selection, outcome)
        elif outcome.reached:
            records.note_applied(host, selection, layout.label)
        elif selection.layout and outcome.touched and not records.matches(selection, outcome.gpus):
            records.conclude(machine, selection, "drifted", f"a switch to {layout.label} failed part of the way")

    variables = {
        "CONFIG_FILE": inputs.config_paths(host, seen)[0],
        "SELECTED_CONFIG": layout.label,
        "SKIP_RESET": False,
    }
    outcome = _run(context, _request(context, layout.label, layout.select, variables), record)
    saved = f"{layout.label} is saved in {host.path(CONF)}"
    if outcome.exit_code == RebootNeeded.exit_code:
        log.info(f"{saved}; the next boot finishes the change")
    return _report(context, outcome, f"{layout.label} is in place, and selected for every boot")


def _request(context: Context, label: str, select: Select, variables: dict[str, object]) -> Request:
    options, settings = vars(context.options), context.settings
    hooks_file, mode_only = options.get("hooks_file") or "", bool(options.get("mode_only"))
    every = {"DEBUG": bool(options["debug"]), "MODE_CHANGE_ONLY": mode_only, **variables}
    every["HOOKS_FILE"] = hooks_file or settings.hooks_file
    return Request(
        label,
        select,
        inputs.load_hooks(context.host, settings, hooks_file),
        {f"MIG_PARTED_{key}": str(v).lower() if isinstance(v, bool) else str(v) for key, v in every.items()},
        mode_only,
        bool(options.get("skip_reset")),
        owner=process.identity(os.getpid()),
        patient=options["wait"] is not None,
    )


def _record_by_hand(context: Context, fingerprint: str, machine: Machine, outcome: Outcome) -> None:
    request = outcome.request
    selection = inputs.load_selection(context.host, context.daemon_settings())
    if selection.fingerprint == fingerprint != "" and not request.mode_only:
        records.note_towards(machine, selection, outcome)
    elif outcome.in_place and records.matches(selection, outcome.gpus):
        records.note_applied(context.host, selection)
        records.conclude(machine, selection, "in-place", in_place=True)
    elif outcome.reached or outcome.changed:
        records.note_applied(context.host, selection, request.label)
        if selection.label:
            records.conclude(machine, selection, "manual", records.manual_reason(request.label))
            log.warning(
                f"not saved: {selection.source} selects {quote(selection.label)}, which returns at the next boot"
            )
        elif fingerprint and not request.mode_only and not context.options.config_file:
            log.info("not saved for the next boot; `migd switch` does that")


def _run(context: Context, request: Request, record: Record) -> Outcome:
    deadline = time.monotonic() + (context.options.wait or 0)
    process.defer_stop_signals()
    with context.machine() as machine:
        outcome = _try_once(machine, request, record)
        while request.patient and outcome.exit_code == Busy.exit_code:
            try:
                if _wait_until_free(machine, outcome, deadline):
                    outcome = _try_once(machine, request, record)
                    continue
            except MigdError as error:  # the lock could not be had
                outcome.errors = [error]
            outcome.request, outcome.starting = replace(request, patient=False), []
            finish(machine, outcome)  # withdraws the drain
            break
    return outcome


def _try_once(machine: Machine, request: Request, record: Record) -> Outcome:
    with machine.locked():
        outcome = reconcile(machine, request)
        records.count(machine.host, outcome)
        record(machine, outcome)
    finish(machine, outcome)
    return outcome


def _wait_until_free(machine: Machine, outcome: Outcome, deadline: float) -> bool:
    """Says whether another try is worth it. If not, the outcome tells who is still in the way."""
    # A holder that only showed once units were stopped would show again: wait for its end, or a while.
    hidden = [process.identity(each.pid) for each in outcome.holders if each.pid] if outcome.disturbed else []
    told, patience = "", time.monotonic() + HIDDEN_HOLDER_PAUSE
    while time.monotonic() < deadline:
        if outcome.reason != told:
            told = outcome.reason
            log.info("\n".join(f"waiting: {line}" for line in told.split("\n")))
        try:
            process.pause(min(POLL, deadline - time.monotonic()))
            if any(map(process.alive, hidden)) and time.monotonic() < patience:
                continue
            blockers = probe(machine, outcome.request, drain=True).blockers
        except Interrupted:
            return False
        except MigdError:
            return not process.stopping()
        if not blockers:
            return True
        outcome.errors = [Busy(blockers)]
    return False


def _report(context: Context, outcome: Outcome, success: str) -> int:
    for error in outcome.errors:
        (log.error if error in outcome.failures else log.warning)(str(error))
    if outcome.exit_code == Busy.exit_code and not outcome.changed:
        log.info("nothing was changed" + ("" if outcome.request.patient else "; --wait waits for the GPUs"))
    elif outcome.changed:
        counts = f"{output.plural(outcome.created, 'instance')} created, {outcome.destroyed} destroyed"
        log.info(f"changed {name_gpus(outcome.changed)} in {outcome.seconds:.1f} s: {counts}")
    elif not outcome.errors:
        log.info("nothing to change")
    if context.options.json:
        result = {
            "label": outcome.request.label,
            "state": records.state_of(outcome),
            "changed": bool(outcome.changed),
            "changed_gpus": sorted(outcome.changed),
            "created": outcome.created,
            "destroyed": outcome.destroyed,
            "stopped_units": outcome.stopped,
            "holders": [*map(describe.holder, outcome.holders)],
            "seconds": round(outcome.seconds, 3),
            "error": outcome.reason or None,
            "exit_code": outcome.exit_code,
        }
        output.emit(context.host, result)
    elif not outcome.exit_code:
        output.say(success)
    return outcome.exit_code
