"""`migd run` and its leases, on the simulator. tests/guests/test_slices.py has real users."""

import fcntl
import itertools
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from migd.slices import leases, pick
from migd.system import files, process
from tests.support.harness import BALANCED, SEVEN, entry
from tests.support.leases import SAY, SAY_AND_STAY, is_free, prepared
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def lab(node, monkeypatch):
    """A 2g.10gb at slice 0, a 1g.5gb called chat at 2, a 1g.5gb at 3 and a 3g.20gb at 4."""
    monkeypatch.setattr(pick, "CHANGE_GRACE", 0)
    return prepared(node(), entry("all", BALANCED) | {"names": {"chat": "1g.5gb"}})


def slices(bench):
    return {each["start"]: each for each in bench.status()["gpus"][0]["slices"]}


def hold(bench, wanted, command=SAY_AND_STAY):
    """A job that has its lease, and the start of its slice."""
    job = bench.start("run", wanted, "--", *command)
    bench.host.show_process(job.pid, "train")
    uuid = eventually(lambda: job.text(1)).split()[0]
    return job, next(start for start, each in slices(bench).items() if each["uuid"] == uuid)


def test_a_size_takes_the_smallest_free_slice_that_has_no_name(lab):
    jobs, starts = zip(*(hold(lab, "5gb") for _ in range(3)), strict=True)
    assert starts == (3, 0, 4)
    refused = lab.migd("run", "5gb", "--", "true")
    assert refused.code == 3 and all(f"PID {job.pid} (train, user " in refused.err for job in jobs)
    assert hold(lab, "chat")[1] == 2 and not is_free(lab, "chat")


@pytest.mark.parametrize(("size", "start"), [("1gb", 3), ("5.5GB", 0), ("10gb", 0), ("11gb", 4)])
def test_a_size_is_the_least_that_will_do(lab, size, start):
    assert hold(lab, size)[1] == start


@pytest.mark.parametrize(
    ("args", "code", "said"),
    [
        (["chta", "--", "true"], 2, "did you mean 'chat'"),
        (["../lock", "--", "true"], 2, "no slice is called"),
        (["40gb", "--", "true"], 3, "slice of at least 40gb: this node has none"),
        (["chat"], 2, "needs a command"),
        (["chat", "true"], 2, "needs a command"),
        (["chat", "--", "no-such-program"], 127, "cannot run"),
        (["chat", "--", "/dev/null"], 126, "cannot run"),
    ],
)
def test_what_cannot_run_says_why(lab, args, code, said):
    result = lab.migd("run", *args)
    assert (result.code, said in result.err) == (code, True)


def test_the_command_has_the_streams_the_arguments_and_the_exit_status(lab):
    script = 'cat; echo "$@" >&2; exit 7'
    result = lab.migd("run", "chat", "--", "sh", "-c", script, "sh", "--help", "--", "--wait", stdin="input")
    assert result == (7, "input", "--help -- --wait\n")


@pytest.mark.parametrize("locale", sampled([{}, {"LC_CTYPE": "C"}]))
def test_nothing_of_python_reaches_the_command(tmp_path, locale):
    """Through a real interpreter's start, which sets a locale and ignores SIGPIPE."""
    environment = {"XDG_STATE_HOME": str(tmp_path), "PATH": os.defpath, **locale}

    def migd(*args):
        argv = [sys.executable, "-m", "migd", "--simulate", "a30", *args]
        return subprocess.run(argv, env=environment, capture_output=True, text=True)

    assert migd("apply", "-c", "all-1g").returncode == 0
    seen = dict(line.split("=") for line in migd("run", "1gb", "--", "env").stdout.splitlines())
    assert seen.pop("CUDA_VISIBLE_DEVICES").startswith("MIG-") and seen == environment
    assert migd("run", "1gb", "--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize("number", sampled([signal.SIGTERM, signal.SIGINT, signal.SIGKILL]))
@pytest.mark.parametrize("pidfd", [True, False], ids=["pidfd", "old-kernel"])
def test_a_signal_reaches_the_command_and_the_lease_ends_with_it(lab, monkeypatch, number, pidfd):
    if not pidfd:
        monkeypatch.setattr(process, "_SYS_PIDFD_OPEN", -1)
    job, _ = hold(lab, "chat")
    assert not is_free(lab, "chat")
    assert job.stop(number).code == -number
    eventually(lambda: is_free(lab, "chat"))


def test_the_lease_outlasts_closed_files_and_a_signal_to_the_whole_group(lab):
    program = "import os, signal as s; os.closerange(3, 999); s.signal(s.SIGTERM, s.SIG_IGN); "
    program += "print(os.environ['CUDA_VISIBLE_DEVICES'], flush=True); s.pause()"
    job, _ = hold(lab, "chat", [sys.executable, "-c", program])
    os.killpg(job.pid, signal.SIGTERM)
    assert not is_free(lab, "chat")


def test_a_child_that_is_left_behind_does_not_keep_the_lease(lab):
    child = int(lab.ok("run", "chat", "--", "sh", "-c", "sleep 3600 & echo $!").out)
    try:
        eventually(lambda: is_free(lab, "chat"))
    finally:
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)


