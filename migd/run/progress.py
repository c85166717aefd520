"""What a run gathers as its steps go."""

import time

from migd.core.errors import Busy, MigdError
from migd.core.model import Gpu
from migd.core.planner import Target
from migd.gpu.machine import Machine
from migd.run.consumers import Consumers
from migd.run.goal import Goal
from migd.run.outcome import Ending, GpuResult, Outcome
from migd.run.survey import Survey, Surveyor
from migd.state import store
from migd.state.faults import FailedSteps
from migd.state.journal import Journal
from migd.state.node import is_same_driver
from migd.system import systemd
from migd.system.host import Host


class GoalProgress:
    """One goal's way through steps 2 to 5. A run has one for its own goal, and one for half-done GPUs."""

    whole: Survey  # all that the goal asks
    free: Survey  # the part of that which may change now

    def __init__(self, goal: Goal, surveyor: Surveyor) -> None:
        self.goal, self.surveyor = goal, surveyor
        self.gpus: tuple[Gpu, ...] | None = None
        self.targets: dict[int, Target] | None = None  # None until there is a plan
        self.results: dict[int, GpuResult] = {}  # also of GPUs that only shared a reset
        self.waiting: list[Busy] = []  # in a roll, why the other GPUs cannot change yet
        self.errors: list[MigdError] = []

    def ended(self, *endings: Ending) -> list[GpuResult]:
        return [result for result in self.results.values() if result.ending in endings]


class Run:
    """It gathers results and errors as the steps go, and `outcome` freezes them."""

    def __init__(self, machine: Machine, goal: Goal) -> None:
        self.machine, self.host = machine, machine.host
        self.journal = Journal(machine.host)
        self.goal = goal
        self.consumers = Consumers(machine, goal, self.journal)
        self.own = self.part_for(goal)
        self.has_work = goal.kind.has_layout or not self.journal.empty or _tries_failed_steps(machine.host, goal)
        self.begun = False  # the opening hooks have let it go on
        self.recovery: GoalProgress | None = None
        self.gpus: tuple[Gpu, ...] | None = None  # as last read
        self.driver_load = ""
        self.unpublished: tuple[int, ...] = ()
        self.prepared = False
        self.tries_out = False  # it is to be put on trial if it succeeds, since it changes something
        self.on_trial = False
        self.tried: Outcome | None = None  # the change whose trial this run ends
        self.refusals: tuple[MigdError, ...] = ()  # of the opening hooks
        self.errors: list[MigdError] = []  # of all that comes after the goal's own change
        self._first, self._began = not is_same_driver(machine.host), time.monotonic()

    def fall_back_to(self, goal: Goal) -> None:
        """Before anything has been done for the selection. The hooks hear of the new label from here on."""
        self.goal = self.own.goal = goal
        self.consumers = Consumers(self.machine, goal, self.journal)
        self.own.surveyor = Surveyor(self.machine, goal, self.journal, self.consumers)

    def part_for(self, goal: Goal) -> GoalProgress:
        return GoalProgress(goal, Surveyor(self.machine, goal, self.journal, self.consumers))

    def note(self, part: GoalProgress, results: list[GpuResult]) -> None:
        part.results |= {result.index: result for result in results}
        after = {result.index: result.after for result in results}
        self.gpus = tuple(after.get(gpu.index, gpu) for gpu in self.gpus or ())

    def outcome(self) -> Outcome:
        own, targets = [result for _, result in sorted(self.own.results.items())], self.own.targets
        recovered = [result for result in self.recovery.results.values() if result.touched] if self.recovery else []
        problems = [self.goal.problem] if self.goal.problem and not self.goal.kind.has_layout else []
        earlier = self.tried or Outcome(self.goal)
        return Outcome(
            self.goal,
            opening_errors=self.refusals,
            closing_errors=tuple(self.errors) if self.begun or self.errors else None,
            gpus=self.gpus,
            driver_load=self.driver_load,
            first=self._first,
            results=None if targets is None else tuple(result for result in own if result.index in targets),
            targets=targets or {},
            side_results=(*(result for result in own if result.index not in (targets or {})), *recovered),
            unpublished=self.unpublished,
            half_done=frozenset(self.journal.gpus),
            stopped=tuple(dict.fromkeys([*earlier.stopped, *self.consumers.units.stopped])),
            started=tuple(self.consumers.units.started),
            refused=tuple(self.consumers.units.refused),
            on_trial=self.on_trial,
            prepared=self.prepared,
            renamings=(*(earlier.renamings if self.goal.saved else ()), *self.consumers.names.renamings),
            seconds=earlier.seconds + time.monotonic() - self._began,
        ).adding([*self.own.errors, *problems, *self.refusals, *self.errors])


def _tries_failed_steps(host: Host, goal: Goal) -> bool:
    """The daemon does, with no layout to apply too, unless it has to keep its hands off."""
    if not goal.request.kind.is_daemons or goal.selection.problem or goal.selection.idle_problem:
        return False
    return store.load(host, FailedSteps) != FailedSteps() and not systemd.mig_manager_enabled(host)
