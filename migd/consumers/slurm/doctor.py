"""What `migd doctor` checks of Slurm's configuration."""

import os
from collections.abc import Iterator, Sequence

from migd.consumers.protocol import Finding, Level
from migd.consumers.slurm import files as slurm_files
from migd.consumers.slurm import gres, slurmd
from migd.consumers.slurm.controller import Controller
from migd.consumers.slurm.detection import Detection, find_detection
from migd.consumers.slurm.parse import conf_setting
from migd.consumers.slurm.slurmd import Slurmd
from migd.core.model import Gpu, faults
from migd.core.settings import SlurmMode
from migd.gpu import inventory
from migd.gpu.machine import Machine
from migd.system.host import Host

# Slurm cannot limit an Include to some nodes. Where the file is missing, slurmd dies and a controller stalls.
EVERYWHERE = "every node and controller that reads the same gres.conf needs that file, if only empty"


def diagnose(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    host, settings = machine.host, machine.settings
    daemon = slurmd.find(host, machine.systemd)
    if not daemon.conf(host):
        yield Finding("slurm", Level.WARN, "there is no slurm.conf on this node", "start slurmd, and ask again")
        return
    controller = Controller(host, daemon, settings.hook_timeout)
    detection = find_detection(machine)
    if detection.version:
        yield Finding("slurm", Level.OK, "gres.conf has AutoDetect=nvml")
    else:
        yield _include(host, daemon)
        yield from _confinement(host, daemon, controller.name)
    if settings.slurm is SlurmMode.DYNAMIC and not daemon.is_dynamic:
        remedy = "install the example drop-in for slurmd, or set MIGD_SLURM=yes"
        yield Finding("slurm", Level.FAIL, "MIGD_SLURM is dynamic, but slurmd does not run with -Z", remedy)
    if gpus and not faults(gpus):
        seen = inventory.describe(host, gpus)
        if danger := detection.fatal_to_slurmd(gres.empty(seen)):
            yield Finding("slurm", Level.FAIL, danger, "change the layout before slurmd is restarted")
        yield _counts(host, daemon, controller, detection, seen)


def _include(host: Host, daemon: Slurmd) -> Finding:
    folder = os.path.dirname(daemon.conf(host))
    included = [os.path.join(folder, line["include"]) for line in daemon.read(host, "gres.conf") if "include" in line]
    ours = os.path.realpath(host.path(slurm_files.LINES))
    if not any(os.path.realpath(host.path(file)) == ours for file in (f"{folder}/gres.conf", *included)):
        file = "the controller's gres.conf" if daemon.is_configless(host) else f"{folder}/gres.conf"
        text = f"{file} neither includes migd's lines nor has AutoDetect=nvml, so it goes stale at a change"
        remedy = (
            f"use AutoDetect=nvml for this node; or first make an empty {slurm_files.LINES} on every other node and "
            f"controller that reads this gres.conf, and then put `Include {slurm_files.LINES}` in place of this "
            "node's GPU lines"
        )
        return Finding("slurm", Level.FAIL, text, remedy)
    if not os.path.exists(ours):
        text = f"gres.conf includes {slurm_files.LINES}, which is missing, so slurmd cannot start"
        return Finding("slurm", Level.FAIL, text, f"select a label; {EVERYWHERE}")
    return Finding("slurm", Level.OK, f"gres.conf includes {slurm_files.LINES}; {EVERYWHERE}")


def _confinement(host: Host, daemon: Slurmd, name: str) -> Iterator[Finding]:
    harm = "so static gres lines give jobs the wrong device"
    if conf_setting(daemon.read(host, "cgroup.conf"), "constraindevices", name).lower() not in ("yes", "true", "1"):
        text = f"cgroup.conf lacks ConstrainDevices=yes, {harm}"
        yield Finding("slurm", Level.FAIL, text, "add it, or use AutoDetect=nvml")
    elif "cgroup" not in conf_setting(daemon.read(host, "slurm.conf"), "taskplugin", name):
        text = f"without task/cgroup nothing confines a job to its devices, {harm}"
        yield Finding("slurm", Level.WARN, text, "add task/cgroup to TaskPlugin in slurm.conf")


def _counts(host: Host, daemon: Slurmd, controller: Controller, detection: Detection, gpus: gres.Gpus) -> Finding:
    node, value = controller.node(), gres.summary(detection.counts(gpus))
    if not node:
        return Finding("slurm", Level.FAIL, f"the controller does not know {controller.name}", "restart slurmd")
    # Of a rejected node, the controller shows the count that slurmd reported, and not the one it wants.
    declared = slurm_files.declared(host, daemon, controller.name) if node.rejected else None
    configured = node.gpus if declared is None else declared
    if not detection.agrees(configured, gpus):
        text = f"Slurm counts other GPUs on {controller.name} than it has"
        if node.is_dynamic:
            return Finding("slurm", Level.FAIL, text, f"delete the node, and have slurmd register Gres={value}")
        return Finding("slurm", Level.FAIL, text, f"give the node Gres={value} in slurm.conf")
    if node.rejected:
        remedy = f"see that the controller has loaded Gres={value}, and restart slurmd"
        return Finding("slurm", Level.FAIL, f"Slurm rejects the registration of {controller.name}", remedy)
    if node.out_of_service and node.has_slurms_own_reason:
        text = f"{controller.name} is drained ({node.reason}), though its GPUs now agree"
        return Finding(
            "slurm", Level.FAIL, text, f"if `migd status` does not say otherwise, {controller.resume_command}"
        )
    return Finding("slurm", Level.OK, f"Slurm counts the GPUs that {controller.name} has")
