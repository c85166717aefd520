"""migd-ready.service, the gate behind which a service waits for the layout."""

from migd.core.errors import MigdError
from migd.state import store
from migd.state.node import GateClosed
from migd.system import log, process
from migd.system.host import Host
from migd.system.systemd import Systemd

GATE = "migd-ready.service"
STOP_TIMEOUT = 5.0  # it has no process to end


def close_gate(host: Host) -> None:
    """The slices have gone with the driver. A service that started now could take a whole GPU, and block the layout."""
    if not (bus := host.system_bus()):
        return
    systemd = Systemd(bus)
    try:
        (gate,) = systemd.units([GATE])
        if gate.state != "active" or gate.job:
            return
        if bound := [unit.name for unit in systemd.related(gate, "BoundBy", "PropagatesStopTo") if unit.running]:
            log.warning(f"leaving {GATE} active, since {bound[0]} would stop with it")
            return
        store.save(host, GateClosed(True))
        systemd.stop_alone(GATE)
        process.wait_until(lambda: not systemd.units([GATE])[0].job, STOP_TIMEOUT, every=0.02)
    except MigdError as error:
        log.warning(f"cannot stop {GATE}: {error}")


def open_gate(host: Host, systemd: Systemd) -> None:
    """Now that it would succeed. If it has failed, it has held services back, and brings them up."""
    try:
        (gate,) = systemd.units([GATE])
        if gate.state == "failed":
            systemd.start_with_its_wants(GATE)
        elif store.load(host, GateClosed).closed and not gate.running:
            systemd.start(GATE)  # a service that was stopped by hand is among its wants
        store.save(host, GateClosed())
    except MigdError as error:
        log.warning(f"cannot check {GATE}: {error}")
