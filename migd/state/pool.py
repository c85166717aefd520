"""The records of the pool: which GPUs it has, their room, its jobs and its queue. Anybody may read them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from migd.core.errors import MigdError
from migd.core.frozen import frozen
from migd.core.model import Gpu, Holder, Instance
from migd.core.pool import Place, PoolGpu
from migd.core.seen import SeenHolder, SeenSlice
from migd.state import needs, store
from migd.state.journal import Closed, JournalRecord
from migd.state.node import present_driver_load
from migd.state.store import RUNTIME, Record, RunRecord
from migd.system import process
from migd.system.host import Host

SOCKET = "/run/migd-pool.socket"
PROBE = "/dev/nvidia-caps/migd-probe"  # it grants nothing, and every job's filter bars it


@frozen
class Pools(RunRecord):
    PATHS = (f"{RUNTIME}/pools.json",)
    gpus: list[str] = field(default_factory=list)  # by UUID
    driver: str = ""  # the load in which they were opened


@frozen
class PoolGpus(RunRecord):
    PATHS = (f"{RUNTIME}/pool-rooms.json",)
    IS_REMEMBERED = True  # it has every placement of every GPU, and each request to the pool reads it
    rooms: list[PoolGpu] = field(default_factory=list)  # the stored name of these GPUs
    driver: str = ""


@frozen
class Job:
    """It is on record before its slice is made, and until that is destroyed, so that a crash leaks none."""

    name: str  # of its scope and of its CDI device
    driver: str  # UUIDs and device numbers repeat, so it counts only during this load
    gpu: str
    place: Place
    uid: int
    user: str
    process: str  # the command's, once that is confined; a crash before then leaves a job that has ended
    came_from: str  # the cgroup of the caller's unit
    scope: str  # the job's own cgroup; empty in a simulation
    since: float
    until: float | None
    slice: SeenSlice | None = None  # once it is made
    device_files: list[str] = field(default_factory=list)
    grants: dict[str, str] = field(default_factory=dict)  # the access file of each device file that the user has
    stuck: str = ""  # it has ended, and this is why its slice is still there

    @property
    def pid(self) -> int:
        return int(self.process.partition(":")[0] or 0)

    def has(self, gpu: Gpu, instance: Instance) -> bool:
        return (gpu.uuid, instance.place) == (self.gpu, (self.place.enum, self.place.start))

    def as_holder(self, index: int) -> Holder:
        """In its caller's unit, since stopping that ends it."""
        device = f"{self.place.profile} at slice {self.place.start}"
        holder = Holder(index, "a pool job", self.pid, self.user, cgroup=self.came_from, job=True, device=device)
        return holder._replace(since=self.since)

    def as_lease(self, index: int) -> SeenHolder:
        return replace(SeenHolder.of(self.as_holder(index)), until=self.until)


@frozen
class Jobs(RunRecord):
    PATHS = (f"{RUNTIME}/pool-jobs.json",)
    jobs: list[Job] = field(default_factory=list)


@frozen
class Waiter:
    uid: int
    wanted: str  # as it was typed
    since: float


@dataclass
class StoredQueue(Record):
    PATHS = (f"{RUNTIME}/pool-line.json",)
    waiters: list[Waiter] = field(default_factory=list)
    process: str = ""  # the service, with which the queue ends


def exists(host: Host) -> bool:
    """Also between a reload of the driver and the run that opens the pool again."""
    return bool(store.load(host, Pools).gpus)


def open_uuids(host: Host) -> list[str]:
    stored = store.load(host, Pools)
    return stored.gpus if stored.gpus and stored.driver == present_driver_load(host) else []


def set_pool(host: Host, uuid: str, is_pool: bool) -> None:
    uuids = sorted({*open_uuids(host), uuid} if is_pool else set(open_uuids(host)) - {uuid})
    if not store.save(host, Pools(uuids, present_driver_load(host)) if uuids else Pools()):
        raise MigdError(f"cannot write {host.path(Pools.PATHS[0])}")


def closed_gpus(host: Host) -> set[str]:
    """Those that take no job: a change is about them, waits for them, or has left them half done."""
    waited_for = {uuid for need in needs.living(host) for uuid in need.gpus}
    return waited_for | {*store.load(host, Closed).uuids, *store.load(host, JournalRecord).devices}


def is_usable(gpu: Gpu) -> bool:
    return gpu.is_pool and not gpu.fault and not gpu.ignored


def pool_gpus(host: Host) -> list[PoolGpu]:
    stored = store.load(host, PoolGpus)
    return list(stored.rooms) if stored.rooms and stored.driver == present_driver_load(host) else []


def save_gpus(host: Host, new: Sequence[PoolGpu]) -> None:
    store.save(host, PoolGpus(list(new), present_driver_load(host)) if new else PoolGpus())


def jobs(host: Host) -> list[Job]:
    """Those whose slices did not go with an earlier load of the driver."""
    stored = store.load(host, Jobs).jobs
    load = present_driver_load(host) if stored else ""
    return [job for job in stored if job.driver == load]


def save_job(host: Host, job: Job, is_over: bool = False) -> None:
    others = [other for other in store.load(host, Jobs).jobs if other.name != job.name]
    if not store.save(host, Jobs(others if is_over else [*others, job])):
        raise MigdError(f"cannot write {host.path(Jobs.PATHS[0])}")


def waiters(host: Host) -> list[Waiter]:
    queue = store.load(host, StoredQueue)
    return queue.waiters if process.alive(queue.process) else []


def set_apart(host: Host, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Move the jobs' slices out of each GPU's instances. A job's placement is its own even before the slice is made."""
    pools, running = open_uuids(host), jobs(host)

    def completed(gpu: Gpu) -> Gpu:
        ours = [job for job in running if job.gpu == gpu.uuid and gpu.mode and not gpu.fault]
        profiles = {profile.enum: profile for profile in gpu.profiles}
        made = {instance.place: instance for instance in gpu.instances}
        places = [(job.place.enum, job.place.start) for job in ours if job.place.enum in profiles]
        pooled = tuple(made.pop((enum, start), Instance(profiles[enum], start)) for enum, start in places)
        return replace(gpu, is_pool=gpu.uuid in pools, instances=tuple(made.values()), pooled=pooled)

    return tuple(map(completed, gpus))
