"""Whether, and when, a run that did not succeed is worth another."""

from enum import Enum

from migd.core.errors import BadInput, DriverError, NotReady, RebootNeeded, UnitsDown
from migd.edges import sysfs
from migd.edges.host import Host
from migd.flow.goal import Kind
from migd.flow.outcome import Outcome


class Occasion(Enum):
    """Why the daemon starts a pass."""

    APPLY = "apply"  # its start, an edit, a reload, a driver load, a retry, or a run that left debts
    BUSY = "busy"  # to see whether what it waits for is over
    DRIFT = "drift"  # MIGD_DRIFT_INTERVAL has passed
    CATCH_UP = "catch up"  # after a command or an upgrade, neither of which is a reason to repair drift
    UNDRAIN = "undrain"  # to ask a scheduler again
    DRIVER_GONE = "driver gone"
    STOP = "stop"


class Retry(Enum):
    NEVER = "never"  # until an edit, a reload or a driver load
    WHEN_QUIET = "when quiet"  # the files were being edited
    WHEN_DRIVER_COMES = "when the driver comes"
    WHEN_LIBRARY_COMES = "when the library comes"
    WHEN_FREE = "when free"  # a GPU is busy
    UNDRAIN = "undrain"  # only a scheduler is not ready yet
    BACK_OFF = "back off"


def retry_after(host: Host, outcome: Outcome) -> Retry:
    codes = {error.code for error in outcome.errors if isinstance(error, DriverError)}
    if outcome.outage and any(isinstance(error, NotReady) for error in outcome.errors) and "DRIVER_NOT_LOADED" in codes:
        return Retry.UNDRAIN  # a scheduler has yet to hear that the driver is gone
    if codes & {"DRIVER_NOT_LOADED", "LIBRARY_NOT_FOUND"} and _driver_may_come(host):
        return Retry.WHEN_DRIVER_COMES if "DRIVER_NOT_LOADED" in codes else Retry.WHEN_LIBRARY_COMES
    if outcome.blocked:
        return Retry.BACK_OFF if outcome.goal.kind is Kind.FALLBACK else Retry.WHEN_FREE
    hopeless = BadInput | RebootNeeded | UnitsDown | NotReady
    if outcome.half_done or not all(isinstance(error, hopeless) for error in outcome.errors):
        return Retry.BACK_OFF
    return Retry.UNDRAIN if any(isinstance(error, NotReady) for error in outcome.errors) else Retry.NEVER


def _driver_may_come(host: Host) -> bool:
    """It is not worth holding the boot for cards that another driver has."""
    return any(gpu.driver in ("", "nvidia") for gpu in sysfs.gpus(host))
