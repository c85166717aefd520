"""`apply --mode-only --driverless`: an A100's MIG mode, set before any driver is loaded."""

from dataclasses import replace

from migd.core import catalogue
from migd.core.errors import BadInput, MigdError, ModePending, refuse
from migd.core.model import Gpu
from migd.core.results import Ending, GpuResult
from migd.edges import bar0, log, sysfs
from migd.edges.machine import Machine
from migd.flow.goal import Goal
from migd.flow.outcome import Outcome


def apply(machine: Machine, goal: Goal) -> Outcome:
    """Checks every selected GPU before it writes to any."""
    host, results = machine.host, []
    devices = sysfs.gpus(host)
    gpus = [_from_pci(index, each) for index, each in enumerate(devices)]
    if not gpus or not goal.layout:
        raise MigdError("this node has no NVIDIA GPU")
    selected = goal.layout.select(gpus)
    for warning in selected.warnings:
        log.warning(warning)
    bound = [
        f"{gpus[index]} is bound to {devices[index].driver}; --driverless is for a GPU with no driver"
        for index in selected.targets
        if devices[index].driver
    ]
    refuse(selected.problems + bound, BadInput)
    modes = {index: bar0.read_mode(host, gpus[index]) for index in selected.targets}

    for index, target in selected.targets.items():
        gpu, (mode, pending) = gpus[index], modes[index]
        if mode == pending == target.enabled:
            continue
        machine.report(f"{gpu}: turning MIG {'on' if target.enabled else 'off'} through BAR0")
        bar0.request_mode(host, gpu, target.enabled)
        if mode != target.enabled and not goal.request.skip_reset and bar0.reset(host, gpu):
            mode = bar0.read_mode(host, gpu)[0]
        after = replace(gpu, mode=mode, pending=target.enabled)
        if mode == target.enabled:
            results.append(GpuResult(gpu, after, Ending.CHANGED, touched=True))
        else:
            error = ModePending(f"{gpu}: the new MIG mode is pending and needs a reboot")
            results.append(GpuResult(gpu, after, Ending.MODE_PENDING, error, touched=True))
    return Outcome(goal, tuple(each.error for each in results if each.error), results=tuple(results))


def _from_pci(index: int, device: sysfs.PciGpu) -> Gpu:
    gpu = Gpu(index, device.address, pci_id=device.pci_id, subsystem=device.subsystem, mode=False)
    if model := catalogue.by_pci_id(device.pci_id):
        return replace(gpu, name=model.name, profiles=model.profiles, mode=False if model.profiles else None)
    return gpu
