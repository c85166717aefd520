"""What the daemon and its passes tell each other."""

from dataclasses import dataclass

from migd.core.state import State, Verdict
from migd.flow.goal import Request
from migd.flow.retry import Occasion, Retry


@dataclass(frozen=True)
class Job:
    occasion: Occasion
    request: Request
    warned: tuple[str, ...] = ()  # warnings that earlier passes gave, and that this one need not repeat
    only_undrain: bool = False  # a failed change is not due again yet, so nothing but the drain is seen to


@dataclass(frozen=True)
class Result:
    verdict: Verdict | None  # None: the pass ended before it had anything to say
    retry: Retry = Retry.NEVER
    label: str = ""
    disturbed: bool = False  # units were stopped or GPUs touched, so a retry is not free
    awaited: tuple[str, ...] = ()  # traces of the holders whose end makes a retry due at once
    rebooting: bool = False
    outage: bool = False  # nothing is wrong but a cluster that is out of reach
    undrain_owed: bool = False  # a scheduler was not ready to take the node back

    @property
    def text(self) -> str:
        if not self.verdict:
            return ""
        state = self.verdict.state
        head = "nothing selected" if state is State.UNSELECTED else state.value.replace("-", " ")
        return ": ".join(filter(None, [self.label, head, self.verdict.reason]))

    @property
    def worth_holding_the_boot(self) -> bool:
        """Whether the cause may pass in a moment, and no consumer is down meanwhile."""
        passing = (Retry.WHEN_QUIET, Retry.WHEN_DRIVER_COMES, Retry.WHEN_LIBRARY_COMES, Retry.WHEN_FREE)
        return self.retry in passing and not self.disturbed


@dataclass(frozen=True)
class Step:
    text: str
    shown: bool  # the steps of a mere look only show that the pass lives


@dataclass(frozen=True)
class Settled:
    """The work on the GPUs is over. The pass goes on only to see consumers come up."""

    result: Result


@dataclass(frozen=True)
class Finished:
    result: Result
    warned: tuple[str, ...]


@dataclass(frozen=True)
class Crashed:
    cause: str


Message = Step | Settled | Finished | Crashed
