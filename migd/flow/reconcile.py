"""One run: recover, observe, plan, journal, stop, change, verify, start.

Callers hold the lock for `reconcile`, and have let go of it for `finish`.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from migd.core import saved as saved_layouts
from migd.core.errors import Busy, DriverError, Impossible, Interrupted, MigdError, ModePending, refuse
from migd.core.model import Gpu, losses
from migd.core.planner import Target, snapshot
from migd.edges import caps, locks, log, process, store
from migd.flow import describe, hooking, records, units
from migd.flow.change import Changer
from migd.flow.machine import Machine
from migd.flow.request import Outcome, Request
from migd.flow.survey import DRM, Aim, Survey, survey
from migd.formats import checkpoint

_FATAL_FOR_THE_RUN = ("NO_PERMISSION", "OPERATING_SYSTEM", "DRIVER_NOT_LOADED")


def reconcile(machine: Machine, request: Request) -> Outcome:
    """Never raises one of migd's own errors: they are in the outcome."""
    began = time.monotonic()
    run = _Run(machine, request)
    outcome, hooks_began = run.outcome, False
    first = not records.same_driver(machine.host)
    try:
        with _collected(outcome):
            if request.select:
                hooking.run(machine, request, "apply-start", {})
                hooks_began = True
                if request.mode_only:
                    run.undo_leftovers()  # this run will not see to their instances
                run.apply(Aim(machine, request))
        with _collected(outcome):
            run.undo_leftovers()
        machine.driver.release()
        run.publish()
        with _collected(outcome):
            if hooks_began and outcome.gpus is not None:
                hooking.run(machine, request, "post-apply", hooking.after(outcome, first))
                run.journal.untold = []
    finally:
        with _collected(outcome):
            run.give_back()
    with _collected(outcome):
        if hooks_began:
            hooking.run(machine, request, "apply-exit", hooking.after(outcome, first))
    outcome.seconds = time.monotonic() - began
    return outcome


def finish(machine: Machine, outcome: Outcome) -> None:
    """See the units come back, and end a drain unless the change is still to come."""
    with _collected(outcome), suppress(Interrupted):
        if machine.systemd and outcome.starting and not process.stopping():
            outcome.unstarted = units.await_starts(machine.systemd, outcome.starting, machine.settings.unit_timeout)
            if outcome.unstarted:
                raise MigdError(f"{', '.join(outcome.unstarted)} did not start again; see `systemctl status`")
    waits = outcome.request.patient and outcome.exit_code == Busy.exit_code
    if not (waits or outcome.half_done or any(isinstance(error, ModePending) for error in outcome.errors)):
        with _collected(outcome):
            hooking.undrain(machine, outcome.request, hooking.after(outcome, False))


def probe(machine: Machine, request: Request, drain: bool) -> Survey:
    """A look without the lock, for previews and for waiting until a GPU is free."""
    aim = Aim(machine, request)
    return survey(machine, aim, aim.in_creation_order(machine.observe()), drain)


