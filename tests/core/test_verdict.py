"""The one function that picks a state."""

from itertools import product

import pytest

from migd.core.errors import Busy, Impossible, MigdError, ModePending
from migd.core.model import Holder
from migd.core.verdict import Facts, State, Verdict, judge

BUSY, PENDING, BROKE = Busy([Holder(0, "train")]), ModePending("needs a reboot"), MigdError("it broke")
WAS_WELL = Verdict(State.IN_PLACE, in_place=True)
FELL_BACK = Verdict(State.FALLBACK, "a typo", in_place=True)

CASES = {
    "nobody has looked": (Facts(), "pending", False),
    "the GPUs match": (Facts(differing=()), "in-place", True),
    "nothing is selected": (Facts(selected=False), "unselected", True),
    "a recovery fails with nothing selected": (Facts(selected=False, errors=(BROKE,)), "failed", False),
    "there never was a GPU": (Facts(has_gpus=False, errors=(BROKE,)), "no-gpu", True),
    "every GPU is gone": (Facts(has_gpus=False, had_gpus=True), "failed", False),
    "a run is under way": (Facts(step="resetting", problem="a typo"), "applying", False),
    "a job is in the way": (Facts(differing=(0,), errors=(BUSY,)), "waiting", False),
    "a mode is pending": (Facts(differing=(0,), errors=(PENDING,)), "reboot-needed", False),
    "a job outranks a reboot": (Facts(errors=(PENDING, BUSY)), "waiting", False),
    "a failure outranks both": (Facts(errors=(PENDING, BUSY, BROKE)), "failed", False),
    "a hook fails after the change": (Facts(differing=(), errors=(BROKE,)), "failed", True),
    "a look remembers that hook": (Facts(differing=(), last=Verdict(State.FAILED, "a hook", True)), "failed", True),
    "the GPUs were mended since": (Facts(differing=(), last=Verdict(State.FAILED, "it broke")), "in-place", True),
    "a typo": (Facts(problem="a typo", last=WAS_WELL), "failed", False),
    "the MIG manager is enabled": (Facts(obstacle=BROKE, differing=()), "failed", True),
    "a whole fallback": (Facts(fallback="old", problem="a typo", differing=()), "fallback", True),
    "part of a fallback": (Facts(fallback="old", problem="a typo", differing=(1,)), "fallback", False),
    "a look at a fallback": (Facts(problem="a typo", last=FELL_BACK), "fallback", True),
    "a fallback for a misfit": (Facts(errors=(Impossible("too big"),), last=FELL_BACK), "fallback", True),
    "a fallback that cannot be read": (Facts(problem="a typo", errors=(BROKE,), last=FELL_BACK), "fallback", False),
    "an apply by hand": (Facts(manual="other", differing=(0,), last=WAS_WELL), "manual", False),
    "drift": (Facts(differing=(0,), same_driver=True, last=WAS_WELL), "drifted", False),
    "a driver that was loaded again": (Facts(differing=(0,), last=WAS_WELL), "pending", False),
    "no reading, and the same driver": (Facts(same_driver=True, last=WAS_WELL), "in-place", True),
    "no reading, and another driver": (Facts(last=WAS_WELL), "pending", False),
    "still waiting": (Facts(differing=(0,), last=Verdict(State.WAITING, "a job")), "waiting", False),
}


@pytest.mark.parametrize("name", CASES)
def test_the_state_and_whether_consumers_may_start(name):
    facts, state, ready = CASES[name]
    assert (judge(facts).state.value, judge(facts).ready) == (state, ready)


def test_every_state_can_be_reached():
    assert {judge(facts).state for facts, _, _ in CASES.values()} == set(State)


def test_a_node_is_never_well_against_the_evidence_and_never_unwell_without_a_reason():
    lasts = [None, WAS_WELL, FELL_BACK, *(Verdict(state, "why") for state in (State.FAILED, State.DRIFTED))]
    choices = product(["", "a typo"], [None, (), (0,)], [(), (BUSY,), (BROKE,)], ["", "other"], [False, True], lasts)
    for problem, differing, errors, manual, same, last in choices:
        facts = Facts(problem=problem, differing=differing, errors=errors, manual=manual, same_driver=same, last=last)
        verdict = judge(facts)
        assert not (problem or differing or errors) if verdict.state.well else verdict.reason, facts
