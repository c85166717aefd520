"""What the kernel says about GPUs and their driver. Only `information` calls into the driver."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from migd.system import programs
from migd.system.files import kernel_text
from migd.system.host import Host, search_path

INFORMATION_TIMEOUT = 3.0  # a driver that is well answers within milliseconds
_NVIDIA = "0x10de"


class PciGpu(NamedTuple):
    address: str
    pci_id: int
    subsystem: int
    driver: str


class Information(NamedTuple):
    """What the driver tells of a GPU that is bound to it, whether or not NVML lists that GPU."""

    uuid: str = ""
    minor: int | None = None
    excluded: bool = False  # by the module's parameter NVreg_ExcludedGpus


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


def foreign_note(host: Host) -> str:
    """Words to end a message about a missing driver or missing GPUs with. Empty if no other driver has a card."""
    addresses: dict[str, list[str]] = {}
    for address, driver in foreign(host).items():
        addresses.setdefault(driver, []).append(address)
    return "".join(f"; {driver} is bound to {', '.join(cards)}" for driver, cards in addresses.items())


def has_nvswitch(host: Host) -> bool:
    return bool(_nvidia_devices(host, "0x0680"))


def numa_node(host: Host, address: str) -> int | None:
    text = kernel_text(device_folder(host, address) / "numa_node")
    return int(text) if text.isdecimal() else None


def information(host: Host, address: str) -> Information:
    """Empty if the driver has nothing to say of this GPU, or does not say it in time."""
    text = _driver_text(host.path(f"/proc/driver/nvidia/gpus/{address}/information"))
    uuid, minor = re.search(r"GPU-[0-9a-f-]{36}", text), re.search(r"Device Minor:\s*([0-9]+)", text)
    excluded = re.search(r"GPU Excluded:\s*Yes", text)
    return Information(uuid[0] if uuid else "", int(minor[1]) if minor else None, bool(excluded))


def _driver_text(path: Path) -> str:
    """Reading this file calls into the driver and can hang, so a process that can be abandoned does it."""
    try:
        return programs.run(["cat", str(path)], INFORMATION_TIMEOUT, {"PATH": search_path()}).output
    except OSError:
        return ""


def device_minors(host: Host) -> set[int]:
    """The minor of each /dev/nvidiaN. A container has only those of the GPUs that it was given."""
    numbers = (path.name.removeprefix("nvidia") for path in host.path("/dev").glob("nvidia*"))
    return {int(number) for number in numbers if number.isdecimal()}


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
