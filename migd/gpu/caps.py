"""The /dev/nvidia-caps nodes, through which a process gets access to one instance."""

import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from migd.core.errors import MigdError
from migd.core.model import Gpu
from migd.system import files, log
from migd.system.host import Host

FOLDER = "/dev/nvidia-caps"
LABEL_TIMEOUT = 10.0  # restorecon takes a fraction of a second, most of it to read the policy

CapabilityKey = tuple[int | None, int | None, int | None]  # the GPU's minor, instance id, compute id or None


def minors(host: Host) -> dict[CapabilityKey, int]:
    """The driver's fixed table of every capability that could exist."""
    table = files.kernel_text(host.path("/proc/driver/nvidia-caps/mig-minors"))
    rows = re.findall(r"gpu(\d+)/gi(\d+)(?:/ci(\d+))?/access (\d+)", table)
    return {(int(gpu), int(gi), int(ci) if ci else None): int(minor) for gpu, gi, ci, minor in rows}


def node(minor: int) -> str:
    return f"{FOLDER}/nvidia-cap{minor}"


def major(host: Host) -> int | None:
    found = re.search(r"(?m)^ *(\d+) nvidia-caps$", files.kernel_text(host.path("/proc/devices")))
    return int(found[1]) if found else None


def ensure_nodes(host: Host, gpus: Sequence[Gpu], table: dict[CapabilityKey, int]) -> None:
    """Make the nodes that are missing. The driver leaves that to its first client, too late for slurmd."""
    number = major(host)
    if number is None:
        return
    wanted = dict(_capabilities(gpus, table))
    if _make_missing(host, host.path(FOLDER), number, wanted):
        label(host)
    if host.container_has_dev():
        # The GPU Operator gives pods their files from there. That folder has the container's label, which they inherit.
        _make_missing(host, host.path(host.driver_root + FOLDER), number, wanted)


def _capabilities(gpus: Sequence[Gpu], table: dict[CapabilityKey, int]) -> Iterator[tuple[int, str]]:
    """The minor number of each instance, and its file below /proc/driver/nvidia/capabilities."""
    for gpu in gpus:
        for instance in gpu.instances:
            for compute in (None, *(compute.id for compute in instance.computes)):
                if (minor := table.get((gpu.minor, instance.id, compute))) is not None:
                    inner = "" if compute is None else f"ci{compute}/"
                    yield minor, f"gpu{gpu.minor}/mig/gi{instance.id}/{inner}access"


def _make_missing(host: Host, folder: Path, number: int, wanted: Mapping[int, str]) -> bool:
    """Says whether it made any. One that still belongs to the user of an earlier slice is made anew."""
    present, made = {path.name for path in folder.glob("*") if path.lstat().st_uid == os.geteuid()}, False
    for minor, capability in wanted.items():
        path = folder / os.path.basename(node(minor))
        if path.name not in present:
            made |= _make(host, path, os.makedev(number, minor), capability)
    return made


def _make(host: Host, path: Path, device: int, capability: str) -> bool:
    policy = files.kernel_text(host.path(f"/proc/driver/nvidia/capabilities/{capability}"))
    if re.search(r"DeviceFileModify: *0", policy):
        return False
    mode = re.search(r"DeviceFileMode: *(\d+)", policy)
    try:
        files.make_folder(path.parent)
        path.unlink(missing_ok=True)
        os.mknod(path, stat.S_IFCHR, device)
        path.chmod(int(mode[1]) & 0o666 if mode else 0o444)
    except FileExistsError:
        return False
    except OSError as error:
        log.warning(f"cannot create device nodes in {path.parent}: {error.strerror}")
        return False
    return True


def label(host: Host) -> None:
    """Under SELinux a new node is a `device_t`, which confined users and containers may not open."""
    if program := host.find_program("restorecon"):  # it does nothing where SELinux is off
        try:
            host.ask([str(program), "-R", str(host.path(FOLDER))], LABEL_TIMEOUT)
        except MigdError as error:
            log.warning(f"the nodes in {FOLDER} may lack their SELinux label: {error}")
