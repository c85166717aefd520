"""What pynvml calls in place of libnvidia-ml.so.1: the same symbols, with the same ctypes arguments."""

import ctypes
import os
import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from migd.sim import node as nodes
from migd.sim import rules
from migd.sim.node import Card, Node, State
from migd.sim.rules import Part, Refusal, require
from migd.system import process

STATUS = {
    "SUCCESS": 0,
    "UNINITIALIZED": 1,
    "INVALID_ARGUMENT": 2,
    "NOT_SUPPORTED": 3,
    "NO_PERMISSION": 4,
    "NOT_FOUND": 6,
    "INSUFFICIENT_SIZE": 7,
    "DRIVER_NOT_LOADED": 9,
    "TIMEOUT": 10,
    "LIBRARY_NOT_FOUND": 12,
    "FUNCTION_NOT_FOUND": 13,
    "GPU_IS_LOST": 15,
    "RESET_REQUIRED": 16,
    "LIB_RM_VERSION_MISMATCH": 18,
    "IN_USE": 19,
    "INSUFFICIENT_RESOURCES": 23,
    "NOT_READY": 27,
    "UNKNOWN": 999,
}
_ARCHITECTURES = {"turing": 6, "ampere": 7, "ada": 8, "hopper": 9, "blackwell": 10}
_PRIVILEGED = re.compile("GetGpuInstances|GetComputeInstances|Placements|Create|Destroy|SetMigMode")
_NO_ID = 0xFFFFFFFF


def _plain(argument: Any) -> Any:
    """Numbers and strings as values, `byref(x)` as x, and the rest as it is."""
    if isinstance(argument, ctypes.c_uint | ctypes.c_int | ctypes.c_char_p):
        return argument.value
    return getattr(argument, "_obj", argument)


def _fill(struct: Any, **fields: object) -> None:
    for name, value in fields.items():
        setattr(struct, name, value)