def test_a_whole_class_at_once_gets_one_slice_each(node):
    bench = prepared(node("2xa100-40gb"), entry("all", SEVEN))
    jobs = [bench.start("run", "5gb", "--", *SAY_AND_STAY) for _ in range(20)]
    eventually(lambda: all(job.text(1) or job.ended() for job in jobs))
    given = [job.text(1) for job in jobs if not job.ended()]
    assert (len(given), len(set(given)), [job.code for job in jobs if job.ended()]) == (14, 14, [3] * 6)


def test_wait_takes_the_slice_once_it_is_free_or_gives_up(lab):
    job, start = hold(lab, "chat")
    assert lab.migd("run", "--wait", "0.1", "chat", "--", "true").code == 3
    waiter = lab.start("run", "--wait", "chat", "--", *SAY)
    eventually(lambda: f"PID {job.pid}" in waiter.text())
    job.stop()
    assert waiter.wait()[:2] == (0, f"{slices(lab)[start]['uuid']}\n")


def test_a_mistake_in_the_conf_is_no_obstacle_to_a_lease(lab):
    lab.write("/etc/migd.conf", "nonsense")
    lab.fault("slow", on="init", seconds=0.2)  # long enough for the settings to be read
    assert lab.ok("run", "chat", "--", *SAY).out.startswith("MIG-")


def test_a_lease_blocks_a_change_and_shows_in_the_status(lab):
    job, start = hold(lab, "20gb")
    shown = {at: each["lease"] and each["lease"]["pid"] for at, each in slices(lab).items()}
    assert shown == {0: None, 2: None, 3: None, 4: job.pid} and slices(lab)[start]["users"][0]["pid"] == job.pid
    assert f"PID {job.pid} (train) leases 3g.20gb" in lab.migd("status").out
    assert lab.migd("plan", "-c", "all-1g", "--exit-code").code == 3
    refused = lab.migd("switch", "all-1g")
    assert (refused.code, f"PID {job.pid}" in refused.err, lab.changes()) == (3, True, [])
    assert is_free(lab, "chat")  # the refused change holds nothing back

    lab.select("all-1g")
    daemon = lab.daemon()
    daemon.says(f"PID {job.pid}")
    job.stop(signal.SIGKILL)
    daemon.says("in place")


@pytest.mark.parametrize("copies", [[2], [0, 0, 1]], ids=["repeated", "skipped"])
def test_a_lease_is_named_though_the_kernels_table_shifts_while_it_is_read(lab, monkeypatch, copies):
    job, start = hold(lab, "20gb")
    uuid = slices(lab)[start]["uuid"]
    file = leases.path(lab.host, uuid).stat()
    row = f"1: FLOCK  ADVISORY  WRITE {job.pid} 00:01:{file.st_ino} 0 EOF\n"
    tables, read = itertools.cycle(row * count for count in copies), files.kernel_text
    monkeypatch.setattr(files, "kernel_text", lambda path: next(tables) if path.name == "locks" else read(path))
    assert leases.holder(lab.host, 0, uuid, "3g.20gb").pid == job.pid


@pytest.mark.parametrize("start", [4, 5, 6])
def test_the_planner_works_around_a_lease(node, start):
    bench = prepared(node(), entry("all", {f"1g.5gb@{start}": 1}))
    hold(bench, "5gb")
    assert bench.apply(entry("all", SEVEN)).code == 0
    assert bench.apply(entry("all", {"1g.5gb": 1, "4g.20gb": 1})).code == 0
    assert slices(bench)[start]["lease"]


def test_a_new_name_avoids_a_leased_slice(node):
    bench = prepared(node(), entry("all", BALANCED))
    _, start = hold(bench, "5gb")
    assert bench.apply(entry("all", BALANCED) | {"names": {"chat": "1g.5gb"}}).code == 0
    assert slices(bench)[start]["name"] is None


