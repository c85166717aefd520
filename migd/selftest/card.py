"""The one GPU under test, and the ways to change it."""

import time
from collections.abc import Sequence

from migd.core.errors import Busy, DriverError, ModePending
from migd.core.model import DriverCall, Gpu, Instance
from migd.core.planner import Step, Target, plan_gpu
from migd.core.settings import Settings
from migd.gpu import holders
from migd.gpu.driver import Driver
from migd.system import process
from migd.system.host import Host

RESET = "nvidia-smi -r"


class GpuUnderTest:
    """Unlike an apply, this never plans twice: a result that differs from the plan is what the suite looks for."""

    def __init__(self, host: Host, settings: Settings, driver: Driver, gpu: Gpu, calls: list[DriverCall]) -> None:
        self.host, self.settings, self.driver, self.gpu = host, settings, driver, gpu
        self.calls = calls  # the driver's record
        self.own_jobs: set[int] = set()  # the process ids of the suite's own clients

    def read(self) -> Gpu:
        self.gpu = self.driver.refresh(self.gpu)
        return self.gpu

    def become(self, target: Target) -> None:
        """Change the GPU, unless the owner has interrupted or someone else has begun a job on it."""
        process.check_stop()
        if any(job.pid not in self.own_jobs for job in self.read().processes):
            raise Busy([holder for holder in holders.find(self.host, [self.gpu]) if holder.pid not in self.own_jobs])
        self._converge(target)

    def build(self, instances: Sequence[Instance]) -> None:
        self.become(Target(True, layout=tuple(instances)))

    def restore(self, target: Target) -> None:
        """As `become`, but it goes ahead after an interrupt. The driver itself refuses to take a job's instance."""
        self.read()
        self._converge(target)

    def refusal(self, step: Step) -> str:
        """Try one step. Gives NVML's name for the error, or nothing if the step was taken."""
        try:
            self.driver.take(self.gpu, step)
        except DriverError as error:
            return error.code or "UNKNOWN"
        finally:
            self.read()
        return ""

    def _converge(self, target: Target) -> None:
        if not target.enabled:
            self._take_steps(target)
        if not self.gpu.mode == self.gpu.pending == target.enabled:
            self._set_mode(target.enabled)
        self._take_steps(target)

    def _take_steps(self, target: Target) -> None:
        if steps := plan_gpu(self.gpu, target).steps:
            self.driver.take(self.gpu, *steps)
            if left := plan_gpu(self.read(), target).steps:
                raise DriverError(f"the layout does not read back as it was made; it remains to {left[0]}")

    def _set_mode(self, enabled: bool) -> None:
        self.driver.set_mode(self.gpu, enabled)
        self.gpu = self.driver.refresh_mode(self.gpu)
        if self.gpu.pending != enabled:
            raise DriverError("the driver accepts the new MIG mode, but does not store it")
        if self.gpu.mode != enabled:
            self._reset()
        if self.read().mode != enabled:
            raise ModePending("the new MIG mode is still pending after a reset")

    def _reset(self) -> None:
        began, answer = time.monotonic(), "SUCCESS"
        try:
            self.driver.reset([self.gpu])
        except DriverError as error:
            answer = error.code
            if error.code == "NOT_SUPPORTED" or (self.gpu.passthrough and error.code != "IN_USE"):
                raise ModePending(f"a new MIG mode needs a reboot: {error}") from None
            raise
        finally:
            self.calls.append(DriverCall(RESET, answer, time.monotonic() - began))
