"""Named slices and leases: what follows a slice through a change, and what holds one."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from migd.consumers import unitgraph
from migd.consumers.protocol import ChangeSummary, Consumer
from migd.consumers.units import Units
from migd.core import blockers, saved
from migd.core.blockers import Allocation, Impact, Inspection, Stop
from migd.core.errors import Busy, MigdError, errors_of
from migd.core.model import Gpu
from migd.core.planner import Change, Plan, Selected, Target
from migd.core.slices import (
    Claim,
    NamedSlices,
    Renaming,
    SlicePosition,
    as_called_now,
    assign_positions,
    claims_of,
    name_of_unit,
    names_on_gpu,
    positions_of,
    renamings,
    replacing_names,
    slice_unit,
    uuids_by_name,
)
from migd.gpu import holders, inventory
from migd.gpu.machine import Machine
from migd.slices import cdi, leases
from migd.state import names as stored_names
from migd.state import store
from migd.state import units as stored_units
from migd.state.node import LastGood
from migd.state.units import AwaitedUnit, Stage
from migd.system import log


class Names(Consumer):
    name = "names"

    def __init__(self, machine: Machine, units: Units) -> None:
        self._machine, self._host, self._units = machine, machine.host, units
        self._named: NamedSlices = stored_names.named_slices(self._host, stored_names.CurrentNames)
        self._last_good = stored_names.named_slices(self._host, stored_names.LastGoodNames)
        self._withdrawn: set[str] = set()
        self.renamings: list[str] = []  # what this run has done to the names
        self._arrived: set[str] = set()

    def keeping(self, selected: Selected, gpus: Sequence[Gpu]) -> Selected:
        """Ask the planner to keep each slice whose name is wanted again, for a slice of the same kind."""
        uuid_of = uuids_by_name(self._named, gpus)
        targets = {}
        for index, target in selected.targets.items():
            gpu = gpus[index]
            here = names_on_gpu(self._named, gpu)
            claims = [claim for claim in claims_of(target.names or (), gpu) if claim.name in here]
            staying = [claim.name for claim in claims if claim.name in uuid_of and claim.accepts(here[claim.name])]
            targets[index] = replace(target, keep=frozenset(uuid_of[name] for name in staying))
        return replace(selected, targets=targets)

    def advise(self, plan: Plan) -> Iterable[str]:
        targets = {change.gpu.index: change.target for change in plan.selected}
        for name, position in self._displaced(Impact(plan.gpus, tuple(plan.disruptive), (), (), targets)).items():
            if position:
                yield f"the UUID of {name} will change, as it gets another slice; services bound to it will restart"
            else:
                yield f"the name {name} will go, and its UUID with it; services bound to it will stop"

        yield from self._on_jobs(plan.gpus, renamings(self._named, *self._planned(plan.gpus, plan.changes, targets)))

    def preview(self, plan: Plan) -> tuple[list[str], NamedSlices, tuple[Stop, ...]]:
        """What a plan does to the names, where they are afterwards, and the units that stop for that."""
        targets = {change.gpu.index: change.target for change in plan.selected}
        after, gpus = self._planned(plan.gpus, plan.changes, targets)
        found = renamings(self._named, after, gpus)
        stops = self._units.going_down([slice_unit(renaming.name) for renaming in found if renaming.before])
        return [renaming.describe(plan.gpus) for renaming in found], after, stops

    def awaiting(self, plan: Plan, held: Collection[int]) -> set[int]:
        """The GPUs whose change would take away a name that is to get its new slice on one of those that are held."""
        found, waiting = set[int](), set(held)
        while waiting:
            targets = [change.target for change in plan.selected if change.gpu.index in waiting]
            coming = {named.name for target in targets for named in target.names or ()}
            cards = {position.gpu for name, position in self._named.items() if name in coming}
            waiting = {change.gpu.index for change in plan.selected if change.gpu.uuid in cards} - found - set(held)
            found |= waiting
        return found

    def still_serving(self, plan: Plan, held: Collection[int]) -> frozenset[str]:
        """The named slices of the GPUs that wait only for a name's sake. They are of no use unless they can be had."""
        return frozenset(uuids_by_name(self._named, [plan.gpus[index] for index in self.awaiting(plan, held)]).values())

    def _on_jobs(self, gpus: Sequence[Gpu], found: Sequence[Renaming]) -> Iterator[str]:
        """A warning for each name that lands on somebody's job, since no slice of its kind is free."""
        landing = {renaming.after: renaming.name for renaming in found if renaming.after}
        jobs = [*leases.find(self._host, gpus), *holders.jobs(self._host, gpus)] if landing else []
        for gpu in gpus:
            ids = {c.uuid: (gpu.index, i.id, c.id) for i in gpu.instances for c in i.computes}
            for position, uuid in positions_of(gpu).items():
                there = [
                    job for job in jobs if position in landing and (job.gpu, job.instance, job.compute) == ids[uuid]
                ]
                for job in blockers.once_each(there):
                    yield f"the name {landing[position]} gets a slice that is not free: {job.describe()}"

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        found = replace(found, leases=tuple(leases.find(self._host, impact.gpus)))

        uuid_of = uuids_by_name(self._named, impact.gpus)
        displaced = {name: uuid_of[name] for name in self._displaced(impact)}
        if impact.second_look:
            # A job that came meanwhile can turn the plan against a slice whose services and devices are still there.
            missed = [name for name in displaced if name not in self._withdrawn]
            late = [Allocation(f"the name {name}", frozenset([displaced[name]])) for name in missed]
            return replace(found, allocations=(*found.allocations, *late))
        displaced |= self._vanished(impact)
        return replace(
            found,
            stop_units=(*found.stop_units, *map(slice_unit, displaced)),
            displaced=displaced,
            prepares=found.prepares or bool(displaced),
        )

    def _vanished(self, impact: Impact) -> dict[str, str]:
        """The published names whose slices went behind migd's back, or will go unseen with an unreadable GPU's.

        A new slice would inherit their device numbers.
        """
        present = uuids_by_name(self._named, impact.gpus)
        lost = {gpu.uuid for gpu in impact.gpus if gpu.fault and gpu.index not in impact.whole_gpus}
        published = stored_names.uuids(self._host)
        missing = [name for name, position in self._named.items() if name not in present and position.gpu not in lost]
        return {name: published[name] for name in missing if name in published}

    def _displaced(self, impact: Impact) -> dict[str, SlicePosition | None]:
        """The names that will not keep their slice, each with the position that it gets instead."""
        gpus, changes, going = impact.gpus, impact.changes, impact.devices
        uuid_of = uuids_by_name(self._named, gpus)
        if not uuid_of:
            return {}
        named, after = self._planned(gpus, changes, impact.targets)
        present = uuids_by_name(named, after)
        return {
            name: named[name] if name in present else None
            for name, uuid in uuid_of.items()
            if uuid in going or named.get(name) != self._named[name]
        }

    def _planned(
        self, gpus: Sequence[Gpu], changes: Sequence[Change], targets: Mapping[int, Target]
    ) -> tuple[NamedSlices, list[Gpu]]:
        """The names and the GPUs once these changes are made."""
        layouts = {change.gpu.index: change.after for change in changes}
        after = [replace(gpu, instances=layouts.get(gpu.index, gpu.instances)) for gpu in gpus]
        return self._assigned(after, targets, [change.gpu.index for change in changes if change.steps]), after

    def prepare(self, impact: Impact, found: Inspection) -> None:
        """The bound services have stopped. A later slice reuses the device numbers, so the files go now too."""
        self._withdrawn |= set(found.displaced)
        if found.displaced:
            self._write_files(impact.gpus, leave_out=self._withdrawn)

    def assign(self, summary: ChangeSummary, targets: Mapping[int, Target]) -> None:
        """Give each name its slice on the GPUs as they are now, and store that. `targets` are all of the goal's."""
        gpus, touched = summary.gpus or (), summary.touched
        asked = {index for index, target in targets.items() if target.names is not None and not gpus[index].fault}
        rebuilt = [gpu.index for gpu in gpus if summary.first or gpu.index in touched]
        # All or none: in a run that was held up or failed, a GPU that needed no change keeps its names as well.
        whole = asked <= summary.reached.keys() or (summary.first and not summary.waited)
        changed = {index: target for index, target in summary.reached.items() if index in touched}
        # A name that a changed GPU has given up must not wait for the rest of a roll, if its new slice is there.
        left = {name for index in changed for name in names_on_gpu(self._named, gpus[index])}
        changed |= {
            index: target for index, target in summary.reached.items() if left & {n.name for n in target.names or ()}
        }
        named = self._assigned(gpus, summary.reached if whole else changed, rebuilt)
        try:
            self._stop_what_is_still_bound(gpus, named)
        except MigdError:
            named = self._assigned(gpus, changed, rebuilt)  # a service that runs on keeps its slice, if that is there
            raise
        finally:
            # After a boot every name comes anew, which is no change.
            self._note(gpus, renamings(self._named or (self._last_good if summary.first else {}), named, gpus))
            self._take(gpus, named)

    def as_they_are(self) -> list[stored_names.StoredName]:
        return stored_names.as_rows(self._named, {})

    def put_back(self, gpus: Sequence[Gpu], before: Sequence[stored_names.StoredName]) -> None:
        """As they were before a switch that is not saved."""
        named = {row.name: row.position for row in before}
        if named != self._named:
            self._stop_what_is_still_bound(gpus, named)
            self._take(gpus, named)

    def _take(self, gpus: Sequence[Gpu], named: NamedSlices) -> None:
        uuid_of = uuids_by_name(named, gpus)
        self._arrived |= {name for name, _ in uuid_of.items() - stored_names.uuids(self._host).items()}
        self._named = named
        stored_names.save(self._host, stored_names.CurrentNames, named, uuid_of)

    def _note(self, gpus: Sequence[Gpu], found: Sequence[Renaming]) -> None:
        self.renamings += [renaming.describe(gpus) for renaming in found]
        for warning in self._on_jobs(gpus, found):
            log.warning(warning)

    def _assigned(self, gpus: Sequence[Gpu], targets: Mapping[int, Target], rebuilt: Sequence[int]) -> NamedSlices:
        """The names once these targets are reached. On any other GPU, each name stays with its position."""
        by_gpu: dict[str, NamedSlices] = {}
        for index, target in targets.items():
            gpu = gpus[index]
            if gpu.fault:
                continue
            if target.names is not None:
                by_gpu[gpu.uuid] = self._assign(gpu, claims_of(target.names, gpu))
            elif target.layout is not None and index in rebuilt:
                by_gpu[gpu.uuid] = self._carried_over(gpu)
        return replacing_names(self._named, by_gpu)

    def _carried_over(self, gpu: Gpu) -> NamedSlices:
        """For a checkpoint or a fallback, which has placements and no names."""
        if self._has_last_good_layout(gpu):
            # A name that has gone to another card since then stays there, and so do the services on it.
            elsewhere = self._named.keys() - names_on_gpu(self._named, gpu).keys()
            earlier = as_called_now(names_on_gpu(self._last_good, gpu), [gpu])
            return self._assign(gpu, [Claim(name, earlier[name].profile) for name in earlier if name not in elsewhere])
        here = as_called_now(names_on_gpu(self._named, gpu), [gpu])
        given = self._assign(gpu, [Claim(name, position.profile) for name, position in here.items()])
        return {name: position for name, position in here.items() if position not in given.values()} | given

    def _assign(self, gpu: Gpu, claims: Sequence[Claim]) -> dict[str, SlicePosition]:
        if not claims:
            return {}
        # A new name should not land on a colleague's job while an idle slice would do.
        jobs = [(job.instance, job.compute) for job in gpu.processes]
        busy = {c.uuid for i in gpu.instances for c in i.computes if (i.id, c.id) in jobs}
        slices = positions_of(gpu)
        existing = {position: uuid for position, uuid in slices.items() if uuid}  # one that is only planned has no UUID
        in_use = [position for position, uuid in existing.items() if uuid in busy or leases.is_leased(self._host, uuid)]
        now, earlier = as_called_now(self._named, [gpu]), as_called_now(self._last_good, [gpu])
        return assign_positions(claims, slices, now, earlier, in_use)

    def _has_last_good_layout(self, gpu: Gpu) -> bool:
        def places(layout: saved.SavedGpu) -> set[tuple[int, int, frozenset[int | None]]]:
            return {(i.enum, i.start, frozenset(c.start for c in i.computes)) for i in layout.instances}

        stored = store.load(self._host, LastGood).devices.get(gpu.uuid)
        return stored is not None and places(stored) == places(saved.save(gpu))

    def _stop_what_is_still_bound(self, gpus: Sequence[Gpu], named: NamedSlices) -> None:
        """A name can move or go with no change to any GPU, and then nothing has been prepared."""
        after, lost = uuids_by_name(named, gpus), {gpu.uuid for gpu in gpus if gpu.fault}
        stale = [
            name
            for name, uuid in stored_names.uuids(self._host).items()
            if after.get(name) != uuid or named[name] != self._named.get(name) or name in self._withdrawn
        ]
        # A GPU that cannot be read may still be running its jobs. Only a name that leaves it takes its services along.
        stale = [name for name in stale if name not in named or named[name].gpu not in lost]
        stale += [name for name, position in self._named.items() if named.get(name) != position and name not in stale]
        stops = self._units.going_down([slice_unit(name) for name in stale]) if stale else ()
        if not stops:
            return
        jobs = Impact(tuple(gpus), (), (), tuple(holders.jobs(self._host, gpus)))
        if in_the_way := blockers.find(jobs, Inspection(stops=stops, leases=tuple(leases.find(self._host, gpus)))):
            raise Busy(in_the_way, "a name cannot move, since more would stop than the services that are bound to it")
        # A name on a lost card has no file, and without its EnvironmentFile= a service cannot run its ExecStop=.
        stored_names.publish_blanks(self._host, stale)
        self._units.stop(stops)

    def announce(self, summary: ChangeSummary) -> None:
        """Write the files through which leases, services and containers find their slices."""
        gpus = summary.gpus or ()
        self._record_last_good(summary)
        leases.offer(self._host, gpus)
        self._units.journal.reopen()  # the new slices are on record by now
        errors = errors_of(lambda: self._write_files(gpus))
        self._park_units(uuids_by_name(self._named, gpus).keys())
        if errors:
            raise errors[0]

    def _park_units(self, names: Collection[str]) -> None:
        """Owe a start to the units whose named slices exist, and park those that would miss one."""
        host, systemd, journal = self._host, self._machine.systemd, self._units.journal
        if not systemd:
            return
        parked = stored_units.load(host).at(Stage.NO_SLICE)
        owed = list(dict.fromkeys([*journal.start, *parked, *unitgraph.waiting_for(systemd, names, self._arrived)]))
        if not parked and owed == journal.start and not any(map(name_of_unit, owed)):
            return
        removed = [unit.name for unit in systemd.units(parked) if unit.load != "loaded"]
        owed = [unit for unit in owed if unit not in removed]
        lacking = unitgraph.lacking_a_slice(systemd, owed, names)
        if newly := [unit for unit in lacking if unit not in parked]:
            self._machine.report(f"leaving {', '.join(newly)} stopped, for lack of a named slice")
        # Each unit is in one of the two records at every moment, so that a crash forgets none.
        journal.owe_units(owed)
        with stored_units.editing(host) as record:
            record.units = {name: unit for name, unit in record.units.items() if name not in parked}
            record.units |= dict.fromkeys(lacking, AwaitedUnit(Stage.NO_SLICE))
        journal.start = [unit for unit in owed if unit not in lacking]

    def _record_last_good(self, summary: ChangeSummary) -> None:
        """Only the selection's names are for the next boot. Its label and placements have just been stored."""
        if not self._named and not self._last_good:
            return
        last = store.load(self._host, LastGood)
        by_gpu = {}
        for gpu in summary.gpus or ():
            target = summary.reached.get(gpu.index)
            if not target or target.names is None:
                continue
            here = names_on_gpu(self._named, gpu)
            is_selection = (target.label, target.origin.rpartition(":")[0]) == (last.label, last.file)
            if (
                is_selection
                and here.keys() == {named.name for named in target.names}
                and self._has_last_good_layout(gpu)
            ):
                by_gpu[gpu.uuid] = here
        self._last_good = replacing_names(self._last_good, by_gpu)
        stored_names.save(self._host, stored_names.LastGoodNames, self._last_good, {})

    def _write_files(self, gpus: Sequence[Gpu], leave_out: Iterable[str] = ()) -> None:
        gone = set(leave_out)
        uuid_of = {name: uuid for name, uuid in uuids_by_name(self._named, gpus).items() if name not in gone}
        stored_names.publish(self._host, uuid_of)
        described = inventory.describe(self._host, gpus) if uuid_of and self._machine.settings.cdi else []
        cdi.publish(self._host, described, gone)


def services_without_a_name(machine: Machine) -> list[str]:
    """For `status` and `doctor`."""
    if not machine.systemd:
        return []
    parked = stored_units.load(machine.host).at(Stage.NO_SLICE)
    found = unitgraph.orphans(machine.systemd, stored_names.published(machine.host), parked)
    return [f"{unit} is bound to the name {name}, and no slice has that name" for unit, name in found.items()]
