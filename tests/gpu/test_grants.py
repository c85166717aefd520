"""A slice's device files stay for as long as it does, since root too enters it through them."""

import pytest

from migd.gpu import grants
from migd.state import pool
from tests.support.waiting import eventually


@pytest.fixture
def server(node):
    bench = node()
    bench.ok("switch", "all-pool")
    yield bench
    bench.tidy()
    bench.set(faults=[])
    eventually(lambda: all(job.stuck for job in pool.jobs(bench.host)))


def start(bench):
    """A job, and the paths of its two files."""
    job = bench.start("run", "40gb", "--", "sh", "-c", "echo started; exec sleep 3600")
    eventually(lambda: job.text(1))
    return job, [bench.host.path(name) for name in pool.jobs(bench.host)[-1].grants]


def modes(files):
    return [path.exists() and path.stat().st_mode & 0o777 for path in files]


def test_the_files_are_the_users_and_go_after_the_slice(server):
    job, files = start(server)
    assert modes(files) == [0o400] * 2
    job.stop()
    eventually(lambda: not pool.jobs(server.host))
    assert server.layout() == [{}]
    assert modes(files) == [False] * 2


def test_root_can_still_read_a_gpu_on_which_a_slice_cannot_go(server):
    job, files = start(server)
    server.job(start=0)
    job.stop()
    eventually(lambda: pool.jobs(server.host)[0].stuck)
    assert modes(files) == [0o400] * 2
    assert server.status()["state"] == "in-place"


def test_files_that_were_removed_too_early_are_made_again_for_the_destroy(server):
    """As 0.3.0 leaves them, with a job that it could not release."""
    job, files = start(server)
    for path in files:
        path.unlink()
    job.stop()
    eventually(lambda: not pool.jobs(server.host))
    assert server.layout() == [{}]


def test_a_job_from_before_a_reload_of_the_driver_takes_no_file_from_a_new_slice(server):
    _, files = start(server)
    server.sim.load_driver()
    server.seed({0: "7g.40gb"})
    grants.forget_earlier_loads(server.host)
    assert modes(files) == [0o444] * 2


def test_when_migd_leaves_the_files_become_everybodys_even_if_they_are_missing(server):
    _, files = start(server)
    files[0].unlink()
    server.ok("pool", "--give-back")
    assert modes(files) == [0o444] * 2
    assert server.status()["gpus"][0]["unreadable"] is None


def test_no_job_starts_if_the_driver_would_give_its_files_back_to_everybody(server, monkeypatch):
    monkeypatch.setattr(grants, "_let_the_driver_modify", lambda *_: None)
    result = server.migd("run", "40gb", "--", "echo", "started")
    assert "does not read back as the user's alone" in result.said and result.out == ""
    assert server.layout() == [{}]
