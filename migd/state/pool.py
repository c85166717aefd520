"""The records of the pool: which GPUs it has, their room, its jobs and its queue. Anybody may read them."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from migd.core.errors import MigdError
from migd.core.frozen import frozen
from migd.core.model import Gpu, Holder, Instance
from migd.core.pool import WHOLE, Place, PoolGpu, instance_folder
from migd.core.seen import SeenHolder, SeenSlice
from migd.state import needs, store
from migd.state.journal import Closed, JournalRecord
from migd.state.node import LastGood, Seen, present_driver_load
from migd.state.store import RUNTIME, Record, RunRecord
from migd.system import files, process, procfs
from migd.system.host import Host

SOCKET = "/run/migd-pool.socket"
SOCKET_UNIT, SERVICE_UNIT = "migd-pool.socket", "migd-pool.service"
PROBE = "/dev/nvidia-caps/migd-probe"  # it grants nothing, and every job's filter bars it
SCOPE_PREFIX = "migd-job-"
NESTED = "`migd run` does not work inside a job of the pool, whose device filter bars every other GPU and slice"
MOST_PROCESSES_NAMED = 8  # of one job, in a line of text


class NotStored(MigdError):
    """A record cannot be written, as while /run is full."""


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
class Tie:
    """One life of the service with which a job has to go."""

    group: str  # the service's cgroup
    inode: int  # of that cgroup's folder, which systemd removes once the service has stopped
    invocation: str  # systemd's id for that life; empty for a user's own service


@frozen
class Job:
    """It is on record before its slice is made, and until that is destroyed, so that a crash leaks none."""

    name: str  # of its scope and of its CDI device
    driver: str  # UUIDs and device numbers repeat, so it counts only during this load
    gpu: str  # the first, if it has several whole ones
    place: Place
    uid: int
    user: str
    process: str  # the command's, once that is confined; a crash before then leaves a job that has ended
    came_from: str  # the cgroup of the caller's unit
    scope: str  # the job's own cgroup; empty in a simulation
    since: float
    until: float | None  # as it was at the start; `Term` has any change
    slice: SeenSlice | None = None  # once it is made
    device_files: list[str] = field(default_factory=list)
    grants: dict[str, str] = field(default_factory=dict)  # the access file of each device file that the user has
    stuck: str = ""  # it has ended, and this is why its slice is still there
    is_kept: bool = False  # it is stuck by its user's doing, and so still counts toward their bound
    number: str = ""  # by which people know it; the jobs of 0.3.0 have none
    deadline: float | None = None  # `until` on the monotonic clock; for a job of 0.3.0 systemd keeps it
    whole: dict[str, int] = field(default_factory=dict)  # the gb of each whole GPU that it has in place of a slice
    indexes: list[int] = field(default_factory=list)  # of its GPUs, to show
    tie: Tie | None = None
    is_main: bool = False  # its command is the main process of a service

    @property
    def id(self) -> str:
        return self.number or self.name

    @property
    def gpus(self) -> list[str]:
        return [*self.whole] or [self.gpu]

    @property
    def gb(self) -> int:
        return sum(self.whole.values()) or self.place.gb

    @property
    def profile(self) -> str:
        """As it could be asked for."""
        return f"{WHOLE}*{len(self.whole)}" if len(self.whole) > 1 else self.place.profile

    @property
    def pid(self) -> int:
        return int(self.process.partition(":")[0] or 0)

    def counts_in(self, load: str) -> bool:
        """A slice goes with the driver. A whole GPU is there again, and its job can still open it."""
        return bool(self.whole) or self.driver == load

    def has(self, gpu: Gpu, instance: Instance) -> bool:
        return (gpu.uuid, instance.place) == (self.gpu, (self.place.enum, self.place.start))

    def pids(self, host: Host) -> list[int]:
        """Those that live. A command may leave its scope, as rootless Podman does, and its children may outlive it."""
        first = [self.pid] if process.alive(self.process) else []
        return list(dict.fromkeys([*first, *(procfs.members(host, self.scope) if self.scope else ())]))

    def has_left_its_scope(self, host: Host) -> bool:
        return bool(self.scope) and not procfs.members(host, self.scope) and process.alive(self.process)

    def as_holder(self, host: Host, index: int) -> Holder:
        """In its caller's unit, since stopping that ends it."""
        pids = self.pids(host)
        named = [f"{pid} {procfs.command(host, pid)}".strip() for pid in pids[:MOST_PROCESSES_NAMED]]
        named += [f"{len(pids) - len(named)} more"] if len(pids) > len(named) else []
        text = f"a pool job, id {self.id}, {'with ' + ', '.join(named) if named else 'which has ended'}"
        device = "" if self.whole else f"{self.place.profile} at slice {self.place.start}"
        holder = Holder(index, text, next(iter(pids), None), self.user, cgroup=self.came_from, job=True, device=device)
        return holder._replace(since=self.since)

    def as_lease(self, host: Host, index: int) -> SeenHolder:
        return replace(SeenHolder.of(self.as_holder(host, index)), until=store.load(host, Terms).of(self).until)


