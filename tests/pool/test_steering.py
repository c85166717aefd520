"""Seeing, ending and extending jobs, and the history of those that have ended."""

import os
import shutil
import signal
import time
from dataclasses import replace

import pytest

from migd.core import times
from migd.core.errors import BadInput, MigdError
from migd.core.pool import Place
from migd.core.settings import Settings
from migd.pool import client, timekeeper, wire
from migd.pool.ledger import Ledger
from migd.pool.timekeeper import Timekeeper
from migd.sim.host import SimulatedHost
from migd.state import pool_history
from migd.state.node import present_driver_load
from migd.state.pool import Job, NotStored, Terms, Tie
from tests.support.commands import run_in_this_process
from tests.support.waiting import eventually

ANN, BEN, HOUR = 1000, 1001, 3600
SCOPE = "/system.slice/migd-job-ab.scope"
JOB = Job("ab", "", "GPU-0", Place("2g.10gb", 1, 0, 2, 9856, []), ANN, "ann", "1:1", "", SCOPE, 0.0, HOUR, number="7")
JOB = replace(JOB, deadline=100.0)


@pytest.fixture
def host(tmp_path):
    host = SimulatedHost(tmp_path)
    host.path(f"/sys/fs/cgroup{SCOPE}").mkdir(parents=True)
    host.path(f"/sys/fs/cgroup{SCOPE}/cgroup.procs").write_text("42\n")
    return host


def signals_at(keeper, now, job=JOB):
    blows = keeper.due([job], now)
    for blow in blows:
        keeper.note_sent(blow, now)
    return [blow.number for blow in blows]


def listed(host, *flags):
    return run_in_this_process(host, ["jobs", *flags], {}, "")


def test_a_job_gets_one_sigterm_at_its_time_and_sigkill_later_also_across_a_restart(host):
    assert signals_at(Timekeeper(host), 99) == []
    assert signals_at(Timekeeper(host), 500) == [signal.SIGTERM]
    assert signals_at(Timekeeper(host), 529) == []
    assert signals_at(Timekeeper(host), 530) == [signal.SIGKILL]


def test_only_its_user_and_root_may_steer_a_job(host):
    keeper = Timekeeper(host)
    with pytest.raises(BadInput, match="not yours"):
        keeper.cancel(JOB, BEN)
    with pytest.raises(BadInput, match="not yours"):
        keeper.extend(JOB, BEN, 60, Settings())
    assert keeper.terms == Terms()
    keeper.cancel(JOB, 0)
    assert signals_at(keeper, 0) == [signal.SIGTERM]
    keeper.cancel(JOB, ANN)
    assert signals_at(keeper, 1) == []


def test_time_is_added_within_the_sites_limit_which_root_may_pass(host):
    settings = Settings(pool_max_time=2 * HOUR)
    assert "2h" in Timekeeper(host).extend(JOB, ANN, HOUR, settings)
    with pytest.raises(BadInput, match="only root"):
        Timekeeper(host).extend(JOB, ANN, 1, settings)
    with pytest.raises(MigdError, match="cannot be read"):
        Timekeeper(host).extend(JOB, ANN, 1, Settings(unknown=frozenset(["pool_max_time"])))
    Timekeeper(host).extend(JOB, 0, HOUR, settings)
    assert signals_at(Timekeeper(host), 99 + 2 * HOUR) == []
    assert signals_at(Timekeeper(host), 100 + 2 * HOUR) == [signal.SIGTERM]
    with pytest.raises(BadInput, match="being ended"):
        Timekeeper(host).extend(JOB, 0, HOUR, settings)


@pytest.mark.parametrize(("fields", "why"), [({"until": None}, "no time limit"), ({}, "earlier release")])
def test_no_time_is_added_to_a_job_whose_deadline_migd_does_not_keep(host, fields, why):
    with pytest.raises(BadInput, match=why):
        Timekeeper(host).extend(replace(JOB, deadline=None, **fields), ANN, 60, Settings())


def test_time_that_cannot_be_recorded_is_not_promised(host):
    host.path(Terms.PATHS[0]).mkdir(parents=True)
    keeper = Timekeeper(host)
    with pytest.raises(NotStored):
        keeper.extend(JOB, ANN, 60, Settings())
    assert signals_at(keeper, 100) == [signal.SIGTERM]


def test_what_a_stopped_service_leaves_is_killed_and_nobody_is_refused_meanwhile(host):
    (folder := host.path("/sys/fs/cgroup/train.service")).mkdir()
    job, keeper = replace(JOB, tie=Tie("/train.service", folder.stat().st_ino, "")), Timekeeper(host)
    assert signals_at(keeper, 0, job) == [] and not keeper.is_settling(0)
    folder.rmdir()
    assert signals_at(keeper, 1, job) == [signal.SIGKILL]
    assert keeper.is_settling(2) and not keeper.is_settling(1 + timekeeper.SETTLE_TIME)


def test_a_service_is_not_taken_for_stopped_where_no_cgroup_can_be_seen(host):
    shutil.rmtree(host.path("/sys/fs/cgroup"))
    job, keeper = replace(JOB, tie=Tie("/train.service", 1, "")), Timekeeper(host)
    assert signals_at(keeper, 0, job) == [] and not keeper.terms.of(job).why


