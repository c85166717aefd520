"""The end of a pause: resume the operands, restart a plain device plugin, and wait until the devices are offered.

All that it needs is in the stored Pause, so any run can finish what another began, or left when it crashed.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from migd.consumers.kubernetes import kubelet, offers
from migd.consumers.kubernetes.node import PLUGIN_OTHER, PLUGIN_PAUSED, PLUGIN_STUCK, Pause, resume_operands
from migd.consumers.kubernetes.objects import PLUGIN_SWITCH, Pod
from migd.consumers.kubernetes.offers import OfferedGpu
from migd.core.blockers import Impact
from migd.core.errors import DevicesLate, MigdError, NotReady
from migd.gpu.machine import Machine
from migd.state import store
from migd.state.node import Seen
from migd.system import process
from migd.system.host import Host

if TYPE_CHECKING:
    from migd.consumers.kubernetes.api import Api

POLL = 0.25
OUTAGE_POLL = 1.0
_STAYS = "the node stays cordoned until it offers its devices"


class KubernetesResume:
    def __init__(self, machine: Machine, api: Callable[[], "Api"]) -> None:
        """`api` is called only if something is owed."""
        self._machine, self._host, self._api = machine, machine.host, api

    def is_owed(self) -> bool:
        return self._owed() is not None

    def is_another_runs(self) -> bool:
        return _is_another_runs(store.load(self._host, Pause))

    def patience_left(self) -> float:
        """One deadline for each change, however many runs wait for its devices."""
        timeout, resumed = self._machine.settings.unit_timeout, store.load(self._host, Pause).resumed
        return max(0.0, min(timeout, resumed + timeout - time.time())) if resumed else timeout

    def resume(self) -> None:
        """Safe to repeat. Each debt is struck off as it is paid, so that no later pause or pod is taken for ours."""
        if (record := self._owed()) and record.labels:
            resume_operands(self._api(), record.labels)
            self._amend(record, replace(record, labels=[]))
        if (record := self._owed()) and record.restart_plugin:
            for pod in self._api().pods():
                if pod.is_plain_plugin and not pod.finished:
                    self._machine.report(f"restarting the device plugin, pod {pod}")
                    self._api().delete(pod)
            self._amend(record, replace(record, restart_plugin=False))
        if (record := self._owed()) and not record.resumed:
            self._amend(record, replace(record, resumed=time.time()))

    def await_devices(self, seconds: float, outlast_outage: bool = True) -> None:
        """Until the pause is over in full. The daemon and a command may both be here, and either may end it."""
        deadline = time.monotonic() + seconds
        while self.is_owed():
            late: NotReady
            try:
                if not (why := self._end_if_ready()):
                    return
                late, pause = DevicesLate(f"{_STAYS}: {why}"), POLL
            except MigdError as error:
                late, pause = NotReady(f"{_STAYS}: {error}").caused_by(error.trouble), OUTAGE_POLL
                deadline = deadline if outlast_outage else 0.0
            if time.monotonic() >= deadline:
                raise late
            process.pause(pause)

    def _end_if_ready(self) -> str:
        """Gives the reason if it is not."""
        self.resume()
        if not (record := self._owed()):
            return ""
        why = _devices_gap(self._host, self._api(), record)
        # A plugin may be gone for good. An administrator ends that wait by uncordoning the node by hand.
        if why and (self.patience_left() or self._api().node().cordoned):
            return why
        self._amend(record, Pause())
        return ""

    def _owed(self) -> Pause | None:
        record = store.load(self._host, Pause)
        return None if record == Pause() or _is_another_runs(record) else record

    def _amend(self, old: Pause, new: Pause) -> None:
        """This runs outside the lock, so the next run may have begun a pause of its own, which must stay on record."""
        if store.load(self._host, Pause) == old:
            store.save(self._host, new)


def _is_another_runs(record: Pause) -> bool:
    return record.process != process.own_identity() and process.alive(record.process)


def note_devices(host: Host, record: Pause, impact: Impact, pods: Sequence[Pod], strategy_label: str) -> Pause:
    """The record with all that will be gone once the plugin is. What a run that crashed has noted stays."""
    plugins = [pod for pod in pods if pod.is_plugin]
    listed = offers.listed(kubelet.find(host).offers())
    if not plugins and not listed:
        return record

    untouched = [gpu for gpu in impact.gpus if gpu.index not in impact.indexes]
    staying = {compute.uuid for gpu in untouched for instance in gpu.instances for compute in instance.computes}
    staying |= {gpu.uuid for gpu in untouched if not gpu.mode}
    strategies = {pod.mig_strategy for pod in plugins if pod.mig_strategy} or {strategy_label}
    all_pause = plugins and all(pod.ends_with([PLUGIN_SWITCH]) for pod in plugins)
    return replace(
        record,
        plugin=PLUGIN_PAUSED if all_pause else PLUGIN_OTHER,
        restart_plugin=record.restart_plugin or any(pod.is_plain_plugin for pod in plugins),
        strategy=min(strategies) if len(strategies) == 1 else "",
        unoffered=sorted(staying - listed) if listed else [],
    )


def _devices_gap(host: Host, api: "Api", record: Pause) -> str:
    """Why a pod that came now could fail for want of its device. Empty once none would."""
    if not record.plugin:
        return ""
    if record.plugin == PLUGIN_OTHER:
        # A deleted plugin serves until it ends, and after a change that failed its devices look right.
        ending = [pod for pod in api.pods() if pod.is_plain_plugin and pod.terminating]
        if ending:
            return f"the old device plugin, pod {ending[0]}, has not ended"

    offered, node = kubelet.find(host).offers(), api.node()
    turned_off = record.plugin == PLUGIN_PAUSED and node.labels.get(PLUGIN_SWITCH) != "true"
    if record.plugin == PLUGIN_STUCK or (turned_off and not offers.listed(offered)):
        # No new plugin is coming, so it is enough that the node advertises no more than kubelet can give.
        return offers.count_gap(offered, node.allocatable)
    cards = _cards(host)
    if not cards:
        return "migd has not read the GPUs since the driver was loaded"
    devices = offers.device_gap(offered, cards, record.strategy, record.unoffered)
    return devices or offers.count_gap(offered, node.allocatable)


def _cards(host: Host) -> list[OfferedGpu]:
    """As the last run left them, since an idle daemon makes no driver call."""
    gpus = [gpu for gpu in store.load(host, Seen).gpus if not gpu.lost]
    return [OfferedGpu(gpu.uuid, frozenset(gpu.devices) if gpu.mig else None) for gpu in gpus]