@frozen
class Jobs(RunRecord):
    PATHS = (f"{RUNTIME}/pool-jobs.json",)
    jobs: list[Job] = field(default_factory=list)


@frozen
class SpareJobs(Jobs):
    """The same again. Without a record, a job would lose its time limit, and its slice would never be destroyed."""

    PATHS = (f"{RUNTIME}/pool-spare.json",)


@frozen
class Term:
    """When a job is to end. Times but `until` are on the monotonic clock, so that setting the date ends nobody."""

    until: float | None
    deadline: float | None
    why: str = ""  # it is being ended, for this reason
    kill_at: float | None = None  # it has had its SIGTERM


@dataclass
class Terms(Record):
    """Those that have changed since the job began. They are apart from the jobs, whose record takes the run's lock."""

    PATHS = (f"{RUNTIME}/pool-terms.json",)
    changed: dict[str, Term] = field(default_factory=dict)  # by the job's name

    def of(self, job: Job) -> Term:
        return self.changed.get(job.name) or Term(job.until, job.deadline)


@frozen
class FaultyGpu:
    uuid: str
    index: int
    text: str
    since: float


@dataclass
class FaultyGpus(Record):
    PATHS = (f"{RUNTIME}/pool-faults.json",)
    gpus: list[FaultyGpu] = field(default_factory=list)
    driver: str = ""


@frozen
class Waiter:
    uid: int
    wanted: str  # as it was typed
    since: float
    number: str = ""  # the id that its job will have
    process: str = ""  # by which it gets its place back after a restart of the service; 0.3.0 stored none
    first_since: float | None = None  # on the monotonic clock, so that its hold outlasts a restart too


@dataclass
class StoredQueue(Record):
    # The service of 0.3.0 removes the first as it stops, so an upgrade keeps it as the second, until the next save.
    PATHS = (f"{RUNTIME}/pool-line.json", f"{RUNTIME}/pool-line.json.kept")
    waiters: list[Waiter] = field(default_factory=list)
    process: str = ""  # the service, with which the queue ends
    held: dict[str, Place] = field(default_factory=dict)  # by GPU, for a request that has waited long


def exists(host: Host) -> bool:
    """Also between a reload of the driver and the run that opens the pool again."""
    return bool(store.load(host, Pools).gpus)


def open_uuids(host: Host) -> list[str]:
    stored = store.load(host, Pools)
    return stored.gpus if stored.gpus and stored.driver == present_driver_load(host) else []


def set_pool(host: Host, uuid: str, is_pool: bool) -> None:
    uuids = sorted({*open_uuids(host), uuid} if is_pool else set(open_uuids(host)) - {uuid})
    if not store.save(host, Pools(uuids, present_driver_load(host)) if uuids else Pools()):
        raise NotStored(f"cannot write {host.path(Pools.PATHS[0])}")


def closed_gpus(host: Host) -> set[str]:
    """Those that take no job: a change is about them, waits for them, or has left them half done."""
    waited_for = {uuid for need in needs.living(host) for uuid in need.gpus}
    return waited_for | {*store.load(host, Closed).uuids, *store.load(host, JournalRecord).devices}


def is_usable(gpu: Gpu) -> bool:
    return gpu.is_pool and not gpu.fault and not gpu.ignored


def pool_gpus(host: Host) -> list[PoolGpu]:
    stored = store.load(host, PoolGpus)
    return list(stored.rooms) if stored.rooms and stored.driver == present_driver_load(host) else []


def open_gpus(host: Host) -> list[PoolGpu]:
    """Those that are pools. An instance that no layout has asked for is moved from `fixed` to `strays`."""
    uuids = open_uuids(host)
    found = [pool_gpu for pool_gpu in pool_gpus(host) if pool_gpu.uuid in uuids]
    if not any(pool_gpu.folders for pool_gpu in found):
        return found
    layouts = store.load(host, LastGood).devices

    def sorted_out(pool_gpu: PoolGpu) -> PoolGpu:
        instances = layouts[pool_gpu.uuid].instances if pool_gpu.uuid in layouts else ()
        asked = {(instance.enum, instance.start) for instance in instances}
        pairs = zip(pool_gpu.folders, pool_gpu.fixed, strict=False)
        strays = {folder: place for folder, place in pairs if (place.enum, place.start) not in asked}
        fixed = [place for place in pool_gpu.fixed if place not in strays.values()]
        return replace(pool_gpu, fixed=fixed, folders=[], strays=strays)

    return [*map(sorted_out, found)]


