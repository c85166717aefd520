"""The stand-in for Slurm keeps the contract that guests/test_slurm_answers.py holds the real one to."""

import pytest

from tests.support.fake_slurm import FakeSlurm
from tests.support.slurm_contract import TWO, Contract, Site


class StandIn(Site):
    def __init__(self, bench, monkeypatch):
        self._bench, self._monkeypatch, self.write = bench, monkeypatch, bench.write

    def start(self, name="n1", hostname="box", options=None):
        dynamic = "-Z" in (options or ())
        self.name = name
        self._slurm = FakeSlurm(self._bench, self._monkeypatch, "example" if dynamic else None, name, hostname, options)
        self.set_gpus(2)
        if not dynamic:
            self.configure(TWO)
        self._slurm.start()

    def ask(self, argv, timeout=15, environment=None):
        return self._bench.host.ask(argv, timeout)

    def configure(self, value):
        self._slurm.configure(value)

    def restart_slurmd(self):
        self._slurm.stop()
        self._slurm.start()

    def start_job(self):
        self._slurm.set(jobs={self.name: [7]})
        return "7"

    def reserve(self):
        self._slurm.set(reserved=True)

    def stop_controller(self):
        self._slurm.set(away=True)

    def lose_rights(self):
        self._slurm.set(read_only=True)


@pytest.fixture
def site(node, monkeypatch):
    return StandIn(node(), monkeypatch)


class TestTheStandIn(Contract):
    pass
