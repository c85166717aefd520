"""The deb on a real API server, scheduler, kubelet and containerd. The GPU and the device plugin stand in."""

import json
import shlex
import shutil

import pytest

from tests.guests import control_plane
from tests.guests.control_plane import NODE
from tests.guests.kube_node import CLAIM, LABEL, LAYOUTS, SWITCH, USES_CLAIM, container, kube_node
from tests.support import api_request
from tests.support.harness import config, entry
from tests.support.kube_contract import Contract

MANAGED, LABELLED = "MIGD_KUBERNETES=yes", f"MIGD_NODE_LABEL={LABEL}"
HOLD_PLUGIN = "/var/lib/fake-gpus/hold-plugin"
CRASH_PLUGIN = "/var/lib/fake-gpus/crash-plugin"
SOON = {"nodeStatusUpdateFrequency": "2s", "nodeStatusReportFrequency": "5m"}
DONE = ["sh", "-c", "exit"]


@pytest.fixture
def cluster(deb, tmp_path):
    with kube_node(tmp_path / "guest", deb, **SOON) as node:
        yield node
        print(node.ask("journalctl -o short-monotonic -u migd -n 80; kubectl get pods,events -A --request-timeout 3s"))


class RealSite:
    def __init__(self, node):
        self._node, self.path, self.until, self.add_dra_driver = node, node.path, node.until, node.add_dra_driver
        shutil.copy(api_request.__file__, node.path("/root"))

    def request(self, method, path, body=None, kind="application/json", token=None):
        question = json.dumps(["https://127.0.0.1:6443", method, path, body, kind, token, control_plane.ETC])
        return json.loads(self._node.sh(f"python3 -S /root/api_request.py {shlex.quote(question)}"))

    def cordon(self, on):
        self._node.kubectl(f"{'cordon' if on else 'uncordon'} {NODE}")

    def run_job(self, name, in_init=False):
        first = [container("first", "3g.20gb", command=DONE)] if in_init else []
        self._node.run_pod(name, None if in_init else "3g.20gb", initContainers=first)

    def run_claimant(self, name, in_init):
        run_claimant(self._node, name, in_init)

    def remove(self, name):
        self._node.kubectl(f"delete pod {name} --ignore-not-found")

    def crash_plugin(self, on):
        self._node.sh(f"{'touch' if on else 'rm'} {CRASH_PLUGIN}")


@pytest.fixture(scope="class")
def site(deb, tmp_path_factory):
    with kube_node(tmp_path_factory.mktemp("contract") / "guest", deb, **SOON) as node:
        node.add_plugin()
        yield RealSite(node)


class TestTheRealPrograms(Contract):
    pass


def claiming(in_init):
    if in_init:
        return CLAIM | {"initContainers": [container("first", command=DONE, **USES_CLAIM)]}
    return CLAIM | {"containers": [container(**USES_CLAIM)]}


def run_claimant(cluster, name, in_init):
    cluster.run_pod(name, None, **claiming(in_init))


def switch_around(cluster, label, script):
    """A switch that runs this script once the operands have ended."""
    hook = {"command": "/bin/sh", "args": ["-ec", script], "envs": {"HOME": "/root"}}
    cluster.write("/root/hooks.yaml", json.dumps({"version": "v1", "hooks": {"pre-apply-config": [hook]}}))
    return cluster.run(f"MIGD_HOOKS_FILE=/root/hooks.yaml migd switch {label}")


def test_a_change_loses_neither_a_running_pod_nor_one_that_comes_meanwhile(cluster):
    cluster.add_plugin()
    cluster.configure(MANAGED)
    first = container("first", "3g.20gb", command=["sh", "-c", "exit"])
    job, kubelet = cluster.run_pod("job", "3g.20gb", initContainers=[first]), cluster.show("kubelet", "MainPID")
    cluster.add_pod("new", "2g.10gb")
    cluster.add_pod("late", "1g.5gb", schedulingGates=[{"name": "later"}])
    release = """kubectl patch pod late -p '{"spec": {"schedulingGates": null}}'"""

    cluster.fault("NO_PERMISSION", skip=2)
    assert switch_around(cluster, "large", release).returncode == 1
    assert cluster.struck() and cluster.serves("small")
    cluster.until(lambda: cluster.running("late"))

    cluster.kubectl("delete pod late")
    cluster.sh("migd switch large --wait 60")
    assert cluster.serves("large")
    cluster.until(lambda: cluster.running("new"))
    assert (cluster.running("job"), cluster.show("kubelet", "MainPID")) == (job, kubelet)