def strays(host: Host, pool_gpu: PoolGpu, running: Sequence[Job]) -> list[Place]:
    """Those that are still there. They come and go by hand, and a job's slice may have got the number of one."""
    reused = {os.path.dirname(access) for job in running if pool_gpu.strays for access in job.grants.values()}
    return [place for folder, place in pool_gpu.strays.items() if folder not in reused and host.path(folder).exists()]


def save_gpus(host: Host, new: Sequence[PoolGpu]) -> None:
    store.save(host, PoolGpus(list(new), present_driver_load(host)) if new else PoolGpus())


def stored_jobs(host: Host) -> list[Job]:
    """Also those of an earlier load of the driver, whose device files are still to be removed."""
    return store.load(host, Jobs).jobs or store.load(host, SpareJobs).jobs


def are_jobs_damaged(host: Host) -> bool:
    """A record with no jobs has no file."""
    return any(host.path(kind.PATHS[0]).exists() for kind in (Jobs, SpareJobs)) and not stored_jobs(host)


def jobs(host: Host) -> list[Job]:
    """Those whose slices did not go with an earlier load of the driver."""
    stored = stored_jobs(host)
    load = present_driver_load(host) if stored else ""
    return [job for job in stored if job.counts_in(load)]


def save_job(host: Host, job: Job, is_over: bool = False) -> None:
    others = [other for other in stored_jobs(host) if other.name != job.name]
    save_jobs(host, others if is_over else [*others, job])


def save_jobs(host: Host, new: list[Job]) -> None:
    # The spare comes first, or a crash could leave the last job in it, from where that would come back.
    for kind in (SpareJobs, Jobs):
        if not store.save(host, kind(new)):
            raise NotStored(f"cannot write {host.path(kind.PATHS[0])}")


def is_in_a_job(group: str) -> bool:
    return procfs.unit_of(group).startswith(SCOPE_PREFIX)


def whole_gpu_jobs(host: Host) -> dict[str, Job]:
    """By UUID."""
    return {uuid: job for job in jobs(host) for uuid in job.whole}


def faulty_gpus(host: Host) -> list[FaultyGpu]:
    """Those on which the pool's last try has failed. A reload of the driver, or leaving the pool, ends that."""
    stored = store.load(host, FaultyGpus)
    if not stored.gpus or stored.driver != present_driver_load(host) or not exists(host):
        return []
    used = {gpu.uuid for gpu in store.load(host, Seen).gpus if not gpu.ignored and (gpu.pool or not gpu.mig)}
    return [gpu for gpu in stored.gpus if gpu.uuid in used]


def queue(host: Host) -> StoredQueue:
    stored = store.load(host, StoredQueue)
    return stored if process.alive(stored.process) else StoredQueue()


def waiters(host: Host) -> list[Waiter]:
    return queue(host).waiters


def set_apart(host: Host, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Move the jobs' slices out of each GPU's instances. A job's placement is its own even before the slice is made."""
    pools, running = open_uuids(host), jobs(host)
    has_lost_records = any(gpu.instances for gpu in gpus) and _has_unrecorded_job(host)

    def completed(gpu: Gpu) -> Gpu:
        ours = [job for job in running if job.gpu == gpu.uuid and gpu.mode and not gpu.fault]
        profiles = {profile.enum: profile for profile in gpu.profiles}
        made = {instance.place: instance for instance in gpu.instances}
        places = [(job.place.enum, job.place.start) for job in ours if job.place.enum in profiles]
        pooled = tuple(made.pop((enum, start), Instance(profiles[enum], start)) for enum, start in places)
        if has_lost_records:
            pooled += tuple(made.pop(place) for place, instance in [*made.items()] if _is_given(host, gpu, instance))
        return replace(gpu, is_pool=gpu.uuid in pools, instances=tuple(made.values()), pooled=pooled)

    return tuple(map(completed, gpus))


def _has_unrecorded_job(host: Host) -> bool:
    """If both records are lost, the kernel still shows that a job lives."""
    if not host.path(PROBE).exists():
        return False  # no job has begun since the boot
    recorded = {job.scope for job in stored_jobs(host)}
    return any(group not in recorded and procfs.members(host, group) for group in _scopes(host, ""))


def _scopes(host: Host, group: str) -> Iterator[str]:
    """Only root makes a cgroup directly in a slice of the system's."""
    try:
        names = os.listdir(procfs.cgroup_folder(host, group))
    except OSError:
        return
    for name in names:
        if name.endswith(".slice"):
            yield from _scopes(host, f"{group}/{name}")
        elif name.startswith(SCOPE_PREFIX):
            yield f"{group}/{name}"


def _is_given(host: Host, gpu: Gpu, instance: Instance) -> bool:
    """The pool leaves this mark on each slice that it gives to a user."""
    access = files.kernel_text(host.path(f"{instance_folder(gpu, instance)}/access"))
    return bool(re.search(r"DeviceFileModify: *0", access))
