"""Changes on a Kubernetes node, with stand-ins for the API server and kubelet."""

import pytest

from migd.consumers.kubernetes import consumer
from migd.consumers.kubernetes.api import Api
from migd.core.settings import Settings
from tests.support.harness import SEVEN, THIRDS, entry
from tests.support.kube_standin import SWITCH, pod
from tests.support.kubernetes_node import IMPATIENT, MANAGED, WHOLE_CHANGE, looks_again, owes_nothing, slice_at
from tests.support.waiting import eventually


def test_the_gpu_changes_only_while_the_node_is_cordoned_and_the_plugin_is_gone(joined):
    bench, cluster = joined(MANAGED)
    cluster.add(pod("lookalike", {"name": "nvidia-device-plugin-ds"}, owner="ReplicaSet"))
    cluster.faults.add("plugin stays")
    gate, run = bench.gate_in_driver(), bench.start("switch", "all-1g.5gb")
    eventually(lambda: "pause" in cluster.writes)
    looks_again(cluster)
    assert not bench.struck()
    cluster.faults.clear()
    gate.reached()
    assert cluster.cordoned and "plugin" not in cluster.pods
    gate.open()
    assert run.wait().code == 0
    assert (bench.layout(), cluster.writes, cluster.labels) == ([SEVEN], WHOLE_CHANGE, {SWITCH: "true"})
    assert cluster.serves() and owes_nothing(bench)


@pytest.mark.parametrize("fault", ["plugin is silent", "counts lag"])
def test_late_devices_fail_the_switch_and_the_daemon_uncordons_when_they_come(joined, fault):
    bench, cluster = joined(MANAGED, "MIGD_UNIT_TIMEOUT=0.3")
    bench.daemon().says("in place")
    cluster.faults.add(fault)
    assert bench.migd("switch", "all-1g.5gb").code == 1
    eventually(lambda: "stays cordoned until it offers its devices" in bench.status()["reason"])
    assert cluster.cordoned
    cluster.faults.clear()
    eventually(lambda: cluster.serves() and bench.status()["ok"] and owes_nothing(bench))


def test_stale_counts_do_not_end_the_cordon_after_a_failed_change(joined):
    bench, cluster = joined(MANAGED)
    cluster.faults |= {"plugin is silent", "counts lag"}
    bench.fault("NO_PERMISSION")
    done = bench.migd("switch", "all-1g.5gb", env=IMPATIENT)
    assert (done.code, bench.layout(), cluster.cordoned) == (1, [THIRDS], True)
    assert "kubelet does not list MIG-" in done.said


def test_uncordoning_by_hand_ends_the_wait_for_a_plugin_that_is_gone_for_good(joined):
    bench, cluster = joined(MANAGED, "MIGD_UNIT_TIMEOUT=0.3")
    cluster.faults.add("plugin is silent")
    assert bench.migd("switch", "all-1g.5gb").code == 1
    cluster.edit({"spec": {"unschedulable": None}})
    bench.ok("apply")
    assert owes_nothing(bench) and not cluster.node["metadata"]["annotations"]


def test_with_no_plugin_nothing_is_awaited(joined):
    bench, cluster = joined(MANAGED, plugin=None)
    bench.ok("switch", "all-1g.5gb", env=IMPATIENT)
    assert (cluster.writes, cluster.labels) == (["cordon", "uncordon"], {})


@pytest.mark.parametrize("still_serves", [True, False])
def test_an_operand_that_does_not_end_leaves_all_as_it_was(joined, still_serves):
    bench, cluster = joined(MANAGED)
    cluster.faults.add("plugin stays")
    cluster.before_patch = lambda _: still_serves or "pause" not in cluster.writes or cluster.offers.clear()
    done = bench.migd("switch", "all-1g.5gb", env=IMPATIENT)
    assert done.code == 1 and "ns/plugin did not end" in done.said
    assert (bench.changes(), cluster.writes) == ([], WHOLE_CHANGE) and owes_nothing(bench)


def test_an_operand_that_has_finished_but_is_held_by_a_finalizer_has_not_ended(joined):
    bench, cluster = joined(MANAGED)
    cluster.add(pod("held", owner="DaemonSet", phase="Succeeded", nodeSelector={SWITCH: "true"}))
    assert "ns/held did not end" in bench.migd("switch", "all-1g.5gb", env=IMPATIENT).said
    assert not bench.changes() and cluster.serves()


