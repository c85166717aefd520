"""`apply --mode-only --driverless`: an A100's MIG mode, set before any driver is loaded."""

from dataclasses import replace

from migd.core import catalogue
from migd.core.errors import BadInput, MigdError, ModePending, refuse
from migd.core.model import Gpu
from migd.core.results import Ending, GpuResult
from migd.edges import bar0, cards, log, sysfs
from migd.edges.machine import Machine
from migd.flow import history
from migd.flow.goal import Goal
from migd.flow.outcome import Outcome


def apply(machine: Machine, goal: Goal) -> Outcome:
    """Checks every selected GPU before it writes to any."""
    host, results = machine.host, []
    devices = sysfs.gpus(host)
    gpus = tuple(_from_pci(index, each) for index, each in enumerate(devices))
    gpus = cards.mark_ignored(host, gpus, machine.settings.ignore_gpus)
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

    due = {index: each for index, each in selected.targets.items() if modes[index] != (each.enabled, each.enabled)}
    before = {index: replace(gpus[index], mode=modes[index][0], pending=modes[index][1]) for index in due}
    history.adopt_draft(host)
    if due:
        history.begin(host, goal, list(before.values()))
    for index, target in due.items():
        gpu, mode = before[index], modes[index][0]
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
    outcome = Outcome(goal, tuple(each.error for each in results if each.error), results=tuple(results))
    history.keep(host, outcome)
    return outcome


def _from_pci(index: int, device: sysfs.PciGpu) -> Gpu:
    gpu = Gpu(index, device.address, pci_id=device.pci_id, subsystem=device.subsystem, mode=False)
    if model := catalogue.by_pci_id(device.pci_id):
        return replace(gpu, name=model.name, profiles=model.profiles, mode=False if model.profiles else None)
    return gpu
