import tempfile
from pathlib import Path

import pytest

from migd.consumers.kubernetes import consumer, resume
from migd.daemon import cluster as following
from migd.daemon import schedule
from tests.support.harness import Bench
from tests.support.kube_standin import Cluster


@pytest.fixture
def joined(node, quick, monkeypatch):
    """Makes a node that has three 2g.10gb slices, and its cluster."""
    pauses = {
        consumer: ("POLL", "SCHEDULER_LAG"),
        resume: ("POLL", "OUTAGE_POLL"),
        schedule: ("UNDRAIN_PROBE", "OUTAGE_PROBE"),
        following: ("TICK", "RETRY"),
    }
    for module, names in pauses.items():
        for name in names:
            monkeypatch.setattr(module, name, 0.05)
    monkeypatch.setattr(following, "RECONNECT", (0.05,))
    made = []

    def make(*settings, label="all-2g.10gb", gpus=1, models="", **how):
        bench = Bench(Path(folder), models or f"{gpus}xa100-40gb")
        bench.ok("switch", label)
        bench.select(label, *settings)
        bench.changes()
        made.append(Cluster(bench, **how))
        return bench, made[-1]

    with tempfile.TemporaryDirectory() as folder:  # pytest's own would make a socket's path too long
        yield make
        for cluster in made:
            cluster.bench.close()
            cluster.close()
