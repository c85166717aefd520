"""`migd history` and `migd undo`."""

import errno
import json
import os
import signal

import pytest

from migd.core.errors import Busy
from migd.run import history
from migd.run.change import Changer
from migd.run.goal import GoalKind, Request, resolve
from migd.site.inputs import Inputs
from migd.state import cluster as stored_cluster
from migd.state import history as stored_history
from migd.state import store
from migd.system import files
from tests.support.harness import BALANCED, SEVEN, THIRDS, config, entry
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

FILE = "/var/lib/migd/history.jsonl"
ODD = {0: "3g.20gb", 4: "2g.10gb", 6: "1g.5gb"}  # not where the planner would put them
ODD_COUNTS = {"3g.20gb": 1, "2g.10gb": 1, "1g.5gb": 1}


@pytest.fixture
def bench(node):
    made = node("2xa100-40gb")
    made.ok("switch", "all-balanced")
    return made


def changes(bench):
    return bench.ok("history", "--json").json["changes"]


def told(bench):
    return [(each["label"], each["who"], each["state"]) for each in changes(bench)]


def test_it_tells_who_changed_what_and_leaves_out_the_rest(bench):
    bench.ok("set", "1", "off", env={"SUDO_USER": "ada"})
    bench.ok("set", "1", "off")
    job = bench.job(0, 4)
    assert bench.migd("switch", "all-1g").code == 3
    bench.end(job)
    _, last = changes(bench)
    assert (last["label"], last["user"], last["cause"]) == ("all-balanced-set1", "ada", "set")
    [gpu] = last["gpus"]
    assert (gpu["index"], gpu["before"]["devices"], gpu["after"]["mig"]) == (1, BALANCED, False)
    shown = bench.ok("history").said
    assert "by: ada (migd set) GPU 1: 2 x 1g.5gb + 1 x 2g.10gb + 1 x 3g.20gb -> MIG off" in shown


def test_the_daemon_names_its_cause(bench):
    daemon = bench.boot()
    bench.select("all-1g", "MIGD_DRIFT_INTERVAL=0.1", "MIGD_DRIFT_ACTION=repair")
    daemon.says("all-1g: in place")
    bench.seed({}, 0)
    eventually(lambda: len(changes(bench)) == 4)
    bench.sim.load_driver()
    eventually(lambda: len(changes(bench)) == 5)
    assert [each["who"] for each in changes(bench)[1:]] == ["boot", "edit", "repair", "driver load"]


def test_the_rest_of_a_roll_is_put_down_to_whoever_began_it(bench):
    daemon, job = bench.daemon().ready(), bench.job(0, 4)
    bench.migd("switch", "all-1g", "--rolling", env={"SUDO_USER": "ada"})
    bench.end(job)
    daemon.says("all-1g: in place")
    assert told(bench)[1:] == [("all-1g", "ada (migd switch)", state) for state in ("waiting", "in-place")]


def test_a_node_label_is_named_as_the_cause(bench):
    bench.select("all-balanced", "MIGD_NODE_LABEL=nvidia.com/mig.config")
    store.save(bench.host, stored_cluster.NodeLabel("nvidia.com/mig.config", "all-1g", "gpu-1"))
    history.draft_line(bench.host, resolve(Inputs(bench.host), Request(GoalKind.SELECTED)), [])
    assert changes(bench)[-1]["who"] == "node label"


def test_a_run_that_a_job_stops_just_before_it_can_touch_a_gpu_is_left_out(bench, monkeypatch):
    def refuse(*_):
        raise Busy([], "a job has come")

    monkeypatch.setattr(Changer, "_require_no_new_job", refuse)
    assert (bench.migd("switch", "all-1g").code, len(changes(bench))) == (3, 1)


