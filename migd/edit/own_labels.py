"""The labels that migd writes itself for `set` and `undo`: another label, with some of its GPUs changed.

They have the same format as the administrator's. Nothing here writes a file.
"""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from migd.core import catalogue
from migd.core.entries import Device, Entry, is_device, spell_device
from migd.core.errors import BadInput, Impossible
from migd.core.labels import Layout
from migd.core.model import Gpu, Instance, devices
from migd.core.planner import plan_node
from migd.core.settings import OWN_LABELS
from migd.core.slices import GPU_INDEX
from migd.formats import config, export
from migd.run.goal import Proposal
from migd.site.inputs import NUMBERED_LABEL, Inputs
from migd.system import log

HEADER = (
    "# Written by `migd set` and `migd undo`, which rewrite this file and drop its oldest labels.\n"
    "# To keep or edit a label, copy it to a file of your own under another name.\n"
)

Body = dict[str, Any]  # an entry without its `devices`

MOST_LABELS = 10  # enough to switch back to a recent one, and few enough to read


class GpuEntry(NamedTuple):
    """What a label says of one GPU."""

    device: Device  # how it names that GPU
    body: Body


def entry_body(counts: Mapping[str, int] | None, names: Mapping[str, str] | None = None, pool: bool = False) -> Body:
    """With no counts, MIG is off."""
    if counts is None:
        return {"mig-enabled": False}
    written: Body = {"mig-enabled": True, "mig-devices": dict(sorted(counts.items()))}
    return written | ({"names": dict(names)} if names else {}) | ({"pool": True} if pool else {})


def pinned_body(instances: Iterable[Instance], names: Mapping[str, str], pool: bool) -> Body:
    counts = {_at(name, instance.start): count for instance in instances for name, count in devices([instance]).items()}
    return entry_body(counts, names, pool)


def body_of(entry: Entry) -> Body:
    counts = Counter({str(kind): count for kind, count in entry.counts})
    for pin in entry.pins:
        counts[str(pin.profile)] -= pin.devices
        counts[_at(pin.profile, pin.start)] += pin.devices
    names = {named.name: _at(named.profile, named.start) for named in entry.slice_names}
    filters = [":".join(f"0x{part:08X}" for part in pci_filter if part is not None) for pci_filter in entry.filters]
    written = entry_body(+counts if entry.enabled else None, names, entry.pool)
    return {"device-filter": filters, **written} if filters else written


def _at(profile: object, start: int | None) -> str:
    return str(profile) if start is None else f"{profile}@{start}"


def as_entries(shares: Mapping[int, GpuEntry]) -> list[Body]:
    """One entry for each group of GPUs that are alike, in the order of their indexes."""
    groups: dict[str, list[GpuEntry]] = {}
    for _, share in sorted(shares.items()):
        groups.setdefault(repr(share.body), []).append(share)
    return [{"devices": _devices(share.device for share in group), **group[0].body} for group in groups.values()]


def as_written(stored: Sequence[Entry]) -> list[Body]:
    """A label that was read from the file, to be written back."""
    return [
        {"devices": "all" if entry.devices is None else _devices(entry.devices), **body_of(entry)} for entry in stored
    ]


def _devices(listed: Iterable[Device]) -> list[int | str]:
    found: list[int | str] = []
    for device in listed:
        found += list(device) if isinstance(device, range) else [spell_device(device)]
    return found


def _render(labels: Mapping[str, list[Body]]) -> bytes:
    return (HEADER + export.render(export.document(labels))).encode()


