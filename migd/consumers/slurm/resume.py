"""Returning a Slurm node to service after a change. Each step is safe to take again, so any run can go on with it."""

import hashlib
from contextlib import suppress

from migd.consumers.slurm import files as slurm_files
from migd.consumers.slurm import gres, slurmd
from migd.consumers.slurm.controller import Controller
from migd.consumers.slurm.detection import find_detection
from migd.consumers.slurm.drain import CHANGING, DISAGREES, Drain, SlurmRecord, resume_neighbours
from migd.consumers.slurm.parse import SlurmNode
from migd.core.errors import MigdError, NotReady, TimedOut
from migd.core.settings import SlurmMode
from migd.gpu.machine import Machine
from migd.state import store
from migd.state.node import Seen
from migd.system import log
from migd.system.process import wait_until

RESUME_TIMEOUT = 15.0  # for slurmd to start and register, which takes a second or two; after that the daemon asks again
POLL = 0.1
CLOCK_SLACK = 0.1  # a process's start is known only to the kernel's tick


class SlurmResume:
    """`to_service` raises NotReady for as long as there is something to wait for."""

    def __init__(self, machine: Machine, record: SlurmRecord) -> None:
        self._machine, self._host, self._record = machine, machine.host, record
        self._dynamic = machine.settings.slurm is SlurmMode.DYNAMIC
        if slurmd.is_starting(machine.systemd):
            wait_until(lambda: slurmd.running(machine.host), RESUME_TIMEOUT, POLL)
        self._slurmd = slurmd.find(machine.host, machine.systemd)
        self._controller = Controller(machine.host, self._slurmd, machine.settings.hook_timeout)
        self._drain = Drain(machine.host, self._controller, record)
        self._detection = find_detection(machine)

    def to_service(self) -> None:
        record = self._record
        if record.unconfirmed and not self._slurmd.process:
            return self._without_slurmd()

        node = self._look_behind_slurms_reason()
        if record.unconfirmed:
            # Each step below may restart slurmd, and the one that runs at least keeps the node reachable.
            if danger := self._detection.fatal_to_slurmd(gres.empty(store.load(self._host, Seen).gpus)):
                raise NotReady(f"slurmd is not restarted: {danger}")
            if self._dynamic:
                node = self._register_anew(node)
            if not node:
                raise NotReady(f"Slurm's controller does not know the node {self._controller.name}")
            # While the counts plainly differ, a restart would only have Slurm drain the node itself.
            if self._agrees(node) or (not node.is_dynamic and (node.rejected or self._is_restart_owed(node))):
                node = self._have_slurmd_read(node)
            self._require_agreement(node)
            if node.out_of_service and not record.ours and not record.their_reason:
                raise NotReady(
                    f"Slurm has drained {self._controller.name} itself ({node.reason}); its GPUs now agree, so run:\n"
                    f"{self._controller.resume_command}"
                )
        if node:
            self._drain.end(node)
        self._forget()

    def _is_restart_owed(self, node: SlurmNode) -> bool:
        """The change has left this restart to us, as it could not know whether every GPU would get its slices.

        It cannot wait for slurm.conf: 22.05 may go on showing the old devices if the old slurmd reports them again.
        """
        is_stale = self._slurmd.process == self._record.stale_slurmd
        return is_stale and node.drained and self._detection.dies_on_an_empty_gpu

    def _look_behind_slurms_reason(self) -> SlurmNode | None:
        node, record = self._drain.look(), self._record
        before = slurm_files.note(self._host)
        if before and node and node.has_slurms_own_reason and not record.ours:
            self._drain.learn_from(before)
            node = self._drain.look()
        slurm_files.drop_note(self._host)
        return node

    def _without_slurmd(self) -> None:
        """A node whose slurmd is stopped is well, unless its next start would leave it out of service."""
        record, systemd = self._record, self._machine.systemd
        must_wait = record.ours or record.deleted or slurmd.is_starting(systemd)
        # The looks keep an administrator's reason, which the next registration would replace.
        if self._dynamic and self._slurmd.conf(self._host):
            node = self._drain.look()
            must_wait = must_wait or (node is not None and not self._agrees(node))
        elif (declared := self._declared()) is not None and not self._counts_agree(declared):
            with suppress(MigdError):
                self._drain.look()
            raise NotReady(f"slurm.conf needs Gres={record.gres}")
        if must_wait:
            raise NotReady("slurmd is not running, so the node has not registered its new devices")
        self._forget()

    def _forget(self) -> None:
        record = self._record
        record.ours = record.unconfirmed = record.deleted = False
        record.their_reason = record.outage = record.stale_slurmd = record.restarted_for = record.registered_by = ""
        # The file first, so that a crash cannot leave it drained with no record that says to mend it.
        if self._dynamic and record.gres:
            slurm_files.write_variables(self._host, record.gres, drained=False)
        slurm_files.drop_note(self._host)
        store.save(self._host, record)
        resume_neighbours(self._machine, record)

    def _declared(self) -> gres.Counts | None:
        if not self._slurmd.is_known_offline(self._host):
            return None
        return slurm_files.declared(self._host, self._slurmd, self._controller.name)

    def _counts_agree(self, counts: gres.Counts) -> bool:
        return self._detection.agrees(counts, store.load(self._host, Seen).gpus)

    def _agrees(self, node: SlurmNode) -> bool:
        """Of a rejected node, the controller shows the count that slurmd reported, and not the one it wants."""
        return not node.rejected and self._counts_agree(node.gpus)

    def _require_agreement(self, node: SlurmNode) -> None:
        if self._agrees(node):
            return
        value = f"Gres={self._record.gres}"
        needed, reason = f"slurm.conf needs {value}", f"{DISAGREES} {value}"
        if node.is_dynamic:
            needed, reason = f"slurmd must register {value}", f"{CHANGING}; slurmd must register {value}"
        elif (declared := self._declared()) is not None and self._counts_agree(declared):
            needed += "; this node's copy has that, so have the controller load it, or see `journalctl -u slurmd`"
        if self._record.ours:
            self._drain.begin(node, reason)
        raise NotReady(f"{self._controller.name} stays drained: {needed}" if node.out_of_service else needed)

    def _register_anew(self, node: SlurmNode | None) -> SlurmNode | None:
        """The controller ignores new values from a dynamic node that it knows, so it has to forget the node first."""
        record = self._record
        # A slurmd that has registered wrongly after one deletion would do so after the next.
        if node and node.is_dynamic and not self._agrees(node) and record.registered_by != self._slurmd.process:
            self._delete(node)
            node = None
        if not node:
            if self._slurmd.process == record.stale_slurmd:
                self._restart_slurmd()
            # Until `look` has put an administrator's drain back, the node may be in service. Hence the short poll.
            node = wait_until(self._drain.look, RESUME_TIMEOUT, POLL)
        if node and record.deleted:
            record.deleted, record.registered_by = False, self._slurmd.process
            store.save(self._host, record)
        return node

    def _delete(self, node: SlurmNode) -> None:
        record = self._record
        if not self._slurmd.unit:
            raise NotReady("slurmd has no unit, so migd cannot have it register again; delete the node and restart it")
        self._drain.begin(node, CHANGING)
        if jobs := self._controller.jobs():
            raise NotReady(f"the node can register its new devices only after {', '.join(map(str, jobs))}")
        if node.awaits_reboot:  # which the deletion would cancel
            raise NotReady("the node can register its new devices only after the reboot that Slurm has been asked for")
        record.deleted, record.stale_slurmd = True, self._slurmd.process  # slurmd registers only when it starts
        store.save(self._host, record)
        slurm_files.write_variables(self._host, record.gres, drained=bool(record.their_reason))
        try:
            self._controller.delete()
        except MigdError as error:
            # Refused, as under a reservation. If the drain goes now, it is the administrator who has lifted it.
            if not isinstance(error, TimedOut) and self._controller.node():
                record.deleted = False
                store.save(self._host, record)
            raise
        log.info(f"deleted {self._controller.name} from Slurm, so that it can register Gres={record.gres}")

    def _have_slurmd_read(self, node: SlurmNode) -> SlurmNode:
        """Only a new slurmd reads the lines. Only its registration shows whether the controller takes them."""
        record = self._record
        # A rejected slurmd may have the slurm.conf from before, so each new state of that file earns one restart.
        if self._slurmd.process == record.stale_slurmd or (node.rejected and self._situation() != record.restarted_for):
            self._restart_for(self._situation())
        if found := wait_until(self._registered, RESUME_TIMEOUT, every=0.3):
            return found
        if self._slurmd.process and self._situation() != record.restarted_for:
            self._restart_for(self._situation())  # if the clock was set since its start, that start is not recognised
        raise NotReady(f"{self._controller.name} is not ready: slurmd has not registered; see `journalctl -u slurmd`")

    def _registered(self) -> SlurmNode | None:
        daemon, node = slurmd.find(self._host, self._machine.systemd), self._drain.look()
        is_new = daemon.process not in ("", self._record.stale_slurmd)
        return node if node and is_new and node.slurmd_started >= int(daemon.started - CLOCK_SLACK) else None

    def _situation(self) -> str:
        """All that could make a new slurmd fare better than the last one did."""
        # By content, since a configless slurmd and configuration management both write unchanged files anew.
        confs = repr([self._slurmd.read(self._host, name) for name in ("slurm.conf", "gres.conf")])
        return f"{hashlib.sha256(confs.encode()).hexdigest()[:16]} {self._controller.started()}"

    def _restart_for(self, situation: str) -> None:
        self._restart_slurmd()
        self._record.restarted_for = situation
        store.save(self._host, self._record)

    def _restart_slurmd(self) -> None:
        host, systemd, old = self._host, self._machine.systemd, self._slurmd
        if not systemd or not old.unit:
            raise NotReady(f"slurmd has no unit; restart it, so that it reads the lines for Gres={self._record.gres}")
        log.info(f"restarting {old.unit}")
        systemd.restart_if_running(old.unit)
        wait_until(lambda: slurmd.find(host, systemd).process not in ("", old.process), RESUME_TIMEOUT, POLL)
        self._slurmd = slurmd.find(host, systemd)