def test_a_failure_and_a_kill_are_told(bench):
    bench.fault("UNKNOWN", skip=4, times=2)
    bench.migd("apply", "-c", "all-1g")
    failed = changes(bench)[-1]
    assert (failed["state"], [each["ending"] for each in failed["gpus"]]) == ("failed", ["put back", "changed"])
    bench.kill_at(2, "switch", "all-2g")
    assert changes(bench)[-1]["state"] == "interrupted"
    bench.ok("switch", "all-balanced")
    assert [(label, state) for label, _, state in told(bench)[2:]] == [
        ("all-2g", "interrupted"),
        ("all-balanced", "in-place"),
    ]
    assert "unknown (interrupted)" in bench.ok("history").said


def test_a_killed_run_and_the_fallback_that_mends_it_are_each_told(bench):
    bench.sim.reboot()
    bench.kill_at(16, "apply", "-c", "all-1g")
    assert bench.layout()[0] == SEVEN
    bench.labels(site=[entry("all", {"3g": 3})])
    bench.select("site")
    bench.daemon().ready().stop()
    killed, fallback = changes(bench)[-2:]
    assert (killed["cause"], killed["state"]) == ("apply", "interrupted")
    assert (fallback["label"], [each["index"] for each in fallback["gpus"]]) == ("all-balanced", [0, 1])


@pytest.mark.parametrize("damage", [b'{"version": 1, "ti', b"\xff\x00\x00", b"[]\n", b'{"version": 1, "gpus": 3}\n'])
def test_a_damaged_line_loses_no_other(bench, damage):
    bench.write(FILE, bench.host.path(FILE).read_bytes() + damage)
    bench.ok("switch", "all-1g")
    assert [each["label"] for each in changes(bench)] == ["all-balanced", "all-1g"]
    assert "left out 1 line" in bench.ok("history").said


def test_it_is_bounded_and_drops_the_oldest(bench, monkeypatch):
    monkeypatch.setattr(stored_history, "MOST_BYTES", 4000)
    for label in ["all-1g", "all-2g"] * 4:
        bench.ok("switch", label)
        assert bench.host.path(FILE).stat().st_size <= 4000
    assert [each["label"] for each in changes(bench)][-1:] == ["all-2g"]
    assert all(json.loads(line)["label"] != "all-balanced" for line in bench.lines(FILE))


def test_a_users_name_stays_text(bench):
    bench.ok("switch", "all-1g", env={"SUDO_USER": "a\x1b[2J\nb"})
    assert "\x1b" not in bench.ok("history").out and len(bench.lines(FILE)) == 2


def test_a_history_that_cannot_be_written_costs_no_change(bench):
    bench.host.path(FILE).unlink()
    bench.host.path(FILE).mkdir()
    assert "cannot write" in bench.ok("switch", "all-1g").said


@pytest.fixture
def odd(node):
    """Selected as `site`, with placements that only a record can bring back."""
    made = node("2xa100-40gb")
    made.seed(ODD)
    made.labels(site=[entry("all", ODD_COUNTS) | {"names": {"chat%i": "2g.10gb"}}])
    made.ok("switch", "site")
    return made


def is_back(bench, label):
    def state():
        status = bench.migd("status", "--json", "--wait").json  # a daemon may be looking at the new conf
        names = [each["name"] for each in status["gpus"][0]["slices"]]
        return bench.placements(0), bench.placements(1), status["label"], status["state"], names

    now = state()
    bench.boot()
    return now == state() == (ODD, ODD, label, "in-place", [None, "chat0", None])


@pytest.mark.parametrize("change", sampled(["switch all-disabled", "apply -c all-1g", "set 1 7g"], quick=[0, 2]))
def test_undo_goes_back_for_good(odd, change):
    odd.ok(*change.split())
    odd.ok("undo")
    assert is_back(odd, "site")


def test_a_boot_is_no_change_to_undo(odd):
    odd.ok("switch", "all-1g")
    odd.boot()
    odd.ok("undo")
    assert is_back(odd, "site")


def test_undo_of_an_edit_that_a_boot_applied(odd):
    odd.select("all-1g")
    odd.boot()
    odd.ok("undo")
    assert is_back(odd, "site")


