"""The cards that NVML does not name. The kernel tells whether each is lost, out of reach, or left out on purpose."""

from collections.abc import Sequence
from dataclasses import replace

from migd.core.errors import OutOfReach
from migd.core.model import OUT_OF_REACH, Fault, Gpu, name_gpus
from migd.gpu import caps
from migd.state import store
from migd.state.node import Seen, present_driver_load
from migd.system import sysfs
from migd.system.host import Host

_UNLISTED = "the driver does not list it"


def completed(host: Host, listed: Sequence[Gpu]) -> list[Gpu]:
    """NVML's GPUs and those that it should have named, in PCI order if each one's address can be told."""
    listed = [_with_kernels_facts(host, gpu) for gpu in listed]
    known = [gpu for gpu in listed if gpu.address]
    nameless = [gpu for gpu in listed if not gpu.address]
    unseen = _unseen(host, known)
    barred = _barred(host, unseen, known, any(gpu.is_lost for gpu in nameless))
    known += [gpu.failing(Fault.OUT_OF_REACH, OUT_OF_REACH) for gpu in barred]
    # The library may count the barred ones too.
    for gpu in [gpu for gpu in nameless if gpu.fault_kind is Fault.OUT_OF_REACH][: len(barred)]:
        nameless.remove(gpu)
    missing = _missing(host, known, [gpu for gpu in unseen if gpu not in barred], len(nameless))
    if len(missing) < len(nameless):
        return listed
    for gpu, cause in zip(missing, nameless, strict=False):
        known.append(replace(gpu, fault=cause.fault, fault_kind=cause.fault_kind, jobs_unknown=cause.jobs_unknown))
    known += [gpu.failing(Fault.LOST, _UNLISTED) for gpu in missing[len(nameless) :]]
    return sorted(known, key=lambda gpu: (len(gpu.address), gpu.address))


def out_of_reach(gpus: Sequence[Gpu]) -> list[int]:
    return [gpu.index for gpu in gpus if gpu.fault_kind is Fault.OUT_OF_REACH and not gpu.ignored]


def require_reach(gpus: Sequence[Gpu]) -> None:
    """Before a reading is acted on, or recorded."""
    if indexes := out_of_reach(gpus):
        raise OutOfReach(f"{name_gpus(indexes)}: {OUT_OF_REACH}; run this on the host itself, outside any job")


def _with_kernels_facts(host: Host, gpu: Gpu) -> Gpu:
    """The kernel may still know a GPU that NVML can no longer read."""
    if gpu.fault_kind is Fault.OUT_OF_REACH or (gpu.fault_kind is Fault.UNREADABLE and _has_barred_slice(host, gpu)):
        return gpu.failing(Fault.OUT_OF_REACH, OUT_OF_REACH)
    if not gpu.address or gpu.uuid:
        return gpu
    facts = sysfs.information(host, gpu.address)
    return replace(gpu, uuid=facts.uuid, minor=facts.minor)


def _unseen(host: Host, known: Sequence[Gpu]) -> list[Gpu]:
    """The other cards that are bound to the driver, unless it excludes them."""
    addresses, found = {gpu.address for gpu in known}, []
    for card in sysfs.gpus(host):
        if card.driver != "nvidia" or card.address in addresses:
            continue
        if not (facts := sysfs.information(host, card.address)).excluded:
            gpu = Gpu(0, card.address, uuid=facts.uuid, minor=facts.minor)
            found.append(replace(gpu, pci_id=card.pci_id, subsystem=card.subsystem))
    return found


def _has_barred_slice(host: Host, gpu: Gpu) -> bool:
    """A job may open its own GPU, but not the files of the other slices there."""
    return any(host.is_barred(caps.node(minor)) for key, minor in caps.minors(host).items() if key[0] == gpu.minor)


def _barred(host: Host, unseen: Sequence[Gpu], known: Sequence[Gpu], counts_a_loss: bool) -> list[Gpu]:
    """A filter bars a card's device file. A container lacks that file, and may share the records of the host's migd."""
    if not unseen:
        return []
    seen = store.load(host, Seen)
    in_this_load = seen.gpus if seen.driver == present_driver_load(host) else []
    minors = {gpu.address: gpu.minor for gpu in in_this_load if not gpu.fault}
    present = sysfs.device_minors(host)
    # A missing file says nothing where other GPUs work without one, or where NVML itself tells of a lost card.
    goes_by_files = bool(known) and all(gpu.minor in present for gpu in known) and not counts_a_loss

    def is_barred(gpu: Gpu) -> bool:
        minor = minors.get(gpu.address, gpu.minor)
        was_not_given = goes_by_files and gpu.address in minors and minor not in present
        return was_not_given or host.is_barred(f"/dev/nvidia{minor}")

    return list(filter(is_barred, unseen))


def _missing(host: Host, known: Sequence[Gpu], unseen: Sequence[Gpu], at_least: int) -> Sequence[Gpu]:
    """Without those that a container with a migd of its own was not given, which have no device file there."""
    spare = sysfs.device_minors(host) - {gpu.minor for gpu in known} if unseen else set()
    with_file = [gpu for gpu in unseen if gpu.minor in spare or (gpu.minor is None and spare)]
    # NVML counts `at_least` GPUs that it does not name. Those are meant, with or without a device file.
    return with_file if len(with_file) >= at_least else unseen
