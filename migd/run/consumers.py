"""The consumers of one run, spoken to as one."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

from migd.consumers.hooks import SiteHooks
from migd.consumers.protocol import ChangeSummary, Consumer
from migd.consumers.units import Units
from migd.core.blockers import Impact, Inspection
from migd.core.errors import Impossible, MigdError, Trouble, errors_of
from migd.core.planner import Plan
from migd.core.settings import SlurmMode
from migd.gpu.machine import Machine
from migd.run.goal import Goal, hook_variables
from migd.slices.names import Names
from migd.state import cluster as stored_cluster
from migd.state.journal import Journal

Errors = tuple[MigdError, ...]


def schedulers(machine: Machine, names: Iterable[str]) -> list[Consumer]:
    """Imported only here, so that a node with no scheduler never loads them."""
    found: list[Consumer] = []
    if "slurm" in names:
        from migd.consumers.slurm.consumer import Slurm

        found.append(Slurm(machine))
    if "kubernetes" in names:
        from migd.consumers.kubernetes.consumer import Kubernetes

        found.append(Kubernetes(machine))
    return found


def managed(machine: Machine) -> list[Consumer]:
    """The schedulers that the site has asked migd to look after."""
    turned_on = {"slurm": machine.settings.manages_slurm, "kubernetes": machine.settings.manages_kubernetes}
    return schedulers(machine, [name for name, on in turned_on.items() if on])


def guards(machine: Machine) -> list[Consumer]:
    """For a scheduler that runs here with its setting absent. A guard only inspects, advises and diagnoses."""
    settings, found = machine.settings, list[Consumer]()
    if settings.slurm is SlurmMode.ABSENT:
        from migd.consumers.slurm.guard import SlurmGuard

        found.append(SlurmGuard(machine))
    if settings.kubernetes is None and not settings.manages_kubernetes and stored_cluster.has_kubelet(machine.host):
        from migd.consumers.kubernetes.guard import KubernetesGuard

        found.append(KubernetesGuard(machine))
    return found


class Consumers:
    """Before a change, the first failure ends the run. After it, every consumer has its turn, and errors are given."""

    def __init__(self, machine: Machine, goal: Goal, journal: Journal) -> None:
        self._machine = machine
        self.units = Units(machine, journal)
        self.names = Names(machine, self.units)
        self.schedulers = managed(machine)
        self.hooks = SiteHooks(machine, goal.hooks, hook_variables(goal))
        # The site's hooks come last, so that they find units stopped before a change and files written after it.
        self._all: list[Consumer] = [self.units, self.names, *self.schedulers, self.hooks]

    @cached_property
    def _guards(self) -> list[Consumer]:
        return guards(self._machine)

    def begin(self) -> None:
        for consumer in self._all:
            consumer.begin()

    def vet(self, plan: Plan) -> None:
        try:
            for consumer in (*self._all, *self._guards):
                consumer.vet(plan)
        except Impossible as refusal:
            raise refusal.caused_by(Trouble.REFUSED) from None

    def advise(self, plan: Plan) -> list[str]:
        return [line for consumer in (*self._all, *self._guards) for line in consumer.advise(plan)]

    def inspect(self, impact: Impact) -> Inspection:
        found = Inspection()
        for consumer in reversed([*self._all, *self._guards]):  # the units last, with all that the others want stopped
            found = consumer.inspect(impact, found)
        return found

    def prepare(self, impact: Impact, found: Inspection) -> None:
        for consumer in self._all:
            consumer.prepare(impact, found)

    def publish(self, summary: ChangeSummary) -> Errors:
        return _every(partial(consumer.publish, summary) for consumer in self._all)

    def give_back(self) -> Errors:
        return _every(consumer.give_back for consumer in self._all)

    def end(self, summary: ChangeSummary) -> Errors:
        return _every(partial(consumer.end, summary) for consumer in self._all)

    def confirm(self) -> Errors:
        return _every(consumer.confirm for consumer in self._all)


def _every(actions: Iterable[Callable[[], None]]) -> Errors:
    return tuple(error for action in actions for error in errors_of(action))