def test_undo_of_an_edit_of_the_label_itself_leaves_the_file_alone(odd):
    daemon = odd.daemon().ready()
    text = odd.labels(site=[entry("all", SEVEN)]).read_text()
    eventually(lambda: odd.layout() == [SEVEN] * 2)
    daemon.says("site: in place")
    odd.ok("undo")
    assert odd.host.path("/etc/migd/config.yaml").read_text() == text
    assert is_back(odd, "site-undo1")


def test_undo_when_the_old_label_is_gone(odd):
    odd.ok("switch", "all-1g")
    odd.labels()
    odd.ok("undo")
    assert is_back(odd, "custom-undo1")


@pytest.mark.parametrize("label", ["all-1g", "no-such-label"])
def test_undo_of_an_edit_that_has_not_taken_effect_changes_no_gpu(odd, label):
    odd.ok("switch", "all-2g")
    odd.ok("undo")
    job, daemon = odd.job(0, 0), odd.daemon().ready()
    odd.select(label)
    daemon.says(f"{label}: ")
    odd.changes()
    odd.ok("undo")
    assert odd.changes() == []
    odd.end(job)
    assert is_back(odd, "site")


@pytest.mark.parametrize("busy", sampled([[0], [0, 1]]))
def test_a_roll_is_undone_as_one_change(odd, busy):
    daemon, jobs = odd.daemon().ready(), [odd.job(gpu, 0) for gpu in busy]
    odd.migd("switch", "all-1g", "--rolling")
    for gpu, job in zip(busy, jobs, strict=True):
        odd.end(job)
        eventually(lambda: odd.layout()[gpu] == SEVEN)  # noqa: B023
    daemon.says("all-1g: in place")
    odd.ok("undo")
    assert is_back(odd, "site")


def test_undo_in_the_middle_of_a_roll_spares_the_job(odd):
    job = odd.job(0, 0)
    odd.migd("switch", "all-1g", "--rolling")
    odd.ok("undo")
    odd.end(job)
    assert is_back(odd, "site")


def test_undo_after_a_killed_apply(odd):
    odd.kill_at(25, "apply", "-c", "all-1g")
    assert odd.layout()[0] == SEVEN
    odd.ok("undo")
    assert is_back(odd, "site")


def test_undo_of_the_first_switch_keeps_what_was_made_by_hand(node):
    bench = node()
    bench.seed(ODD)
    bench.ok("switch", "all-1g")
    bench.ok("undo")
    bench.boot()
    assert (bench.placements(), bench.status()["label"]) == (ODD, "custom-undo1")


def test_undo_is_previewed_blocked_and_undone_like_any_change(bench):
    bench.ok("switch", "all-2g")
    job = bench.job(0, 2)
    bench.changes()
    planned = bench.ok("undo", "--dry-run", "--json").json
    assert (planned["label"], planned["blockers"][0]["pid"]) == ("all-balanced", job.pid)
    assert (bench.migd("undo").code, bench.changes(), bench.status()["label"]) == (3, [], "all-2g")
    bench.end(job)
    bench.ok("undo")
    bench.ok("undo")
    assert bench.layout() == [THIRDS] * 2


def test_undo_does_not_roll(bench):
    bench.ok("switch", "all-2g")
    bench.job(0, 2)
    assert (bench.migd("undo", env={"MIGD_ROLLING": "yes"}).code, bench.layout()) == (3, [THIRDS] * 2)


def test_a_waiting_undo_gives_way_to_a_newer_change(bench):
    bench.ok("switch", "all-2g")
    bench.job(0, 2)
    run = bench.start("undo", "--wait")
    eventually(lambda: "waiting:" in run.text())
    assert bench.apply(entry([1], SEVEN)).code == 0
    assert (run.wait().code, bench.layout()) == (1, [THIRDS, SEVEN])


def test_with_nothing_to_undo(node):
    result = node().migd("undo")
    assert (result.code, "no change to undo" in result.said) == (1, True)


