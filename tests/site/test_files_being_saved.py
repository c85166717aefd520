"""A file that is being saved says nothing, to the daemon and to a command alike."""

import subprocess
import time
from types import SimpleNamespace

import pytest

from migd.run.goal import GoalKind, Request, read_inputs
from migd.site import saving
from migd.site.inputs import Inputs, file_stamps
from migd.system import files
from tests.support.harness import BALANCED, SEVEN, THIRDS, config, entry
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

CONF, DROP_IN = "/etc/migd.conf", "/etc/migd.conf.d/node.conf"


@pytest.fixture
def bench(node):
    made = node("2xa100-40gb")
    made.ok("switch", "all-balanced")
    made.changes()
    return made


def waits_for(run, path):
    eventually(lambda: f"waiting until {path} has been saved" in run.text() or run.ended())


def waiting(run):
    eventually(lambda: "waiting: " in run.text())
    return run


class Generator:
    """`generate >FILE`. It is a process of its own, or each run that a test forks would have the file open too."""

    def __init__(self, bench, path, first=""):
        self._bench, self._path = bench, path
        self._helper = open_for_writing(bench, path)
        path.write_text(first)

    def finish(self, text):
        self._path.write_text(text)
        self._bench.end(self._helper)


def open_for_writing(bench, path):
    with open(path, "a") as file:
        bench.helpers.append(subprocess.Popen(["sleep", "3600"], stdout=file))
    return bench.helpers[-1]


@pytest.mark.parametrize("file", [CONF, DROP_IN])
def test_a_waiting_switch_keeps_the_settings_of_a_file_that_is_being_written(bench, file):
    text = "MIGD_SELECTED_CONFIG=all-balanced\n" * (file == CONF) + "MIGD_IGNORE_GPUS=1\n"
    path = bench.write(file, text)
    job = bench.job(0, 4)
    switch = waiting(bench.start("switch", "all-1g", "--wait"))
    generator = Generator(bench, path)
    waits_for(switch, path)
    bench.end(job)
    generator.finish(text)
    assert switch.wait().code == 0
    assert bench.layout() == [SEVEN, BALANCED]
    assert "MIGD_IGNORE_GPUS=1" in bench.lines(file)


def test_a_new_command_waits_for_a_writer_too(bench):
    path = bench.host.path(CONF)
    generator = Generator(bench, path, "# From the site's generator\n")
    switch = bench.start("switch", "all-1g")
    waits_for(switch, path)
    generator.finish("MIGD_IGNORE_GPUS=1\n")
    assert switch.wait().code == 0
    assert bench.layout() == [SEVEN, BALANCED]


def test_a_conf_that_is_saved_in_the_middle_of_a_switch_keeps_its_settings(bench):
    gate, path = bench.gate_in_driver(), bench.host.path(CONF)
    switch = bench.start("switch", "all-1g")
    gate.reached()
    generator = Generator(bench, path)
    gate.open()
    waits_for(switch, path)
    generator.finish("MIGD_CDI=no\n")
    assert switch.wait().code == 0
    assert bench.lines(CONF) == ["MIGD_CDI=no", "MIGD_SELECTED_CONFIG=all-1g"]


def test_a_switch_does_not_put_one_line_in_the_place_of_a_conf_that_stays_empty(bench):
    gate = bench.gate_in_driver()
    switch = bench.start("switch", "all-1g")
    gate.reached()
    bench.write(CONF, "")
    gate.open()
    assert switch.wait().code == 1
    assert bench.lines(CONF) == []


@pytest.mark.parametrize("waiter", ["daemon", "switch"])
@pytest.mark.parametrize("stays_open", [True, False], ids=["open", "closed"])
def test_an_allocation_holds_while_the_hooks_file_is_empty(bench, monkeypatch, waiter, stays_open):
    monkeypatch.setattr(saving, "EMPTY_QUIET", 0 if stays_open else 3600)
    path = bench.hooks(inspect="echo allocated a batch job")
    if waiter == "daemon":
        bench.select("all-1g")
    run = waiting(bench.daemon() if waiter == "daemon" else bench.start("switch", "all-1g", "--wait"))
    writer = open_for_writing(bench, path) if stays_open else None
    path.write_text("")
    waits_for(run, path)
    assert bench.changes() == []
    bench.hooks(inspect="true")
    if writer:
        bench.end(writer)
    eventually(lambda: bench.layout() == [SEVEN] * 2)