def test_no_lease_begins_on_a_gpu_that_is_being_changed(lab):
    gate = lab.gate_in_driver()
    change = lab.start("apply", "-c", "all-1g")
    gate.reached()
    refused = lab.migd("run", "20gb", "--", "true")
    assert (refused.code, "GPU 0 is being changed" in refused.err) == (3, True)
    waiter = lab.start("run", "--wait", "5gb", "--", *SAY)
    eventually(lambda: "waiting" in waiter.text())
    gate.open()
    assert (change.wait().code, waiter.wait().out.strip()) == (0, slices(lab)[0]["uuid"])


@pytest.mark.parametrize("meanwhile", ["named", "file replaced"])
def test_a_choice_that_is_stale_by_the_time_of_the_lock_is_dropped(lab, monkeypatch, meanwhile):
    gate, take = lab.gate(), leases._take
    monkeypatch.setattr(pick, "END_GRACE", 0)  # or a second try would rightly take the new file

    def slow_take(descriptor):
        subprocess.run(["/bin/sh", "-c", gate.script], check=True)
        return take(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(leases, "_take", slow_take)
        job = lab.start("run", "20gb", "--", *SAY)
    gate.reached()
    if meanwhile == "named":
        assert lab.apply(entry("all", BALANCED) | {"names": {"training": "3g.20gb"}}).code == 0
    else:
        leases.path(lab.host, slices(lab)[4]["uuid"]).unlink()
        lab.ok("apply", "-c", "all-balanced")
    gate.open()
    assert job.wait()[:2] == (3, "")


@pytest.mark.parametrize("where", ["hook", "driver"])
def test_after_a_crash_no_lease_begins_until_the_gpu_has_been_read(lab, where):
    if where == "driver":
        lab.kill_at(2, "apply", "-c", "all-1g")
    else:
        gate = lab.gate()
        lab.hooks(pre_apply_config=gate.script)
        change = lab.start("apply", "-c", "all-1g")
        gate.reached()
        change.stop(signal.SIGKILL)
        gate.open()
    assert not is_free(lab, "20gb")
    lab.daemon().ready()
    eventually(lambda: is_free(lab, "20gb") and is_free(lab, "chat"))


def test_a_lease_outlasts_a_spell_in_which_its_gpu_cannot_be_read(lab):
    job, start = hold(lab, "20gb")
    lab.set(0, lost=True)
    assert lab.migd("apply", "-c", "all-balanced").code == 1
    lab.set(0, lost=False)
    lab.ok("apply", "-c", "all-balanced")
    assert slices(lab)[start]["lease"]["pid"] == job.pid


def test_a_shared_lock_is_no_lease_and_stops_no_change(lab):
    with leases.path(lab.host, slices(lab)[4]["uuid"]).open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        refused = lab.migd("run", "20gb", "--", "true")
        assert (refused.code, "locked without a lease" in refused.err) == (3, True)
        lab.ok("apply", "-c", "all-1g")


def test_a_fifo_in_the_place_of_a_lease_hangs_nobody(lab):
    file = leases.path(lab.host, slices(lab)[4]["uuid"])
    file.unlink()
    os.mkfifo(file)
    lab.ok("apply", "-c", "all-1g")
    assert not file.exists()


def test_a_link_in_the_place_of_a_lease_is_not_followed(lab):
    file, target = leases.path(lab.host, slices(lab)[4]["uuid"]), lab.write("/precious", "text")
    file.unlink()
    file.symlink_to(target)
    with target.open() as opened:
        fcntl.flock(opened, fcntl.LOCK_EX)
        lab.ok("apply", "-c", "all-1g")
    assert (target.read_text(), file.is_symlink()) == ("text", False)


def test_a_rollback_to_before_a_crash_spares_a_slice_that_was_leased_since(node):
    bench = prepared(node(), entry("all", {"7g.40gb": 1}))
    bench.kill_at(6, "switch", "all-1g")
    job = bench.job(0, min(bench.placements()))
    assert bench.migd("apply", "-c", "all-7g").code == 3  # the job keeps the GPU half done
    bench.end(job)
    _, start = hold(bench, "5gb")
    bench.fault("NOT_SUPPORTED", "create-gi", skip=1)
    assert bench.migd("switch", "all-1g").code == 1
    assert bench.placements()[start] == "1g.5gb"


@pytest.mark.parametrize("gpus", sampled(['[{"index": 0}]', "[3]", '{"a": 1}', '"text"', "[" * 5000], quick=[0, 4]))
def test_a_damaged_record_of_the_gpus_is_a_warning(lab, gpus):
    lab.write("/run/migd/gpus.json", f'{{"version": 1, "gpus": {gpus}}}')
    assert "gpus.json, which is damaged" in lab.migd("run", "5gb", "--", "true").err
    lab.ok("switch", "all-1g")
    assert is_free(lab, "5gb")
