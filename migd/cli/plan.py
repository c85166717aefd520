"""`migd plan`: each GPU before and after, drawn like a disk in a partition editor."""

from typing import Any

from migd.cli import output
from migd.cli.context import Context
from migd.core import blockers, capacity
from migd.core.errors import Busy, printable
from migd.core.model import Holder, Instance, describe_holders, devices, faults, name_gpus, summarise
from migd.core.planner import Change
from migd.core.profiles import parse_name
from migd.core.seen import SeenHolder
from migd.core.slices import NamedSlices, positions_of
from migd.gpu import holders
from migd.gpu.machine import Machine
from migd.run.goal import Goal
from migd.run.preview import preview
from migd.run.survey import Survey
from migd.slices import leases
from migd.state import names as stored_names

BAR = 72  # columns for the whole GPU: nine to each of eight slices
_COLOURS = {
    "keep": "",
    "modify": "yellow",
    "destroy": "red",
    "create": "green",
    "busy": "yellow",
    "job": "",
    "await": "yellow",
}
_JOB_WORDS = {"job": "pool job", "await": "job must end"}


def plan(context: Context) -> int:
    request = context.manual_request()
    with context.machine() as machine:
        return show_preview(context, machine, context.goal(request), bool(context.options.exit_code))


def show_preview(context: Context, machine: Machine, goal: Goal, exit_code: bool = False) -> int:
    found, free_part, _, consumers = preview(machine, goal, draining=False)
    advice = consumers.advise(found.plan)
    free = [change.gpu.index for change in free_part.plan.changes] if free_part else []
    if free and found.blockers:
        advice.append(f"a rolling change takes {name_gpus(free)} now, and the others as they fall free")
    resets = found.impact.resets if found.impact else ()
    may_unload = resets and machine.settings.unload_drm and holders.drm_may_hold(context.host)
    jobs = [*leases.find(context.host, found.plan.gpus), *holders.jobs(context.host, found.plan.gpus)]
    named_now = stored_names.named_slices(context.host, stored_names.CurrentNames)
    renamings, named, stops = consumers.names.preview(found.plan)
    data = {
        "label": goal.label,
        "changes": bool(found.plan.changes or renamings),
        "renamings": renamings,
        "gpus": [_gpu(change, found, jobs, named_now, named) for change in found.plan.selected],
        "untouched": sorted({gpu.index for gpu in found.plan.gpus} - set(found.plan.indexes)),
        "lost": faults(gpu for gpu in found.plan.faulty if gpu.is_lost),
        "unreadable": faults(gpu for gpu in found.plan.gpus if gpu.index in found.plan.indexes and not gpu.is_lost),
        "resets": resets,
        "stop_units": list(dict.fromkeys(unit.name for unit in (*found.inspection.stops, *stops))),
        "restart_units": found.inspection.restart_units,
        "unload_modules": [holders.DRM] if may_unload else [],
        "blockers": [*map(SeenHolder.of, found.blockers)],
        "free_gpus": free,
        "warnings": list(found.plan.warnings),
        "advice": advice,
    }
    if context.options.json:
        output.emit(context.host, data)
    else:
        _show(data, describe_holders(found.blockers))
    if exit_code and found.blockers:
        return Busy.exit_code
    return int(bool(found.plan.faulty or (exit_code and data["changes"])))


def _gpu(change: Change, found: Survey, jobs: list[Holder], now: NamedSlices, then: NamedSlices) -> dict[str, Any]:
    gpu = change.gpu
    in_use = [*found.impact.holders, *blockers.staying(found.impact, found.inspection)] if found.impact else []
    users: dict[tuple[int, int], list[str]] = {}
    for holder in (*jobs, *in_use):
        for held in (*gpu.instances, *gpu.pooled):
            if (holder.gpu, holder.instance) == (gpu.index, held.id):
                who = holder.alias or holder.user or holder.command
                users[held.place] = list(dict.fromkeys([*users.get(held.place, ()), who]))

    def drawn(instance: Instance, action: str, named: NamedSlices) -> dict[str, Any]:
        steps = [step for step in change.steps if step.instance.place == instance.place]
        is_new = action == "create" and any(not step.compute for step in steps)  # its place may be busy as yet
        return {
            "profile": instance.profile.name,
            "start": instance.start,
            "size": instance.profile.size,
            "devices": devices([instance]),
            "action": "keep" if not steps else "modify" if all(step.compute for step in steps) else action,
            "busy": instance.place in users and not is_new,
            "users": [] if is_new else users.get(instance.place, []),
            "names": sorted(name for name, position in named.items() if position in positions_of(gpu, [instance])),
        }

    def side(enabled: object, instances: Any, listed: list[dict[str, Any]]) -> dict[str, Any]:
        return {"mig": enabled, "devices": devices(instances), "instances": sorted(listed, key=lambda i: i["start"])}

    before = [drawn(instance, "destroy", now) for instance in gpu.instances]
    after = [drawn(instance, "create", then) for instance in change.after]
    for job in gpu.pooled:
        before.append(drawn(job, "keep", {}) | {"action": "await" if job in change.awaits else "job"})
        after += [] if job in change.awaits else before[-1:]
    return {
        "index": gpu.index,
        "address": gpu.address,
        "name": gpu.name,
        "memory_slices": capacity.width(gpu.profiles) if gpu.profiles else None,
        "changes": change.needed,
        "mig_pending": gpu.pending,
        "before": side(gpu.mode, gpu.instances, before) | {"pool": gpu.is_pool},
        "after": side(change.target.enabled, change.after, after) | {"pool": change.is_pool},
    }


