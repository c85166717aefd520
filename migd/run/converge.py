"""Driving GPUs to their targets: set the mode, reset, destroy and create, and read each result back."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from migd.consumers.units import Units
from migd.core import blockers, catalogue
from migd.core.errors import Busy, DriverError, DriverHung, MigdError, ModePending
from migd.core.labels import DISPLAY_MODE
from migd.core.model import Gpu, Holder, devices, name_gpus, summarise
from migd.core.planner import Change, Step, Target, plan_gpu
from migd.gpu import holders
from migd.gpu.machine import Machine
from migd.slices import leases
from migd.state import pool

TRIES = 3  # of one mode, or of one layout, before a driver that keeps disagreeing counts as failed
# After these the reading was stale, or the worker died, so a new reading and plan may well work.
_WORTH_REPLANNING = ("INSUFFICIENT_RESOURCES", "INVALID_ARGUMENT", "UNINITIALIZED", "NOT_FOUND", "CRASHED")
# After these the change may or may not have been made, which a new reading tells. UNKNOWN gets one more try only.
_IN_DOUBT = ("UNKNOWN", "TIMEOUT", "NOT_READY")

_NEEDS_A_RESET = ("RESET_REQUIRED", "NOT_SUPPORTED")
TargetOf = Callable[[Gpu], Target]  # asked again after a mode switch, when the driver may know more


class Converger:
    """Holds the latest reading of each GPU, with its instances in the order in which they were made."""

    def __init__(self, machine: Machine, units: Units, gpus: Sequence[Gpu], in_use: Sequence[Holder]) -> None:
        self.gpus = list(gpus)
        self.touched: set[int] = set()
        self.created: Counter[int] = Counter()  # GPU instances, by GPU
        self.destroyed: Counter[int] = Counter()
        self._machine, self._driver, self._units, self._in_use = machine, machine.driver, units, in_use
        self._mode_only: set[int] = set()  # the GPUs of which only the mode has been read since it was set
        self._order = {gpu.index: [instance.place for instance in gpu.instances] for gpu in gpus}

    def converge(
        self, batch: Sequence[int], target_of: TargetOf, skip_reset: bool = False, read_first: bool = False
    ) -> dict[int, MigdError]:
        """Gives the error of each GPU that did not get there. Such a GPU is left as the error found it."""
        errors: dict[int, MigdError] = {}

        def attempt(indexes: Sequence[int], action: Callable[..., None], *args: object) -> None:
            if any(index in errors for index in indexes):
                return
            try:
                action(*args)
            except MigdError as error:
                errors.update(dict.fromkeys(batch if isinstance(error, DriverHung) else indexes, error))

        for index in batch:
            if read_first:
                attempt([index], self._refresh, index)
            attempt([index], self._set_mode, index, target_of)

        pending = [index for index in batch if index not in errors and self._is_pending(index)]
        # A reset would bring about the very mode that is not wanted.
        unwithdrawn = [index for index in pending if self.gpus[index].mode == target_of(self.gpus[index]).enabled]
        pending = [index for index in pending if index not in unwithdrawn]
        if pending and skip_reset:
            errors.update({index: self._mode_pending(index, "the reset was skipped") for index in pending})
        elif pending:
            attempt(pending, self._reset, batch, pending)

        for index in batch:
            attempt([index], self._build, index, target_of)
        for index in filter(self._is_pending, unwithdrawn):
            errors.setdefault(index, self._mode_pending(index, "the driver will not withdraw it"))
        return errors

    def _refresh(self, index: int) -> None:
        self.gpus[index] = self._driver.refresh(self.gpus[index]).in_order(self._order[index])
        self._mode_only.discard(index)

    def _is_pending(self, index: int) -> bool:
        return self.gpus[index].mode != self.gpus[index].pending

    def _mode_pending(self, index: int, why: str) -> ModePending:
        return ModePending(f"{self.gpus[index]}: the new MIG mode is pending and needs a reboot: {why}")

    def _set_mode(self, index: int, target_of: TargetOf) -> None:
        enabled = target_of(self.gpus[index]).enabled
        if self.gpus[index].mode == self.gpus[index].pending == enabled:
            return
        withdraws = self.gpus[index].mode == enabled
        if self.gpus[index].fault:
            self._clear(index)
        elif self.gpus[index].mode and not enabled:
            self._build(index, lambda _: Target(True, {}, pool=False))  # the driver refuses while there are instances
        self._machine.report(f"{self.gpus[index]}: turning MIG {'on' if enabled else 'off'}")
        self.touched.add(index)
        self._mode_only.add(index)
        for tries_left in range(TRIES, 0, -1):
            try:
                self._driver.set_mode(self.gpus[index], enabled)
            except DriverError as error:
                if withdraws and error.code in _NEEDS_A_RESET:
                    return
                if not _may_try_again(error, tries_left, _IN_DOUBT):
                    raise self._mode_refused(index, enabled, error) from None
            self.gpus[index] = self._driver.refresh_mode(self.gpus[index])
            if self.gpus[index].pending == enabled:
                return
        if not withdraws:
            raise DriverError("the driver accepts the new MIG mode, but does not store it")

    def _mode_refused(self, index: int, enabled: bool, error: DriverError) -> MigdError:
        model = catalogue.by_pci_id(self.gpus[index].pci_id)
        if enabled and model and model.workstation and error.code in ("NOT_SUPPORTED", "UNKNOWN"):
            return DriverError(f"{error}; the likely cause is that it {DISPLAY_MODE}", error.code)
        return self._explained(error, [index])

    def _clear(self, index: int) -> None:
        self._machine.report(f"{self.gpus[index]}: destroying its instances, although they cannot be read")
        self.touched.add(index)
        try:
            self._driver.clear(self.gpus[index])
        except DriverError as error:
            raise self._explained(error, [index]) from None
        pool.set_pool(self._machine.host, self.gpus[index].uuid, False)

    def _reset(self, batch: Sequence[int], pending: Sequence[int]) -> None:
        if using := [holder for holder in self._holders_of(batch) if not blockers.is_persistenced(holder)]:
            raise Busy(blockers.once_each(using))
        self._machine.report(f"{name_gpus(batch)}: resetting")
        self.touched.update(batch)
        refusal = self._try_reset(batch)
        if refusal and refusal.code == "IN_USE":
            refusal = self._try_remedies(batch, refusal)

        if refusal:
            # Where no reset is possible, the mode stays pending and a reboot will do. A VM may refuse in any words.
            in_a_vm = self.gpus[pending[0]].passthrough and refusal.code != "IN_USE"
            if refusal.code == "NOT_SUPPORTED" or in_a_vm:
                raise self._mode_pending(pending[0], str(refusal))
            raise self._explained(refusal, batch, resetting=True)
        for index in batch:
            self._refresh(index)
        if stuck := [index for index in pending if self._is_pending(index)]:
            raise self._mode_pending(stuck[0], "the reset did not take effect")

    def _try_reset(self, batch: Sequence[int]) -> DriverError | None:
        try:
            self._driver.reset([self.gpus[index] for index in batch])
        except DriverError as error:
            return error
        return None

    def _try_remedies(self, batch: Sequence[int], refusal: DriverError) -> DriverError | None:
        if not all(map(blockers.is_persistenced, self._holders_of(batch))):
            return refusal  # somebody has come since, and is the likelier cause
        # A unit may take a job down with it, on any GPU, so the jobs are read again first.
        for _ in self._units.remedies(holders.jobs(self._machine.host, self._driver.refresh_jobs(self.gpus))):
            again = self._try_reset(batch)
            if not again or again.code != "IN_USE":
                return again
        return refusal

    def _build(self, index: int, target_of: TargetOf) -> None:
        """Plan, take the steps and read back, until the plan is empty."""
        if index in self._mode_only:
            self._refresh(index)
        for tries_left in range(TRIES, -1, -1):
            gpu = self.gpus[index]
            change = plan_gpu(gpu, target_of(gpu), self._in_use)
            if change.switches_mode:
                raise DriverError("the MIG mode does not read back as it was set")
            if change.awaits:
                raise Busy(leases.of_the_pool(self._machine.host, [gpu]))
            if not change.steps:
                return self._set_pool(change)
            if tries_left:
                self._take_steps(change, tries_left)
                self._refresh(index)
        raise DriverError("the layout does not read back as it was made")

    def _set_pool(self, change: Change) -> None:
        gpu = change.gpu
        if change.is_pool != gpu.is_pool:
            self._machine.report(f"{gpu}: {'opening' if change.is_pool else 'closing'} its pool")
            pool.set_pool(self._machine.host, gpu.uuid, change.is_pool)
            self.touched.add(gpu.index)
            self.gpus[gpu.index] = replace(gpu, is_pool=change.is_pool)

    def _take_steps(self, change: Change, tries_left: int) -> None:
        gpu, index = change.gpu, change.gpu.index
        self._machine.report(f"{gpu}: {summarise(devices(gpu.instances))} -> {summarise(devices(change.after))}")
        self.touched.add(index)
        try:
            # Any placement of compute instances will do, unless the driver's own have just left some without room.
            self._driver.take(gpu, *change.steps, exact=change.is_exact or tries_left < TRIES)
        except DriverError as error:
            self._count(index, change.steps[: error.taken])
            if not _may_try_again(error, tries_left, (*_WORTH_REPLANNING, *_IN_DOUBT)):
                raise self._explained(error, [index], change) from None
        else:
            self._count(index, change.steps)

    def _count(self, index: int, taken: Sequence[Step]) -> None:
        for step in taken:
            if not step.compute and step.action == "destroy":
                self.destroyed[index] += 1
            elif not step.compute:
                self.created[index] += 1
                place = step.instance.place
                self._order[index] = [other for other in self._order[index] if other != place] + [place]

    def _holders_of(self, indexes: Sequence[int]) -> list[Holder]:
        return [holder for holder in holders.find(self._machine.host, self.gpus) if holder.gpu in indexes]

    def _explained(
        self, error: DriverError, indexes: Sequence[int], change: Change | None = None, resetting: bool = False
    ) -> MigdError:
        """The driver says "in use" and not by whom. Name the likeliest, else whoever has the GPU open at all."""
        if error.code != "IN_USE":
            return error
        for gpu in self._driver.refresh_jobs([self.gpus[index] for index in indexes]):
            self.gpus[gpu.index] = gpu
        everyone = self._holders_of(indexes)
        suspects = [holder for holder in everyone if change and change.disturbs(holder)]
        suspects = suspects or [holder for holder in everyone if not blockers.is_persistenced(holder)]
        if not suspects:
            # The module can hold a GPU against a reset, and an instance that has graphics against its end.
            graphics = change and any("+gfx" in step.instance.profile.name for step in change.steps)
            if (resetting or graphics) and holders.drm_may_hold(self._machine.host):
                suspects.append(holders.drm_holder(self._drm_remedy(resetting)))
            if resetting:
                suspects += everyone
        return Busy(blockers.once_each(suspects), f"{name_gpus(indexes)}: {error}") if suspects else error

    def _drm_remedy(self, resetting: bool) -> str:
        if resetting and not self._machine.settings.unload_drm:
            return "unload it, or set MIGD_UNLOAD_DRM=yes"
        return "stop the display server, and unload it"


def _may_try_again(error: DriverError, tries_left: int, codes: Sequence[str]) -> bool:
    return error.code in codes and (tries_left == TRIES if error.code == "UNKNOWN" else tries_left > 1)
