"""Commands beside the daemon, and beside each other, agree on what the node should be and how it stands."""

import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

from migd.core.settings import Settings
from migd.daemon import loop, passes
from migd.gpu.machine import Machine
from migd.run.goal import GoalKind, Request
from migd.run.steps import carry_out
from migd.system import files
from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, THIRDS, config, entry
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

CONF = "/etc/migd.conf"


@pytest.fixture
def bench(node):
    made = node()
    made.seed(BALANCED_AT)
    made.select("all-balanced")
    return made


def waiting(bench, *args):
    run = bench.start(*args, "--wait")
    eventually(lambda: "waiting:" in run.text())
    return run


def selected(bench):
    return bench.lines(CONF)[0].partition("=")[2]


def test_switch_obeys_the_hooks_and_settings_of_the_daemons_environment(bench):
    hooks = bench.hooks(pre_apply_config="touch ran").rename(bench.host.path("/elsewhere.yaml"))
    layouts = bench.write("/layouts.yaml", config(mine=[entry("all", THIRDS)]))
    bench.unit("site.service")
    bench.daemon(MIGD_HOOKS_FILE=str(hooks), MIGD_CONFIG_FILE=str(layouts), MIGD_STOP_UNITS="site").ready()
    result = bench.ok("switch", "mine", "--json", env={"MIGD_STOP_UNITS": "other"})
    assert (result.json["stopped_units"], bench.has("/ran"), bench.layout()) == (["site.service"], True, [THIRDS])
    assert "takes MIGD_STOP_UNITS as the daemon has it" in result.err


def test_hooks_get_the_same_variables_whoever_runs_them(node):
    def heard(how):
        bench = node()
        bench.seed(BALANCED_AT)
        bench.hooks(pre_apply_config="env | sort >>heard", apply_exit="env | sort >>heard")
        bench.select("all-1g")
        bench.daemon().ready() if how == "daemon" else bench.ok(*how.split())
        return [line.replace(str(bench.host.root), "") for line in bench.lines("/heard")]

    by_the_daemon = heard("daemon")
    assert {"MIG_PARTED_SELECTED_CONFIG=all-1g", "MIG_PARTED_HOOKS_FILE=/etc/migd/hooks.yaml"} < set(by_the_daemon)
    assert heard("switch all-1g") == heard("apply") == by_the_daemon


@pytest.mark.parametrize("point", ["post_apply", "apply_exit", "undrain"])
def test_a_switch_whose_layout_is_in_place_is_saved_even_if_a_later_hook_fails(bench, point):
    bench.hooks(drain="true", **{point: "false"})
    result = bench.migd("switch", "all-1g")
    assert (result.code, selected(bench), "all the same" in result.err) == (1, "all-1g", True)
    status = bench.status()
    assert (status["state"], status["ready"]) == ("failed", True)


def test_a_failed_switch_leaves_no_pending_mode_for_its_label(node):
    bench = node("2xa100-40gb", passthrough=True)
    bench.seed(BALANCED_AT, 1)
    bench.fault("NO_PERMISSION", on="create-gi", gpu=1)
    assert (bench.migd("switch", "all-1g").code, bench.has(CONF), bench.card(0)["pending"]) == (1, False, False)
    assert (bench.migd("switch", "all-1g").code, selected(bench), bench.card(0)["pending"]) == (4, "all-1g", True)


def test_a_waiting_switch_reads_its_label_again(bench):
    bench.labels(mine=[entry("all", SEVEN)])
    job = bench.job(0, 4)
    run = waiting(bench, "switch", "mine")
    bench.write("/new.yaml", config(mine=[entry("all", THIRDS)])).rename(bench.host.path("/etc/migd/config.yaml"))
    bench.end(job)
    assert (run.wait().code, bench.layout()) == (0, [THIRDS])


@pytest.mark.parametrize("how", ["switch", "switch to the same", "edit"])
def test_a_waiting_switch_gives_way_to_a_newer_selection(bench, how):
    newer = "all-balanced" if how == "switch to the same" else "mine"
    bench.labels(mine=[entry("all", BALANCED)])
    bench.hooks(drain="touch drained", undrain="rm drained")
    bench.job(0, 4)
    run = waiting(bench, "switch", "all-1g")
    bench.select(newer) if how == "edit" else bench.ok("switch", newer)
    eventually(run.ended, 10)
    result = run.wait()
    assert (result.code, "gives way" in result.err, selected(bench)) == (1, True, newer)
    assert (bench.layout(), bench.has("/drained")) == ([BALANCED], False)


def test_of_two_waiting_switches_the_later_has_the_last_word(bench):
    job = bench.job(0, 4)
    first, second = waiting(bench, "switch", "all-1g"), waiting(bench, "switch", "all-2g")
    bench.end(job)
    first.wait()
    assert (second.wait().code, selected(bench), bench.layout()) == (0, "all-2g", [THIRDS])


