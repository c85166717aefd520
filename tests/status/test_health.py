"""A node shows as well only if it is: in the metrics, in `systemctl status`, and in `status`, `list` and `check`."""

import errno
import os
import socket

import pytest

from migd.core.settings import Settings
from migd.daemon import loop
from migd.state import store
from migd.state.node import Counters
from migd.system import files
from tests.support.harness import BALANCED, SEVEN, entry
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

METRICS, OFTEN = "MIGD_METRICS_FILE=/migd.prom", "MIGD_DRIFT_INTERVAL=0.1"
ALWAYS = 10**6


@pytest.fixture
def bench(node):
    made = node("3xa100-40gb")
    made.select("all-balanced", METRICS)
    return made


def gauge(bench, name):
    lines = bench.lines("/migd.prom")
    return next((float(line.split()[1]) for line in lines if line.startswith(f"migd_{name} ")), None)


def gpu_gauges(bench):
    return {kind: gauge(bench, f"gpus_{kind}") for kind in ("usable", "lost", "ignored", "without_slices")}


def refuse_files(monkeypatch, function, refused, code):
    real = getattr(files, function)

    def refusing(path, *args, **options):
        if refused(path):
            raise OSError(code, os.strerror(code))
        return real(path, *args, **options)

    monkeypatch.setattr(files, function, refusing)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        ({}, 0),
        ({"metrics_file": "/migd.prom"}, 300),
        ({"drift_action": "repair"}, 300),
        ({"drift_action": "repair", "drift_interval": 0}, 0),
        ({"metrics_file": "/migd.prom", "drift_interval": 20}, 20),
    ],
    ids=str,
)
def test_metrics_and_repairs_imply_a_look_every_five_minutes(given, seconds):
    assert Settings(**given).probe_interval == seconds


def test_the_daemon_makes_that_look(bench, monkeypatch):
    real = Settings.probe_interval.fget
    monkeypatch.setattr(Settings, "probe_interval", property(lambda settings: real(settings) / 3000))
    bench.daemon().ready()
    bench.seed({}, 1)
    # A look that the change overtakes sees only a part of it, and the next sees the rest.
    expected = {"usable": 2, "lost": 0, "ignored": 0, "without_slices": 1}
    eventually(lambda: gauge(bench, "layout_in_place") == 0 and gpu_gauges(bench) == expected)


@pytest.mark.parametrize("error", sampled(["UNKNOWN", "LIB_RM_VERSION_MISMATCH"]))
def test_looks_that_keep_failing_show_until_one_succeeds(bench, error):
    bench.select("all-balanced", METRICS, OFTEN)
    daemon = bench.daemon().ready()
    bench.fault(error, on="init", times=ALWAYS)
    daemon.says("failed: cannot read the GPUs")
    last_good_look = gauge(bench, "last_look_timestamp_seconds")
    eventually(lambda: gauge(bench, "failed_looks") > 3)
    assert gauge(bench, "layout_in_place") == 0
    assert gauge(bench, "last_look_timestamp_seconds") == last_good_look
    bench.set(faults=[])
    daemon.says("in place")
    assert gauge(bench, "layout_in_place") == 1
    assert gauge(bench, "failed_looks") == 0
    assert gauge(bench, "last_look_timestamp_seconds") > last_good_look


def test_one_failed_look_is_no_failure_of_the_node(bench):
    bench.select("all-balanced", METRICS, OFTEN)
    daemon = bench.daemon().ready()
    bench.fault("NO_PERMISSION", on="init")
    eventually(lambda: "cannot read the GPUs" in daemon.text())
    seen = gauge(bench, "last_look_timestamp_seconds")
    eventually(lambda: gauge(bench, "last_look_timestamp_seconds") > seen)
    assert not [line for line in daemon.heard if "failed" in line]


