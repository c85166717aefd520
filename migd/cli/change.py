"""The commands that change GPUs: apply, restore, switch, set, undo and daemon."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from migd.cli import output
from migd.cli.context import Context
from migd.core.errors import BadInput, MigdError, RebootNeeded, printable, quote
from migd.core.model import Gpu, name_gpus
from migd.core.seen import SeenHolder
from migd.core.settings import CONF, ENVIRONMENT, OWN_LABELS
from migd.formats import checkpoint
from migd.gpu.machine import Machine
from migd.run import history
from migd.run.goal import GoalKind, Proposal, Proposer, Request
from migd.run.outcome import Ending, Outcome
from migd.run.wait import await_trial, run_when_free
from migd.site import inputs
from migd.slices import cdi
from migd.state.journal import Journal
from migd.state.node import manual_layout, running_daemon
from migd.system import files, log, process, systemd


def daemon(context: Context) -> None:
    from migd.daemon.loop import Daemon

    context.host.require_root("run the daemon")
    if running_daemon(context.host):
        raise MigdError("another migd daemon is running")
    Daemon(context.host).run()


def apply(context: Context) -> int:
    context.await_rest(GoalKind.MANUAL)
    options, request = context.options, context.manual_request()
    if options.driverless and not options.mode_only:
        raise BadInput("--driverless can only set the mode, so it needs --mode-only")
    context.host.require_root("change GPUs")
    with context.machine() as machine:
        goal = context.goal(replace(request, command="apply", user=user_name()))
        if options.driverless:
            from migd.run import driverless

            with machine.locked():
                outcome = driverless.apply(machine, goal)
        else:
            outcome = _run(context, machine, request)
            _warn_if_not_saved(context, outcome)
    return _report(context, outcome, "MIG configuration applied successfully")


def restore(context: Context) -> int:
    context.await_rest(GoalKind.MANUAL)
    options = context.options
    file = options.checkpoint_file
    if not file:
        raise BadInput("restore needs a checkpoint: -f FILE")
    request = Request(
        GoalKind.MANUAL,
        label=f"checkpoint {file}",
        checkpoint=checkpoint.parse(file, files.read(file, named=True)),
        checkpoint_file=file,
        hooks_file=options.hooks_file or "",
        mode_only=bool(options.mode_only),
    )
    context.host.require_root("change GPUs")
    with context.machine() as machine:
        context.goal(request)
        outcome = _run(context, machine, request)
    _warn_if_not_saved(context, outcome)
    return _report(context, outcome, "MIG configuration restored successfully")


def switch(context: Context) -> int:
    context.await_rest(GoalKind.SWITCH)
    if context.options.rolling and context.options.trial is not None:
        raise BadInput("--trial cannot go with --rolling, since a roll saves its label before it has ended")
    request = Request(GoalKind.SWITCH, label=context.options.label, rolling=bool(context.options.rolling))
    return _switch(context, request)


def set_gpus(context: Context) -> int:
    from migd.edit.set import parse_set_request, propose_set

    context.await_rest(GoalKind.SWITCH)
    wanted = parse_set_request(context.options.devices, context.options.profiles)

    def propose(gpus: Sequence[Gpu], now: inputs.Inputs) -> Proposal:
        # With nothing selected the label takes the other GPUs as they are, which may change while this waits.
        return propose_set(gpus if now.selection.label else context.gpus(), wanted, now)

    return _switch_to_proposal(context, lambda gpus: partial(propose, gpus))


def undo(context: Context) -> int:
    from migd.edit.undo import propose_undo

    context.await_rest(GoalKind.SWITCH)
    asked = history.undo_point(context.host, context.inputs.selection)
    return _switch_to_proposal(context, lambda gpus: partial(propose_undo, gpus, asked))


def _switch_to_proposal(context: Context, proposer: Callable[[Sequence[Gpu]], Proposer]) -> int:
    """The label is composed under the lock, from the selection as it is then and from this reading of the GPUs."""
    host = context.host
    if not context.options.dry_run:
        host.require_root("change GPUs")
        await_trial(host, context.options.wait or 0)  # or this reading would be of a layout that may go back
    with context.machine(GoalKind.SWITCH) as machine:
        request = Request(GoalKind.SWITCH, propose=proposer(machine.observe()))
        if context.options.dry_run:
            from migd.cli.plan import show_preview

            return show_preview(context, machine, context.goal(request))
    return _switch(context, request)


def _switch(context: Context, request: Request) -> int:
    host = context.host
    request = replace(request, began=time.monotonic(), trial=getattr(context.options, "trial", None))
    with context.machine(GoalKind.SWITCH) as machine:
        _warn_of_what_the_daemon_overrules(context, machine)
        own_labels = context.goal(request).own_labels
        host.require_root("change GPUs")
        for file in [CONF, OWN_LABELS] if own_labels else [CONF]:
            inputs.require_writable(host, file)
        if systemd.mig_manager_enabled(host):
            log.warning(f"{systemd.MIG_MANAGER} is enabled and will decide the layout at boot; see `migd import`")
        outcome = _run(context, machine, request)

    goal = outcome.goal
    if outcome.exit_code == RebootNeeded.exit_code and goal.saved:
        log.info(f"{goal.label} is saved in {host.path(CONF)}; the next boot finishes the change")
    elif outcome.blocked and goal.saved:
        who = "the daemon" if running_daemon(host) else "no daemon runs, so only the next boot or switch"
        log.info(f"{goal.label} is saved in {host.path(CONF)}; {who} changes the GPUs that are left")
    elif outcome.exit_code and outcome.reached and goal.is_selection:
        log.info(f"{goal.label} is saved in {host.path(CONF)} all the same")
    elif goal.is_whole and Journal(host).unsaved:
        who = "the daemon" if running_daemon(host) else "no daemon runs, so only `systemctl start migd` or a boot"
        log.warning(f"{goal.label} is not saved, and the node is not back yet; {who} finishes that")
    elif goal.is_whole and outcome.touched:
        log.info(f"{goal.label} is not saved, and the node is as it was")
    file = goal.selection.settings.files.get("selected_config", "")
    by = "" if file in ("", str(host.path(CONF))) else f" by {file}"
    return _report(context, outcome, f"{goal.label} is in place, and selected for every boot{by}")


def _warn_of_what_the_daemon_overrules(context: Context, machine: Machine) -> None:
    for name, origin in context.settings.origins.items():
        differs = getattr(context.settings, name) != getattr(machine.settings, name)
        if origin == ENVIRONMENT and differs and name != "selected_config":
            log.warning(f"switch takes MIGD_{name.upper()} as the daemon has it, not from this shell")


def _run(context: Context, machine: Machine, request: Request) -> Outcome:
    options = context.options
    request = replace(request, owner=process.own_identity(), waits=options.wait is not None, debug=bool(options.debug))
    request = replace(request, command=options.command, user=user_name())
    process.defer_stop_signals()
    return run_when_free(machine, request, options.wait or 0)


def user_name() -> str:
    """For the history. The environment tells it, since a look-up in a directory service could hang."""
    own = "root" if os.getuid() == 0 else os.environ.get("LOGNAME") or f"uid {os.getuid()}"
    return printable(os.environ.get("SUDO_USER") or os.environ.get("DOAS_USER") or own)[:64]


def _warn_if_not_saved(context: Context, outcome: Outcome) -> None:
    goal, selection = outcome.goal, outcome.goal.selection
    if not (outcome.reached or outcome.changed) or not manual_layout(context.host, selection.fingerprint):
        return
    if selection.label:
        log.warning(f"not saved: {selection.source} selects {quote(selection.label)}, which returns at the next boot")
    elif goal.layout and not goal.mode_only and not goal.request.config_file:
        log.info("not saved for the next boot; `migd switch` does that")


def _report(context: Context, outcome: Outcome, success: str) -> int:
    for error in outcome.errors:
        if error in outcome.failures:
            log.error(str(error))
        else:
            log.warning(str(error))
    created = sum(result.created for result in outcome.every_result)
    destroyed = sum(result.destroyed for result in outcome.every_result)
    if summary := _summary(outcome, created, destroyed):
        log.info(summary)
    if context.options.json:
        result = {
            "label": outcome.goal.label,
            "state": outcome.state.value,
            "changed": bool(outcome.changed or outcome.renamings),
            "renamings": outcome.renamings,
            "changed_gpus": outcome.changed,
            "waiting_gpus": outcome.ended(Ending.NOT_BEGUN) if outcome.blocked else [],
            "saved": outcome.goal.saved,
            "created": created,
            "destroyed": destroyed,
            "stopped_units": outcome.stopped,
            "holders": [*map(SeenHolder.of, outcome.holders)],
            "seconds": round(outcome.seconds, 3),
            "error": outcome.reason or None,
            "exit_code": outcome.exit_code,
        }
        output.emit(context.host, result)
    elif not outcome.exit_code:
        output.say(success)
    return outcome.exit_code


def _summary(outcome: Outcome, created: int, destroyed: int) -> str:
    """What became of the GPUs. After a change that stopped part of the way, that is what the reader needs most."""
    parts = []
    if outcome.changed:
        counts = f"{output.plural(created, 'instance')} created, {destroyed} destroyed"
        parts.append(f"changed {name_gpus(outcome.changed)} in {outcome.seconds:.1f} s: {counts}")
    if outcome.touched:
        endings = {Ending.PUT_BACK: "put back", Ending.STRANDED: "left half done", Ending.NOT_BEGUN: "not begun"}
        parts += [
            f"{words}: {name_gpus(indexes)}" for ending, words in endings.items() if (indexes := outcome.ended(ending))
        ]
    elif outcome.blocked:
        parts.append("nothing was changed")
    elif not outcome.errors:
        parts += outcome.renamings or ["nothing to change"]
    if outcome.blocked and not outcome.goal.request.waits and not outcome.goal.saved:
        parts.append("--wait waits for the GPUs")
    return "; ".join(parts)


def refresh_cdi(context: Context) -> None:
    context.host.require_root("write the CDI spec")
    cdi.refresh_names(context.host, context.settings)
