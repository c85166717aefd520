"""Slurm as sites run it: other names for the node, reboots, AutoDetect=nvml, and one gres.conf for all."""

import pytest

from migd.consumers.slurm import gres
from migd.consumers.slurm.parse import parse_node
from migd.state import store
from migd.state.node import Seen
from tests.support.fake_slurm import HOST
from tests.support.harness import entry
from tests.support.slurm_node import LINES, SEVEN, THREE, TWO, fails, waiting
from tests.support.sweeps import sampled

WHOLE = "gpu:nvidia_a100-sxm4-40gb:1"


# The node's name


@pytest.mark.parametrize("setting", ["MIGD_SLURM=yes", ""])
@pytest.mark.parametrize(
    ("name", "hostname", "options"),
    sampled(
        [
            (HOST, HOST, []),
            ("localhost", "localhost", []),
            ("n1", HOST, []),
            ("n1", "box.cluster", []),
            ("n1", "localhost", []),
            ("n1", "box", ["-F"]),
        ],
        quick=[0, 3, 5],
    ),
)
def test_a_job_blocks_whatever_the_node_is_called(cluster, name, hostname, options, setting):
    bench, slurm = cluster(name=name, hostname=hostname, options=options)
    bench.select("seven", setting)
    slurm.set(jobs={f"{name},other[1-3]": [7], "other4": [8]})
    result = bench.migd("switch", "three")
    assert result.code == 3
    assert "Slurm job 7" in result.said
    assert "Slurm job 8" not in result.said


def test_a_dynamic_node_is_called_by_the_full_host_name(cluster):
    bench, slurm = cluster("example", name=HOST, options=[])
    bench.ok("switch", "three")
    assert slurm.offers(THREE)


@pytest.mark.parametrize("setting", ["MIGD_SLURM=yes", "MIGD_SLURM=dynamic", ""])
def test_nothing_changes_while_the_controller_does_not_know_the_node(cluster, setting):
    bench, slurm = cluster()
    bench.select("seven", setting)
    slurm.set(nodes={})
    bench.changes()
    assert "does not know the node n1" in bench.migd("plan", "-c", "three").said
    result = bench.migd("switch", "three")
    assert result.code == 3
    assert "does not know the node n1" in result.said
    assert bench.changes() == []


def test_a_node_that_appears_just_after_the_drain_missed_it_is_not_changed(cluster, monkeypatch):
    bench, slurm = cluster()
    answer = slurm._answer

    def appear_after_the_first_look(state, argv):
        try:
            return answer(state, argv)
        finally:
            state["nodes"] |= state.pop("late", {})

    monkeypatch.setattr(slurm, "_answer", appear_after_the_first_look)
    slurm.set(late={"n1": slurm.node()}, nodes={})
    assert bench.migd("switch", "three").code == 3


@pytest.mark.parametrize("has_a_step", [False, True])
def test_a_node_that_migd_has_deleted_is_free_unless_a_job_step_runs(cluster, has_a_step):
    bench, slurm = cluster("example")
    bench.write("/var/lib/migd/slurm.json", f'{{"version": 1, "deleted": true, "gres": "{SEVEN}"}}')
    slurm.set(nodes={})
    if has_a_step:
        bench.holder(command="slurmstepd")
    assert bench.migd("switch", "three").code == (3 if has_a_step else 0)


def test_a_boot_does_not_ask_the_controller_for_the_name_of_a_future_node(cluster):
    bench, slurm = cluster(options=["-F"])
    slurm.stop()
    slurm.set(away=True)
    bench.select("three", "MIGD_SLURM=yes", "MIGD_SLURM_CORES=yes")
    bench.ok("apply")
    assert "unanswered" not in slurm.log()


# Drains and reboots


def test_a_resumed_node_that_has_kept_its_reason_is_drained_again(cluster):
    bench, slurm = cluster()
    slurm.set(jobs={"n1": [7]})
    assert bench.migd("switch", "three").code == 3
    assert slurm.offers(SEVEN)
    assert slurm.node()["reason"].startswith("migd:")
    waiting(bench, slurm)
    assert slurm.node()["drained"]


def test_a_node_that_was_resumed_during_an_outage_is_drained_for_a_change(cluster):
    bench, slurm = cluster(gpus=2)
    bench.set(1, lost=True)
    fails(bench, "apply")
    bench.set(1, lost=False)
    slurm.update(drained=False)
    gate = bench.gate_in_driver()
    bench.start("switch", "three")
    gate.reached()
    assert slurm.node()["drained"]


