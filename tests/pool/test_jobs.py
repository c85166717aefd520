"""A pool beside the layout, on the simulator. tests/guests/test_pool.py has the confinement."""

import signal

import pytest
import yaml

from migd.slices import leases
from migd.state import pool as records
from tests.support.harness import entry
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

SAY_AND_STAY = ("sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec sleep 3600")
METRICS = "MIGD_METRICS_FILE=/run/migd.prom"


def pool(devices, fixed=None, **more):
    return {"devices": devices, "mig-enabled": True, "pool": True, **({"mig-devices": fixed} if fixed else {}), **more}


@pytest.fixture
def server(node):
    bench = node("2xa100-40gb", quirks=["fresh-uuids"])
    bench.host.path("/proc/locks").symlink_to("/proc/locks")
    bench.labels(
        chat=[pool([0], {"1g.5gb": 1}, names={"chat": "1g.5gb"}), pool([1])],
        halves=[entry([0], {"3g.20gb": 2}), pool([1])],
        crowded=[pool([0], {"1g.5gb": 6}), pool([1])],
    )
    bench.ok("switch", "all-pool")
    yield bench
    bench.tidy()
    bench.set(faults=[])
    eventually(lambda: all(job.stuck for job in records.jobs(bench.host)))  # each job's keeper has done its work


def start(bench, wanted):
    job = bench.start("run", wanted, "--", *SAY_AND_STAY)
    eventually(lambda: job.text(1) or job.ended())
    assert not job.ended(), job.text()
    job.uuid = job.text(1).strip()
    return job


def uuids(bench, gpu=0):
    return {slice_["uuid"] for slice_ in bench.status()["gpus"][gpu]["slices"]}


def end(bench, job):
    job.stop(signal.SIGKILL)
    eventually(lambda: all(stored.pid != job.pid for stored in records.jobs(bench.host)))


def test_a_job_gets_a_new_slice_which_goes_with_it(server):
    job = start(server, "20gb")
    assert server.placements() == {0: "4g.20gb"} and "unconfined" in job.text()
    status = server.status()
    assert [(slice_["uuid"], slice_["lease"]["pid"]) for slice_ in status["gpus"][0]["slices"]] == [(job.uuid, job.pid)]
    assert status["waiting"] == []
    end(server, job)
    assert server.layout() == [{}, {}]
    assert start(server, "20gb").uuid != job.uuid


def test_a_job_is_no_drift_and_no_change(server):
    server.hooks(apply_start="echo ran >>hooks-ran")
    server.select("all-pool", "MIGD_DRIFT_ACTION=repair", "MIGD_DRIFT_INTERVAL=1", METRICS)
    server.daemon().says("in place")
    server.host.path("/hooks-ran").unlink(missing_ok=True)
    history = server.ok("history", "--json").json
    job = start(server, "10gb")
    assert not server.has("/hooks-ran")
    for command in (
        ["assert", "-c", "all-pool"],
        ["status", "--wait"],
        ["plan", "--exit-code"],
        ["switch", "all-pool"],
    ):
        server.ok(*command)
    assert uuids(server) == {job.uuid} and server.ok("history", "--json").json == history
    assert any(line.startswith("migd_pool_jobs{") and line.endswith(" 1") for line in server.lines("/run/migd.prom"))


def test_any_other_instance_in_a_pool_is_drift(server):
    server.seed({0: "1g.5gb"}, 1)
    job = start(server, "5gb")
    assert server.migd("assert", "-c", "all-pool").code == 1
    server.ok("switch", "all-pool")
    assert server.layout() == [{"1g.5gb": 1}, {}] and uuids(server) == {job.uuid}


def test_a_fixed_slice_leaves_the_pool_its_largest_placement(server):
    server.ok("switch", "chat")
    assert server.placements() == {6: "1g.5gb"}
    assert server.ok("run", "chat", "--", "printenv", "CUDA_VISIBLE_DEVICES").out.strip() in uuids(server)
    start(server, "20gb")
    assert server.placements() == {0: "4g.20gb", 6: "1g.5gb"}


