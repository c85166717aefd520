"""The Kubernetes API's JSON objects, as far as migd reads them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from migd.core.pods import Pod, is_gpu_resource

Json = dict[str, Any]

MANAGER = "migd"  # the name under which the API server records the fields that migd sets
_MIRRORED_UID = "kubernetes.io/config.mirror"


class Node(NamedTuple):
    name: str
    uid: str
    version: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    cordoned: bool
    cordoned_by: frozenset[str]  # as far as the API server has recorded that
    allocatable: Mapping[str, str]
    conditions: Mapping[str, Json]  # by type


def node(data: Json) -> Node:
    about, status = data["metadata"], data.get("status", {})
    cordoners = [each for each in about.get("managedFields", ()) if _has_set_cordon(each)]
    return Node(
        name=about["name"],
        uid=about["uid"],
        version=about["resourceVersion"],
        labels=about.get("labels", {}),
        annotations=about.get("annotations", {}),
        cordoned=data.get("spec", {}).get("unschedulable", False),
        cordoned_by=frozenset(each.get("manager", "") for each in cordoners),
        allocatable=status.get("allocatable", {}),
        conditions={each["type"]: each for each in status.get("conditions", ())},
    )


def _has_set_cordon(entry: Json) -> bool:
    return "f:unschedulable" in entry.get("fieldsV1", {}).get("f:spec", {})


def pod(data: Json) -> Pod:
    about, spec, status = data["metadata"], data["spec"], data.get("status", {})
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    started = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    limits = [name for each in containers for name in each.get("resources", {}).get("limits", ())]
    mounts = [mount["mountPath"] for each in containers for mount in each.get("volumeMounts", ())]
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
        container_ids=tuple(each["containerID"].rpartition("/")[2] for each in started if each.get("containerID")),
    )


def _mig_strategy(containers: Sequence[Json]) -> str:
    words = " ".join(word for each in containers for word in (*each.get("command", ()), *each.get("args", ())))
    if flag := re.search(r"--mig-strategy[= ](\w+)", words):
        return flag[1]
    variables = {variable["name"]: variable.get("value", "") for each in containers for variable in each.get("env", ())}
    return str(variables.get("MIG_STRATEGY", ""))


def layout_files(configmap: Json) -> dict[str, str]:
    """NVIDIA's key, as its manager reads no other. Without that key, each YAML file in the ConfigMap."""
    data: dict[str, str] = configmap.get("data", {})
    if "config.yaml" in data:
        return {"config.yaml": data["config.yaml"]}
    return {key: text for key, text in data.items() if key.endswith((".yaml", ".yml"))}
