"""The loop of migd-pool.service on a simulated node, spoken to through its socket as any user could."""

import os
import signal
import socket
import sys

import pytest

from migd.pool import jobs, service, wire
from migd.state import pool as records
from migd.system import locks
from tests.support.waiting import eventually


class Asker:
    def __init__(self, address, word=None, timeout=0):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(30)
        self.socket.connect(address)
        if word:
            self.socket.send(wire.encode_request(word, timeout, 0))

    def hears(self):
        data = self.socket.recv(4096)
        return wire.parse_answer(data) if data else {"kind": "nothing"}

    def outcome(self):
        while (answer := self.hears())["kind"] in (wire.PLACE, wire.TURN):
            if answer["kind"] == wire.TURN:
                self.socket.send(wire.HERE)
        return answer


class Desk:
    """Keeps the socket open, as systemd does, whether or not the service runs."""

    def __init__(self, bench):
        self.bench, self.address, self.askers, self.pid = bench, f"\0migd-test-{os.urandom(8).hex()}", [], 0
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(self.address)
        self.listener.listen(64)

    def start(self):
        self.pid = os.fork()
        if not self.pid:
            try:
                os.setsid()
                for asker in self.askers:
                    asker.socket.close()
                service.Service(self.bench.host, self.listener).run()
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(0)

    def kill(self):
        os.killpg(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)

    def request(self, *args):
        self.askers.append(Asker(self.address, *args))
        return self.askers[-1]

    def job(self, word):
        """A process that has been given a slice. The service knows it by its connection."""
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            try:
                os.write(writing, Asker(self.address, word).outcome()["kind"].encode())
                os.execvp("sleep", ["sleep", "3600"])
            finally:
                os._exit(1)
        os.close(writing)
        self.bench.helpers.append(Child(pid))
        with open(reading) as pipe:
            assert pipe.read() == wire.GRANTED
        return self.bench.helpers[-1]

    def line(self):
        return [waiter["wanted"] for waiter in self.bench.status()["waiting"]]


class Child:
    def __init__(self, pid):
        self.pid, self.is_gone = pid, False

    def kill(self):
        if not self.is_gone:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.is_gone = True

    def wait(self):
        pass


@pytest.fixture
def desk(node, monkeypatch, request):
    monkeypatch.setattr(service, "TICK", 0.05)
    monkeypatch.setattr(service, "RELEASE_AGAIN", 0.1)
    monkeypatch.setattr(service, "OBSTACLE_TIME", 1)
    monkeypatch.setattr(jobs, "LOCK_TIMEOUT", 1)
    bench = node(getattr(request, "param", "a100-40gb"))
    bench.ok("switch", "all-pool")
    desk = Desk(bench)
    desk.start()
    yield desk
    desk.kill()
    for connection in (desk.listener, *(asker.socket for asker in desk.askers)):
        connection.close()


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


def test_one_user_has_only_so_many_places(desk):
    desk.job("40gb")
    for _ in range(service.PLACES_PER_USER):
        assert desk.request("5gb", 600).hears()["kind"] == wire.PLACE
    assert desk.request().hears() == {"kind": wire.CROWDED, "all_wait": True}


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
def test_a_failing_gpu_comes_last_and_costs_no_waiter_its_place(desk):
    first, second = desk.job("40gb"), desk.job("40gb")
    waiter = desk.request("5gb", 600)
    assert waiter.hears()["kind"] == wire.PLACE
    desk.bench.fault("UNKNOWN", on="create-gi", times=99, gpu=0)
    first.kill()
    assert waiter.hears()["kind"] == wire.TURN
    waiter.socket.send(wire.HERE)
    assert "GPU 0 has failed" in waiter.hears()["why"]
    assert desk.request("5gb").outcome()["status"] == 1
    second.kill()
    assert waiter.outcome()["kind"] == desk.request("5gb").outcome()["kind"] == wire.GRANTED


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