def test_a_set_in_the_middle_of_a_roll_does_not_take_over_the_rest_of_it(bench):
    daemon, job = bench.daemon().ready(), bench.job(0, 4)
    bench.migd("switch", "all-1g", "--rolling", env={"SUDO_USER": "ada"})
    bench.migd("set", "1", "off", env={"SUDO_USER": "bob"})
    bench.end(job)
    daemon.says("all-1g-set1: in place")
    assert [who for _, who, _ in told(bench)[1:]] == ["ada (migd switch)", "bob (migd set)", "ada (migd switch)"]


def test_a_change_that_a_reboot_cut_short_is_told(bench):
    bench.kill_at(2, "switch", "all-1g")
    bench.boot()
    assert told(bench)[1:] == [("all-1g", "root (migd switch)", "interrupted"), ("all-balanced", "boot", "in-place")]


def test_an_edit_of_a_setting_is_told_as_an_edit(bench):
    bench.select("all-1g", "MIGD_IGNORE_GPUS=1")
    daemon = bench.daemon().ready()
    bench.select("all-1g")
    eventually(lambda: bench.layout() == [SEVEN] * 2)
    daemon.says("in place")
    assert changes(bench)[-1]["who"] == "edit"


def as_the_first_release_left_it(bench):
    for name in ("undo.json", "cards.json", "history.jsonl"):
        bench.host.path(f"/var/lib/migd/{name}").unlink(missing_ok=True)


def test_the_first_repair_after_an_upgrade_is_no_edit(bench):
    as_the_first_release_left_it(bench)
    bench.seed({}, 0)
    bench.daemon().ready()
    assert [each["who"] for each in changes(bench)] == ["repair"]
    assert bench.migd("undo").code == 1


def test_undo_of_the_first_edit_after_an_upgrade(odd):
    as_the_first_release_left_it(odd)
    odd.select("no-such-label")
    odd.ok("undo")
    assert is_back(odd, "site")


@pytest.mark.parametrize("command", sampled(["apply", "switch all-1g"]))
def test_undo_of_an_edit_that_a_command_applied(odd, command):
    odd.select("all-1g")
    odd.ok(*command.split())
    odd.ok("undo")
    assert is_back(odd, "site")


@pytest.mark.parametrize("mishap", sampled(["fault", "kill"], quick=[1]))
def test_an_undo_that_did_not_finish_is_finished_by_the_next(odd, mishap):
    odd.ok("switch", "all-1g")
    if mishap == "kill":
        odd.kill_at(25, "undo")
    else:
        odd.fault("UNKNOWN", skip=25, times=2)
        assert odd.migd("undo").code == 1
    assert (odd.placements(0) == ODD) == (mishap == "kill")
    odd.ok("undo")
    assert is_back(odd, "site")


@pytest.mark.parametrize("mishap", sampled(["fault", "kill"], quick=[1]))
def test_a_switch_that_took_two_tries_is_undone_as_one_change(odd, mishap):
    if mishap == "kill":
        odd.kill_at(25, "switch", "all-1g")
    else:
        odd.fault("UNKNOWN", skip=25, times=2)
        assert odd.migd("switch", "all-1g").code == 1
    odd.ok("switch", "all-1g")
    odd.ok("undo")
    assert is_back(odd, "site")


def test_undo_goes_back_one_change_and_not_two(bench):
    bench.apply(entry([0], SEVEN))
    bench.apply(entry([1], THIRDS))
    bench.ok("undo")
    assert bench.layout() == [SEVEN, BALANCED]


def test_undo_brings_back_a_gpu_that_the_newer_label_left_out(odd):
    odd.write("/etc/migd/config.d/half.yaml", config(half=[entry([0], SEVEN)]))
    odd.ok("switch", "half")
    odd.boot()
    odd.ok("undo")
    assert is_back(odd, "site")


def test_undo_of_a_switch_on_gpus_that_a_reboot_had_wiped(odd):
    odd.sim.reboot()
    odd.ok("switch", "all-1g")
    odd.ok("undo")
    assert is_back(odd, "site")


