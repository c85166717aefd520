from migd.consumers.protocol import Consumer
from migd.consumers.units import Units
from migd.edges.machine import Machine


class Names(Consumer):
    name = "names"

    def __init__(self, machine: Machine, units: Units) -> None:
        self._machine, self._units = machine, units
