"""From what people need to the layout of one GPU that gives it to them."""

import re
from collections.abc import Iterator, Sequence
from functools import cache

from migd.core import capacity, sizes
from migd.core.errors import quote, refuse
from migd.core.frozen import frozen
from migd.core.model import Profile
from migd.core.placement import budget, place
from migd.core.profiles import Name, match_name
from migd.core.slices import GPU_INDEX, name_fault

SHARE_TOLERANCE = 1.5  # percentage points, so that 57% means four sevenths
MOST_NEEDS = 7
NEAREST_SHOWN = 3
_SHARE = re.compile(r"([0-9]{1,4}(?:\.[0-9]{1,3})?) ?%")
_AS_MANY_AS_FIT = re.compile(r"[*x] ?max$")


@frozen
class Workload:
    name: str
    gb: float  # at least this much for each instance; or
    share: float  # this percentage of the GPU; or
    profile: Name | None  # just this profile
    count: int | None  # None: as many as fit
    named: bool = True  # false if migd made the name up


@frozen
class Assignment:
    need: Workload
    profile: Profile
    count: int
    compute_share: float  # of the whole GPU, for one instance
    memory_share: float

    @property
    def gb(self) -> int:
        return sizes.named_gb(self.profile.name)

    @property
    def shortfall(self) -> str:
        return sizes.shortfall(self.need.gb, self.profile.name, self.profile.memory_mib)


Offer = tuple[Assignment, ...]


def parse(words: Sequence[str]) -> list[Workload]:
    needs, problems = [], []
    for number, text in enumerate(words, 1):
        need = _parse_need(text, f"need {number}")
        if not need:
            forms = "NAME=40gb, NAME=3g.40gb, NAME=10gb*3, NAME=10gb*max or NAME=50%"
            problems.append(f"{quote(text)} is not a need; write {forms}")
        elif need.profile and need.profile.compute != need.profile.slices:
            problems.append(
                f"{quote(text)} is part of a GPU instance, and suggest gives whole ones; `migd set` takes it"
            )
        else:
            needs.append(need)
    if (total := sum(need.share * (need.count or 1) for need in needs)) > 100.01:
        problems.append(f"the shares add up to {total:g}%")
    if len(needs) > MOST_NEEDS:
        problems.append(f"a GPU has at most {MOST_NEEDS} instances, and there are {len(needs)} needs")
    refuse(problems)
    return needs


def _parse_need(text: str, made_up_name: str) -> Workload | None:
    name, equals, wanted = text.strip().rpartition("=")
    if not text.isprintable() or "=" in name or (equals and not name):
        return None
    wanted, fills = _AS_MANY_AS_FIT.subn("", sizes.plain(wanted))
    amount, count = (wanted.strip(), None) if fills else sizes.split_count(wanted)
    share = float(match[1]) if (match := _SHARE.fullmatch(amount)) else 0.0
    asked = sizes.parse_size_or_profile(amount)
    if count == 0 or not (share or asked):
        return None
    gb, profile = (0.0, asked) if isinstance(asked, Name) else (asked or 0.0, None)
    return Workload(name.strip() or made_up_name, gb, share, profile, count, named=bool(name))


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


def best(needs: Sequence[Workload], profiles: tuple[Profile, ...]) -> tuple[Offer | None, list[Offer]]:
    """The offer that meets every need; or None, and the nearest that the GPU can do."""
    offers = list(_offers([(need, _candidates(need, profiles)) for need in needs], profiles, ()))
    if good := list(filter(_meets, offers)):
        return min(good, key=_rank), []
    ranked = sorted(offers, key=lambda offer: (round(_miss(offer), 6), _rank(offer)))
    nearest: dict[object, Offer] = {}
    for offer in ranked:  # of those with the same profiles, only the nearest is worth showing
        nearest.setdefault(tuple(counts(offer)), offer)
    shown = list(nearest.values())[:NEAREST_SHOWN]
    if any(need.share for need in needs) and ranked:
        fullest = max(ranked, key=lambda offer: sum(grant.count * grant.profile.slices for grant in offer))
        if counts(fullest) not in [counts(offer) for offer in shown]:
            shown.append(fullest)
    return None, shown


def _candidates(need: Workload, profiles: Sequence[Profile]) -> list[Profile]:
    """Raises Impossible if the need is for a profile that this GPU lacks."""
    if need.profile:
        return [match_name(need.profile, profiles)[0]]
    return [profile for profile in profiles if profile.plain]


def _offers(
    needs: Sequence[tuple[Workload, list[Profile]]], profiles: tuple[Profile, ...], so_far: Offer
) -> Iterator[Offer]:
    if not needs:
        yield so_far
        return
    need, candidates = needs[0]
    slices, width = budget(profiles)[0], capacity.width(profiles)
    for profile in candidates:
        for count in range(1, (need.count or slices) + 1):
            offer = (
                *so_far,
                Assignment(need, profile, count, 100 * profile.slices / slices, 100 * profile.size / width),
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
    def miss(grant: Assignment) -> float:
        need = grant.need
        short = 1 - grant.count / (need.count or grant.count)
        if need.share:
            return short + (abs(grant.compute_share - need.share) + abs(grant.memory_share - need.share)) / 200
        return short + (max(0.0, 1 - grant.gb / need.gb) if need.gb else 0.0)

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
