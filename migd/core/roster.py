"""Which cards a node should have, and which of them migd must leave alone."""

import re
from collections.abc import Sequence
from dataclasses import replace

from migd.core.entries import Device, is_device, pci_address
from migd.core.model import Gpu

_INDEXES = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")
_UUID = re.compile(r"gpu-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def parse_devices(text: str) -> tuple[Device, ...]:
    """A list such as `0,4-7 0000:3b:00.0`, as a setting or a command gives it."""
    return tuple(map(_parse_device, re.sub(r"\s*-\s*", "-", text.lower()).replace(",", " ").split()))


def _parse_device(word: str) -> Device:
    span = _INDEXES.fullmatch(word)
    if span and (indexes := range(int(span[1]), int(span[2] or span[1]) + 1)):
        return indexes
    if address := pci_address(word):
        return address
    if _UUID.fullmatch(word):
        return word
    raise ValueError("must be indexes, ranges such as 4-7, PCI addresses or GPU UUIDs")


def spell(device: Device) -> str:
    if isinstance(device, range):
        return str(device.start) if len(device) == 1 else f"{device[0]}-{device[-1]}"
    return device.replace("gpu-", "GPU-")


def departed(known: Sequence[Gpu], present: Sequence[Gpu]) -> list[Gpu]:
    """The known cards that are not among the present ones."""
    if len(present) >= len(known):
        return []  # they were replaced or moved, as happens to a cloud's VM or a cloned disk
    addresses, uuids = {gpu.address for gpu in present}, {gpu.uuid for gpu in present if gpu.uuid}
    return [gpu for gpu in known if gpu.address not in addresses and gpu.uuid not in uuids]


def numbered(present: Sequence[Gpu], gone: Sequence[Gpu]) -> tuple[list[Gpu], list[Gpu]]:
    """Both kinds, with the indexes that they had while all were here.

    An index in MIGD_IGNORE_GPUS must go on meaning the dead card, and not the healthy one that has moved up.
    """
    if not gone:
        return list(present), []
    order = sorted((gpu.address for gpu in (*present, *gone)), key=lambda address: (len(address), address))

    def renumbered(gpus: Sequence[Gpu]) -> list[Gpu]:
        return [replace(gpu, index=order.index(gpu.address)) for gpu in gpus]

    return renumbered(present), renumbered(gone)


def is_counted_on(gpu: Gpu, devices: Sequence[Device]) -> bool:
    """Whether the list names this card, or has an index that would mean another card without it."""
    return is_listed(gpu, devices) or any(isinstance(each, range) and gpu.index < each.stop for each in devices)


def is_listed(gpu: Gpu, devices: Sequence[Device]) -> bool:
    return any(is_device(gpu, device) for device in devices)