def test_a_jobs_slice_stays_through_a_switch_and_an_undo_and_never_gets_a_name(server):
    job = start(server, "5gb")
    server.ok("switch", "chat")
    names = {slice_["uuid"]: slice_["name"] for slice_ in server.status()["gpus"][0]["slices"]}
    assert names.pop(job.uuid) is None and list(names.values()) == ["chat"]
    server.ok("undo")
    assert uuids(server) == {job.uuid} and not job.ended()
    end(server, job)
    assert server.layout() == [{}, {}] and server.status()["gpus"][0]["pool"]


@pytest.mark.parametrize("label", ["halves", "crowded", "all-disabled"])
def test_a_job_is_in_the_way_of_a_change_that_leaves_it_no_room(server, label):
    job = start(server, "3g.20gb")
    server.changes()
    refused = server.migd("switch", label)
    assert refused.code == 3 and f"PID {job.pid}" in refused.err
    assert server.changes() == []


def test_a_rollback_leaves_a_jobs_slice_alone(server):
    job = start(server, "10gb")
    server.fault("UNKNOWN", on="create-ci", times=99)
    assert server.migd("switch", "chat").code == 1
    server.set(faults=[])
    assert uuids(server) == {job.uuid}


@pytest.mark.parametrize("step", range(2))
def test_a_recovery_leaves_a_jobs_slice_alone(server, step):
    job = start(server, "10gb")
    server.kill_at(step, "switch", "chat")
    server.ok("switch", "all-pool")
    assert server.layout() == [{"2g.10gb": 1}, {}] and uuids(server) == {job.uuid}


def test_a_change_that_waits_closes_its_own_gpus_for_as_long_as_it_lives(server):
    start(server, "5gb")
    change = server.start("switch", "halves", "--wait")
    eventually(lambda: "waiting" in change.text())
    assert start(server, "5gb").uuid in uuids(server, gpu=1)
    change.stop(signal.SIGKILL)
    assert start(server, "5gb").uuid in uuids(server, gpu=0)


@pytest.mark.parametrize("step", range(2))
@pytest.mark.parametrize("fault", ["UNKNOWN", "crash", "ignore"])
def test_a_driver_fault_starts_nothing_and_leaks_nothing(server, step, fault):
    server.fault(fault, on=["create-gi", "create-ci"][step], times=99)
    result = server.migd("run", "5gb", "--", "echo", "started")
    assert (result.code, result.out) == (1, "")
    eventually(lambda: not records.jobs(server.host))
    assert server.layout() == [{}, {}]


@pytest.mark.parametrize("step", range(2))
def test_a_kill_in_the_middle_of_a_request_leaks_nothing(server, step):
    server.kill_at(step, "run", "5gb", "--", "true")
    eventually(lambda: not records.jobs(server.host))
    assert server.layout() == [{}, {}]


def test_a_slice_that_is_in_use_stays_taken_and_status_names_its_holder(server):
    job = start(server, "40gb")
    holder = server.job(start=0, command="straggler")
    job.stop()
    eventually(lambda: records.jobs(server.host)[0].stuck)
    assert f"PID {holder.pid} (straggler" in server.migd("status").said
    other = start(server, "40gb")
    assert other.uuid in uuids(server, gpu=1) and holder.poll() is None
    server.end(holder)
    assert start(server, "40gb").uuid in uuids(server, gpu=0)


@pytest.mark.parametrize("how", ["lost", "ignored"])
def test_a_dead_or_ignored_card_is_not_used(server, how):
    if how == "lost":
        server.set(0, lost=True)
    else:
        server.select("all-pool", f"MIGD_IGNORE_GPUS={server.card(0)['uuid']}")
        server.ok("switch", "all-pool")
    start(server, "5gb")
    assert server.layout() == [{}, {"1g.5gb": 1}]


def test_a_driver_reload_empties_the_pool(server):
    old = start(server, "40gb")
    server.sim.load_driver()
    server.ok("switch", "all-pool")
    new = start(server, "40gb")
    old.stop()
    start(server, "5gb")  # which looks at what has ended
    assert uuids(server) == {new.uuid}


