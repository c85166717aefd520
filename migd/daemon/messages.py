"""What the daemon and its passes tell each other: why a pass starts, how it went, and when to try again."""

from enum import Enum

from migd.core.errors import BadInput, DriverError, NotReady, OnTrial, RebootNeeded, Trouble, UnitsDown, VersionMismatch
from migd.core.frozen import frozen
from migd.core.verdict import State, Verdict
from migd.run.goal import Request
from migd.run.outcome import Outcome
from migd.state.store import Record, Refused
from migd.system import sysfs
from migd.system.host import Host


class PassReason(Enum):
    """Why the daemon starts a pass."""

    APPLY = "apply"  # its start, a reload or a driver load; only these ask for drift to be repaired
    EDIT = "edit"  # a file was touched, which may or may not have changed what it says
    RETRY = "retry"  # after a failure, or a run that left work undone
    LOOK = "look"  # only to read the GPUs, whatever else is planned
    OWED = "owed"  # only to see to units, the drain and the gate, and to tell how the node stands
    BUSY = "busy"  # to see whether what it waits for is over
    DRIFT = "drift"  # a look that may lead to a run, since the selection was in place and none is planned
    CATCH_UP = "catch up"  # after a command, an upgrade or a crash
    UNDRAIN = "undrain"  # to ask a scheduler again
    DRIVER_GONE = "driver gone"
    STOP = "stop"


class Retry(Enum):
    NEVER = "never"  # until an edit, a reload or a driver load
    WHEN_DRIVER_COMES = "when the driver comes"
    WHEN_LIBRARY_COMES = "when the library comes"
    WHEN_LIBRARY_MATCHES = "when the library matches"
    WHEN_FREE = "when free"  # a GPU is busy
    AFTER_THE_TRIAL = "after the trial"  # the pass has done nothing, and is to be made again
    UNDRAIN = "undrain"  # only a scheduler is not ready yet
    BACK_OFF = "back off"


def retry_after(host: Host, outcome: Outcome) -> Retry:
    if any(isinstance(error, OnTrial) for error in outcome.errors):
        return Retry.AFTER_THE_TRIAL
    codes = {error.code for error in outcome.errors if isinstance(error, DriverError)}
    if (
        outcome.gpu_outage
        and any(isinstance(error, NotReady) for error in outcome.errors)
        and "DRIVER_NOT_LOADED" in codes
    ):
        return Retry.UNDRAIN  # a scheduler has yet to hear that the driver is gone
    if codes & {"DRIVER_NOT_LOADED", "LIBRARY_NOT_FOUND"} and _driver_may_come(host):
        return Retry.WHEN_DRIVER_COMES if "DRIVER_NOT_LOADED" in codes else Retry.WHEN_LIBRARY_COMES
    if outcome.blocked:
        return Retry.BACK_OFF if outcome.goal.kind.stands_in else Retry.WHEN_FREE
    hopeless = BadInput | RebootNeeded | UnitsDown | NotReady
    if any(isinstance(error, VersionMismatch) for error in outcome.errors):
        return Retry.WHEN_LIBRARY_MATCHES
    if any(error and error.trouble is Trouble.REFUSED for error in (*outcome.errors, outcome.goal.problem)):
        return Retry.BACK_OFF
    if outcome.half_done or not all(isinstance(error, hopeless) for error in outcome.errors):
        return Retry.BACK_OFF
    return Retry.UNDRAIN if any(isinstance(error, NotReady) for error in outcome.errors) else Retry.NEVER


def _driver_may_come(host: Host) -> bool:
    """It is not worth holding the boot for cards that another driver has."""
    return any(gpu.driver in ("", "nvidia") for gpu in sysfs.gpus(host))


@frozen
class PassRequest:
    reason: PassReason
    request: Request
    warned: tuple[str, ...] = ()  # warnings that earlier passes gave, and that this one need not repeat
    meaning: str = ""  # what the files said at the last pass
    despite_drift: bool = False  # this is an APPLY, or goes on with one that had to wait or failed
    owes_undrain: bool = False  # a scheduler is to be asked again, though the failed change is not due yet


@frozen
class PassResult:
    verdict: Verdict | None  # None: the pass ended before it had anything to say
    retry: Retry = Retry.NEVER
    label: str = ""
    reason: PassReason | None = None  # what the pass turned out to be for
    reached: bool = False  # every GPU that the driver can reach is as wanted
    disturbed: bool = False  # units were stopped or GPUs touched, so a retry is not free
    awaited: tuple[str, ...] = ()  # traces of the holders whose end makes a retry due at once
    rebooting: bool = False
    cluster_outage: bool = False  # nothing is wrong but a cluster that is out of reach
    undrain_owed: bool = False  # a scheduler was not ready to take the node back
    meaning: str = ""  # what the files say, if the pass read them
    failed_looks: int = 0  # in a row

    def text(self, most: int) -> str:
        if not self.verdict:
            return ""
        state = self.verdict.state
        head = "nothing selected" if state is State.UNSELECTED else state.value.replace("-", " ")
        return ": ".join(filter(None, [self.label, head, self.verdict.summary(most)]))

    @property
    def worth_holding_the_boot(self) -> bool:
        """Whether the cause may pass in a moment, and no consumer is down meanwhile."""
        passing = (Retry.WHEN_DRIVER_COMES, Retry.WHEN_LIBRARY_COMES, Retry.WHEN_FREE)
        return self.retry in passing and not self.disturbed


@frozen
class StepTaken:
    text: str
    shown: bool  # the steps of a mere probe only show that the pass lives


@frozen
class Settled:
    """The work on the GPUs is over. The pass goes on only to see consumers come up."""

    result: PassResult


@frozen
class Finished:
    result: PassResult
    warned: tuple[str, ...]
    refused: dict[type[Record], Refused] | None


@frozen
class Crashed:
    cause: str


Message = StepTaken | Settled | Finished | Crashed
