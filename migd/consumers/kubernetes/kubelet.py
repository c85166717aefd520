"""The kubelet of this machine: whether it runs, where its files are, and what it says of devices."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from migd.consumers.kubernetes import podresources
from migd.consumers.kubernetes.objects import Pod
from migd.consumers.kubernetes.offers import Offers
from migd.consumers.kubernetes.podresources import Grant, Listing
from migd.core.errors import ClusterOutage, MigdError, printable
from migd.core.frozen import frozen
from migd.state.cluster import KUBELET_ROOTS, has_kubelet
from migd.system import files, procfs
from migd.system.host import Host

T = TypeVar("T")

TIMEOUT = 5.0  # it answers in milliseconds
KUBECONFIGS = (
    "/etc/kubernetes/kubelet.conf",  # kubeadm
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    "/var/snap/microk8s/current/credentials/kubelet.config",
    "/var/lib/kubelet/kubeconfig",  # EKS
)
# k3s and MicroK8s run kubelet inside a larger program.
_COMMANDS = ("kubelet", "k3s-server", "k3s-agent", "kubelite")
_SOCKET, _CHECKPOINT = "pod-resources/kubelet.sock", "device-plugins/kubelet_internal_checkpoint"
_DRA_CHECKPOINT = "dra_manager_state"
_POD_LOGS = "/var/log/pods"
_LOG_TAIL, _MOST_QUOTED = 8192, 400  # the Node's condition has room for 1000 characters in all
# The runtime's time and stream, then klog's time and place. With them, each crash would make a new message and event.
_LOG_PREFIX = re.compile(r"^\S+ std(?:out|err) [FP] ?(?:[IWEF]\d{4} [^\]]*\] )?")


@frozen
class Kubelet:
    host: Host
    pid: int | None  # None if no such process was found

    def flag(self, name: str) -> str:
        """The value of one of its flags. k3s takes them as --kubelet-arg=NAME=VALUE."""
        words = procfs.text(self.host, self.pid, "cmdline") if self.pid else ""
        found = re.search(rf"(?:--|--kubelet-arg[=\0]){name}[=\0]([^\0]+)", words)
        return found[1] if found else ""

    def is_up(self) -> bool:
        """Whether it, or a pod that it started, may be running. At boot neither is."""
        if self.pid or any(procfs.is_in_a_pod(self.host, pid) for pid in procfs.pids(self.host)):
            return True
        # Some other distribution's program may hold kubelet. The socket's file outlasts a reboot, its listener not.
        import socket

        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(TIMEOUT)
            probe.connect(str(self._file(_SOCKET)))
            return True
        return False

    def kubeconfig(self) -> Path | None:
        """Its own flag comes first, since another distribution may have left a file behind."""
        paths = (self.host.path(name) for name in (self.flag("kubeconfig"), *KUBECONFIGS) if name)
        return next((path for path in paths if os.path.isfile(path)), None)

    def listing(self) -> Listing:
        return self._ask("List", podresources.parse_list)

    def offers(self) -> Offers:
        return self._ask("GetAllocatableResources", podresources.parse_allocatable)

    def checkpoint(self) -> list[Grant]:
        """By pod UID. kubelet leaves deleted pods in the file, so only those that still have a folder count."""
        return [grant for grant in self._read(_CHECKPOINT, podresources.parse_checkpoint) if self._has_pod(grant.pod)]

    def prepared_claims(self) -> list[tuple[str, str]]:
        """Each pod's UID, and its claim's driver. Unlike `listing`, this has those of init containers."""
        claims = self._read(_DRA_CHECKPOINT, podresources.parse_dra_checkpoint)
        return [(uid, driver) for uid, driver in claims if self._has_pod(uid)]

    def last_words(self, pod: Pod, container: str) -> str:
        """The end of the log of a container that has exited. kubelet's credentials may not ask the API for it."""
        folder = self.host.path(f"{_POD_LOGS}/{pod.namespace}_{pod.name}_{pod.uid}/{container}")
        for path in sorted(folder.glob("*.log"), key=lambda path: (len(path.name), path.name), reverse=True):
            with suppress(OSError), open(files.open_file(path), "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_TAIL))
                lines = file.read(_LOG_TAIL).decode(errors="replace").splitlines()
                if said := [text for line in lines if (text := _LOG_PREFIX.sub("", line).strip())]:
                    return printable(said[-1][:_MOST_QUOTED])
        return ""

    def pod_names(self) -> dict[str, str]:
        """namespace/name by UID, with no question to the API. A pod is missing until it has had a sandbox."""
        folders = (path.name.split("_") for path in self.host.path(_POD_LOGS).glob("*_*_*"))
        return {uid: f"{namespace}/{name}" for namespace, name, uid, *_ in folders}

    def _has_pod(self, uid: str) -> bool:
        return os.path.exists(self._file(f"pods/{uid}"))

    def _read(self, name: str, parse: Callable[[bytes], list[T]]) -> list[T]:
        path = self._file(name)
        try:
            return parse(files.content(path))
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            raise MigdError(f"cannot tell which devices pods have: {path}: {error}") from None

    def _file(self, name: str) -> Path:
        paths = [self.host.path(f"{root}/{name}") for root in (self.flag("root-dir"), *KUBELET_ROOTS) if root]
        return next((path for path in paths if os.path.exists(path)), paths[0])

    def _ask(self, method: str, parse: Callable[[bytes], T]) -> T:
        path = self._file(_SOCKET)
        try:
            return parse(podresources.call(path, f"/v1.PodResourcesLister/{method}", TIMEOUT))
        except (OSError, ValueError) as error:
            raise ClusterOutage(
                f"kubelet does not answer at {path}: {getattr(error, 'strerror', None) or error}"
            ) from None


def find(host: Host) -> Kubelet:
    """Its flags say which credentials root uses."""
    return Kubelet(host, next(iter(procfs.hosts_own(host, *_COMMANDS)), None))


def is_up(host: Host) -> bool:
    return has_kubelet(host) and find(host).is_up()