@pytest.mark.parametrize(
    "second", sampled(["apply -c all-2g", "apply -c all-2g --wait 0.2", "apply -c all-balanced"], quick=[0, 2])
)
def test_a_second_command_neither_ends_nor_takes_over_the_first_ones_drain(bench, second):
    bench.hooks(drain="true", undrain="echo >>undrains")
    job = bench.job(0, 4)
    first = waiting(bench, "switch", "all-1g")
    bench.migd(*second.split())
    assert bench.lines("/undrains") == []
    bench.end(job)
    assert (first.wait().code, bench.lines("/undrains")) == (0, [""])


def test_a_refused_command_does_not_end_the_daemons_drain(bench):
    bench.hooks(drain="true", undrain="touch undrained")
    bench.job(0, 4)
    bench.select("all-1g")
    daemon = bench.daemon().ready()
    assert (bench.migd("switch", "all-2g").code, bench.has("/undrained")) == (3, False)
    assert (daemon.stop().code, bench.has("/undrained")) == (0, True)


def test_no_drain_begins_while_an_undrain_is_under_way(bench):
    gate = bench.gate()
    bench.hooks(drain="echo drain >>log", undrain=f"{gate.script}; echo undrain >>log")
    first = bench.start("apply", "-c", "all-1g")
    gate.reached()
    second = bench.start("apply", "-c", "all-2g")
    eventually(lambda: "waiting for another run" in second.text() or len(bench.lines("/log")) > 1)
    gate.open()
    assert (first.wait().code, second.wait().code, bench.lines("/log")) == (0, 0, ["drain", "undrain"] * 2)


@pytest.mark.parametrize("ending", ["switch", "reload"])
def test_a_built_in_layout_does_not_return_by_the_loss_of_the_file_that_overrode_it(bench, ending):
    file = bench.write("/etc/migd/config.d/site.yaml", config(**{"all-balanced": [entry("all", THIRDS)]}))
    daemon = bench.daemon().ready()
    file.unlink()
    daemon.says("is empty or missing")
    assert (bench.migd("apply").code, bench.layout()) == (2, [THIRDS])
    daemon = bench.boot()
    assert bench.layout() == [THIRDS]
    bench.ok("switch", "all-balanced") if ending == "switch" else os.kill(daemon.pid, signal.SIGHUP)
    eventually(lambda: bench.layout() == [BALANCED] and bench.status()["state"] == "in-place")


def test_a_reload_from_before_the_file_was_lost_does_not_bring_the_built_in_layout(bench):
    bench.labels(**{"all-balanced": [entry("all", THIRDS)]})
    bench.hooks(apply_start="echo >>starts")
    daemon = bench.daemon().ready()
    bench.job(0, 4)
    file = bench.labels(**{"all-balanced": [entry("all", SEVEN)]})
    daemon.says("waiting")
    starts = len(bench.lines("/starts"))
    os.kill(daemon.pid, signal.SIGHUP)
    eventually(lambda: len(bench.lines("/starts")) > starts)
    file.unlink()
    assert "is empty or missing" in bench.migd("apply").err


def test_edits_inside_a_folder_of_layouts_are_followed(bench):
    file = bench.write("/layouts/a.yaml", config(mine=[entry("all", THIRDS)]))
    bench.select("mine", "MIGD_CONFIG_FILE=/layouts")
    bench.daemon().ready()
    assert bench.layout() == [THIRDS]
    file.write_text(config(mine=[entry("all", SEVEN)]))
    eventually(lambda: bench.layout() == [SEVEN], 10)


def test_a_config_that_the_daemons_sandbox_hides_is_not_called_well(bench):
    daemon = bench.daemon().ready()
    bench.host.path(f"/proc/{daemon.pid}/root").mkdir(parents=True)
    bench.labels(mine=[entry("all", THIRDS)])
    results = [bench.migd(*args) for args in (["status"], ["doctor"], ["switch", "mine"])]
    assert [(each.code, "sandbox hides" in each.said) for each in results] == [(1, True), (1, True), (2, True)]


@pytest.mark.parametrize("crash", [lambda *_: 1 / 0, lambda *_: os._exit(9)], ids=["exception", "death"])
def test_a_pass_that_crashes_leaves_a_verdict_and_is_tried_again(bench, monkeypatch, crash):
    real = passes._keep
    monkeypatch.setattr(passes, "_keep", lambda *args: (real if bench.has("/mended") else crash)(*args))
    bench.select("all-1g", "MIGD_METRICS_FILE=/migd.prom")
    daemon = bench.daemon().ready()
    try:
        status = bench.status()
        assert (status["state"], "ended unexpectedly" in status["reason"]) == ("failed", True)
        assert "migd_layout_in_place 0" in bench.lines("/migd.prom")
        bench.write("/mended", "")
        os.kill(daemon.pid, signal.SIGHUP)
        eventually(lambda: bench.status()["state"] == "in-place")
    finally:
        os.kill(daemon.pid, signal.SIGKILL)
        eventually(daemon.ended)
        daemon.streams[2].truncate(0)  # here alone, a traceback is expected


