"""The /dev/nvidia-caps nodes, through which a process gets access to one instance."""

import os
import re
import stat
from collections.abc import Sequence

from migd.core.model import Gpu
from migd.system import files, log
from migd.system.host import Host

FOLDER = "/dev/nvidia-caps"

Key = tuple[int | None, int | None, int | None]  # the GPU's minor, instance id, compute id or None


def minors(host: Host) -> dict[Key, int]:
    """The driver's fixed table of every capability that could exist."""
    table = files.kernel_text(host.path("/proc/driver/nvidia-caps/mig-minors"))
    rows = re.findall(r"gpu(\d+)/gi(\d+)(?:/ci(\d+))?/access (\d+)", table)
    return {(int(gpu), int(gi), int(ci) if ci else None): int(minor) for gpu, gi, ci, minor in rows}


def node(minor: int) -> str:
    return f"{FOLDER}/nvidia-cap{minor}"


def major(host: Host) -> int | None:
    found = re.search(r"(?m)^ *(\d+) nvidia-caps$", files.kernel_text(host.path("/proc/devices")))
    return int(found[1]) if found else None


def ensure_nodes(host: Host, gpus: Sequence[Gpu], table: dict[Key, int]) -> None:
    """Make the nodes that are missing. The driver leaves that to its first client, too late for slurmd."""
    number = major(host)
    if number is None:
        return
    present = {path.name for path in host.path(FOLDER).glob("*")}
    for gpu in gpus:
        for instance in gpu.instances:
            for compute in (None, *(compute.id for compute in instance.computes)):
                minor = table.get((gpu.minor, instance.id, compute))
                if minor is not None and os.path.basename(node(minor)) not in present:
                    inner = "" if compute is None else f"ci{compute}/"
                    _make(host, number, minor, f"gpu{gpu.minor}/mig/gi{instance.id}/{inner}access")


def _make(host: Host, number: int, minor: int, capability: str) -> None:
    policy = files.kernel_text(host.path(f"/proc/driver/nvidia/capabilities/{capability}"))
    if re.search(r"DeviceFileModify: *0", policy):
        return
    mode, path = re.search(r"DeviceFileMode: *(\d+)", policy), host.path(node(minor))
    try:
        files.make_folder(path.parent)
        os.mknod(path, stat.S_IFCHR, os.makedev(number, minor))
        path.chmod(int(mode[1]) & 0o666 if mode else 0o444)
    except FileExistsError:
        pass
    except OSError as error:
        log.warning(f"cannot create device nodes in {path.parent}: {error.strerror}")
