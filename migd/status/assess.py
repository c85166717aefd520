"""The facts about the layout: what is selected, how the GPUs differ from that, and what the last run recorded."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from migd.core import saved
from migd.core.entries import is_listed, spell_device
from migd.core.errors import Impossible
from migd.core.model import Gpu, faults
from migd.core.planner import Plan, Selected, plan_node
from migd.core.settings import CONF, ENVIRONMENT, Settings
from migd.core.slices import names_are_given
from migd.core.verdict import LayoutFacts, LayoutState, State
from migd.gpu import cards
from migd.site.inputs import Selection
from migd.state import names as stored_names
from migd.state import store
from migd.state.journal import JournalRecord, describe_trial, trial_in_progress
from migd.state.node import (
    Applied,
    Cards,
    StoredLayout,
    is_same_driver,
    load_last_good,
    manual_layout,
    present_driver_load,
    running_daemon,
)
from migd.system import sysfs, systemd
from migd.system.host import Host


def facts_of_the_node(host: Host, selection: Selection, gpus: Sequence[Gpu] | None = None) -> LayoutFacts:
    """What holds whoever asks."""
    driver_not_asked = gpus is None and bool(sysfs.driver_identity(host))
    has_gpus = bool(gpus) or driver_not_asked or bool(sysfs.gpus(host))
    journal, trial = store.load(host, JournalRecord), trial_in_progress(host)
    return LayoutFacts(
        trial=describe_trial(trial) if trial else "",
        unfinished=bool(journal.unsaved and journal.devices and journal.unsaved.driver == present_driver_load(host)),
        selected=bool(selection.label),
        has_mistake=bool(selection.problem),
        is_doubtful=bool(selection.settings.problems),
        is_unknown=bool(selection.problem) and not selection.layout,
        manual=manual_layout(host, selection.fingerprint),
        has_gpus=has_gpus,
        had_gpus=has_gpus or _misses_gpus(host, selection.settings),
        daemon_runs=running_daemon(host) is not None,
        same_driver=is_same_driver(host),
    )


def _misses_gpus(host: Host, settings: Settings) -> bool:
    if not store.load(host, Cards).uuids:
        return bool(load_last_good(host).devices)  # the first release remembered no cards
    return any(not gpu.ignored for gpu in absent_cards(host, settings, None))


def ways_out(selection: Selection, missed: Sequence[Gpu]) -> str:
    """For the cards that are absent."""
    wait = ignoring(selection.settings, [gpu.address for gpu in missed])
    commands = " and ".join(f"`migd forget {gpu.address}`" for gpu in missed)
    return f"to wait for a repair, {wait}; to write it off, run {commands}"


def ignoring(settings: Settings, addresses: Sequence[str]) -> str:
    file = "the daemon's environment" if settings.origins.get("ignore_gpus") == ENVIRONMENT else CONF
    listed = ",".join([*map(spell_device, settings.ignore_gpus), *addresses])
    return f"set MIGD_IGNORE_GPUS={listed} in {settings.files.get('ignore_gpus', file)}"


def absent_cards(host: Host, settings: Settings, gpus: Sequence[Gpu] | None) -> list[Gpu]:
    return [replace(gpu, ignored=is_listed(gpu, settings.ignore_gpus)) for gpu in cards.absent(host, gpus)]


def facts_from_a_reading(host: Host, selection: Selection, gpus: Sequence[Gpu] | None) -> LayoutFacts:
    """For a reading, or for none. Why the GPUs differ is known only from the record."""
    facts, stored = facts_of_the_node(host, selection, gpus), store.load(host, StoredLayout)
    is_about_this = (stored.label, stored.fingerprint) == (selection.label, selection.fingerprint)
    if facts.is_unknown and stored.state == State.DRIFTED.value:
        is_about_this = facts.same_driver
    if stored.state == State.FALLBACK.value and stored.had_mistake and not facts.has_mistake:
        is_about_this = False  # its cause has been mended
    # Beside these the daemon no longer asks who is in the way.
    is_stale = not is_in_the_way_still(host, stored) and (facts.has_mistake or systemd.mig_manager_enabled(host))
    if is_about_this and not is_stale:
        facts = replace(facts, recorded=recorded_layout(host, stored))
    if facts.is_unknown and gpus is not None:
        return replace(facts, differing=_unlike_the_last_good(host, gpus) if facts.same_driver else None)
    try:
        plan = plan_of(host, selection, gpus)
    except Impossible as error:
        return replace(facts, errors=(error,))
    if not plan:
        return facts
    unlike = (*(change.gpu for change in plan.changes), *_misnamed(host, plan))
    going_back = store.load(host, JournalRecord).devices if facts.unfinished else {}
    differing = tuple(sorted({gpu.index for gpu in unlike if gpu.uuid not in going_back}))
    return replace(facts, differing=differing, faulty=tuple(faults(plan.gpus[index] for index in plan.indexes)))


def is_in_the_way_still(host: Host, stored: StoredLayout) -> bool:
    """False only if processes held the change up, and all of them have ended."""
    return not stored.holders or any(not it.pid or host.path(f"/proc/{it.pid}").exists() for it in stored.holders)


def _unlike_the_last_good(host: Host, gpus: Sequence[Gpu]) -> tuple[int, ...] | None:
    last = load_last_good(host)
    if last.mode_only or not store.load(host, Applied).targets:
        return None  # the GPUs are not meant to be as it says
    with suppress(Impossible):
        plan = plan_node(gpus, saved.select(last.devices, gpus, last.label, all_present=False))
        return tuple(change.gpu.index for change in plan.changes)
    return None


def _misnamed(host: Host, plan: Plan) -> list[Gpu]:
    """Names are part of a label. Services depend on them, though they do not show on the GPUs."""
    named = stored_names.named_slices(host, stored_names.CurrentNames)
    asked = [(change.gpu, change.target.names) for change in plan.selected]
    return [gpu for gpu, names in asked if names is not None and not names_are_given(names, gpu, named)]


def plan_of(host: Host, selection: Selection, gpus: Sequence[Gpu] | None) -> Plan | None:
    """What it would take to put the selection in place. Raises Impossible if it does not fit."""
    if not selection.layout or gpus is None:
        return None
    return plan_node(gpus, selected_by(host, selection, gpus))


def selected_by(host: Host, selection: Selection, gpus: Sequence[Gpu]) -> Selected:
    selected = selection.layout.select(gpus, sysfs.foreign(host)) if selection.layout else Selected({})
    selected = selected.refusing_pools(selection.settings.why_no_pool)
    return selected.modes_only().without_pools() if selection.mode_only else selected


def recorded_layout(host: Host, stored: StoredLayout) -> LayoutState | None:
    if stored.state not in [state.value for state in State]:
        return None
    if stored.state == State.FAILED.value and stored.in_place:
        return LayoutState(State.IN_PLACE, in_place=True)  # releases up to 0.3.0 stored other faults in this way
    layout = LayoutState(State(stored.state), stored.reason, stored.in_place, tuple(stored.holders), stored.trouble)
    layout = replace(layout, since=stored.since or None, remedy=stored.remedy)
    # Who was in the way, or what failed, in another load of the driver says nothing of this one.
    return layout if layout.is_watched or stored.driver in ("", present_driver_load(host)) else None
