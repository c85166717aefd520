"""The entries of a label, and the lists of GPUs by which entries, settings and commands select cards."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from migd.core.model import Gpu
from migd.core.profiles import ProfileId, ProfileKind
from migd.core.slices import SliceName

_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")

Device = range | str  # indexes, a PCI address or a UUID in lower case

_INDEXES = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")
_UUID = re.compile(r"gpu-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Pin(NamedTuple):
    """Some of an entry's devices, which have to be in the GPU instance that begins at this memory slice."""

    profile: ProfileKind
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
    counts: tuple[tuple[ProfileKind, int], ...]
    origin: str = ""  # the file and line
    pins: tuple[Pin, ...] = ()  # `counts` includes their devices
    slice_names: tuple[SliceName, ...] = ()
    bad_filters: tuple[BadFilter, ...] = ()
    pool: bool = False

    def selects(self, gpu: Gpu) -> bool:
        # Hardware that is only imagined, or lost, has no subsystem id to compare.
        passes = any(
            pci_id == gpu.pci_id and (not gpu.subsystem or subsystem in (None, gpu.subsystem))
            for pci_id, subsystem in self.filters
        )
        listed = self.devices is None or any(_means(device, gpu) for device in self.devices)
        return listed and (passes or not (self.filters or self.bad_filters)) and not gpu.ignored


Labels = dict[str, tuple[Entry, ...]]


def spell_out(entry: Entry) -> str:
    """An entry's meaning, without its place in the file. Fingerprints are made of this text, so it must not change."""
    counts = [f"({_spell_kind(kind)}, {count})" for kind, count in entry.counts]
    listed = f"({counts[0]},)" if len(counts) == 1 else f"({', '.join(counts)})"
    selector = f"devices={entry.devices!a}, filters={entry.filters!a}"
    # These add to the text only where they are used, so that any other entry keeps its fingerprint.
    extras = [f", pin={pin.profile}@{pin.start}*{pin.devices}" for pin in entry.pins]
    extras += [f", name={named.name}:{named.profile}@{named.start}" for named in entry.slice_names]
    extras += [f", bad_filter={bad_filter.fault!a}" for bad_filter in entry.bad_filters]
    extras += [", pool"] if entry.pool else []
    return f"Entry({selector}, enabled={entry.enabled}, counts={listed}, origin=''{''.join(sorted(extras))})"


def _spell_kind(kind: ProfileKind) -> str:
    if isinstance(kind, ProfileId):
        return f"Id({kind.id})"
    return f"Name(compute={kind.compute}, slices={kind.slices}, gb={kind.gb}, suffix={kind.suffix!a})"


def is_device(gpu: Gpu, device: Device) -> bool:
    return gpu.index in device if isinstance(device, range) else device in (gpu.address, gpu.uuid.lower())


def _means(device: Device, gpu: Gpu) -> bool:
    """In a layout. An index that is typed means what `status` shows."""
    return gpu.layout_index in device if isinstance(device, range) else is_device(gpu, device)


def pci_address(text: str) -> str | None:
    """An address as sysfs writes it."""
    match = _ADDRESS.fullmatch(text.lower())
    return match and f"{int(match[1] or '0', 16):04x}:{match[2]}"


def parse_devices(text: str) -> tuple[Device, ...]:
    """A list such as `0,4-7 0000:3b:00.0`, as a config, a setting or a command gives it."""
    # Spaces may stand around the dash of a range. No pattern looks for them, since a long run would take it ages.
    joined = "-".join(part.strip() for part in text.lower().split("-"))
    joined = re.sub(r"^gpus? ?(?=[0-9])", "", joined)  # migd itself prints "GPUs 0-2, 5"
    return tuple(map(_parse_device, dict.fromkeys(joined.replace(",", " ").split())))


def _parse_device(word: str) -> Device:
    span = _INDEXES.fullmatch(word)
    if span and (indexes := range(int(span[1]), int(span[2] or span[1]) + 1)):
        return indexes
    if address := pci_address(word):
        return address
    if _UUID.fullmatch(word):
        return word
    raise ValueError("must be indexes, ranges such as 4-7, PCI addresses or GPU UUIDs")


def spell_device(device: Device) -> str:
    if isinstance(device, range):
        return str(device.start) if len(device) == 1 else f"{device[0]}-{device[-1]}"
    return device.replace("gpu-", "GPU-")


def departed_cards(known: Sequence[Gpu], present: Sequence[Gpu]) -> list[Gpu]:
    """The known cards that are not among the present ones."""
    if len(present) >= len(known):
        return []  # they were replaced or moved, as happens to a cloud's VM or a cloned disk
    addresses, uuids = {gpu.address for gpu in present}, {gpu.uuid for gpu in present if gpu.uuid}
    return [gpu for gpu in known if gpu.address not in addresses and gpu.uuid not in uuids]


def numbered_cards(present: Sequence[Gpu], gone: Sequence[Gpu]) -> tuple[list[Gpu], list[Gpu]]:
    """Both kinds, with the indexes that they had while all were here.

    An index in a layout or in MIGD_IGNORE_GPUS must go on meaning the dead card, not the one that has moved up.
    """
    if not gone:
        return list(present), []
    order = sorted((gpu.address for gpu in (*present, *gone)), key=lambda address: (len(address), address))

    def renumbered(gpus: Sequence[Gpu]) -> list[Gpu]:
        return [replace(gpu, index=order.index(gpu.address)) for gpu in gpus]

    return renumbered(present), renumbered(gone)


def is_listed(gpu: Gpu, devices: Sequence[Device]) -> bool:
    return any(is_device(gpu, device) for device in devices)
