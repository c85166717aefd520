"""`migd status`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from migd.cli import output
from migd.cli.context import Context
from migd.core.model import summarise
from migd.core.seen import SeenGpu, SeenHolder, SeenSlice
from migd.core.settings import CONF
from migd.core.verdict import State
from migd.gpu import holders
from migd.run.inputs import config_paths
from migd.run.status import Status, assess, with_users
from migd.slices import stock
from migd.state import pool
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
    found = replace(found, gpus=with_users(context.host, found))
    line = [
        {"user": holders.user_name(context.host, waiter.uid), "wanted": waiter.wanted, "since": waiter.since}
        for waiter in pool.waiters(context.host)
    ]
    largest = stock.largest_in_the_pool(context.host)
    if options.json:
        data = {
            "label": found.label,
            "source": found.source,
            "config_file": str(config_paths(context.host, context.inputs.daemon_settings)[0]),
            "daemon": found.daemon,
            "state": verdict.state.value,
            "reason": verdict.reason,
            "ready": verdict.ready,
            "live": found.live,
            "notes": found.notes,
            "holders": verdict.holders,
            "gpus": found.gpus,
            "absent": [{"address": gpu.address, "uuid": gpu.uuid, "ignored": gpu.ignored} for gpu in found.absent],
            "largest_free_gb": largest,
            "waiting": line,
            "ok": verdict.state.well,
        }
        output.emit(context.host, data)
    else:
        _show(found)
        if not options.ready:
            _show_gpus(context.host, found, largest)
            _show_line(line)
    return 0 if (verdict.ready if options.ready else verdict.state.well) else 1


def _show(found: Status) -> None:
    nothing = f"nothing; `migd switch LABEL` selects a layout in {CONF}"
    output.say(f"{found.label} (from {found.source})" if found.label else nothing, "Selected: ")
    state = found.verdict.state
    if state is not State.UNSELECTED:
        colour = "green" if state.well else "yellow" if state.passing else "red"
        print(f"State:    {output.paint(state.value.replace('-', ' '), colour)}")
    if found.verdict.reason:
        output.say(found.verdict.reason, "Why:      ")
    output.say("running" if found.daemon else "not running", "Daemon:   ")
    for note in found.notes:
        output.say(note, "Note:     ")


def _show_gpus(host: Host, found: Status, largest: int | None) -> None:
    """An administrator gets every slice with its UUID, and a user what is free and who has the rest."""
    if any((article.slice or article.gpu).users is None for article in stock.articles(found.gpus)):
        output.say("the GPUs are as migd last saw them, and who uses them without a lease is unknown", "Note:     ")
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
    articles = [article for article in stock.free(host, gpus) if not (has_pool and article.slice)]
    free = Counter(article.slice.profile if article.slice else "whole GPU" for article in articles)
    if free or not has_pool:
        output.say(summarise(free) if free else "no unnamed slice or whole GPU", "Free:     ")
    rows: list[tuple[object, ...]] = []
    for gpu in gpus:
        if gpu.lost or gpu.ignored:
            rows.append((gpu.index, "whole GPU", "-", "-", "-", "lost" if gpu.lost else "ignored"))
        elif not gpu.mig and gpu.users:
            rows.append((gpu.index, "whole GPU", "-", _since(gpu.users), "-", _owners(gpu)))
        else:
            # One row for all that one person has of one kind on this GPU.
            alike: dict[tuple[str, str, str, str], list[SeenSlice]] = {}
            for slice_ in filter(lambda slice_: slice_.name or slice_.users, gpu.devices.values()):
                key = slice_.profile, slice_.name or "-", _owners(slice_), _until(slice_.users or ())
                alike.setdefault(key, []).append(slice_)
            for (profile, name, owners, until), same in alike.items():
                users = [user for slice_ in same for user in slice_.users or ()]
                count = f"{len(same)} x " if len(same) > 1 else ""
                who = "free" if same[0].users == [] else owners
                rows.append((gpu.index, count + profile, name, _since(users), until, who))
    if rows:
        print()
        output.table([("GPU", "slice", "name", "since", "until", "user"), *rows])


def _show_line(line: Sequence[Mapping[str, Any]]) -> None:
    if line:
        print()
        rows = [(place, row["wanted"], output.moment(row["since"]), row["user"]) for place, row in enumerate(line, 1)]
        output.table([("waiting", "for", "since", "user"), *rows])


def _until(users: Sequence[SeenHolder]) -> str:
    return next((output.moment(user.until) for user in users if user.until), "-")


def _since(users: Sequence[SeenHolder]) -> str:
    times = [user.since for user in users if user.since]
    return output.moment(min(times)) if times else "-"


def _show_gpu(gpu: SeenGpu) -> None:
    mode = (
        "lost"
        if gpu.lost
        else {None: "display mode, so no MIG" if gpu.display_mode else "no MIG", True: "MIG on", False: "MIG off"}[
            gpu.mig
        ]
    )
    facts = [gpu.name, gpu.address, *([] if gpu.numa_node is None else [f"NUMA {gpu.numa_node}"]), mode]
    if gpu.pool:
        facts.append("pool")
    if gpu.ignored:
        facts.append("ignored")
    if gpu.mig != gpu.mig_pending:
        facts.append(f"{'on' if gpu.mig_pending else 'off'} after a reset")
    output.say(f"GPU {gpu.index}: {', '.join(facts)}", colour="bold")
    if gpu.slices:
        rows = [
            (slice_.profile, output.gib(slice_.memory_mib), slice_.uuid or "(no compute instance)", _owners(slice_))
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
            times = [f"since {_since([user])}" if user.since else "", f"until {_until([user])}" if user.until else ""]
            output.say(" ".join(filter(None, [who, verb, slice_.place, *times])), "  ")
    if gpu.users:
        used = (f"PID {user.pid} ({user.command}, {user.owner}, since {_since([user])})" for user in gpu.users)
        output.say(", ".join(used), "  used by ")
    elif gpu.users is None and not gpu.slices and not gpu.lost:
        output.say("unknown", "  users: ")


def _owners(part: SeenSlice | SeenGpu) -> str:
    if part.users is None:
        return "unknown"
    return ", ".join(dict.fromkeys(user.owner or "somebody" for user in part.users)) or "-"
