"""The Kubernetes API's objects as far as migd reads them, and which pods are NVIDIA's own. Pure."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import field
from typing import Any, NamedTuple

from migd.core.frozen import frozen

DEPLOY = "nvidia.com/gpu.deploy."
PLUGIN_SWITCH = f"{DEPLOY}device-plugin"
DRA_SWITCH = f"{DEPLOY}dra-driver"
# The operator's validator and monitors under DRA. Each holds a claim with admin access for all its life.
CLAIMANT_SWITCHES = tuple(DEPLOY + name for name in ("dra-validator", "dcgm-dra", "dcgm-exporter-dra"))
# Those that NVIDIA's MIG manager pauses.
_OPERANDS = ("device-plugin", "gpu-feature-discovery", "dcgm-exporter", "dcgm", "nvsm", "client")
FIRST_SWITCHES = (*(DEPLOY + name for name in _OPERANDS), *CLAIMANT_SWITCHES)
# The DRA driver lists devices only at its start. It goes last, as no pod can end until it has released the pod's claim.
SWITCHES = (*FIRST_SWITCHES, DRA_SWITCH)
PAUSED = "paused-for-mig-change"

_PLUGIN_LABELS = (("app", "nvidia-device-plugin-daemonset"), ("name", "nvidia-device-plugin-ds"))
_CHART_LABEL = ("app.kubernetes.io/name", "nvidia-device-plugin")
_DRA_CHART_LABEL = ("nvidia-dra-driver-gpu-component", "kubelet-plugin")
_MIG_MANAGER_LABEL = ("app", "nvidia-mig-manager")

Json = dict[str, Any]

MANAGER = "migd"  # the name under which the API server records the fields that migd sets
_MIRRORED_UID = "kubernetes.io/config.mirror"


class PodProblem(NamedTuple):
    """Why a pod is not ready, in words that stay the same while it crashes again and again."""

    text: str
    container: str = ""  # the one that has exited, whose log may say more


@frozen
class Pod:
    namespace: str
    name: str
    uid: str
    labels: Mapping[str, str] = field(default_factory=dict)
    selector: Mapping[str, str] = field(default_factory=dict)  # its nodeSelector
    of_daemon_set: bool = False
    finished: bool = False
    terminating: bool = False
    admitted: bool = True  # kubelet has taken it up, and so has given it its devices
    wants_gpu: bool = False
    mounts_plugin_folder: bool = False
    mig_strategy: str = ""  # as its flags or its environment say
    container_ids: tuple[str, ...] = ()
    container_names: tuple[str, ...] = ()
    claims: tuple[str, ...] = ()  # the names of its ResourceClaims, whichever containers use them
    problem: PodProblem | None = None  # None: all its containers are ready

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def is_mig_manager(self) -> bool:
        return _MIG_MANAGER_LABEL in self.labels.items()

    @property
    def is_plugin(self) -> bool:
        """A name proves nothing, since anyone may choose it."""
        if not self.of_daemon_set or self.wants_gpu:
            return False
        if any(label in self.labels.items() for label in _PLUGIN_LABELS):
            return True
        # The chart's feature discovery and MPS pods have its label too. Only the plugin registers with kubelet.
        return self.mounts_plugin_folder and (_CHART_LABEL in self.labels.items() or PLUGIN_SWITCH in self.selector)

    @property
    def is_plain_plugin(self) -> bool:
        """A plugin that no label can pause, so that only deleting its pod restarts it."""
        return self.is_plugin and not self.ends_with(SWITCHES)

    @property
    def is_dra_driver(self) -> bool:
        if self.ends_with([DRA_SWITCH]):
            return True
        # The chart may be installed for its compute domains alone. Its pod then has no container for GPUs.
        return self.of_daemon_set and _DRA_CHART_LABEL in self.labels.items() and "gpus" in self.container_names

    @property
    def needs_deleting(self) -> bool:
        """It lists the devices only at its start, and no label can pause it."""
        return (self.is_plugin or self.is_dra_driver) and not self.ends_with(SWITCHES)

    def ends_with(self, switches: Collection[str]) -> bool:
        """Whether its DaemonSet takes it off the node once these labels are no longer `true`."""
        return self.of_daemon_set and any(self.selector.get(key) == "true" for key in switches)


def is_gpu_resource(name: str) -> bool:
    """NVIDIA's network cards have resources under nvidia.com too."""
    return name.startswith(("nvidia.com/gpu", "nvidia.com/mig-"))


def to_pause(labels: Mapping[str, str], switches: Iterable[str]) -> list[str]:
    """Only `true` is paused. Any other value is somebody else's decision, and an absent label stays absent."""
    return [key for key in switches if labels.get(key) == "true"]


