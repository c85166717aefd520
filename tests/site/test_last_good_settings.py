"""A mistake in a file lifts no setting."""

import errno
import os
import shutil
import signal

import pytest

from migd.pool.watcher import Watcher
from migd.run.goal import GoalKind, Request, read_inputs, resolve
from migd.site import saving
from migd.site.inputs import Inputs
from migd.state.settings import LastGoodSettings
from migd.system import files
from tests.support.harness import BALANCED, SEVEN
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

CONF, DROP_IN, STORED = "/etc/migd.conf", "/etc/migd.conf.d/node.conf", LastGoodSettings.PATHS[0]
IGNORED = (range(1, 2),)


@pytest.fixture
def bench(node, monkeypatch):
    monkeypatch.setattr(saving, "EMPTY_QUIET", 0)
    made = node("2xa100-40gb")
    made.select("all-balanced", "MIGD_POOL_MAX_TIME=2h")
    made.write(DROP_IN, "MIGD_IGNORE_GPUS=1\n")
    start_a_run(made)
    return made


def start_a_run(bench, reload=False):
    """Its first step, which is all that stores settings."""
    request = Request(GoalKind.SELECTED, owner="a test", reload=reload)
    return resolve(read_inputs(bench.host, request), request)


def settings(bench):
    return Inputs(bench.host).daemon_settings


def link(bench, name, target):
    path = bench.host.path(name)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to(target)


def become_a_user(bench, monkeypatch, *barred):
    real = files.content

    def content(path, *args):
        if path in map(bench.host.path, barred):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *args)

    monkeypatch.setattr(files, "content", content)
    monkeypatch.setattr(bench.host, "simulated", False)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)


