"""What the simulated driver allows, and the faults that can be set on it."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import count
from typing import Any

from migd.core.model import ComputeProfile, Profile
from migd.sim import node as nodes
from migd.sim.node import CardState, Node, NodeState

InstanceState = dict[str, Any]  # a GPU instance or a compute instance
ALL_SMS = 7  # the enum of a compute profile


class NvmlRefusal(Exception):
    """Carries NVML's name for the error."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NvmlRefusal(otherwise)


@contextmanager
def change(node: Node, kind: str, card_index: int = 0) -> Iterator[tuple[NodeState, CardState]]:
    """One logged change of the node, unless a fault strikes first.

    A fault is {"on": kind or "change", "skip": calls to let by, "times": n, "do": an action}, and may name one
    "gpu". The action is the name of an error, "hang", "crash", "ignore" (the call answers as if it had worked,
    and changes nothing), "slow" (the call works after "seconds") or "doubt" (it works, and answers UNKNOWN).
    """
    fault = {}
    if node.read()["faults"]:
        with node.edit() as state:
            fault = _strike(state, kind, card_index)
    action = fault.get("do", "")
    if action == "crash":
        os._exit(1)
    if action == "hang":
        time.sleep(3600)
    if action == "slow":
        time.sleep(fault["seconds"])
    with node.edit() as stored:
        require(action in ("", "ignore", "slow", "doubt"), action)
        require(stored["loaded"], "DRIVER_NOT_LOADED")
        state = deepcopy(stored) if action == "ignore" else stored
        yield state, state["cards"][card_index] if kind != "init" else {}
        if kind != "init":
            state["changes"].append([kind, card_index])
    require(action != "doubt", "UNKNOWN")


def _strike(state: NodeState, kind: str, card_index: int) -> dict[str, Any]:
    for fault in state["faults"]:
        applies = fault["on"] == kind or (fault["on"] == "change" and kind != "init")
        if applies and fault["times"] and fault.get("gpu", card_index) == card_index:
            if not fault["skip"]:
                fault["times"] -= 1
                return dict(fault)
            fault["skip"] -= 1
    return {}


def profile_of(card: CardState, profile_id: int) -> Profile:
    for profile in nodes.model_of(card).profiles:
        if profile.id == profile_id:
            return profile
    raise NvmlRefusal("INVALID_ARGUMENT")


def set_mode(node: Node, state: NodeState, card: CardState, enabled: bool) -> str:
    """Gives the activation status."""
    require(enabled or not card["instances"], "IN_USE")
    card["pending"] = enabled
    if card["mode"] == enabled:
        return "SUCCESS"
    if nodes.model_of(card).architecture == "ampere":
        if state["passthrough"]:
            return "NOT_SUPPORTED"
        if state.get("manual_reset") or node.in_use(state, card, by_other_than=os.getpid()):
            return "IN_USE"
        if nodes.persistenced_runs(state):
            return "IN_USE"  # it gives way to nvidia-smi's reset, but not to the driver's own
    elif nodes.jobs(card):
        return "IN_USE"
    node.reset(card)
    return "SUCCESS"


def _fits(siblings: list[InstanceState], start: int, size: int) -> bool:
    return all(start + size <= sibling["start"] or sibling["start"] + sibling["size"] <= start for sibling in siblings)


def _free_id(siblings: list[InstanceState], first: int) -> int:
    return next(number for number in count(first) if all(sibling["id"] != number for sibling in siblings))


def create_instance(node: Node, card: CardState, profile_id: int, start: int, size: int) -> InstanceState:
    require(card["mode"], "NOT_SUPPORTED")
    profile, siblings = profile_of(card, profile_id), card["instances"]
    require(start in profile.starts and size == profile.size, "INVALID_ARGUMENT")
    together = [profile, *(profile_of(card, sibling["profile"]) for sibling in siblings)]
    entire = profile_of(card, 0)
    engines = (sum(profile.engines[n] for profile in together) <= most for n, most in enumerate(entire.engines))
    room = together.count(profile) <= profile.max_count and sum(profile.slices for profile in together) <= entire.slices
    require(room and all(engines) and _fits(siblings, start, size), "INSUFFICIENT_RESOURCES")
    made: InstanceState = {
        "id": _free_id(siblings, 1),
        "profile": profile_id,
        "start": start,
        "size": size,
        "computes": [],
    }
    siblings.append(made)
    node.show_capability(card, made["id"], None)
    return made


