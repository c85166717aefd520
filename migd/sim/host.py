"""A host whose /etc, /run, /sys, /proc and GPUs all live in one folder."""

import os
import shutil
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from migd.core import catalogue
from migd.core.errors import MigdError
from migd.sim import rules
from migd.sim.node import Node
from migd.system.bus import Bus
from migd.system.host import Host


class SimulatedHost(Host):
    simulated = True
    runs_hooks = False

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.node = Node(self.root)

    def nvml_library(self) -> object:
        from migd.sim.libnvml import Library

        return Library(self.node)

    def system_bus(self) -> Bus | None:
        return None

    def show_process(self, pid: int, command: str, cgroup: str = "/") -> None:
        """Put a real process on this node's process list, which is otherwise empty."""
        folder = self.path(f"/proc/{pid}")
        folder.mkdir()
        for name in ("fd", "fdinfo", "mountinfo", "status", "stat"):
            (folder / name).symlink_to(f"/proc/{pid}/{name}")
        (folder / "root").symlink_to(self.root)
        (folder / "comm").write_text(f"{command[:15]}\n")
        (folder / "cgroup").write_text(f"0::{cgroup}\n")

    def ask(self, argv: Sequence[str], timeout: float, environment: Mapping[str, str] | None = None) -> str:
        if list(argv) == ["getent", "passwd", str(os.getuid())] and (name := os.environ.get("USER")):
            return f"{name}:x"  # the node's one user is whoever simulates it
        raise MigdError(f"{argv[0]} is not simulated")

    def is_barred(self, device_file: str) -> bool:
        return self.node.may_open(self.node.read(), device_file.removeprefix("/dev/")) is False

    def require_root(self, purpose: str) -> None:
        pass

    def run(self, argv: list[str], timeout: float) -> tuple[int, str]:
        module = self.path("/sys/module/nvidia_drm")
        if argv[:3] == ["nvidia-smi", "-r", "-i"]:
            return rules.reset_gpus(self.node, argv[3].split(","))
        if argv == ["rmmod", module.name]:
            shutil.rmtree(module)
        elif argv == ["modprobe", module.name]:
            module.mkdir(exist_ok=True)
        else:
            return 127, f"{argv[0]} is not simulated"
        return 0, ""


def open_node(spec: str) -> SimulatedHost:
    """The node with these GPUs, made at first use and kept in the user's state folder."""
    keys = (model.key for model in catalogue.parse_models(spec))
    name = ",".join(f"{len(list(run))}x{key}" for key, run in groupby(keys))
    home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    host = SimulatedHost(home / "migd" / name)
    try:
        if not host.node.file.exists():
            host.node.create(spec)
    except OSError as error:
        raise MigdError(
            f"cannot keep the simulated node in {host.root}: {error.strerror}; set XDG_STATE_HOME"
        ) from None
    host.node.read()
    return host
