"""A stand-in for Slurm 24.11 on a simulated node. tests/system shows that the real one behaves like this.

It lives in a file, since each run of migd is a process of its own.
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
from migd.sim.systemd import Manager, cgroup_of

TOO_LOW = "gres/gpu count reported lower than configured (2 < 7)"


def counted(value):
    return Counter({kind: int(count) for kind, count in re.findall(r"gpu:([^:,]+):(\d+)", value)})


class FakeSlurm:
    """Its node is n1. `drop_in` is what a dynamic slurmd takes from gres.env: "example", "gres" or "nothing"."""

    def __init__(self, bench, monkeypatch, drop_in=None):
        self.bench, self.drop_in, self._file = bench, drop_in, bench.host.path("/slurm.json")
        state = {"nodes": {}, "conf": {}, "slurmd": {}, "jobs": {}, "log": [], "loads": 0, "pid": 5_000_000}
        self._file.write_text(json.dumps(state | {"away": False, "reserved": False, "read_only": False, "die_at": 0}))
        start = Manager._start

        def start_unit(manager, units, name, *how, **more):
            start(manager, units, name, *how, **more)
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
        with self.edit() as state:
            state.update(fields)

    def update(self, name="n1", **fields):
        with self.edit() as state:
            state["nodes"][name].update(fields)

    def node(self, name="n1"):
        with self.edit() as state:
            return state["nodes"].get(name)

    def reason(self, name="n1"):
        """Why the node is drained, or None if it is not."""
        return self.node(name)["reason"] if self.node(name)["drained"] else None

    def offers(self, value):
        node = self.node()
        return bool(node) and (node["gres"], node["drained"], node["rejected"]) == (value, False, False)

    def drain(self, reason, name="n1"):
        self.update(name, drained=True, reason=reason)

    def log(self):
        """What has happened since this was last asked."""
        with self.edit() as state:
            happened, state["log"] = state["log"], []
        return happened

    def configure(self, value, name="n1", on_the_node=True):
        """Edit slurm.conf and restart the controller, which has each slurmd register."""
        if on_the_node and name == "n1":
            self.bench.write("/etc/slurm/slurm.conf", f"NodeName=n1 Gres={value}\n")
        with self.edit() as state:
            state["conf"][name] = value
            state["loads"] += 1
            state["nodes"].setdefault(name, self._new_node(value))
            if name in state["slurmd"]:
                self._register(state, name)

    def start(self, name="n1"):
        unit = "slurmd.service" if name == "n1" else f"slurmd@{name}.service"
        self.bench.unit(unit, state="inactive", KillMode="process", ExecStart=f"slurmd -N {name}")
        self.bench.host.systemd.call("", "", "", "StartUnit", "", unit)

    def stop(self):
        self.bench.host.systemd.call("", "", "", "StopUnit", "", "slurmd.service")

    def _start_slurmd(self, unit):
        name = unit.removesuffix(".service").partition("@")[2] or "n1"
        variables = "\n".join(self.bench.lines("/var/lib/migd/gres.env"))
        lines = "\n".join(self.bench.lines("/var/lib/migd/gres.conf"))
        with self.edit() as state:
            state["pid"] += 1
            conf = state["conf"].get(name)
            if self.drop_in:
                conf = "gpu:other:1" if self.drop_in == "nothing" else re.search(r"MIGD_GRES=(.*)", variables)[1]
            if (note := self.bench.host.path("/run/migd/slurm-node")).exists() and self.drop_in == "example":
                note.write_text(self._show(state["nodes"][name]) if name in state["nodes"] else "")
            # slurmd reports the devices of the lines that it has read, up to the counts that it was given.
            reports = Counter(re.findall(r"Type=(\S+)", lines)) & counted(conf)
            state["slurmd"][name] = {"reports": reports, "started": int(time.time())}
            state["log"].append(f"start {name}")
            if name not in state["nodes"]:
                reason = re.search(r'State=DRAIN Reason=(.*)"', variables) if self.drop_in == "example" else None
                state["nodes"][name] = self._new_node(conf) | ({"drained": True, "reason": reason[1]} if reason else {})
                state["conf"][name] = conf
                state["log"].append("registered drained" if reason else "registered in service")
            self._register(state, name)
            self._show_process(state["pid"], unit, ["slurmd", "-N", name, *(["-Z"] if self.drop_in else [])])
            return state["pid"]

    def _show_process(self, pid, unit, arguments):
        ticks = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK")) - 1
        texts = {"comm": "slurmd", "status": "Uid:\t0", "stat": f"{pid} (slurmd){' 0' * 19} {ticks}"}
        texts |= {"cmdline": "\0".join(arguments), "cgroup": f"0::{cgroup_of(unit)}"}
        for name, text in texts.items():
            self.bench.write(f"/draft/{name}", text)
        self.bench.host.path("/draft/exe").symlink_to("/usr/sbin/slurmd")
        self.bench.host.path("/draft/root").symlink_to(self.bench.host.root)
        shutil.move(self.bench.host.path("/draft"), self.bench.host.path(f"/proc/{pid}"))

    def _new_node(self, value):
        return {"gres": value, "drained": False, "reason": "", "rejected": False, "started": 0, "base": "IDLE"}

    def _register(self, state, name):
        node, slurmd, wanted = state["nodes"][name], state["slurmd"][name], state["conf"][name]
        node.update(started=slurmd["started"], gres=wanted, rejected=bool(counted(wanted) - Counter(slurmd["reports"])))
        if node["rejected"]:
            reported = ",".join(f"gpu:{kind}:{count}" for kind, count in slurmd["reports"].items())
            node.update(drained=True, reason=TOO_LOW, gres=reported)

    def _show(self, node):
        flags = {"DRAIN": node["drained"], "INVALID_REG": node["rejected"], "DYNAMIC_NORM": self.drop_in}
        shown = "+".join([node["base"], *(flag for flag, on in flags.items() if on)])
        rows = ["NodeName=x", f"Gres={node['gres']}", f"State={shown}", f"SlurmdStartTime={node['started']}"]
        return "\n   ".join([*rows, f"Reason={node['reason']} [root@1]" if node["reason"] else ""])

    def _ask(self, argv, timeout, environment=None):
        """`die_at` kills the caller right after the controller has dealt with so many requests."""
        with self.edit() as state:
            if state["away"]:
                state["log"].append("unanswered")
                raise ProgramFailed("scontrol", "Unable to contact slurm controller")
            answer = self._answer(state, [word for word in argv if word not in ("-a", "-d")])
            state["die_at"] -= 1
        if state["die_at"] == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return answer

    def _answer(self, state, argv):
        given = dict(word.split("=", 1) for word in argv if "=" in word)
        name = given.get("NodeName") or given.get("--nodelist") or argv[-1]
        if argv[0] == "squeue":
            return "".join(f"{job}|ann|gres/gpu:1|\n" for job in state["jobs"].get(name, ()))
        if argv[1:] == ["show", "config"]:
            return f"Configuration data as of {state['loads']}\n"
        if not (node := state["nodes"].get(name)):
            raise ProgramFailed("scontrol", f"Node {name} not found")
        if argv[1] == "show":
            return self._show(node)
        if state["read_only"]:
            raise ProgramFailed("scontrol", "Invalid user id")
        if argv[1] == "delete":
            assert not state["jobs"].get(name)
            if state["reserved"]:
                raise ProgramFailed("scontrol", "Requested nodes are busy")
            del state["nodes"][name]
            state["log"].append("delete")
        elif given.get("State") == "RESUME":
            if node["rejected"] or not node["drained"]:
                raise ProgramFailed("scontrol", "Invalid node state specified")
            node.update(drained=False, reason="")
            state["log"].append(f"resume {name}")
        else:
            node.update(drained=node["drained"] or "State" in given, reason=given["Reason"][1:-1])
        return ""