@pytest.mark.parametrize("selection", ["all-pool", "mistyped"])
def test_a_boot_gives_an_empty_pool_with_the_fallback_too(server, selection):
    server.daemon().says("in place")
    start(server, "20gb")
    server.ok("switch", "chat")
    server.ok("switch", "all-pool")
    server.tidy()
    eventually(lambda: not records.jobs(server.host))
    server.select(selection)
    server.boot()
    assert server.layout() == [{}, {}] and all(gpu["pool"] for gpu in server.status()["gpus"])
    start(server, "40gb")


def test_set_keeps_the_other_pools_and_no_file_has_a_jobs_slice(server):
    start(server, "20gb")
    server.ok("set", "1", "7g.40gb")
    assert [gpu["pool"] for gpu in server.status()["gpus"]] == [True, False]
    exported = yaml.safe_load(server.ok("export").out)["mig-configs"]["current"]
    assert exported == [pool([0]), entry([1], {"7g.40gb": 1})]
    before = server.host.path("/before.json")
    server.ok("checkpoint", "-f", before)
    assert before.read_text().count('"ProfileID"') == 2  # the fixed GPU instance and its compute instance
    assert "all-pool" not in server.ok("generate-config").out


@pytest.mark.parametrize("setting", ["MIGD_MODE_ONLY=yes", "MIGD_SLURM=yes", "MIGD_KUBERNETES=yes"])
def test_a_pool_is_refused_where_something_else_gives_out_the_slices(node, setting):
    bench = node()
    bench.select("", setting)
    refused = bench.migd("switch", "all-pool")
    assert refused.code == 2 and "a pool cannot work" in refused.err and bench.changes() == []


def test_a_pool_needs_mig(node):
    refused = node().apply({"devices": "all", "mig-enabled": False, "pool": True})
    assert refused.code == 2 and "a pool needs 'mig-enabled: true'" in refused.err


def test_time_is_for_a_pool_alone(server):
    server.ok("switch", "chat")
    assert server.migd("run", "--time", "1d", "chat", "--", "true").code == 2
    server.ok("switch", "all-1g.5gb")
    assert server.migd("run", "--time", "1d", "5gb", "--", "true").code == 2
    assert not records.exists(server.host)


def test_doctor_warns_of_dcgm_and_of_persistence_mode_beside_a_pool(server):
    server.unit("nvidia-dcgm.service")
    said = server.migd("doctor").said
    assert "nvidia-dcgm.service runs beside a pool" in said and "persistence mode is off" in said


@pytest.mark.parametrize("how", ["lost", "ignored"])
def test_a_pool_that_is_left_only_on_a_card_out_of_use_is_gone(server, how):
    server.select("all-pool", f"MIGD_IGNORE_GPUS={server.card(0)['uuid']}" if how == "ignored" else "")
    server.set(0, lost=how == "lost")
    server.migd("switch", "all-1g.5gb")
    server.ok("run", "5gb", "--", "true")


def test_a_change_that_waits_also_closes_a_pool_that_is_empty_just_now(server):
    job = start(server, "40gb")
    change = server.start("switch", "all-enabled", "--wait")
    eventually(lambda: "waiting" in change.text())
    assert server.migd("run", "40gb", "--", "true").code == 3
    end(server, job)
    assert change.wait().code == 0


def test_a_listed_unit_is_not_stopped_for_a_jobs_slice_that_would_stay_anyway(server):
    server.select("all-pool", "MIGD_STOP_UNITS=infer.service")
    job = start(server, "40gb")
    server.host.show_process(job.pid, "infer", "/")
    server.unit("infer.service", job)
    assert server.migd("switch", "halves").code == 3
    assert server.unit_log() == []


@pytest.mark.parametrize("setting", ["MIGD_MODE_ONLY=yes", "MIGD_SLURM=yes"])
def test_a_fallback_opens_no_pool_where_none_may_be(server, setting):
    server.select("all-pool", setting)
    server.boot()
    assert server.status()["state"] == "fallback" and not records.exists(server.host)


