"""Hooks: their order, what they are told, and their limits."""

import os

import pytest

from migd.formats import hooks as hooks_format
from migd.system import process
from tests.support.harness import BALANCED_AT, SEVEN
from tests.support.waiting import eventually


def logging_hooks(bench, **instead):
    line = "echo $MIGD_RUN_HOOK $MIGD_RUN_GPUS $MIGD_RUN_CHANGED $MIGD_RUN_SUCCEEDED >>log"
    bench.hooks(**{name.replace("-", "_"): line for name in hooks_format.NAMES} | instead)


def logged(bench):
    lines = bench.host.path("/log").read_text().splitlines()
    bench.host.path("/log").unlink()
    return lines


def test_hooks_run_in_order_and_know_what_changed(node):
    bench = node("t4,a100-40gb")
    logging_hooks(bench)
    bench.ok("apply", "-c", "all-1g")
    assert logged(bench) == [
        "apply-start",
        *(f"{name} 1" for name in ("drain", "inspect", "pre-apply-mode", "pre-apply-config", "inspect")),
        *(f"{name} 1 true true" for name in ("post-apply", "apply-exit", "undrain")),
    ]
    bench.ok("apply", "-c", "all-1g")
    assert logged(bench) == ["apply-start", "post-apply false true", "apply-exit false true"]


def test_a_hook_gets_its_envs_and_the_flags_and_nothing_of_the_callers(node):
    bench = node()
    hook = "{command: env, envs: {SITE: north, MIG_PARTED_SKIP_RESET: overruled}}"
    file = bench.write("/hooks.yaml", f"hooks: {{apply-start: [{hook}]}}")
    said = bench.ok("apply", "-m", "-c", "all-1g", "-k", file, env={"SECRET": "x"}).err
    found = dict(line.partition("env: ")[2].split("=", 1) for line in said.splitlines() if "hook env: " in line)
    assert {key: value for key, value in found.items() if not key.startswith("MIGD_RUN_")} == {
        "SITE": "north",
        "MIG_PARTED_DEBUG": "false",
        "MIG_PARTED_MODE_CHANGE_ONLY": "true",
        "MIG_PARTED_SKIP_RESET": "false",
        "MIG_PARTED_SELECTED_CONFIG": "all-1g",
        "MIG_PARTED_CONFIG_FILE": str(bench.host.path("/etc/migd/config.yaml")),
        "MIG_PARTED_HOOKS_FILE": str(file),
    }


def test_a_failing_hook_ends_the_run_and_apply_exit_follows_unless_apply_start_failed(node):
    bench = node()
    logging_hooks(bench, pre_apply_config="echo no room >&2; exit 7")
    result = bench.migd("apply", "-c", "all-1g")
    assert (result.code, bench.changes(), "failed with status 7: no room" in result.err) == (1, [], True)
    assert "apply-exit false false" in logged(bench)
    logging_hooks(bench, apply_start="exit 1")
    assert (bench.migd("apply", "-c", "all-1g").code, bench.host.path("/log").exists()) == (1, False)


@pytest.mark.parametrize(
    ("script", "code"),
    [("sleep 600 & echo $! >child; wait", 1), ("timeout 600 sleep 600 & echo $! >child; sleep 0.2", 0)],
)
def test_a_hook_has_a_deadline_and_its_children_end_with_it(node, script, code):
    bench = node()
    bench.hooks(apply_start=script)
    result = bench.migd("apply", "-c", "all-1g", env={"MIGD_HOOK_TIMEOUT": "2"})
    assert (result.code, "timed out after 2 s" in result.err) == (code, bool(code))
    eventually(lambda: not process.identity(int(bench.host.path("/child").read_text())))


