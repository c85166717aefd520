#!/usr/bin/python3
"""Gives a guest simulated GPUs where real ones would be, so that the installed migd needs no flag.

It stands in for libnvidia-ml.so.1 (through a .pth file), nvidia-smi, and the programs that use GPUs.
"""

import ctypes
import json
import os
import signal
import stat
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

ROOT = Path("/var/lib/fake-gpus")
IN_CONTAINER = Path("/etc/fake-gpus-in-container")  # while this exists, the library loads only by its full path
# While this exists, device files are real devices, which migd has to make. No test opens one of the GPUs' major.
DEVICES = Path("/etc/fake-gpus-devices")
TIMES = Path("/run/fake-gpus-times")
GPU_MAJOR, CAPS_MAJOR, OTHER_MAJOR = 195, 120, 121  # the last two are set aside for experiments, and have no driver


class Cuda:
    """Each call works if the control device and the two files of a slice can be read, as NVIDIA's guide has it."""

    def cuDevicePrimaryCtxRetain(self, *_):
        """Only root can tell the simulator of its job."""
        if os.geteuid() == 0:
            sys.path.insert(0, "/opt/fake")
            from migd.sim.node import Node

            add_job(Node(ROOT), os.environ["CUDA_VISIBLE_DEVICES"])
        return self.cuInit()

    def __getattr__(self, name):
        own = [path for path in Path("/dev/nvidia-caps").iterdir() if path.stat().st_mode & 0o777 == 0o400]
        return lambda *_: 0 if all(os.access(path, os.R_OK) for path in ["/dev/nvidiactl", *own]) else 100


class Timed:
    """Notes how long the simulated driver takes to load and to answer, so that a benchmark can set that aside."""

    def __init__(self, load):
        self._notes = os.open(TIMES, os.O_WRONLY | os.O_APPEND)
        self._library = self._timed(load)

    def __getattr__(self, name):
        return partial(self._timed, getattr(self._library, name))

    def _timed(self, function, *args):
        began = time.perf_counter()
        answer = function(*args)
        os.write(self._notes, f"{time.perf_counter() - began}\n".encode())
        return answer


def load_simulator():
    """That of the installed migd, so that an earlier release gets the forgiving driver on which it works."""
    from migd.sim.libnvml import Library
    from migd.sim.node import Node

    return Library(Node(ROOT, Path("/dev")) if DEVICES.exists() else Node(ROOT))


def replace_library():
    real = ctypes.CDLL

    def load(name, *args, **options):
        if name == "libcuda.so.1" and DEVICES.exists():
            return Cuda()
        if "libnvidia-ml.so." not in str(name):
            return real(name, *args, **options)
        if IN_CONTAINER.exists() and not os.path.exists(name):
            raise OSError(f"{name}: cannot open shared object file")
        return Timed(load_simulator) if TIMES.exists() else load_simulator()

    ctypes.CDLL = load


def make_devices(cards):
    kinds = f"{GPU_MAJOR} nvidia\n{GPU_MAJOR} nvidiactl\n{CAPS_MAJOR} nvidia-caps\n{OTHER_MAJOR} other\n"
    (ROOT / "devices").write_text(Path("/proc/devices").read_text().replace("\nBlock", f"{kinds}\nBlock"))
    subprocess.run(["mount", "--bind", ROOT / "devices", "/proc/devices"], check=True)
    Path("/sys/module/nvidia_uvm").mkdir(exist_ok=True)
    Path("/dev/nvidia-caps").mkdir()
    numbers = {f"nvidia{card['minor']}": (GPU_MAJOR, card["minor"]) for card in cards}
    numbers |= {f"nvidia-caps/nvidia-cap{minor}": (CAPS_MAJOR, minor) for minor in (1, 2)}
    for name, number in (numbers | {"nvidiactl": (GPU_MAJOR, 255), "other": (OTHER_MAJOR, 0)}).items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(*number))
        os.chmod(f"/dev/{name}", 0o666)


def boot(node):
    if node.file.exists():
        node.reboot()
    else:
        wanted = json.loads(Path("/etc/fake-gpus.json").read_text())
        node.create(wanted.pop("gpus"), needs_root=True, **wanted)
    for folder in (
        "sys/bus/pci/devices",
        "sys/module",
        "proc/driver",
        *(() if DEVICES.exists() else ["dev/nvidia-caps"]),
    ):
        Path("/", folder).mkdir(exist_ok=True)
        subprocess.run(["mount", "--bind", ROOT / folder, f"/{folder}"], check=True)
    if DEVICES.exists():
        make_devices(node.read()["cards"])
        return
    for card in node.read()["cards"]:
        Path(f"/dev/nvidia{card['minor']}").touch()


def attach(node, gpu=None, start=None):
    """Become a monitor of every GPU; or a job on one, or on its instance at a slice."""
    from migd.system import process

    with node.edit() as state:
        for card in state["cards"] if gpu is None else [state["cards"][int(gpu)]]:
            os.open(f"/dev/nvidia{card['minor']}", os.O_RDONLY)
        state["clients"].append(process.identity(os.getpid()))
        if gpu is not None:
            instance = next((each for each in card["instances"] if str(each["start"]) == start), None)
            ids = {"instance": instance and instance["id"], "compute": instance and 0}
            card["jobs"].append({"process": process.identity(os.getpid()), **ids})


def add_job(node, uuid):
    from migd.system import process

    with node.edit() as state:
        for card in state["cards"]:
            for instance in card["instances"]:
                for compute in (each for each in instance["computes"] if each["uuid"] == uuid):
                    ids = {"instance": instance["id"], "compute": compute["id"]}
                    card["jobs"].append({"process": process.identity(os.getpid()), **ids})


def hold(node, *what):
    attach(node, *what)
    subprocess.run(["systemd-notify", "--ready"], stderr=subprocess.DEVNULL)
    signal.pause()


def main(verb, *args):
    sys.path.insert(0, "/opt/fake")
    from migd.sim import rules
    from migd.sim.node import Node

    node = Node(ROOT)
    if verb == "-r":
        status, text = rules.reset_gpus(node, args[1].split(","))
        print(text)
        sys.exit(status)
    elif verb == "set":
        with node.edit() as state:
            state.update(json.loads(args[0]))
    elif verb == "driver":
        node.load_driver(args[0] == "load")
    elif verb == "count":
        print(sum(len(each["computes"]) for card in node.read()["cards"] for each in card["instances"]))
    else:
        {"boot": boot, "hold": hold}[verb](node, *args)


if __name__ == "__main__":
    main(*sys.argv[1:])
