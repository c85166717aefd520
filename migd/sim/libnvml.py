"""What pynvml calls in place of libnvidia-ml.so.1: the same symbols, with the same ctypes arguments.

It has these habits of NVIDIA's library, which its header does not tell:

- A session that begins with NO_ATTACH has no GPUs. Any other opens them all.
- The id of a compute profile is NOT_SUPPORTED until the session has asked that very GPU instance for a profile.
- Root too enters a GPU instance through its device file, and a MIG device that cannot be entered is not listed.
- A GPU whose device file the caller may not open is NOT_FOUND.
- A change of mode on Ampere gives SIGINT its default action again.
- With MIG off, an A30 gives its smallest profile another id than it takes with MIG on.

Where the header is silent and nobody has seen the answer, it gives the less forgiving one:

- The id of a profile is NOT_SUPPORTED until the session has asked that very GPU for it, since its last change of mode.
- A session that has reset a GPU by changing its mode gets RESET_REQUIRED for all else than that GPU's mode.
- The handle of a destroyed instance is invalid, even if a later instance has the same id.
"""

import ctypes
import os
import re
import signal
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from migd.sim import node as nodes
from migd.sim import rules
from migd.sim.node import CardState, Node, NodeState
from migd.sim.rules import InstanceState, NvmlRefusal, require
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
_ARCHITECTURES = {"turing": 6, "ampere": 7, "ada": 8, "hopper": 9, "blackwell": 10, "rubin": 13}
_PRIVILEGED = re.compile("GetGpuInstances|InstanceById|GetComputeInstances|Placements|Create|Destroy|SetMigMode")
_BY_VALUE = (ctypes.c_uint, ctypes.c_int, ctypes.c_char_p)
_NO_ID = 0xFFFFFFFF
_NO_ATTACH = 2
_A30_SMALLEST_ID = 14

# What a handle stands for: a GPU, its resets so far, and perhaps an instance's id and a compute's.
HandleKey = tuple[int, ...]


def _plain(argument: Any) -> Any:
    """Numbers and strings as values, `byref(x)` as x, and the rest as it is."""
    if isinstance(argument, _BY_VALUE):
        return argument.value
    return getattr(argument, "_obj", argument)


def _with_id(parts: Sequence[InstanceState], number: int) -> InstanceState:
    for part in parts:
        if part["id"] == number:
            return part
    raise NvmlRefusal("INVALID_ARGUMENT")


def _fill(struct: Any, **fields: object) -> None:
    for name, value in fields.items():
        setattr(struct, name, value)