def test_a_drain_is_polled_without_the_lock_and_ends_when_the_change_is_withdrawn(node):
    bench = node()
    bench.seed(BALANCED_AT)
    bench.hooks(drain="touch drained", undrain="rm drained", inspect="[ -e free ] || echo allocated job 7")
    drained = bench.host.path("/drained")
    result = bench.migd("apply", "-c", "all-1g")
    assert (result.code, "in use by job 7" in result.err, drained.exists()) == (3, True, False)
    assert "job 7" in bench.ok("plan", "-c", "all-1g").out and not drained.exists()

    run = bench.start("apply", "-c", "all-1g", "--wait")
    eventually(lambda: "waiting:" in run.text())
    assert drained.exists()
    bench.ok("apply", "-c", "all-balanced", "-k", bench.write("/none.yaml", ""), env={"MIGD_LOCK_TIMEOUT": "1"})
    assert (run.stop().code, drained.exists()) == (3, False)

    run = bench.start("apply", "-c", "all-1g", "--wait")
    eventually(drained.exists)
    bench.write("/free", "")
    assert (run.wait().code, bench.layout(), drained.exists()) == (0, [SEVEN], False)


def test_post_apply_hears_of_a_change_until_it_has_succeeded(node):
    bench = node()
    bench.hooks(post_apply="echo $MIGD_RUN_CHANGED $MIGD_RUN_GPUS >>log; [ -e once ] || ! touch once")
    assert [bench.migd("apply", "-c", "all-1g").code for _ in range(3)] == [1, 0, 0]
    assert logged(bench) == ["true 0", "true 0", "false"]


def test_a_node_stays_drained_while_a_gpu_is_half_done(node):
    bench = node()
    bench.seed(BALANCED_AT)
    bench.hooks(drain="touch drained", undrain="rm drained")
    bench.fault("hang", skip=2)
    assert bench.migd("apply", "-c", "all-1g", env={"MIGD_DRIVER_TIMEOUT": "1"}).code == 1
    assert bench.host.path("/drained").exists()
    bench.ok("apply", "-c", "all-1g")
    assert not bench.host.path("/drained").exists()


def test_hooks_hear_of_the_peers_in_a_shared_reset(node):
    bench = node("2xa100-40gb", nvswitch=True)
    bench.seed({0: "7g.40gb"}, 0)
    bench.hooks(inspect="echo allocated $MIGD_RUN_GPUS $MIGD_RUN_UUIDS")
    said = bench.migd(
        "apply", "-f", "-", stdin="mig-configs: {a: [{devices: 1, mig-enabled: on, mig-devices: {}}]}"
    ).err
    assert "in use by 0 1 GPU-" in said and bench.card()["instances"][0]["computes"][0]["uuid"] in said


@pytest.mark.skipif(os.geteuid() != 0, reason="only root is this wary")
@pytest.mark.parametrize("weak", ["file", "folder", "owner", "conf"])
def test_root_refuses_hooks_that_others_could_have_written(node, weak):
    bench = node()
    hooks = bench.hooks(apply_start="touch ran")
    conf = bench.write("/etc/migd.conf", "MIGD_HOOKS_FILE=/etc/migd/hooks.yaml\n")
    if weak == "owner":
        os.chown(hooks, 1000, 1000)
    else:
        {"file": hooks, "folder": hooks.parent, "conf": conf}[weak].chmod(0o775)
    result = bench.migd("apply", "-c", "all-1g")
    assert (result.code, "writable by users other than root" in result.err) == (2, True)
    assert (bench.changes(), bench.host.path("/ran").exists()) == ([], False)


def test_mistakes_in_a_hooks_file_are_refused_with_their_lines(node):
    bench = node()
    bench.write("/etc/migd/hooks.yaml", "hooks:\n  apply-strat: []\n  apply-exit:\n  - {comand: x}\n")
    said = bench.migd("apply", "-c", "all-1g").err
    assert "hooks.yaml:2: unknown key 'apply-strat'; did you mean 'apply-start'?" in said
    assert "hooks.yaml:4: unknown key 'comand'; did you mean 'command'?" in said
