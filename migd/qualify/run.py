"""The run: ask, lock, take a checkpoint, try each assumption, restore, and write the report."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from migd.core.errors import BadInput, Busy, DriverError, MigdError, ModePending
from migd.core.model import DriverCall, Gpu, devices, summarise
from migd.core.planner import snapshot
from migd.formats import checkpoint
from migd.gpu import holders
from migd.gpu.driver import Driver
from migd.qualify import checks, client
from migd.qualify.card import Card
from migd.qualify.report import Answer, HardwareReport, Observation, render
from migd.run.inputs import Inputs
from migd.system import files, locks, log, process
from migd.system.host import Host

CHECKPOINT = "/var/lib/migd/test-hardware-checkpoint.json"
_PERSISTENCED = "nvidia-persiste"  # the kernel cuts names at 15 characters


def main(argv: list[str], host: Host | None = None) -> int:
    parser = ArgumentParser(prog="python -m migd.qualify", description="Try migd's assumptions on one spare GPU.")
    parser.add_argument("gpu", type=int, help="its index, as `migd status` shows it")
    parser.add_argument("--report", type=Path, default=Path("build/hardware-report.md"), help="where to write it")
    parser.add_argument("--simulate", metavar="GPUS", help="use a simulated node, such as 2xh100-80gb")
    options = parser.parse_args(argv)
    try:
        if options.simulate is not None:
            from migd.sim.host import open_node

            host = open_node(options.simulate)
        return _run(host or Host(), options)
    except MigdError as error:
        log.error(str(error))
        return error.exit_code
    except (KeyboardInterrupt, OSError) as error:
        log.error(str(error) or "interrupted")
        return 1


def _run(host: Host, options: Namespace) -> int:
    host.require_root("test a GPU")
    settings = Inputs(host).settings(os.environ)
    calls: list[DriverCall] = []
    driver = Driver(host, settings.driver_timeout, calls)
    # The question comes before the lock, so that an unanswered one does not keep the daemon waiting.
    with locks.gpus_lock(host, settings.lock_timeout, changing=False), _released(driver):
        offered = _spare_gpu(host, driver, options.gpu)
    _confirm(offered)
    process.defer_stop_signals()
    with (
        locks.run_lock(host, settings.lock_timeout),
        locks.gpus_lock(host, settings.driver_timeout, changing=True),
        _released(driver),
    ):
        gpu = _spare_gpu(host, driver, options.gpu)
        if gpu.uuid != offered.uuid:
            raise MigdError(f"{gpu} is no longer the card that you confirmed; nothing was changed")
        report = HardwareReport(gpu, driver.version(), host.simulated, calls)
        files.write(options.report, b"", named=True)  # if it cannot be written, fail now and not minutes from now
        files.write(host.path(CHECKPOINT), json.dumps(checkpoint.document([gpu])).encode())
        card = Card(host, driver, gpu, calls)
        try:
            _try_everything(card, report)
        finally:
            _restore(card, gpu, report)
    files.write(options.report, render(report).encode(), named=True)
    log.info(f"{report.tally}; the report is in {options.report}")
    return 0 if report.passed else 1


@contextmanager
def _released(driver: Driver) -> Iterator[None]:
    try:
        yield
    finally:
        driver.release()


def _spare_gpu(host: Host, driver: Driver, index: int) -> Gpu:
    """The GPU with this index, if it can be tested and put back."""
    if host.path(CHECKPOINT).exists():
        raise MigdError(f"an earlier test did not restore its GPU; {_how_to_restore(host)}")
    gpus = driver.observe()
    if index not in range(len(gpus)):
        raise BadInput(f"this node has no GPU {index}; `migd status` lists its GPUs")
    gpu = gpus[index]
    if gpu.lost:
        raise MigdError(f"{gpu}: {gpu.lost}")
    if gpu.mode is None:
        advice = " in display mode; use NVIDIA's display mode selector" if gpu.display_mode else ""
        raise BadInput(f"{gpu} has no MIG{advice}")
    if gpu.mode != gpu.pending:
        raise MigdError(f"{gpu} has a MIG mode pending, which a checkpoint cannot hold; reset it or reboot first")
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


def _try_everything(card: Card, report: HardwareReport) -> None:
    try:
        for assumption in checks.CHECKS:
            finding = _try(card, assumption)
            log.info(f"{finding.verdict.value}: {assumption}")
            report.findings.append(finding)
        report.differences = checks.catalogue_differences(card)
    except (checks.Inapplicable, ModePending, DriverError) as error:
        log.warning(f"cannot compare the profiles with the catalogue: {error}")
    except MigdError as error:
        log.error(str(error))
        # The message of Busy names a user and a command, which the report must not.
        report.stopped = "another process began to use the GPU" if isinstance(error, Busy) else str(error)
        remaining = list(checks.CHECKS)[len(report.findings) :]
        report.findings += [
            Observation(assumption, Answer.NOT_CHECKED, "the run ended first") for assumption in remaining
        ]


def _try(card: Card, assumption: str) -> Observation:
    try:
        return Observation(assumption, Answer.CONFIRMED, checks.CHECKS[assumption](card))
    except (checks.Inapplicable, client.NoClient, ModePending) as error:
        return Observation(assumption, Answer.NOT_CHECKED, str(error))
    except (checks.Contradicted, DriverError) as error:
        return Observation(assumption, Answer.CONTRADICTED, str(error))


def _restore(card: Card, before: Gpu, report: HardwareReport) -> None:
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
