"""The CDI specs of NVIDIA's container toolkit, which it does not refresh when MIG changes."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from migd.consumers.protocol import ChangeSummary, Finding, Level
from migd.core.errors import MigdError
from migd.core.seen import SeenGpu
from migd.gpu import caps
from migd.gpu.machine import Machine
from migd.slices.cdi import FOLDERS, NVIDIA_KIND, load_spec, other_specs
from migd.state import names as stored_names
from migd.system import files, log
from migd.system.host import Host
from migd.system.systemd import UNIT_FOLDERS

MANAGEMENT_KIND = "management.nvidia.com/gpu"  # the GPU Operator's, for its own pods
MANAGEMENT_SPEC = "/var/run/cdi/management.nvidia.com-gpu.yaml"
UNIT = "nvidia-cdi-refresh.service"
GENERATE = ("cdi", "generate", "--output=/var/run/cdi/nvidia.yaml")
WATCH = "migd-cdi"  # a transient path unit, and the service that it starts


def tend_nvidias_spec(machine: Machine, summary: ChangeSummary) -> None:
    """After a run: have it made anew, and have migd's own follow it."""
    _refresh_management_spec(machine.host)
    try:
        _watch_nvidias_spec(machine)
    except MigdError as error:
        log.warning(f"the CDI devices of named slices will not follow NVIDIA's spec: {error}")
    # A refresh opens every GPU. After a run that only waited, it would be the next thing in the way.
    if not summary.touched and (summary.waited or not summary.first):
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
        spec = load_spec(files.content(path))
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


def diagnose_docker(host: Host) -> Iterator[Finding]:
    """Docker reads CDI specs from 25.0 on, and by default only from 28.2 on."""
    try:
        found = re.search(r"version (\d{1,4})\.(\d{1,4})", host.ask(["dockerd", "--version"], 10.0))
        settings = json.loads(files.text_if_any(host.path("/etc/docker/daemon.json")) or "{}")
        is_on = settings.get("features", {}).get("cdi")
    except (MigdError, ValueError, AttributeError):
        return  # there is no Docker here, or none that would start
    version = (int(found[1]), int(found[2])) if found else (28, 2)
    if version < (25, 0):
        yield Finding("cdi", Level.WARN, "this Docker is too old for migd's CDI devices", "upgrade it to 25.0 or later")
    elif is_on is False or (version < (28, 2) and not is_on):
        remedy = 'add "features": {"cdi": true} to /etc/docker/daemon.json, and restart Docker'
        yield Finding("cdi", Level.WARN, "Docker has CDI turned off, so it cannot take migd's devices", remedy)
