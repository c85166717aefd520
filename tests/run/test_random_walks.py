"""Random edits, rolls, sets, trials, undos, jobs, faults, kills and reboots, with the rules checked after each.

`Walk` starts each move with no daemon and no selection, and holds one command to its promises. `Server` keeps both,
and has names, a bound service, leases and pool jobs. SOAK_MOVES sets the total number of moves.
"""

import itertools
import json
import mmap
import os
import random
import re
import signal
import time
from collections import Counter
from typing import NamedTuple
from unittest import mock

import pytest
import yaml

from migd.core.settings import OWN_LABELS
from migd.sim import rules
from migd.slices import pick
from migd.system import files, locks, process
from tests.support.harness import config, entry
from tests.support.leases import SAY_AND_STAY
from tests.support.names import CHAT, SLICE, bind_chat, published
from tests.support.waiting import eventually

pytestmark = pytest.mark.exhaustive

SEEDS = 4
MOVES = int(os.environ.get("SOAK_MOVES", 200)) // SEEDS
SHAPES = [None, {}, {"1g": 7}, {"2g": 3}, {"3g": 1, "1g": 3}, {"1c.3g": 2, "2g": 1}, {"4g": 1, "1g+me": 1}, {"7g": 1}]
IMPOSSIBLE = {"3g": 3}
FAULTS = [("IN_USE", 2), ("UNKNOWN", 2), ("NO_PERMISSION", 1), ("INSUFFICIENT_RESOURCES", 1)]
GPUS = 3
HISTORY = "/var/lib/migd/history.jsonl"


def size_free(layout):
    def strip(name):
        head, _, size = name.rpartition(".")
        return head + size.partition("gb")[2]

    return layout and {strip(name): count for name, count in layout.items()}


