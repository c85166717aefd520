"""Returning a Slurm node to service after a change. Each step is safe to take again, so any run can go on with it."""

import time
from collections.abc import Callable
from typing import TypeVar

from migd.consumers import slurm_files
from migd.consumers.slurm_drain import Drain, SlurmRecord
from migd.core.errors import NotReady
from migd.core.settings import SlurmMode
from migd.edges import files, log, process, slurmd, store
from migd.edges.machine import Machine
from migd.edges.slurmctld import Controller
from migd.formats.slurm import Node

PATIENCE = 15.0  # for slurmd to start and register, which takes a second or two; after that the daemon asks again
POLL = 0.1
CLOCK_SLACK = 2.0  # the controller keeps slurmd's start in whole seconds

T = TypeVar("T")


class Return:
    """`to_service` raises NotReady for as long as there is something to wait for."""

    def __init__(self, machine: Machine, record: SlurmRecord) -> None:
        self._machine, self._host, self._record = machine, machine.host, record
        self._dynamic = machine.settings.slurm is SlurmMode.DYNAMIC
        if slurmd.is_starting(machine.systemd):
            _await(lambda: slurmd.running(machine.host))
        self._slurmd = slurmd.find(machine.host, machine.systemd)
        self._controller = Controller(machine.host, self._slurmd, machine.settings.hook_timeout)
        self._drain = Drain(machine.host, self._controller, record)

    def to_service(self) -> None:
        record = self._record
        if record.unconfirmed and self._slurmd.started is None:
            # A dynamic node that the controller has known would come back with its old registration.
            if record.ours or record.deleted_at or (self._dynamic and record.sockets):
                raise NotReady("slurmd is not running, so the node has not registered its new devices")
            return self._forget()

        node = self._drain.look()
        if record.unconfirmed:
            if self._dynamic:
                node = self._register_anew(node)
            if not node:
                raise NotReady(f"Slurm's controller does not know the node {self._controller.name}")
            self._require_agreement(node)
            node = self._have_slurmd_read(node)
            if node.out_of_service and not record.ours and not record.their_reason:
                raise NotReady(
                    f"Slurm has drained {self._controller.name} itself ({node.reason}); its GPUs now agree, so run:\n"
                    f"{self._controller.resume_command}"
                )
        if node:
            self._drain.end()
        self._forget()

    def _forget(self) -> None:
        record = self._record
        record.ours = record.unconfirmed = record.outage = False
        record.their_reason, record.restarted_for, record.deleted_at = "", "", 0.0
        store.save(self._host, record)
        if self._dynamic and record.gres:
            slurm_files.write_variables(self._host, record.gres, drained=False)

    def _agrees(self, node: Node) -> bool:
        gpus, short = store.load(self._host, store.Seen).gpus, self._machine.settings.slurm_short_types
        return slurm_files.agrees(self._host, self._slurmd, self._controller.name, node, gpus, short)

    def _require_agreement(self, node: Node) -> None:
        if self._agrees(node):
            return
        needed = f"slurm.conf needs Gres={self._record.gres}"
        if "DYNAMIC_NORM" in node.flags:
            needed = f"slurmd must register Gres={self._record.gres}"
        if self._record.ours:
            self._drain.begin(node, needed)
        raise NotReady(f"{self._controller.name} stays drained: {needed}" if node.out_of_service else needed)

    def _register_anew(self, node: Node | None) -> Node | None:
        """The controller ignores new values from a dynamic node that it knows, so it has to forget the node first."""
        record = self._record
        if node and not self._agrees(node) and "DYNAMIC_NORM" in node.flags and self._would_register_rightly():
            self._drain.begin(node, "registering the new MIG layout")
            if jobs := self._controller.jobs():
                raise NotReady(f"the node can register its new devices only after {', '.join(map(str, jobs))}")
            record.deleted_at = time.time()
            store.save(self._host, record)
            slurm_files.write_variables(self._host, record.gres, drained=bool(record.their_reason))
            self._controller.delete()
            log.info(f"deleted {self._controller.name} from Slurm, so that it can register Gres={record.gres}")
            node = None
        if not node:
            if (self._slurmd.started or 0) < max(record.deleted_at, record.changed_at):
                self._restart_slurmd()
            # Until `look` has put an administrator's drain back, the node may be in service. Hence the short poll.
            node = _await(self._drain.look)
        if node and record.deleted_at:
            record.deleted_at = 0.0
            store.save(self._host, record)
        return node

    def _would_register_rightly(self) -> bool:
        """False for a slurmd that started after the change and still lacks the value. Deleting again would not help."""
        started_before = (self._slurmd.started or 0) < self._record.changed_at
        return started_before or any(self._record.gres in word for word in self._slurmd.arguments)

    def _have_slurmd_read(self, node: Node) -> Node:
        """Only a new slurmd reads the lines. Only its registration shows that the controller takes them."""
        record = self._record
        # A rejection although the counts agree mostly means that slurmd still has the slurm.conf from before.
        conf = files.stamp(self._host.path(self._slurmd.conf(self._host)))
        situation = f"{node.gpus} {conf and conf.changed_ns}"
        is_stale = (self._slurmd.started or 0) < record.changed_at
        if (is_stale or node.rejected) and situation != record.restarted_for:
            self._restart_slurmd()
            record.restarted_for = situation
            store.save(self._host, record)

        def taken() -> Node | None:
            started, now = slurmd.find(self._host, None).started, self._drain.look()
            is_current = started is not None and started >= min(record.changed_at, time.time())
            registered = now is not None and now.slurmd_started >= (started or 0) - CLOCK_SLACK and not now.rejected
            return now if is_current and registered else None

        if found := _await(taken, poll=0.5):
            return found
        why = f"Slurm rejects its registration ({node.reason})" if node.rejected else "slurmd has not registered"
        raise NotReady(f"{self._controller.name} is not ready: {why}; see `journalctl -u slurmd` and `migd doctor`")

    def _restart_slurmd(self) -> None:
        systemd, unit = self._machine.systemd, self._slurmd.unit
        if not systemd or not unit:
            raise NotReady("slurmd has no unit; restart it, so that it reads the new devices")
        asked = time.time()
        log.info(f"restarting {unit}")
        systemd.restart_if_running(unit)
        _await(lambda: any((each.started or 0) >= asked - POLL for each in slurmd.running(self._host)))
        self._slurmd = slurmd.find(self._host, systemd)


def _await(look: Callable[[], T], poll: float = POLL) -> T:
    """The first answer that is true, or the last."""
    deadline = time.monotonic() + PATIENCE
    while not (found := look()) and time.monotonic() < deadline:
        process.pause(poll)
    return found
