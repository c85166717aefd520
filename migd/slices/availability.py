"""What there is to lease, and who has it. `migd run` and `migd status` go by the same answers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from migd.core.model import OUT_OF_REACH
from migd.core.pool import PoolGpu
from migd.core.profiles import parse_name
from migd.core.seen import SeenGpu, SeenHolder, SeenSlice
from migd.gpu.usage import RESET_DUE, Processes, UsageQuery
from migd.slices import leases
from migd.state import needs, pool, store
from migd.state.journal import Closed
from migd.state.node import Seen, present_driver_load
from migd.system import log
from migd.system.host import Host

if TYPE_CHECKING:
    from migd.core.settings import Settings


class Leasable(NamedTuple):
    """A slice, or a whole GPU whose MIG is off."""

    gpu: SeenGpu
    slice: SeenSlice | None

    @property
    def uuid(self) -> str:
        return (self.slice.uuid or "") if self.slice else self.gpu.uuid

    @property
    def name(self) -> str:
        return (self.slice.name or "") if self.slice else ""

    @property
    def place(self) -> str:
        return self.slice.place if self.slice else ""

    @property
    def users(self) -> list[SeenHolder] | None:
        return (self.slice or self.gpu).users

    @property
    def sharing(self) -> list["Leasable"]:
        """Itself, and the other compute instances that have the same memory."""
        if not self.slice:
            return [self]
        instance = self.slice.gpu_instance
        return [Leasable(self.gpu, other) for other in self.gpu.devices.values() if other.gpu_instance == instance]

    def is_out_of_reach(self, host: Host) -> bool:
        return any(map(host.is_barred, self.gpu.device_files(self.slice)))

    @property
    def rank(self) -> tuple[int, ...]:
        """The smallest comes first."""
        name = parse_name(self.slice.profile) if self.slice else None
        if not self.slice or not name:
            return self.gpu.memory_mib, self.gpu.index
        return name.gb or 0, len(self.sharing) > 1, name.compute, self.gpu.index, self.slice.start


def stored_gpus(host: Host) -> list[SeenGpu]:
    """As the last run or look saw them. None of that holds once the driver has been unloaded."""
    seen = store.load(host, Seen)
    return seen.gpus if seen.driver in ("", present_driver_load(host)) else []


def leasables(gpus: Sequence[SeenGpu]) -> list[Leasable]:
    usable = [gpu for gpu in gpus if not gpu.ignored and not gpu.fault]
    found = [Leasable(gpu, slice_) for gpu in usable for slice_ in (gpu.devices.values() if gpu.mig else [None])]
    return sorted(found, key=lambda device: device.rank)


def whole_gpus(host: Host) -> list[PoolGpu]:
    """As the pool gives them out. The smallest comes first."""
    return [PoolGpu.whole(device.gpu) for device in leasables(stored_gpus(host)) if not device.slice]


class Withheld(NamedTuple):
    """What is kept from new leases for the sake of a change, or of the pool."""

    closed: frozenset[str]  # GPUs that are being changed now
    needed: frozenset[str]  # devices that a waiting change will take
    given: frozenset[str]  # whole GPUs that jobs have

    @classmethod
    def now(cls, host: Host) -> "Withheld":
        needed = frozenset(uuid for need in needs.living(host) for uuid in need.devices)
        return cls(frozenset(store.load(host, Closed).uuids), needed, frozenset(pool.whole_gpu_jobs(host)))

    def has(self, device: Leasable) -> bool:
        return device.gpu.uuid in self.closed or device.uuid in self.needed or device.uuid in self.given


def with_leases(host: Host, gpus: Sequence[SeenGpu]) -> list[SeenGpu]:
    """Leases come and go without migd, so they are never stored, and are added when somebody asks."""
    jobs = pool.whole_gpu_jobs(host)

    def leased(device: Leasable, users: list[SeenHolder] | None) -> tuple[list[SeenHolder] | None, SeenHolder | None]:
        if device.uuid in jobs:
            lease = jobs[device.uuid].as_lease(host, device.gpu.index)
        elif device.uuid and (holder := leases.holder(host, device.gpu.index, device.uuid, device.place)):
            lease = SeenHolder.of(holder)
        else:
            return users, None
        return [lease, *(user for user in users or () if user.pid != lease.pid)], lease

    def completed(gpu: SeenGpu) -> SeenGpu:
        slices = []
        for slice_ in gpu.slices:
            users, lease = leased(Leasable(gpu, slice_), slice_.users)
            slices.append(replace(slice_, users=users, lease=lease))
        users, lease = (gpu.users, None) if gpu.mig else leased(Leasable(gpu, None), gpu.users)
        return replace(gpu, slices=slices, users=users, lease=lease)

    return [*map(completed, gpus)]


def with_pool_jobs(host: Host, gpus: Sequence[SeenGpu]) -> list[SeenGpu]:
    """Each job's slice among its GPU's, with the job as its lease."""
    jobs = pool.jobs(host)

    def completed(gpu: SeenGpu) -> SeenGpu:
        slices = list(gpu.slices)
        for job in jobs:
            if job.gpu == gpu.uuid and job.slice:
                lease = job.as_lease(host, gpu.index)
                slices.append(replace(job.slice, users=[lease], lease=lease))
        return replace(gpu, slices=sorted(slices, key=lambda slice_: slice_.start))

    return [*map(completed, gpus)]


def largest_in_the_pool(host: Host) -> int | None:
    """The largest size that a request could get now, in gb. None if there is no pool."""
    if not pool.exists(host):
        return None
    jobs, held, sizes = pool.jobs(host), pool.queue(host).held, [0]
    pool_gpus, closed, faulty = pool.open_gpus(host), pool.closed_gpus(host), pool.faulty_gpus(host)
    # Only a request shows that a GPU works again, so a pool that has no other must not look full.
    healthy = [pool_gpu for pool_gpu in pool_gpus if all(pool_gpu.uuid != gpu.uuid for gpu in faulty)]
    for pool_gpu in (pool_gpu for pool_gpu in healthy or pool_gpus if pool_gpu.uuid not in closed):
        taken = [*pool.strays(host, pool_gpu, jobs), *(job.place for job in jobs if pool_gpu.uuid in job.gpus)]
        sizes += [place.gb for place in pool_gpu.places if pool_gpu.fits_beside(place, taken, held.get(pool_gpu.uuid))]
    return max(sizes)


def with_present_users(host: Host, gpus: Sequence[SeenGpu], settings: "Settings", may_ask: bool) -> list[SeenGpu]:
    """For stored GPUs. Jobs come and go, so the last run's are no guide, and None stands for what is not known."""
    from migd.gpu import holders

    withheld = Withheld.now(host)

    def completed(gpu: SeenGpu, query: UsageQuery) -> SeenGpu:
        is_spared = gpu.fault or gpu.ignored or gpu.uuid in withheld.closed
        running = query.at(gpu.address) if may_ask and not is_spared else None

        def users(uuid: str | None, place: str) -> list[SeenHolder] | None:
            if running is None or uuid not in running:
                return None
            return [SeenHolder.of(holders.job_of(host, gpu.index, pid, place)) for pid in running[uuid]]

        if gpu.address in query.lost:
            return replace(gpu, lost=query.lost[gpu.address], mig=None, mig_pending=None, users=None, slices=[])
        there = [slice_ for slice_ in gpu.slices if running is None or not _has_gone(host, slice_, running)]
        slices = [replace(slice_, users=users(slice_.uuid, slice_.place)) for slice_ in there]
        return replace(gpu, users=[] if gpu.mig and running else users(gpu.uuid, ""), slices=slices)

    with UsageQuery(host, lambda: settings) as query:
        shown = [completed(gpu, query) for gpu in gpus]
    for why in set(query.unknown.values()) - {OUT_OF_REACH, RESET_DUE}:
        log.warning(f"cannot see what runs on the GPUs: {why}")
    return shown


def _has_gone(host: Host, slice_: SeenSlice, listed: Processes) -> bool:
    """The driver also leaves out a slice whose files this process may not open, or a container was not given."""
    may_open = all(host.path(file).exists() and not host.is_barred(file) for file in slice_.files)
    return slice_.uuid not in (None, *listed) and may_open


def free(host: Host, gpus: Sequence[SeenGpu]) -> list[Leasable]:
    """Of GPUs that have their leases and users: what this user may ask for."""
    withheld, held = Withheld.now(host), pool.queue(host).held
    unused = [device for device in leasables(gpus) if device.users == [] and not (device.name or withheld.has(device))]
    return [device for device in unused if not device.is_out_of_reach(host) and device.uuid not in held]
