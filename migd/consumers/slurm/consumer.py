"""Slurm: drain before a change, keep the gres lines current, and resume once the controller has taken them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from migd.consumers.protocol import ChangeSummary, Consumer, Finding
from migd.consumers.slurm import doctor as slurm_doctor
from migd.consumers.slurm import files as slurm_files
from migd.consumers.slurm import gres, slurmd
from migd.consumers.slurm.controller import Controller, UnknownNode
from migd.consumers.slurm.detection import find_detection
from migd.consumers.slurm.drain import CHANGING, OUTAGE, Drain, SlurmRecord, drain_neighbours
from migd.consumers.slurm.parse import Topology, declared_topology
from migd.consumers.slurm.resume import SlurmResume
from migd.core.blockers import Allocation, Impact, Inspection
from migd.core.errors import Impossible, Interrupted, MigdError, NotReady
from migd.core.model import Gpu
from migd.core.planner import Plan
from migd.core.settings import SlurmMode
from migd.gpu.machine import Machine
from migd.state import store
from migd.state.node import Seen


class Slurm(Consumer):
    name = "slurm"
    drains = True

    def __init__(self, machine: Machine) -> None:
        self._machine, self._host, self._settings = machine, machine.host, machine.settings
        self._dynamic = machine.settings.slurm is SlurmMode.DYNAMIC
        self._unanswered = ""  # why the drain of this look could not be confirmed
        self._stopped_slurmd = False  # for a reset, in this run

    def vet(self, plan: Plan) -> None:
        empty = gres.empty_after(plan)
        if empty and not self._is_up():
            # Nothing is restarted, so only a layout that asks for an empty GPU is sure to keep slurmd from starting.
            asking = [
                change for change in plan.selected if (change.target.wanted, change.target.layout) != (None, None)
            ]
            empty = [change.gpu.index for change in asking if change.gpu.index in empty]
        if empty and (danger := find_detection(self._machine).fatal_to_slurmd(empty)):
            raise Impossible(danger)

    def advise(self, plan: Plan) -> Iterable[str]:
        if plan.disruptive:
            value = gres.summary(find_detection(self._machine).counts_after(plan))
            yield f"the node will register with Gres={value}" if self._dynamic else f"slurm.conf will need Gres={value}"

    def drain(self, impact: Impact) -> None:
        self._unanswered = ""
        if not self._is_up():
            return
        record = self._record()
        was_waiting = record.ours or bool(record.their_reason)
        try:
            controller = self._controller()
            drain = Drain(self._host, controller, record)
            if node := drain.look():
                drain.begin(node, f"{OUTAGE}: {record.outage}" if record.outage else CHANGING)
            elif not self._is_just_deleted(controller):
                raise UnknownNode(controller.name)
            drain_neighbours(self._machine, record)
        except MigdError as error:
            # A wait can last for hours, and a restart of the controller must not end it.
            # A node that is unknown may be about to register, so that is worth a wait too.
            if not was_waiting and not isinstance(error, UnknownNode):
                raise
            self._unanswered = str(error)

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        """Every job blocks, with or without a GPU: the controller kills them all when it loads another total."""
        if not self._is_up():
            return found
        daemons = slurmd.running(self._host) or [slurmd.find(self._host, self._machine.systemd)]
        # With AutoDetect=nvml, slurmd has kept the GPUs open since 23.02. Units stop only once no job blocks.
        in_a_reset = {holder.pid for holder in impact.holders if holder.gpu in impact.resets}
        to_stop = [daemon.unit for daemon in daemons if daemon.unit and daemon.pid in in_a_reset]
        return replace(
            found,
            allocations=(*found.allocations, *map(Allocation, self._jobs(daemons))),
            stop_units=(*found.stop_units, *to_stop),
            restart_units=(*found.restart_units, *self._to_restart(daemons)),
        )

    def _to_restart(self, daemons: Sequence[slurmd.Slurmd]) -> list[str]:
        """The units that are restarted however the change ends. The return to service sees to the node's own."""
        if self._dynamic:  # its node has to be deleted first
            return []
        if find_detection(self._machine).dies_on_an_empty_gpu:  # which a failed change may leave
            daemons = daemons[1:]
        return [daemon.unit for daemon in daemons if daemon.unit]

    def _jobs(self, daemons: Sequence[slurmd.Slurmd]) -> list[str]:
        trouble = self._unanswered
        if not trouble:
            controllers = [Controller(self._host, daemon, self._settings.hook_timeout) for daemon in daemons]
            try:
                return [job for controller in controllers for job in self._jobs_on(controller)]
            except MigdError as error:
                if not self._record().is_open and not isinstance(error, UnknownNode):
                    raise
                trouble = str(error)
        return [slurmd.unanswered(self._host, trouble)]

    def _jobs_on(self, controller: Controller) -> list[str]:
        if controller.node():
            return [str(job) for job in controller.jobs()]
        if self._is_just_deleted(controller):
            return []
        raise UnknownNode(controller.name)

    def _is_just_deleted(self, controller: Controller) -> bool:
        """Slurm deletes only a node with no job. A job step shows that the record no longer tells how things stand."""
        return self._record().deleted and controller.name == self._controller().name and not slurmd.steps(self._host)

    def prepare(self, impact: Impact, found: Inspection) -> None:
        self._stopped_slurmd = bool(found.stops) and self._record().is_open and not self._is_up()

    def publish(self, summary: ChangeSummary) -> None:
        record, gpus = self._record(), store.load(self._host, Seen).gpus
        if not (self._lines_must_stay(summary, record, gpus) and slurm_files.has_any_lines(self._host)):
            self._write_lines(summary, record, gpus)
        if self._dynamic and record.gres:
            drained = bool(record.their_reason and record.unconfirmed)
            slurm_files.write_variables(self._host, record.gres, drained)

    def _lines_must_stay(self, summary: ChangeSummary, record: SlurmRecord, gpus: gres.Gpus) -> bool:
        """Jobs hold positions among the lines, so dropping the lines of missing devices would hand others out twice."""
        if summary.gpu_outage:
            return True
        if summary.touched:
            return False
        if record.outage:
            return not summary.whole  # as when the driver is back, and the slices are not yet
        awaited = any(gpu.fault and not gpu.ignored for gpu in gpus)  # an ignored card is written off
        return awaited or (summary.waited and self._is_up())

    def _write_lines(self, summary: ChangeSummary, record: SlurmRecord, gpus: gres.Gpus) -> None:
        host, is_up = self._host, self._is_up() or self._stopped_slurmd
        if not gpus:
            raise MigdError("migd has recorded no GPUs")
        if is_up and (summary.touched or (self._settings.slurm_cores and not record.sockets)):
            with suppress(MigdError):  # the last chance to read a reason before slurmd's registration replaces it
                Drain(host, self._controller(), record).look()

        detection = find_detection(self._machine)
        text, value = detection.lines(gpus, self._cores(gpus, record)), gres.summary(detection.counts(gpus))
        if is_up and not summary.touched and sum(gres.counts(gpus).values()) < sum(gres.parse(record.gres).values()):
            # A card has left or been written off, and until slurmd reads the new lines it hands out what is not there.
            with suppress(MigdError):  # the return to service says that the controller is away
                drain = Drain(host, self._controller(), record)
                if node := drain.look():
                    drain.begin(node, CHANGING)
        # With no record, as on a diskless node or after an upgrade, the controller may have anything.
        other_counts = record.gres != value
        if summary.touched or not slurm_files.has_lines(host, text):
            record.stale_slurmd = slurmd.find(host, self._machine.systemd).process if is_up else ""
            record.restarted_for = record.registered_by = ""
        # A boot into the same counts leaves the controller nothing to learn, so it is not even asked.
        record.unconfirmed |= other_counts or bool(summary.touched and is_up)
        record.gres, record.detector = value, detection.version
        store.save(host, record)

        slurm_files.write_lines(host, text)
        if self._dynamic and record.unconfirmed and not is_up:
            slurm_files.ask_for_note(host)

    def _cores(self, gpus: gres.Gpus, record: SlurmRecord) -> dict[str, str]:
        if not self._settings.slurm_cores:
            return {}
        daemon = slurmd.find(self._host, self._machine.systemd)
        declared = None
        if daemon.is_known_offline(self._host):
            with suppress(MigdError):
                declared = declared_topology(daemon.read(self._host, "slurm.conf"), self._controller().name)
        declared = declared or Topology(record.sockets, record.cores_per_socket)
        cores = {gpu.address: slurm_files.slurm_cores(self._host, gpu.address, declared) for gpu in gpus}
        return {address: value for address, value in cores.items() if value}

    def follow_up(self, summary: ChangeSummary, drained: bool) -> None:
        record = self._record()
        if summary.gpu_outage:
            record.outage = summary.gpu_outage
        elif record.outage and summary.whole:
            record.outage, record.unconfirmed = "", True
        store.save(self._host, record)
        if record.outage:  # even if this run has not met it, as the controller may have been away at the last try
            self._drain_for_outage(record)
        elif not drained:
            self.undrain(summary)

    def _drain_for_outage(self, record: SlurmRecord) -> None:
        takes_jobs = self._is_up() or slurmd.is_starting(self._machine.systemd)
        # A stopped slurmd may be started at any time, so its node is drained too if that can be done.
        if not takes_jobs and not slurmd.find(self._host, self._machine.systemd).conf(self._host):
            return
        try:
            drain = Drain(self._host, self._controller(), record)
            if not (node := drain.look()):
                raise MigdError("it has not registered yet")
            drain.begin(node, f"{OUTAGE}: {record.outage}")
        except MigdError as error:
            if takes_jobs:
                raise NotReady(f"the Slurm node could not be drained: {error}") from None

    def undrain(self, summary: ChangeSummary) -> None:
        record = self._record()
        if record.outage and self._settings.manages_slurm:
            return
        # The first release kept no record, so a drain that it left can be known only by its reason.
        if record.is_open or (not record.gres and self._is_up()):
            try:
                SlurmResume(self._machine, record).to_service()
            except (NotReady, Interrupted):
                raise
            except MigdError as error:  # mostly a controller that is away
                raise NotReady(f"Slurm has not taken the node back: {error}") from None

    def diagnose(self, gpus: Sequence[Gpu]) -> Iterable[Finding]:
        return slurm_doctor.diagnose(self._machine, gpus)

    def _is_up(self) -> bool:
        """False at boot, when there are no jobs and the controller must not be waited for."""
        return bool(slurmd.running(self._host) or slurmd.steps(self._host))

    def _controller(self) -> Controller:
        return Controller(self._host, slurmd.find(self._host, self._machine.systemd), self._settings.hook_timeout)

    def _record(self) -> SlurmRecord:
        """Read anew each time, since the daemon and a command take turns with it."""
        return store.load(self._host, SlurmRecord)
