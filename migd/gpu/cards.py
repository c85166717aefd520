"""The cards that the node had at its last good layout, set beside those that it has now."""

from collections.abc import Sequence
from dataclasses import replace

from migd.core.entries import Device, departed_cards, is_listed, numbered_cards, spell_device
from migd.core.model import Gpu
from migd.state import store
from migd.state.node import Cards
from migd.system import files, sysfs
from migd.system.host import Host


def absent(host: Host, gpus: Sequence[Gpu] | None) -> list[Gpu]:
    """Those that have left the bus, with the indexes that they had. `gpus` is None if the driver was not asked."""
    if all(is_on_the_bus(host, gpu) for gpu in _known(host)):
        return []
    if gpus is None:
        gpus = [Gpu(0, card.address) for card in sysfs.gpus(host) if card.driver in ("", "nvidia")]
    retired = store.load(host, Cards).retired
    return [gpu for gpu in departed(host, gpus) if not is_on_the_bus(host, gpu) and gpu.address not in retired]


def departed(host: Host, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Those that the driver no longer has: they are absent, excluded from it, or bound to another."""
    return _roll_call(host, gpus)[1]


def is_on_the_bus(host: Host, gpu: Gpu) -> bool:
    return sysfs.device_folder(host, gpu.address).exists()


def recognise(host: Host, gpus: tuple[Gpu, ...], ignored: Sequence[Device], without: str = "") -> tuple[Gpu, ...]:
    """With what the remembered cards and MIGD_IGNORE_GPUS say of each, were the card at `without` forgotten."""
    present, _ = _roll_call(host, gpus, without)
    return tuple(
        replace(gpu, ignored=is_listed(as_known, ignored), absent_before=as_known.index - gpu.index)
        for gpu, as_known in zip(gpus, present, strict=True)
    )


def doubts(host: Host, gpus: Sequence[Gpu], ignored: Sequence[Device]) -> list[str]:
    """A warning for each item of MIGD_IGNORE_GPUS that means no card, or another card than it did."""
    present, gone = _roll_call(host, gpus) if ignored else ([], [])
    slips = [device for device in ignored if not any(is_listed(gpu, [device]) for gpu in (*present, *gone))]
    return [f"MIGD_IGNORE_GPUS lists {spell_device(device)}, and this node has no such GPU" for device in slips] + [
        f"{gpu} is ignored, and is a new card; take it out of MIGD_IGNORE_GPUS, or list it there by its UUID"
        for gpu in new_and_ignored(host, gpus, ignored)
    ]


def new_and_ignored(host: Host, gpus: Sequence[Gpu], ignored: Sequence[Device]) -> list[Gpu]:
    uuid_at = {gpu.address: gpu.uuid for gpu in _known(host)}
    unasked = [gpu for gpu in gpus if gpu.ignored and gpu.uuid and gpu.uuid.lower() not in ignored]
    return [gpu for gpu in unasked if uuid_at.get(gpu.address, "") not in ("", gpu.uuid)]


def are_this_nodes(host: Host, gpus: Sequence[Gpu]) -> bool:
    """Whether the remembered cards were ever here. A disk may have been cloned, with its machine id or without."""
    stored = store.load(host, Cards)
    here, remembered = {gpu.uuid for gpu in gpus if gpu.uuid}, set(filter(None, stored.uuids.values()))
    if here and remembered:
        return not here.isdisjoint(remembered)
    return stored.machine in ("", machine_id(host))


def machine_id(host: Host) -> str:
    return files.text_if_any(host.path("/etc/machine-id"))


def describe_absence(gpu: Gpu) -> str:
    return (
        f"the GPU at {gpu.address} ({gpu.uuid or 'UUID unknown'}) was here at the last good layout, "
        "and is absent from the bus"
    )


def _known(host: Host) -> list[Gpu]:
    uuids = store.load(host, Cards).uuids
    return [Gpu(0, address, uuid=uuid) for address, uuid in uuids.items()]


def _roll_call(host: Host, gpus: Sequence[Gpu], without: str = "") -> tuple[list[Gpu], list[Gpu]]:
    """These GPUs and the departed ones, each with the index and the UUID that it had while all were well."""
    known = [gpu for gpu in _known(host) if gpu.address != without] if are_this_nodes(host, gpus) else []
    uuid_at = {gpu.address: gpu.uuid for gpu in known}
    present = [replace(gpu, uuid=gpu.uuid or uuid_at.get(gpu.address, "")) for gpu in gpus]  # a dead card may not tell
    return numbered_cards(present, departed_cards(known, present))