def compose(
    inputs: Inputs, base: Layout | None, gpus: Sequence[Gpu], changed: Mapping[int, GpuEntry], verb: str
) -> Proposal:
    """Each result gets a label of its own, so that the file can be written before the conf, and a crash between
    the two leaves the old selection whole.
    """
    shares = _shares(base, gpus) if base else {}
    if base and all(index in shares and shares[index].body == share.body for index, share in changed.items()):
        return Proposal(base)

    # In the middle of a roll, a name may have been on another GPU than its label says.
    taken = {name for share in changed.values() for name in share.body.get("names", ())}
    shares = {index: _without_names(share, taken, gpus[index]) for index, share in shares.items()}

    path, settings = inputs.host.path(OWN_LABELS), inputs.daemon_settings
    kept = _own_labels(inputs)
    label = _next_label(base, verb, kept, inputs.labels(settings))
    still_needed = {*list(kept)[1 - MOST_LABELS :], base.label if base else "", settings.selected_config}
    written = {name: as_written(entries) for name, entries in kept.items() if name in still_needed}
    data = _render(written | {label: as_entries(shares | dict(changed))})

    # Read back as the daemon will, so that what is planned is what the file says.
    entries = config.parse([(str(path), data)])[label]
    _require_fit(label, entries, gpus)
    return Proposal(Layout(label, entries), own_labels=data)


def _without_names(share: GpuEntry, taken: Collection[str], gpu: Gpu) -> GpuEntry:
    body = dict(share.body)
    given = body.pop("names", {})
    names = {name: kind for name, kind in given.items() if name.replace(GPU_INDEX, str(gpu.layout_index)) not in taken}
    return share if names == given else GpuEntry(share.device, body | ({"names": names} if names else {}))


def _own_labels(inputs: Inputs) -> dict[str, tuple[Entry, ...]]:
    path = inputs.host.path(OWN_LABELS)
    data = inputs.read(path) if os.path.exists(path) else b""
    if data.strip() and HEADER.partition("\n")[0].encode() not in data:
        raise BadInput(f"{path} was not written by migd, which needs that name for its own labels; rename the file")
    return config.parse([(str(path), data)])


def _next_label(base: Layout | None, verb: str, own: Mapping[str, object], known: Mapping[str, object]) -> str:
    """Such as `all-balanced-set3`."""
    stem = base.label if base else "custom"
    if stem in own and (match := NUMBERED_LABEL.fullmatch(stem)):
        stem = match[1]
    number = 1 + max((int(match[2]) for name in own if (match := NUMBERED_LABEL.fullmatch(name))), default=0)
    taken = {name.lower() for name in known}
    while f"{stem}-{verb}{number}".lower() in taken:
        number += 1
    return f"{stem}-{verb}{number}"


def _require_fit(label: str, entries: Sequence[Entry], gpus: Sequence[Gpu]) -> None:
    """Raises Impossible, with no line numbers of a file that has not been written."""
    unplaced = Layout(label, tuple(entry._replace(origin="") for entry in entries))
    plan_node(gpus, unplaced.select(gpus))


def _shares(base: Layout, gpus: Sequence[Gpu]) -> dict[int, GpuEntry]:
    """What a label says of each GPU. One that is ignored or lost keeps its share, for the day it is back."""
    gpus = [_as_if_well(gpu) for gpu in gpus]
    if base.entries is None:
        return _built_in_shares(base, gpus)
    shares = {}
    for entry in base.entries:
        for gpu in filter(entry.selects, gpus):
            by_name = [device for device in entry.devices or () if isinstance(device, str) and is_device(gpu, device)]
            if gpu.mode is not None:
                shares[gpu.index] = GpuEntry(by_name[0] if by_name else by_index(gpu), body_of(entry))
    return shares


def _built_in_shares(base: Layout, gpus: Sequence[Gpu]) -> dict[int, GpuEntry]:
    selected = base.select(gpus)
    if selected.problems:
        raise Impossible("\n".join(selected.problems))
    shares = {}
    for index, target in selected.targets.items():
        if target.wanted is None:
            log.warning(f"{gpus[index]} is left out of the new label, since its profiles are not known")
            continue
        counts = Counter(profile.device_name(size) for profile, sizes in target.wanted.items() for size in sizes)
        shares[index] = GpuEntry(
            by_index(gpus[index]), entry_body(counts if target.enabled else None, pool=bool(target.pool))
        )
    return shares


def _as_if_well(gpu: Gpu) -> Gpu:
    model = catalogue.by_pci_id(gpu.pci_id) if gpu.fault else None
    return replace(gpu, ignored=False, profiles=model.profiles if model else gpu.profiles)


def by_index(gpu: Gpu) -> range:
    return range(gpu.layout_index, gpu.layout_index + 1)
