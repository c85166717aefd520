"""What `migd doctor` checks of Slurm's configuration."""

import os
from collections.abc import Iterator, Sequence

from migd.consumers.protocol import Finding, Level
from migd.consumers.slurm import files as slurm_files
from migd.consumers.slurm import gres, slurmd
from migd.consumers.slurm.controller import Controller
from migd.consumers.slurm.parse import conf_setting
from migd.consumers.slurm.slurmd import Slurmd
from migd.core.model import Gpu, losses
from migd.core.settings import SlurmMode
from migd.gpu import inventory
from migd.gpu.machine import Machine
from migd.system.host import Host


def diagnose(machine: Machine, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    host, settings = machine.host, machine.settings
    daemon = slurmd.find(host, machine.systemd)
    if not daemon.conf(host):
        yield Finding("slurm", Level.WARN, "there is no slurm.conf on this node", "start slurmd, and ask again")
        return
    controller = Controller(host, daemon, settings.hook_timeout)
    if slurm_files.detects(host, daemon, controller.name):
        yield Finding("slurm", Level.OK, "gres.conf has AutoDetect=nvml")
    else:
        yield _include(host, daemon)
        yield from _confinement(host, daemon, controller.name)
    if settings.slurm is SlurmMode.DYNAMIC and not daemon.is_dynamic:
        remedy = "install the example drop-in for slurmd, or set MIGD_SLURM=yes"
        yield Finding("slurm", Level.FAIL, "MIGD_SLURM is dynamic, but slurmd does not run with -Z", remedy)
    if gpus and not losses(gpus):
        yield _counts(machine, daemon, controller, inventory.describe(host, gpus))


def _include(host: Host, daemon: Slurmd) -> Finding:
    folder = os.path.dirname(daemon.conf(host))
    included = [os.path.join(folder, line["include"]) for line in daemon.read(host, "gres.conf") if "include" in line]
    ours = os.path.realpath(host.path(slurm_files.LINES))
    if any(os.path.realpath(host.path(file)) == ours for file in (f"{folder}/gres.conf", *included)):
        return Finding("slurm", Level.OK, f"gres.conf includes {slurm_files.LINES}")
    text = f"{folder}/gres.conf neither includes migd's lines nor has AutoDetect=nvml, so it goes stale at a change"
    return Finding("slurm", Level.FAIL, text, f"put `Include {slurm_files.LINES}` in place of its GPU lines")


def _confinement(host: Host, daemon: Slurmd, name: str) -> Iterator[Finding]:
    harm = "so static gres lines give jobs the wrong device"
    if conf_setting(daemon.read(host, "cgroup.conf"), "constraindevices", name).lower() not in ("yes", "true", "1"):
        text = f"cgroup.conf lacks ConstrainDevices=yes, {harm}"
        yield Finding("slurm", Level.FAIL, text, "add it, or use AutoDetect=nvml")
    elif "cgroup" not in conf_setting(daemon.read(host, "slurm.conf"), "taskplugin", name):
        text = f"without task/cgroup nothing confines a job to its devices, {harm}"
        yield Finding("slurm", Level.WARN, text, "add task/cgroup to TaskPlugin in slurm.conf")


def _counts(machine: Machine, daemon: Slurmd, controller: Controller, gpus: gres.Gpus) -> Finding:
    short, node = machine.settings.slurm_short_types, controller.node()
    value = gres.summary(gres.counts(gpus, short))
    if not node:
        return Finding("slurm", Level.FAIL, f"the controller does not know {controller.name}", "restart slurmd")
    # Of a rejected node, the controller shows the count that slurmd reported, and not the one it wants.
    declared = slurm_files.declared(machine.host, daemon, controller.name) if node.rejected else None
    configured = node.gpus if declared is None else declared
    if not slurm_files.agrees(machine.host, daemon, controller.name, configured, gpus, short):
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
