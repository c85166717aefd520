"""The consumers of one run, spoken to as one."""

from collections.abc import Callable, Iterable
from functools import partial

from migd.consumers.cdi import Cdi
from migd.consumers.hooks import SiteHooks
from migd.consumers.protocol import Consumer, News
from migd.consumers.units import Units
from migd.core.blockers import Impact, Inspection
from migd.core.errors import MigdError, errors_of
from migd.edges.machine import Machine

Errors = tuple[MigdError, ...]


def schedulers(machine: Machine, names: Iterable[str]) -> list[Consumer]:
    """Imported only here, so that a node with no scheduler never loads them."""
    found: list[Consumer] = []
    if "slurm" in names:
        from migd.consumers.slurm import Slurm

        found.append(Slurm(machine))
    if "kubernetes" in names:
        from migd.consumers.kubernetes import Kubernetes

        found.append(Kubernetes(machine))
    return found


class Consumers:
    """Before a change, the first failure ends the run. After it, every consumer has its turn, and errors are given."""

    def __init__(self, machine: Machine, units: Units, hooks: SiteHooks) -> None:
        settings = machine.settings
        turned_on = {"slurm": settings.slurm, "kubernetes": settings.kubernetes}
        self.units, self.hooks = units, hooks
        self.schedulers = schedulers(machine, [name for name, on in turned_on.items() if on])
        containers = [Cdi(machine)] if settings.cdi else []
        # The site's hooks come last, so that they find units stopped before a change and files written after it.
        self._all: list[Consumer] = [units, *containers, *self.schedulers, hooks]

    def begin(self) -> None:
        for each in self._all:
            each.begin()

    def inspect(self, impact: Impact) -> Inspection:
        found = Inspection()
        for each in reversed(self._all):  # the units last, with all that the others want stopped
            found = each.inspect(impact, found)
        return found

    def prepare(self, impact: Impact, found: Inspection) -> None:
        for each in self._all:
            each.prepare(impact, found)

    def publish(self, news: News) -> Errors:
        return _every(partial(each.publish, news) for each in self._all)

    def give_back(self) -> Errors:
        return _every(each.give_back for each in self._all)

    def end(self, news: News) -> Errors:
        return _every(partial(each.end, news) for each in self._all)

    def confirm(self) -> Errors:
        return _every(each.confirm for each in self._all)


def _every(actions: Iterable[Callable[[], None]]) -> Errors:
    return tuple(error for action in actions for error in errors_of(action))
