"""The settings. A setting `some_name` is the key MIGD_SOME_NAME in /etc/migd.conf and in the environment."""

import re
from collections.abc import Callable, Mapping
from dataclasses import field
from enum import Enum
from typing import Any

from migd.core.entries import Device, parse_devices
from migd.core.errors import Trouble
from migd.core.frozen import frozen
from migd.core.sizes import parse_size
from migd.core.times import seconds

CONF = "/etc/migd.conf"
DROP_INS = "/etc/migd.conf.d"
CONFIG_FILE = "/etc/migd/config.yaml"
CONFIG_FOLDER = "/etc/migd/config.d"
OWN_LABELS = f"{CONFIG_FOLDER}/migd-set.yaml"  # the one file of layouts that migd writes
HOOKS_FILE = "/etc/migd/hooks.yaml"
ENVIRONMENT = "the environment"

# nvidia-mig-manager's login script exports these to every shell. Its hooks would fight migd's own work.
MIG_MANAGER_FOLDER = "/etc/nvidia-mig-manager"
MIG_MANAGER_FILES = tuple(
    f"{MIG_MANAGER_FOLDER}/{name}.yaml"
    for name in ("config", "config-default", "hooks", "hooks-default", "hooks-minimal")
)

PERSISTENCED = "nvidia-persistenced.service"
KUBELET_UNITS = tuple(
    f"{name}.service"
    for name in ("kubelet", "k3s", "k3s-agent", "rke2-server", "rke2-agent", "snap.microk8s.daemon-kubelite")
)
# What these start are jobs, whatever their KillMode says. migd.service is ordered before each of them.
SCHEDULER_UNITS = ("slurmd.service", *KUBELET_UNITS, "docker.service", "containerd.service", "crio.service")
_DCGM = "nvidia-dcgm dcgm cuda-dcgm nvidia-dcgm-exporter dcgm-exporter"
_NVSM = "nvsm nvsm-core nvsm-mqtt nvsm-api-gateway nvsm-notifier"
_DNS_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_UNIT = r"\w[\w:.\\-]{0,120}(@[\w:\\-][\w:.\\-]{0,120})?"
_PATTERN = r"[\w:.\\@*?!\[\]-]{1,255}"  # the characters that systemctl passes on unescaped
_UNIT_KINDS = (".service", ".socket", ".timer", ".path", ".target")


def boolean(text: str) -> bool:
    if text.lower() not in ("yes", "true", "t", "on", "1", "no", "false", "f", "off", "0"):
        raise ValueError("must be yes or no")
    return text.lower() in ("yes", "true", "t", "on", "1")


def _deadline(text: str) -> float:
    if not seconds(text):
        raise ValueError("must be more than 0")
    return seconds(text)


def is_pattern(unit: str) -> bool:
    """Whether a name from `unit_names` stands for all the units that it matches."""
    return any(mark in unit for mark in "*?[")


def unit_names(text: str) -> tuple[str, ...]:
    """As in systemctl, a pattern gets no suffix, so that `vllm.*` can mean a service with its socket."""
    units = text.replace(",", " ").split()
    if not all(re.fullmatch(_PATTERN if is_pattern(unit) else _UNIT, unit, re.ASCII) for unit in units):
        raise ValueError("must be unit names or patterns with spaces between")
    return tuple(unit if is_pattern(unit) or unit.endswith(_UNIT_KINDS) else f"{unit}.service" for unit in units)


def _drift_action(text: str) -> str:
    if text.lower() not in ("report", "repair"):
        raise ValueError("must be report or repair")
    return text.lower()


class SlurmMode(Enum):
    ABSENT = ""  # jobs are protected, and nothing is drained or restarted
    NO = "no"
    YES = "yes"
    DYNAMIC = "dynamic"  # the node registers itself, with `slurmd -Z`


def _slurm_mode(text: str) -> SlurmMode:
    if text.lower() == SlurmMode.DYNAMIC.value:
        return SlurmMode.DYNAMIC
    try:
        return SlurmMode.YES if boolean(text) else SlurmMode.NO
    except ValueError:
        raise ValueError("must be yes, no or dynamic") from None


def _label_key(text: str) -> str:
    if not re.fullmatch(rf"({_DNS_NAME}/)?[A-Za-z0-9]([\w.-]{{0,61}}[A-Za-z0-9])?", text, re.ASCII):
        raise ValueError("must be the key of a node label, such as nvidia.com/mig.config")
    return text


def _configmap(text: str) -> str:
    if not re.fullmatch(f"{_DNS_NAME}/{_DNS_NAME}", text):
        raise ValueError("must be namespace/name")
    return text


def _memory(text: str) -> float:
    if (size := 0.0 if text == "0" else parse_size(text)) is None:
        raise ValueError("must be a size such as 40gb, or 0")
    return size


