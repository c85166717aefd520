"""Reading GPUs through NVML, with the calls of NVIDIA's own programs and in their order.

Nothing is remembered from one reading to the next, and no handle answers for another. The library accepts the id of a
compute profile only from a session that has asked that very GPU instance for it, and may be as strict elsewhere.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from migd.core import catalogue
from migd.core.entries import pci_address
from migd.core.errors import DEAD_CARD, DriverError
from migd.core.model import Compute, ComputeProfile, Fault, Gpu, Instance, Process, Profile
from migd.core.profiles import derive_name, parse_name
from migd.gpu import nvml
from migd.gpu.nvml import NO_SUCH_NUMBER, NO_SUCH_PROFILE, UNAVAILABLE, Nvml, text

# Probed well past what pynvml knows, or a newer driver's instances would stay hidden.
_INSTANCE_ENUMS, _COMPUTE_ENUMS = range(32), range(12)
_NVL_ENUM = 8
_NO_ID = 0xFFFFFFFF
_AMPERE, _HOPPER = 7, 9  # architectures
_PASSTHROUGH, _VGPU_GUEST = 1, 2  # virtualization modes

_ABOUT_THE_DRIVER = ("LIBRARY_NOT_FOUND", "OPERATING_SYSTEM", "DRIVER_NOT_LOADED", "UNINITIALIZED")
# Of a look-up. The library was seen to give the first for a GPU that may not be opened, and its header has the second.
_BARRED = ("NOT_FOUND", "NO_PERMISSION")


class ComputeKind(NamedTuple):
    """A compute profile, as one GPU instance offers it."""

    enum: int
    id: int
    slices: int
    max_count: int
    sm: int


class _Closed(DriverError):
    """Even root is refused by one GPU instance, which says nothing of the other GPUs."""


def read_all(library: Nvml) -> list[Gpu]:
    """Every GPU in NVML's order. One that has a fault may have no address."""
    return [_read_by_index(library, index) for index in range(library.call("DeviceGetCount"))]


def read_again(library: Nvml, gpu: Gpu) -> Gpu:
    """Raises if it cannot be read in full."""
    gpu, error = _read(library, gpu, library.device(gpu.address))
    if error:
        raise DriverError(str(error), error.code)
    return gpu


def _read_by_index(library: Nvml, index: int) -> Gpu:
    try:
        device = library.call("DeviceGetHandleByIndex", index)
    except DriverError as error:
        if error.code in _ABOUT_THE_DRIVER:
            raise
        # Nothing can be tried without a handle. A card that has fallen off the bus may answer UNKNOWN here.
        return Gpu(index, "").failing(Fault.OUT_OF_REACH if error.code in _BARRED else Fault.LOST, str(error))
    try:
        pci = library.call("DeviceGetPciInfo", device)
    except DriverError as error:
        return _with_fault(Gpu(index, "", jobs_unknown=str(error)), error)
    address = pci_address(text(pci.busId)) or text(pci.busId)
    gpu, failure = _read(library, Gpu(index, address, pci_id=pci.pciDeviceId, subsystem=pci.pciSubSystemId), device)
    return _with_fault(gpu, failure) if failure else gpu


def _with_fault(gpu: Gpu, error: DriverError) -> Gpu:
    if error.code in _ABOUT_THE_DRIVER or (error.code == "NO_PERMISSION" and not isinstance(error, _Closed)):
        raise error
    return gpu.failing(Fault.LOST if error.code in DEAD_CARD else Fault.UNREADABLE, str(error))


def _read(library: Nvml, gpu: Gpu, device: Any) -> tuple[Gpu, DriverError | None]:
    """As much as can be read, and the first error. Whoever clears an unreadable GPU needs its mode and its jobs."""
    gpu = replace(gpu, instances=(), fault="", fault_kind=None)
    errors = []
    for part in (_identity, _mode, with_jobs):
        try:
            gpu = part(library, gpu, device)
        except DriverError as error:
            errors.append(error)
    if errors:
        return gpu, errors[0]
    try:
        return _contents(library, gpu, device), None
    except DriverError as error:
        return gpu, error


