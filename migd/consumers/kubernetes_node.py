"""migd's marks on the Node: the cordon and the pause. Each is on disk before it is made, and only those go back."""

from dataclasses import replace
from typing import TYPE_CHECKING

from migd.core import pods
from migd.core.errors import MigdError
from migd.edges import log, store
from migd.edges.host import Host
from migd.edges.kubestore import Cordon, Pause
from migd.formats.kubeobjects import MANAGER, Json, Node

if TYPE_CHECKING:
    from migd.edges.kubeapi import Api

# The journal cannot tell whether a crash came before or after the patch. This, set in the same patch, can.
CORDON_MARK = "migd/cordon"


def cordon(host: Host, api: "Api") -> bool:
    """Says whether it had to."""
    made = False

    def patch_for(node: Node) -> Json | None:
        nonlocal made
        made = not node.cordoned
        if not made:
            return None
        _journal(host, Cordon(owed=True))
        return {"metadata": {"annotations": {CORDON_MARK: "changing the MIG layout"}}, "spec": {"unschedulable": True}}

    api.edit_node(patch_for)
    if made:
        log.info(f"cordoned {api.node_name}")
    return made


def uncordon(host: Host, api: "Api") -> None:
    def patch_for(node: Node) -> Json | None:
        if CORDON_MARK not in node.annotations:
            return None
        unmark = {"metadata": {"annotations": {CORDON_MARK: None}}}
        # Somebody may have lifted migd's cordon and made one of their own, which leaves the mark where it is.
        return unmark | {"spec": {"unschedulable": None}} if node.cordoned_by <= {MANAGER} else unmark

    if not api.edit_node(patch_for).cordoned:
        log.info(f"uncordoned {api.node_name}")
    store.save(host, Cordon())


def pause(host: Host, api: "Api", record: Pause) -> None:
    """`record` has the labels that an earlier run left paused."""

    def patch_for(node: Node) -> Json | None:
        keys = pods.to_pause(node.labels)
        _journal(host, replace(record, labels=sorted({*record.labels, *keys})))
        return {"metadata": {"labels": dict.fromkeys(keys, pods.PAUSED)}} if keys else None

    api.edit_node(patch_for)


def resume(api: "Api", paused: list[str]) -> None:
    def patch_for(node: Node) -> Json | None:
        changes = pods.resumed(node.labels, paused)
        return {"metadata": {"labels": changes}} if changes else None

    api.edit_node(patch_for)


def _journal(host: Host, record: store.Record) -> None:
    if not store.save(host, record):
        raise MigdError(f"cannot write {host.path(record.PATHS[0])}, so nothing that migd did could be taken back")
