"""Jobs of services, whole GPUs, and steering, with real systemd. Each test takes a guest, so each tries much."""

import json
import re
import shutil

import pytest

from tests.guests.pool_node import READABLE, Job, a_pool_node
from tests.guests.releases import Releases
from tests.support.harness import config, entry
from tests.support.waiting import eventually

# It notes each signal that it gets, and never ends by itself. `hear NAME worker` has a child that does the same.
HEAR = """#!/usr/bin/python3 -IS
import os, signal, sys
name = sys.argv[1] + ("-worker" if sys.argv[2:] and not os.fork() else "")
heard = os.open(f"/var/tmp/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
os.write(heard, f"{os.getpid()}\\n".encode())
while True:
    os.write(heard, f"{signal.Signals(signal.sigwait(numbers)).name}\\n".encode())
"""
CONNECT = "python3 -IS -c \"import socket; socket.socket(2, 2).sendto(b'', ('{}', 9))\" 2>/dev/null; echo $?"


@pytest.fixture
def server(deb, tmp_path):
    with a_pool_node(deb, tmp_path) as guest:
        guest.write("/usr/bin/hear", HEAR, 0o755)
        yield guest


def heard(server, name):
    """Its pid, and then the signals."""
    path = server.path(f"/var/tmp/{name}")
    return path.read_text().split() if path.exists() else []


def lives(server, name):
    return server.ask(f"ps -o state= -p {heard(server, name)[0]}") not in ("", "Z")


def start_services(server, **settings):
    for name, more in settings.items():
        start = f"ExecStart=/usr/bin/migd run --wait 5gb -- hear {name} worker"
        server.write(f"/etc/systemd/system/{name}.service", f"[Service]\nUser=ben\nTimeoutStopSec=3\n{start}\n{more}\n")
        server.sh(f"rm -f /var/tmp/{name}*")
    server.sh(f"systemctl daemon-reload; systemctl start {' '.join(settings)}")
    eventually(lambda: all(heard(server, name) and heard(server, f"{name}-worker") for name in settings), 60)


def jobs(server, flags=""):
    return json.loads(server.login("ben", f"migd jobs --json {flags}").stdout)["jobs"]


def test_a_services_jobs_go_with_it_by_its_kill_mode_and_at_a_reboot(server):
    modes = {"all": "KillSignal=SIGINT", "mixed": "KillMode=mixed", "process": "KillMode=process"}
    start_services(server, **modes)
    server.sh("kill -KILL $(cat /sys/fs/cgroup/system.slice/process.service/cgroup.procs)")  # the keeper
    server.sh("systemctl stop all mixed process")
    server.comes_to(1)
    assert [heard(server, f"{name}-worker")[1:] for name in modes] == [["SIGINT"], [], []]
    assert [lives(server, f"{name}-worker") for name in modes] == [False, False, True]
    assert re.search(r"journalctl -u migd-job-\w+\.scope", server.journal("-u mixed"))

    server.sh("loginctl enable-linger ann")
    server.login(
        "ann", "systemd-run --user -u own -p KillMode=mixed -p TimeoutStopSec=1 migd run 5gb -- hear own worker"
    )
    eventually(lambda: heard(server, "own-worker"), 60)
    server.login("ann", "systemctl --user stop own")
    server.comes_to(1)

    start_services(server, all="", mixed=modes["mixed"])
    saver = (
        "trap 'trap - TERM; sleep 2; echo saved >/var/tmp/login; exit' TERM; echo up >/var/tmp/login; sleep 999 & wait"
    )
    server.write("/run/jobs/saver", saver)
    server.sh("setsid -f runuser -l ann -c 'migd run 5gb -- sh /run/jobs/saver' </dev/null >/dev/null 2>&1")
    eventually(lambda: heard(server, "login"), 60)
    server.sh(f"kill -KILL {heard(server, 'process-worker')[0]}")
    server.comes_to(3)
    server.reboot()
    names = ("all", "all-worker", "mixed", "mixed-worker")
    assert [heard(server, name)[1:] for name in names] == [["SIGTERM"], ["SIGTERM"], ["SIGTERM"], []]
    assert heard(server, "login") == ["saved"]
    whys = [job["why"] for job in jobs(server, "--since 1h")]
    assert whys[:4] == [*["service stopped"] * 3, "finished"] and whys[4:].count("reboot") >= 2