@pytest.mark.parametrize("state", sampled(["drifted", "nothing selected"], quick=[1]))
def test_looks_that_keep_failing_show_whatever_the_state(bench, state):
    bench.select("all-balanced" if state == "drifted" else "", METRICS, OFTEN)
    daemon = bench.daemon().ready()
    bench.seed({}, 1)
    daemon.says(state)
    bench.fault("UNKNOWN", on="init", times=ALWAYS)
    daemon.says("cannot read the GPUs")
    eventually(lambda: gauge(bench, "failed_looks") > 1)
    bench.set(faults=[])
    eventually(lambda: "cannot read" not in [line for line in daemon.heard if line.startswith("STATUS")][-1])


def test_gauges_count_the_gpus_that_are_lost_absent_ignored_or_empty(node):
    bench = node("6xa100-40gb")
    bench.labels(mine=[entry("all", SEVEN), entry([1], None), entry([2], {})])
    bench.select("mine", METRICS, "MIGD_IGNORE_GPUS=3")
    bench.daemon().ready()
    assert gpu_gauges(bench) == {"usable": 4, "lost": 0, "ignored": 1, "without_slices": 1}
    bench.unplug(5)
    bench.unplug(3)
    bench.set(0, lost=True)
    bench.boot()
    assert gpu_gauges(bench) == {"usable": 2, "lost": 2, "ignored": 1, "without_slices": 1}


@pytest.mark.parametrize(("label", "usable"), [("all-enabled", 0), ("all-pool", 3), ("all-disabled", 3)])
def test_a_gpu_with_no_slice_is_usable_only_whole_or_as_a_pool(bench, label, usable):
    bench.ok("switch", label)
    assert gauge(bench, "gpus_usable") == usable


def test_a_node_whose_driver_is_gone_has_no_usable_gpu(bench):
    daemon = bench.daemon().ready()
    bench.sim.load_driver(False)
    daemon.says("unloaded")
    assert gauge(bench, "gpus_usable") == 0


def test_a_node_that_never_had_a_gpu_raises_no_alert_for_that(node):
    bench = node("", loaded=False)
    bench.select("all-balanced", METRICS)
    bench.daemon().ready()
    assert gauge(bench, "layout_in_place") == 1
    assert gauge(bench, "gpus_usable") is None


@pytest.mark.parametrize("conf", sampled(["", "MIGD_SLRUM=yes", None]), ids=["empty", "wrong", "missing"])
def test_the_metrics_tell_of_a_conf_that_no_longer_names_them_and_of_a_living_daemon(bench, monkeypatch, conf):
    monkeypatch.setattr(loop, "HEARTBEAT", 0.1)
    daemon = bench.daemon().ready()
    bench.host.path("/etc/migd.conf").unlink() if conf is None else bench.write("/etc/migd.conf", conf)
    daemon.says("failed")
    beat = gauge(bench, "heartbeat_timestamp_seconds")
    eventually(lambda: gauge(bench, "heartbeat_timestamp_seconds") > beat)
    assert gauge(bench, "layout_in_place") == 0


@pytest.mark.parametrize("line", ["", "MIGD_METRICS_FILE=/other.prom"], ids=["removed", "moved"])
def test_a_metrics_file_that_is_no_longer_named_goes(bench, line):
    bench.daemon().ready()
    bench.select("all-balanced", line)
    eventually(lambda: not bench.has("/migd.prom"))


def test_a_metrics_file_that_cannot_be_renewed_goes(bench, monkeypatch):
    bench.ok("apply")
    refuse_files(monkeypatch, "write", lambda path: path.name == "migd.prom", errno.ENOSPC)
    assert "cannot write the metrics" in bench.ok("apply", "-c", "all-1g").said
    assert not bench.has("/migd.prom")


def test_a_full_disk_has_room_for_the_metrics_in_the_place_of_the_old_ones(bench, monkeypatch):
    bench.ok("apply")
    refuse_files(monkeypatch, "write", lambda path: path.name == "migd.prom" and path.exists(), errno.ENOSPC)
    bench.ok("apply", "-c", "all-1g")
    assert gauge(bench, "layout_in_place") == 0


def test_a_driver_and_a_library_that_match_again_are_tried_again(bench):
    bench.fault("LIB_RM_VERSION_MISMATCH", on="init", times=ALWAYS)
    daemon = bench.daemon().ready()
    assert gauge(bench, "reboot_needed") == 1
    bench.set(faults=[])
    daemon.says("in place")
    assert gauge(bench, "reboot_needed") == 0
    assert bench.layout() == [BALANCED] * 3


