"""How a node stands: the state of its layout, and a condition for each fault. The daemon and every command use this."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum

from migd.core.errors import Busy, MigdError, RebootNeeded, Trouble, exit_code, trouble_of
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


class ConditionKind(Enum):
    LAYOUT = "layout"
    MISTAKE = "mistake"
    RIVAL = "rival-manager"
    CRASH = "daemon-crashed"
    UNREADABLE = "driver"
    LOST = "gpu-lost"
    ABSENT = "gpu-absent"
    HALF_DONE = "gpu-not-put-back"
    UNIT = "unit-down"
    HOOK = "hook-failed"
    STEP = "step-failed"
    SCHEDULER = "scheduler"
    POOL = "pool"


@frozen
class Condition:
    kind: ConditionKind
    text: str
    remedy: str
    since: float | None = None
    trouble: Trouble = Trouble.OTHER
    imposes: State | None = None  # the node's state while this keeps the daemon from acting on the layout


@frozen
class LayoutState:
    """How the GPUs stand against the selection. This is the only part of a verdict that is stored."""

    state: State
    reason: str = ""
    in_place: bool = False  # the GPUs have the selected layout, or the whole fallback; a lost one has neither
    holders: tuple[SeenHolder, ...] = ()  # who is in the way
    trouble: Trouble = Trouble.OTHER
    since: float | None = None
    remedy: str = ""  # if there is a better one than the state's

    @property
    def is_watched(self) -> bool:
        """The selection has been put in place, so that a difference from it is drift."""
        was_in_place = self.in_place or self.state in (State.IN_PLACE, State.DRIFTED)
        return self.state is not State.FALLBACK and was_in_place


@frozen
class LayoutFacts:
    """All that is known of the selection and the GPUs. The defaults describe a node that nobody has looked at."""

    selected: bool = True
    has_mistake: bool = False  # in a file
    is_doubtful: bool = False  # it is in the settings, so what they select may not be what is meant
    is_unknown: bool = False  # it hides what is selected, so the GPUs are held against the last good layout
    manual: str = ""  # what was applied by hand, while that stands
    has_gpus: bool = True
    had_gpus: bool = False
    daemon_runs: bool = False
    same_driver: bool = False  # the driver has stayed loaded since a layout was last in place

    trial: str = ""  # what is on trial in the selection's place, and until when
    unfinished: bool = False  # a switch that is not saved has GPUs to put back, which do not count as differing
    fallback: str = ""  # the label that this run applied in place of the selection
    misfit: str = ""  # why it did, unless that was a mistake in a file
    differing: tuple[int, ...] | None = None  # the GPUs that are not as wanted; None if they were not read
    faulty: tuple[str, ...] = ()  # a line for each selected GPU that is lost, and so not among those
    errors: tuple[MigdError, ...] = ()  # what kept this run from the layout, or keeps the layout from fitting
    holders: tuple[SeenHolder, ...] = ()
    recorded: LayoutState | None = None  # where the last run or look left this selection; a run leaves it out


@frozen
class Verdict:
    state: State
    layout: LayoutState
    conditions: tuple[Condition, ...] = ()  # empty if and only if the state is well

    @property
    def ready(self) -> bool:
        """Whether consumers may start."""
        if self.layout.state in (State.UNSELECTED, State.NO_GPU):
            return self.state is not State.APPLYING
        return self.layout.in_place and all(each.kind is not ConditionKind.UNREADABLE for each in self.conditions)

    @property
    def faults(self) -> list[Condition]:
        """The conditions other than the layout's."""
        return [each for each in self.conditions if each.kind is not ConditionKind.LAYOUT]

    @property
    def reason(self) -> str:
        return _lines(*(each.text for each in self.conditions)) or self.layout.reason

    @property
    def trouble(self) -> Trouble:
        """The cause that all the faults have. That a scheduler waits meanwhile is no further trouble."""
        causes = {
            each.trouble
            for each in self.conditions
            if each.trouble is not Trouble.OTHER or each.kind is not ConditionKind.SCHEDULER
        }
        return causes.pop() if len(causes) == 1 else Trouble.OTHER

    def summary(self, most: int) -> str:
        """The conditions on one line of about this length. A long one is cut, so that it hides no other."""
        whole = "; ".join(f"{each.text}; {each.remedy}" for each in self.conditions) or self.layout.reason
        if len(whole) > most and self.conditions:
            share = most // len(self.conditions)
            whole = "; ".join(each.text[:share] + ("..." if each.text[share:] else "") for each in self.conditions)
        return whole.replace("\n", "; ")


