"""The cards that the node had at its last good layout, set beside those that it has now."""

from collections.abc import Sequence
from dataclasses import replace

from migd.core import roster
from migd.core.entries import Device
from migd.core.model import Gpu
from migd.edges import store, sysfs
from migd.edges.host import Host


def absent(host: Host, gpus: Sequence[Gpu] | None) -> list[Gpu]:
    """Those that have left the bus, with the indexes that they had. `gpus` is None if the driver was not asked."""
    known = [Gpu(0, address, uuid=uuid) for address, uuid in store.load(host, store.Cards).uuids.items()]
    if all(sysfs.device_folder(host, gpu.address).exists() for gpu in known):
        return []
    # A container may be shown the GPUs and not the bus.
    addresses = {card.address for card in sysfs.gpus(host)} | {gpu.address for gpu in gpus or ()}
    gone = roster.absent(known, addresses, {gpu.uuid for gpu in gpus or () if gpu.uuid})
    present = [gpu for gpu in known if gpu not in gone] if gpus is None else gpus
    gone_from = {gpu.address for gpu in gone}
    return [gpu for gpu in roster.numbered(present, gone) if gpu.address in gone_from]


def mark_ignored(host: Host, gpus: tuple[Gpu, ...], ignored: Sequence[Device]) -> tuple[Gpu, ...]:
    if not ignored:
        return gpus
    gone = absent(host, gpus)
    numbered = [gpu for gpu in roster.numbered(gpus, gone) if gpu not in gone]
    return tuple(
        replace(gpu, ignored=roster.is_listed(as_numbered, ignored))
        for gpu, as_numbered in zip(gpus, numbered, strict=True)
    )


def unmatched(host: Host, gpus: Sequence[Gpu], ignored: Sequence[Device]) -> list[str]:
    """A warning for each item of MIGD_IGNORE_GPUS that means no card, which is most likely a slip of the finger."""
    cards = roster.numbered(gpus, absent(host, gpus)) if ignored else []
    return [
        f"MIGD_IGNORE_GPUS lists {roster.spell(device)}, and this node has no such GPU"
        for device in ignored
        if not any(roster.is_listed(gpu, [device]) for gpu in cards)
    ]


def describe_absence(gpu: Gpu) -> str:
    return (
        f"the GPU at {gpu.address} ({gpu.uuid or 'UUID unknown'}) was here at the last good layout, "
        "and is absent from the bus"
    )
