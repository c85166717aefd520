"""When the next pass is due, and for which reason."""

import math
import time

from migd.daemon.messages import PassReason, PassResult, Retry
from migd.gpu import holders
from migd.system import sysfs
from migd.system.host import Host

PROBE = 3.0  # between probes of a busy GPU
BOOT_PROBE = 1.0  # the same while the boot waits
UNDRAIN_PROBE = 5.0  # between questions to a scheduler that is not ready
OUTAGE_PROBE = 10.0  # between tries while a cluster is out of reach
MISMATCH_PROBE = 30.0  # between tries while the driver and its library differ
OWED_PROBES = (1.0, 5.0, 5.0, 5.0, 10.0, 10.0, 10.0, 30.0)  # between tries to get units running
BACKOFF = (5.0, 10.0, 30.0, 60.0, 120.0, 300.0)
STEEP_BACKOFF = (5.0, 30.0, 300.0, 1800.0, 7200.0, 21600.0)  # after passes that stopped units or touched GPUs


class Schedule:
    def __init__(self, host: Host, reason: PassReason) -> None:
        self._host = host
        self._due, self._reason = 0.0, reason
        self.not_before = self._planned = 0.0
        self._owed_due, self._owed_tries = math.inf, 0
        self._is_edited = False
        self.is_asked = False  # the selection is wanted whatever has drifted, and is not in place yet
        self._failures = self._disturbances = 0
        self._awaited: tuple[str, ...] = ()  # holders whose end makes a retry due at once

    @property
    def empty(self) -> bool:
        return self._due == math.inf and not self._is_edited

    def afresh(self, quiet: float) -> None:
        """Something has changed, so past failures no longer count."""
        self.not_before = max(self.not_before, time.monotonic() + quiet)
        self.forget_failures()
        self.now(PassReason.APPLY)

    def forget_failures(self) -> None:
        self._failures = self._disturbances = 0

    def after_a_touch(self, quiet: float) -> None:
        """All else stays as it is until a pass has seen whether the files say anything new."""
        self.not_before = max(self.not_before, time.monotonic() + quiet)
        self._is_edited = True

    def now(self, reason: PassReason) -> None:
        self._due, self._reason, self._awaited = 0.0, reason, ()
        self._planned = time.monotonic()

    def unless_sooner(self, delay: float, reason: PassReason) -> None:
        if time.monotonic() + delay < self._due:
            self._due, self._reason = time.monotonic() + delay, reason

    def due(self) -> PassReason | None:
        now = time.monotonic()
        freed = self._awaited and not any(holders.remains(self._host, trace) for trace in self._awaited)
        if now < self.not_before:
            return None
        if now >= self._due or freed:
            return self._reason
        return PassReason.EDIT if self._is_edited else None

    def begin(self, reason: PassReason) -> None:
        self._is_edited = False
        self.is_asked = self.is_asked or reason is PassReason.APPLY
        if reason is not PassReason.EDIT:
            self.drop_retry()

    def drop_retry(self) -> None:
        self._due, self._awaited, self._owed_due, self._owed_tries = math.inf, (), math.inf, 0

    def after_an_edit(self, began: float) -> None:
        """The files say something new, so what was planned for them no longer holds. An event since `began` does."""
        self.forget_failures()
        if self._planned < began:
            self.drop_retry()

    def is_owed_work_due(self) -> bool:
        """The next try of a failed change may be hours away, and units and the drain must not wait until then."""
        return time.monotonic() >= self._owed_due

    def plan_owed_work(self, units: bool, undrain: bool) -> None:
        pauses = [UNDRAIN_PROBE] if undrain else []
        if units:
            pauses.append(OWED_PROBES[min(self._owed_tries, len(OWED_PROBES) - 1)])
            self._owed_tries += 1
        self._owed_due = time.monotonic() + min(pauses, default=math.inf)

    def after(self, result: PassResult, holds_boot: bool) -> None:
        """Plan the retry that a result calls for."""
        if result.reached or (result.verdict and result.retry is Retry.NEVER):
            self.is_asked = False
        if result.retry is Retry.NEVER:
            self.forget_failures()
        elif holds_boot:
            self.unless_sooner(BOOT_PROBE, PassReason.BUSY)
        elif result.retry is Retry.WHEN_FREE and not result.disturbed:
            self.unless_sooner(PROBE, PassReason.BUSY)
        elif result.retry is Retry.UNDRAIN:
            self.unless_sooner(UNDRAIN_PROBE, PassReason.UNDRAIN)
        elif result.retry is Retry.WHEN_DRIVER_COMES and not sysfs.driver_identity(self._host):
            pass  # the loop sees it come; a try would load the module in the middle of an upgrade
        elif result.cluster_outage and not result.disturbed:
            self.unless_sooner(OUTAGE_PROBE, PassReason.RETRY)
        elif result.retry is Retry.WHEN_LIBRARY_MATCHES and not result.disturbed:
            self.unless_sooner(MISMATCH_PROBE, PassReason.RETRY)
        else:
            self._back_off(result)

    def _back_off(self, result: PassResult) -> None:
        self._failures += 1
        if result.disturbed:
            self._disturbances += 1
        pauses, count = (STEEP_BACKOFF, self._disturbances) if result.disturbed else (BACKOFF, self._failures)
        reason = PassReason.BUSY if result.retry is Retry.WHEN_FREE else PassReason.RETRY
        self.unless_sooner(pauses[min(count, len(pauses)) - 1], reason)
        # A holder that showed only once units had stopped. One that keeps coming back must not bounce them.
        self._awaited = result.awaited if self._disturbances < len(STEEP_BACKOFF) else ()
