#!/usr/bin/python3
"""Gives a guest simulated GPUs where real ones would be, so that the installed migd needs no flag.

It stands in for libnvidia-ml.so.1 (through a .pth file), nvidia-smi, and the programs that use GPUs.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path("/var/lib/fake-gpus")
IN_CONTAINER = Path("/etc/fake-gpus-in-container")  # while this exists, the library loads only by its full path


def replace_library():
    real = ctypes.CDLL

    def load(name, *args, **options):
        if "libnvidia-ml.so." not in str(name):
            return real(name, *args, **options)
        if IN_CONTAINER.exists() and not os.path.exists(name):
            raise OSError(f"{name}: cannot open shared object file")
        from migd.sim.libnvml import Library
        from migd.sim.node import Node

        return Library(Node(ROOT))

    ctypes.CDLL = load


def boot(node):
    if node.file.exists():
        node.reboot()
    else:
        wanted = json.loads(Path("/etc/fake-gpus.json").read_text())
        node.create(wanted.pop("gpus"), needs_root=True, **wanted)
    for folder in ("sys/bus/pci/devices", "sys/module", "proc/driver", "dev/nvidia-caps"):
        Path("/", folder).mkdir(exist_ok=True)
        subprocess.run(["mount", "--bind", ROOT / folder, f"/{folder}"], check=True)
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
    elif verb == "count":
        print(sum(len(each["computes"]) for card in node.read()["cards"] for each in card["instances"]))
    else:
        {"boot": boot, "hold": hold}[verb](node, *args)


if __name__ == "__main__":
    main(*sys.argv[1:])
