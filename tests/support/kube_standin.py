"""Stands in for the API server, kubelet, a device plugin and a DRA driver of a simulated node.

The cluster settles between any two requests, so nothing here depends on time. kube_contract.py holds each answer of
the API server and of kubelet to that of the real program. nvidia_plugin.py says what the plugin follows. The DRA pods
have the labels of NVIDIA/gpu-operator at a22dbf67 and of the chart of NVIDIA/k8s-dra-driver-gpu at 22407113.
"""

import json
import socketserver
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

import migd.daemon.cluster  # noqa: F401  (imported before the forks, so that each run need not)
from tests.support import nvidia_plugin

NODE = "gpu-1"
DEPLOY = "nvidia.com/gpu.deploy."
SWITCH = f"{DEPLOY}device-plugin"
DRA_SWITCH, DRA_DRIVER = f"{DEPLOY}dra-driver", "gpu.nvidia.com"
NOW = "2026-01-01T00:00:00Z"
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
    running = [{"name": spec["containers"][0]["name"], "ready": True, "state": {"running": {}}}]
    return {"metadata": about, "spec": spec, "status": {"phase": phase, "startTime": NOW, "containerStatuses": running}}


def _merge(into, patch):
    for key, value in patch.items():
        if isinstance(value, dict):
            _merge(into.setdefault(key, {}), value)
        elif value is None:
            into.pop(key, None)
        else:
            into[key] = value


