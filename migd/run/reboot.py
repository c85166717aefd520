"""The one reboot that the daemon may ask for."""

from migd.core.errors import MigdError, ModePending
from migd.gpu import holders
from migd.gpu.machine import Machine
from migd.run.outcome import Outcome
from migd.state import store
from migd.state.node import RebootGuard
from migd.system import log, procfs
from migd.system.host import Host
from migd.system.systemd import DAEMON, Systemd

START_MARK = "system-migdstart.slice"  # migd.service wants it
MOST_REBOOTS = 3  # without a success between, in case the wanted state differs at every boot


def reboot_once(machine: Machine, outcome: Outcome) -> bool:
    """Reboot for a pending mode if that is allowed, safe and not yet tried. Says whether it is under way."""
    systemd = machine.systemd
    pending = outcome.errors and all(isinstance(error, ModePending) for error in outcome.errors)
    if not (pending and systemd and machine.settings.allow_reboot):
        return False
    gpus = outcome.gpus or ()
    modes = sorted((result.index, result.after.pending) for result in outcome.results or ())
    wanted = " ".join(f"{index}:{'on' if pending else 'off'}" for index, pending in modes)
    guard = store.load(machine.host, RebootGuard)
    try:
        if wanted in guard.tried or len(guard.tried) >= MOST_REBOOTS:
            raise MigdError("a reboot has been tried, and did not bring the wanted mode")
        if holders.jobs(machine.host, gpus) or not _early_in_boot(systemd):
            raise MigdError("the boot is over, or a consumer has started")
        if not _started_by_the_boot(systemd) or _is_awaited_by_a_script(machine.host):
            raise MigdError("migd was not started by the boot alone; reboot when the node has been set up")
        if not procfs.outlasts_reboot(machine.host, store.STATE):
            raise MigdError(f"{store.STATE} is in memory, so the guard against a reboot loop would not outlast it")
        if not store.save(machine.host, RebootGuard([*guard.tried, wanted])):
            raise MigdError("the guard against a reboot loop cannot be stored")
        machine.report("rebooting, so that the new MIG mode takes effect")
        systemd.reboot()
    except MigdError as error:
        log.warning(f"not rebooting: {error}")
        return False
    return True


def _early_in_boot(systemd: Systemd) -> bool:
    if systemd.system_state() not in ("initializing", "starting"):
        return False
    own = systemd.units([DAEMON])[0]
    return not any(unit.running for unit in systemd.related(own, "Before"))


def _started_by_the_boot(systemd: Systemd) -> bool:
    """Else a first-boot script may have started it, and would be cut short with nobody to run the rest.

    systemd does not say who queued a job. But the boot queues all of its own at once, long before sysinit.target is
    reached, and the slice that migd wants comes up at that moment, since it waits for nothing.
    """
    own = systemd.units([DAEMON])[0]
    # After a restart, whether by a script or after a crash, the units ordered after migd may not be held either.
    if systemd.get(own, "NRestarts", "Service") or systemd.get(own, "InactiveEnterTimestampMonotonic"):
        return False
    queued, initialised = (
        systemd.get(unit, "ActiveEnterTimestampMonotonic") or 0
        for name in (START_MARK, "sysinit.target")
        for unit in systemd.units([name])
    )
    return bool(0 < queued < initialised)


def _is_awaited_by_a_script(host: Host) -> bool:
    """A start or restart that comes while the boot's own is still queued joins that one, and leaves no other trace."""
    commands = (procfs.text(host, pid, "cmdline").split("\0") for pid in procfs.hosts_own(host, "systemctl"))
    return any(word.removesuffix(".service") in ("migd", "migd-ready") for words in commands for word in words)
