"""Reading what earlier runs, and the daemon, have stored. The ledger is what writes it."""

from collections.abc import Mapping

from migd.core.saved import Saved
from migd.edges import process, store, sysfs
from migd.edges.host import Host
from migd.formats import checkpoint


def daemon(host: Host) -> store.DaemonInfo | None:
    """The running daemon, if there is one."""
    stored = store.load(host, store.DaemonInfo)
    return stored if process.alive(stored.process) else None


def daemon_environment(host: Host) -> Mapping[str, str] | None:
    running = daemon(host)
    return running.environment if running else None


def step_in_progress(host: Host) -> str:
    progress = store.load(host, store.Progress)
    return progress.step if process.alive(progress.process) else ""


def last_good(host: Host) -> store.LastGood:
    return store.load(host, store.LastGood)


def last_placements(host: Host) -> Saved:
    return checkpoint.load(last_good(host).devices)


def last_switch(host: Host) -> store.Switched:
    return store.load(host, store.Switched)


def roll(host: Host, fingerprint: str) -> store.Roll | None:
    """The rolling switch to this selection, while it is unfinished."""
    stored = store.load(host, store.Roll)
    return stored if fingerprint and stored.fingerprint == fingerprint else None


def same_driver(host: Host) -> bool:
    """Whether the driver has stayed loaded since a run last reached its goal."""
    return _is_this_load(host, store.load(host, store.Applied).driver)


def begun(host: Host) -> bool:
    """Whether any run has taken up a usable layout since the driver was loaded."""
    applied = store.load(host, store.Applied)
    return _is_this_load(host, applied.begun) or _is_this_load(host, applied.driver)


def mode_pending(host: Host) -> bool:
    return _is_this_load(host, store.load(host, store.Applied).mode_pending)


def manual(host: Host, fingerprint: str) -> str:
    """What was applied by hand and still outranks the selection. A broken edit, with no fingerprint, ends nothing."""
    applied = store.load(host, store.Applied)
    same_selection = fingerprint in (applied.selection, "")
    return applied.manual if same_selection and _is_this_load(host, applied.driver) else ""


def _is_this_load(host: Host, stored: str) -> bool:
    return stored == driver_load(host)


def driver_load(host: Host) -> str:
    """Differs after every load of the driver. A container may hide the module, but this is never empty."""
    return sysfs.driver_identity(host) or "unseen"
