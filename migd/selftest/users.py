"""What a user does, done as `nobody` through migd's own code: a query of usage, a lease, and a job in a pool."""

import copy
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from migd.core.errors import BadInput, MigdError
from migd.core.pool import PoolGpu
from migd.core.settings import Settings
from migd.gpu import caps, inventory
from migd.gpu.usage import Processes, UsageQuery
from migd.pool import jobs
from migd.pool.scope import Caller
from migd.selftest import client
from migd.selftest.card import GpuUnderTest
from migd.selftest.report import Contradicted, Inapplicable
from migd.slices import leases
from migd.slices.pick import Picker
from migd.state import pool, store
from migd.state.node import Seen, present_driver_load
from migd.system import process
from migd.system.child import Channel, Child
from migd.system.host import Host

NOBODY = 65534
SCRATCH = "/run/migd/selftest"
# It waits to hear of its slice, as `migd run` does, and starts its command only if the filter holds.
_POOL_JOB = f"""read CUDA_VISIBLE_DEVICES; export CUDA_VISIBLE_DEVICES
test ! -r {pool.PROBE} && exec "$@"; echo the filter does not hold"""


class UserUsage(NamedTuple):
    jobs: dict[str, Processes]  # by address
    unknown: dict[str, str]  # why nothing could be told of a GPU


def usage(host: Host, settings: Settings, addresses: Sequence[str]) -> UserUsage:
    def query_all() -> tuple[object, object]:
        with UsageQuery(host, lambda: settings) as query:
            found = {address: query.at(address) or {} for address in addresses}
        return found, query.unknown | query.lost

    try:
        return UserUsage(*_as_nobody(host, query_all, settings.driver_timeout * (len(addresses) + 1)))
    except Contradicted as error:
        return UserUsage({}, dict.fromkeys(addresses, str(error)))


def lease(card: GpuUnderTest, wanted: str) -> str:
    """The UUID of the slice that `migd run` would give."""
    with _own_records(card) as host:
        caps.ensure_nodes(host, [card.gpu], caps.minors(host))
        store.save(host, Seen(inventory.describe(host, [card.gpu]), present_driver_load(host)))
        leases.offer(host, [card.gpu])
        picker = Picker(host, wanted, lambda *_: False, lambda: card.settings)
        return str(_as_nobody(host, lambda: picker.take(0, lambda _: False)[0].uuid, 2 * card.settings.driver_timeout))


@contextmanager
def pool_job(card: GpuUnderTest, runs_cuda: bool) -> Iterator[pool.Job]:
    """On the GPU, which must be empty with MIG on. Afterwards the job has ended, and has been released."""
    settings, pool_gpu = replace(card.settings, cdi=False, metrics_file=""), PoolGpu.of(card.gpu)
    uid = _other_user(card.host)
    with _own_records(card) as host:
        pool.set_pool(host, pool_gpu.uuid, True)
        pool.save_gpus(host, [pool_gpu])
        try:
            with client.started(["/bin/sh", "-c", _POOL_JOB, "sh", *client.command(host)], {}, uid) as child:
                card.own_jobs.add(child.pid)
                job = _start(host, settings, pool_gpu, child.pid, os.getuid() if uid is None else uid)
                if runs_cuda and child.stdin and job.slice:
                    print(job.slice.uuid, file=child.stdin, flush=True)
                    client.await_context(child)
                yield job
        finally:
            card.driver.release()
            with process.uninterrupted():
                jobs.release_ended(host, settings, [job.name for job in pool.jobs(host)])
        if left := pool.jobs(host):
            raise Contradicted(left[0].stuck or "the job is not seen to have ended")


def _start(host: Host, settings: Settings, pool_gpu: PoolGpu, pid: int, uid: int) -> pool.Job:
    pidfd = process.pidfd(pid)
    try:
        with process.uninterrupted():
            return jobs.start(host, settings, Caller(uid, pid, pidfd), [(pool_gpu, pool_gpu.places[0])], 0)
    except BadInput as refusal:  # this test itself runs under a device filter
        raise Inapplicable(str(refusal)) from None
    except MigdError as error:
        raise Contradicted(str(error)) from None
    finally:
        os.close(pidfd)


@contextmanager
def _own_records(card: GpuUnderTest) -> Iterator[Host]:
    """The host, with a folder for migd's records that no other process reads, and that goes afterwards."""
    card.driver.release()  # or a child would inherit the worker's pipes
    host, folder = copy.copy(card.host), card.host.path(SCRATCH)
    host.records_below = SCRATCH
    shutil.rmtree(folder, ignore_errors=True)  # what a test that was killed has left
    try:
        yield host
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _other_user(host: Host) -> int | None:
    """None where this process is the user already."""
    return NOBODY if os.geteuid() == 0 and not host.simulated else None


def _as_nobody(host: Host, work: Callable[[], object], timeout: float) -> Any:
    """`work` must give plain data."""
    _import_what_a_user_needs()

    def in_the_child(parent: Channel) -> None:
        if (uid := _other_user(host)) is not None:
            os.setgroups([])
            os.setgid(uid)
            os.setuid(uid)
        try:
            parent.send((work(), ""))
        except (MigdError, OSError) as error:
            parent.send((None, str(error)))

    child, result, failure = Child(in_the_child, is_trusted=False), None, "the user's process gave no answer"
    with suppress(EOFError):
        if child.has_message(timeout):
            result, failure = child.receive()
    child.kill()
    if failure:
        raise Contradicted(failure)
    return result


def _import_what_a_user_needs() -> None:
    """migd imports these only where it uses them, and `nobody` may not be able to read a checkout of root's."""
    import dacite  # noqa: F401

    import migd.gpu.session
    import migd.gpu.worker  # noqa: F401
