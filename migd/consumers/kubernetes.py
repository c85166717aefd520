"""Kubernetes: cordon, pause NVIDIA's operands, change, resume, await the devices, uncordon.

kubelet is never stopped, because one that starts again fails running pods, even on slices that were not touched.
The modules that speak to the API are imported where they are used, so that the boot does not pay for them.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from migd.consumers import kubernetes_pods
from migd.consumers.protocol import Consumer, News
from migd.core import outage
from migd.core.blockers import Allocation, Impact, Inspection
from migd.core.errors import BadInput, MigdError, NotReady
from migd.core.findings import Finding, Level
from migd.core.model import Gpu, Holder
from migd.core.outage import Outage
from migd.core.pods import SWITCHES, Pod
from migd.edges import kubelet, kubestore, log, process, procfs, store, unitgraph
from migd.edges.kubestore import Cordon, Pause
from migd.edges.machine import Machine

if TYPE_CHECKING:
    from migd.edges.kubeapi import Api

POLL = 0.25
SCHEDULER_LAG = 0.5  # it may still bind a pod for a moment after the cordon
ADMISSION_WAIT = 10.0  # for kubelet to give such a pod its devices
LAST_WAIT = 30.0  # for the devices, where `confirm` was cut short or not called; they mostly come within 15 s


class Kubernetes(Consumer):
    name = "kubernetes"
    drains = True

    def __init__(self, machine: Machine) -> None:
        self._machine, self._host = machine, machine.host
        self._cordoned_at = 0.0
        self._only_paused = False  # this run paused the operands, owing nothing before, and no GPU was touched

    @cached_property
    def _api(self) -> "Api":
        from migd.edges.kubeapi import Api

        return Api(self._host, self._machine.settings)

    def drain(self, impact: Impact) -> None:
        if not kubelet.is_up(self._host):
            return
        self._refuse_to_stop_kubelet(bool(impact.resets))
        kubelet.find(self._host).listing()  # there is no point in a cordon while it does not answer
        self._require_present_label()
        if not any(pod.is_rival for pod in self._live_pods()):
            self._cordon()

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        if not kubelet.is_up(self._host):
            return found
        self._refuse_to_stop_kubelet(bool(impact.resets))
        pods = self._api.pods()
        live = [pod for pod in pods if not pod.finished]
        rivals = tuple(Allocation(f"NVIDIA's MIG manager, pod {pod}") for pod in live if pod.is_rival)
        settled, by_process = kubernetes_pods.processes(self._host, impact, live)
        return replace(
            found,
            allocations=found.allocations + rivals + kubernetes_pods.allocations(self._host, pods) + by_process,
            will_stop=found.will_stop | settled,
            prepares=True,
        )

    def prepare(self, impact: Impact, found: Inspection) -> None:
        if not kubelet.is_up(self._host):
            return
        from migd.consumers import kubernetes_devices, kubernetes_node

        self._cordon()  # kubelet may have started, or the rival left, since the drain
        pods = self._pods_once_admitted()
        earlier = store.load(self._host, Pause)
        strategy = self._api.node().labels.get("nvidia.com/mig.strategy", "")
        record = kubernetes_devices.note(self._host, earlier, impact, pods, strategy)
        self._machine.report("pausing NVIDIA's operands")
        kubernetes_node.pause(self._host, self._api, replace(record, process=process.own_identity(), resumed=0.0))
        self._only_paused = earlier == Pause()

        timeout = self._machine.settings.unit_timeout
        deadline = time.monotonic() + timeout
        while left := [str(pod) for pod in self._live_pods() if pod.ends_with(SWITCHES)]:
            if time.monotonic() > deadline:
                raise MigdError(f"{', '.join(left)} did not end within {timeout:g} s of the pause (MIGD_UNIT_TIMEOUT)")
            process.pause(POLL)

    def publish(self, news: News) -> None:
        if self._only_paused and not news.touched:
            store.save(self._host, replace(store.load(self._host, Pause), restart_plugin=False))

    def give_back(self) -> None:
        record = store.load(self._host, Pause)
        if record == Pause():
            return
        if not kubelet.is_up(self._host):
            # The boot must not wait for the API. `confirm` resumes once kubelet is there, and has its full time.
            store.save(self._host, replace(record, process="", restart_plugin=False, resumed=0.0))
            return
        store.save(self._host, replace(record, process=""))
        if not self._patience_left():
            self._await_devices(0)  # or the verdict of this run would say for a moment that all is well
            return
        try:
            self._resume()
        except MigdError as error:
            log.warning(f"the operands are not resumed yet: {error}")  # `confirm` tries again

    def confirm(self) -> None:
        if store.load(self._host, Pause) != Pause() and not self._paused_by_another_run():
            self._machine.report("waiting for the node to offer its devices")
            self._await_devices(self._patience_left())

    def undrain(self, news: News) -> None:
        if self._paused_by_another_run():
            raise NotReady("the node stays cordoned: another run of migd is changing the GPUs")
        # Neither Ctrl-C nor a stop of the daemon may leave a cordon that a few more seconds would have ended.
        with process.uninterrupted():
            self._await_devices(min(self._patience_left(), LAST_WAIT), outlast_outage=False)
        if store.load(self._host, Cordon).owed:
            from migd.consumers import kubernetes_node

            try:
                kubernetes_node.uncordon(self._host, self._api)
            except MigdError as error:
                raise NotReady(f"the node stays cordoned: {error}") from None

    def diagnose(self, gpus: Sequence[Gpu]) -> Iterator[Finding]:
        if not kubelet.is_up(self._host):
            yield Finding(self.name, Level.WARN, "kubelet does not run", "start it, or set MIGD_KUBERNETES=no")
            return
        self._refuse_to_stop_kubelet(resets=any(gpu.needs_reset for gpu in gpus))
        kubelet.find(self._host).listing()
        pods = self._live_pods()
        yield Finding(self.name, Level.OK, f"kubelet and the API answer, and this node is {self._api.node().name}")
        for pod in pods:
            if pod.is_rival:
                text = f"NVIDIA's MIG manager, pod {pod}, is on this node, so migd changes nothing"
                yield Finding(self.name, Level.FAIL, text, "set migManager.enabled=false in the GPU Operator")
            if pod.is_plain_plugin and any(gpu.needs_reset for gpu in gpus):
                text = f"no label pauses the device plugin, pod {pod}, so it may block a change of the MIG mode"
                remedy = "give it the nodeSelector nvidia.com/gpu.deploy.device-plugin=true, and the node that label"
                yield Finding(self.name, Level.WARN, text, remedy)
        trouble = store.load(self._host, kubestore.WatchTrouble)
        for text in filter(None, (trouble.node, trouble.configmap)):
            yield Finding(self.name, Level.FAIL, text, "see `journalctl -u migd`; a ConfigMap needs its Role")

    def _live_pods(self) -> list[Pod]:
        return [pod for pod in self._api.pods() if not pod.finished]

    def _cordon(self) -> None:
        from migd.consumers import kubernetes_node

        if kubernetes_node.cordon(self._host, self._api):
            self._cordoned_at = time.monotonic()

    def _pods_once_admitted(self) -> list[Pod]:
        """A pod that was bound just before the cordon would fail for good if the plugin went before its admission."""
        process.pause(self._cordoned_at + SCHEDULER_LAG - time.monotonic())
        deadline = time.monotonic() + ADMISSION_WAIT
        while True:
            pods = self._live_pods()
            coming = [pod for pod in pods if pod.wants_gpu and not (pod.admitted or pod.terminating)]
            if not coming:
                return pods
            if time.monotonic() > deadline:
                raise Outage(f"{outage.KUBELET} for pod {coming[0]}, which is bound to this node and not yet admitted")
            process.pause(POLL)

    def _refuse_to_stop_kubelet(self, resets: bool) -> None:
        host, systemd, settings = self._host, self._machine.systemd, self._machine.settings
        if not systemd:
            return
        pid = kubelet.find(host).pid
        itself = Holder(None, "kubelet", pid, cgroup=procfs.cgroup(host, pid)) if pid else None
        lists = {"MIGD_STOP_UNITS": settings.stop_units, "MIGD_RESTART_UNITS": settings.restart_units}
        if resets:
            lists["MIGD_RESET_STOP_UNITS"] = settings.reset_stop_units
        for key, names in lists.items():
            for unit in unitgraph.going_down(host, systemd, names):
                if unit.name in kubelet.UNITS or (itself and unit.ends(itself)):
                    raise BadInput(
                        f"{key} would take down {unit.name}, and a kubelet that starts again fails running pods; "
                        "list neither that unit nor one that it stops with"
                    )

    def _require_present_label(self) -> None:
        """Just after a start or an outage the stored label may be old, and with it the goal of this run."""
        key = kubestore.followed_label(self._machine.settings)
        if not key or not process.alive(store.load(self._host, store.DaemonInfo).process):
            return
        if self._api.node().labels.get(key, "") != kubestore.node_label(self._host, self._machine.settings).value:
            raise Outage(f"{outage.WATCH} {key}")

    def _paused_by_another_run(self) -> bool:
        owner = store.load(self._host, Pause).process
        return owner != process.own_identity() and process.alive(owner)

    def _patience_left(self) -> float:
        """One deadline for each change, however many runs wait for its devices."""
        timeout, resumed = self._machine.settings.unit_timeout, store.load(self._host, Pause).resumed
        return max(0.0, min(timeout, resumed + timeout - time.time())) if resumed else timeout

    def _resume(self) -> None:
        """Safe to repeat. Each debt is struck off as it is paid, so that no later pause or pod is taken for ours."""
        from migd.consumers import kubernetes_node

        record = store.load(self._host, Pause)
        if record.labels:
            kubernetes_node.resume(self._api, record.labels)
            record = replace(record, labels=[])
            store.save(self._host, record)
        if record.restart_plugin:
            for pod in self._live_pods():
                if pod.is_plain_plugin:
                    self._machine.report(f"restarting the device plugin, pod {pod}")
                    self._api.delete(pod)
        if record.restart_plugin or not record.resumed:
            store.save(self._host, replace(record, restart_plugin=False, resumed=time.time()))

    def _await_devices(self, seconds: float, outlast_outage: bool = True) -> None:
        """Until the pause is over in full. The daemon and a command may both be here, and either may end it."""
        deadline = time.monotonic() + seconds
        while store.load(self._host, Pause) != Pause() and not self._paused_by_another_run():
            try:
                why, pause = self._end_pause_if_ready(), POLL
            except MigdError as error:
                why, pause = str(error), 4 * POLL
                deadline = deadline if outlast_outage else 0.0
            if why and time.monotonic() >= deadline:
                raise NotReady(f"the node stays cordoned until it offers its devices: {why}")
            if why:
                process.pause(pause)
            else:
                return

    def _end_pause_if_ready(self) -> str:
        """Gives the reason if it is not."""
        from migd.consumers import kubernetes_devices

        self._resume()
        record = store.load(self._host, Pause)
        why = kubernetes_devices.gap(self._host, self._api, record)
        # A plugin may be gone for good. An administrator ends that wait by uncordoning the node by hand.
        if why and (self._patience_left() or self._api.node().cordoned):
            return why
        if store.load(self._host, Pause) == record:  # or the next run has begun meanwhile
            store.save(self._host, Pause())
        return ""
