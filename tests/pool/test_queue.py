"""Who gets which slice of a pool, and when. These need no node."""

import random
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from migd.core import catalogue
from migd.core.pool import WHOLE, PoolGpu
from migd.core.settings import Settings
from migd.pool import wire
from migd.pool.queue import Obstacle, PoolSnapshot, Queue, QueueEntry
from migd.state.pool import Job, Term, Terms
from tests.support.sweeps import sampled

HOUR = 3600
names = map(str, count())


def pool_gpus(spec="a100-40gb"):
    return [
        PoolGpu.of(replace(gpu, uuid=f"GPU-{gpu.index}", mode=True, pending=True)) for gpu in catalogue.imagine(spec)
    ]


def whole_gpus(*sizes):
    return [
        PoolGpu.whole(SimpleNamespace(uuid=f"GPU-{index:08x}", index=index, address="", memory_mib=gb * 1024 - 300))
        for index, gb in enumerate(sizes, 10)
    ]


def entry(word, uid=1, limit=0, **more):
    return QueueEntry(uid, wire.parse_request(wire.encode_request(word, 0, limit)), **more)


class Pool:
    def __init__(self, spec="a100-40gb", whole=(), **settings):
        self.whole, self.terms = whole_gpus(*whole), Terms()
        self.pool_gpus, self.jobs, self.queue, self.settings = pool_gpus(spec), [], Queue(), Settings(**settings)

    def snapshot(self, **more):
        return PoolSnapshot(self.pool_gpus, self.jobs, self.settings, whole_gpus=self.whole, terms=self.terms, **more)

    def request(self, word, uid=1, limit=0):
        self.queue.entries.append(entry(word, uid, limit))

    def serve(self, now=0):
        """Start all who can, as the service does. Gives their jobs."""
        before = len(self.jobs)
        while chosen := self.queue.next_to_start(self.snapshot(), now):
            asker, ((pool_gpu, place), *_) = chosen
            whole = {gpu.uuid: its.gb for gpu, its in chosen[1] if its.profile == WHOLE}
            until = now + asker.request.limit if asker.request.limit else None
            job = Job(next(names), "", pool_gpu.uuid, place, asker.uid, "", "", "", "", now, until, whole=whole)
            self.jobs.append(job)
            self.queue.end_turn(asker)
            self.queue.entries.remove(asker)
        return self.jobs[before:]

    def run(self, word, uid=1, now=0, limit=0):
        self.request(word, uid, limit)
        return next(iter(self.serve(now)), None)


def position(job):
    return job and (job.place.profile, job.place.start)


def test_a_size_gets_the_smallest_profile_with_the_most_compute_that_the_placement_allows():
    pool = Pool()
    assert [position(pool.run("20gb")) for _ in range(3)] == [("4g.20gb", 0), ("3g.20gb", 4), None]
    pool = Pool()
    assert [position(pool.run("6gb")) for _ in range(4)] == [
        ("2g.10gb", 0),
        ("2g.10gb", 2),
        ("2g.10gb", 4),
        ("1g.10gb", 6),
    ]


def test_a_size_never_gets_a_larger_one_although_that_is_free():
    pool = Pool()
    jobs = [pool.run("5gb") for _ in range(7)]
    assert {job.place.profile for job in jobs} == {"1g.5gb"}
    assert not pool.run("5gb")


def test_a_profile_gets_that_profile():
    assert position(Pool().run("3g.20gb")) == ("3g.20gb", 0)
    assert position(Pool().run("mig-1g.5gb+me")) == ("1g.5gb+me", 0)


def test_engines_that_a_gpu_has_once_are_given_once():
    pool = Pool()
    assert pool.run("1g.5gb+me") and not pool.run("1g.5gb+me")


def test_whoever_fits_starts_and_users_take_turns():
    pool = Pool()
    first = pool.run("40gb", uid=9)
    for word, uid in [("20gb", 1), ("20gb", 1), ("40gb", 2), ("20gb", 3)]:
        pool.request(word, uid)
    pool.jobs.remove(first)
    assert [job.uid for job in pool.serve()] == [1, 3]


