"""A guest with a simulated A100, migd and a real Kubernetes cluster, as its administrator sees it."""

import json
import shutil
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from migd.sim.rules import profile_of
from tests.guests import control_plane
from tests.guests.control_plane import IMAGE, NODE
from tests.guests.gpu_node import GpuNode, add_fake_gpus
from tests.support import nvidia_plugin
from tests.support.harness import config, entry
from tests.support.kube_standin import DRA_DRIVER, DRA_SWITCH
from tests.support.waiting import eventually

LABEL = "nvidia.com/mig.config"
SWITCH = "nvidia.com/gpu.deploy.device-plugin"
LAYOUTS = {
    "small": {"3g.20gb": 1, "1g.5gb": 4},
    "large": {"3g.20gb": 1, "2g.10gb": 2},
}
TIMEOUT = 120
VERSIONS = {"DaemonSet": "apps/v1"} | dict.fromkeys(
    ("DeviceClass", "ResourceSlice", "ResourceClaimTemplate"), "resource.k8s.io/v1"
)
CLAIM = {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]}
USES_CLAIM = {"resources": {"claims": [{"name": "gpu"}]}}


def container(name="main", profile=None, **more):
    limits = {f"nvidia.com/mig-{profile}": 1} if profile else {}
    return {"name": name, "image": IMAGE, "resources": {"limits": limits}, **more}


def pod_spec(**spec):
    return {"hostNetwork": True, "automountServiceAccountToken": False, "terminationGracePeriodSeconds": 5, **spec}


def _from_the_host(*paths):
    """The mounts and the volumes for these folders, and for the guest's programs."""
    names = {f"v{number}": path for number, path in enumerate(("/usr", *paths))}
    mounts = [{"name": name, "mountPath": path} for name, path in names.items()]
    return mounts, [{"name": name, "hostPath": {"path": path}} for name, path in names.items()]


