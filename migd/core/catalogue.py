"""Known GPU models, for when there is no driver to ask. The live driver always outranks this."""

import json
import os
import re
from functools import cache
from typing import Any, NamedTuple

from migd.core.errors import BadInput, quote
from migd.core.model import ComputeProfile, Gpu, Profile
from migd.core.sizes import MOST_CHARACTERS, bare_gres, plain, split_count

MOST_GPUS = 80  # as many as the made-up PCI addresses have room for
_FILLERS = ("nvidia", "tesla", "blackwell", "edition", "tensorcore", "gpu")  # they tell no card from another


class Model(NamedTuple):
    key: str
    name: str
    architecture: str
    memory_mib: int
    pci_ids: tuple[int, ...]
    profiles: tuple[Profile, ...]
    workstation: bool = False  # it has a display mode, in which the driver offers no MIG
    derived: tuple[str, ...] = ()  # the profiles that are inferred from a like model, not read from this one
    shared_pci_ids: tuple[int, ...] = ()  # another model's, which this one has too, with other memory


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
            tuple(int(text, 16) for text in model.get("shared_pci_ids", ())),
        )
        for key, model in _data()["models"].items()
    }


def by_pci_id(pci_id: int, memory_mib: int = 0) -> Model | None:
    """The memory, if it is known, decides between models with one id: a newer driver gives a GB300 less of it."""
    owners = [model for model in models().values() if pci_id in model.pci_ids]
    if memory_mib:
        owners += [model for model in models().values() if pci_id in model.shared_pci_ids]
    return min(owners, key=lambda model: abs(model.memory_mib - memory_mib), default=None)


def parse_models(spec: str) -> list[Model]:
    """`2xa100-40gb,NVIDIA H200 NVL` as one model per GPU."""
    found: list[Model] = []
    for part in bare_gres(spec).split(","):
        name, count = _counted(part)
        meant = _models_called(name)
        if len(meant) > 1:
            choices = " or ".join(map(quote, meant))
            raise BadInput(f"{quote(name)} is more than one GPU model; did you mean {choices}?")
        if not meant:
            # No guess by likeness: an A10 is one letter from an A100, and is another card.
            raise BadInput(f"unknown GPU model {quote(part.strip())}\nknown models: {', '.join(models())}")
        found += [*meant.values()] * count
        if not count or len(found) > MOST_GPUS:
            raise BadInput(f"{quote(spec)} must name between 1 and {MOST_GPUS} GPUs")
    return found


def _counted(text: str) -> tuple[str, int]:
    """Slurm writes a count after a colon, as in gpu:h200:8."""
    name, _, count = plain(text).rpartition(":")
    return (name, int(count)) if name and re.fullmatch("[0-9]{1,4}", count) else split_count(text)


def _models_called(name: str) -> dict[str, Model]:
    """The model with this key or name, or else every one that all of its words are true of, by a name for each."""
    if name in models():
        return {name: models()[name]}
    if len(name) > MOST_CHARACTERS:
        return {}
    letters, found = _letters(name), {}
    for key, model in models().items():
        if letters in (_letters(key), _letters(model.name)):
            return {key: model}
        for card, words in _data()["spellings"][key]:
            if re.fullmatch(f"{card}(?:{words.replace(' ', '|')})*", letters):
                # An A800 has the profiles of an A100, but its owner should not be told that it is one.
                found[key if _letters(key).startswith(card) else f"{card}-{words.split()[0]}"] = model
    return found


def _letters(name: str) -> str:
    """NVIDIA, Slurm and Kubernetes each put other marks between the same words."""
    letters = re.sub(r"(?<=[0-9])gi?b?(?![a-z])", "gb", name.lower())
    letters = re.sub(r"[\s_:-]", "", letters)
    for filler in _FILLERS:
        letters = letters.replace(filler, "")
    return letters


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
