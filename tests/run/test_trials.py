"""A switch that is saved only once the services have stayed up on it."""

import signal

import pytest

from migd.core.errors import OnTrial
from migd.core.settings import Settings
from migd.gpu.machine import Machine
from migd.run.goal import GoalKind, Request
from migd.run.steps import carry_out
from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, THIRDS, entry
from tests.support.names import CHAT, LABELS, bind_chat, places
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

MODEL, LONG = "model.service", "1h"


@pytest.fixture
def bench(node):
    made = node()
    made.seed(BALANCED_AT)
    made.unit(MODEL)
    made.select("all-balanced", "MIGD_STOP_UNITS=model")
    made.ok("apply")
    return made


def on_trial(bench, *args):
    run = bench.start(*args or ("switch", "all-1g"), "--trial", LONG)
    eventually(lambda: "is on trial" in run.text())
    return run


def is_back(bench):
    status = bench.status()
    return bench.placements() == BALANCED_AT and status["label"] == "all-balanced" and status["ok"]


def history(bench):
    return [(each["label"], each["state"]) for each in bench.ok("history", "--json").json["changes"]]


def test_one_that_passes_is_saved_as_one_change_that_can_be_undone(bench):
    elsewhere = {0: "3g.20gb", 4: "2g.10gb", 6: "1g.5gb"}
    bench.seed(elsewhere)
    bench.hooks(verify="echo $MIGD_RUN_LABEL $(cat etc/migd.conf) >verified")
    result = bench.ok("switch", "all-1g", "--trial", "0.1", "--json").json
    assert bench.lines("/verified")[0].startswith("all-1g MIGD_SELECTED_CONFIG=all-balanced")
    assert result["saved"]
    assert result["changed_gpus"] == [0]
    assert result["stopped_units"] == [MODEL]
    assert history(bench) == [("all-1g", "in-place")]
    bench.ok("undo")
    assert bench.placements() == elsewhere


