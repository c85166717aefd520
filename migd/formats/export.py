"""Writing configs in mig-parted's v1 format."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from migd.core import labels
from migd.core.errors import quote, refuse
from migd.core.model import Gpu, Instance, devices
from migd.core.placement import place, sizes_of
from migd.core.slices import NamedSlices, positions_of

DeviceCounts = dict[str, int] | None  # None: MIG is off


def current(gpus: Sequence[Gpu], pins: bool = False, named: NamedSlices | None = None) -> list[dict[str, Any]]:
    count = _pinned if pins else devices
    reachable = [gpu for gpu in gpus if gpu.mode is not None and not gpu.fault]
    pools = [gpu.index for gpu in reachable if gpu.is_pool]
    names = {gpu.index: _names(gpu, named or {}, pins) for gpu in reachable}
    found = entries(gpus, {gpu.index: count(gpu.instances) if gpu.mode else None for gpu in reachable}, names, pools)
    return found or [{"devices": [], "mig-enabled": False}]


def _names(gpu: Gpu, named: NamedSlices, pins: bool) -> dict[str, str]:
    here = {name: position for name, position in sorted(named.items()) if position in positions_of(gpu)}
    return {
        name: f"{position.profile}@{position.start}" if pins else position.profile for name, position in here.items()
    }


def _pinned(instances: Iterable[Instance]) -> dict[str, int]:
    ordered = sorted(instances, key=lambda instance: instance.start)
    return {f"{name}@{instance.start}": count for instance in ordered for name, count in devices([instance]).items()}


def inexpressible(gpus: Sequence[Gpu], pins: bool = False) -> list[str]:
    """What a config cannot say about these GPUs."""
    found = []
    for gpu in gpus:
        if gpu.fault:
            found.append(f"{gpu} is left out: {gpu.fault}")
        elif gpu.mode != gpu.pending:
            found.append(f"{gpu} has a pending change of MIG mode, which a config cannot express")
        found += [
            f"{gpu} has an empty {instance.profile.name} GPU instance at slice {instance.start}, which a config "
            "cannot express; applying this one removes it, while `migd checkpoint` records it"
            for instance in gpu.instances
            if not instance.computes
        ]
        used = [instance for instance in gpu.instances if instance.computes]
        if not pins and _grouping(used) != _grouping(place(sizes_of(used), gpu.profiles) or ()):
            found.append(
                f"{gpu} groups its compute instances in a way that a config cannot express; "
                "`migd checkpoint` records it, and so does `migd export --pins`"
            )
    return found


def _grouping(instances: Sequence[Instance]) -> list[tuple[str, list[int]]]:
    return sorted((instance.profile.name, sorted(c.slices for c in instance.computes)) for instance in instances)


def generated(gpus: Sequence[Gpu]) -> dict[str, list[dict[str, Any]]]:
    """The built-in labels, written out."""
    result = {}
    for layout in labels.builtins(gpus):
        counts: dict[int, DeviceCounts] = {}
        for index, target in layout.select(gpus).targets.items():
            if target.wanted is not None:
                placed = place(target.wanted, gpus[index].profiles) or ()
                counts[index] = devices(placed) if target.enabled else None
        if counts and layout.label != labels.ALL_POOL:  # mig-parted must be able to read the result
            result[layout.label] = entries(gpus, counts)
    return result


def entries(
    gpus: Sequence[Gpu],
    counts: Mapping[int, DeviceCounts],
    names: Mapping[int, Mapping[str, str]] | None = None,
    pools: Collection[int] = (),
) -> list[dict[str, Any]]:
    """One entry for each model and layout."""
    groups: dict[tuple[int, str], list[int]] = {}
    for index, layout in counts.items():
        groups.setdefault((gpus[index].pci_id, repr((layout, names and names[index], index in pools))), []).append(
            index
        )
    mixed = len({gpu.pci_id for gpu in gpus}) > 1
    result = []
    for (pci_id, _), indexes in groups.items():
        listed = [gpus[index].layout_index for index in indexes]
        entry: dict[str, Any] = {"device-filter": f"0x{pci_id:08X}"} if mixed else {}
        entry["devices"] = "all" if len(indexes) == sum(gpu.pci_id == pci_id for gpu in gpus) else listed
        entry["mig-enabled"] = counts[indexes[0]] is not None
        if indexes[0] in pools:
            entry["pool"] = True
        if entry["mig-enabled"] and (counts[indexes[0]] or indexes[0] not in pools):
            entry["mig-devices"] = counts[indexes[0]]
        if names and names[indexes[0]]:
            entry["names"] = dict(names[indexes[0]])
        result.append(entry)
    return result


def document(configs: Mapping[str, object]) -> dict[str, object]:
    refuse(
        [
            f"label {quote(label)} must be one line of text"
            for label in configs
            if not label.strip() or not label.isprintable()
        ]
    )
    return {"version": "v1", "mig-configs": dict(configs)}


def render(data: object, output_format: str = "yaml") -> str:
    if output_format == "json":
        return json.dumps(data, indent=2) + "\n"
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    def listed(dumper: yaml.SafeDumper, items: list[object]) -> yaml.Node:
        flat = not any(isinstance(item, dict) for item in items)
        return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=flat)

    Dumper.add_representer(list, listed)
    return yaml.dump(data, Dumper=Dumper, sort_keys=False, allow_unicode=True)
