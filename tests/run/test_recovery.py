"""Two faults at once: what a failed or killed run owes is paid, and a boot brings back what was good."""

import errno
import os
import signal

import pytest

from migd.system import files
from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, THIRDS, entry
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

JOURNAL = "/var/lib/migd/journal.json"
MINE, ODD = {"3g.20gb": 1, "1g.5gb": 2}, {0: "3g.20gb", 4: "1g.5gb", 6: "1g.5gb"}


@pytest.fixture
def bench(node):
    made = node("2xa100-40gb")
    made.seed(BALANCED_AT)
    return made


@pytest.mark.parametrize("conf", ["MIGD_SELECTED_CONFIG=all-balanced", "# nothing", "MIGD_SELECTED_CONFIG=typo"])
def test_the_daemon_takes_up_the_journal_of_an_apply_that_timed_out(bench, conf):
    bench.write("/etc/migd.conf", conf)
    bench.daemon().ready()
    bench.fault("hang", skip=2)
    assert "did not answer" in bench.migd("apply", "-c", "all-7g", env={"MIGD_DRIVER_TIMEOUT": "1"}).err
    eventually(lambda: not bench.has(JOURNAL))
    assert bench.placements(0) == BALANCED_AT


@pytest.mark.parametrize(
    "answers",
    [
        {"InitWithFlags": "UNKNOWN"},
        {"DeviceGetHandleByIndex": "GPU_IS_LOST"},
        {"DeviceGetUUID": "UNKNOWN"},
        {"DeviceGetMigMode": "UNKNOWN"},
        {"DeviceGetMigMode": "NOT_SUPPORTED"},
        {"DeviceGetGpuInstanceProfileInfo": "NOT_SUPPORTED", "DeviceGetGpuInstanceProfileInfoV": "NOT_SUPPORTED"},
    ],
    ids=lambda answers: "-".join(next(iter(answers.items()))),
)
def test_one_failed_reading_does_not_make_recovery_forget_a_gpu(bench, answers):
    bench.kill_at(3, "apply", "-c", "all-7g")
    bench.set(answers=answers)
    bench.apply(entry([1], BALANCED))
    bench.set(answers={})
    assert (bench.apply(entry([1], BALANCED)).code, bench.placements(0)) == (0, BALANCED_AT)


def test_a_lost_gpu_that_cannot_even_be_named_is_not_taken_to_have_left(bench):
    bench.kill_at(3, "apply", "-c", "all-7g")
    bench.set(0, lost=True)
    bench.host.path(f"/proc/driver/nvidia/gpus/{bench.card(0)['address']}/information").unlink()
    bench.apply(entry([1], BALANCED))
    bench.set(0, lost=False)
    assert (bench.apply(entry([1], BALANCED)).code, bench.placements(0)) == (0, BALANCED_AT)


def test_a_gpu_lost_midway_fails_no_switch_of_the_others_and_is_put_back_if_it_returns(bench):
    bench.labels(healthy=[entry([1], SEVEN)])
    bench.hooks(drain="touch drained", undrain="rm drained")
    gate = bench.gate_in_driver(skip=3)
    run = bench.start("switch", "all-7g")
    gate.reached()
    bench.set(0, lost=True)
    gate.open()
    assert (run.wait().code, bench.has("/drained")) == (1, True)
    bench.ok("switch", "healthy")
    assert (bench.layout()[1], bench.status()["ready"], bench.has("/drained")) == (SEVEN, True, False)
    assert [kind for kind, _ in bench.conditions()] == ["gpu-lost", "gpu-not-put-back"]
    bench.set(0, lost=False)
    bench.ok("apply")
    assert bench.placements(0) == BALANCED_AT


@pytest.mark.parametrize("by", ["the daemon", "an impossible apply"])
def test_a_recovery_that_runs_the_opening_hooks_runs_the_closing_ones(bench, by):
    bench.kill_at(3, "apply", "-c", "all-7g")
    points = ["apply-start", "pre-apply-config", "post-apply", "apply-exit"]
    bench.hooks(**dict.fromkeys(points, "echo $MIGD_RUN_HOOK >>log"))
    bench.daemon().ready() if by == "the daemon" else bench.apply(entry("all", {"7g": 2}))
    assert (bench.lines("/log"), bench.placements(0)) == (points, BALANCED_AT)


