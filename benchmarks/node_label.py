"""Measures the node label on a real cluster, and exits 1 if a figure misses its target.

docs/reference/performance.md has the method. The cluster is that of the system tests, with kubelet's usual periods.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import misses, report

from tests.guests.control_plane import NODE
from tests.guests.gpu_node import build
from tests.guests.kube_node import LABEL, KubeNode, kube_node
from tests.support.waiting import eventually

CHANGES = int(os.environ.get("CHANGES", 15))
STATUS_PERIOD = 10.0  # kubelet reports its devices this often
IDLE_SECONDS = 130  # long enough for the watch to be renewed twice


def seconds_to_success(node: KubeNode, layout: str) -> float:
    """A watch sees `success` at once, where polling would be late and would load the cluster."""
    watch = f"kubectl get node {NODE} --watch --no-headers --request-timeout=120s -L {LABEL},{LABEL}.state"
    command = [*node.enter(), "sh", "-c", f"echo $$; exec {watch}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        pid = int(watcher.stdout.readline())
        watcher.stdout.readline()
        began = time.perf_counter()
        node.label(f"{LABEL}={layout}")
        for state in ("pending", "success"):  # the last change's `success` stands for a moment
            next(line for line in watcher.stdout if line.split()[-2:] == [layout, state])
        took = time.perf_counter() - began
        node.sh(f"kill {pid}")
    if not node.serves(layout):
        raise SystemExit(f"`success` came before the node offered {layout}")
    return took


def megabytes(node: KubeNode) -> float:
    """Over every process of the unit."""
    pids = node.sh("cat /sys/fs/cgroup/system.slice/migd.service/cgroup.procs").split()
    sums = [node.path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    return sum(int(each.partition("\nPss:")[2].split()[0]) for each in sums) * 1024 / 1e6


def main() -> int:
    rng, times = random.Random(0), []
    with tempfile.TemporaryDirectory() as folder, kube_node(Path(folder, "guest"), build("deb", folder)) as node:
        node.add_plugin()
        node.configure(f"MIGD_NODE_LABEL={LABEL}")
        eventually(lambda: node.shows("success"))
        for number in range(CHANGES):
            time.sleep(rng.uniform(0, STATUS_PERIOD))  # or each change would begin just after a report
            times.append(seconds_to_success(node, ("large", "small")[number % 2]))
        print(f"{CHANGES} changes took {min(times):.1f} to {max(times):.1f} s; load average {os.getloadavg()[1]:.1f}")
        report("from the label to success, median", statistics.median(times), "s", 15)
        time.sleep(IDLE_SECONDS)
        report("idle daemon with its watch, PSS", megabytes(node), "MB", 60)
    print("missed:", "; ".join(misses) or "nothing")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
