"""Whose drain a Slurm node has. Slurm overwrites reasons, so a reason proves little, and migd keeps its own record."""

from dataclasses import dataclass

from migd.edges import log, store
from migd.edges.host import Host
from migd.edges.slurmctld import Controller
from migd.formats.slurm import Node

MARK = "migd:"  # starts each reason that migd gives


@dataclass
class SlurmRecord(store.Record):
    """All that migd remembers of this node's dealings with Slurm."""

    PATHS = (f"{store.STATE}/slurm.json", f"{store.RUNTIME}/slurm.json")
    ours: bool = False  # the drain is migd's, and migd is to resume the node
    state_before: str = ""  # the node's, when migd last drained it or found it drained
    their_reason: str = ""  # somebody else has taken the node out of service, for this reason
    outage: bool = False  # a GPU or the driver is missing, so the node stays drained

    gres: str = ""  # the Gres= value of the lines as last written
    changed_at: float = 0.0  # when the devices last changed; a slurmd from before then has not seen them
    unconfirmed: bool = False  # the controller has not yet been seen to take them
    restarted_for: str = ""  # what slurmd was last restarted for, so that a restart which did not help is not repeated
    deleted_at: float = 0.0  # while a dynamic node is between its deletion and getting its drain back

    sockets: int = 0  # as the controller last had them, for a boot with no slurm.conf to read
    cores_per_socket: int = 0


class Drain:
    """Each change of the record is stored before the controller is told."""

    def __init__(self, host: Host, controller: Controller, record: SlurmRecord) -> None:
        self._host, self._controller, self._record = host, controller, record

    def look(self) -> Node | None:
        """Read the node, learn whose drain it has, and give an administrator's drain back what it has lost."""
        record, node = self._record, self._controller.node()
        if not node:
            return None
        record.sockets, record.cores_per_socket = node.topology
        if not node.out_of_service:
            record.ours = False
            if not record.deleted_at:  # the deletion forgets a drain; otherwise somebody has lifted it
                record.their_reason = ""
        elif node.reason.startswith(MARK):
            record.ours = not record.their_reason
        elif node.reason and not node.has_slurms_own_reason:
            record.ours, record.their_reason, record.state_before = False, node.reason, _state(node)
        store.save(self._host, record)

        if record.their_reason and node.reason != record.their_reason:
            if node.out_of_service:
                self._controller.set_reason(record.their_reason)
            else:
                self._controller.drain(record.their_reason)
            log.info(f"gave {self._controller.name} its reason back: {record.their_reason}")
            return node._replace(flags=node.flags | {"DRAIN"}, reason=record.their_reason)
        return node

    def begin(self, node: Node, why: str) -> None:
        """Drain the node, or say anew why it is drained. A node that is someone else's keeps their reason."""
        record, reason = self._record, f"{MARK} {why}"
        if (node.out_of_service and not record.ours) or node.reason == reason:
            return
        if not record.ours:
            record.ours, record.state_before = True, _state(node)
            store.save(self._host, record)
            log.info(f"draining {self._controller.name}: {why}")
        self._controller.drain(reason)

    def end(self) -> None:
        """Resume the node if the drain is migd's, and forget it either way."""
        record = self._record
        if record.ours:
            self._controller.resume()
            log.info(f"resumed {self._controller.name}")
        record.ours, record.their_reason, record.state_before = False, "", ""
        store.save(self._host, record)


def _state(node: Node) -> str:
    return "+".join(sorted(node.flags))
