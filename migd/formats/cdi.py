"""Named slices as a spec of the Container Device Interface."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

KIND = "migd.local/slice"
NVIDIA_KIND = "nvidia.com/gpu"
OLDEST_VERSION = "0.5.0"  # the first in which a device's name may start with a digit


class Shared(NamedTuple):
    """What every container gets, whichever device it asks for: control nodes, libraries and hooks."""

    edits: Mapping[str, Any]
    version: str = OLDEST_VERSION


def shared_edits(data: bytes) -> Shared | None:
    """Those of NVIDIA's spec, or None for a spec of another kind. Raises ValueError if it cannot be read."""
    if NVIDIA_KIND.encode() not in data:
        return None
    import yaml

    try:
        is_json = data.lstrip().startswith(b"{")  # which may be indented with tabs, as YAML may not
        spec = json.loads(data) if is_json else yaml.load(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ValueError("it is neither YAML nor JSON") from None
    if not isinstance(spec, dict) or spec.get("kind") != NVIDIA_KIND:
        return None
    edits, version = spec.get("containerEdits") or {}, str(spec.get("cdiVersion"))
    if not isinstance(edits, dict) or not re.fullmatch(r"[0-9]+(\.[0-9]+){2}", version):
        raise ValueError("it is not a CDI spec")
    # The edits may use fields that only their own version allows.
    return Shared(edits, max(version, OLDEST_VERSION, key=lambda each: [*map(int, each.split("."))]))


def device_nodes(paths: Sequence[str]) -> dict[str, Any]:
    return {"deviceNodes": [{"path": path} for path in paths]}


def render(devices: Mapping[str, Sequence[str]], shared: Shared) -> bytes:
    """`devices` has the device files of each name."""
    spec = {
        "cdiVersion": shared.version,
        "kind": KIND,
        "devices": [{"name": name, "containerEdits": device_nodes(paths)} for name, paths in sorted(devices.items())],
        "containerEdits": shared.edits,
    }
    return f"{json.dumps(spec, indent=2, default=str)}\n".encode()