@pytest.mark.parametrize("trouble", ["fails", "waits for the reboot"])
def test_a_healthy_gpu_keeps_its_placements_and_ignores_a_typo_while_another(node, trouble):
    bench = node("2xa100-40gb", passthrough=trouble != "fails")
    bench.labels(mine=[entry("all", MINE)])
    bench.seed({4: "1g.5gb", 6: "1g.5gb", 0: "2g.10gb"}, 0)
    if trouble == "fails":
        bench.fault("UNKNOWN", on="create-gi", times=10**6, gpu=1)
    bench.select("mine")
    bench.daemon().ready()
    assert (bench.placements(0), bench.placements(1)) == (ODD, {})

    daemon = bench.boot()
    assert bench.placements(0) == ODD
    bench.select("mien")
    daemon.says("did you mean")
    assert (bench.status()["state"], bench.placements(0)) == ("failed", ODD)


def test_a_typo_changes_nothing_while_the_selection_waits_for_a_reboot(node):
    bench = node("2xa100-40gb", passthrough=True)
    bench.labels(first=[entry([0], THIRDS)], both=[entry("all", SEVEN)])
    bench.seed({}, 0)
    bench.ok("switch", "first")
    bench.select("both")
    bench.sim.reboot()
    daemon = bench.daemon().ready()
    daemon.says("reboot needed")
    bench.changes()
    bench.select("bothh")
    daemon.says("did you mean")
    assert (bench.status()["state"], bench.changes(), bench.layout()[0]) == ("failed", [], SEVEN)


def test_a_disk_that_turns_read_only_midway_does_not_have_a_finished_apply_undone(bench, monkeypatch):
    def refusing(real):
        def call(path, *args, **how):
            if "/var/lib/migd/" in str(path) and bench.has("/read-only"):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return real(path, *args, **how)

        return call

    monkeypatch.setattr(files, "write", refusing(files.write))
    monkeypatch.setattr(files, "remove", refusing(files.remove))
    gate = bench.gate_in_driver(gpu=1)
    run = bench.start("apply", "-c", "all-1g")
    gate.reached()
    bench.write("/read-only", "")
    gate.open()
    assert (run.wait().code, bench.has(JOURNAL)) == (0, True)
    bench.daemon().ready()
    assert bench.layout() == [SEVEN] * 2


@pytest.mark.parametrize(("command", "then"), [(("apply", "-c", "all-1g"), BALANCED), (("switch", "all-1g"), SEVEN)])
def test_a_driver_that_is_loaded_again_during_the_last_hooks_is_set_up_again(bench, command, then):
    gate = bench.gate()
    bench.select("all-balanced")
    bench.hooks(apply_exit=f"! $MIGD_RUN_CHANGED || {{ {gate.script}; }}")
    bench.daemon().ready()
    run = bench.start(*command)
    gate.reached()
    bench.sim.load_driver()
    gate.open()
    assert "the driver was unloaded during this run" in run.wait().err
    eventually(lambda: bench.layout() == [then] * 2 and bench.status()["state"] == "in-place")


@pytest.mark.parametrize("mishap", ["fails", "is killed"])
def test_the_daemon_ends_a_drain_when_a_commands_undrain(bench, mishap):
    gate = bench.gate()
    bench.select("all-balanced")
    bench.hooks(drain="touch drained", undrain=f"if mkdir once; then {gate.script}; false; else rm drained; fi")
    bench.daemon().ready()
    bench.job(0, 4)
    run = bench.start("apply", "-c", "all-1g")
    gate.reached()
    gate.open() if mishap == "fails" else run.stop(signal.SIGKILL)
    eventually(lambda: not bench.has("/drained"), 10)


@pytest.fixture
def guest(node):
    """A virtual machine, early in its boot, where only a reboot changes the mode."""
    made = node(passthrough=True)
    made.select("all-1g", "MIGD_ALLOW_REBOOT=yes")
    made.booting()
    return made


