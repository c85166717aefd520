"""Changes on a Kubernetes node, with stand-ins for the API server and kubelet."""

import os
import signal
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import nvidia_plugin
import pytest
from harness import SEVEN, THIRDS, Bench, config, entry, eventually
from kube_standin import DEPLOY, DRA_SWITCH, KUBEADM, NODE, SWITCH, Cluster, pod, protobuf

from migd.consumers.kubernetes import consumer, kubelet, resume
from migd.consumers.kubernetes.api import Api
from migd.consumers.kubernetes.node import Pause
from migd.consumers.kubernetes.objects import PAUSED
from migd.consumers.kubernetes.resume import KubernetesResume
from migd.core.errors import ClusterOutage
from migd.core.settings import Settings
from migd.daemon import cluster as following
from migd.daemon import schedule
from migd.gpu.machine import Machine
from migd.state import store
from migd.system import process

LABEL = "nvidia.com/mig.config"
STATE = f"{LABEL}.state"
MANAGED, LABELLED = "MIGD_KUBERNETES=yes", f"MIGD_NODE_LABEL={LABEL}"
IMPATIENT = {"MIGD_UNIT_TIMEOUT": "0.3"}
WHOLE_CHANGE = ["cordon", "pause", "resume", "uncordon"]


@pytest.fixture
def joined(node, quick, monkeypatch):
    """Makes a node that has three 2g.10gb slices, and its cluster."""
    pauses = {
        consumer: ("POLL", "SCHEDULER_LAG"),
        resume: ("POLL", "OUTAGE_POLL"),
        schedule: ("UNDRAIN_PROBE", "OUTAGE_PROBE"),
        following: ("TICK", "RETRY"),
    }
    for module, names in pauses.items():
        for name in names:
            monkeypatch.setattr(module, name, 0.05)
    monkeypatch.setattr(following, "RECONNECT", (0.05,))
    made = []

    def make(*settings, label="all-2g.10gb", gpus=1, models="", **how):
        bench = Bench(Path(folder), models or f"{gpus}xa100-40gb")
        bench.ok("switch", label)
        bench.select(label, *settings)
        bench.changes()
        made.append(Cluster(bench, **how))
        return bench, made[-1]

    with tempfile.TemporaryDirectory() as folder:  # pytest's own would make a socket's path too long
        yield make
        for cluster in made:
            cluster.bench.close()
            cluster.close()


def slice_at(bench, start):
    return next(each for each in bench.card()["instances"] if each["start"] == start)["computes"][0]["uuid"]


def owes_nothing(bench):
    return not [*bench.host.root.rglob("kubernetes-*.json"), *bench.host.root.rglob("drained.json")]


def looks_again(cluster, times=8):
    """Wait until migd has asked the API that often, and so has had its chance to do the wrong thing."""
    seen = len(cluster.requests)
    eventually(lambda: len(cluster.requests) > seen + times)


# The change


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
    bench, cluster = joined(MANAGED, *([] if asker == "hook" else [f"{asker}=runtime"]))
    bench.hooks(inspect="echo stop-unit runtime" if asker == "hook" else "true")
    bench.unit("runtime.service", bench.holder())
    bench.unit("odd-distribution.service", cluster.kubelet, Requires="runtime.service")
    done = bench.migd("switch", "all-1g.5gb")
    assert done.code == 2 and "would take down odd-distribution.service" in done.said
    assert (bench.unit_log(), bench.changes(), cluster.cordoned) == ([], [], False)


# What the plugin takes

REFUSED = {
    "two profiles": ("single", [entry("all", {"3g.20gb": 1, "1g.5gb": 4})], "one profile"),
    "a profile for each GPU": ("single", [entry([0], SEVEN), entry([1], THIRDS)], "one profile"),
    "an unselected GPU": ("single", [entry([0], SEVEN)], "3 x 2g.10gb on GPU 1"),
    "media extensions": ("single", [entry("all", {"1g.5gb": 6, "1g.5gb+me": 1})], "one profile"),
    "an empty GPU": ("single", [entry([1], {})], "no instances on GPU 1"),
    "both modes": ("single", [entry([1], None)], "MIG off on GPU 1"),
    "a divided instance": ("mixed", [entry([1], {"1c.3g.20gb": 3})], "divided"),
}


