"""Slurm where MIGD_SLURM is absent: jobs that were given GPUs are protected, and nothing is drained or restarted."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from migd.consumers.protocol import Consumer, Finding, Level
from migd.core.blockers import Allocation, Impact, Inspection
from migd.core.errors import MigdError
from migd.core.model import Gpu
from migd.core.planner import Plan
from migd.gpu.machine import Machine
from migd.system import procfs

ADVICE = "set MIGD_SLURM=yes to have the node drained and its gres lines kept, or MIGD_SLURM=no to ignore Slurm"


class SlurmGuard(Consumer):
    """It is asked on every node, so it imports what it needs only once it has seen Slurm."""

    name = "slurm"

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def advise(self, plan: Plan) -> Iterable[str]:
        if plan.disruptive and self._slurm_runs():
            from migd.consumers.slurm import gres
            from migd.consumers.slurm.detection import find_detection

            detection = find_detection(self._machine)
            value = gres.summary(detection.counts_after(plan))
            yield f"slurmd runs here, and slurm.conf will need Gres={value}; {ADVICE}"
            if danger := detection.fatal_to_slurmd(gres.empty_after(plan)):
                yield danger

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        if not self._slurm_runs():
            return found

        return replace(found, allocations=(*found.allocations, *map(Allocation, given_gpus(self._machine))))

    def diagnose(self, gpus: Sequence[Gpu]) -> Iterable[Finding]:
        if self._slurm_runs():
            yield Finding("slurm", Level.WARN, "slurmd runs here, and a change would leave its GPUs stale", ADVICE)

    def _slurm_runs(self) -> bool:
        return bool(procfs.hosts_own(self._machine.host, "slurmd", "slurmstepd"))


def given_gpus(machine: Machine) -> list[str]:
    """Slurm knows a job's GPUs only as positions, which need not match today's lines, so none is named."""
    from migd.consumers.slurm import slurmd
    from migd.consumers.slurm.controller import Controller

    host = machine.host
    daemons = slurmd.running(host)
    if not daemons and not slurmd.steps(host):
        return []
    found = []
    for daemon in daemons or [slurmd.find(host, machine.systemd)]:
        controller = Controller(host, daemon, machine.settings.hook_timeout)
        try:
            jobs = controller.jobs() if controller.known_node().gpus_in_use else []
        except MigdError as error:
            return [slurmd.unanswered(host, str(error))]
        # A job that has the node to itself is given the GPUs without asking.
        found += [str(job) for job in [asker for asker in jobs if asker.asked_for_gpus] or jobs]
    return found
