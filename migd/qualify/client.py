"""A job for the suite: a process that holds a CUDA context on one MIG device until its input ends."""

import ctypes
import os
import select
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from migd.core.errors import MigdError
from migd.core.model import Instance
from migd.qualify.card import Card
from migd.system import process

START_TIMEOUT = 60.0  # CUDA may take tens of seconds to start on a node with persistence off
END_TIMEOUT = 30.0
_READY = "ready"


class NoClient(MigdError):
    """The job could not be started, so nothing can be learned about instances that are in use."""


@contextmanager
def holding(card: Card, instance: Instance) -> Iterator[int]:
    """Run a job on the first MIG device of this instance. Gives its process id."""
    device = instance.computes[0]
    if not device.uuid:
        raise NoClient("the MIG device has no UUID to start a job with")
    child = subprocess.Popen(
        [sys.executable, "-m", __name__, *(["--without-cuda"] if card.host.simulated else [])],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": device.uuid},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,  # Ctrl-C is for the suite, which ends the job in good order
    )
    assert child.stdout
    card.own_jobs.add(child.pid)
    try:
        spoke = select.select([child.stdout], [], [], START_TIMEOUT)[0]
        if (answer := child.stdout.readline().strip() if spoke else "") != _READY:
            raise NoClient(f"no CUDA job could be started: {answer or 'it did not answer'}")
        if card.host.simulated:
            _tell_the_simulator(card, instance, child.pid)
        yield child.pid
    finally:
        # Killed, not asked: the driver's worker may have inherited the pipe, and then the input would never end.
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=END_TIMEOUT)


def _tell_the_simulator(card: Card, instance: Instance, pid: int) -> None:
    from migd.sim.node import Node

    with Node(card.host.root).edit() as state:
        simulated = next(other for other in state["cards"] if other["address"] == card.gpu.address)
        job = {"process": process.identity(pid), "instance": instance.id, "compute": instance.computes[0].id}
        simulated["jobs"].append(job)


def _open_context() -> str:
    """With the driver's own libcuda, so that no toolkit is needed. Gives the line to answer with."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "libcuda.so.1 is not installed"
    device, context = ctypes.c_int(), ctypes.c_void_p()
    status = (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    )
    return f"CUDA answered with error {status}" if status else _READY


if __name__ == "__main__":
    print(_READY if "--without-cuda" in sys.argv else _open_context(), flush=True)
    sys.stdin.read()