@pytest.mark.parametrize(
    ("settings", "stated"), [([MANAGED], True), ([MANAGED], False), ([], True)], ids=["pod", "config file", "absent"]
)
@pytest.mark.parametrize(("strategy", "entries", "why"), REFUSED.values(), ids=REFUSED)
def test_a_layout_on_which_the_plugin_would_exit_is_refused_untouched(joined, settings, stated, strategy, entries, why):
    bench, cluster = joined(*settings, gpus=2, strategy=strategy, stated=stated)
    done = bench.apply(*entries, env=IMPATIENT)
    assert done.code == 2
    assert f"strategy {strategy}" in done.said and why in done.said and "choose a layout" in done.said
    assert (bench.changes(), cluster.writes) == ([], [])


@pytest.mark.parametrize(
    ("strategy", "entries"),
    [
        ("single", [entry([0], SEVEN), entry([1], {"1g.5gb": 2})]),
        ("single", [entry("all", {"1c.3g.20gb": 3})]),
        ("single", [entry("all", None)]),
        ("mixed", [entry([0], {}), entry([1], None)]),
        ("none", [entry([0], {"1c.3g.20gb": 3, "1g.5gb": 1}), entry([1], {})]),
    ],
)
def test_a_layout_that_the_plugin_takes_is_not_refused(joined, strategy, entries):
    bench, cluster = joined(MANAGED, gpus=2, strategy=strategy)
    assert bench.apply(*entries).code == 0
    assert cluster.serves()


def test_one_profile_on_two_models_is_not_one_kind_of_slice(joined):
    bench, _ = joined(MANAGED, models="a100-80gb,h100-80gb", label="all-disabled", strategy="single")
    assert "all slices alike" in bench.migd("switch", "all-1g.10gb", env=IMPATIENT).said
    assert not bench.changes()


def test_plan_and_doctor_give_the_same_refusal(joined):
    bench, _ = joined(MANAGED, strategy="single")
    bench.select("all-balanced", MANAGED)
    for command, code in (("plan", 2), ("doctor", 1), ("apply", 2)):
        done = bench.migd(command)
        assert done.code == code
        assert "strategy single, which takes one profile" in done.said


def test_the_nodes_label_tells_the_strategy_only_while_there_is_a_plugin(joined):
    bench, cluster = joined(MANAGED, label="all-disabled", strategy="single", stated=False)
    cluster.label({"nvidia.com/mig.strategy": "single"})
    assert bench.migd("switch", "all-balanced", env=IMPATIENT).code == 2
    cluster.label({SWITCH: "false"})
    bench.ok("switch", "all-balanced")


def test_a_gpu_that_the_plugin_does_not_see_has_no_say(joined, monkeypatch):
    bench, cluster = joined(MANAGED, gpus=2, plugin=None, strategy="single")
    assert bench.apply(entry([1], None)).code == 0
    monkeypatch.setattr(cluster, "devices", lambda: nvidia_plugin.resources([bench.card(0)], "single"))
    cluster.plugin = "plain"
    assert bench.apply(entry([0], SEVEN)).code == 0


def test_only_the_goal_of_a_roll_counts_and_not_its_steps(joined):
    bench, cluster = joined(MANAGED, "MIGD_UNIT_TIMEOUT=0.3", gpus=2, strategy="single")
    cluster.give("job", slice_at(bench, 0))
    run = bench.start("switch", "all-1g.5gb", "--rolling", "--wait", "60")
    eventually(lambda: bench.layout() == [THIRDS, SEVEN] and "waiting: " in run.text())
    cluster.remove("job")
    assert run.wait().code == 0
    assert bench.layout() == [SEVEN, SEVEN] and cluster.serves()


def test_the_boot_does_not_apply_what_was_refused_until_the_strategy_has_changed(joined):
    bench, cluster = joined(MANAGED, strategy="single")
    socket = bench.host.path("/var/lib/kubelet/pod-resources/kubelet.sock")

    def boot_before_kubelet():
        bench.end(cluster.kubelet)
        socket.rename(socket.with_suffix(".down"))
        bench.boot()
        bench.tidy()
        socket.with_suffix(".down").rename(socket)

    bench.select("all-balanced", MANAGED)
    assert bench.migd("apply").code == 2
    boot_before_kubelet()
    assert bench.layout() == [THIRDS]

    cluster.strategy = "mixed"
    cluster.remove("plugin")
    bench.ok("apply")
    boot_before_kubelet()
    assert bench.status()["state"] == "in-place"


