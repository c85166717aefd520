"""The state of the layout, and what the conditions make of it."""

from itertools import product

import pytest

from migd.core.errors import Busy, Impossible, MigdError, ModePending
from migd.core.model import Holder
from migd.core.verdict import Condition, ConditionKind, LayoutState, State, judge, layout_state
from migd.core.verdict import LayoutFacts as Facts

BUSY, PENDING, BROKE = Busy([Holder(0, "train")]), ModePending("needs a reboot"), MigdError("it broke")
WAS_WELL = LayoutState(State.IN_PLACE, in_place=True)
FELL_BACK = LayoutState(State.FALLBACK, "the last good layout is in place", in_place=True)

HOOK = Condition(ConditionKind.HOOK, "a hook", "mend it")
LOST = Condition(ConditionKind.LOST, "GPU 1 is lost", "reboot")
TYPO = Condition(ConditionKind.MISTAKE, "a typo", "mend it", imposes=State.FAILED)
NO_DRIVER = Condition(ConditionKind.UNREADABLE, "no driver", "load it", imposes=State.FAILED)

CASES = {
    "nobody has looked": (Facts(), [], "pending", False),
    "the GPUs match": (Facts(differing=()), [], "in-place", True),
    "nothing is selected": (Facts(selected=False), [], "unselected", True),
    "a hook fails with nothing selected": (Facts(selected=False), [HOOK], "failed", True),
    "there never was a GPU": (Facts(has_gpus=False, errors=(BROKE,)), [], "no-gpu", True),
    "every GPU is gone": (Facts(has_gpus=False, had_gpus=True), [], "failed", False),
    "a job is in the way": (Facts(differing=(0,), errors=(BUSY,)), [], "waiting", False),
    "a job is in the way, and a hook has failed": (Facts(differing=(0,), errors=(BUSY,)), [HOOK], "waiting", False),
    "a new selection after a failed hook": (Facts(), [HOOK], "pending", False),
    "a mode is pending": (Facts(differing=(0,), errors=(PENDING,)), [], "reboot-needed", False),
    "a job outranks a reboot": (Facts(errors=(PENDING, BUSY)), [], "waiting", False),
    "a failure outranks both": (Facts(errors=(PENDING, BUSY, BROKE)), [], "failed", False),
    "a hook fails after the change": (Facts(differing=()), [HOOK], "failed", True),
    "a selected GPU is lost": (Facts(differing=(), faulty=("lost",)), [LOST], "failed", False),
    "the GPUs were mended": (Facts(differing=(), recorded=LayoutState(State.FAILED, "why")), [], "in-place", True),
    "a typo": (Facts(has_mistake=True, is_unknown=True, recorded=WAS_WELL), [TYPO], "failed", False),
    "a typo in the hooks": (Facts(differing=()), [TYPO], "failed", True),
    "a whole fallback": (
        Facts(fallback="old", has_mistake=True, is_unknown=True, differing=()),
        [TYPO],
        "fallback",
        True,
    ),
    "part of a fallback": (
        Facts(fallback="old", has_mistake=True, is_unknown=True, differing=(1,)),
        [TYPO],
        "fallback",
        False,
    ),
    "a look at a fallback": (Facts(has_mistake=True, is_unknown=True, recorded=FELL_BACK), [TYPO], "fallback", True),
    "a fallback for a misfit": (Facts(errors=(Impossible("too big"),), recorded=FELL_BACK), [], "fallback", True),
    "a fallback that cannot be read": (
        Facts(has_mistake=True, is_unknown=True, recorded=FELL_BACK),
        [NO_DRIVER],
        "fallback",
        False,
    ),
    "an apply by hand": (Facts(manual="other", differing=(0,), recorded=WAS_WELL), [], "manual", False),
    "drift": (Facts(differing=(0,), same_driver=True, recorded=WAS_WELL), [], "drifted", False),
    "a driver that was loaded again": (Facts(differing=(0,), recorded=WAS_WELL), [], "pending", False),
    "no reading, and the same driver": (Facts(same_driver=True, recorded=WAS_WELL), [], "in-place", True),
    "no reading, and another driver": (Facts(recorded=WAS_WELL), [], "pending", False),
    "still waiting": (Facts(differing=(0,), recorded=LayoutState(State.WAITING, "a job")), [], "waiting", False),
}


@pytest.mark.parametrize("name", CASES)
def test_the_state_and_whether_consumers_may_start(name):
    facts, faults, state, ready = CASES[name]
    verdict = judge(layout_state(facts), faults)
    assert verdict.state.value == state
    assert verdict.ready == ready


def test_a_run_that_is_under_way_hides_no_fault():
    verdict = judge(WAS_WELL, [LOST], step="resetting")
    assert verdict.state is State.APPLYING
    assert verdict.reason == "resetting\nGPU 1 is lost"


def test_a_long_condition_hides_no_other_in_one_line():
    assert "GPU 1 is lost" in judge(LayoutState(State.WAITING, "a job\n" * 500), [LOST]).summary(200)[:220]


def test_a_node_is_never_well_against_the_evidence_and_never_unwell_without_a_condition():
    records = [None, WAS_WELL, FELL_BACK, *(LayoutState(state, "why") for state in (State.FAILED, State.DRIFTED))]
    choices = product([None, (), (0,)], [(), (BUSY,), (BROKE,)], ["", "other"], [False, True], records)
    for (differing, errors, manual, same, recorded), faults in product(choices, [[], [HOOK], [TYPO, LOST]]):
        facts = Facts(differing=differing, errors=errors, manual=manual, same_driver=same, recorded=recorded)
        verdict = judge(layout_state(facts), faults)
        assert verdict.state.well == (not verdict.conditions), facts
        assert not (verdict.state.well and (differing or errors)), facts
        assert verdict.faults == faults
        assert all(each.text and each.remedy for each in verdict.conditions), facts
