"""Known GPU models, for when there is no driver to ask. The live driver always outranks this."""

import json
import os
import re
from functools import cache
from typing import Any, NamedTuple

from migd.core.errors import BadInput, nearest, quote
from migd.core.model import ComputeProfile, Gpu, Profile

MOST_GPUS = 80  # as many as the made-up PCI addresses have room for


class Model(NamedTuple):
    key: str
    name: str
    architecture: str
    memory_mib: int
    pci_ids: tuple[int, ...]
    profiles: tuple[Profile, ...]
    workstation: bool = False  # it has a display mode, in which the driver offers no MIG
    derived: tuple[str, ...] = ()  # the profiles that are inferred from a like model, not read from this one


@cache
def _data() -> Any:
    with open(os.path.join(os.path.dirname(__file__), "catalogue.json"), encoding="utf-8") as file:
        return json.load(file)


@cache
def compute_profiles(slices: int, aligned: bool = False) -> tuple[ComputeProfile, ...]:
    """How a GPU instance of this many slices can be divided. From Hopper on, compute instances are aligned."""
    single_or_whole = [(0, 1), ({8: 5, 6: 6}.get(slices, -1), slices)]
    kinds = _data()["computes"].get(str(slices), single_or_whole)
    return tuple(compute_profile(enum, part, slices, aligned) for enum, part in kinds)


def compute_profile(enum: int, slices: int, instance_slices: int, aligned: bool) -> ComputeProfile:
    """Where a compute instance may lie in its GPU instance.

    The slots form a binary tree, so a compute instance starts at a multiple of the next power of two. An aligned
    one also fills that many slots: a 3c takes four, and two of them leave no room for a 1c.
    """
    slots = 1 << (slices - 1).bit_length()
    starts = tuple(range(0, instance_slices - slices + 1, slots))
    return ComputeProfile(enum, slices, len(starts), slots if aligned else slices, starts)


@cache
def models() -> dict[str, Model]:
    def profile(row: list[Any], architecture: str) -> Profile:
        computes = compute_profiles(row[3], architecture != "ampere")
        return Profile._make((*row[:7], tuple(row[7]), row[8], tuple(row[9]), computes))

    return {
        key: Model(
            key,
            model["name"],
            model["architecture"],
            model["memory_mib"],
            tuple(int(text, 16) for text in model["pci_ids"]),
            tuple(profile(row, model["architecture"]) for row in model["profiles"]),
            model.get("workstation", False),
            tuple(model.get("derived", ())),
        )
        for key, model in _data()["models"].items()
    }


def by_pci_id(pci_id: int) -> Model | None:
    return next((model for model in models().values() if pci_id in model.pci_ids), None)


def parse_models(spec: str) -> list[Model]:
    """`2xa100-40gb,h200` as one model per GPU."""
    found: list[Model] = []
    for part in spec.split(","):
        key, count = part.strip().lower(), 1
        if counted := re.fullmatch(r"([0-9]{1,4})\s*x\s*(.*)", key):
            key, count = counted[2], int(counted[1])
        if key not in models():
            raise BadInput(
                f"unknown GPU model {quote(key)}{nearest(key, models())}\nknown models: {', '.join(models())}"
            )
        found += [models()[key]] * count
        if not count or len(found) > MOST_GPUS:
            raise BadInput(f"{quote(spec)} must name between 1 and {MOST_GPUS} GPUs")
    return found


def made_up_address(index: int) -> str:
    return f"0000:{7 + 3 * index:02x}:00.0"


def imagine(spec: str) -> tuple[Gpu, ...]:
    """A node of hardware that is not there, with MIG off."""
    return tuple(
        Gpu(
            index,
            made_up_address(index),
            model.name,
            pci_id=model.pci_ids[0],
            memory_mib=model.memory_mib,
            mode=False if model.profiles else None,
            pending=False if model.profiles else None,
            needs_reset=model.architecture == "ampere",
            profiles=model.profiles,
        )
        for index, model in enumerate(parse_models(spec))
    )
