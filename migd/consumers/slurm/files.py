"""The files that migd shares with slurmd: the gres lines, and for a dynamic node, its variables and a note."""

import os
from contextlib import suppress

from migd.consumers.slurm import gres
from migd.consumers.slurm.drain import PLACEHOLDER
from migd.consumers.slurm.parse import SlurmNode, Topology, node_line, parse_node
from migd.consumers.slurm.slurmd import Slurmd
from migd.core.errors import MigdError
from migd.state import store
from migd.system import files, log, sysfs
from migd.system.files import kernel_text
from migd.system.host import Host

LINES = f"{store.STATE}/gres.conf"
VARIABLES = f"{store.STATE}/gres.env"
NOTE = f"{store.RUNTIME}/slurm-node"
_HEADING = "# Written by migd at each boot and change.\n"


def has_any_lines(host: Host) -> bool:
    """An empty file only holds the place, as on a node that shares its gres.conf."""
    return bool(files.text_if_any(host.path(LINES)))


def has_lines(host: Host, text: str) -> bool:
    return files.text_if_any(host.path(LINES)) == (_HEADING + text).strip()


def write_lines(host: Host, text: str) -> None:
    _write(host, LINES, _HEADING + text)


def write_variables(host: Host, value: str, drained: bool) -> None:
    """The reason here only holds the place, as an administrator's text is not safe on slurmd's command line."""
    state = f"State=DRAIN Reason={PLACEHOLDER}" if drained else ""
    _write(host, VARIABLES, f'{_HEADING}MIGD_GRES={value}\nMIGD_NODE_STATE="{state}"\n')


def ask_for_note(host: Host) -> None:
    """Have the example drop-in note how the node stands, just before slurmd's registration replaces its reason.

    migd cannot do that itself. It runs before the network and munge are up, and a boot must not wait for them.
    """
    with suppress(OSError):
        os.close(files.open_file(host.path(NOTE), os.O_RDONLY | os.O_CREAT))


def note(host: Host) -> SlurmNode | None:
    """The node as the drop-in saw it, if it did."""
    text = files.text_if_any(host.path(NOTE))
    return parse_node(text) if " State=" in text else None


def drop_note(host: Host) -> None:
    with suppress(OSError):
        files.remove(host.path(NOTE))


def _write(host: Host, name: str, text: str) -> None:
    path = host.path(name)
    try:
        if files.update(path, text.encode()):
            log.info(f"wrote {path}")
    except OSError as error:
        raise MigdError(f"cannot write {path}: {error.strerror}") from None


def declared(host: Host, slurmd: Slurmd, name: str) -> gres.Counts | None:
    """The counts in this node's copy of slurm.conf. None if that has no line for the node."""
    line = node_line(slurmd.read(host, "slurm.conf"), name)
    return None if line is None else gres.parse(line.get("gres", ""))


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
    is_as_declared = len(sockets) == declared.sockets and all(len(cores) == size for cores in sockets.values())
    if not is_as_declared or sysfs.numa_node(host, address) is None:
        return ""

    near = {socket_of.get(cpu) for cpu in _numbers(kernel_text(sysfs.device_folder(host, address) / "local_cpulist"))}
    firsts = [position * size for position, socket in enumerate(sockets) if socket in near]
    return ",".join(f"{first}-{first + size - 1}" if size > 1 else str(first) for first in firsts)


def _numbers(ranges: str) -> list[int]:
    """From a list such as `0-3,8`."""
    bounds = [span.split("-") for span in ranges.split(",") if span]
    return [number for bound in bounds for number in range(int(bound[0]), int(bound[-1]) + 1)]
