"""The state of the node in Prometheus's text format."""

from collections import Counter
from collections.abc import Mapping, Sequence

from migd.core.seen import SeenGpu
from migd.core.verdict import State, Verdict


def render(
    label: str,
    verdict: Verdict,
    gpus: Sequence[SeenGpu],
    failures: int,
    last_apply: float,
    last_seconds: float,
) -> str:
    slices = Counter((gpu.index, slice_.profile) for gpu in gpus for slice_ in gpu.slices if slice_.uuid)
    state = verdict.state
    well = verdict.ready and state is not State.FALLBACK
    families: list[tuple[str, str, list[tuple[dict[str, object], float]]]] = [
        ("status_info", "The selected label and how it stands.", [({"label": label, "state": state.value}, 1)]),
        ("layout_in_place", "1 if the GPUs are as selected, or nothing is selected.", [({}, well)]),
        ("waiting", "1 while a busy GPU holds up a change.", [({}, state is State.WAITING)]),
        ("reboot_needed", "1 if the change can only finish after a reboot.", [({}, state is State.REBOOT_NEEDED)]),
        ("slices", "MIG devices by GPU and profile.", [({"gpu": g, "profile": p}, n) for (g, p), n in slices.items()]),
        ("slice_name_info", "Each named slice, with its UUID and instance ids.", [(gpu, 1) for gpu in _named(gpus)]),
        ("failures_total", "Runs that failed since boot.", [({}, failures)]),
        ("last_apply_timestamp_seconds", "When a run last changed a GPU; 0 if none since boot.", [({}, last_apply)]),
        ("last_apply_duration_seconds", "How long that run took.", [({}, last_seconds)]),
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
