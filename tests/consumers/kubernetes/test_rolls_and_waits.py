"""Rolls, `set`, `undo`, ignored cards and waiting switches, under Kubernetes."""

import pytest

from tests.support.harness import SEVEN, THIRDS
from tests.support.kube_standin import NODE
from tests.support.kubernetes_node import LABEL, LABELLED, MANAGED, STATE, WHOLE_CHANGE, looks_again, owes_nothing
from tests.support.slurm_node import fails
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

ROLLING = "MIGD_ROLLING=yes"
STEP = ["pause", "resume"]


def first_slice(bench, gpu):
    return bench.card(gpu)["instances"][0]["computes"][0]["uuid"]


def who(bench):
    return [each["cause"] for each in bench.migd("history", "--json").json["changes"]]


def state(bench):
    return bench.status()["state"]


@pytest.mark.exhaustive
def test_a_roll_by_node_label_keeps_one_cordon_and_pauses_for_each_step(joined):
    bench, kube = joined(LABELLED, ROLLING, gpus=3)
    for gpu in (1, 2):
        kube.give(f"job{gpu}", first_slice(bench, gpu))
    bench.daemon().says("in place")
    kube.label({LABEL: "all-1g.5gb"})
    for gpu in (1, 2):
        eventually(lambda gpu=gpu: kube.offers == kube.devices() and bench.layout()[gpu - 1] == SEVEN)
        looks_again(kube, 30)
        assert kube.writes == ["cordon", *STEP * gpu] and bench.layout()[gpu] == THIRDS
        eventually(lambda gpu=gpu: f"ns/job{gpu}" in kube.message and state(bench) == "waiting")
        assert kube.labels[STATE] == "pending"
        kube.remove(f"job{gpu}")
    eventually(lambda: kube.labels[STATE] == "success")
    assert kube.writes == ["cordon", *STEP * 3, "uncordon"] and kube.serves() and owes_nothing(bench)
    assert who(bench) == ["switch", *["node label"] * 3]

    assert f"kubectl label node {NODE}" in bench.migd("undo").said
    assert f"kubectl label node {NODE}" in bench.migd("set", "0", "off").said


@pytest.mark.parametrize("roller", sampled(["daemon", "command"]))
def test_a_roll_goes_on_behind_its_cordon_while_the_plugin_offers_nothing(joined, roller):
    bench, kube = joined(MANAGED, ROLLING, "MIGD_UNIT_TIMEOUT=0.3", gpus=2)
    kube.give("job", first_slice(bench, 1))
    kube.faults.add("plugin is silent")
    run = bench.daemon().ready() if roller == "daemon" else bench.start("switch", "all-1g.5gb", "--wait")
    if roller == "daemon":
        bench.select("all-1g.5gb", MANAGED, ROLLING, "MIGD_UNIT_TIMEOUT=0.3")
    eventually(lambda: "until it offers its devices" in run.text())
    looks_again(kube, 30)
    assert (state(bench), bench.layout(), kube.writes) == ("waiting", [SEVEN, THIRDS], ["cordon", *STEP])
    kube.remove("job")
    eventually(lambda: bench.layout() == [SEVEN] * 2 and state(bench) == "failed")
    assert kube.cordoned
    kube.faults.clear()
    bench.ok("apply")
    eventually(lambda: kube.serves() and bench.status()["ok"])


def test_a_roll_is_waiting_again_once_an_outage_is_over(joined):
    bench, kube = joined(LABELLED, ROLLING, gpus=2)
    kube.give("job", first_slice(bench, 1))
    daemon = bench.daemon()
    daemon.says("in place")
    kube.label({LABEL: "all-1g.5gb"})
    eventually(lambda: bench.layout()[0] == SEVEN and kube.offers == kube.devices())
    looks_again(kube, 30)
    kube.faults.add("api")
    eventually(lambda: "stays cordoned: cannot reach" in bench.status()["reason"])
    daemon.stop()  # so that the API comes back for a whole pass, and not just for its uncordon
    kube.faults.clear()
    bench.daemon()
    eventually(lambda: state(bench) == "waiting" and "ns/job" in kube.message)
    kube.remove("job")
    eventually(lambda: kube.labels[STATE] == "success" and kube.serves())


