"""The two tests: the full one, which changes a spare GPU and puts it back, and the one that only reads."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from migd.core.entries import is_device, parse_devices, spell_device
from migd.core.errors import BadInput, Busy, DriverError, MigdError, ModePending, Trouble, quote
from migd.core.model import DriverCall, Gpu, devices, summarise
from migd.core.planner import snapshot
from migd.core.settings import Settings
from migd.formats import checkpoint
from migd.gpu import holders
from migd.gpu.driver import Driver
from migd.selftest import checks, client, users
from migd.selftest.card import GpuUnderTest
from migd.selftest.readings import READINGS, USER_SEES_SLICES, a_user_sees_the_slices
from migd.selftest.report import Answer, Contradicted, HardwareReport, Inapplicable, Observation, count_answers, render
from migd.site.inputs import Inputs
from migd.system import files, locks, log, process, sysfs
from migd.system.host import Host

CHECKPOINT = "/var/lib/migd/test-hardware-checkpoint.json"
REPORT, READ_ONLY_REPORT = "migd-selftest.md", "migd-selftest-read-only.md"
_PERSISTENCED = "nvidia-persiste"  # the kernel cuts names at 15 characters


def try_spare_gpu(host: Host, named: str, file: str | None) -> int:
    """Ask, lock, take a checkpoint, try each assumption, restore, and write the report."""
    host.require_root("test a GPU")
    settings = _settings(host)
    calls: list[DriverCall] = []
    driver = Driver(host, settings.driver_timeout, calls)
    # The question comes before the lock, so that an unanswered one does not keep the daemon waiting.
    with locks.gpus_lock(host, settings.lock_timeout, changing=False), _released(driver):
        offered = _spare_gpu(host, driver, named)
    _confirm(offered)
    process.defer_stop_signals()
    with (
        locks.run_lock(host, settings.lock_timeout),
        locks.gpus_lock(host, settings.driver_timeout, changing=True),
        _released(driver),
    ):
        gpu = _spare_gpu(host, driver, named)
        if gpu.uuid != offered.uuid:
            raise MigdError(f"{gpu} is no longer the card that you confirmed; nothing was changed")
        report = HardwareReport(gpu, driver.version(), host.simulated, calls)
        _write(file, REPORT, "")  # if it cannot be written, fail now and not minutes from now
        files.write(host.path(CHECKPOINT), json.dumps(checkpoint.document([gpu])).encode())
        card = GpuUnderTest(host, settings, driver, gpu, calls)
        try:
            _try_everything(card, report)
        finally:
            _restore(card, gpu, report)
    return _publish([report], file, REPORT)


def read_gpus(host: Host, named: str, file: str | None) -> int:
    """The readings of `migd status`, as root and as a user. With no run's lock, it keeps no change waiting for long."""
    settings = _settings(host)
    calls: list[DriverCall] = []
    driver = Driver(host, settings.driver_timeout, calls)
    version, refusal = "unknown", ""
    with locks.gpus_lock(host, settings.lock_timeout, changing=False), _released(driver):
        try:
            version = driver.version()
            gpus = driver.observe()
        except MigdError as error:
            # What a driver refuses is worth a report too, and the kernel still tells which cards there are.
            cards = [card for card in sysfs.gpus(host) if card.driver == "nvidia"]
            if error.trouble is Trouble.NO_DRIVER or not cards:
                raise
            refusal = str(error)
            log.error(refusal)
            gpus = tuple(
                Gpu(n, card.address, pci_id=card.pci_id, subsystem=card.subsystem) for n, card in enumerate(cards)
            )
        driver.release()
        gpus = tuple(_named_gpus(gpus, named))
        usage = users.usage(host, settings, [gpu.address for gpu in gpus])
    reports = []
    for gpu in gpus:
        report = HardwareReport(gpu, version, host.simulated, calls, stopped=refusal, read_only=True)
        report.profiles = gpu.profiles if gpu.profiles_live else None
        for assumption, reading in READINGS.items():
            unread = Observation(assumption, Answer.NOT_CHECKED, "the GPU could not be read")
            report.findings.append(unread if refusal else _try(assumption, partial(reading, host, gpu)))
        report.findings.append(_try(USER_SEES_SLICES, partial(a_user_sees_the_slices, host, gpu, usage)))
        for finding in report.findings:
            if finding.verdict is Answer.CONTRADICTED:
                log.info(f"{gpu}: contradicted: {finding.assumption}")
        reports.append(report)
    return _publish(reports, file, READ_ONLY_REPORT)


def _settings(host: Host) -> Settings:
    settings = Inputs(host).settings(os.environ)
    host.driver_root = settings.driver_root
    return settings


def _publish(reports: Sequence[HardwareReport], file: str | None, default: str) -> int:
    path = _write(file, default, render(*reports))
    log.info(f"{count_answers(*reports)}{' on the simulator' if reports[0].simulated else ''}; the report is in {path}")
    return 0 if all(report.passed for report in reports) else 1


