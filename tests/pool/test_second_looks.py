"""The service chooses from the records, with no lock. So its child looks again, with the lock and the driver."""

import os
from dataclasses import replace

import pytest

from migd.core.errors import MigdError
from migd.core.settings import Settings
from migd.pool import jobs
from migd.pool.scope import Caller
from migd.state import pool as records
from tests.support.harness import entry


@pytest.fixture
def server(node):
    bench = node()
    bench.ok("switch", "all-pool")
    return bench


@pytest.fixture
def start_as_chosen(server):
    """Starts a job of this process in the place that was chosen before the test began."""
    (pool_gpu,) = records.pool_gpus(server.host)
    place = next(place for place in pool_gpu.places if (place.profile, place.start) == ("1g.5gb", 0))
    return lambda: jobs.start(server.host, Settings(), Caller(os.getuid(), os.getpid(), -1), pool_gpu, place, 0)


def test_a_place_that_another_job_has_taken_meanwhile_is_chosen_anew(server, start_as_chosen):
    start_as_chosen()
    with pytest.raises(jobs.Outdated):
        start_as_chosen()
    assert len(records.jobs(server.host)) == 1 and server.placements() == {0: "1g.5gb"}


def test_a_gpu_that_has_left_the_pool_meanwhile_gets_no_job(server, start_as_chosen):
    assert server.apply(entry("all", {})).code == 0
    with pytest.raises(jobs.Outdated):
        start_as_chosen()
    assert server.placements() == {}


def test_a_slice_that_the_records_do_not_show_is_not_taken_for_the_jobs(server, start_as_chosen):
    server.seed({0: "1g.5gb"})
    with pytest.raises(jobs.InTheWay, match="a slice that migd did not make"):
        start_as_chosen()
    assert server.placements() == {0: "1g.5gb"} and records.jobs(server.host) == []


def test_a_gpu_whose_mode_has_changed_gets_no_job(server, start_as_chosen):
    server.set(0, mode=False, pending=False)
    with pytest.raises(jobs.InTheWay, match="its MIG mode has changed"):
        start_as_chosen()


def test_a_job_that_was_still_starting_when_it_was_taken_for_ended_keeps_its_slice(server, start_as_chosen):
    """Until its slice is made, a job's record names no process."""
    job = start_as_chosen()
    jobs.release_ended(server.host, Settings(), [job.name])
    assert records.jobs(server.host) == [job] and server.placements() == {0: "1g.5gb"}


def test_no_slice_is_made_for_a_job_that_cannot_be_recorded(server, start_as_chosen):
    server.host.path(records.Jobs.PATHS[0]).mkdir()
    with pytest.raises(MigdError, match="cannot write"):
        start_as_chosen()
    assert server.placements() == {}


@pytest.mark.parametrize("trouble", ["the call does nothing", "the GPU is lost"])
def test_a_jobs_record_stays_until_its_slice_is_seen_to_be_gone(server, start_as_chosen, trouble):
    job = start_as_chosen()
    records.save_job(server.host, replace(job, process=""))
    if trouble == "the call does nothing":
        server.fault("ignore", on="destroy-gi")
    else:
        server.set(answers={"DeviceGetMigMode": "GPU_IS_LOST"})
    jobs.release_ended(server.host, Settings(), [job.name])
    assert server.placements() == {0: "1g.5gb"} and [bool(each.stuck) for each in records.jobs(server.host)] == [True]
