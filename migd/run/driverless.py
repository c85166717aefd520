"""`apply --mode-only --driverless`: an A100's MIG mode, set through its registers before any driver is loaded."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from migd.core import catalogue
from migd.core.errors import BadInput, MigdError, ModePending, refuse
from migd.core.model import Gpu
from migd.gpu import cards
from migd.gpu.machine import Machine
from migd.run import history
from migd.run.goal import Goal
from migd.run.outcome import Ending, GpuResult, Outcome
from migd.system import log, process, sysfs
from migd.system.host import Host

BOOT_TIMEOUT = 5.0

# Offsets in 32-bit words, as the registers must be read and written whole.
_CHIP, _MODE, _BOOT_PROGRESS, _MODE_REQUEST = (offset // 4 for offset in (0x0, 0x1404, 0x118234, 0x118F78))
_GA100, _BOOTED = 0x170000A1, 0x3FF
_REQUEST_VALID, _ENABLED = 1 << 15, 1 << 14


def apply(machine: Machine, goal: Goal) -> Outcome:
    """Checks every selected GPU before it writes to any."""
    host, results = machine.host, []
    devices = sysfs.gpus(host)
    gpus = tuple(_from_pci(index, card) for index, card in enumerate(devices))
    gpus = cards.recognise(host, gpus, machine.settings.ignore_gpus)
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
    modes = {index: _read_mode(host, gpus[index]) for index in selected.targets}

    due = {
        index: target for index, target in selected.targets.items() if modes[index] != (target.enabled, target.enabled)
    }
    before = {index: replace(gpus[index], mode=modes[index][0], pending=modes[index][1]) for index in due}
    history.adopt_drafts(host, goal.selection)
    if due:
        history.draft_line(host, goal, list(before.values()))
    for index, target in due.items():
        gpu, mode = before[index], modes[index][0]
        machine.report(f"{gpu}: turning MIG {'on' if target.enabled else 'off'} through BAR0")
        _request_mode(host, gpu, target.enabled)
        if mode != target.enabled and not goal.request.skip_reset and _reset(host, gpu):
            mode = _read_mode(host, gpu)[0]
        after = replace(gpu, mode=mode, pending=target.enabled)
        if mode == target.enabled:
            results.append(GpuResult(gpu, after, Ending.CHANGED, touched=True))
        else:
            error = ModePending(f"{gpu}: the new MIG mode is pending and needs a reboot")
            results.append(GpuResult(gpu, after, Ending.MODE_PENDING, error, touched=True))
    outcome = Outcome(goal, tuple(result.error for result in results if result.error), results=tuple(results))
    history.keep_line(host, outcome)
    return outcome


def _from_pci(index: int, device: sysfs.PciGpu) -> Gpu:
    gpu = Gpu(index, device.address, pci_id=device.pci_id, subsystem=device.subsystem, mode=False)
    if model := catalogue.by_pci_id(device.pci_id):
        return replace(gpu, name=model.name, profiles=model.profiles, mode=False if model.profiles else None)
    return gpu


def _read_mode(host: Host, gpu: Gpu) -> tuple[bool, bool]:
    """The mode now, and the mode after the next reset."""
    with _registers(host, gpu) as registers:
        mode, request = bool(registers[_MODE] >> 15 & 1), registers[_MODE_REQUEST]
        return mode, bool(request & _ENABLED) if request & _REQUEST_VALID else mode


def _request_mode(host: Host, gpu: Gpu, enabled: bool) -> None:
    with _registers(host, gpu) as registers:
        registers[_MODE_REQUEST] = registers[_MODE_REQUEST] & ~_ENABLED | _REQUEST_VALID | _ENABLED * enabled


def _reset(host: Host, gpu: Gpu) -> bool:
    """Says whether the kernel could do it."""
    try:
        with open(sysfs.device_folder(host, gpu.address) / "reset", "r+b", buffering=0) as file:
            file.write(b"1")
    except OSError:
        return False
    return True


@contextmanager
def _registers(host: Host, gpu: Gpu) -> Iterator[memoryview]:
    try:
        with open(sysfs.device_folder(host, gpu.address) / "resource0", "r+b") as file:
            mapping = mmap.mmap(file.fileno(), 4 * (_MODE_REQUEST + 1))
    except (OSError, ValueError) as error:
        raise MigdError(f"{gpu}: cannot map BAR0 ({error}); kernel lockdown, as with Secure Boot, forbids it") from None
    with mapping, memoryview(mapping) as raw, raw.cast("I") as registers:
        if registers[_CHIP] != _GA100:
            raise BadInput(f"{gpu}: --driverless works on the GA100 chip only, and this is {registers[_CHIP]:#010x}")
        if not process.wait_until(lambda: registers[_BOOT_PROGRESS] == _BOOTED, BOOT_TIMEOUT, every=0.05):
            raise MigdError(f"{gpu}: its firmware did not finish booting within {BOOT_TIMEOUT:g} s")
        yield registers
