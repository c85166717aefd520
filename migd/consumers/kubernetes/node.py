"""migd's marks on the Node: the cordon and the pause. Each is on disk before it is made, and only those go back."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from migd.consumers.kubernetes.objects import MANAGER, PAUSED, Json, KubeNode, resumed, to_pause
from migd.core.errors import MigdError
from migd.state import store
from migd.state.store import RUNTIME, STATE, Record
from migd.system import log
from migd.system.host import Host

if TYPE_CHECKING:
    from migd.consumers.kubernetes.api import Api

# What offered the devices before a pause.
PLUGIN_PAUSED = "paused"  # a plugin that goes and comes with its label
PLUGIN_STUCK = "stuck"  # such a plugin whose pod did not end, so that no GPU was changed
PLUGIN_OTHER = "other"

# The journal cannot tell whether a crash came before or after the patch. This, set in the same patch, can.
CORDON_MARK = "migd/cordon"


@dataclass
class Cordon(Record):
    """Written before migd cordons the node."""

    PATHS = (f"{STATE}/kubernetes-cordon.json", f"{RUNTIME}/kubernetes-cordon.json")
    owed: bool = False


@dataclass
class Pause(Record):
    """Written before migd pauses the operands, and removed once the node offers its devices again."""

    PATHS = (f"{STATE}/kubernetes-pause.json", f"{RUNTIME}/kubernetes-pause.json")
    process: str = ""  # the run that needs the pause, until it has done with the GPUs
    labels: list[str] = field(default_factory=list)  # those to resume
    restart_plugin: bool = False  # the pod of a plain device plugin or DRA driver is to be deleted
    deleted: list[str] = field(default_factory=list)  # the UIDs of those pods, once they are
    dra_driver: str = ""  # PLUGIN_PAUSED or PLUGIN_OTHER if there was one, and then its pod is awaited
    plugin: str = ""  # one of the three above, or empty if there was none, and then no devices are awaited
    strategy: str = ""  # the plugin's, if it is known: none, single or mixed
    unoffered: list[str] = field(default_factory=list)  # devices that it left out, on GPUs that do not change
    resumed: float = 0.0  # when the wait for the devices began, on the wall clock


@dataclass
class PluginRefusal(Record):
    """The last goal that a run refused for the plugin's sake. The boot cannot ask, and must not apply it either."""

    PATHS = (f"{STATE}/kubernetes-refusal.json", f"{RUNTIME}/kubernetes-refusal.json")
    strategy: str = ""
    goal: list[str] = field(default_factory=list)  # a line for each GPU


def cordon(host: Host, api: "Api") -> bool:
    """Says whether it had to."""
    made = False

    def patch_for(node: KubeNode) -> Json | None:
        nonlocal made
        made = not node.cordoned
        if not made:
            return None
        journal(host, Cordon(owed=True))
        return {"metadata": {"annotations": {CORDON_MARK: "changing the MIG layout"}}, "spec": {"unschedulable": True}}

    api.edit_node(patch_for)
    if made:
        log.info(f"cordoned {api.node_name}")
    return made


def uncordon(host: Host, api: "Api") -> None:
    def patch_for(node: KubeNode) -> Json | None:
        if CORDON_MARK not in node.annotations:
            return None
        unmark = {"metadata": {"annotations": {CORDON_MARK: None}}}
        # Somebody may have lifted migd's cordon and made one of their own, which leaves the mark where it is.
        return unmark | {"spec": {"unschedulable": None}} if node.cordoned_by <= {MANAGER} else unmark

    if not api.edit_node(patch_for).cordoned:
        log.info(f"uncordoned {api.node_name}")
    store.save(host, Cordon())


def pause_operands(host: Host, api: "Api", switches: Collection[str]) -> None:
    """Adds to the stored Pause, which may have labels that an earlier run left paused."""
    record = store.load(host, Pause)

    def patch_for(node: KubeNode) -> Json | None:
        keys = to_pause(node.labels, switches)
        journal(host, replace(record, labels=sorted({*record.labels, *keys})))
        return {"metadata": {"labels": dict.fromkeys(keys, PAUSED)}} if keys else None

    api.edit_node(patch_for)


def resume_operands(api: "Api", paused: list[str]) -> None:
    def patch_for(node: KubeNode) -> Json | None:
        changes = resumed(node.labels, paused)
        return {"metadata": {"labels": changes}} if changes else None

    api.edit_node(patch_for)


def journal(host: Host, record: store.Record) -> None:
    if not store.save(host, record):
        raise MigdError(f"cannot write {host.path(record.PATHS[0])}, so nothing that migd did could be taken back")
