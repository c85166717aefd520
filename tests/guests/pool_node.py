"""A guest with a pool, two users who can log in, and device files that are real devices."""

import json
import shlex
import shutil
from contextlib import contextmanager
from itertools import count

from tests.guests.gpu_node import GpuNode, add_fake_gpus
from tests.support.waiting import eventually

# A job's command. It runs each script that a test leaves for it, inside the job.
OBEY = """#!/bin/sh
echo $$ >/run/jobs/$1.new; mv /run/jobs/$1.new /run/jobs/$1.pid
while sleep 0.05; do
    if [ -e /run/jobs/$1.order ]; then
        sh /run/jobs/$1.order >/run/jobs/$1.new 2>&1; rm /run/jobs/$1.order; mv /run/jobs/$1.new /run/jobs/$1.answer
    fi
done
"""
# access(2) asks the mode and the device filter, as an open does, and reaches no driver.
READABLE = "find /dev/nvidia* /dev/other /dev/null -type c -readable"


class Job:
    def __init__(self, guest, name):
        self.guest, self.name = guest, name

    def read(self, kind):
        path = self.guest.path(f"/run/jobs/{self.name}.{kind}")
        return path.read_text().strip() if path.exists() else ""

    def started(self):
        eventually(lambda: self.read("pid") or "error" in self.read("said"), 60)
        assert self.read("pid"), self.read("said")
        return self

    def lives(self):
        return self.guest.path(f"/proc/{self.read('pid')}").exists()

    def does(self, script):
        answer = self.guest.path(f"/run/jobs/{self.name}.answer")
        answer.unlink(missing_ok=True)
        self.guest.write("/run/jobs/order", script)
        self.guest.path("/run/jobs/order").rename(answer.with_suffix(".order"))
        eventually(answer.exists)
        return self.read("answer")

    def kill(self):
        self.guest.sh(f"kill -KILL {self.read('pid')}")


class PoolNode(GpuNode):
    may_make_devices = True

    def __init__(self, folder):
        super().__init__(folder, "logins")
        self.numbers = count()

    def set_up(self, deb, gpus):
        add_fake_gpus(self.path("/"), gpus, devices=True, quirks=["fresh-uuids"])
        self.write("/usr/bin/obey", OBEY, 0o755)
        self.write("/etc/systemd/logind.conf.d/at-once.conf", "[Login]\nUserStopDelaySec=0\n")
        self.boot()
        shutil.copy(deb, self.path("/root/migd.deb"))
        self.sh("useradd -m ann; useradd -m ben; mkdir -m 777 /run/jobs; dpkg -i /root/migd.deb")

    def request(self, user, request, wrap="exec {}"):
        name = f"{user}{next(self.numbers)}"
        script = f"{wrap.format(f'migd run {request} -- obey {name}')} 2>/run/jobs/{name}.said"
        self.sh(f"setsid -f runuser -l {user} -c {shlex.quote(script)} </dev/null >/dev/null 2>&1")
        return Job(self, name)

    def job(self, *request):
        return self.request(*request).started()

    def login(self, user, script):
        return self.run(f"runuser -l {user} -c {shlex.quote(script)}")

    def files_of(self, user):
        return set(self.sh(f"find /dev/nvidia-caps -user {user}").split())

    def waiting(self):
        seen = json.loads(self.login("ben", "migd status --json").stdout)
        return [(waiter["user"], waiter["wanted"]) for waiter in seen["waiting"]]

    def comes_to(self, slices):
        eventually(lambda: self.slices() == slices)


@contextmanager
def a_pool_node(deb, folder, prepare=lambda guest: None):
    guest = PoolNode(folder / "guest")
    try:
        guest.set_up(deb, "2xa100-40gb")
        assert not guest.path("/run/migd-pool.socket").exists()
        prepare(guest)
        guest.sh("migd switch all-pool")
        yield guest
        print(journal := guest.ask("journalctl -b -o short-monotonic | tail -n 200"))
        assert "Traceback" not in journal
    finally:
        guest.power_off()
        shutil.rmtree(guest.folder)
