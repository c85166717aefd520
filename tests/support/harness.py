"""A simulated node to run the real command against."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter

from migd.sim import node as nodes
from migd.sim import rules
from migd.sim.host import SimulatedHost
from migd.system import process
from migd.system.host import Host
from tests.support.commands import Daemon, Run, run_in_this_process
from tests.support.fake_systemd import Manager, cgroup_of, enter
from tests.support.waiting import eventually

OWN_PROCESS = {"run", "daemon", "pool"}  # commands that become another program, or never end
READING = {"status", "plan", "doctor", "history", "list", "export", "assert", "check"}

SEVEN = {"1g.5gb": 7}
THIRDS = {"2g.10gb": 3}
BALANCED = {"1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1}
BALANCED_AT = {0: "2g.10gb", 2: "1g.5gb", 3: "1g.5gb", 4: "3g.20gb"}


def entry(devices, layout):
    """An entry of a config. A layout of None turns MIG off."""
    return {"devices": devices, "mig-enabled": layout is not None} | ({} if layout is None else {"mig-devices": layout})


def config(**labels):
    return json.dumps({"version": "v1", "mig-configs": labels})


class HookedHost(SimulatedHost):
    """It runs the hooks and the programs that a test has put on the node, and still none of the host's."""

    runs_hooks = True

    def __init__(self, root):
        super().__init__(root)
        self.systemd = Manager(self.node)

    def system_bus(self):
        return self.systemd if self.systemd.file.exists() else None

    def ask(self, argv, timeout, environment=None):
        program = self.path(argv[0].removeprefix(str(self.root))) if "/" in argv[0] else self.find_program(argv[0])
        if not program:
            return super().ask(argv, timeout)
        return Host.ask(self, [str(program), *argv[1:]], timeout, {"ROOT": str(self.root), **(environment or {})})


class Gate:
    """Holds a hook or a driver call still, so that a test can act at that very moment."""

    def __init__(self, root):
        name = f"gate-{os.urandom(4).hex()}"
        self._reached, self._open = root / f"{name}.reached", root / f"{name}.open"
        self.script = f"touch {self._reached}; until test -e {self._open}; do kill -0 $PPID || exit; sleep 0.02; done"

    def reached(self):
        eventually(self._reached.exists)

    def open(self):
        self._open.touch()


def sleep_or_wait_at_gate(what):
    """In the place of the simulated driver's `time.sleep`."""
    if isinstance(what, str):
        subprocess.run(["/bin/sh", "-c", what], check=True, start_new_session=True)  # out of reach of Ctrl-C
    else:
        time.sleep(what)


