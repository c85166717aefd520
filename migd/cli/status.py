"""`migd status`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from migd.cli import output
from migd.cli.context import Context
from migd.core.labels import DISPLAY_MODE
from migd.core.model import OUT_OF_REACH, name_gpus, summarise
from migd.core.seen import SeenGpu, SeenHolder, SeenSlice
from migd.core.settings import CONF
from migd.core.verdict import State
from migd.gpu import holders
from migd.site.inputs import config_paths
from migd.slices import availability
from migd.state import pool
from migd.state.journal import trial_in_progress
from migd.status.report import Status, assess
from migd.system import process
from migd.system.host import Host

POLL = 1.0


def status(context: Context) -> int:
    options = context.options

    def settled() -> Status | None:
        now = assess(context.host, os.environ)
        return None if now.is_underway else now

    found = process.wait_until(settled, options.wait, POLL) if options.wait else None
    found = found or assess(context.host, os.environ)
    verdict = found.verdict
    queue = [
        {"user": holders.user_name(context.host, waiter.uid), "wanted": waiter.wanted, "since": waiter.since}
        for waiter in pool.waiters(context.host)
    ]
    largest = availability.largest_in_the_pool(context.host)
    if options.json:
        trial = trial_in_progress(context.host)
        data = {
            "label": found.label,
            "source": found.source,
            "config_file": str(config_paths(context.host, context.inputs.daemon_settings)[0]),
            "daemon": found.daemon,
            "state": verdict.state.value,
            "reason": verdict.reason,
            "conditions": [
                {"kind": each.kind.value, "text": each.text, "remedy": each.remedy, "since": each.since}
                for each in verdict.conditions
            ],
            "trial": trial and {"label": trial.label, "until": trial.until},
            "ready": verdict.ready,
            "live": found.live,
            "notes": found.notes,
            "holders": verdict.layout.holders,
            "gpus": found.gpus,
            "absent": [{"address": gpu.address, "uuid": gpu.uuid, "ignored": gpu.ignored} for gpu in found.absent],
            "largest_free_gb": largest,
            "waiting": queue,
            "ok": verdict.state.well,
        }
        output.emit(context.host, data)
    else:
        _show(found)
        if not options.ready:
            _show_gpus(context.host, found, largest)
            _show_queue(queue)
    return 0 if (verdict.ready if options.ready else verdict.state.well) else 1


def _show(found: Status) -> None:
    nothing = f"nothing; `migd switch LABEL` selects a layout in {CONF}"
    output.say(f"{found.label} (from {found.source})" if found.label else nothing, "Selected: ")
    state = found.verdict.state
    if state is not State.UNSELECTED:
        colour = "green" if state.well else "yellow" if state.passing else "red"
        print(f"State:    {output.paint(state.value.replace('-', ' '), colour)}")
    for condition in found.verdict.conditions:
        output.say(condition.text, "Why:      ")
        output.say(condition.remedy, "Remedy:   ")
    if state is State.NO_GPU:
        output.say(found.verdict.reason, "Why:      ")
    output.say("running" if found.daemon else "not running", "Daemon:   ")
    for note in found.notes:
        output.say(note, "Note:     ")


def _show_gpus(host: Host, found: Status, largest: int | None) -> None:
    """An administrator gets every slice with its UUID, and a user what is free and who has the rest."""
    screens = [gpu.index for gpu in found.gpus if gpu.display_mode]
    if screens and all(gpu.mig is None for gpu in found.gpus) and DISPLAY_MODE not in found.verdict.reason:
        output.say(f"{name_gpus(screens)} {DISPLAY_MODE}", "Note:     ")
    if any(device.users is None for device in availability.leasables(found.gpus)):
        output.say("the GPUs are as migd last saw them, and who uses them without a lease is unknown", "Note:     ")
    if barred := [gpu.index for gpu in found.gpus if any(map(host.is_barred, gpu.device_files()))]:
        output.say(f"{name_gpus(barred)}: {OUT_OF_REACH}", "Note:     ")
    if largest is not None:
        output.say(f"the largest size that is free is {largest}gb" if largest else "full", "Pool:     ")
    if found.privileged:
        for gpu in found.gpus:
            print()
            _show_gpu(gpu)
    elif found.gpus:
        _show_to_a_user(host, found.gpus, has_pool=largest is not None)


def _show_to_a_user(host: Host, gpus: Sequence[SeenGpu], has_pool: bool) -> None:
    # Where there is a pool, a size means the pool, and an unnamed fixed slice is to be had only by its UUID.
    leasables = [device for device in availability.free(host, gpus) if not (has_pool and device.slice)]
    free = Counter(map(_kind, leasables))
    if free or not has_pool:
        is_known = all(device.users is not None for device in availability.leasables(gpus))
        nothing = "no unnamed slice or whole GPU" if is_known else "unknown"
        output.say(summarise(free) if free else nothing, "Free:     ")
    rows = _who_has_what(gpus)
    rows += [(gpu.index, "whole GPU", "-", "-", "-", _fault(gpu) or "ignored") for gpu in _unusable(gpus)]
    if rows:
        columns = zip(("GPU", "slice", "name", "since", "until", "user"), *rows, strict=True)
        print()
        output.table([*zip(*(column for column in columns if set(column[1:]) != {"-"}), strict=True)])


def _fault(gpu: SeenGpu) -> str:
    return "lost" if gpu.lost else "unreadable" if gpu.unreadable else ""


def _unusable(gpus: Sequence[SeenGpu]) -> list[SeenGpu]:
    return [gpu for gpu in gpus if gpu.fault or gpu.ignored]


def _who_has_what(gpus: Sequence[SeenGpu]) -> list[tuple[object, ...]]:
    """A row for each name and each job in a pool, and one for all else that a person has of one kind."""
    alike: dict[tuple[bool, str, str, str, str], list[availability.Leasable]] = {}
    for device in availability.leasables(gpus):
        if device.name or device.users:
            who = "free" if device.users == [] else _owners(device.slice or device.gpu)
            job = device.uuid if device.gpu.pool else ""
            alike.setdefault((not device.name, device.name or "-", who, _kind(device), job), []).append(device)
    rows: list[tuple[object, ...]] = []
    for (_, name, who, kind, _), same in sorted(alike.items(), key=lambda item: item[0][:3]):
        users = [user for device in same for user in device.users or ()]
        where = name_gpus(device.gpu.index for device in same).partition(" ")[2].replace(" ", "")
        rows.append(
            (where, f"{len(same)} x {kind}" if len(same) > 1 else kind, name, _since(users), _until(users), who)
        )
    return rows


def _kind(device: availability.Leasable) -> str:
    return device.slice.profile if device.slice else "whole GPU"


def _show_queue(queue: Sequence[Mapping[str, Any]]) -> None:
    if queue:
        print()
        rows = [(place, row["wanted"], output.moment(row["since"]), row["user"]) for place, row in enumerate(queue, 1)]
        output.table([("waiting", "for", "since", "user"), *rows])


def _until(users: Sequence[SeenHolder]) -> str:
    return next((output.moment(user.until) for user in users if user.until), "-")


def _since(users: Sequence[SeenHolder]) -> str:
    times = [user.since for user in users if user.since]
    return output.moment(min(times)) if times else "-"


def _show_gpu(gpu: SeenGpu) -> None:
    modes = {None: "display mode, so no MIG" if gpu.display_mode else "no MIG", True: "MIG on", False: "MIG off"}
    mode = _fault(gpu) or modes[gpu.mig]
    facts = [gpu.name, gpu.address, *([] if gpu.numa_node is None else [f"NUMA {gpu.numa_node}"]), mode]
    if gpu.pool:
        facts.append("pool")
    if gpu.ignored:
        facts.append("ignored")
    if gpu.mig != gpu.mig_pending:
        facts.append(f"{'on' if gpu.mig_pending else 'off'} after a reset")
    output.say(f"GPU {gpu.index}: {', '.join(facts)}", colour="bold")
    if gpu.unreadable:
        output.say(gpu.unreadable, "  ")
    is_too_wide = False
    if gpu.slices:
        rows = [
            (slice_.profile, output.gib(slice_.memory_mib), slice_.uuid or "(no compute instance)", _owners(slice_))
            for slice_ in gpu.slices
        ]
        table: list[tuple[str, ...]] = [("profile", "memory", "UUID", "user"), *rows]
        if any(slice_.name for slice_ in gpu.slices):
            column = ["name", *(slice_.name or "-" for slice_ in gpu.slices)]
            table = [(name, *row) for name, row in zip(column, table, strict=True)]
        is_too_wide = sum(2 + max(map(len, column)) for column in zip(*table, strict=True)) > output.WIDTH
        output.table([row[:-1] for row in table] if is_too_wide else table, "  ")
    for slice_ in gpu.slices:
        for user in slice_.users or ():
            details = f"{user.command}, {user.owner}" if is_too_wide and user.owner else user.command
            unseen = user.command if gpu.pool else "a process that is out of sight"  # as for a job that has ended
            who = f"PID {user.pid} ({details})" if user.pid else unseen
            verb = "leases" if slice_.lease and slice_.lease.pid == user.pid else "uses"
            times = [f"since {_since([user])}" if user.since else "", f"until {_until([user])}" if user.until else ""]
            output.say(" ".join(filter(None, [who, verb, slice_.place, *times])), "  ")
    if gpu.users:
        used = (f"PID {user.pid} ({user.command}, {user.owner}, since {_since([user])})" for user in gpu.users)
        output.say(", ".join(used), "  used by ")
    elif gpu.users is None and not gpu.slices and not gpu.fault:
        output.say("unknown", "  users: ")


def _owners(part: SeenSlice | SeenGpu) -> str:
    if part.users is None:
        return "unknown"
    return ", ".join(dict.fromkeys(user.owner or "somebody" for user in part.users)) or "-"
