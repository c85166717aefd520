"""The one importer of pynvml. It runs in the driver's worker process."""

import time
from collections.abc import Callable
from ctypes import byref, c_uint
from dataclasses import replace
from typing import Any, NamedTuple

import pynvml

from migd.core import catalogue, names
from migd.core.entries import pci_address
from migd.core.errors import DriverError, RebootNeeded
from migd.core.model import Compute, ComputeProfile, Gpu, Instance, Process, Profile
from migd.core.planner import Step

# Refusals often clear within tenths of a second. UNKNOWN gets one more try only.
BACKOFF = (0.05, 0.1, 0.2, 0.4, 0.8, 1.5)
PASSING = ("IN_USE", "INSUFFICIENT_SIZE", "TIMEOUT", "NOT_READY")
FATAL = ("NO_PERMISSION", "LIBRARY_NOT_FOUND", "OPERATING_SYSTEM", "DRIVER_NOT_LOADED")

# Probed well past what pynvml knows, or a newer driver's instances would stay hidden.
_INSTANCE_ENUMS, _COMPUTE_ENUMS = range(32), range(12)
_ABSENT = ("NOT_SUPPORTED", "INVALID_ARGUMENT")
_MOST_PLACEMENTS, _NO_ID, _AMPERE, _PASSTHROUGH, _NO_GPUS = 64, 0xFFFFFFFF, 7, 1, 1

_CODES: dict[int, str] = {value: name[11:] for name, value in vars(pynvml).items() if name.startswith("NVML_ERROR_")}
_CODES |= {0: "SUCCESS", 27: "NOT_READY"}
_MEANINGS = {
    "DRIVER_NOT_LOADED": "the NVIDIA driver is not loaded",
    "LIBRARY_NOT_FOUND": "the NVIDIA driver's library, libnvidia-ml.so.1, is not installed",
    "NO_PERMISSION": "the driver refused permission; root is needed",
    "OPERATING_SYSTEM": "the operating system blocks access to the GPU",
    "GPU_IS_LOST": "the GPU has fallen off the bus",
    "IN_USE": "in use by another client",
    "INSUFFICIENT_RESOURCES": "the driver has no room for it",
    "RESET_REQUIRED": "the GPU needs a reset or a reboot",
}


class _Kind(NamedTuple):
    """A compute instance profile, with what only the driver's calls need."""

    profile: ComputeProfile
    id: int
    sm: int