def _identity(library: Nvml, gpu: Gpu, device: Any) -> Gpu:
    model = catalogue.by_pci_id(gpu.pci_id)
    memory = library.call("DeviceGetMemoryInfo", device, skip=(*UNAVAILABLE, "NO_PERMISSION"))
    return replace(
        gpu,
        name=text(library.call("DeviceGetName", device)),
        uuid=text(library.call("DeviceGetUUID", device)),
        minor=library.call("DeviceGetMinorNumber", device, skip=UNAVAILABLE),
        memory_mib=memory.total >> 20 if memory else model.memory_mib if model else 0,
    )


def _mode(library: Nvml, gpu: Gpu, device: Any) -> Gpu:
    mode = library.call("DeviceGetMigMode", device, skip=UNAVAILABLE)
    virtualization = library.call("DeviceGetVirtualizationMode", device, skip=UNAVAILABLE)
    if mode is None:
        model = catalogue.by_pci_id(gpu.pci_id)
        # A vGPU guest has no MIG of its own either, whatever mode the host's card is in.
        return replace(gpu, display_mode=bool(model and model.workstation) and virtualization != _VGPU_GUEST)
    # A card that is too new for the library has the highest number.
    architecture = library.call("DeviceGetArchitecture", device, skip=UNAVAILABLE)
    return replace(
        gpu,
        mode=bool(mode[0]),
        pending=bool(mode[1]),
        needs_reset=architecture in (_AMPERE, None),
        aligned=architecture is not None and architecture >= _HOPPER,
        passthrough=virtualization == _PASSTHROUGH,
    )


def with_jobs(library: Nvml, gpu: Gpu, device: Any) -> Gpu:
    """NVIDIA's tools partition a GPU without these lists, so their failure does not make it unreadable."""
    try:
        return replace(gpu, processes=processes(library, device), jobs_unknown="")
    except DriverError as error:
        if error.code in (*DEAD_CARD, *_ABOUT_THE_DRIVER):
            raise
        return replace(gpu, processes=(), jobs_unknown=str(error))


def processes(library: Nvml, device: Any) -> tuple[Process, ...]:
    """On a GPU, or on one MIG device."""
    listed = [*_process_list(library, device, "Compute"), *_process_list(library, device, "Graphics")]
    try:
        # No other client asks for this one. It shows the jobs that stopping an MPS server's unit would end.
        listed += _process_list(library, device, "MPSCompute")
    except DriverError:
        if listed:  # else there is no server, and so no such job
            raise
    ids = [(item.pid, item.gpuInstanceId, item.computeInstanceId) for item in listed]
    return tuple(Process(pid, *(None if number == _NO_ID else number for number in pair)) for pid, *pair in ids)


def _process_list(library: Nvml, device: Any, kind: str) -> list[Any]:
    listed = library.call(f"DeviceGet{kind}RunningProcesses_v3", device, skip=UNAVAILABLE)
    if listed is None:
        listed = library.call(f"DeviceGet{kind}RunningProcesses_v2", device, skip=UNAVAILABLE)
    return list(listed or ())


def jobs_by_device(library: Nvml, address: str) -> dict[str, list[int]]:
    """The processes on each device of one GPU, by UUID. That is all that the driver tells without root."""
    device = library.device(address)
    mode = library.call("DeviceGetMigMode", device, skip=UNAVAILABLE)
    handles = _mig_devices(library, device) if mode and mode[0] else [device]
    return {
        text(library.call("DeviceGetUUID", handle)): [job.pid for job in processes(library, handle)]
        for handle in handles
    }


def _mig_devices(library: Nvml, device: Any) -> list[Any]:
    indexes = range(library.call("DeviceGetMaxMigDeviceCount", device))
    handles = [library.call("DeviceGetMigDeviceHandleByIndex", device, index, skip=NO_SUCH_NUMBER) for index in indexes]
    return [handle for handle in handles if handle is not None]


def _contents(library: Nvml, gpu: Gpu, device: Any) -> Gpu:
    if gpu.mode is None:
        return gpu
    if gpu.mode:
        return _with_instances(library, gpu, device)
    model = catalogue.by_pci_id(gpu.pci_id)
    live = _profiles_while_off(library, gpu, device)
    return replace(gpu, profiles=live or (model.profiles if model else ()), profiles_live=bool(live))


