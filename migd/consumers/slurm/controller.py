"""Asking Slurm's controller about this node, through Slurm's own programs."""

import os
from functools import cached_property
from typing import NamedTuple

from migd.consumers.slurm.parse import SlurmNode, parse_node
from migd.consumers.slurm.slurmd import Slurmd
from migd.core.errors import ProgramFailed
from migd.system.host import Host

# Slurm's programs try a controller that is away for some 20 s. A longer wait would delay the next question.
CALL_TIMEOUT = 15.0


class SlurmJob(NamedTuple):
    id: str
    user: str
    asked_for_gpus: bool

    def __str__(self) -> str:
        return f"Slurm job {self.id} of {self.user}"


class Controller:
    def __init__(self, host: Host, slurmd: Slurmd, timeout: float) -> None:
        self._host, self._slurmd, self._timeout = host, slurmd, min(timeout, CALL_TIMEOUT)

    @cached_property
    def name(self) -> str:
        """The node's. This needs slurm.conf, but no controller."""
        if named := self._slurmd.option("-N"):
            return named
        hostname = os.uname().nodename.partition(".")[0]
        if self._slurmd.is_dynamic:
            return hostname
        return next(iter(self._ask("scontrol", "show", "aliases", hostname).split()), hostname)

    def node(self) -> SlurmNode | None:
        """None if the controller does not know it, as with a dynamic node that has not registered."""
        try:
            return parse_node(self._ask("scontrol", "-a", "-d", "show", "node", self.name))
        except ProgramFailed as failure:
            if f"Node {self.name} not found" in failure.said:
                return None
            raise

    def jobs(self) -> list[SlurmJob]:
        """Every job that has a part of the node, whether it runs, is suspended or is being cleaned up."""
        fields = "JobID:|,UserName:|,tres-per-job:|,tres-per-node:|,tres-per-socket:|,tres-per-task:|"
        listed = self._ask("squeue", "--all", "--noheader", f"--nodelist={self.name}", f"--Format={fields}")
        rows = [line.split("|", 2) for line in listed.splitlines() if line.count("|") >= 2]
        return [
            SlurmJob(job, user, any(kind in asked for kind in ("gpu", "shard", "mps"))) for job, user, asked in rows
        ]

    def conf_loaded(self) -> str:
        """A text that changes whenever the controller loads slurm.conf."""
        return self._ask("scontrol", "show", "config").strip().partition("\n")[0]

    def drain(self, reason: str) -> None:
        self._update("State=DRAIN", _reason(reason))

    def set_reason(self, reason: str) -> None:
        self._update(_reason(reason))

    def resume(self) -> None:
        self._update("State=RESUME")

    def delete(self) -> None:
        self._ask("scontrol", "delete", f"NodeName={self.name}")

    @property
    def resume_command(self) -> str:
        return f"scontrol update NodeName={self.name} State=RESUME"

    def _update(self, *settings: str) -> None:
        self._ask("scontrol", "update", f"NodeName={self.name}", *settings)

    def _ask(self, *argv: str) -> str:
        return self._host.ask(argv, self._timeout, self._slurmd.client_environment(self._host))


def _reason(text: str) -> str:
    return f'Reason="{text}"'  # scontrol takes one pair of quotes off, which keeps any in the text
