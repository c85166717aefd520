"""The daemon's loop: notice changes, run passes, and keep systemd informed. It never touches the driver itself."""

import os
import select
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace

from migd.consumers import unitwatch
from migd.core.verdict import ConditionKind, State
from migd.daemon.child import ClusterWatch, GateCloser, RunningPass
from migd.daemon.messages import (
    Crashed,
    Finished,
    Message,
    PassReason,
    PassRequest,
    PassResult,
    Retry,
    Settled,
    StepTaken,
)
from migd.daemon.other_runs import OtherRuns
from migd.daemon.schedule import Schedule
from migd.daemon.signs import Signs
from migd.formats.conf import relevant
from migd.run.goal import GoalKind, Request
from migd.run.standing import record_crash, record_daemon
from migd.site.inputs import Inputs, file_stamps
from migd.state import drain as stored_drain
from migd.state import store
from migd.state.node import Applied, Asked, DaemonInfo, has_begun, is_same_driver
from migd.status.metrics import write_metrics_again
from migd.system import locks, log, process, sysfs
from migd.system.host import Host
from migd.system.systemd import Notifier

TICK = 1.0
QUIET = 1.0  # an editor may save in several writes
DRIVER_QUIET = 5.0  # an upgrade unloads and loads several modules in turn
BOOT_TIMEOUT = 5.0  # for a holder at boot, which is mostly some other unit's nvidia-smi
STALL = 180.0  # without progress, after which the boot goes on
LAST_PASS_TIMEOUT = 60.0  # for the last pass, which only ends a drain and writes the metrics
HEARTBEAT = 60.0
LOOK_AGAIN = 30.0  # after a look that failed, to tell whether that lasts
LOOK_AT_LOST_GPUS = 300.0
STATUS_LENGTH = 750  # of the conditions in the line that systemd shows
UPGRADE_MARK = "/run/migd/upgraded"  # left by the package, so that its restart of the daemon repairs no drift

_LOG_LEVELS = {
    State.FAILED: log.error,
    State.FALLBACK: log.error,
    State.WAITING: log.warning,
    State.DRIFTED: log.warning,
    State.REBOOT_NEEDED: log.warning,
}
_SIDE_PASSES = (PassReason.OWED, PassReason.LOOK)  # they make no run
_AWAITED_PARTS = {
    Retry.WHEN_DRIVER_COMES: "the NVIDIA driver is not loaded yet",
    Retry.WHEN_LIBRARY_COMES: "the NVIDIA driver's library is not installed yet",
}


