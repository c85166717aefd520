"""Pods and DRA claims that hold up a change, and what asking about them costs the API server."""

import pytest

from migd.consumers.kubernetes import kubelet
from migd.core.errors import ClusterOutage
from tests.support.harness import SEVEN, THIRDS, entry
from tests.support.kube_standin import DRA_SWITCH, pod, protobuf
from tests.support.kubernetes_node import IMPATIENT, LABELLED, MANAGED, looks_again, slice_at
from tests.support.sweeps import sampled
from tests.support.waiting import eventually


@pytest.mark.parametrize("operand", sampled(["dra-validator", "dcgm-dra", "dcgm-exporter-dra"]))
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


@pytest.mark.parametrize("fault", ["cut", "refused"])
def test_a_reply_of_kubelet_that_is_not_whole_is_not_a_shorter_list(joined, fault):
    bench, cluster = joined()
    cluster.give("job", slice_at(bench, 0))
    cluster.faults.add(fault)
    with pytest.raises(ClusterOutage, match={"cut": "cut short", "refused": "was refused"}[fault]):
        kubelet.find(bench.host).listing()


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
