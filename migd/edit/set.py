"""`migd set`: the selection, with other profiles on some GPUs."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from migd.core.entries import Device, is_device, parse_devices, spell_device
from migd.core.errors import BadInput, Impossible, quote, refuse
from migd.core.labels import Layout
from migd.core.model import Gpu, losses
from migd.core.profiles import ProfileKind, name_advice, parse_kind, resolve_kind
from migd.core.slices import claims_of
from migd.edit import own_labels
from migd.edit.own_labels import Share, by_index, compose
from migd.run.goal import Proposal
from migd.run.inputs import Inputs

MOST_PROFILES = 64  # far beyond any GPU, so that a list which merely does not fit is told why


class Wish(NamedTuple):
    devices: tuple[Device, ...] | None  # None: every GPU that has MIG
    profiles: tuple[tuple[ProfileKind, int | None], ...] | None  # each with its pin; None: MIG off


def parse_wish(gpus: str, profiles: str) -> Wish:
    try:
        devices = None if gpus.strip().lower() == "all" else parse_devices(gpus)
    except ValueError as error:
        raise BadInput(f"the GPUs {error}, not {quote(gpus)}") from None
    if devices == ():
        raise BadInput("name the GPUs to change, as in `migd set 1 3g.40gb,3g.40gb`")
    if profiles.strip().lower() in ("off", "on"):
        return Wish(devices, () if profiles.strip().lower() == "on" else None)

    words = profiles.split(",")
    if len(words) > MOST_PROFILES:
        raise BadInput(f"more than {MOST_PROFILES} profiles are listed")
    parsed = [parse_kind(word.replace(":", "@")) for word in words]  # nvidia-smi writes a placement as `9:4`
    refuse(
        [
            f"{quote(word.strip())} is not a profile or a profile's id{name_advice(word)}"
            for word, profile in zip(words, parsed, strict=True)
            if not profile
        ]
    )
    return Wish(devices, tuple(filter(None, parsed)))


def propose_set(gpus: Sequence[Gpu], wish: Wish, inputs: Inputs) -> Proposal:
    selection = inputs.selection
    if selection.problem:
        raise selection.problem  # what the other GPUs are to be is not known
    if selection.mode_only and wish.profiles:
        raise BadInput("with MIGD_MODE_ONLY another program makes the instances, so `migd set` takes only on or off")
    changed = {gpu.index: Share(device, _body(gpu, wish, selection.layout, gpus)) for gpu, device in _meant(gpus, wish)}
    proposal = compose(inputs, selection.layout, gpus, changed, "set")
    _require_none_lost(proposal.layout, gpus)
    return proposal._replace(required=frozenset(changed))


def _require_none_lost(layout: Layout, gpus: Sequence[Gpu]) -> None:
    """A label that selects a lost GPU is not saved, so the others would change and not last."""
    if lost := losses(gpus[index] for index in layout.select(gpus).targets):
        raise Impossible("\n".join([*lost, "list that card in MIGD_IGNORE_GPUS to go on without it"]))


def _meant(gpus: Sequence[Gpu], wish: Wish) -> list[tuple[Gpu, Device]]:
    """Each GPU, with the name by which the label is to know it."""
    if wish.devices is None:
        found: list[tuple[Gpu, Device]]
        found = [(gpu, by_index(gpu)) for gpu in gpus if gpu.mode is not None and not gpu.ignored]
        problems = [] if found else ["no GPU here has MIG"]
    else:
        found, problems = [], []
        for device in wish.devices:
            matching = [gpu for gpu in gpus if is_device(gpu, device)]
            if len(matching) < (len(device) if isinstance(device, range) else 1):
                problems.append(f"this node has no GPU {_first_missing(device, gpus)}; `migd status` lists its GPUs")
            found += [(gpu, by_index(gpu) if isinstance(device, range) else device) for gpu in matching]
    for gpu, _ in found:
        if gpu.ignored:
            problems.append(f"{gpu} is in MIGD_IGNORE_GPUS, so migd leaves it alone")
        elif gpu.lost:
            problems.append(f"{gpu}: {gpu.lost}")
    refuse(problems, Impossible)
    return found


def _first_missing(device: Device, gpus: Sequence[Gpu]) -> str:
    return str(max(device.start, len(gpus))) if isinstance(device, range) else spell_device(device)


def _body(gpu: Gpu, wish: Wish, base: Layout | None, gpus: Sequence[Gpu]) -> own_labels.Body:
    if wish.profiles is None:
        return own_labels.entry_body(None)
    devices = [(_device_name(kind, gpu), start) for kind, start in wish.profiles]
    counts = Counter(name if start is None else f"{name}@{start}" for name, start in devices)

    # A service that is bound to a name should not stop just because its neighbours change.
    target = base.select(gpus).targets.get(gpu.index) if base else None
    unnamed, kept = Counter(name for name, _ in devices), {}
    for claim in claims_of(target.names or (), gpu) if target else ():
        if unnamed[claim.profile]:
            unnamed[claim.profile] -= 1
            kept[claim.name] = claim.profile
    return own_labels.entry_body(counts, kept)


def _device_name(kind: ProfileKind, gpu: Gpu) -> str:
    """An id says nothing to a reader of the label, so it is written as a name wherever the profiles are known."""
    if not gpu.profiles:
        return str(kind)
    try:
        found = resolve_kind(kind, gpu.profiles)
    except Impossible as error:
        raise Impossible(f"{gpu}: {error}") from None
    return found.profile.device_name(found.compute)
