"""Making a job's slice, and destroying it. Each step is on record first, and is safe to take again after a crash."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from migd.core.errors import DriverError, MigdError, errors_of
from migd.core.model import Compute, Fault, Gpu, Instance
from migd.core.planner import Step
from migd.core.pool import Place, PoolGpu
from migd.core.settings import Settings
from migd.gpu import grants, holders, inventory
from migd.gpu.driver import Driver
from migd.pool import scope
from migd.pool.queue import WHOLE_GPU
from migd.pool.scope import Caller
from migd.slices import cdi
from migd.state import pool, store
from migd.state.node import present_driver_load
from migd.state.pool import Job
from migd.status.metrics import write_metrics_again
from migd.system import locks, log, process, procfs
from migd.system.bus import SystemBus
from migd.system.host import Host
from migd.system.systemd import Systemd

LOCK_TIMEOUT = 20.0  # most changes are over by then


class Changing(MigdError):
    """A run has the GPUs. Whoever waits is to be tried again."""

    exit_code = 3


class Outdated(MigdError):
    """The records have changed since the choice was made, so another can be made."""


class InTheWay(MigdError):
    """Something that the records do not show keeps these memory slices from being used."""

    def __init__(self, why: str, mask: int) -> None:
        super().__init__(why)
        self.mask = mask


def has_ended(host: Host, job: Job) -> bool:
    """A command may leave its scope, as rootless Podman does, and its children may outlive it."""
    return not process.alive(job.process) and not (job.scope and procfs.members(host, job.scope))


def start(host: Host, settings: Settings, caller: Caller, pool_gpu: PoolGpu, place: Place, limit: int) -> Job:
    """In a simulation nothing is confined."""
    with ExitStack() as stack:
        came_from, systemd, identity = "", None, process.identity(caller.pid)
        if not host.simulated:
            systemd = stack.enter_context(closing(Systemd(SystemBus([caller.pidfd]))))
            came_from = procfs.cgroup(host, caller.pid)
            caller.require_unchanged(host)
            scope.require_no_filter(systemd, came_from)
        name, user, now = os.urandom(5).hex(), holders.user_name(host, caller.uid), time.time()
        driver = stack.enter_context(_at_work(host, settings))
        gpu = _require_room(host, driver, pool_gpu, place)
        job = Job(
            name=name,
            driver=present_driver_load(host),
            gpu=gpu.uuid,
            place=place,
            uid=caller.uid,
            user=user,
            process="",
            came_from=came_from,
            scope=scope.group_for(came_from, name) if systemd else "",
            since=now,
            until=now + limit if limit else None,
        )
        pool.save_job(host, job)
        try:
            job, gpu = _make(host, driver, gpu, job)
            grants.give(host, job.grants, caller.uid)
            if systemd:
                _confine(host, settings, systemd, caller, job, gpu, limit)
            job = replace(job, process=identity)
            pool.save_job(host, job)
        except MigdError:
            # The caller is refused and runs nothing. Whatever cannot be destroyed now is tried again.
            errors_of(lambda: _release(host, driver, replace(_stored(host, job), process="", scope="")))
            raise
    log.info(f"{user} (PID {caller.pid}) has {place.profile} at slice {place.start} of GPU {gpu.index}, as job {name}")
    return job


def release_ended(host: Host, settings: Settings, names: list[str]) -> None:
    with _at_work(host, settings) as driver:
        for job in pool.jobs(host):
            if job.name in names and has_ended(host, job):
                _release(host, driver, job)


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


def _require_room(host: Host, driver: Driver, pool_gpu: PoolGpu, place: Place) -> Gpu:
    """The choice was made with no lock and no driver, so it is checked with both."""
    jobs = [job.place for job in pool.jobs(host) if job.gpu == pool_gpu.uuid]
    is_open = pool_gpu in pool.pool_gpus(host) and pool_gpu.uuid in set(pool.open_uuids(host)) - pool.closed_gpus(host)
    if not is_open or not pool_gpu.fits(place, jobs):
        raise Outdated("the pool has changed")
    gpu = _read(driver, pool_gpu)
    if place not in (now := PoolGpu.of(gpu)).places:
        raise InTheWay(f"GPU {pool_gpu.index} cannot be used: {gpu.fault or 'its MIG mode has changed'}", WHOLE_GPU)
    if not now.fits(place, jobs):
        mask = sum(other.mask for other in now.fixed if other.mask & place.mask)
        raise InTheWay(f"GPU {pool_gpu.index} has a slice that migd did not make", mask or place.mask)
    return gpu


def _read(driver: Driver, pool_gpu: PoolGpu) -> Gpu:
    gpu = Gpu(pool_gpu.index, pool_gpu.address, uuid=pool_gpu.uuid, pci_id=pool_gpu.pci_id)
    try:
        return driver.refresh(gpu)
    except DriverError as error:
        if error.code not in ("GPU_IS_LOST", "NOT_FOUND", "RESET_REQUIRED"):
            raise
        return gpu.failing(Fault.LOST if error.code == "GPU_IS_LOST" else Fault.UNREADABLE, str(error))


def _make(host: Host, driver: Driver, gpu: Gpu, job: Job) -> tuple[Job, Gpu]:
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
    return job, gpu


def _confine(host: Host, settings: Settings, systemd: Systemd, caller: Caller, job: Job, gpu: Gpu, limit: int) -> None:
    scope.load_uvm(host, settings.driver_timeout)
    # The driver checks only a descriptor's number, so one that is open from before would serve this slice too.
    instance = job.slice.gpu_instance if job.slice else None
    for holder in holders.find(host, [gpu]):
        if holder.instance == instance and procfs.uid(host, holder.pid or 0) not in ("", "0", str(caller.uid)):
            raise InTheWay(f"an earlier slice's files are still open: {holder.describe()}", job.place.mask)
    scope.move_in(host, systemd, caller, job, gpu, limit)


def _release(host: Host, driver: Driver, job: Job) -> None:
    """Ends nobody. If the slice cannot go, its room stays taken, and its record says why."""
    try:
        grants.take_back(host, job)
        _destroy(host, driver, job)
    except MigdError as error:
        if str(error) != job.stuck:
            log.warning(f"the slice of job {job.name} of {job.user} cannot be destroyed yet: {error}")
        pool.save_job(host, replace(job, stuck=str(error), device_files=[]))
        return
    grants.remove(host, job)
    pool.save_job(host, job, is_over=True)
    log.info(f"job {job.name} of {job.user} has ended after {time.time() - job.since:.0f} s, and its slice is gone")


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
        suspects = [holder for holder in everyone if holder.instance == instance.id] or everyone
        raise DriverError(suspects[0].describe() if suspects else str(error), error.code) from None
    if _instance_of(driver.refresh(gpu), job):
        raise DriverError("the slice is still there after it was destroyed")


def _instance_of(gpu: Gpu, job: Job) -> Instance | None:
    return next((instance for instance in gpu.pooled if job.has(gpu, instance) and instance.id is not None), None)


def _stored(host: Host, job: Job) -> Job:
    return next((stored for stored in pool.jobs(host) if stored.name == job.name), job)
