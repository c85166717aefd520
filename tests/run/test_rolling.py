"""A rolling change: free GPUs go ahead, busy ones follow, and nothing else is disturbed for it."""

import pytest

from tests.support.harness import BALANCED, SEVEN, entry
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

DCGM = "nvidia-dcgm.service"
BOUNCE = [f"stop {DCGM}", f"start {DCGM}"]
STAYS, GOES = 2, 4  # slices of all-balanced, on the way to all-1g


@pytest.fixture
def bench(node):
    made = node("3xa100-40gb")
    made.ok("switch", "all-balanced")
    made.changes()
    return made


def looks_again(daemon, times):
    heard = len(daemon.heard)
    eventually(lambda: len(daemon.heard) > heard + times)


def test_without_the_option_it_is_all_or_nothing(bench):
    bench.job(0, GOES)
    assert (bench.migd("switch", "all-1g").code, bench.changes()) == (3, [])
    assert bench.status()["label"] == "all-balanced"


def test_switch_changes_the_free_gpus_and_saves_the_selection(bench):
    job = bench.job(1, GOES)
    result = bench.migd("switch", "all-1g", "--rolling", "--json")
    assert (result.code, bench.layout()) == (3, [SEVEN, BALANCED, SEVEN])
    told = [result.json[key] for key in ("state", "saved", "changed_gpus", "waiting_gpus")]
    assert told == ["waiting", True, [0, 2], [1]]
    status = bench.migd("status", "--json")
    assert (status.code, status.json["label"], status.json["state"]) == (1, "all-1g", "waiting")
    assert [(each["gpu"], each["pid"]) for each in status.json["holders"]] == [(1, job.pid)]
    assert "still to change: GPU 1" in status.json["reason"]


def test_the_next_boot_finishes_the_roll_and_keeps_the_new_placements(bench):
    bench.job(1, GOES)
    bench.migd("switch", "all-1g", "--rolling")
    bench.boot().says("all-1g: in place")
    assert bench.layout() == [SEVEN] * 3
    assert not bench.has("/var/lib/migd/roll.json")


@pytest.mark.parametrize("how", sampled(["flag", "setting"], quick=[1]))
def test_the_daemon_takes_each_gpu_as_it_falls_free_and_bounces_units_only_then(bench, how):
    bench.unit(DCGM)
    daemon = bench.daemon().ready()
    jobs = [bench.job(gpu, GOES) for gpu in range(3)]
    if how == "flag":
        assert bench.migd("switch", "all-1g", "--rolling").code == 3
    else:
        bench.select("all-1g", "MIGD_ROLLING=yes")
    daemon.says("still to change: GPUs 0-2")
    assert (bench.changes(), bench.unit_log()) == ([], [])

    for gpu, left in ((2, "GPUs 0-1"), (0, "GPU 1")):
        bench.end(jobs[gpu])
        daemon.says(f"still to change: {left};")
        looks_again(daemon, 5)
        assert ({each for _, each in bench.changes()}, bench.unit_log()) == ({gpu}, BOUNCE)
    bench.end(jobs[1])
    daemon.says("all-1g: in place")
    assert bench.layout() == [SEVEN] * 3


def test_the_flag_does_not_outlast_its_roll(bench):
    daemon, job = bench.daemon().ready(), bench.job(0, GOES)
    bench.migd("switch", "all-1g", "--rolling")
    bench.select("all-2g")
    daemon.says("all-2g: waiting")
    assert bench.layout() == [BALANCED, SEVEN, SEVEN] and job.poll() is None


def test_a_waiting_switch_rolls_to_the_end(bench):
    job = bench.job(0, GOES)
    run = bench.start("switch", "all-1g", "--rolling", "--wait", "--json")
    eventually(lambda: "waiting:" in run.text())
    assert bench.layout() == [BALANCED, SEVEN, SEVEN]
    bench.end(job)
    assert (run.wait().code, run.wait().json["changed_gpus"]) == (0, [0, 1, 2])


def test_a_roll_takes_over_from_a_manual_layout_even_if_every_gpu_is_busy(bench):
    daemon = bench.daemon().ready()
    bench.ok("apply", "-c", "all-2g")
    jobs = [bench.job(gpu, 4) for gpu in range(3)]
    assert bench.migd("switch", "all-balanced", "--rolling").code == 3
    bench.end(jobs[0])
    daemon.says("still to change: GPUs 1-2")


def test_gpus_that_share_a_reset_go_together(node):
    bench = node("3xa100-40gb", manual_reset=True, nvswitch=True)
    job = bench.job(0)
    result = bench.migd("switch", "all-1g", "--rolling")
    assert (result.code, bench.changes()) == (3, [])
    assert "can only be reset together" in result.said
    bench.end(job)
    bench.ok("switch", "all-1g", "--rolling")


def test_a_gpu_outside_the_shared_reset_goes_ahead(node):
    bench = node("2xa100-40gb,h100-80gb", manual_reset=True, nvswitch=True)
    bench.job(0)
    assert (bench.migd("switch", "all-1g", "--rolling").code, bench.layout()) == (3, [None, None, {"1g.10gb": 7}])


def test_a_look_that_finds_no_gpu_free_calls_no_hook(bench):
    bench.hooks(apply_start="echo called >>calls")
    bench.job(0, GOES)
    bench.select("all-1g", "MIGD_ROLLING=yes")
    daemon = bench.daemon().ready()
    looks_again(daemon, 10)
    assert bench.lines("/calls") == ["called"]


