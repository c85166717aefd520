"""The daemon, with a socket in systemd's place."""

import os
import signal
import time

import pytest

from migd.daemon import loop
from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, THIRDS, config, entry
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def bench(node):
    made = node("2xa100-40gb")
    made.select("all-balanced")
    return made


def state(bench):
    return bench.migd("status", "--json").json["state"]


def restart(bench, reboot=False):
    bench.tidy()
    if reboot:
        bench.sim.reboot()
    bench.changes()
    return bench.daemon().ready()


def test_ready_follows_the_layout_and_stopping_leaves_it(bench):
    daemon = bench.daemon().ready()
    assert bench.layout() == [BALANCED] * 2
    assert "STATUS=GPU 1 (0000:0a:00.0): turning MIG on" in daemon.heard[: daemon.heard.index("READY=1")]
    assert (bench.attached(), state(bench)) == ([], "in-place")
    assert "another migd daemon" in bench.migd("daemon").err
    assert (daemon.stop().code, bench.layout()) == (0, [BALANCED] * 2)


def test_edits_in_place_by_rename_behind_a_symlink_and_in_config_d_take_effect(bench):
    bench.daemon().ready()
    bench.select("all-1g")
    eventually(lambda: bench.layout() == [SEVEN] * 2)
    target = bench.write("/srv/layouts.yaml", config(mine=[entry("all", THIRDS)]))
    bench.host.path("/etc/migd/config.yaml").symlink_to(target)
    bench.write("/etc/new", "MIGD_SELECTED_CONFIG=mine").rename(bench.host.path("/etc/migd.conf"))
    eventually(lambda: bench.layout() == [THIRDS] * 2)
    target.write_text(config(mine=[entry("all", None)]))
    eventually(lambda: bench.layout() == [None] * 2)
    bench.select("extra")
    eventually(lambda: state(bench) == "failed")
    bench.write("/etc/migd/config.d/a.yaml", config(extra=[entry([1], SEVEN)]))
    eventually(lambda: bench.layout() == [None, SEVEN])


def test_a_file_is_not_applied_until_it_is_quiet(bench, monkeypatch):
    monkeypatch.setattr(loop, "QUIET", 3600)
    daemon = bench.daemon().ready()
    bench.select("all-1g")
    time.sleep(0.5)
    bench.migd("status")
    assert (state(bench), bench.layout(), daemon.ended()) == ("pending", [BALANCED] * 2, False)


@pytest.mark.parametrize(
    ("text", "said"),
    sampled(
        [
            ("MIGD_SELECTED_CONFIG=all-balancd", "did you mean 'all-balanced'"),
            ("MIGD_SELECTED_CONFIG=all-1g.6gb", "there is no profile 1g.6gb"),
            ("MIGD_SELECTED_CONFIG=all-1g\nMIGD_SLRUM=yes", "unknown setting 'MIGD_SLRUM'"),
            ("", "is empty or missing"),
            (None, "is empty or missing"),
        ],
        quick=[0, 2, 4],
    ),
    ids=["label", "impossible", "key", "empty", "missing"],
)
def test_a_bad_edit_changes_nothing_falls_back_at_boot_and_can_be_mended(bench, text, said):
    daemon = bench.daemon().ready()
    bench.changes()
    bench.host.path("/etc/migd.conf").unlink() if text is None else bench.write("/etc/migd.conf", text)
    daemon.says(said)
    status = bench.migd("status")
    assert (status.code, said in status.said, bench.changes()) == (1, True, [])

    restart(bench, reboot=True)
    status = bench.migd("status")
    assert (bench.layout(), status.code, said in status.said) == ([BALANCED] * 2, 1, True)
    restart(bench)
    assert (state(bench), bench.migd("status", "--ready").code) == ("fallback", 0)
    bench.select("all-1g")
    bench.ok("status", "--wait", "30")
    assert bench.layout() == [SEVEN] * 2


def test_emptying_a_file_that_overrides_a_built_in_label_tears_nothing_down(bench):
    file = bench.labels(**{"all-balanced": [entry("all", THIRDS)]})
    daemon = bench.daemon().ready()
    file.write_text("")
    daemon.says("is empty or missing")
    assert bench.layout() == [THIRDS] * 2
    bench.ok("switch", "all-balanced")
    assert (bench.layout(), state(bench)) == ([BALANCED] * 2, "in-place")


