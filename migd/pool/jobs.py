"""Making a job's slice, and destroying it. Each step is on record first, and is safe to take again after a crash."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from migd.core.errors import Busy, DriverError, DriverHung, MigdError, Trouble, errors_of
from migd.core.model import Compute, Fault, Gpu, Instance, name_gpus
from migd.core.planner import Step
from migd.core.pool import WHOLE, Place, PoolGpu
from migd.core.settings import Settings
from migd.gpu import grants, holders, inventory
from migd.gpu.driver import Driver
from migd.pool import origin, scope
from migd.pool.origin import Origin
from migd.pool.queue import WHOLE_GPU, Choice
from migd.pool.scope import Caller
from migd.pool.tasks import Outage
from migd.slices import availability, cdi, leases
from migd.state import pool, store
from migd.state.node import LastGood, present_driver_load
from migd.state.pool import Job, NotStored
from migd.status.metrics import write_metrics_again
from migd.system import locks, log, process, procfs
from migd.system.bus import SystemBus
from migd.system.host import Host
from migd.system.scopes import Scopes
from migd.system.systemd import Systemd

LOCK_TIMEOUT = 20.0  # most changes are over by then
LEASE_GRACE = 2.0  # for a job's keeper to see that the job has ended, and to let its leases go


class Changing(MigdError):
    """A run has the GPUs. Whoever waits is to be tried again."""

    exit_code = Busy.exit_code


class Outdated(MigdError):
    """The records have changed since the choice was made, so another can be made."""


class InTheWay(MigdError):
    """Something that the records do not show keeps these memory slices of this GPU from being used."""

    exit_code = Busy.exit_code

    def __init__(self, why: str, gpu: PoolGpu, mask: int = WHOLE_GPU, is_fault: bool = False) -> None:
        super().__init__(why)
        self.gpu, self.mask, self.is_fault = gpu, mask, is_fault


class GpuFailed(InTheWay):
    exit_code = MigdError.exit_code


class KeptByItsUser(DriverError):
    """A slice cannot be destroyed, and that is not the fault of the GPU or of anybody else."""


def vet(host: Host, group: str) -> None:
    """Raises BadInput if a caller in this cgroup will be refused when its turn comes."""
    if host.simulated:
        return
    with closing(Scopes(SystemBus())) as scopes:
        origin.read(host, scopes, group, 0)


def start(
    host: Host, settings: Settings, caller: Caller, chosen: Sequence[Choice], limit: int, number: str = ""
) -> Job:
    """On one placement, or on some whole GPUs. In a simulation nothing is confined."""
    (pool_gpu, place), identity = chosen[0], process.identity(caller.pid)
    with ExitStack() as stack:
        came_from, scopes = Origin(), None
        if not host.simulated:
            scopes = stack.enter_context(closing(Scopes(SystemBus([caller.pidfd]))))
            group = procfs.cgroup(host, caller.pid)
            caller.require_unchanged(host)
            came_from = origin.read(host, scopes, group, caller.pid)
        name, user = os.urandom(5).hex(), holders.user_name(host, caller.uid)
        driver = stack.enter_context(_at_work(host, settings))
        gpus = [_require_room(host, driver, *choice) for choice in chosen]
        if scopes:
            scope.load_uvm(host, settings.driver_timeout)
        job = Job(
            name=name,
            driver=present_driver_load(host),
            gpu=pool_gpu.uuid,
            place=place,
            uid=caller.uid,
            user=user,
            process="",
            came_from=came_from.group,
            scope=scope.group_for(came_from, name) if scopes else "",
            since=0.0,
            until=None,
            number=number,
            whole={gpu.uuid: its.gb for gpu, its in chosen if its.profile == WHOLE},
            indexes=[gpu.index for gpu in gpus],
            tie=came_from.tie,
            is_main=came_from.is_main,
        )
        pool.save_job(host, job := _from_now(job, limit))
        try:
            with _blaming(pool_gpu):
                job, gpus = _with_whole_gpus(host, gpus, job) if job.whole else _make(host, driver, gpus[0], job)
                grants.give(host, job.grants, caller.uid)
            if scopes:
                _require_no_earlier_holder(host, pool_gpu, job, gpus[0])
                scope.move_in(host, scopes, caller, came_from, job, gpus, meanwhile=driver.release)
            job = _from_now(replace(job, process=identity), limit)
            # A caller that has been moved cannot go back to the line, and its scope shows that it lives.
            with suppress(*([NotStored] if scopes else [])):
                pool.save_job(host, job)
        except MigdError:
            # The caller runs nothing. Whatever cannot be destroyed now is tried again.
            errors_of(lambda: _release(host, driver, replace(_stored(host, job), process="", scope="")))
            raise
    where = name_gpus(job.indexes) if job.whole else f"{place.profile} at slice {place.start} of GPU {pool_gpu.index}"
    log.info(f"{user} (PID {caller.pid}) has {where}, as job {job.id}")
    return job


def _from_now(job: Job, limit: int) -> Job:
    """A slow driver must not use up a job's time."""
    now, on_the_clock = time.time(), time.monotonic()
    return replace(
        job, since=now, until=now + limit if limit else None, deadline=on_the_clock + limit if limit else None
    )


