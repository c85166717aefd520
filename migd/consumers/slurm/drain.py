"""Draining the Slurm node, and any others on this host.

Slurm overwrites reasons, so a reason proves little, and migd keeps its own record of whose drain a node has.
"""

from dataclasses import dataclass, field

from migd.consumers.slurm import slurmd
from migd.consumers.slurm.controller import Controller
from migd.consumers.slurm.parse import SILENT, SlurmNode
from migd.core.errors import NotReady
from migd.gpu.machine import Machine
from migd.state import store
from migd.system import log
from migd.system.host import Host

# How each reason that migd gives begins. A mere `migd:` would not do, since an administrator may write that too.
CHANGING = "migd: changing the MIG layout"
DISAGREES = "migd: slurm.conf needs"
OUTAGE = "migd: GPU outage"
PLACEHOLDER = "migd:placeholder"  # of a dynamic node that registers drained, until it has its reason back
OWN_REASONS = (CHANGING, DISAGREES, OUTAGE, PLACEHOLDER)


@dataclass
class SlurmRecord(store.Record):
    """All that migd remembers of this node's dealings with Slurm. It has no times, as clocks are set at boot."""

    PATHS = (f"{store.STATE}/slurm.json", f"{store.RUNTIME}/slurm.json")
    ours: bool = False  # the drain is migd's, and migd is to resume the node
    state_before: str = ""  # the node's, when migd last drained it or found it drained
    their_reason: str = ""  # somebody else has taken the node out of service, for this reason
    outage: str = ""  # which GPU is missing, or that the driver is; the node stays drained meanwhile
    neighbours: list[str] = field(default_factory=list)  # other nodes on this host that migd has drained

    gres: str = ""  # the Gres= value of the lines as last written
    unconfirmed: bool = False  # the controller has not yet been seen to take those lines
    stale_slurmd: str = ""  # the process that ran when they were written, and so has not read them
    restarted_for: str = ""  # what slurmd was last restarted for, so that a restart which did not help is not repeated
    deleted: bool = False  # while a dynamic node is between its deletion and getting its drain back
    registered_by: str = ""  # the slurmd that registered after the last deletion, so that it is not deleted again

    detector: str = ""  # Slurm's version if slurmd asks NVML itself, for a boot with no gres.conf to read
    sockets: int = 0  # as the controller last had them, for a boot with no slurm.conf to read
    cores_per_socket: int = 0

    @property
    def is_open(self) -> bool:
        """Whether anything is left to do."""
        return bool(self.ours or self.their_reason or self.neighbours or self.unconfirmed or self.deleted)


class Drain:
    """Each change of the record is stored before the controller is told."""

    def __init__(self, host: Host, controller: Controller, record: SlurmRecord) -> None:
        self._host, self._controller, self._record = host, controller, record

    def look(self) -> SlurmNode | None:
        """Read the node, learn whose drain it has, and give an administrator's drain back what it has lost."""
        record, node = self._record, self._controller.node()
        if not node:
            return None
        self.learn_from(node)
        if record.their_reason and (node.reason != record.their_reason or not node.out_of_service):
            if node.out_of_service:
                self._controller.set_reason(record.their_reason)
            else:
                self._controller.drain(record.their_reason)
            log.info(f"gave {self._controller.name} its reason back: {record.their_reason}")
            return node._replace(flags=node.flags | {"DRAIN"}, reason=record.their_reason)
        return node

    def learn_from(self, node: SlurmNode) -> None:
        """A reason of Slurm's own may have replaced any other, so it changes nothing that is known."""
        record = self._record
        record.sockets, record.cores_per_socket = node.topology
        # A reason outlasts its drain, and `scontrol reboot ASAP` drains a node under whatever reason it finds.
        is_left_over = node.awaits_reboot and not record.ours and not record.their_reason
        if not node.out_of_service:
            record.ours = False
            if not record.deleted:  # the deletion forgets a drain; otherwise somebody has lifted it
                record.their_reason = ""
        elif node.reason.startswith(OWN_REASONS) and not is_left_over:
            record.ours = node.drained and not record.their_reason
        elif node.reason and not node.has_slurms_own_reason and not node.is_only_away:
            record.ours, record.their_reason, record.state_before = False, node.reason, _state(node)
        store.save(self._host, record)

    def begin(self, node: SlurmNode, reason: str) -> None:
        """Drain the node, or say anew why it is drained. A node that is someone else's keeps their reason."""
        record, reason = self._record, " ".join(reason.split())
        # A node that is only silent can be let in at any moment, in the middle of the change too.
        is_silent = not node.drained and not node.awaits_reboot and node.reason.startswith((SILENT, *OWN_REASONS))
        if (node.out_of_service and not record.ours and not is_silent) or (node.drained and node.reason == reason):
            return
        if not record.ours:
            record.ours, record.state_before = True, _state(node)
            store.save(self._host, record)
            log.info(f"draining {self._controller.name}: {reason.removeprefix('migd: ')}")
        self._controller.drain(reason)

    def end(self, node: SlurmNode) -> None:
        """Resume the node if the drain is migd's, and forget it either way."""
        record = self._record
        if record.ours:
            self._controller.undrain(node, was_silent="DOWN" in record.state_before)
            log.info(f"resumed {self._controller.name}")
        record.ours, record.their_reason, record.state_before = False, "", ""
        store.save(self._host, record)


def _state(node: SlurmNode) -> str:
    return "+".join(sorted(node.flags))


def drain_neighbours(machine: Machine, record: SlurmRecord) -> None:
    for controller in _neighbours(machine):
        if not controller.known_node().out_of_service:
            record.neighbours = sorted({*record.neighbours, controller.name})
            store.save(machine.host, record)
            log.info(f"draining {controller.name}, which shares this host")
            controller.drain(CHANGING)


def resume_neighbours(machine: Machine, record: SlurmRecord) -> None:
    """migd does not know which GPUs are theirs, so it resumes only those that still have its reason."""
    controllers = {controller.name: controller for controller in _neighbours(machine)} if record.neighbours else {}
    for name in list(record.neighbours):
        if name not in controllers:
            raise NotReady(f"{name} stays drained until its slurmd runs")
        node = controllers[name].node()
        if node and (node.rejected or (node.out_of_service and node.has_slurms_own_reason)):
            command = controllers[name].resume_command
            raise NotReady(f"{name} stays drained; see that its Gres= in slurm.conf is right, then run:\n{command}")
        if node and node.drained and node.reason.startswith(CHANGING):
            controllers[name].undrain(node)
            log.info(f"resumed {name}")
        record.neighbours.remove(name)
        store.save(machine.host, record)


def _neighbours(machine: Machine) -> list[Controller]:
    own = slurmd.find(machine.host, machine.systemd).option("-N")
    others = [daemon for daemon in slurmd.running(machine.host) if daemon.option("-N") != own]
    return [Controller(machine.host, daemon, machine.settings.hook_timeout) for daemon in others]
