"""CDI, through which containers ask for devices: migd's spec of named slices, and keeping NVIDIA's spec fresh."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from migd.consumers.protocol import Finding, Level, News
from migd.core.errors import MigdError
from migd.core.seen import SeenGpu
from migd.core.settings import Settings
from migd.gpu import caps
from migd.gpu.machine import Machine
from migd.state import names as stored_names
from migd.state import store
from migd.state.journal import Closed
from migd.state.node import Seen
from migd.system import files, locks, log
from migd.system.host import Host
from migd.system.systemd import UNIT_FOLDERS

KIND = "migd.local/slice"
NVIDIA_KIND = "nvidia.com/gpu"
MANAGEMENT_KIND = "management.nvidia.com/gpu"  # the GPU Operator's, for its own pods
OLDEST_VERSION = "0.5.0"  # the first in which a device's name may start with a digit

SPEC = "/run/cdi/migd.json"
MANAGEMENT_SPEC = "/var/run/cdi/management.nvidia.com-gpu.yaml"
FOLDERS = ("/var/run/cdi", "/etc/cdi")  # in the rank that container engines give them
_CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")

UNIT = "nvidia-cdi-refresh.service"
GENERATE = ("cdi", "generate", "--output=/var/run/cdi/nvidia.yaml")
WATCH = "migd-cdi"  # a transient path unit, and the service that it starts
TRIES = 5  # to find NVIDIA's spec unchanged after copying from it


class Shared(NamedTuple):
    """What every container gets, whichever device it asks for: control nodes, libraries and hooks."""

    edits: Mapping[str, Any]
    version: str = OLDEST_VERSION


def _load(data: bytes) -> Any:
    import yaml

    try:
        is_json = data.lstrip().startswith(b"{")  # which may be indented with tabs, as YAML may not
        return json.loads(data) if is_json else yaml.load(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ValueError("it is neither YAML nor JSON") from None


def shared_edits(data: bytes) -> Shared | None:
    """Those of NVIDIA's spec, or None for a spec of another kind. Raises ValueError if it cannot be read."""
    if NVIDIA_KIND.encode() not in data:
        return None
    spec = _load(data)
    if not isinstance(spec, dict) or spec.get("kind") != NVIDIA_KIND:
        return None
    edits, version = spec.get("containerEdits") or {}, str(spec.get("cdiVersion"))
    if not isinstance(edits, dict) or not re.fullmatch(r"[0-9]+(\.[0-9]+){2}", version):
        raise ValueError("it is not a CDI spec")
    # The edits may use fields that only their own version allows.
    return Shared(edits, max(version, OLDEST_VERSION, key=lambda text: [*map(int, text.split("."))]))


def device_nodes(paths: Sequence[str]) -> dict[str, Any]:
    return {"deviceNodes": [{"path": path} for path in paths]}


