"""From what people need to the layout of one GPU that gives it to them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from migd.core import capacity
from migd.core.errors import quote, refuse
from migd.core.model import Profile
from migd.core.placement import budget, place
from migd.core.profiles import parse_name
from migd.core.slices import GPU_INDEX, name_fault

SHARE_TOLERANCE = 1.5  # percentage points, so that 57% means four sevenths
MOST_NEEDS = 7
NEAREST_SHOWN = 3
_NEED = re.compile(r"(?:([^=]+)=)?\s*([0-9]{1,4}(?:\.[0-9]{1,3})?)\s*(gb|gib|%)\s*(?:[*x]\s*([0-9]{1,3}|max))?", re.I)


@dataclass(frozen=True)
class Need:
    name: str
    gb: float  # at least this much for each instance; or
    share: float  # this percentage of the GPU
    count: int | None  # None: as many as fit
    named: bool = True  # false if migd made the name up


@dataclass(frozen=True)
class Allotment:
    need: Need
    profile: Profile
    count: int
    compute_share: float  # of the whole GPU, for one instance
    memory_share: float

    @property
    def gb(self) -> int:
        name = parse_name(self.profile.name)
        return name.gb or 0 if name else 0


Offer = tuple[Allotment, ...]


def parse(words: Sequence[str]) -> list[Need]:
    needs, problems = [], []
    for number, text in enumerate(words, 1):
        match = _NEED.fullmatch(text.strip())
        if not match or not float(match[2]) or not (match[4] or "1").strip("0") or not text.isprintable():
            problems.append(f"{quote(text)} is not a need; write NAME=40gb, NAME=10gb*3, NAME=10gb*max or NAME=50%")
            continue
        count = None if (match[4] or "").lower() == "max" else int(match[4] or 1)
        gb, share = (0.0, float(match[2])) if match[3] == "%" else (float(match[2]), 0.0)
        needs.append(Need((match[1] or f"need {number}").strip(), gb, share, count, bool(match[1])))
    if (total := sum(need.share * (need.count or 1) for need in needs)) > 100.01:
        problems.append(f"the shares add up to {total:g}%")
    if len(needs) > MOST_NEEDS:
        problems.append(f"a GPU has at most {MOST_NEEDS} instances, and there are {len(needs)} needs")
    refuse(problems)
    return needs


def counts(offer: Offer) -> dict[Profile, int]:
    total: dict[Profile, int] = {}
    for grant in sorted(offer, key=lambda grant: (grant.profile.slices, grant.profile.size)):
        total[grant.profile] = total.get(grant.profile, 0) + grant.count
    return total


def slice_names(offer: Offer, many_gpus: bool) -> dict[str, str]:
    """The `names` of an entry: each need's own, with the GPU's index and a number where those tell slices apart."""
    found: dict[str, str] = {}
    problems = []
    for grant in offer:
        if not grant.need.named:
            continue
        stem = grant.need.name
        if many_gpus and GPU_INDEX not in stem:
            stem += f"-{GPU_INDEX}"
        for name in [stem] if grant.need.count == 1 else [f"{stem}-{n}" for n in range(1, grant.count + 1)]:
            if fault := name_fault(grant.need.name) or name_fault(name):
                problems.append(fault)
            elif name.lower() in map(str.lower, found):
                problems.append(f"the name {quote(name)} is given twice")
            found[name] = grant.profile.name
    refuse(problems)
    return found


def best(needs: Sequence[Need], profiles: tuple[Profile, ...]) -> tuple[Offer | None, list[Offer]]:
    """The offer that meets every need; or None, and the nearest that the GPU can do."""
    offers = list(_offers(needs, profiles, ()))
    if good := list(filter(_meets, offers)):
        return min(good, key=_rank), []
    ranked = sorted(offers, key=lambda offer: (round(_miss(offer), 6), _rank(offer)))
    nearest: dict[object, Offer] = {}
    for offer in ranked:  # of those with the same profiles, only the nearest is worth showing
        nearest.setdefault(tuple(counts(offer)), offer)
    shown = list(nearest.values())[:NEAREST_SHOWN]
    if any(need.share for need in needs) and ranked:
        fullest = max(ranked, key=lambda offer: sum(grant.count * grant.profile.slices for grant in offer))
        shown += [fullest] * all(counts(fullest) != counts(offer) for offer in shown)
    return None, shown


def _offers(needs: Sequence[Need], profiles: tuple[Profile, ...], so_far: Offer) -> Iterator[Offer]:
    if not needs:
        yield so_far
        return
    need, slices, width = needs[0], budget(profiles)[0], capacity.width(profiles)
    for profile in filter(lambda profile: profile.plain, profiles):
        for count in range(1, (need.count or slices) + 1):
            offer = (
                *so_far,
                Allotment(need, profile, count, 100 * profile.slices / slices, 100 * profile.size / width),
            )
            if not _fits(tuple(counts(offer).items()), profiles):
                break
            yield from _offers(needs[1:], profiles, offer)


@cache
def _fits(layout: tuple[tuple[Profile, int], ...], profiles: tuple[Profile, ...]) -> bool:
    return place(capacity.whole(dict(layout)), profiles) is not None


def _meets(offer: Offer) -> bool:
    """Shares are met if they all hold for compute, or all for memory."""
    shares = [grant for grant in offer if grant.need.share]
    by_compute = all(abs(grant.compute_share - grant.need.share) <= SHARE_TOLERANCE for grant in shares)
    by_memory = all(abs(grant.memory_share - grant.need.share) <= SHARE_TOLERANCE for grant in shares)
    enough = all(grant.gb >= grant.need.gb and grant.need.count in (None, grant.count) for grant in offer)
    return enough and (by_compute or by_memory)


def _miss(offer: Offer) -> float:
    def miss(grant: Allotment) -> float:
        need = grant.need
        short = 1 - grant.count / (need.count or grant.count)
        if need.share:
            return short + (abs(grant.compute_share - need.share) + abs(grant.memory_share - need.share)) / 200
        return short + max(0.0, 1 - grant.gb / need.gb)

    return sum(map(miss, offer))


def _rank(offer: Offer) -> tuple[float, ...]:
    """Most users, truest and fairest shares, least memory, then most compute, the first named first."""
    return (
        -sum(grant.count for grant in offer if grant.need.count is None),
        round(_miss(offer), 6),
        len({(grant.need.share, grant.profile) for grant in offer if grant.need.share}),
        sum(grant.count * grant.profile.size for grant in offer),
        -sum(grant.count * grant.profile.slices for grant in offer),
        *(-grant.profile.slices for grant in offer),
    )