def test_after_a_refusal_at_boot_the_gate_opens_and_the_daemon_asks_again(joined):
    bench, cluster = joined(MANAGED, strategy="single")
    socket = bench.host.path("/var/lib/kubelet/pod-resources/kubelet.sock")
    bench.select("all-balanced", MANAGED)
    assert bench.migd("apply").code == 2
    bench.end(cluster.kubelet)
    socket.rename(socket.with_suffix(".down"))
    bench.boot()
    assert bench.status()["state"] == "fallback" and bench.migd("status", "--ready").code == 0

    cluster.strategy = "mixed"
    cluster.remove("plugin")
    socket.with_suffix(".down").rename(socket)
    cluster.kubelet = bench.holder(command="kubelet")
    eventually(lambda: bench.status()["state"] == "in-place")


def test_a_working_plugin_is_not_restarted_beside_a_lost_gpu_even_an_ignored_one(joined):
    bench, cluster = joined(MANAGED, "MIGD_IGNORE_GPUS=1", gpus=2)
    bench.set(1, lost=True)
    done = bench.migd("switch", "all-1g.5gb", env=IMPATIENT)
    assert done.code == 2 and "while a GPU is lost (GPU 1)" in done.said
    assert (bench.changes(), cluster.writes) == ([], [])
    assert "while a GPU is lost" in bench.ok("doctor").said

    cluster.offers = {}  # with nothing left to lose, it is only said
    assert "while a GPU is lost" in bench.ok("plan", "-c", "all-1g.5gb").said


def test_late_devices_come_with_the_reason_from_the_plugins_pod(joined):
    bench, cluster = joined(MANAGED)
    cluster.faults.add("plugin crashes")
    said = bench.migd("switch", "all-1g.5gb", env=IMPATIENT).said
    assert "pod ns/plugin, has a container, main, that exited with status 1" in said
    assert 'saying "error starting plugins: failed to initialize NVML"' in said


@pytest.mark.parametrize("stated", [True, False])
def test_with_the_strategy_none_the_plugin_is_awaited_too(joined, stated):
    bench, cluster = joined(MANAGED, strategy="none", stated=stated)
    cluster.faults.add("plugin is silent")
    assert bench.migd("switch", "all-1g.5gb", env=IMPATIENT).code == 1
    assert cluster.cordoned
    cluster.faults.clear()
    bench.ok("apply")
    assert cluster.serves()


# DRA


@pytest.mark.parametrize("operand", ["dra-validator", "dcgm-dra", "dcgm-exporter-dra"])
def test_the_operators_claimants_are_no_jobs_and_end_before_its_dra_driver(joined, operand):
    bench, cluster = joined(MANAGED, plugin=None)
    cluster.add_dra_driver()
    cluster.add_claiming_operand(operand, listed=operand != "dra-validator")
    before = dict(cluster.labels)
    cluster.faults.add(f"{operand} stays")
    gate, run = bench.gate_in_driver(), bench.start("switch", "all-1g.5gb")
    eventually(lambda: "pause" in cluster.writes)
    looks_again(cluster)
    assert cluster.labels[DRA_SWITCH] == "true"
    cluster.faults.clear()
    gate.reached()
    assert not cluster.pods
    gate.open()
    assert run.wait().code == 0
    assert (cluster.labels, set(cluster.pods), cluster.cordoned) == (before, {"dra", operand}, False)


@pytest.mark.parametrize(("version", "readable", "code"), [("v1beta1", True, 0), ("v1", False, 3), ("v9", True, 3)])
def test_a_claim_is_read_in_an_older_version_too_and_counts_if_it_cannot_be(joined, version, readable, code):
    bench, cluster = joined(MANAGED)
    cluster.claimant("job", "network.example.com", listed=False)
    cluster.dra_version, cluster.claims = version, cluster.claims if readable else {}
    assert bench.migd("switch", "all-1g.5gb").code == code


@pytest.mark.parametrize(("container", "deleted"), [("gpus", ["delete dra"]), ("compute-domains", [])])
def test_a_dra_driver_from_its_own_chart_is_restarted_if_it_offers_gpus(joined, container, deleted):
    bench, cluster = joined(MANAGED, plugin=None)
    cluster.add_dra_driver(by_operator=False, container=container)
    bench.ok("switch", "all-1g.5gb")
    assert cluster.writes == ["cordon", *deleted, "uncordon"]


@pytest.mark.parametrize(
    ("by_operator", "fault"), [(True, "dra crashes"), (False, "dra crashes"), (False, "dra stays")]
)
def test_a_dra_driver_that_does_not_come_back_is_named_and_keeps_the_cordon(joined, by_operator, fault):
    bench, cluster = joined(MANAGED, plugin=None)
    cluster.add_dra_driver(by_operator)
    cluster.faults.add(fault)
    done = bench.migd("switch", "all-1g.5gb", env=IMPATIENT)
    assert done.code == 1 and "pod ns/dra" in done.said
    assert cluster.cordoned


