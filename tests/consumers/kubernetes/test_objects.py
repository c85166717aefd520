"""The pure parts of the Kubernetes support."""

import json

import pytest

from migd.consumers.kubernetes import offers, podresources, strategy
from migd.consumers.kubernetes.objects import layout_files, parse_pod
from migd.consumers.kubernetes.offers import OfferedGpu
from migd.core.errors import Impossible, Trouble
from migd.core.model import Gpu
from migd.core.planner import Plan
from migd.core.verdict import LayoutState, State, judge
from migd.daemon.cluster import node_status
from tests.support.kube_standin import SWITCH, pod, protobuf

WHOLE, PARTED, ONE, TWO, OLD = (
    f"{kind}-{number:08}-0000-0000-0000-000000000000" for number, kind in enumerate(["GPU", "GPU", "MIG", "MIG", "MIG"])
)
CARDS = [OfferedGpu(WHOLE, None), OfferedGpu(PARTED, frozenset([ONE, TWO]))]
CHART = {"app.kubernetes.io/name": "nvidia-device-plugin"}
MOUNTS = {"volumeMounts": [{"mountPath": "/var/lib/kubelet/device-plugins"}]}


@pytest.mark.parametrize(
    ("listed", "known", "excused", "why"),
    [
        ([WHOLE, ONE, TWO], "mixed", [], ""),
        ([WHOLE, f"{ONE}::0", f"{ONE}::1", f"{TWO}::0"], "", [], ""),
        ([WHOLE, ONE], "single", [], f"does not list {TWO}"),
        ([WHOLE, ONE], "mixed", [TWO], ""),
        ([], "", [], "does not list"),
        ([WHOLE, ONE, TWO, OLD], "", [], f"still lists {OLD}"),
        ([WHOLE], "none", [], f"does not list {PARTED}"),
        ([WHOLE], "none", [PARTED], ""),
        ([WHOLE, ONE, TWO], "none", [], ""),
        ([WHOLE, PARTED], "none", [], ""),
        ([WHOLE, PARTED], "", [], ""),
        ([WHOLE, PARTED], "mixed", [], f"still lists {PARTED} as a whole GPU"),
    ],
)
def test_kubelet_must_list_the_present_devices_as_the_strategy_offers_them(listed, known, excused, why):
    gap = offers.device_gap({"nvidia.com/gpu": frozenset(listed)}, CARDS, known, excused)
    assert why in gap and bool(why) == bool(gap)


@pytest.mark.parametrize(
    ("replicas", "advertised", "agrees"),
    [
        (2, {"nvidia.com/gpu": "2", "nvidia.com/mig-1g.5gb": "0", "nvidia.com/hostdev": "4", "cpu": "8"}, True),
        (2, {"nvidia.com/gpu": "1"}, False),
        (2, {}, False),
        (2, {"nvidia.com/gpu": "2", "nvidia.com/mig-1g.5gb": "7"}, False),
        (1000, {"nvidia.com/gpu": "1k"}, True),
    ],
)
def test_the_node_must_advertise_what_kubelet_lists(replicas, advertised, agrees):
    listed = {"nvidia.com/gpu": frozenset(f"{ONE}::{number}" for number in range(replicas))}
    assert (not offers.count_gap(listed, advertised)) == agrees


@pytest.mark.parametrize(
    ("made", "plain"),
    [
        (pod("p", {"name": "nvidia-device-plugin-ds"}, "DaemonSet"), True),
        (pod("p", CHART, "DaemonSet", main=MOUNTS), True),
        (pod("p", CHART, "DaemonSet", main=MOUNTS, nodeSelector={SWITCH: "true"}), False),
        (pod("p", CHART, "DaemonSet"), False),
        (pod("p", CHART, "Job", main=MOUNTS), False),
        (pod("p", CHART, "DaemonSet", main=MOUNTS | {"resources": {"limits": {"nvidia.com/gpu": 1}}}), False),
        (pod("nvidia-device-plugin-daemonset-abcde", {}, "DaemonSet", main=MOUNTS), False),
    ],
)
def test_only_nvidias_plugin_with_no_selector_may_be_deleted(made, plain):
    assert parse_pod(made).is_plain_plugin == plain


