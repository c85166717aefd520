"""Which processor sockets lie beside a GPU."""

from migd.edges import sysfs
from migd.edges.files import kernel_text
from migd.edges.host import Host
from migd.formats.slurm import Topology


def slurm_cores(host: Host, address: str, declared: Topology) -> str:
    """The value of Cores= for a GPU. Empty unless its locality is known, and the node is declared as it really is.

    Slurm counts cores from 0, socket by socket, whatever the kernel's numbers are, and takes only whole sockets.
    """
    sockets: dict[str, set[str]] = {}  # the cores of each, in the order of their first CPU
    socket_of: dict[int, str] = {}
    for cpu in _numbers(kernel_text(host.path("/sys/devices/system/cpu/online"))):
        folder = host.path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        socket_of[cpu] = kernel_text(folder / "physical_package_id")
        sockets.setdefault(socket_of[cpu], set()).add(kernel_text(folder / "thread_siblings_list"))
    size = declared.cores_per_socket
    if [len(cores) for cores in sockets.values()] != [size] * declared.sockets or sysfs.numa_node(
        host, address
    ) is None:
        return ""

    near = {socket_of.get(cpu) for cpu in _numbers(kernel_text(sysfs.device_folder(host, address) / "local_cpulist"))}
    firsts = [position * size for position, socket in enumerate(sockets) if socket in near]
    return ",".join(f"{first}-{first + size - 1}" if size > 1 else str(first) for first in firsts)


def _numbers(ranges: str) -> list[int]:
    """From a list such as `0-3,8`."""
    bounds = [each.split("-") for each in ranges.split(",") if each]
    return [number for each in bounds for number in range(int(each[0]), int(each[-1]) + 1)]
