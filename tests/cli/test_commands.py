"""plan, status, list, check, suggest, doctor and switch, through the command line."""

import os
import pty
import subprocess
import sys

import pytest

from migd.cli.commands import COMMANDS, GROUPS
from migd.core import catalogue
from tests.support.harness import BALANCED_AT, SEVEN, config, entry
from tests.support.sweeps import sampled


def test_plan_draws_equal_gpus_once_and_names_who_is_in_the_way(node):
    bench = node("4xa100-40gb")
    bench.seed(BALANCED_AT, 0, 1, 2)
    job = bench.job(2, 4)
    out = bench.ok("plan", "-c", "all-1g").out
    assert [line for line in out.splitlines() if line.startswith("GPU")] == [
        f"{gpus}: NVIDIA A100-SXM4-40GB" for gpus in ("GPUs 0-1", "GPU 2", "GPU 3")
    ]
    assert "|     destroy     |  keep  |  keep  |           busy, destroy           |" in out
    assert f"Turn MIG on: GPU 3\nReset: GPU 3\nIn the way: GPU 2 3g.20gb at slice 4 is in use by PID {job.pid}" in out
    assert bench.changes() == []


def test_plans_exit_code_tells_changes_from_none(node):
    bench = node()
    bench.seed(BALANCED_AT)
    bench.job(0, 2)
    labels = ("all-balanced", "all-1g", "all-7g", "all-6g")
    assert [bench.migd("plan", "--exit-code", "-c", label).code for label in labels] == [0, 1, 3, 2]


def test_status_shows_each_slice_with_its_uuid_memory_numa_node_and_user(node):
    bench = node("2xa100-40gb")
    bench.ok("switch", "all-balanced")
    job = bench.job(1, 4)
    status = bench.ok("status", "--json").json
    gpu = status["gpus"][1]
    assert (status["label"], status["source"][-16:], gpu["numa_node"]) == ("all-balanced", "/etc/migd.conf:1", 1)
    assert (gpu["slices"][3]["memory_mib"], gpu["slices"][3]["users"][0]["pid"]) == (20096, job.pid)
    assert f"3g.20gb 19.6 GiB {gpu['slices'][3]['uuid']}" in bench.ok("status").said


def test_switch_keeps_the_rest_of_the_conf_byte_for_byte_and_saves_only_what_works(node):
    bench = node()
    real = bench.write("/srv/conf", b"# caf\xe9\r\nMIGD_SELECTED_CONFIG=old  # why\r\nMIGD_CDI=no\r\n")
    real.chmod(0o640)
    bench.host.path("/etc/migd.conf").symlink_to(real)
    bench.ok("switch", "all-1g")
    bench.job(0, 0)
    assert [bench.migd("switch", label).code for label in ("all-7g", "all-6g", "nonsense")] == [3, 2, 2]
    assert real.read_bytes() == b"# caf\xe9\r\nMIGD_SELECTED_CONFIG=all-1g  # why\r\nMIGD_CDI=no\r\n"
    assert real.stat().st_mode & 0o777 == 0o640


def test_list_tells_which_labels_fit(node):
    bench = node()
    bench.labels(here=[entry("all", SEVEN)], there=[entry("all", {"1g.18gb": 7})])
    bench.ok("switch", "here")

    def listed(*flags):
        return {
            each["label"]: (each["fits"], each["in_place"])
            for each in bench.ok("list", "--json", *flags).json["labels"]
        }

    assert (listed()["here"], listed()["there"], listed()["all-2g.10gb"]) == (
        (True, True),
        (False, False),
        (True, False),
    )
    assert listed("--gpus", "h200")["there"] == (True, False)
    bench.sim.load_driver(False)
    assert listed()["here"] == (None, False)
    assert {"here", "all-2g.10gb"} <= set(bench.ok("list", "--names").out.split())


def test_list_profiles_and_every_full_layout(node):
    bench = node("a30")
    profiles = bench.ok("list", "profiles", "--json").json["models"][0]["profiles"]
    assert [(each["name"], each["most"]) for each in profiles][:2] == [("1g.6gb", 4), ("1g.6gb+me", 1)]
    layouts = bench.ok("list", "layouts", "--json").json["models"][0]["layouts"]
    assert layouts == [{"4g.24gb": 1}, {"2g.12gb": 2}, {"2g.12gb": 1, "1g.6gb": 2}, {"1g.6gb": 4}]
    assert "+me" in bench.ok("list", "layouts", "--all").out
    assert "did you mean 'h100-80gb' or" in bench.migd("list", "--gpus", "h100").err