class Walk:
    def __init__(self, bench, rng):
        self.bench, self.rng = bench, rng
        self.jobs = []
        self.owed = {}  # for a GPU that a kill caught: how it was before
        self.last_good = {}
        self.left_by_kills = set()  # the GPUs that killed runs have touched since the boot
        self.site = dict.fromkeys(range(GPUS))  # what the label `site` says now

    def places(self):
        cards = self.bench.sim.read()["cards"]
        return [
            (
                card["mode"],
                {(i["profile"], i["start"], *sorted(c["start"] for c in i["computes"])) for i in card["instances"]},
            )
            for card in cards
        ]

    def pick(self):
        wanted = {gpu: self.rng.choice(SHAPES) for gpu in self.rng.sample(range(GPUS), self.rng.randint(1, GPUS))}
        if self.rng.random() < 0.1:
            wanted[self.rng.randrange(GPUS)] = IMPOSSIBLE
        self.bench.labels(site=[entry([gpu], shape) for gpu, shape in wanted.items()])
        self.site = wanted
        return wanted

    def check(self, wanted, before, code, rolling):
        bench, after, touched = self.bench, self.places(), {gpu for _, gpu in self.bench.changes()}
        self.touched = touched
        layout = [size_free(each) for each in bench.layout()]
        assert (code == 2) == (IMPOSSIBLE in wanted.values())
        for gpu in range(GPUS):
            is_new = gpu in wanted and layout[gpu] == wanted[gpu]
            if gpu in self.owed and bench.host.path("/var/lib/migd/journal.json").exists():
                continue  # a job or the fault kept it from being put back; it is still owed
            if code == 2 and gpu in self.left_by_kills and after[gpu] == self.last_good.get(gpu):
                continue  # a killed run takes up no layout, so the daemon may still fall back
            assert is_new or after[gpu] == self.owed.get(gpu, before[gpu]), "old or new, never between"
            assert is_new or code or gpu not in wanted, "success is read back"
            assert bench.card(gpu)["pending"] == bench.card(gpu)["mode"]
            if rolling and code == 3 and gpu in wanted and not bench.card(gpu)["jobs"]:
                assert is_new, "a free GPU does not wait for a busy one"
            refused = code == 2 or (code == 3 and not rolling)
            if gpu not in self.owed and (refused or gpu not in wanted or self.matched[gpu] == wanted[gpu]):
                assert gpu not in touched, "change the least"
        if not bench.host.path("/var/lib/migd/journal.json").exists():
            self.owed = {}

    def run(self, command, wanted=None, rolling=False):
        wanted, before = self.pick() if wanted is None else wanted, self.places()
        self.bench.write(HISTORY, "")
        self.matched = [size_free(each) for each in self.bench.layout()]
        if self.rng.random() < 0.3 and not self.owed:
            error, times = self.rng.choice(FAULTS)
            self.bench.fault(error, skip=self.rng.randrange(20), times=times)
        code = command()
        self.bench.set(faults=[])
        self.check(wanted, before, code, rolling)
        recorded = {gpu["index"] for line in self.bench.lines(HISTORY) for gpu in json.loads(line)["gpus"]}
        assert self.touched <= recorded, "the history has every GPU that was touched"
        return wanted, code

    def apply(self):
        self.run(lambda: self.bench.migd("apply", "-c", "site").code)

    def daemon_pass(self):
        daemon = self.bench.daemon()
        eventually(lambda: "READY=1" in daemon.heard or any("site: waiting" in each for each in daemon.heard))
        daemon.stop()
        said = " ".join(daemon.heard)
        codes = {"site: in place": 0, "site: waiting": 3, "does not fit": 2, "site: failed": 1}
        return next(code for text, code in codes.items() if text in said)

    def edit(self):
        self.bench.select("site")
        wanted, code = self.run(self.daemon_pass)
        if code != 2:
            self.saved(wanted)
        self.bench.write("/etc/migd.conf", "# nothing\n")

    def saved(self, wanted):
        """The selection has become this, in whole or in part. The next move starts with none again."""
        layout = [size_free(each) for each in self.bench.layout()]
        good = {gpu: self.places()[gpu] for gpu in wanted if layout[gpu] == wanted[gpu]}
        if len(good) == len(wanted):
            self.last_good = good
        elif self.touched:
            self.last_good |= good

    def roll(self):
        wanted, code = self.run(lambda: self.bench.migd("switch", "site", "--rolling").code, rolling=True)
        assert ("site" in self.bench.host.path("/etc/migd.conf").read_text()) == (code in (0, 3))
        if code in (0, 3):
            self.saved(wanted)
        self.bench.write("/etc/migd.conf", "# nothing\n")
        self.bench.host.path("/var/lib/migd/roll.json").unlink(missing_ok=True)

    def set_one(self):
        if IMPOSSIBLE in self.site.values():
            return self.apply()
        gpu, shape = self.rng.randrange(GPUS), self.rng.choice([*SHAPES, IMPOSSIBLE])
        listed = ",".join(name for name, count in (shape or {}).items() for _ in range(count))
        command = "set", gpu, listed or ("off" if shape is None else "on")
        self.bench.select("site")
        files, labels = self.etc(), []

        def set_gpu():
            result = self.bench.migd(*command, "--json")
            labels.append(result.json.get("label"))
            return result.code

        wanted, code = self.run(set_gpu, {**self.site, gpu: shape})
        assert code == 0 or self.etc() == files, "a set that does not work changes no file"
        if code == 0:
            self.saved(wanted)
        elif labels == ["site"]:
            # It needed no new label, so the GPUs that made it are good. `7g` written out as `7g.80gb` does need one.
            assert wanted == self.site
            self.saved(wanted)
        self.bench.write("/etc/migd.conf", "# nothing\n")

    def etc(self):
        return {path: path.read_bytes() for path in self.bench.host.path("/etc").rglob("*") if path.is_file()}

    def change_and_undo(self):
        if self.owed:
            return self.apply()
        before = self.places()
        self.apply()
        if self.places() == before:
            return None
        if self.rng.random() < 0.3:
            self.start_job()
        between, code = self.places(), self.bench.migd("undo").code
        assert code == 0 or (code == 3 and self.jobs)
        assert self.places() == (before if code == 0 else between), "undo is exact, or changes nothing"
        if code == 0:
            unselected = self.bench.ok("plan", "--json").json["untouched"]
            self.last_good = {gpu: before[gpu] for gpu in range(GPUS) if gpu not in unselected}
        self.bench.changes()
        return self.bench.write("/etc/migd.conf", "# nothing\n")

    def ignore(self):
        if self.owed:
            return self.apply()
        ignored, wanted = self.rng.randrange(GPUS), self.pick()
        others = {gpu: shape for gpu, shape in wanted.items() if gpu != ignored}
        env = {"MIGD_IGNORE_GPUS": self.rng.choice([str(ignored), self.bench.card(ignored)["uuid"]])}
        return self.run(lambda: self.bench.migd("apply", "-c", "site", env=env).code, others)

    def kill(self):
        if self.owed:
            return self.apply()
        self.pick()
        before = self.places()
        self.bench.fault("hang", skip=self.rng.randrange(12))
        run = self.bench.start("apply", "-c", "site")
        eventually(lambda: run.ended() or self.bench.struck())
        run.stop(signal.SIGKILL)
        eventually(lambda: not self.bench.attached())
        self.bench.set(faults=[])
        self.left_by_kills |= {gpu for _, gpu in self.bench.changes()}
        journal = self.bench.host.path("/var/lib/migd/journal.json")
        text = journal.read_text() if journal.exists() else ""
        self.owed = {gpu: before[gpu] for gpu in range(GPUS) if self.bench.card(gpu)["uuid"] in text}
        assert len(self.owed) == (run.code < 0), "the journal comes before the first change"

    def start_job(self):
        gpu = self.rng.randrange(GPUS)
        card = self.bench.card(gpu)
        starts = [each["start"] for each in card["instances"] if each["computes"]] if card["mode"] else [None]
        if starts:
            self.jobs.append(self.bench.job(gpu, self.rng.choice(starts)))

    def end_jobs(self):
        while self.jobs:
            self.bench.end(self.jobs.pop())
        for gpu in range(GPUS):
            self.bench.set(gpu, jobs=[])

    def reboot(self):
        self.end_jobs()
        self.bench.sim.reboot()
        self.bench.select("site", "MIGD_TYPO=1")
        self.bench.daemon().ready().stop()
        after = self.places()
        assert {gpu: after[gpu] for gpu in self.last_good} == self.last_good, "the last good placements return"
        assert not self.bench.host.path("/var/lib/migd/journal.json").exists()
        self.bench.write("/etc/migd.conf", "# nothing\n")
        self.bench.changes()
        self.owed, self.left_by_kills = {}, set()

    def check_always(self):
        assert not self.bench.attached(), "idle, migd holds no GPU"
        assert all(job.poll() is None for job in self.jobs)
        for card in self.bench.sim.read()["cards"]:
            present = [(i["id"], c["id"]) for i in card["instances"] for c in i["computes"]] or [(None, None)]
            assert all((job["instance"], job["compute"]) in present for job in card["jobs"]), "never end a job"


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_rules_hold_after_every_move(node, seed):
    rng = random.Random(seed)
    walk = Walk(node("2xa100-40gb,h100-80gb"), rng)
    walk.bench.labels(site=[entry("all", None)])
    walk.bench.select("site")
    assert walk.daemon_pass() == 0
    walk.last_good = dict(enumerate(walk.places()))
    walk.bench.write("/etc/migd.conf", "# nothing\n")
    moves = [walk.apply, walk.edit, walk.kill, walk.start_job, walk.end_jobs, walk.reboot]
    moves += [walk.roll, walk.set_one, walk.change_and_undo, walk.ignore]
    for _ in range(MOVES):
        rng.choices(moves, [3, 4, 2, 3, 2, 2, 3, 3, 2, 1])[0]()
        walk.check_always()
        walk.bench.tidy()


