"""The service chooses from the records, with no lock. So its child looks again, with the lock and the driver."""

import copy
import json
import os
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from migd.core.errors import MigdError
from migd.core.settings import Settings
from migd.gpu.machine import Machine
from migd.pool import jobs, wire
from migd.pool.queue import QueueEntry
from migd.pool.scope import Caller
from migd.pool.timekeeper import Timekeeper
from migd.pool.watcher import Watcher
from migd.run.pool import open_or_close
from migd.run.record import record_gpus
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
    return lambda: jobs.start(server.host, Settings(), Caller(os.getuid(), os.getpid(), -1), [(pool_gpu, place)], 0)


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


def in_a_scope(server, job, *pids):
    job = replace(job, scope=f"/user.slice/migd-job-{job.name}.scope")
    server.write(f"/sys/fs/cgroup{job.scope}/cgroup.procs", "".join(f"{pid}\n" for pid in pids))
    records.save_job(server.host, job)
    return job


def test_a_job_that_has_left_its_scope_ends_last_and_cannot_be_cancelled(server, start_as_chosen):
    job = in_a_scope(server, replace(start_as_chosen(), until=1.0))
    snapshot = Watcher(server.host).snapshot([], records.Terms(), False)
    assert snapshot._free_at(snapshot.pool_gpus[0], job.place) == float("inf")
    with pytest.raises(MigdError, match="has left its scope"):
        Timekeeper(server.host).cancel(job, 0)


@pytest.mark.parametrize(("holder", "counts"), [("its user", True), ("another", False), ("a fault", False)])
def test_a_slice_that_stays_counts_toward_the_bound_if_its_user_holds_it(server, start_as_chosen, holder, counts):
    job = replace(start_as_chosen(), process="", uid=1000)
    records.save_job(server.host, job)
    if holder == "a fault":
        server.fault("ignore", on="destroy-gi")
    else:
        status = server.host.path(f"/proc/{server.job(start=0).pid}/status")
        status.unlink(missing_ok=True)
        status.write_text(f"Uid:\t{1000 if holder == 'its user' else 1001}\n")
    jobs.release_ended(server.host, Settings(), [job.name])
    snapshot = replace(Watcher(server.host).snapshot([], records.Terms(), False), settings=Settings(pool_user_memory=5))
    assert snapshot.jobs[0].stuck
    assert snapshot.is_within_bound(QueueEntry(1000, wire.parse_request(b"1 0 0 5gb"))) != counts


def test_no_job_is_written_back_whose_place_a_fixed_slice_has_taken(server, start_as_chosen):
    job = start_as_chosen()
    for record in (records.Jobs, records.SpareJobs):
        server.write(record.PATHS[0], "")
    server.ok("switch", "all-1g.5gb")
    jobs.write_back(server.host, Settings(), [job])
    assert not records.jobs(server.host) and not records.are_jobs_damaged(server.host)


def test_a_blocker_names_the_processes_that_live(server, start_as_chosen):
    workers = [server.holder(command="worker") for _ in range(2)]
    in_a_scope(server, replace(start_as_chosen(), process="4194305:1"), *(worker.pid for worker in workers))
    said = server.migd("switch", "all-7g.40gb").said
    assert f"PID {workers[0].pid} (a pool job" in said and f"{workers[1].pid} worker" in said
    assert "4194305" not in said


def test_a_job_whose_record_is_damaged_is_known_from_the_spare(server, start_as_chosen):
    job = start_as_chosen()
    server.write(records.Jobs.PATHS[0], '{"version": 1, "jo')
    assert server.migd("switch", "all-7g.40gb").code == 3
    assert records.jobs(server.host) == [job]


def test_a_job_whose_records_are_lost_keeps_its_slice_for_as_long_as_it_lives(server, start_as_chosen):
    job = in_a_scope(server, start_as_chosen(), os.getpid())
    for record in (records.Jobs, records.SpareJobs):
        server.write(record.PATHS[0], "")
    server.ok("switch", "all-pool")
    refused = server.migd("switch", "all-7g.40gb")
    assert refused.code == 3 and "record is lost" in refused.err
    with pytest.raises(jobs.InTheWay):
        start_as_chosen()
    assert server.placements() == {0: "1g.5gb"}
    server.write(f"/sys/fs/cgroup{job.scope}/cgroup.procs", "")
    server.ok("switch", "all-pool")
    assert server.placements() == {}


def test_a_slice_made_by_hand_costs_its_room_only_while_it_is_there(server):
    server.seed({0: "1g.5gb"})
    with Machine(server.host, Settings()) as machine:
        record_gpus(server.host, machine.observe())  # as the daemon's look for drift does
    assert server.status()["largest_free_gb"] == 20
    snapshot = Watcher(server.host).snapshot([], records.Terms(), False)
    assert not snapshot.never(wire.parse_request(b"1 60 0 40gb"))
    with server.sim.edit() as state:
        server.sim.reset(state["cards"][0])
    assert server.status()["largest_free_gb"] == 40


def test_a_job_of_release_0_3_0_is_listed_and_released(server, start_as_chosen):
    job, path = start_as_chosen(), server.host.path(records.Jobs.PATHS[0])
    fields = "name driver gpu place uid user process came_from scope since until slice device_files grants stuck"
    (stored,) = json.loads(path.read_text())["jobs"]
    old = {key: stored[key] for key in fields.split()}
    path.write_text(json.dumps({"version": 1, "jobs": [old]}))
    server.host.path(records.SpareJobs.PATHS[0]).unlink()
    assert [(each["id"], each["pids"]) for each in server.ok("jobs", "--json").json["jobs"]] == [(job.name, [job.pid])]
    path.write_text(json.dumps({"version": 1, "jobs": [old | {"process": "4194305:1"}]}))
    jobs.release_ended(server.host, Settings(), [job.name])
    assert server.placements() == {} and not records.stored_jobs(server.host)


def test_the_service_stays_for_a_job_that_outlasts_the_pool(server, start_as_chosen):
    start_as_chosen()
    host, systemd = copy.copy(server.host), Mock(units=lambda _: [SimpleNamespace(running=True, job="")] * 2)
    host.simulated = False
    server.write(records.SOCKET, "")
    records.set_pool(host, server.card()["uuid"], False)
    open_or_close(SimpleNamespace(host=host, systemd=systemd), [], [])
    systemd.stop.assert_not_called()
