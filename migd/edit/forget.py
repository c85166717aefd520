"""`migd forget`: writing off a card that has left, after which the indexes close up."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from migd.core.entries import is_listed, parse_devices, spell_device
from migd.core.errors import BadInput, MigdError, quote, refuse
from migd.core.model import Gpu, name_gpus
from migd.gpu import cards, unlisted
from migd.gpu.machine import Machine
from migd.run import history, standing
from migd.run.goal import GoalKind, Request, read_inputs
from migd.site.inputs import Selection
from migd.state import store
from migd.state.journal import require_no_trial
from migd.state.node import Cards, load_last_good
from migd.status.assess import facts_from_a_reading
from migd.system import sysfs


class Renumbering(NamedTuple):
    address: str
    before: int  # the index by which layouts and MIGD_IGNORE_GPUS know it
    after: int


def forget(machine: Machine, named: str, user: str) -> tuple[Gpu, list[Renumbering]]:
    host, device = machine.host, _parse(named)
    with machine.locked(looking=True):
        require_no_trial(host)
        inputs = read_inputs(host, Request(GoalKind.SWITCH))
        selection = inputs.selection
        if selection.problem:
            raise selection.problem  # what the indexes mean is not known
        machine.use(selection.settings)
        gpus = machine.observe() if any(card.driver in ("", "nvidia") for card in sysfs.gpus(host)) else ()
        unlisted.require_reach(gpus)
        card = _find(device, gpus, gone := cards.departed(host, gpus))
        after = cards.recognise(host, gpus, selection.settings.ignore_gpus, without=card.address)
        later = [gpu for gpu in gone if gpu.index > card.index]  # they would come back to another index
        _require_same_meaning(selection, gpus, after, later)

        known, last = store.load(host, Cards), load_last_good(host)
        uuids = {address: uuid for address, uuid in known.uuids.items() if address != card.address}
        devices, wishes = (
            {uuid: it for uuid, it in kept.items() if uuid != card.uuid} for kept in (last.devices, last.wishes)
        )
        if not store.save(
            host, Cards(uuids, [address for address in known.retired if address in uuids], known.machine)
        ):
            raise MigdError(f"cannot store that in {host.path(store.STATE)}")
        store.save(host, replace(last, devices=devices, wishes=wishes))
        history.keep_forgetting(host, selection.label, user, card)
        standing.record_layout_state(host, selection, facts_from_a_reading(host, selection, after))
    standing.renew_metrics(machine, inputs)
    moved = [(old, new) for old, new in zip(gpus, after, strict=True) if old.layout_index != new.layout_index]
    renumbered = [Renumbering(old.address, old.layout_index, new.layout_index) for old, new in moved]
    return card, sorted([*renumbered, *(Renumbering(gpu.address, gpu.index, gpu.index - 1) for gpu in later)])


def _parse(named: str) -> str:
    try:
        (device,) = parse_devices(named)
    except ValueError:
        device = range(0)
    if isinstance(device, range):
        raise BadInput(f"name one card by its PCI address or its UUID, not {quote(named)}; `migd status` shows both")
    return device


def _find(device: str, here: Sequence[Gpu], gone: Sequence[Gpu]) -> Gpu:
    for gpu in gone:
        if is_listed(gpu, [device]):
            return gpu
    for gpu in here:
        if is_listed(gpu, [device]):
            raise BadInput(f"{gpu} is here, so it cannot be forgotten; MIGD_IGNORE_GPUS has migd leave a card alone")
    absent = ", ".join(gpu.address for gpu in gone) or "none"
    raise BadInput(f"this node remembers no card {spell_device(device)}; the cards that have left are: {absent}")


def _require_same_meaning(
    selection: Selection, before: Sequence[Gpu], after: Sequence[Gpu], gone: Sequence[Gpu]
) -> None:
    entries = selection.layout.entries or () if selection.layout else ()
    lists = [selection.settings.ignore_gpus, *(entry.devices for entry in entries if entry.devices)]
    problems = [
        f"without that card, the absent one at {gpu.address} would come back to another layout; "
        "first forget that one, or name it by address"
        for gpu in gone
        if any(is_listed(gpu, listed) != is_listed(replace(gpu, index=gpu.index - 1), listed) for listed in lists)
    ]
    if changed := [old for old, new in zip(before, after, strict=True) if old.ignored != new.ignored]:
        problems.append(_would_change("MIGD_IGNORE_GPUS", changed))
    if selection.layout:
        # An ignored card keeps its share of the label, for the day on which it is no longer ignored.
        now, then = (
            selection.layout.select([replace(gpu, ignored=False) for gpu in gpus]).targets for gpus in (before, after)
        )
        said = [{index: target.meaning for index, target in targets.items()} for targets in (now, then)]
        if changed := [gpu for gpu in before if said[0].get(gpu.index) != said[1].get(gpu.index)]:
            problems.append(_would_change(selection.label, changed))
    refuse(problems)


def _would_change(subject: str, gpus: Sequence[Gpu]) -> str:
    which, addresses = name_gpus(gpu.index for gpu in gpus), ", ".join(gpu.address for gpu in gpus)
    return (
        f"without that card, {subject} would say something else of {which}; "
        f"first name its GPUs by address ({addresses}), and not by index"
    )
