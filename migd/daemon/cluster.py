"""Following the cluster: store the node's label and the ConfigMap, and show on the Node how the selection stands.

This runs in a process of its own. The daemon's loop only sees the stored files change, as it sees the conf change.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from enum import Enum
from typing import NamedTuple, NoReturn

from migd.consumers.kubernetes.api import Api, Conflict, timestamp
from migd.consumers.kubernetes.objects import Json, KubeNode, layout_files, parse_node
from migd.core.errors import MigdError, Trouble
from migd.core.settings import ENVIRONMENT, Settings
from migd.core.verdict import LayoutState, State, Verdict, judge
from migd.site.inputs import Inputs, Stamps, file_stamps
from migd.state import cluster as stored_cluster
from migd.state import drain as stored_drain
from migd.state import store
from migd.state.drain import Drained, Unready
from migd.state.faults import Crash, FailedSteps, Unread
from migd.state.node import Applied, StoredLayout
from migd.state.units import AwaitedUnits
from migd.status.conditions import recorded_verdict
from migd.system import files, log, sysfs
from migd.system.host import Host

CONDITION = "MIGLayoutReady"
MOST_CHARACTERS = 1000  # of a message; the API refuses a longer one in some kinds of event

RETRY = 5.0  # after the API has refused a write, and between looks for NVIDIA's MIG manager
_RECORDS = (
    StoredLayout,
    Drained,
    Unready,
    Applied,
    AwaitedUnits,
    Crash,
    FailedSteps,
    Unread,
    stored_cluster.WatchTrouble,
)

TICK = 0.5  # between looks at the stored verdict
RECONNECT = (1.0, 2.0, 3.0, 5.0)  # few requests even from a large cluster, and still prompt after an outage


class NodeStatus(NamedTuple):
    state: str | None  # None: no state label, since nothing is selected
    reason: str
    message: str

    @property
    def condition(self) -> dict[str, str]:
        status = "True" if self.state in ("success", None) else "False"
        return {"type": CONDITION, "status": status, "reason": self.reason, "message": self.message}


def node_status(label: str, verdict: Verdict, drained: bool, awaits_driver: bool) -> NodeStatus:
    """Scripts give up at `failed` and send pods at `success`, so all that passes with no help is `pending`."""
    state, why = verdict.state, verdict.summary(MOST_CHARACTERS - 100)
    passing = [Trouble.CLUSTER_AWAY, Trouble.NO_DRIVER] if awaits_driver else [Trouble.CLUSTER_AWAY]
    if state is State.UNSELECTED:
        return NodeStatus(None, "Unselected", "no layout is selected")
    if state.well and drained:
        word, state, why = "pending", State.APPLYING, "the node is drained for a change"
    elif state.well:
        word, why = "success", why or "in place"
    elif state is State.REBOOT_NEEDED:
        word = "rebooting"
    elif state.passing:
        word = "pending"
    elif state is State.FAILED and verdict.trouble in passing:
        word, state = "pending", State.WAITING
    else:
        word = "failed"
    message = ": ".join(filter(None, [label, why]))
    return NodeStatus(word, state.value.title().replace("-", ""), message[:MOST_CHARACTERS])


class NodeStatusWriter:
    def __init__(self, host: Host, api: Api, key: str, environment: Mapping[str, str]) -> None:
        self._host, self._api, self._state_key, self._environment = host, api, f"{key}.state", environment
        self._settings = Inputs(host, environment).daemon_settings
        self._node: KubeNode | None = None
        self._stamps: Stamps | None = None
        self._wanted: NodeStatus | None = None
        self._not_before = 0.0

    def see(self, node: KubeNode | None) -> None:
        """The Node as the watch has it, or None while that is out of reach."""
        self._node = node

    def update(self) -> None:
        """Costs a few stat calls unless something has changed. What others remove or overwrite is put back."""
        node = self._node
        if not node or time.monotonic() < self._not_before:
            return
        wanted = self._how_it_stands()
        old = node.conditions.get(CONDITION, {})
        has_changed = any(old.get(field) != value for field, value in wanted.condition.items())
        if not has_changed and node.labels.get(self._state_key) == wanted.state:
            return
        try:
            if not has_changed and any(pod.is_mig_manager and not pod.finished for pod in self._api.pods()):
                # It writes the same label. Putting ours back at once would hide from scripts what it is doing.
                self._not_before = time.monotonic() + RETRY
                return
            # For this very version of the Node, so that `success` is never written beside a label not yet seen.
            self._node = self._api.patch_status(node, self._patch(wanted, old))
            if has_changed:
                self._api.send_event(node, wanted.reason, wanted.message, warning=wanted.state == "failed")
        except Conflict:
            self._node = None  # the watch is about to bring the newer one
        except MigdError as error:
            log.warning(f"cannot show the state on the node: {error}")
            self._not_before = time.monotonic() + RETRY

    def _patch(self, wanted: NodeStatus, old: Json) -> Json:
        now = timestamp()
        since = old.get("lastTransitionTime") if old.get("status") == wanted.condition["status"] else now
        condition = {**wanted.condition, "lastHeartbeatTime": now, "lastTransitionTime": since}
        return {"metadata": {"labels": {self._state_key: wanted.state}}, "status": {"conditions": [condition]}}

    def _how_it_stands(self) -> NodeStatus:
        host = self._host
        stored = (files.stamp(host.path(path)) for record in _RECORDS for path in record.PATHS)
        stamps = (*file_stamps(host, self._settings), *stored)
        if not self._wanted or stamps != self._stamps:
            selection = Inputs(host, self._environment).selection
            self._stamps, self._settings = stamps, selection.settings
            # A run stores its verdict while the node is still drained, so the drain is read on both sides.
            drained = stored_drain.is_open(host)
            verdict = recorded_verdict(host, selection)
            drained = drained or stored_drain.is_open(host)
            asked = stored_cluster.node_label(host, self._settings).value
            if asked and asked != selection.label:  # `success` would tell a script that its layout is there
                why = f"it is selected by {ENVIRONMENT} of the daemon, so {asked} is not"
                verdict = judge(LayoutState(State.FAILED, why), verdict.faults)
            self._wanted = node_status(
                selection.label, verdict, drained, self._awaits_driver() and not selection.problem
            )
        return self._wanted

    def _awaits_driver(self) -> bool:
        root = self._settings.driver_root
        return bool(root) and not (self._host.container_library(root) and sysfs.driver_identity(self._host))


class Watched(Enum):
    NODE = "node"
    CONFIGMAP = "configmap"


class WatchEvent(NamedTuple):
    subject: Watched
    data: Json | None = None  # None: there is no such object
    trouble: str = ""  # why it cannot be seen, which means "keep"


def follow(host: Host, settings: Settings) -> NoReturn:
    """One thread waits on each watch. This one does all the writing, so a label is stored before it is answered."""
    events: queue.SimpleQueue[WatchEvent] = queue.SimpleQueue()
    key, configmap = stored_cluster.followed_label(settings), stored_cluster.followed_configmap(settings)
    namespace, _, name = configmap.partition("/")
    watches: dict[Watched, Callable[[Api], Iterator[Json | None]]] = {}
    if key:
        watches[Watched.NODE] = lambda api: api.watch("nodes", api.node_name)
    if configmap:
        watches[Watched.CONFIGMAP] = lambda api: api.watch(f"namespaces/{namespace}/configmaps", name)
    threads = [
        threading.Thread(target=_watch, args=(Api(host, settings), *watch, events.put), daemon=True)
        for watch in watches.items()
    ]
    store.save(host, stored_cluster.WatchTrouble())
    for thread in threads:
        thread.start()

    writer, unheard = NodeStatusWriter(host, Api(host, settings), key, os.environ), set(watches)
    while all(thread.is_alive() for thread in threads):
        try:
            event = events.get(timeout=TICK)
        except queue.Empty:
            pass
        else:
            unheard.discard(event.subject)
            _take_in(host, settings, event, writer)
        # Until the ConfigMap has been heard of, a label that it defines would be reported as unknown.
        if not unheard and events.empty():
            writer.update()
    raise MigdError("a watch of the cluster has ended unexpectedly")


def _watch(
    api: Api, subject: Watched, watch: Callable[[Api], Iterator[Json | None]], tell: Callable[[WatchEvent], None]
) -> NoReturn:
    failures = 0
    while True:
        began = time.monotonic()
        try:
            for data in watch(api):
                tell(WatchEvent(subject, data))
            failures = 0
        except MigdError as error:
            tell(WatchEvent(subject, trouble=str(error)))
            failures += 1
        api.close()
        # Even a watch that ends cleanly must not be repeated at full speed, should it end at once.
        time.sleep(max(0.0, began + RECONNECT[min(failures, len(RECONNECT) - 1)] - time.monotonic()))


def _take_in(host: Host, settings: Settings, event: WatchEvent, writer: NodeStatusWriter) -> None:
    data, trouble = event.data, event.trouble
    if event.subject is Watched.NODE:
        # A Node that is deleted, to be registered again, has not lost its label on purpose.
        node = parse_node(data) if data else None
        if node:
            value = node.labels.get(settings.node_label, "")
            store.save(host, stored_cluster.NodeLabel(settings.node_label, value, node.name))
        else:
            trouble = f"the node label {settings.node_label} is not followed: {trouble or 'the node is not registered'}"
        writer.see(node)
    elif trouble:
        trouble = f"the ConfigMap {settings.configmap} is not followed: {trouble}"
    else:
        store.save(host, stored_cluster.ConfigMap(settings.configmap, layout_files(data) if data else {}))
        trouble = "" if data else f"the ConfigMap {settings.configmap} does not exist"
    _note_trouble(host, event.subject, trouble)


def _note_trouble(host: Host, subject: Watched, trouble: str) -> None:
    old = store.load(host, stored_cluster.WatchTrouble)
    new = replace(old, node=trouble) if subject is Watched.NODE else replace(old, configmap=trouble)
    if new == old:
        return
    store.save(host, new)
    log.forget_warnings(except_for=[])
    if trouble:
        log.warning(trouble)
    else:
        log.info(f"following the {subject.value} again")