@pytest.mark.parametrize("closing", [">&-", "<&- >&- 2>&-"])
def test_switch_works_with_its_output_closed(tmp_path, closing):
    command = f"{sys.executable} -m migd --simulate a100-40gb switch all-1g {closing}"
    assert subprocess.run(command, shell=True, env={"XDG_STATE_HOME": str(tmp_path)}).returncode == 0
    (root,) = (tmp_path / "migd").iterdir()
    assert (root / "etc/migd.conf").read_text().endswith("MIGD_SELECTED_CONFIG=all-1g\n")


@pytest.mark.parametrize(("time", "code"), [("30s", 0), ("5m", 0), ("1.5", 0), ("soon", 2)])
def test_wait_takes_a_time_with_a_unit(bench, time, code):
    commands = ("switch all-balanced", "apply", "status")
    assert [bench.migd(*each.split(), "--wait", time).code for each in commands] == [code] * 3


@pytest.mark.parametrize(
    ("end", "codec"), [("\r", "utf-8"), ("\r\n", "utf-16"), ("\n", "utf-16-be"), ("\n", "latin-1"), ("\n", "utf-8-sig")]
)
def test_a_conf_survives_a_switch_however_it_was_saved(bench, end, codec):
    def saved(label):
        return end.join(["# Größe", f"MIGD_SELECTED_CONFIG={label}", "MIGD_CDI=no", ""]).encode(codec)

    file = bench.write(CONF, saved("all-balanced"))
    bench.ok("switch", "all-1g")
    assert (file.read_bytes(), bench.status()["state"]) == (saved("all-1g"), "in-place")


def test_a_pass_with_nothing_to_do_does_not_count_as_applying(bench):
    bench.ok("switch", "all-1g")
    gate = bench.gate()
    bench.hooks(apply_start=gate.script)
    bench.daemon()
    gate.reached()
    assert bench.status()["state"] == "in-place"
    gate.open()


def test_a_look_does_not_overwrite_what_a_run_has_recorded_since(bench, monkeypatch):
    bench.ok("switch", "all-1g")
    first, next_one, observe = bench.gate(), bench.gate(), Machine.observe

    def observe_then_stall(machine):
        gpus = observe(machine)
        if bench.has("/stall"):
            gate = next_one if bench.has("/stalled") else first
            bench.write("/stalled", "")
            subprocess.run(["sh", "-c", gate.script], check=True)
        return gpus

    with monkeypatch.context() as patch:
        patch.setattr(Machine, "observe", observe_then_stall)
        patch.setattr(loop, "QUIET", 3600)  # so that no later pass puts the record right
        bench.daemon(MIGD_DRIFT_INTERVAL="0.1").ready()
    bench.write("/stall", "")
    first.reached()
    bench.ok("apply", "-c", "all-7g")
    seen = bench.lines("/run/migd/gpus.json")
    first.open()
    next_one.reached()
    assert bench.lines("/run/migd/gpus.json") == seen


@pytest.mark.parametrize(("is_over", "state"), [(True, "in-place"), (False, "applying")])
def test_a_change_that_overtakes_the_reading_of_status_is_no_drift(bench, monkeypatch, is_over, state):
    bench.ok("apply")
    bench.seed({0: "7g.40gb"})
    reading, closing, observe = bench.gate(), bench.gate(), Machine.observe
    bench.hooks(apply_exit=closing.script)

    def observe_then_stall(machine):
        gpus = observe(machine)
        subprocess.run(["sh", "-c", reading.script], check=True)
        return gpus

    with monkeypatch.context() as patch:
        patch.setattr(Machine, "observe", observe_then_stall)
        status = bench.start("status", "--json")
    reading.reached()
    change = bench.start("apply")
    closing.reached()
    if is_over:
        closing.open()
        change.wait()
    reading.open()
    assert status.wait().json["state"] == state


def test_a_run_reads_each_input_and_each_of_its_records_once(bench, monkeypatch):
    bench.labels(mine=[entry("all", {"1g": 7})])
    bench.ok("switch", "all-2g")
    read, content = Counter(), files.content
    monkeypatch.setattr(files, "content", lambda path, *most: read.update([path.name]) or content(path, *most))
    with Machine(bench.host, Settings()) as machine:
        assert carry_out(machine, Request(GoalKind.SWITCH, label="mine")).outcome.reached
    assert read["config.yaml"] == 1
    assert read["migd.conf"] == 1
    assert read["last-good.json"] <= 3  # and before each write, to see that no newer migd wrote it
