"""Kubernetes while MIGD_KUBERNETES is absent: allocated devices are busy, and the API is never called."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from migd.consumers.kubernetes import kubelet, strategy
from migd.consumers.protocol import Consumer, Finding, Level
from migd.core.blockers import Impact, Inspection
from migd.core.errors import ClusterOutage
from migd.core.model import Gpu
from migd.core.planner import Plan
from migd.gpu.machine import Machine

_RISK = "kubelet runs here, and its device plugin would go on offering the old devices after a change"
_REMEDY = "set MIGD_KUBERNETES=yes to have migd cordon the node and restart the plugin, or no to ignore Kubernetes"


class KubernetesGuard(Consumer):
    name = "kubernetes"

    def __init__(self, machine: Machine) -> None:
        self._machine, self._host = machine, machine.host

    def vet(self, plan: Plan) -> None:
        """The plugin would exit at its next start, whoever brings that about. Its offers alone show its strategy."""
        if not kubelet.is_up(self._host):
            return
        with suppress(ClusterOutage):
            offered = kubelet.find(self._host).offers()
            known = strategy.of_plugin((), offered, plan.gpus)
            strategy.require_accepted(known, plan, offered, self._machine.settings.mode_only)

    def advise(self, plan: Plan) -> Iterable[str]:
        return [f"{_RISK}; {_REMEDY}"] if kubelet.is_up(self._host) else []

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        if not kubelet.is_up(self._host):
            return found
        from migd.consumers.kubernetes.allocations import given_devices_without_api

        return replace(found, allocations=found.allocations + given_devices_without_api(self._host, impact))

    def diagnose(self, gpus: Sequence[Gpu]) -> Iterable[Finding]:
        return [Finding(self.name, Level.WARN, _RISK, _REMEDY)] if kubelet.is_up(self._host) else []
