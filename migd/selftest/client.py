"""A job for the suite: a process that holds a CUDA context on one MIG device until its input ends."""

import inspect
import os
import select
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from migd.core.errors import MigdError
from migd.core.model import Instance
from migd.selftest import job
from migd.selftest.card import GpuUnderTest
from migd.system import process
from migd.system.host import Host

START_TIMEOUT = 60.0  # CUDA may take tens of seconds to start on a node with persistence off
END_TIMEOUT = 30.0


class NoClient(MigdError):
    """The job could not be started, so nothing can be learned about instances that are in use."""


@contextmanager
def holding(card: GpuUnderTest, instance: Instance) -> Iterator[int]:
    """Run a job on the first MIG device of this instance. Gives its process id."""
    device = instance.computes[0]
    if not device.uuid:
        raise NoClient("the MIG device has no UUID to start a job with")
    with started(command(card.host), {**os.environ, "CUDA_VISIBLE_DEVICES": device.uuid}) as child:
        card.own_jobs.add(child.pid)
        await_context(child)
        if card.host.simulated:
            _tell_the_simulator(card, instance, child.pid)
        yield child.pid


def command(host: Host) -> list[str]:
    # With -I, nothing in the current folder or the environment chooses what root imports.
    # The program is given as text, and to the system's Python, since another user may not reach a checkout of root's.
    python = [os.path.realpath(sys.executable), "-I", "-c", inspect.getsource(job)]
    return [*python, *(["--without-cuda"] if host.simulated else [])]


@contextmanager
def started(
    argv: Sequence[str], environment: Mapping[str, str], uid: int | None = None
) -> Iterator[subprocess.Popen[str]]:
    child = subprocess.Popen(
        argv,
        env=environment,
        cwd="/",
        user=uid,
        group=uid,
        extra_groups=None if uid is None else [],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,  # Ctrl-C is for the suite, which ends the job in good order
    )
    try:
        yield child
    finally:
        # Killed, not asked: the driver's worker may have inherited the pipe, and then the input would never end.
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=END_TIMEOUT)


def await_context(child: subprocess.Popen[str]) -> None:
    assert child.stdout
    spoke = select.select([child.stdout], [], [], START_TIMEOUT)[0]
    if (answer := child.stdout.readline().strip() if spoke else "") != job.READY:
        raise NoClient(f"no CUDA job could be started: {answer or 'it did not answer'}")


def _tell_the_simulator(card: GpuUnderTest, instance: Instance, pid: int) -> None:
    from migd.sim.node import Node

    with Node(card.host.root).edit() as state:
        simulated = next(other for other in state["cards"] if other["address"] == card.gpu.address)
        running = {"process": process.identity(pid), "instance": instance.id, "compute": instance.computes[0].id}
        simulated["jobs"].append(running)