def resumed(labels: Mapping[str, str], paused: Iterable[str]) -> dict[str, str]:
    """New values for those of migd's pauses that still stand.

    NVIDIA's driver manager adds its own mark to a pause with `_`, and later removes only that mark. So does migd.
    """
    changes = {}
    for key in paused:
        marks = labels.get(key, "").split("_")
        if PAUSED in marks:
            changes[key] = "_".join(mark for mark in marks if mark != PAUSED) or "true"
    return changes


class KubeNode(NamedTuple):
    name: str
    uid: str
    version: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    cordoned: bool
    cordoned_by: frozenset[str]  # as far as the API server has recorded that
    allocatable: Mapping[str, str]
    conditions: Mapping[str, Json]  # by type


def parse_node(data: Json) -> KubeNode:
    about, status = data["metadata"], data.get("status", {})
    cordoners = [entry for entry in about.get("managedFields", ()) if _has_set_cordon(entry)]
    return KubeNode(
        name=about["name"],
        uid=about["uid"],
        version=about["resourceVersion"],
        labels=about.get("labels", {}),
        annotations=about.get("annotations", {}),
        cordoned=data.get("spec", {}).get("unschedulable", False),
        cordoned_by=frozenset(entry.get("manager", "") for entry in cordoners),
        allocatable=status.get("allocatable", {}),
        conditions={condition["type"]: condition for condition in status.get("conditions", ())},
    )


def _has_set_cordon(entry: Json) -> bool:
    return "f:unschedulable" in entry.get("fieldsV1", {}).get("f:spec", {})


def parse_pod(data: Json) -> Pod:
    about, spec, status = data["metadata"], data["spec"], data.get("status", {})
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    started = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    limits = [name for container in containers for name in container.get("resources", {}).get("limits", ())]
    mounts = [mount["mountPath"] for container in containers for mount in container.get("volumeMounts", ())]
    return Pod(
        namespace=about["namespace"],
        name=about["name"],
        # kubelet knows a static pod by another UID than the API does.
        uid=about.get("annotations", {}).get(_MIRRORED_UID, about["uid"]),
        labels=about.get("labels", {}),
        selector=spec.get("nodeSelector", {}),
        of_daemon_set=any(owner["kind"] == "DaemonSet" for owner in about.get("ownerReferences", ())),
        finished=status.get("phase") in ("Succeeded", "Failed"),
        terminating="deletionTimestamp" in about,
        admitted="startTime" in status,
        wants_gpu=any(map(is_gpu_resource, limits)),
        mounts_plugin_folder=any(path.rstrip("/").endswith("/kubelet/device-plugins") for path in mounts),
        mig_strategy=_mig_strategy(containers),
        container_ids=tuple(
            status["containerID"].rpartition("/")[2] for status in started if status.get("containerID")
        ),
        container_names=tuple(container["name"] for container in spec["containers"]),
        claims=_claims(spec, status),
        problem=_problem(started),
    )


def _claims(spec: Json, status: Json) -> tuple[str, ...]:
    """A claim that was made from a template, or for an extended resource, has its name in the status."""
    entries = [*spec.get("resourceClaims", ()), *status.get("resourceClaimStatuses", ())]
    entries.append(status.get("extendedResourceClaimStatus", {}))
    names = (entry.get("source", entry).get("resourceClaimName") for entry in entries)  # `source` is from before 1.31
    return tuple(sorted(set(filter(None, names))))


def _problem(statuses: Sequence[Json]) -> PodProblem | None:
    """That of the first container that is not ready. Init containers come first, and are ready once they are done."""
    if not statuses:
        return PodProblem("has not started")
    for status in statuses:
        if status.get("ready"):
            continue
        name, state = status["name"], status.get("state", {})
        if ended := state.get("terminated") or status.get("lastState", {}).get("terminated"):
            return PodProblem(f"has a container, {name}, that exited with status {ended['exitCode']}", name)
        reason = state.get("waiting", {}).get("reason")
        return PodProblem(f"waits for its container {name}" + (f" ({reason})" if reason else ""))
    return None


def claim_drivers(claim: Json) -> set[str]:
    """The drivers whose devices a ResourceClaim has been given."""
    allocation = claim.get("status", {}).get("allocation", {})
    return {result["driver"] for result in allocation.get("devices", {}).get("results", ())}


def _mig_strategy(containers: Sequence[Json]) -> str:
    words = " ".join(
        word for container in containers for word in (*container.get("command", ()), *container.get("args", ()))
    )
    if flag := re.search(r"-mig-strategy[= ](\w+)", words):
        return flag[1]
    variables = {
        variable["name"]: variable.get("value", "") for container in containers for variable in container.get("env", ())
    }
    return str(variables.get("MIG_STRATEGY", ""))


def layout_files(configmap: Json) -> dict[str, str]:
    """NVIDIA's key, as its manager reads no other. Without that key, each YAML file in the ConfigMap."""
    data: dict[str, str] = configmap.get("data", {})
    if "config.yaml" in data:
        return {"config.yaml": data["config.yaml"]}
    return {key: text for key, text in data.items() if key.endswith((".yaml", ".yml"))}