class Bench:
    def __init__(self, root, gpus, **traits):
        self.host = HookedHost(root)
        self.sim = self.host.node
        self.sim.create(gpus, **traits)
        self.runs, self.helpers = [], []
        self.forks = False  # whether a command may be killed from within, so that it needs a process of its own

    def tidy(self):
        """End every run of migd."""
        while self.runs:
            run = self.runs.pop()
            run.stop(signal.SIGKILL)
            run.end_children()
            for stream in run.streams:
                stream.close()

    def close(self):
        self.tidy()
        for helper in self.helpers:
            self.end(helper)

    def start(self, *args, env=None, stdin=""):
        self.runs.append(Run(self.host, args, env or {}, stdin))
        return self.runs[-1]

    def migd(self, *args, env=None, stdin=""):
        if not self._needs_a_fork(args):
            return run_in_this_process(self.host, args, env or {}, stdin)
        result = self.start(*args, env=env, stdin=stdin).wait()
        for stream in self.runs.pop().streams:
            stream.close()
        return result

    def _needs_a_fork(self, args):
        """A command that changes anything leaves its identity in records, which a process beside it has to check."""
        if self.forks or OWN_PROCESS & set(args) or threading.current_thread() is not threading.main_thread():
            return True
        return not (args and args[0] in READING) and not all(run.ended() for run in self.runs)

    def ok(self, *args, **how):
        result = self.migd(*args, **how)
        assert result.code == 0, result.said
        return result

    def apply(self, *entries, flags=(), **how):
        return self.migd("apply", "-f", "-", *flags, stdin=config(wanted=list(entries)), **how)

    def daemon(self, **env):
        self.runs.append(Daemon(self.host, env))
        return self.runs[-1]

    def write(self, inside, content):
        path = self.host.path(inside)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def select(self, label, *more):
        return self.write("/etc/migd.conf", "\n".join([f"MIGD_SELECTED_CONFIG={label}", *more, ""]))

    def labels(self, **labels):
        return self.write("/etc/migd/config.yaml", config(**labels))

    def hooks(self, **scripts):
        """Shell hooks by name, with `_` for `-`. They run in the node's folder."""
        self.forks = self.forks or any("$PPID" in script for script in scripts.values())
        hook = {"command": "/bin/sh", "workdir": str(self.host.root), "envs": {"PATH": os.defpath}}
        hooks = {name.replace("_", "-"): [hook | {"args": ["-c", text]}] for name, text in scripts.items()}
        return self.write("/etc/migd/hooks.yaml", json.dumps({"version": "v1", "hooks": hooks}))

    def seed(self, placements, *gpus):
        """Make instances behind migd's back. A value is a profile, or (profile, [(compute enum, start), ...])."""
        with self.sim.edit() as state:
            for card in (state["cards"][index] for index in gpus or range(len(state["cards"]))):
                for instance in card["instances"]:
                    self.sim.hide_capability(card, instance["id"], None)
                card.update(mode=True, pending=True, instances=[])
                for start, what in placements.items():
                    name, computes = (what, None) if isinstance(what, str) else what
                    profile = next(each for each in nodes.model_of(card).profiles if each.name == name)
                    made = rules.create_instance(self.sim, card, profile.id, start, profile.size)
                    kinds = rules.compute_kinds(card, profile)
                    for enum, at in [(kinds[-1].enum, 0)] if computes is None else computes:
                        size = next(each.size for each in kinds if each.enum == enum)
                        rules.create_compute(self.sim, card, made, enum, at, size)

    def card(self, gpu=0):
        return self.sim.read()["cards"][gpu]

    def set(self, gpu=None, **fields):
        with self.sim.edit() as state:
            (state if gpu is None else state["cards"][gpu]).update(fields)

    def unplug(self, gpu):
        """Take a card out of the node, as between two boots."""
        with self.sim.edit() as state:
            card = state["cards"].pop(gpu)
            # First, or a daemon could take it for a card that another driver has.
            for folder in ("/sys/bus/pci/devices", "/proc/driver/nvidia/gpus"):
                shutil.rmtree(self.host.path(folder) / card["address"])
        self.host.path(f"/dev/nvidia{card['minor']}").unlink()
        return card

    def fault(self, do, on="change", skip=0, times=1, **more):
        with self.sim.edit() as state:
            state["faults"].append({"on": on, "skip": skip, "times": times, "do": do, **more})

    def gate(self):
        """For a hook, which runs its `script`."""
        return Gate(self.host.root)

    def gate_in_driver(self, on="change", **which):
        gate = self.gate()
        self.fault("slow", on, seconds=gate.script, **which)
        return gate

    def kill_at(self, step, *args, **how):
        """Run a command, and kill it in the driver call that follows so many changes."""
        self.fault("hang", skip=step)
        run = self.start(*args, **how)
        eventually(self.struck)
        run.stop(signal.SIGKILL)
        eventually(lambda: not self.attached())

    def boot(self, **env):
        """Reboot, and wait until the daemon lets the boot go on."""
        self.tidy()
        self.sim.reboot()
        self.changes()
        return self.daemon(**env).ready()

    def status(self):
        return self.migd("status", "--json").json

    def has(self, inside):
        return self.host.path(inside).exists()

    def lines(self, inside):
        return self.host.path(inside).read_text().splitlines() if self.has(inside) else []

    def struck(self):
        return all(not fault["times"] for fault in self.sim.read()["faults"])

    def placements(self, gpu=0):
        card = self.card(gpu)
        return {each["start"]: rules.profile_of(card, each["profile"]).name for each in card["instances"]}

    def layout(self):
        """The devices on each GPU, or None where MIG is off. An empty GPU instance counts as `empty`."""

        def names(card):
            for instance in card["instances"]:
                profile = rules.profile_of(card, instance["profile"])
                slices = {kind.enum: kind.slices for kind in rules.compute_kinds(card, profile)}
                yield from [profile.device_name(slices[each["enum"]]) for each in instance["computes"]] or ["empty"]

        return [dict(Counter(names(card))) if card["mode"] else None for card in self.sim.read()["cards"]]

    def changes(self):
        """The changes that the driver has made since this was last asked, as [kind, GPU]."""
        with self.sim.edit() as state:
            made, state["changes"] = state["changes"], []
        return made

    def attached(self):
        return list(filter(process.alive, self.sim.read()["clients"]))

    def program(self, name, script):
        """A shell script on the node's PATH. It runs in the node's folder."""
        self.write(f"/usr/bin/{name}", f'#!/bin/sh\ncd "$ROOT"\n{script}\n').chmod(0o755)

    def unit(self, name, *processes, state="active", **settings):
        """Add a unit to the stand-in systemd, with its main process first. A relation names one unit or a list."""
        manager = self.host.systemd
        self.forks = self.forks or settings.get("fault") == "crash"
        if not manager.file.exists():
            manager.create()
        for key, value in settings.items():
            if key[0].isupper() and isinstance(value, str) and key not in ("KillMode", "Type", "ExecStart"):
                settings[key] = [value]
        with manager.edit() as stored:
            stored["units"][name] = {"state": state, "pids": [each.pid for each in processes], **settings}
        for each in processes:
            self.write(f"/proc/{each.pid}/cgroup", f"0::{cgroup_of(name)}\n")

    def alter_unit(self, name, state=None, **properties):
        """What befalls a unit with no word from migd."""
        with self.host.systemd.edit() as stored:
            stored["units"][name].update(properties)
            if state:
                enter(stored["units"][name], state)

    def conditions(self):
        return [(each["kind"], each["text"]) for each in self.status()["conditions"]]

    def set_systemd(self, **fields):
        with self.host.systemd.edit() as stored:
            stored.update(fields)

    def booting(self):
        """systemd is early in a boot, which has started migd."""
        self.unit("migd.service")
        self.unit("system-migdstart.slice", ActiveEnterTimestampMonotonic=1)
        self.unit("sysinit.target", ActiveEnterTimestampMonotonic=2)
        self.set_systemd(system="starting")

    def unit_log(self):
        """What has happened to units since this was last asked."""
        with self.host.systemd.edit() as stored:
            happened, stored["log"] = stored["log"], []
        return happened

    def active(self, name):
        return self.host.systemd.read()["units"][name]["state"] == "active"

    def ended_by_units(self):
        return self.host.systemd.read()["ended"]

    def holder(self, *files, command="sleep", cgroup="/"):
        """A process that has these files of the node open."""
        opened = [os.open(self.host.path(name), os.O_RDONLY) for name in files]
        self.helpers.append(subprocess.Popen(["sleep", "3600"], pass_fds=opened))
        for descriptor in opened:
            os.close(descriptor)
        self.host.show_process(self.helpers[-1].pid, command, cgroup)
        return self.helpers[-1]

    def monitor(self, gpu=0, **how):
        helper = self.holder(f"/dev/nvidia{self.card(gpu)['minor']}", **how)
        with self.sim.edit() as state:
            state["clients"].append(process.identity(helper.pid))
        return helper

    def job(self, gpu=0, start=None, compute=0, **how):
        helper = self.holder(**how)
        with self.sim.edit() as state:
            card = state["cards"][gpu]
            instance = next((each for each in card["instances"] if each["start"] == start), None)
            ids = {"instance": instance and instance["id"], "compute": instance and instance["computes"][compute]["id"]}
            card["jobs"].append({"process": process.identity(helper.pid), **ids})
        return helper

    def end(self, helper):
        helper.kill()
        helper.wait()
        shutil.rmtree(self.host.path(f"/proc/{helper.pid}"), ignore_errors=True)
