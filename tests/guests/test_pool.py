"""A pool with real systemd, logins, device files and device filters. The GPUs stand in."""

import json
import re

import pytest

from tests.guests.pool_node import READABLE, a_pool_node
from tests.support.harness import config, entry
from tests.support.waiting import eventually

COMMON = {"/dev/nvidiactl", "/dev/other", "/dev/null"}


@pytest.fixture
def server(deb, tmp_path):
    with a_pool_node(deb, tmp_path) as guest:
        yield guest


def test_a_job_is_confined_to_its_slice_and_nobody_else_can_open_that(server):
    fixed = entry([0], {"1g.5gb": 1}) | {"pool": True}
    server.write("/etc/migd/config.yaml", config(lab=[fixed, fixed | {"devices": [1]}]))
    server.sh("migd switch lab")
    anns, bens = server.job("ann", "5gb"), server.job("ben", "5gb")
    own = server.files_of("ann")
    assert len(own) == 2 and server.sh(f"stat -c %F:%a {' '.join(own)} | uniq") == "character special file:400"
    assert set(anns.does(READABLE).split()) == COMMON | own | {"/dev/nvidia1"}  # GPU 0's minor
    assert not own & set(bens.does(READABLE).split())
    assert not own & set(server.login("ben", READABLE).stdout.split())
    assert server.sh("grep -rl 'DeviceFileModify: 0' /proc/driver/nvidia/capabilities | wc -l") == "4"
    assert "/user-1000.slice/migd-job-" in anns.does("cat /proc/self/cgroup")
    assert anns.does("migd run 5gb -- true 2>/dev/null; echo $?") == "2"

    server.sh("systemctl daemon-reload")
    assert set(anns.does(READABLE).split()) == COMMON | own | {"/dev/nvidia1"}
    anns.kill()
    server.comes_to(3)
    eventually(lambda: not server.files_of("ann"))
    server.job("ben", "5gb")
    assert own < server.files_of("ben")


def test_inside_a_job_the_other_gpus_are_out_of_reach_and_not_lost(server):
    server.write("/etc/migd/config.yaml", config(lab=[entry([0], {}) | {"pool": True}, entry([1], None)]))
    server.sh("migd switch lab")

    def records():
        seen, verdict = (json.loads(server.sh(f"cat /run/migd/{name}.json")) for name in ("gpus", "status"))
        return seen["gpus"], verdict["state"]

    before = records()
    for user in ("ann", "root"):
        job = server.job(user, "5gb")
        status = json.loads(job.does("migd status --json 2>/dev/null"))
        assert status["ok"]
        assert [gpu["lost"] for gpu in status["gpus"]] == [None, None]
        assert job.does("migd run gpu -- echo started 2>/dev/null; echo $?") == "2"
    assert "out of reach" in job.does("migd switch lab")
    assert records() == before


def test_the_command_keeps_what_it_had_and_does_not_start_unconfined(server):
    script = "cd /tmp; echo in | KEPT=yes migd run 5gb -- sh -c 'cat; echo $KEPT $PWD $MIGD_DEVICE; exit 7'"
    done = server.login("ann", script)
    assert done.returncode == 7 and done.stdout.startswith("in\nyes /tmp migd.local/job=")
    filtered = "systemd-run --wait --pipe -q -p User=ann -p DevicePolicy=closed migd run 5gb -- echo started"
    assert (server.run(filtered).returncode, server.run(filtered).stdout) == (2, "")
    # The administrator's own drop-in takes the filter away, as a kernel without BPF would.
    server.write("/etc/systemd/system/migd-job-.scope.d/open.conf", "[Scope]\nDeviceAllow=char-nvidia-caps rw\n")
    server.sh("systemctl daemon-reload")
    done = server.login("ann", "migd run 5gb -- echo started")
    assert (done.returncode, done.stdout) == (1, "") and "cannot be shown to hold" in done.stderr
    server.comes_to(0)


def test_a_slice_lasts_for_a_background_child_and_through_a_logout(server):
    script = "migd run 5gb -- sh -c 'touch /dev/shm/work; nohup sleep 3600 >/dev/null 2>&1 & echo $!'"
    child = server.login("ann", script).stdout.strip()
    server.job("ben", "10gb").kill()  # by the time that this one has gone, the first has been looked at
    server.comes_to(1)
    assert server.files_of("ann") and server.path("/dev/shm/work").exists()
    server.sh(f"kill {child}")
    server.comes_to(0)
    eventually(lambda: not server.path("/dev/shm/work").exists())  # so logind does remove such files here


def test_the_line_and_the_limits(server):
    server.select("all-pool", "MIGD_POOL_MAX_TIME=1d", "MIGD_POOL_USER_MEMORY=40gb")
    first = server.job("ann", "40gb")
    assert server.login("ann", "migd run 5gb -- true").returncode == 3
    assert server.login("ben", "migd run --time 2d 5gb -- true").returncode == 2
    waiter = server.request("ann", "--wait 20G")
    eventually(lambda: server.waiting() == [("ann", "20G")])
    assert server.login("ben", "migd run --time 1 5gb -- sleep 3600").returncode not in (0, 1, 2, 3)
    first.kill()
    waiter.started()
    assert "number 1 in the pool's line" in waiter.read("said") and server.waiting() == []


def test_a_placement_whose_files_another_user_still_has_open_is_passed_over(server):
    first = server.job("ann", "5gb")
    files = server.files_of("ann")
    keep = f"import os, time; os.open('{min(files)}', os.O_PATH); print(flush=True); time.sleep(3600)"
    server.write("/run/jobs/keep.py", keep)
    server.sh("systemd-run -q -p User=ann -p StandardOutput=file:/run/jobs/kept python3 /run/jobs/keep.py")
    eventually(lambda: server.ask("wc -l </run/jobs/kept") == "1")
    first.kill()
    server.comes_to(0)
    server.job("ben", "5gb")
    assert not files & server.files_of("ben")


