"""The end of a pause: resume the operands, restart a plain plugin or DRA driver, and await the devices.

All that it needs is in the stored Pause, so any run can finish what another began, or left when it crashed.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from migd.consumers.kubernetes import kubelet, offers
from migd.consumers.kubernetes.node import PLUGIN_OTHER, PLUGIN_PAUSED, PLUGIN_STUCK, Pause, resume_operands
from migd.consumers.kubernetes.objects import DRA_SWITCH, PLUGIN_SWITCH, Pod
from migd.consumers.kubernetes.offers import OfferedGpu, Offers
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

    def time_left(self) -> float:
        """One deadline for each change, however many runs wait for its devices."""
        timeout, resumed = self._machine.settings.unit_timeout, store.load(self._host, Pause).resumed
        return max(0.0, min(timeout, resumed + timeout - time.time())) if resumed else timeout

    def resume(self) -> None:
        """Safe to repeat. Each step is recorded as it is done, so that no later pause or pod is taken for ours."""
        if (record := self._owed()) and record.labels:
            resume_operands(self._api(), record.labels)
            self._amend(record, replace(record, labels=[]))
        if (record := self._owed()) and record.restart_plugin:
            old = [pod for pod in self._api().pods() if pod.needs_deleting and not pod.finished]
            for pod in old:
                self._machine.report(f"restarting {_role(pod)}, pod {pod}")
                self._api().delete(pod)
            self._amend(record, replace(record, restart_plugin=False, deleted=[pod.uid for pod in old]))
        if (record := self._owed()) and not record.resumed:
            self._amend(record, replace(record, resumed=time.time()))

    def await_devices(self, seconds: float, outlast_outage: bool = True) -> None:
        """Until the pause is over in full. The daemon and a command may both be here, and either may end it."""
        deadline = time.monotonic() + seconds
        while self.is_owed():
            is_last_look = time.monotonic() >= deadline
            try:
                if not (why := self._end_if_ready()):
                    return
            except MigdError as error:
                if is_last_look or not outlast_outage:
                    raise NotReady(f"{_STAYS}: {error}").caused_by(error.trouble) from None
                process.pause(OUTAGE_POLL)
                continue
            if is_last_look:
                raise DevicesLate(f"{_STAYS}: {'; '.join([*self._plugins_troubles(), why])}")
            process.pause(POLL)

    def _plugins_troubles(self) -> list[str]:
        """What the plugin's pod says, which tells a person more than the UUIDs that are missing."""
        if not store.load(self._host, Pause).plugin:
            return []
        try:
            plugins = [pod for pod in self._api().pods() if pod.is_plugin]
        except MigdError:
            return []
        if not plugins:
            return ["the node has no pod of NVIDIA's device plugin"]
        return [_trouble(self._host, pod) for pod in plugins if pod.problem and not pod.terminating]

    def _end_if_ready(self) -> str:
        """Gives the reason if it is not."""
        self.resume()
        if not (record := self._owed()):
            return ""
        why = _pods_gap(self._host, self._api(), record) or _devices_gap(self._host, self._api(), record)
        # A plugin may be gone for good. An administrator ends that wait by uncordoning the node by hand.
        if why and (self.time_left() or self._api().node().cordoned):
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


def note_devices(record: Pause, impact: Impact, pods: Sequence[Pod], offered: Offers, strategy: str) -> Pause:
    """The record with all that will be gone once the plugin is. What a run that crashed has noted stays."""
    record = replace(record, restart_plugin=record.restart_plugin or any(pod.needs_deleting for pod in pods))
    if drivers := [pod for pod in pods if pod.is_dra_driver]:
        record = replace(record, dra_driver=PLUGIN_OTHER if drivers[0].needs_deleting else PLUGIN_PAUSED)
    plugins, listed = [pod for pod in pods if pod.is_plugin], offers.listed(offered)
    if not plugins and not listed:
        return record

    untouched = [gpu for gpu in impact.gpus if gpu.index not in impact.indexes]
    staying = {compute.uuid for gpu in untouched for instance in gpu.instances for compute in instance.computes}
    staying |= {gpu.uuid for gpu in untouched}
    all_pause = plugins and all(pod.ends_with([PLUGIN_SWITCH]) for pod in plugins)
    return replace(
        record,
        plugin=PLUGIN_PAUSED if all_pause else PLUGIN_OTHER,
        strategy=strategy,
        unoffered=sorted(staying - listed) if listed else [],
    )


def _role(pod: Pod) -> str:
    return "the DRA driver" if pod.is_dra_driver else "the device plugin"


def _trouble(host: Host, pod: Pod) -> str:
    assert pod.problem
    said = kubelet.find(host).last_words(pod, pod.problem.container) if pod.problem.container else ""
    return f"{_role(pod)}, pod {pod}, {pod.problem.text}" + (f', saying "{said}"' if said else "")


def _pods_gap(host: Host, api: "Api", record: Pause) -> str:
    """Why the pods that list the devices are not those that should. Empty once they are."""
    if record.plugin != PLUGIN_OTHER and not record.dra_driver:
        return ""
    pods = api.pods()
    # A deleted plugin serves until it ends, and after a change that failed its devices look right.
    for pod in pods:
        if pod.needs_deleting and (pod.terminating or pod.uid in record.deleted):
            return f"{_role(pod)} from before the change, pod {pod}, has not ended"
    if not record.dra_driver or (record.dra_driver == PLUGIN_PAUSED and api.node().labels.get(DRA_SWITCH) != "true"):
        return ""
    # Its devices show neither in kubelet's lists nor on the Node.
    drivers = [pod for pod in pods if pod.is_dra_driver and not pod.terminating]
    if not drivers:
        return "the node has no new pod of NVIDIA's DRA driver"
    return next((_trouble(host, pod) for pod in drivers if pod.problem), "")


def _devices_gap(host: Host, api: "Api", record: Pause) -> str:
    """Why a pod that came now could fail for want of its device. Empty once none would."""
    if not record.plugin:
        return ""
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
    gpus = [gpu for gpu in store.load(host, Seen).gpus if not gpu.fault and gpu.name not in offers.SKIPPED_MODELS]
    return [OfferedGpu(gpu.uuid, frozenset(gpu.devices) if gpu.mig else None) for gpu in gpus]
