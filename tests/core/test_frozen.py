"""`@frozen` stands in for `@dataclass(frozen=True)`, so each test holds for both."""

import pickle
from dataclasses import FrozenInstanceError, dataclass, field, replace

import pytest

from migd.core.frozen import frozen


@pytest.fixture(params=[frozen, dataclass(frozen=True)], ids=["frozen", "dataclass"])
def card(request):
    @request.param
    class Card:
        index: int
        name: str = "H100"
        slices: tuple = field(default_factory=tuple)

    return Card


def test_values_of_one_class_are_equal_by_their_fields(card):
    assert card(0) == card(0, "H100", ()) != card(0, slices=(1,))
    assert len({card(0), card(0), card(1)}) == 2
    assert card(0) != type("Other", (card,), {})(0) and card(0) != (0, "H100", ())
    assert repr(card(0)).endswith("Card(index=0, name='H100', slices=())")


def test_a_value_is_replaced_and_never_changed(card):
    first = card(0)
    for name in ("index", "name", "unknown"):
        with pytest.raises(FrozenInstanceError):
            setattr(first, name, 1)
    with pytest.raises(FrozenInstanceError):
        del first.name
    assert (replace(first, index=1), first) == (card(1), card(0))


@frozen
class Sent:
    index: int


def test_a_value_crosses_the_pipe_from_the_drivers_process():
    assert {pickle.loads(pickle.dumps(Sent(3))), Sent(3)} == {Sent(3)}