@pytest.mark.parametrize("reason", ["Not responding", "migd: changing the MIG layout"])
def test_a_node_that_is_only_silent_is_drained_for_a_change_and_then_left_to_slurm(cluster, reason):
    bench, slurm = cluster()
    slurm.update(base="DOWN", reason=reason)
    run = waiting(bench, slurm)
    assert slurm.node()["drained"]
    run.stop()
    assert not slurm.node()["drained"]
    assert slurm.node()["base"] == "DOWN"
    assert slurm.node()["reason"] == "Not responding"


def test_a_node_that_went_down_while_migd_had_it_drained_comes_back(cluster):
    bench, slurm = cluster()
    fails(bench, "switch", "three")
    slurm.update(base="DOWN")
    slurm.configure(THREE)
    bench.ok("apply")
    assert slurm.node()["base"] == "IDLE"


def test_the_end_of_a_drain_leaves_a_pending_reboot(cluster):
    bench, slurm = cluster()
    run = waiting(bench, slurm)
    slurm.update(reboot=True)
    run.stop()
    assert slurm.offers(SEVEN)
    assert slurm.node()["reboot"]


def test_the_drain_of_a_reboot_is_not_taken_for_migds_because_of_an_old_reason(cluster):
    bench, slurm = cluster()
    slurm.set(jobs={"n1": [7]})
    bench.migd("switch", "three")
    bench.host.ask(["scontrol", "reboot", "ASAP", "n1"], 1)
    assert bench.migd("switch", "three").code == 3
    assert slurm.node()["drained"]


def test_a_dynamic_node_is_not_deleted_before_its_pending_reboot(cluster):
    bench, slurm = cluster("example")
    slurm.update(reboot=True)
    assert "only after the reboot" in fails(bench, "switch", "three")
    assert "delete" not in slurm.log()
    slurm.update(reboot=False)
    bench.ok("apply")
    assert slurm.offers(THREE)


@pytest.mark.parametrize(
    "reason",
    [
        "gres/gpu type (nvidia_a100_1g.5gb) reported but not configured",
        "gres/gpu type changed and jobs are using them",
        "gres/gpu:a count too low (1 < 2)",
    ],
)
def test_the_reasons_of_a_bad_registration_are_known_for_slurms_own(reason):
    assert parse_node(f"\n   Reason={reason} [slurm@1]").has_slurms_own_reason


def test_slurmd_is_restarted_once_for_each_change_of_a_conf_and_for_nothing_else(cluster):
    def restarts():
        slurm.log()
        fails(bench, "apply")
        return slurm.log().count("start n1")

    bench, slurm = cluster()
    bench.write("/etc/slurm/slurm.conf", "Include nodes.conf\n")
    bench.write("/etc/slurm/nodes.conf", f"NodeName=n1 Gres={SEVEN}\n")
    fails(bench, "switch", "two")
    assert restarts() == 0
    bench.write("/etc/slurm/slurm.conf", "Include nodes.conf\n")
    assert restarts() == 0
    bench.write("/etc/slurm/nodes.conf", f"NodeName=n1 Gres={TWO}\n")
    assert [restarts(), restarts()] == [1, 0]
    slurm.configure(SEVEN, on_the_node=False)
    assert [restarts(), restarts()] == [1, 0]


# AutoDetect=nvml


@pytest.fixture
def detecting(cluster):
    def make(version, drop_in=None):
        bench, slurm = cluster(drop_in, version=version)
        bench.write("/etc/slurm/gres.conf", "AutoDetect=nvml\n")
        slurm.stop()
        slurm.start()
        slurm.log()
        bench.unit_log()
        return bench, slurm

    return make


@pytest.mark.parametrize("drop_in", [None, "example"])
def test_a_slurmd_that_keeps_the_gpus_open_is_stopped_for_a_reset_once_the_jobs_are_over(detecting, drop_in):
    bench, slurm = detecting("24.11.5", drop_in)
    run = waiting(bench, slurm, "all-disabled")
    assert bench.unit_log() == []
    slurm.set(jobs={})
    run.wait()
    assert bench.layout() == [None]
    assert bench.unit_log()[:2] == ["stop slurmd.service", "start slurmd.service"]
    if not drop_in:
        slurm.configure(WHOLE)
        bench.ok("apply")
    assert slurm.offers(WHOLE)


def test_a_drain_made_while_slurmd_is_stopped_for_a_reset_stays(detecting):
    bench, slurm = detecting("24.11.5", "gres")
    gate = bench.gate_in_driver()
    run = bench.start("switch", "all-disabled")
    gate.reached()
    slurm.drain("fan")
    gate.open()
    assert run.wait().code == 0
    assert slurm.reason() == "fan"


def test_slurmd_runs_on_through_a_change_that_needs_no_reset(detecting):
    bench, _ = detecting("24.11.5")
    gate = bench.gate_in_driver()
    bench.start("switch", "three")
    gate.reached()
    assert bench.active("slurmd.service")


