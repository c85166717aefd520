"""Stands in for the API server, kubelet and a device plugin of a simulated node.

The cluster settles between any two requests, so nothing here depends on time. tests/system has the real ones.
"""

import json
import socketserver
import threading
import uuid
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

import migd.daemon.cluster  # noqa: F401  (imported before the forks, so that each run need not)
from migd.sim.rules import profile_of

NODE = "gpu-1"
DEPLOY = "nvidia.com/gpu.deploy."
SWITCH = f"{DEPLOY}device-plugin"
KUBEADM = "/etc/kubernetes/kubelet.conf"


def protobuf(*fields):
    """Each field is a number, and a string or an encoded message."""

    def varint(number):
        return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)

    encoded = [(number, value.encode() if isinstance(value, str) else value) for number, value in fields]
    return b"".join(varint(8 * number + 2) + varint(len(value)) + value for number, value in encoded)


def pod(name, labels=None, owner=None, phase="Running", main=None, **spec):
    about = {"namespace": "ns", "name": name, "uid": str(uuid.uuid4()), "labels": labels or {}}
    about["ownerReferences"] = [{"kind": owner}] if owner else []
    spec = {"containers": [{"name": "main", **(main or {})}], **spec}
    return {"metadata": about, "spec": spec, "status": {"phase": phase, "startTime": "2026-01-01T00:00:00Z"}}


def _merge(into, patch):
    for key, value in patch.items():
        if isinstance(value, dict):
            _merge(into.setdefault(key, {}), value)
        elif value is None:
            into.pop(key, None)
        else:
            into[key] = value


