"""What should this node be? A caller's request becomes a goal, under the lock and anew at every try."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import field, replace
from enum import Enum
from typing import NamedTuple

from migd.core import labels, saved
from migd.core.errors import BadInput, Impossible, MigdError, quote, refuse
from migd.core.frozen import frozen
from migd.core.model import Gpu
from migd.core.planner import Selected, Target
from migd.core.saved import Saved
from migd.core.settings import CONF, ENVIRONMENT, PARSERS, Settings
from migd.formats.hooks import Hooks
from migd.gpu import cards
from migd.site.inputs import Inputs, Selection, conf_paths, config_paths, expand, hooks_path
from migd.site.saving import Stamps
from migd.site.slurm import NO_ROLL_UNDER_SLURM, under_slurm
from migd.state import cluster as stored_cluster
from migd.state import store
from migd.state.history import UndoPoint
from migd.state.node import Switched, has_begun, is_same_driver, load_last_good, manual_layout, open_roll
from migd.system import log, sysfs, systemd
from migd.system.host import Host


class GoalTraits(NamedTuple):
    """What sets one kind of goal apart from the others."""

    is_daemons: bool = False  # it speaks for the selection, and gives way to the fallback if it cannot be used at boot
    is_a_choice: bool = False  # a person asks for it now, so it gives advice, and counts for `undo`
    saves_label: bool = False  # it becomes the selection once it is in place
    outranks_selection: bool = False  # it stands until the next boot or edit, even if only in part
    stands_in: bool = False  # the selection cannot be used, and this takes its place
    has_layout: bool = True  # else there is only what an earlier run left undone


class GoalKind(GoalTraits, Enum):
    SELECTED = GoalTraits(is_daemons=True)
    SWITCH = GoalTraits(is_a_choice=True, saves_label=True)  # also `set` and `undo`
    MANUAL = GoalTraits(is_a_choice=True, outranks_selection=True)  # `apply` and `restore`
    FALLBACK = GoalTraits(stands_in=True)  # the last good layout
    RECOVERY = GoalTraits(has_layout=False)


class Proposal(NamedTuple):
    """What `set` or `undo` makes of the selection. From here on, each is a switch like any other."""

    layout: labels.Layout
    own_labels: bytes = b""  # migd's own file with that label in it, if the label is new
    exact: Saved | None = None  # placements that outrank the label's
    required: frozenset[int] = frozenset()  # GPUs that must change at once, even in a roll


Proposer = Callable[[Inputs], Proposal]


@frozen
class Request:
    """What a caller asks for."""

    kind: GoalKind
    owner: str = ""  # the process on whose behalf a drain is kept
    waits: bool = False  # the caller tries again if a GPU is busy, so the drain should stay
    debug: bool = False
    rolling: bool = False  # as the flag gave it; the setting may ask for it too
    trial: float | None = None  # how long a switch is tried before it is saved
    command: str = ""  # for the history: the command, or why the daemon makes this pass
    user: str = ""

    label: str = ""
    layout: labels.Layout | None = None  # for `apply`, which may have read it from standard input
    checkpoint: Saved | None = None  # for `restore`
    propose: Proposer | None = None  # for `set` and `undo`, in place of a label
    config_file: str = ""  # these three are as the flags gave them
    checkpoint_file: str = ""
    hooks_file: str = ""
    mode_only: bool = False
    skip_reset: bool = False

    began: float = 0.0  # when a switch was asked for, on the monotonic clock
    selected_then: str | None = None  # the label that was selected when it first had to wait

    stamps: Stamps | None = None  # of the files, as they were last found at rest
    reload: bool = False  # `systemctl reload`: the selection is meant, whatever stands against it
    booting: bool = False  # the boot is waiting for this run


@frozen
class Goal:
    request: Request
    kind: GoalKind
    label: str
    inputs: Inputs
    settings: Settings  # those of whoever asks
    layout: labels.Layout | None = None
    exact: Saved | None = None  # placements by GPU UUID, in place of a layout or before it
    mode_only: bool = False
    rolling: bool = False  # free GPUs go ahead of busy ones
    required: frozenset[int] = frozenset()  # except these, without which nothing does
    own_labels: bytes = b""  # to be written along with the conf
    saved: bool = False  # this run has made the label the selection
    problem: MigdError | None = None  # why this is a fallback or a recovery, and not what was asked for
    hooks: Hooks = field(default_factory=dict)
    hooks_file: str = ""
    last_placements: Saved = field(default_factory=dict)  # of the last good layout
    wishes: Saved = field(default_factory=dict)  # placements to prefer to those

    @property
    def selection(self) -> Selection:
        return self.inputs.selection

    @property
    def is_selection(self) -> bool:
        """Whether reaching this goal puts the selection in place."""
        if not self.layout or self.layout.fingerprint != self.selection.fingerprint:
            return False
        return self.selection.mode_only or not self.mode_only

    @property
    def is_whole(self) -> bool:
        """Whether the node goes back unless the label gets saved."""
        return self.kind.saves_label and not self.saved and not self.is_selection

    def select(self, host: Host, gpus: Sequence[Gpu], owed: Saved) -> Selected:
        """A target for each GPU that this goal is about. `owed` has the GPUs that a run left half done."""
        origin = self.request.checkpoint_file or self.label
        selected = saved.select(self.exact or {}, gpus, origin, all_present=self.kind.outranks_selection)
        if self.kind.stands_in:
            selected = replace(selected, targets={n: _any_profile(target) for n, target in selected.targets.items()})
        if not self.kind.has_layout:  # unlike a checkpoint, the journal knows that a GPU was no pool
            selected = replace(
                selected, targets={n: replace(it, pool=bool(it.pool)) for n, it in selected.targets.items()}
            )
        if self.layout:
            selected = _placed(self.layout.select(gpus, sysfs.foreign(host)), selected)
        selected = selected.refusing_pools(self.settings.why_no_pool if self.layout else "")
        if self.mode_only:
            # A half-done GPU needs whole instances again even so, and gets those that it had.
            selected, placements = selected.modes_only(), owed
        else:
            placements = self.last_placements | self.wishes
        if self.settings.why_no_pool:
            selected = selected.without_pools()  # one from before that setting closes, in a fallback too
        targets = {index: _steered(target, gpus[index], placements) for index, target in selected.targets.items()}
        return replace(selected, targets=targets)

    def remarks_on(self, gpus: Sequence[Gpu]) -> list[str]:
        return cards.doubts(self.inputs.host, gpus, self.settings.ignore_gpus) + labels.indexes_note(self.layout, gpus)

    def in_creation_order(self, gpu: Gpu) -> Gpu:
        """The driver does not tell in which order instances were made, but the stored layout may."""
        known = self.last_placements[gpu.uuid].instances if gpu.uuid in self.last_placements else ()
        return gpu.in_order([(instance.enum, instance.start) for instance in known])

    def back_to(self, owed: Saved) -> "Goal":
        """The goal that puts the journal's GPUs back, each as soon as it is free."""
        goal = replace(self, kind=GoalKind.RECOVERY, label="the journal", layout=None, exact=owed)
        return replace(goal, mode_only=False, rolling=True, required=frozenset())