# A server through a term's work

FIXED = [None, {"1g": 7}, {"2g": 3}, {"3g": 1, "1g": 3}, {"1c.3g": 2, "2g": 1}, {"7g": 1}]
BESIDE_A_POOL = [{}, {}, {"1g": 1}, {"3g": 1}]
NAMES = ("chat", "training")  # a service is bound to the first


class Device(NamedTuple):
    """A slice or a whole GPU, as the simulator has it."""

    gpu: int
    start: int | None
    compute: int
    kind: str


class Use(NamedTuple):
    how: str  # "job", "lease", "size" (a lease of all that shares the memory), "pool" or "whole" (the pool's too)
    uuid: str
    process: object


def kind_of(profile):
    return re.sub(r"\.\d+gb|@\d+", "", profile)


def detach_within_the_session(work, descriptors=(), detach=process.detach):
    """So that a command's keeper can be killed with it, and waited for."""
    with mock.patch.object(os, "setsid"):
        detach(work, descriptors)


class Server:
    def __init__(self, bench, rng, monkeypatch):
        self.bench, self.rng, self.monkeypatch = bench, rng, monkeypatch
        self.labels, self.uses, self.from_an_earlier_load = {}, [], []
        self.service_jobs, self.service_slice, self.names = [], None, {}
        self.daemon = self.status = None
        monkeypatch.setattr(pick, "CHANGE_GRACE", 0)
        monkeypatch.setattr(process, "detach", detach_within_the_session)

    def open(self, entries):
        self.bench.host.path("/proc/locks").symlink_to("/proc/locks")
        self.bench.hooks(verify="exit $(cat verdict)")
        self.bench.ok("switch", self.label(entries))
        bind_chat(self.bench)
        self.service_slice = published(self.bench)["chat"]
        self.daemon = self.bench.daemon().ready()
        self.settle()

    # What there is, by the simulator and the site's files

    def devices(self):
        found = {}
        for index, card in enumerate(self.bench.sim.read()["cards"]):
            found |= {} if card["mode"] else {card["uuid"]: Device(index, None, 0, "gpu")}
            for instance in card["instances"]:
                profile = rules.profile_of(card, instance["profile"])
                slices = {kind.enum: kind.slices for kind in profile.computes}
                for at, compute in enumerate(instance["computes"]):
                    kind = kind_of(profile.device_name(slices[compute["enum"]]))
                    found[compute["uuid"]] = Device(index, instance["start"], at, kind)
                if not instance["computes"]:
                    found[f"{index} {instance['start']}"] = Device(index, instance["start"], 0, "empty")
        return found

    def wishes(self):
        """The selection's entry for each GPU, whoever wrote its label."""
        own = yaml.safe_load("\n".join(self.bench.lines(OWN_LABELS))) or {"mig-configs": {}}
        entries = (self.labels | own["mig-configs"])[self.status["label"]]
        return {gpu: each for each in entries for gpu in each["devices"]}

    def held(self, *hows):
        return {use.uuid for use in self.uses if use.how in hows or not hows}

    # The rules

    def settle(self):
        """What must never happen is checked at every look, and the rest must come true."""
        deadline = time.monotonic() + 30
        while True:
            self.status = self.bench.status()
            with locks.run_lock(self.bench.host, 30):
                self.check_always()
                try:
                    self.check_at_rest()
                except AssertionError as error:
                    if time.monotonic() > deadline:
                        raise AssertionError(f"{self.status['reason']}\n{self.daemon.text()[-3000:]}") from error
                else:
                    return self.serve()
            time.sleep(0.05)

    def check_always(self):
        assert self.held() <= self.devices().keys(), "no slice that is in use is destroyed or made again"
        assert not self.held("pool") & set(published(self.bench).values()), "a job's slice gets no name"
        assert set(self.bench.ended_by_units()) <= {job.pid for job in self.service_jobs}, "only binding is consent"

    def check_at_rest(self):
        bench, devices, names, wishes = self.bench, self.devices(), published(self.bench), self.wishes()
        assert self.status["state"] in ("in-place", "waiting")
        assert not bench.has("/var/lib/migd/journal.json"), "nothing is left half done"
        assert not bench.has("/run/migd/closed.json"), "no GPU stays closed"
        assert set(names.values()) <= devices.keys(), "a name has a slice"
        assert bench.active(CHAT) == ("chat" in names), "a service runs exactly while its name is there"
        assert any(CHAT in note for note in self.status["notes"]) == ("chat" not in names)
        shown = [each for gpu in self.status["gpus"] for each in (gpu, *gpu["slices"])]
        assert self.held("lease", "size", "pool", "whole") <= {each["uuid"] for each in shown if each["lease"]}
        jobs = json.loads("".join(bench.lines("/run/migd/pool-jobs.json")) or '{"jobs": []}')["jobs"]
        recorded = {job["gpu"] if job["whole"] else job["slice"] and job["slice"]["uuid"] for job in jobs}
        assert recorded == self.held("pool", "whole"), "no record leaks"
        wanted_names = {
            name: (gpu, kind_of(kind)) for gpu, wish in wishes.items() for name, kind in wish.get("names", {}).items()
        }
        if self.status["state"] == "waiting":
            pids = {use.process.pid for use in self.uses} | {job.pid for job in self.service_jobs[-1:]}
            assert self.uses, "only a job holds a change up"
            assert {holder["pid"] for holder in self.status["holders"]} <= pids
            assert self.names.keys() & wanted_names.keys() <= names.keys(), "a name that is to stay is not taken away"
            return
        for gpu, wish in wishes.items():
            wanted = Counter() if wish["mig-enabled"] else Counter(["gpu"])
            for profile, count in wish.get("mig-devices", {}).items():
                wanted[kind_of(profile)] += count
            fixed = [each.kind for uuid, each in devices.items() if each.gpu == gpu and uuid not in self.held("pool")]
            assert Counter(fixed) == wanted, "a job's slice is no drift and never a fixed one, and none leaks"
        assert all(wishes[devices[uuid].gpu].get("pool") for uuid in self.held("pool"))
        assert {name: (devices[uuid].gpu, devices[uuid].kind) for name, uuid in names.items()} == wanted_names

    def serve(self):
        """The service reads its name as it starts, and then opens that slice."""
        self.names = published(self.bench)
        uuid = self.names.get("chat")
        if f"start {CHAT}" in self.bench.unit_log():
            self.service_slice = uuid
            if uuid and uuid not in self.held():
                self.service_jobs.append(self.bench.job(*self.devices()[uuid][:3]))
                bind_chat(self.bench, self.service_jobs[-1])
        assert uuid in (None, self.service_slice), "a service follows its name"

    # Changes

    def label(self, entries):
        label = f"l{len(self.labels)}"
        self.labels[label] = entries
        print(label, json.dumps(entries))
        self.bench.write(f"/etc/migd/config.d/{label}.yaml", config(**{label: entries}))
        return label

    def next_label(self):
        """The selection with up to two other GPUs, and perhaps with its names elsewhere."""
        rng, entries = self.rng, []
        changing, places = rng.sample(range(GPUS), rng.randint(0, 2)), {}
        for gpu, wish in sorted(self.wishes().items()):
            is_pool, shape = wish.get("pool", False), wish.get("mig-devices", {}) if wish["mig-enabled"] else None
            if gpu in changing:
                is_pool = rng.random() < 0.4
                shape = rng.choice(BESIDE_A_POOL if is_pool else FIXED)
            elif shape:
                shape = Counter(kind_of(profile) for profile in Counter(shape).elements())
            entries.append(entry([gpu], shape) | {"pool": is_pool, "names": {}})
            places |= {name: (gpu, kind_of(kind)) for name, kind in wish.get("names", {}).items()}
        free = [(gpu, kind) for gpu in range(GPUS) for kind in Counter(entries[gpu].get("mig-devices", {})).elements()]
        for name in NAMES:
            if free and rng.random() < 0.9:
                gpu, kind = places[name] if places.get(name) in free and rng.random() < 0.6 else rng.choice(free)
                free.remove((gpu, kind))
                entries[gpu]["names"][name] = kind
        return self.label(
            [{key: value for key, value in each.items() if value != {} or key != "names"} for each in entries]
        )

    def switch(self):
        label, flags = self.next_label(), self.rng.choice([[], ["--rolling"]])
        is_quiet, is_faulty = self.status["state"] == "in-place", self.rng.random() < 0.25
        plan = self.bench.migd("plan", label, "--exit-code", "--json")
        if is_faulty and is_quiet:
            self.bench.fault("UNKNOWN", skip=self.rng.randrange(8))
        result = self.bench.migd("switch", label, "--json", *flags)
        self.bench.set(faults=[])
        assert result.code in ((0, 1, 3) if is_faulty else (0, 3)), result.said
        if is_quiet and not is_faulty:
            assert (plan.code == 3) == (result.code == 3), "plan foresees a refusal"
            if result.code == 0:
                assert plan.code == result.json["changed"], "plan foresees a change"
                # Of equal slices, the run may choose one that the service has left since the plan.
                foreseen, done = ([text.partition(" at ")[0] for text in r.json["renamings"]] for r in (plan, result))
                assert foreseen == done
            if result.json["renamings"]:
                assert result.json["renamings"] in [json.loads(line)["names"] for line in self.bench.lines(HISTORY)]
            if result.code == 3 and not flags:
                assert published(self.bench) == self.names, "a refusal changes no name"

    def edit(self):
        label = self.next_label()
        self.bench.select(label)
        self.daemon.says(f"{label}: ")

    def set_one(self):
        shape = self.rng.choice(FIXED)
        listed = ",".join(Counter(shape).elements()) if shape else "off"
        result = self.bench.migd("set", self.rng.randrange(GPUS), listed)
        assert result.code in (0, 3), result.said

    def undo(self):
        if len(self.labels) > 1:
            result = self.bench.migd("undo")
            assert result.code in (0, 3) or "no change to undo" in result.err, result.said

    def killed(self, step, *args):
        """Kill a command and all its helpers just before their so-manyth write, be it to a record or to a GPU.

        Gives whether they got that far.
        """
        count = memoryview(mmap.mmap(-1, 4)).cast("i")

        def counted(act):
            def counting(*args, **options):
                count[0] += 1
                if count[0] > step:
                    os.killpg(0, signal.SIGKILL)
                return act(*args, **options)

            return counting

        with self.monkeypatch.context() as patch:
            for name in ("write", "remove"):
                patch.setattr(files, name, counted(getattr(files, name)))
            run = self.bench.start(*args)
        run.wait()
        eventually(lambda: not run.children())
        return count[0] > step

    def kill_a_switch(self):
        self.killed(self.rng.randrange(60), "switch", self.next_label())

    def trial(self, label=None, passes=None, step=None):
        """Gives whether the kill, if there was to be one, struck."""
        bench, label = self.bench, label or self.next_label()
        passes = self.rng.random() < 0.5 if passes is None else passes
        was_quiet, selected, before = self.status["state"] == "in-place", self.status["label"], self.fixed_slices()
        bench.write("/verdict", str(int(not passes)))
        if step is None:
            struck, result = False, bench.migd("switch", label, "--trial", "0")
            assert result.code in (0, 1, 2, 3), result.said
        else:
            struck = self.killed(step, "switch", label, "--trial", "0")
        self.settle()
        if was_quiet and self.status["label"] == selected:
            assert self.fixed_slices() == before, "a trial that is not saved leaves every slice and name as it was"
        elif was_quiet and not passes:
            assert self.fixed_slices() == before, "only a trial with nothing to change passes without its hook"
        return struck

    def kill_a_trial(self):
        self.trial(step=self.rng.randrange(80))

    def fixed_slices(self):
        names = {uuid: name for name, uuid in published(self.bench).items()}
        fixed = {uuid: device for uuid, device in self.devices().items() if uuid not in self.held("pool")}
        return {(device.gpu, device.start, device.kind, names.get(uuid)) for uuid, device in fixed.items()}

    def kill_a_request(self, step=None):
        struck = self.killed(self.rng.randrange(20) if step is None else step, "run", "10gb", "--", "true")
        self.bench.migd("run", "1000gb", "--", "true")  # the simulator has no service, so the next request tidies up
        return struck

    def kill_the_daemon(self):
        self.daemon.stop(signal.SIGKILL)
        self.daemon.end_children()
        self.daemon = self.bench.daemon()
        self.daemon.says(f"{self.status['label']}: ")

    def reload_the_driver(self):
        """The commands live on, and must take no later slice along when they end."""
        self.end([use for use in self.uses if use.how == "job" or use.uuid.startswith("GPU-")])
        self.settle()
        with locks.run_lock(self.bench.host, 30):
            self.bench.sim.load_driver()
        self.from_an_earlier_load += self.uses
        self.uses = []

    def reboot(self):
        self.end([*self.uses, *self.from_an_earlier_load])
        self.bench.tidy()
        bind_chat(self.bench, state="inactive")
        self.bench.unit(SLICE, state="failed")
        self.daemon = self.bench.boot()

    # Users

    def start_a_job(self):
        with locks.run_lock(self.bench.host, 30):
            taken = {*self.held(), self.names.get("chat")}
            if free := [(uuid, device) for uuid, device in self.devices().items() if uuid not in taken]:
                uuid, device = self.rng.choice(free)
                self.uses.append(Use("job", uuid, self.bench.job(*device[:3])))

    def ask(self, wanted=None):
        wanted = wanted or self.rng.choice(["5gb", "10gb", "10gb", "20gb", "gpu", *NAMES])
        before, wishes = self.devices(), self.wishes()
        run = self.bench.start("run", wanted, "--", *SAY_AND_STAY)
        eventually(lambda: run.text(1) or run.ended())
        if run.ended():
            assert run.code == 3 or (run.code == 2 and wanted in NAMES), run.text()
            return
        uuid, devices = run.text(1).strip(), self.devices()
        how = "size" if wanted.endswith("gb") else "lease"
        if "unconfined" in run.text():
            how = "whole" if wanted == "gpu" else "pool"
        device, wish = devices[uuid], wishes[devices[uuid].gpu]
        assert (uuid in before) == (how != "pool"), "a job in a pool gets a new slice"
        assert uuid not in self.held(), "no slice is shared"
        assert self.names.get(wanted) == uuid or uuid not in self.names.values()
        with_the_memory = self.held() | set(self.names.values()) if how == "size" else self.held("size")
        assert all(devices[other][:2] != device[:2] for other in with_the_memory), "a size is memory of one's own"
        if how == "pool":
            assert wish.get("pool"), "a pool that is to go takes no new job"
        elif wanted not in NAMES:
            kinds = map(kind_of, wish.get("mig-devices", {})) if wish["mig-enabled"] else ["gpu"]
            assert device.kind in kinds, "a new lease does not starve a change"
        self.uses.append(Use(how, uuid, run))

    def end(self, uses):
        for use in uses:
            if use.how == "job":
                self.bench.end(use.process)
            else:
                use.process.stop(signal.SIGKILL)
                eventually(lambda use=use: not use.process.children())
            (self.uses if use in self.uses else self.from_an_earlier_load).remove(use)

    def end_some(self):
        self.end([use for use in (*self.uses, *self.from_an_earlier_load) if self.rng.random() < 0.6])