def test_a_job_that_would_end_with_a_unit_holds_back_every_gpu(bench):
    job = bench.job(0, STAYS)
    bench.unit(DCGM)
    bench.unit("training.service", job, Requires=DCGM)
    assert bench.ok("plan", "all-1g", "--rolling", "--json").json["free_gpus"] == []
    assert (bench.migd("switch", "all-1g", "--rolling").code, bench.changes(), bench.unit_log()) == (3, [], [])


def test_a_gpu_that_falls_free_while_units_stop_waits_for_its_own_turn(bench):
    job, gate = bench.job(0, GOES), bench.gate()
    bench.hooks(pre_apply_config=gate.script)
    run = bench.start("switch", "all-1g", "--rolling")
    gate.reached()
    bench.end(job)
    late = bench.job(1, GOES)
    gate.open()
    assert (run.wait().code, bench.layout(), late.poll()) == (3, [BALANCED, BALANCED, SEVEN], None)


def test_a_name_on_a_waiting_gpu_keeps_its_slice(bench):
    def named(layout, profile):
        return [entry("all", layout) | {"names": {"chat%i": profile}}]

    bench.labels(old=named(BALANCED, "3g.20gb"), new=named(SEVEN, "1g.5gb"))
    bench.ok("switch", "old")
    before = [bench.lines(f"/run/migd/names/chat{gpu}.env") for gpu in range(2)]
    bench.job(0, GOES)
    assert bench.migd("switch", "new", "--rolling").code == 3
    after = [bench.lines(f"/run/migd/names/chat{gpu}.env") for gpu in range(2)]
    assert after[0] == before[0] and [] != after[1] != before[1]


def test_a_roll_that_fails_is_not_saved(bench):
    bench.job(0, GOES)
    bench.fault("UNKNOWN", skip=4, times=2)
    assert bench.migd("switch", "all-1g", "--rolling").code == 1
    assert bench.status()["label"] == "all-balanced"


def test_plan_says_what_would_go_ahead(bench):
    bench.job(0, GOES)
    assert bench.ok("plan", "all-1g", "--rolling", "--json").json["free_gpus"] == [1, 2]
    assert bench.ok("plan", "all-1g", "--json").json["free_gpus"] == []


@pytest.mark.parametrize("settings", [["MIGD_SLURM=yes"], ["MIGD_SLURM=dynamic"], []])
def test_a_command_refuses_to_roll_under_slurm(bench, settings):
    bench.select("all-balanced", *settings)
    if not settings:
        bench.holder(command="slurmd")
    result = bench.migd("switch", "all-1g", "--rolling")
    assert (result.code, bench.changes()) == (2, [])
    assert "kills a node's running jobs" in result.said


def test_under_slurm_the_daemon_does_not_roll_and_says_why(bench):
    bench.holder(command="slurmd")
    bench.program("squeue", "true")
    bench.job(0, GOES)
    bench.select("all-1g", "MIGD_ROLLING=yes")
    daemon = bench.daemon().ready()
    assert "cannot roll under Slurm" in " ".join(daemon.text().split())
    assert bench.changes() == []
    assert "cannot roll under Slurm" in bench.migd("status").said
    assert "cannot roll under Slurm" in bench.migd("doctor").said


def test_a_gpu_that_waits_for_a_reboot_is_no_reason_to_bounce_units(node):
    bench = node("2xa100-40gb", passthrough=True)
    bench.unit(DCGM)
    daemon, job = bench.daemon().ready(), bench.job(0)
    assert bench.migd("switch", "all-1g", "--rolling").code == 3
    assert (bench.card(1)["pending"], bench.card(1)["mode"]) == (True, False)
    daemon.says("still to change")
    looks_again(daemon, 30)
    assert (bench.unit_log(), job.poll()) == (BOUNCE, None)


def test_a_dead_card_does_not_slow_the_roll(node):
    """Each step ends in a failure, and a pause that grew with each would soon last for hours."""
    bench = node("5xa100-40gb")
    bench.ok("switch", "all-balanced")
    daemon, jobs = bench.daemon().ready(), [bench.job(gpu, GOES) for gpu in range(4)]
    bench.set(4, lost=True)
    bench.select("all-1g", "MIGD_ROLLING=yes")
    daemon.says("still to change: GPUs 0-3")
    for gpu, job in enumerate(jobs):
        bench.end(job)
        eventually(lambda: bench.layout()[gpu] == SEVEN)  # noqa: B023


def test_a_roll_goes_on_after_an_edit_that_only_names_slices(bench):
    bench.labels(small=[entry("all", SEVEN)])
    first, _ = bench.job(0, GOES), bench.job(1, GOES)
    assert bench.migd("switch", "small", "--rolling").code == 3
    bench.labels(small=[entry("all", SEVEN) | {"names": {"chat-%i": "1g.5gb"}}])
    bench.end(first)
    bench.daemon().ready()
    assert bench.layout() == [SEVEN, BALANCED, SEVEN]


def test_an_edit_that_ends_a_roll_is_logged(bench):
    bench.job(1, GOES)
    assert bench.migd("switch", "all-1g", "--rolling").code == 3
    bench.select("all-2g")
    assert "an edit has ended the rolling change" in bench.daemon().ready().text()