class Cluster:
    def __init__(self, bench, plugin="operator", root="/var/lib/kubelet", strategy="mixed", stated=True):
        """A strategy that is not `stated` is in the plugin's config file, and so not in its pod."""
        self.bench, self.root, self.plugin, self.strategy, self.stated = bench, root, plugin, strategy, stated
        about = {"name": NODE, "uid": "1", "resourceVersion": "1", "labels": {}, "annotations": {}}
        self.node = {"metadata": about, "spec": {}, "status": {"allocatable": {}}}
        self.labels, self.pods, self.configmap = about["labels"], {}, None
        self.offers, self.containers = {}, {}  # kubelet's: ids by resource, and an encoded container by pod
        self.checkpointed, self.prepared, self.claims = [], [], {}
        self.daemon_sets = {}  # besides the plugin's: by name, the label that it selects on and what makes its pod
        self.uncached = set()  # the pods that the API server's cache has not heard of
        self.dra_version = "v1"
        self.writes, self.events, self.requests = [], [], []
        self.user, self.tokens = f"system:node:{NODE}", {"secret"}
        # "api", "kubelet", "plugin stays", "plugin is silent", "plugin crashes", "counts lag", "cut", "refused";
        # and "NAME stays" or "NAME crashes" for the pod of another DaemonSet
        self.faults = set()
        self.before_patch = lambda patch: None
        self.lock = threading.Condition(threading.RLock())
        self._listed, self._closed = False, False

        bench.write(f"{root}/pod-resources/.keep", "")
        socket = str(bench.host.path(f"{root}/pod-resources/kubelet.sock"))
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Api), socketserver.UnixStreamServer(socket, _Kubelet)]
        for server in self._servers:
            self._serve(server)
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

    @property
    def url(self):
        return f"http://127.0.0.1:{self._servers[0].server_port}"

    def serve_tls(self, context):
        """Gives the port at which the API now answers over TLS too."""
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Api)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        self._servers.append(server)
        self._serve(server)
        return server.server_port

    def _serve(self, server):
        server.cluster = self
        server.handle_error = lambda *_: None  # a run that is killed drops its connections
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()

    def write_kubeconfig(self, path, cluster=None, **user):
        parts = {
            "cluster": cluster or {"server": self.url, "insecure-skip-tls-verify": True},
            "user": user or {"token": "secret"},
        }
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
            if bool(patch.get("spec", {}).get("unschedulable", self.cordoned)) != self.cordoned:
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
            self.prepared = [claim for claim in self.prepared if claim["ClaimName"] != f"{name}-gpu"]
            self._write_dra_checkpoint()

    def give(self, name, device, **how):
        """A pod with a device that it has not opened."""
        self.containers[name] = protobuf((1, "main"), (2, protobuf((1, "nvidia.com/gpu"), (2, device))))
        return self.add(pod(name, **how))

    def checkpoint(self, name, container, device):
        """A pod whose device kubelet has in its file. Gives its UID."""
        uid = self._admit(self.add(pod(name)))
        given = {"PodUID": uid, "ContainerName": container, "ResourceName": "nvidia.com/gpu"}
        self.checkpointed.append(given | {"DeviceIDs": {"0": [device]}})
        saved = json.dumps({"Data": {"PodDeviceEntries": self.checkpointed}})
        self.bench.write(f"{self.root}/device-plugins/kubelet_internal_checkpoint", saved)
        return uid

    def claimant(self, name, driver=DRA_DRIVER, listed=True, **how):
        """A pod with a claim. kubelet has not `listed` one of an init container, nor any before 1.34."""
        made, claim = (
            pod(name, resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "gpu"}], **how),
            f"{name}-gpu",
        )
        made["status"]["resourceClaimStatuses"] = [{"name": "gpu", "resourceClaimName": claim}]
        self.claims[claim] = {"status": {"allocation": {"devices": {"results": [{"driver": driver}]}}}}
        shown = [(5, protobuf((2, claim), (4, protobuf((2, driver), (4, "gpu-0")))))] if listed else []
        self.containers[name] = protobuf((1, "main"), *shown)
        self.prepared.append({"ClaimName": claim, "PodUIDs": {self._admit(made): {}}, "DriverState": {driver: {}}})
        self._write_dra_checkpoint()
        return self.add(made)

    def _admit(self, made):
        name, uid = made["metadata"]["name"], made["metadata"]["uid"]
        for folder in (f"{self.root}/pods/{uid}", f"/var/log/pods/ns_{name}_{uid}"):
            self.bench.host.path(folder).mkdir(parents=True)
        return uid

    def _write_dra_checkpoint(self):
        saved = json.dumps({"Data": json.dumps({"ClaimInfoStateList": self.prepared or None})})
        self.bench.write(f"{self.root}/dra_manager_state", saved)

    def add_dra_driver(self, by_operator=True, container="gpus"):
        chart = {"labels": {"nvidia-dra-driver-gpu-component": "kubelet-plugin"}}
        how = {"nodeSelector": {DRA_SWITCH: "true"}} if by_operator else chart
        self._add_daemon_set(
            "dra",
            DRA_SWITCH if by_operator else None,
            lambda: self.add(pod("dra", owner="DaemonSet", main={"name": container}, **how)),
        )

    def add_claiming_operand(self, name, listed=True):
        how = {"owner": "DaemonSet", "nodeSelector": {DEPLOY + name: "true"}}
        self._add_daemon_set(name, DEPLOY + name, lambda: self.claimant(name, listed=listed, **how))

    def _add_daemon_set(self, name, switch, make):
        with self.lock:
            self.label({switch: "true"} if switch else {})
            self.daemon_sets[name] = switch, make
            self.settle()

    def crash(self, name, line):
        """The pod's container has exited with this last line, and waits for its next try."""
        about, (status,) = self.pods[name]["metadata"], self.pods[name]["status"]["containerStatuses"]
        status.update(ready=False, state={"waiting": {"reason": "CrashLoopBackOff"}})
        status["lastState"] = {"terminated": {"exitCode": 1, "reason": "Error"}}
        log = f"/var/log/pods/ns_{name}_{about['uid']}/{status['name']}/1.log"
        self.bench.write(log, f"{NOW} stdout F starting\n{NOW} stderr F {line}\n")

    def devices(self):
        return nvidia_plugin.resources(self.bench.sim.read()["cards"], self.strategy)

    def serves(self):
        """Whether the node takes pods, and none would fail for want of a device."""
        with self.lock:
            return not self.cordoned and self.offers == self.devices() and self._counts() == self._advertised()

    def settle(self):
        """What the DaemonSet controller, the plugin and kubelet would do in time."""
        wanted = self.plugin == "plain" or (self.plugin == "operator" and self.labels.get(SWITCH) == "true")
        about = self.pods.get("plugin", {}).get("metadata")
        if about and (not wanted or "deletionTimestamp" in about):
            about["deletionTimestamp"] = NOW
            if "plugin stays" not in self.faults:
                del self.pods["plugin"]
                self.offers, self._listed = {}, False
        if wanted and "plugin" not in self.pods:
            operators = {"labels": {"app": "nvidia-device-plugin-daemonset"}, "nodeSelector": {SWITCH: "true"}}
            how = operators if self.plugin == "operator" else {"labels": {"name": "nvidia-device-plugin-ds"}}
            main = {"env": [{"name": "MIG_STRATEGY", "value": self.strategy}] if self.stated else []}
            self.add(pod("plugin", owner="DaemonSet", main=main, **how))
        if wanted and not self._listed and "plugin is silent" not in self.faults:
            self._start_plugin()
        for name, (switch, make) in self.daemon_sets.items():
            self._settle_daemon_set(name, not switch or self.labels.get(switch) == "true", make)
        if "counts lag" not in self.faults and self._counts() != self._advertised():
            self.edit({"status": {"allocatable": dict.fromkeys(self._advertised(), "0") | self._counts()}})

    def _start_plugin(self):
        try:
            if "plugin crashes" in self.faults:
                raise nvidia_plugin.PluginExits("failed to initialize NVML")
            self.offers, self._listed = self.devices(), True
            self.pods["plugin"]["status"] = pod("plugin")["status"]
        except nvidia_plugin.PluginExits as error:
            self.crash("plugin", nvidia_plugin.last_log_line(error))

    def _settle_daemon_set(self, name, wanted, make):
        old = self.pods.get(name)
        if old and (not wanted or "deletionTimestamp" in old["metadata"]):
            old["metadata"]["deletionTimestamp"] = NOW
            # Only the driver can release a claim, so a pod that has one cannot end without it.
            is_stuck = "resourceClaims" in old["spec"] and "dra" not in self.pods
            if not is_stuck and f"{name} stays" not in self.faults:
                self.remove(name)
        if wanted and name not in self.pods:
            make()
            if f"{name} crashes" in self.faults:
                self.crash(name, "no devices")

    def _counts(self):
        return {name: str(len(ids)) for name, ids in self.offers.items()}

    def _advertised(self):
        return {name: count for name, count in self.node["status"]["allocatable"].items() if count != "0"}

    def answer(self, method, path, body):
        if "selfsubjectreviews" in path:
            return 201, {"status": {"userInfo": {"username": self.user}}}
        if "/nodes/" in path and path.split("/")[4].partition("?")[0] != NODE:
            return 403, {"message": f"{path} is forbidden"}
        if "/resourceclaims/" in path:
            if f"/{self.dra_version}/" not in path:
                return 404, {"message": "the server could not find the requested resource"}
            claim = self.claims.get(path.rpartition("/")[2])
            return (200, claim) if claim else (403, {"message": "no relationship found"})
        if method == "PATCH":
            return self._patch(body)
        if method == "DELETE":
            name = path.rpartition("/")[2]
            uid = self.pods[name]["metadata"]["uid"]
            if (body or {}).get("preconditions", {}).get("uid", uid) != uid:
                return 409, {"message": "Precondition failed: UID in precondition"}
            self.writes.append(f"delete {name}")
            self.pods[name]["metadata"]["deletionTimestamp"] = NOW
            return 200, {}
        if method == "POST":
            self.events.append(body)
            return 201, body
        if "/nodes/" in path:
            return 200, self.node
        items = self._listed_pods(path) if "/pods" in path else filter(None, [self.watched(path)])
        return 200, {"metadata": {"resourceVersion": "1"}, "items": list(items)}

    def _listed_pods(self, path):
        query = parse_qs(urlsplit(path).query)
        only = dict(term.split("=") for term in query["fieldSelector"][0].split(",")).get("metadata.name")
        unknown = self.uncached if query.get("resourceVersion") == ["0"] else ()
        return [made for name, made in self.pods.items() if only in (None, name) and name not in unknown]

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
                    status = "8" if "refused" in cluster.faults else "0"  # 8 is gRPC's RESOURCE_EXHAUSTED
                    connection.send_headers(1, [("grpc-status", status)], end_stream=True)
            with suppress(BrokenPipeError):
                self.request.sendall(connection.data_to_send())

    def _message(self, cluster, method):
        with cluster.lock:
            cluster.settle()
            if method.endswith("/List"):
                pods = cluster.containers.items()
                return protobuf(*((1, protobuf((1, name), (2, "ns"), (3, container))) for name, container in pods))
            ids = [(name, device) for name, listed in cluster.offers.items() for device in listed]
            return protobuf(*((1, protobuf((1, name), (2, device))) for name, device in ids))
