"""When the next pass is due, and why. A retry, an edit, owed work and a look each have a deadline of their own."""

import math
import time

from migd.daemon.messages import PassReason, PassResult, Retry
from migd.gpu import holders
from migd.system import sysfs
from migd.system.host import Host

PROBE = 3.0  # between probes of a busy GPU
BOOT_PROBE = 1.0  # the same while the boot waits, and between looks for the end of a trial
UNDRAIN_PROBE = 5.0  # between questions to a scheduler that is not ready
OUTAGE_PROBE = 10.0  # between tries while a cluster is out of reach
MISMATCH_PROBE = 30.0  # between tries while the driver and its library differ
OWED_PROBES = (1.0, 2.0, 2.0, 5.0, 5.0, 5.0, *[10.0] * 10, 30.0)  # between looks at units, and tries to start them
UNASKED_LOOKS = 60.0  # between the looks that the kernel's list of instances calls for
BACKOFF = (5.0, 10.0, 30.0, 60.0, 120.0, 300.0)
STEEP_BACKOFF = (5.0, 30.0, 300.0, 1800.0, 7200.0, 21600.0)  # after passes that stopped units or touched GPUs


class Schedule:
    def __init__(self, host: Host, reason: PassReason) -> None:
        self._host = host
        self.not_before = 0.0  # while files or the driver may still be changing, only owed work is done

        self._retry_at, self._retry_reason, self._planned = 0.0, reason, 0.0
        self._failures = self._disturbances = 0
        self._awaited: tuple[str, ...] = ()  # holders whose end makes the retry due at once

        self._is_edited = False

        self._owed_at, self._owed_tries = math.inf, 0
        self.owes_undrain = False

        self._looked, self._extra_look_at, self._last_unasked = time.monotonic(), math.inf, -math.inf

    @property
    def has_no_run_due(self) -> bool:
        return self._retry_at == math.inf and not self._is_edited

    def due(self, look_interval: float | None) -> PassReason | None:
        """With None no look is possible now, and with 0 none is made by the clock."""
        now = time.monotonic()
        freed = self._awaited and not any(holders.remains(self._host, trace) for trace in self._awaited)
        is_quiet = now >= self.not_before
        if is_quiet and (now >= self._retry_at or freed):
            return self._retry_reason
        if is_quiet and self._is_edited:
            return PassReason.EDIT
        if now >= self._owed_at:
            return PassReason.OWED
        if not is_quiet or look_interval is None:
            return None
        is_due = now >= self._extra_look_at or (look_interval and now >= self._looked + look_interval)
        return PassReason.LOOK if is_due else None

    def begin(self, reason: PassReason) -> None:
        if reason is PassReason.OWED:
            self._owed_at = math.inf
        elif reason in (PassReason.LOOK, PassReason.DRIFT):
            self._looked, self._extra_look_at = time.monotonic(), math.inf
        elif reason is PassReason.EDIT:
            self._is_edited = False
        else:
            self._is_edited = False  # this pass reads the files too
            self._drop_retry()

    def afresh(self, quiet: float) -> None:
        """Something has changed, so past failures no longer count."""
        self.not_before = max(self.not_before, time.monotonic() + quiet)
        self._forget_failures()
        self.now(PassReason.APPLY)

    def after_a_touch(self, quiet: float) -> None:
        """All else stays as it is until a pass has seen whether the files say anything new."""
        self.not_before = max(self.not_before, time.monotonic() + quiet)
        self._is_edited = True

    def after_an_edit(self, began: float) -> None:
        """The files say something new, so what was planned for them no longer holds. An event since `began` does."""
        self._forget_failures()
        if self._planned < began:
            self._drop_retry()

    def now(self, reason: PassReason) -> None:
        self._retry_at, self._retry_reason, self._awaited = 0.0, reason, ()
        self._planned = time.monotonic()

    def unless_sooner(self, delay: float, reason: PassReason) -> None:
        if time.monotonic() + delay < self._retry_at:
            self._retry_at, self._retry_reason = time.monotonic() + delay, reason

    def owed_work_now(self) -> None:
        self._owed_at, self._owed_tries = 0.0, 0

    def plan_owed_work(self, units: bool, afresh: bool) -> None:
        """The next try of a failed change may be hours away, and units and the drain must not wait until then."""
        pauses = [UNDRAIN_PROBE] if self.owes_undrain else []
        self._owed_tries = 0 if afresh or not units else self._owed_tries
        if units:
            pauses.append(OWED_PROBES[min(self._owed_tries, len(OWED_PROBES) - 1)])
            self._owed_tries += 1
        self._owed_at = min(self._owed_at, time.monotonic() + min(pauses, default=math.inf))

    def look_in(self, delay: float) -> None:
        self._extra_look_at = min(self._extra_look_at, time.monotonic() + delay)

    def look_unasked(self) -> None:
        now = time.monotonic()
        if self._last_unasked <= now:  # else one is planned already
            self._last_unasked = max(now, self._last_unasked + UNASKED_LOOKS)
        self.look_in(self._last_unasked - now)

    def plan_retry(self, result: PassResult, holds_boot: bool) -> None:
        # A scheduler that is all that is left has a retry of its own.
        self.owes_undrain = result.undrain_owed and result.retry is Retry.BACK_OFF
        if result.retry is Retry.NEVER:
            self._forget_failures()
        elif result.retry is Retry.AFTER_THE_TRIAL:
            is_repeatable = result.reason not in (PassReason.EDIT, PassReason.DRIFT)
            self.unless_sooner(BOOT_PROBE, result.reason if result.reason and is_repeatable else PassReason.CATCH_UP)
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

    def _drop_retry(self) -> None:
        self._retry_at, self._awaited = math.inf, ()

    def _forget_failures(self) -> None:
        self._failures = self._disturbances = 0