def release_ended(host: Host, settings: Settings, names: list[str], may_close: bool = False) -> None:
    """With `may_close`, the socket goes with the last job that has outlasted the pool."""
    with _at_work(host, settings) as driver:
        for job in pool.jobs(host):
            if job.name in names and not job.pids(host):
                _release(host, driver, job)
        if may_close and not host.simulated and not pool.exists(host) and not pool.stored_jobs(host):
            with closing(Systemd(SystemBus())) as systemd:
                systemd.stop(pool.SOCKET_UNIT)


def write_back(host: Host, settings: Settings, last_known: Sequence[Job]) -> None:
    """Mend the damaged records of the jobs."""
    with _at_work(host, settings):
        if not pool.are_jobs_damaged(host):
            return
        # A run may have put a fixed slice where a job has ended, and that must not be destroyed as the job's.
        layouts = store.load(host, LastGood).devices
        fixed = {(uuid, each.enum, each.start) for uuid, layout in layouts.items() for each in layout.instances}
        pool.save_jobs(host, [job for job in last_known if (job.gpu, job.place.enum, job.place.start) not in fixed])
        log.warning("the damaged records of the pool's jobs have been written anew")


@contextmanager
def _at_work(host: Host, settings: Settings) -> Iterator[Driver]:
    """With the run's lock, though a job is no run. The second lock keeps migd's own readers from half a slice."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locks.run_lock(host, LOCK_TIMEOUT))
        except MigdError:
            raise Changing("the GPUs are being changed") from None
        stack.enter_context(store.under_the_lock())
        stack.enter_context(locks.gpus_lock(host, settings.driver_timeout, changing=True))
        host.driver_root = settings.driver_root
        driver = Driver(host, settings.driver_timeout)
        grants.forget_earlier_loads(host)
        try:
            yield driver
        finally:
            driver.release()
            for error in errors_of(lambda: cdi.publish_jobs(host)) if settings.cdi else ():
                log.warning(str(error))
            write_metrics_again(host, settings)


@contextmanager
def _blaming(pool_gpu: PoolGpu) -> Iterator[None]:
    """The other GPUs may well be healthy."""
    try:
        yield
    except (DriverError, DriverHung) as error:
        if error.trouble is Trouble.NO_DRIVER:
            raise Outage(str(error)) from None
        raise GpuFailed(f"GPU {pool_gpu.index} has failed: {error}", pool_gpu, is_fault=True) from None


def _require_room(host: Host, driver: Driver, pool_gpu: PoolGpu, place: Place) -> Gpu:
    """The choice was made with no lock and no driver, so it is checked with both."""
    is_whole = place.profile == WHOLE
    jobs = [job.place for job in pool.jobs(host) if pool_gpu.uuid in job.gpus]
    is_open = pool.exists(host) and pool_gpu in (availability.whole_gpus(host) if is_whole else pool.open_gpus(host))
    if not is_open or pool_gpu.uuid in pool.closed_gpus(host) or not pool_gpu.fits(place, jobs):
        raise Outdated("the pool has changed")
    with _blaming(pool_gpu):
        gpu = _read(driver, pool_gpu)
    if gpu.fault:
        raise InTheWay(f"GPU {pool_gpu.index} cannot be used: {gpu.fault}", pool_gpu, is_fault=True)
    now = PoolGpu.of(gpu)
    is_as_chosen = (not gpu.mode and gpu.uuid == pool_gpu.uuid) if is_whole else (place in now.places)
    if not is_as_chosen:
        raise InTheWay(f"GPU {pool_gpu.index} cannot be used: its MIG mode has changed", pool_gpu)
    if is_whole:
        _require_idle(host, pool_gpu, gpu)
        return gpu
    # A slice of a job whose record is lost is among these too.
    given = [Place.of(instance.profile, instance.start) for instance in gpu.pooled]
    if not now.fits(place, given):
        mask = sum(other.mask for other in (*now.fixed, *given) if other.mask & place.mask)
        raise InTheWay(f"GPU {pool_gpu.index} has a slice that migd did not make", pool_gpu, mask or place.mask)
    return gpu


def _require_idle(host: Host, pool_gpu: PoolGpu, gpu: Gpu) -> None:
    """Anybody can open a whole GPU, with a lease from before the pool or with none."""
    if gpu.jobs_unknown:
        raise InTheWay(f"GPU {gpu.index} is not known to be free: {gpu.jobs_unknown}", pool_gpu)
    if user := leases.holder(host, gpu.index, gpu.uuid, "") or next(iter(holders.jobs(host, [gpu])), None):
        raise InTheWay(user.describe(), pool_gpu)
    if gpu.minor is None or not leases.path(host, gpu.uuid).exists():
        raise InTheWay(f"GPU {gpu.index} is not on offer yet; `systemctl reload migd` mends that", pool_gpu)


def _read(driver: Driver, pool_gpu: PoolGpu) -> Gpu:
    gpu = Gpu(pool_gpu.index, pool_gpu.address, uuid=pool_gpu.uuid, pci_id=pool_gpu.pci_id)
    try:
        return driver.refresh(gpu)
    except DriverError as error:
        if error.code not in ("GPU_IS_LOST", "NOT_FOUND", "RESET_REQUIRED"):
            raise
        return gpu.failing(Fault.LOST if error.code == "GPU_IS_LOST" else Fault.UNREADABLE, str(error))


def _make(host: Host, driver: Driver, gpu: Gpu, job: Job) -> tuple[Job, list[Gpu]]:
    profile = next(profile for profile in gpu.profiles if profile.enum == job.place.enum)
    planned = Instance(profile, job.place.start)
    driver.take(gpu, Step("create", planned), Step("create", planned, Compute(profile.slices, 0)))
    gpu = driver.refresh(gpu)
    made = _instance_of(gpu, job)
    if not made or len(made.computes) != 1 or not made.computes[0].uuid:
        raise DriverError("the slice does not read back as it was made")
    (seen,) = inventory.describe(host, [replace(gpu, instances=(made,))])
    files = seen.device_files(seen.slices[0]) + cdi.graphics_nodes(host, gpu.address, job.place.profile)
    job = replace(job, slice=seen.slices[0], device_files=files, grants=grants.files_of(host, gpu, made))
    pool.save_job(host, job)
    return job, [gpu]


def _with_whole_gpus(host: Host, gpus: list[Gpu], job: Job) -> tuple[Job, list[Gpu]]:
    """Their files stay everybody's. The driver and its services have them open, and may have to again."""
    files = [f"/dev/nvidia{gpu.minor}" for gpu in gpus]
    return replace(job, device_files=files + [node for gpu in gpus for node in cdi.drm_nodes(host, gpu.address)]), gpus


