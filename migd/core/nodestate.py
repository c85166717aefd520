"""A verdict in the words of NVIDIA's MIG manager, for the Node's state label and condition. Pure."""

from typing import NamedTuple

from migd.core import outage
from migd.core.state import State, Verdict

CONDITION = "MIGLayoutReady"
MOST_CHARACTERS = 1000  # of a message; the API refuses a longer one in some kinds of event


class Shown(NamedTuple):
    state: str | None  # None: no state label, since nothing is selected
    reason: str
    message: str

    @property
    def condition(self) -> dict[str, str]:
        status = "True" if self.state in ("success", None) else "False"
        return {"type": CONDITION, "status": status, "reason": self.reason, "message": self.message}


def shown(label: str, verdict: Verdict, drained: bool, awaits_driver: bool) -> Shown:
    """Scripts give up at `failed` and send pods at `success`, so all that passes with no help is `pending`."""
    state, why = verdict.state, verdict.reason
    if state is State.UNSELECTED:
        return Shown(None, "Unselected", "no layout is selected")
    if state.well and drained:
        word, state, why = "pending", State.APPLYING, "the node is drained for a change"
    elif state.well:
        word, why = "success", why or "in place"
    elif state is State.REBOOT_NEEDED:
        word = "rebooting"
    elif state.passing:
        word = "pending"
    elif state is State.FAILED and (outage.is_told_in(why) or (awaits_driver and "NVIDIA driver" in why)):
        word, state = "pending", State.WAITING
    else:
        word = "failed"
    message = ": ".join(filter(None, [label, why.replace("\n", "; ")]))
    return Shown(word, state.value.title().replace("-", ""), message[:MOST_CHARACTERS])