class Cluster:
    def __init__(self, bench, plugin="operator", root="/var/lib/kubelet"):
        self.bench, self.root, self.plugin = bench, root, plugin
        about = {"name": NODE, "uid": "1", "resourceVersion": "1", "labels": {}, "annotations": {}}
        self.node = {"metadata": about, "spec": {}, "status": {"allocatable": {}}}
        self.labels, self.pods, self.configmap = about["labels"], {}, None
        self.offers, self.containers = {}, {}  # kubelet's: ids by resource, and an encoded container by pod
        self.writes, self.events, self.requests = [], [], []
        self.user, self.tokens = f"system:node:{NODE}", {"secret"}
        self.faults = set()  # "api", "kubelet", "plugin stays", "plugin is silent", "counts lag" and "cut"
        self.before_patch = lambda patch: None
        self.lock = threading.Condition(threading.RLock())
        self._listed, self._closed = False, False

        bench.write(f"{root}/pod-resources/.keep", "")
        socket = str(bench.host.path(f"{root}/pod-resources/kubelet.sock"))
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Api), socketserver.UnixStreamServer(socket, _Kubelet)]
        for server in self._servers:
            server.cluster = self
            server.handle_error = lambda *_: None  # a run that is killed drops its connections
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        self.kubelet = bench.holder(command="kubelet")
        self.write_kubeconfig(KUBEADM)
        if plugin == "operator":
            self.labels[SWITCH] = "true"
        self.settle()

    def close(self):
        self._closed = True
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def write_kubeconfig(self, path, **user):
        server = f"http://127.0.0.1:{self._servers[0].server_port}"
        parts = {"cluster": {"server": server}, "user": user or {"token": "secret"}}
        parts["context"] = {"cluster": "it", "user": "it"}
        lists = {f"{kind}s": [{"name": "it", kind: part}] for kind, part in parts.items()}
        return self.bench.write(path, json.dumps({"current-context": "it", **lists}))

    @property
    def cordoned(self):
        return self.node["spec"].get("unschedulable", False)

    @property
    def message(self):
        return self.node["status"].get("conditions", [{"message": ""}])[0]["message"]

    def edit(self, patch, manager="kubectl"):
        with self.lock:
            about = self.node["metadata"]
            if "unschedulable" in patch.get("spec", {}):
                about["managedFields"] = [{"manager": manager, "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}]
            _merge(self.node, patch)
            about["resourceVersion"] = str(int(about["resourceVersion"]) + 1)
            self.lock.notify_all()

    def label(self, labels):
        self.edit({"metadata": {"labels": labels}})

    def add(self, made):
        with self.lock:
            self.pods[made["metadata"]["name"]] = made
        return made

    def remove(self, name):
        with self.lock:
            self.pods.pop(name, None)
            self.containers.pop(name, None)

    def give(self, name, device, **how):
        """A pod with a device that it has not opened."""
        self.containers[name] = protobuf((1, "main"), (2, protobuf((1, "nvidia.com/gpu"), (2, device))))
        return self.add(pod(name, **how))

    def devices(self):
        found = defaultdict(list)
        for card in self.bench.sim.read()["cards"]:
            if not card["mode"]:
                found["nvidia.com/gpu"].append(card["uuid"])
            for instance in card["instances"]:
                name = f"nvidia.com/mig-{profile_of(card, instance['profile']).name}"
                found[name] += [each["uuid"] for each in instance["computes"]]
        return dict(found)

    def serves(self):
        """Whether the node takes pods, and none would fail for want of a device."""
        with self.lock:
            return not self.cordoned and self.offers == self.devices() and self._counts() == self._advertised()

    def settle(self):
        """What the DaemonSet controller, the plugin and kubelet would do in time."""
        wanted = self.plugin == "plain" or (self.plugin == "operator" and self.labels.get(SWITCH) == "true")
        about = self.pods.get("plugin", {}).get("metadata")
        if about and (not wanted or "deletionTimestamp" in about):
            about["deletionTimestamp"] = "2026-01-01T00:00:00Z"
            if "plugin stays" not in self.faults:
                del self.pods["plugin"]
                self.offers, self._listed = {}, False
        if wanted and "plugin" not in self.pods:
            operators = {"labels": {"app": "nvidia-device-plugin-daemonset"}, "nodeSelector": {SWITCH: "true"}}
            how = operators if self.plugin == "operator" else {"labels": {"name": "nvidia-device-plugin-ds"}}
            self.add(pod("plugin", owner="DaemonSet", **how))
        if wanted and not self._listed and "plugin is silent" not in self.faults:
            self.offers, self._listed = self.devices(), True
        if "counts lag" not in self.faults and self._counts() != self._advertised():
            self.edit({"status": {"allocatable": dict.fromkeys(self._advertised(), "0") | self._counts()}})

    def _counts(self):
        return {name: str(len(ids)) for name, ids in self.offers.items()}

    def _advertised(self):
        return {name: count for name, count in self.node["status"]["allocatable"].items() if count != "0"}

    def answer(self, method, path, body):
        if "selfsubjectreviews" in path:
            return 201, {"status": {"userInfo": {"username": self.user}}}
        if "/nodes/" in path and path.split("/")[4].partition("?")[0] != NODE:
            return 404, {"message": f"{path} not found"}
        if method == "PATCH":
            return self._patch(body)
        if method == "DELETE":
            name = path.rpartition("/")[2]
            uid = self.pods[name]["metadata"]["uid"]
            if (body or {}).get("preconditions", {}).get("uid", uid) != uid:
                return 409, {"message": "Precondition failed: UID in precondition"}
            self.writes.append(f"delete {name}")
            self.pods[name]["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
            return 200, {}
        if method == "POST":
            self.events.append(body)
            return 201, body
        if "/nodes/" in path:
            return 200, self.node
        items = self.pods.values() if "/pods" in path else filter(None, [self.watched(path)])
        return 200, {"metadata": {"resourceVersion": "1"}, "items": list(items)}

    def watched(self, path):
        return self.configmap if "/configmaps" in path else self.node

    def _patch(self, patch):
        self.before_patch(patch)
        version = patch["metadata"].pop("resourceVersion", None)
        if version not in (None, self.node["metadata"]["resourceVersion"]):
            return 409, {"message": "the object has been modified"}
        self.edit(patch, "migd")
        if "spec" in patch:
            self.writes.append("cordon" if self.cordoned else "uncordon")
        elif any(key.startswith(DEPLOY) for key in patch["metadata"].get("labels", ())):
            self.writes.append("resume" if "true" in patch["metadata"]["labels"].values() else "pause")
        return 200, self.node

    def changes(self, path):
        last = None
        while not self._closed and "api" not in self.faults:
            with self.lock:
                now = json.dumps(self.watched(path))
                if now == last:
                    self.lock.wait(0.05)
            if now not in (last, "null"):
                yield f'{{"type": "MODIFIED", "object": {now}}}\n{{"type": "BOOKMARK", "object": {{}}}}\n'
            last = now


class _Api(BaseHTTPRequestHandler):
    def do_GET(self):
        cluster = self.server.cluster
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        with cluster.lock:
            cluster.requests.append(f"{self.command} {self.path}")
            cluster.settle()
            if "api" in cluster.faults:
                return
            if self.headers.get("Authorization", "").removeprefix("Bearer ") not in cluster.tokens:
                code, answer = 401, {"message": "Unauthorized"}
            else:
                code, answer = cluster.answer(self.command, self.path, body)
            parts = cluster.changes(self.path) if code == 200 and "watch=1" in self.path else [json.dumps(answer)]
        self.send_response(code)
        self.end_headers()
        for part in parts:
            self.wfile.write(part.encode())

    do_POST = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class _Kubelet(socketserver.BaseRequestHandler):
    def handle(self):
        cluster, connection = self.server.cluster, H2Connection(H2Configuration(client_side=False))
        connection.initiate_connection()
        while "kubelet" not in cluster.faults and (data := self.request.recv(4096)):
            for event in connection.receive_data(data):
                if isinstance(event, events.RequestReceived):
                    message = self._message(cluster, dict(event.headers)[b":path"].decode())
                    connection.send_headers(1, [(":status", "200")])
                    connection.send_data(
                        1, len(message).to_bytes(5, "big") + (b"" if "cut" in cluster.faults else message)
                    )
                    connection.send_headers(1, [("grpc-status", "0")], end_stream=True)
            with suppress(BrokenPipeError):
                self.request.sendall(connection.data_to_send())

    def _message(self, cluster, method):
        with cluster.lock:
            cluster.settle()
            if method.endswith("/List"):
                pods = cluster.containers.items()
                return protobuf(*((1, protobuf((1, name), (2, "ns"), (3, each))) for name, each in pods))
            ids = [(name, each) for name, listed in cluster.offers.items() for each in listed]
            return protobuf(*((1, protobuf((1, name), (2, each))) for name, each in ids))
