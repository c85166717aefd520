"""Where the features meet: rolls, `set`, `undo` and ignored cards under Kubernetes and Slurm, and with named slices."""

import pytest
import test_kubernetes
import test_names
import test_slurm_drains
from harness import SEVEN, THIRDS, eventually
from kube_standin import NODE
from test_kubernetes import LABEL, LABELLED, MANAGED, STATE, WHOLE_CHANGE, looks_again, owes_nothing
from test_names import CHAT, MIXED, bind_chat, named, places, published
from test_slurm_drains import fails

joined, lab, cluster = test_kubernetes.joined, test_names.lab, test_slurm_drains.cluster  # their fixtures
pytestmark = pytest.mark.usefixtures("quick")

ROLLING = "MIGD_ROLLING=yes"
STEP = ["pause", "resume"]
SMALL, MEDIUM = "gpu:nvidia_a100_1g.5gb", "gpu:nvidia_a100_2g.10gb"


def first_slice(bench, gpu):
    return bench.card(gpu)["instances"][0]["computes"][0]["uuid"]


def who(bench):
    return [each["cause"] for each in bench.migd("history", "--json").json["changes"]]


def state(bench):
    return bench.status()["state"]


# Kubernetes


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


@pytest.mark.parametrize("roller", ["daemon", "command"])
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


# Slurm


@pytest.mark.parametrize("drop_in", [None, "example"])
def test_set_and_undo_wait_for_every_slurm_job_and_return_the_node(cluster, drop_in):
    bench, slurm = cluster(drop_in, gpus=2)
    slurm.set(jobs={"n1": [7]})
    assert bench.migd("set", "1", "7g.40gb").code == 3 and slurm.offers(f"{SMALL}:14")
    slurm.set(jobs={})
    done, value = bench.migd("set", "1", "2g.10gb"), f"{SMALL}:7,{MEDIUM}:1"
    if drop_in:
        assert done.code == 0 and slurm.offers(value)
        slurm.set(jobs={"n1": [8]})
        assert bench.migd("undo").code == 3 and slurm.offers(value)
        slurm.set(jobs={})
    else:
        assert done.code == 1 and value in done.said and slurm.reason()
    bench.ok("undo")
    assert slurm.offers(f"{SMALL}:14") and bench.status()["ok"]


@pytest.mark.parametrize("drop_in", [None, "example"])
@pytest.mark.parametrize("card", ["ignored before its loss was seen", "absent"])
def test_slurm_is_kept_from_the_slices_of_a_card_that_has_gone(cluster, drop_in, card):
    bench, slurm = cluster(drop_in, gpus=2)
    ignoring = [f"MIGD_SLURM={'dynamic' if drop_in else 'yes'}", f"MIGD_IGNORE_GPUS={bench.card(1)['address']}"]
    slurm.set(jobs={"n1": [7]})
    if card == "absent":
        bench.unplug(1)
    else:
        bench.set(1, lost=True)
        bench.select("seven", *ignoring)
    fails(bench, "apply")
    assert slurm.reason() and slurm.log() == [] and state(bench) == "failed"

    slurm.set(jobs={})
    bench.select("seven", *ignoring)
    if not drop_in:
        slurm.configure(f"{SMALL}:7")
    bench.ok("apply")
    assert slurm.offers(f"{SMALL}:7") and bench.status()["ok"]


# Named slices and leases


@pytest.mark.parametrize("label", ["swapped", "plain"])
def test_other_names_by_hand_are_not_the_selection(lab, label):
    before = published(lab)
    daemon = lab.daemon()
    daemon.says("in place")
    assert "not saved" in lab.ok("apply", "-c", label).said
    daemon.says("by hand")
    assert not lab.changes() and state(lab) == "manual" and published(lab) != before
    lab.ok("apply")
    assert state(lab) == "in-place" and published(lab) == before


def test_names_that_nobody_has_given_yet_are_not_in_place(lab):
    lab.select("swapped")
    assert state(lab) == "pending"


def test_a_bound_service_follows_a_roll_an_undo_and_a_set_round_a_lease(node):
    bench = node("2xa100-40gb", quirks=["fresh-uuids"])
    bench.host.path("/proc/locks").symlink_to("/proc/locks")
    bench.labels(
        old=[named(MIXED, [0], chat="1g.5gb"), named(MIXED, [1], web="3g.20gb")],
        new=[named({"3g.20gb": 2}, [0], chat="3g.20gb"), named(SEVEN, [1], web="1g.5gb")],
    )
    bench.ok("switch", "old")
    bind_chat(bench)
    before, web = places(bench), published(bench)["web"]
    job = bench.start("run", "web", "--", "sh", "-c", "echo leased; exec sleep 3600")
    eventually(lambda: job.text(1))

    assert bench.migd("switch", "new", "--rolling").code == 3
    assert places(bench)["chat"][0] == "3g.20gb" and f"stop {CHAT}" in bench.unit_log() and bench.active(CHAT)
    bench.ok("undo")
    assert bench.migd("set", "1", "7g.40gb").code == 3
    bench.ok("set", "0", "7g.40gb")
    assert not bench.active(CHAT)
    bench.ok("undo")
    assert places(bench) == before and bench.active(CHAT) and state(bench) == "in-place"
    assert published(bench)["web"] == web and not job.ended()
