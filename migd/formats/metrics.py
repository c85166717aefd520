"""The state of the node in Prometheus's text format."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from migd.core.seen import SeenGpu
from migd.core.verdict import ConditionKind, State


class MetricValues(NamedTuple):
    in_place: bool = False
    needs_gpus: bool = True
    conditions: Sequence[str] = ()  # the kind of each
    absent: int = 0  # cards that have left the bus, and are not ignored
    absent_and_ignored: int = 0
    failures: int = 0
    failed_looks: int = 0
    last_look: float = 0.0
    last_apply: float = 0.0
    last_seconds: float = 0.0
    heartbeat: float = 0.0
    pool_jobs: Sequence[tuple[int, str]] = ()  # the GPU and the profile of each
    pool_waiting: int = 0


def render(label: str, state: State, gpus: Sequence[SeenGpu], figures: MetricValues) -> str:
    ours = [gpu for gpu in gpus if not gpu.ignored]
    lost, unreadable = sum(bool(gpu.lost) for gpu in ours), sum(bool(gpu.unreadable) for gpu in ours)
    ignored = len(gpus) - len(ours) + figures.absent_and_ignored
    empty = sum(gpu.mig is True and not gpu.devices and not gpu.pool for gpu in ours)
    # With nothing selected the GPUs may never have been read, and a node with none is not meant to have any.
    is_known = bool(gpus) or figures.needs_gpus
    usable: list[tuple[dict[str, object], float]] = [({}, len(ours) - lost - unreadable - empty)] if is_known else []
    slices = Counter((gpu.index, slice_.profile) for gpu in gpus for slice_ in gpu.slices if slice_.uuid)
    jobs = Counter(figures.pool_jobs)
    conditions: list[tuple[dict[str, object], float]] = [
        ({"kind": kind.value}, kind.value in figures.conditions) for kind in ConditionKind
    ]
    families: list[tuple[str, str, list[tuple[dict[str, object], float]]]] = [
        ("status_info", "The selected label and how it stands.", [({"label": label, "state": state.value}, 1)]),
        ("layout_in_place", "1 if the GPUs are as selected, or nothing is selected.", [({}, figures.in_place)]),
        ("condition", "1 while the node has a fault of this kind.", conditions),
        ("waiting", "1 while a busy GPU holds up a change.", [({}, state is State.WAITING)]),
        ("reboot_needed", "1 if the change can only finish after a reboot.", [({}, state is State.REBOOT_NEEDED)]),
        ("slices", "MIG devices by GPU and profile.", [({"gpu": g, "profile": p}, n) for (g, p), n in slices.items()]),
        ("slice_name_info", "Each named slice, with its UUID and instance ids.", [(gpu, 1) for gpu in _named(gpus)]),
        ("gpus_usable", "GPUs that a program can use, whole or in slices.", usable),
        ("gpus_lost", "GPUs that the driver cannot reach, or that have left the bus.", [({}, lost + figures.absent)]),
        ("gpus_unreadable", "GPUs that are not lost, and on which a reading fails.", [({}, unreadable)]),
        ("gpus_ignored", "GPUs that MIGD_IGNORE_GPUS lists.", [({}, ignored)]),
        ("gpus_without_slices", "GPUs that have MIG on and no slice.", [({}, empty)]),
        ("pool_jobs", "Jobs in a pool.", [({"gpu": g, "profile": p}, n) for (g, p), n in jobs.items()]),
        ("pool_waiting", "Requests in a pool's line.", [({}, figures.pool_waiting)]),
        ("failures_total", "Runs that failed since boot.", [({}, figures.failures)]),
        ("failed_looks", "Checks for drift that have failed in a row.", [({}, figures.failed_looks)]),
        ("last_look_timestamp_seconds", "When the GPUs were last read.", [({}, figures.last_look)]),
        ("heartbeat_timestamp_seconds", "The daemon renews this every minute.", [({}, figures.heartbeat)]),
        ("last_apply_timestamp_seconds", "When a run last changed a GPU, or 0.", [({}, figures.last_apply)]),
        ("last_apply_duration_seconds", "How long that run took.", [({}, figures.last_seconds)]),
    ]
    lines = []
    for name, description, samples in families:
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP migd_{name} {description}", f"# TYPE migd_{name} {kind}"]
        lines += [f"migd_{name}{_labels(labels)} {round(value, 3)}" for labels, value in samples]
    return "\n".join(lines) + "\n"


def _named(gpus: Sequence[SeenGpu]) -> list[dict[str, object]]:
    return [
        {
            "name": slice_.name,
            "uuid": slice_.uuid,
            "profile": slice_.profile,
            "gpu": gpu.index,
            "gpu_uuid": gpu.uuid,
            "gpu_instance": slice_.gpu_instance,
            "compute_instance": slice_.compute_instance,
        }
        for gpu in gpus
        for slice_ in gpu.slices
        if slice_.name
    ]


def _labels(labels: Mapping[str, object]) -> str:
    escapes = {ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\n"}
    pairs = ",".join(f'{key}="{str(value).translate(escapes)}"' for key, value in labels.items())
    return pairs and f"{{{pairs}}}"