def test_no_reboot_is_asked_for_once_they_match_even_with_no_daemon(bench):
    bench.fault("LIB_RM_VERSION_MISMATCH", on="init", times=ALWAYS)
    assert bench.migd("apply").code == 4
    bench.set(faults=[])
    assert bench.status()["state"] == "pending"


@pytest.mark.parametrize(
    "selector", [{"devices": [8]}, {"device-filter": "0x233010DE"}], ids=["an index", "another model"]
)
def test_a_label_that_selects_no_gpu_is_no_fit(bench, selector):
    file = bench.labels(theirs=[entry("all", SEVEN) | selector])
    assert bench.ok("list", "--json").json["labels"][0]["fits"] is False
    assert bench.migd("check", file, "--gpus", "8xa100-40gb").code == 2


def test_a_label_for_certain_cards_may_fit_imagined_ones(bench):
    file = bench.labels(theirs=[entry(["0000:c1:00.0"], SEVEN)])
    assert "theirs: fits" in bench.ok("check", file, "--gpus", "8xa100-40gb").said


def test_a_label_that_selects_no_gpu_leaves_the_last_good_layout(bench):
    bench.labels(theirs=[entry([8], SEVEN)])
    bench.ok("apply")
    bench.migd("switch", "theirs")
    bench.select("a-slip")
    bench.boot()
    assert bench.layout() == [BALANCED] * 3


def test_status_concludes_nothing_from_a_record_that_it_may_not_read(bench, monkeypatch):
    bench.daemon().ready()
    refuse_files(monkeypatch, "open_file", lambda path: path.name == "daemon.json", errno.EACCES)
    status = bench.migd("status")
    assert status.code == 1
    assert "may not read" in status.said
    assert "not running" not in status.said


def test_the_records_that_a_full_run_folder_refused_are_written_once_there_is_room(bench, monkeypatch):
    bench.write("/full", "")
    refuse_files(monkeypatch, "write", lambda path: "/run/migd/" in str(path) and bench.has("/full"), errno.ENOSPC)
    daemon = bench.daemon().ready()
    daemon.says("in place")
    bench.host.path("/full").unlink()
    eventually(lambda: all(bench.has(f"/run/migd/{name}.json") for name in ("daemon", "gpus", "status", "applied")))
    bench.seed({}, 0)
    assert bench.status()["state"] == "drifted"


def test_a_refused_record_does_not_overwrite_a_newer_one(node, monkeypatch):
    host = node().host
    with monkeypatch.context() as patch:
        patch.setattr(store, "refused", {})
        refuse_files(patch, "write", lambda path: True, errno.ENOSPC)
        store.save(host, Counters(failures=1))
        kept = store.refused
    store.save(host, Counters(failures=2))
    monkeypatch.setattr(store, "refused", kept)
    store.write_refused(host)
    assert store.load(host, Counters).failures == 2


def test_a_commands_change_goes_to_systemds_journal(node, monkeypatch):
    bench, sent = node(), "/journal"

    class Journal(socket.socket):
        def sendto(self, data, address):
            with open(bench.host.path(sent), "ab") as file:
                file.write(data)

    monkeypatch.setattr(socket, "socket", Journal)
    for _ in range(2):
        bench.ok("switch", "all-1g", env={"SUDO_USER": "ada"})
    messages = [line for line in bench.lines(sent) if line.startswith("MESSAGE=")]
    assert len(messages) == 1
    assert "ada (migd switch) changed GPU 0 to all-1g" in messages[0]


@pytest.mark.parametrize(
    ("script", "mode", "warns"),
    [("true https://chat.example/T0/secret", 0o644, True), ("true https://a", 0o600, False), ("true", 0o644, False)],
)
def test_doctor_warns_of_a_hooks_file_that_shows_an_address_to_anybody(bench, script, mode, warns):
    bench.hooks(apply_exit=script).chmod(mode)
    said = bench.migd("doctor").said
    assert ("chmod 600" in said) == warns
    assert "secret" not in said
