"""`migd set`: the selection, with other profiles on some GPUs."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from migd.core import saved
from migd.core.entries import Device, is_device, parse_devices, spell_device
from migd.core.errors import BadInput, Impossible, quote, refuse
from migd.core.labels import DISPLAY_MODE, Layout
from migd.core.model import Gpu, faults
from migd.core.profiles import (
    Name,
    ProfileId,
    ProfileKind,
    match_name,
    most_at_one_pin,
    name_advice,
    parse_kind,
    resolve_kind,
)
from migd.core.sizes import bare_gres, parse_size, plain, split_count
from migd.core.slices import SliceName, claims_of
from migd.edit import own_labels
from migd.edit.own_labels import GpuEntry, by_index, compose
from migd.run.goal import Proposal
from migd.site.inputs import Inputs
from migd.state import history as stored_history
from migd.state.journal import Journal
from migd.system import log

MOST_PROFILES = 64  # far beyond any GPU, so that a list which merely does not fit is told why

_OFF = ("off", "disabled", "disable")
_ON = ("on", "enabled", "enable", "no instances", "on, no instances")
_POOL = "pool"
_MODES = (*_OFF, *_ON, _POOL)
# The spaces that lie inside one profile with its count or its pin, and not between two.
_INNER_SPACE = re.compile(r"(?<=[*:@=]) | (?=[*:@=])|(?<=\bmig) |(?<=[0-9 ]x) | (?=x[0-9 ])")
_BETWEEN = re.compile(r" |\+(?!me|gfx)")
_SMALL_NUMBER = re.compile("[1-7]")
# Slurm and Kubernetes put a count after a colon, where nvidia-smi puts a pin. Only they spell a profile like this.
_SCHEDULERS_OWN = re.compile(r"_|gpu:|nvidia\.com/")

WantedSlice = tuple[ProfileKind, int | None]  # one slice, with its pin


class SetRequest(NamedTuple):
    devices: tuple[Device, ...] | None  # None: every GPU that has MIG
    profiles: tuple[WantedSlice, ...] | None  # None: MIG off
    notes: tuple[str, ...] = ()  # how words were taken that could be meant otherwise
    pool: bool = False


def parse_set_request(gpus: str, profiles: str) -> SetRequest:
    try:
        devices = None if plain(gpus) == "all" else parse_devices(gpus)
    except ValueError as error:
        raise BadInput(f"the GPUs {error}, not {quote(gpus)}") from None
    if devices == ():
        raise BadInput("name the GPUs to change, as in `migd set 1 3g.40gb,3g.40gb`")
    mode = plain(profiles).removeprefix("mig ")
    if mode in _MODES:
        return SetRequest(devices, None if mode in _OFF else (), pool=mode == _POOL)
    return SetRequest(devices, *_parse_profiles(bare_gres(profiles)))


def _parse_profiles(text: str) -> tuple[tuple[WantedSlice, ...], tuple[str, ...]]:
    """One item for each slice, and the notes."""
    words = [word for part in text.split(",", MOST_PROFILES) for word in _words(part)]
    counted = [_split_count(word) for word in words[: MOST_PROFILES + 1]]
    if len(words) > MOST_PROFILES or sum(count for _, count in counted) > MOST_PROFILES:
        raise BadInput(f"more than {MOST_PROFILES} profiles are listed")
    wanted: list[WantedSlice] = []
    notes, problems = [], []
    for word, (profile, count) in zip(words, counted, strict=True):
        if not (parsed := _parse_pinned(profile)):
            problems.append(f"{quote(word)} is not a profile or a profile's id{_advice(profile)}")
            continue
        if not count:
            problems.append(f"{quote(word)} asks for no slice; leave it out")
        kind, start = parsed
        if start and ":" in profile and "@" not in profile:
            pin = f"{quote(word)} is a pin, as in nvidia-smi: one slice that starts at memory slice {start}"
            notes.append(f"{pin}; to ask for {start} of them, write {start}x{kind}")
        wanted += [parsed] * count
    problems += [
        f"{kind}@{start} is one placement, so its count can be at most {most_at_one_pin(kind)}"
        for (kind, start), count in Counter(wanted).items()
        if start is not None and count > most_at_one_pin(kind)
    ]
    refuse(problems)
    return tuple(wanted), tuple(notes)


def _words(part: str) -> list[str]:
    """The profiles between two commas. One profile alone may have spaces anywhere, as it may in a config."""
    text = plain(part)
    if not _SCHEDULERS_OWN.search(text) and _parse_pinned(text):
        return [text]
    words = [word for word in _BETWEEN.split(_INNER_SPACE.sub("", text)) if word]
    # In `1g.10gb 5`, the 5 is far more likely a count than the id of a 4g, and a guess would change a GPU.
    if any("g" in word for word in words) and (number := next(filter(_SMALL_NUMBER.fullmatch, words), "")):
        advice = f"write a count as in {number}x1g.10gb, or put commas around an id"
        raise BadInput(f"the {number} in {quote(text)} could be a count or a profile's id; {advice}")
    return words or [text]


def _split_count(word: str) -> tuple[str, int]:
    marks = "[=:]" if _SCHEDULERS_OWN.search(word) else "="
    return split_count(re.sub(rf"{marks}(?=[0-9]{{1,4}}$)", "*", word))


def _parse_pinned(word: str) -> WantedSlice | None:
    return parse_kind(word) or parse_kind(word.replace(":", "@"))  # nvidia-smi writes a placement as `9:4`


def _advice(word: str) -> str:
    if word in _MODES:
        return f"; '{word}' stands alone, and the GPUs before it are one word, as in `migd set 0,1 {word}`"
    if word.startswith("all-"):
        return f"; it looks like a label, which `migd switch {word[:80]}` selects"
    if parse_size(word) is not None:
        return "; it is a size, and `migd suggest` finds the profiles for sizes"
    return name_advice(word.replace(":", "@"))


def propose_set(gpus: Sequence[Gpu], request: SetRequest, inputs: Inputs) -> Proposal:
    selection = inputs.selection
    if selection.problem:
        raise selection.problem  # what the other GPUs are to be is not known
    if selection.mode_only and request.profiles:
        raise BadInput("with MIGD_MODE_ONLY another program makes the instances, so `migd set` takes only on or off")
    meant = _meant(gpus, request)
    targets = selection.layout.select(gpus).targets if selection.layout else {}
    changed, warnings = {}, []
    for note in request.notes:
        log.warning(note)
    for gpu, device in meant:
        names = (targets[gpu.index].names or ()) if gpu.index in targets else ()
        kept = _kept_names(gpu, request.profiles or (), names)
        changed[gpu.index] = GpuEntry(device, own_labels.entry_body(_counts(gpu, request), kept, request.pool))
        warnings += [
            f"{gpu}: this drops the name {quote(named.name)}, since no {named.profile} is left for it"
            for named in names
            if named.name not in kept
        ]
    others = {} if selection.layout else _as_they_are(inputs, [gpu for gpu in gpus if gpu.index not in changed])
    proposal = compose(inputs, selection.layout, gpus, others | changed, "set")
    _require_none_lost(proposal.layout, gpus)
    for warning in warnings:  # only now, since a wish that is refused drops nothing
        log.warning(warning)
    return proposal._replace(required=frozenset(changed))


def _as_they_are(inputs: Inputs, gpus: Sequence[Gpu]) -> dict[int, GpuEntry]:
    """For a first selection, without which no boot would bring their slices back. Pins keep the slices' UUIDs."""
    names, half_done = stored_history.names_now(inputs.host), Journal(inputs.host).gpus
    found = {}
    for gpu in gpus:
        if gpu.mode is None or gpu.ignored or gpu.fault:
            continue
        if gpu.uuid in half_done:  # it is about to go back
            old = saved.target(half_done[gpu.uuid], gpu)
            gpu = replace(
                gpu, mode=old.enabled, pending=old.enabled, instances=old.layout or (), is_pool=bool(old.pool)
            )
        if not gpu.mode or inputs.selection.mode_only:
            body = own_labels.entry_body({} if gpu.mode else None)
        else:
            body = own_labels.pinned_body(
                gpu.instances, stored_history.names_on(gpu, names, gpu.instances), gpu.is_pool
            )
        # No label can say either of these, so selecting the GPU would change it.
        if gpu.mode != gpu.pending:
            log.warning(f"{gpu} is left out of the new label, since a change of its MIG mode is pending")
        elif not all(instance.computes for instance in gpu.instances) and not inputs.selection.mode_only:
            log.warning(f"{gpu} is left out of the new label, since it has a GPU instance with no compute instance")
        else:
            found[gpu.index] = GpuEntry(by_index(gpu), body)
    return found


