"""What the kernel says about GPUs and their driver, with no call into the driver."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from migd.edges.files import kernel_text
from migd.edges.host import Host

_NVIDIA = "0x10de"


class PciGpu(NamedTuple):
    address: str
    pci_id: int
    subsystem: int
    driver: str


def device_folder(host: Host, address: str) -> Path:
    return host.path("/sys/bus/pci/devices") / address


def _nvidia_devices(host: Host, class_prefix: str) -> list[Path]:
    return [
        folder
        for folder in sorted(host.path("/sys/bus/pci/devices").glob("*"))
        if kernel_text(folder / "vendor") == _NVIDIA and kernel_text(folder / "class").startswith(class_prefix)
    ]


def gpus(host: Host) -> list[PciGpu]:
    def pair(folder: Path, prefix: str) -> int:
        device, vendor = (int(kernel_text(folder / f"{prefix}{name}") or "0", 16) for name in ("device", "vendor"))
        return device << 16 | vendor

    return [
        PciGpu(
            folder.name,
            pair(folder, ""),
            pair(folder, "subsystem_"),
            os.path.basename(os.readlink(folder / "driver")) if (folder / "driver").is_symlink() else "",
        )
        for folder in _nvidia_devices(host, "0x03")
        if not (folder / "physfn").is_symlink()
    ]


def foreign(host: Host) -> dict[str, str]:
    """By address, the driver of each NVIDIA GPU that is bound to another one, such as vfio-pci."""
    return {gpu.address: gpu.driver for gpu in gpus(host) if gpu.driver not in ("", "nvidia")}


def has_nvswitch(host: Host) -> bool:
    return bool(_nvidia_devices(host, "0x0680"))


def numa_node(host: Host, address: str) -> int | None:
    text = kernel_text(device_folder(host, address) / "numa_node")
    return int(text) if text.isdecimal() else None


def gpu_uuid(host: Host, address: str) -> str:
    found = re.search(r"GPU-[0-9a-f-]{36}", kernel_text(host.path(f"/proc/driver/nvidia/gpus/{address}/information")))
    return found[0] if found else ""


def driver_identity(host: Host) -> str:
    """Differs after every load of the module, however quick. Empty while it is not loaded.

    Only the inode number will do: sysfs renews a folder's times whenever it falls out of the cache.
    """
    try:
        return str(os.stat(os.path.join(host.root, "sys/module/nvidia")).st_ino)
    except OSError:
        return ""


def module_users(host: Host, name: str) -> int | None:
    """How many users a kernel module has, or None if it is not loaded."""
    folder = host.path("/sys/module") / name
    return int(kernel_text(folder / "refcnt") or 0) if folder.is_dir() else None
