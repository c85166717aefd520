"""Slurm where MIGD_SLURM is absent: jobs that were given GPUs are protected, and nothing is drained or restarted."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from migd.consumers.protocol import Consumer
from migd.core.blockers import Allocation, Impact, Inspection
from migd.core.findings import Finding, Level
from migd.core.model import Gpu
from migd.core.planner import Plan
from migd.edges import procfs
from migd.edges.machine import Machine

ADVICE = "set MIGD_SLURM=yes to have the node drained and its gres lines kept, or MIGD_SLURM=no to ignore Slurm"


class SlurmGuard(Consumer):
    """It is asked on every node, so it imports what it needs only once it has seen Slurm."""

    name = "slurm"

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def advise(self, plan: Plan) -> Iterable[str]:
        if plan.disruptive and self._slurm_runs():
            from migd.formats import gres

            value = gres.summary(gres.counts_after(plan, self._machine.settings.slurm_short_types))
            yield f"slurmd runs here, and slurm.conf will need Gres={value}; {ADVICE}"

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        if not self._slurm_runs():
            return found
        from migd.consumers.slurm_jobs import given_gpus

        return replace(found, allocations=(*found.allocations, *map(Allocation, given_gpus(self._machine))))

    def diagnose(self, gpus: Sequence[Gpu]) -> Iterable[Finding]:
        if self._slurm_runs():
            yield Finding("slurm", Level.WARN, "slurmd runs here, and a change would leave its GPUs stale", ADVICE)

    def _slurm_runs(self) -> bool:
        return bool(procfs.hosts_own(self._machine.host, "slurmd", "slurmstepd"))