# The cost to the API server


def fresh_lists(cluster):
    return [
        line for line in cluster.requests if line.startswith("GET /api/v1/pods") and "resourceVersion=0" not in line
    ]


def test_only_the_look_after_the_cordon_is_a_fresh_list_of_pods(joined):
    bench, cluster = joined(MANAGED, plugin="plain")
    cluster.give("job", slice_at(bench, 0))
    run = bench.start("switch", "all-1g.5gb", "--wait", "60")
    looks_again(cluster, 20)
    assert fresh_lists(cluster) == []
    cluster.remove("job")
    assert run.wait().code == 0
    assert len(fresh_lists(cluster)) == 1


def test_a_pod_that_the_servers_cache_lacks_is_still_seen_after_the_cordon(joined):
    bench, cluster = joined(MANAGED)
    cluster.claimant("late", listed=False)
    cluster.add(pod("bystander"))
    cluster.uncached.add("late")
    done = bench.migd("switch", "all-1g.5gb")
    assert done.code == 3 and "ns/late" in done.said


def test_a_deleted_plugin_is_not_taken_for_its_successor_while_the_cache_lags(joined, monkeypatch):
    bench, cluster = joined(MANAGED, plugin="plain")
    answer = cluster.answer
    monkeypatch.setattr(cluster, "answer", lambda verb, *rest: (200, {}) if verb == "DELETE" else answer(verb, *rest))
    bench.fault("NO_PERMISSION", skip=1)
    assert "ns/plugin, has not ended" in bench.migd("switch", "all-1g.5gb", env=IMPATIENT).said


# Allocations


@pytest.mark.parametrize("settings", [[MANAGED], []], ids=["managed", "absent"])
class TestAllocations:
    def test_a_slice_that_is_given_out_is_busy(self, joined, settings):
        bench, cluster = joined(*settings)
        cluster.give("job", f"{slice_at(bench, 2)}::3")
        done = bench.migd("switch", "all-1g.5gb")
        assert (done.code, bench.changes()) == (3, []) and "pod ns/job" in done.said
        assert cluster.serves()

    @pytest.mark.parametrize("start", [0, 2, 4])
    def test_of_equal_slices_the_allocated_one_stays(self, joined, settings, start):
        bench, cluster = joined(*settings)
        cluster.give("job", slice_at(bench, start))
        assert bench.apply(entry("all", {"2g.10gb": 1})).code == 0
        assert bench.placements() == {start: "2g.10gb"}

    def test_a_whole_gpu_is_busy_for_a_change_of_mode(self, joined, settings):
        bench, cluster = joined(*settings, label="all-disabled")
        cluster.give("job", bench.card()["uuid"])
        assert bench.migd("switch", "all-1g.5gb").code == 3

    def test_an_init_containers_device_is_busy_until_its_pod_is_gone(self, joined, settings):
        bench, cluster = joined(*settings)
        uid = cluster.checkpoint("job", "first", slice_at(bench, 0))
        cluster.containers["job"] = protobuf((1, "main"))
        assert "pod ns/job" in bench.migd("switch", "all-1g.5gb").said
        cluster.remove("job")
        assert uid in bench.lines("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")[0]
        bench.ok("switch", "all-1g.5gb")

    @pytest.mark.parametrize("listed", [True, False], ids=["listed", "of an init container or an old kubelet"])
    @pytest.mark.parametrize(("driver", "code"), [("gpu.nvidia.com", 3), ("compute-domain.nvidia.com", 0)])
    def test_a_dra_claim_on_a_gpu_holds_up_any_change(self, joined, settings, driver, code, listed):
        bench, cluster = joined(*settings)
        cluster.claimant("job", driver, listed)
        done = bench.migd("switch", "all-1g.5gb")
        assert done.code == code
        assert ("pod ns/job (a DRA claim)" in done.said) == bool(code)


def test_a_finished_pod_that_an_old_kubelet_still_lists_is_not_in_the_way(joined):
    bench, cluster = joined(MANAGED)
    cluster.give("done", slice_at(bench, 0), phase="Succeeded")
    bench.ok("switch", "all-1g.5gb")


