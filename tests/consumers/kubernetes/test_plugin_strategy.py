"""The layouts that the device plugin takes, and those that migd refuses for its sake."""

import pytest

from tests.support import nvidia_plugin
from tests.support.harness import SEVEN, THIRDS, entry
from tests.support.kube_standin import SWITCH
from tests.support.kubernetes_node import IMPATIENT, MANAGED, slice_at
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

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
    ("settings", "stated"),
    sampled([([MANAGED], True), ([MANAGED], False), ([], True)], quick=[0, 2]),
    ids=["pod", "config file", "absent"],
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
    # Between the daemon's tries.
    eventually(lambda: bench.status()["state"] == "fallback" and bench.migd("status", "--ready").code == 0)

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
