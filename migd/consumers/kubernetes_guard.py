from migd.consumers.protocol import Consumer
from migd.edges.machine import Machine


class KubernetesGuard(Consumer):
    name = "kubernetes"

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