def test_a_reboot_is_asked_for_once(guest):
    daemon = guest.daemon()
    assert (eventually(guest.unit_log), "READY=1" in daemon.heard) == (["reboot"], False)
    guest.set(0, pending=False)  # the reboot does not help
    assert ("a reboot has been tried" in guest.boot().text(), guest.unit_log()) == (True, [])


def test_the_reboots_end_though_another_mode_is_wanted_at_each_boot(node):
    guest = node("4xa100-40gb", passthrough=True)
    guest.labels(**{f"only-{gpu}": [entry([gpu], SEVEN)] for gpu in range(4)})
    guest.booting()
    for gpu in range(3):
        guest.select(f"only-{gpu}", "MIGD_ALLOW_REBOOT=yes")
        daemon = guest.daemon()
        assert eventually(guest.unit_log) == ["reboot"]
        daemon.stop()
        guest.set(gpu, pending=False)  # the reboot does not help
    guest.select("only-3", "MIGD_ALLOW_REBOOT=yes")
    daemon = guest.daemon()
    eventually(lambda: "rebooting" in daemon.text())
    assert ("a reboot has been tried" in daemon.text(), guest.unit_log()) == (True, [])


def test_there_is_no_reboot_while_a_job_runs_on_a_gpu_that_is_not_selected(node):
    guest = node("2xa100-40gb", passthrough=True)
    guest.labels(first=[entry([0], SEVEN)])
    guest.select("first", "MIGD_ALLOW_REBOOT=yes")
    guest.booting()
    guest.job(1)
    daemon = guest.daemon()
    eventually(lambda: "rebooting" in daemon.text())
    assert ("not rebooting" in daemon.text(), guest.unit_log()) == (True, [])


@pytest.mark.parametrize(
    "mounts",
    [
        ["/ rw - ext4 /dev/sda1 rw", "/var/lib/migd rw - tmpfs tmpfs rw"],
        ["/ rw - ext4 /dev/sda1 rw", "/var rw - ext4 /dev/zram0 rw"],
        ["/ rw - overlay overlay rw,upperdir=/run/up", "/run rw - tmpfs tmpfs rw"],
        ["/ rw - overlay overlay rw,upperdir=/cow/upper"],  # the initramfs mounted it, and it is out of sight since
        ["/ rw - rootfs rootfs rw"],
    ],
    ids=["tmpfs", "zram", "overlay", "live-image", "initramfs"],
)
def test_there_is_no_reboot_if_the_guard_would_not_outlast_it(guest, mounts):
    guest.write("/proc/self/mountinfo", "".join(f"{n} 0 0:1 / {each}\n" for n, each in enumerate(mounts)))
    daemon = guest.daemon()
    eventually(lambda: "rebooting" in daemon.text())
    assert ("would not outlast it" in daemon.text(), guest.unit_log()) == (True, [])


@pytest.mark.parametrize("upper", ["/disk/up", "changes"])
def test_an_overlay_that_is_not_in_memory_allows_the_reboot(guest, upper):
    mounts = [f"/ rw - overlay overlay rw,upperdir={upper}", "/disk rw - ext4 /dev/sda1 rw"]
    guest.write("/proc/self/mountinfo", "".join(f"{n} 0 0:1 / {each}\n" for n, each in enumerate(mounts)))
    guest.daemon()
    assert eventually(guest.unit_log) == ["reboot"]


@pytest.mark.parametrize("hindrance", ["no disk", "booted", "consumer", "restarted"])
def test_there_is_no_reboot_without_a_guard_or_once_work_may_have_begun(guest, hindrance):
    {
        "no disk": lambda: guest.write("/var/lib/migd", "not a folder"),
        "booted": lambda: guest.set_systemd(system="running"),
        "consumer": lambda: guest.unit("work.service", After="migd.service"),
        "restarted": lambda: guest.unit("migd.service", NRestarts=1),
    }[hindrance]()
    daemon = guest.daemon()
    eventually(lambda: "rebooting" in daemon.text())
    assert ("not rebooting" in daemon.text(), guest.unit_log()) == (True, [])
