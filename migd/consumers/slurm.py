"""Slurm: drain before a change, keep the gres lines current, and resume once the controller has taken them."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from migd.consumers import slurm_doctor, slurm_files
from migd.consumers.protocol import Consumer, News
from migd.consumers.slurm_drain import Drain, SlurmRecord
from migd.consumers.slurm_return import Return
from migd.core.blockers import Allocation, Impact, Inspection
from migd.core.errors import Interrupted, MigdError, NotReady
from migd.core.findings import Finding
from migd.core.model import Gpu
from migd.core.planner import Plan
from migd.core.settings import SlurmMode
from migd.edges import cpus, slurmd, store
from migd.edges.machine import Machine
from migd.edges.slurmctld import Controller
from migd.formats import gres, slurm


class Slurm(Consumer):
    name = "slurm"
    drains = True

    def __init__(self, machine: Machine) -> None:
        self._machine, self._host, self._settings = machine, machine.host, machine.settings
        self._dynamic = machine.settings.slurm is SlurmMode.DYNAMIC

    def advise(self, plan: Plan) -> Iterable[str]:
        if plan.disruptive:
            value = gres.summary(gres.counts_after(plan, self._settings.slurm_short_types))
            yield f"the node will register with Gres={value}" if self._dynamic else f"slurm.conf will need Gres={value}"

    def drain(self, impact: Impact) -> None:
        if self._is_up():
            record = self._record()
            drain = Drain(self._host, self._controller(), record)
            if (node := drain.look()) and not record.outage:
                drain.begin(node, "changing the MIG layout")

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        """Every job blocks, with or without a GPU: the controller kills them all when it loads another total."""
        if not self._is_up():
            return found
        daemons = slurmd.running(self._host) or [slurmd.find(self._host, self._machine.systemd)]
        controllers = [Controller(self._host, each, self._settings.hook_timeout) for each in daemons]
        jobs = [Allocation(str(job)) for each in controllers if each.node() for job in each.jobs()]
        # A dynamic node's slurmd is restarted later, after the node has been deleted.
        units = [each.unit for each in daemons if each.unit and not self._dynamic]
        return replace(found, allocations=(*found.allocations, *jobs), restart_units=(*found.restart_units, *units))

    def publish(self, news: News) -> None:
        host, short, gpus = self._host, self._settings.slurm_short_types, store.load(self._host, store.Seen).gpus
        # Jobs hold positions among the lines. Dropping a lost GPU's lines would hand their devices out twice.
        some_lost = any(gpu["lost"] for gpu in gpus) and not news.touched
        if (news.outage or some_lost) and host.path(slurm_files.LINES).exists():
            return
        if not gpus:
            raise MigdError("migd has recorded no GPUs")

        record, value = self._record(), gres.summary(gres.counts(gpus, short))
        if self._is_up() and (news.touched or self._settings.slurm_cores):
            with suppress(MigdError):  # the last chance to read a reason before slurmd's registration replaces it
                Drain(host, self._controller(), record).look()
        other_counts = record.gres not in ("", value)
        if news.touched or other_counts:
            record.changed_at, record.restarted_for = time.time(), ""
            # A boot into the same counts leaves the controller nothing to learn, so it is not even asked.
            record.unconfirmed |= other_counts or self._is_up()
        record.gres = value
        store.save(host, record)

        slurm_files.write_lines(host, gres.render(gpus, short, self._cores(gpus, record)))
        if self._dynamic:
            slurm_files.write_variables(host, value, drained=bool(record.their_reason and record.unconfirmed))

    def _cores(self, gpus: gres.Gpus, record: SlurmRecord) -> dict[str, str]:
        if not self._settings.slurm_cores:
            return {}
        daemon = slurmd.find(self._host, self._machine.systemd)
        declared = None
        if daemon.conf(self._host):  # without one, even the node's name would be a question to the controller
            with suppress(MigdError):
                declared = slurm.declared_topology(daemon.read(self._host, "slurm.conf"), self._controller().name)
        declared = declared or slurm.Topology(record.sockets, record.cores_per_socket)
        cores = {gpu["address"]: cpus.slurm_cores(self._host, gpu["address"], declared) for gpu in gpus}
        return {address: value for address, value in cores.items() if value}

    def follow_up(self, news: News, drained: bool) -> None:
        record = self._record()
        if news.outage:
            self._drain_for_outage(record, news.outage)
        elif record.outage and news.whole:
            record.outage, record.unconfirmed = False, True
            store.save(self._host, record)
        if not drained:
            self.undrain(news)

    def _drain_for_outage(self, record: SlurmRecord, outage: str) -> None:
        record.outage = True
        store.save(self._host, record)
        if not self._is_up() and not slurmd.is_starting(self._machine.systemd):
            return  # no job can come
        try:
            drain = Drain(self._host, self._controller(), record)
            if node := drain.look():
                drain.begin(node, outage)
        except MigdError as error:
            raise NotReady(f"the Slurm node could not be drained: {error}") from None

    def undrain(self, news: News) -> None:
        record = self._record()
        if record.outage and self._settings.manages_slurm:
            return
        # The first release kept no record, so a drain that it left can be known only by its reason.
        unrecorded = record == SlurmRecord() and self._is_up()
        if record.ours or record.their_reason or record.unconfirmed or record.deleted_at or unrecorded:
            try:
                Return(self._machine, record).to_service()
            except (NotReady, Interrupted):
                raise
            except MigdError as error:  # mostly a controller that is away
                raise NotReady(f"Slurm has not taken the node back: {error}") from None

    def diagnose(self, gpus: Sequence[Gpu]) -> Iterable[Finding]:
        return slurm_doctor.diagnose(self._machine, gpus)

    def _is_up(self) -> bool:
        """False at boot, when there are no jobs and the controller must not be waited for."""
        return bool(slurmd.running(self._host)) or slurmd.steps_run(self._host)

    def _controller(self) -> Controller:
        return Controller(self._host, slurmd.find(self._host, self._machine.systemd), self._settings.hook_timeout)

    def _record(self) -> SlurmRecord:
        """Read anew each time, since the daemon and a command take turns with it."""
        return store.load(self._host, SlurmRecord)
