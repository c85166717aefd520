"""Gathering what `judge` needs to say how the selection stands, after a run or at a mere look."""

from collections.abc import Sequence
from dataclasses import replace

from migd.core import naming, roster
from migd.core.errors import GpuLost, Impossible, MigdError
from migd.core.model import Gpu, losses
from migd.core.planner import Plan, plan_node
from migd.core.state import Facts, State, Verdict
from migd.edges import cards, inventory, namebook, store, sysfs, systemd
from migd.edges.host import Host
from migd.flow import drain, inputs, recall
from migd.flow.goal import Kind
from migd.flow.inputs import Selection
from migd.flow.outcome import Outcome

RIVAL_REASON = (
    f"{systemd.RIVAL} is enabled, so the daemon changes nothing; "
    "run `migd import`, disable and mask that service, then `systemctl reload migd`"
)


def of_the_node(host: Host, selection: Selection, gpus: Sequence[Gpu] | None = None) -> Facts:
    """What holds whoever asks."""
    driver_not_asked = gpus is None and bool(sysfs.driver_identity(host))
    has_gpus = bool(gpus) or driver_not_asked or bool(sysfs.gpus(host))
    gone = absent_cards(host, gpus)
    all_written_off = bool(gone) and all(gpu.ignored for gpu in gone)
    return Facts(
        selected=bool(selection.label),
        problem=str(selection.problem or ""),
        obstacle=RIVAL_REASON if systemd.rival_enabled(host) else drain.not_ready(host),
        manual=recall.manual(host, selection.fingerprint),
        has_gpus=has_gpus,
        had_gpus=not has_gpus and not all_written_off and bool(recall.last_good(host).devices),
        absences=tuple(cards.describe_absence(gpu) for gpu in gone if not gpu.ignored),
        daemon_runs=recall.daemon(host) is not None,
        same_driver=recall.same_driver(host),
    )


def absent_cards(host: Host, gpus: Sequence[Gpu] | None) -> list[Gpu]:
    gone = cards.absent(host, gpus)
    ignored = inputs.daemon_settings(host).ignore_gpus if gone else ()
    return [replace(gpu, ignored=roster.is_listed(gpu, ignored)) for gpu in gone]


def after_a_run(host: Host, outcome: Outcome) -> Facts:
    """For a run on the selection's behalf, whose errors are the selection's."""
    goal, differing = outcome.goal, None
    # A driver that was loaded again since has none of the instances that the run made.
    if outcome.results is not None and outcome.driver_load == recall.driver_load(host):
        differing = tuple(each.index for each in outcome.results if not each.as_wanted)
    facts = replace(
        of_the_node(host, goal.selection, outcome.gpus),
        differing=differing,
        errors=outcome.errors,
        holders=tuple(map(inventory.holder, outcome.holders)),
    )
    if goal.kind is not Kind.FALLBACK:
        return facts
    ignored = {gpu.uuid for gpu in outcome.gpus or () if gpu.ignored}
    all_there = len(outcome.results or ()) == len((goal.exact or {}).keys() - ignored)
    return replace(facts, fallback=goal.label, problem=str(goal.problem), differing=differing if all_there else None)


def at_a_look(host: Host, selection: Selection, gpus: Sequence[Gpu] | None, errors: Sequence[MigdError] = ()) -> Facts:
    """For a reading, or for none. Why the GPUs differ is known only from the last verdict."""
    facts, differing = of_the_node(host, selection, gpus), None
    errors = tuple(errors)
    try:
        if plan := plan_of(host, selection, gpus):
            unlike = (*plan.lost, *(each.gpu for each in plan.changes), *_misnamed(host, plan))
            differing = tuple(sorted({gpu.index for gpu in unlike}))
            errors += tuple(map(GpuLost, losses(plan.lost)))
    except Impossible as error:
        errors += (error,)

    stored = store.load(host, store.Verdict)
    if stored.crashed and stored.label == selection.label:
        facts = replace(facts, obstacle=stored.reason)
    about_this = (stored.label, stored.fingerprint) == (selection.label, selection.fingerprint)
    return replace(facts, differing=differing, errors=errors, last=verdict_of(stored) if about_this else None)


def _misnamed(host: Host, plan: Plan) -> list[Gpu]:
    """Names are part of a label. Services depend on them, though they do not show on the GPUs."""
    homes = namebook.homes(host, namebook.Current)
    named = [(each.gpu, each.target.names) for each in plan.selected]
    return [gpu for gpu, names in named if names is not None and not naming.are_given(names, gpu, homes)]


def plan_of(host: Host, selection: Selection, gpus: Sequence[Gpu] | None) -> Plan | None:
    """What it would take to put the selection in place. Raises Impossible if it does not fit."""
    if not selection.layout or gpus is None:
        return None
    selected = selection.layout.select(gpus, sysfs.foreign(host))
    return plan_node(gpus, selected.modes_only() if selection.mode_only else selected)


def verdict_of(stored: store.Verdict) -> Verdict | None:
    if stored.state not in [state.value for state in State]:
        return None
    if stored.only_absence:
        return Verdict(State.IN_PLACE, in_place=True)
    return Verdict(State(stored.state), stored.reason, stored.in_place, tuple(stored.holders))
