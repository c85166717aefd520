"""One pass of the daemon: decide what the selection calls for, and do it. Runs in a child process."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from migd.core import saved as saved_layouts
from migd.core import settings as conf
from migd.core.errors import BadInput, Busy, DriverError, Impossible, Interrupted, MigdError, RebootNeeded
from migd.core.hooks import Hooks
from migd.core.model import losses
from migd.daemon import boot, watch
from migd.daemon.messages import Job, Result
from migd.edges import log, process, store, sysfs, systemd
from migd.edges.conf import load_settings
from migd.edges.host import Host
from migd.flow import describe, inputs, records, status
from migd.flow.inputs import Selection
from migd.flow.machine import Machine
from migd.flow.reconcile import finish, probe, reconcile
from migd.flow.request import Outcome, Request
from migd.formats import checkpoint


def run(host: Host, job: Job, report: Callable[[str], None], settled: Callable[[Result], None]) -> Result:
    """`settled` hears the result as soon as consumers may start, before any of them is awaited."""
    with Machine(host, load_settings(host, os.environ), report) as machine:
        for warning in (*machine.settings.warnings, *machine.settings.overridden):
            log.warning(warning)
        current = _Pass(machine, job)
        try:
            result = current.run(settled)
        except Interrupted as error:
            return Result("pending", str(error))
        except MigdError as error:  # the lock could not be had
            current.read()
            return current.conclude("failed", str(error), retry="backoff")
        if result.ready and not process.stopping():
            boot.revive_gate(machine)
        return result


@dataclass
class _Pass:
    machine: Machine
    job: Job
    selection: Selection = field(default_factory=lambda: Selection("", "", None, None))
    hooks: Hooks = field(default_factory=dict)

    def run(self, settled: Callable[[Result], None]) -> Result:
        machine = self.machine
        if self.job.kind == "unloaded":
            self.read()
            if not self.selection.label:
                return self.conclude("unselected")
            return self.conclude("failed", "the NVIDIA driver was unloaded; waiting for it", retry="driver")
        if self.job.kind in ("probe", "drift", "resume") and (result := self._look()):
            return result
        with machine.locked():
            # Read only now: a `switch` that held the lock may have changed the selection.
            self.read()
            if self.job.kind != "withdraw" and watch.signature(machine.host, machine.settings) != self.job.signature:
                return Result("applying", "the configuration is being edited", retry="soon")
            outcome, conclude = self._apply()
            records.count(machine.host, outcome, failed=bool(self.selection.error))
            result = conclude()
            if self.job.booting and boot.reboot_once(machine, outcome):
                return replace(result, rebooting=True)
        holds_boot = self.job.booting and result.retry in ("driver", "probe") and not result.disturbed
        if holds_boot or self.job.kind == "withdraw":
            outcome.starting = []  # their starts are queued behind migd's own job
        settled(result)
        errors = len(outcome.errors)
        finish(machine, outcome)
        if len(outcome.errors) > errors:
            result = conclude()
        return result

    def read(self) -> None:
        machine = self.machine
        machine.settings = load_settings(machine.host, os.environ)
        self.selection = inputs.load_selection(machine.host, machine.settings)
        try:
            self.hooks = inputs.load_hooks(machine.host, machine.settings)
        except BadInput as error:
            self.hooks = inputs.shipped_hooks(machine.host, machine.settings)
            if self.selection.label and not self.selection.error:
                self.selection = self.selection._replace(error=error)

    def _request(self) -> Request:
        host, settings, layout = self.machine.host, self.machine.settings, self.selection.layout
        hooks_file = host.setting_path(settings, "hooks_file", conf.HOOKS_FILE)
        variables = {
            "MIG_PARTED_SELECTED_CONFIG": self.selection.label,
            "MIG_PARTED_CONFIG_FILE": str(inputs.config_paths(host, settings)[0]),
            "MIG_PARTED_HOOKS_FILE": str(hooks_file),
            **{f"MIG_PARTED_{flag}": "false" for flag in ("DEBUG", "MODE_CHANGE_ONLY", "SKIP_RESET")},
        }
        return Request(self.selection.label, layout and layout.select, self.hooks, variables, patient=True)

    def _look(self) -> Result | None:
        """A look with no lock and no hook but the scheduler's. Gives None if a full pass is called for."""
        machine = self.machine
        self.read()
        if self.selection.error or not self.selection.layout or records.standing(machine.host, self.selection):
            return None
        watching = self.job.kind != "probe"
        verdict = store.load(machine.host, store.Verdict)
        if watching and not self._was_in_place(verdict):
            return None
        repairs = not watching or (self.job.kind == "drift" and machine.settings.drift_action == "repair")
        try:
            found = probe(machine, self._request(), drain=repairs)
        except MigdError as error:
            if _driver_is_absent(error):
                return self.conclude("failed", str(error), retry="driver")
            if watching:  # it says nothing about the layout, so the verdict stands and the checks go on
                log.warning(f"cannot check for drift: {error}")
            return _result(verdict, "") if watching else None
        store.save(machine.host, store.Seen(describe.node(machine.host, found.plan.gpus)))
        if found.plan.lost and not found.plan.changes and watching:
            return self.conclude("failed", "\n".join(losses(found.plan.lost)), retry="backoff")
        if not found.plan.changes and watching:
            return _result(verdict, "") if verdict.in_place else self.conclude("in-place", in_place=True)
        if not repairs:
            return self.conclude("drifted", status.drift_reason([change.gpu.index for change in found.plan.changes]))
        if found.blockers:
            outcome = Outcome(self._request(), [Busy(found.blockers)])
            return _result(records.conclude_run(machine, self.selection, outcome), "probe")
        return None

    def _was_in_place(self, verdict: store.Verdict) -> bool:
        host = self.machine.host
        owed = store.load(host, store.Journal) != store.Journal() or store.load(host, store.Drained).drained
        settled = verdict.in_place or verdict.state == "drifted"
        return settled and verdict.fingerprint == self.selection.fingerprint and records.same_driver(host) and not owed

    def _apply(self) -> tuple[Outcome, Callable[[], Result]]:
        """Reconcile towards whatever is due. The function records the verdict, as often as it is called."""
        machine, host, selection = self.machine, self.machine.host, self.selection
        applied = store.load(host, store.Applied)
        if applied.manual and (self.job.forced or not records.standing(host, selection)):
            store.save(host, replace(applied, manual=""))
        if idle := self._reason_to_idle():
            return self._only_recover(*idle)

        problem = selection.error or (
            None if selection.layout else BadInput(f"{host.path(conf.CONF)} is empty or missing")
        )
        if not problem:
            outcome = reconcile(machine, self._request())
            problem = next((each for each in outcome.errors if isinstance(each, Impossible)), None)
            if not problem or not self._may_fall_back():
                records.note_selected(machine, selection, outcome)
                return outcome, lambda: _result(
                    records.conclude_run(machine, selection, outcome), _retry(outcome), outcome
                )
        if not self._may_fall_back():
            return self._only_recover("failed", str(problem))
        return self._fall_back(problem)

    def _reason_to_idle(self) -> tuple[str, str] | None:
        host, selection = self.machine.host, self.selection
        if self.job.kind == "withdraw":
            return "pending", "the daemon has stopped"
        if not selection.label and not selection.error:
            last = store.load(host, store.LastGood)
            if not (self.machine.settings.blank and last.selected):
                store.save(host, replace(last, selected=False))
                return "unselected", ""
        if systemd.rival_enabled(host):
            return "failed", status.RIVAL_REASON
        if not selection.error and (manual := records.standing(host, selection)):
            return "manual", records.manual_reason(manual)
        if not selection.error and not sysfs.gpus(host) and not sysfs.driver_identity(host):
            return status.no_gpus(host)
        return None

    def _only_recover(self, state: str, reason: str) -> tuple[Outcome, Callable[[], Result]]:
        outcome = reconcile(self.machine, replace(self._request(), select=None, patient=False))

        def conclude() -> Result:
            reasons = "\n".join(filter(None, [reason, outcome.reason]))
            verdict = records.conclude(self.machine, self.selection, "failed" if outcome.errors else state, reasons)
            return _result(verdict, "backoff" if outcome.errors or outcome.half_done else "", outcome)

        return outcome, conclude

    def _may_fall_back(self) -> bool:
        """Only while nothing else has been applied since the driver was loaded; later, a bad edit changes nothing."""
        host = self.machine.host
        return store.load(host, store.LastGood).selected and not (
            sysfs.driver_identity(host) and records.same_driver(host)
        )

    def _fall_back(self, problem: MigdError) -> tuple[Outcome, Callable[[], Result]]:
        machine, last = self.machine, store.load(self.machine.host, store.LastGood)
        machine.report(f"applying the last good layout, {last.label}")
        select = partial(saved_layouts.select, checkpoint.load(last.devices), origin=last.label, all_present=False)
        request = self._request()
        variables = {**request.variables, "MIG_PARTED_SELECTED_CONFIG": last.label}
        outcome = reconcile(machine, replace(request, label=last.label, select=select, variables=variables))
        complete = outcome.in_place and len(outcome.selected) == len(last.devices)
        told = f"the last good layout, {last.label}, {'is in place' if complete else 'could not be applied in full'}"

        def conclude() -> Result:
            reason = "\n".join(filter(None, [str(problem), told, outcome.reason]))
            verdict = records.conclude(machine, self.selection, "fallback", reason, complete, outcome.holders)
            return _result(verdict, _retry(outcome).replace("probe", "backoff"), outcome)

        return outcome, conclude

    def conclude(self, state: str, reason: str = "", in_place: bool = False, retry: str = "") -> Result:
        return _result(records.conclude(self.machine, self.selection, state, reason, in_place), retry)


def _driver_is_absent(error: MigdError) -> bool:
    return isinstance(error, DriverError) and error.code == "DRIVER_NOT_LOADED"


def _retry(outcome: Outcome) -> str:
    if any(map(_driver_is_absent, outcome.errors)):
        return "driver"
    if outcome.exit_code == Busy.exit_code:
        return "probe"
    hopeless = all(isinstance(each, BadInput | RebootNeeded) for each in outcome.errors)
    return "" if (hopeless or (outcome.in_place and outcome.unstarted)) and not outcome.half_done else "backoff"


def _result(verdict: store.Verdict, retry: str, outcome: Outcome | None = None) -> Result:
    blockers = [process.identity(each["pid"]) for each in verdict.holders if each["pid"]]
    ready = verdict.in_place or verdict.state in status.WELL
    disturbed = bool(outcome and outcome.disturbed)
    return Result(verdict.state, verdict.reason, verdict.label, retry, ready, disturbed, blockers)
