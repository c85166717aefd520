"""Random edits, rolls, sets, undos, jobs, faults, kills and reboots, with the design's rules checked after each.

SOAK_MOVES sets the total number of moves.
"""

import json
import os
import random
import signal

import pytest
from harness import entry, eventually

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