def test_the_pause_waits_for_a_bound_pod_to_be_admitted(joined):
    bench, cluster = joined(MANAGED)
    late = pod("late", phase="Pending", main={"resources": {"limits": {"nvidia.com/mig-2g.10gb": 1}}})
    del late["status"]["startTime"]
    cluster.add(late)
    run = bench.start("switch", "all-1g.5gb")
    eventually(lambda: cluster.cordoned)
    looks_again(cluster)
    assert cluster.writes == ["cordon"]
    cluster.give("late", slice_at(bench, 0))
    assert (run.wait().code, bench.changes()) == (3, []) and cluster.serves()


def test_a_bound_pod_that_is_never_admitted_does_not_lose_the_plugin(joined, monkeypatch):
    monkeypatch.setattr(consumer, "ADMISSION_WAIT", 0.1)
    bench, cluster = joined(MANAGED)
    late = pod("late", phase="Pending", main={"resources": {"limits": {"nvidia.com/mig-2g.10gb": 1}}})
    del late["status"]["startTime"]
    cluster.add(late)
    assert "not yet admitted" in bench.migd("switch", "all-1g.5gb").said
    assert "pause" not in cluster.writes and bench.changes() == []


def test_a_plain_plugin_is_restarted_after_a_change_and_no_other_pod_is(joined):
    bench, cluster = joined(MANAGED, plugin="plain")
    cluster.add(pod("nvidia-device-plugin-daemonset-x", owner="DaemonSet"))
    cluster.add(pod("bare", {"name": "nvidia-device-plugin-ds"}))
    cluster.add(pod("discovery", {"app.kubernetes.io/name": "nvidia-device-plugin"}, owner="DaemonSet"))
    bench.ok("switch", "all-1g.5gb", env={"MIGD_UNIT_TIMEOUT": "10"})
    assert cluster.writes == ["cordon", "delete plugin", "uncordon"] and cluster.serves()


def test_a_deleted_plugin_that_still_serves_does_not_count_as_back(joined):
    bench, cluster = joined(MANAGED, plugin="plain")
    cluster.faults.add("plugin stays")
    bench.fault("NO_PERMISSION", skip=1)
    assert "ns/plugin, has not ended" in bench.migd("switch", "all-1g.5gb", env=IMPATIENT).said
    assert cluster.cordoned


def test_a_plain_plugin_that_blocks_a_reset_is_named_and_left_alone(joined):
    bench, cluster = joined(MANAGED, plugin="plain")
    uid = cluster.pods["plugin"]["metadata"]["uid"].replace("-", "_")
    bench.monitor(cgroup=f"/kubepods.slice/kubepods-pod{uid}.slice/cri-containerd-1.scope")
    done = bench.migd("switch", "all-disabled")
    assert done.code == 3 and "pod ns/plugin" in done.said
    assert (bench.changes(), cluster.writes) == ([], ["cordon", "uncordon"])


def test_an_operand_that_computes_is_not_paused(joined):
    bench, cluster = joined(MANAGED)
    mps = cluster.add(pod("mps", owner="DaemonSet", nodeSelector={SWITCH: "true"}))
    bench.job(0, 0, cgroup=f"/kubepods/pod{mps['metadata']['uid']}/1")
    done = bench.apply(entry("all", {"2g.10gb": 1, "1g.5gb": 2}), env=IMPATIENT)
    assert done.code == 3 and "pod ns/mps" in done.said and "pause" not in cluster.writes


@pytest.mark.parametrize("asker", ["MIGD_STOP_UNITS", "MIGD_RESTART_UNITS", "hook"])
def test_no_unit_that_takes_kubelet_down_is_touched(joined, asker):
    bench, cluster = joined(MANAGED, *([] if asker == "hook" else [f"{asker}=run*"]))
    bench.hooks(inspect="echo stop-unit runtime" if asker == "hook" else "true")
    bench.unit("runtime.service", bench.holder())
    bench.unit("odd-distribution.service", cluster.kubelet, Requires="runtime.service")
    done = bench.migd("switch", "all-1g.5gb")
    assert done.code == 2 and "would take down odd-distribution.service" in done.said
    assert (bench.unit_log(), bench.changes(), cluster.cordoned) == ([], [], False)


def test_a_later_pod_of_the_same_name_is_not_deleted(joined):
    bench, cluster = joined(plugin="plain")
    api = Api(bench.host, Settings())
    (earlier,) = api.pods()
    cluster.add(pod("plugin", owner="DaemonSet"))
    api.delete(earlier)
    assert cluster.writes == []