def test_room_is_held_for_a_request_that_has_been_first_for_long():
    pool = Pool("2xa100-40gb")
    small = [pool.run("20gb") for _ in range(4)]
    assert not pool.run("40gb", uid=2)
    pool.jobs.remove(small[3])
    passing = pool.run("5gb", uid=3, now=4 * HOUR - 1)
    assert passing.gpu == pool.pool_gpus[1].uuid
    assert not pool.run("5gb", uid=3, now=4 * HOUR)
    pool.jobs.remove(small[1])  # the first GPU is the emptier now, so the second is open again
    assert [job.gpu for job in pool.serve(4 * HOUR)] == [pool.pool_gpus[1].uuid]
    pool.jobs.remove(small[0])
    assert [job.uid for job in pool.serve(4 * HOUR)] == [2]


def test_a_user_at_their_bound_waits_and_has_nothing_held():
    pool = Pool(pool_user_memory=20)
    own = pool.run("10gb")
    assert not pool.run("20gb")
    assert "20gb that one user may have" in pool.snapshot().why_not(pool.queue.entries[0])[0]
    assert position(pool.run("20gb", uid=2, now=9 * HOUR)) == ("3g.20gb", 4)
    pool.jobs.remove(own)
    assert [job.uid for job in pool.serve(9 * HOUR)] == [1]


def test_a_closed_gpu_and_an_obstacle_are_passed_over():
    pool = Pool("2xa100-40gb")
    first, second = (pool_gpu.uuid for pool_gpu in pool.pool_gpus)
    assert pool.snapshot(closed={first}).first_fit(entry("5gb"))[0][0].uuid == second
    assert pool.snapshot(obstacles=[Obstacle(first, 0b11, "", 0, 0)]).first_fit(entry("5gb"))[0][1].start == 2


def test_whoever_can_wait_no_longer_tries_once_what_others_have_found_in_the_way():
    pool = Pool()
    snapshot = pool.snapshot(obstacles=[Obstacle(pool.pool_gpus[0].uuid, -1, "it has failed", 10, 99, status=1)])
    assert not snapshot.first_fit(entry("5gb", deadline=30), now=20)
    assert snapshot.first_fit(entry("5gb", deadline=20), now=20)
    assert not snapshot.first_fit(entry("5gb", deadline=5), now=20)
    assert snapshot.why_not(entry("5gb")) == ("it has failed", 1)


@pytest.mark.parametrize("how", ["is_absent", "is_stopped"])
def test_whoever_misses_their_turn_is_not_told_that_the_room_is_held(how):
    why, status = Pool().snapshot().why_not(entry("5gb", **{how: True}))
    assert "missed its turn" in why
    assert status == 3


def held_gpus(pool, word):
    return list(pool.snapshot().to_hold(entry(word, uid=2)))


def test_room_is_held_where_the_jobs_end_first():
    pool = Pool("3xa100-40gb")
    first, second, third = (pool_gpu.uuid for pool_gpu in pool.pool_gpus)
    forgotten, filler = pool.run("20gb"), pool.run("20gb")
    late, soon = pool.run("40gb", limit=9 * HOUR), pool.run("40gb", limit=HOUR)
    pool.jobs.remove(filler)
    assert held_gpus(pool, "40gb") == [third]
    pool.terms.changed[soon.name] = Term(10 * HOUR, None)
    assert held_gpus(pool, "40gb") == [second]
    pool.jobs[pool.jobs.index(late)] = replace(late, stuck="it is in use")
    assert held_gpus(pool, "40gb") == [third]
    pool.terms.changed[forgotten.name] = Term(None, None, "cancelled")
    assert held_gpus(pool, "40gb") == [first]


def test_a_job_that_has_the_engines_counts_for_a_hold_wherever_it_lies():
    pool = Pool("2xa100-40gb")
    assert pool.run("1g.5gb+me") and pool.run("1g.5gb+me", limit=HOUR)
    assert held_gpus(pool, "1g.5gb+me") == [pool.pool_gpus[1].uuid]


def test_whole_gpus_are_given_all_or_none_and_count_toward_the_bound():
    pool = Pool(whole=(40, 40, 80), pool_user_memory=100)
    assert pool.snapshot().never(entry("gpu*3").request).exit_code == 3
    assert "whole GPUs here is 3" in str(pool.snapshot().never(entry("4xgpu").request))
    assert pool.run("gpu*2").whole == {"GPU-0000000a": 40, "GPU-0000000b": 40}
    assert not pool.run("40gb") and not pool.run("gpu*2", uid=2)
    assert pool.run("gpu-0000000C", uid=3).gb == 80


