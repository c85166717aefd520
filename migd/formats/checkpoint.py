"""mig-parted's checkpoint format.

migd's own stored layouts use the same format, with the placement and UUID of each compute instance added, and
whether the GPU is a pool.
"""

import json
from collections.abc import Iterable
from typing import Any

from migd.core.errors import BadInput, nearest, quote
from migd.core.model import Gpu
from migd.core.saved import Saved, SavedCompute, SavedGpu, SavedInstance, save
from migd.formats.text import decode


def dump(saved: Saved, detailed: bool = True) -> list[dict[str, Any]]:
    def compute(compute: SavedCompute) -> dict[str, Any]:
        details = {"Start": compute.start, "UUID": compute.uuid} if detailed else {}
        return {"ProfileID": compute.enum, "EngProfileID": 0} | details

    def instance(instance: SavedInstance) -> dict[str, Any]:
        return {
            "ProfileID": instance.enum,
            "Placement": {"Start": instance.start, "Size": instance.size},
            "ComputeInstances": [*map(compute, instance.computes)],
        }

    return [
        {"UUID": uuid, "MigMode": int(gpu.enabled), "GpuInstances": [*map(instance, gpu.instances)]}
        | ({"Pool": True} if gpu.pool and detailed else {})
        for uuid, gpu in saved.items()
    ]


def load(devices: Any) -> Saved:
    """The reverse of `dump`. Raises ValueError, naming the field, for anything else."""

    def compute(part: Any) -> SavedCompute:
        part = _record(part, "ProfileID", "EngProfileID", "Start", "UUID")
        enum = _field(part, "ProfileID", int)
        return SavedCompute(enum, _field(part, "Start", int, None), _field(part, "UUID", str, ""))

    def instance(part: Any) -> SavedInstance:
        part = _record(part, "ProfileID", "Placement", "ComputeInstances")
        enum, place = _field(part, "ProfileID", int), _record(_field(part, "Placement", dict), "Start", "Size")
        computes = tuple(map(compute, _field(part, "ComputeInstances", list, [])))
        return SavedInstance(enum, _field(place, "Start", int), _field(place, "Size", int), computes)

    saved: Saved = {}
    for device in _field({"Devices": devices}, "Devices", list, []):
        part = _record(device, "UUID", "MigMode", "GpuInstances", "Pool")
        uuid, mode = _field(part, "UUID", str), _field(part, "MigMode", int)
        instances = tuple(map(instance, _field(part, "GpuInstances", list, [])))
        if uuid in saved:
            raise ValueError(f"{quote(uuid)} is given twice")
        if mode not in (0, 1) or (instances and not mode):
            raise ValueError(f"'MigMode' of {quote(uuid)} must be 1, or 0 with no instances")
        saved[uuid] = SavedGpu(bool(mode), instances, _field(part, "Pool", bool, False))
    return saved


def _record(value: Any, *keys: str) -> dict[str, Any]:
    """Keys in any letter case, as Go reads them. A misspelt one must not pass for an empty list."""
    if not isinstance(value, dict):
        raise ValueError(f"expected an object with {', '.join(keys)}")
    spellings = {key.lower(): key for key in keys}
    if unknown := [key for key in value if key.lower() not in spellings]:
        raise ValueError(f"unknown key {quote(unknown[0])}{nearest(unknown[0], keys)}")
    return {spellings[key.lower()]: item for key, item in value.items()}


def _field(record: dict[str, Any], key: str, kind: type, default: Any = ...) -> Any:
    value = record.get(key)
    if value is None and default is not ...:
        return default
    if type(value) is not kind:
        raise ValueError(f"{quote(key)} is {'missing' if value is None else 'of the wrong type'}")
    return value


def document(gpus: Iterable[Gpu]) -> dict[str, Any]:
    saved = {gpu.uuid: save(gpu) for gpu in gpus if gpu.mode is not None}
    return {"Version": "v1", "MigState": {"Devices": dump(saved, detailed=False)}}


def parse(file: str, data: bytes) -> Saved:
    try:
        top = _record(json.loads(decode(file, data)), "Version", "MigState")
        if _field(top, "Version", str) != "v1":
            raise ValueError(f"unknown version {quote(top['Version'])}")
        return load(_record(_field(top, "MigState", dict), "Devices").get("Devices"))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file}: not a checkpoint: {error}") from None
