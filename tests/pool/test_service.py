"""The loop of migd-pool.service on a simulated node, spoken to through its socket as any user could."""

import os
import select
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from migd.core.errors import BadInput
from migd.pool import connections, jobs, wire
from migd.state import pool as records
from migd.state import store
from migd.state.settings import LastGoodSettings
from migd.system import locks
from tests.support.pool_desk import Asker
from tests.support.waiting import eventually

OTHER_USER = os.getuid() + 1


def test_a_waiter_is_told_its_place_and_starts_when_there_is_room(desk):
    job = desk.job("40gb")
    assert desk.request("5gb").outcome()["status"] == 3
    first = desk.request("20gb", 600)
    assert first.hears() == {"kind": wire.PLACE, "place": 1, "why": "there is no room for that size"}
    second = desk.request("10G", 600)
    assert second.hears()["place"] == 2
    eventually(lambda: desk.line() == ["20gb", "10G"])
    first.socket.close()
    assert second.hears()["place"] == 1
    job.kill()
    assert second.outcome()["kind"] == wire.GRANTED
    assert desk.bench.layout() == [{"2g.10gb": 1}]


def test_a_wait_runs_out_and_the_impossible_is_refused_at_once(desk):
    assert "even when it is empty" in desk.request("41gb", 86400).hears()["text"]
    desk.job("40gb")
    assert desk.request("5gb", 1).outcome()["status"] == 3


def test_a_waiter_that_does_not_answer_is_passed_over_and_may_come_back(desk):
    stopped = desk.request("20gb", 600)
    assert stopped.hears()["kind"] == wire.TURN
    desk.job("5gb")
    assert desk.bench.layout() == [{"1g.5gb": 1}]
    stopped.socket.send(wire.HERE)
    assert stopped.outcome()["kind"] == wire.GRANTED


def test_nonsense_and_silence_are_dropped_and_hold_nobody_up(desk):
    silent = [desk.request() for _ in range(3)]
    for nonsense in (b"\0" * 60000, b"1 0 0 5gb; reboot", wire.HERE):
        talker = desk.request()
        talker.socket.send(nonsense)
        assert talker.hears()["kind"] == "nothing"
    desk.job("5gb")
    assert {asker.hears()["kind"] for asker in silent} == {"nothing"}


def test_one_user_has_only_so_many_places_and_may_give_up_only_their_own(desk):
    desk.job("40gb")
    for place in range(1, connections.PLACES_PER_USER + 1):
        assert desk.waiter("5gb").answer["place"] == place
    refusal = desk.request("5gb", 600).hears()
    assert refusal["status"] == 3 and f"you have {place} requests" in refusal["text"]
    desk.speak_as(OTHER_USER)
    assert desk.waiter("5gb").answer["place"] == place + 1
    assert desk.order(wire.CANCEL, "2")["status"] == 2
    desk.speak_as(os.getuid())
    assert desk.order(wire.CANCEL, "2")["kind"] == wire.DONE
    assert desk.waiter("5gb").answer["place"] == place + 1


def test_waiters_leave_when_the_pool_goes(desk):
    desk.bench.select("all-pool", "MIGD_POOL_USER_MEMORY=5gb")
    job = desk.job("5gb")
    waiter = desk.request("5gb", 600)
    assert "one user may have" in waiter.hears()["why"]
    change = desk.bench.start("switch", "all-disabled", "--wait")
    eventually(lambda: "waiting" in change.text())
    job.kill()
    assert change.wait().code == 0
    assert waiter.outcome()["text"] == "this node no longer has a pool"


def test_a_setting_counts_with_no_restart_and_a_mistake_leaves_the_limit(desk):
    desk.job("5gb")
    desk.bench.select("all-pool", "MIGD_POOL_USER_MEMORY=10gb")
    assert "MIGD_POOL_USER_MEMORY" in desk.request("20gb").outcome()["text"]
    for text in ("MIGD_POOL_USER_MEMORY=plenty\n", ""):
        desk.bench.write("/etc/migd.conf", text)
        assert "MIGD_POOL_USER_MEMORY" in desk.request("20gb").outcome()["text"]


