"""Making and destroying the instances of one GPU through NVML."""

from ctypes import byref
from typing import Any

from migd.core.errors import DriverError
from migd.core.model import Compute, Instance
from migd.core.planner import Step
from migd.gpu import nvml, reader
from migd.gpu.nvml import NO_SUCH_NUMBER, NO_SUCH_PROFILE, Nvml
from migd.gpu.reader import ComputeKind

_NO_ROOM = ("INSUFFICIENT_RESOURCES", "IN_USE")  # the second is a clash of aligned compute instances
_INSTANCE_IDS, _COMPUTE_IDS = range(15), range(8)  # as in the kernel's table of capabilities


class Builder:
    """For one list of steps. Unless it is `exact`, a compute instance stays wherever the driver puts it."""

    def __init__(self, library: Nvml, address: str, exact: bool) -> None:
        self._library, self._exact = library, exact
        self._device = library.device(address)
        self._handles: dict[tuple[int, int], Any] = {}  # of GPU instances, by their place

    def take(self, step: Step) -> None:
        library, instance, compute = self._library, step.instance, step.compute
        if step.action == "create" and compute:
            self._create_compute(self._handle(instance), instance, compute)
        elif step.action == "create":
            placement = nvml.InstancePlacement(instance.start, instance.profile.size)
            ask = "DeviceCreateGpuInstanceWithPlacement", self._device, self._profile_id(instance), byref(placement)
            self._handles[instance.place] = library.change(*ask)
        elif compute:
            handle = library.call("GpuInstanceGetComputeInstanceById", self._handle(instance), compute.id)
            library.change("ComputeInstanceDestroy", handle)
        else:
            library.change("GpuInstanceDestroy", self._handle(instance))
            del self._handles[instance.place]

    def clear(self) -> None:
        """Destroy every instance of a GPU that cannot be read. Going by ids needs none of the calls of a reading."""
        library = self._library
        for instance_id in _INSTANCE_IDS:
            absent = (*NO_SUCH_NUMBER, "NOT_SUPPORTED")  # the last means that MIG is off
            if (instance := library.call("DeviceGetGpuInstanceById", self._device, instance_id, skip=absent)) is None:
                continue
            for compute_id in _COMPUTE_IDS:
                compute = library.call("GpuInstanceGetComputeInstanceById", instance, compute_id, skip=NO_SUCH_NUMBER)
                if compute is not None:
                    library.change("ComputeInstanceDestroy", compute)
            library.change("GpuInstanceDestroy", instance)

    def _profile_id(self, instance: Instance) -> int:
        """From this very GPU, as it is now. The plan's may be the catalogue's, or from before a change of mode."""
        ask = "DeviceGetGpuInstanceProfileInfo", self._device, instance.profile.enum
        return int(self._library.call(*ask, version=1).id)

    def _handle(self, instance: Instance) -> Any:
        if instance.place not in self._handles:
            ask = "DeviceGetGpuInstances", self._device, self._profile_id(instance), nvml.InstanceHandle
            for handle in self._library.array(*ask):
                start = self._library.call("GpuInstanceGetInfo", handle).placement.start
                self._handles[instance.profile.enum, start] = handle
        if instance.place not in self._handles:
            raise DriverError("the GPU instance is gone", "NOT_FOUND")
        return self._handles[instance.place]

    def _create_compute(self, parent: Any, instance: Instance, compute: Compute) -> None:
        kinds = reader.compute_kinds(self._library, parent)
        fitting = [kind for kind in kinds if kind.enum == compute.enum] or reader.best_first(kinds, compute.slices)
        if not fitting:
            raise DriverError(f"the driver offers no {compute.slices}c compute instance here", "NOT_FOUND")
        if compute.slices == instance.profile.slices:
            self._fill(parent, fitting)
        elif self._exact:
            smallest = reader.best_first(kinds, min(kind.slices for kind in kinds))[0]
            self._create_at(parent, fitting[0], compute.start, smallest)
        elif self._create(parent, fitting[0], skip=_NO_ROOM) is None:
            raise DriverError("the driver's own placements leave no room for it", "INSUFFICIENT_RESOURCES")

    def _fill(self, parent: Any, kinds: list[ComputeKind]) -> None:
        """If the kind with most SMs is refused, the one that NVIDIA's tools take will do."""
        best, usual = kinds[0], min(kinds, key=lambda kind: kind.enum)
        refusals = () if best == usual else (*NO_SUCH_PROFILE, "INSUFFICIENT_RESOURCES")
        if self._create(parent, best, skip=refusals) is None:
            self._create(parent, usual)

    def _create_at(self, parent: Any, kind: ComputeKind, start: int, filler: ComputeKind) -> None:
        """For a rollback, a restore or a boot, since UUIDs follow placements, and for a split that is tight.

        No other client asks for a placement here, so the plain call comes first. It mostly picks what it did before.
        """
        made = self._create(parent, kind)
        placement = self._placement(made)
        if placement.start == start:
            return
        self._library.change("ComputeInstanceDestroy", made)
        wanted = nvml.ComputePlacement(start, placement.size)
        ask = "GpuInstanceCreateComputeInstanceWithPlacement", parent, kind.id, byref(wanted)
        if self._library.change(*ask, skip=(*NO_SUCH_PROFILE, "FUNCTION_NOT_FOUND")) is None:
            self._steer(parent, kind, range(start, start + placement.size), filler)

    def _steer(self, parent: Any, kind: ComputeKind, slots: range, filler: ComputeKind) -> None:
        """Make the plain call take these slots, by leaving it no other room for a moment."""
        fillers = []
        for _ in _COMPUTE_IDS:
            if (made := self._create(parent, filler, skip=_NO_ROOM)) is None:
                break
            fillers.append((made, self._placement(made).start))
        for made, start in fillers:
            if start in slots:
                self._library.change("ComputeInstanceDestroy", made)
        # If a call fails here, the fillers show in the next reading, and are removed like any stray instance.
        self._create(parent, kind)
        for made, start in fillers:
            if start not in slots:
                self._library.change("ComputeInstanceDestroy", made)

    def _create(self, parent: Any, kind: ComputeKind, skip: tuple[str, ...] = ()) -> Any:
        return self._library.change("GpuInstanceCreateComputeInstance", parent, kind.id, skip=skip)

    def _placement(self, compute: Any) -> Any:
        return self._library.call("ComputeInstanceGetInfo", compute).placement
