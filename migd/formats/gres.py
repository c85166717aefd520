"""A node's GPUs as Slurm's gres.conf lists them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from migd.core.errors import MigdError

Gpus = Sequence[Mapping[str, Any]]  # as in `migd status --json`


def records(gpus: Gpus) -> list[tuple[str, list[str]]]:
    """The type and device files of everything that a job can be given. Types are named as Slurm detects them."""
    found = []
    for gpu in gpus:
        if gpu["lost"]:
            continue
        name, parent = re.sub(r"[^a-z0-9_.+-]", "_", gpu["name"].lower()), f"/dev/nvidia{gpu['minor']}"
        if gpu["minor"] is None or any(len(each["files"]) != 2 for each in gpu["slices"] if each["uuid"]):
            raise MigdError(f"the driver does not tell the device files of GPU {gpu['index']}")
        if not gpu["mig"]:
            found.append((name, [parent]))
        found += [
            (f"{name.partition('-')[0]}_{each['profile']}", [parent, *each["files"]])
            for each in gpu["slices"]
            if each["uuid"]
        ]
    return found


def counts(gpus: Gpus) -> dict[str, int]:
    return dict(Counter(kind for kind, _ in records(gpus)))


def summary(gpus: Gpus) -> str:
    """The value of `Gres=` in slurm.conf."""
    return ",".join(f"gpu:{kind}:{count}" for kind, count in counts(gpus).items())


def render(gpus: Gpus) -> str:
    lines = [f"# In slurm.conf: Gres={summary(gpus)}"]
    lines += [
        f"Name=gpu Type={kind} {'MultipleFiles' if len(files) > 1 else 'File'}={','.join(files)}"
        for kind, files in records(gpus)
    ]
    return "\n".join(lines) + "\n"
