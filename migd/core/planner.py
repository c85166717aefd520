"""From a GPU as it is and a target to the steps between them.

Preview, apply, verification, drift checks and rollback all use this one planner.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, replace
from typing import Literal, NamedTuple

from migd.core import capacity
from migd.core.errors import Impossible, refuse
from migd.core.frozen import frozen
from migd.core.model import Compute, Fault, Gpu, Holder, Instance, name_gpus
from migd.core.placement import InUse, Pins, Wanted, budget, mask_of, needs_of, place, satisfies
from migd.core.slices import SliceName


@frozen
class Target:
    """What one GPU should become. With neither `wanted` nor `layout`, only the mode matters."""

    enabled: bool
    wanted: Wanted | None = None
    layout: tuple[Instance, ...] | None = None  # exact placements in creation order; a wish beside `wanted`
    origin: str = ""  # the file and line that ask for it
    label: str = ""
    pins: Pins | None = None
    names: tuple[SliceName, ...] | None = None  # None: it says nothing about names, as a checkpoint does not
    keep: frozenset[str] = frozenset()  # the UUIDs of named slices, which should stay if they can
    pool: bool | None = None  # None: it says nothing about that, as a checkpoint does not

    @property
    def meaning(self) -> str:
        """What a label asks of the GPU, in whichever words and on whichever line. It is stored."""
        wanted = self.wanted and sorted((profile.enum, sizes) for profile, sizes in self.wanted.items())
        pins = sorted((profile.enum, start, sizes) for (profile, start), sizes in (self.pins or {}).items())
        return f"{self.enabled} {wanted} {pins} {sorted(named.name for named in self.names or ())} {self.pool}"


class Step(NamedTuple):
    action: Literal["create", "destroy"]
    instance: Instance
    compute: Compute | None = None  # None: the step is on the GPU instance itself

    def __str__(self) -> str:
        what = f"{self.instance.profile.name} at slice {self.instance.start}"
        return f"{self.action} {f'a {self.compute.slices}c compute instance in ' if self.compute else ''}{what}"


@frozen
class Change:
    gpu: Gpu
    target: Target
    after: tuple[Instance, ...]
    steps: tuple[Step, ...]
    awaits: tuple[Instance, ...] = ()  # the slices of pool jobs that have to end first; no step ever touches them

    @property
    def is_pool(self) -> bool:
        """Afterwards."""
        return _stays_a_pool(self.gpu, self.target)

    @property
    def is_exact(self) -> bool:
        """Whether compute instances must lie just where they are planned, as they did before."""
        return self.after == self.target.layout

    @property
    def switches_mode(self) -> bool:
        return self.gpu.mode != self.target.enabled

    @property
    def sets_mode(self) -> bool:
        """Also true where only a pending mode has to be withdrawn."""
        return self.switches_mode or self.gpu.pending != self.target.enabled

    @property
    def needs_reset(self) -> bool:
        return self.switches_mode and self.gpu.needs_reset

    @property
    def needed(self) -> bool:
        return self.sets_mode or bool(self.steps or self.awaits) or self.is_pool != self.gpu.is_pool

    def disturbs(self, holder: Holder) -> bool:
        """Whether this change takes away what the holder uses. A reset disturbs every holder besides."""
        if holder.gpu != self.gpu.index:
            return False
        if self.gpu.fault and holder.instance is not None:
            return True  # all its instances go, although none is known
        if self.switches_mode and holder.job:
            return True
        if holder.job and holder.instance in [instance.id for instance in self.awaits]:
            return True
        doomed = [step for step in self.steps if step.action == "destroy"]
        if holder.instance is None:
            return holder.job and bool(doomed)  # a job that the driver ties to no instance could be in any
        return any(
            step.instance.id == holder.instance
            and (not step.compute or step.compute.id == holder.compute or (holder.job and holder.compute is None))
            for step in doomed
        )


@frozen
class Selected:
    """What a layout asks of a node."""

    targets: dict[int, Target]  # by GPU index
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def only(self, indexes: Collection[int]) -> "Selected":
        targets = {index: target for index, target in self.targets.items() if index in indexes}
        return Selected(targets, self.warnings, self.problems)

    def refusing_pools(self, why: str) -> "Selected":
        """`why` says why this node can have none. If it is empty, nothing changes."""
        if why and (pools := [index for index, target in self.targets.items() if target.pool]):
            return Selected(self.targets, self.warnings, [*self.problems, f"{name_gpus(pools)}: {why}"])
        return self

    def without_pools(self) -> "Selected":
        """Also where a target says nothing about that."""
        return replace(self, targets={index: replace(target, pool=False) for index, target in self.targets.items()})

    def modes_only(self) -> "Selected":
        targets = {index: Target(target.enabled, origin=target.origin) for index, target in self.targets.items()}
        return Selected(targets, self.warnings, self.problems)


@frozen
class Plan:
    gpus: tuple[Gpu, ...]
    selected: tuple[Change, ...]  # one for each selected GPU that can be planned, even if it already matches
    faulty: tuple[Gpu, ...]  # the other selected GPUs
    warnings: tuple[str, ...]

    @property
    def changes(self) -> list[Change]:
        return [change for change in self.selected if change.needed]

    @property
    def disruptive(self) -> list[Change]:
        """The changes that others could notice. Withdrawing a pending mode is not one, nor opening a pool."""
        return [change for change in self.selected if change.switches_mode or change.steps or change.awaits]

    @property
    def indexes(self) -> list[int]:
        """Of every selected GPU, faulty or not."""
        return sorted(gpu.index for gpu in (*self.faulty, *(change.gpu for change in self.selected)))

    @property
    def in_place(self) -> bool:
        return not self.changes and not self.faulty


def snapshot(gpu: Gpu) -> Target:
    """The target that puts a GPU back as it is now."""
    return Target(bool(gpu.mode), layout=gpu.instances, pool=gpu.is_pool)


def plan_node(gpus: Sequence[Gpu], selected: Selected, holders: Sequence[Holder] = ()) -> Plan:
    """Plan every GPU, or refuse with every reason at once."""
    changes, faulty = [], []
    misfits: dict[tuple[str, str, str], list[int]] = {}
    for gpu in gpus:
        if not (target := selected.targets.get(gpu.index)):
            continue
        if gpu.fault and not _can_be_cleared(gpu, target):
            faulty.append(gpu)
            continue
        try:
            changes.append(plan_gpu(gpu, target, holders))
        except Impossible as error:
            misfits.setdefault((target.origin, gpu.name, str(error)), []).append(gpu.index)
    refuse(selected.problems + grouped(misfits), Impossible)
    return Plan(tuple(gpus), tuple(changes), tuple(faulty), tuple(selected.warnings))


def _can_be_cleared(gpu: Gpu, target: Target) -> bool:
    """Turning MIG off needs no reading of the instances, and may be the only way to be rid of one that spoils it."""
    return gpu.fault_kind is Fault.UNREADABLE and bool(gpu.mode) and not target.enabled


def grouped(findings: Mapping[tuple[str, str, str], list[int]]) -> list[str]:
    """One line for each (origin, model, finding), however many GPUs share it."""
    return [
        f"{origin and f'{origin}: '}{name_gpus(indexes)} ({model}): {text}"
        for (origin, model, text), indexes in findings.items()
    ]


def plan_gpu(gpu: Gpu, target: Target, holders: Sequence[Holder] = ()) -> Change:
    busy: InUse = frozenset(
        (holder.instance, compute)
        for holder in holders
        if holder.gpu == gpu.index and holder.instance is not None
        for compute in (None, holder.compute)
    )
    if not _stays_a_pool(gpu, target):
        after = _layout(gpu, target, busy, None)
        return Change(gpu, target, after, _steps(gpu.instances, after), gpu.pooled)
    try:
        after = _layout(gpu, target, busy, gpu.pooled)
    except Impossible:
        after = _layout(gpu, target, busy, ())  # if it does not fit even so, this raises with the reason
    return Change(gpu, target, after, _steps(gpu.instances, after), _crowded_out(gpu, after))


def _stays_a_pool(gpu: Gpu, target: Target) -> bool:
    return target.enabled and (gpu.is_pool if target.pool is None else target.pool)


def _crowded_out(gpu: Gpu, layout: Sequence[Instance]) -> tuple[Instance, ...]:
    """The jobs' slices that lie where this layout goes, or all of them if it lacks compute slices or engines."""
    if not gpu.pooled:
        return ()
    staying = [instance for instance in gpu.pooled if not mask_of([instance]) & mask_of(layout)]
    limit = budget(gpu.profiles)
    if any(need > most for need, most in zip(needs_of([*layout, *staying], len(limit)), limit, strict=True)):
        return gpu.pooled
    return tuple(instance for instance in gpu.pooled if instance not in staying)


