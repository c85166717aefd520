"""nvidia-mig-parted's interface."""

import json
import random

import pytest
import yaml

from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, THIRDS, config, entry
from tests.support.layouts import random_state
from tests.support.sweeps import sampled


def test_success_lines_and_exit_codes(node):
    bench = node("2xa100-40gb")
    file = bench.write("/c.yaml", config(one=[entry([0], SEVEN)], two=[entry("all", THIRDS)]))
    assert bench.ok("apply", "-f", file, "-c", "one").out == "MIG configuration applied successfully\n"
    asserted = [bench.ok("assert", "-f", file, "-c", "one", *flags).out for flags in ([], ["-m"], ["-a"])]
    assert asserted == [
        "Selected MIG configuration currently applied\n",
        "Selected MIG mode settings from configuration currently applied\n",
        "Selected MIG configuration is valid\n",
    ]
    other = bench.migd("assert", "-f", file, "-c", "two")
    assert (other.code, "has 7 x 1g.5gb, not 3 x 2g.10gb" in other.err, "MIG is off" in other.err) == (1, True, True)
    assert bench.migd("assert", "-f", file).code == 2
    assert bench.migd("assert", "-a", "-f", "-", stdin="# nothing").code == 2
    assert bench.ok("-v").out.startswith("migd version ")


def test_variables_stand_in_for_flags_and_flags_outrank_them(node):
    bench = node()
    file = bench.write("/c.yaml", config(one=[entry("all", SEVEN)]))
    env = {"MIG_PARTED_CONFIG_FILE": str(file), "MIG_PARTED_MODE_CHANGE_ONLY": "true", "MIG_PARTED_DEBUG": "1"}
    assert "debug:" in bench.ok("apply", env=env).err
    assert bench.layout() == [{}]
    bench.ok("apply", "--mode-only=false", "-selected-config", "one", env=env)
    assert bench.layout() == [SEVEN]
    exported = bench.ok("export", env={"MIG_PARTED_OUTPUT_FORMAT": "json", "MIG_PARTED_CONFIG_LABEL": "010"}).json
    assert exported["mig-configs"] == {"010": [entry("all", SEVEN)]}
    saved = {key: str(bench.host.path(key)) for key in ("MIG_PARTED_OUTPUT_FILE", "MIG_PARTED_CHECKPOINT_FILE")}
    for command in ("generate-config", "checkpoint", "restore"):
        bench.ok(command, env=saved)
    assert all(bench.host.path(key).exists() for key in saved)
    bench.sim.load_driver(False)
    bench.ok("assert", env=env | {"MIG_PARTED_VALID_CONFIG": "true"})
    assert bench.migd("apply", env={"MIG_PARTED_SKIP_RESET": "perhaps"}).code == 2


def test_with_a_file_the_label_is_the_flag_the_environment_the_only_one_or_the_confs(node):
    bench = node()
    bench.select("all-2g")
    one, two = config(a=[entry("all", SEVEN)]), config(a=[entry("all", SEVEN)], b=[entry("all", None)])
    environment = {"MIGD_SELECTED_CONFIG": "all-3g"}
    cases = [(one, ["-c", "all-4g"], environment), (one, [], environment), (one, [], {}), (two, [], {})]
    labels = [bench.ok("plan", "--json", "-f", "-", *f, stdin=text, env=env).json["label"] for text, f, env in cases]
    assert labels == ["all-4g", "all-3g", "a", "all-2g"]


def test_the_login_scripts_variables_are_ignored_with_a_warning(node):
    env = {f"MIG_PARTED_{name.upper()}_FILE": f"/etc/nvidia-mig-manager/{name}.yaml" for name in ("config", "hooks")}
    assert node().ok("apply", "-c", "all-1g", env=env).err.count("stock file of nvidia-mig-manager") == 2


def test_export_merges_equal_gpus_and_filters_a_mixed_node(node):
    bench = node("3xa100-40gb,t4,a30")
    bench.seed(BALANCED_AT, 0, 2)
    assert yaml.safe_load(bench.ok("export").out)["mig-configs"]["current"] == [
        {"device-filter": "0x20B010DE"} | entry([0, 2], BALANCED),
        {"device-filter": "0x20B010DE"} | entry([1], None),
        {"device-filter": "0x20B710DE"} | entry("all", None),
    ]


