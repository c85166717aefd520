"""Every layout that a model can have, found by brute force."""

from functools import cache

from migd.core import catalogue
from migd.core.model import Compute, Instance


@cache
def every_arrangement(key):
    profiles = catalogue.models()[key].profiles
    entire = next(each for each in profiles if each.id == 0)
    return [
        chosen
        for chosen in side_by_side([(each, start) for each in profiles for start in each.starts])
        if all(sum(each.engines[n] for each, _ in chosen) <= entire.engines[n] for n in range(4))
        and sum(each.slices for each, _ in chosen) <= entire.slices
    ]


@cache
def every_division(profile):
    chosen = side_by_side([(kind, start) for kind in profile.computes for start in kind.starts])
    return [tuple((kind.slices, start) for kind, start in each) for each in chosen if each]


def random_state(rng, key, divided):
    def computes(profile):
        division = rng.choice([(), *every_division(profile)]) if divided else [(profile.slices, 0)]
        return tuple(Compute(slices, start, None, number) for number, (slices, start) in enumerate(division))

    chosen = rng.choice(every_arrangement(key))
    return tuple(Instance(each, start, computes(each), number) for number, (each, start) in enumerate(chosen))


def side_by_side(placements):
    """Every set of (kind, start) in which nothing overlaps and no kind is there too often."""
    found = [()]
    for kind, start in placements:
        found += [
            (*chosen, (kind, start))
            for chosen in found
            if all(start + kind.size <= at or at + other.size <= start for other, at in chosen)
            and sum(other == kind for other, _ in chosen) < kind.max_count
        ]
    return found
