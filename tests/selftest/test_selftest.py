"""`migd selftest`, on the simulator."""

import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from migd.core import catalogue
from migd.core.errors import DriverError
from migd.gpu import grants, reader
from migd.selftest import checks, job, readings, report, run
from tests.support.harness import BALANCED_AT
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

READ_ONLY = readings.READINGS | {readings.USER_SEES_SLICES: readings.a_user_sees_the_slices}
ASSUMPTIONS = checks.CHECKS | READ_ONLY
YES = "erase GPU 0\n"
DIVIDED = {0: ("3g.20gb", [(0, 2), (1, 0)]), 4: "2g.10gb", 6: ("1g.5gb", [])}


@pytest.fixture
def start():
    def started(bench, gpu=0, typed=YES, **env):
        return bench.start("selftest", gpu, "--report", bench.host.root / "report.md", stdin=typed, env=env)

    return started


NEED_DEVICES = ["a_given_file_stays_given", "cuda_runs_confined"]  # tests/guests/test_pool.py tries these


def written(bench):
    return (bench.host.root / "report.md").read_text()


def results(bench, verdict):
    """The names of the checks that had this result."""
    found = re.findall(rf"(?m)^\| ([^|]*) \| {verdict} \|", written(bench))
    return [ASSUMPTIONS[assumption].__name__ for assumption in found]


def standing(bench, gpu=0):
    card = bench.card(gpu)
    instances = {
        (each["profile"], each["start"]): sorted((compute["enum"], compute["start"]) for compute in each["computes"])
        for each in card["instances"]
    }
    return card["mode"], card["pending"], instances


def migd_files(bench):
    folders = [bench.host.path(name) for name in ("/etc", "/run/migd", "/var/lib/migd")]
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*.*") if path.suffix != ".lock"}


def test_every_assumption_is_confirmed_and_the_node_is_left_as_it_was(node, start):
    bench = node("2xa100-40gb")
    bench.ok("switch", "all-balanced")
    bench.seed(DIVIDED, 1)
    bench.job(0, 0)
    before = standing(bench, 1), bench.card(0), migd_files(bench)
    bench.changes()
    result = start(bench, 1, "erase GPU 1\n").wait()
    assert results(bench, "not checked") == NEED_DEVICES
    assert (result.code, len(results(bench, "confirmed"))) == (0, len(checks.CHECKS) - 2), written(bench)
    assert (standing(bench, 1), bench.card(0), migd_files(bench)) == before
    assert ({gpu for _, gpu in bench.changes()}, bench.attached()) == ({1}, [])
    assert re.search(r"\| GpuInstanceDestroy \| SUCCESS \| \d+ \| [\d.]+ \| [\d.]+ \|", written(bench))
    assert "match the catalogue" in written(bench)
    assert not re.search(r"(GPU|MIG)-[0-9a-f]{8}", written(bench))


@pytest.mark.parametrize(("model", "unchecked"), sampled([("h100-80gb", 0), ("rtx-pro-6000", 1)]))
def test_other_architectures_pass_and_get_mig_turned_off_again(node, start, model, unchecked):
    bench = node(model, driver=535)
    assert (start(bench).wait().code, standing(bench)) == (0, (False, False, {})), written(bench)
    assert len(results(bench, "not checked")) == unchecked + len(NEED_DEVICES)


