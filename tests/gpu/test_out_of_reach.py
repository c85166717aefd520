"""Under a device filter, as in a job, a GPU is out of reach and not lost. tests/guests has a real filter."""

import pytest

from migd.sim.host import SimulatedHost
from tests.support.harness import BALANCED, entry

FIRST_GPU = "/dev/nvidia1"  # the minors run the other way


@pytest.fixture(params=["not counted", "counted", "container"])
def confined(node, request):
    """From here on, no command may open the first of two partitioned GPUs."""
    bench = node("2xa100-40gb", quirks=["counts-barred"] if request.param == "counted" else [])
    bench.ok("switch", "all-balanced")
    if request.param == "container":
        bench.sim.alter(0, withheld=True)
    else:
        bench.set(barred=[FIRST_GPU])
    bench.changes()
    return bench


def records(bench):
    folders = map(bench.host.path, ("/run/migd", "/var/lib/migd"))
    return {path.name: path.read_bytes() for folder in folders for path in folder.glob("*.json*")}


def test_status_shows_the_gpu_as_it_was_last_seen(confined):
    status = confined.status()
    assert status["state"] == "in-place"
    assert [gpu["lost"] for gpu in status["gpus"]] == [None, None]
    assert [each["users"] for each in status["gpus"][0]["slices"]] == [None] * 4
    assert [each["users"] for each in status["gpus"][1]["slices"]] == [[]] * 4


@pytest.mark.parametrize("label", ["all-balanced", "all-1g.5gb"])
def test_a_change_is_refused_and_records_nothing(confined, label):
    before = records(confined)
    result = confined.migd("switch", label)
    assert result.code == 1
    assert "GPU 0: out of reach" in result.said
    assert confined.layout() == [BALANCED] * 2
    assert records(confined) == before


def test_the_daemons_look_records_no_gpus(confined):
    before = records(confined)["gpus.json"]
    confined.daemon().says("out of reach")
    assert records(confined)["gpus.json"] == before


def test_doctor_names_it_and_does_not_call_it_lost(confined):
    said = confined.migd("doctor").said
    assert "out of reach" in said
    assert "Xid" not in said


def test_a_lease_passes_over_it(confined):
    given = confined.ok("run", "20gb", "--", "printenv", "CUDA_VISIBLE_DEVICES").out.strip()
    assert given in str(confined.card(1))


def test_a_lease_that_only_it_could_serve_says_why_not(node):
    bench = node("2xa100-40gb")
    assert bench.apply(entry([0], None), entry([1], {})).code == 0
    bench.set(barred=[FIRST_GPU])
    result = bench.migd("run", "gpu", "--", "true")
    assert result.code == 3
    assert "GPU 0 is out of reach" in result.said


def test_the_drivers_word_is_enough(node, monkeypatch):
    monkeypatch.setattr(SimulatedHost, "is_barred", lambda host, name: False)
    bench = node("2xa100-40gb", quirks=["counts-barred"])
    bench.ok("switch", "all-balanced")
    bench.set(barred=[FIRST_GPU])
    assert bench.status()["ok"]
    assert "out of reach" in bench.migd("switch", "all-balanced").said


def test_the_other_slices_of_a_jobs_own_gpu_are_not_taken_to_be_gone(node):
    bench = node()
    bench.ok("switch", "all-3g.20gb")
    other = bench.status()["gpus"][0]["slices"][1]
    bench.set(barred=other["files"])
    assert [each["users"] for each in bench.status()["gpus"][0]["slices"]] == [[], None]


@pytest.mark.parametrize("label", ["all-3g.20gb", "all-disabled"])
def test_root_in_a_job_changes_and_records_nothing_of_the_jobs_own_gpu(node, label):
    bench = node()
    bench.ok("switch", "all-3g.20gb")
    bench.set(barred=bench.status()["gpus"][0]["slices"][1]["files"])
    before = records(bench)
    assert "out of reach" in bench.migd("switch", label).said
    assert bench.layout() == [{"3g.20gb": 2}]
    assert records(bench) == before


def test_a_lost_card_whose_device_file_has_gone_is_still_lost(node):
    bench = node("2xa100-40gb")
    bench.ok("switch", "all-balanced")
    bench.set(0, lost=True)
    bench.host.path(FIRST_GPU).unlink()
    first = bench.status()["gpus"][0]
    assert first["lost"]
    assert first["address"] == bench.card(0)["address"]
