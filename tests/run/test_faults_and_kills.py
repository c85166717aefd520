"""Faults, kills and bad disks: a GPU ends in its old layout or its new one."""

import fcntl
import json
import os
import signal

import pytest

from migd.gpu import worker
from migd.system import locks, process
from migd.system.host import Host
from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, THIRDS, config, entry
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

DIVIDED = {0: ("3g.20gb", [(0, 0), (0, 2)]), 4: ("2g.10gb", []), 6: "1g.5gb+me"}
TRANSITIONS = {
    "reshape": (BALANCED_AT, THIRDS, {}),
    "turn-on": (None, {"3g.20gb": 2}, {}),
    "turn-on-with-reset": (None, {"3g.20gb": 2}, {"manual_reset": True, "driver": 535}),
    "turn-off-with-reset": ({0: "4g.20gb", 4: "2g.10gb"}, None, {"manual_reset": True}),
    "divide": (DIVIDED, {"2c.3g.20gb": 1, "1c.3g.20gb": 1, "3g.20gb": 1}, {}),
}


def exact(bench, gpu=0):
    card = bench.card(gpu)
    places = {
        (i["profile"], i["start"], *sorted((c["enum"], c["start"]) for c in i["computes"])) for i in card["instances"]
    }
    return card["mode"], card["pending"], places


def at_every_step(node, name):
    """A fresh node, its state and a step, for each step that the transition takes."""
    before, wanted, traits = TRANSITIONS[name]

    def fresh():
        bench = node(**traits)
        if before:
            bench.seed(before)
        bench.labels(wanted=[entry("all", wanted)])
        return bench

    rehearsal = fresh()
    rehearsal.ok("apply", "-c", "wanted")
    steps = len(rehearsal.changes())
    assert steps >= 5
    for step in range(steps):
        bench = fresh()
        yield bench, exact(bench), step


def journal(bench):
    return bench.host.path("/var/lib/migd/journal.json")


@pytest.mark.parametrize(
    ("error", "times"),
    sampled([("IN_USE", 2), ("UNKNOWN", 1), ("NOT_READY", 2), ("INSUFFICIENT_RESOURCES", 1)], quick=[0, 1]),
)
@pytest.mark.parametrize("name", sampled(TRANSITIONS))
def test_a_passing_fault_at_any_step_is_overcome(node, name, error, times):
    for bench, _, step in at_every_step(node, name):
        bench.fault(error, skip=step, times=times)
        result = bench.migd("apply", "-c", "wanted")
        if not (error == "INSUFFICIENT_RESOURCES" and "nvmlDeviceSetMigMode" in result.err):
            assert (result.code, bench.layout()) == (0, [TRANSITIONS[name][1]]), (step, result.err)


@pytest.mark.parametrize(
    ("error", "times"), sampled([("NO_PERMISSION", 1), ("UNKNOWN", 2), ("IN_USE", 7), ("crash", 1)], quick=[0, 3])
)
@pytest.mark.parametrize("name", sampled(TRANSITIONS))
def test_a_lasting_fault_at_any_step_ends_in_the_old_or_the_new_layout(node, name, error, times):
    for bench, old, step in at_every_step(node, name):
        on_reset = "reset" in name and step == (1 if name.startswith("turn-on") else 5)
        if on_reset and error == "crash":
            continue  # nvidia-smi is another program
        bench.fault(error, skip=step, times=3 if on_reset else times)
        result = bench.migd("apply", "-c", "wanted")
        if result.code:
            assert (result.code, exact(bench), "GPU 0 (0000:07:00.0)" in result.err) == (1, old, True), (
                step,
                result.err,
            )
        else:
            # In a divided instance, "in use" may be a clash of placements, which earns a second plan.
            assert error == "crash" or (error, name) == ("IN_USE", "divide")
            assert bench.layout() == [TRANSITIONS[name][1]]
        assert not journal(bench).exists()


@pytest.mark.parametrize("name", sampled(TRANSITIONS))
def test_a_kill_at_any_step_is_finished_by_the_next_run(node, name):
    for bench, _, step in at_every_step(node, name):
        bench.kill_at(step, "apply", "-c", "wanted")
        assert journal(bench).exists()
        bench.ok("apply", "-c", "wanted")
        assert (bench.layout(), journal(bench).exists()) == ([TRANSITIONS[name][1]], False)


@pytest.mark.parametrize("name", sampled(TRANSITIONS))
def test_a_kill_at_any_step_is_undone_by_a_run_that_wants_something_else(node, name):
    for bench, old, step in at_every_step(node, name):
        bench.kill_at(step, "apply", "-c", "wanted")
        assert bench.apply(entry("all", {"7g": 2})).code == 2
        assert (exact(bench), journal(bench).exists()) == (old, False)


