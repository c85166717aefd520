"""The deb on a real API server, scheduler, kubelet and containerd. The GPU and the device plugin stand in."""

import json

import control_plane
import pytest
from control_plane import NODE
from harness import config, entry
from kube_node import LABEL, LAYOUTS, SWITCH, container, kube_node

MANAGED, LABELLED = "MIGD_KUBERNETES=yes", f"MIGD_NODE_LABEL={LABEL}"
HOLD_PLUGIN = "/var/lib/fake-gpus/hold-plugin"


@pytest.fixture
def cluster(deb, tmp_path):
    with kube_node(tmp_path / "guest", deb, nodeStatusUpdateFrequency="2s", nodeStatusReportFrequency="5m") as node:
        yield node
        print(node.ask("journalctl -o short-monotonic -u migd -n 80; kubectl get pods,events -A --request-timeout 3s"))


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
    assert cluster.cordoned() and "kubelet does not list" in cluster.ask("migd status --json")
    cluster.path(HOLD_PLUGIN).unlink()
    cluster.until(lambda: cluster.serves("small") and cluster.run("migd status").returncode == 0)


def test_a_plain_plugin_is_restarted_and_is_named_where_it_blocks_a_reset(cluster):
    cluster.add_daemon_set("nvidia-device-plugin-daemonset", {"app.kubernetes.io/name": "nvidia-device-plugin"})
    (lookalike,) = cluster.until(cluster.pods)
    cluster.add_plugin(plain=True, strategy="single")
    cluster.configure(MANAGED)
    cluster.sh("migd switch all-1g.5gb")
    assert cluster.advertised() == {"gpu": 7} and not cluster.cordoned() and lookalike in cluster.pods()

    (plugin,) = cluster.pods() - {lookalike}
    done = cluster.run("migd switch all-disabled")
    assert done.returncode == 3 and f"default/{plugin}" in done.stderr
    assert (cluster.slices(), cluster.cordoned(), cluster.pods()) == (7, False, {plugin, lookalike})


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