def test_allocated_slices_are_busy_with_or_without_the_setting_and_with_kubelet_stopped(cluster):
    cluster.add_plugin()
    cluster.run_pod("job", None, initContainers=[container("first", "1g.5gb", command=["sh", "-c", "exit"])])
    before = cluster.labels(), cluster.pods()
    done = cluster.run("migd switch large")
    assert done.returncode == 3 and "default/job" in done.stderr and "MIGD_KUBERNETES" in done.stderr
    assert "migd" not in cluster.kubectl(f"get node {NODE} -o json --show-managed-fields")

    done = cluster.run(f"{MANAGED} migd switch large")
    assert done.returncode == 3 and "default/job" in done.stderr
    assert cluster.serves("small") and (cluster.labels(), cluster.pods()) == before

    cluster.sh("systemctl stop kubelet")
    assert cluster.run("migd switch large").returncode == 3
    done = cluster.run(f"{MANAGED} migd switch large")
    assert done.returncode == 1 and "kubelet does not answer" in done.stderr
    cluster.sh("MIGD_KUBERNETES=no migd switch large")


def test_only_migds_own_cordon_and_pauses_are_taken_back(cluster):
    cluster.add_plugin()
    cluster.configure(MANAGED)
    dcgm, exporter = (SWITCH.replace("device-plugin", name) for name in ("dcgm", "dcgm-exporter"))
    cluster.label(f"{dcgm}=true", f"{exporter}=true")
    others = {dcgm: "false", exporter: "paused-for-driver-upgrade"}
    wanted = cluster.labels() | others
    relabel = f"kubectl label --overwrite node {NODE} {dcgm}=false {exporter}={others[exporter]}"
    assert switch_around(cluster, "large", f"{relabel}; kubectl uncordon {NODE}; kubectl cordon {NODE}").returncode == 0
    assert (cluster.labels(), cluster.cordoned(), cluster.advertised()) == (wanted, True, LAYOUTS["large"])
    cluster.sh("migd switch small")
    assert (cluster.labels(), cluster.cordoned()) == (wanted, True)


def test_the_daemon_uncordons_after_a_kill_and_when_late_devices_come(cluster):
    cluster.add_plugin()
    cluster.configure(MANAGED)
    cluster.fault("hang", skip=2)
    cluster.select("large", MANAGED)
    cluster.until(cluster.struck)
    assert cluster.cordoned() and not cluster.pods()
    cluster.sh("systemctl kill -s KILL migd")
    cluster.until(lambda: cluster.serves("large"))

    cluster.write(HOLD_PLUGIN, "")
    done = cluster.run("MIGD_UNIT_TIMEOUT=10 migd switch small")
    assert done.returncode == 1 and "kubelet does not list" in done.stderr
    assert cluster.cordoned()
    cluster.until(lambda: "kubelet does not list" in cluster.ask("migd status --json"))
    cluster.path(HOLD_PLUGIN).unlink()
    cluster.until(lambda: cluster.serves("small") and cluster.run("migd status").returncode == 0)


def test_a_plain_plugin_is_restarted_and_is_named_where_it_blocks_a_reset(cluster):
    cluster.add_daemon_set("nvidia-device-plugin-daemonset", {"app.kubernetes.io/name": "nvidia-device-plugin"})
    (lookalike,) = cluster.until(cluster.pods)
    cluster.sh("migd switch all-3g.20gb")
    cluster.add_plugin(plain=True, strategy="single")
    cluster.configure(MANAGED)
    done = cluster.run("migd switch small")
    assert done.returncode == 2 and "strategy single" in done.stderr
    cluster.sh("migd switch all-1g.5gb")
    assert cluster.advertised() == {"gpu": 7} and not cluster.cordoned() and lookalike in cluster.pods()

    (plugin,) = cluster.pods() - {lookalike}
    done = cluster.run("migd switch all-disabled")
    assert done.returncode == 3 and f"default/{plugin}" in done.stderr
    assert (cluster.slices(), cluster.cordoned(), cluster.pods()) == (7, False, {plugin, lookalike})


def test_a_plugin_that_crashes_is_quoted(cluster):
    cluster.add_plugin()
    cluster.configure(MANAGED, "MIGD_UNIT_TIMEOUT=20")
    cluster.write(CRASH_PLUGIN, "")
    assert cluster.run("migd switch large").returncode == 1
    cluster.until(lambda: "error starting plugins: failed to initialize NVML" in cluster.ask("migd status --json"))


def test_under_dra_a_jobs_claim_holds_up_a_change_and_the_validators_does_not(cluster):
    cluster.add_dra_driver()
    run_claimant(cluster, "job", in_init=True)
    for setting in ("", MANAGED):
        done = cluster.run(f"{setting} migd switch large")
        assert done.returncode == 3 and "default/job (a DRA claim)" in done.stderr
    cluster.kubectl("delete pod job")

    switch = SWITCH.replace("device-plugin", "dra-validator")
    cluster.label(f"{switch}=true")
    cluster.add_daemon_set("validator", {"app": "validator"}, nodeSelector={switch: "true"}, **claiming(in_init=True))
    cluster.until(lambda: len(pods := cluster.pods()) == 2 and all(map(cluster.running, pods)))
    labels, old = cluster.labels(), cluster.pods()
    cluster.sh(f"{MANAGED} migd switch large")
    assert (cluster.labels(), cluster.cordoned(), cluster.pods() & old) == (labels, False, set())


