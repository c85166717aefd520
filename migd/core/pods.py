"""The pods of a node, and which of them are NVIDIA's own. Pure."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

DEPLOY = "nvidia.com/gpu.deploy."
PLUGIN_SWITCH = f"{DEPLOY}device-plugin"
# Those that NVIDIA's MIG manager pauses, and the DRA driver, which also lists devices only at its start.
_OPERANDS = ("device-plugin", "gpu-feature-discovery", "dcgm-exporter", "dcgm", "nvsm", "client", "dra-driver")
SWITCHES = tuple(DEPLOY + name for name in _OPERANDS)
PAUSED = "paused-for-mig-change"

_PLUGIN_LABELS = (("app", "nvidia-device-plugin-daemonset"), ("name", "nvidia-device-plugin-ds"))
_CHART_LABEL = ("app.kubernetes.io/name", "nvidia-device-plugin")
_RIVAL_LABEL = ("app", "nvidia-mig-manager")


@dataclass(frozen=True)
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

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def is_rival(self) -> bool:
        return _RIVAL_LABEL in self.labels.items()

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

    def ends_with(self, switches: Collection[str]) -> bool:
        """Whether its DaemonSet takes it off the node once these labels are no longer `true`."""
        return self.of_daemon_set and any(self.selector.get(key) == "true" for key in switches)


def is_gpu_resource(name: str) -> bool:
    """NVIDIA's network cards have resources under nvidia.com too."""
    return name.startswith(("nvidia.com/gpu", "nvidia.com/mig-"))


def to_pause(labels: Mapping[str, str]) -> list[str]:
    """Only `true` is paused. Any other value is somebody else's decision, and an absent label stays absent."""
    return [key for key in SWITCHES if labels.get(key) == "true"]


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
