"""What the tests of a Kubernetes node share."""

from tests.support.waiting import eventually

LABEL = "nvidia.com/mig.config"
STATE = f"{LABEL}.state"
MANAGED, LABELLED = "MIGD_KUBERNETES=yes", f"MIGD_NODE_LABEL={LABEL}"
IMPATIENT = {"MIGD_UNIT_TIMEOUT": "0.3"}
WHOLE_CHANGE = ["cordon", "pause", "resume", "uncordon"]


def slice_at(bench, start):
    return next(each for each in bench.card()["instances"] if each["start"] == start)["computes"][0]["uuid"]


def owes_nothing(bench):
    return not [*bench.host.root.rglob("kubernetes-*.json"), *bench.host.root.rglob("drained.json")]


def looks_again(cluster, times=8):
    """Wait until migd has asked the API that often, and so has had its chance to do the wrong thing."""
    seen = len(cluster.requests)
    eventually(lambda: len(cluster.requests) > seen + times)
