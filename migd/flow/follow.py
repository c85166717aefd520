"""Following the cluster: store the node's label and the ConfigMap as they change, and have the mirror report back.

This runs in a process of its own. The daemon's loop only sees the stored files change, as it sees the conf change.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum
from typing import NamedTuple, NoReturn

from migd.core.errors import MigdError
from migd.core.settings import Settings
from migd.edges import kubestore, log, store
from migd.edges.host import Host
from migd.edges.kubeapi import Api
from migd.flow.mirror import Mirror
from migd.formats import kubeobjects
from migd.formats.kubeobjects import Json

TICK = 0.5  # between looks at the stored verdict
RECONNECT = (1.0, 2.0, 3.0, 5.0)  # few requests even from a large cluster, and still prompt after an outage


class Subject(Enum):
    NODE = "node"
    CONFIGMAP = "configmap"


class Sighting(NamedTuple):
    subject: Subject
    data: Json | None = None  # None: there is no such object
    trouble: str = ""  # why it cannot be seen, which means "keep"


def follow(host: Host, settings: Settings) -> NoReturn:
    """One thread waits on each watch. This one does all the writing, so a label is stored before it is answered."""
    sightings: queue.SimpleQueue[Sighting] = queue.SimpleQueue()
    key, configmap = kubestore.followed_label(settings), kubestore.followed_configmap(settings)
    namespace, _, name = configmap.partition("/")
    watches: dict[Subject, Callable[[Api], Iterator[Json | None]]] = {}
    if key:
        watches[Subject.NODE] = lambda api: api.watch("nodes", api.node_name)
    if configmap:
        watches[Subject.CONFIGMAP] = lambda api: api.watch(f"namespaces/{namespace}/configmaps", name)
    threads = [
        threading.Thread(target=_watch, args=(Api(host, settings), *each, sightings.put), daemon=True)
        for each in watches.items()
    ]
    store.save(host, kubestore.WatchTrouble())
    for thread in threads:
        thread.start()

    mirror, unheard = Mirror(host, Api(host, settings), key, os.environ), set(watches)
    while all(thread.is_alive() for thread in threads):
        try:
            sighting = sightings.get(timeout=TICK)
        except queue.Empty:
            pass
        else:
            unheard.discard(sighting.subject)
            _take_in(host, settings, sighting, mirror)
        # Until the ConfigMap has been heard of, a label that it defines would be reported as unknown.
        if not unheard and sightings.empty():
            mirror.update()
    raise MigdError("a watch of the cluster has ended unexpectedly")


def _watch(
    api: Api, subject: Subject, watch: Callable[[Api], Iterator[Json | None]], tell: Callable[[Sighting], None]
) -> NoReturn:
    failures = 0
    while True:
        began = time.monotonic()
        try:
            for data in watch(api):
                tell(Sighting(subject, data))
            failures = 0
        except MigdError as error:
            tell(Sighting(subject, trouble=str(error)))
            failures += 1
        api.close()
        # Even a watch that ends cleanly must not be repeated at full speed, should it end at once.
        time.sleep(max(0.0, began + RECONNECT[min(failures, len(RECONNECT) - 1)] - time.monotonic()))


def _take_in(host: Host, settings: Settings, sighting: Sighting, mirror: Mirror) -> None:
    data, trouble = sighting.data, sighting.trouble
    if sighting.subject is Subject.NODE:
        # A Node that is deleted, to be registered again, has not lost its label on purpose.
        node = kubeobjects.node(data) if data else None
        if node:
            value = node.labels.get(settings.node_label, "")
            store.save(host, kubestore.NodeLabel(settings.node_label, value, node.name))
        else:
            trouble = f"the node label {settings.node_label} is not followed: {trouble or 'the node is not registered'}"
        mirror.see(node)
    elif trouble:
        trouble = f"the ConfigMap {settings.configmap} is not followed: {trouble}"
    else:
        store.save(host, kubestore.ConfigMap(settings.configmap, kubeobjects.layout_files(data) if data else {}))
        trouble = "" if data else f"the ConfigMap {settings.configmap} does not exist"
    _note_trouble(host, sighting.subject, trouble)


def _note_trouble(host: Host, subject: Subject, trouble: str) -> None:
    old = store.load(host, kubestore.WatchTrouble)
    new = replace(old, node=trouble) if subject is Subject.NODE else replace(old, configmap=trouble)
    if new == old:
        return
    store.save(host, new)
    log.forget_warnings(except_for=[])
    if trouble:
        log.warning(trouble)
    else:
        log.info(f"following the {subject.value} again")
