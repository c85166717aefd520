"""A cluster that is out of reach. That passes by itself, so it is tried again soon and is no failure of a layout."""

from migd.core.errors import MigdError

API = "cannot reach the Kubernetes API"
KUBELET = "kubelet does not answer"
WATCH = "the daemon has not yet read the node's present label"


class Outage(MigdError):
    """Its message holds one of the three phrases above."""

    is_outage = True


def is_told_in(reason: str) -> bool:
    """For a stored verdict, which keeps only the text of its errors."""
    return any(phrase in reason for phrase in (API, KUBELET, WATCH))