def test_a_services_jobs_share_its_limits_and_its_filter_of_addresses(server):
    limits = "-p MemoryMax=1G -p CPUQuota=150% -p TasksMax=77 -p IPAddressDeny=any -p IPAddressAllow=127.0.0.2"
    server.write(
        "/run/jobs/hub",
        "migd run 5gb -- obey one & while ! test -e /run/jobs/go; do sleep 0.1; done; migd run 5gb -- obey two",
    )
    server.sh(f"systemd-run -q -u my-hub --uid ann {limits} sh /run/jobs/hub")
    one, two = Job(server, "one").started(), Job(server, "two")
    group = one.does("sed -n 's,^0::,,p' /proc/self/cgroup")
    _, _, slice_, scope = group.split("/")
    shown = [server.show(slice_, name) for name in ("MemoryMax", "CPUQuotaPerSecUSec", "TasksMax")]
    assert shown == [str(2**30), "1.500000s", "77"] and server.show(scope, "OOMPolicy") == "continue"
    assert [one.does(CONNECT.format(address)) for address in ("127.0.0.1", "127.0.0.2")] == ["1", "0"]

    server.sh("systemctl set-property --runtime my-hub MemoryMax=2G IPAddressAllow=; touch /run/jobs/go")
    assert f"/{slice_}/" in two.started().does("cat /proc/self/cgroup")
    assert (server.show(slice_, "MemoryMax"), server.show(slice_, "IPAddressAllow")) == (str(2**31), "")

    server.job("ben", "40gb")
    refused = server.run("systemd-run -q --wait --pipe -p SocketBindDeny=any migd run --wait 40gb -- true")
    assert refused.returncode == 2 and "SocketBindDeny=" in refused.stderr
    server.sh("systemctl stop my-hub")
    eventually(lambda: slice_ not in server.sh("systemctl list-units --all --type=slice"))


def test_whole_gpus_steering_an_outage_and_a_pool_that_goes_before_its_job(server):
    server.write("/etc/migd/config.yaml", config(lab=[entry([0], {}) | {"pool": True}, entry([1], None)]))
    server.sh("migd switch lab")
    uuid, address = server.sim()["cards"][1]["uuid"], server.sim()["cards"][0]["address"]
    said = server.login("ann", "script -qec 'migd run --time 1h30m gpu -- true' /dev/null; migd run gpu -- echo again")
    assert "has all of GPU 1, with a time limit of 1h30m" in said.stdout and "again" in said.stdout
    whole = server.job("ann", "--time 1h gpu")
    assert whole.does("echo $CUDA_VISIBLE_DEVICES") == uuid
    assert [name for name in whole.does(READABLE).split() if re.search(r"nvidia[0-9-]", name)] == ["/dev/nvidia0"]
    assert server.run(f"flock -n /run/migd/leases/{uuid} true").returncode == 1

    sliced, waiter = server.job("ann", "40gb"), server.request("ben", "--wait 40gb")
    eventually(server.waiting)
    first, _, waiting = (job["id"] for job in jobs(server))
    orders = [("ben", f"cancel {first}"), ("ben", f"extend {first} 1h"), ("ann", f"cancel {waiting}")]
    assert [server.login(user, f"migd {order}").returncode for user, order in orders] == [2, 2, 2]
    assert server.login("ann", f"migd extend {first} 1h").returncode == 0

    server.sh("mv /run/dbus/system_bus_socket /run/dbus/away")
    sliced.kill()
    eventually(lambda: "bus cannot be reached" in waiter.read("said"), 60)
    server.sh("mv /run/dbus/away /run/dbus/system_bus_socket")
    waiter.started()

    server.settle("lab", f"MIGD_IGNORE_GPUS={address}")
    server.sh("migd switch lab")
    waiter.kill()
    server.comes_to(0)
    assert server.login("ann", f"migd cancel {first}").returncode == 0
    eventually(lambda: not whole.lives() and not server.path("/run/migd-pool.socket").exists())
    assert jobs(server, "--since 1h")[-1]["why"] == "cancelled"


def test_a_job_and_a_waiter_of_release_0_3_0_outlive_the_upgrade(deb, tmp_path, tmp_path_factory):
    def with_its_simulator(guest):
        """That of 0.3.0 does not look at the real device files, and shows no access files."""
        stand_in = guest.path("/usr/lib/python3/dist-packages/fake_gpus.py")
        stand_in.write_text(stand_in.read_text().replace('Node(ROOT, Path("/dev"))', "Node(ROOT)"))
        for folder in ("gpu0/mig/gi1", "gpu0/mig/gi1/ci0", "gpu1/mig/gi1", "gpu1/mig/gi1/ci0"):
            guest.write(f"/proc/driver/nvidia/capabilities/{folder}/access", "DeviceFileModify: 1\n")

    with a_pool_node(Releases(tmp_path_factory).package("deb", "0.3.0"), tmp_path, with_its_simulator) as server:
        old, _ = server.job("ann", "--time 1h 40gb"), server.job("ben", "40gb")
        waiter = server.request("ben", "--wait 40gb")
        eventually(server.waiting)
        shutil.copy(deb, server.path("/root/new.deb"))
        server.sh("dpkg -i /root/new.deb; migd status --wait 60")
        eventually(lambda: [job["state"] for job in jobs(server)] == ["running", "running", "waiting"])
        assert "migd run" in server.sh("cat /run/motd.d/migd-pool")
        id_ = jobs(server)[0]["id"]
        assert old.lives() and "earlier release" in server.login("ann", f"migd extend {id_} 1h").stderr
        assert server.login("ann", f"migd cancel {id_}").returncode == 0
        waiter.started()
        assert not old.lives()
