import gc
import os
from types import SimpleNamespace

import pytest

from migd.consumers import units
from migd.daemon import loop, schedule, signs
from migd.gpu import driver, holders, nvml, reader, worker
from migd.run import trial, wait
from migd.sim import rules
from migd.site import saving
from tests.support.commands import import_everything
from tests.support.direct_driver import worker_for
from tests.support.harness import Bench, sleep_or_wait_at_gate

os.umask(0o022)
pytest.register_assert_rewrite("tests.support.kube_contract", "tests.support.slurm_contract")


def pytest_collection_finish():
    import_everything()
    gc.freeze()  # a fork that collects garbage would copy every page of this process


@pytest.fixture(autouse=True)
def direct_driver(monkeypatch):
    for module in (driver, worker):
        monkeypatch.setattr(module, "Worker", worker_for)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Makes simulated nodes. Retries keep their number, but lose their pauses."""
    monkeypatch.setattr(nvml, "BACKOFF", (0,) * len(nvml.BACKOFF))
    monkeypatch.setattr(driver, "RESET_BACKOFF", (0,) * len(driver.RESET_BACKOFF))
    monkeypatch.setattr(units, "SETTLE", 0)
    monkeypatch.setattr(holders, "QUERY_EXIT_TIMEOUT", 0.2)
    monkeypatch.setattr(reader, "_INSTANCE_ENUMS", range(17))  # the simulator has no others
    monkeypatch.setattr(reader, "_COMPUTE_ENUMS", range(8))
    monkeypatch.setattr(rules, "time", SimpleNamespace(sleep=sleep_or_wait_at_gate))
    monkeypatch.setattr(saving, "QUIET", 0.1)
    monkeypatch.setattr(saving, "EMPTY_QUIET", 0.3)
    made = []

    def make(gpus="a100-40gb", **traits):
        made.append(Bench(tmp_path / f"node{len(made)}", gpus, **traits))
        return made[-1]

    yield make
    for bench in made:
        bench.close()


@pytest.fixture
def quick(monkeypatch):
    """The daemon and --wait, with short pauses."""
    for name, value in {"TICK": 0.05, "QUIET": 0.1, "DRIVER_QUIET": 0.2, "BOOT_TIMEOUT": 0.2}.items():
        monkeypatch.setattr(loop, name, value)
    for name, value in {
        "PROBE": 0.1,
        "OWED_PROBES": (0.1, 0.1, 0.3),
        "MISMATCH_PROBE": 0.1,
        "BOOT_PROBE": 0.1,
        "BACKOFF": (0.1,),
        "STEEP_BACKOFF": (0.1, 3600),
    }.items():
        monkeypatch.setattr(schedule, name, value)
    monkeypatch.setattr(wait, "POLL", 0.1)
    monkeypatch.setattr(trial, "POLL", 0.05)
    monkeypatch.setattr(signs, "POLL", 3600)  # or a slow test would get a look that a quick one does not