_REMEDIES = {
    State.PENDING: "wait for the daemon, or run `migd apply`",
    State.APPLYING: "wait, as `migd status --wait` does",
    State.WAITING: "wait for whatever is in the way, or end it",
    State.REBOOT_NEEDED: "reboot",
    State.MANUAL: "`migd switch` or `systemctl reload migd` ends that",
    State.DRIFTED: "`migd apply` puts that right",
    State.FALLBACK: "mend the selection, or choose another with `migd switch`",
    State.FAILED: "see `migd doctor` and `journalctl -u migd`; `migd apply` tries again",
}


def judge(layout: LayoutState, faults: Sequence[Condition] = (), step: str = "") -> Verdict:
    """`step` is what a run is doing right now."""
    imposed = next((fault.imposes for fault in faults if fault.imposes), None)
    own: LayoutState | None
    if step:
        state, own = State.APPLYING, LayoutState(State.APPLYING, step)
    elif imposed and layout.state not in (State.FALLBACK, State.APPLYING):
        # That the daemon has yet to act is no news beside the reason why it cannot.
        state, own = imposed, None if layout.state is State.PENDING else layout
    else:
        state, own = State.FAILED if faults and layout.state.well else layout.state, layout
    if own and not own.state.well:
        remedy = own.remedy or _REMEDIES[own.state]
        faults = [Condition(ConditionKind.LAYOUT, own.reason, remedy, own.since, own.trouble), *faults]
    return Verdict(state, layout, tuple(faults))


def layout_state(facts: LayoutFacts) -> LayoutState:
    if facts.trial:
        return LayoutState(State.APPLYING, facts.trial, in_place=True)
    found, recorded = _layout_state(facts), facts.recorded
    if facts.unfinished or (facts.is_doubtful and found.state is not State.FALLBACK):
        found = replace(found, in_place=False)
    return replace(found, since=recorded.since) if recorded and recorded.state is found.state else found


def _layout_state(facts: LayoutFacts) -> LayoutState:
    matches, recorded = facts.differing == (), facts.recorded
    in_place = matches and not facts.faulty

    if facts.fallback:
        result = "is in place" if in_place else "could not be applied in full"
        reason = _lines(facts.misfit, f"the last good layout, {facts.fallback}, {result}", *facts.errors)
        return LayoutState(State.FALLBACK, reason, in_place, facts.holders)
    # A scheduler's refusal shows only to a run, so a selection that merely fits does not end a fallback.
    is_unmet = facts.has_mistake or (facts.selected and not (matches or facts.manual))
    if recorded and recorded.state is State.FALLBACK and is_unmet:
        return recorded

    if facts.is_unknown and facts.differing:
        return LayoutState(State.DRIFTED, f"{name_gpus(facts.differing)}: no longer as selected")
    if facts.is_unknown and facts.differing is None and recorded and recorded.state is State.DRIFTED:
        return recorded
    if facts.is_unknown:
        return LayoutState(State.PENDING, "it is not known what is selected")
    if not facts.selected:
        return LayoutState(State.UNSELECTED)
    # One image can serve nodes with and without GPUs. A node that has lost them all is another matter.
    if not facts.has_gpus and facts.had_gpus:
        return LayoutState(State.FAILED, "this node had NVIDIA GPUs, and now shows none")
    if not facts.has_gpus:
        return LayoutState(State.NO_GPU, "this node has no NVIDIA GPU")

    if errors := facts.errors:
        return LayoutState(state_after(errors), _lines(*errors), in_place, facts.holders, trouble_of(errors))
    if matches:
        return LayoutState(State.IN_PLACE, in_place=in_place)
    if facts.manual:
        return LayoutState(State.MANUAL, f"{facts.manual} was applied by hand")
    return _as_recorded(facts)


def _as_recorded(facts: LayoutFacts) -> LayoutState:
    """The GPUs differ from the selection, or were not read, and only the last run or look can say why."""
    recorded = facts.recorded
    if recorded and recorded.is_watched:
        if not facts.same_driver:
            return LayoutState(State.PENDING, "the driver has been unloaded since the layout was applied")
        if facts.differing and recorded.state is not State.WAITING:  # as for a name that cannot move yet
            return LayoutState(State.DRIFTED, f"{name_gpus(facts.differing)}: no longer as selected")
        return recorded
    if recorded and recorded.state in (State.WAITING, State.FAILED, State.REBOOT_NEEDED):
        return recorded
    if recorded and recorded.state is State.NO_GPU and facts.differing is None:
        return recorded
    if facts.daemon_runs:
        return LayoutState(State.PENDING, "the daemon has not applied it yet")
    return LayoutState(State.PENDING, "no daemon runs to apply it")


def state_after(errors: Iterable[MigdError]) -> State:
    states = {0: State.IN_PLACE, Busy.exit_code: State.WAITING, RebootNeeded.exit_code: State.REBOOT_NEEDED}
    return states.get(exit_code(errors), State.FAILED)


def _lines(*parts: object) -> str:
    return "\n".join(dict.fromkeys(filter(None, map(str, parts))))
