"""The NVIDIA driver as a run sees it: observe, set a mode, take a step, reset, let go."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from migd.core import catalogue
from migd.core.errors import DriverError, DriverHung, MigdError, Trouble
from migd.core.model import DriverCall, Fault, Gpu
from migd.core.planner import Step
from migd.gpu import unlisted
from migd.gpu.worker import Worker
from migd.state import pool
from migd.system import log, process, sysfs
from migd.system.host import Host

RESET_BACKOFF = (0.5, 1.5)  # a client that has just been stopped may take a moment to detach
_SMI_UNSUPPORTED, _NOT_INSTALLED = 3, 127
_NEEDS_A_REBOOT = ("not supported", "primary gpu", "requires reset")  # in what nvidia-smi answers
RESET_REFUSED = "RESET_REFUSED"  # the code of a reset that failed for a cause that migd does not know


class Driver:
    """Attaches at the first call, and stays attached until `release`. `record`, if given, gains each NVML call."""

    def __init__(self, host: Host, timeout: float, record: list[DriverCall] | None = None) -> None:
        self._host, self._timeout, self._record = host, timeout, record
        self._worker: Worker | None = None
        self._working = False
        self._has_reset = False  # this session has changed a mode that needs a reset, and is fit for nothing else
        self.hung: DriverHung | None = None

    def observe(self) -> tuple[Gpu, ...]:
        """Every GPU, numbered in PCI order. One that has a fault keeps its number."""
        listed = unlisted.completed(self._host, self._call("observe"))
        numbered = [replace(_guess(gpu) if gpu.fault else gpu, index=n) for n, gpu in enumerate(listed)]
        return pool.set_apart(self._host, numbered)

    def refresh(self, gpu: Gpu) -> Gpu:
        return pool.set_apart(self._host, [self._call("refresh", gpu)])[0]

    def refresh_jobs(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Far fewer calls than a whole reading."""
        asked = [gpu for gpu in gpus if gpu.fault_kind in (None, Fault.UNREADABLE)]
        found = {gpu.index: gpu for gpu in self._call("refresh_jobs", asked)}
        return [found.get(gpu.index, gpu) for gpu in gpus]

    def version(self) -> str:
        return cast(str, self._call("driver_version"))

    def is_persistent(self, gpu: Gpu) -> bool:
        return cast(bool, self._call("is_persistent", gpu))

    def set_mode(self, gpu: Gpu, enabled: bool) -> None:
        """The call may be resetting the GPU, so a signal does not shorten its time."""
        try:
            with process.uninterrupted():
                log.debug(f"{gpu}: activation status {self._call('set_mode', gpu, enabled)}")
        finally:
            self._has_reset = self._has_reset or gpu.needs_reset

    def refresh_mode(self, gpu: Gpu) -> Gpu:
        """After `set_mode`, with no new attach, which would be wasted if a reset has to follow."""
        mode, pending = self._call("mode", gpu)
        return replace(gpu, mode=mode, pending=pending)

    def take(self, gpu: Gpu, *steps: Step, exact: bool = True, waits_if_in_use: bool = True) -> None:
        """In one exchange with the worker. If one fails, the error's `taken` says how many came before it."""
        log.debug("\n".join(f"{gpu}: {step}" for step in steps))
        taken, error = self._call("take", gpu, steps, exact, waits_if_in_use)
        if error:
            if error.code == "UNINITIALIZED":
                self._drop()
            raise DriverError(f"cannot {steps[taken]}: {error}", error.code, taken)

    def clear(self, gpu: Gpu) -> None:
        """Destroy the instances of a GPU that cannot be read."""
        self._call("clear", gpu)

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
            if status in (_SMI_UNSUPPORTED, _NOT_INSTALLED) or any(
                words in output.lower() for words in _NEEDS_A_REBOOT
            ):
                raise DriverError(f"it cannot be reset here ({output})", "NOT_SUPPORTED")
            time.sleep(delay)
        raise DriverError(f"the reset failed: {output}", "IN_USE" if "in use" in output.lower() else RESET_REFUSED)

    def release(self) -> None:
        if self._worker and self._working:
            with suppress(MigdError):
                self._worker.call("close")
        self._drop()

    def _drop(self) -> None:
        if self._worker:
            self._worker.end()
        self._worker, self._working, self._has_reset = None, False, False

    def _call(self, method: str, *args: object) -> Any:
        if self.hung:
            raise self.hung
        if self._has_reset and method not in ("set_mode", "mode"):
            self.release()  # as mig-parted does; nobody knows what an older session sees of a GPU that was reset
        self._worker = self._worker or Worker(self._host, lambda: self._timeout, self._record)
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


def _guess(gpu: Gpu) -> Gpu:
    """Enough about a GPU with a fault to tell whether a layout selects it."""
    model = catalogue.by_pci_id(gpu.pci_id)
    gpu = replace(gpu, address=gpu.address or "address unknown")
    if gpu.fault_kind is Fault.UNREADABLE and gpu.mode is not None:
        return gpu
    # An unreadable one may have MIG on, so a layout that wants it off has work to do.
    mode = None if model and not model.profiles else gpu.fault_kind is Fault.UNREADABLE
    needs_reset = bool(mode) and (not model or model.architecture == "ampere")
    return replace(gpu, name=model.name if model else gpu.name, mode=mode, pending=mode, needs_reset=needs_reset)
