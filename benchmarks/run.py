"""Measures what `migd run` adds to a command, and exits 1 if that misses its target. docs/slices.md has the method."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

TARGET = 0.2
RUNS = 21
SLICES = 56
MIGD = [sys.executable, "-m", "migd", "--simulate", "8xh100-80gb"]


def median_seconds(argv: list[str]) -> float:
    times = []
    for _ in range(RUNS):
        began = time.perf_counter()
        subprocess.run(argv, check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def added() -> float:
    return median_seconds([*MIGD, "run", "10gb", "--", "true"]) - median_seconds(["true"])


def lease_one(jobs: ExitStack) -> None:
    """The job ends when its input is closed."""
    argv = [*MIGD, "run", "10gb", "--", "sh", "-c", "echo leased; exec cat"]
    job = jobs.enter_context(
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    )
    if not job.stdout.readline():
        sys.exit("a job got no lease")


def main() -> int:
    with tempfile.TemporaryDirectory() as home, ExitStack() as jobs:
        os.environ["XDG_STATE_HOME"] = home
        subprocess.run([*MIGD, "apply", "-c", "all-1g.10gb"], check=True, capture_output=True)
        figures = {"every slice free": added()}
        for _ in range(SLICES - 1):
            lease_one(jobs)
        figures["only the last slice free"] = added()
    for what, seconds in figures.items():
        print(f"{f'migd run, {what}':52}{seconds:9.3f} s    (target: under {TARGET:g})")
    return max(figures.values()) >= TARGET


if __name__ == "__main__":
    sys.exit(main())
