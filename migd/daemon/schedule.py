"""When the next pass is due, and on which occasion."""

import math
import time

from migd.daemon.messages import Occasion, PassResult, Retry
from migd.gpu import holders
from migd.system import sysfs
from migd.system.host import Host

PROBE = 3.0  # between looks at a busy GPU
BOOT_PROBE = 1.0  # the same while the boot waits
UNDRAIN_PROBE = 5.0  # between questions to a scheduler that is not ready
OUTAGE_PROBE = 10.0  # between tries while a cluster is out of reach
BACKOFF = (5.0, 10.0, 30.0, 60.0, 120.0, 300.0)
STEEP_BACKOFF = (5.0, 30.0, 300.0, 1800.0, 7200.0, 21600.0)  # after passes that stopped units or touched GPUs


class Schedule:
    def __init__(self, host: Host, occasion: Occasion) -> None:
        self._host = host
        self._due, self._occasion = 0.0, occasion
        self.not_before = 0.0
        self._undrain_due = math.inf
        self._failures = self._disturbances = 0
        self._awaited: tuple[str, ...] = ()  # holders whose end makes a retry due at once

    @property
    def empty(self) -> bool:
        return self._due == math.inf

    def afresh(self, quiet: float) -> None:
        """Something has changed, so past failures no longer count."""
        self.not_before = max(self.not_before, time.monotonic() + quiet)
        self._failures = self._disturbances = 0
        self.now(Occasion.APPLY)

    def now(self, occasion: Occasion) -> None:
        self._due, self._occasion, self._awaited = 0.0, occasion, ()

    def unless_sooner(self, delay: float, occasion: Occasion) -> None:
        if time.monotonic() + delay < self._due:
            self._due, self._occasion = time.monotonic() + delay, occasion

    def due(self) -> Occasion | None:
        now = time.monotonic()
        freed = self._awaited and not any(holders.remains(self._host, trace) for trace in self._awaited)
        return self._occasion if now >= self.not_before and (now >= self._due or freed) else None

    def clear(self) -> None:
        self._due, self._awaited, self._undrain_due = math.inf, (), math.inf

    def undrain_is_due(self) -> bool:
        """The next try of a failed change may be hours away, and the node must not stay drained until then."""
        return time.monotonic() >= self._undrain_due

    def after_undrain(self, result: PassResult) -> None:
        self._undrain_due = time.monotonic() + UNDRAIN_PROBE if result.undrain_owed else math.inf

    def after(self, result: PassResult, holds_boot: bool) -> None:
        """Plan the retry that a result calls for."""
        if result.retry is Retry.NEVER:
            self._failures = self._disturbances = 0
        elif holds_boot:
            self.unless_sooner(BOOT_PROBE, Occasion.BUSY)
        elif result.retry is Retry.WHEN_FREE and not result.disturbed:
            self.unless_sooner(PROBE, Occasion.BUSY)
        elif result.retry is Retry.UNDRAIN:
            self.unless_sooner(UNDRAIN_PROBE, Occasion.UNDRAIN)
        elif result.retry is Retry.WHEN_DRIVER_COMES and not sysfs.driver_identity(self._host):
            pass  # the loop sees it come; a try would load the module in the middle of an upgrade
        elif result.cluster_outage and not result.disturbed:
            self.unless_sooner(OUTAGE_PROBE, Occasion.APPLY)
        else:
            self._back_off(result)
            if result.retry is Retry.BACK_OFF:
                self.after_undrain(result)

    def _back_off(self, result: PassResult) -> None:
        self._failures += 1
        if result.disturbed:
            self._disturbances += 1
        pauses, count = (STEEP_BACKOFF, self._disturbances) if result.disturbed else (BACKOFF, self._failures)
        occasion = Occasion.BUSY if result.retry is Retry.WHEN_FREE else Occasion.APPLY
        self.unless_sooner(pauses[min(count, len(pauses)) - 1], occasion)
        # A holder that showed only once units had stopped. One that keeps coming back must not bounce them.
        self._awaited = result.awaited if self._disturbances < len(STEEP_BACKOFF) else ()
