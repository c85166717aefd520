import pytest

from migd.consumers.slurm import resume
from migd.daemon import schedule
from tests.support.fake_slurm import FakeSlurm
from tests.support.harness import entry


@pytest.fixture
def cluster(node, monkeypatch, quick):
    """Makes a node that is in service with seven slices on each GPU."""
    monkeypatch.setattr(resume, "RESUME_TIMEOUT", 0.3)
    monkeypatch.setattr(schedule, "UNDRAIN_PROBE", 0.1)

    def make(drop_in=None, gpus=1, **how):
        bench = node(f"{gpus}xa100-40gb")
        layouts = {"seven": {"1g.5gb": 7}, "three": {"2g.10gb": 3}, "two": {"1g.5gb": 2}}
        bench.labels(**{label: [entry("all", each)] for label, each in layouts.items()})
        bench.select("seven", f"MIGD_SLURM={'dynamic' if drop_in else 'yes'}")
        bench.ok("apply")
        slurm = FakeSlurm(bench, monkeypatch, drop_in, **how)
        if not drop_in:
            slurm.configure(f"gpu:nvidia_a100_1g.5gb:{7 * gpus}")
        slurm.start()
        slurm.log()
        return bench, slurm

    return make