def beside_a_pool(kind):
    return entry([0], {kind: 1}) | {"pool": True, "names": {"chat": kind}}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_server_keeps_its_names_leases_and_pool_through_every_move(node, quick, monkeypatch, seed):
    rng = random.Random(seed)
    server = Server(node("a100-40gb,2xh100-80gb", quirks=["fresh-uuids"]), rng, monkeypatch)
    second = entry([1], {}) | {"pool": True} if seed % 2 else entry([1], {"3g": 1, "1g": 3})
    first = beside_a_pool("1g") if seed % 2 else entry([0], {"1g": 7}) | {"names": {"chat": "1g"}}
    server.open([first, second, entry([2], None)])
    moves = {server.ask: 8, server.start_a_job: 2, server.end_some: 3, server.switch: 5, server.edit: 2}
    moves |= {server.set_one: 1, server.undo: 2, server.kill_a_switch: 2, server.kill_a_request: 1}
    moves |= {server.trial: 3, server.kill_a_trial: 2}
    moves |= {server.kill_the_daemon: 1, server.reload_the_driver: 1, server.reboot: 1}
    for _ in range(MOVES // 2):
        (move,) = rng.choices(list(moves), moves.values())
        print(move.__name__, server.status["label"], server.status["state"], [use[:2] for use in server.uses])
        move()
        server.settle()


@pytest.mark.parametrize("victim", ["change", "request", "trial that passes", "trial that fails"])
def test_a_kill_at_any_step_costs_no_pool_job_its_slice_and_leaks_none(node, quick, monkeypatch, victim):
    server = Server(node("h100-80gb", quirks=["fresh-uuids"]), random.Random(0), monkeypatch)
    server.open([beside_a_pool("1g")])
    old, new = server.status["label"], server.label([beside_a_pool("2g")])
    server.ask("20gb")
    assert server.held("pool")
    for step in itertools.count():
        if victim == "request":
            struck = server.kill_a_request(step)
        elif victim.startswith("trial"):
            struck = server.trial(new if server.status["label"] == old else old, victim.endswith("passes"), step)
        else:
            struck = server.killed(step, "switch", new if server.status["label"] == old else old)
        server.settle()
        assert server.status["state"] == "in-place"
        if not struck:
            break
    assert step > 8
