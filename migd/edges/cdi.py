"""The CDI spec through which a container asks for a slice by name."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from migd.core.errors import MigdError
from migd.edges import files, log
from migd.edges.host import Host
from migd.formats import cdi

SPEC = "/run/cdi/migd.json"
FOLDERS = ("/var/run/cdi", "/etc/cdi")  # in the rank that container engines give them
_CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")


def publish(host: Host, gpus: Sequence[Mapping[str, Any]], leave_out: Collection[str] = ()) -> None:
    """A device for each named slice of these GPUs, which are as in `migd status --json`. With none, no file."""
    devices = {}
    for gpu in gpus:
        for each in gpu["slices"]:
            if not each.get("name") or each["name"] in leave_out:
                continue
            if gpu["minor"] is None or len(each["files"]) != 2:
                log.warning(f"{each['name']} gets no CDI device, since the driver does not tell its device files")
                continue
            graphics = _graphics_nodes(host, gpu["address"]) if "+gfx" in each["profile"] else []
            devices[each["name"]] = [f"/dev/nvidia{gpu['minor']}", *each["files"], *graphics]

    path = host.path(SPEC)
    try:
        if devices:
            files.update(path, cdi.render(devices, _shared(host)), durable=False)
        else:
            files.remove(path)
    except OSError as error:
        raise MigdError(f"cannot write {path}: {error.strerror}") from None


def other_specs(host: Host) -> list[Path]:
    found = (path for folder in FOLDERS for path in sorted(host.path(folder).glob("*")))
    return [path for path in found if path.suffix in (".yaml", ".json") and path.name != Path(SPEC).name]


def _shared(host: Host) -> cdi.Shared:
    """CDI applies a file's shared edits only to that file's devices, so NVIDIA's have to be repeated."""
    for path in other_specs(host):
        try:
            if path.is_file() and (shared := cdi.shared_edits(files.content(path))):
                return shared
        except (OSError, ValueError) as error:
            log.warning(f"cannot take the shared edits from {path}: {error}")
    # Without the toolkit, an image that brings its own libraries still needs these.
    return cdi.Shared(cdi.device_nodes([each for each in _CONTROL_NODES if host.path(each).exists()]))


def _graphics_nodes(host: Host, address: str) -> list[str]:
    names = sorted(path.name for path in host.path(f"/sys/bus/pci/devices/{address}/drm").glob("*"))
    return [f"/dev/dri/{name}" for name in names if name.startswith(("card", "renderD"))]