def test_after_a_kill_a_failure_rolls_back_to_before_the_kill(node):
    bench = node()
    bench.seed(BALANCED_AT)
    bench.kill_at(5, "apply", "-c", "all-2g")
    bench.fault("NO_PERMISSION", on="create-ci")
    assert (bench.migd("apply", "-c", "all-2g").code, bench.placements()) == (1, BALANCED_AT)


def test_after_a_kill_a_mode_only_run_puts_the_instances_back(node):
    bench = node()
    bench.seed(BALANCED_AT)
    bench.kill_at(5, "apply", "-c", "all-2g")
    bench.ok("apply", "-m", "-c", "all-2g")
    assert bench.placements() == BALANCED_AT


def test_a_half_done_gpu_that_has_a_job_is_put_back_later_and_blocks_no_other(node):
    bench = node("2xa100-40gb")
    bench.seed({0: "7g.40gb"})
    bench.kill_at(4, "apply", "-c", "all-2g")
    job = bench.job(0, 0)
    result = bench.apply(entry([1], SEVEN))
    assert (result.code, f"PID {job.pid}" in result.err, "half done" in bench.migd("status").said) == (0, True, True)
    bench.end(job)
    bench.apply(entry([1], SEVEN))
    assert bench.layout() == [{"7g.40gb": 1}, SEVEN]


def test_one_gpu_failing_leaves_the_others_their_new_layout(node):
    bench = node("3xa100-40gb")
    bench.seed(BALANCED_AT)
    bench.fault("UNKNOWN", on="create-ci", times=2, gpu=1)
    result = bench.apply(entry("all", SEVEN))
    assert (result.code, bench.layout(), "GPU 1 (0000:0a:00.0)" in result.err) == (1, [SEVEN, BALANCED, SEVEN], True)


def test_a_failed_rollback_is_reported_beside_the_first_error(node):
    bench = node()
    bench.seed(BALANCED_AT)
    bench.fault("UNKNOWN", on="create-gi", times=4)
    result = bench.apply(entry("all", SEVEN))
    assert "cannot create 1g.5gb" in result.err and "the rollback failed too: cannot create 2g.10gb" in result.err
    assert journal(bench).exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_between_gpus(node, number):
    bench = node("3xa100-40gb")
    bench.seed(BALANCED_AT)
    bench.hooks(apply_exit="echo $MIGD_RUN_SUCCEEDED >ended")
    gate = bench.gate_in_driver(skip=1)
    run = bench.start("apply", "-c", "all-1g")
    gate.reached()
    os.killpg(run.pid, number)
    gate.open()
    assert run.wait().code == 1
    assert bench.layout() == [SEVEN, BALANCED, BALANCED]
    assert bench.host.path("/ended").read_text() == "false\n"


def test_a_hung_call_ends_the_run_and_nothing_is_tried_beside_it(node):
    bench = node("2xa100-40gb")
    bench.seed(BALANCED_AT)
    bench.fault("hang", skip=1)
    result = bench.apply(entry("all", SEVEN), env={"MIGD_DRIVER_TIMEOUT": "2"})
    assert (result.code, len(bench.changes())) == (1, 1)
    assert "GPU 0 (0000:07:00.0): the driver did not answer nvmlGpuInstanceDestroy within 2 s" in result.err
    assert (bench.apply(entry("all", SEVEN)).code, bench.layout()) == (0, [SEVEN] * 2)


def test_ctrl_c_does_not_wait_out_a_hung_call(node, monkeypatch):
    monkeypatch.setattr(worker, "STOP_GRACE", 0.2)
    bench = node()
    bench.fault("hang", on="init")
    run = bench.start("apply", "-c", "all-1g", env={"MIGD_DRIVER_TIMEOUT": "3000"})
    eventually(bench.struck)
    assert run.stop(signal.SIGINT).code == 1


def test_a_second_run_waits_its_turn_within_a_deadline(node):
    bench = node()
    bench.fault("hang")
    first = bench.start("apply", "-c", "all-1g")
    eventually(bench.struck)
    assert bench.migd("status", "--json").json["state"] == "applying"
    assert "still holds" in bench.migd("apply", "-c", "all-2g", env={"MIGD_LOCK_TIMEOUT": "0.6"}).err
    second = bench.start("apply", "-c", "all-2g")
    eventually(lambda: "waiting for another run" in second.text())
    first.stop(signal.SIGKILL)
    assert (second.wait().code, bench.layout()) == (0, [THIRDS])