def test_a_limit_that_has_never_been_read_closes_the_pool_until_it_is_mended(desk):
    desk.kill()
    desk.bench.host.path(LastGoodSettings.PATHS[0]).unlink()
    desk.bench.select("all-pool", "MIGD_POOL_MAX_TIME=3days", "MIGD_CDI=perhaps")
    desk.start()
    refusal = desk.request("5gb", 600).outcome()
    assert refusal["status"] == 1 and "MIGD_POOL_MAX_TIME cannot be read" in refusal["text"]
    desk.bench.select("all-pool", "MIGD_POOL_MAX_TIME=3d", "MIGD_CDI=perhaps")
    assert desk.request("5gb").outcome()["limit"] == 3 * 86400


def test_a_job_outlives_the_service_and_its_slice_goes_when_that_is_back(desk):
    staying, ending = desk.job("5gb"), desk.job("10gb")
    desk.kill()
    ending.kill()
    desk.start()
    eventually(lambda: desk.bench.layout() == [{"1g.5gb": 1}])
    eventually(lambda: [job.pid for job in records.jobs(desk.bench.host)] == [staying.pid])


@pytest.mark.parametrize("step", range(4))
def test_a_crash_at_any_step_leaks_no_slice(desk, step):
    """Two changes make a slice, and two destroy it."""
    desk.bench.fault("hang", skip=step)
    if not (pid := os.fork()):
        try:
            Asker(desk.address, "5gb").outcome()
        finally:
            os._exit(0)
    eventually(desk.bench.struck)
    desk.kill()
    os.waitpid(pid, 0)
    desk.start()
    eventually(lambda: not records.jobs(desk.bench.host))
    assert desk.bench.layout() == [{}]


def test_a_slice_in_use_is_tried_again_until_its_holder_goes(desk):
    job = desk.job("40gb")
    holder = desk.bench.job(start=0)
    job.kill()
    eventually(lambda: records.jobs(desk.bench.host)[0].stuck)
    assert desk.request("5gb").outcome()["status"] == 3 and holder.poll() is None
    desk.bench.end(holder)
    eventually(lambda: desk.bench.layout() == [{}])


@pytest.mark.parametrize("step", range(2))
def test_a_crash_leaves_no_slice_to_a_caller_that_lives_on_and_asks_again(desk, step):
    desk.bench.fault("hang", skip=step)
    asker = desk.request("40gb")
    assert asker.hears()["kind"] == wire.TURN
    asker.socket.send(wire.HERE)
    eventually(desk.bench.struck)
    desk.kill()
    desk.start()
    assert desk.request("40gb").outcome()["kind"] == wire.GRANTED


@pytest.mark.parametrize("desk", ["2xa100-40gb"], indirect=True)
def test_a_request_goes_past_a_failing_gpu_which_is_on_record_until_it_works(desk):
    host = desk.bench.host
    desk.bench.fault("UNKNOWN", on="create-gi", times=99, gpu=0)
    desk.job("40gb")
    assert desk.bench.layout() == [{}, {"7g.40gb": 1}]
    (fault,) = records.faulty_gpus(host)
    assert fault.index == 0 and "cannot create" in fault.text
    assert desk.bench.status()["largest_free_gb"] == 0
    assert desk.request("5gb").outcome()["status"] == 1
    waiter = desk.waiter("5gb")
    assert "GPU 0 has failed" in waiter.answer["why"]
    assert [each.since for each in records.faulty_gpus(host)] == [fault.since]
    desk.bench.set(faults=[])
    assert waiter.outcome()["kind"] == wire.GRANTED
    eventually(lambda: not records.faulty_gpus(host))


def test_waiters_keep_their_places_while_no_job_can_be_recorded(desk):
    (in_the_way := desk.bench.host.path(records.SpareJobs.PATHS[0])).mkdir()
    first = desk.waiter("40gb")
    assert "cannot write" in first.answer["why"]
    second = desk.request("40gb", 600)
    while not select.select([second.socket], [], [], 0.01)[0]:
        first.answers_a_call()
    assert second.hears()["place"] == 2
    in_the_way.rmdir()
    assert first.outcome()["kind"] == wire.GRANTED