def _require_no_earlier_holder(host: Host, pool_gpu: PoolGpu, job: Job, gpu: Gpu) -> None:
    """The driver checks only a descriptor's number, so one that is open from before would serve this slice too."""
    for holder in holders.find(host, [gpu]) if job.slice else ():
        is_on_it = job.slice and holder.instance == job.slice.gpu_instance
        if is_on_it and procfs.uid(host, holder.pid or 0) not in ("", "0", str(job.uid)):
            raise InTheWay(f"an earlier slice's files are still open: {holder.describe()}", pool_gpu, job.place.mask)


def _release(host: Host, driver: Driver, job: Job) -> None:
    """Ends nobody. If the slice cannot go, its room stays taken, and its record says why."""
    try:
        if job.whole:
            process.wait_until(lambda: not any(leases.is_leased(host, uuid) for uuid in job.whole), LEASE_GRACE, 0.01)
        else:
            grants.take_back(host, job)
            _destroy(host, driver, job)
    except MigdError as error:
        if str(error) != job.stuck:
            log.warning(f"the slice of job {job.id} of {job.user} cannot be destroyed yet: {error}")
        pool.save_job(host, replace(job, stuck=str(error), is_kept=isinstance(error, KeptByItsUser), device_files=[]))
        return
    grants.remove(host, job)
    pool.save_job(host, job, is_over=True)
    why = store.load(host, pool.Terms).of(job).why
    after = f"after {time.time() - job.since:.0f} s{why and f' ({why})'}"
    log.info(f"job {job.id} of {job.user} has ended {after}, and its room is free")