def test_a_selection_that_was_commented_out_applies_nothing(bench):
    bench.daemon().ready()
    bench.write("/etc/migd.conf", "# MIGD_SELECTED_CONFIG=all-balanced\n")
    restart(bench, reboot=True)
    assert (bench.changes(), state(bench), bench.migd("status").code) == ([], "unselected", 0)


def test_a_replaced_gpu_does_not_get_another_cards_placements(bench):
    odd = {0: "3g.20gb", 4: "1g.5gb", 6: "1g.5gb"}
    bench.seed(odd)
    bench.labels(mine=[entry("all", {"3g": 1, "1g": 2})])
    bench.select("mine")
    bench.daemon().ready()
    bench.set(1, uuid="GPU-00000000-0000-0000-0000-000000000000")
    restart(bench, reboot=True)
    assert bench.placements(0) == odd != bench.placements(1)
    assert bench.layout()[0] == bench.layout()[1]


def test_the_environment_outranks_the_file_and_that_is_told(bench):
    daemon = bench.daemon(MIGD_SELECTED_CONFIG="all-1g").ready()
    told = "MIGD_SELECTED_CONFIG in the environment overrides"
    assert (bench.layout(), told in daemon.text(), told in bench.ok("status").said) == ([SEVEN] * 2, True, True)
    assert bench.migd("switch", "all-2g").code == 2


def test_a_busy_gpu_is_awaited_without_running_hooks_over_and_over(bench):
    bench.hooks(apply_start="echo >>starts")
    daemon = bench.daemon().ready()
    job = bench.job(1, 4)
    bench.select("all-1g")
    daemon.says(f"waiting: GPU 1 3g.20gb at slice 4 is in use by PID {job.pid}")
    assert bench.migd("status", "--wait", "1", "--json").json["holders"][0]["pid"] == job.pid
    bench.end(job)
    bench.ok("status", "--wait", "30")
    assert (bench.layout(), bench.host.path("/starts").read_text()) == ([SEVEN] * 2, "\n" * 3)


def test_a_late_driver_is_awaited_and_a_reloaded_one_set_up_again(bench):
    bench.sim.load_driver(False)
    daemon = bench.daemon()
    daemon.says("the NVIDIA driver is not loaded yet")
    assert "READY=1" not in daemon.heard
    bench.sim.load_driver()
    daemon.ready()
    assert bench.layout() == [BALANCED] * 2
    bench.sim.load_driver()
    eventually(lambda: bench.layout() == [BALANCED] * 2)


def test_the_wait_for_the_driver_ends(bench):
    bench.sim.load_driver(False)
    bench.daemon(MIGD_DRIVER_WAIT="0.3").ready().says("not loaded")
    bench.sim.load_driver()
    eventually(lambda: bench.layout() == [BALANCED] * 2)


def test_the_boot_goes_on_when_a_pass_makes_no_progress(bench, monkeypatch):
    monkeypatch.setattr(loop, "STALL", 0.3)
    bench.fault("hang", on="init")
    bench.daemon(MIGD_DRIVER_TIMEOUT="3000").ready()
    assert bench.layout() == [None] * 2


def test_the_daemon_outlives_a_hung_call_and_tries_again(bench):
    bench.fault("hang", skip=4)
    daemon = bench.daemon(MIGD_DRIVER_TIMEOUT="2").ready()
    daemon.says("in place")
    assert ("did not answer" in daemon.text(), bench.layout()) == (True, [BALANCED] * 2)


def test_a_driver_that_cannot_work_is_told_at_once(bench):
    bench.fault("LIB_RM_VERSION_MISMATCH", on="init", times=10**6)
    bench.daemon().ready().says("reboot needed")
    assert bench.migd("status").code == 1


def test_the_boot_waits_for_a_late_library_until_the_deadline(bench):
    bench.fault("LIBRARY_NOT_FOUND", on="init", times=10**6)
    bench.daemon(MIGD_DRIVER_WAIT="0.3").ready().says("is not installed")
    bench.tidy()
    daemon = bench.daemon()
    daemon.says("library is not installed yet")
    assert "READY=1" not in daemon.heard
    bench.set(faults=[])
    daemon.ready()
    assert bench.layout() == [BALANCED] * 2


def test_a_node_without_gpus_is_well(node):
    bench = node("", loaded=False)
    bench.select("all-balanced")
    bench.daemon().ready().says("no NVIDIA GPU")
    assert bench.ok("status", "--json").json["state"] == "no-gpu"