MISTAKES = {
    "a typo": (DROP_IN, lambda bench: bench.write(DROP_IN, "MIGD_IGNORE_GPUS=l\n")),
    "an empty label": (DROP_IN, lambda bench: bench.write(DROP_IN, "MIGD_SELECTED_CONFIG=\nMIGD_IGNORE_GPUS=1\n")),
    "broken UTF-16": (DROP_IN, lambda bench: bench.write(DROP_IN, b"\xff\xfeM")),
    "an emptied drop-in": (DROP_IN, lambda bench: bench.write(DROP_IN, "\n")),
    "a drop-in that leads nowhere": (DROP_IN, lambda bench: link(bench, DROP_IN, "/nowhere")),
    "a folder that leads nowhere": ("/etc/migd.conf.d", lambda bench: link(bench, "/etc/migd.conf.d", "/nowhere")),
    "an emptied conf": (CONF, lambda bench: bench.write(CONF, "")),
    "a removed conf": (CONF, lambda bench: bench.host.path(CONF).unlink()),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_and_lifts_nothing_however_many_runs_meet_it(bench, mistake):
    bench.select("all-balanced", "MIGD_POOL_MAX_TIME=2h", "MIGD_IGNORE_GPUS=0")
    start_a_run(bench)
    file, make = MISTAKES[mistake]
    make(bench)
    start_a_run(bench)
    goal = start_a_run(bench)
    assert str(bench.host.path(file)) in str(goal.selection.problem)
    assert goal.settings.selected_config == "all-balanced"
    assert goal.settings.ignore_gpus == IGNORED
    assert Watcher(bench.host).settings().pool_max_time == 7200


@pytest.mark.parametrize(
    "edit",
    [
        lambda bench: bench.host.path(DROP_IN).unlink(),
        lambda bench: link(bench, DROP_IN, os.devnull),
        lambda bench: bench.write(DROP_IN, "# repaired\n"),
    ],
    ids=["removed", "masked", "a comment"],
)
def test_doing_without_a_drop_in_is_an_edit(bench, edit):
    edit(bench)
    assert settings(bench).problems == ()
    assert settings(bench).ignore_gpus == ()


def test_emptying_a_file_that_had_no_settings_is_no_mistake(bench):
    bench.write(DROP_IN, "MIGD_SELECTED_CONFIG=all-1g\n")
    bench.write(CONF, "# see the drop-in\n")
    start_a_run(bench)
    bench.write(CONF, "")
    assert not start_a_run(bench).selection.problem


def test_a_boot_heeds_the_stored_settings_and_a_reload_lets_those_of_an_emptied_file_go(bench):
    bench.write(DROP_IN, "# every card is in use\n")
    bench.ok("apply")
    bench.write(DROP_IN, "MIGD_IGNORE_GPUS=1\n")
    start_a_run(bench)
    bench.write(DROP_IN, "")
    daemon = bench.boot()
    assert bench.layout()[0] == BALANCED
    assert {gpu for _, gpu in bench.changes()} == {0}
    os.kill(daemon.pid, signal.SIGHUP)
    eventually(lambda: bench.layout() == [BALANCED] * 2)


def test_a_reload_ends_the_mistake_of_an_emptied_file_and_no_other(bench):
    bench.write(DROP_IN, "")
    bench.select("all-balanced", "MIGD_POOL_MAX_TIME=2hours")
    found = start_a_run(bench, reload=True).settings
    assert ["MIGD_POOL_MAX_TIME must be" in problem for problem in found.problems] == [True]
    assert found.pool_max_time == 7200
    assert found.ignore_gpus == ()


def test_a_reload_does_not_accept_an_empty_file_that_is_still_open(bench, monkeypatch):
    monkeypatch.setattr(saving, "OPEN_FILE_TIMEOUT", 0)
    with open(bench.host.path(DROP_IN), "w"):
        start_a_run(bench, reload=True)
    assert settings(bench).ignore_gpus == IGNORED


def test_the_fallback_heeds_a_new_line_that_leaves_the_slices_to_another_program(bench):
    bench.ok("apply")
    bench.sim.reboot()
    bench.select("all-balanced", "MIGD_MODE_ONLY=yes", "nonsense")
    goal = start_a_run(bench)
    assert goal.kind is GoalKind.FALLBACK
    assert goal.mode_only


@pytest.mark.parametrize("file", [CONF, DROP_IN])
def test_a_switch_warns_of_an_emptied_file_heeds_it_and_ends_the_mistake(bench, file):
    bench.write(DROP_IN, "# nothing\n")
    bench.write(file, "MIGD_SELECTED_CONFIG=all-2g\nMIGD_IGNORE_GPUS=1\nMIGD_MODE_ONLY=yes\n")
    start_a_run(bench)
    path = bench.write(file, "")
    assert bench.migd("switch", "no-such-label").code == 2
    assert settings(bench).problems
    said = bench.ok("switch", "all-1g").said
    assert f"warning: {path} is empty" in said
    assert "heeds MIGD_MODE_ONLY, MIGD_IGNORE_GPUS" in said
    assert "not saved" not in said
    assert bench.layout() == [{}, None]
    assert settings(bench).problems == ()
    assert settings(bench).selected_config == "all-1g"


def test_a_switch_that_has_nothing_to_change_ends_the_mistake_too(bench):
    bench.ok("apply")
    bench.write(DROP_IN, "")
    assert bench.ok("switch", "all-balanced", "--json").json["changed"] is False
    assert settings(bench).problems == ()


def test_a_switch_does_not_accept_a_drop_in_that_is_emptied_while_it_runs(bench):
    bench.hooks(pre_apply_config=f": >.{DROP_IN}")
    assert bench.migd("switch", "all-1g").code == 1
    assert settings(bench).ignore_gpus == IGNORED


def test_beside_an_emptied_conf_apply_is_refused_and_no_command_takes_the_stored_label(bench):
    bench.write(CONF, "")
    assert bench.migd("apply", "-c", "all-1g").code == 2
    assert bench.migd("assert").code == 2


def test_with_none_stored_an_emptied_conf_still_costs_the_boot_no_layout(bench):
    bench.ok("switch", "all-1g")
    assert bench.layout() == [SEVEN, None]
    bench.host.path(STORED).unlink()
    bench.write(CONF, "")
    bench.sim.reboot()
    start_a_run(bench)
    assert start_a_run(bench).kind is GoalKind.FALLBACK


def test_commands_that_only_look_and_users_store_nothing(bench, monkeypatch):
    before = bench.lines(STORED)
    bench.select("all-1g")
    for command in ("status", "plan", "set 0 off --dry-run"):
        assert bench.migd(*command.split()).code in (0, 1)
    become_a_user(bench, monkeypatch)
    start_a_run(bench)
    assert bench.lines(STORED) == before


def test_the_store_has_values_and_nothing_else(bench):
    bench.select("all-1g", "# password hunter2", "MIGD_CDI=no # hunter2")
    bench.ok("apply", env={"MIGD_ROLLING": "yes"})
    stored = bench.host.path(STORED).read_text()
    assert "MIGD_CDI" in stored
    assert "hunter2" not in stored
    assert "MIGD_ROLLING" not in stored


@pytest.mark.skipif(os.geteuid() != 0, reason="only root minds who may write a file")
@pytest.mark.parametrize(("mode", "is_kept"), [(0o644, True), (0o666, False)])
def test_a_stored_path_for_root_counts_only_if_its_file_was_roots_alone(bench, mode, is_kept):
    bench.write("/own.yaml", "hooks: {apply-exit: [{command: /bin/true}]}")
    bench.write(DROP_IN, "MIGD_METRICS_FILE=/migd.prom\nMIGD_HOOKS_FILE=/own.yaml\n").chmod(mode)
    start_a_run(bench)
    link(bench, DROP_IN, "/nowhere")
    goal = start_a_run(bench)
    assert bool(goal.settings.metrics_file) == is_kept
    assert bool(goal.hooks) == is_kept


def test_a_user_who_may_not_read_a_conf_sees_its_values_and_its_mistakes(bench, monkeypatch):
    with monkeypatch.context() as patch:
        become_a_user(bench, patch, DROP_IN)
        assert settings(bench).problems == ()
        assert settings(bench).ignore_gpus == IGNORED
    bench.write(DROP_IN, "MIGD_IGNORE_GPUS=l\n")
    roots = start_a_run(bench).settings.problems
    become_a_user(bench, monkeypatch, DROP_IN)
    assert settings(bench).problems == roots


def test_a_user_sees_an_emptied_conf_before_any_run_has(bench, monkeypatch):
    bench.write(CONF, "")
    roots = settings(bench).problems
    become_a_user(bench, monkeypatch, CONF)
    assert settings(bench).problems == roots != ()


def test_a_user_who_may_not_read_the_hooks_sees_their_mistake(bench, monkeypatch):
    bench.write("/etc/migd/hooks.yaml", "hooks: {aply-exit: []}")
    roots = str(start_a_run(bench).selection.problem)
    become_a_user(bench, monkeypatch, "/etc/migd/hooks.yaml")
    assert str(Inputs(bench.host).selection.problem) == roots


def test_an_undo_does_not_accept_an_emptied_conf(node):
    bench = node()
    bench.write("/etc/migd.conf", "MIGD_CDI=no")
    for label in ("all-1g", "all-2g"):
        bench.ok("switch", label)
    bench.write("/etc/migd.conf", "")
    assert bench.migd("undo").code == 2
    assert bench.lines("/etc/migd.conf") == []