def test_with_the_setting_absent_it_is_advised_and_the_api_is_left_alone(joined):
    bench, cluster = joined()
    for command in (["plan", "-c", "all-1g.5gb"], ["doctor"], ["switch", "all-1g.5gb"]):
        assert "MIGD_KUBERNETES" in bench.migd(*command).said
    assert (bench.layout(), cluster.requests) == ([SEVEN], [])


def test_with_the_setting_absent_the_checkpoint_speaks_for_a_silent_kubelet(joined):
    bench, cluster = joined()
    cluster.checkpoint("job", "main", slice_at(bench, 0))
    cluster.faults.add("kubelet")
    assert "pod ns/job" in bench.migd("switch", "all-1g.5gb").said and not bench.changes()


def test_no_turns_everything_off(joined):
    bench, cluster = joined("MIGD_KUBERNETES=no", LABELLED, "MIGD_CONFIGMAP=ns/layouts")
    cluster.give("job", slice_at(bench, 0))
    bench.daemon().says("in place")
    assert "MIGD_KUBERNETES" not in bench.ok("switch", "all-1g.5gb").said
    assert cluster.requests == []


# Taking back only migd's own


def test_an_earlier_cordon_and_other_values_of_the_labels_stay(joined):
    bench, cluster = joined(MANAGED)
    cluster.label({f"{DEPLOY}dcgm": "false", f"{DEPLOY}nvsm": "paused-for-mig-change"})
    cluster.edit({"spec": {"unschedulable": True}})
    before = dict(cluster.labels)
    bench.ok("switch", "all-1g.5gb")
    assert (cluster.writes, cluster.labels, cluster.cordoned) == (["pause", "resume"], before, True)


def test_what_others_do_in_mid_change_stays(joined):
    bench, cluster = joined(MANAGED)
    cluster.label({f"{DEPLOY}dcgm": "true", f"{DEPLOY}nvsm": "true"})
    gate, run = bench.gate_in_driver(), bench.start("switch", "all-1g.5gb")
    gate.reached()
    cluster.label({SWITCH: "paused-for-mig-change_paused-for-driver-upgrade", f"{DEPLOY}dcgm": "false"})
    cluster.label({f"{DEPLOY}nvsm": None})
    for value in (None, True):
        cluster.edit({"spec": {"unschedulable": value}})
    gate.open()
    assert run.wait().code == 0
    assert cluster.labels == {SWITCH: "paused-for-driver-upgrade", f"{DEPLOY}dcgm": "false"}
    assert cluster.cordoned and owes_nothing(bench)


def test_a_label_that_changes_just_before_the_pause_is_not_overwritten(joined):
    bench, cluster = joined(MANAGED)
    key = f"{DEPLOY}dcgm"
    cluster.label({key: "true"})
    cluster.before_patch = lambda patch: key in patch["metadata"].get("labels", ()) and cluster.label({key: "false"})
    bench.ok("switch", "all-1g.5gb")
    assert cluster.labels == {SWITCH: "true", key: "false"}


@pytest.mark.parametrize("write", range(len(WHOLE_CHANGE)), ids=WHOLE_CHANGE)
def test_a_kill_at_any_write_is_made_good_by_the_daemon(joined, write):
    bench, cluster = joined(MANAGED)
    with cluster.lock:
        run = bench.start("switch", "all-1g.5gb")
        cluster.before_patch = lambda _: len(cluster.writes) == write and os.kill(run.pid, signal.SIGKILL)
    assert run.wait().code == -signal.SIGKILL
    eventually(lambda: len(cluster.writes) > write)
    bench.daemon()
    eventually(lambda: owes_nothing(bench) and bench.status()["ok"])
    assert cluster.serves() and cluster.labels == {SWITCH: "true"}


def test_a_cordon_that_was_journalled_but_never_made_is_not_taken_from_an_administrator(joined):
    bench, cluster = joined(MANAGED)
    bench.write("/var/lib/migd/kubernetes-cordon.json", '{"version": 1, "owed": true}')
    cluster.node["spec"]["unschedulable"] = True
    bench.ok("switch", "all-1g.5gb")
    assert cluster.cordoned and owes_nothing(bench)


def test_nothing_is_done_that_could_not_be_journalled(joined):
    bench, cluster = joined(MANAGED)
    for folder in ("/var/lib/migd", "/run/migd"):
        bench.host.path(f"{folder}/kubernetes-cordon.json").mkdir()
    assert (bench.migd("switch", "all-1g.5gb").code, cluster.writes, bench.changes()) == (1, [], [])