def test_jobs_outlive_a_kill_an_upgrade_and_a_removal(server):
    job, ending = server.job("ann", "20gb"), server.job("ben", "5gb")
    server.sh("systemctl kill -s KILL migd-pool")
    ending.kill()
    server.comes_to(1)
    before = server.show("migd-pool", "MainPID")
    server.sh("dpkg -i /root/migd.deb")
    assert server.show("migd-pool", "MainPID") not in ("0", before)
    assert server.login("ben", "migd run 5gb -- true").returncode == 0
    server.comes_to(1)
    files = " ".join(server.files_of("ann"))
    server.sh("dpkg -r migd")
    assert not server.active("migd-pool.socket") and not server.active("migd-pool.service")
    assert job.lives() and server.sh(f"stat -c %U:%a {files} | uniq") == "root:444"
    assert not server.path("/run/cdi/migd-jobs.json").exists()


def test_when_the_pool_goes_its_socket_closes_and_waiters_leave(server):
    server.select("all-pool", "MIGD_POOL_USER_MEMORY=5gb")
    job, waiter = server.job("ann", "5gb"), server.request("ann", "--wait 5gb")
    eventually(server.waiting)
    assert "migd run" in server.sh("cat /run/motd.d/migd-pool")
    server.select("all-1g.5gb", "MIGD_POOL_USER_MEMORY=5gb")
    server.says("a pool job")
    job.kill()
    server.says("all-1g.5gb: in place", 90)
    eventually(lambda: "no longer has a pool" in waiter.read("said"))
    # A run queues these stops, and does not wait for them.
    eventually(lambda: not server.path("/run/migd-pool.socket").exists() and not server.active("migd-pool.service"))
    eventually(lambda: not server.path("/run/motd.d/migd-pool").exists())
    assert server.sh("find /dev/nvidia-caps -name 'nvidia-cap*' -type c -printf '%u\\n' | uniq") == "root"


def test_a_boot_opens_the_pool_by_itself(server):
    server.job("ann", "20gb")
    server.reboot()
    server.sh("migd status --wait 60")
    assert server.slices() == 0 and not server.active("migd-pool.service")
    assert server.login("ann", "migd run 40gb -- true").returncode == 0


def test_the_hardware_test_tries_what_a_pool_relies_on(server):
    def verdicts(modprobe):
        server.write("/usr/bin/nvidia-modprobe", f"#!/bin/sh\n{modprobe}\n", 0o755)
        said = server.run("cd /root; echo erase GPU 0 | migd selftest 0", 300).stderr.splitlines()
        print(*said, sep="\n")
        return [line.partition(":")[0] for line in said if re.search("device files|lease it|pool's job ends", line)]

    assert "part of a pool" in server.run("migd selftest 0").stderr
    server.sh("migd switch all-enabled")
    reset = "chmod 444 /dev/nvidia-caps/nvidia-cap$(sed -n 's/DeviceFileMinor: //p' $2)"
    assert verdicts(f"grep -q 'DeviceFileModify: 0' $2 || {reset}") == ["confirmed"] * 4
    assert "| confirmed | 1 devices were listed" in server.sh(
        "migd switch all-7g.40gb; migd selftest --read-only --report /root/r.md; cat /root/r.md"
    )
    server.write("/etc/systemd/system/scope.d/open.conf", "[Scope]\nDeviceAllow=char-nvidia-caps rw\n")
    server.sh("systemctl daemon-reload")
    assert verdicts(reset) == ["confirmed", "confirmed", "contradicted", "contradicted"]
    assert not server.files_of("nobody")


def test_only_the_end_of_its_unit_is_passed_on_to_a_job_and_only_once(server):
    job = server.job("ann", "5gb")
    server.sh("pkill -u ann -f 'migd run'")  # as to cancel waiters
    counter = "import signal, time\nsignal.signal(15, lambda *_: print('term', flush=True))\nprint(flush=True)"
    server.write("/run/jobs/count.py", f"{counter}\nsignal.pause()\ntime.sleep(3)")
    start = "systemd-run -q -p User=ben -p StandardOutput=append:/run/jobs/heard"
    server.sh(f"{start} -u main migd run 5gb -- python3 /run/jobs/count.py")
    server.sh(f"{start} -u child sh -c 'migd run 5gb -- python3 /run/jobs/count.py; true'")
    eventually(lambda: server.ask("wc -l </run/jobs/heard") == "2")
    server.sh("systemctl stop main child")
    server.comes_to(1)
    assert server.sh("cat /run/jobs/heard").split() == ["term", "term"] and job.lives()


def test_a_waiter_from_before_the_pool_gets_its_slice(server):
    server.sh("migd switch all-enabled")
    waiter = server.request("ann", "--wait 5gb")
    eventually(lambda: "waiting" in waiter.read("said"))
    server.sh("""fake-gpus set '{"faults": [{"on": "change", "skip": 0, "times": 1, "do": "slow", "seconds": 3}]}'""")
    layout = [entry([0], {}) | {"pool": True}, entry([1], {"7g.40gb": 1}) | {"names": {"chat": "7g.40gb"}}]
    server.write("/etc/migd/config.yaml", config(lab=layout))
    server.sh("migd switch lab")
    waiter.started()
    assert server.sh("stat -c %Lr /dev/nvidia-caps/migd-probe") == "65535"  # far from any capability of the driver's
