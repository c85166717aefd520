"""The daemon's loop: notice changes, run passes, and keep systemd informed. It never touches the driver itself."""

import os
import select
import signal
import time
from contextlib import suppress
from typing import Any

from migd.daemon import watch
from migd.daemon.child import Child
from migd.daemon.messages import Job, Result
from migd.daemon.schedule import Schedule
from migd.edges import log, process, store, sysfs
from migd.edges.conf import load_settings
from migd.edges.host import Host
from migd.edges.systemd import Notifier
from migd.formats import conf

TICK = 1.0
QUIET = 1.0  # an editor may save in several writes
DRIVER_QUIET = 5.0  # an upgrade unloads and loads several modules in turn
BOOT_PATIENCE = 5.0  # for a holder at boot, which is mostly some other unit's nvidia-smi
STALL = 180.0  # without progress, after which the boot goes on
STOP_PATIENCE = 60.0
UPGRADE_MARK = "/run/migd/upgraded"  # left by the package, so that its restart of the daemon repairs no drift


class Daemon:
    def __init__(self, host: Host) -> None:
        self._host, self._notifier = host, Notifier()
        self._started = self._progressed = time.monotonic()
        self._ready = self._stopping = self._forced = False
        self._child: Child | None = None
        self._result: Result | None = None  # of the pass that is running
        self._last = Result("")
        self._warned: tuple[str, ...] = ()
        self._next_drift = self._next_watchdog = 0.0
        self._driver, self._others = sysfs.driver_identity(host), watch.OtherRuns(host)
        self._schedule = Schedule("apply")
        self._load()
        with suppress(OSError):
            host.path(UPGRADE_MARK).unlink()
            self._schedule.now("resume")

    def run(self) -> None:
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        store.save(self._host, store.DaemonInfo(process.identity(os.getpid()), conf.relevant(os.environ)))
        while not self._stopping:
            self._look()
            self._start_if_due()
            self._keep_deadlines()
            wait = self._schedule.not_before - time.monotonic()
            self._listen([wake], wait if 0 < wait < TICK else TICK)
            with suppress(BlockingIOError):
                self._on_signals(os.read(wake, 64))
        self._stop()

    def _on_signals(self, numbers: bytes) -> None:
        self._stopping = signal.SIGTERM in numbers or signal.SIGINT in numbers
        if signal.SIGHUP in numbers:
            self._forced = True
            self._afresh(0)

    def _load(self) -> None:
        self._settings = load_settings(self._host, os.environ)
        self._watched = watch.paths(self._host, self._settings)
        self._signature = watch.stamps(self._watched)

    def _afresh(self, quiet: float) -> None:
        self._schedule.afresh(quiet)
        self._warned = ()

    def _look(self) -> None:
        if watch.stamps(self._watched) != self._signature:
            self._load()
            age = watch.age(self._signature)
            self._afresh(QUIET - age if 0 <= age <= TICK else QUIET)  # another clock, as on NFS, earns no credit
        if (driver := sysfs.driver_identity(self._host)) != self._driver:
            self._driver = driver
            if driver:
                self._afresh(DRIVER_QUIET if self._ready else QUIET)
            elif self._ready:
                self._schedule.now("unloaded")
        if not self._child and self._others.abandoned():
            self._schedule.now("apply")
        elif not self._child and self._others.concluded():
            self._schedule.unless_sooner(QUIET, "resume")

    def _start_if_due(self) -> None:
        kind = self._schedule.peek()
        if self._child:
            if kind and self._child.settled:  # it is only waiting to see units come up
                self._child.settled = False
                self._child.signal(signal.SIGTERM)
        elif kind:
            self._start(kind)
        elif self._schedule.empty and self._drift_check_is_due():
            self._start("drift")

    def _drift_check_is_due(self) -> bool:
        last = self._last
        was_in_place = last.state in ("in-place", "drifted") or (last.state == "failed" and last.ready)
        return was_in_place and self._settings.drift_interval > 0 and time.monotonic() >= self._next_drift

    def _start(self, kind: str) -> None:
        self._settings = load_settings(self._host, os.environ)  # in case it was half saved when first read
        job = Job(kind, self._signature, self._forced, not self._ready, self._warned)
        self._schedule.clear()
        try:
            self._child, self._result, self._forced = Child(self._host, job), None, False
        except OSError as error:
            self._conclude(job, Result("failed", f"cannot start a pass: {error.strerror}", retry="backoff"))

    def _listen(self, others: list[int], timeout: float) -> None:
        child = self._child
        select.select([*others, *([child.pipe] if child else [])], [], [], timeout)
        if child:
            for kind, body in child.messages():
                self._on_message(child, kind, body)

    def _on_message(self, child: Child, kind: str, body: Any) -> None:
        if kind == "step" and (child.job.kind == "apply" or not body.startswith("running")):
            self._note_progress()
            self._notifier.send(STATUS=body)
        elif kind == "settled" and not self._holds_boot(body):
            child.settled = True
            self._show(body)
            self._release_boot()
        elif kind == "warned":
            self._warned = tuple(body[:200]) if self._schedule.empty else ()
        elif kind == "result":
            self._result = body
        elif kind == "exit":
            self._child = None
            self._others.forget(child.identity)
            died = Result("failed", "a pass ended unexpectedly", self._last.label, "backoff", disturbed=True)
            self._conclude(child.job, self._result or died)

    def _note_progress(self) -> None:
        self._progressed = time.monotonic()
        if not self._ready:
            self._notifier.send(EXTEND_TIMEOUT_USEC=int((STALL + 30) * 1e6))

    def _holds_boot(self, result: Result) -> bool:
        waited = time.monotonic() - self._started
        patience = {"driver": self._settings.driver_wait, "probe": BOOT_PATIENCE, "soon": STALL}
        return not self._ready and waited < patience.get(result.retry, 0) and not result.disturbed

    def _conclude(self, job: Job, result: Result) -> None:
        holds = self._holds_boot(result)
        if holds and result.retry == "driver":
            self._note_progress()  # this wait has a deadline of its own
            result = Result("waiting", "the NVIDIA driver is not loaded yet", result.label, "driver")
        self._show(result)
        if not holds and not result.rebooting:
            self._release_boot()
        self._next_drift = time.monotonic() + self._settings.drift_interval
        if result.retry == "soon":
            self._forced |= job.forced
            self._load()
            self._afresh(QUIET)
        else:
            self._schedule.after(result, holds, bool(sysfs.driver_identity(self._host)))

    def _show(self, result: Result) -> None:
        if result.text != self._last.text and result.retry != "soon":
            levels = dict.fromkeys(("failed", "fallback"), log.error)
            levels |= dict.fromkeys(("waiting", "drifted", "reboot-needed"), log.warning)
            log.forget_warnings(except_for=[])
            levels.get(result.state, log.info)(result.text)
        self._last = result
        self._notifier.send(STATUS="; ".join([result.text.replace("\n", "; "), *self._settings.overridden]))

    def _release_boot(self) -> None:
        if not self._ready:
            self._ready = True
            self._notifier.send(READY=1)

    def _keep_deadlines(self) -> None:
        now, settings = time.monotonic(), self._settings
        if not self._ready and now - self._progressed > STALL:
            log.error(f"no progress for {STALL:g} s; letting the boot go on")
            self._release_boot()
        # Every wait in a pass has its own deadline, so this catches only the unforeseen.
        waits = (settings.lock_timeout, settings.unit_timeout, settings.hook_timeout, 8 * settings.driver_timeout)
        if self._child and now - self._child.heard > STALL + max(waits):
            log.error("abandoning a pass that has stalled")
            self._child.signal(signal.SIGKILL)
            self._child.heard = now
        if now >= self._next_watchdog and (period := os.environ.get("WATCHDOG_USEC", "")).isdecimal():
            self._next_watchdog = now + int(period) / 4e6
            self._notifier.send(WATCHDOG=1)

    def _stop(self) -> None:
        """Let a pass finish its GPU and start its units. The partitions stay."""
        self._ready = True
        self._notifier.send(STOPPING=1)
        if self._child:
            self._child.signal(signal.SIGTERM)
        self._await_child()
        if not self._child and store.load(self._host, store.Drained).drained:
            self._start("withdraw")
            self._await_child()
        store.save(self._host, store.DaemonInfo())

    def _await_child(self) -> None:
        deadline = time.monotonic() + STOP_PATIENCE
        while self._child and time.monotonic() < deadline:
            self._listen([], TICK)
