"""The node label and the ConfigMap, as the daemon follows them."""

import signal

import pytest

from migd.daemon import cluster as following
from tests.support.harness import SEVEN, THIRDS, config, entry
from tests.support.kube_standin import NODE, pod
from tests.support.kubernetes_node import LABEL, LABELLED, STATE, looks_again, slice_at
from tests.support.waiting import eventually


def test_the_label_outranks_the_conf_until_it_is_removed(joined):
    bench, cluster = joined(LABELLED)
    cluster.give("job", slice_at(bench, 0))
    bench.daemon()
    cluster.label({LABEL: "all-1g.5gb"})
    eventually(lambda: cluster.labels.get(STATE) == "pending" and "ns/job" in cluster.message)
    assert cluster.cordoned and LABEL in bench.status()["source"]
    done = bench.migd("switch", "all-1g.5gb+me")
    assert done.code == 2 and f"kubectl label node {NODE} {LABEL}=all-1g.5gb.me --overwrite" in done.said

    cluster.faults.add("plugin is silent")
    cluster.remove("job")
    eventually(lambda: "resume" in cluster.writes)
    looks_again(cluster, 30)
    assert cluster.labels[STATE] == "pending"
    cluster.faults.clear()
    eventually(lambda: cluster.labels[STATE] == "success")
    assert bench.layout() == [SEVEN] and cluster.serves()
    eventually(lambda: {"Waiting", "InPlace"} <= {each["reason"] for each in cluster.events})

    cluster.label({LABEL: None})
    eventually(lambda: bench.layout() == [THIRDS])


@pytest.mark.parametrize("value", ["nonsense", "all-1g.18gb"])
def test_a_value_that_cannot_be_used_fails_and_changes_nothing(joined, value):
    bench, cluster = joined(LABELLED)
    cluster.label({LABEL: value})
    bench.daemon()
    eventually(lambda: cluster.labels.get(STATE) == "failed" and value in cluster.message)
    assert (bench.changes(), cluster.writes) == ([], [])


def test_a_new_label_is_pending_whatever_went_wrong_with_the_last_one(joined):
    bench, cluster = joined(LABELLED, "MIGD_UNIT_TIMEOUT=1")
    cluster.faults.add("plugin is silent")
    cluster.label({LABEL: "all-1g.5gb"})
    bench.daemon()
    eventually(lambda: cluster.labels.get(STATE) == "failed")

    def told():
        return [event["reason"] for event in cluster.events if event["message"].startswith("all-3g.20gb")]

    gate = bench.gate_in_driver()
    cluster.label({LABEL: "all-3g.20gb"})
    gate.reached()
    eventually(told)
    assert cluster.labels[STATE] == "pending"
    cluster.faults.clear()
    cluster.faults.add("counts lag")
    gate.open()
    eventually(lambda: "drained for a change" in cluster.message or "Failed" in told())
    assert "Failed" not in told()


def test_the_conf_is_not_applied_before_the_label_has_been_read(joined, monkeypatch):
    bench, cluster = joined(LABELLED)
    cluster.label({LABEL: "all-2g.10gb"})
    bench.select("all-1g.5gb", LABELLED)
    monkeypatch.setattr(following, "follow", lambda *_: signal.pause())
    bench.daemon().says("has not yet read the node's present label")
    assert (bench.changes(), cluster.writes) == ([], [])


def test_a_label_that_the_daemons_environment_outranks_is_no_success(joined):
    bench, cluster = joined(LABELLED)
    cluster.label({LABEL: "all-1g.5gb"})
    bench.daemon(MIGD_SELECTED_CONFIG="all-2g.10gb")
    eventually(lambda: cluster.labels.get(STATE) == "failed" and "environment" in cluster.message)


def test_nvidias_manager_is_left_to_itself_until_it_has_gone(joined):
    bench, cluster = joined(LABELLED)
    cluster.add(pod("rival", {"app": "nvidia-mig-manager"}))
    cluster.label({LABEL: "all-1g.5gb"})
    bench.daemon()
    eventually(lambda: "MIG manager, pod ns/rival" in cluster.message)
    cluster.label({STATE: "rebooting"})
    looks_again(cluster, 60)
    assert (bench.changes(), cluster.writes, cluster.labels[STATE]) == ([], [], "rebooting")
    assert "ns/rival" in bench.migd("doctor").said
    cluster.remove("rival")
    eventually(lambda: cluster.labels[STATE] == "success" and bench.layout() == [SEVEN])
    cluster.label({STATE: None})
    eventually(lambda: cluster.labels.get(STATE) == "success")


def test_the_label_and_the_configmap_are_kept_through_an_outage_and_a_boot(joined):
    bench, cluster = joined(LABELLED, "MIGD_CONFIGMAP=ns/layouts")
    cluster.configmap = {"data": {"config.yaml": config(ours=[entry("all", SEVEN)])}}
    cluster.label({LABEL: "ours"})
    bench.daemon()
    eventually(lambda: bench.layout() == [SEVEN] and cluster.serves())

    cluster.faults.add("api")
    eventually(lambda: any("cannot reach the Kubernetes API" in note for note in bench.status()["notes"]))
    bench.end(cluster.kubelet)
    socket = bench.host.path("/var/lib/kubelet/pod-resources/kubelet.sock")
    socket.rename(socket.with_suffix(".down"))
    bench.boot()
    assert (bench.layout(), bench.status()["label"]) == ([SEVEN], "ours")

    socket.with_suffix(".down").rename(socket)
    cluster.configmap = {"data": {"config.yaml": config(ours=[entry("all", {"3g.20gb": 2})])}}
    cluster.faults.clear()
    eventually(lambda: bench.layout() == [{"3g.20gb": 2}] and cluster.serves())


def test_a_driver_container_does_not_hold_the_boot(joined):
    bench, cluster = joined(LABELLED, "MIGD_DRIVER_ROOT=/run/nvidia/driver")
    bench.sim.load_driver(False)
    bench.daemon().ready()
    eventually(lambda: cluster.labels.get(STATE) == "pending" and "driver" in cluster.message)
    bench.write("/run/nvidia/driver/usr/lib64/libnvidia-ml.so.1", "")
    bench.sim.load_driver()
    eventually(lambda: cluster.labels[STATE] == "success" and bench.layout() == [THIRDS])


def test_what_a_hook_prints_does_not_turn_failed_into_pending(joined):
    bench, cluster = joined(LABELLED)
    bench.hooks(apply_start="echo kubelet does not answer; exit 1")
    cluster.label({LABEL: "all-1g.5gb"})
    bench.daemon()
    eventually(lambda: cluster.labels.get(STATE) == "failed")