def test_waiters_get_their_places_and_ids_back_after_a_restart(desk):
    desk.job("40gb")
    for word in ("20gb", "10gb", "5gb"):
        desk.waiter(word)
    eventually(lambda: len(desk.line()) == 3)
    before = desk.jobs()[1:]
    desk.kill()
    desk.start()
    for word in ("2g.10gb", "5gb", "20gb", "10gb"):
        desk.request(word, 600)
    eventually(lambda: len(desk.line()) == 4)
    after = desk.jobs()[1:]
    assert after[:3] == before and after[3]["id"] == "5"


def test_a_hold_outlasts_a_restart(desk):
    host = desk.bench.host
    desk.job("5gb")
    desk.waiter("40gb")
    (waiter,) = eventually(lambda: records.waiters(host))
    desk.kill()
    assert waiter.first_since <= time.monotonic()
    store.save(host, records.StoredQueue([replace(waiter, first_since=waiter.first_since - 5 * 3600)]))
    desk.start()
    desk.waiter("40gb")
    assert "is held" in desk.request("5gb").outcome()["text"]


def test_waiters_of_release_0_3_0_get_their_places_back(desk):
    desk.job("40gb")
    desk.kill()
    words = ["20gb", "10gb", "5gb"]
    store.save(desk.bench.host, records.StoredQueue([records.Waiter(os.getuid(), word, 1.0) for word in words]))
    kept = desk.bench.host.path("/run/migd/pool-line.json.kept")
    kept.with_suffix("").rename(kept)  # as the package and the old service leave it
    desk.start()
    for word in reversed(words):
        desk.request(word, 600)
    eventually(lambda: len(records.waiters(desk.bench.host)) == 3)
    assert desk.line() == words
    eventually(lambda: not kept.exists())


def test_damaged_records_of_the_jobs_are_written_anew(desk):
    host, job = desk.bench.host, desk.job("40gb")
    assert desk.request("5gb").outcome()["status"] == 3  # so the service has read the job's record
    for record in (records.SpareJobs, records.Jobs):
        desk.bench.write(record.PATHS[0], "junk")
    eventually(lambda: [each.pid for each in records.jobs(host)] == [job.pid])
    job.kill()
    eventually(lambda: desk.bench.layout() == [{}])


@pytest.mark.parametrize(("error", "status"), [(BadInput("it has a filter"), 2), (None, 3)])
def test_a_full_pool_does_not_hide_that_a_caller_could_never_start(desk, monkeypatch, error, status):
    desk.job("40gb")
    desk.kill()
    monkeypatch.setattr(jobs, "vet", Mock(side_effect=error, return_value=None))
    monkeypatch.setattr("migd.pool.service.VETTING_TIME", 60)
    desk.bench.write(f"/proc/{os.getpid()}/cgroup", "0::/system.slice/hub.service\n")
    desk.start()
    assert desk.request("5gb").hears()["status"] == status


def test_status_offers_no_room_that_is_held(desk):
    desk.bench.select("all-pool", "MIGD_POOL_HOLD_AFTER=0")
    desk.job("5gb")
    assert desk.bench.status()["largest_free_gb"] == 20
    desk.waiter("40gb")
    eventually(lambda: desk.bench.status()["largest_free_gb"] == 0)


def test_a_slice_that_was_made_by_hand_is_in_the_way_only_while_it_is_there(desk):
    desk.bench.seed({0: "1g.5gb"})
    waiter = desk.request("40gb", 600)
    assert waiter.hears()["kind"] == wire.TURN
    waiter.socket.send(wire.HERE)
    assert "did not make" in waiter.hears()["why"]
    desk.bench.seed({})
    assert waiter.outcome()["kind"] == wire.GRANTED


def test_a_wait_runs_out_while_a_change_has_the_gpus(desk):
    with locks.run_lock(desk.bench.host, 30):
        patient = desk.request("5gb", 600)
        assert patient.hears()["kind"] == wire.TURN
        hasty = desk.request("5gb")
        patient.socket.send(wire.HERE)
        assert hasty.outcome()["status"] == 3
    assert patient.outcome()["kind"] == wire.GRANTED