def _profiles_while_off(library: Nvml, gpu: Gpu, device: Any) -> tuple[Profile, ...]:
    """A layout must be known to fit before the mode is changed. Empty where the catalogue has to tell that."""
    if _is_a30(gpu):
        return ()  # it has been seen to give other ids than it takes once MIG is on
    found = []
    try:
        for enum, info in _profile_infos(library, device, version=1).items():
            if not (placements := _placements(library, device, info)):
                return ()
            found.append(_profile(gpu, enum, info, placements))
    except DriverError as error:
        if error.code in (*DEAD_CARD, *_ABOUT_THE_DRIVER, "NO_PERMISSION"):
            raise
        return ()  # NVIDIA's tools turn MIG on without having asked
    return _smallest_first(found)


def _with_instances(library: Nvml, gpu: Gpu, device: Any) -> Gpu:
    """The driver lists instances one profile at a time. The list of MIG devices would miss the empty ones."""
    # Only version 2 has the name, and only version 1 is in an old driver.
    infos = _profile_infos(library, device, version=2) or _profile_infos(library, device, version=1)
    profiles, instances = [], []
    for enum, info in infos.items():
        handles = library.array("DeviceGetGpuInstances", device, info.id, nvml.InstanceHandle)
        made = [(handle, library.call("GpuInstanceGetInfo", handle)) for handle in handles]
        # Where the driver refuses them, the catalogue has the placements. Failing that, what exists can stay.
        placements = _placements(library, device, info) or _known_placements(gpu, enum, info)
        placements = placements or [(where.placement.start, where.placement.size) for _, where in made]
        if not placements:
            continue
        profile = _profile(gpu, enum, info, placements)
        try:
            offers = [compute_kinds(library, handle) for handle, _ in made]
            if made:
                profile = profile._replace(computes=_divisions(library, gpu, profile, made[0][0], offers[0]))
            for (handle, where), kinds in zip(made, offers, strict=True):
                computes = _computes(library, profile, handle, kinds)
                instances.append(Instance(profile, where.placement.start, computes, where.id))
        except DriverError as error:
            raise (_Closed if error.code == "NO_PERMISSION" else DriverError)(str(error), error.code) from None
        profiles.append(profile)
    if not profiles:
        raise DriverError("MIG is on, but nvmlDeviceGetGpuInstanceProfileInfo gives no profile with a placement")
    named = _with_uuids(library, device, sorted(instances, key=lambda instance: instance.start))
    return replace(gpu, profiles=_smallest_first(profiles), profiles_live=True, instances=named)


def _profile_infos(library: Nvml, device: Any, version: int) -> dict[int, Any]:
    skip = (*NO_SUCH_PROFILE, "FUNCTION_NOT_FOUND")
    infos = {
        enum: library.call("DeviceGetGpuInstanceProfileInfo", device, enum, version=version, skip=skip)
        for enum in _INSTANCE_ENUMS
    }
    return {enum: info for enum, info in infos.items() if info is not None}


def _placements(library: Nvml, device: Any, info: Any) -> list[tuple[int, int]]:
    """Each start, with the size."""
    ask = "DeviceGetGpuInstancePossiblePlacements", device, info.id, nvml.InstancePlacement
    return [(each.start, each.size) for each in library.array(*ask, skip=(*NO_SUCH_PROFILE, "FUNCTION_NOT_FOUND"))]


def _known_placements(gpu: Gpu, enum: int, info: Any) -> list[tuple[int, int]]:
    known = _known_profile(gpu, enum)
    return [(start, known.size) for start in known.starts] if known and known.slices == info.sliceCount else []


def _known_profile(gpu: Gpu, enum: int) -> Profile | None:
    model = catalogue.by_pci_id(gpu.pci_id)
    return next((profile for profile in model.profiles if profile.enum == enum), None) if model else None


def _profile(gpu: Gpu, enum: int, info: Any, placements: list[tuple[int, int]]) -> Profile:
    known = _known_profile(gpu, enum)
    if given := parse_name(text(getattr(info, "name", ""))):
        name = str(given)
    elif known and abs(known.memory_mib - info.memorySizeMB) < 0.05 * info.memorySizeMB:
        name = known.name
    else:
        name = derive_name(enum, info.sliceCount, info.memorySizeMB, gpu.memory_mib or info.memorySizeMB)
    return Profile(
        name,
        enum,
        info.id,
        info.sliceCount,
        max(info.instanceCount, known.max_count) if known and _is_a30(gpu) else info.instanceCount,
        info.memorySizeMB,
        info.multiprocessorCount,
        (info.decoderCount, info.encoderCount, info.jpegCount, info.ofaCount),
        placements[0][1],
        tuple(sorted(start for start, _ in placements)),
        catalogue.compute_profiles(info.sliceCount, gpu.aligned),
    )


