"""What a run and `doctor` have to do with the pool. Its jobs are served apart from them, in migd/pool."""

from collections.abc import Collection, Iterator, Sequence

from migd.consumers.protocol import Finding, Level
from migd.core.errors import MigdError
from migd.core.model import Gpu, name_gpus
from migd.core.planner import Target
from migd.gpu.machine import Machine
from migd.state import pool, store
from migd.state.pool import SERVICE_UNIT, SOCKET_UNIT
from migd.system import log, process

SOCKET_TIMEOUT = 10.0  # for the socket, which is ordered after nothing that could wait for migd
_DCGM = ("nvidia-dcgm.service", "dcgm.service", "cuda-dcgm.service")


def open_or_close(machine: Machine, gpus: Sequence[Gpu], targets: Collection[Target]) -> None:
    """Only a node with a pool, or with its jobs, has a socket that listens."""
    host, systemd = machine.host, machine.systemd
    if targets and not any(target.pool for target in targets) and not any(map(pool.is_usable, gpus)):
        # What is left is of an earlier load of the driver, or on a card that is out of use.
        store.save(host, pool.Pools())
    if not systemd or host.simulated:
        return
    # A job may outlast the pool: on a GPU that is now ignored, or on a whole one. The service closes after the last.
    if not pool.exists(host) and not pool.jobs(host):
        if host.path(pool.SOCKET).exists():
            systemd.stop(SOCKET_UNIT)
            systemd.stop(SERVICE_UNIT)  # it has the socket open too
        return
    if systemd.system_state() == "stopping":
        return
    socket, service = systemd.units([SOCKET_UNIT, SERVICE_UNIT])
    if not socket.running or socket.job == "stop":  # the service closes it after a last job
        systemd.start(SOCKET_UNIT)
        if not process.wait_until(
            lambda: systemd.units([SOCKET_UNIT])[0].state == "active", SOCKET_TIMEOUT, every=0.02
        ):
            raise MigdError(f"{SOCKET_UNIT} did not start; see `systemctl status {SOCKET_UNIT}`")
    if pool.jobs(host) and not service.running:
        log.info(f"starting {SERVICE_UNIT}, which has jobs to look after")
        systemd.start(SERVICE_UNIT)


def diagnose(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    pools = list(filter(pool.is_usable, gpus))
    if not pools:
        return
    try:
        cold = [gpu.index for gpu in pools if not machine.driver.is_persistent(gpu)]
    finally:
        machine.driver.release()
    if cold:
        text = f"{name_gpus(cold)}: persistence mode is off, so each job waits seconds longer for its slice"
        yield Finding("pool", Level.WARN, text, "run nvidia-persistenced with --persistence-mode")
    if not machine.systemd:
        yield Finding("pool", Level.WARN, "with no systemd, a pool cannot confine a job", "use fixed slices here")
        return
    for unit in machine.systemd.units(_DCGM):
        if unit.running:
            text = f"{unit.name} runs beside a pool; it misses new slices, and can keep an old one from being destroyed"
            yield Finding("pool", Level.WARN, text, "stop it, or restart it if `migd status` shows a slice that stays")
    if not machine.host.simulated and not machine.systemd.units([SOCKET_UNIT])[0].running:
        yield Finding("pool", Level.FAIL, f"{SOCKET_UNIT} does not listen", "systemctl reload migd")
