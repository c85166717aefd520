"""From a label to a target for each GPU that it selects."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from migd.core import capacity
from migd.core.entries import Device, Entry, Labels, is_device, spell_out
from migd.core.errors import MOST_PROBLEMS_SHOWN, BadInput, Impossible, nearest, quote, refuse
from migd.core.model import Gpu, Profile, name_gpus
from migd.core.placement import Pins, Sizes, Wanted, budget
from migd.core.planner import Selected, Target, grouped
from migd.core.profiles import Name, guess_name, match_name, parse_name, resolve_kind
from migd.core.slices import SliceName, repeated_names

ALL_POOL = "all-pool"
_FIXED = ("all-disabled", "all-enabled", "all-balanced", ALL_POOL)
DISPLAY_MODE = (
    "has no MIG while it is in display mode; put it in compute mode with NVIDIA's display mode selector "
    "(`displaymodeselector --gpumode compute`), then reboot"
)
_FIT_UNKNOWN = "could not check the fit, because the driver lists this model's profiles only while MIG is on"


class Layout(NamedTuple):
    label: str
    entries: tuple[Entry, ...] | None  # None: a built-in label
    warnings: tuple[str, ...] = ()  # about the other labels in its files

    @property
    def fingerprint(self) -> str:
        """Changes with the meaning of the layout, not with its comments or its place in the file.

        It is stored, and a manual apply ends when it changes, so it must stay the same from release to release.
        That is why the text that is hashed is spelled out, and owes nothing to the names in the code.
        """
        from hashlib import sha256

        meaning = "None" if self.entries is None else f"[{', '.join(map(spell_out, self.entries))}]"
        return sha256(f"({self.label!a}, {meaning})".encode()).hexdigest()[:16]

    @property
    def shape(self) -> str:
        """The fingerprint that it would have if it named no slice."""
        entries = self.entries and tuple(entry._replace(slice_names=()) for entry in self.entries)
        return Layout(self.label, entries).fingerprint

    def select(self, gpus: Sequence[Gpu], foreign: Mapping[str, str] | None = None) -> Selected:
        """`foreign` has, by address, the driver of each NVIDIA card that is not bound to NVIDIA's."""
        foreign = foreign or {}
        if self.entries is None:
            selected = _select_builtin(self.label, [gpu for gpu in gpus if not gpu.ignored])
        else:
            selected = _select_entries(self.label, self.entries, gpus, foreign)
        left_out = [
            f"the card at {address} is bound to {driver}, so migd cannot reach it"
            for address, driver in foreign.items()
            if self._may_mean(address, gpus)
        ]
        # A label speaks for the names and the pool on each GPU that it selects, even if it has neither.
        targets = {
            index: replace(target, label=self.label, names=target.names or (), pool=bool(target.pool))
            for index, target in selected.targets.items()
        }
        warnings = [*self.warnings, *left_out, *selected.warnings, *self._slices_left_out(gpus, targets)]
        return replace(selected, targets=targets, warnings=warnings)

    def moved_by_closing_up(self, gpus: Sequence[Gpu]) -> list[int]:
        """The GPUs of which it would say something else, were the absent cards no longer counted."""
        if not self.entries or not any(gpu.absent_before for gpu in gpus):
            return []
        now, then = self.select(gpus).targets, self.select([replace(gpu, absent_before=0) for gpu in gpus]).targets
        return [gpu.index for gpu in gpus if _said(now.get(gpu.index)) != _said(then.get(gpu.index))]

    def _slices_left_out(self, gpus: Sequence[Gpu], targets: Mapping[int, Target]) -> list[str]:
        """They stay for now, so nothing else would show that a boot loses them."""
        sliced = [gpu.index for gpu in gpus if gpu.instances and not gpu.ignored and gpu.index not in targets]
        text = f"label {quote(self.label)} leaves out {name_gpus(sliced)}, whose slices it will not bring back at boot"
        return [text] if sliced else []

    def _may_mean(self, address: str, gpus: Sequence[Gpu]) -> bool:
        """A card of another driver has no index and no UUID, so any that is missing here may be meant for it."""
        if self.entries is None or any(entry.devices is None for entry in self.entries):
            return True
        devices = [device for entry in self.entries for device in entry.devices or ()]
        nameless = [device for device in devices if isinstance(device, range) or device.startswith("gpu-")]
        return address in devices or any(_absent(device, gpus) for device in nameless)


def _said(target: Target | None) -> str:
    return target.meaning if target else ""


def _bad_filters(entries: Sequence[Entry]) -> list[str]:
    return [f"{bad_filter.origin}: {bad_filter.fault}" for entry in entries for bad_filter in entry.bad_filters]


def unusable(labels: Labels) -> tuple[str, ...]:
    """A warning for each filter that can never match. mig-parted passes over those, so published files have them."""
    found = [
        f"{text} (so the label {quote(label)} cannot be selected)"
        for label, entries in labels.items()
        for text in _bad_filters(entries)
    ]
    return tuple(found[:MOST_PROBLEMS_SHOWN])