def test_a_label_waits_for_a_rival_and_for_a_pod_and_the_node_tells_why(cluster):
    cluster.add_plugin()
    cluster.configure(LABELLED)
    job = cluster.run_pod("job", "1g.5gb")
    cluster.add_daemon_set("rival", {"app": "nvidia-mig-manager"})
    cluster.until(lambda: len(cluster.pods()) == 3)
    cluster.label(f"{LABEL}=large")
    cluster.until(lambda: cluster.shows("pending", "MIG manager"))
    assert not cluster.cordoned()

    cluster.kubectl("delete daemonset rival; kubectl delete pod -l app=nvidia-mig-manager")
    cluster.until(lambda: cluster.cordoned() and cluster.shows("pending", "default/job"))
    cluster.label(f"{LABEL}=nonsense")
    cluster.until(lambda: cluster.shows("failed", "nonsense") and cluster.serves("small"))
    assert cluster.running("job") == job

    cluster.label(f"{LABEL}=large")
    cluster.until(lambda: cluster.shows("pending", "default/job"))
    cluster.kubectl("delete pod job")
    cluster.until(lambda: cluster.shows("success"))
    assert cluster.serves("large")
    assert f"kubectl label node {NODE} {LABEL}=small" in cluster.run("migd switch small").stderr
    events = cluster.get("events --field-selector reportingComponent=migd")["items"]
    assert {"Waiting", "Failed"} <= {each["reason"] for each in events}


def test_the_label_and_the_configmap_outlast_an_outage_a_new_certificate_and_a_boot(cluster):
    def define(name):
        cluster.create("ConfigMap", "mig-layouts", data={"config.yaml": config(ours=[entry("all", LAYOUTS[name])])})

    cluster.kubectl("create namespace gpu-operator; kubectl config set-context --current --namespace gpu-operator")
    define("large")
    cluster.configure(LABELLED, "MIGD_CONFIGMAP=gpu-operator/mig-layouts")
    cluster.label(f"{LABEL}=ours")
    cluster.until(lambda: cluster.shows("failed", "forbidden"))
    cluster.kubectl("apply -f /usr/share/doc/migd/examples/kubernetes/configmap-reader.yaml")
    cluster.until(lambda: cluster.shows("success") and cluster.layout() == LAYOUTS["large"])

    cluster.sh("systemctl stop kube-apiserver")
    cluster.until(lambda: "is not followed" in cluster.ask("migd status --json"))
    control_plane.issue_all(cluster)  # from here on, only a client that reads its files again is let in
    cluster.sh("systemctl start kube-apiserver")
    cluster.until(lambda: cluster.ask("kubectl get --raw /readyz") == "ok")
    define("small")
    cluster.until(lambda: cluster.layout() == LAYOUTS["small"])
    define("large")
    cluster.until(lambda: cluster.layout() == LAYOUTS["large"] and cluster.shows("success"))

    count = "[Service]\nExecStartPre=/bin/sh -c 'fake-gpus count >>/run/kubelet-saw'\n"
    cluster.write("/etc/systemd/system/kubelet.service.d/count.conf", count)
    cluster.sh("systemctl disable kube-apiserver")
    cluster.reboot()
    assert cluster.sh("head -1 /run/kubelet-saw") == "3"
    assert LABEL in json.loads(cluster.sh("migd status --json"))["source"]


def test_a_driver_container_is_found_once_it_has_come_and_does_not_hold_the_boot(cluster):
    cluster.configure(LABELLED, "MIGD_DRIVER_ROOT=/run/nvidia/driver")
    cluster.write("/opt/driver/usr/lib64/libnvidia-ml.so.580", "")
    cluster.sh("cd /opt/driver/usr; ln -s /usr/lib64/libnvidia-ml.so.580 lib64/libnvidia-ml.so.1; mkdir bin")
    cluster.sh("mv /usr/bin/nvidia-smi /opt/driver/usr/bin; touch /etc/fake-gpus-in-container")
    cluster.reboot()  # this gives up long before MIGD_DRIVER_WAIT has passed
    cluster.until(lambda: cluster.ask("kubectl get --raw /readyz") == "ok")
    cluster.label(f"{LABEL}=all-disabled")
    cluster.until(lambda: cluster.shows("pending", "all-disabled: the NVIDIA driver's library"))

    cluster.sh("mkdir -p /run/nvidia/driver; mount --bind /opt/driver /run/nvidia/driver")
    cluster.until(lambda: cluster.shows("success"))
    assert not cluster.sim()["cards"][0]["mode"]