MISHAPS = {
    "has failed": lambda bench: bench.alter_unit(MODEL, "failed"),
    "systemd restarts it": lambda bench: bench.alter_unit(MODEL, NRestarts=1),
    "has stopped": lambda bench: bench.alter_unit(MODEL, "inactive"),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_unit_that_does_not_stay_up_takes_the_node_back_at_once(bench, mishap):
    bench.program("journalctl", "echo out of memory")
    run = on_trial(bench)
    MISHAPS[mishap](bench)
    result = run.wait()
    assert result.code == 1
    assert mishap in result.said
    assert "out of memory" in result.said
    assert bench.active(MODEL)
    assert is_back(bench)
    assert history(bench) == [("all-1g", "failed")]


@pytest.mark.parametrize("status_of_sync", [0, 1])
def test_the_last_lines_are_shown_although_the_journal_lags(bench, status_of_sync):
    sync = f"echo out of memory >written; exit {status_of_sync}"
    bench.program("journalctl", f'if [ "$1" = --sync ]; then {sync}; fi; cat written')
    run = on_trial(bench)
    bench.alter_unit(MODEL, "failed")
    assert "out of memory" in run.wait().said


def test_a_restart_by_hand_fails_it_too(bench):
    run = on_trial(bench)
    eventually(lambda: bench.alter_unit(MODEL, "active") or run.ended())
    assert "has been restarted" in run.wait().said


def test_a_run_that_gets_the_lock_during_it_does_not_begin(bench):
    on_trial(bench)
    with Machine(bench.host, Settings()) as machine, pytest.raises(OnTrial):
        carry_out(machine, Request(GoalKind.SWITCH, label="all-2g"))


def test_a_verify_hook_that_fails_takes_a_set_back_and_writes_no_file(bench):
    bench.hooks(verify="false")
    assert bench.migd("set", "0", "off", "--trial", "0").code == 1
    assert is_back(bench)
    assert not bench.has("/etc/migd/config.d/migd-set.yaml")


def test_a_pool_that_it_has_opened_is_closed_again(bench):
    bench.hooks(verify="false")
    assert bench.migd("switch", "all-pool", "--trial", "0").code == 1
    assert is_back(bench)


def test_a_unit_that_was_down_beforehand_does_not_count(bench):
    bench.unit(MODEL, fault="start")
    assert bench.migd("switch", "all-2g").code == 1
    bench.ok("switch", "all-1g", "--trial", "0")


@pytest.mark.parametrize("history", ["it has failed before", "it is in a crash loop"])
def test_a_unit_counts_if_it_is_up_whatever_its_record(bench, history):
    bench.unit(MODEL, fault="start")
    bench.migd("switch", "all-2g")
    bench.alter_unit(MODEL, "active", NRestarts=int(history == "it is in a crash loop"))
    assert bench.migd("switch", "all-1g", "--trial", "0").code == (history == "it has failed before")


def test_a_unit_that_is_restarted_counts_with_its_dependents_and_is_restarted_again(bench):
    bench.unit("exporter.service")
    bench.unit("part.service", PartOf="exporter.service", fault="start")
    bench.select("all-balanced", "MIGD_RESTART_UNITS=exporter")
    assert "part.service has failed" in bench.migd("switch", "all-1g", "--trial", "0").said
    assert bench.unit_log().count("start exporter.service") == 2


def test_a_layout_that_a_killed_trial_has_left_is_tried_again_and_not_saved_unseen(bench):
    bench.hooks(verify="false")
    on_trial(bench).stop(signal.SIGKILL)
    assert bench.migd("switch", "all-1g", "--trial", "0").code == 1
    assert is_back(bench)


def test_a_first_set_takes_the_other_gpus_as_a_killed_trial_found_them(node):
    bench = node("2xa100-40gb")
    bench.seed(BALANCED_AT)
    on_trial(bench).stop(signal.SIGKILL)
    bench.ok("set", "0", "7g")
    assert bench.ok("plan", "--json").json["untouched"] == []
    assert bench.placements(1) == BALANCED_AT


def test_a_comment_in_the_layouts_is_no_edit_of_the_label_on_trial(bench):
    file = bench.labels(mine=[entry("all", SEVEN)])
    bench.hooks(verify=f"sed -i '1i # A note' {file}")
    bench.ok("switch", "mine", "--trial", "0")


def test_names_and_bound_services_go_back_though_no_gpu_changed(node):
    bench = node()
    bench.labels(**LABELS)
    bench.ok("switch", "lab")
    bind_chat(bench)
    before = places(bench)
    bench.hooks(verify="false")
    assert bench.migd("switch", "swapped", "--trial", "0").code == 1
    assert places(bench) == before
    assert bench.unit_log().count(f"start {CHAT}") == 2


def test_meanwhile_status_tells_of_it_the_node_stays_drained_and_others_wait(bench):
    bench.hooks(drain="touch drained", undrain="rm drained")
    daemon = bench.daemon(MIGD_DRIFT_INTERVAL="0.1", MIGD_DRIFT_ACTION="repair").ready()
    run = on_trial(bench)
    daemon.says("all-1g is on trial until")
    status = bench.status()
    assert status["trial"]["label"] == "all-1g"
    assert status["ready"]
    assert bench.has("/drained")
    assert history(bench) == []
    assert [bench.migd(*each.split()).code for each in ("switch all-7g", "apply", "set 0 off")] == [3] * 3
    waiting = bench.start("switch", "all-2g", "--wait")
    eventually(lambda: "waiting: all-1g is on trial" in waiting.text())
    assert bench.layout() == [SEVEN]
    assert run.stop(signal.SIGINT).code == 1
    assert waiting.wait().code == 0
    assert bench.layout() == [THIRDS]


@pytest.mark.parametrize("edit", ["the selection", "the label on trial"])
def test_an_edit_waits_for_its_end_and_nothing_untried_is_saved(bench, edit):
    bench.labels(mine=[entry("all", SEVEN)])
    gate = bench.gate()
    bench.hooks(verify=gate.script)
    daemon = bench.daemon().ready()
    run = bench.start("switch", "mine", "--trial", "0")
    gate.reached()
    bench.select("all-2g") if edit == "the selection" else bench.labels(mine=[entry("all", THIRDS)])
    daemon.says("all-2g: applying" if edit == "the selection" else "applying")
    assert bench.layout() == [SEVEN]
    gate.open()
    assert run.wait().code == 1
    eventually(lambda: bench.layout() == [THIRDS if edit == "the selection" else BALANCED])


def test_a_layout_that_somebody_changes_during_its_trial_is_not_saved(bench):
    gate = bench.gate()
    bench.hooks(verify=gate.script)
    run = bench.start("switch", "all-1g", "--trial", "0")
    gate.reached()
    bench.seed({0: "7g.40gb"})
    gate.open()
    assert run.wait().code == 1
    assert is_back(bench)


@pytest.mark.parametrize("ending", sampled(["a kill", "a reboot"], quick=[0, 1]))
def test_one_that_is_cut_off_goes_back(bench, ending):
    daemon = bench.daemon().ready()
    run = on_trial(bench)
    if ending == "a kill":
        bench.alter_unit(MODEL, "inactive")
        run.stop(signal.SIGKILL)
    else:
        daemon.stop()
        bench.boot()
    eventually(lambda: is_back(bench) and bench.active(MODEL))


def test_with_nothing_to_change_it_passes_at_once(bench):
    bench.hooks(verify="false")
    bench.ok("switch", "all-balanced", "--trial", LONG)


def test_a_mode_that_needs_a_reboot_fails_it(node):
    bench = node(passthrough=True)
    assert bench.migd("switch", "all-1g", "--trial", LONG).code == 1
    assert not bench.card()["pending"]
    assert not bench.has("/etc/migd.conf")


def test_it_is_refused_with_a_roll_and_for_the_selected_label(bench):
    assert bench.migd("switch", "all-1g", "--trial", "1", "--rolling").code == 2
    bench.seed({})
    assert bench.migd("switch", "all-balanced", "--trial", "1").code == 2
    assert bench.layout() == [{}]


def test_it_outranks_the_setting_that_rolls(node):
    bench = node("2xa100-40gb")
    bench.seed(BALANCED_AT)
    bench.job(0, 4)
    assert bench.migd("switch", "all-1g", "--trial", "0", env={"MIGD_ROLLING": "yes"}).code == 3
    assert bench.layout() == [BALANCED] * 2
