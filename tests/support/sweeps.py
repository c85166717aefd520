"""Sweeps, of which `make test` runs a sample and `make test-all` the whole."""

import pytest


def sampled(cases, *named, quick=(0,)):
    """The parameters of a test. `make test` runs the `named` ones, or else those at the `quick` positions."""
    cases = list(cases)
    kept = named or [cases[position] for position in quick]
    return [case if case in kept else _exhaustive(case) for case in cases]


def _exhaustive(case):
    """A tuple is the values of several parameters."""
    values = case if isinstance(case, tuple) else (case,)
    return pytest.param(*values, marks=pytest.mark.exhaustive)