def _placed(labelled: Selected, exact: Selected) -> Selected:
    """A label's targets, with exact placements where there are any. The names and the pools stay the label's."""
    targets = dict(labelled.targets)
    for index, target in exact.targets.items():
        said = labelled.targets.get(index, target)
        targets[index] = replace(target, origin=said.origin, label=said.label, names=said.names, pool=said.pool)
    return Selected(targets, labelled.warnings + exact.warnings, labelled.problems + exact.problems)


def _steered(target: Target, gpu: Gpu, placements: Saved) -> Target:
    """With a wish for the placements that this very card had, since MIG UUIDs depend on them."""
    # Placements from before it was a pool were not chosen to leave room.
    if target.layout is None and gpu.uuid in placements and (placements[gpu.uuid].pool or not target.pool):
        with suppress(Impossible):
            return replace(target, layout=_any_profile(saved.target(placements[gpu.uuid], gpu)).layout)
    return target


def _any_profile(target: Target) -> Target:
    """With only the sizes and placements of its compute instances, so that a new one gets the best profile.

    mig-parted makes some with fewer SMs than they could have. One that exists has the size and the place, and stays.
    """
    if target.layout is None:
        return target
    layout = (
        instance._replace(computes=tuple(compute._replace(enum=None) for compute in instance.computes))
        for instance in target.layout
    )
    return replace(target, layout=tuple(layout))


def settings_for(inputs: Inputs, kind: GoalKind) -> Settings:
    if kind.is_daemons:
        return inputs.daemon_settings
    return inputs.switch_settings if kind.saves_label else inputs.command_settings


def read_inputs(host: Host, request: Request, only_looks: bool = False) -> Inputs:
    """The site's files, once they are at rest. Settings that have no mistake become the last good ones."""
    unread = Inputs(host, daemons=os.environ if request.kind.is_daemons else None)
    inputs = unread.at_rest(lambda inputs: settings_for(inputs, request.kind), request.stamps)
    return inputs if only_looks else inputs.store_settings(accepting=request.reload)