class Library:
    """Each C function nvmlName, in any version, is the method `c_Name`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._stamp: object = None
        self._state: State = {}
        self._handles: dict[tuple[int, ...], int] = {}
        self._keys: list[tuple[int, ...]] = []

    def __getattr__(self, symbol: str) -> Callable[..., int]:
        name = symbol.removeprefix("nvml").partition("_v")[0]
        method = object.__getattribute__(self, f"c_{name}")

        def function(*arguments: Any) -> int:
            try:
                if answer := self._now().get("answers", {}).get(name):
                    raise Refusal(answer)
                require(self._is_privileged() or not _PRIVILEGED.search(name), "NO_PERMISSION")
                method(*map(_plain, arguments))
            except Refusal as refusal:
                return STATUS[str(refusal)]
            return 0

        return function

    def _is_privileged(self) -> bool:
        """Whoever simulates a node of their own is its root."""
        return os.geteuid() == 0 or not self._now().get("needs_root")

    def _now(self) -> State:
        found = self._node.file.stat()
        if (stamp := (found.st_ino, found.st_mtime_ns, found.st_size)) != self._stamp:
            self._stamp, self._state = stamp, self._node.read()
        return self._state

    def _give(self, pointer: Any, *key: int) -> None:
        """Hand out a handle for (GPU, its resets so far[, instance id[, compute id]])."""
        if key not in self._handles:
            self._keys.append(key)
            self._handles[key] = len(self._keys)
        ctypes.c_void_p.from_buffer(pointer).value = self._handles[key]

    def _key(self, handle: Any) -> tuple[int, ...]:
        return self._keys[(ctypes.cast(handle, ctypes.c_void_p).value or 0) - 1]

    def _find(self, handle: Any, state: State | None = None) -> list[Any]:
        """The card, and the instances within it, that a handle stands for."""
        index, resets, *ids = self._key(handle)
        found = [(state or self._now())["cards"][index]]
        require(not found[0]["lost"], "GPU_IS_LOST")
        require(found[0]["resets"] == resets, "INVALID_ARGUMENT")
        for number, children in zip(ids, ("instances", "computes"), strict=False):
            found += [item for item in found[-1][children] if item["id"] == number]
        require(len(found) == 1 + len(ids), "INVALID_ARGUMENT")
        return found

    def _card(self, handle: Any) -> Card:
        card: Card = self._find(handle)[0]
        return card

    def _change(self, kind: str, handle: Any) -> Any:
        self._stamp = None
        return rules.change(self._node, kind, self._key(handle)[0])

    def _list(self, parent: Any, parts: Sequence[Part], array: Any, count: Any) -> None:
        for row, part in enumerate(parts):
            slot = ctypes.c_void_p.from_buffer(array, row * ctypes.sizeof(ctypes.c_void_p))
            self._give(slot, *self._key(parent), part["id"])
        count.value = len(parts)

    def _claimed(self, count: int) -> int:
        return max(count // 2, 1) if nodes.has_quirk(self._now(), "low-counts") else count

    @staticmethod
    def _placements(starts: Sequence[int], size: int, array: Any, count: Any) -> None:
        for row, start in enumerate(starts if array is not None else ()):
            _fill(array[row], start=start, size=size)
        count.value = len(starts)

    def c_InitWithFlags(self, flags: int) -> None:
        if not os.access(self._node.root, os.W_OK):
            return  # a user of a guest's node, who cannot be put on record
        with rules.change(self._node, "init") as (state, _):
            state["clients"] = [*filter(process.alive, state["clients"]), process.identity(os.getpid())]

    def c_Shutdown(self) -> None:
        with self._node.edit() as state:
            state["clients"] = [client for client in state["clients"] if client != process.identity(os.getpid())]

    def c_SystemGetDriverVersion(self, text: Any, room: int) -> None:
        text.value = f"{self._now()['driver']}.00 (simulated)".encode()

    def c_DeviceGetCount(self, count: Any) -> None:
        count.value = len(nodes.listed(self._now()))

    def c_DeviceGetHandleByIndex(self, index: int, handle: Any) -> None:
        number = nodes.listed(self._now())[index]
        card = self._now()["cards"][number]
        require(not card["lost"], "GPU_IS_LOST")
        self._give(handle, number, card["resets"])

    def c_DeviceGetHandleByPciBusId(self, address: bytes, handle: Any) -> None:
        addresses = [self._now()["cards"][number]["address"].encode() for number in nodes.listed(self._now())]
        require(address in addresses, "NOT_FOUND")
        self.c_DeviceGetHandleByIndex(addresses.index(address), handle)

    def c_DeviceGetPciInfo(self, device: Any, info: Any) -> None:
        card = self._card(device)
        address = f"0000{card['address'].upper()}".encode()
        _fill(info, busId=address, pciDeviceId=card["pci_id"], pciSubSystemId=0x134F10DE)

    def c_DeviceGetName(self, device: Any, text: Any, room: int) -> None:
        text.value = nodes.model_of(self._card(device)).name.encode()

    def c_DeviceGetUUID(self, device: Any, text: Any, room: int) -> None:
        text.value = self._find(device)[-1]["uuid"].encode()

    def c_DeviceGetMinorNumber(self, device: Any, minor: Any) -> None:
        minor.value = self._card(device)["minor"]

    def c_DeviceGetMemoryInfo(self, device: Any, info: Any) -> None:
        require(not self._card(device).get("unified_memory"), "NOT_SUPPORTED")
        info.total = nodes.model_of(self._card(device)).memory_mib << 20

    def c_DeviceGetArchitecture(self, device: Any, architecture: Any) -> None:
        architecture.value = _ARCHITECTURES[nodes.model_of(self._card(device)).architecture]

    def c_DeviceGetVirtualizationMode(self, device: Any, mode: Any) -> None:
        mode.value = int(self._now()["passthrough"])

    def c_DeviceGetComputeRunningProcesses(self, device: Any, count: Any, array: Any) -> None:
        card, *parts = self._find(device)
        require(parts or not card["mode"] or self._is_privileged(), "NO_PERMISSION")
        ids = [part["id"] for part in parts]
        jobs = [job for job in nodes.jobs(card) if not ids or [job["instance"], job["compute"]] == ids]
        room, count.value = count.value, len(jobs)
        require(room >= len(jobs), "INSUFFICIENT_SIZE")
        for row, job in enumerate(jobs):
            instance, compute = (_NO_ID if job[key] is None else job[key] for key in ("instance", "compute"))
            pid = int(job["process"].partition(":")[0])
            _fill(array[row], pid=pid, gpuInstanceId=instance, computeInstanceId=compute)

    def c_DeviceGetPersistenceMode(self, device: Any, mode: Any) -> None:
        mode.value = int(nodes.persistenced_runs(self._now()))

    def c_DeviceGetMigMode(self, device: Any, current: Any, pending: Any) -> None:
        card = self._card(device)
        require(nodes.model_of(card).profiles and not card.get("display_mode"), "NOT_SUPPORTED")
        current.value, pending.value = card["mode"], card["pending"]

    def c_DeviceSetMigMode(self, device: Any, mode: int, activation: Any) -> None:
        with self._change("set-mode", device) as (state, _):
            activation.value = STATUS[rules.set_mode(self._node, state, self._find(device, state)[0], bool(mode))]

    def c_DeviceGetGpuInstanceProfileInfo(self, device: Any, enum: int, info: Any) -> None:
        card = self._card(device)
        found = [profile for profile in nodes.model_of(card).profiles if profile.enum == enum]
        require(found and (card["mode"] or self._now()["driver"] > 535), "NOT_SUPPORTED")
        profile = found[0]
        _fill(info, id=profile.id, sliceCount=profile.slices, instanceCount=self._claimed(profile.max_count))
        _fill(
            info, memorySizeMB=0 if card.get("unified_memory") else profile.memory_mib, multiprocessorCount=profile.sm
        )
        engines = ("decoderCount", "encoderCount", "jpegCount", "ofaCount")
        _fill(info, **dict(zip(engines, profile.engines, strict=True)))

    def c_DeviceGetGpuInstanceProfileInfoV(self, device: Any, enum: int, info: Any) -> None:
        require(self._card(device)["mode"], "NOT_SUPPORTED")
        self.c_DeviceGetGpuInstanceProfileInfo(device, enum, info)
        name = rules.profile_of(self._card(device), info.id).name
        if self._card(device).get("unified_memory"):
            name = re.sub(r"[0-9]+gb", "0gb", name)
        info.name = f"MIG {name}".encode()

    def c_DeviceGetGpuInstancePossiblePlacements(self, device: Any, profile_id: int, array: Any, count: Any) -> None:
        profile = rules.profile_of(self._card(device), profile_id)
        self._placements(profile.starts, profile.size, array, count)

    def c_DeviceGetGpuInstances(self, device: Any, profile_id: int, array: Any, count: Any) -> None:
        card = self._card(device)
        require(card["mode"], "NOT_SUPPORTED")
        self._list(
            device, [instance for instance in card["instances"] if instance["profile"] == profile_id], array, count
        )

    def c_DeviceCreateGpuInstanceWithPlacement(self, device: Any, profile_id: int, spot: Any, handle: Any) -> None:
        with self._change("create-gi", device) as (state, _):
            card = self._find(device, state)[0]
            made = rules.create_instance(self._node, card, profile_id, spot.start, spot.size)
        self._give(handle, *self._key(device), made["id"])

    def c_GpuInstanceGetInfo(self, instance: Any, info: Any) -> None:
        part = self._find(instance)[-1]
        info.id = part["id"]
        info.profileId = part["profile" if "profile" in part else "enum"]
        _fill(info.placement, start=part["start"], size=part["size"])

    c_ComputeInstanceGetInfo = c_GpuInstanceGetInfo

    def c_GpuInstanceDestroy(self, instance: Any) -> None:
        with self._change("destroy-gi", instance) as (state, _):
            rules.destroy_instance(*self._find(instance, state))

    def _compute_kind(self, instance: Any, enum: int) -> Any:
        card, part = self._find(instance)
        found = [kind for kind in rules.profile_of(card, part["profile"]).computes if kind.enum == enum]
        require(found, "NOT_SUPPORTED")
        return found[0]

    def c_GpuInstanceGetComputeInstanceProfileInfo(self, instance: Any, enum: int, engine: int, info: Any) -> None:
        kind = self._compute_kind(instance, enum)
        _fill(info, id=enum, sliceCount=kind.slices, instanceCount=self._claimed(kind.max_count))

    def c_GpuInstanceGetComputeInstancePossiblePlacements(self, instance: Any, enum: int, *result: Any) -> None:
        kind = self._compute_kind(instance, enum)
        self._placements(kind.starts, kind.size, *result)

    def c_GpuInstanceGetComputeInstances(self, instance: Any, enum: int, array: Any, count: Any) -> None:
        computes = self._find(instance)[-1]["computes"]
        self._list(instance, [compute for compute in computes if compute["enum"] == enum], array, count)

    def c_GpuInstanceGetComputeInstanceById(self, instance: Any, number: int, handle: Any) -> None:
        require(any(compute["id"] == number for compute in self._find(instance)[-1]["computes"]), "NOT_FOUND")
        self._give(handle, *self._key(instance), number)

    def c_GpuInstanceCreateComputeInstanceWithPlacement(self, instance: Any, enum: int, spot: Any, handle: Any) -> None:
        with self._change("create-ci", instance) as (state, _):
            card, parent = self._find(instance, state)
            start, size = rules.pick_placement(state, card, parent, enum) if spot is None else (spot.start, spot.size)
            made = rules.create_compute(self._node, card, parent, enum, start, size)
            if nodes.has_quirk(state, "fresh-uuids"):
                made["uuid"] = f"MIG-{uuid.uuid4()}"
        self._give(handle, *self._key(instance), made["id"])

    def c_GpuInstanceCreateComputeInstance(self, instance: Any, enum: int, handle: Any) -> None:
        self.c_GpuInstanceCreateComputeInstanceWithPlacement(instance, enum, None, handle)

    def c_ComputeInstanceDestroy(self, compute: Any) -> None:
        with self._change("destroy-ci", compute) as (state, _):
            rules.destroy_compute(*self._find(compute, state))

    def c_DeviceGetMaxMigDeviceCount(self, device: Any, count: Any) -> None:
        card = self._card(device)
        count.value = rules.profile_of(card, 0).slices if card["mode"] else 0

    def c_DeviceGetMigDeviceHandleByIndex(self, device: Any, slot: int, handle: Any) -> None:
        ids = [(gi["id"], ci["id"]) for gi in self._card(device)["instances"] for ci in gi["computes"]]
        if nodes.has_quirk(self._now(), "empty-slot"):
            slot -= rules.profile_of(self._card(device), 0).slices - len(ids)
            require(0 <= slot < len(ids), "INVALID_ARGUMENT")
        require(slot < len(ids), "NOT_FOUND")
        self._give(handle, *self._key(device), *ids[slot])

    def c_DeviceGetGpuInstanceId(self, device: Any, number: Any) -> None:
        number.value = self._find(device)[1]["id"]

    def c_DeviceGetComputeInstanceId(self, device: Any, number: Any) -> None:
        number.value = self._find(device)[2]["id"]
