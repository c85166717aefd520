"""`migd status`."""

import os
from dataclasses import replace

from migd.cli import output
from migd.cli.context import Context
from migd.core.seen import SeenGpu, SeenSlice
from migd.core.settings import CONF
from migd.core.verdict import State
from migd.run.status import Status, assess, with_users
from migd.system import process

POLL = 1.0
_NOT_LIVE = "the GPUs are shown as migd last saw them, and who uses them now is unknown"


def status(context: Context) -> int:
    options = context.options

    def settled() -> Status | None:
        now = assess(context.host, os.environ)
        return None if now.is_underway else now

    found = process.wait_until(settled, options.wait, POLL) if options.wait else None
    found = found or assess(context.host, os.environ)
    verdict = found.verdict
    found = replace(found, gpus=with_users(context.host, found))
    if options.json:
        data = {
            "label": found.label,
            "source": found.source,
            "daemon": found.daemon,
            "state": verdict.state.value,
            "reason": verdict.reason,
            "ready": verdict.ready,
            "live": found.live,
            "notes": found.notes,
            "holders": verdict.holders,
            "gpus": found.gpus,
            "absent": [{"address": gpu.address, "uuid": gpu.uuid, "ignored": gpu.ignored} for gpu in found.absent],
            "ok": verdict.state.well,
        }
        output.emit(context.host, data)
    else:
        _show(found, with_gpus=not options.ready)
    return 0 if (verdict.ready if options.ready else verdict.state.well) else 1


def _show(found: Status, with_gpus: bool) -> None:
    nothing = f"nothing; `migd switch LABEL` selects a layout in {CONF}"
    output.say(f"{found.label} (from {found.source})" if found.label else nothing, "Selected: ")
    state = found.verdict.state
    if state is not State.UNSELECTED:
        colour = "green" if state.well else "yellow" if state.passing else "red"
        print(f"State:    {output.paint(state.value.replace('-', ' '), colour)}")
    if found.verdict.reason:
        output.say(found.verdict.reason, "Why:      ")
    output.say("running" if found.daemon else "not running", "Daemon:   ")
    for note in found.notes + ([_NOT_LIVE] if found.gpus and not found.live else []):
        output.say(note, "Note:     ")
    for gpu in found.gpus if with_gpus else ():
        print()
        _show_gpu(gpu)


def _show_gpu(gpu: SeenGpu) -> None:
    mode = "lost" if gpu.lost else {None: "no MIG", True: "MIG on", False: "MIG off"}[gpu.mig]
    facts = [gpu.name, gpu.address, *([] if gpu.numa_node is None else [f"NUMA {gpu.numa_node}"]), mode]
    if gpu.ignored:
        facts.append("ignored")
    if gpu.mig != gpu.mig_pending:
        facts.append(f"{'on' if gpu.mig_pending else 'off'} after a reset")
    output.say(f"GPU {gpu.index}: {', '.join(facts)}", colour="bold")
    if gpu.slices:
        rows = [
            (slice_.profile, output.gib(slice_.memory_mib), slice_.uuid or "(no compute instance)", _names(slice_))
            for slice_ in gpu.slices
        ]
        table: list[tuple[str, ...]] = [("profile", "memory", "UUID", "user"), *rows]
        if any(slice_.name for slice_ in gpu.slices):
            column = ["name", *(slice_.name or "-" for slice_ in gpu.slices)]
            table = [(name, *row) for name, row in zip(column, table, strict=True)]
        output.table(table, "  ")
    for slice_ in gpu.slices:
        for user in slice_.users or ():
            who = f"PID {user.pid} ({user.command})" if user.pid else "a process that is out of sight"
            verb = "leases" if slice_.lease and slice_.lease.pid == user.pid else "uses"
            output.say(f"{who} {verb} {slice_.place}", "  ")
    if gpu.users:
        used = (f"PID {user.pid} ({user.command}, user {user.user})" for user in gpu.users)
        output.say(", ".join(used), "  used by ")
    elif gpu.users is None and not gpu.slices and not gpu.lost:
        output.say("unknown", "  users: ")


def _names(part: SeenSlice) -> str:
    if part.users is None:
        return "unknown"
    return ", ".join(dict.fromkeys(user.user or "?" for user in part.users)) or "-"
