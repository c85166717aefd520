"""The planner against brute force, on every model."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import combinations_with_replacement, product

import pytest

from migd.core import capacity, catalogue
from migd.core.errors import Impossible
from migd.core.model import Compute, Holder, Instance
from migd.core.placement import place, sizes_of
from migd.core.planner import Target, plan_gpu
from migd.core.profiles import derive_name, match_name, parse_name
from tests.support.layouts import every_arrangement, every_division, random_state
from tests.support.sweeps import sampled


def shape(model):
    """All that the planner sees of a model. Brute force is slow, so models that are alike in it are tried once."""
    return tuple(each._replace(name=each.plain, memory_mib=0, sm=0) for each in model.profiles)


MODELS = list({shape(model): key for key, model in reversed(catalogue.models().items()) if model.profiles}.values())


@cache
def by_profiles(key):
    found = {}
    for chosen in every_arrangement(key):
        found.setdefault(frozenset(each for each, _ in chosen), []).append(chosen)
    return found


def device_places(instances):
    return {(each.place, compute.place) for each in instances for compute in each.computes}


def solutions(key, wanted):
    for chosen in by_profiles(key).get(frozenset(wanted), ()):
        options = [[d for d in every_division(each) if all(s in wanted[each] for s, _ in d)] for each, _ in chosen]
        for divisions in product(*options):
            layout = [
                Instance(*slots, tuple(Compute(*c) for c in d)) for slots, d in zip(chosen, divisions, strict=True)
            ]
            if sizes_of(layout) == wanted:
                yield device_places(layout)


@pytest.mark.parametrize("key", sampled(MODELS, "a30"))
def test_a_placement_is_found_exactly_when_one_exists(key):
    profiles = catalogue.models()[key].profiles
    possible = {frozenset(Counter(each for each, _ in chosen).items()) for chosen in every_arrangement(key)}
    for size in range(1, max(map(len, every_arrangement(key))) + 2):
        for asked in map(Counter, combinations_with_replacement(profiles, size)):
            found = place(capacity.whole(asked), profiles)
            assert (found is not None) == (frozenset(asked.items()) in possible), asked


@pytest.mark.parametrize("divided", [False, True], ids=["whole", "divided"])
@pytest.mark.parametrize("key", sampled(MODELS, "a30"))
def test_busy_devices_stay_and_so_do_as_many_others_as_can(key, divided):
    rng = random.Random(f"{key} {divided}")
    blank = replace(catalogue.imagine(key)[0], mode=True, pending=True)
    for _ in range(60):
        before = random_state(rng, key, divided)
        wanted = sizes_of([each for each in random_state(rng, key, divided) if each.computes])
        busy = [(each, compute) for each in before for compute in each.computes if rng.random() < 0.2]
        holders = [Holder(0, "job", 1, instance=each.id, compute=compute.id, job=True) for each, compute in busy]
        must_stay = {(each.place, compute.place) for each, compute in busy}
        gpu = replace(blank, instances=before)

        change = plan_gpu(gpu, Target(True, wanted), holders)

        every = list(solutions(key, wanted))
        assert device_places(change.after) in every
        assert change == plan_gpu(gpu, Target(True, wanted), holders)
        sparing = [each for each in every if must_stay <= each]
        assert any(map(change.disturbs, holders)) == (not sparing)
        if sparing:
            kept = device_places(before) & device_places(change.after)
            assert len(kept) == max(len(each & device_places(before)) for each in sparing)
        assert not plan_gpu(replace(gpu, instances=change.after), Target(True, wanted)).needed


@pytest.mark.parametrize("divided", [False, True], ids=["whole", "divided"])
@pytest.mark.parametrize("key", sampled(MODELS, "a30"))
def test_as_many_named_devices_stay_as_can(key, divided):
    rng = random.Random(f"names {key} {divided}")
    blank = replace(catalogue.imagine(key)[0], mode=True, pending=True)
    for _ in range(30):
        before = tuple(
            each._replace(computes=tuple(c._replace(uuid=f"{each.id}/{c.id}") for c in each.computes))
            for each in random_state(rng, key, divided)
        )
        wanted = sizes_of([each for each in random_state(rng, key, divided) if each.computes])
        named = {(each.place, c.place): c.uuid for each in before for c in each.computes if rng.random() < 0.3}

        change = plan_gpu(replace(blank, instances=before), Target(True, wanted, keep=frozenset(named.values())))

        most = max(len(each & named.keys()) for each in solutions(key, wanted))
        assert len(device_places(change.after) & named.keys()) == most


@pytest.mark.parametrize("key", sampled(MODELS, "a30"))
def test_pins_are_met_exactly_when_they_can_be(key):
    rng, profiles = random.Random(f"pins {key}"), catalogue.models()[key].profiles
    for _ in range(60):
        counts = Counter(each for each, _ in rng.choice(every_arrangement(key)[1:]))
        pinned = {(each, rng.choice(each.starts)) for each in counts if rng.random() < 0.6}
        pins = {(each, start): (each.slices,) for each, start in pinned}

        found = place(capacity.whole(counts), profiles, random_state(rng, key, divided=False), pins=pins)

        fitting = [set(each) for each in every_arrangement(key) if Counter(kind for kind, _ in each) == counts]
        possible = [each for each in fitting if pinned <= each]
        assert {(each.profile, each.start) for each in found} in possible if possible else found is None


def test_media_engines_count_even_if_the_largest_profile_has_none():
    profiles = [
        each._replace(engines=(0, 0, 0, 0)) if each.plain else each for each in catalogue.models()["a30"].profiles
    ]
    assert place({match_name(parse_name("1g+me"), profiles)[0]: (1,)}, profiles)


def test_compute_instances_are_packed_into_the_fewest_instances():
    gpu = catalogue.imagine("a100-40gb")[0]
    profile = match_name(parse_name("3g"), gpu.profiles)[0]
    assert [len(each.computes) for each in place({profile: (1, 1, 1)}, gpu.profiles)] == [3]
    assert len(place({profile: (1, 1, 1, 1)}, gpu.profiles)) == 2


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"3g": 2, "1g": 1}, "needs 9 memory slices and the GPU has 8; 2 x 3g.20gb would fit"),
        ({"1g+me": 2}, "at most 1 x 1g.5gb+me; 1 x 1g.5gb+me would fit"),
        ({"4g": 1, "1g": 4}, "needs 8 compute slices and the GPU has 7"),
    ],
)
def test_a_misfit_says_why_and_what_would_fit(asked, reason):
    gpu = catalogue.imagine("a100-40gb")[0]
    counts = {match_name(parse_name(name), gpu.profiles)[0]: count for name, count in asked.items()}
    with pytest.raises(Impossible) as caught:
        plan_gpu(gpu, Target(True, capacity.whole(counts)))
    assert reason in str(caught.value)


@pytest.mark.parametrize("key", [key for key, model in catalogue.models().items() if model.profiles])
def test_names_can_be_derived_where_the_driver_gives_none(key):
    model = catalogue.models()[key]
    derived = [derive_name(each.enum, each.slices, each.memory_mib, model.memory_mib) for each in model.profiles]
    for name, profile in zip(derived, model.profiles, strict=True):
        assert match_name(parse_name(name), model.profiles)[0] == profile