def _write(file: str | None, default: str, text: str) -> Path:
    """Others may write in the current folder, so a link that has the default name is replaced, not followed."""
    path = Path(file or default).absolute()
    try:
        files.write(path, text.encode(), named=bool(file))
    except OSError as error:
        raise MigdError(f"cannot write {path}: {error.strerror}; --report names another file") from None
    return path


def _named_gpus(gpus: Sequence[Gpu], named: str) -> list[Gpu]:
    if not gpus:
        raise BadInput("this node has no NVIDIA GPU")
    if named.strip().lower() == "all":
        return list(gpus)
    try:
        listed = parse_devices(named)
    except ValueError as error:
        raise BadInput(f"the GPUs {error}, not {quote(named)}") from None
    for device in listed:
        if sum(is_device(gpu, device) for gpu in gpus) < (len(device) if isinstance(device, range) else 1):
            raise BadInput(f"this node has no GPU {spell_device(device)}; `migd status` lists its GPUs")
    if not listed:
        raise BadInput("name a GPU by its index, as `migd status` shows it")
    return [gpu for gpu in gpus if any(is_device(gpu, device) for device in listed)]


@contextmanager
def _released(driver: Driver) -> Iterator[None]:
    try:
        yield
    finally:
        driver.release()


def _spare_gpu(host: Host, driver: Driver, named: str) -> Gpu:
    """The GPU that is named, if it can be tested and put back."""
    if host.path(CHECKPOINT).exists():
        raise MigdError(f"an earlier test did not restore its GPU; {_how_to_restore(host)}")
    gpu, *others = _named_gpus(driver.observe(), named)
    if others:
        raise BadInput("the full test takes one GPU at a time; --read-only takes several")
    if gpu.fault:
        raise MigdError(f"{gpu}: {gpu.fault}")
    if gpu.mode is None:
        advice = " in display mode; use NVIDIA's display mode selector" if gpu.display_mode else ""
        raise BadInput(f"{gpu} has no MIG{advice}; `migd selftest --read-only` works on any GPU")
    if gpu.mode != gpu.pending:
        raise MigdError(f"{gpu} has a MIG mode pending, which a checkpoint cannot hold; reset it or reboot first")
    if gpu.is_pool:
        raise MigdError(f"{gpu} is part of a pool, which a checkpoint cannot hold; take it out of the pool first")
    # A monitor counts too: its refusals would pass for the driver's. nvidia-persistenced gives way by itself.
    if users := [holder for holder in holders.find(host, [gpu]) if holder.command != _PERSISTENCED]:
        raise Busy(users)
    return gpu


def _confirm(gpu: Gpu) -> None:
    phrase = f"erase GPU {gpu.index}"
    now = summarise(devices(gpu.instances)) if gpu.mode else "MIG off"
    log.info(f"{gpu}, {gpu.name}, now has {now}.")
    log.info("The test destroys its instances, switches its MIG mode and may reset it. Then it puts the layout back.")
    log.info(f"Type '{phrase}' to go on:")
    if sys.stdin.readline().strip() != phrase:
        raise BadInput("that was not the confirmation; nothing was changed")


def _try_everything(card: GpuUnderTest, report: HardwareReport) -> None:
    try:
        for assumption, check in checks.CHECKS.items():
            finding = _try(assumption, partial(check, card))
            log.info(f"{finding.verdict.value}: {assumption}")
            report.findings.append(finding)
        report.profiles = checks.profiles_in_full(card)
    except (Inapplicable, ModePending, DriverError) as error:
        log.warning(f"cannot compare the profiles with the catalogue: {error}")
    except MigdError as error:
        log.error(str(error))
        # The message of Busy names a user and a command, which the report must not.
        report.stopped = "another process began to use the GPU" if isinstance(error, Busy) else str(error)
        remaining = list(checks.CHECKS)[len(report.findings) :]
        report.findings += [
            Observation(assumption, Answer.NOT_CHECKED, "the run ended first") for assumption in remaining
        ]


def _try(assumption: str, check: Callable[[], str]) -> Observation:
    try:
        return Observation(assumption, Answer.CONFIRMED, check())
    except (Inapplicable, client.NoClient, ModePending) as error:
        return Observation(assumption, Answer.NOT_CHECKED, str(error))
    except (Contradicted, DriverError) as error:
        return Observation(assumption, Answer.CONTRADICTED, str(error))


def _restore(card: GpuUnderTest, before: Gpu, report: HardwareReport) -> None:
    log.info(f"{before}: putting the old layout back")
    try:
        card.restore(snapshot(before))
    except MigdError as error:
        report.not_restored = str(error)
        log.error(f"{before} is not as it was: {error}; {_how_to_restore(card.host)}")
        return
    card.host.path(CHECKPOINT).unlink()
    if _uuids(card.gpu) != _uuids(before):
        log.warning(f"{before}: its MIG devices have new UUIDs; update whatever names them, such as a CDI spec")


def _uuids(gpu: Gpu) -> dict[object, str]:
    return {
        (instance.place, compute.place): compute.uuid for instance in gpu.instances for compute in instance.computes
    }


def _how_to_restore(host: Host) -> str:
    return f"run `migd restore -f {host.path(CHECKPOINT)}`, then remove that file"
