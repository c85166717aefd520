"""The orders that the worker takes. A session lasts from the library's start to its shutdown."""

from dataclasses import replace

from migd.core.errors import DriverError
from migd.core.model import Gpu
from migd.core.planner import Step
from migd.gpu import nvml, reader
from migd.gpu.builder import Builder
from migd.gpu.nvml import Nvml


class Session:
    def __init__(self, library: Nvml) -> None:
        self._library = library

    def close(self) -> None:
        self._library.call("Shutdown")

    def driver_version(self) -> str:
        return nvml.text(self._library.call("SystemGetDriverVersion"))

    def observe(self) -> list[Gpu]:
        return reader.read_all(self._library)

    def refresh(self, gpu: Gpu) -> Gpu:
        return reader.read_again(self._library, gpu)

    def refresh_jobs(self, gpus: list[Gpu]) -> list[Gpu]:
        return [*map(self._with_jobs, gpus)]

    def _with_jobs(self, gpu: Gpu) -> Gpu:
        try:
            return reader.with_jobs(self._library, gpu, self._library.device(gpu.address))
        except DriverError as error:
            return replace(gpu, jobs_unknown=str(error))

    def jobs_by_device(self, address: str) -> dict[str, list[int]]:
        return reader.jobs_by_device(self._library, address)

    def is_persistent(self, gpu: Gpu) -> bool:
        device = self._library.device(gpu.address)
        return bool(self._library.call("DeviceGetPersistenceMode", device, skip=nvml.UNAVAILABLE) != 0)

    def set_mode(self, gpu: Gpu, enabled: bool) -> str:
        """Gives the activation status. Even SUCCESS proves nothing until the mode is read back."""
        device = self._library.device(gpu.address)
        return nvml.status_name(self._library.change("DeviceSetMigMode", device, int(enabled)))

    def mode(self, gpu: Gpu) -> tuple[bool, bool]:
        """The present one and the pending one."""
        present, pending = self._library.call("DeviceGetMigMode", self._library.device(gpu.address))
        return bool(present), bool(pending)

    def take(self, gpu: Gpu, steps: list[Step], exact: bool, waits_if_in_use: bool) -> tuple[int, DriverError | None]:
        """Gives how many were taken, and why the next was not."""
        taken, self._library.waits_if_in_use = 0, waits_if_in_use
        try:
            builder = Builder(self._library, gpu.address, exact)
            for step in steps:
                builder.take(step)
                taken += 1
        except DriverError as error:
            return taken, error
        finally:
            self._library.waits_if_in_use = True
        return taken, None

    def clear(self, gpu: Gpu) -> None:
        Builder(self._library, gpu.address, exact=False).clear()
