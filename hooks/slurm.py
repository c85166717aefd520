"""Keep Slurm in step: drain before a change, write the gres lines, and resume if slurm.conf agrees."""

import re
import socket
from functools import cache
from pathlib import Path

from migd.core.errors import MigdError
from migd.edges import files, store
from migd.edges.host import Host
from migd.edges.process import any_runs
from migd.formats import gres

from .common import dispatch, run

INCLUDE = Path(f"{store.STATE}/gres.conf")
MARK = "migd:"  # starts the reason of a drain that is migd's own


def node_is_up() -> bool:
    """False at boot, when there are no jobs and the controller may be out of reach."""
    return any_runs("slurmd", "slurmstepd")


@cache
def node_name() -> str:
    host = socket.gethostname().partition(".")[0]
    return next(iter(run("scontrol", "show", "aliases", host).split()), host)


def node_fields() -> dict[str, str]:
    shown = run("scontrol", "show", "node", node_name())
    return {key: found[1] for key in ("State", "Gres", "Reason") if (found := re.search(rf"(?m)^ +{key}=(.*)", shown))}


def update(*settings: str) -> None:
    run("scontrol", "update", f"NodeName={node_name()}", *settings)


def drain() -> None:
    # A node that someone else has taken out of service keeps their reason, and so is never resumed.
    if node_is_up() and not re.match(r"\S*(DRAIN|DOWN|FAIL)", node_fields().get("State", "")):
        update("State=DRAIN", f"Reason={MARK} changing the MIG layout")
        print(f"draining {node_name()}")


def inspect() -> None:
    if node_is_up():
        for job in run("squeue", "--all", "--noheader", f"--nodelist={node_name()}", "--format=%i of %u").splitlines():
            print(f"allocated Slurm job {job}")
        print("restart-unit slurmd.service")


def gpus() -> gres.Gpus:
    found = store.load(Host(), store.Seen).gpus
    if not found:
        raise MigdError("migd has recorded no GPUs")
    return found


def write_include() -> None:
    text = f"# Written by migd at each boot and change.\n{gres.render(gpus())}".encode()
    if not INCLUDE.exists() or INCLUDE.read_bytes() != text:
        files.write(INCLUDE, text)
        print(f"wrote {INCLUDE}")


def agrees(configured: str, actual: dict[str, int]) -> bool:
    """Whether a node's Gres= string, such as `gpu:a:2(S:0),gpu:b:1` or `gpu:3`, has these counts."""
    counts: dict[str, int] = {}
    for kind, count in re.findall(r"(?:^|,)gpu(?::([^:,(]+))?:(\d+)(?=[,(]|$)", configured):
        counts[kind] = counts.get(kind, 0) + int(count)
    return counts in (actual, {"": sum(actual.values())})


def undrain() -> None:
    if not (INCLUDE.exists() or node_is_up()):
        return
    node = node_fields()
    if not node.get("Reason", "").startswith(MARK):
        return
    if not agrees(node.get("Gres", ""), gres.counts(gpus())):
        needed = f"slurm.conf needs Gres={gres.summary(gpus())}"
        update("State=DRAIN", f"Reason={MARK} {needed}")
        raise MigdError(f"{node_name()} stays drained: {needed}")
    update("State=RESUME")
    print(f"resumed {node_name()}")


def main() -> None:
    dispatch({"drain": drain, "inspect": inspect, "post-apply": write_include, "undrain": undrain})
