"""Kubernetes: clear NVIDIA's own containers out of a change's way, and count allocated devices as busy.

kubelet is stopped like any listed unit, so the journal brings it back whatever happens. It then restarts the
containers, and they see the new layout.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from migd.consumers.protocol import Consumer
from migd.core.blockers import Allocation, Impact, Inspection
from migd.core.errors import MigdError
from migd.edges import log, procfs
from migd.edges.machine import Machine

ALLOCATIONS = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
_HELPER_POD = re.compile(r"(device-plugin|feature-discovery|dcgm)(?!.*mps)")
_HELPER_IMAGE = re.compile(r"/(k8s-device-plugin|gpu-feature-discovery|dcgm-exporter)[:@]")


class Kubernetes(Consumer):
    name = "kubernetes"

    def __init__(self, machine: Machine) -> None:
        self._machine, self._host = machine, machine.host

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        if not self._runtime_is_up():
            return found
        with _understanding():
            given = self._given()
            pods = self._crictl("pods", "--output", "json")["items"]
            allocations = tuple(
                Allocation(f"pod {about['namespace']}/{about['name']}", frozenset(given.get(about["uid"], ())))
                for about in (pod["metadata"] for pod in pods if pod["state"] == "SANDBOX_READY")
            )
            groups = {procfs.cgroup(self._host, pid) for _, pid in self._helpers()} - {"", "/"}
        helpers = {pid for pid in procfs.pids(self._host) if procfs.cgroup(self._host, pid) in groups}
        return replace(
            found,
            allocations=found.allocations + allocations,
            will_stop=found.will_stop | helpers,
            stop_units=(*found.stop_units, "kubelet.service"),
            prepares=True,
        )

    def prepare(self, impact: Impact, found: Inspection) -> None:
        if not self._runtime_is_up():
            return
        with _understanding():
            containers = [container for container, _ in self._helpers()]
        for container in containers:
            self._host.ask(["crictl", "stop", "--timeout", "10", container], self._machine.settings.hook_timeout)
            log.info(f"stopped container {container[:13]}")

    def _runtime_is_up(self) -> bool:
        return procfs.any_runs(self._host, "kubelet", "containerd", "containerd-shim", "crio", "conmon")

    def _crictl(self, *args: str) -> Any:
        return json.loads(self._host.ask(["crictl", *args], self._machine.settings.hook_timeout))

    def _given(self) -> dict[str, set[str]]:
        """The UUIDs that kubelet has given to each pod. Pods that have ended may linger here."""
        path = self._host.path(ALLOCATIONS)
        entries = json.loads(path.read_bytes())["Data"]["PodDeviceEntries"] if path.exists() else None
        found: dict[str, set[str]] = {}
        for entry in entries or ():
            ids = entry["DeviceIDs"]
            listed = [each for group in ids.values() for each in group] if isinstance(ids, dict) else ids
            found.setdefault(entry["PodUID"], set()).update(each.partition("::")[0] for each in listed)  # if shared
        return found

    def _helpers(self) -> Iterator[tuple[str, int]]:
        """The id and process of each device plugin, feature discovery and exporter. A pod with a GPU is never one."""
        workloads = self._given()
        for container in self._crictl("ps", "--output", "json")["containers"]:
            labels = container["labels"]
            if _HELPER_POD.search(labels.get("io.kubernetes.pod.name", "")):
                details = self._crictl("inspect", "--output", "json", container["id"])
                images = f"{details['status']['image']['image']} {details['status']['imageRef']}"
                if _HELPER_IMAGE.search(images) and labels.get("io.kubernetes.pod.uid") not in workloads:
                    yield container["id"], int(details["info"]["pid"])


@contextmanager
def _understanding() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise MigdError(f"cannot understand crictl or {ALLOCATIONS}: {error!r}") from None
