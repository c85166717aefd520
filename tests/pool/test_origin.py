"""A job gets what its caller's unit had. tests/guests/test_pool.py has real systemd."""

import os
import signal
from types import SimpleNamespace

import pytest

from migd.core.errors import BadInput
from migd.pool import origin, scope
from migd.pool.origin import UNLIMITED
from migd.pool.scope import Caller
from migd.sim.host import SimulatedHost
from migd.system.bus import CallRefused
from migd.system.scopes import Property

SERVICE, LOGIN = "/system.slice/my-hub.service", "/user.slice/user-1000.slice/session-1.scope"
USERS_OWN = "/user.slice/user-1000.slice/user@1000.service/app.slice/train.service"
# As systemd 252 answers for a unit that sets nothing.
PLAIN = {
    "DevicePolicy": "auto",
    "DeviceAllow": [],
    "RestrictNetworkInterfaces": [False, []],
    "MemoryMax": UNLIMITED,
    "TasksMax": UNLIMITED,
    "AllowedCPUs": b"",
    "IPAddressDeny": [],
    "KillMode": "control-group",
    "SendSIGKILL": True,
    "FinalKillSignal": 9,
    "TimeoutStopUSec": 90_000_000,
}


class Manager:
    """In the place of `Scopes`. Every unit but a slice has the same settings."""

    def __init__(self, lacks=(), conflicts=("shutdown.target",), **settings):
        self._own, self._lacks, self._conflicts = settings, set(lacks), conflicts
        self.started, self.made, self.changed = {}, {}, {}

    def settings(self, unit):
        values = PLAIN | ({} if unit.endswith(".slice") else self._own)
        return {name: Property("", value) for name, value in values.items()}

    def get(self, unit, name):
        return ({"InvocationID": b"\xab", "Conflicts": self._conflicts, "ActiveState": "active"} | self._own)[name]

    def start(self, name, properties, with_units):
        if self._lacks & properties.keys():
            raise CallRefused("Cannot set property", "org.freedesktop.DBus.Error.PropertyReadOnly")
        self.started = {key: each.value for key, each in properties.items()}
        self.made = {unit: {key: each.value for key, each in its.items()} for unit, its in with_units.items()}

    def change(self, unit, properties):
        self.changed[unit] = {key: each.value for key, each in properties.items()}


@pytest.fixture
def host(tmp_path):
    host = SimulatedHost(tmp_path)
    for group in (SERVICE, LOGIN, USERS_OWN):
        host.path(f"/sys/fs/cgroup{group}").mkdir(parents=True)
    return host


@pytest.fixture
def move(host, monkeypatch):
    """Gives the job's cgroup."""
    monkeypatch.setattr(Caller, "require_unchanged", lambda *_: None)
    host.path("/proc/7").mkdir(parents=True)

    def move(manager, group):
        came_from = origin.read(host, manager, group, 7)
        job = SimpleNamespace(id="1", profile="gpu", indexes=[0], uid=1000, grants={}, device_files=[])
        job.scope = scope.group_for(came_from, "1")
        host.path("/proc/7/cgroup").write_text(f"0::{job.scope}\n")
        scope.move_in(host, manager, Caller(1000, 7, -1), came_from, job, [])
        return job.scope

    return move


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DevicePolicy", "closed"),
        ("DeviceAllow", [["/dev/null", "rw"]]),
        ("IPIngressFilterPath", ["/sys/fs/bpf/in"]),
        ("IPEgressFilterPath", ["/sys/fs/bpf/out"]),
        ("BPFProgram", [["bind4", "/sys/fs/bpf/bind"]]),
        ("SocketBindDeny", [[0, 0, 0, 0]]),
        ("RestrictNetworkInterfaces", [True, ["lo"]]),
        ("RestrictNetworkInterfaces", [False, ["eth0"]]),
        ("NFTSet", [[0, 1, "filter", "hub"]]),
    ],
)
def test_a_job_is_no_way_out_of_a_filter(host, name, value):
    with pytest.raises(BadInput, match=f"my-hub.service has .* {name}="):
        origin.read(host, Manager(**{name: value}), SERVICE, 7)