@pytest.mark.parametrize(
    ("traits", "contradicted"),
    sampled(
        [
            ({"quirks": ["fresh-uuids"]}, ["uuids_repeat"]),
            ({"quirks": ["low-counts"]}, ["the_counts_hold"]),
            (
                {"quirks": ["last-fit"], "answers": {"GpuInstanceCreateComputeInstanceWithPlacement": "NOT_SUPPORTED"}},
                ["the_placement_calls_work"],
            ),
            (
                {"answers": {"DeviceGetComputeRunningProcesses": "NOT_SUPPORTED"}},
                ["a_job_is_listed", "a_user_gets_a_lease"],
            ),
        ]
    ),
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_quirk_is_reported_as_a_contradiction(node, start, traits, contradicted):
    bench = node("rtx-pro-4500", **traits)
    bench.seed({6: "1g.16gb"})
    before = standing(bench)
    assert (start(bench).wait().code, results(bench, "contradicted"), standing(bench)) == (1, contradicted, before)


def test_a_call_that_does_nothing_is_a_contradiction(node, start):
    bench = node("rtx-pro-4500")
    bench.fault("ignore", on="create-ci")
    assert (start(bench).wait().code, results(bench, "contradicted")) == (1, ["every_placement_works"])


def test_the_full_test_finds_a_session_that_has_no_gpus_for_users(node, start, monkeypatch):
    def no_gpus(library, address):
        raise DriverError("there is no such GPU", "NOT_FOUND")

    monkeypatch.setattr(reader, "jobs_by_device", no_gpus)
    bench = node("rtx-pro-4500")
    assert start(bench).wait().code == 1
    assert results(bench, "contradicted") == ["a_user_gets_a_lease"]


def test_the_full_test_finds_a_release_that_locks_root_out(node, start, monkeypatch):
    def remove_too_early(host, job):
        for name in job.grants:
            host.path(name).unlink()

    monkeypatch.setattr(grants, "take_back", remove_too_early)
    bench = node("rtx-pro-4500")
    assert start(bench).wait().code == 1
    assert results(bench, "contradicted") == ["a_pool_job_is_released"]


def test_read_only_finds_that_a_user_sees_nothing(node, monkeypatch):
    monkeypatch.setattr(reader, "jobs_by_device", lambda library, address: {})
    bench = node()
    bench.seed(BALANCED_AT)
    assert read_only(bench).code == 1
    assert results(bench, "contradicted") == ["a_user_sees_the_slices"]


def test_differences_from_the_catalogue_are_listed(node, start):
    bench = node("rtx-pro-4500")
    bench.set(0, pci_id=0x2BB310DE)
    assert start(bench).wait().code == 0
    assert "| 1g.16gb | name | 1g.16gb | 1g.24gb |" in written(bench)


@pytest.mark.parametrize("typed", ["", "yes\n", "erase GPU 1\n"])
def test_nothing_changes_without_the_typed_confirmation(node, start, typed):
    bench = node("2xa30")
    assert (start(bench, typed=typed).wait().code, bench.changes()) == (2, [])


@pytest.mark.parametrize("user", ["job", "monitor"])
def test_a_busy_gpu_is_refused(node, start, user):
    bench = node("h200")
    helper = getattr(bench, user)(0)
    result = start(bench).wait()
    assert (result.code, bench.changes(), f"PID {helper.pid}" in result.said) == (3, [], True)


@pytest.mark.parametrize(
    ("gpu", "said"),
    [(0, "has no MIG"), (1, "pending"), (2, "no GPU 2"), (-1, "must be indexes"), ("0-1", "one GPU at a time")],
)
def test_a_gpu_that_cannot_be_tested_is_refused(node, start, gpu, said):
    bench = node("t4,a30")
    bench.set(1, pending=True)
    result = start(bench, gpu, f"erase GPU {gpu}\n").wait()
    assert result.code and said in result.said and bench.changes() == []


def test_a_report_that_cannot_be_written_stops_the_run_before_it_begins(node, start):
    bench = node("a30")
    (bench.host.root / "report.md").mkdir()
    assert (start(bench).wait().code, bench.changes()) == (1, [])


def midway(bench, start):
    """A run that is held in the making of an instance, some way into its checks, and the gate that holds it."""
    bench.seed(BALANCED_AT)
    gate = bench.gate_in_driver("create-gi", skip=3)
    running = start(bench)
    gate.reached()
    return running, gate


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_an_interrupted_run_restores_the_gpu_and_still_reports(node, start, number):
    bench = node()
    running, gate = midway(bench, start)
    os.kill(running.pid, number)
    gate.open()
    assert (running.wait().code, bench.placements()) == (1, BALANCED_AT)
    assert f"stopped by {number.name}" in written(bench) and "| Restored | yes |" in written(bench)


def test_no_other_run_of_migd_gets_in_between(node, start):
    bench = node()
    running, gate = midway(bench, start)
    running_too = bench.start("apply", "-c", "all-7g.40gb")
    eventually(lambda: "waiting for another run" in running_too.text())
    os.kill(running.pid, signal.SIGTERM)
    gate.open()
    assert (running_too.wait().code, bench.placements()) == (0, {0: "7g.40gb"})


def test_a_job_that_turns_up_midway_ends_the_run_and_is_not_named_in_the_report(node, start):
    bench = node()
    running, gate = midway(bench, start)
    intruder = bench.job()
    gate.open()
    result = running.wait()
    assert (result.code, intruder.poll(), bench.placements()) == (1, None, BALANCED_AT)
    assert f"PID {intruder.pid}" in result.said and "PID" not in written(bench)


def test_a_killed_run_leaves_a_checkpoint_that_restores_the_gpu(node, start):
    bench = node()
    running, _ = midway(bench, start)
    running.stop(signal.SIGKILL)
    refused = start(bench).wait()
    assert refused.code == 1 and "migd restore -f" in refused.said
    bench.ok("restore", "-f", bench.host.path(run.CHECKPOINT))
    assert bench.placements() == BALANCED_AT


def test_nothing_is_tried_beside_a_hung_call(node, start):
    bench = node("rtx-pro-4500")
    bench.fault("hang", on="create-ci")
    result = start(bench, MIGD_DRIVER_TIMEOUT="2").wait()
    assert (result.code, bench.changes()[-1], "migd restore -f" in result.said) == (1, ["create-gi", 0], True)
    assert "| Restored | no" in written(bench) and bench.host.path(run.CHECKPOINT).exists()


@pytest.mark.parametrize("mode", [False, True], ids=["off", "on"])
def test_a_mode_that_needs_a_reboot_is_not_left_pending(node, start, mode):
    bench = node("a30", passthrough=True)
    bench.set(0, mode=mode, pending=mode)
    assert start(bench).wait().code == (0 if mode else 1)
    assert "the_mode_switches" in results(bench, "not checked") and results(bench, "contradicted") == []
    assert (standing(bench), bool(results(bench, "confirmed"))) == ((mode, mode, {}), mode)


def test_the_report_drops_uuids_and_the_host_name_from_what_other_programs_said(node, monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "gpu17.example.org")
    said = f"{node().card()['uuid']} on gpu17.example.org (gpu17) failed"
    finding = report.Observation("Resets work", report.Answer.CONTRADICTED, said)
    text = report.render(report.HardwareReport(report.Gpu(0, ""), "580", True, [], [finding], None, said, said))
    assert text.count("GPU-(UUID) on (host) ((host)) failed") == 3


@pytest.mark.parametrize(("status", "answer"), [(0, "ready"), (100, "CUDA answered with error 100")])
def test_the_job_is_ready_only_once_it_has_a_context(monkeypatch, status, answer):
    class Cuda:
        cuInit = cuDeviceGet = staticmethod(lambda *_: 0)
        cuDevicePrimaryCtxRetain = staticmethod(lambda *_: status)

    monkeypatch.setattr(job.ctypes, "CDLL", lambda name: Cuda)
    assert job.open_context() == answer


def test_it_runs_as_packaged_and_imports_nothing_from_the_current_folder(tmp_path):
    """The package keeps migd in a folder of its own, which is on the path of no other Python process."""
    shutil.copytree(Path(run.__file__).parents[1], tmp_path / "private/migd")
    for planted in ("migd.py", "ctypes.py"):
        (tmp_path / planted).write_text("raise SystemExit(9)")
    launcher = f"import sys; sys.path.insert(0, '{tmp_path}/private'); from migd.cli.main import run; run()"
    command = [sys.executable, "-I", "-c", launcher, "selftest", "0", "--simulate", "rtx-pro-4500"]
    environment = {**os.environ, "XDG_STATE_HOME": tmp_path, "PYTHONPATH": tmp_path}
    subprocess.run(command, input=YES, text=True, env=environment, cwd=tmp_path, check=True)
    text = (tmp_path / run.REPORT).read_text()
    assert "simulated" in text
    assert "its compute instance | confirmed |" in text


def read_only(bench, *gpus):
    return bench.migd("selftest", "--read-only", *gpus, "--report", bench.host.root / "report.md")


def test_read_only_runs_beside_a_job_on_any_gpu_and_changes_nothing(node):
    bench = node("a100-40gb,t4,h200")
    bench.seed(BALANCED_AT, 0)
    running = bench.job(0, 4)
    before = migd_files(bench)
    result = read_only(bench)
    assert result.code == 0, written(bench)
    assert set(results(bench, "confirmed")) == {reading.__name__ for reading in READ_ONLY.values()}
    assert (bench.changes(), bench.attached(), running.poll(), migd_files(bench)) == ([], [], None, before)
    assert re.findall("(?m)^## GPU (.*)", written(bench)) == ["0", "1", "2"]
    assert "on the simulator" in result.said
    assert not re.search(r"(GPU|MIG)-[0-9a-f]{8}", written(bench))
    assert read_only(bench, "1").code == 0
    assert re.findall("(?m)^## GPU (.*)", written(bench)) == ["1"]


def test_read_only_reports_a_lost_gpu_beside_the_others(node):
    bench = node("2xa30")
    bench.set(1, lost=True)
    assert read_only(bench).code == 1
    assert results(bench, "contradicted") == ["the_gpu_can_be_read"]


def test_read_only_reports_a_driver_that_refuses(node):
    bench = node("h200", answers={"DeviceGetMigMode": "NO_PERMISSION"})
    assert read_only(bench).code == 1
    assert "| DeviceGetMigMode | NO_PERMISSION |" in written(bench)


def test_a_gb300_is_compared_with_the_model_that_has_its_memory(node):
    bench = node("gb300-252gb")
    bench.set(0, pci_id=catalogue.models()["gb300"].pci_ids[0], mode=True, pending=True)
    assert read_only(bench).code == 0
    assert "match the catalogue" in written(bench)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root is in danger from another user's link")
def test_the_report_does_not_follow_another_users_link_in_the_current_folder(node, tmp_path, monkeypatch):
    precious, home = tmp_path / "precious", tmp_path / "home"
    precious.write_text("kept")
    home.mkdir()
    (home / run.READ_ONLY_REPORT).symlink_to(precious)
    os.chown(home, 1000, 1000)
    monkeypatch.chdir(home)
    node().ok("selftest", "--read-only")
    assert precious.read_text() == "kept"
    assert (home / run.READ_ONLY_REPORT).read_text().startswith("# migd hardware report")


def test_the_full_test_needs_a_gpu_to_be_named(node):
    result = node().migd("selftest")
    assert result.code == 2
    assert "--read-only" in result.said


def test_the_manual_lists_every_assumption_and_every_derived_model():
    page = (Path(__file__).parents[2] / "docs/inside/drivers.md").read_text()
    derived = [key for key, model in catalogue.models().items() if model.derived]
    assert [words for words in (*ASSUMPTIONS, *derived, run.CHECKPOINT) if words not in page] == []
