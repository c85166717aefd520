"""A simulated node to run the real command against. Each run is a process of its own."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import migd.cli.change
import migd.consumers.kubernetes.consumer
import migd.consumers.slurm.consumer
import migd.daemon.loop
import migd.daemon.passes
import migd.gpu.nvml
import migd.sim.libnvml  # noqa: F401  (imported before the forks, so that each run need not)
from migd.cli.main import main
from migd.sim import node as nodes
from migd.sim import rules
from migd.sim.host import SimulatedHost
from migd.sim.systemd import cgroup_of
from migd.system import process
from migd.system.host import Host

SEVEN = {"1g.5gb": 7}
THIRDS = {"2g.10gb": 3}
BALANCED = {"1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1}
BALANCED_AT = {0: "2g.10gb", 2: "1g.5gb", 3: "1g.5gb", 4: "3g.20gb"}


def entry(devices, layout):
    """An entry of a config. A layout of None turns MIG off."""
    return {"devices": devices, "mig-enabled": layout is not None} | ({} if layout is None else {"mig-devices": layout})


def config(**labels):
    return json.dumps({"version": "v1", "mig-configs": labels})


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return result


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def said(self):
        return " ".join((self.out + self.err).split())

    @property
    def json(self):
        return json.loads(self.out)


class Run:
    def __init__(self, host, args, env, stdin):
        self.code = None
        self.streams = [tempfile.TemporaryFile("a+", encoding="utf-8") for _ in range(3)]  # noqa: SIM115
        self.streams[0].write(stdin)
        self.streams[0].seek(0)
        self.pid = os.fork()
        if self.pid == 0:
            self._become(host, args, env)

    def _become(self, host, args, env):
        code = 70
        try:
            os.setsid()
            for number, stream in enumerate(self.streams):
                os.dup2(stream.fileno(), number)
            sys.stdin, sys.stdout, sys.stderr = (os.fdopen(n, mode, encoding="utf-8") for n, mode in enumerate("rww"))
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # migd would go on ignoring it if the tests ran under nohup
            os.environ.clear()
            os.environ.update({"PATH": os.defpath, **env})
            code = main(list(map(str, args)), host)
        except SystemExit as ending:
            code = ending.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)

    def text(self, number=2):
        return os.pread(self.streams[number].fileno(), 2**24, 0).decode()

    def ended(self):
        if self.code is None and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.code = os.waitstatus_to_exitcode(found[1])
        return self.code is not None

    def wait(self):
        eventually(self.ended, 120)
        result = Result(self.code, self.text(1), self.text(2))
        assert "Traceback" not in result.err, result.err
        return result

    def stop(self, number=signal.SIGTERM):
        if not self.ended():
            os.kill(self.pid, number)
        return self.wait()

    def children(self):
        """The living processes of its session."""
        found = []
        for pid in process.pids():
            with suppress(OSError):
                if os.getsid(pid) == self.pid and process.identity(pid):
                    found.append(pid)
        return found

    def end_children(self):
        """A pass outlives a daemon that is killed, and would go on writing to the test's folder."""

        def end_any():
            for pid in (left := self.children()):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            return left

        eventually(lambda: not end_any())


class Daemon(Run):
    """With a socket in systemd's place."""

    def __init__(self, host, env):
        name = f"migd-test-{os.urandom(8).hex()}"
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(f"\0{name}")
        self.socket.settimeout(0.05)
        self.heard = []
        super().__init__(host, ["daemon"], {"NOTIFY_SOCKET": f"@{name}", **env}, "")
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        with self.socket:
            while self.code is None:
                with suppress(TimeoutError):
                    self.heard += self.socket.recv(4096).decode("ascii").split("\n")

    def ready(self):
        eventually(lambda: "READY=1" in self.heard)
        return self

    def says(self, text):
        """Wait until the current STATUS has this text."""
        eventually(lambda: any(text in each for each in [s for s in self.heard if s.startswith("STATUS=")][-1:]))


class HookedHost(SimulatedHost):
    """It runs the hooks and the programs that a test has put on the node, and still none of the host's."""

    runs_hooks = True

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
        subprocess.run(["/bin/sh", "-c", what], check=True)
    else:
        time.sleep(what)


class Bench:
    def __init__(self, root, gpus, **traits):
        self.host = HookedHost(root)
        self.sim = self.host.node
        self.sim.create(gpus, **traits)
        self.runs, self.helpers = [], []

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

    def migd(self, *args, **how):
        result = self.start(*args, **how).wait()
        for stream in self.runs.pop().streams:
            stream.close()
        return result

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
        hook = {"command": "/bin/sh", "workdir": str(self.host.root), "envs": {"PATH": os.defpath}}
        hooks = {name.replace("_", "-"): [hook | {"args": ["-c", text]}] for name, text in scripts.items()}
        return self.write("/etc/migd/hooks.yaml", json.dumps({"version": "v1", "hooks": hooks}))

    def seed(self, placements, *gpus):
        """Make instances behind migd's back. A value is a profile, or (profile, [(compute enum, start), ...])."""
        with self.sim.edit() as state:
            for card in (state["cards"][index] for index in gpus or range(len(state["cards"]))):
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
        if not manager.file.exists():
            manager.create()
        for key, value in settings.items():
            if key[0].isupper() and isinstance(value, str) and key not in ("KillMode", "Type", "ExecStart"):
                settings[key] = [value]
        with manager.edit() as stored:
            stored["units"][name] = {"state": state, "pids": [each.pid for each in processes], **settings}
        for each in processes:
            self.write(f"/proc/{each.pid}/cgroup", f"0::{cgroup_of(name)}\n")

    def set_systemd(self, **fields):
        with self.host.systemd.edit() as stored:
            stored.update(fields)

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
