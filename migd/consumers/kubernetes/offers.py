"""Whether kubelet and the Node offer the devices that the GPUs have now. Pure.

Counts alone prove nothing: after a change that failed, those from before the pause match at once, while kubelet has
no device to give. So kubelet must list the very UUIDs, and the Node must advertise what kubelet lists.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from migd.consumers.kubernetes.objects import is_gpu_resource

Offers = Mapping[str, frozenset[str]]  # kubelet's ids of healthy devices, by resource

SKIPPED_MODELS = ("DGX Display", "NVIDIA DGX Display")  # NVIDIA's plugin passes over the display card of a DGX Station

_UUID = re.compile(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class OfferedGpu(NamedTuple):
    uuid: str
    slices: frozenset[str] | None  # None while MIG is off


def uuids(ids: Iterable[str]) -> frozenset[str]:
    """The devices behind kubelet's ids. A shared device has several ids, `UUID::N`."""
    return frozenset(found[0] for found in map(_UUID.match, ids) if found)


def listed(offers: Offers) -> frozenset[str]:
    return uuids(device_id for ids in offers.values() for device_id in ids)


def device_gap(offers: Offers, cards: Collection[OfferedGpu], strategy: str, excused: Collection[str]) -> str:
    """Why kubelet's list is not of these cards; empty if it is. `excused` are devices that it need not list."""
    has = listed(offers)
    gpus = {card.uuid for card in cards}
    slices = {uuid for card in cards for uuid in card.slices or ()}
    whole = {card.uuid for card in cards if card.slices is None}
    if stale := has - gpus - slices:
        return f"kubelet still lists {_some(stale)}, which the GPUs no longer have"
    # `none`, which is the plugin's default, offers each GPU whole whatever its mode. `mixed` and `single` offer the
    # same devices, and differ only in the names of the resources.
    offers_parents = not has & slices and (strategy == "none" or (not strategy and has & (gpus - whole)))
    wanted = gpus if offers_parents else whole | slices
    if strategy in ("single", "mixed") and (partitioned := has & (gpus - whole)):
        return f"kubelet still lists {_some(partitioned)} as a whole GPU"
    if missing := wanted - has - set(excused):
        return f"kubelet does not list {_some(missing)}"
    return ""


def count_gap(offers: Offers, advertised: Mapping[str, str]) -> str:
    """Why the Node's allocatable resources are not what kubelet lists; empty if they are."""
    ours = {name for name, ids in offers.items() if uuids(ids)} | set(filter(is_gpu_resource, advertised))
    for name in sorted(ours):
        wanted, shown = len(offers.get(name, ())), advertised.get(name, "0")
        # The API server writes a round number of shared devices as `1k`.
        if shown.replace("k", "000") != str(wanted):
            return f"the node advertises {shown} of {name}, not {wanted}"
    return ""


def _some(devices: Collection[str]) -> str:
    return min(devices) + (f" and {len(devices) - 1} more" if len(devices) > 1 else "")