def find(label: str, labels: Labels, origin: str = "") -> Layout:
    """A label of the files, else a built-in one. Letter case matters only where it tells two apart."""
    label = label.strip()
    alike = [label] if label in labels else [known for known in labels if known.lower() == label.lower()]
    if len(alike) == 1:
        refuse(_bad_filters(labels[alike[0]]))
        return Layout(alike[0], labels[alike[0]], unusable(labels))
    if not alike and is_builtin(label):
        return Layout(label.lower().replace("+", "."), None, unusable(labels))
    meant = guess_name(label[4:]) if label.lower().startswith("all") else None
    guess = (
        nearest(label, [*labels, *_FIXED, *([_builtin_label(str(meant))] if meant else [])])
        or "; `migd list` shows the labels"
    )
    raise BadInput(f"{origin and f'{origin}: '}unknown label {quote(label)}{guess}")


def is_builtin(label: str) -> bool:
    return label.lower() in _FIXED or _builtin_name(label.lower()) is not None


def builtins(gpus: Sequence[Gpu]) -> list[Layout]:
    """The built-in labels that these GPUs give rise to."""
    offered = dict.fromkeys(_builtin_label(profile.name) for gpu in gpus for profile in gpu.profiles)
    return [Layout(label, None) for label in (*_FIXED, *offered)]


def indexes_note(layout: Layout | None, gpus: Sequence[Gpu]) -> list[str]:
    if not layout or not (moved := layout.moved_by_closing_up(gpus)):
        return []
    return [
        f"the indexes in {layout.label} go on counting a card that has left, since closing them up would change "
        f"{name_gpus(moved)}; name the GPUs by address, and `migd forget` can then close them up"
    ]


def _builtin_label(profile: str) -> str:
    return f"all-{profile.replace('+', '.')}"


def _builtin_name(label: str) -> Name | None:
    return parse_name(re.sub(r"\.(me|gfx)", r"+\1", label[4:])) if label.startswith("all-") else None


def _select_builtin(label: str, gpus: Sequence[Gpu]) -> Selected:
    targets = {}
    notes: dict[tuple[str, str, str], list[int]] = {}
    problems: dict[tuple[str, str, str], list[int]] = {}
    for gpu in gpus:
        if gpu.mode is None:
            continue
        if label in ("all-disabled", "all-enabled", ALL_POOL):
            targets[gpu.index] = Target(label != "all-disabled", {}, pool=label == ALL_POOL)
        elif not gpu.profiles:
            targets[gpu.index] = Target(True)  # the driver shows them once MIG is on
            if not gpu.fault:
                notes.setdefault((label, gpu.name, _FIT_UNKNOWN), []).append(gpu.index)
        else:
            try:
                wanted, note = _builtin_devices(label, gpu.profiles)
                targets[gpu.index] = Target(True, wanted, origin=label)
            except Impossible as error:
                note = str(error)
            if note:
                notes.setdefault((label, gpu.name, note), []).append(gpu.index)
    if targets:
        return Selected(targets, grouped(notes))  # a card in display mode drives the screen, and is not meant
    for gpu in gpus:
        if gpu.display_mode and label != "all-disabled":
            problems.setdefault((label, gpu.name, DISPLAY_MODE), []).append(gpu.index)
    if notes or problems:
        return Selected({}, problems=grouped(problems) + grouped(notes))
    return Selected({}, [f"{label} selects no GPU: none here has MIG"])


def _builtin_devices(label: str, profiles: Sequence[Profile]) -> tuple[dict[Profile, Sizes], str]:
    if name := _builtin_name(label):
        profile, loose = match_name(name, profiles)
        count = capacity.most(profile, profiles, name.compute)
        return {profile: (name.compute,) * count}, f"taking {name} to mean {profile.name}" if loose else ""
    counts = _balanced(budget(profiles)[0])
    plain = {match_name(Name(g, g, None, ""), profiles)[0]: count for g, count in counts.items()}
    return capacity.whole(plain), ""


def _balanced(slices: int) -> dict[int, int]:
    """How many instances of each size `all-balanced` makes on a GPU with this many compute slices."""
    if slices >= 7:
        return {1: 2, 2: 1, 3: 1}
    if slices >= 4:
        return {1: 2, 2: 1}
    return {1: 1, 2: 1} if slices == 3 else {1: slices}