def _differs(gpu: dict[str, Any]) -> bool:
    before, after = ([instance["names"] for instance in gpu[side]["instances"]] for side in ("before", "after"))
    return bool(gpu["changes"] or before != after)


def _show(data: dict[str, Any], in_the_way: list[str]) -> None:
    groups: dict[str, list[dict[str, Any]]] = {}
    # The GPUs that stay as they are would bury those that change.
    folded = [gpu["index"] for gpu in data["gpus"] if data["changes"] and not _differs(gpu)]
    for gpu in [gpu for gpu in data["gpus"] if gpu["index"] not in folded]:
        groups.setdefault(repr({**gpu, "index": 0, "address": ""}), []).append(gpu)
    for equal in groups.values():
        gpu = equal[0]
        unchanged = "" if gpu["changes"] else " (only names change)" if _differs(gpu) else " (no change)"
        output.say(f"{name_gpus(gpu['index'] for gpu in equal)}: {gpu['name']}{unchanged}", colour="bold")
        _draw("now", gpu["before"], gpu["memory_slices"])
        if _differs(gpu):
            _draw("after", gpu["after"], gpu["memory_slices"])
        print()

    def modes(before: bool, after: bool) -> list[int]:
        return [gpu["index"] for gpu in data["gpus"] if (gpu["before"]["mig"], gpu["after"]["mig"]) == (before, after)]

    withdrawn = [g["index"] for g in data["gpus"] if g["before"]["mig"] == g["after"]["mig"] != g["mig_pending"]]
    about_gpus = {
        "Turn MIG on": modes(False, True),
        "Turn MIG off": modes(True, False),
        "Withdraw a pending mode": withdrawn,
        "Reset": data["resets"],
        "No change": folded,
        "Not selected": data["untouched"],
    }
    lines = {head: name_gpus(indexes) for head, indexes in about_gpus.items() if indexes}
    lines["Names"] = "; ".join(data["renamings"])
    lines["Stop, then start"] = ", ".join(data["stop_units"])
    lines["Restart if running"] = ", ".join(data["restart_units"])
    lines["Unload, if the reset needs it"] = ", ".join(data["unload_modules"])
    for head, text in lines.items():
        if text:
            output.say(text, f"{head}: ")
    for text in (*in_the_way, *data["lost"], *data["unreadable"]):
        output.say(text, "In the way: ", "red")

    for text in data["advice"]:
        output.say(text, "Note: ")

    def count(side: str, action: str) -> int:
        return sum(instance["action"] == action for gpu in data["gpus"] for instance in gpu[side]["instances"])

    totals = [f"{count('after', 'create')} to create", f"{count('before', 'destroy')} to destroy"]
    totals += [f"{modified} to modify"] if (modified := count("before", "modify")) else []
    totals.append(f"{count('before', 'keep')} to keep")
    totals += [f"{output.plural(len(data['renamings']), 'name')} to change"] if data["renamings"] else []
    summary = ", ".join(totals) if data["changes"] else "nothing to change"
    output.say(f"{data['label']}: {summary}")


def _draw(title: str, side: dict[str, Any], slices: int | None) -> None:
    if not side["mig"] or not slices:
        print(f"{title:>5} |{'MIG on' if side['mig'] else 'MIG off':^{BAR - 1}}|")
        return
    cells: list[tuple[int, str, list[str]]] = []  # the room, the colour, and a text for each row
    column, free = 0, ["pool" if side["pool"] else "free", "", "", ""]
    for instance in side["instances"]:
        start, end = instance["start"] * BAR // slices, (instance["start"] + instance["size"]) * BAR // slices
        if start > column:
            cells.append((start - column - 1, "dim", free))
        word, room = "busy" if instance["busy"] else instance["action"], end - start - 1
        colour = "red" if instance["busy"] and instance["action"] == "destroy" else _COLOURS[word]
        if instance["busy"] and room > 13:
            word = _JOB_WORDS.get(instance["action"], f"busy, {instance['action']}")
        who = [user.removeprefix("container ").removeprefix("service ") for user in instance["users"]]
        cells.append(
            (room, colour, [_fitted(instance["profile"], room), _cut(instance["names"], room), word, _cut(who, room)])
        )
        column = end
    if column < BAR:
        cells.append((BAR - column - 1, "dim", free))
    for row in range(len(free)):
        if any(texts[row] for _, _, texts in cells):
            drawn = "".join(f"{output.paint(texts[row].center(room), colour)}|" for room, colour, texts in cells)
            print(f"{'' if row else title:>5} |{drawn}")
    for instance in side["instances"]:
        if instance["devices"] != {instance["profile"]: 1}:
            inside = summarise(instance["devices"]) if instance["devices"] else "no compute instance"
            output.say(f"{instance['profile']} at slice {instance['start']} holds {inside}", "       ")


def _cut(words: list[str], room: int) -> str:
    text = printable(",".join(words))
    return text if len(text) <= room else f"{text[: room - 1]}~"


def _fitted(profile: str, room: int) -> str:
    """The size-free name where the whole one is too long."""
    name = parse_name(profile)
    return profile if len(profile) <= room or not name else str(name._replace(gb=None))[:room]
