"""The one importer of pynvml. It runs in the driver's worker process."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_uint
from dataclasses import replace
from typing import Any, NamedTuple

import pynvml

from migd.core import catalogue
from migd.core.entries import pci_address
from migd.core.errors import DriverError, VersionMismatch
from migd.core.model import Compute, ComputeProfile, DriverCall, Gpu, Instance, Process, Profile, bits
from migd.core.planner import Step
from migd.core.profiles import derive_name, parse_name

# Refusals often clear within tenths of a second. UNKNOWN gets one more try only.
BACKOFF = (0.05, 0.1, 0.2, 0.4, 0.8, 1.5)
PASSING = ("IN_USE", "INSUFFICIENT_SIZE", "TIMEOUT", "NOT_READY")
FATAL = ("NO_PERMISSION", "LIBRARY_NOT_FOUND", "OPERATING_SYSTEM", "DRIVER_NOT_LOADED")

# Probed well past what pynvml knows, or a newer driver's instances would stay hidden.
_INSTANCE_ENUMS, _COMPUTE_ENUMS = range(32), range(12)
_ABSENT = ("NOT_SUPPORTED", "INVALID_ARGUMENT")
_UNAVAILABLE = ("NOT_SUPPORTED", "FUNCTION_NOT_FOUND")
_EMPTY_INDEX = ("NOT_FOUND", "INVALID_ARGUMENT")  # drivers differ
_NO_ROOM = ("INSUFFICIENT_RESOURCES", "IN_USE")  # the second is a clash of aligned compute instances
_MOST_PLACEMENTS, _NO_ID = 64, 0xFFFFFFFF
_AMPERE, _HOPPER = 7, 9  # architectures
_PASSTHROUGH, _VGPU_GUEST = 1, 2  # virtualization modes
_NO_GPUS, _NO_ATTACH = 1, 2  # the flags that let NVML start without any, and without opening any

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
_ROOT_REFUSED = (
    "the driver refused permission, although this process runs as root; the likely causes are a container that "
    "was not given the driver's MIG capabilities, or a missing CAP_SYS_ADMIN"
)


class _CardFacts(NamedTuple):
    """What a card says of itself that no change of its mode or its instances alters."""

    name: str
    uuid: str
    memory_mib: int
    architecture: int | None
    virtualization: int | None

    @property
    def aligned(self) -> bool:
        """Whether compute instances lie on aligned slots. A card too new for NVML has the highest number."""
        return self.architecture is not None and self.architecture >= _HOPPER


class _ComputeKind(NamedTuple):
    """A compute instance profile, with what only the driver's calls need."""

    profile: ComputeProfile
    id: int
    sm: int


