"""What migd remembers of Kubernetes. Reading it takes no network, so the boot can rely on it."""

import os
from dataclasses import dataclass, field

from migd.core.settings import Settings
from migd.state import store
from migd.state.node import DaemonInfo
from migd.state.store import RUNTIME, STATE, Record
from migd.system import process
from migd.system.host import Host

LABEL_SOURCE = "the node label"
KUBELET_ROOTS = ("/var/lib/kubelet", "/var/snap/microk8s/common/var/lib/kubelet")


@dataclass
class NodeLabel(Record):
    """The label that selects the layout, as last seen. An empty value means that the node has no such label."""

    PATHS = (f"{STATE}/node-label.json", f"{RUNTIME}/node-label.json")
    key: str = ""
    value: str = ""
    node: str = ""


@dataclass
class ConfigMap(Record):
    """The layouts of MIGD_CONFIGMAP, as last seen."""

    PATHS = (f"{STATE}/configmap.json", f"{RUNTIME}/configmap.json")
    name: str = ""
    files: dict[str, str] = field(default_factory=dict)


@dataclass
class WatchTrouble(Record):
    """Why the daemon cannot follow the cluster just now."""

    PATHS = (f"{RUNTIME}/watch.json",)
    node: str = ""
    configmap: str = ""


def followed_label(settings: Settings) -> str:
    """MIGD_KUBERNETES=no turns this off with all the rest."""
    return settings.node_label if settings.kubernetes is not False else ""


def followed_configmap(settings: Settings) -> str:
    return settings.configmap if settings.kubernetes is not False else ""


def node_label(host: Host, settings: Settings) -> NodeLabel:
    """Empty unless it is of the key that is followed now."""
    key = followed_label(settings)
    stored = store.load(host, NodeLabel) if key else NodeLabel()
    return stored if stored.key == key else NodeLabel()


def configmap_files(host: Host, settings: Settings) -> dict[str, str]:
    """Each text under a name for messages."""
    name = followed_configmap(settings)
    stored = store.load(host, ConfigMap) if name else ConfigMap()
    files = sorted(stored.files.items()) if stored.name == name else []
    return {f"ConfigMap {name}/{key}": text for key, text in files}


def watch_trouble(host: Host) -> list[str]:
    """Why the node's label or the ConfigMap may be newer than what the running daemon has of them."""
    stored = store.load(host, WatchTrouble)
    texts = [text for text in (stored.node, stored.configmap) if text]
    return texts if texts and process.alive(store.load(host, DaemonInfo).process) else []


def followed_paths(settings: Settings) -> list[str]:
    """The stored files that are inputs, like the conf."""
    paths = list(NodeLabel.PATHS if followed_label(settings) else ())
    return paths + list(ConfigMap.PATHS if followed_configmap(settings) else ())


def has_kubelet(host: Host) -> bool:
    """Whatever its --root-dir, kubelet keeps its device plugins' folder in one of these. Every node asks this."""
    return any(os.path.exists(host.path(root)) for root in KUBELET_ROOTS)
