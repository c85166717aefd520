"""Slurm: drain before a change, write the gres lines, and resume if slurm.conf agrees."""

import os
import re
from dataclasses import replace
from functools import cached_property

from migd.consumers.protocol import Consumer, News
from migd.core.blockers import Allocation, Impact, Inspection
from migd.core.errors import MigdError, NotReady
from migd.edges import files, log, procfs, store
from migd.edges.machine import Machine
from migd.formats import gres

INCLUDE = f"{store.STATE}/gres.conf"
MARK = "migd:"  # starts the reason of a drain that is migd's own


class Slurm(Consumer):
    name = "slurm"
    drains = True

    def __init__(self, machine: Machine) -> None:
        self._machine, self._host = machine, machine.host

    def drain(self, impact: Impact) -> None:
        # A node that someone else has taken out of service keeps their reason, and so is never resumed.
        if self._is_up() and not re.match(r"\S*(DRAIN|DOWN|FAIL)", self._fields().get("State", "")):
            self._update("State=DRAIN", f"Reason={MARK} changing the MIG layout")
            log.info(f"draining {self._node}")

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        if not self._is_up():
            return found
        listed = self._ask("squeue", "--all", "--noheader", f"--nodelist={self._node}", "--format=%i of %u")
        jobs = tuple(Allocation(f"Slurm job {job}") for job in listed.splitlines())
        return replace(
            found, allocations=found.allocations + jobs, restart_units=(*found.restart_units, "slurmd.service")
        )

    def publish(self, news: News) -> None:
        path = self._host.path(INCLUDE)
        text = f"# Written by migd at each boot and change.\n{gres.render(self._gpus())}".encode()
        try:
            if not path.exists() or path.read_bytes() != text:
                files.write(path, text)
                log.info(f"wrote {path}")
        except OSError as error:
            raise MigdError(f"cannot write {path}: {error.strerror}") from None

    def undrain(self, news: News) -> None:
        if not (self._host.path(INCLUDE).exists() or self._is_up()):
            return
        node = self._fields()
        if not node.get("Reason", "").startswith(MARK):
            return
        if not agrees(node.get("Gres", ""), gres.counts(self._gpus())):
            needed = f"slurm.conf needs Gres={gres.summary(self._gpus())}"
            if needed not in node["Reason"]:
                self._update("State=DRAIN", f"Reason={MARK} {needed}")
            raise NotReady(f"{self._node} stays drained: {needed}")
        self._update("State=RESUME")
        log.info(f"resumed {self._node}")

    def _is_up(self) -> bool:
        """False at boot, when there are no jobs and the controller may be out of reach."""
        return procfs.any_runs(self._host, "slurmd", "slurmstepd")

    @cached_property
    def _node(self) -> str:
        hostname = os.uname().nodename.partition(".")[0]
        return next(iter(self._ask("scontrol", "show", "aliases", hostname).split()), hostname)

    def _fields(self) -> dict[str, str]:
        shown = self._ask("scontrol", "show", "node", self._node)
        return dict(re.findall(r"(?m)^ +(State|Gres|Reason)=(.*)", shown))

    def _update(self, *settings: str) -> None:
        self._ask("scontrol", "update", f"NodeName={self._node}", *settings)

    def _ask(self, *argv: str) -> str:
        return self._host.ask(argv, self._machine.settings.hook_timeout)

    def _gpus(self) -> gres.Gpus:
        found = store.load(self._host, store.Seen).gpus
        if not found:
            raise MigdError("migd has recorded no GPUs")
        return found


def agrees(configured: str, actual: dict[str, int]) -> bool:
    """Whether a node's Gres= string, such as `gpu:a:2(S:0),gpu:b:1` or `gpu:3`, has these counts."""
    counts: dict[str, int] = {}
    for kind, count in re.findall(r"(?:^|,)gpu(?::([^:,(]+))?:(\d+)(?=[,(]|$)", configured):
        counts[kind] = counts.get(kind, 0) + int(count)
    return counts in (actual, {"": sum(actual.values())})
