"""Measures migd on the simulator, and exits 1 if a figure misses its target.

docs/reference/performance.md has the method.
"""

import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from migd.core import capacity, catalogue, labels, placement
from migd.core.model import Holder
from migd.core.planner import Target, plan_gpu, plan_node

SWITCHES = int(os.environ.get("SWITCHES", 1000))
WARM_UP = SWITCHES // 4  # in these Python fills its own lists of spare objects, which have a bound
IDLE_SECONDS = 60
misses = []


def report(what: str, value: float, unit: str, most: float) -> None:
    print(f"{what:52}{value:9.3f} {unit:4} (target: under {most:g})", flush=True)
    if value >= most:
        misses.append(what)


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def worst_plan() -> float:
    """Every combination of profiles on every model, whole and cut into the most and the most varied parts."""
    rng, worst = random.Random(0), 0.0
    for key, model in catalogue.models().items():
        if not model.profiles:
            continue
        blank = replace(catalogue.imagine(key)[0], mode=True, pending=True)
        wishes = []
        for counts in capacity.layouts(model.profiles, model.profiles):
            ones = {each: (1,) * count * each.slices for each, count in counts.items()}
            varied = {1: (1,), 2: (1, 1), 3: (1, 2), 4: (1, 1, 2), 7: (1, 1, 2, 3)}
            mixed = {each: tuple(sorted(varied[each.slices] * count)) for each, count in counts.items()}
            wishes += [capacity.whole(counts), ones, mixed]
        for wanted in wishes:
            before = placement.place(rng.choice(wishes), model.profiles) or ()
            gpu = replace(blank, instances=tuple(each._replace(id=n) for n, each in enumerate(before)))
            busy = [Holder(0, "job", 1, instance=0, job=True)]

            def cold(gpu=gpu, wanted=wanted, busy=busy):
                placement._compute_layouts.cache_clear()
                plan_gpu(gpu, Target(True, wanted), busy)

            worst = max(worst, min(seconds(cold) for _ in range(3)))
    return worst


def planning(count: int) -> float:
    gpus, layout = catalogue.imagine(f"{count}xh100-80gb"), labels.find("all-balanced", {})
    return min(seconds(lambda: plan_node(gpus, layout.select(gpus))) for _ in range(20))


def command(gpus: str, *args: str) -> list[str]:
    return [sys.executable, "-m", "migd", "--simulate", gpus, *args]


def nothing_to_do(count: int) -> float:
    apply = command(f"{count}xh100-80gb", "apply", "-c", "all-1g")
    runs = [seconds(lambda: subprocess.run(apply, check=True, capture_output=True)) for _ in range(10)]
    return statistics.median(runs[1:])


def megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def daemon(home: Path) -> None:
    """The switches are real edits of the conf, so each waits out its quiet second."""
    root = home / "migd/1xh100-80gb"
    subprocess.run(command("h100-80gb", "switch", "all-balanced"), check=True, capture_output=True)
    with subprocess.Popen(command("h100-80gb", "daemon"), stderr=subprocess.PIPE, text=True) as process:

        def switch(label: str) -> None:
            (root / "etc/migd.conf").write_text(f"MIGD_SELECTED_CONFIG={label}\n")
            next(line for line in process.stderr if line == f"{label}: in place\n")

        try:
            switch("all-1g")
            used = cpu_seconds(process.pid)
            time.sleep(IDLE_SECONDS)
            report("idle daemon, share of one core", 100 * (cpu_seconds(process.pid) - used) / IDLE_SECONDS, "%", 0.1)
            report("idle daemon, resident memory", megabytes(process.pid), "MB", 30)
            in_turn = itertools.cycle(("all-2g", "all-3g"))
            for _ in range(WARM_UP):
                switch(next(in_turn))
            report(f"the same after {WARM_UP} switches", size := megabytes(process.pid), "MB", 30)
            times = [seconds(lambda: switch(next(in_turn))) for _ in range(SWITCHES)]
            report(f"growth over {SWITCHES} more", megabytes(process.pid) - size, "MB", 0.5)
            report("from saving the conf to the layout, median", statistics.median(times), "s", 3)
        finally:
            process.terminate()


def main() -> int:
    with tempfile.TemporaryDirectory() as home:
        os.environ["XDG_STATE_HOME"] = home
        report("planning one GPU, worst layout on any model", 1000 * worst_plan(), "ms", 20)
        report("planning 80 GPUs, against 8", planning(80) / planning(8), "x", 12)
        report("apply with nothing to do, 8 GPUs", eight := nothing_to_do(8), "s", 0.3)
        report("apply with nothing to do, 80 GPUs against 8", nothing_to_do(80) / eight, "x", 12)
        daemon(Path(home))
    print("missed:", "; ".join(misses) or "nothing")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
