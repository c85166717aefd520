"""The NVIDIA driver as the flow sees it: observe, set a mode, take a step, reset, let go."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from migd.core import catalogue
from migd.core.errors import DriverError, DriverHung, MigdError
from migd.core.model import Gpu
from migd.core.planner import Step
from migd.edges import log, sysfs
from migd.edges.host import Host
from migd.edges.worker import Worker

RESET_BACKOFF = (0.5, 1.5)  # a client that has just been stopped may take a moment to detach
_SMI_UNSUPPORTED, _NOT_INSTALLED = 3, 127


class Driver:
    """Attaches at the first call, and stays attached until `release`."""

    def __init__(self, host: Host, timeout: float) -> None:
        self._host, self._timeout = host, timeout
        self._worker: Worker | None = None
        self._working = False
        self.hung: DriverHung | None = None

    def observe(self) -> tuple[Gpu, ...]:
        """Every GPU, numbered in PCI order. One that is lost keeps its number."""
        listed: list[Gpu] = self._call("observe")
        known = [gpu for gpu in listed if gpu.address]
        nameless = [gpu for gpu in listed if not gpu.address]
        addresses = {gpu.address for gpu in known}
        unseen = [pci for pci in sysfs.gpus(self._host) if pci.driver == "nvidia" and pci.address not in addresses]
        if len(unseen) >= len(nameless):
            reasons = [gpu.lost for gpu in nameless] + ["the driver does not list it"] * len(unseen)
            known += [
                Gpu(0, pci.address, pci_id=pci.pci_id, subsystem=pci.subsystem, lost=reason)
                for pci, reason in zip(unseen, reasons, strict=False)
            ]
            listed = sorted(known, key=lambda gpu: (len(gpu.address), gpu.address))
        return tuple(replace(self._guess(gpu) if gpu.lost else gpu, index=n) for n, gpu in enumerate(listed))

    def _guess(self, gpu: Gpu) -> Gpu:
        """Enough about a lost GPU to tell whether a layout selects it."""
        model = catalogue.by_pci_id(gpu.pci_id)
        mode = None if model and not model.profiles else False
        gpu = replace(gpu, address=gpu.address or "address unknown", uuid=sysfs.gpu_uuid(self._host, gpu.address))
        return replace(gpu, name=model.name if model else gpu.name, mode=mode, pending=mode)

    def refresh(self, gpu: Gpu) -> Gpu:
        return cast(Gpu, self._call("refresh", gpu))

    def refresh_jobs(self, gpu: Gpu) -> Gpu:
        """Far fewer calls than a whole reading."""
        return replace(gpu, processes=self._call("processes", gpu))

    def version(self) -> str:
        return cast(str, self._call("driver_version"))

    def set_mode(self, gpu: Gpu, enabled: bool) -> None:
        log.debug(f"{gpu}: activation status {self._call('set_mode', gpu, enabled)}")

    def take(self, gpu: Gpu, step: Step) -> None:
        log.debug(f"{gpu}: {step}")
        try:
            self._call("take", gpu, step)
        except DriverError as error:
            raise DriverError(f"cannot {step}: {error}", error.code) from None

    def reset(self, gpus: Sequence[Gpu]) -> None:
        """NVML has no call for this, and being attached to it would block nvidia-smi."""
        self.release()
        command = ["nvidia-smi", "-r", "-i", ",".join(gpu.address for gpu in gpus)]
        for delay in (*RESET_BACKOFF, 0):
            try:
                status, output = self._host.run(command, self._timeout * len(gpus))
            except TimeoutError:
                self.hung = DriverHung("nvidia-smi -r did not finish in time (MIGD_DRIVER_TIMEOUT)")
                raise self.hung from None
            if status == 0:
                return
            if status in (_SMI_UNSUPPORTED, _NOT_INSTALLED) or "not supported" in output.lower():
                raise DriverError(f"it cannot be reset here ({output})", "NOT_SUPPORTED")
            time.sleep(delay)
        raise DriverError(f"the reset failed: {output}", "IN_USE" if "in use" in output.lower() else "UNKNOWN")

    def release(self) -> None:
        if self._worker and self._working:
            with suppress(MigdError):
                self._worker.call("close")
        self._drop()

    def _drop(self) -> None:
        if self._worker:
            self._worker.end()
        self._worker, self._working = None, False

    def _call(self, method: str, *args: object) -> Any:
        if self.hung:
            raise self.hung
        self._worker = self._worker or Worker(self._host, self._timeout)
        try:
            result = self._worker.call(method, *args)
        except DriverHung as error:
            self.hung = error
            self._drop()
            raise
        except DriverError as error:
            if error.code in ("CRASHED", "UNINITIALIZED"):
                self._drop()
            raise
        self._working = True
        return result