def test_check_needs_no_driver(node):
    bench = node(loaded=False)
    file = bench.write("/c.yaml", config(good=[entry("all", {"1g.10gb": 7})], bad=[entry("all", SEVEN)]))
    result = bench.migd("check", file, "--gpus", "8xh100-80gb", "--json")
    assert (result.code, [each["fits"] for each in result.json["labels"]]) == (2, [True, False])
    bench.ok("check", file, "--gpus", "8xh100-80gb", "-c", "good")
    for selector in ({"device-filter": "0x20F110DE"}, {"devices": "3b:00.0"}):
        texts = (config(a=[entry("all", {"7g": count}) | selector]) for count in (1, 2))
        assert [bench.migd("check", "-", "--gpus", "a100-40gb", stdin=text).code for text in texts] == [0, 2]
    broken = bench.migd("check", bench.write("/c.yaml", "mig-configs: []"), "--json")
    assert (broken.json["exit_code"], "c.yaml:1" in broken.json["error"]) == (2, True)


@pytest.mark.parametrize(
    ("needs", "gpus", "layout"),
    sampled(
        [
            ("training=40gb inference=10gb*3", "h100-80gb", {"1g.10gb": 3, "4g.40gb": 1}),
            ("students=10gb*max", "a100-40gb", {"1g.10gb": 4}),
            ("students=10gb*max", "a100-80gb", {"1g.10gb": 7}),
            ("teacher=60GB students=10gb*max", "h200", {"1g.18gb": 4, "3g.71gb": 1}),
            ("train=40G chat=3x10240M", "h100-80gb", {"1g.10gb": 3, "4g.40gb": 1}),
            ("train=3g.40gb chat=nvidia.com/mig-1g.10gb*max", "h100-80gb", {"1g.10gb": 4, "3g.40gb": 1}),
            ("video=1g.5gb.me 3G", "a100-40gb", {"1g.5gb+me": 1, "1g.5gb": 1}),
            ("a=50% b=50%", "a100-40gb", {"3g.20gb": 2}),
            ("a=57% b=43%", "a100-40gb", {"3g.20gb": 1, "4g.20gb": 1}),
        ],
        quick=[0, 3, 6],
    ),
)
def test_suggest_gives_a_config_that_applies(node, needs, gpus, layout):
    bench = node(gpus)
    bench.ok("apply", "-f", "-", stdin=bench.ok("suggest", *needs.split()).out)
    assert bench.layout() == [layout]


def test_suggest_shows_the_nearest_where_the_hardware_cannot(node):
    bench = node()
    result = bench.migd("suggest", "training=80%", "hpc=20%")
    assert (result.code, "mig-configs" in result.out) == (2, False)
    assert "cannot do that" in result.out and "training: 1 x 4g.20gb, 57% of compute, 50% of memory" in result.out
    assert [bench.migd("suggest", *needs).code for needs in (["big=41gb"], ["a=80%", "b=30%"], ["lots"])] == [2] * 3


def test_suggest_gives_the_real_size_of_a_slice_that_is_much_smaller_than_asked(node):
    bench = node()
    assert "1g.23gb really has 20.5 GiB" in bench.ok("suggest", "model=22GiB", "--gpus", "b200").out
    assert "really" not in bench.ok("suggest", "model=21GiB", "--gpus", "b200").out


@pytest.mark.parametrize(
    ("need", "cause"),
    [("a=3g.40gb", "use 3g.20gb"), ("a=1c.3g.20gb", "whole ones"), ("a=0G", "not a need"), ("a=5G*0", "not a need")],
)
def test_suggest_says_why_a_need_cannot_be(node, need, cause):
    result = node().migd("suggest", need)
    assert result.code == 2
    assert cause in result.said