def render(devices: Mapping[str, Sequence[str]], shared: Shared) -> bytes:
    """`devices` has the device files of each name."""
    spec = {
        "cdiVersion": shared.version,
        "kind": KIND,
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
            devices[slice_.name] = nodes + (_graphics_nodes(host, gpu.address) if "+gfx" in slice_.profile else [])
    path = host.path(SPEC)
    try:
        if devices:
            files.update(path, render(devices, _shared(host)), durable=False)
        else:
            files.remove(path)
    except OSError as error:
        raise MigdError(f"cannot write {path}: {error.strerror}") from None


def other_specs(host: Host) -> list[Path]:
    found = (path for folder in FOLDERS for path in sorted(host.path(folder).glob("*")))
    return [path for path in found if path.suffix in (".yaml", ".json") and path.name != Path(SPEC).name]


def _shared(host: Host) -> Shared:
    """CDI applies a file's shared edits only to that file's devices, so NVIDIA's have to be repeated."""
    for path in other_specs(host):
        try:
            if path.is_file() and (shared := shared_edits(files.content(path))):
                return shared
        except (OSError, ValueError) as error:
            log.warning(f"cannot take the shared edits from {path}: {error}")
    # Without the toolkit, an image that brings its own libraries still needs these.
    return Shared(device_nodes([node for node in _CONTROL_NODES if host.path(node).exists()]))


def _graphics_nodes(host: Host, address: str) -> list[str]:
    names = sorted(path.name for path in host.path(f"/sys/bus/pci/devices/{address}/drm").glob("*"))
    return [f"/dev/dri/{name}" for name in names if name.startswith(("card", "renderD"))]


def tend_nvidias_spec(machine: Machine, news: News) -> None:
    """After a run: have it made anew, and have migd's own follow it."""
    _refresh_management_spec(machine.host)
    try:
        _watch_nvidias_spec(machine)
    except MigdError as error:
        log.warning(f"the CDI devices of named slices will not follow NVIDIA's spec: {error}")
    # A refresh opens every GPU. After a run that only waited, it would be the next thing in the way.
    if not news.touched and (news.waited or not news.first):
        return
    try:
        _refresh_nvidias_spec(machine)
    except MigdError as error:  # it can fail with MIG on and no instances, which is no fault of the layout
        log.warning(f"the CDI spec is not refreshed: {error}")


def _refresh_management_spec(host: Host) -> None:
    """The operator's pods get every device file that there was when its toolkit started, and so none of a new slice.

    The toolkit finds those files by their names alone. So the list is mended here, with no program of a container's.
    """
    path = host.path(MANAGEMENT_SPEC)
    if not os.path.isfile(path):
        return
    import yaml

    try:
        spec = _load(files.content(path))
        edits = spec["devices"][0]["containerEdits"]
        nodes = _with_present_capabilities(host, edits["deviceNodes"])
        if nodes != edits["deviceNodes"]:
            edits["deviceNodes"] = nodes
            files.write(path, yaml.safe_dump(spec, sort_keys=False).encode(), durable=False)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        log.warning(f"{path} is not refreshed, so the GPU Operator's pods may not see new slices: {error!r}")


def _with_present_capabilities(host: Host, nodes: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    # The spec itself says whose /dev it was made from: a driver container's, or the host's.
    root = nodes[0].get("hostPath", "").removesuffix(nodes[0]["path"])
    present = {f"{caps.FOLDER}/{file.name}" for file in host.path(root + caps.FOLDER).glob("nvidia-cap*")}
    kept = [node for node in nodes if node["path"] in present or not node["path"].startswith(f"{caps.FOLDER}/")]
    new = sorted(present - {node["path"] for node in nodes})
    return kept + [{"path": path, "hostPath": root + path} if root else {"path": path} for path in new]


def diagnose(host: Host, gpus: Sequence[SeenGpu]) -> Iterator[Finding]:
    """The toolkit keeps its old spec whenever it fails, and no refresh reaches one in /etc/cdi."""
    slices = [slice_ for gpu in gpus for slice_ in gpu.devices.values()]
    nodes, uuids = {file for slice_ in slices for file in slice_.files}, {slice_.uuid for slice_ in slices}
    # The driver has other capabilities, such as the one to monitor MIG, which belong to no slice.
    of_slices = set(map(caps.node, caps.minors(host).values()))
    for path in other_specs(host):
        text = files.text_if_any(path) if path.is_file() else ""
        found = re.search(r"""kind["']?\s*:\s*["']?([\w./-]+)""", text)
        if not found or found[1] == MANAGEMENT_KIND:
            continue
        listed_nodes = set(re.findall(rf"{caps.FOLDER}/nvidia-cap\d+", text)) & of_slices
        offers_old = not (listed_nodes <= nodes and set(re.findall(r"MIG-[0-9a-f-]{36}", text)) <= uuids)
        if found[1] != NVIDIA_KIND:
            is_stale, remedy = offers_old, "restart the program that wrote it, or remove it"
        elif path.parent == host.path("/etc/cdi"):
            is_stale = offers_old or listed_nodes != nodes
            remedy = f"remove {path}; the current spec is kept in /var/run/cdi"
        else:
            is_stale = offers_old
            remedy = (
                f"run `nvidia-ctk cdi generate --output={path}`; "
                "that fails while a GPU is lost or none offers a device, so then remove the file"
            )
        if is_stale:
            yield Finding("cdi", Level.WARN, f"{path} is stale: it lists other MIG devices than the node has", remedy)


def _watch_nvidias_spec(machine: Machine) -> None:
    """The named devices repeat a part of that spec, which at boot or after an upgrade is written after migd."""
    host, systemd = machine.host, machine.systemd
    program = host.find_program("migd") if systemd and stored_names.uuids(host) else None
    if not systemd or not program or systemd.units([f"{WATCH}.path"])[0].running:
        return
    command = ["systemd-run", "--collect", f"--unit={WATCH}", "--description=Refresh the CDI devices of MIG slices"]
    # Whole folders: with two files of one folder to watch, systemd 252 misses it when one is replaced.
    command += [f"--path-property=PathChanged={folder}" for folder in FOLDERS]
    command += ["--property=StartLimitIntervalSec=0", str(program), "refresh-cdi"]
    host.ask(command, machine.settings.unit_timeout)


def _refresh_nvidias_spec(machine: Machine) -> None:
    """Queued and never awaited: the unit is ordered after migd, and in some releases after the whole boot."""
    host, systemd, timeout = machine.host, machine.systemd, machine.settings.hook_timeout
    toolkit = host.find_program("nvidia-ctk")
    if not toolkit and not any(os.path.lexists(host.path(f"{folder}/{UNIT}")) for folder in UNIT_FOLDERS):
        return
    load = systemd.units([UNIT])[0].load if systemd else ""
    if load == "masked":
        log.debug(f"{UNIT} is masked, so the CDI spec is left alone")
    elif systemd and load == "loaded":
        systemd.restart(UNIT)
    elif systemd and toolkit:
        outside_the_sandbox = ["systemd-run", "--no-block", "--collect", "--description=Refresh the CDI spec"]
        host.ask([*outside_the_sandbox, str(toolkit), *GENERATE], timeout)
    elif toolkit:
        host.ask([str(toolkit), *GENERATE], timeout)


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