def _require_none_lost(layout: Layout, gpus: Sequence[Gpu]) -> None:
    """A label that selects a lost GPU is not saved, so the others would change and not last."""
    if lost := faults(gpus[index] for index in layout.select(gpus).targets):
        raise Impossible("\n".join([*lost, "list that card in MIGD_IGNORE_GPUS to go on without it"]))


def _meant(gpus: Sequence[Gpu], request: SetRequest) -> list[tuple[Gpu, Device]]:
    """Each GPU, with the name by which the label is to know it."""
    if request.devices is None:
        found: list[tuple[Gpu, Device]]
        found = [(gpu, by_index(gpu)) for gpu in gpus if gpu.mode is not None and not gpu.ignored]
        screens = [f"{gpu} {DISPLAY_MODE}" for gpu in gpus if gpu.display_mode]
        problems = [] if found else screens or ["no GPU here has MIG"]
    else:
        found, problems = [], []
        for device in request.devices:
            matching = [gpu for gpu in gpus if is_device(gpu, device)]
            if len(matching) < (len(device) if isinstance(device, range) else 1):
                problems.append(f"this node has no GPU {_first_missing(device, gpus)}; `migd status` lists its GPUs")
            found += [(gpu, by_index(gpu) if isinstance(device, range) else device) for gpu in matching]
    for gpu, _ in found:
        if gpu.ignored:
            problems.append(f"{gpu} is in MIGD_IGNORE_GPUS, so migd leaves it alone")
        elif gpu.fault:
            problems.append(f"{gpu}: {gpu.fault}")
    refuse(problems, Impossible)
    return found