def test_a_pool_closes_when_another_program_is_to_make_the_slices(server):
    server.select("all-pool", "MIGD_MODE_ONLY=yes")
    server.ok("switch", "all-enabled")
    assert not records.exists(server.host) and server.status()["state"] == "in-place"


def test_a_jobs_cdi_device_goes_with_the_driver(server):
    job = start(server, "5gb")
    assert server.has("/run/cdi/migd-jobs.json")
    server.sim.load_driver()
    server.ok("switch", "all-1g.5gb")
    assert not server.has("/run/cdi/migd-jobs.json") and not job.ended()


def test_status_counts_no_room_on_a_gpu_that_is_half_done(server):
    job = start(server, "40gb")
    server.labels(other=[pool([0]), pool([1], {"1g.5gb": 2})])
    server.kill_at(2, "apply", "-c", "other")
    assert server.status()["largest_free_gb"] == 0 and not job.ended()


@pytest.mark.parametrize("word", ["5gb", "gpu", "chat"])
def test_no_run_works_inside_a_job(server, word):
    server.write("/proc/self/cgroup", "0::/user.slice/migd-job-1.scope\n")
    refused = server.migd("run", word, "--", "true")
    assert refused.code == 2 and "inside a job" in refused.err


def test_ctrl_c_ends_a_wait_by_that_signal(server):
    server.ok("switch", "all-enabled")
    waiter = server.start("run", "--wait", "5gb", "--", "true")
    eventually(lambda: "waiting" in waiter.text())
    assert waiter.stop(signal.SIGINT).code == -signal.SIGINT


def test_a_request_for_a_whole_gpu_by_its_uuid_waits_for_a_pool_that_is_to_come(node):
    bench = node()
    bench.select("all-pool")
    refused = bench.migd("run", "--wait=0.01", bench.card()["uuid"], "--", "true")
    assert refused.code == 3 and "the pool has not opened" in refused.err


def test_a_request_with_a_time_waits_for_a_pool_that_is_to_come(node):
    bench = node()
    assert bench.migd("run", "--wait", "--time", "8h", "5gb", "--", "true").code == 2
    bench.select("all-pool")
    waiter = bench.start("run", "--wait", "--time", "8h", "5gb", "--", "true")
    eventually(lambda: "not open yet" in waiter.text())
    bench.ok("switch", "all-pool")
    assert waiter.wait().code == 0
    eventually(lambda: not records.jobs(bench.host))


@pytest.fixture
def mixed(server):
    """GPU 1 is whole."""
    server.labels(mixed=[pool([0]), entry([1], None)])
    server.ok("switch", "mixed")
    return server


def test_a_whole_gpu_is_a_job_that_a_change_and_a_lease_respect(mixed):
    uuid = mixed.card(1)["uuid"]
    mixed.select("mixed", "MIGD_POOL_USER_MEMORY=40gb")
    job = start(mixed, uuid)
    assert job.uuid == uuid and mixed.status()["gpus"][1]["lease"]["pid"] == job.pid
    assert "one user may have" in mixed.migd("run", "5gb", "--", "true").err
    mixed.sim.load_driver()
    mixed.ok("switch", "mixed")
    assert mixed.migd("switch", "all-pool").code == 3
    mixed.ok("set", "0", "1g.5gb")
    assert "a pool job" in mixed.migd("run", "gpu", "--", "true").err


def test_a_whole_gpu_on_which_anything_runs_is_not_given(mixed):
    outsider = mixed.job(1)
    refused = mixed.migd("run", "gpu", "--", "true")
    assert refused.code == 3 and f"PID {outsider.pid}" in refused.err
    mixed.end(outsider)
    with leases.attempt(mixed.host, mixed.card(1)["uuid"]):
        assert mixed.migd("run", "gpu", "--", "true").code == 3
    mixed.set(1, mode=True, pending=True)
    assert "MIG mode has changed" in mixed.migd("run", "gpu", "--", "true").err
