"""What migd does when `nvidia-smi -r` refuses."""

import pytest

from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, entry


@pytest.mark.parametrize("refusal", ["GPU 00000000:07:00.0 is the primary GPU", "GPU requires reset"])
def test_a_reset_that_can_never_work_leaves_the_mode_to_a_reboot(node, refusal):
    bench = node(manual_reset=True)
    bench.fault(refusal, on="reset", times=99)
    result = bench.migd("switch", "all-balanced")
    assert result.code == 4
    assert refusal in result.said
    assert bench.card()["pending"]
    bench.boot()
    assert bench.layout() == [BALANCED]


def test_in_a_vm_a_reset_that_is_refused_as_in_use_names_the_drm_module(node):
    bench = node(passthrough=True, resets_in_vm=True)
    bench.write("/sys/module/nvidia_drm/parameters/modeset", "Y\n")
    result = bench.migd("switch", "all-balanced")
    assert result.code == 3
    assert "nvidia_drm" in result.said
    assert not bench.card()["pending"]


def test_gpus_that_refuse_to_be_reset_singly_are_reset_together(node):
    bench = node("2xa100-40gb", manual_reset=True, bridged=True)
    bench.ok("switch", "all-balanced")
    assert bench.layout() == [BALANCED] * 2
    assert [kind for kind, _ in bench.changes()].count("reset") == 1


def test_a_peer_that_the_change_is_not_about_is_not_reset(node):
    bench = node("2xa100-40gb", manual_reset=True, bridged=True)
    bench.seed(BALANCED_AT, 1)
    result = bench.apply(entry([0], SEVEN))
    assert result.code == 1
    assert "NVLink peers" in result.said
    assert bench.placements(1) == BALANCED_AT


def test_a_reset_that_only_claims_to_have_worked_leaves_the_mode_to_a_reboot(node):
    bench = node(manual_reset=True)
    bench.fault("ignore", on="reset", times=99)
    result = bench.migd("switch", "all-balanced")
    assert result.code == 4 and "the reset did not take effect" in result.said
