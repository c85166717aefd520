"""How a node stands. `judge` is the one place that picks a state, for the daemon and every command alike."""

from collections.abc import Iterable
from dataclasses import replace
from enum import Enum

from migd.core.errors import BadInput, Busy, MigdError, RebootNeeded, Trouble, exit_code, trouble_of
from migd.core.frozen import frozen
from migd.core.model import name_gpus
from migd.core.seen import SeenHolder


class State(Enum):
    IN_PLACE = "in-place"
    UNSELECTED = "unselected"
    NO_GPU = "no-gpu"
    PENDING = "pending"
    APPLYING = "applying"
    WAITING = "waiting"
    REBOOT_NEEDED = "reboot-needed"
    MANUAL = "manual"
    DRIFTED = "drifted"
    FALLBACK = "fallback"
    FAILED = "failed"

    @property
    def well(self) -> bool:
        return self in (State.IN_PLACE, State.UNSELECTED, State.NO_GPU)

    @property
    def passing(self) -> bool:
        """Whether a running daemon ends this state with no help."""
        return self in (State.PENDING, State.APPLYING, State.WAITING)


@frozen
class Verdict:
    state: State
    reason: str = ""
    in_place: bool = False  # the GPUs have the selected layout, or the whole fallback, whatever else is wrong
    holders: tuple[SeenHolder, ...] = ()  # who is in the way
    only_absence: bool = False  # all would be well, but for a card that has left the node
    trouble: Trouble = Trouble.OTHER

    @property
    def is_watched(self) -> bool:
        """The selection has been put in place, so that a difference from it is drift."""
        was_in_place = self.in_place or self.state is State.DRIFTED
        return self.state is not State.FALLBACK and was_in_place

    @property
    def ready(self) -> bool:
        """Whether consumers may start."""
        return self.in_place or self.state.well


@frozen
class Facts:
    """All that is known about the selection and the node. The defaults describe a node that nobody has looked at."""

    selected: bool = True
    problem: str = ""  # why the selection cannot be used
    obstacle: MigdError | None = None  # why the daemon cannot act, however good the selection is
    manual: str = ""  # what was applied by hand, while that stands
    has_gpus: bool = True
    had_gpus: bool = False
    absences: tuple[str, ...] = ()  # a line for each card that has left the bus, and is not ignored, and the remedy
    daemon_runs: bool = False
    same_driver: bool = False  # the driver has stayed loaded since a layout was last in place

    step: str = ""  # what a run is doing right now
    fallback: str = ""  # the label that this run applied in place of the selection
    differing: tuple[int, ...] | None = None  # the GPUs that are not as wanted; None if they were not read
    errors: tuple[MigdError, ...] = ()  # of this run, or of this reading
    holders: tuple[SeenHolder, ...] = ()
    last: Verdict | None = None  # the last verdict on this selection; a run, which knows better, leaves it out


def judge(facts: Facts) -> Verdict:
    verdict = _judge_the_layout(facts)
    if facts.absences and verdict.state is State.IN_PLACE:
        # The other GPUs are fit for work, so the node stays ready.
        return Verdict(State.FAILED, _lines(*facts.absences), in_place=True, only_absence=True)
    return verdict


def _judge_the_layout(facts: Facts) -> Verdict:
    """The first rule that applies decides."""
    in_place = facts.differing == ()
    last = facts.last or Verdict(State.PENDING)
    if last.trouble is Trouble.UNITS_DOWN or (last.trouble is Trouble.UNREAD and facts.differing is not None):
        last = Verdict(State.IN_PLACE if last.in_place else State.PENDING, in_place=last.in_place)  # known afresh

    if facts.step:
        return Verdict(State.APPLYING, facts.step, last.in_place, last.holders)

    if facts.fallback:
        result = "is in place" if in_place else "could not be applied in full"
        reason = _lines(facts.problem, f"the last good layout, {facts.fallback}, {result}", *facts.errors)
        return Verdict(State.FALLBACK, reason, in_place, facts.holders)
    # A scheduler's refusal shows only to a run, so a selection that merely fits does not end a fallback.
    if last.state is State.FALLBACK and (facts.problem or facts.errors or not (in_place or facts.manual)):
        unreadable = facts.differing is None and not all(isinstance(error, BadInput) for error in facts.errors)
        return replace(last, in_place=last.in_place and not unreadable)

    if facts.problem:
        return Verdict(State.FAILED, _lines(facts.problem, *facts.errors), in_place)
    if not facts.selected:
        return Verdict(State.FAILED, _lines(*facts.errors)) if facts.errors else Verdict(State.UNSELECTED)

    # One image can serve nodes with and without GPUs. A node that has lost them all is another matter.
    if not facts.has_gpus and facts.had_gpus:
        return Verdict(State.FAILED, _lines("this node had NVIDIA GPUs, and now shows none", *facts.absences))
    if not facts.has_gpus:
        return Verdict(State.NO_GPU, "this node has no NVIDIA GPU")

    if facts.errors:
        reason = _lines(*facts.errors)
        return Verdict(_state_after(facts.errors), reason, in_place, facts.holders, trouble=trouble_of(facts.errors))
    if facts.obstacle:
        in_place = in_place or (facts.differing is None and last.in_place and facts.same_driver)
        return Verdict(State.FAILED, str(facts.obstacle), in_place, trouble=facts.obstacle.trouble)
    if in_place:
        # A hook or a unit that failed after the change does not show on the GPUs.
        return last if last.state is State.FAILED and last.in_place else Verdict(State.IN_PLACE, in_place=True)
    if facts.manual:
        return Verdict(State.MANUAL, manual_reason(facts.manual))
    return _judge_by_the_last_verdict(facts, last)


def _judge_by_the_last_verdict(facts: Facts, last: Verdict) -> Verdict:
    """The GPUs differ from the selection, or were not read, and nothing that is known now says why."""
    if last.in_place or last.state is State.DRIFTED:
        if not facts.same_driver:
            return Verdict(State.PENDING, "the driver has been unloaded since the layout was applied")
        if facts.differing and last.state is not State.WAITING:  # as for a name that cannot move yet
            reason = f"{name_gpus(facts.differing)}: no longer as selected; `migd apply` puts that right"
            return Verdict(State.DRIFTED, reason)
        return last
    if last.state in (State.WAITING, State.FAILED, State.REBOOT_NEEDED, State.FALLBACK):
        return last
    if facts.last == last and facts.differing is None:
        return last
    if facts.daemon_runs:
        return Verdict(State.PENDING, "the daemon has not applied it yet")
    return Verdict(State.PENDING, "no daemon runs; `migd apply` applies it")


def _state_after(errors: Iterable[MigdError]) -> State:
    states = {Busy.exit_code: State.WAITING, RebootNeeded.exit_code: State.REBOOT_NEEDED}
    return states.get(exit_code(errors), State.FAILED)


def manual_reason(name: str) -> str:
    return f"{name} was applied by hand; `migd switch` or `systemctl reload migd` ends that"


def _lines(*parts: object) -> str:
    return "\n".join(dict.fromkeys(filter(None, map(str, parts))))
