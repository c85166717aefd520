"""The other Slurm nodes of a host that runs several slurmd. Their jobs block a change, so they are drained too."""

from migd.consumers.slurm_drain import CHANGING, SlurmRecord
from migd.core.errors import NotReady
from migd.edges import log, slurmd, store
from migd.edges.machine import Machine
from migd.edges.slurmctld import Controller


def drain(machine: Machine, record: SlurmRecord) -> None:
    for controller in _controllers(machine):
        node = controller.node()
        if node and not node.out_of_service:
            record.neighbours = sorted({*record.neighbours, controller.name})
            store.save(machine.host, record)
            log.info(f"draining {controller.name}, which shares this host")
            controller.drain(CHANGING)


def resume(machine: Machine, record: SlurmRecord) -> None:
    """migd does not know which GPUs are theirs, so it resumes only those that still have its reason."""
    controllers = {each.name: each for each in _controllers(machine)} if record.neighbours else {}
    for name in list(record.neighbours):
        if name not in controllers:
            raise NotReady(f"{name} stays drained until its slurmd runs")
        node = controllers[name].node()
        if node and (node.rejected or (node.out_of_service and node.has_slurms_own_reason)):
            command = controllers[name].resume_command
            raise NotReady(f"{name} stays drained; see that its Gres= in slurm.conf is right, then run:\n{command}")
        if node and node.out_of_service and node.reason.startswith(CHANGING):
            controllers[name].resume()
            log.info(f"resumed {name}")
        record.neighbours.remove(name)
        store.save(machine.host, record)


def _controllers(machine: Machine) -> list[Controller]:
    own = slurmd.find(machine.host, machine.systemd).option("-N")
    others = [each for each in slurmd.running(machine.host) if each.option("-N") != own]
    return [Controller(machine.host, each, machine.settings.hook_timeout) for each in others]
