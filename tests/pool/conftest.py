import pytest

from migd.pool import connections, jobs, obstacles, service, timekeeper
from tests.support.pool_desk import Desk


@pytest.fixture
def desk(node, monkeypatch, request):
    """A pool on every GPU, with a service whose pauses are short."""
    for name, value in {"TICK": 0.05, "RELEASE_AGAIN": 0.1, "OUTAGE_REST": 0.1}.items():
        monkeypatch.setattr(service, name, value)
    monkeypatch.setattr(obstacles, "OBSTACLE_TIME", 0.2)
    monkeypatch.setattr(obstacles, "FIRST_REST", 0.2)
    monkeypatch.setattr(connections, "PLACES_PER_USER", 20)
    monkeypatch.setattr(timekeeper, "KILL_AFTER", 0.2)
    monkeypatch.setattr(jobs, "LOCK_TIMEOUT", 1)
    bench = node(getattr(request, "param", "a100-40gb"))
    bench.ok("switch", "all-pool")
    desk = Desk(bench)
    monkeypatch.setattr(connections, "Caller", desk.caller)
    desk.start()
    yield desk
    desk.kill()
    for connection in (desk.listener, *(asker.socket for asker in desk.askers)):
        connection.close()
