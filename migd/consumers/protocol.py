"""What a consumer of the GPUs has to do around a change, and what it tells `migd doctor`."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from migd.core.blockers import Impact, Inspection
from migd.core.frozen import frozen
from migd.core.model import Gpu
from migd.core.planner import Plan, Target


class Level(Enum):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"


class Finding(NamedTuple):
    check: str
    level: Level
    text: str
    remedy: str = ""


@frozen
class ChangeSummary:
    """How a run went, so far."""

    gpus: tuple[Gpu, ...] | None  # as they are now, if they could be read
    reached: Mapping[int, Target]  # by index, the goal's target for each GPU that now has it
    touched: tuple[int, ...]  # since the consumers last heard, even if put back
    succeeded: bool
    waited: bool  # a busy GPU held the change up
    gpu_outage: str  # that a selected GPU is lost, or that the driver is gone
    whole: bool  # nothing that is selected is missing, and it is as wanted
    first: bool  # no layout had been in place since the boot or the driver's load


class Consumer:
    """The protocol. Its methods are in the order of a run. Each does nothing unless a consumer overrides it.

    A method reports trouble by raising MigdError, and gives each outside call a deadline.
    """

    name: str
    drains: bool = False  # whether it has a `drain` that must be undone

    def begin(self) -> None:
        """First, even if nothing will change."""

    def vet(self, plan: Plan) -> None:
        """Raise Impossible if it is certain to reject the node as this plan leaves it. That is the whole goal."""

    def advise(self, plan: Plan) -> Iterable[str]:
        """What a person should know of this plan. `plan` and the commands that change GPUs print it."""
        return ()

    def drain(self, impact: Impact) -> None:
        """Keep new work off the node, and return at once. It is called again at each look while a GPU is busy."""

    def inspect(self, impact: Impact, found: Inspection) -> Inspection:
        """Add what it knows to what was found. It changes nothing, since `migd plan` asks too."""
        return found

    def prepare(self, impact: Impact, found: Inspection) -> None:
        """Clear the way. Nothing blocks the change, and migd has let go of the driver."""

    def publish(self, summary: ChangeSummary) -> None:
        """Pass on the GPUs as they are now, after a failure too."""

    def give_back(self) -> None:
        """Undo what `prepare` did, in this run or in one that crashed. It is called whatever else has failed."""

    def end(self, summary: ChangeSummary) -> None:
        """Last under the lock, unless `begin` failed."""

    def confirm(self) -> None:
        """See that what was given back works. The lock is free, and the boot no longer waits for migd."""

    def follow_up(self, summary: ChangeSummary, drained: bool) -> None:
        """After each run, and each probe that finds a fault. If `drained`, an `undrain` is to come."""

    def undrain(self, summary: ChangeSummary) -> None:
        """Let work in again, once nobody waits behind the drain. NotReady has the daemon ask again soon."""

    def diagnose(self, gpus: Sequence[Gpu]) -> Iterable[Finding]:
        """For `migd doctor`. It changes nothing."""
        return ()