def _select_entries(label: str, entries: Sequence[Entry], gpus: Sequence[Gpu], foreign: Mapping[str, str]) -> Selected:
    with_mig = [gpu for gpu in gpus if gpu.mode is not None]
    winners: dict[int, Entry] = {}
    warnings = []
    problems: dict[tuple[str, str, str], list[int]] = {}
    notes: dict[tuple[str, str, str], list[int]] = {}
    for entry in entries:
        ours = [device for device in entry.devices or () if device not in foreign]
        if absent := [text for device in ours if (text := _absent(device, gpus))]:
            warnings.append(f"{entry.origin}: this node has no {', '.join(absent[:8])}")
        for gpu in filter(entry.selects, gpus):
            # "All like this, except that one" is meant. Two entries that both list a GPU may be a slip.
            earlier = winners.get(gpu.index)
            if earlier and not _is_exception(entry, earlier, gpus):
                key = earlier.origin, gpu.name, f"overridden by the entry at {entry.origin}"
                notes.setdefault(key, []).append(gpu.index)
            winners[gpu.index] = entry

    targets = {}
    for gpu in gpus:
        if not (winner := winners.get(gpu.index)):
            continue
        if gpu.mode is not None:
            targets[gpu.index], remarks, faults = _target(winner, gpu)
        elif gpu.display_mode:
            is_meant = winner.devices is not None or not any(map(winner.selects, with_mig))
            remarks, faults = [], [DISPLAY_MODE] if winner.enabled and is_meant else []
        else:
            remarks, faults = [], ["has no MIG"] if winner.enabled and winner.devices is not None else []
        if (target := targets.get(gpu.index)) and target.wanted is not None and not faults:
            for origin, text in _misnamed(target.names or (), target.wanted, target.pins or {}, gpu):
                problems.setdefault((origin, gpu.name, text), []).append(gpu.index)
        for found, texts in ((notes, remarks), (problems, faults)):
            for text in texts:
                found.setdefault((winner.origin, gpu.name, text), []).append(gpu.index)
    bad_filters = _bad_filters(entries)
    if not targets and not problems and not bad_filters:
        warnings.append(f"label {quote(label)} selects no GPU on this node")
    repeated = repeated_names((index, named) for index, target in targets.items() for named in target.names or ())
    return Selected(targets, warnings + grouped(notes), bad_filters + grouped(problems) + repeated)


def _is_exception(later: Entry, earlier: Entry, gpus: Sequence[Gpu]) -> bool:
    if earlier.devices is None and (later.devices is not None or (later.filters and not earlier.filters)):
        return True
    return {gpu.index for gpu in gpus if later.selects(gpu)} < {gpu.index for gpu in gpus if earlier.selects(gpu)}


def _misnamed(named: Sequence[SliceName], wanted: Wanted, pins: Pins, gpu: Gpu) -> Iterator[tuple[str, str]]:
    """The line and the problem of each name for which the entry has no slice."""
    given: Counter[tuple[Profile, int, int | None]] = Counter()
    for given_name in named:
        try:
            profile, _ = match_name(given_name.profile, gpu.profiles)
        except Impossible as error:
            yield given_name.origin, str(error)
            continue
        size = given_name.profile.compute
        # A name for a pinned slice uses up one of those at its pin, and one of all that are of its kind.
        pools: dict[int | None, Sizes] = {None: wanted.get(profile, ())}
        if given_name.start is not None:
            pools[given_name.start] = pins.get((profile, given_name.start), ())
        for start, sizes in pools.items():
            given[profile, size, start] += 1
            if given[profile, size, start] > sizes.count(size):
                kind = profile.device_name(size) + ("" if start is None else f"@{start}")
                yield given_name.origin, f"more names than slices of {kind}: 'mig-devices' has {sizes.count(size)}"


def _absent(device: Device, gpus: Sequence[Gpu]) -> str:
    if isinstance(device, range):
        beyond = range(max(device.start, max((gpu.layout_index + 1 for gpu in gpus), default=0)), device.stop)
        return f"GPUs {beyond[0]}-{beyond[-1]}" if len(beyond) > 1 else name_gpus(beyond) if beyond else ""
    return "" if any(is_device(gpu, device) for gpu in gpus) else device


def _target(entry: Entry, gpu: Gpu) -> tuple[Target, list[str], list[str]]:
    """An entry's target for one GPU, with warnings and problems."""
    named = tuple(named.on_gpu(gpu.layout_index) for named in entry.slice_names)
    if entry.counts and not gpu.profiles:
        return Target(True, origin=entry.origin, names=named, pool=entry.pool), [] if gpu.fault else [_FIT_UNKNOWN], []
    wanted: dict[Profile, Sizes] = {}
    notes, problems = [], []
    for kind, count in entry.counts:
        try:
            profile, compute, loose = resolve_kind(kind, gpu.profiles)
        except Impossible as error:
            problems.append(str(error))
            continue
        wanted[profile] = tuple(sorted(wanted.get(profile, ()) + (compute,) * count))
        if loose:
            notes.append(f"taking {kind} to mean {profile.device_name(compute)}")
    pins: dict[tuple[Profile, int], Sizes] = {}
    for pin in () if problems else entry.pins:
        profile, compute, _ = resolve_kind(pin.profile, gpu.profiles)
        pins[profile, pin.start] = pins.get((profile, pin.start), ()) + (compute,) * pin.devices
    return Target(entry.enabled, wanted, origin=entry.origin, pins=pins, names=named, pool=entry.pool), notes, problems