def _layout(gpu: Gpu, target: Target, busy: InUse, pooled: Sequence[Instance] | None) -> tuple[Instance, ...]:
    if not target.enabled:
        return ()
    if target.wanted is None:
        return gpu.instances if target.layout is None else target.layout
    if target.layout and satisfies(target.layout, target.wanted, target.pins):
        steps = _steps(gpu.instances, target.layout)
        if all(step.action == "create" for step in steps) and not _crowded_out(gpu, target.layout):
            return target.layout
    layout = place(target.wanted, gpu.profiles, gpu.instances, busy, target.pins, target.keep, pooled)
    if layout is None and target.pins and place(target.wanted, gpu.profiles):
        raise Impossible(capacity.explain_pins(target.pins, gpu.profiles))
    if layout is None:
        raise Impossible(capacity.explain(target.wanted, gpu.profiles))
    return layout


def _steps(before: Sequence[Instance], after: Sequence[Instance]) -> tuple[Step, ...]:
    steps = []
    coming = {instance.place: instance for instance in after}
    for old in before:
        new = coming.get(old.place)
        steps += [Step("destroy", old, compute) for compute in old.computes if not _has(new, compute)]
        if not new:
            steps.append(Step("destroy", old))
    present = {instance.place: instance for instance in before}
    for new in after:
        if new.place not in present:
            steps.append(Step("create", new))
        steps += [Step("create", new, compute) for compute in new.computes if not _has(present.get(new.place), compute)]
    return tuple(steps)


def _has(instance: Instance | None, compute: Compute) -> bool:
    return instance is not None and any(
        other.place == compute.place and (other.enum == compute.enum or None in (other.enum, compute.enum))
        for other in instance.computes
    )
