"""What came of a run, for each GPU and as a whole."""

from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from enum import Enum

from migd.consumers.protocol import ChangeSummary
from migd.core.errors import (
    Busy,
    DriverError,
    DriverHung,
    GpuFault,
    MigdError,
    ModePending,
    NotReady,
    OutOfReach,
    RebootNeeded,
    Trouble,
    UnitsDown,
    VersionMismatch,
    exit_code,
    trouble_of,
)
from migd.core.frozen import frozen
from migd.core.model import Gpu, Holder, faults
from migd.core.planner import Target
from migd.core.seen import SeenHolder
from migd.core.verdict import LayoutFacts, State, state_after
from migd.run.goal import Goal
from migd.state.node import present_driver_load
from migd.status.assess import facts_from_a_reading, facts_of_the_node
from migd.system.host import Host


class Ending(Enum):
    KEPT = "kept"  # it already matched, or was only reset with its peers
    CHANGED = "changed"
    MODE_PENDING = "mode pending"  # the new mode is stored, and waits for a reset or a reboot
    PUT_BACK = "put back"  # the change failed, and it has its old placements
    STRANDED = "stranded"  # neither as wanted nor as before; the journal keeps it for the next run
    NOT_BEGUN = "not begun"  # something blocked the change, or ended it earlier
    FAULTY = "lost"  # it is lost, or cannot be read


@frozen
class GpuResult:
    before: Gpu
    after: Gpu
    ending: Ending
    error: MigdError | None = None
    touched: bool = False  # the driver was asked to change it, even if it was put back since
    created: int = 0  # GPU instances
    destroyed: int = 0

    @property
    def index(self) -> int:
        return self.before.index

    @property
    def as_wanted(self) -> bool:
        return self.ending in (Ending.KEPT, Ending.CHANGED)

    @property
    def changed(self) -> bool:
        return self.touched and self.ending in (Ending.CHANGED, Ending.MODE_PENDING)


@frozen
class Outcome:
    goal: Goal
    errors: tuple[MigdError, ...] = ()
    opening_errors: tuple[MigdError, ...] = ()  # those of them that kept the run from beginning
    closing_errors: tuple[MigdError, ...] | None = None  # those that came after the change; None if it never began
    gpus: tuple[Gpu, ...] | None = None  # as they are afterwards, if they could be read
    driver_load: str = ""  # the load of the driver in which they were first read
    first: bool = False  # no layout had been in place in that load
    results: tuple[GpuResult, ...] | None = None  # one for each GPU that the goal selects; None if it has no plan
    targets: Mapping[int, Target] = field(default_factory=dict)  # by index, what the goal asked of those GPUs
    side_results: tuple[GpuResult, ...] = ()  # of peers in a reset, of recovery, and of a waiting run's earlier tries
    unpublished: tuple[int, ...] = ()  # the GPUs that the consumers are to hear of
    half_done: frozenset[str] = frozenset()  # the UUIDs of the GPUs that the journal still holds
    stopped: tuple[str, ...] = ()
    started: tuple[str, ...] = ()  # or restarted
    refused: tuple[str, ...] = ()  # units that could not be
    on_trial: bool = False  # the layout is in place, and its label is yet to be saved or given up
    prepared: bool = False  # consumers were disturbed to clear the way
    renamings: tuple[str, ...] = ()  # a sentence for each name that came, went or moved
    seconds: float = 0.0

    def adding(self, errors: Iterable[MigdError]) -> "Outcome":
        """Each once, though two steps may have met it."""
        by_text = {str(error): error for error in self.errors}
        for error in errors:
            by_text.setdefault(str(error), error)
        return replace(self, errors=tuple(by_text.values()))

    @property
    def every_result(self) -> tuple[GpuResult, ...]:
        return (*(self.results or ()), *self.side_results)

    def ended(self, ending: Ending) -> list[int]:
        return sorted({result.index for result in self.every_result if result.ending is ending})

    @property
    def reached(self) -> bool:
        """Every selected GPU that could be planned is as wanted."""
        return self.results is not None and all(
            result.as_wanted or result.ending is Ending.FAULTY for result in self.results
        )

    @property
    def touched(self) -> bool:
        return any(result.touched for result in self.every_result)

    @property
    def changed(self) -> list[int]:
        return sorted({result.index for result in self.every_result if result.changed})

    @property
    def disturbed(self) -> bool:
        """Whether trying again would cost the node something."""
        if self.goal.rolling and self.holders and any(result.ending is Ending.CHANGED for result in self.results or ()):
            return False  # a roll has only so many steps, and one that got further must not slow the next
        return self.prepared or self.touched

    @property
    def failures(self) -> list[MigdError]:
        """A pending mode is no failure if the caller asked for the reset to be skipped."""
        return [error for error in self.errors if not (self.goal.request.skip_reset and isinstance(error, ModePending))]

    @property
    def exit_code(self) -> int:
        return exit_code(self.failures)

    @property
    def blocked(self) -> bool:
        return self.exit_code == Busy.exit_code

    @property
    def cluster_outage(self) -> bool:
        """Nothing is wrong but that the cluster is out of reach, which may also keep a drain from ending."""
        return trouble_of(error for error in self.errors if not isinstance(error, NotReady)) is Trouble.CLUSTER_AWAY

    @property
    def reason(self) -> str:
        return "\n".join(map(str, self.failures))

    @property
    def holders(self) -> list[Holder]:
        return [holder for error in self.errors if isinstance(error, Busy) for holder in error.holders]

    @property
    def state(self) -> State:
        """How the goal stands, which need not be how the selection does."""
        return state_after(self.errors)

    @property
    def summary(self) -> ChangeSummary:
        reached = {result.index: self.targets[result.index] for result in self.results or () if result.as_wanted}
        if self.goal.is_whole and not self.on_trial:
            reached = {}  # a label that is not saved gives no names, even to a GPU that matches it
        nothing_selected = not self.goal.selection.label and not self.goal.selection.problem
        return ChangeSummary(
            gpus=self.gpus,
            reached=reached,
            touched=self.unpublished,
            succeeded=not self.failures,
            waited=self.blocked,
            gpu_outage=self.gpu_outage,
            whole=not self.gpu_outage and (self.reached or nothing_selected),
            first=self.first,
        )

    @property
    def read_error(self) -> MigdError | None:
        """Why the GPUs could not be read at all."""
        causes = (DriverError, DriverHung, VersionMismatch, OutOfReach)
        return next((error for error in self.errors if self.gpus is None and isinstance(error, causes)), None)

    @property
    def gpu_outage(self) -> str:
        for error in self.errors:
            if isinstance(error, GpuFault) or error.trouble is Trouble.NO_DRIVER:
                return str(error) if isinstance(error, GpuFault) else "the NVIDIA GPU driver is gone"
        return ""


