"""The Kubernetes API, as far as kubelet's own credentials reach: this Node, its pods, events and one ConfigMap."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx

from migd.core import outage
from migd.core.errors import MigdError
from migd.core.outage import Outage
from migd.core.pods import Pod
from migd.core.settings import Settings
from migd.edges import kubeconfig, kubelet
from migd.edges.host import Host
from migd.formats import kubeobjects
from migd.formats.kubeobjects import MANAGER, Json, Node

# A connection that dies in silence shows only when a watch outlives this. Each new one reads the credentials anew.
WATCH_SECONDS = 60
PATCH_TRIES = 10  # kubelet and the controllers write the Node too, but not ten times in a row

_MERGE, _STRATEGIC = "application/merge-patch+json", "application/strategic-merge-patch+json"


class Conflict(MigdError):
    """The object has changed since it was read."""


class NotFound(MigdError):
    pass


class Api:
    """It connects at the first call. Every method raises Outage, or another MigdError if the server refuses."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self._host, self._settings = host, settings
        self._client: httpx.Client | None = None
        self._node_name = ""

    def close(self) -> None:
        """The name is forgotten too: one that was found before kubelet had started may be only the host's."""
        if self._client:
            self._client.close()
        self._client, self._node_name = None, ""

    @property
    def node_name(self) -> str:
        self._node_name = self._node_name or self._find_node_name()
        return self._node_name

    def _find_node_name(self) -> str:
        """A node's credentials name it, whether they are a certificate or a token. The host's name may differ."""
        question = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        answer = self._send("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", question)
        # Before Kubernetes 1.28 the question is forbidden, in a message that names the user all the same.
        if named := re.search(r"system:node:([a-z0-9.-]+)", answer.text):
            return named[1]
        if answer.status_code not in (httpx.codes.FORBIDDEN, httpx.codes.NOT_FOUND):
            _check(answer)
        running = kubelet.find(self._host)
        return (running.flag("hostname-override") or running.flag("node-name") or os.uname().nodename).lower()

    def node(self) -> Node:
        return kubeobjects.node(self._call("GET", f"/api/v1/nodes/{self.node_name}"))

    def edit_node(self, patch_for: Callable[[Node], Json | None]) -> Node:
        """Apply the merge patch that `patch_for` makes of the Node, and only to that very version of it."""
        for _ in range(PATCH_TRIES):
            node = self.node()
            if not (patch := patch_for(node)):
                return node
            try:
                return self._patch(node, "", patch, _MERGE)
            except Conflict:
                continue
        raise MigdError(f"cannot change the node {self.node_name}, as others keep changing it")

    def patch_status(self, node: Node, patch: Json) -> Node:
        """Conditions are merged by type. Labels may come along, so that both change at once. May raise Conflict."""
        return self._patch(node, "/status", patch, _STRATEGIC)

    def _patch(self, node: Node, part: str, patch: Json, kind: str) -> Node:
        patch = patch | {"metadata": patch.get("metadata", {}) | {"resourceVersion": node.version}}
        path = f"/api/v1/nodes/{node.name}{part}?fieldManager={MANAGER}"
        return kubeobjects.node(self._call("PATCH", path, patch, kind))

    def pods(self) -> list[Pod]:
        listed = self._call("GET", f"/api/v1/pods?fieldSelector=spec.nodeName={self.node_name}")
        return [kubeobjects.pod(each) for each in listed["items"]]

    def delete(self, pod: Pod) -> None:
        """That very pod, and not a later one of its name."""
        options = {"preconditions": {"uid": pod.uid}}
        try:
            self._call("DELETE", f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}", options)
        except (NotFound, Conflict):
            return

    def send_event(self, node: Node, reason: str, message: str, warning: bool) -> None:
        now = timestamp()
        event = {
            "metadata": {"generateName": f"{node.name}-"},
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": "migd", "host": node.name},
            "reportingComponent": "migd",
            "reportingInstance": node.name,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        self._call("POST", "/api/v1/namespaces/default/events", event)

    def watch(self, collection: str, name: str) -> Iterator[Json | None]:
        """An object as it is, None if there is none, and then as it changes, for WATCH_SECONDS.

        Each watch begins with a list of that one object, so that none depends on a version from before an outage.
        """
        query = f"/api/v1/{collection}?fieldSelector=metadata.name={name}"
        listed = self._call("GET", query)
        yield next(iter(listed["items"]), None)
        query += f"&watch=1&resourceVersion={listed['metadata']['resourceVersion']}&timeoutSeconds={WATCH_SECONDS}"
        patience = httpx.Timeout(kubeconfig.TIMEOUT.connect, read=WATCH_SECONDS + 10)
        with self._connection() as client, client.stream("GET", query, timeout=patience) as response:
            if not response.is_success:
                response.read()
                _check(response)
            for event in map(json.loads, _lines(response)):
                if event["type"] == "ERROR":  # such as a version that is too old, inside an answer of 200
                    return
                if event["type"] != "BOOKMARK":
                    yield None if event["type"] == "DELETED" else event["object"]

    def _call(self, method: str, path: str, body: Json | None = None, kind: str = "application/json") -> Json:
        response = self._send(method, path, body, kind)
        _check(response)
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            raise Outage(f"{outage.API}: {response.url.host} does not answer in JSON") from None

    def _send(self, method: str, path: str, body: Json | None, kind: str = "application/json") -> httpx.Response:
        was_connected = self._client is not None
        with self._connection() as client:
            response = client.request(method, path, json=body, headers={"Content-Type": kind})
        if response.status_code == httpx.codes.UNAUTHORIZED:
            self.close()
            if was_connected:  # the token has expired since, or the certificate has been replaced
                return self._send(method, path, body, kind)
        return response

    @contextmanager
    def _connection(self) -> Iterator[httpx.Client]:
        client = self._client = self._client or kubeconfig.connect(self._host, self._settings)
        try:
            yield client
        except (httpx.HTTPError, OSError, json.JSONDecodeError) as error:
            self.close()
            raise Outage(f"{outage.API} at {client.base_url}: {error or type(error).__name__}") from None


def timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own `iter_lines` also splits at Unicode's line breaks, which a ConfigMap may hold."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines


def _check(response: httpx.Response) -> None:
    if response.is_success:
        return
    try:
        message = response.json()["message"]
    except (ValueError, KeyError, TypeError):
        message = response.reason_phrase
    if response.is_server_error or response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.TOO_MANY_REQUESTS):
        raise Outage(f"{outage.API}: it answers {response.status_code}, {message}")
    kinds: dict[int, type[MigdError]] = {httpx.codes.CONFLICT: Conflict, httpx.codes.NOT_FOUND: NotFound}
    raise kinds.get(response.status_code, MigdError)(f"the Kubernetes API refuses: {message}")