def test_a_run_that_awaits_its_devices_does_not_end_the_next_runs_pause(joined):
    bench, cluster = joined(MANAGED)
    cluster.faults.add("plugin is silent")
    first = bench.start("switch", "all-1g.5gb")
    eventually(lambda: "waiting for the node to offer" in first.text())
    gate, second = bench.gate_in_driver(), bench.start("switch", "all-3g.20gb")
    gate.reached()
    first.wait()
    assert cluster.cordoned and cluster.labels[SWITCH] != "true"
    cluster.faults.clear()
    gate.open()
    assert second.wait().code == 0 and cluster.serves()


def test_a_pause_that_begins_while_another_is_being_ended_stays_on_record(joined):
    bench, cluster = joined(MANAGED)
    cluster.label({SWITCH: PAUSED})
    store.save(bench.host, Pause(labels=[SWITCH], plugin="paused"))
    newer = Pause(process.identity(bench.holder().pid), [SWITCH], plugin="paused")
    cluster.before_patch = lambda _: store.save(bench.host, newer)
    with Machine(bench.host, Settings()) as machine:
        KubernetesResume(machine, lambda: Api(bench.host, Settings())).await_devices(0)
    assert store.load(bench.host, Pause) == newer


def test_a_stopping_daemon_takes_back_the_cordon_of_a_change_that_waits(joined):
    bench, cluster = joined(MANAGED)
    cluster.give("job", slice_at(bench, 0))
    bench.select("all-1g.5gb", MANAGED)
    daemon = bench.daemon()
    daemon.says("ns/job")
    assert cluster.cordoned
    daemon.stop()
    assert cluster.writes == ["cordon", "uncordon"]


# Outages


@pytest.mark.parametrize(
    ("fault", "why"), [("api", "cannot reach the Kubernetes API"), ("kubelet", "kubelet does not answer")]
)
def test_an_outage_changes_nothing_and_is_tried_again(joined, fault, why):
    bench, cluster = joined(MANAGED)
    cluster.faults.add(fault)
    bench.end(cluster.kubelet)
    bench.holder(cgroup="/kubepods/besteffort/pod1/1")
    bench.select("all-1g.5gb", MANAGED)
    bench.daemon().ready()
    eventually(lambda: why in bench.status()["reason"])
    assert (bench.changes(), cluster.writes) == ([], [])
    cluster.faults.clear()
    eventually(lambda: bench.layout() == [SEVEN] and cluster.serves())


def test_pods_that_outlive_kubelet_keep_the_node_as_it_is(joined):
    bench, cluster = joined(MANAGED)
    bench.end(cluster.kubelet)
    bench.host.path("/var/lib/kubelet/pod-resources/kubelet.sock").unlink()
    running = bench.holder(cgroup="/kubepods/besteffort/pod1/1")
    assert "kubelet does not answer" in bench.migd("switch", "all-1g.5gb").said and not bench.changes()
    bench.end(running)
    bench.ok("switch", "all-1g.5gb")
    assert cluster.requests == []


def test_an_outage_in_mid_change_delays_only_the_resume(joined):
    bench, cluster = joined(MANAGED)
    gate, run = bench.gate_in_driver(), bench.start("switch", "all-1g.5gb")
    gate.reached()
    cluster.faults.add("api")
    gate.open()
    eventually(lambda: "not resumed yet" in run.text())
    cluster.faults.clear()
    assert run.wait().code == 0 and cluster.serves()


# The label and the ConfigMap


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


# Credentials


@pytest.mark.parametrize(
    ("path", "root"),
    [
        ("/etc/kubernetes/kubelet.conf", "/var/lib/kubelet"),
        ("/var/lib/rancher/k3s/agent/kubelet.kubeconfig", "/var/lib/kubelet"),
        ("/var/lib/rancher/rke2/agent/kubelet.kubeconfig", "/var/lib/kubelet"),
        ("/var/snap/microk8s/current/credentials/kubelet.config", "/var/snap/microk8s/common/var/lib/kubelet"),
        ("/var/lib/kubelet/kubeconfig", "/var/lib/kubelet"),
    ],
    ids=["kubeadm", "k3s", "rke2", "MicroK8s", "EKS"],
)
def test_each_distributions_files_are_found(joined, path, root):
    bench, cluster = joined(MANAGED, root=root)
    bench.host.path(KUBEADM).unlink()
    assert "set MIGD_KUBECONFIG" in bench.migd("switch", "all-1g.5gb").said
    cluster.write_kubeconfig(path)
    bench.ok("switch", "all-1g.5gb")
    assert cluster.writes == WHOLE_CHANGE