def _destroy(host: Host, driver: Driver, job: Job) -> None:
    pool_gpus = [pool_gpu for pool_gpu in pool.pool_gpus(host) if pool_gpu.uuid == job.gpu]
    gpus = [_read(driver, pool_gpus[0])] if pool_gpus else [gpu for gpu in driver.observe() if gpu.uuid == job.gpu]
    if gpus and gpus[0].fault:
        raise DriverError(gpus[0].fault)
    if not gpus or not (instance := _instance_of(gpus[0], job)):
        return
    gpu = gpus[0]
    try:
        # A listed process would only have the driver refuse for seconds, with the lock held.
        if any(using.instance == instance.id for using in gpu.processes):
            raise DriverError("it is in use", "IN_USE")
        driver.take(
            gpu,
            *(Step("destroy", instance, compute) for compute in (*instance.computes, None)),
            waits_if_in_use=not job.stuck,
        )
    except DriverError as error:
        everyone = holders.find(host, [gpu]) if error.code == "IN_USE" else []
        on_it = [holder for holder in everyone if holder.instance == instance.id]
        suspects = on_it or everyone
        # If nobody else is seen to hold it, it is its user's, who alone could open it.
        uids = {procfs.uid(host, holder.pid or 0) for holder in on_it or everyone if on_it or holder.instance is None}
        kind = KeptByItsUser if error.code == "IN_USE" and (not uids or str(job.uid) in uids) else DriverError
        raise kind(suspects[0].describe() if suspects else str(error), error.code) from None
    if _instance_of(driver.refresh(gpu), job):
        raise DriverError("the slice is still there after it was destroyed")


def _instance_of(gpu: Gpu, job: Job) -> Instance | None:
    return next((instance for instance in gpu.pooled if job.has(gpu, instance) and instance.id is not None), None)


def _stored(host: Host, job: Job) -> Job:
    return next((stored for stored in pool.jobs(host) if stored.name == job.name), job)