@pytest.mark.parametrize("ending", sampled(["sighup", "switch", "reload", "reboot", "edit"], quick=[0, 3, 4]))
def test_a_manual_apply_stands_until_something_ends_it(bench, ending):
    bench.labels(mine=[entry("all", BALANCED)])
    bench.select("mine", "MIGD_DRIFT_INTERVAL=0.1", "MIGD_DRIFT_ACTION=repair")
    bench.daemon().ready()
    assert "not saved" in bench.ok("apply", "-c", "all-2g").err
    bench.labels(mine=[entry("all", BALANCED)], other=[entry("all", None)])
    daemon = restart(bench)
    assert (state(bench), bench.layout()) == ("manual", [THIRDS] * 2)
    {
        "sighup": lambda: os.kill(daemon.pid, signal.SIGHUP),
        "switch": lambda: bench.ok("switch", "mine"),
        "reload": bench.sim.load_driver,
        "reboot": lambda: restart(bench, reboot=True),
        "edit": lambda: bench.labels(mine=[entry([0, 1], BALANCED)]),
    }[ending]()
    eventually(lambda: bench.layout() == [BALANCED] * 2 and state(bench) == "in-place")


def test_drift_is_reported_or_repaired(bench):
    bench.select("all-balanced", "MIGD_DRIFT_INTERVAL=0.1")
    daemon = bench.daemon().ready()
    bench.seed({0: "7g.40gb"}, 1)
    daemon.says("drifted: GPU 1")
    assert (state(bench), bench.placements(1)) == ("drifted", {0: "7g.40gb"})
    bench.select("all-balanced", "MIGD_DRIFT_INTERVAL=0.1", "MIGD_DRIFT_ACTION=repair")
    daemon.says("in place")
    bench.seed({}, 0)
    eventually(lambda: bench.placements(0) == BALANCED_AT)


def test_the_daemon_follows_what_the_command_line_does(bench):
    bench.select("all-balanced", "MIGD_DRIFT_INTERVAL=0.1")
    bench.fault("NO_PERMISSION", on="create-gi", times=2)
    daemon = bench.daemon().ready()
    eventually(lambda: bench.struck() and state(bench) == "failed")
    bench.ok("switch", "all-balanced")
    daemon.says("in place")
    bench.seed({}, 0)
    daemon.says("drifted")


def test_a_failed_apply_and_an_unloaded_driver_show_in_the_metrics(bench):
    bench.select("all-balanced", "MIGD_METRICS_FILE=/migd.prom")
    daemon, file = bench.daemon().ready(), bench.host.path("/migd.prom")
    bench.fault("UNKNOWN", on="create-gi", times=2, gpu=1)
    assert bench.migd("apply", "-c", "all-1g").code == 1
    assert "migd_layout_in_place 0" in file.read_text()
    daemon.says("manual")
    bench.ok("apply")
    assert "migd_layout_in_place 1" in file.read_text()
    bench.sim.load_driver(False)
    daemon.says("unloaded")
    assert "migd_layout_in_place 0" in file.read_text()


def test_the_daemon_ends_the_drain_of_a_killed_command(bench):
    bench.hooks(drain="touch drained", undrain="rm drained")
    bench.daemon().ready()
    bench.job(0, 4)
    run = bench.start("apply", "-c", "all-1g", "--wait")
    eventually(lambda: "waiting:" in run.text())
    assert "still drained" in bench.migd("status").said
    run.stop(signal.SIGKILL)
    eventually(lambda: not bench.host.path("/drained").exists())


def test_nothing_changes_while_nvidia_mig_manager_is_enabled(bench):
    bench.write("/etc/systemd/system/multi-user.target.wants/nvidia-mig-manager.service", "")
    bench.daemon().ready().says("nvidia-mig-manager.service is enabled")
    assert (bench.changes(), "nvidia-mig-manager" in bench.migd("status").said) == ([], True)


def test_a_label_stays_text_in_notifications_the_log_and_hooks(bench):
    label = "größe → $(touch x) READY=1"
    bench.labels(**{label: [entry("all", SEVEN)]})
    bench.hooks(apply_exit='printf %s "$MIG_PARTED_SELECTED_CONFIG" >label; printf "\\033[2Jbad\\n"')
    bench.ok("switch", label)
    daemon = bench.daemon().ready()
    daemon.says("gr\\xf6\\xdfe \\u2192 $(touch x) READY=1: in place")
    assert (bench.host.path("/label").read_text(), bench.host.path("/x").exists()) == (label, False)
    assert "\\x1b[2Jbad" in daemon.text()
