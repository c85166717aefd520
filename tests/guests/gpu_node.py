"""A guest with simulated GPUs, and the means to install migd on it."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.guests.guest import Guest
from tests.support.waiting import eventually

REPOSITORY = Path(__file__).resolve().parents[2]

FAKE_UNIT = """[Unit]
DefaultDependencies=no
After=local-fs.target systemd-remount-fs.service
Before=sysinit.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/usr/bin/fake-gpus boot
"""
# The sandbox mounts a /proc of its own, and the simulator keeps its state in a file.
DROP_IN = (
    "[Service]\nReadWritePaths=/var/lib/fake-gpus\nBindReadOnlyPaths=/var/lib/fake-gpus/proc/driver:/proc/driver\n"
)
DEVICES_DROP_IN = """[Service]
ReadWritePaths=/var/lib/fake-gpus
BindPaths=/var/lib/fake-gpus/proc/driver:/proc/driver
BindReadOnlyPaths=/var/lib/fake-gpus/devices:/proc/devices
"""


def build(kind, folder, release=1):
    (REPOSITORY / "build").mkdir(exist_ok=True)
    with open(REPOSITORY / "build/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        environment = {**os.environ, "DIST": str(folder), "RELEASE": str(release)}
        command = ["sh", "packaging/build.sh", kind, sys.executable]
        subprocess.run(command, cwd=REPOSITORY, env=environment, check=True, stdout=subprocess.DEVNULL)
    return next(Path(folder).glob(f"*-{release}[._]*.{kind}"))


def add_fake_gpus(root, gpus, devices=False, **traits):
    """Lay the stand-ins out below a guest's root folder."""
    here = Path(__file__).with_name("fake_gpus.py").read_text()
    files = {
        "usr/bin/fake-gpus": here,
        "usr/bin/nvidia-smi": here,
        "usr/lib/python3/dist-packages/fake_gpus.py": here,
        "usr/lib/python3/dist-packages/fake_gpus.pth": "import fake_gpus; fake_gpus.replace_library()\n",
        "etc/fake-gpus.json": json.dumps({"gpus": gpus, **traits}),
        "etc/systemd/system/fake-gpus.service": FAKE_UNIT,
        "etc/systemd/system/sysinit.target.d/fake-gpus.conf": "[Unit]\nWants=fake-gpus.service\n",
        "etc/systemd/system/migd.service.d/fake-gpus.conf": DROP_IN,
    }
    if devices:
        files["etc/fake-gpus-devices"] = ""
        for unit in ("migd", "migd-pool"):
            files[f"etc/systemd/system/{unit}.service.d/fake-gpus.conf"] = DEVICES_DROP_IN
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755 if "/bin/" in name else 0o644)
    shutil.copytree(REPOSITORY / "migd", root / "opt/fake/migd", dirs_exist_ok=True)


class GpuNode(Guest):
    def unit(self, name, service, unit="", enable=True):
        """Add a stand-in unit. It counts its starts in /run/starts, each with the slices that it saw."""
        record = f"ExecStartPre=/bin/sh -c 'echo {name} $(fake-gpus count) >>/run/starts'"
        text = f"[Unit]\n{unit}\n[Service]\n{record}\n{service}\n[Install]\nWantedBy=multi-user.target\n"
        self.write(f"/etc/systemd/system/{name}.service", text)
        self.sh(f"systemctl daemon-reload; {f'systemctl enable --now {name}' if enable else ''}")

    def idler(self, name, unit="", service="", **how):
        self.unit(name, f"ExecStart=/bin/sleep infinity\n{service}", unit, **how)

    def holder(self, name, what="", unit="", service="", **how):
        self.unit(
            name, f"Type=notify\nNotifyAccess=all\nExecStart=/usr/bin/fake-gpus hold {what}\n{service}", unit, **how
        )

    def starts(self, name):
        """The number of slices at each start of a unit in this boot."""
        lines = self.ask("cat /run/starts").split("\n")
        return [int(line.split()[1]) for line in lines if line.startswith(f"{name} ")]

    def select(self, label, *more):
        self.write("/etc/migd.conf", "\n".join([f"MIGD_SELECTED_CONFIG={label}", *more, ""]))

    def settle(self, label, *more):
        self.select(label, *more)
        self.says(f"{label}: in place")
        self.sh("migd status --wait 30")

    def show(self, unit, name):
        return self.ask(f"systemctl show --value -p {name} {unit}")

    def active(self, *units):
        return all(self.show(unit, "ActiveState") == "active" for unit in units)

    def says(self, text, seconds=30):
        eventually(lambda: text in self.show("migd", "StatusText"), seconds)

    def slices(self):
        return int(self.sh("fake-gpus count"))

    def sim(self):
        return json.loads(self.path("/var/lib/fake-gpus/node.json").read_text())

    def set_cards(self, cards):
        self.write("/var/lib/fake-gpus/node.json", json.dumps(self.sim() | {"cards": cards}))

    def fault(self, do, on="change", skip=0, times=1):
        fault = {"on": on, "skip": skip, "times": times, "do": do}
        self.sh(f"fake-gpus set '{json.dumps({'faults': [fault]})}'")

    def struck(self):
        return not self.sim()["faults"][0]["times"]

    def log(self):
        return self.journal("-u migd")
