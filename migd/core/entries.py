"""The entries of a label: which GPUs each selects, and what it asks of them."""

import re
from typing import NamedTuple

from migd.core.kinds import Kind, ProfileId
from migd.core.model import Gpu
from migd.core.slicenames import SliceName

_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")

Device = range | str  # indexes, a PCI address or a UUID in lower case


class Pin(NamedTuple):
    """Some of an entry's devices, which have to be in the GPU instance that begins at this memory slice."""

    profile: Kind
    start: int
    devices: int


class BadFilter(NamedTuple):
    """A `device-filter` that can never match, such as a model's name."""

    origin: str
    fault: str


class Entry(NamedTuple):
    devices: tuple[Device, ...] | None  # None: all
    filters: tuple[tuple[int, int | None], ...]
    enabled: bool
    counts: tuple[tuple[Kind, int], ...]
    origin: str = ""  # the file and line
    pins: tuple[Pin, ...] = ()  # `counts` includes their devices
    slice_names: tuple[SliceName, ...] = ()
    bad_filters: tuple[BadFilter, ...] = ()

    def selects(self, gpu: Gpu) -> bool:
        # Hardware that is only imagined, or lost, has no subsystem id to compare.
        passes = any(
            pci_id == gpu.pci_id and (not gpu.subsystem or subsystem in (None, gpu.subsystem))
            for pci_id, subsystem in self.filters
        )
        listed = self.devices is None or any(is_device(gpu, device) for device in self.devices)
        return listed and (passes or not (self.filters or self.bad_filters)) and not gpu.ignored


Labels = dict[str, tuple[Entry, ...]]


def spell_out(entry: Entry) -> str:
    """An entry's meaning, without its place in the file. Fingerprints are made of this text, so it must not change."""
    counts = [f"({_spell_kind(kind)}, {count})" for kind, count in entry.counts]
    listed = f"({counts[0]},)" if len(counts) == 1 else f"({', '.join(counts)})"
    selector = f"devices={entry.devices!a}, filters={entry.filters!a}"
    # These add to the text only where they are used, so that any other entry keeps its fingerprint.
    extras = [f", pin={each.profile}@{each.start}*{each.devices}" for each in entry.pins]
    extras += [f", name={each.name}:{each.profile}@{each.start}" for each in entry.slice_names]
    extras += [f", bad_filter={each.fault!a}" for each in entry.bad_filters]
    return f"Entry({selector}, enabled={entry.enabled}, counts={listed}, origin=''{''.join(sorted(extras))})"


def _spell_kind(kind: Kind) -> str:
    if isinstance(kind, ProfileId):
        return f"Id({kind.id})"
    return f"Name(compute={kind.compute}, slices={kind.slices}, gb={kind.gb}, suffix={kind.suffix!a})"


def is_device(gpu: Gpu, device: Device) -> bool:
    return gpu.index in device if isinstance(device, range) else device in (gpu.address, gpu.uuid.lower())


def pci_address(text: str) -> str | None:
    """An address as sysfs writes it."""
    match = _ADDRESS.fullmatch(text.lower())
    return match and f"{int(match[1] or '0', 16):04x}:{match[2]}"
