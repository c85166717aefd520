"""Measures what `migd run` adds to a command, and exits 1 if a figure misses its target.

    run.py [THE migd OF 0.2.0]

docs/reference/performance.md has the method. The pool is measured in a guest of the system tests, which needs root.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from bench import misses, report

RUNS, ROUNDS = 21, 5
SLICES = 56
GPUS = "8xh100-80gb"
MIGD = [sys.executable, "-m", "migd"]
WITHOUT_THE_DRIVER = 0.2  # what 0.2.0, which asked the driver nothing, was allowed; it is measured if it is given
IDLE_SECONDS = 20
# A job is given what its caller's unit has, and a service has more of that.
CALLERS = {"a login": "runuser -l root -c", "a service": "systemd-run -q --wait --pipe -p MemoryMax=4G sh -c"}
# It asks what a lease does: the MIG devices of one GPU, and the processes on each.
BARE = """
import pynvml
from migd.sim.host import open_node
pynvml.nvmlLib = open_node("8xh100-80gb").nvml_library()
pynvml.nvmlInit()
gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
    device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)
    pynvml.nvmlDeviceGetUUID(device), pynvml.nvmlDeviceGetComputeRunningProcesses(device)
"""
# In the guest. It prints the median time of a job, less the time that the simulated driver took meanwhile.
TIMED = f"""
import os, pathlib, statistics, subprocess, time
driver, times = pathlib.Path("/run/fake-gpus-times"), []
for _ in range({RUNS}):
    driver.write_text("")
    began = time.perf_counter()
    subprocess.run(["migd", "run", "10gb", "--", "true"], check=True)
    times.append(time.perf_counter() - began - sum(map(float, driver.read_text().split())))
    while os.path.exists("/run/migd/pool-jobs.json"):
        time.sleep(0.05)
    time.sleep(0.2)
driver.unlink()
print(statistics.median(times))
"""


def median_seconds(argv: list[str]) -> float:
    times = []
    for _ in range(RUNS):
        began = time.perf_counter()
        subprocess.run(argv, check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def added_by_a_lease(migd: list[str]) -> tuple[float, float]:
    """With every slice free, and with only the last one free."""
    run = [*migd, "--simulate", GPUS, "run", "10gb", "--"]
    with tempfile.TemporaryDirectory() as home, ExitStack() as jobs:
        os.environ["XDG_STATE_HOME"] = home
        subprocess.run([*migd, "--simulate", GPUS, "apply", "-c", "all-1g.10gb"], check=True, capture_output=True)
        empty = median_seconds([*run, "true"])
        for _ in range(SLICES - 1):  # each ends when its input is closed
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            if not jobs.enter_context(
                subprocess.Popen([*run, "sh", "-c", "echo; exec cat"], **pipes)
            ).stdout.readline():
                sys.exit("a job got no lease")
        nothing = median_seconds(["true"])
        return empty - nothing, median_seconds([*run, "true"]) - nothing


def bare_script() -> float:
    with tempfile.TemporaryDirectory() as home:
        os.environ["XDG_STATE_HOME"] = home
        subprocess.run([*MIGD, "--simulate", GPUS, "apply", "-c", "all-1g.10gb"], check=True, capture_output=True)
        return median_seconds([sys.executable, "-c", BARE])


def measure_leases(released: list[str]) -> None:
    before = added_by_a_lease(released) if released else (WITHOUT_THE_DRIVER, WITHOUT_THE_DRIVER)
    bare = bare_script()
    print(f"a bare pynvml script takes {bare:.3f} s")
    cases = ("every slice free", "only the last slice free")
    for case, now, earlier in zip(cases, added_by_a_lease(MIGD), before, strict=True):
        report(f"a lease, {case}", now, "s", round(earlier + bare, 3))


def measure_the_pool(folder: Path) -> None:
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.guests.gpu_node import build
    from tests.guests.pool_node import PoolNode
    from tests.support.waiting import eventually

    guest = PoolNode(folder / "guest")
    try:
        guest.set_up(build("deb", folder), GPUS)
        guest.write("/root/timed.py", TIMED)
        times: dict[tuple[str, str], list[float]] = {}
        for _ in range(ROUNDS):  # in turns, since a shared machine's speed drifts
            for label in ("all-1g.10gb", "all-pool"):
                guest.sh(f"migd switch {label}; migd status --wait; migd run 10gb -- true")
                for caller, start in CALLERS.items():
                    times.setdefault((caller, label), []).append(float(guest.sh(f"{start} 'python3 /root/timed.py'")))
        for caller in CALLERS:
            leases, requests = times[caller, "all-1g.10gb"], times[caller, "all-pool"]
            print("by round:", *(f"{one:.3f}/{other:.3f}" for one, other in zip(leases, requests, strict=True)))
            lease, request = statistics.median(leases), statistics.median(requests)
            print(f"without the driver's time, a lease takes {lease:.3f} s and a request to the pool {request:.3f} s")
            report(f"a request to the pool from {caller}, against a lease", request / lease, "x", 1.5)

        job = "migd run --wait 10gb -- sh -c 'echo $CUDA_VISIBLE_DEVICES >>/run/jobs/given; exec sleep 3600'"
        guest.write("/run/jobs/many", f"for n in $(seq {SLICES // 2}); do {job} & done")
        guest.write("/run/jobs/given", "", 0o666)
        guest.sh("for user in ann ben; do setsid -f runuser -l $user -c 'sh /run/jobs/many' >/dev/null 2>&1; done")
        given = eventually(lambda: (lines := guest.ask("cat /run/jobs/given").split())[SLICES - 1 :] and lines, 600)
        report(f"slices shared among {SLICES} requests at once", SLICES - len(set(given)), "", 1)
        guest.sh("pkill -x sleep")
        eventually(lambda: not guest.path("/run/migd/pool-jobs.json").exists(), 120)

        service = guest.path(f"/proc/{guest.show('migd-pool', 'MainPID')}")
        time.sleep(2)
        began = int((service / "schedstat").read_text().split()[0])
        time.sleep(IDLE_SECONDS)
        used = int((service / "schedstat").read_text().split()[0]) - began
        report(f"the idle service's CPU in {IDLE_SECONDS} s", used / 1e6, "ms", 1)
        kibibytes = int((service / "status").read_text().partition("VmRSS:")[2].split()[0])
        report("the idle service's memory", kibibytes * 1024 / 1e6, "MB", 30)
    finally:
        guest.power_off()


def main() -> int:
    measure_leases(sys.argv[1:])
    if os.geteuid() == 0:
        with tempfile.TemporaryDirectory() as folder:
            measure_the_pool(Path(folder))
    else:
        print("the pool was not measured, since that needs root")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