@pytest.mark.parametrize(
    "content", ["", "{", "[]", '{"version": 1, "devices": [{"UUID": 3}], "start": [1], "state": 2}']
)
def test_damaged_state_costs_a_warning_and_nothing_else(node, content):
    bench = node()
    for name in ("var/lib/migd/last-good", "var/lib/migd/journal", "run/migd/applied", "run/migd/status"):
        bench.write(f"/{name}.json", content)
    assert "which is damaged" in bench.ok("switch", "all-1g").err
    assert (bench.layout(), "damaged" in bench.ok("status").err) == ([SEVEN], False)


def test_newer_state_is_left_as_it_is(node):
    bench = node()
    files = [bench.write(f"/var/lib/migd/{name}.json", '{"version": 2}') for name in ("last-good", "journal")]
    assert "from a newer migd" in bench.ok("switch", "all-1g").err
    assert (bench.layout(), [each.read_text() for each in files]) == ([SEVEN], ['{"version": 2}'] * 2)


def test_a_state_folder_that_cannot_be_written_costs_no_layout(node):
    bench = node()
    bench.write("/var/lib/migd", "not a folder")
    assert "cannot write" in bench.ok("switch", "all-1g").err
    assert bench.layout() == [SEVEN]


def test_format_1_of_the_stored_layout_is_read(node):
    bench = node()
    compute = {"ProfileID": 1, "EngProfileID": 0, "Start": 0, "UUID": "MIG-old"}
    instance = {"ProfileID": 1, "Placement": {"Start": 2, "Size": 2}, "ComputeInstances": [compute]}
    device = {"UUID": bench.card()["uuid"], "MigMode": 1, "GpuInstances": [instance]}
    stored = {"version": 1, "label": "one", "selected": True, "devices": [device]}
    bench.write("/var/lib/migd/last-good.json", json.dumps(stored))
    bench.write("/etc/migd/config.yaml", config(one=[entry("all", {"2g": 1})]))
    assert "the UUID of 2g.10gb at slice 2 changed from MIG-old to MIG-" in bench.ok("switch", "one").err
    assert bench.placements() == {2: "2g.10gb"}


@pytest.mark.parametrize(("times", "code", "layout"), [(1, 0, SEVEN), (3, 1, None)])
def test_a_mode_is_read_back(node, times, code, layout):
    bench = node()
    bench.fault("ignore", on="set-mode", times=times)
    result = bench.migd("apply", "-c", "all-1g")
    assert (result.code, bench.layout(), "does not store it" in result.err) == (code, [layout], bool(code))


def test_a_layout_is_read_back(node):
    bench = node()
    bench.seed(BALANCED_AT)
    bench.fault("ignore", on="destroy-gi", times=100)
    result = bench.apply(entry("all", {}))
    assert (result.code, bench.layout(), "does not read back" in result.err) == (1, [BALANCED], True)


@pytest.mark.parametrize(("error", "times", "second"), [("NO_PERMISSION", 1, BALANCED), ("UNKNOWN", 2, SEVEN)])
def test_only_an_error_that_would_strike_the_next_gpu_too_ends_the_run(node, error, times, second):
    bench = node("2xa100-40gb")
    bench.seed(BALANCED_AT)
    bench.fault(error, on="create-gi", times=times)
    assert (bench.migd("apply", "-c", "all-1g").code, bench.layout()) == (1, [BALANCED, second])


@pytest.mark.parametrize("busy", [1, 2])
def test_a_job_that_turns_up_midway_stops_the_change_from_spreading(node, busy):
    bench = node("3xa100-40gb")
    bench.seed(BALANCED_AT)
    gate = bench.gate_in_driver()
    run = bench.start("apply", "-c", "all-1g", "--json")
    gate.reached()
    job = bench.job(busy, 4)
    gate.open()
    result = run.wait()
    assert (result.code, bench.layout(), result.json["changed_gpus"]) == (3, [SEVEN, BALANCED, BALANCED], [0])
    assert {gpu for _, gpu in bench.changes()} == {0}
    assert all(words in result.err for words in (f"PID {job.pid}", "changed GPU 0", "not begun: GPU"))
    assert "nothing was changed" not in result.err


def test_a_job_that_turns_up_on_the_gpu_in_hand_has_it_put_back_and_no_other_begun(node):
    bench = node("2xa100-40gb")
    bench.seed(BALANCED_AT)
    gate = bench.gate_in_driver()
    run = bench.start("apply", "-c", "all-7g")
    gate.reached()
    job = bench.job(0, 4)
    gate.open()
    result = run.wait()
    assert (result.code, bench.placements(0), bench.placements(1)) == (3, BALANCED_AT, BALANCED_AT)
    assert f"PID {job.pid}" in result.err and "put back: GPU 0; not begun: GPU 1" in result.err