class Nvml:
    """A session with the driver. `announce` hears the name of each call before it is made, `record` its answer."""

    def __init__(
        self,
        library: object | None,
        announce: Callable[[str], None],
        record: list[DriverCall] | None = None,
        attach: bool = True,
    ) -> None:
        self._backoff: tuple[float, ...] = BACKOFF
        self._announce, self._record = announce, record
        self._facts: dict[str, _CardFacts] = {}
        # Cards of one model answer alike, so each model is asked about once.
        self._profiles: dict[object, tuple[Profile, ...]] = {}
        self._kinds: dict[object, list[_ComputeKind]] = {}
        # Handles, by the GPU's address. They die with a reset and may be reused, so they last only until the next
        # reading of that GPU or the next change of any GPU's mode.
        self._devices: dict[str, Any] = {}
        self._instance_handles: dict[str, dict[tuple[int, int], Any]] = {}
        if library is not None:
            pynvml.nvmlLib = library
        self._call("InitWithFlags", _NO_GPUS if attach else _NO_GPUS | _NO_ATTACH)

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
        return self._read(gpu, self._look_up(gpu))

    def processes(self, addresses: list[str]) -> dict[str, tuple[Process, ...]]:
        """By address. A GPU that does not answer is left out."""
        found = {}
        for address in addresses:
            with suppress(DriverError):
                device = self._devices.get(address) or self._call("DeviceGetHandleByPciBusId", address)
                found[address] = self._processes(device)
        return found

    def is_persistent(self, gpu: Gpu) -> bool:
        return bool(self._call("DeviceGetPersistenceMode", self._look_up(gpu), skip=_UNAVAILABLE) != 0)

    def glance(self, address: str) -> dict[str, list[int]]:
        """The processes on each device of one GPU, by UUID. That is all that the driver tells without root."""
        device = self._call("DeviceGetHandleByPciBusId", address)
        handles = [device]
        if (mode := self._call("DeviceGetMigMode", device, skip=_UNAVAILABLE)) and mode[0]:
            slots = range(self._call("DeviceGetMaxMigDeviceCount", device))
            handles = [self._call("DeviceGetMigDeviceHandleByIndex", device, slot, skip=_EMPTY_INDEX) for slot in slots]
        return {
            _text(self._call("DeviceGetUUID", handle)): [job.pid for job in self._processes(handle)]
            for handle in handles
            if handle is not None
        }

    def set_mode(self, gpu: Gpu, enabled: bool) -> str:
        """Gives the activation status. Even SUCCESS proves nothing until the mode is read back."""
        self._devices.clear()
        self._instance_handles.clear()
        return _CODES.get(self._call("DeviceSetMigMode", self._look_up(gpu), int(enabled)), "UNKNOWN")

    def take(self, gpu: Gpu, steps: list[Step], is_patient: bool) -> tuple[int, DriverError | None]:
        """Gives how many were taken, and why the next was not."""
        self._backoff = BACKOFF if is_patient else ()
        try:
            return self._take_all(gpu, steps)
        finally:
            self._backoff = BACKOFF

    def _take_all(self, gpu: Gpu, steps: list[Step]) -> tuple[int, DriverError | None]:
        for done, step in enumerate(steps):
            try:
                self._take(gpu, step)
            except DriverError as error:
                return done, error
        return len(steps), None

    def _take(self, gpu: Gpu, step: Step) -> None:
        instance, compute = step.instance, step.compute
        device = self._devices.get(gpu.address) or self._look_up(gpu)
        handles = self._instance_handles.setdefault(gpu.address, {})
        if step.action == "create" and not compute:
            spot = pynvml.c_nvmlGpuInstancePlacement_t(instance.start, instance.profile.size)
            ask = "DeviceCreateGpuInstanceWithPlacement", device, instance.profile.id
            handles[instance.place] = self._call(*ask, byref(spot))
            return
        if instance.place not in handles:
            self._instances(gpu, device, instance.profile)
        if (parent := handles.get(instance.place)) is None:
            raise DriverError("the GPU instance is gone", "NOT_FOUND")
        if not compute:
            self._call("GpuInstanceDestroy", parent)
            del handles[instance.place]
        elif step.action == "destroy":
            self._call("ComputeInstanceDestroy", self._call("GpuInstanceGetComputeInstanceById", parent, compute.id))
        else:
            self._create_compute(gpu, instance.profile, parent, compute)

    def _create_compute(self, gpu: Gpu, profile: Profile, parent: Any, compute: Compute) -> None:
        """No other client of NVML asks for a placement here, so nothing may depend on that call."""
        kinds = self._compute_kinds(gpu, profile, parent)
        named = [kind for kind in kinds if kind.profile.enum == compute.enum]
        fitting = named or [kind for kind in _best(kinds) if kind.profile.slices == compute.slices]
        if not fitting:
            raise DriverError(f"the driver offers no {compute.slices}c compute instance here", "NOT_FOUND")
        kind = fitting[0]
        if kind.profile.slices == profile.slices:
            self._call("GpuInstanceCreateComputeInstance", parent, kind.id)
            return
        spot = pynvml.c_nvmlComputeInstancePlacement_t(compute.start, kind.profile.size)
        ask = "GpuInstanceCreateComputeInstanceWithPlacement", parent, kind.id
        if self._call(*ask, byref(spot), skip=(*_UNAVAILABLE, "INVALID_ARGUMENT")) is not None:
            return
        made = self._call("GpuInstanceCreateComputeInstance", parent, kind.id)
        if self._compute_start(made) != compute.start:
            self._call("ComputeInstanceDestroy", made)
            self._steer_compute(parent, kind, compute.start, filler=_best(kinds)[0])

    def _steer_compute(self, parent: Any, kind: _ComputeKind, start: int, filler: _ComputeKind) -> None:
        """Make the plain call create a compute instance at `start`, by leaving it no other room for a moment.

        The driver's own choice will not do: it may take the room that the next compute instance needs, and a
        rollback must bring back the old placements.
        """
        fillers = []
        for _ in filler.profile.starts:
            if (made := self._call("GpuInstanceCreateComputeInstance", parent, filler.id, skip=_NO_ROOM)) is None:
                break
            fillers.append((made, self._compute_start(made)))
        wanted = range(start, start + kind.profile.size)
        for made, at in fillers:
            if at in wanted:
                self._call("ComputeInstanceDestroy", made)
        # If a call fails here, the fillers show in the next reading, and are removed like any stray instance.
        self._call("GpuInstanceCreateComputeInstance", parent, kind.id)
        for made, at in fillers:
            if at not in wanted:
                self._call("ComputeInstanceDestroy", made)

    def _compute_start(self, compute: Any) -> int:
        return int(self._call("ComputeInstanceGetInfo", compute).placement.start)

    def _call(self, name: str, *args: Any, skip: tuple[str, ...] = (), **options: Any) -> Any:
        """One call, with retries. Gives None for the errors in `skip`."""
        for attempt, delay in enumerate((*self._backoff, None)):
            self._announce(name)
            began = time.monotonic()
            code, result = _invoke(name, *args, **options)
            if self._record is not None:
                self._record.append(DriverCall(name, code, time.monotonic() - began))
            if code == "SUCCESS" or code in skip:
                return result
            if delay is None or not (code in PASSING or (code == "UNKNOWN" and attempt == 0)):
                break
            time.sleep(delay)
        if code == "LIB_RM_VERSION_MISMATCH":
            raise VersionMismatch("the loaded NVIDIA driver and its library differ in version; a reboot is needed")
        raise DriverError(f"{_meaning(code)} ({code} from nvml{name})", code)

    def _look_up(self, gpu: Gpu) -> Any:
        return self._call("DeviceGetHandleByPciBusId", gpu.address)

    def _array(self, name: str, owner: Any, profile_id: int, kind: Any, room: int) -> list[Any]:
        array, count = (kind * max(room, 1))(), c_uint(max(room, 1))
        self._call(name, owner, profile_id, array, byref(count))
        return list(array[: count.value])

    def _card_facts(self, gpu: Gpu, device: Any) -> _CardFacts:
        if gpu.address not in self._facts:
            memory = self._call("DeviceGetMemoryInfo", device, skip=(*_UNAVAILABLE, "NO_PERMISSION"))
            model = catalogue.by_pci_id(gpu.pci_id)
            self._facts[gpu.address] = _CardFacts(
                _text(self._call("DeviceGetName", device)),
                _text(self._call("DeviceGetUUID", device)),
                memory.total >> 20 if memory else model.memory_mib if model else 0,
                self._call("DeviceGetArchitecture", device, skip=_UNAVAILABLE),
                self._call("DeviceGetVirtualizationMode", device, skip=_UNAVAILABLE),
            )
        return self._facts[gpu.address]

    def _read(self, gpu: Gpu, device: Any) -> Gpu:
        self._devices[gpu.address], self._instance_handles[gpu.address] = device, {}
        facts, model = self._card_facts(gpu, device), catalogue.by_pci_id(gpu.pci_id)
        mode = self._call("DeviceGetMigMode", device, skip=_UNAVAILABLE)
        gpu = replace(
            gpu,
            name=facts.name,
            uuid=facts.uuid,
            minor=self._call("DeviceGetMinorNumber", device, skip=_UNAVAILABLE),
            memory_mib=facts.memory_mib,
            processes=self._processes(device),
            instances=(),
        )
        if mode is None:
            # A vGPU guest has no MIG of its own either, whatever mode the host's card is in.
            return replace(gpu, display_mode=bool(model and model.workstation) and facts.virtualization != _VGPU_GUEST)
        gpu = replace(
            gpu,
            mode=bool(mode[0]),
            pending=bool(mode[1]),
            needs_reset=facts.architecture in (_AMPERE, None),
            passthrough=facts.virtualization == _PASSTHROUGH,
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
        known = {profile.enum: profile for profile in model.profiles} if model else {}
        aligned = self._card_facts(gpu, device).aligned
        # Only version 2 has the name, and only version 1 answers while MIG is off or on an old driver.
        infos = self._profile_infos(device, version=2) if gpu.mode else {}
        found = []
        for enum, info in (infos or self._profile_infos(device, version=1)).items():
            try:
                kind = pynvml.c_nvmlGpuInstancePlacement_t
                spots = self._array("DeviceGetGpuInstancePossiblePlacements", device, info.id, kind, _MOST_PLACEMENTS)
            except DriverError as error:
                if gpu.mode or error.code not in _ABSENT:
                    raise
                return ()
            if name := parse_name(_text(getattr(info, "name", ""))):
                text = str(name)
            elif enum in known and abs(known[enum].memory_mib - info.memorySizeMB) < 0.05 * info.memorySizeMB:
                text = known[enum].name
            else:
                text = derive_name(enum, info.sliceCount, info.memorySizeMB, gpu.memory_mib or info.memorySizeMB)
            if spots:
                profile = _profile(text, enum, info, spots, aligned)
                if _miscounts(gpu) and enum in known:
                    profile = profile._replace(max_count=max(profile.max_count, known[enum].max_count))
                found.append(profile)
        return tuple(sorted(found, key=lambda profile: (profile.slices, profile.size, profile.enum)))

    def _profile_infos(self, device: Any, version: int) -> dict[int, Any]:
        infos = {}
        for enum in _INSTANCE_ENUMS:
            ask = "DeviceGetGpuInstanceProfileInfo", device, enum
            if (info := self._call(*ask, version=version, skip=(*_ABSENT, "FUNCTION_NOT_FOUND"))) is not None:
                infos[enum] = info
        return infos

    def _instances(self, gpu: Gpu, device: Any, profile: Profile) -> list[tuple[Any, Any]]:
        room = max(profile.max_count, len(profile.starts))
        handles = self._array("DeviceGetGpuInstances", device, profile.id, pynvml.c_nvmlGpuInstance_t, room)
        found = [(handle, self._call("GpuInstanceGetInfo", handle)) for handle in handles]
        for handle, info in found:
            self._instance_handles[gpu.address][profile.enum, info.placement.start] = handle
        return found

    def _read_instances(self, gpu: Gpu, device: Any) -> Gpu:
        """The driver lists instances one profile at a time. The list of MIG devices would miss the empty ones."""
        profiles, instances = [], []
        taken = 0
        for profile in gpu.profiles:
            # Instances never overlap, so there is none of a profile whose every placement meets one already found.
            has_room = any(not bits(start, profile.size) & taken for start in profile.starts)
            for handle, info in self._instances(gpu, device, profile) if has_room else ():
                kinds = self._compute_kinds(gpu, profile, handle)
                profile = profile._replace(computes=tuple(kind.profile for kind in _best(kinds)))
                computes = self._computes(profile, handle, kinds)
                instances.append(Instance(profile, info.placement.start, computes, info.id))
                taken |= bits(info.placement.start, profile.size)
            profiles.append(profile)
        uuids = self._device_uuids(device, instances)
        named = [
            instance._replace(
                computes=tuple(c._replace(uuid=uuids.get((instance.id, c.id), "")) for c in instance.computes)
            )
            for instance in sorted(instances, key=lambda other: other.start)
        ]
        return replace(gpu, profiles=tuple(profiles), instances=tuple(named))

    def _computes(self, profile: Profile, instance: Any, kinds: list[_ComputeKind]) -> tuple[Compute, ...]:
        """The largest kind is asked for first: most instances hold one of those, and then nothing else."""
        found = []
        free = profile.slices
        for kind in sorted(kinds, key=lambda kind: -kind.profile.slices):
            if kind.profile.slices > free:
                continue
            ask = "GpuInstanceGetComputeInstances", instance, kind.id, pynvml.c_nvmlComputeInstance_t
            for handle in self._array(*ask, _MOST_PLACEMENTS):
                info = self._call("ComputeInstanceGetInfo", handle)
                start = 0 if kind.profile.slices == profile.slices else info.placement.start
                found.append(Compute(kind.profile.slices, start, kind.profile.enum, info.id))
                free -= kind.profile.slices
        return tuple(sorted(found, key=lambda compute: compute.id or 0))

    def _compute_kinds(self, gpu: Gpu, profile: Profile, instance: Any) -> list[_ComputeKind]:
        key = (_model_key(gpu), profile.enum)
        if key not in self._kinds:
            kinds = []
            for enum in _COMPUTE_ENUMS:
                ask = "GpuInstanceGetComputeInstanceProfileInfo", instance, enum, 0
                if (info := self._call(*ask, version=1, skip=_ABSENT)) is not None:
                    shape = self._compute_profile(gpu, profile, instance, enum, info)
                    kinds.append(_ComputeKind(shape, info.id, info.multiprocessorCount))
            if not kinds:
                raise DriverError(f"the driver lists no compute profiles for {profile.name}", "INVALID_ARGUMENT")
            self._kinds[key] = kinds
        return self._kinds[key]

    def _compute_profile(self, gpu: Gpu, profile: Profile, instance: Any, enum: int, info: Any) -> ComputeProfile:
        """With the driver's placements where it gives them, and else the catalogue's."""
        facts = self._facts.get(gpu.address) or self._card_facts(gpu, self._look_up(gpu))
        shape = catalogue.compute_profile(enum, info.sliceCount, profile.slices, facts.aligned)
        count = max(info.instanceCount, shape.max_count) if _miscounts(gpu) else info.instanceCount
        shape = shape._replace(max_count=count)
        if info.sliceCount == profile.slices:
            return shape  # it fills its GPU instance, so there is only one place for it
        try:
            ask = "GpuInstanceGetComputeInstancePossiblePlacements", instance, info.id
            spots = self._array(*ask, pynvml.c_nvmlComputeInstancePlacement_t, _MOST_PLACEMENTS)
        except DriverError:
            return shape  # if the GPU itself is in trouble, the next call says so
        if not spots:
            return shape
        return shape._replace(size=spots[0].size, starts=tuple(sorted(spot.start for spot in spots)))

    def _device_uuids(self, device: Any, instances: list[Instance]) -> dict[tuple[int | None, int | None], str]:
        """By the ids of the GPU instance and the compute instance. There is one MIG device for each of the latter."""
        compute_ids = {instance.id: [compute.id for compute in instance.computes] for instance in instances}
        expected = {(instance, compute) for instance, computes in compute_ids.items() for compute in computes}
        uuids: dict[tuple[int | None, int | None], str] = {}
        for index in range(self._call("DeviceGetMaxMigDeviceCount", device) if expected else 0):
            if (mig := self._call("DeviceGetMigDeviceHandleByIndex", device, index, skip=_EMPTY_INDEX)) is None:
                continue
            instance = self._call("DeviceGetGpuInstanceId", mig)
            computes = compute_ids.get(instance, [])
            compute = computes[0] if len(computes) == 1 else self._call("DeviceGetComputeInstanceId", mig)
            uuids[instance, compute] = _text(self._call("DeviceGetUUID", mig))
            if expected <= uuids.keys():
                break
        return uuids

    def _processes(self, device: Any) -> tuple[Process, ...]:
        found = []
        for kind in ("Compute", "Graphics", "MPSCompute"):
            listed = self._call(f"DeviceGet{kind}RunningProcesses_v3", device, skip=_UNAVAILABLE)
            if listed is None:
                listed = self._call(f"DeviceGet{kind}RunningProcesses_v2", device, skip=_UNAVAILABLE)
            for item in listed or ():
                instance, compute = (None if n == _NO_ID else n for n in (item.gpuInstanceId, item.computeInstanceId))
                found.append(Process(item.pid, instance, compute))
        return tuple(found)


def _invoke(name: str, *args: Any, **options: Any) -> tuple[str, Any]:
    """NVML's name for the answer, and the result if there is one."""
    if not (function := getattr(pynvml, f"nvml{name}", None)):
        return "FUNCTION_NOT_FOUND", None
    try:
        return "SUCCESS", function(*args, **options)
    except pynvml.NVMLError as error:
        return _CODES.get(error.value, f"error {error.value}"), None


def _meaning(code: str) -> str:
    if code == "NO_PERMISSION" and os.geteuid() == 0:
        return _ROOT_REFUSED
    return _MEANINGS.get(code, "the driver failed")


def _miscounts(gpu: Gpu) -> bool:
    """NVML is known to give wrong instance counts on the A30. With the larger count, the driver gets to decide."""
    return gpu.pci_id in catalogue.models()["a30"].pci_ids


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _model_key(gpu: Gpu) -> tuple[int, int, int]:
    return gpu.pci_id, gpu.subsystem, gpu.memory_mib


def _profile(name: str, enum: int, info: Any, spots: list[Any], aligned: bool) -> Profile:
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
        tuple(sorted(spot.start for spot in spots)),
        catalogue.compute_profiles(info.sliceCount, aligned),
    )


def _best(kinds: list[_ComputeKind]) -> list[_ComputeKind]:
    """One kind for each size: the one that fits most often, then the one with most SMs.

    Enum 8, the NVL variant, shares its name with the plain 7c and fails where that works.
    """
    ranked = sorted(kinds, key=lambda k: (k.profile.enum != 8, k.profile.max_count, k.sm, -k.profile.enum))
    return sorted({kind.profile.slices: kind for kind in ranked}.values(), key=lambda kind: kind.profile.slices)
