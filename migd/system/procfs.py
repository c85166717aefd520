"""The host's processes and mounts, as /proc shows them. No call here can wait for a file server."""

import os
import re
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from migd.core.errors import printable
from migd.system.files import kernel_text
from migd.system.host import Host

_POD_CGROUP = re.compile(r"kubepods|/k8s\.io/")
_AT_UID = 11  # in the auxiliary vector


class Mount(NamedTuple):
    point: str
    kind: str
    source: str
    options: list[str]


def pids(host: Host) -> list[int]:
    return sorted(int(name) for name in os.listdir(host.path("/proc")) if name.isdecimal())


def text(host: Host, pid: int | str, name: str) -> str:
    return kernel_text(host.path(f"/proc/{pid}/{name}"))


def command(host: Host, pid: int) -> str:
    return printable(text(host, pid, "comm"))


def command_line(host: Host, pid: int) -> str:
    return printable(text(host, pid, "cmdline").replace("\0", " ").strip()) or command(host, pid)


def hosts_own(host: Host, *commands: str) -> list[int]:
    """The processes of these names that can be taken at their name."""
    return [pid for pid in pids(host) if command(host, pid) in commands and is_hosts_own(host, pid)]


def is_hosts_own(host: Host, pid: int) -> bool:
    """Whether a process is root's, on the host itself or in the driver's container. Only then is its name believed."""
    trusted_users = (0, os.geteuid())
    if not (owner := uid(host, pid)) or int(owner) not in trusted_users or _starter(host, pid) not in trusted_users:
        return False
    try:
        its_root = os.stat(host.path(f"/proc/{pid}/root"))
    except PermissionError:
        its_root = os.stat(host.root)  # not knowing must not make a scheduler look absent
    except OSError:
        return False
    with suppress(OSError):
        if host.driver_root and os.path.samestat(its_root, os.stat(host.path(host.driver_root))):
            return True
    has_own_pids = re.search(r"(?m)^NSpid:\t\d+\t", text(host, pid, "status"))
    return os.path.samestat(its_root, os.stat(host.root)) and not has_own_pids and not is_in_a_pod(host, pid)


def _starter(host: Host, pid: int) -> int:
    """Who started its program. Anybody can run sudo through a link of any name, and sudo then makes itself root's."""
    try:
        facts = dict(struct.iter_unpack("LL", host.path(f"/proc/{pid}/auxv").read_bytes()))
    except (OSError, struct.error):
        return 0
    return int(facts.get(_AT_UID, 0))


def is_in_a_pod(host: Host, pid: int) -> bool:
    group = cgroup(host, pid)
    return bool(_POD_CGROUP.search(group)) and not group.startswith("/user.slice/")  # users name their own cgroups


def uid(host: Host, pid: int) -> str:
    found = re.search(r"(?m)^Uid:\s*(\d+)", text(host, pid, "status"))
    return found[1] if found else ""


def is_stopped(host: Host, pid: int) -> bool:
    return text(host, pid, "stat").rpartition(")")[2].split()[:1] == ["T"]


def started(host: Host, pid: int) -> float | None:
    """In seconds since the epoch."""
    fields = text(host, pid, "stat").rpartition(")")[2].split()
    if len(fields) < 20:
        return None
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return float(round(time.time() - age))


def cgroup(host: Host, pid: int | str) -> str:
    lines = text(host, pid, "cgroup")
    found = re.search(r"(?m)^\d+:name=systemd:(/.+)$", lines) or re.search(r"(?m)^0::(.*)$", lines)
    return found[1] if found else ""


def unit_of(group: str) -> str:
    return next((part for part in group.split("/") if part.endswith((".service", ".scope"))), "")


def mounts(host: Host, pid: int | str) -> dict[str, Mount]:
    """What a process has mounted, by id, oldest first."""
    found = {}
    # Not splitlines(), which also splits at characters that the kernel leaves as they are in a name.
    for line in filter(None, text(host, pid, "mountinfo").split("\n")):
        before, _, after = line.partition(" - ")
        number, _, _, _, point, *_ = before.split(" ")
        kind, source, options = after.split(" ", 2)
        found[number] = Mount(point.replace("\\040", " "), kind, source, options.split(","))
    return found


def outlasts_reboot(host: Host, folder: str) -> bool:
    """Whether what is written to this folder goes to a disk, and not only to memory."""
    table = mounts(host, "self").values()

    def mount_of(path: str) -> Mount | None:
        above = [mount for mount in table if Path(path).is_relative_to(mount.point)]
        return max(reversed(above), key=lambda mount: len(mount.point), default=None)

    def in_memory(mount: Mount) -> bool:
        return mount.kind in ("tmpfs", "ramfs", "rootfs") or mount.source.startswith(("/dev/ram", "/dev/zram"))

    mount = mount_of(os.path.join("/", os.path.relpath(os.path.realpath(host.path(folder)), host.root)))
    if not mount or in_memory(mount):
        return False
    # A diskless image is often an overlay whose writable layer is in memory.
    uppers = [option.partition("=")[2] for option in mount.options if option.startswith("upperdir=")]
    # One that seems to lie on the overlay itself was mounted out of sight by an initramfs, as in a live image.
    # A relative path is on no mount of ours, and is no sign of memory: a host gave this machine its root.
    return not any(upper == mount or in_memory(upper) for upper in map(mount_of, uppers) if upper)


def sees(host: Host, pid: str, path: Path) -> bool:
    """Whether a process, inside its sandbox, finds the same file at this path as we do."""
    for step in _symlink_chain(path):
        try:
            ours = os.lstat(step)
        except OSError:
            return True  # there is nothing for it to miss
        try:
            theirs = os.lstat(f"{host.path(f'/proc/{pid}/root')}{step}")
        except PermissionError:
            return True  # only root can tell
        except OSError:
            return not host.path(f"/proc/{pid}/root").exists()
        if not os.path.samestat(ours, theirs):
            return False
    return True


def may_write(host: Host, pid: str, folder: Path) -> bool:
    """False only if that process's sandbox is known to keep it from writing there."""
    root = host.path(f"/proc/{pid}/root")
    if not os.access(root, os.R_OK) or not os.access(folder, os.W_OK):
        return True
    return sees(host, pid, folder) and os.access(f"{root}{os.path.realpath(folder)}", os.W_OK)


def _symlink_chain(path: Path) -> Iterator[str]:
    """Followed by hand: below /proc/PID/root the kernel would resolve an absolute link from our root, not theirs."""
    step = os.path.abspath(path)
    for _ in range(40):  # the kernel's own limit
        folder = os.path.realpath(os.path.dirname(step))
        step = os.path.join(folder, os.path.basename(step))
        yield step
        if not os.path.islink(step):
            return
        step = os.path.join(folder, os.readlink(step))


def members(host: Host, group: str) -> list[int]:
    """The processes in a cgroup, under either version of the hierarchy."""
    return [int(pid) for pid in kernel_text(cgroup_folder(host, group) / "cgroup.procs").split()]


def cgroup_folder(host: Host, group: str) -> Path:
    """In the hierarchy in which systemd keeps its units."""
    legacy = host.path("/sys/fs/cgroup/systemd")
    return (legacy if (legacy / "tasks").exists() else legacy.parent) / group.lstrip("/")