class Nvml:
    """A session with the driver. `announce` hears the name of each call before it is made."""

    def __init__(self, library: object | None, announce: Callable[[str], None]) -> None:
        self._announce = announce
        # Cards of one model answer alike, so each is asked about once.
        self._profiles: dict[object, tuple[Profile, ...]] = {}
        self._kinds: dict[object, list[_Kind]] = {}
        # Handles die with a reset and may be reused, so these last only until the next reading.
        self._instance_handles: dict[object, Any] = {}
        if library is not None:
            pynvml.nvmlLib = library
        self._call("InitWithFlags", _NO_GPUS)

    def close(self) -> None:
        self._call("Shutdown")

    def driver_version(self) -> str:
        return _text(self._call("SystemGetDriverVersion"))

    def observe(self) -> list[Gpu]:
        """Every GPU in NVML's order. One that cannot be reached is marked lost, and may have no address."""
        gpus = []
        for index in range(self._call("DeviceGetCount")):
            gpu = Gpu(index, "")
            try:
                handle = self._call("DeviceGetHandleByIndex", index)
                pci = self._call("DeviceGetPciInfo", handle)
                address = pci_address(_text(pci.busId)) or _text(pci.busId)
                gpu = Gpu(index, address, pci_id=pci.pciDeviceId, subsystem=pci.pciSubSystemId)
                gpu = self._read(gpu, handle)
            except DriverError as error:
                if error.code in FATAL:
                    raise
                gpu = replace(gpu, lost=str(error))
            gpus.append(gpu)
        return gpus

    def refresh(self, gpu: Gpu) -> Gpu:
        return self._read(gpu, self._handle(gpu))

    def processes(self, gpu: Gpu) -> tuple[Process, ...]:
        return self._processes(self._handle(gpu))

    def set_mode(self, gpu: Gpu, enabled: bool) -> str:
        """Gives the activation status. Even SUCCESS proves nothing until the mode is read back."""
        return _CODES.get(self._call("DeviceSetMigMode", self._handle(gpu), int(enabled)), "UNKNOWN")

    def take(self, gpu: Gpu, step: Step) -> None:
        instance, compute = step.instance, step.compute
        if step.action == "create" and not compute:
            spot = pynvml.c_nvmlGpuInstancePlacement_t(instance.start, instance.profile.size)
            made = self._call(
                "DeviceCreateGpuInstanceWithPlacement", self._handle(gpu), instance.profile.id, byref(spot)
            )
            self._instance_handles[gpu.address, instance.place] = made
            return
        if (gpu.address, instance.place) not in self._instance_handles:
            self._instances(gpu, self._handle(gpu), instance.profile)
        if (parent := self._instance_handles.get((gpu.address, instance.place))) is None:
            raise DriverError("the GPU instance is gone", "NOT_FOUND")
        if not compute:
            self._call("GpuInstanceDestroy", parent)
        elif step.action == "destroy":
            self._call("ComputeInstanceDestroy", self._call("GpuInstanceGetComputeInstanceById", parent, compute.id))
        else:
            kinds = self._compute_kinds(gpu, instance.profile, parent)
            named = [each for each in kinds if each.profile.enum == compute.enum]
            fitting = named or [each for each in _best(kinds) if each.profile.slices == compute.slices]
            if not fitting:
                raise DriverError(f"the driver offers no {compute.slices}c compute instance here", "NOT_FOUND")
            spot = pynvml.c_nvmlComputeInstancePlacement_t(compute.start, fitting[0].profile.size)
            self._call("GpuInstanceCreateComputeInstanceWithPlacement", parent, fitting[0].id, byref(spot))

    def _call(self, name: str, *args: Any, skip: tuple[str, ...] = (), **options: Any) -> Any:
        """One call, with retries. Gives None for the errors in `skip`."""
        for attempt, delay in enumerate((*BACKOFF, None)):
            self._announce(name)
            try:
                if function := getattr(pynvml, f"nvml{name}", None):
                    return function(*args, **options)
                code = "FUNCTION_NOT_FOUND"
            except pynvml.NVMLError as error:
                code = _CODES.get(error.value, f"error {error.value}")
            if code in skip:
                return None
            if delay is None or not (code in PASSING or (code == "UNKNOWN" and attempt == 0)):
                break
            time.sleep(delay)
        if code == "LIB_RM_VERSION_MISMATCH":
            raise RebootNeeded("the loaded NVIDIA driver and its library differ in version; a reboot is needed")
        raise DriverError(f"{_MEANINGS.get(code, 'the driver failed')} ({code} from nvml{name})", code)

    def _handle(self, gpu: Gpu) -> Any:
        return self._call("DeviceGetHandleByPciBusId", gpu.address)

    def _array(self, name: str, owner: Any, profile_id: int, kind: Any, room: int) -> list[Any]:
        array, count = (kind * max(room, 1))(), c_uint(max(room, 1))
        self._call(name, owner, profile_id, array, byref(count))
        return list(array[: count.value])

    def _read(self, gpu: Gpu, device: Any) -> Gpu:
        self._instance_handles.clear()
        optional = ("NOT_SUPPORTED", "FUNCTION_NOT_FOUND")
        memory = self._call("DeviceGetMemoryInfo", device, skip=(*optional, "NO_PERMISSION"))
        mode = self._call("DeviceGetMigMode", device, skip=optional)
        model = catalogue.by_pci_id(gpu.pci_id)
        gpu = replace(
            gpu,
            name=_text(self._call("DeviceGetName", device)),
            uuid=_text(self._call("DeviceGetUUID", device)),
            minor=self._call("DeviceGetMinorNumber", device, skip=optional),
            memory_mib=memory.total >> 20 if memory else model.memory_mib if model else 0,
            processes=self._processes(device),
            instances=(),
        )
        if mode is None:
            return gpu
        architecture = self._call("DeviceGetArchitecture", device, skip=optional)
        gpu = replace(
            gpu,
            mode=bool(mode[0]),
            pending=bool(mode[1]),
            needs_reset=architecture in (_AMPERE, None),
            passthrough=self._call("DeviceGetVirtualizationMode", device, skip=optional) == _PASSTHROUGH,
        )
        key = (_model_key(gpu), gpu.mode)
        if key not in self._profiles:
            self._profiles[key] = self._read_profiles(gpu, device)
        live = self._profiles[key]
        if gpu.mode and not live:
            raise DriverError("MIG is on, but the driver lists no profiles")
        gpu = replace(gpu, profiles=live or (model.profiles if model else ()), profiles_live=bool(live))
        return self._read_instances(gpu, device) if gpu.mode else gpu

    def _read_profiles(self, gpu: Gpu, device: Any) -> tuple[Profile, ...]:
        """Empty where the driver hides them while MIG is off."""
        model = catalogue.by_pci_id(gpu.pci_id)
        known = {each.enum: each for each in model.profiles} if model else {}
        found = []
        for enum in _INSTANCE_ENUMS:
            # Only version 2 has the name, and only version 1 answers while MIG is off.
            ask, skip = ("DeviceGetGpuInstanceProfileInfo", device, enum), (*_ABSENT, "FUNCTION_NOT_FOUND")
            info = self._call(*ask, version=2, skip=skip) if gpu.mode else None
            if (info := info or self._call(*ask, version=1, skip=skip)) is None:
                continue
            try:
                kind = pynvml.c_nvmlGpuInstancePlacement_t
                spots = self._array("DeviceGetGpuInstancePossiblePlacements", device, info.id, kind, _MOST_PLACEMENTS)
            except DriverError as error:
                if gpu.mode or error.code not in _ABSENT:
                    raise
                return ()
            if name := names.parse(_text(getattr(info, "name", ""))):
                text = str(name)
            elif enum in known and abs(known[enum].memory_mib - info.memorySizeMB) < 0.05 * info.memorySizeMB:
                text = known[enum].name
            else:
                text = names.derive(enum, info.sliceCount, info.memorySizeMB, gpu.memory_mib or info.memorySizeMB)
            if spots:
                found.append(_profile(text, enum, info, spots))
        return tuple(sorted(found, key=lambda each: (each.slices, each.size, each.enum)))

    def _instances(self, gpu: Gpu, device: Any, profile: Profile) -> list[tuple[Any, Any]]:
        room = max(profile.max_count, len(profile.starts))
        handles = self._array("DeviceGetGpuInstances", device, profile.id, pynvml.c_nvmlGpuInstance_t, room)
        found = [(handle, self._call("GpuInstanceGetInfo", handle)) for handle in handles]
        self._instance_handles |= {(gpu.address, (profile.enum, info.placement.start)): each for each, info in found}
        return found

    def _read_instances(self, gpu: Gpu, device: Any) -> Gpu:
        uuids = self._device_uuids(device)
        profiles, instances = [], []
        for profile in gpu.profiles:
            for handle, info in self._instances(gpu, device, profile):
                kinds = self._compute_kinds(gpu, profile, handle)
                profile = profile._replace(computes=tuple(each.profile for each in _best(kinds)))
                computes = [
                    Compute(kind.profile.slices, each.placement.start, kind.profile.enum, each.id, uuid)
                    for kind in kinds
                    for each in self._computes(handle, kind)
                    for uuid in [uuids.get((info.id, each.id), "")]
                ]
                computes.sort(key=lambda each: each.id or 0)
                instances.append(Instance(profile, info.placement.start, tuple(computes), info.id))
            profiles.append(profile)
        instances.sort(key=lambda each: each.start)
        return replace(gpu, profiles=tuple(profiles), instances=tuple(instances))

    def _computes(self, instance: Any, kind: _Kind) -> list[Any]:
        ask = "GpuInstanceGetComputeInstances", instance, kind.id, pynvml.c_nvmlComputeInstance_t
        return [self._call("ComputeInstanceGetInfo", each) for each in self._array(*ask, kind.profile.max_count)]

    def _compute_kinds(self, gpu: Gpu, profile: Profile, instance: Any) -> list[_Kind]:
        key = (_model_key(gpu), profile.enum)
        if key not in self._kinds:
            kinds = []
            for enum in _COMPUTE_ENUMS:
                ask = "GpuInstanceGetComputeInstanceProfileInfo", instance, enum, 0
                if (info := self._call(*ask, version=1, skip=_ABSENT)) is None:
                    continue
                name, kind = "GpuInstanceGetComputeInstancePossiblePlacements", pynvml.c_nvmlComputeInstancePlacement_t
                if spots := self._array(name, instance, info.id, kind, _MOST_PLACEMENTS):
                    starts = tuple(sorted(each.start for each in spots))
                    shape = ComputeProfile(enum, info.sliceCount, info.instanceCount, spots[0].size, starts)
                    kinds.append(_Kind(shape, info.id, info.multiprocessorCount))
            if not kinds:
                raise DriverError(f"the driver lists no compute profiles for {profile.name}", "INVALID_ARGUMENT")
            self._kinds[key] = kinds
        return self._kinds[key]

    def _device_uuids(self, device: Any) -> dict[tuple[int, int], str]:
        uuids = {}
        for slot in range(self._call("DeviceGetMaxMigDeviceCount", device)):
            if (mig := self._call("DeviceGetMigDeviceHandleByIndex", device, slot, skip=("NOT_FOUND",))) is not None:
                ids = self._call("DeviceGetGpuInstanceId", mig), self._call("DeviceGetComputeInstanceId", mig)
                uuids[ids] = _text(self._call("DeviceGetUUID", mig))
        return uuids

    def _processes(self, device: Any) -> tuple[Process, ...]:
        found = []
        skip = ("NOT_SUPPORTED", "FUNCTION_NOT_FOUND")
        for kind in ("Compute", "Graphics", "MPSCompute"):
            listed = self._call(f"DeviceGet{kind}RunningProcesses_v3", device, skip=skip)
            if listed is None:
                listed = self._call(f"DeviceGet{kind}RunningProcesses_v2", device, skip=skip)
            for each in listed or ():
                instance, compute = (None if n == _NO_ID else n for n in (each.gpuInstanceId, each.computeInstanceId))
                found.append(Process(each.pid, instance, compute))
        return tuple(found)


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _model_key(gpu: Gpu) -> tuple[int, int, int]:
    return gpu.pci_id, gpu.subsystem, gpu.memory_mib


def _profile(name: str, enum: int, info: Any, spots: list[Any]) -> Profile:
    return Profile(
        name,
        enum,
        info.id,
        info.sliceCount,
        info.instanceCount,
        info.memorySizeMB,
        info.multiprocessorCount,
        (info.decoderCount, info.encoderCount, info.jpegCount, info.ofaCount),
        spots[0].size,
        tuple(sorted(each.start for each in spots)),
        catalogue.compute_profiles(info.sliceCount),
    )


def _best(kinds: list[_Kind]) -> list[_Kind]:
    """One kind for each size: the one that fits most often, then the one with most SMs.

    Enum 8, the NVL variant, shares its name with the plain 7c and fails where that works.
    """
    ranked = sorted(kinds, key=lambda k: (k.profile.enum != 8, k.profile.max_count, k.sm, -k.profile.enum))
    return sorted({each.profile.slices: each for each in ranked}.values())