def resolve(inputs: Inputs, request: Request) -> Goal:
    """Never raises. A request that cannot be met gives a recovery, so that a drain or owed work is seen to."""
    host, settings, last = inputs.host, settings_for(inputs, request.kind), load_last_good(inputs.host)
    goal = Goal(request, GoalKind.RECOVERY, request.label or inputs.selection.label, inputs, settings)
    goal = replace(goal, last_placements=last.devices, wishes=last.wishes)
    if request.owner:  # it is a run's, and no preview
        inputs.store_mistakes()
    try:
        hooks_file = request.hooks_file or str(hooks_path(host, settings))
        goal = replace(goal, hooks=inputs.hooks(settings, request.hooks_file), hooks_file=hooks_file)
    except BadInput as error:
        if not request.kind.is_daemons:  # the daemon has this as the selection's problem
            return replace(goal, problem=error)
    if request.kind.is_daemons:
        return _for_the_daemon(host, settings, goal)
    try:
        accepts_emptied_files = request.kind.saves_label and not request.propose  # `set` and `undo` do not
        refuse([*(settings.lasting_problems if accepts_emptied_files else settings.problems), *inputs.unfinished])
        wanted = _for_a_switch(goal) if request.kind.saves_label else _by_hand(goal)
        return replace(wanted, rolling=_rolls(host, settings, wanted))
    except MigdError as error:
        return replace(goal, problem=error)


def _by_hand(recovery: Goal) -> Goal:
    request = recovery.request
    goal = replace(recovery, kind=GoalKind.MANUAL, layout=request.layout, exact=request.checkpoint)
    return replace(goal, mode_only=request.mode_only)


def _rolls(host: Host, settings: Settings, goal: Goal) -> bool:
    """Whether a command's goal does. A `set` in the middle of a roll must not have to wait for the end of it."""
    if goal.exact is not None:
        return False  # the daemon, which finishes a roll, knows only labels
    if goal.request.trial is not None:
        return False
    within_a_roll = bool(goal.required) and bool(open_roll(host, goal.selection.layout))
    return _command_rolls(host, settings, goal.request.rolling or within_a_roll)


def _for_the_daemon(host: Host, settings: Settings, recovery: Goal) -> Goal:
    selection = recovery.selection
    if systemd.mig_manager_enabled(host):
        return recovery
    if selection.problem:
        return fall_back(host, recovery, selection.problem) or replace(recovery, problem=selection.problem)
    if not selection.layout or manual_layout(host, selection.fingerprint):
        return recovery
    if not sysfs.driver_identity(host) and not sysfs.gpus(host):
        return recovery
    rolls = _daemon_rolls(host, settings, asked=bool(open_roll(host, selection.layout)))
    rolls = rolls or (_is_to_be_made_again(host, selection) and not under_slurm(host, settings))
    return replace(
        recovery, kind=GoalKind.SELECTED, layout=selection.layout, mode_only=selection.mode_only, rolling=rolls
    )


def _is_to_be_made_again(host: Host, selection: Selection) -> bool:
    """It has been in place, and a boot or a load of the driver has wiped it. No old layout is left to keep whole."""
    if is_same_driver(host):
        return False
    point = store.load(host, UndoPoint)
    return point.now_fingerprint == selection.fingerprint and not point.unfinished and load_last_good(host).selected


def fall_back(host: Host, goal: Goal, problem: MigdError) -> Goal | None:
    """Only while the GPUs are as the driver's load left them. Any later, a bad edit must change nothing."""
    last = load_last_good(host)
    if not last.selected or has_begun(host):
        return None
    return replace(
        goal,
        kind=GoalKind.FALLBACK,
        label=last.label,
        layout=None,
        exact=goal.last_placements,
        mode_only=last.mode_only or goal.settings.mode_only,
        rolling=not under_slurm(host, goal.settings),
        problem=problem,
    )


def _for_a_switch(recovery: Goal) -> Goal:
    """The daemon has to find the label again, so it is looked up as the daemon will."""
    request, inputs = recovery.request, recovery.inputs
    host, daemons = inputs.host, inputs.daemon_settings
    require_conf_decides(inputs, request.label)
    _warn_of_emptied_files(inputs)
    if request.propose:
        proposal = request.propose(inputs)
    else:
        proposal = Proposal(labels.find(request.label, inputs.labels(daemons)))
    layout = proposal.layout
    if request.selected_then is not None:
        require_no_newer_choice(host, daemons, layout.label, request.began, request.selected_then)
    goal = replace(recovery, kind=GoalKind.SWITCH, label=layout.label, layout=layout, mode_only=daemons.mode_only)
    return replace(goal, exact=proposal.exact, required=proposal.required, own_labels=proposal.own_labels)