def test_the_daemon_finishes_a_rolling_switch_and_a_set_meanwhile_leaves_the_cordon(joined):
    bench, kube = joined(MANAGED, gpus=2)
    kube.give("job", first_slice(bench, 1))
    bench.daemon().says("in place")
    assert bench.migd("switch", "all-1g.5gb", "--rolling").code == 3
    eventually(lambda: kube.cordoned and state(bench) == "waiting")
    kube.writes.clear()
    assert bench.migd("set", "0", "7g.40gb").code == 3
    assert (bench.layout(), kube.writes) == ([{"7g.40gb": 1}, THIRDS], STEP)
    kube.remove("job")
    eventually(lambda: bench.status()["ok"] and kube.serves() and owes_nothing(bench))
    assert bench.layout() == [{"7g.40gb": 1}, SEVEN]


def test_set_and_undo_go_round_a_pod_on_another_gpu(joined):
    bench, kube = joined(MANAGED, gpus=2)
    kube.give("job", first_slice(bench, 1))
    assert bench.migd("set", "1", "7g.40gb").code == 3 and kube.writes == ["cordon", "uncordon"]
    for command, layout in ((["set", "0", "7g.40gb"], {"7g.40gb": 1}), (["undo"], THIRDS)):
        kube.writes.clear()
        bench.ok(*command)
        assert (bench.layout(), kube.writes) == ([layout, THIRDS], WHOLE_CHANGE) and kube.serves()


def test_ignoring_an_absent_card_makes_a_labelled_node_well(joined):
    bench, kube = joined(LABELLED, gpus=2)
    address = bench.unplug(1)["address"]
    kube.label({LABEL: "all-2g.10gb"})
    bench.daemon()
    eventually(lambda: kube.labels.get(STATE) == "failed" and "MIGD_IGNORE_GPUS" in kube.message)
    bench.select("all-2g.10gb", LABELLED, f"MIGD_IGNORE_GPUS={address}")
    eventually(lambda: kube.labels.get(STATE) == "success")
    kube.label({LABEL: "all-1g.5gb"})
    eventually(lambda: bench.layout() == [SEVEN] and kube.serves() and kube.labels[STATE] == "success")


@pytest.mark.parametrize("fault", ["api", "kubelet"])
def test_a_waiting_switch_outlasts_an_outage_at_its_start(joined, fault):
    bench, kube = joined(MANAGED)
    kube.faults.add(fault)
    run = bench.start("switch", "all-1g.5gb", "--wait")
    eventually(lambda: "waiting: " in run.text() or run.ended())
    assert (bench.changes(), kube.writes) == ([], [])
    kube.faults.clear()
    assert run.wait().code == 0
    assert (bench.layout(), kube.writes) == ([SEVEN], WHOLE_CHANGE) and owes_nothing(bench)


def test_a_waiting_switch_keeps_its_cordon_through_an_outage(joined):
    bench, kube = joined(MANAGED)
    kube.give("job", first_slice(bench, 0))
    run = bench.start("switch", "all-1g.5gb", "--wait")
    eventually(lambda: "ns/job" in run.text())
    kube.faults.add("api")
    eventually(lambda: "waiting: cannot reach" in run.text() or run.ended())
    kube.remove("job")
    kube.faults.clear()
    assert run.wait().code == 0 and kube.writes == WHOLE_CHANGE and bench.status()["ok"]


def test_an_outage_that_outlasts_the_wait_is_a_failure(joined):
    bench, kube = joined(MANAGED)
    kube.faults.add("api")
    assert "cannot reach the Kubernetes API" in fails(bench, "switch", "all-1g.5gb", "--wait", "1")
    assert not bench.changes() and owes_nothing(bench)
