"""What a user does, done as `nobody` and through migd's own code for it: a glance, a lease, and a job in a pool."""

import copy
import json
import os
import select
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from migd.core.errors import BadInput, MigdError
from migd.core.pool import Room
from migd.core.settings import Settings
from migd.gpu import caps, inventory
from migd.gpu.glance import Glance, Processes
from migd.pool import jobs
from migd.pool.scope import Caller
from migd.qualify import client
from migd.qualify.card import Card
from migd.qualify.report import Contradicted, Inapplicable
from migd.slices import leases
from migd.slices.pick import Picker
from migd.state import pool, store
from migd.state.node import Seen, present_driver_load
from migd.system import process
from migd.system.host import Host

NOBODY = 65534
SCRATCH = "/run/migd/selftest"
# It waits to hear of its slice, as `migd run` does, and starts its command only if the filter holds.
_POOL_JOB = f"""read CUDA_VISIBLE_DEVICES; export CUDA_VISIBLE_DEVICES
test ! -r {pool.PROBE} && exec "$@"; echo the filter does not hold"""


class UsersLook(NamedTuple):
    jobs: dict[str, Processes]  # by address
    unknown: dict[str, str]  # why nothing could be told of a GPU


def look(host: Host, settings: Settings, addresses: Sequence[str]) -> UsersLook:
    def glance_at_all() -> UsersLook:
        with Glance(host, lambda: settings) as glance:
            found = {address: glance.at(address) or {} for address in addresses}
        return UsersLook(found, glance.unknown | glance.lost)

    try:
        return UsersLook(*_as_nobody(host, glance_at_all, settings.driver_timeout * (len(addresses) + 1)))
    except Contradicted as error:
        return UsersLook({}, dict.fromkeys(addresses, str(error)))


def lease(card: Card, wanted: str) -> str:
    """The UUID of the slice that `migd run` would give."""
    with _own_records(card) as host:
        caps.ensure_nodes(host, [card.gpu], caps.minors(host))
        store.save(host, Seen(inventory.describe(host, [card.gpu]), present_driver_load(host)))
        leases.offer(host, [card.gpu])
        picker = Picker(host, wanted, lambda *_: False, lambda: card.settings)
        return str(_as_nobody(host, lambda: picker.take(0, lambda _: False)[0].uuid, 2 * card.settings.driver_timeout))


@contextmanager
def pool_job(card: Card, runs_cuda: bool) -> Iterator[pool.Job]:
    """On the GPU, which must be empty with MIG on. Afterwards the job has ended, and has been released."""
    settings, room = replace(card.settings, cdi=False, metrics_file=""), Room.of(card.gpu)
    uid = _other_user(card.host)
    with _own_records(card) as host:
        pool.set_pool(host, room.uuid, True)
        pool.save_rooms(host, [room])
        try:
            with client.started(["/bin/sh", "-c", _POOL_JOB, "sh", *client.command(host)], {}, uid) as child:
                card.own_jobs.add(child.pid)
                job = _start(host, settings, room, child.pid, os.getuid() if uid is None else uid)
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


def _start(host: Host, settings: Settings, room: Room, pid: int, uid: int) -> pool.Job:
    pidfd = os.pidfd_open(pid)
    try:
        with process.uninterrupted():
            return jobs.start(host, settings, Caller(uid, pid, pidfd), room, room.places[0], 0)
    except BadInput as refusal:  # this test itself runs under a device filter
        raise Inapplicable(str(refusal)) from None
    except MigdError as error:
        raise Contradicted(str(error)) from None
    finally:
        os.close(pidfd)


@contextmanager
def _own_records(card: Card) -> Iterator[Host]:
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
    """The answer comes as JSON, since root must not unpickle what another user's process has written."""
    _import_what_a_user_needs()
    reading, writing = os.pipe()

    def child() -> None:
        if (uid := _other_user(host)) is not None:
            os.setgroups([])
            os.setgid(uid)
            os.setuid(uid)
        try:
            answer = {"result": work()}
        except (MigdError, OSError) as error:
            answer = {"error": str(error)}
        with open(writing, "w") as pipe:
            print(json.dumps(answer), file=pipe)

    pid = process.fork(child)
    os.close(writing)
    with open(reading) as pipe:
        line = pipe.readline() if select.select([pipe], [], [], timeout)[0] else ""
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    answer = json.loads(line) if line else {"error": "the user's process gave no answer"}
    if "error" in answer:
        raise Contradicted(answer["error"])
    return answer["result"]


def _import_what_a_user_needs() -> None:
    """migd imports these only where it uses them, and `nobody` may not be able to read a checkout of root's."""
    import dacite  # noqa: F401

    import migd.gpu.session
    import migd.gpu.worker  # noqa: F401