def test_jobs_are_listed_cancelled_and_ended_at_their_time(desk, monkeypatch):
    monkeypatch.setattr(client, "_address", lambda _: desk.address)
    host = desk.bench.host
    staying, stubborn = desk.job("20gb", HOUR), desk.job("20gb", 1, ignores_sigterm=True)
    assert stubborn.ending_signal() == signal.SIGKILL
    waiter = desk.waiter("40gb")
    eventually(desk.line)
    running, waiting = desk.jobs()
    assert (running["id"], running["state"], running["pids"]) == ("1", "running", [staying.pid])
    assert (waiting["id"], waiting["state"], waiting["profile"]) == ("3", "waiting", "40gb")
    assert "its time limit ended job 2" in desk.bench.ok("jobs").said
    client.give_order(host, wire.Order(wire.EXTEND, "1", HOUR))
    assert desk.jobs()[0]["until"] == running["until"] + HOUR
    assert desk.bench.status()["gpus"][0]["slices"][0]["lease"]["until"] == running["until"] + HOUR
    for order in ((wire.EXTEND, "3", 1), (wire.CANCEL, "2")):
        with pytest.raises(MigdError) as refusal:
            client.give_order(host, wire.Order(*order))
        assert refusal.value.exit_code == 2
    client.give_order(host, wire.Order(wire.CANCEL, "3"))
    assert "cancelled" in waiter.outcome()["text"]
    client.give_order(host, wire.Order(wire.CANCEL, "1"))
    assert staying.ending_signal() == signal.SIGTERM
    eventually(lambda: len(pool_history.read(host)) == 2)
    assert [(job["id"], job["why"]) for job in desk.jobs("--since", "1h")] == [("2", "time limit"), ("1", "cancelled")]
    assert "sleep" not in host.path(pool_history.PATH).read_text()


def test_only_the_hours_since_that_time_are_summed(host):
    now = time.time()
    past = replace(pool_history.so_far(JOB, now - HOUR), since=now - 5 * HOUR, why="finished")
    long_ago = replace(past, name="old", ended=now - 4 * HOUR)
    pool_history.append(host, [long_ago, past, replace(past, name="cd", user="ben", gb=80), past])
    totals = listed(host, "--since", "3h", "--json").json["users"]
    assert [(each["user"], each["jobs"]) for each in totals] == [("ben", 1), ("ann", 1)]
    assert [each["gb_hours"] for each in totals] == pytest.approx([160, 20], rel=0.05)
    assert "gigabyte-hours" in listed(host, "--since", "3h").out


def test_a_job_that_a_reboot_has_ended_is_in_the_history_and_its_id_is_not_used_again(host):
    (boot := host.path("/proc/sys/kernel/random/boot_id")).parent.mkdir(parents=True)
    boot.write_text("first")
    ledger, job = Ledger(host, ["6"]), replace(JOB, driver=present_driver_load(host))
    assert ledger.next_number() == "7"
    ledger.note([job], [], Terms())
    ledger.sign_off([job])
    boot.write_text("second")
    assert [each["why"] for each in listed(host, "--since", "1h", "--json").json["jobs"]] == ["reboot"]
    ledger = Ledger(host, [])
    ledger.note([], [], Terms())
    assert [each.why for each in pool_history.read(host)] == ["reboot"] and ledger.next_number() == "8"


def test_a_start_that_failed_is_no_job_and_one_whose_slice_stays_is_written_once(host):
    ledger = Ledger(host, [])
    for _ in range(2):
        ledger.note([], [JOB, replace(JOB, name="failed", process="")], Terms())
    assert host.path(pool_history.PATH).read_text().count("\n") == 1


def test_the_history_is_bounded_and_a_damaged_line_costs_no_other(host, monkeypatch):
    monkeypatch.setattr(pool_history, "MOST_BYTES", 2000)
    past, path = pool_history.so_far(JOB, 1), host.path(pool_history.PATH)
    for number in range(30):
        pool_history.append(host, [replace(past, name=str(number))])
        assert path.stat().st_size <= 2000
    with open(path, "ab") as file:
        file.write(b'[]\n{"version": 1, "name": 5}\n\0\0\xff{"version": 1, "na')
    pool_history.append(host, [replace(past, name="last")])
    assert [job.name for job in pool_history.read(host)][-3:] == ["28", "29", "last"]
    assert os.stat(path).st_mode & 0o777 == 0o644


@pytest.mark.parametrize("words", [["cancel", "../1"], ["cancel", "9"], ["extend", "9", "0"], ["extend", "9", "soon"]])
def test_a_mistaken_order_is_bad_input(host, words):
    assert run_in_this_process(host, words, {}, "").code == 2


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("1h30m", 5400), ("1D 12h", 129600), ("2:00:00", 7200), ("5:30", 330), ("1-12:00", 129600)],
)
def test_a_time_is_read_as_people_and_slurm_write_it(text, seconds):
    assert times.seconds(text) == seconds == times.seconds(times.spell_seconds(seconds))


@pytest.mark.parametrize("text", ["", "1h30", "30m1h", "1m1m", "1:60", "0-3", "1:2:3:4", "-5m", "3days", "\u0663"])
def test_what_could_mean_something_else_is_no_time(text):
    with pytest.raises(ValueError, match="1h30m"):
        times.seconds(text)


@pytest.mark.parametrize(("text", "warns"), [("30", True), ("30s", False), ("60", False)])
def test_a_short_limit_without_a_unit_gets_a_warning(host, text, warns):
    assert ("30m for minutes" in run_in_this_process(host, ["extend", "9", text], {}, "").err) == warns