def _absolute_path(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError("must be an absolute path")
    return text


def _setting(default: Any, parse: Callable[[str], object]) -> Any:
    return field(default=default, metadata={"parse": parse})


@frozen
class Settings:
    selected_config: str = _setting("", str)
    config_file: str = _setting("", str)
    hooks_file: str = _setting("", str)
    mode_only: bool = _setting(False, boolean)
    rolling: bool = _setting(False, boolean)
    ignore_gpus: tuple[Device, ...] = _setting((), parse_devices)
    stop_units: tuple[str, ...] = _setting(unit_names(f"{_DCGM} {_NVSM}"), unit_names)
    reset_stop_units: tuple[str, ...] = _setting((PERSISTENCED,), unit_names)
    restart_units: tuple[str, ...] = _setting((), unit_names)
    unload_drm: bool = _setting(False, boolean)
    allow_reboot: bool = _setting(False, boolean)
    drift_interval: float | None = _setting(None, seconds)
    drift_action: str = _setting("report", _drift_action)
    driver_wait: float = _setting(120.0, seconds)
    driver_timeout: float = _setting(60.0, _deadline)  # a cold A100 node has taken over 25 s to attach
    hook_timeout: float = _setting(120.0, _deadline)
    unit_timeout: float = _setting(120.0, _deadline)  # longer than systemd's own 90 s
    lock_timeout: float = _setting(300.0, _deadline)
    pool_max_time: float = _setting(0.0, seconds)
    pool_user_memory: float = _setting(0.0, _memory)
    pool_hold_after: float = _setting(4 * 3600.0, seconds)
    cdi: bool = _setting(True, boolean)
    slurm: SlurmMode = _setting(SlurmMode.ABSENT, _slurm_mode)
    slurm_short_types: bool = _setting(False, boolean)
    slurm_cores: bool = _setting(False, boolean)
    kubernetes: bool | None = _setting(None, boolean)  # None: pods are protected, and nothing is written to the cluster
    kubeconfig: str = _setting("", _absolute_path)
    node_label: str = _setting("", _label_key)
    configmap: str = _setting("", _configmap)
    driver_root: str = _setting("", _absolute_path)
    metrics_file: str = _setting("", str)

    origins: Mapping[str, str] = field(default_factory=dict)  # where each value that was given came from
    files: Mapping[str, str] = field(default_factory=dict)  # the file that has the last word on each, if any has
    overridden: tuple[str, ...] = ()  # one sentence for each line of the file that the environment outranks
    problems: tuple[str, ...] = ()
    trouble: Trouble = Trouble.OTHER  # why the file cannot be read, if that is the problem
    warnings: tuple[str, ...] = ()
    emptied: Mapping[str, str] = field(default_factory=dict)  # by file, those problems that a reload or a switch ends
    kept: frozenset[str] = frozenset()  # the settings that have their stored value because of a problem
    unknown: frozenset[str] = frozenset()  # those that cannot be read and have no stored value

    @property
    def lasting_problems(self) -> list[str]:
        """Those that only an edit ends."""
        return [problem for problem in self.problems if problem not in self.emptied.values()]

    @property
    def probe_interval(self) -> float:
        """Metrics and repairs both promise that somebody looks. 0 means never."""
        if self.drift_interval is not None:
            return self.drift_interval
        return 300.0 if self.metrics_file or self.drift_action == "repair" else 0.0

    @property
    def why_no_pool(self) -> str:
        if self.mode_only:
            return "a pool cannot work with MIGD_MODE_ONLY, under which another program makes the slices"
        scheduler = "Slurm" if self.manages_slurm else "Kubernetes" if self.manages_kubernetes else ""
        return scheduler and f"a pool cannot work beside {scheduler}, which needs fixed slices"

    @property
    def manages_slurm(self) -> bool:
        return self.slurm in (SlurmMode.YES, SlurmMode.DYNAMIC)

    @property
    def manages_kubernetes(self) -> bool:
        """Following a node label implies it, unless it is turned off in so many words."""
        return bool(self.node_label) if self.kubernetes is None else self.kubernetes


PARSERS: dict[str, Callable[[str], object]] = {
    name: setting.metadata["parse"] for name, setting in Settings.__dataclass_fields__.items() if setting.metadata
}
KEYS = {f"MIGD_{name.upper()}": name for name in PARSERS}
ALIASES = {
    "MIG_PARTED_SELECTED_CONFIG": "selected_config",
    "MIG_PARTED_CONFIG_FILE": "config_file",
    "MIG_PARTED_HOOKS_FILE": "hooks_file",
    "MIG_PARTED_MODE_CHANGE_ONLY": "mode_only",
}
NAMES = ALIASES | KEYS  # the setting that each key stands for, in rising rank
UNIT_LISTS = tuple(name for name, parse in PARSERS.items() if parse is unit_names)
LISTS = ("ignore_gpus", *UNIT_LISTS)


def parse_value(name: str, text: str) -> object:
    """No text means the default, except that an empty list of units means none."""
    if not text.replace("\t", " ").isprintable():
        raise ValueError("must be printable text in UTF-8")
    return PARSERS[name](text) if text or name in UNIT_LISTS else getattr(Settings, name)