def test_a_larger_gpu_is_not_given_beyond_the_bound_when_the_small_one_is_taken():
    pool = Pool(whole=(40, 80), pool_user_memory=40)
    assert pool.run("gpu") and not pool.run("gpu", uid=2)
    assert "one user may have" in pool.snapshot().why_not(pool.queue.entries[0])[0]


def test_a_request_for_two_gpus_has_them_held_although_one_for_a_slice_is_ahead():
    pool = Pool(whole=(40, 40), pool_hold_after=HOUR)
    assert pool.run("40gb") and not pool.run("40gb", uid=2)
    one = pool.run("gpu")
    assert not pool.run("gpu*2", uid=3) and not pool.run("gpu", uid=4, now=HOUR)
    pool.jobs.remove(one)
    assert [job.uid for job in pool.serve(HOUR)] == [3]


def test_a_request_whose_start_has_failed_rests_and_holds_nobody_up():
    pool = Pool()
    pool.queue.entries.append(entry("5gb", rests_until=10))
    assert pool.run("5gb").uid == 1 and len(pool.queue.entries) == 1
    assert len(pool.serve(10)) == 1


def test_a_users_earlier_request_keeps_its_place():
    pool = Pool()
    pool.run("5gb", uid=9)
    assert not pool.run("40gb", uid=1) and not pool.run("40gb", uid=2)
    assert pool.run("5gb", uid=1)
    assert [waiter.uid for waiter in pool.queue.entries] == [1, 2]


def test_nothing_is_held_for_a_waiter_that_is_stopped():
    pool = Pool()
    assert pool.run("5gb") and not pool.run("40gb", uid=2) and not pool.run("5gb", uid=3, now=5 * HOUR)
    pool.queue.entries[0].is_stopped = True
    assert [job.uid for job in pool.serve(5 * HOUR)] == [3]


def test_another_model_gives_no_larger_size():
    pool = Pool("a100-40gb,h100-80gb")
    assert pool.run("7g.40gb") and not pool.run("5gb")
    assert position(pool.run("7g.79gb")) == ("7g.80gb", 0)


@pytest.mark.parametrize(
    ("word", "limit", "status", "words"),
    [
        ("41gb", 0, 3, "4g.20gb, 7g.40gb"),
        ("1g.24gb", 0, 3, "even when it is empty"),
        ("40gb", 0, 3, "MIGD_POOL_USER_MEMORY"),
        ("11gb", HOUR + 1, 2, "at most 1h"),
    ],
)
def test_what_can_never_be_met_is_known_at_once(word, limit, status, words):
    error = Pool(pool_user_memory=20, pool_max_time=HOUR).snapshot().never(entry(word, limit=limit).request)
    assert error.exit_code == status and words in str(error)


@pytest.mark.parametrize("seed", sampled(range(8)))
def test_no_placement_is_shared_and_a_big_request_never_starves(seed):
    chance, pool = random.Random(seed), Pool("2xh100-80gb", pool_hold_after=20)
    ends, has_started = {}, False
    for now in range(200):
        pool.jobs[:] = [job for job in pool.jobs if ends[id(job)] > now]
        if now == 30:
            pool.queue.entries.insert(0, entry("80gb", uid=99))
        while len(pool.queue.entries) < 6:
            pool.request(chance.choice(["10gb", "20gb", "1g.20gb"]), uid=chance.randrange(3))
        for job in pool.serve(now):
            ends[id(job)] = now + chance.randrange(1, 30)
            has_started |= job.uid == 99
        for pool_gpu in pool.pool_gpus:
            places = [job.place for job in pool.jobs if job.gpu == pool_gpu.uuid]
            cells = [cell for place in places for cell in range(place.start, place.start + place.size)]
            assert len(cells) == len(set(cells)) and sum(place.needs[0] for place in places) <= 7
        assert has_started or now < 30 + 20 + 30


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"2 0 0 5gb",
        b"1 0 0 ",
        b"1 -1 0 5gb",
        b"1 0 0 5gb\n",
        b"1 0 0 /bin/sh",
        b"1 0 0 \xff",
        b"1 0 0 gpu*0",
        b"1 0 0 GPU-../../etc/passwd",
        b"1 cancel ../1 0",
        b"1 extend 1 -5",
        b"1 signal 1 9",
        b"1 0 0 " + b"9" * 60,
    ],
)
def test_root_takes_nothing_but_a_size_an_id_and_times(data):
    assert wire.parse_request(data) is None
    assert wire.parse_order(data) is None