@pytest.mark.parametrize(
    ("version", "types"),
    [("22.05.8", ["7g.79gb"]), ("23.02.5", ["7g.79gb"]), ("23.02.6", ["1c.7g.80gb", "2c.7g.80gb"])],
)
def test_the_types_are_those_that_this_slurm_detects(node, version, types):
    bench = node("h100-80gb")
    bench.labels(mine=[entry("all", {"1c.7g.80gb": 1, "2c.7g.80gb": 1})])
    bench.write("/etc/migd.conf", "MIGD_SLURM=dynamic\n")
    bench.write("/etc/slurm/slurm.conf", "")
    bench.write("/etc/slurm/gres.conf", "AutoDetect=nvml\n")
    bench.program("scontrol", f"test $1 = --version && echo slurm {version}")
    advice = bench.ok("plan", "-c", "mine", "--json").json["advice"][0]
    assert sorted(kind.rpartition("_")[2] for kind in gres.parse(advice.partition("Gres=")[2])) == types
    bench.migd("switch", "mine")
    variable = f"MIGD_GRES={advice.partition('Gres=')[2]}"
    assert variable in bench.lines("/var/lib/migd/gres.env")

    bench.host.path("/etc/slurm/slurm.conf").unlink()  # as at the boot of a configless node
    bench.migd("apply")
    assert variable in bench.lines("/var/lib/migd/gres.env")


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize(("version", "is_refused"), [("22.05.8", True), ("24.05.8", True), ("24.11.0", False)])
def test_a_layout_on_which_slurmd_would_die_is_refused(detecting, version, is_refused, is_running):
    bench, slurm = detecting(version)
    if not is_running:
        slurm.stop()
    bench.changes()
    assert ("dies at its start" in bench.migd("plan", "-c", "all-enabled").said) == is_refused
    assert ("dies at its start" in bench.migd("switch", "all-enabled").said) == is_refused
    assert (bench.changes() == []) == is_refused


def test_only_the_mode_may_be_set_while_no_slurmd_runs_that_would_die_of_it(detecting):
    bench, slurm = detecting("22.05.8")
    bench.migd("switch", "all-disabled")
    assert "dies at its start" in bench.apply(entry("all", {"1g.5gb": 7}), flags=["--mode-only"]).said
    assert bench.layout() == [None]
    slurm.stop()
    bench.apply(entry("all", {"1g.5gb": 7}), flags=["--mode-only"])
    assert bench.layout() == [{}]


def test_a_slurmd_that_could_have_died_is_restarted_after_a_good_change_before_slurm_conf_agrees(detecting):
    bench, slurm = detecting("22.05.8")
    fails(bench, "switch", "three")
    assert slurm.log() == ["start n1"]


def test_slurmd_is_not_restarted_into_an_empty_gpu_that_a_failed_change_has_left(detecting):
    bench, slurm = detecting("22.05.8")
    bench.seed({})
    bench.fault("NO_PERMISSION", on="create-gi")
    assert "slurmd is not restarted" in fails(bench, "switch", "three")
    assert bench.unit_log() == []
    assert "dies at its start" in fails(bench, "doctor")
    bench.ok("apply")
    assert slurm.offers(SEVEN)


def test_with_the_setting_absent_a_layout_on_which_slurmd_would_die_brings_a_warning(detecting):
    bench, _ = detecting("22.05.8")
    bench.select("seven")
    assert "dies at its start" in bench.ok("switch", "all-enabled").said


def test_each_gpu_with_mig_on_and_no_slices_has_a_warning(node):
    bench = node("4xa100-40gb")
    bench.seed({0: ("3g.20gb", [])}, 3)
    bench.labels(mine=[entry([0], {}), entry([1], {"1g.5gb": 1}), entry([2], None)])
    bench.ok("switch", "mine")
    warnings = gres.empty_gpu_warnings(store.load(bench.host, Seen).gpus)
    assert [warning.split()[1] for warning in warnings] == ["0", "3"]


# One gres.conf for the whole cluster


def test_doctor_asks_for_the_included_file_everywhere(cluster):
    bench, _ = cluster()
    assert "first make an empty /var/lib/migd/gres.conf on every other node" in fails(bench, "doctor")
    bench.write("/etc/slurm/gres.conf", f"Include {LINES}\n")
    assert "the same gres.conf needs that file" in bench.migd("doctor").said
    bench.host.path(LINES).unlink()
    assert "is missing, so slurmd cannot start" in fails(bench, "doctor")


def test_an_empty_file_that_holds_the_place_is_filled_even_while_a_gpu_is_lost(node):
    bench = node("2xa100-40gb")
    bench.write(LINES, "")
    bench.set(1, lost=True)
    bench.select("all-disabled", "MIGD_SLURM=yes")
    bench.migd("apply")
    assert "Name=gpu" in bench.lines(LINES)[-1]