def _smallest_first(profiles: list[Profile]) -> tuple[Profile, ...]:
    return tuple(sorted(profiles, key=lambda profile: (profile.slices, profile.size, profile.enum)))


def compute_kinds(library: Nvml, instance: Any) -> list[ComputeKind]:
    """Each call that takes the id of a compute profile has to follow this one, on the same GPU instance."""
    kinds = []
    for enum in _COMPUTE_ENUMS:
        ask = "GpuInstanceGetComputeInstanceProfileInfo", instance, enum, 0
        if (info := library.call(*ask, version=1, skip=NO_SUCH_PROFILE)) is not None:
            kinds.append(ComputeKind(enum, info.id, info.sliceCount, info.instanceCount, info.multiprocessorCount))
    if not kinds:
        raise DriverError("nvmlGpuInstanceGetComputeInstanceProfileInfo gives no compute profile", "INVALID_ARGUMENT")
    return kinds


def best_first(kinds: list[ComputeKind], slices: int) -> list[ComputeKind]:
    """Those of one size: first the one that fits most often, then the one with most SMs.

    NVIDIA's tools take the lowest enum, which from Hopper on leaves some SMs of a 1g with double memory unused. The
    NVL variant shares its name with the plain 7c, and fails where that works.
    """
    alike = [kind for kind in kinds if kind.slices == slices]
    return sorted(alike, key=lambda kind: (kind.enum == _NVL_ENUM, -kind.max_count, -kind.sm, kind.enum))


def _divisions(
    library: Nvml, gpu: Gpu, profile: Profile, instance: Any, kinds: list[ComputeKind]
) -> tuple[ComputeProfile, ...]:
    """How the planner may divide this profile."""
    found = []
    for slices in sorted({kind.slices for kind in kinds}):
        kind = best_first(kinds, slices)[0]
        shape = catalogue.compute_profile(kind.enum, slices, profile.slices, gpu.aligned)
        shape = shape._replace(max_count=max(kind.max_count, shape.max_count) if _is_a30(gpu) else kind.max_count)
        if slices < profile.slices and (placements := _compute_placements(library, instance, kind)):
            shape = shape._replace(size=placements[0].size, starts=tuple(sorted(each.start for each in placements)))
        found.append(shape)
    return tuple(found)


def _compute_placements(library: Nvml, instance: Any, kind: ComputeKind) -> list[Any]:
    """No other client asks this. It lets a split that cannot fit be refused beforehand, as the catalogue's also do."""
    try:
        return library.array(
            "GpuInstanceGetComputeInstancePossiblePlacements", instance, kind.id, nvml.ComputePlacement
        )
    except DriverError:
        return []  # if the GPU itself is in trouble, the next call says so


def _computes(library: Nvml, profile: Profile, instance: Any, kinds: list[ComputeKind]) -> tuple[Compute, ...]:
    found = []
    for kind in kinds:
        for handle in library.array("GpuInstanceGetComputeInstances", instance, kind.id, nvml.ComputeHandle):
            info = library.call("ComputeInstanceGetInfo", handle)
            start = 0 if kind.slices == profile.slices else info.placement.start
            best = best_first(kinds, kind.slices)[0]
            found.append(Compute(kind.slices, start, kind.enum, info.id, sm=kind.sm, best_sm=best.sm))
    return tuple(sorted(found, key=lambda compute: compute.id or 0))


def _with_uuids(library: Nvml, device: Any, instances: list[Instance]) -> tuple[Instance, ...]:
    """There is one MIG device for each compute instance."""
    uuids = {}
    for handle in _mig_devices(library, device) if any(instance.computes for instance in instances) else ():
        ids = library.call("DeviceGetGpuInstanceId", handle), library.call("DeviceGetComputeInstanceId", handle)
        uuids[ids] = text(library.call("DeviceGetUUID", handle))
    return tuple(
        instance._replace(
            computes=tuple(c._replace(uuid=uuids.get((instance.id, c.id), "")) for c in instance.computes)
        )
        for instance in instances
    )


def _is_a30(gpu: Gpu) -> bool:
    """NVML is known to give wrong instance counts on it. With the larger count, the driver gets to decide."""
    return gpu.pci_id in catalogue.models()["a30"].pci_ids