def _first_missing(device: Device, gpus: Sequence[Gpu]) -> str:
    return str(max(device.start, len(gpus))) if isinstance(device, range) else spell_device(device)


def _counts(gpu: Gpu, request: SetRequest) -> Counter[str] | None:
    """An id is written as it was typed: people use ids because they outlast a driver that renames the profiles."""
    if request.profiles is None:
        return None
    counts: Counter[str] = Counter()
    for kind, start in request.profiles:
        name = _device_name(kind, gpu)
        written = str(kind) if isinstance(kind, ProfileId) else name
        counts[written if start is None else f"{written}@{start}"] += 1
    return counts


def _kept_names(gpu: Gpu, wanted: Sequence[WantedSlice], names: Sequence[SliceName]) -> dict[str, str]:
    """A service that is bound to a name should not stop just because its neighbours change."""
    unnamed = Counter(_device_name(kind, gpu) for kind, _ in wanted)
    by_id = {_device_name(kind, gpu) for kind, _ in wanted if isinstance(kind, ProfileId)}
    kept = {}
    for claim in claims_of(names, gpu):
        if unnamed[claim.profile]:
            unnamed[claim.profile] -= 1
            kept[claim.name] = _without_size(claim.profile, gpu) if claim.profile in by_id else claim.profile
    return kept


def _without_size(name: str, gpu: Gpu) -> str:
    """`names` takes no ids. Where `3g` means the same profile, it outlasts a renaming just as an id does."""
    profile = next(profile for profile in gpu.profiles if profile.name == name)
    short = Name(profile.slices, profile.slices, None, name.partition("gb")[2])
    return str(short) if match_name(short, gpu.profiles)[0] == profile else name


def _device_name(kind: ProfileKind, gpu: Gpu) -> str:
    """In the card's own words, wherever its profiles are known."""
    if not gpu.profiles:
        return str(kind)
    try:
        found = resolve_kind(kind, gpu.profiles)
    except Impossible as error:
        raise Impossible(f"{gpu}: {error}") from None
    return found.profile.device_name(found.compute)
