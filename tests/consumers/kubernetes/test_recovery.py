"""migd takes back only its own cordon and pause, after a kill or an outage too."""

import os
import signal

import pytest

from migd.consumers.kubernetes.api import Api
from migd.consumers.kubernetes.node import Pause
from migd.consumers.kubernetes.objects import PAUSED
from migd.consumers.kubernetes.resume import KubernetesResume
from migd.core.settings import Settings
from migd.gpu.machine import Machine
from migd.state import store
from migd.system import process
from tests.support.harness import SEVEN
from tests.support.kube_standin import DEPLOY, SWITCH
from tests.support.kubernetes_node import (
    MANAGED,
    WHOLE_CHANGE,
    owes_nothing,
    slice_at,
)
from tests.support.waiting import eventually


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