def _warn_of_emptied_files(inputs: Inputs) -> None:
    heeded, written = inputs.daemon_settings, inputs.written_settings
    if not heeded.emptied:
        return
    names = [name for name in PARSERS if name != "selected_config" and getattr(heeded, name) != getattr(written, name)]
    keys = ", ".join(f"MIGD_{name.upper()}" for name in names)
    loss = f"this switch still heeds {keys} as stored, but the daemon and later commands will not"
    for file in heeded.emptied:
        log.warning(f"{file} is empty or missing, and had settings; {loss if keys else 'this switch accepts that'}")


def hook_variables(goal: Goal) -> dict[str, str]:
    """The same names for the daemon and for every command. Those of mig-parted stand for its flags."""
    request = goal.request
    variables = {
        "MIGD_RUN_LABEL": goal.label,
        "MIG_PARTED_SELECTED_CONFIG": "" if request.checkpoint_file else goal.label,
        "MIG_PARTED_CONFIG_FILE": request.config_file or str(config_paths(goal.inputs.host, goal.settings)[0]),
        "MIG_PARTED_HOOKS_FILE": goal.hooks_file,
        "MIG_PARTED_DEBUG": str(request.debug).lower(),
        "MIG_PARTED_MODE_CHANGE_ONLY": str(goal.mode_only).lower(),
        "MIG_PARTED_SKIP_RESET": str(request.skip_reset).lower(),
    }
    if request.checkpoint_file:
        variables["MIG_PARTED_CHECKPOINT_FILE"] = request.checkpoint_file
    return variables


def require_conf_decides(inputs: Inputs, label: str) -> None:
    """A label that is saved in the conf must be the one that the daemon then finds and keeps."""
    refuse(inputs.daemon_settings.lasting_problems)
    host, daemons = inputs.host, inputs.written_settings if inputs.daemon_settings.emptied else inputs.daemon_settings
    if daemons.origins.get("selected_config") == ENVIRONMENT:
        raise BadInput(
            f"the daemon's environment selects {quote(daemons.selected_config)} and overrides {CONF}; "
            f"remove that from {inputs.place_of('selected_config')}, and restart the daemon"
        )
    file = daemons.files.get("selected_config", str(host.path(CONF)))
    if file != str(host.path(CONF)) and daemons.selected_config.lower() != label.strip().lower():
        selected = quote(daemons.selected_config)
        raise BadInput(f"{file} selects {selected} and outranks {CONF}; change the label there, or remove that line")
    if (selecting := stored_cluster.node_label(host, daemons)).value:
        # A label's value cannot hold `+`, and built-in labels take either.
        value = label.replace("+", ".") or "LABEL"
        raise BadInput(
            f"the node label {selecting.key} selects {quote(selecting.value)} and outranks {CONF}; run\n"
            f"kubectl label node {selecting.node} {selecting.key}={value} --overwrite"
        )
    inputs.require_daemon_sees([*conf_paths(host), *expand(config_paths(host, daemons)), hooks_path(host, daemons)])


def require_no_newer_choice(host: Host, daemons: Settings, label: str, began: float, selected_then: str) -> None:
    """For a switch that has waited since `began`. Of two that wait, the later one wins."""
    selected, last = daemons.selected_config, store.load(host, Switched)
    if selected.lower() == label.lower():
        return
    # If an earlier switch got through meanwhile, only an edit since then counts.
    expected = last.label if last.ended > began else selected_then
    if last.began > began or selected != expected:
        newer = quote(selected) if selected else "nothing"
        raise MigdError(f"{newer} was selected while this switch waited, so it gives way")


def _command_rolls(host: Host, settings: Settings, asked: bool) -> bool:
    rolls = asked or settings.rolling
    if rolls and under_slurm(host, settings):
        raise BadInput(NO_ROLL_UNDER_SLURM)
    return rolls


def _daemon_rolls(host: Host, settings: Settings, asked: bool) -> bool:
    try:
        return _command_rolls(host, settings, asked)
    except BadInput as refusal:
        log.warning(str(refusal))  # the boot still needs its layout, so the daemon goes on, all or nothing
        return False
