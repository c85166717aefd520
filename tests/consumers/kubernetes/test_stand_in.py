"""The stand-in keeps the contract that guests/test_kubernetes.py holds the real programs to."""

import tempfile
from pathlib import Path

import pytest

from tests.support import api_request
from tests.support.harness import Bench
from tests.support.kube_contract import Contract
from tests.support.kube_standin import Cluster, protobuf
from tests.support.waiting import eventually


class StandIn:
    until = staticmethod(eventually)

    def __init__(self, cluster):
        self._cluster, self.path = cluster, cluster.bench.host.path
        self.remove, self.add_dra_driver = cluster.remove, cluster.add_dra_driver

    def request(self, method, path, body=None, kind="application/json", token="secret"):
        return api_request.send(self._cluster.url, method, path, body, kind, token)

    def cordon(self, on):
        self._cluster.edit({"spec": {"unschedulable": on or None}})

    def run_job(self, name, in_init=False):
        (device,) = self._cluster.offers["nvidia.com/mig-3g.20gb"]
        if in_init:
            self._cluster.checkpoint(name, "first", device)
            self._cluster.containers[name] = protobuf((1, "main"))
        else:
            self._cluster.give(name, device)

    def run_claimant(self, name, in_init):
        self._cluster.claimant(name, listed=not in_init)

    def crash_plugin(self, on):
        self._cluster.faults = {"plugin crashes"} if on else set()


@pytest.fixture
def site():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own would make a socket's path too long
        bench = Bench(Path(folder), "a100-40gb")
        bench.ok("switch", "all-balanced")
        cluster = Cluster(bench)
        yield StandIn(cluster)
        bench.close()
        cluster.close()


class TestTheStandIn(Contract):
    pass