def test_half_a_file_of_layouts_is_not_applied_though_it_makes_sense(bench):
    first = "mig-configs:\n  mine:\n  - {devices: all, mig-enabled: true, mig-devices: {2g: 3}}\n"
    path = bench.labels(mine=[entry("all", BALANCED)])
    bench.select("mine")
    daemon = bench.daemon().ready()
    generator = Generator(bench, path, first)
    waits_for(daemon, path)
    generator.finish(config(mine=[entry("all", THIRDS), entry([1], BALANCED)]))
    eventually(lambda: bench.layout() == [THIRDS, BALANCED])
    assert {gpu for _, gpu in bench.changes()} == {0}


def test_a_file_that_stays_open_is_taken_at_the_deadline(bench, monkeypatch):
    monkeypatch.setattr(saving, "OPEN_FILE_TIMEOUT", 0.3)
    open_for_writing(bench, bench.select("all-1g"))
    bench.boot()
    assert bench.layout() == [SEVEN] * 2


class PausedError(Exception):
    pass


def is_awaited(bench, monkeypatch, days=0):
    """Whether a run would wait for the files as they are, with a clock that is so many days ahead of theirs."""

    def pause(_):
        raise PausedError

    inputs = Inputs(bench.host)
    request = Request(GoalKind.SELECTED, stamps=file_stamps(bench.host, inputs.daemon_settings))
    with monkeypatch.context() as patch:
        patch.setattr(saving, "time", SimpleNamespace(time=lambda: time.time() + days * 86400, monotonic=lambda: 1.0))
        patch.setattr(saving, "process", SimpleNamespace(pause=pause))
        try:
            read_inputs(bench.host, request)
        except PausedError:
            return True
    return False


@pytest.mark.parametrize("days", [1, -1])
def test_an_open_file_is_waited_for_whatever_its_time_and_only_once(bench, monkeypatch, days):
    path = bench.host.path(CONF)
    open_for_writing(bench, path)
    assert is_awaited(bench, monkeypatch, days)
    with monkeypatch.context() as patch:
        patch.setattr(saving, "OPEN_FILE_TIMEOUT", 0)
        assert not is_awaited(bench, monkeypatch, days)
    assert not is_awaited(bench, monkeypatch, days)
    path.write_text("MIGD_CDI=no\n")
    assert is_awaited(bench, monkeypatch, days)


def test_an_emptied_file_is_waited_for_whatever_its_time_but_not_by_every_run_or_boot(bench, monkeypatch):
    bench.write("/etc/migd/hooks.yaml", "")
    assert is_awaited(bench, monkeypatch, days=1)
    bench.ok("apply")
    assert not is_awaited(bench, monkeypatch, days=1)
    bench.sim.reboot()
    assert not is_awaited(bench, monkeypatch, days=1)


def test_a_drop_in_that_is_masked_is_not_waited_for(bench, monkeypatch):
    path = bench.write(DROP_IN, "")
    path.unlink()
    path.symlink_to("/dev/null")
    assert not is_awaited(bench, monkeypatch)


def test_a_file_that_stays_open_and_empty_is_never_taken(bench, monkeypatch):
    monkeypatch.setattr(saving, "OPEN_FILE_TIMEOUT", 0.3)
    Generator(bench, bench.hooks(inspect="echo allocated a batch job"))
    refused = bench.migd("switch", "all-1g")
    assert refused.code == 2
    assert "hooks.yaml is empty, and still open for writing" in refused.said
    assert bench.changes() == []


def test_a_command_that_only_looks_does_not_wait_for_the_file_that_it_fills(bench):
    Generator(bench, bench.write("/etc/migd/config.d/saved.yaml", ""))
    assert "has been saved" not in bench.ok("export").said


@pytest.mark.parametrize("file", [CONF, "/etc/migd/config.yaml"])
def test_a_file_that_is_replaced_in_the_middle_of_a_reading_is_read_again(bench, monkeypatch, file):
    bench.labels(mine=[entry("all", THIRDS)])
    path, read = bench.host.path(file), files.read
    newer = path.read_bytes() + b"\n# newer\n"

    def replace_after_reading(asked):
        data = read(asked)
        if asked == path and data != newer:
            path.write_bytes(newer)
        return data

    monkeypatch.setattr(files, "read", replace_after_reading)
    assert Inputs(bench.host).at_rest(lambda inputs: inputs.daemon_settings).read(path) == newer
