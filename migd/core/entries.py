"""The entries of a label: which GPUs each selects, and what it asks of them."""

import re
from typing import NamedTuple

from migd.core import names
from migd.core.model import Gpu
from migd.core.slicenames import SliceName

_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")

Device = range | str  # indexes, a PCI address or a UUID in lower case


class Pin(NamedTuple):
    """Some of an entry's devices, which have to be in the GPU instance that begins at this memory slice."""

    profile: names.Name
    start: int
    devices: int


class Entry(NamedTuple):
    devices: tuple[Device, ...] | None  # None: all
    filters: tuple[tuple[int, int | None], ...]
    enabled: bool
    counts: tuple[tuple[names.Name, int], ...]
    origin: str = ""  # the file and line
    pins: tuple[Pin, ...] = ()  # `counts` includes their devices
    slice_names: tuple[SliceName, ...] = ()

    def selects(self, gpu: Gpu) -> bool:
        # Hardware that is only imagined, or lost, has no subsystem id to compare.
        passes = any(
            pci_id == gpu.pci_id and (not gpu.subsystem or subsystem in (None, gpu.subsystem))
            for pci_id, subsystem in self.filters
        )
        listed = self.devices is None or any(is_device(gpu, device) for device in self.devices)
        return listed and (passes or not self.filters) and not gpu.ignored


Labels = dict[str, tuple[Entry, ...]]


def is_device(gpu: Gpu, device: Device) -> bool:
    return gpu.index in device if isinstance(device, range) else device in (gpu.address, gpu.uuid.lower())


def pci_address(text: str) -> str | None:
    """An address as sysfs writes it."""
    match = _ADDRESS.fullmatch(text.lower())
    return match and f"{int(match[1] or '0', 16):04x}:{match[2]}"