def test_doctor_gives_a_remedy_for_each_finding(node):
    bench = node("2xa100-40gb", passthrough=True)
    bench.select("all-disabled")
    assert {each["level"] for each in bench.ok("doctor", "--json").json["findings"]} == {"ok", "warn"}
    bench.set(0, pending=True, model="a100-80gb")
    bench.monitor(1)
    bench.select("nonsense")
    bench.write("/etc/systemd/system/multi-user.target.wants/nvidia-mig-manager.service", "")
    result = bench.migd("doctor", "--json")
    troubles = [each for each in result.json["findings"] if each["level"] != "ok"]
    assert {each["check"] for each in troubles} == {"reset", "holders", "mode", "config", "rival", "catalogue"}
    assert (result.code, all(each["remedy"] for each in troubles)) == (1, True)
    difference = {"profile": "1g.10gb", "field": "memory_mib", "driver": 9728, "catalogue": 4864}
    assert (difference in result.json["gpus"][0]["differences"], result.json["gpus"][1]["differences"]) == (True, [])
    bench.sim.load_driver(False)
    assert "modprobe nvidia" in bench.migd("doctor").out


@pytest.mark.parametrize(
    "command", ["plan -c all-1g", "status", "list", "list profiles", "list layouts --all", "doctor"]
)
@pytest.mark.parametrize(
    "models", sampled(["gb300-252gb,rtx-pro-6000,t4", ",".join(catalogue.models())]), ids=["few", "all"]
)
def test_output_fits_80_columns_and_json_has_a_version(node, command, models):
    bench = node(models)
    bench.apply(entry("all", {"1g": 2}), entry(f"0-{min(models.count(','), 19) - 1}", {"1g+me": 1, "1c.2g": 2}))
    bench.job(0, next(iter(bench.placements())))
    bench.changes()
    lines = bench.migd(*command.split()).out.splitlines()
    assert lines and [line for line in lines if len(line) > 80 or "\x1b" in line] == []
    assert (bench.migd(*command.split(), "--json").json["version"], bench.changes()) == (1, [])


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(node, command):
    assert f"example:\n  migd {command}" in node().ok(command, "--help").out


def test_help_has_each_command_once_in_a_group_and_fits_80_columns(node):
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(COMMANDS)
    lines = node().ok("--help").out.splitlines()
    assert lines[lines.index("start here:") + 1].split()[0] == "status"
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize(
    "line", ["status --bogus", "switch a b", "set 0", "run 10gb", "run --time soon 10gb -- true", "-d undo now"]
)
def test_a_usage_error_shows_the_usage_of_its_command(node, line):
    result = node().migd(*line.split())
    assert result.code == 2
    assert result.err.startswith(f"usage: migd {line.removeprefix('-d ').split()[0]} [-h]")


def simulate(tmp_path, *args, **how):
    environment = {"XDG_STATE_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path), **how.pop("env", {})}
    command = [sys.executable, "-m", "migd", "--simulate", "2xa30", *args]
    return subprocess.run(
        command, env=environment, text=True, stderr=subprocess.PIPE, **{"stdout": subprocess.PIPE} | how
    )


def test_simulate_keeps_its_state_says_so_and_runs_no_hook(tmp_path):
    hooks = tmp_path / "hooks.yaml"
    hooks.write_text(f"hooks: {{apply-start: [{{command: /bin/touch, args: [{tmp_path}/ran]}}]}}")
    first = simulate(tmp_path, "apply", "-c", "all-1g", "-k", hooks)
    assert (first.returncode, first.stderr.startswith("simulating 2xa30 in ")) == (0, True)
    assert (simulate(tmp_path, "assert", "-c", "all-1g").returncode, (tmp_path / "ran").exists()) == (0, False)


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_is_for_terminals_and_honours_no_color(tmp_path, env, coloured):
    ours, theirs = pty.openpty()
    simulate(tmp_path, "plan", "-c", "all-1g", stdout=theirs, env=env)
    assert (b"\x1b[" in os.read(ours, 2**16)) == coloured
    os.close(ours)
    os.close(theirs)


def test_a_closed_or_full_output_gives_no_traceback(tmp_path):
    with open("/dev/full", "w") as full:
        done = simulate(tmp_path, "export", stdout=full)
    assert (done.returncode, done.stderr.splitlines()[1:]) == (1, ["error: [Errno 28] No space left on device"])
