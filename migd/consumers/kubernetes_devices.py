"""What the node offers to pods: noted before a pause, and awaited after it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from migd.core import offers
from migd.core.blockers import Impact
from migd.core.offers import Card
from migd.core.pods import PLUGIN_SWITCH, Pod
from migd.edges import kubelet, store
from migd.edges.host import Host
from migd.edges.kubestore import PLUGIN_OTHER, PLUGIN_PAUSED, PLUGIN_STUCK, Pause

if TYPE_CHECKING:
    from migd.edges.kubeapi import Api


def note(host: Host, record: Pause, impact: Impact, pods: Sequence[Pod], strategy_label: str) -> Pause:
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


def gap(host: Host, api: "Api", record: Pause) -> str:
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


def _cards(host: Host) -> list[Card]:
    """As the last run left them, since an idle daemon makes no driver call."""
    return [
        Card(gpu["uuid"], frozenset(each["uuid"] for each in gpu["slices"] if each["uuid"]) if gpu["mig"] else None)
        for gpu in store.load(host, store.Seen).gpus
        if not gpu["lost"]
    ]
