"""Which nodes NVIDIA's device plugin takes. On any other it exits, and the whole node offers nothing. Pure.

The rules are those of internal/rm/device_map.go and rm.go in its version 0.20.0.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from migd.consumers.kubernetes import offers
from migd.consumers.kubernetes.objects import Pod, is_gpu_resource
from migd.consumers.kubernetes.offers import Offers
from migd.core.errors import Impossible
from migd.core.model import Gpu, devices, name_gpus, summarise
from migd.core.planner import Plan

LABEL = "nvidia.com/mig.strategy"  # which NVIDIA's feature discovery keeps on the Node

AFTER_A_LOSS = "reboot first, or take the card from the driver; MIGD_IGNORE_GPUS does not hide it from the plugin"
_WAYS_OUT = {
    "single": "choose a layout with one profile on every GPU or with MIG off on all, or give the plugin the strategy "
    "mixed (mig.strategy in the GPU Operator, migStrategy in the plugin's chart)",
    "mixed": "choose a layout without divided instances, or the strategy single if all slices are alike",
}


def of_plugin(plugins: Iterable[Pod], offered: Offers, gpus: Iterable[Gpu]) -> str:
    """As its pod says, or else as its offers show, since a config file may set it. Empty if neither tells."""
    if stated := {pod.mig_strategy for pod in plugins if pod.mig_strategy}:
        return min(stated) if len(stated) == 1 else ""
    listed = offers.listed(offered)
    if any(name.startswith("nvidia.com/mig-") and ids for name, ids in offered.items()):
        return "mixed"
    if any(
        uuid.startswith("MIG-") for name in offered if is_gpu_resource(name) for uuid in offers.uuids(offered[name])
    ):
        return "single"
    return "none" if any(gpu.mode and gpu.uuid in listed for gpu in gpus) else ""


def goal_of(plan: Plan) -> list[Gpu]:
    """Every GPU that answers, as the plan leaves it. The plugin also sees those that no entry selects."""
    changed = {
        change.gpu.index: replace(change.gpu, mode=change.target.enabled, instances=change.after)
        for change in plan.selected
    }
    return [changed.get(gpu.index, gpu) for gpu in plan.gpus if not gpu.fault]


def outline(gpus: Iterable[Gpu]) -> list[str]:
    """All that the plugin's verdict depends on, as a line for each GPU."""
    return [f"{gpu.address}: {_contents(gpu)}" for gpu in gpus]


def require_accepted(strategy: str, plan: Plan, offered: Offers, mode_only: bool) -> None:
    """With `mode_only` another program makes the slices, so that only the modes are known."""
    goal = goal_of(plan)
    if (serving := _serving(plan.gpus, offered)) and _objection(strategy, plan.gpus, mode_only):
        # It would not have started with all of these in sight. So its pod is given only some of them.
        goal = [gpu for gpu in goal if gpu.index in serving]
    if objection := _objection(strategy, goal, mode_only):
        raise Impossible(
            f"the node's device plugin has the MIG strategy {strategy}, which {objection}; "
            f"it would exit, and the node would offer no GPU\n{_WAYS_OUT[strategy]}"
        )


def require_no_loss(plan: Plan, offered: Offers) -> None:
    """A plugin that runs goes on serving beside a lost GPU, but none can start."""
    if plan.disruptive and _serving(plan.gpus, offered) and (warning := loss(plan.gpus)):
        raise Impossible(f"{warning}, and a change would restart it\n{AFTER_A_LOSS}")


def loss(gpus: Iterable[Gpu]) -> str:
    lost = [gpu.index for gpu in gpus if gpu.is_lost]
    return f"the node's device plugin exits at its start while a GPU is lost ({name_gpus(lost)})" if lost else ""


def _serving(gpus: Iterable[Gpu], offered: Offers) -> set[int]:
    """The GPUs of which kubelet lists a device."""
    listed = offers.listed(offered)
    return {
        gpu.index
        for gpu in gpus
        if listed & {gpu.uuid, *(compute.uuid for instance in gpu.instances for compute in instance.computes)}
    }


def _objection(strategy: str, gpus: Sequence[Gpu], mode_only: bool) -> str:
    gpus = [gpu for gpu in gpus if not gpu.fault and gpu.name not in offers.SKIPPED_MODELS]
    partitioned = [gpu for gpu in gpus if gpu.mode]
    if strategy == "single" and 0 < len(partitioned) < len(gpus):
        return f"needs MIG on for all GPUs or for none, not {_describe(gpus)}"
    if mode_only:
        return ""
    slices = [
        (gpu, instance, compute) for gpu in partitioned for instance in gpu.instances for compute in instance.computes
    ]
    if strategy == "mixed" and any(compute.slices != instance.profile.slices for _, instance, compute in slices):
        return f"takes no divided instance, as in {_describe(partitioned)}"
    if strategy != "single":
        return ""
    if not all(devices(gpu.instances) for gpu in partitioned):
        return f"needs slices on every GPU that has MIG on, not {_describe(partitioned)}"
    if len({instance.profile.device_name(compute.slices) for _, instance, compute in slices}) > 1:
        return f"takes one profile for the whole node, not {_describe(partitioned)}"
    # It compares what the slices have, not their names. Within one model, only the catalogue could make those differ.
    if len({gpu.pci_id for gpu in partitioned}) > 1 and len({instance.profile.sm for _, instance, _ in slices}) > 1:
        return "needs all slices alike, and this profile has more cores on one model of GPU than on another"
    return ""


def _describe(gpus: Iterable[Gpu]) -> str:
    alike = defaultdict(list)
    for gpu in gpus:
        alike[_contents(gpu)].append(gpu.index)
    return " and ".join(f"{contents} on {name_gpus(indexes)}" for contents, indexes in alike.items())


def _contents(gpu: Gpu) -> str:
    return summarise(devices(gpu.instances)) if gpu.mode else "MIG off"
