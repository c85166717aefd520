"""The NVIDIA driver as a run sees it: observe, set a mode, take a step, reset, let go."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from migd.core import catalogue
from migd.core.errors import DriverError, DriverHung, MigdError, Trouble
from migd.core.model import DriverCall, Gpu
from migd.core.planner import Step
from migd.gpu.worker import Worker
from migd.state import pool
from migd.system import log, sysfs
from migd.system.host import Host

RESET_BACKOFF = (0.5, 1.5)  # a client that has just been stopped may take a moment to detach
_SMI_UNSUPPORTED, _NOT_INSTALLED = 3, 127


class Driver:
    """Attaches at the first call, and stays attached until `release`. `record`, if given, gains each NVML call."""

    def __init__(self, host: Host, timeout: float, record: list[DriverCall] | None = None) -> None:
        self._host, self._timeout, self._record = host, timeout, record
        self._worker: Worker | None = None
        self._working = False
        self.hung: DriverHung | None = None

    def observe(self) -> tuple[Gpu, ...]:
        """Every GPU, numbered in PCI order. One that is lost keeps its number."""
        listed: list[Gpu] = self._call("observe")
        listed = [self._with_uuid(gpu) for gpu in listed]
        known = [gpu for gpu in listed if gpu.address]
        nameless = [gpu for gpu in listed if not gpu.address]
        missing = self._missing(known, len(nameless))
        if len(missing) >= len(nameless):
            reasons = [gpu.lost for gpu in nameless] + ["the driver does not list it"] * len(missing)
            known += [replace(gpu, lost=reason) for gpu, reason in zip(missing, reasons, strict=False)]
            listed = sorted(known, key=lambda gpu: (len(gpu.address), gpu.address))
        numbered = [replace(self._guess(gpu) if gpu.lost else gpu, index=n) for n, gpu in enumerate(listed)]
        return pool.set_apart(self._host, numbered)

    def _with_uuid(self, gpu: Gpu) -> Gpu:
        """The kernel may still know the UUID of a GPU that NVML can no longer read."""
        if gpu.address and not gpu.uuid:
            return replace(gpu, uuid=sysfs.gpu_uuid(self._host, gpu.address))
        return gpu

    def _missing(self, known: Sequence[Gpu], at_least: int) -> list[Gpu]:
        """The cards on the bus that NVML should have named and did not.

        A card that was left out on purpose is not one: the driver excludes it, or this container was not given it.
        """
        addresses = {gpu.address for gpu in known}
        unseen = [pci for pci in sysfs.gpus(self._host) if pci.driver == "nvidia" and pci.address not in addresses]
        if not unseen:
            return []
        spare_nodes = sysfs.device_minors(self._host) - {gpu.minor for gpu in known}
        candidates, with_node = [], []
        for pci in unseen:
            facts = sysfs.information(self._host, pci.address)
            if facts.excluded:
                continue
            gpu = Gpu(0, pci.address, uuid=facts.uuid, pci_id=pci.pci_id, subsystem=pci.subsystem)
            candidates.append(gpu)
            if facts.minor in spare_nodes or (facts.minor is None and spare_nodes):
                with_node.append(gpu)
        # NVML counts `at_least` GPUs that it cannot reach. Those are lost, with or without a device node.
        return with_node if len(with_node) >= at_least else candidates

    def _guess(self, gpu: Gpu) -> Gpu:
        """Enough about a lost GPU to tell whether a layout selects it."""
        model = catalogue.by_pci_id(gpu.pci_id)
        mode = None if model and not model.profiles else False
        gpu = replace(gpu, address=gpu.address or "address unknown")
        return replace(gpu, name=model.name if model else gpu.name, mode=mode, pending=mode)

    def refresh(self, gpu: Gpu) -> Gpu:
        return pool.set_apart(self._host, [self._call("refresh", gpu)])[0]

    def refresh_jobs(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Far fewer calls than a whole reading. A GPU that does not answer keeps the jobs that it had."""
        found = self._call("processes", [gpu.address for gpu in gpus if not gpu.lost])
        return [replace(gpu, processes=found.get(gpu.address, gpu.processes)) for gpu in gpus]

    def version(self) -> str:
        return cast(str, self._call("driver_version"))

    def is_persistent(self, gpu: Gpu) -> bool:
        return cast(bool, self._call("is_persistent", gpu))

    def set_mode(self, gpu: Gpu, enabled: bool) -> None:
        log.debug(f"{gpu}: activation status {self._call('set_mode', gpu, enabled)}")

    def take(self, gpu: Gpu, *steps: Step, is_patient: bool = True) -> None:
        """In one exchange with the worker. If one fails, the error's `taken` says how many came before it."""
        log.debug("\n".join(f"{gpu}: {step}" for step in steps))
        taken, error = self._call("take", gpu, steps, is_patient)
        if error:
            if error.code == "UNINITIALIZED":
                self._drop()
            raise DriverError(f"cannot {steps[taken]}: {error}", error.code, taken)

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
        self._worker = self._worker or Worker(self._host, self._timeout, self._record)
        try:
            result = self._worker.call(method, *args)
        except DriverHung as error:
            self.hung = error
            self._drop()
            raise
        except DriverError as error:
            if error.code in ("CRASHED", "UNINITIALIZED"):
                self._drop()
            if error.trouble is Trouble.NO_DRIVER:
                raise DriverError(f"{error}{sysfs.foreign_note(self._host)}", error.code) from None
            raise
        self._working = True
        return result
