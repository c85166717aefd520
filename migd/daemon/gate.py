"""migd-ready.service, the gate behind which a service waits for the layout."""

from migd.core.errors import MigdError
from migd.gpu.machine import Machine
from migd.system import log

GATE = "migd-ready.service"


def revive_gate(machine: Machine) -> None:
    """Run migd-ready.service again if it failed, now that it would succeed. It brings up the services that it held."""
    try:
        if machine.systemd and any(unit.state == "failed" for unit in machine.systemd.units([GATE])):
            machine.systemd.start_with_its_wants(GATE)
    except MigdError as error:
        log.warning(f"cannot check {GATE}: {error}")
