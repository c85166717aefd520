"""Which Slurm jobs have been given GPUs on this host."""

from migd.core.errors import MigdError
from migd.edges import slurmd
from migd.edges.machine import Machine
from migd.edges.slurmctld import Controller


def given_gpus(machine: Machine) -> list[str]:
    """Slurm knows a job's GPUs only as positions, which need not match today's lines, so none is named."""
    host = machine.host
    daemons = slurmd.running(host)
    if not daemons and not slurmd.steps(host):
        return []
    found = []
    for daemon in daemons or [slurmd.find(host, machine.systemd)]:
        controller = Controller(host, daemon, machine.settings.hook_timeout)
        try:
            node = controller.node()
            jobs = controller.jobs() if node and node.gpus_in_use else []
        except MigdError as error:
            return [slurmd.unanswered(host, str(error))]
        # A job that has the node to itself is given the GPUs without asking.
        found += [str(job) for job in [each for each in jobs if each.asked_for_gpus] or jobs]
    return found