class KubeNode(GpuNode):
    def kubectl(self, words):
        return self.sh(f"kubectl {words}")

    def get(self, what):
        return json.loads(self.kubectl(f"get {what} -o json"))

    def create(self, kind, name, **body):
        version = VERSIONS.get(kind, "v1")
        self.write(
            "/root/new.json", json.dumps({"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body})
        )
        self.kubectl("apply --validate=false -f /root/new.json")

    def until(self, condition):
        """Each look starts kubectl, so looking more often would only slow the cluster down."""
        return eventually(lambda: condition() or time.sleep(0.4), TIMEOUT)

    def configure(self, *settings):
        self.sh(f"printf '%s\\n' {' '.join(settings)} >>/etc/migd.conf; systemctl restart migd")

    def label(self, *pairs):
        self.kubectl(f"label --overwrite node {NODE} {' '.join(pairs)}")

    def labels(self):
        return self.get(f"node {NODE}")["metadata"]["labels"]

    def cordoned(self):
        return self.get(f"node {NODE}")["spec"].get("unschedulable", False)

    def shows(self, state, text=""):
        """Whether the state label has this value, and the condition agrees and has this text."""
        node = self.get(f"node {NODE}")
        conditions = [each for each in node["status"]["conditions"] if each["type"] == "MIGLayoutReady"]
        agrees = any(text in each["message"] and each["status"] == str(state == "success") for each in conditions)
        return agrees and node["metadata"]["labels"].get(f"{LABEL}.state") == state

    def layout(self):
        card = self.sim()["cards"][0]
        return dict(Counter(profile_of(card, each["profile"]).name for each in card["instances"]))

    def advertised(self):
        counts = self.get(f"node {NODE}")["status"]["allocatable"].items()
        ours = {key.removeprefix("nvidia.com/"): int(count) for key, count in counts if key.startswith("nvidia.com/")}
        return {name.removeprefix("mig-"): count for name, count in ours.items() if count}

    def serves(self, name):
        return self.layout() == self.advertised() == LAYOUTS[name] and not self.cordoned()

    def add_pod(self, name, profile, **spec):
        self.create("Pod", name, spec=pod_spec(**{"containers": [container(profile=profile)], **spec}))

    def running(self, name):
        """The id of the pod's container while that runs, which a restart would change."""
        status = self.get(f"pod {name}")["status"]
        assert status["phase"] != "Failed", status
        return next((each["containerID"] for each in status.get("containerStatuses", ()) if each["ready"]), None)

    def run_pod(self, name, profile, **spec):
        self.add_pod(name, profile, **spec)
        return self.until(lambda: self.running(name))

    def pods(self):
        return {each["metadata"]["name"] for each in self.get("pods")["items"]}

    def add_daemon_set(self, name, labels, **spec):
        template = {"metadata": {"labels": labels}, "spec": pod_spec(**{"containers": [container()], **spec})}
        self.create("DaemonSet", name, spec={"selector": {"matchLabels": labels}, "template": template})

    def add_plugin(self, plain=False, strategy="mixed"):
        """As the GPU Operator deploys it, or as the plain Helm chart does."""
        mounts, volumes = _from_the_host("/dev", "/opt/fake", "/var/lib/fake-gpus", "/var/lib/kubelet/device-plugins")
        main = container(
            command=["/usr/local/bin/fake-plugin"],
            env=[{"name": "MIG_STRATEGY", "value": strategy}],
            securityContext={"privileged": True},
            volumeMounts=mounts,
        )
        spec = {"containers": [main], "volumes": volumes, "hostPID": True}  # the simulator knows clients by PID
        if plain:
            self.add_daemon_set("plugin", {"app.kubernetes.io/name": "nvidia-device-plugin"}, **spec)
        else:
            self.label(f"{SWITCH}=true")
            self.add_daemon_set(
                "plugin", {"app": "nvidia-device-plugin-daemonset"}, nodeSelector={SWITCH: "true"}, **spec
            )
        self.until(lambda: sum(self.advertised().values()) == self.slices())

    def add_dra_driver(self):
        """As the GPU Operator deploys it, with one device, for which CLAIM asks."""
        mounts, volumes = _from_the_host("/var/lib/kubelet/plugins_registry")
        main = container("gpus", command=["/usr/local/bin/fake-plugin", "dra"], volumeMounts=mounts)
        self.label(f"{DRA_SWITCH}=true")
        self.add_daemon_set(
            "dra", {"app": "dra"}, containers=[main], volumes=volumes, nodeSelector={DRA_SWITCH: "true"}
        )
        self.until(lambda: self.sh("ls /var/lib/kubelet/plugins_registry"))
        pool = {"name": "pool", "generation": 1, "resourceSliceCount": 1}
        offered = {"driver": DRA_DRIVER, "nodeName": NODE, "pool": pool, "devices": [{"name": "gpu-0"}]}
        self.create("DeviceClass", DRA_DRIVER, spec={})
        self.create("ResourceSlice", NODE, spec=offered)
        requests = [{"name": "gpu", "exactly": {"deviceClassName": DRA_DRIVER}}]
        self.create("ResourceClaimTemplate", "gpu", spec={"spec": {"devices": {"requests": requests}}})


@contextmanager
def kube_node(folder, deb, **kubelet_settings):
    """The conf selects `small`, and says nothing of Kubernetes."""
    node = KubeNode(folder, "kubernetes")
    node.image = f"{control_plane.programs()}:{node.image}"  # two layers of the overlay
    add_fake_gpus(node.path("/"), "a100-40gb")
    try:
        node.boot()
        shutil.copy(deb, node.path("/root/migd.deb"))
        node.write("/usr/local/bin/fake-plugin", Path(__file__).with_name("fake_plugin.py").read_text(), 0o755)
        shutil.copy(nvidia_plugin.__file__, node.path("/opt/fake"))
        node.write("/etc/migd/config.yaml", config(**{name: [entry("all", each)] for name, each in LAYOUTS.items()}))
        node.sh("dpkg -i /root/migd.deb; migd switch small")
        control_plane.start(node, **kubelet_settings)
        yield node
    finally:
        node.power_off()
        shutil.rmtree(node.folder)
