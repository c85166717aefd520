"""Showing on the Node how the selection stands: NVIDIA's state label, a condition, and events."""

import time
from collections.abc import Mapping

from migd.core.errors import MigdError
from migd.core.nodestate import CONDITION, Shown, shown
from migd.core.settings import ENVIRONMENT
from migd.core.state import State, Verdict, judge
from migd.edges import conf, files, kubestore, log, store, sysfs
from migd.edges.host import Host
from migd.edges.kubeapi import Api, Conflict, timestamp
from migd.flow import drain, facts, inputs
from migd.formats.kubeobjects import Json, Node

RETRY = 5.0  # after the API has refused a write, and between looks for NVIDIA's MIG manager
_RECORDS = (store.Verdict, store.Drained, store.Unready, store.Applied, kubestore.WatchTrouble)


class Mirror:
    def __init__(self, host: Host, api: Api, key: str, environment: Mapping[str, str]) -> None:
        self._host, self._api, self._state_key, self._environment = host, api, f"{key}.state", environment
        self._settings = conf.load_settings(host, environment)
        self._node: Node | None = None
        self._stamps: conf.Stamps | None = None
        self._wanted: Shown | None = None
        self._not_before = 0.0

    def see(self, node: Node | None) -> None:
        """The Node as the watch has it, or None while that is out of reach."""
        self._node = node

    def update(self) -> None:
        """Costs a few stat calls unless something has changed. What others remove or overwrite is put back."""
        node = self._node
        if not node or time.monotonic() < self._not_before:
            return
        wanted = self._how_it_stands()
        old = node.conditions.get(CONDITION, {})
        is_news = any(old.get(field) != value for field, value in wanted.condition.items())
        if not is_news and node.labels.get(self._state_key) == wanted.state:
            return
        try:
            if not is_news and any(pod.is_rival and not pod.finished for pod in self._api.pods()):
                # It writes the same label. Putting ours back at once would hide from scripts what it is doing.
                self._not_before = time.monotonic() + RETRY
                return
            # For this very version of the Node, so that `success` is never written beside a label not yet seen.
            self._node = self._api.patch_status(node, self._patch(wanted, old))
            if is_news:
                self._api.send_event(node, wanted.reason, wanted.message, warning=wanted.state == "failed")
        except Conflict:
            self._node = None  # the watch is about to bring the newer one
        except MigdError as error:
            log.warning(f"cannot show the state on the node: {error}")
            self._not_before = time.monotonic() + RETRY

    def _patch(self, wanted: Shown, old: Json) -> Json:
        now = timestamp()
        since = old.get("lastTransitionTime") if old.get("status") == wanted.condition["status"] else now
        condition = {**wanted.condition, "lastHeartbeatTime": now, "lastTransitionTime": since}
        return {"metadata": {"labels": {self._state_key: wanted.state}}, "status": {"conditions": [condition]}}

    def _how_it_stands(self) -> Shown:
        host = self._host
        stored = (files.stamp(host.path(path)) for record in _RECORDS for path in record.PATHS)
        stamps = (*conf.stamps(host, self._settings), *stored)
        if not self._wanted or stamps != self._stamps:
            self._stamps, self._settings = stamps, conf.load_settings(host, self._environment)
            selection = inputs.load_selection(host, self._settings)
            # A run stores its verdict while the node is still drained, so the drain is read on both sides.
            drained = drain.is_open(host)
            verdict = judge(facts.at_a_look(host, selection, None))
            drained = drained or drain.is_open(host)
            asked = kubestore.node_label(host, self._settings).value
            if asked and asked != selection.label:  # `success` would tell a script that its layout is there
                verdict = Verdict(State.FAILED, f"it is selected by {ENVIRONMENT} of the daemon, so {asked} is not")
            self._wanted = shown(selection.label, verdict, drained, self._awaits_driver() and not selection.problem)
        return self._wanted

    def _awaits_driver(self) -> bool:
        root = self._settings.driver_root
        return bool(root) and not (self._host.container_library(root) and sysfs.driver_identity(self._host))