def test_the_setting_outranks_kubelets_flag_and_that_the_usual_places(joined):
    bench, cluster = joined()
    cluster.tokens = {"flag"}
    cluster.write_kubeconfig("/opt/flag", token="flag")
    bench.write(f"/proc/{cluster.kubelet.pid}/cmdline", "kubelet\0--bootstrap-kubeconfig=/x\0--kubeconfig\0/opt/flag\0")
    assert Api(bench.host, Settings()).node().name == NODE
    cluster.tokens = {"setting"}
    cluster.write_kubeconfig("/opt/setting", tokenFile="token")
    bench.write("/opt/token", "setting\n")
    assert Api(bench.host, Settings(kubeconfig="/opt/setting")).node().name == NODE


@pytest.mark.parametrize(
    ("file", "text"),
    [("status", "Uid:\t54321\n"), ("status", "Uid:\t0\nNSpid:\t99\t1\n"), ("cgroup", "0::/kubepods/pod1/1\n")],
    ids=["a user's", "a container's", "a pod's"],
)
def test_a_process_that_is_only_named_kubelet_is_not_believed(joined, file, text):
    bench, cluster = joined()
    assert kubelet.find(bench.host).pid == cluster.kubelet.pid
    bench.host.path(f"/proc/{cluster.kubelet.pid}/{file}").unlink()
    bench.write(f"/proc/{cluster.kubelet.pid}/{file}", text)
    assert kubelet.find(bench.host).pid is None


def test_credentials_that_name_no_node_leave_the_name_to_kubelet(joined):
    bench, cluster = joined()
    cluster.user = "admin"
    api = Api(bench.host, Settings())
    assert api.node_name == os.uname().nodename.lower()
    api.close()
    bench.write(f"/proc/{cluster.kubelet.pid}/cmdline", "k3s\0agent\0--kubelet-arg=hostname-override=GPU-1\0")
    assert api.node().name == NODE


def certificate(folder, name, issuer=None, *extensions):
    """With no key usage and no key identifiers, as MicroK8s and EKS once made them."""
    (folder / "empty.cnf").write_text("[req]\ndistinguished_name=none\n[none]\n")
    command = f"openssl req -config empty.cnf -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name}"
    command += f" -out {name}.crt -keyout {name}.key" + (f" -CA {issuer}.crt -CAkey {issuer}.key" if issuer else "")
    for extension in ("subjectKeyIdentifier=none", "authorityKeyIdentifier=none", *extensions):
        command += f" -addext {extension}"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("authority", "name", "reached"),
    [("cluster", "api.test", True), ("stranger", "api.test", False), ("cluster", "other.test", False)],
)
def test_the_server_is_checked_as_kubelet_checks_it(joined, tmp_path, monkeypatch, authority, name, reached):
    bench, cluster = joined()
    for subject, issuer in (("root", None), ("cluster", "root"), ("stranger", None)):
        certificate(tmp_path, subject, issuer, "basicConstraints=critical,CA:TRUE")
    certificate(tmp_path, "server", "cluster", "subjectAltName=DNS:api.test")
    serving, usual = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context
    serving.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")

    def as_in_python_3_13(**how):
        context = usual(**how)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    where = {"server": f"https://127.0.0.1:{cluster.serve_tls(serving)}", "tls-server-name": name}
    cluster.write_kubeconfig(KUBEADM, where | {"certificate-authority": str(tmp_path / f"{authority}.crt")})
    if reached:
        assert Api(bench.host, Settings()).node().name == NODE
    else:
        with pytest.raises(ClusterOutage, match="CERTIFICATE_VERIFY_FAILED"):
            Api(bench.host, Settings()).node()


def test_the_proxy_of_the_kubeconfig_is_used(joined):
    bench, cluster = joined()
    cluster.write_kubeconfig(KUBEADM, {"server": cluster.url, "proxy-url": cluster.url})
    assert Api(bench.host, Settings()).node_name == NODE
    assert cluster.requests[0].startswith(f"POST {cluster.url}/apis/")  # only a proxy is given the whole URL