def test_export_tells_what_it_cannot_express(node):
    bench = node("4xa100-40gb")
    bench.seed({0: ("2g.10gb", [])}, 0)
    bench.seed({0: ("3g.20gb", [(0, 0)]), 4: ("3g.20gb", [(0, 0)])}, 1)
    bench.set(2, pending=True)
    bench.set(3, lost=True)
    result = bench.migd("export")
    for words in ("an empty 2g.10gb GPU instance", "groups its compute instances", "pending change", "is left out"):
        assert words in result.err and words in result.out
    assert result.code == 1


@pytest.mark.parametrize("seed", sampled(range(10), 0, 1))
def test_export_then_apply_changes_nothing_and_a_checkpoint_restores_exactly(node, seed):
    rng, models = random.Random(seed), ["a100-40gb", "a30", "h200", "rtx-pro-6000"]
    bench = node(",".join(models))
    for gpu, model in enumerate(models):
        enums = {1: 0, 2: 1, 3: 2, 4: 3, 7: 4}
        used = (each for each in random_state(rng, model, divided=True) if each.computes)
        bench.seed({i.start: (i.profile.name, [(enums[c.slices], c.start) for c in i.computes]) for i in used}, gpu)
    bench.ok("apply", "-f", "-", stdin=bench.ok("export", "-o", rng.choice(["yaml", "json"])).out)
    before, file = (bench.layout(), [*map(bench.placements, range(4))]), bench.host.path("/saved.json")
    bench.ok("checkpoint", "-f", file)
    bench.ok("restore", "-f", file)
    assert bench.changes() == []
    bench.ok("apply", "-c", rng.choice(["all-disabled", "all-balanced"]))
    assert bench.ok("restore", "-f", file).out == "MIG configuration restored successfully\n"
    assert (bench.layout(), [*map(bench.placements, range(4))]) == before


def test_checkpoints_have_mig_parteds_format_and_restore_is_as_safe_as_apply(node):
    bench = node("a100-40gb,t4")
    bench.seed({4: "2g.10gb"}, 0)
    file = bench.host.path("/saved.json")
    assert bench.ok("checkpoint", "-f", file).out == "MIG configuration checkpointed successfully\n"
    instance = {
        "ProfileID": 1,
        "Placement": {"Start": 4, "Size": 2},
        "ComputeInstances": [{"ProfileID": 1, "EngProfileID": 0}],
    }
    device = {"UUID": bench.card()["uuid"], "MigMode": 1, "GpuInstances": [instance]}
    assert json.loads(file.read_text()) == {"Version": "v1", "MigState": {"Devices": [device]}}

    def restore(**changes):
        text = json.dumps({"Version": "v1", "MigState": {"Devices": [device | changes]}})
        return bench.migd("restore", "-f", "-", stdin=text).code

    assert (restore(GpuInstance=[]), restore(GpuInstances=[{key.lower(): each for key, each in instance.items()}])) == (
        2,
        0,
    )
    job = bench.job(0, 4)
    misplaced = instance | {"Placement": {"Start": 1, "Size": 2}}
    codes = [restore(GpuInstances=listed) for listed in (None, [misplaced], [instance, instance])]
    assert (codes, restore(UUID="GPU-other"), restore(MigMode="1"), bench.changes()) == ([3, 2, 2], 2, 2, [])
    bench.end(job)
    assert (restore(GpuInstances=[instance | {"ComputeInstances": None}]), bench.layout()[0]) == (0, {"empty": 1})


@pytest.mark.exhaustive
def test_every_generated_label_applies_on_a_mixed_node(node):
    bench = node("a100-40gb,rtx-pro-6000")
    text = bench.ok("generate-config").out
    labels = yaml.safe_load(text)["mig-configs"]
    assert labels["all-1g.5gb.me"] == [{"device-filter": "0x20B010DE"} | entry("all", {"1g.5gb+me": 1})]
    for label in labels:
        bench.ok("apply", "-f", "-", "-c", label, stdin=text)
        bench.ok("assert", "-c", label)