class Library:
    """Each C function nvmlName, in any version, is the method `c_Name`."""

    def __init__(self, node: Node) -> None:
        self._node, self._file = node, str(node.file)
        self._stamp: object = None
        self._state: NodeState = {}
        self._handles: dict[HandleKey, int] = {}
        self._keys: list[HandleKey] = []
        self._is_started = self._is_attached = self._has_answers = False
        # A GPU with the id of a profile, or a GPU instance with None.
        self._asked: set[tuple[HandleKey, int | None]] = set()
        self._reset_by_us: set[int] = set()

    def __getattr__(self, symbol: str) -> Callable[..., int]:
        name = symbol.removeprefix("nvml").partition("_v")[0]
        method = object.__getattribute__(self, f"c_{name}")
        needs_root = _PRIVILEGED.search(name)

        def function(*arguments: Any) -> int:
            try:
                self._read_the_node()
                if self._has_answers and (answer := self._answers(arguments).get(name)):
                    raise NvmlRefusal(answer)
                require(self._is_started or name == "InitWithFlags", "UNINITIALIZED")
                require(not needs_root or self._is_privileged(), "NO_PERMISSION")
                method(*map(_plain, arguments))
            except NvmlRefusal as refusal:
                return STATUS[str(refusal)]
            return 0

        return function

    def _answers(self, arguments: Sequence[Any]) -> dict[str, str]:
        """Those that are set for the node, and for the card that a call is about."""
        state = self._state
        answers: dict[str, str] = state.get("answers", {})
        if arguments and isinstance(arguments[0], ctypes._Pointer):
            answers = answers | state["cards"][self._key(arguments[0])[0]].get("answers", {})
        return answers

    def _is_privileged(self) -> bool:
        """Whoever simulates a node of their own is its root."""
        return os.geteuid() == 0 or not self._state.get("needs_root")

    def _read_the_node(self) -> None:
        """As each call begins, and only if the file has changed."""
        found = os.stat(self._file)
        if (stamp := (found.st_ino, found.st_mtime_ns, found.st_size)) != self._stamp:
            self._stamp, self._state = stamp, self._node.read()
            self._has_answers = any(part.get("answers") for part in (self._state, *self._state["cards"]))

    def _give(self, pointer: Any, *key: int) -> None:
        if key not in self._handles:
            self._keys.append(key)
            self._handles[key] = len(self._keys)
        ctypes.c_void_p.from_buffer(pointer).value = self._handles[key]

    def _key(self, handle: Any) -> HandleKey:
        number = ctypes.c_void_p.from_buffer(handle).value or 0
        key = self._keys[number - 1]
        require(self._handles.get(key) == number, "INVALID_ARGUMENT")
        require(key[0] < len(self._state["cards"]), "GPU_IS_LOST")  # it has been taken out since
        return key

    def _forget(self, handle: Any) -> None:
        key = self._key(handle)
        del self._handles[key]
        self._asked.discard((key, None))

    def _find(self, handle: Any, state: NodeState | None = None, for_the_mode: bool = False) -> list[Any]:
        """The card, and the instances within it, that a handle stands for."""
        key = self._key(handle)
        card = (state or self._state)["cards"][key[0]]
        require(not card["lost"], "GPU_IS_LOST")
        require(card["resets"] == key[1], "INVALID_ARGUMENT")
        require(for_the_mode or key[0] not in self._reset_by_us, "RESET_REQUIRED")
        if len(key) == 2:
            return [card]
        instance = _with_id(card["instances"], key[2])
        return [card, instance] if len(key) == 3 else [card, instance, _with_id(instance["computes"], key[3])]

    def _card(self, handle: Any) -> CardState:
        card: CardState = self._find(handle)[0]
        return card

    def _enter(self, handle: Any) -> list[Any]:
        """As `_find`, for a call on the compute instances of a GPU instance."""
        found = self._find(handle)
        require(self._node.may_enter(self._state, found[0], found[1]["id"]), "NO_PERMISSION")
        return found

    def _require_asked(self, handle: Any, profile_id: int | None = None) -> None:
        self._find(handle)
        require((self._key(handle), profile_id) in self._asked, "NOT_SUPPORTED")

    def _counted(self) -> list[int]:
        listed = nodes.listed(self._state) if self._is_attached else []
        return listed if nodes.has_quirk(self._state, "counts-barred") else [*filter(self._may_open, listed)]

    def _may_open(self, number: int) -> bool:
        return self._node.may_open(self._state, f"nvidia{self._state['cards'][number]['minor']}") is not False

    def _shown_id(self, card: CardState, profile_id: int) -> int:
        is_misnumbered = card["model"] == "a30" and not card["mode"] and profile_id == _A30_SMALLEST_ID
        return profile_id + 1 if is_misnumbered else profile_id

    def _change(self, kind: str, handle: Any) -> Any:
        self._stamp = None
        return rules.change(self._node, kind, self._key(handle)[0])

    def _list(self, parent: Any, parts: Sequence[InstanceState], array: Any, count: Any) -> None:
        for row, part in enumerate(parts):
            slot = ctypes.c_void_p.from_buffer(array, row * ctypes.sizeof(ctypes.c_void_p))
            self._give(slot, *self._key(parent), part["id"])
        count.value = len(parts)

    def _claimed(self, count: int) -> int:
        return max(count // 2, 1) if nodes.has_quirk(self._state, "low-counts") else count

    @staticmethod
    def _placements(starts: Sequence[int], size: int, array: Any, count: Any) -> None:
        for row, start in enumerate(starts if array is not None else ()):
            _fill(array[row], start=start, size=size)
        count.value = len(starts)

    def c_InitWithFlags(self, flags: int) -> None:
        # A user of a guest's node cannot be put on record.
        if os.access(self._node.root, os.W_OK) and not flags & _NO_ATTACH:
            with rules.change(self._node, "init") as (state, _):
                state["clients"] = [*filter(process.alive, state["clients"]), process.identity(os.getpid())]
                state["sessions"] = state.get("sessions", 0) + 1
        self._is_started, self._is_attached = True, not flags & _NO_ATTACH

    def c_Shutdown(self) -> None:
        self._is_started = False
        if os.access(self._node.root, os.W_OK):
            with self._node.edit() as state:
                state["clients"] = [client for client in state["clients"] if client != process.identity(os.getpid())]

    def c_SystemGetDriverVersion(self, text: Any, length: int) -> None:
        text.value = f"{self._state['driver']}.{self._state.get('release', 105)} (simulated)".encode()

    def c_DeviceGetCount(self, count: Any) -> None:
        count.value = len(self._counted())

    def c_DeviceGetHandleByIndex(self, index: int, handle: Any) -> None:
        counted = self._counted()
        require(index < len(counted), "INVALID_ARGUMENT")
        self._look_up(counted[index], handle)

    def c_DeviceGetHandleByPciBusId(self, address: bytes, handle: Any) -> None:
        cards = self._state["cards"]
        found = [number for number in nodes.listed(self._state) if cards[number]["address"].encode() == address]
        require(found and self._is_attached, "NOT_FOUND")
        self._look_up(found[0], handle)

    def _look_up(self, number: int, handle: Any) -> None:
        card = self._state["cards"][number]
        require(self._may_open(number), "NOT_FOUND")
        require(not card["lost"], "GPU_IS_LOST")
        self._give(handle, number, card["resets"])

    def c_DeviceGetPciInfo(self, device: Any, info: Any) -> None:
        card = self._card(device)
        address = f"0000{card['address'].upper()}".encode()
        _fill(info, busId=address, pciDeviceId=card["pci_id"], pciSubSystemId=0x134F10DE)

    def c_DeviceGetName(self, device: Any, text: Any, length: int) -> None:
        text.value = nodes.model_of(self._card(device)).name.encode()

    def c_DeviceGetUUID(self, device: Any, text: Any, length: int) -> None:
        text.value = self._find(device)[-1]["uuid"].encode()

    def c_DeviceGetMinorNumber(self, device: Any, minor: Any) -> None:
        minor.value = self._card(device)["minor"]

    def c_DeviceGetMemoryInfo(self, device: Any, info: Any) -> None:
        require(not self._card(device).get("unified_memory"), "NOT_SUPPORTED")
        info.total = nodes.model_of(self._card(device)).memory_mib << 20

    def c_DeviceGetArchitecture(self, device: Any, architecture: Any) -> None:
        architecture.value = _ARCHITECTURES[nodes.model_of(self._card(device)).architecture]

    def c_DeviceGetVirtualizationMode(self, device: Any, mode: Any) -> None:
        mode.value = int(self._state["passthrough"])

    def c_DeviceGetComputeRunningProcesses(self, device: Any, count: Any, array: Any) -> None:
        card, *parts = self._find(device)
        require(parts or not card["mode"] or self._is_privileged(), "NO_PERMISSION")
        ids = [part["id"] for part in parts]
        jobs = [job for job in nodes.jobs(card) if not ids or [job["instance"], job["compute"]] == ids]
        length, count.value = count.value, len(jobs)
        require(length >= len(jobs), "INSUFFICIENT_SIZE")
        for row, job in enumerate(jobs):
            instance, compute = (_NO_ID if job[key] is None else job[key] for key in ("instance", "compute"))
            pid = int(job["process"].partition(":")[0])
            _fill(array[row], pid=pid, gpuInstanceId=instance, computeInstanceId=compute)

    def c_DeviceGetGraphicsRunningProcesses(self, device: Any, count: Any, array: Any) -> None:
        self._find(device)
        count.value = 0

    c_DeviceGetMPSComputeRunningProcesses = c_DeviceGetGraphicsRunningProcesses

    def c_DeviceGetPersistenceMode(self, device: Any, mode: Any) -> None:
        mode.value = int(nodes.persistenced_runs(self._state))

    def c_DeviceGetMigMode(self, device: Any, current: Any, pending: Any) -> None:
        card = self._find(device, for_the_mode=True)[0]
        require(nodes.model_of(card).profiles and not card.get("display_mode"), "NOT_SUPPORTED")
        current.value, pending.value = card["mode"], card["pending"]

    def c_DeviceSetMigMode(self, device: Any, mode: int, activation: Any) -> None:
        card = self._find(device, for_the_mode=True)[0]
        is_ampere = nodes.model_of(card).architecture == "ampere"
        if is_ampere:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        with self._change("set-mode", device) as (state, _):
            changing = self._find(device, state, for_the_mode=True)[0]
            activation.value = STATUS[rules.set_mode(self._node, state, changing, bool(mode))]
            if is_ampere and changing["resets"] != card["resets"]:
                self._reset_by_us.add(self._key(device)[0])

    def c_DeviceGetGpuInstanceProfileInfo(self, device: Any, enum: int, info: Any) -> None:
        card = self._card(device)
        found = [profile for profile in nodes.model_of(card).profiles if profile.enum == enum]
        require(found and (card["mode"] or self._state["driver"] > 535), "NOT_SUPPORTED")
        profile = found[0]
        shown_id = self._shown_id(card, profile.id)
        self._asked.add((self._key(device), shown_id))
        _fill(info, id=shown_id, sliceCount=profile.slices, instanceCount=self._claimed(profile.max_count))
        _fill(
            info, memorySizeMB=0 if card.get("unified_memory") else profile.memory_mib, multiprocessorCount=profile.sm
        )
        engines = ("decoderCount", "encoderCount", "jpegCount", "ofaCount")
        _fill(info, **dict(zip(engines, profile.engines, strict=True)))

    def c_DeviceGetGpuInstanceProfileInfoV(self, device: Any, enum: int, info: Any) -> None:
        card = self._card(device)
        require(card["mode"], "NOT_SUPPORTED")
        self.c_DeviceGetGpuInstanceProfileInfo(device, enum, info)
        name = rules.profile_of(card, info.id).name
        if card.get("unified_memory"):
            name = re.sub(r"[0-9]+gb", "0gb", name)
        info.name = f"MIG {name}".encode()

    def c_DeviceGetGpuInstancePossiblePlacements(self, device: Any, profile_id: int, array: Any, count: Any) -> None:
        self._require_asked(device, profile_id)
        card = self._card(device)
        profile = next(each for each in nodes.model_of(card).profiles if self._shown_id(card, each.id) == profile_id)
        require(profile.name not in card.get("unplaced", ()), "NOT_SUPPORTED")
        self._placements(profile.starts, profile.size, array, count)

    def c_DeviceGetGpuInstances(self, device: Any, profile_id: int, array: Any, count: Any) -> None:
        card = self._card(device)
        require(card["mode"], "NOT_SUPPORTED")
        self._require_asked(device, profile_id)
        self._list(
            device, [instance for instance in card["instances"] if instance["profile"] == profile_id], array, count
        )

    def c_DeviceGetGpuInstanceById(self, device: Any, number: int, handle: Any) -> None:
        card = self._card(device)
        require(card["mode"], "NOT_SUPPORTED")
        require(any(instance["id"] == number for instance in card["instances"]), "NOT_FOUND")
        self._give(handle, *self._key(device), number)

    def c_DeviceCreateGpuInstanceWithPlacement(self, device: Any, profile_id: int, placement: Any, handle: Any) -> None:
        self._require_asked(device, profile_id)
        with self._change("create-gi", device) as (state, _):
            card = self._find(device, state)[0]
            made = rules.create_instance(self._node, card, profile_id, placement.start, placement.size)
        self._give(handle, *self._key(device), made["id"])

    def c_GpuInstanceGetInfo(self, instance: Any, info: Any) -> None:
        part = self._find(instance)[-1]
        _fill(info, id=part["id"], profileId=part["profile"])
        _fill(info.placement, start=part["start"], size=part["size"])

    def c_ComputeInstanceGetInfo(self, compute: Any, info: Any) -> None:
        part = self._enter(compute)[-1]
        _fill(info, id=part["id"], profileId=part["enum"])
        _fill(info.placement, start=part["start"], size=part["size"])

    def c_GpuInstanceDestroy(self, instance: Any) -> None:
        with self._change("destroy-gi", instance) as (state, _):
            rules.destroy_instance(self._node, *self._find(instance, state))
            self._forget(instance)

    def _compute_kind(self, instance: Any, enum: int) -> tuple[Any, int]:
        """With its SMs."""
        card, part = self._enter(instance)
        profile = rules.profile_of(card, part["profile"])
        found = [kind for kind in rules.compute_kinds(card, profile) if kind.enum == enum]
        require(found, "NOT_SUPPORTED")
        return found[0], rules.sms_of(card, profile, found[0])

    def c_GpuInstanceGetComputeInstanceProfileInfo(self, instance: Any, enum: int, engine: int, info: Any) -> None:
        kind, sms = self._compute_kind(instance, enum)
        self._asked.add((self._key(instance), None))
        _fill(info, id=enum, sliceCount=kind.slices, instanceCount=self._claimed(kind.max_count))
        info.multiprocessorCount = sms

    def c_GpuInstanceGetComputeInstancePossiblePlacements(self, instance: Any, enum: int, *result: Any) -> None:
        self._require_asked(instance)
        kind, _ = self._compute_kind(instance, enum)
        self._placements(kind.starts, kind.size, *result)

    def c_GpuInstanceGetComputeInstances(self, instance: Any, enum: int, array: Any, count: Any) -> None:
        self._require_asked(instance)
        computes = self._enter(instance)[-1]["computes"]
        self._list(instance, [compute for compute in computes if compute["enum"] == enum], array, count)

    def c_GpuInstanceGetComputeInstanceById(self, instance: Any, number: int, handle: Any) -> None:
        require(any(compute["id"] == number for compute in self._enter(instance)[-1]["computes"]), "NOT_FOUND")
        self._give(handle, *self._key(instance), number)

    def c_GpuInstanceCreateComputeInstanceWithPlacement(
        self, instance: Any, enum: int, placement: Any, handle: Any
    ) -> None:
        self._require_asked(instance)
        self._enter(instance)
        with self._change("create-ci", instance) as (state, _):
            card, parent = self._find(instance, state)
            start, size = (
                rules.pick_placement(state, card, parent, enum)
                if placement is None
                else (placement.start, placement.size)
            )
            made = rules.create_compute(self._node, card, parent, enum, start, size)
            if nodes.has_quirk(state, "fresh-uuids"):
                made["uuid"] = f"MIG-{uuid.uuid4()}"
        self._give(handle, *self._key(instance), made["id"])

    def c_GpuInstanceCreateComputeInstance(self, instance: Any, enum: int, handle: Any) -> None:
        self.c_GpuInstanceCreateComputeInstanceWithPlacement(instance, enum, None, handle)

    def c_ComputeInstanceDestroy(self, compute: Any) -> None:
        self._enter(compute)
        with self._change("destroy-ci", compute) as (state, _):
            rules.destroy_compute(self._node, *self._find(compute, state))
            self._forget(compute)

    def c_DeviceGetMaxMigDeviceCount(self, device: Any, count: Any) -> None:
        card = self._card(device)
        count.value = rules.profile_of(card, 0).slices if card["mode"] else 0

    def c_DeviceGetMigDeviceHandleByIndex(self, device: Any, slot: int, handle: Any) -> None:
        card, state, may_enter = self._card(device), self._state, self._node.may_enter
        ids = [(gi["id"], ci["id"]) for gi in card["instances"] for ci in gi["computes"]]
        ids = [(gi, ci) for gi, ci in ids if may_enter(state, card, gi) and may_enter(state, card, gi, ci)]
        if nodes.has_quirk(self._state, "empty-slot"):
            slot -= rules.profile_of(self._card(device), 0).slices - len(ids)
            require(0 <= slot < len(ids), "INVALID_ARGUMENT")
        require(slot < len(ids), "NOT_FOUND")
        self._give(handle, *self._key(device), *ids[slot])

    def c_DeviceGetGpuInstanceId(self, device: Any, number: Any) -> None:
        number.value = self._find(device)[1]["id"]

    def c_DeviceGetComputeInstanceId(self, device: Any, number: Any) -> None:
        number.value = self._find(device)[2]["id"]