@pytest.mark.parametrize("version", ["v1beta1", "v1"])
def test_an_exec_plugin_is_asked_again_when_its_token_has_expired(joined, version):
    bench, cluster = joined()
    bench.program("aws", """echo "$* $REGION" >>asked; printf '{"status": {"token": "%s"}}' $(wc -l <asked)""")
    plugin = {"apiVersion": f"client.authentication.k8s.io/{version}", "command": "aws", "args": ["eks", "get-token"]}
    plugin |= {"env": [{"name": "REGION", "value": "north"}], "interactiveMode": "Never"}
    cluster.write_kubeconfig(KUBEADM, exec=plugin)
    api = Api(bench.host, Settings())
    for token in ("1", "1", "2"):
        cluster.tokens = {token}
        assert api.node().name == NODE
    assert bench.lines("/asked") == ["eks get-token north"] * 2


def test_an_exec_plugin_has_a_deadline(joined):
    bench, cluster = joined()
    bench.program("aws", "exec sleep 600")
    cluster.write_kubeconfig(KUBEADM, exec={"apiVersion": "v1", "command": "aws", "env": None})
    with pytest.raises(ClusterOutage, match="did not finish"):
        Api(bench.host, Settings(hook_timeout=0.1)).node()


def test_root_runs_no_plugin_from_a_file_that_others_can_write(joined, monkeypatch):
    bench, cluster = joined()
    bench.program("aws", "touch ran")
    cluster.write_kubeconfig(KUBEADM, exec={"apiVersion": "v1", "command": "aws"}).chmod(0o666)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(ClusterOutage, match="writable by users other than root"):
        Api(bench.host, Settings()).node()
    assert not bench.has("/ran")


@pytest.mark.parametrize("text", ["", "[]", "clusters: 3", "a: [secret", '{"clusters": [], "contexts": []}', "\0"])
def test_a_damaged_kubeconfig_is_named_and_not_quoted(joined, text):
    bench, _ = joined()
    bench.write(KUBEADM, text)
    with pytest.raises(ClusterOutage, match=KUBEADM) as caught:
        Api(bench.host, Settings()).node()
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("setting", ["", "yes"])
def test_a_node_without_kubernetes_never_imports_its_libraries(tmp_path, setting):
    environment = {"XDG_STATE_HOME": tmp_path, "PYTHONPROFILEIMPORTTIME": "1", "MIGD_KUBERNETES": setting}
    migd, said = [sys.executable, "-m", "migd", "--simulate", "a100-40gb"], ""
    for command in ("switch all-1g.5gb", "plan -c all-7g.40gb", "status", "doctor"):
        said += subprocess.run([*migd, *command.split()], env=environment, capture_output=True, text=True).stderr
    with subprocess.Popen([*migd, "daemon"], env=environment, stderr=subprocess.PIPE, text=True) as daemon:
        said += "".join(iter(lambda: daemon.stderr.readline() or "all-1g.5gb: in place\n", "all-1g.5gb: in place\n"))
        daemon.terminate()
    imported = {line.split()[-1] for line in said.splitlines() if line.startswith("import time:")}
    assert "migd.daemon.passes" in imported and not imported & {"lightkube", "httpx", "h2"}


def test_a_later_pod_of_the_same_name_is_not_deleted(joined):
    bench, cluster = joined(plugin="plain")
    api = Api(bench.host, Settings())
    (earlier,) = api.pods()
    cluster.add(pod("plugin", owner="DaemonSet"))
    api.delete(earlier)
    assert cluster.writes == []


def test_a_reply_of_kubelet_that_is_cut_short_is_not_a_shorter_list(joined):
    bench, cluster = joined()
    cluster.give("job", slice_at(bench, 0))
    cluster.faults.add("cut")
    with pytest.raises(ClusterOutage, match="cut short"):
        kubelet.find(bench.host).listing()


def test_what_a_hook_prints_does_not_turn_failed_into_pending(joined):
    bench, cluster = joined(LABELLED)
    bench.hooks(apply_start="echo kubelet does not answer; exit 1")
    cluster.label({LABEL: "all-1g.5gb"})
    bench.daemon()
    eventually(lambda: cluster.labels.get(STATE) == "failed")


@pytest.mark.parametrize("settings", [[MANAGED], []])
@pytest.mark.parametrize("mode_stays", [True, False])
def test_a_claim_does_not_keep_its_own_slice_from_coming_back(joined, settings, mode_stays):
    bench, cluster = joined(*settings, plugin=None)
    cluster.add_dra_driver()
    cluster.claimant("job", listed=True)
    bench.sim.load_driver()
    bench.set(0, mode=mode_stays, pending=mode_stays)
    bench.migd("apply", env=IMPATIENT)
    assert bench.layout() == [THIRDS]
    assert bench.migd("switch", "all-1g.5gb", env=IMPATIENT).code == 3