def test_a_forking_service_is_refused_only_while_systemd_looks_for_its_daemon(host):
    with pytest.raises(BadInput, match="has Type=forking"):
        origin.read(host, Manager(Type="forking", SubState="start"), SERVICE, 7)
    assert origin.read(host, Manager(Type="forking", SubState="running"), SERVICE, 7).tie
    assert origin.read(host, Manager(Type="forking", SubState="start", GuessMainPID=False), SERVICE, 7).tie
    assert origin.read(host, Manager(Type="oneshot", SubState="start"), SERVICE, 7).tie


def test_a_logins_job_lies_beside_it_and_outlives_one_process_that_runs_out_of_memory(move):
    manager = Manager()
    assert move(manager, LOGIN) == "/user.slice/user-1000.slice/migd-job-1.scope"
    assert manager.started["OOMPolicy"] == "continue"
    assert manager.started["TasksMax"] == UNLIMITED
    assert manager.started["Before"] == ["session-1.scope"]
    assert "KillSignal" not in manager.started and not manager.made


def test_an_old_systemd_is_asked_only_for_what_it_knows(move):
    manager = Manager(lacks=["PIDFDs", "OOMPolicy"])
    move(manager, LOGIN)
    assert manager.started["PIDs"] == [7]


def test_a_services_jobs_share_one_slice_that_has_its_limits(host, move):
    limits = {"MemoryMax": 2**30, "IPAddressDeny": [[2, b"\0\0\0\0", 0]]}
    first, second = Manager(**limits, TimeoutStopUSec=5), Manager(**limits)
    folder = os.path.dirname(move(first, SERVICE))
    name = os.path.basename(folder)
    assert folder == f"/system.slice/{name}" and name.count("-") == 1 and first.started["Slice"] == name
    assert first.made[name].items() >= (limits | {"StopWhenUnneeded": True}).items()
    assert first.started["TimeoutStopUSec"] == 5
    host.path(f"/sys/fs/cgroup{folder}").mkdir()
    assert os.path.dirname(move(second, SERVICE)) == folder
    assert not second.made and second.changed == {name: limits}
    assert os.path.dirname(move(Manager(**limits), "/system.slice/my_hub.service")) != folder


@pytest.mark.parametrize(
    ("group", "settings", "is_tied"),
    [
        (SERVICE, {}, True),
        (SERVICE, {"KillMode": "mixed"}, True),
        (SERVICE, {"KillMode": "process"}, False),
        (SERVICE, {"KillMode": "none"}, False),
        (SERVICE, {"SendSIGKILL": False}, False),
        (SERVICE, {"FinalKillSignal": signal.SIGQUIT}, False),
        (LOGIN, {}, False),
        (USERS_OWN, {"KillMode": "mixed"}, True),
        (USERS_OWN.replace("train.service", "terminal.scope"), {"KillMode": "mixed"}, False),
    ],
)
def test_a_job_is_tied_only_to_a_service_that_kills_all_its_processes(host, move, group, settings, is_tied):
    manager = Manager(**settings)
    tie = origin.read(host, manager, group, 7).tie
    assert (tie and tie.group) == (group if is_tied else None)
    move(manager, group)
    assert (manager.started.get("KillSignal") == signal.SIGKILL) == is_tied


def test_a_job_gets_its_scopes_sigterm_if_a_shutdown_does_not_stop_its_service(move):
    manager = Manager(conflicts=())
    move(manager, SERVICE)
    assert "KillSignal" not in manager.started


@pytest.mark.parametrize("how", ["stopped", "restarted", "restarted directly"])
def test_a_tie_lapses_with_that_life_of_the_service(host, how):
    tie, folder = origin.read(host, Manager(), SERVICE, 7).tie, host.path(f"/sys/fs/cgroup{SERVICE}")
    link = host.path("/run/systemd/units/invocation:my-hub.service")
    link.parent.mkdir(parents=True)
    assert not origin.has_lapsed(host, tie)
    link.symlink_to("ab")
    assert not origin.has_lapsed(host, tie)
    if how == "restarted directly":
        link.unlink()
        link.symlink_to("cd")
    else:
        folder.rename(folder.with_name("gone"))  # or a new one could get its inode, as no cgroup does
    if how == "restarted":
        folder.mkdir()
    assert origin.has_lapsed(host, tie)