@contextmanager
def _collected(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except MigdError as error:
        outcome.errors.append(error)


class _Run:
    def __init__(self, machine: Machine, request: Request) -> None:
        self.machine, self.outcome = machine, Outcome(request)
        self.journal = store.load(machine.host, store.Journal)
        self.unfinished = checkpoint.load(self.journal.devices)  # GPUs as they were before a change began
        self.leftovers = set(self.unfinished)  # of those, the ones that an earlier run began
        self.restart: list[str] = []
        self.outcome.news = {int(index) for index in self.journal.untold if index.isdecimal()}
        if self.journal.devices or self.journal.start or self.journal.modules:
            machine.report("recovering from a run that did not finish")

    def apply(self, aim: Aim) -> None:
        machine, outcome = self.machine, self.outcome
        outcome.gpus = aim.in_creation_order(machine.observe())
        found = self._survey(aim, drain=True)
        if found.disruptive and self._clear_the_way(aim.request, found):
            outcome.gpus = aim.in_creation_order(machine.observe())
            found = self._survey(aim, cleared=True)
        outcome.selected = found.plan.indexes
        for change in found.plan.selected:
            if not change.needed:
                self._settled(change.gpu)
        errors = len(outcome.errors)
        if found.plan.changes:
            with locks.gpus_lock(machine.host, machine.settings.driver_timeout, changing=True):
                self._change(aim, found)
        outcome.reached = len(outcome.errors) == errors
        outcome.in_place = outcome.reached and not found.plan.lost
        outcome.errors += map(DriverError, losses(found.plan.lost))

    def _survey(self, aim: Aim, drain: bool = False, cleared: bool = False) -> Survey:
        process.check_stop()
        found = survey(self.machine, aim, self.outcome.gpus or (), drain, cleared)
        if found.blockers:
            raise Busy(found.blockers)
        return found

    def _clear_the_way(self, request: Request, found: Survey) -> bool:
        """Stop units, run the hooks and unload the module. Says whether there was anything to do."""
        machine, journal, changes = self.machine, self.journal, found.disruptive
        due = {
            "pre-apply-mode": any(change.switches_mode for change in changes),
            "pre-apply-config": any(change.steps for change in changes),
        }
        hooks = [name for name, applies in due.items() if applies and request.hooks.get(name)]
        self.restart = found.restart
        if not (found.stop or hooks or found.unload_drm):
            return False
        self.outcome.disturbed = True
        machine.driver.release()
        names = [unit.name for unit in found.stop]
        journal.start = list(dict.fromkeys(journal.start + names))
        journal.modules = [DRM] if found.unload_drm else journal.modules
        self._save_journal()
        if machine.systemd and names:
            machine.report(f"stopping {', '.join(names)}")
            self.outcome.stopped += names
            units.stop(machine.systemd, found.stop, machine.settings.unit_timeout)
        for name in hooks:
            hooking.run(machine, request, name, found.facts)
        if found.unload_drm:
            machine.report(f"unloading {DRM}")
            self._tool("rmmod", DRM)
        return True

    def _change(self, aim: Aim, found: Survey) -> None:
        outcome, gpus = self.outcome, found.plan.gpus
        changer = Changer(self.machine, gpus, found.holders, aim.request.skip_reset)
        wanted = {change.gpu.index: change.target for change in found.plan.changes}

        def target(gpu: Gpu) -> Target:
            if gpu.index not in wanted:
                return snapshot(gpus[gpu.index])  # a peer that has to share a reset
            if gpu.profiles == gpus[gpu.index].profiles:
                return wanted[gpu.index]
            selected = aim.select(changer.gpus)
            refuse(selected.problems, Impossible)
            if gpu.index not in selected.targets:
                raise Impossible(f"{aim.request.label} does not fit the profiles that the driver now lists")
            return selected.targets[gpu.index]

        group = found.resets if found.linked else []
        batches = [group] * bool(group) + [[index] for index in wanted if index not in group]
        self.journal.restart = list(dict.fromkeys(self.journal.restart + self.restart))
        try:
            for batch in batches:
                process.check_stop()
                before = {index: self._remember(gpus[index]) for index in batch}
                self._note_news(batch)
                self._save_journal()
                errors = changer.change(batch, target, before)
                outcome.errors += dict.fromkeys(errors.values())
                for index in set(batch) - changer.stranded:
                    self._settled(gpus[index])
                outcome.changed += [n for n in batch if n in wanted and _took(errors.get(n)) and n in changer.touched]
                codes = [error.code for error in errors.values() if isinstance(error, DriverError)]
                if self.machine.driver.hung or any(code in _FATAL_FOR_THE_RUN for code in codes):
                    break
        finally:
            unknown = "a change of it did not finish"  # so the last reading may be stale
            outcome.gpus = tuple(
                replace(g, lost=unknown, instances=()) if g.index in changer.stranded else g for g in changer.gpus
            )
            outcome.touched = sorted({*outcome.touched, *changer.touched})
            outcome.disturbed |= bool(changer.touched)
            outcome.created += changer.created
            outcome.destroyed += changer.destroyed

    def _note_news(self, batch: list[int]) -> None:
        self.outcome.news.update(batch)
        if self.outcome.request.hooks.get("post-apply"):
            self.journal.untold = [str(index) for index in sorted(self.outcome.news)]

    def _remember(self, gpu: Gpu) -> Target:
        """Journal how a GPU is, unless an earlier run knew better. Gives the target for a rollback."""
        self.leftovers.discard(gpu.uuid)
        try:
            if gpu.uuid in self.unfinished:
                return saved_layouts.target(self.unfinished[gpu.uuid], gpu)
        except Impossible as error:
            log.warning(f"{gpu}: cannot use the journal's record of it: {error}")
        self.unfinished[gpu.uuid] = saved_layouts.save(gpu)
        return snapshot(gpu)

    def _settled(self, gpu: Gpu) -> None:
        self.unfinished.pop(gpu.uuid, None)
        self.leftovers.discard(gpu.uuid)

    def undo_leftovers(self) -> None:
        """Put back the GPUs that a crashed run left half done and this one has not seen to."""
        outcome = self.outcome
        if not self.leftovers or self.machine.driver.hung or any(isinstance(e, Interrupted) for e in outcome.errors):
            return
        saved = {uuid: self.unfinished[uuid] for uuid in self.leftovers}
        select = partial(saved_layouts.select, saved, origin="the journal", all_present=False)
        back = Request("the layout before", select, outcome.request.hooks, outcome.request.variables)
        verdict = outcome.selected, outcome.reached, outcome.in_place
        try:
            self.apply(Aim(self.machine, back))
        except Impossible as error:
            log.warning(str(error))
        except Busy as error:  # no fault of this run; the journal keeps it for the next
            log.warning(f"a GPU that an earlier run left half done cannot be put back yet:\n{error}")
            return
        finally:
            outcome.selected, outcome.reached, outcome.in_place = verdict
        for uuid in self.leftovers:  # no longer in this node
            del self.unfinished[uuid]

    def publish(self) -> None:
        host, gpus = self.machine.host, self.outcome.gpus
        if gpus is not None:
            table = caps.minors(host)
            caps.ensure_nodes(host, gpus, table)
            store.save(host, store.Seen(describe.node(host, gpus, table)))

    def give_back(self) -> None:
        """Load and start what this run, or one that crashed, unloaded and stopped."""
        machine, journal = self.machine, self.journal
        try:
            if DRM in journal.modules:
                with _collected(self.outcome):
                    self._tool("modprobe", DRM)
                    journal.modules = []
            if machine.systemd and (journal.start or journal.restart):
                queued, refusals = units.queue_starts(machine.systemd, journal.start, journal.restart)
                self.outcome.starting = queued
                self.outcome.errors += map(MigdError, refusals)
                if queued:
                    machine.report(f"starting {', '.join(queued)}")
            journal.start, journal.restart = [], []
        finally:
            self.outcome.half_done = bool(self.unfinished)
            self._save_journal()

    def _save_journal(self) -> None:
        self.journal.devices = checkpoint.dump(self.unfinished)
        store.save(self.machine.host, self.journal)

    def _tool(self, *argv: str) -> None:
        try:
            status, output = self.machine.host.run(list(argv), self.machine.settings.driver_timeout)
        except TimeoutError:
            status, output = 1, "it did not finish in time"
        if status:
            raise MigdError(f"`{' '.join(argv)}` failed: {output}")


def _took(error: MigdError | None) -> bool:
    return error is None or isinstance(error, ModePending)