def test_undo_of_a_roll_that_found_every_gpu_busy_and_kept_its_label(odd):
    odd.ok("switch", "all-2g")
    odd.ok("undo")
    odd.labels(site=[entry("all", SEVEN)])
    jobs = [odd.job(gpu, 0) for gpu in range(2)]
    assert odd.migd("switch", "site", "--rolling").code == 3
    for job in jobs:
        odd.end(job)
    odd.daemon().ready()
    odd.ok("undo")
    assert is_back(odd, "site-undo1")


def test_a_waiting_undo_outlasts_the_end_of_the_roll_that_it_undoes(odd):
    daemon, first = odd.daemon().ready(), odd.job(0, 0)
    odd.migd("switch", "all-1g", "--rolling")
    second, run = odd.job(1, 0), odd.start("undo", "--wait")
    eventually(lambda: "waiting:" in run.text())
    odd.end(first)
    daemon.says("all-1g: in place")
    odd.end(second)
    assert run.wait().code == 0
    assert is_back(odd, "site")


def test_undo_leaves_alone_a_gpu_that_was_never_selected(node):
    bench = node("2xa100-40gb")
    bench.seed({0: ("3g.20gb", [])}, 0)
    bench.ok("set", "1", "7g")
    bench.ok("undo")
    assert (bench.layout(), bench.ok("plan", "--json").json["untouched"]) == ([{"empty": 1}, None], [0])


def at_odd_placements(bench):
    bench.seed(ODD)
    bench.labels(odd=[entry("all", ODD_COUNTS)])
    bench.ok("switch", "odd")
    return bench


@pytest.mark.parametrize("power_cut", sampled([False, True], quick=[1]))
@pytest.mark.parametrize("moment", ["just after the conf", "in the closing hooks"])
def test_a_switch_that_dies_after_it_saved_its_label_can_be_undone(bench, monkeypatch, moment, power_cut):
    at_odd_placements(bench)
    with monkeypatch.context() as patch:
        if moment == "just after the conf":
            bench.forks = True
            patch.setattr(history, "keep_undo_point", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        else:
            bench.hooks(post_apply="test -e died || { touch died; kill -9 $PPID; }")
        assert bench.migd("switch", "all-1g").code == -signal.SIGKILL
    if power_cut:
        bench.boot().stop()
    bench.ok("undo")
    assert bench.status()["label"] == "odd"
    assert bench.placements(0) == ODD


def switch_on_a_full_disk(bench, monkeypatch, label):
    def write(path, *args, **how):
        if "/var/lib/migd/" in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(path, *args, **how)

    real = files.write
    with monkeypatch.context() as patch:
        patch.setattr(files, "write", write)
        bench.ok("switch", label)


def test_an_undo_point_that_a_full_disk_refuses_is_kept_in_memory(bench, monkeypatch):
    switch_on_a_full_disk(at_odd_placements(bench), monkeypatch, "all-1g")
    bench.ok("undo")
    assert bench.placements(0) == ODD


def test_undo_fails_where_its_point_is_lost(bench, monkeypatch):
    switch_on_a_full_disk(at_odd_placements(bench), monkeypatch, "all-1g")
    bench.host.path("/run/migd/undo.json").unlink()
    result = bench.migd("undo")
    assert result.code == 1
    assert "has no undo point" in result.said
    assert bench.status()["label"] == "all-1g"


def test_an_undo_that_needs_a_reboot_keeps_its_placements(node):
    bench = at_odd_placements(node(passthrough=True))
    assert bench.migd("switch", "all-disabled").code == 4
    bench.boot()
    assert bench.migd("undo").code == 4
    bench.boot()
    assert bench.placements() == ODD


def test_a_card_that_was_ignored_for_a_while_keeps_its_placements(bench):
    at_odd_placements(bench).select("odd", "MIGD_IGNORE_GPUS=1")
    bench.ok("switch", "odd")
    bench.select("odd")
    bench.boot()
    assert bench.placements(1) == ODD
