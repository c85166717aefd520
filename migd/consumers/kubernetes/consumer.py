"""Kubernetes: cordon, pause NVIDIA's operands, change, resume, await the devices, uncordon.

kubelet is never stopped, because one that starts again fails running pods, even on slices that were not touched.
The API's client is imported at the first call, so that the boot does not pay for it.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from migd.consumers import unitgraph
from migd.consumers.kubernetes import kubelet, offers, strategy
from migd.consumers.kubernetes.allocations import given_devices, processes
from migd.consumers.kubernetes.node import (
    PLUGIN_STUCK,
    Cordon,
    Pause,
    PluginRefusal,
    cordon,
    journal,
    pause_operands,
    uncordon,
)
from migd.consumers.kubernetes.objects import FIRST_SWITCHES, SWITCHES, Pod
from migd.consumers.kubernetes.offers import Offers
from migd.consumers.kubernetes.resume import KubernetesResume, note_devices
from migd.consumers.protocol import ChangeSummary, Consumer, Finding, Level
from migd.core.blockers import Allocation, Impact, Inspection
from migd.core.errors import BadInput, ClusterOutage, Impossible, MigdError, NotReady
from migd.core.model import Gpu, Holder
from migd.core.planner import Plan
from migd.core.settings import KUBELET_UNITS
from migd.gpu.machine import Machine
from migd.state import cluster as stored_cluster
from migd.state import store
from migd.state.drain import Unready
from migd.state.node import DaemonInfo
from migd.system import log, process, procfs

if TYPE_CHECKING:
    from migd.consumers.kubernetes.api import Api

POLL = 0.5  # between lists of this node's pods, which the API server answers from its cache
SCHEDULER_LAG = 0.5  # it may still bind a pod for a moment after the cordon
ADMISSION_WAIT = 10.0  # for kubelet to give such a pod its devices
LAST_WAIT = 30.0  # for the devices, where `confirm` was cut short or not called; they mostly come within 15 s


class Kubernetes(Consumer):
    name = "kubernetes"
    drains = True

    def __init__(self, machine: Machine) -> None:
        self._machine, self._host = machine, machine.host
        self._return = KubernetesResume(machine, lambda: self._api)
        self._cordoned_at = 0.0
        self._only_paused = False  # this run paused the operands, owing nothing before, and no GPU was touched
        self._refusal: PluginRefusal | None = None  # what `vet` has learnt from the cluster, for `end` to store

    @cached_property
    def _api(self) -> "Api":
        from migd.consumers.kubernetes.api import Api

        return Api(self._host, self._machine.settings)

    def vet(self, plan: Plan) -> None:
        goal, mode_only = strategy.outline(strategy.goal_of(plan)), self._machine.settings.mode_only
        last = store.load(self._host, PluginRefusal)
        if not kubelet.is_up(self._host):
            if last.goal == goal:
                strategy.require_accepted(last.strategy, plan, {}, mode_only)
            return
        offered = kubelet.find(self._host).offers()
        known = self._strategy(self._live_pods(), offered, plan.gpus)
        try:
            strategy.require_accepted(known, plan, offered, mode_only)
        except Impossible:
            self._refusal = PluginRefusal(known, goal)
            raise
        if last.strategy != known or last.goal == goal:
            self._refusal = PluginRefusal()
        strategy.require_no_loss(plan, offered)

    def advise(self, plan: Plan) -> Iterator[str]:
        if plan.disruptive and (loss := strategy.loss(plan.gpus)) and kubelet.is_up(self._host):
            yield f"{loss}; {strategy.AFTER_A_LOSS}"

    def drain(self, impact: Impact) -> None:
        if not kubelet.is_up(self._host):
            return
        self._refuse_to_stop_kubelet(bool(impact.resets))
        kubelet.find(self._host).listing()  # there is no point in a cordon while it does not answer
        self._require_present_label()
        if not any(pod.is_mig_manager for pod in self._live_pods()):
            self._cordon()

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        if not kubelet.is_up(self._host):
            return found
        self._refuse_to_stop_kubelet(bool(impact.resets), (*found.stop_units, *found.restart_units))
        pods = self._api.pods()
        live = [pod for pod in pods if not pod.finished]
        managers = tuple(Allocation(f"NVIDIA's MIG manager, pod {pod}") for pod in live if pod.is_mig_manager)
        given = given_devices(self._host, impact, pods, self._api.drivers_of_claim)
        settled, by_process = processes(self._host, impact, live)
        return replace(
            found,
            allocations=found.allocations + managers + given + by_process,
            will_stop=found.will_stop | settled,
            prepares=True,
        )

    def prepare(self, impact: Impact, found: Inspection) -> None:
        if not kubelet.is_up(self._host):
            return
        self._cordon()  # kubelet may have started, or the MIG manager left, since the drain
        pods = self._pods_once_admitted()
        earlier = store.load(self._host, Pause)
        offered = kubelet.find(self._host).offers()
        record = note_devices(earlier, impact, pods, offered, self._strategy(pods, offered, impact.gpus))
        self._machine.report("pausing NVIDIA's operands")
        journal(self._host, replace(record, process=process.own_identity(), resumed=0.0))
        self._only_paused = earlier == Pause()
        store.save(self._host, Unready())  # why the last pause could not be ended says nothing of this one
        for switches in (FIRST_SWITCHES, SWITCHES):
            pause_operands(self._host, self._api, switches)
            self._await_the_operands_end(switches)

    def publish(self, summary: ChangeSummary) -> None:
        if self._only_paused and not summary.touched:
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
        if not self._return.time_left():
            self._return.await_devices(0)  # or the verdict of this run would say for a moment that all is well
            return
        try:
            self._return.resume()
        except MigdError as error:
            log.warning(f"the operands are not resumed yet: {error}")  # `confirm` tries again

    def end(self, summary: ChangeSummary) -> None:
        if self._refusal is not None:
            store.save(self._host, self._refusal)

    def confirm(self) -> None:
        if self._return.is_owed():
            self._machine.report("waiting for the node to offer its devices")
            self._return.await_devices(self._return.time_left())

    def undrain(self, summary: ChangeSummary) -> None:
        if self._return.is_another_runs():
            raise NotReady("the node stays cordoned: another run of migd is changing the GPUs")
        # Neither Ctrl-C nor a stop of the daemon may leave a cordon that a few more seconds would have ended.
        with process.uninterrupted():
            self._return.await_devices(min(self._return.time_left(), LAST_WAIT), outlast_outage=False)
        if store.load(self._host, Cordon).owed:
            try:
                uncordon(self._host, self._api)
            except MigdError as error:
                raise NotReady(f"the node stays cordoned: {error}").caused_by(error.trouble) from None

    def diagnose(self, gpus: Sequence[Gpu]) -> Iterator[Finding]:
        if not kubelet.is_up(self._host):
            yield Finding(self.name, Level.WARN, "kubelet does not run", "start it, or set MIGD_KUBERNETES=no")
            return
        self._refuse_to_stop_kubelet(resets=any(gpu.needs_reset for gpu in gpus))
        kubelet.find(self._host).listing()
        pods = self._live_pods()
        yield Finding(self.name, Level.OK, f"kubelet and the API answer, and this node is {self._api.node().name}")
        for pod in pods:
            if pod.is_mig_manager:
                text = f"NVIDIA's MIG manager, pod {pod}, is on this node, so migd changes nothing"
                yield Finding(self.name, Level.FAIL, text, "set migManager.enabled=false in the GPU Operator")
            if pod.is_plain_plugin and any(gpu.needs_reset for gpu in gpus):
                text = f"no label pauses the device plugin, pod {pod}, so it may block a change of the MIG mode"
                remedy = "give it the nodeSelector nvidia.com/gpu.deploy.device-plugin=true, and the node that label"
                yield Finding(self.name, Level.WARN, text, remedy)
        if any(pod.is_plugin for pod in pods) and (loss := strategy.loss(gpus)):
            yield Finding(self.name, Level.WARN, loss, strategy.AFTER_A_LOSS)
        for text in stored_cluster.watch_trouble(self._host):
            yield Finding(self.name, Level.FAIL, text, "see `journalctl -u migd`; a ConfigMap needs its Role")

    def _live_pods(self) -> list[Pod]:
        return [pod for pod in self._api.pods() if not pod.finished]

    def _strategy(self, pods: Sequence[Pod], offered: Offers, gpus: Sequence[Gpu]) -> str:
        """The device plugin's. Empty if that is not known, or if the node has none."""
        plugins, pause = [pod for pod in pods if pod.is_plugin], store.load(self._host, Pause)
        if not plugins and not offers.listed(offered):
            return pause.strategy  # it may be paused, or not back yet. The label outlives a plugin that is gone.
        return strategy.of_plugin(plugins, offered, gpus) or self._api.node().labels.get(strategy.LABEL, "")

    def _cordon(self) -> None:
        if cordon(self._host, self._api):
            self._cordoned_at = time.monotonic()

    def _pods_once_admitted(self) -> list[Pod]:
        """A pod that was bound just before the cordon would fail for good if the plugin went before its admission."""
        process.pause(self._cordoned_at + SCHEDULER_LAG - time.monotonic())
        pods = self._api.pods(fresh=True)  # the one look that must miss no pod
        if any(map(_awaits_admission, pods)):
            pods = self._await_none(_awaits_admission, ADMISSION_WAIT)
        if coming := list(filter(_awaits_admission, pods)):
            raise ClusterOutage(
                f"kubelet does not answer for pod {coming[0]}, which is bound to this node and not yet admitted"
            )
        return [pod for pod in pods if not pod.finished]

    def _await_the_operands_end(self, switches: Collection[str]) -> None:
        """Until their pods are gone, not only finished: a DaemonSet makes no new pod while the old one is there."""
        timeout = self._machine.settings.unit_timeout
        is_paused = partial(Pod.ends_with, switches=switches)
        if left := list(filter(is_paused, self._await_none(is_paused, timeout))):
            if self._only_paused and any(pod.is_plugin for pod in left):
                store.save(self._host, replace(store.load(self._host, Pause), plugin=PLUGIN_STUCK))
            names = ", ".join(map(str, left))
            raise MigdError(f"{names} did not end within {timeout:g} s of the pause (MIGD_UNIT_TIMEOUT)")

    def _await_none(self, is_awaited: Callable[[Pod], bool], seconds: float) -> list[Pod]:
        """Gives the node's pods at the last look."""
        pods: list[Pod] = []

        def none_is_left() -> bool:
            pods[:] = self._api.pods()
            return not any(map(is_awaited, pods))

        process.wait_until(none_is_left, seconds, POLL)
        return pods

    def _refuse_to_stop_kubelet(self, resets: bool, by_hooks: Sequence[str] = ()) -> None:
        host, systemd, settings = self._host, self._machine.systemd, self._machine.settings
        if not systemd:
            return
        pid = kubelet.find(host).pid
        itself = Holder(None, "kubelet", pid, cgroup=procfs.cgroup(host, pid)) if pid else None
        lists = {
            "MIGD_STOP_UNITS": settings.stop_units,
            "MIGD_RESTART_UNITS": settings.restart_units,
            "an inspect hook": by_hooks,
        }
        if resets:
            lists["MIGD_RESET_STOP_UNITS"] = settings.reset_stop_units
        for key, names in lists.items():
            for unit in unitgraph.going_down(host, systemd, names):
                if unit.name in KUBELET_UNITS or (itself and unit.ends(itself)):
                    raise BadInput(
                        f"{key} would take down {unit.name}, and a kubelet that starts again fails running pods; "
                        "list neither that unit nor one that it stops with"
                    )

    def _require_present_label(self) -> None:
        """Just after a start or an outage the stored label may be old, and with it the goal of this run."""
        key = stored_cluster.followed_label(self._machine.settings)
        if not key or not process.alive(store.load(self._host, DaemonInfo).process):
            return
        if self._api.node().labels.get(key, "") != stored_cluster.node_label(self._host, self._machine.settings).value:
            raise ClusterOutage(f"the daemon has not yet read the node's present label {key}")


def _awaits_admission(pod: Pod) -> bool:
    return pod.wants_gpu and not (pod.admitted or pod.terminating or pod.finished)