def test_sigterm_during_a_slow_call_still_finishes_the_gpu(node, monkeypatch):
    monkeypatch.setattr(worker, "STOP_GRACE", 0)
    bench = node("2xa100-40gb")
    bench.seed(BALANCED_AT)
    gate = bench.gate_in_driver(skip=1)
    bench.fault("slow", on="create-gi", seconds=0.3)
    run = bench.start("apply", "-c", "all-1g")
    gate.reached()
    os.kill(run.pid, signal.SIGTERM)
    gate.open()
    assert (run.wait().code, bench.layout()) == (1, [SEVEN, BALANCED])


@pytest.mark.parametrize(
    ("command", "call", "kept_out"),
    [(("apply", "-c", "all-1g"), "change", fcntl.LOCK_SH), (("export",), "init", fcntl.LOCK_EX)],
    ids=["a-change", "a-reader"],
)
def test_changes_and_migds_own_readers_keep_each_other_off_the_gpus(node, command, call, kept_out):
    bench = node()
    gate = bench.gate_in_driver(call)
    run = bench.start(*command)
    gate.reached()
    with open(bench.host.path("/run/migd/gpus.lock")) as lock, pytest.raises(BlockingIOError):
        fcntl.flock(lock, kept_out | fcntl.LOCK_NB)
    gate.open()
    assert run.wait().code == 0


def test_a_job_that_the_driver_ties_to_no_instance_blocks_every_change_on_its_gpu(node):
    bench = node()
    bench.ok("switch", "all-1g")
    bench.changes()
    bench.job(0)
    assert bench.migd("switch", "all-2g").code == 3
    assert bench.changes() == []


def test_a_holder_that_comes_after_the_mode_is_set_is_seen_before_the_reset(node):
    """It is one that the driver would not refuse the reset for."""
    bench = node(manual_reset=True)
    gate = bench.gate_in_driver("set-mode")
    run = bench.start("switch", "all-1g")
    gate.reached()
    late = bench.holder("/dev/nvidia0")
    gate.open()
    result = run.wait()
    assert result.code == 3
    assert f"PID {late.pid}" in result.said
    assert ["reset", 0] not in bench.changes()


def test_a_tool_that_hangs_in_the_driver_keeps_the_lock(node):
    """A child in another session stands for one that cannot be killed."""
    bench = node()
    note = bench.host.root / "stuck"
    with locks.run_lock(bench.host, 1), pytest.raises(TimeoutError):
        Host().run(["sh", "-c", f"setsid sh -c 'echo $$ >{note}; exec sleep 600' & sleep 600"], 1)
    stuck = int(eventually(lambda: note.exists() and note.read_text()))
    try:
        with locks.run_lock_if_free(bench.host) as is_free:
            assert not is_free
    finally:
        os.kill(stuck, signal.SIGKILL)
    eventually(lambda: not process.identity(stuck))
    with locks.run_lock_if_free(bench.host) as is_free:
        assert is_free


def test_the_journal_and_the_conf_are_on_the_disk_before_migd_goes_on(node, monkeypatch):
    bench = node()
    synced = bench.host.root / "synced"

    def note(descriptor):
        name = os.path.relpath(os.readlink(f"/proc/self/fd/{descriptor}"), bench.host.root)
        with synced.open("a") as file:
            print(len(bench.sim.read()["changes"]), name, file=file)

    monkeypatch.setattr(os, "fsync", note)
    bench.ok("switch", "all-1g")
    lines = bench.lines("/synced")
    for start, folder in [("0 var/lib/migd/.journal.json.", "var/lib/migd"), ("15 etc/.migd.conf.", "etc")]:
        file = next(number for number, line in enumerate(lines) if line.startswith(start))
        assert lines[file + 1].split()[1] == folder


@pytest.mark.parametrize("refusal", ["RESET_REQUIRED", "ignore"])
def test_a_pending_mode_that_cannot_be_withdrawn_needs_a_reboot(node, refusal):
    bench = node()
    bench.seed(BALANCED_AT)
    bench.set(0, pending=False)
    bench.fault(refusal, "set-mode", times=100)
    result = bench.migd("switch", "all-1g")
    assert result.code == 4
    assert "half done" not in result.said
    assert bench.layout() == [SEVEN]
    assert not bench.has("/var/lib/migd/journal.json")