def test_the_display_card_of_a_dgx_station_is_no_gpu_with_mig_off():
    def vet(other):
        plan = Plan((Gpu(0, "a", mode=True), Gpu(1, "b", other)), (), (), ())
        strategy.require_accepted("single", plan, {}, mode_only=True)

    vet("NVIDIA DGX Display")
    with pytest.raises(Impossible, match="MIG off on GPU 1"):
        vet("NVIDIA T4")


def test_the_claims_of_a_kubelet_before_1_32_are_read_too():
    claim = {"PodUIDs": {"uid": {}}, "DriverState": {"gpu.nvidia.com": {}}}
    saved = json.dumps({"version": "v1", "entries": [claim], "checksum": 1})
    assert podresources.parse_dra_checkpoint(saved) == [("uid", "gpu.nvidia.com")]
    assert podresources.parse_dra_checkpoint('{"version": "v1", "checksum": 1}') == []


def test_the_plugins_flag_outranks_its_environment():
    main = {"env": [{"name": "MIG_STRATEGY", "value": "single"}]}
    assert parse_pod(pod("p", main=main)).mig_strategy == "single"
    assert parse_pod(pod("p", main=main | {"args": ["--mig-strategy=none"]})).mig_strategy == "none"


@pytest.mark.parametrize(
    ("verdict", "drained", "state"),
    [
        (LayoutState(State.IN_PLACE), False, "success"),
        (LayoutState(State.IN_PLACE), True, "pending"),
        (LayoutState(State.WAITING), True, "pending"),
        (LayoutState(State.REBOOT_NEEDED), True, "rebooting"),
        (LayoutState(State.FAILED, "no answer", trouble=Trouble.CLUSTER_AWAY), False, "pending"),
        (LayoutState(State.FAILED, "a hook failed: kubelet does not answer"), False, "failed"),
        (LayoutState(State.FAILED, "the NVIDIA driver is not loaded", trouble=Trouble.NO_DRIVER), False, "failed"),
        (LayoutState(State.FALLBACK, "one\n" * 1000, in_place=True), False, "failed"),
        (LayoutState(State.DRIFTED), False, "failed"),
        (LayoutState(State.MANUAL), False, "failed"),
    ],
)
def test_a_verdict_in_nvidias_words(verdict, drained, state):
    found = node_status("mine", judge(verdict), drained, awaits_driver=False)
    assert (found.state, found.condition["status"]) == (state, str(state == "success"))
    assert found.reason.isalpha() and len(found.message) <= 1000 and "\n" not in found.message


def test_a_device_on_two_numa_nodes_counts_once_and_unknown_fields_are_skipped():
    device = protobuf((1, "nvidia.com/gpu"), (2, ONE)) + b"\x20\x96\x01" + b"\x29" + bytes(8)
    assert podresources.parse_allocatable(protobuf((1, device), (1, device))) == {"nvidia.com/gpu": {ONE}}


def test_a_message_that_is_cut_short_is_never_taken_for_one_with_no_pods():
    message = protobuf((1, protobuf((1, "job"), (2, "ns"), (3, protobuf((1, "main"), (2, protobuf((2, ONE))))))))
    assert podresources.parse_list(message).grants == [("ns/job", "main", "", {ONE})]
    for size in range(1, len(message)):
        with pytest.raises(ValueError, match="cut short"):
            podresources.parse_list(message[:size])


@pytest.mark.parametrize("ids", [[ONE, TWO], {"0": [ONE], "1": [ONE, TWO]}])
def test_both_forms_of_the_checkpoint_are_read(ids):
    given = {"PodUID": "uid", "ContainerName": "main", "ResourceName": "r", "DeviceIDs": ids}
    assert podresources.parse_checkpoint(json.dumps({"Data": {"PodDeviceEntries": [given]}}))[0].ids == {ONE, TWO}


def test_a_configmaps_layouts_are_nvidias_key_or_else_its_yaml_files():
    data = {"a.yaml": "a", "notes.txt": "b"}
    assert layout_files({"data": data}) == {"a.yaml": "a"}
    assert layout_files({"data": data | {"config.yaml": "c"}}) == {"config.yaml": "c"}
