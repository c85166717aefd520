"""The Kubernetes API, as far as kubelet's credentials reach: this Node, its pods and claims, events, a ConfigMap."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import yaml

from migd.consumers.kubernetes import kubeconfig, kubelet
from migd.consumers.kubernetes.objects import MANAGER, Json, KubeNode, Pod, claim_drivers, parse_node, parse_pod
from migd.core.errors import ClusterOutage, MigdError
from migd.core.settings import Settings
from migd.system.host import Host

# A connection that dies in silence shows only when a watch outlives this. Each new one reads the credentials anew.
WATCH_SECONDS = 60
PATCH_TRIES = 10  # kubelet and the controllers write the Node too, but not ten times in a row

_MERGE, _STRATEGIC = "application/merge-patch+json", "application/strategic-merge-patch+json"
_DRA_VERSIONS = ("v1", "v1beta2", "v1beta1", "v1alpha3")  # from Kubernetes 1.34 back to 1.31

API_AWAY = "cannot reach the Kubernetes API"
TIMEOUT = httpx.Timeout(10.0, connect=5.0)
EXEC_TIMEOUT = 20.0  # `aws eks get-token` takes a few seconds on a busy node


class Conflict(MigdError):
    """The object has changed since it was read."""


class NotFound(MigdError):
    pass


class Forbidden(MigdError):
    pass


class Api:
    """It connects at the first call. Every method raises ClusterOutage, or another MigdError if the server refuses."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self._host, self._settings = host, settings
        self._client: httpx.Client | None = None
        self._node_name = ""
        self._fresh_pods: list[Pod] = []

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

    def node(self) -> KubeNode:
        return parse_node(self._call("GET", f"/api/v1/nodes/{self.node_name}"))

    def edit_node(self, patch_for: Callable[[KubeNode], Json | None]) -> KubeNode:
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

    def patch_status(self, node: KubeNode, patch: Json) -> KubeNode:
        """Conditions are merged by type. Labels may come along, so that both change at once. May raise Conflict."""
        return self._patch(node, "/status", patch, _STRATEGIC)

    def _patch(self, node: KubeNode, part: str, patch: Json, kind: str) -> KubeNode:
        patch = patch | {"metadata": patch.get("metadata", {}) | {"resourceVersion": node.version}}
        path = f"/api/v1/nodes/{node.name}{part}?fieldManager={MANAGER}"
        return parse_node(self._call("PATCH", path, patch, kind))

    def pods(self, fresh: bool = False) -> list[Pod]:
        """From the server's cache, since a `fresh` list may have etcd read every pod of the cluster.

        The cache may lag, so a pod that the last fresh list had and the cache lacks is asked for by its name.
        """
        selector = f"fieldSelector=spec.nodeName={self.node_name}"
        if fresh:
            self._fresh_pods = self._list_pods(f"/api/v1/pods?{selector}")
            return list(self._fresh_pods)
        cached = self._list_pods(f"/api/v1/pods?{selector}&resourceVersion=0")
        # Once the cache has had a pod, its absence there means that it is gone.
        uids = {pod.uid for pod in cached}
        self._fresh_pods = [
            found
            for pod in self._fresh_pods
            if pod.uid not in uids
            for found in self._list_pods(f"/api/v1/namespaces/{pod.namespace}/pods?{selector},metadata.name={pod.name}")
        ]
        return cached + [pod for pod in self._fresh_pods if pod.uid not in uids]

    def _list_pods(self, query: str) -> list[Pod]:
        return [parse_pod(item) for item in self._call("GET", query)["items"]]

    def drivers_of_claim(self, namespace: str, name: str) -> set[str] | None:
        """None if it cannot be read. A node may read the claims of its own pods."""
        for version in _DRA_VERSIONS:
            path = f"/apis/resource.k8s.io/{version}/namespaces/{namespace}/resourceclaims/{name}"
            with suppress(NotFound, Forbidden):
                return claim_drivers(self._call("GET", path))
        return None

    def delete(self, pod: Pod) -> None:
        """That very pod, and not a later one of its name."""
        options = {"preconditions": {"uid": pod.uid}}
        try:
            self._call("DELETE", f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}", options)
        except (NotFound, Conflict):
            return

    def send_event(self, node: KubeNode, reason: str, message: str, warning: bool) -> None:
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
        watch_timeout = httpx.Timeout(TIMEOUT.connect, read=WATCH_SECONDS + 10)
        with self._connection() as client, client.stream("GET", query, timeout=watch_timeout) as response:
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
            raise ClusterOutage(f"{API_AWAY}: {response.url.host} does not answer in JSON") from None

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
        client = self._client = self._client or _connect(self._host, self._settings)
        try:
            yield client
        except (httpx.HTTPError, OSError, json.JSONDecodeError) as error:
            self.close()
            raise ClusterOutage(f"{API_AWAY} at {client.base_url}: {error or type(error).__name__}") from None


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
        raise ClusterOutage(f"{API_AWAY}: it answers {response.status_code}, {message}")
    kinds: dict[int, type[MigdError]] = {
        httpx.codes.CONFLICT: Conflict,
        httpx.codes.NOT_FOUND: NotFound,
        httpx.codes.FORBIDDEN: Forbidden,
    }
    raise kinds.get(response.status_code, MigdError)(f"the Kubernetes API refuses: {message}")


def _connect(host: Host, settings: Settings) -> httpx.Client:
    """Everything is read anew, so a rotated certificate or an expired token costs one more connection."""
    path = _kubeconfig_path(host, settings)
    try:
        return kubeconfig.client(host, path, TIMEOUT, min(settings.hook_timeout, EXEC_TIMEOUT))
    except yaml.YAMLError:  # its text would quote the file, which may hold a key
        raise ClusterOutage(f"{API_AWAY}: {path} is not valid YAML") from None
    except (MigdError, OSError, httpx.InvalidURL, ImportError) as error:  # the last is for SOCKS
        raise ClusterOutage(f"{API_AWAY}: cannot use {path}: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ClusterOutage(f"{API_AWAY}: cannot understand {path} or its credentials: {error!r}") from None


def _kubeconfig_path(host: Host, settings: Settings) -> Path:
    path = host.path(settings.kubeconfig) if settings.kubeconfig else kubelet.find(host).kubeconfig()
    if not path:
        raise ClusterOutage(f"{API_AWAY}: kubelet's kubeconfig is in none of the usual places; set MIGD_KUBECONFIG")
    return path