class Daemon:
    def __init__(self, host: Host) -> None:
        self._host, self._notifier = host, Notifier()
        self._started = self._progressed = time.monotonic()
        self._ready = False  # READY=1 has been sent, so the boot goes on
        self._stopping = False
        self._child: RunningPass | None = None
        self._ending: Finished | Crashed | None = None  # what the running pass has said of its end
        self._last = PassResult(None)
        self._shown = ""
        self._warned: tuple[str, ...] = ()
        self._meaning = ""
        self._next_watchdog = self._next_heartbeat = self._pass_began = 0.0
        store.refused = {}
        self._driver, self._others, self._signs = sysfs.driver_identity(host), OtherRuns(host), Signs(host)
        self._gate_closer = GateCloser(host)
        if was_reloaded := bool(store.load(host, Applied).driver) and not is_same_driver(host):
            self._gate_closer.start()
        self._cluster_watch = ClusterWatch(host)
        self._read_settings()
        self._library = host.container_library(self._settings.driver_root)

        self._asked = self._asked_of_the_pass = store.load(host, Asked)
        despite_drift = not _is_unasked_start(host)
        cause = "" if has_begun(host) else "driver load" if was_reloaded else "boot"
        self._store_asked(
            Asked(self._asked.cause or cause, self._asked.despite_drift or despite_drift, self._asked.reload)
        )
        self._schedule = Schedule(host, PassReason.APPLY if self._asked.despite_drift else PassReason.CATCH_UP)

    def run(self) -> None:
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        while not self._stopping:
            self._beat()
            self._notice_changes()
            self._start_if_due()
            if not self._settings.problems:  # a conf that is half saved is no reason to end the watch
                self._cluster_watch.tend(self._settings)
            self._keep_deadlines()
            wait = self._schedule.not_before - time.monotonic()
            self._listen([wake], wait if 0 < wait < TICK else TICK)
            with suppress(BlockingIOError):
                self._on_signals(os.read(wake, 64))
        self._stop()

    def _on_signals(self, numbers: bytes) -> None:
        self._stopping = signal.SIGTERM in numbers or signal.SIGINT in numbers
        if signal.SIGHUP in numbers:
            self._afresh(0, "reload")

    def _read_settings(self) -> None:
        self._settings = Inputs(self._host, os.environ).daemon_settings
        self._stamps = file_stamps(self._host, self._settings)

    def _afresh(self, quiet: float, cause: str) -> None:
        # A driver that comes late is part of the boot.
        cause = "boot" if self._asked.cause == "boot" and cause != "reload" and not self._ready else cause
        self._store_asked(Asked(cause, despite_drift=True, reload=self._asked.reload or cause == "reload"))
        self._schedule.afresh(quiet)
        self._warned = ()

    def _store_asked(self, asked: Asked) -> None:
        self._asked = asked
        store.save(self._host, asked)

    def _notice_changes(self) -> None:
        if file_stamps(self._host, self._settings) != self._stamps:
            self._read_settings()
            age = time.time() - max((stamp.changed_ns for stamp in self._stamps if stamp), default=0) / 1e9
            # Another clock, as on NFS, earns no credit.
            self._schedule.after_a_touch(QUIET - age if 0 <= age <= TICK else QUIET)
            self._warned = ()
        if (driver := sysfs.driver_identity(self._host)) != self._driver:
            self._driver = driver
            if self._ready:
                self._gate_closer.start()
            if driver:
                self._afresh(DRIVER_QUIET if self._ready else QUIET, "driver load")
            elif self._ready:
                self._schedule.now(PassReason.DRIVER_GONE)
        if (library := self._host.container_library(self._settings.driver_root)) != self._library:
            self._library = library
            if library:
                self._afresh(QUIET, "driver load")
        if self._gate_closer.has_ended():
            self._schedule.owed_work_now()  # a pass may have put the layout back meanwhile
        if not self._child:
            self._notice_other_runs()
            self._notice_signs()
            self._write_refused_records()

    def _notice_other_runs(self) -> None:
        if self._others.abandoned():
            self._schedule.unless_sooner(0, PassReason.RETRY)
        elif self._others.concluded() or (self._schedule.has_no_run_due and self._others.left_a_drain()):
            self._schedule.unless_sooner(QUIET, PassReason.CATCH_UP)
        if self._others.changed_faults():
            self._schedule.owed_work_now()

    def _notice_signs(self) -> None:
        if not self._signs.are_due():
            return
        if self._signs.rival_changed():
            self._schedule.unless_sooner(0, PassReason.CATCH_UP)
        if self._signs.faults_changed():
            self._schedule.owed_work_now()
        if self._settings.drift_interval != 0 and self._signs.instances_changed(self._settings):
            self._schedule.look_unasked()

    def _write_refused_records(self) -> None:
        if store.refused:
            with locks.run_lock_if_free(self._host) as is_free:
                if is_free:
                    store.write_refused(self._host)

    def _start_if_due(self) -> None:
        layout = self._last.verdict.layout if self._last.verdict else None
        is_watched = layout is not None and layout.is_watched
        # A look would load a driver that is not there. A container may hide the module of one that is.
        may_look = self._ready and (is_watched or self._driver)
        reason = self._schedule.due(self._settings.probe_interval if may_look else None)
        if reason is PassReason.LOOK and is_watched and self._schedule.has_no_run_due:
            reason = PassReason.DRIFT
        if not self._child:
            if reason:
                self._start(reason)
        elif self._child.settled and reason not in (None, *_SIDE_PASSES, PassReason.DRIFT):
            self._child.settled = False  # it is only waiting to see consumers come up
            self._child.signal(signal.SIGTERM)

    def _start(self, reason: PassReason) -> None:
        self._settings = Inputs(self._host, os.environ).daemon_settings  # in case it was half saved when first read
        asked = Asked() if reason in _SIDE_PASSES else self._asked
        request = Request(
            GoalKind.SELECTED,
            owner=process.own_identity(),
            waits=True,
            command=asked.cause,
            stamps=self._stamps,
            reload=asked.reload,
            booting=not self._ready,
        )
        pass_request = PassRequest(
            reason,
            request,
            self._warned,
            self._meaning,
            despite_drift=asked.despite_drift,
            owes_undrain=self._schedule.owes_undrain,
        )
        self._schedule.begin(reason)
        self._pass_began, self._asked_of_the_pass = time.monotonic(), asked
        self._ending = None
        try:
            self._child = RunningPass(self._host, pass_request)
        except OSError as error:
            self._conclude(self._crash(f"cannot start a pass: {error.strerror}"))

    def _listen(self, others: list[int], timeout: float) -> None:
        child = self._child
        select.select([*others, *([child.fileno()] if child else [])], [], [], timeout)
        if not child:
            return
        for message in child.messages():
            self._on_message(child, message)
        if child.ended:
            self._child = None
            self._settings = Inputs(self._host, os.environ).daemon_settings  # a reload may have ended a mistake
            if isinstance(self._ending, Finished):
                result = self._ending.result
            else:
                cause = self._ending.cause if self._ending else child.ended
                result = self._crash(f"a pass of the daemon ended unexpectedly ({cause}); see `journalctl -u migd`")
            self._others.forget(child.identity)
            if result.reason in _SIDE_PASSES or (child.pass_request.reason in _SIDE_PASSES and not result.verdict):
                self._conclude_side_pass(result)
            elif child.pass_request.reason is not PassReason.EDIT or result.verdict:
                self._conclude(result)

    def _on_message(self, child: RunningPass, message: Message) -> None:
        if isinstance(message, StepTaken):
            if message.shown and child.pass_request.reason is not PassReason.OWED:
                self._note_progress()
                faults = self._last.verdict.faults if self._last.verdict else []
                self._notifier.send(STATUS="; ".join([message.text, *(fault.text for fault in faults)]))
        elif isinstance(message, Settled):
            child.settled = True
            self._show(message.result)
            self._release_boot()
        else:
            self._ending = message
            if isinstance(message, Finished):
                self._warned = message.warned[:200] if self._schedule.has_no_run_due else ()
                store.refused = message.refused

    def _crash(self, reason: str) -> PassResult:
        verdict = record_crash(self._host, self._settings, reason, self._last.verdict)
        return PassResult(verdict, Retry.BACK_OFF, self._settings.selected_config, disturbed=True)

    def _note_progress(self) -> None:
        self._progressed = time.monotonic()
        if not self._ready:
            self._extend_timeout()

    def _extend_timeout(self) -> None:
        self._notifier.send(EXTEND_TIMEOUT_USEC=int((STALL + 30) * 1e6))

    def _holds_boot(self, result: PassResult) -> bool:
        if self._ready or not result.worth_holding_the_boot:
            return False
        if result.retry in _AWAITED_PARTS:
            # A driver container is started by kubelet, which waits for migd.
            timeout = 0.0 if self._settings.driver_root else self._settings.driver_wait
        else:
            timeout = BOOT_TIMEOUT if result.retry is Retry.WHEN_FREE else STALL
        return time.monotonic() - self._started < timeout

    def _conclude(self, result: PassResult) -> None:
        if result.meaning not in ("", self._meaning):
            if self._meaning and self._asked.cause in ("", "boot") and self._asked is self._asked_of_the_pass:
                self._asked = self._asked_of_the_pass = replace(self._asked, cause="edit")
            self._meaning = result.meaning
            self._schedule.after_an_edit(self._pass_began)
        holds = self._holds_boot(result)
        if holds and result.retry in _AWAITED_PARTS:
            self._note_progress()  # this wait has a deadline of its own
            text = f"{result.label}: waiting: {_AWAITED_PARTS[result.retry]}"
            self._say(text, text, State.WAITING)
        else:
            self._show(result)
        if not holds and not result.rebooting:
            self._release_boot()
        # What has been asked since this pass began still stands.
        if result.verdict and self._asked is self._asked_of_the_pass and result.retry is not Retry.AFTER_THE_TRIAL:
            is_done = result.reached or (result.retry is Retry.NEVER and result.reason is not PassReason.DRIVER_GONE)
            self._store_asked(Asked() if is_done else replace(self._asked, reload=False))
        self._schedule.plan_retry(result, holds)
        self._plan_side_passes(result)

    def _conclude_side_pass(self, result: PassResult) -> None:
        """The retry stays as it was planned."""
        if self._ready:
            self._show(result)
        if result.reason is PassReason.OWED:
            self._schedule.owes_undrain = result.undrain_owed
        self._plan_side_passes(result)

    def _plan_side_passes(self, result: PassResult) -> None:
        kinds = {fault.kind for fault in result.verdict.faults} if result.verdict else set()
        if self._settings.drift_interval != 0:
            # No run finds out how these stand if the daemon may make none, or if none concerns the GPU.
            if result.failed_looks:
                self._schedule.look_in(LOOK_AGAIN)
            elif ConditionKind.LOST in kinds:
                self._schedule.look_in(LOOK_AT_LOST_GPUS)
            if result.reason is PassReason.APPLY and kinds & {ConditionKind.MISTAKE, ConditionKind.RIVAL}:
                self._schedule.look_in(0)
        has_units = unitwatch.are_owed(self._host) or unitwatch.are_watched(self._host)
        self._schedule.plan_owed_work(has_units, afresh=result.disturbed)

    def _show(self, result: PassResult) -> None:
        if result.verdict:
            self._last = result
            self._say(result.text(sys.maxsize), result.text(STATUS_LENGTH), result.verdict.state)

    def _say(self, text: str, short: str, state: State) -> None:
        if text != self._shown:
            log.forget_warnings(except_for=[])
            _LOG_LEVELS.get(state, log.info)(text)
        self._shown = text
        self._notifier.send(STATUS="; ".join([short, *self._settings.overridden]))

    def _release_boot(self) -> None:
        if not self._ready:
            self._ready = True
            self._notifier.send(READY=1)

    def _beat(self) -> None:
        """Show that the daemon lives: in its record, which a full /run may have refused, and in the metrics."""
        if time.monotonic() < self._next_heartbeat or not record_daemon(self._host, relevant(os.environ)):
            return
        self._next_heartbeat = time.monotonic() + HEARTBEAT
        if self._last.verdict:
            write_metrics_again(self._host, self._settings)

    def _keep_deadlines(self) -> None:
        now = time.monotonic()
        if not self._ready and now - self._progressed > STALL:
            log.error(f"no progress for {STALL:g} s; letting the boot go on")
            self._release_boot()
        if self._child and self._has_stalled(self._child):
            log.error("abandoning a pass that has stalled")
            self._child.signal(signal.SIGKILL)
            self._child.heard = now
        if now >= self._next_watchdog and (period := os.environ.get("WATCHDOG_USEC", "")).isdecimal():
            self._next_watchdog = now + int(period) / 4e6
            self._notifier.send(WATCHDOG=1)

    def _has_stalled(self, child: RunningPass) -> bool:
        """Every wait in a pass has its own deadline, so this catches only the unforeseen."""
        settings = self._settings
        waits = (settings.lock_timeout, settings.unit_timeout, settings.hook_timeout, 8 * settings.driver_timeout)
        return time.monotonic() - child.heard > STALL + max(waits)

    def _stop(self) -> None:
        """Let a pass finish its GPU and start its units, however slow the driver is. The partitions stay."""
        self._ready = True
        self._notifier.send(STOPPING=1)
        if self._child:
            self._child.signal(signal.SIGTERM)
        while self._child and not self._has_stalled(self._child):
            self._extend_timeout()
            self._listen([], TICK)

        if not self._child and (
            self._settings.metrics_file or stored_drain.is_open(self._host) or unitwatch.are_owed(self._host)
        ):
            self._start(PassReason.STOP)
            deadline = time.monotonic() + LAST_PASS_TIMEOUT
            while self._child and time.monotonic() < deadline:
                self._listen([], TICK)
        self._cluster_watch.end()
        record_daemon(self._host, None)


def _is_unasked_start(host: Host) -> bool:
    """After an upgrade, or a crash of the last daemon."""
    try:
        host.path(UPGRADE_MARK).unlink()
    except OSError:
        return bool(store.load(host, DaemonInfo).process)
    return True
