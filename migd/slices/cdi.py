"""CDI, through which containers ask for devices: migd's own spec of named slices."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from migd.core.errors import MigdError
from migd.core.seen import SeenGpu
from migd.core.settings import Settings
from migd.state import pool, store
from migd.state.journal import Closed
from migd.state.node import Seen
from migd.system import files, locks, log
from migd.system.host import Host

KIND, JOBS_KIND = "migd.local/slice", "migd.local/job"
NVIDIA_KIND = "nvidia.com/gpu"
OLDEST_VERSION = "0.5.0"  # the first in which a device's name may start with a digit

SPEC, JOBS_SPEC = "/run/cdi/migd.json", "/run/cdi/migd-jobs.json"
FOLDERS = ("/var/run/cdi", "/etc/cdi")  # in the rank that container engines give them
_CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")

TRIES = 5  # to find NVIDIA's spec unchanged after copying from it


class SharedEdits(NamedTuple):
    """What every container gets, whichever device it asks for: control nodes, libraries and hooks."""

    edits: Mapping[str, Any]
    version: str = OLDEST_VERSION


def load_spec(data: bytes) -> Any:
    import yaml

    try:
        is_json = data.lstrip().startswith(b"{")  # which may be indented with tabs, as YAML may not
        return json.loads(data) if is_json else yaml.load(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ValueError("it is neither YAML nor JSON") from None


def shared_edits(data: bytes) -> SharedEdits | None:
    """Those of NVIDIA's spec, or None for a spec of another kind. Raises ValueError if it cannot be read."""
    if NVIDIA_KIND.encode() not in data:
        return None
    spec = load_spec(data)
    if not isinstance(spec, dict) or spec.get("kind") != NVIDIA_KIND:
        return None
    edits, version = spec.get("containerEdits") or {}, str(spec.get("cdiVersion"))
    if not isinstance(edits, dict) or not re.fullmatch(r"[0-9]+(\.[0-9]+){2}", version):
        raise ValueError("it is not a CDI spec")
    # The edits may use fields that only their own version allows.
    return SharedEdits(edits, max(version, OLDEST_VERSION, key=lambda text: [*map(int, text.split("."))]))


def device_nodes(paths: Sequence[str]) -> dict[str, Any]:
    return {"deviceNodes": [{"path": path} for path in paths]}


def render(devices: Mapping[str, Sequence[str]], shared: SharedEdits, kind: str) -> bytes:
    """`devices` has the device files of each name."""
    spec = {
        "cdiVersion": shared.version,
        "kind": kind,
        "devices": [{"name": name, "containerEdits": device_nodes(paths)} for name, paths in sorted(devices.items())],
        "containerEdits": shared.edits,
    }
    return f"{json.dumps(spec, indent=2, default=str)}\n".encode()


def publish(host: Host, gpus: Sequence[SeenGpu], leave_out: Collection[str] = ()) -> None:
    """A device for each named slice of these GPUs. With none, no file."""
    devices = {}
    for gpu in gpus:
        for slice_ in gpu.slices:
            if not slice_.name or slice_.name in leave_out:
                continue
            if not (nodes := gpu.device_files(slice_)):
                log.warning(f"{slice_.name} gets no CDI device, since the driver does not tell its device files")
                continue
            devices[slice_.name] = nodes + graphics_nodes(host, gpu.address, slice_.profile)
    _write(host, SPEC, KIND, devices)


def publish_jobs(host: Host) -> None:
    """A device for each job in the pool."""
    _write(host, JOBS_SPEC, JOBS_KIND, {job.name: job.device_files for job in pool.jobs(host) if job.device_files})


def _write(host: Host, spec: str, kind: str, devices: Mapping[str, Sequence[str]]) -> None:
    path = host.path(spec)
    try:
        if devices:
            files.update(path, render(devices, _shared(host), kind), durable=False)
        else:
            files.remove(path)
    except OSError as error:
        raise MigdError(f"cannot write {path}: {error.strerror}") from None


def device_name(host: Host, uuid: str, name: str) -> str:
    """What to give to a container engine's --device for a slice or a GPU. Empty if no spec has it."""
    if name and f'"{name}"' in files.text_if_any(host.path(SPEC)):
        return f"{KIND}={name}"
    for path in other_specs(host):
        text = files.text_if_any(path) if path.is_file() else ""
        is_nvidias = re.search(rf"""kind["']?\s*:\s*["']?{NVIDIA_KIND}""", text)
        if is_nvidias and re.search(rf"""name["']?\s*:\s*["']?{re.escape(uuid)}""", text):
            return f"{NVIDIA_KIND}={uuid}"
    return ""


def other_specs(host: Host) -> list[Path]:
    ours = (Path(SPEC).name, Path(JOBS_SPEC).name)
    found = (path for folder in FOLDERS for path in sorted(host.path(folder).glob("*")))
    return [path for path in found if path.suffix in (".yaml", ".json") and path.name not in ours]


def _shared(host: Host) -> SharedEdits:
    """CDI applies a file's shared edits only to that file's devices, so NVIDIA's have to be repeated."""
    for path in other_specs(host):
        try:
            if path.is_file() and (shared := shared_edits(files.content(path))):
                return shared
        except (OSError, ValueError) as error:
            log.warning(f"cannot take the shared edits from {path}: {error}")
    # Without the toolkit, an image that brings its own libraries still needs these.
    return SharedEdits(device_nodes([node for node in _CONTROL_NODES if host.path(node).exists()]))


def graphics_nodes(host: Host, address: str, profile: str) -> list[str]:
    return drm_nodes(host, address) if "+gfx" in profile else []


def drm_nodes(host: Host, address: str) -> list[str]:
    names = sorted(path.name for path in host.path(f"/sys/bus/pci/devices/{address}/drm").glob("*"))
    return [f"/dev/dri/{name}" for name in names if name.startswith(("card", "renderD"))]


def refresh_names(host: Host, settings: Settings) -> None:
    """Write the devices of the named slices again, from what the last run saw. It makes no driver call."""
    with locks.run_lock(host, settings.lock_timeout):
        closed = store.load(host, Closed).uuids  # a run died there, so its slices are not known
        gpus = [gpu for gpu in store.load(host, Seen).gpus if gpu.uuid not in closed and settings.cdi]
        # systemd drops a change that comes while the service of its path unit still runs.
        for _ in range(TRIES):
            before = [*map(files.stamp, other_specs(host))]
            publish(host, gpus)
            if before == [*map(files.stamp, other_specs(host))]:
                return