def facts_after_a_run(host: Host, outcome: Outcome) -> LayoutFacts:
    """For a run on the selection's behalf. Of its errors, only those that have no record of their own count here."""
    goal, lost = outcome.goal, faults(outcome.gpus or ())
    told_apart = (goal.problem, outcome.read_error, *outcome.opening_errors, *failed_steps(outcome))
    errors = tuple(
        error
        for error in outcome.errors
        if not (error in told_apart or str(error) in lost or isinstance(error, NotReady | UnitsDown))
    )
    # A driver that was loaded again since has none of the instances that the run made.
    is_current = outcome.driver_load == present_driver_load(host)
    if outcome.results is not None and is_current:
        faulty = [result for result in outcome.results if result.ending is Ending.FAULTY]
        facts = replace(
            facts_of_the_node(host, goal.selection, outcome.gpus),
            differing=tuple(result.index for result in outcome.results if not (result.as_wanted or result in faulty)),
            faulty=tuple(faults(result.before for result in faulty)),
        )
    else:
        facts = facts_from_a_reading(host, goal.selection, outcome.gpus if is_current else None)
    facts = replace(facts, errors=errors or facts.errors, holders=tuple(map(SeenHolder.of, outcome.holders)))
    if not goal.kind.stands_in:
        return facts
    ignored = {gpu.uuid for gpu in outcome.gpus or () if gpu.ignored}
    all_there = len(outcome.results or ()) == len((goal.exact or {}).keys() - ignored)
    return replace(
        facts,
        fallback=goal.label,
        misfit="" if goal.selection.problem else str(goal.problem),
        differing=facts.differing if all_there and outcome.results is not None else None,
    )


def failed_steps(outcome: Outcome) -> list[MigdError]:
    """What went wrong after the change, and has no other record. A job in a name's way is the layout's affair."""
    others = (NotReady, UnitsDown, Busy, RebootNeeded)
    closing = [error for error in outcome.closing_errors or () if error in outcome.errors]
    return [error for error in closing if not isinstance(error, others) and error is not outcome.read_error]
