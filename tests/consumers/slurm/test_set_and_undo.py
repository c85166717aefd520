"""`set`, `undo` and cards that have gone, under Slurm."""

import pytest

from tests.support.slurm_node import fails

pytestmark = pytest.mark.usefixtures("quick")

SMALL, MEDIUM = "gpu:nvidia_a100_1g.5gb", "gpu:nvidia_a100_2g.10gb"


@pytest.mark.parametrize("drop_in", [None, "example"])
def test_set_and_undo_wait_for_every_slurm_job_and_return_the_node(cluster, drop_in):
    bench, slurm = cluster(drop_in, gpus=2)
    slurm.set(jobs={"n1": [7]})
    assert bench.migd("set", "1", "7g.40gb").code == 3 and slurm.offers(f"{SMALL}:14")
    slurm.set(jobs={})
    done, value = bench.migd("set", "1", "2g.10gb"), f"{SMALL}:7,{MEDIUM}:1"
    if drop_in:
        assert done.code == 0 and slurm.offers(value)
        slurm.set(jobs={"n1": [8]})
        assert bench.migd("undo").code == 3 and slurm.offers(value)
        slurm.set(jobs={})
    else:
        assert done.code == 1 and value in done.said and slurm.reason()
    bench.ok("undo")
    assert slurm.offers(f"{SMALL}:14") and bench.status()["ok"]


@pytest.mark.parametrize("drop_in", [None, "example"])
@pytest.mark.parametrize("card", ["ignored before its loss was seen", "absent"])
def test_slurm_is_kept_from_the_slices_of_a_card_that_has_gone(cluster, drop_in, card):
    bench, slurm = cluster(drop_in, gpus=2)
    ignoring = [f"MIGD_SLURM={'dynamic' if drop_in else 'yes'}", f"MIGD_IGNORE_GPUS={bench.card(1)['address']}"]
    slurm.set(jobs={"n1": [7]})
    if card == "absent":
        bench.unplug(1)
    else:
        bench.set(1, lost=True)
        bench.select("seven", *ignoring)
    fails(bench, "apply")
    assert slurm.reason() and slurm.log() == [] and bench.status()["state"] == "failed"

    slurm.set(jobs={})
    bench.select("seven", *ignoring)
    if not drop_in:
        slurm.configure(f"{SMALL}:7")
    bench.ok("apply")
    assert slurm.offers(f"{SMALL}:7") and bench.status()["ok"]
