"""The labels that migd writes itself, for `migd set` and `migd undo`, in the same format as the administrator's."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from migd.core import roster
from migd.core.entries import Device, Entry
from migd.core.model import Instance, devices
from migd.formats import export

HEADER = (
    "# Written by `migd set` and `migd undo`, which rewrite this file and drop its oldest labels.\n"
    "# To keep or edit a label, copy it to a file of your own under another name.\n"
)

Body = dict[str, Any]  # an entry without its `devices`


class Share(NamedTuple):
    """What a label says of one GPU."""

    device: Device  # how it names that GPU
    body: Body


def body(counts: Mapping[str, int] | None, names: Mapping[str, str] | None = None) -> Body:
    """With no counts, MIG is off."""
    if counts is None:
        return {"mig-enabled": False}
    written: Body = {"mig-enabled": True, "mig-devices": dict(sorted(counts.items()))}
    return written | ({"names": dict(names)} if names else {})


def pinned_body(instances: Iterable[Instance], names: Mapping[str, str]) -> Body:
    counts = {_at(name, each.start): count for each in instances for name, count in devices([each]).items()}
    return body(counts, names)


def body_of(entry: Entry) -> Body:
    counts = Counter({str(kind): count for kind, count in entry.counts})
    for pin in entry.pins:
        counts[str(pin.profile)] -= pin.devices
        counts[_at(pin.profile, pin.start)] += pin.devices
    names = {each.name: _at(each.profile, each.start) for each in entry.slice_names}
    filters = [":".join(f"0x{part:08X}" for part in each if part is not None) for each in entry.filters]
    written = body(+counts if entry.enabled else None, names)
    return {"device-filter": filters, **written} if filters else written


def _at(profile: object, start: int | None) -> str:
    return str(profile) if start is None else f"{profile}@{start}"


def entries(shares: Mapping[int, Share]) -> list[Body]:
    """One entry for each group of GPUs that are alike, in the order of their indexes."""
    groups: dict[str, list[Share]] = {}
    for _, share in sorted(shares.items()):
        groups.setdefault(repr(share.body), []).append(share)
    return [{"devices": _devices(each.device for each in group), **group[0].body} for group in groups.values()]


def as_written(stored: Sequence[Entry]) -> list[Body]:
    """A label that was read from the file, to be written back."""
    return [{"devices": "all" if each.devices is None else _devices(each.devices), **body_of(each)} for each in stored]


def _devices(listed: Iterable[Device]) -> list[int | str]:
    found: list[int | str] = []
    for device in listed:
        found += list(device) if isinstance(device, range) else [roster.spell(device)]
    return found


def render(labels: Mapping[str, list[Body]]) -> bytes:
    return (HEADER + export.render(export.document(labels))).encode()
