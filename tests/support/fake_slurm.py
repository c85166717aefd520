"""A stand-in for Slurm 24.11 on a simulated node. It lives in a file, since each run of migd is a process of its own.

slurm_contract.py has its answers, and tests/guests asserts the same of the real one. The exception is
AutoDetect=nvml, since Slurm's plugin cannot load the simulator. That follows src/plugins/gpu/nvml/gpu_nvml.c at the
tags slurm-22-05-8-1 and slurm-24-11-5-1.
"""

import fcntl
import json
import os
import re
import shutil
import signal
import time
from collections import Counter
from contextlib import contextmanager

from migd.core.errors import ProgramFailed
from migd.sim import rules
from tests.support.fake_systemd import Manager, cgroup_of

TOO_LOW = "gres/gpu count reported lower than configured (2 < 7)"
HOST = "box.example.org"


def counted(value):
    return Counter({kind: int(count) for kind, count in re.findall(r"gpu:([^:,]+):(\d+)", value)})


class FakeSlurm:
    """`drop_in` is what a dynamic slurmd takes from gres.env: "example", "gres" or "nothing".

    The node of slurmd.service is `name`, its NodeHostname is `hostname`, and `options` stand in the place of `-N name`.
    """

    def __init__(self, bench, monkeypatch, drop_in=None, name="n1", hostname="box", options=None, version="24.11.5"):
        self.bench, self.drop_in, self._file = bench, drop_in, bench.host.path("/slurm.json")
        self.name, self.hostname, self.options, self.version = name, hostname, options, version
        system = os.uname()
        monkeypatch.setattr(os, "uname", lambda: os.uname_result((system[0], HOST, *system[2:])))
        state = {"nodes": {}, "conf": {}, "slurmd": {}, "jobs": {}, "log": [], "loads": 0, "pid": 5_000_000}
        self._file.write_text(json.dumps(state | {"away": False, "reserved": False, "read_only": False, "die_at": 0}))
        start = Manager._start

        def start_unit(manager, units, name, *how, **more):
            start(manager, units, name, *how, **more)
            if self._detects() and self.version < "24.11" and {} in bench.layout():
                units["units"][name]["state"] = "failed"
            else:
                units["units"][name]["pids"] = [self._start_slurmd(name)]

        monkeypatch.setattr(Manager, "_start", start_unit)
        monkeypatch.setattr(bench.host, "ask", self._ask)
        bench.write("/etc/slurm/slurm.conf", "")

    @contextmanager
    def edit(self):
        with open(self._file, "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            state = json.load(file)
            try:
                yield state
            finally:
                os.pwrite(file.fileno(), json.dumps(state).ljust(20_000).encode(), 0)

    def set(self, **fields):
        self.bench.forks = self.bench.forks or "die_at" in fields
        with self.edit() as state:
            state.update(fields)

    def update(self, name=None, **fields):
        with self.edit() as state:
            state["nodes"][name or self.name].update(fields)

    def node(self, name=None):
        with self.edit() as state:
            return state["nodes"].get(name or self.name)

    def reason(self, name=None):
        """Why the node is drained, or None if it is not."""
        return self.node(name)["reason"] if self.node(name)["drained"] else None

    def offers(self, value):
        node = self.node()
        return bool(node) and (node["gres"], node["drained"], node["rejected"]) == (value, False, False)

    def drain(self, reason, name=None):
        self.update(name, drained=True, reason=reason)

    def log(self):
        """What has happened since this was last asked."""
        with self.edit() as state:
            happened, state["log"] = state["log"], []
        return happened

    def configure(self, value, name=None, on_the_node=True):
        """Edit slurm.conf and restart the controller, which has each slurmd register."""
        name = name or self.name
        if on_the_node and name == self.name:
            self.bench.write("/etc/slurm/slurm.conf", f"NodeName={name} Gres={value}\n")
        with self.edit() as state:
            state["conf"][name] = value
            state["loads"] += 1
            state["nodes"].setdefault(name, self._new_node(value))
            if name in state["slurmd"]:
                self._register(state, name)

    def start(self, name=None):
        unit = f"slurmd@{name}.service" if name else "slurmd.service"
        self.bench.unit(
            unit, state="inactive", KillMode="process", ExecStart=" ".join(self._command(name or self.name))
        )
        self.bench.host.systemd.call("", "", "", "StartUnit", "", unit)

    def stop(self):
        self.bench.host.systemd.call("", "", "", "StopUnit", "", "slurmd.service")

    def _command(self, name):
        naming = self.options if name == self.name and self.options is not None else ["-N", name]
        return ["slurmd", *naming, *(["-Z"] if self.drop_in else [])]

    def _detects(self):
        return "AutoDetect=nvml" in self.bench.lines("/etc/slurm/gres.conf")

    def _detected(self):
        """The type of each device of an A100."""
        for card in self.bench.sim.read()["cards"]:
            if not card["mode"]:
                yield "nvidia_a100-sxm4-40gb"
            for instance in card["instances"]:
                profile = rules.profile_of(card, instance["profile"])
                rounded = f"{profile.slices}g.{round(profile.memory_mib / 1024)}gb"
                yield f"nvidia_a100_{rounded if self.version < '23.02.6' else profile.name}"

    def _start_slurmd(self, unit):
        name = unit.removesuffix(".service").partition("@")[2] or self.name
        variables = "\n".join(self.bench.lines("/var/lib/migd/gres.env"))
        lines = "\n".join(self.bench.lines("/var/lib/migd/gres.conf"))
        with self.edit() as state:
            state["pid"] += 1
            conf = state["conf"].get(name)
            if self.drop_in:
                conf = "gpu:other:1" if self.drop_in == "nothing" else re.search(r"MIGD_GRES=(.*)", variables)[1]
            if (note := self.bench.host.path("/run/migd/slurm-node")).exists() and self.drop_in == "example":
                note.write_text(self._show(name, state["nodes"][name]) if name in state["nodes"] else "")
            # slurmd reports the devices that it has found, up to the counts that it was given.
            reports = Counter(self._detected() if self._detects() else re.findall(r"Type=(\S+)", lines)) & counted(conf)
            state["slurmd"][name] = {"reports": reports, "started": int(time.time())}
            state["log"].append(f"start {name}")
            if name not in state["nodes"]:
                reason = re.search(r'State=DRAIN Reason=(.*)"', variables) if self.drop_in == "example" else None
                state["nodes"][name] = self._new_node(conf) | ({"drained": True, "reason": reason[1]} if reason else {})
                state["conf"][name] = conf
                state["log"].append("registered drained" if reason else "registered in service")
            self._register(state, name)
            self._show_process(state["pid"], unit, self._command(name))
            return state["pid"]

    def _show_process(self, pid, unit, arguments):
        ticks = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK")) - 1
        texts = {"comm": "slurmd", "status": "Uid:\t0", "stat": f"{pid} (slurmd){' 0' * 19} {ticks}"}
        texts |= {"cmdline": "\0".join(arguments), "cgroup": f"0::{cgroup_of(unit)}"}
        for name, text in texts.items():
            self.bench.write(f"/draft/{name}", text)
        self.bench.host.path("/draft/exe").symlink_to("/usr/sbin/slurmd")
        self.bench.host.path("/draft/root").symlink_to(self.bench.host.root)
        if self._detects() and self.version >= "23.02":  # it keeps NVML open
            folder = self.bench.host.path("/draft/fd")
            folder.mkdir()
            (folder / "3").symlink_to(self.bench.host.path("/dev/nvidia0"))
        shutil.move(self.bench.host.path("/draft"), self.bench.host.path(f"/proc/{pid}"))

    def _new_node(self, value):
        flags = {"drained": False, "rejected": False, "reboot": False}
        return {"gres": value, "reason": "", "started": 0, "base": "IDLE", **flags}

    def _register(self, state, name):
        node, slurmd, wanted = state["nodes"][name], state["slurmd"][name], state["conf"][name]
        node.update(started=slurmd["started"], gres=wanted, rejected=bool(counted(wanted) - Counter(slurmd["reports"])))
        if node["rejected"]:
            reported = ",".join(f"gpu:{kind}:{count}" for kind, count in slurmd["reports"].items())
            node.update(drained=True, reason=TOO_LOW, gres=reported)

    def _show(self, name, node, jobs=()):
        flags = {"DRAIN": node["drained"], "INVALID_REG": node["rejected"], "DYNAMIC_NORM": self.drop_in}
        flags["REBOOT_REQUESTED"] = node["reboot"]
        shown = "+".join([node["base"], *(flag for flag, on in flags.items() if on)])
        rows = [f"NodeName={name} Arch=x86_64", f"Gres={node['gres']}", f"NodeHostName={self.hostname}"]
        rows += [f"GresUsed=gpu:{len(jobs)}", f"State={shown}", f"SlurmdStartTime={node['started']}"]
        return "\n   ".join([*rows, f"Reason={node['reason']} [root@1]" if node["reason"] else ""])

    def _ask(self, argv, timeout, environment=None):
        """`die_at` kills the caller right after the controller has dealt with so many requests."""
        if argv[0] == "getent":
            return f"192.0.2.1 {HOST} box.cluster\n" if argv[1] == "hosts" else ""
        if argv[1] == "--version":
            return f"slurm-wlm {self.version}\n"
        if list(argv[1:3]) == ["show", "aliases"]:
            return self._aliases(*argv[3:])
        with self.edit() as state:
            if state["away"]:
                state["log"].append("unanswered")
                raise ProgramFailed("scontrol", "Unable to contact slurm controller")
            answer = self._answer(state, [word for word in argv if word not in ("-a", "-d")])
            state["die_at"] -= 1
        if state["die_at"] == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return answer

    def _aliases(self, hostname=None):
        """Only with no argument does it look past the short name, and then it takes the node's name for a host's."""
        if "-F" in (self.options or ()):
            return ""
        found = self.hostname == (hostname or "box")
        if not hostname and self.hostname in (HOST, "localhost"):
            found = self.name == self.hostname
        return f"{self.name}\n" if found else ""

    def _answer(self, state, argv):
        given = dict(word.split("=", 1) for word in argv if "=" in word)
        name = given.get("NodeName") or argv[-1]
        if argv[0] == "squeue":
            return self._jobs(state, given)
        if argv[1:] == ["show", "config"]:
            return f"Configuration data as of {time.time()}\nBOOT_TIME               = {state['loads']}\n"
        if argv[1:] == ["--oneliner", "show", "node"]:
            return "".join(" ".join(self._show(*item).split()) + "\n" for item in state["nodes"].items())
        if not (node := state["nodes"].get(name)):
            raise ProgramFailed("scontrol", f"Node {name} not found")
        if argv[1] == "show":
            jobs = [job for nodes, jobs in state["jobs"].items() if name in nodes.split(",") for job in jobs]
            return self._show(name, node, jobs)
        if state["read_only"]:
            raise ProgramFailed("scontrol", "Invalid user id")
        if argv[1] == "delete":
            if state["reserved"] or state["jobs"].get(name):
                raise ProgramFailed("scontrol", "Requested nodes are busy")
            del state["nodes"][name]
            state["log"].append("delete")
        elif argv[1] == "reboot":
            node.update(
                reboot=True, drained=node["drained"] or "ASAP" in argv, reason=node["reason"] or "reboot requested"
            )
        else:
            self._update(node, given)
            if given.get("State") in ("RESUME", "UNDRAIN"):
                state["log"].append(f"resume {name}")
        return ""

    def _jobs(self, state, given):
        assert given.keys() == {"--Format"}, "no other option of squeue is stood in for"
        return "".join(f"{job}|ann|{nodes}|N/A|gres/gpu:1|\n" for nodes, jobs in state["jobs"].items() for job in jobs)

    def _update(self, node, given):
        wanted, out_of_service = given.get("State"), node["drained"] or node["base"] == "DOWN"
        refused = node["rejected"] or (wanted == "RESUME" and not out_of_service and not node["reboot"])
        if wanted in ("RESUME", "UNDRAIN") and refused:
            raise ProgramFailed("scontrol", "Invalid node state specified")
        changes = {
            None: {},
            "DRAIN": {"drained": True},
            "DOWN": {"base": "DOWN"},
            "UNDRAIN": {"drained": False},
            "RESUME": {"drained": False, "reboot": False, "base": "IDLE"},
        }
        node.update(changes[wanted])
        if "Reason" in given:
            node.update(reason=given["Reason"].removeprefix('"').removesuffix('"'))