def compute_kinds(card: CardState, profile: Profile) -> tuple[ComputeProfile, ...]:
    """A 1g with more SMs than the smallest has a second compute profile, and only that one has them all."""
    return (
        (*profile.computes, profile.computes[0]._replace(enum=ALL_SMS))
        if _has_spare_sms(card, profile)
        else profile.computes
    )


def sms_of(card: CardState, profile: Profile, kind: ComputeProfile) -> int:
    if _has_spare_sms(card, profile) and kind.enum != ALL_SMS:
        return nodes.model_of(card).profiles[0].sm
    return profile.sm * kind.slices // profile.slices


def _has_spare_sms(card: CardState, profile: Profile) -> bool:
    return profile.slices == 1 and profile.sm > nodes.model_of(card).profiles[0].sm


def _compute_kind(card: CardState, instance: InstanceState, enum: int) -> ComputeProfile:
    for kind in compute_kinds(card, profile_of(card, instance["profile"])):
        if kind.enum == enum:
            return kind
    raise NvmlRefusal("INVALID_ARGUMENT")


def pick_placement(state: NodeState, card: CardState, instance: InstanceState, enum: int) -> tuple[int, int]:
    """The start and size that the driver gives a compute instance when the caller names none."""
    kind = _compute_kind(card, instance, enum)
    free = [start for start in kind.starts if _fits(instance["computes"], start, kind.size)]
    require(free, "INSUFFICIENT_RESOURCES")
    return free[-1] if nodes.has_quirk(state, "last-fit") else free[0], kind.size


def create_compute(
    node: Node, card: CardState, instance: InstanceState, enum: int, start: int, size: int
) -> InstanceState:
    kind, siblings = _compute_kind(card, instance, enum), instance["computes"]
    require(start in kind.starts and size == kind.size, "INVALID_ARGUMENT")
    require(sum(sibling["enum"] == enum for sibling in siblings) < kind.max_count, "INSUFFICIENT_RESOURCES")
    clash = "INSUFFICIENT_RESOURCES" if nodes.model_of(card).architecture == "ampere" else "IN_USE"
    require(_fits(siblings, start, size), clash)
    name = uuid.uuid5(uuid.NAMESPACE_URL, f"{card['uuid']}/{instance['id']}/{instance['start']}/{start}")
    made: InstanceState = {
        "id": _free_id(siblings, 0),
        "enum": enum,
        "start": start,
        "size": size,
        "uuid": f"MIG-{name}",
    }
    siblings.append(made)
    node.show_capability(card, instance["id"], made["id"])
    return made


def destroy_instance(node: Node, card: CardState, instance: InstanceState) -> None:
    require(not instance["computes"], "IN_USE")
    card["instances"].remove(instance)
    node.hide_capability(card, instance["id"], None)


def destroy_compute(node: Node, card: CardState, instance: InstanceState, compute: InstanceState) -> None:
    using = [(job["instance"], job["compute"]) for job in nodes.jobs(card)]
    require((instance["id"], compute["id"]) not in using, "IN_USE")
    instance["computes"].remove(compute)
    node.hide_capability(card, instance["id"], compute["id"])


def reset_gpus(node: Node, addresses: list[str]) -> tuple[int, str]:
    """`nvidia-smi -r -i`: its exit status and output."""
    indexes = [n for n, card in enumerate(node.read()["cards"]) if card["address"] in addresses]
    try:
        with change(node, "reset", indexes[0]) as (state, _):
            cards = [state["cards"][n] for n in indexes]
            require(not state["passthrough"] or state.get("resets_in_vm"), "NOT_SUPPORTED")
            require(not any(node.in_use(state, card) for card in cards), "IN_USE")
            is_linked = state["nvswitch"] or state.get("bridged")
            require(not is_linked or len(cards) == len(state["cards"]), "its NVLink peers must be reset too")
            for card in cards:
                node.reset(card)
    except NvmlRefusal as refusal:
        if str(refusal) == "NOT_SUPPORTED":
            return 3, f"Resetting GPU {addresses[0]} is not supported."
        return 255, "In use by another client" if str(refusal) == "IN_USE" else str(refusal)
    return 0, f"GPU {addresses[0]} was successfully reset."
