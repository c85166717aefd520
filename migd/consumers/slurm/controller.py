"""Asking Slurm's controller about this node, through Slurm's own programs."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from migd.consumers.slurm.parse import SILENT, SlurmNode, is_listed, nodes_on, parse_node
from migd.consumers.slurm.slurmd import Slurmd
from migd.core.errors import MigdError, ProgramFailed
from migd.system.host import Host

# Slurm's programs try a controller that is away for some 20 s. A longer wait would delay the next question.
CALL_TIMEOUT = 15.0


class UnknownNode(MigdError):
    """That the controller has no such node says nothing of the jobs on this host, which may have another name there."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the controller does not know the node {name}; restart slurmd, or give it its name with -N")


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
        """The node's, found as slurmd finds it. Only with `slurmd -F` is the controller asked."""
        if named := self._slurmd.option("-N"):
            return named
        hostname = os.uname().nodename
        short = hostname.partition(".")[0]
        if self._slurmd.is_dynamic:
            return hostname
        if self._slurmd.is_named_by_controller:
            return next(iter(nodes_on(short, self._ask("scontrol", "-a", "--oneliner", "show", "node"))), short)
        return next(self._listed_names(hostname), short)

    def _listed_names(self, hostname: str) -> Iterator[str]:
        """What slurm.conf calls this host: by its short name, its full name, the resolver's names, or localhost."""
        # With no argument scontrol makes that whole search, but past the short name it loses a node whose NodeName
        # is not its NodeHostname.
        yield from self._ask("scontrol", "show", "aliases").split()
        resolved: list[str] = []
        with suppress(MigdError):  # a program, since the resolver's own calls have no deadline
            resolved = self._host.ask(["getent", "hosts", hostname], self._timeout).partition("\n")[0].split()[1:]
        for name in dict.fromkeys([hostname, *resolved, "localhost"]):
            yield from self._ask("scontrol", "show", "aliases", name).split()

    def node(self) -> SlurmNode | None:
        """None if the controller does not know it, as with a dynamic node that has not registered."""
        try:
            return parse_node(self._ask("scontrol", "-a", "-d", "show", "node", self.name))
        except ProgramFailed as failure:
            if f"Node {self.name} not found" in failure.said:
                return None
            raise

    def known_node(self) -> SlurmNode:
        if node := self.node():
            return node
        raise UnknownNode(self.name)

    def jobs(self) -> list[SlurmJob]:
        """Every job that has a part of the node, whether it runs, is suspended or is being cleaned up."""
        fields = "JobID:|,UserName:|,NodeList:|,tres-per-job:|,tres-per-node:|,tres-per-socket:|,tres-per-task:|"
        # Not --nodelist, which takes a name for a host's too, and so picks another node or refuses `localhost`.
        # It would spare the controller nothing, as squeue does that filtering itself.
        listed = self._ask("squeue", "--all", "--noheader", f"--Format={fields}")
        rows = [line.split("|", 3) for line in listed.splitlines() if line.count("|") >= 3]
        return [
            SlurmJob(job, user, any(kind in asked for kind in ("gpu", "shard", "mps")))
            for job, user, nodes, asked in rows
            if is_listed(self.name, nodes)
        ]

    def started(self) -> str:
        """When the controller last loaded new counts, which takes a restart or, from 23.11 on, a reconfigure."""
        found = re.search(r"(?m)^BOOT_TIME *= *(.*)", self._ask("scontrol", "show", "config"))
        return found[1] if found else ""

    def version(self) -> str:
        """Of Slurm on this node, such as 22.05.8. The controller is not asked."""
        found = re.search(r"[0-9]{1,9}\.[0-9]{1,9}\.[0-9]{1,9}", self._ask("scontrol", "--version"))
        return found[0] if found else "unknown"

    def drain(self, reason: str) -> None:
        self._update("State=DRAIN", _reason(reason))

    def set_reason(self, reason: str) -> None:
        self._update(_reason(reason))

    def undrain(self, node: SlurmNode, was_silent: bool = False) -> None:
        """RESUME would also cancel `scontrol reboot` and lift DOWN, so it is used only where that is meant."""
        if "DOWN" not in node.flags or node.awaits_reboot:
            self._update("State=UNDRAIN")
        elif was_silent:  # it is left as it was found, and ReturnToService decides
            self._update("State=UNDRAIN", _reason(SILENT))
        else:  # it fell silent under migd's reason, so Slurm would not let it in again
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
