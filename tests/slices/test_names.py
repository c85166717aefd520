"""Named slices on the simulator: the config, the published files, bound services, CDI devices and pins."""

import json

import pytest
import yaml

from migd.consumers.units import Units
from migd.core.settings import Settings
from migd.gpu.machine import Machine
from migd.state.journal import Journal
from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, config, entry
from tests.support.names import CHAT, LABELS, MIXED, SLICE, bind_chat, job_on, named, places, published, slices
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

SPEC = "/run/cdi/migd.json"


@pytest.fixture
def lab(node):
    bench = node(quirks=["fresh-uuids"])
    bench.labels(**LABELS)
    bench.ok("switch", "lab")
    bench.changes()
    return bench


def uuids(bench):
    return {name: each["uuid"] for name, each in slices(bench).items()}


def cdi_devices(bench):
    spec = json.loads(bench.host.path(SPEC).read_text()) if bench.has(SPEC) else {"devices": []}
    return {each["name"]: [node["path"] for node in each["containerEdits"]["deviceNodes"]] for each in spec["devices"]}


# The config


@pytest.mark.parametrize(
    ("names", "line", "problem"),
    [
        (["../chat: 1g.5gb"], 8, "not a valid name"),
        (["a b: 1g.5gb"], 8, "not a valid name"),
        (["chat@1: 1g.5gb"], 8, "not a valid name"),
        (["chat-: 1g.5gb"], 8, "not a valid name"),
        (["chat%n: 1g.5gb"], 8, "not a valid name"),
        ([f"{'a' * 65}: 1g.5gb"], 8, "longer than 64"),
        (["10gb: 1g.5gb"], 8, "take it for a size"),
        (["chat: big"], 8, "not a profile"),
        (["chat: 1g.5gb", "chat: 3g.20gb"], 9, "chat"),
        (["chat-%i: 1g.5gb", "chat-0: 1g.5gb"], 9, "given twice"),
        (["a: 3g.20gb", "b: 3g"], 9, "more names than slices"),
        (["a: 2g.10gb"], 8, "more names than slices"),
        (["a: 1g.10gb"], 8, "more names than slices"),
        (["a: 3g.20gb@4"], 8, "more names than slices"),
    ],
)
def test_a_bad_name_is_refused_with_its_line(node, names, line, problem):
    bench = node()
    head = "version: v1\nmig-configs:\n  lab:\n  - devices: all\n    mig-enabled: true\n"
    text = f"{head}    mig-devices: {json.dumps(MIXED)}\n    names:\n" + "".join(f"      {each}\n" for each in names)
    result = bench.migd("apply", "-f", bench.write("/lab.yaml", text))
    assert (result.code, bench.changes()) == (2, [])
    assert f"lab.yaml:{line}" in result.err and problem in result.err


@pytest.mark.parametrize("devices", ["all", [0, 1]])
def test_one_entry_serves_many_gpus_only_with_the_index_in_its_names(node, devices):
    bench = node("2xa100-40gb")
    refused = bench.apply(entry(devices, MIXED) | {"names": {"chat": "1g.5gb"}})
    assert (refused.code, "put %i in it" in refused.err, bench.changes()) == (2, True, [])
    assert bench.apply(entry(devices, MIXED) | {"names": {"chat-%i": "1g"}}).code == 0
    by_gpu = [[each["name"] for each in gpu["slices"] if each["name"]] for gpu in bench.status()["gpus"]]
    assert by_gpu == [["chat-0"], ["chat-1"]]


def test_compute_instances_take_names_too(node):
    bench = node()
    assert bench.apply(named({"1c.3g.20gb": 3}, a="1c.3g.20gb", b="1c.3g.20gb")).code == 0
    assert len(set(published(bench).values())) == 2 and published(bench) == uuids(bench)


# What a name keeps


def test_names_are_in_files_the_status_and_the_metrics(lab):
    lab.select("lab", "MIGD_METRICS_FILE=/migd.prom")
    lab.ok("switch", "lab")
    chat, gpu = slices(lab)["chat"], lab.status()["gpus"][0]
    assert lab.lines("/run/migd/names/chat.env") == [f"CUDA_VISIBLE_DEVICES={chat['uuid']}"]
    assert {name: profile for name, (profile, _) in places(lab).items()} == LABELS["lab"][0]["names"]
    assert [each["name"] for each in gpu["slices"]].count(None) == 2
    assert any(line.split()[:2] == ["chat", "1g.5gb"] for line in lab.ok("status").out.splitlines())
    labels = f'name="chat",uuid="{chat["uuid"]}",profile="1g.5gb",gpu="0",gpu_uuid="{gpu["uuid"]}"'
    ids = f'gpu_instance="{chat["gpu_instance"]}",compute_instance="{chat["compute_instance"]}"'
    assert f"migd_slice_name_info{{{labels},{ids}}} 1" in lab.lines("/migd.prom")


def test_the_daemon_adds_and_removes_names_and_changes_no_gpu(lab):
    before = published(lab)
    lab.daemon().ready()
    lab.labels(lab=[named(MIXED, aardvark="1g.5gb", chat="1g.5gb")])
    eventually(lambda: published(lab).keys() == {"aardvark", "chat"})
    assert published(lab)["chat"] == before["chat"] != published(lab)["aardvark"]
    lab.labels(lab=LABELS["plain"])
    eventually(lambda: not published(lab) and not lab.has(SPEC))
    assert lab.changes() == []


def test_a_name_keeps_its_slice_when_another_is_added_by_hand(node):
    bench = node()
    assert bench.apply(named(SEVEN, chat="1g.5gb")).code == 0
    before = published(bench)["chat"]
    assert bench.apply(named(SEVEN, aardvark="1g.5gb", chat="1g.5gb")).code == 0
    assert published(bench)["chat"] == before


def test_a_change_that_is_held_up_renames_nothing_on_any_gpu(node):
    bench = node("2xa100-40gb")
    assert bench.apply(named(SEVEN, chat="1g.5gb"), entry([1], SEVEN)).code == 0
    before = published(bench)
    bench.job(1, 0)
    assert bench.apply(named(SEVEN, other="1g.5gb"), entry([1], {"7g.40gb": 1})).code == 3
    assert published(bench) == before


@pytest.mark.parametrize("start", sampled(range(7), quick=[0, 4]))
def test_the_planner_keeps_the_named_slice_wherever_it_is(node, start):
    bench = node(quirks=["fresh-uuids"])
    assert bench.apply(named({f"1g.5gb@{start}": 1, "1g.5gb": 6}, chat=f"1g.5gb@{start}")).code == 0
    before = published(bench)
    assert bench.apply(named({"1g.5gb": 1, "2g.10gb": 2}, chat="1g.5gb")).code == 0
    assert published(bench) == before == uuids(bench)


def test_a_job_outranks_a_name(node):
    bench = node()
    assert bench.apply(named({"1g.5gb@0": 1, "1g.5gb": 6}, chat="1g.5gb@0")).code == 0
    bench.job(0, 5)
    assert bench.apply(named({"1g.5gb": 1, "3g.20gb": 1}, chat="1g.5gb")).code == 0
    assert places(bench) == {"chat": ("1g.5gb", 5)}


def test_a_new_name_avoids_a_slice_with_a_job(node):
    bench = node()
    bench.seed(BALANCED_AT)
    bench.job(0, 2)
    assert bench.apply(named(BALANCED, chat="1g.5gb")).code == 0
    assert places(bench) == {"chat": ("1g.5gb", 3)}


@pytest.mark.parametrize("broken", [False, True], ids=["selected", "fallback"])
def test_each_name_comes_back_to_its_own_place_at_boot(lab, broken):
    lab.labels(lab=[named(MIXED, aardvark="1g.5gb", chat="1g.5gb")])  # on a blank GPU, aardvark would come first
    lab.ok("switch", "lab")
    before = places(lab)
    if broken:
        lab.write("/etc/migd/config.yaml", "{")
    lab.boot()
    assert (places(lab), published(lab)) == (before, uuids(lab))


def test_a_checkpoint_brings_the_names_of_the_selection_back(lab):
    before, file = places(lab), lab.host.path("/saved.json")
    lab.ok("checkpoint", "-f", file)
    lab.ok("apply", "-c", "all-7g")
    assert published(lab) == {}
    lab.ok("restore", "-f", file)
    assert (places(lab), published(lab)) == (before, uuids(lab))


def test_a_name_moves_to_another_gpu_and_stays_on_one_that_is_not_selected(node):
    bench = node("2xa100-40gb")
    assert bench.apply(named(MIXED, chat="1g.5gb", training="3g.20gb")).code == 0
    before = published(bench)
    assert bench.apply(named(SEVEN, [1], chat="1g.5gb")).code == 0
    assert published(bench)["training"] == before["training"]
    assert published(bench)["chat"] in [each["uuid"] for each in bench.status()["gpus"][1]["slices"]]


def test_plan_warns_only_of_the_names_that_lose_their_uuid(lab):
    def advice(label):
        return [line.split(",")[0] for line in lab.ok("plan", "-c", label, "--json").json["advice"]]

    before = published(lab)
    assert advice("lab") == []
    assert advice("small") == ["the name training will go"]
    assert advice("large") == advice("swapped") == ["the UUID of chat will change", "the name training will go"]
    assert "the UUID of chat will change" in lab.ok("plan", "-c", "large").said
    assert (published(lab), lab.has("/run/migd/closed.json")) == (before, False)


def test_a_stored_name_cannot_become_a_path(lab):
    record = lab.host.path("/run/migd/names.json")
    record.write_text(record.read_text().replace('"chat"', '"../chat"'))
    assert "is not a valid name" in lab.ok("apply", "--mode-only").err
    assert not lab.has("/run/migd/chat.env")


# Services


def test_a_bound_service_runs_on_while_its_slice_stays(lab):
    bind_chat(lab, job_on(lab, "chat"))
    before = published(lab)["chat"]
    lab.ok("switch", "small")
    assert (lab.unit_log(), published(lab)) == ([], {"chat": before})


def test_the_service_the_file_and_the_device_go_before_the_slice_does(lab):
    job = job_on(lab, "chat")
    bind_chat(lab, job)
    gate = lab.gate_in_driver()
    run = lab.start("switch", "large")
    gate.reached()
    assert (lab.active(CHAT), published(lab), cdi_devices(lab)) == (False, {}, {})
    gate.open()
    assert (run.wait().code, lab.active(CHAT), lab.ended_by_units()) == (0, True, [job.pid])
    assert published(lab) == uuids(lab) and slices(lab)["chat"]["profile"] == "3g.20gb"


def test_a_name_that_moves_with_no_change_to_a_gpu_takes_its_service_along(lab):
    bind_chat(lab, job_on(lab, "chat"))
    large_slice = published(lab)["training"]
    lab.ok("switch", "swapped")
    assert lab.unit_log() == [f"stop {SLICE}", f"stop {CHAT}", f"start {SLICE}", f"start {CHAT}"]
    assert (lab.changes(), published(lab)) == ([], {"chat": large_slice})


@pytest.mark.parametrize("label", ["plain", "all-2g", "all-disabled"])
def test_a_service_stays_stopped_until_its_name_returns(lab, label):
    bind_chat(lab, job_on(lab, "chat"))
    lab.unit("proxy.service", Requires=CHAT)
    lab.ok("switch", label)
    lab.ok("apply")
    assert not any(map(lab.active, (SLICE, CHAT, "proxy.service")))
    lab.ok("switch", "lab")
    assert all(map(lab.active, (SLICE, CHAT, "proxy.service")))


def test_a_service_with_no_slice_is_held_back_when_other_units_are_started_with_no_run(lab):
    bind_chat(lab, job_on(lab, "chat"))
    lab.ok("switch", "plain")
    lab.unit("monitor.service", state="inactive")
    with Machine(lab.host, Settings()) as machine, machine.locked():
        journal = Journal(lab.host)
        journal.owe_units([SLICE, CHAT, "monitor.service"])  # as a run leaves it that dies once the name has gone
        Units(machine, journal).start_owed()
    assert lab.active("monitor.service") and not lab.active(CHAT)
    lab.ok("switch", "lab")
    assert lab.active(CHAT)


def test_a_service_that_was_not_running_is_not_started(lab):
    bind_chat(lab, state="inactive")
    lab.ok("switch", "large")
    assert lab.unit_log() == [f"stop {SLICE}", f"start {SLICE}"]


def test_enabled_services_that_came_too_early_start_with_their_name(lab):
    lab.ok("switch", "plain")
    lab.unit(SLICE, state="failed")
    lab.unit(CHAT, state="inactive", Requires=SLICE)
    lab.unit("multi-user.target", Wants="generated.service")
    for kind in ("disabled", "generated"):
        lab.unit(f"{kind}.service", state="inactive", Requires=SLICE)
        with lab.host.systemd.edit() as stored:
            stored["units"][f"{kind}.service"]["UnitFileState"] = kind
    lab.ok("switch", "lab")
    assert lab.unit_log() == [f"start {SLICE}", f"start {CHAT}", "start generated.service"]


@pytest.mark.parametrize("label", ["large", "swapped"])
@pytest.mark.parametrize("unit", [{"Requires": CHAT}, {"Requires": SLICE, "Transient": True}], ids=["far", "transient"])
def test_binding_is_consent_for_that_service_alone(lab, label, unit):
    bind_chat(lab)
    job = job_on(lab, "training")
    lab.unit("other.service", job, **unit)
    before = published(lab)
    result = lab.migd("switch", label)
    assert (result.code, f"PID {job.pid}" in result.err) == (3, True)
    assert (lab.unit_log(), lab.changes(), published(lab)) == ([], [], before)


def test_a_stranger_on_the_named_slice_blocks_and_nothing_stops(lab):
    bind_chat(lab, job_on(lab, "chat"))
    job_on(lab, "chat")
    before = published(lab), cdi_devices(lab)
    assert (lab.migd("switch", "large").code, lab.unit_log()) == (3, [])
    assert (published(lab), cdi_devices(lab)) == before


@pytest.mark.parametrize(("where", "blockers"), [("chat", 0), ("training", 1)])
def test_a_service_that_runs_a_container_answers_only_for_one_on_its_slice(lab, where, blockers):
    bind_chat(lab, lab.holder(), ExecStart="docker run --device migd.local/slice=chat llm")
    job_on(lab, where, cgroup="/system.slice/docker-1.scope")
    assert len(lab.ok("plan", "-c", "all-7g", "--json").json["blockers"]) == blockers


def test_a_job_that_comes_late_cannot_cost_a_running_service_its_slice(node):
    bench = node()
    assert bench.apply(named({"1g.5gb@0": 1, "1g.5gb": 6}, chat="1g.5gb@0")).code == 0
    bind_chat(bench)
    before, gate = published(bench), bench.gate()
    bench.hooks(pre_apply_config=gate.script)
    run = bench.start("apply", "-f", "-", stdin=config(wanted=[named({"1g.5gb": 1}, chat="1g.5gb")]))
    gate.reached()
    bench.job(0, 5)
    gate.open()
    assert (run.wait().code, published(bench), len(bench.placements())) == (3, before, 7)


@pytest.mark.parametrize("step", sampled([0, 3, 6], quick=[1]))
@pytest.mark.parametrize("killed", [False, True], ids=["failure", "crash"])
def test_names_and_services_come_back_with_the_old_layout(lab, step, killed):
    bind_chat(lab)
    before = places(lab)
    if killed:
        lab.kill_at(step, "switch", "large")
        lab.daemon().ready()
    else:
        lab.fault("NOT_SUPPORTED", skip=step)
        assert lab.migd("switch", "large").code == 1
    eventually(lambda: lab.active(CHAT))
    assert (places(lab), published(lab), cdi_devices(lab).keys()) == (before, uuids(lab), before.keys())


def test_a_gpu_that_changed_gets_its_names_although_another_failed(node):
    bench = node("2xa100-40gb")
    assert bench.apply(named(SEVEN, [0, 1], **{"chat-%i": "1g.5gb"})).code == 0
    bench.fault("NOT_SUPPORTED", on="create-gi", gpu=1)
    assert bench.apply(named({"3g.20gb": 2}, [0, 1], **{"chat-%i": "3g.20gb"})).code == 1
    assert {name: profile for name, (profile, _) in places(bench).items()} == {"chat-0": "3g.20gb", "chat-1": "1g.5gb"}


def test_names_whose_slices_vanished_are_withdrawn_before_new_ones_are_made(lab):
    bind_chat(lab)
    lab.sim.load_driver()
    gate = lab.gate_in_driver()
    run = lab.start("apply")
    gate.reached()
    assert (lab.active(CHAT), published(lab), cdi_devices(lab)) == (False, {}, {})
    gate.open()
    assert (run.wait().code, lab.active(CHAT), published(lab)) == (0, True, uuids(lab))


# Containers


def nvidias_spec(bench, path="/var/run/cdi/nvidia.yaml", version="0.7.0", kind="nvidia.com/gpu"):
    edits = {"env": ["NVIDIA_VISIBLE_DEVICES=void"], "mounts": [{"hostPath": path, "containerPath": "/lib/cuda"}]}
    bench.write(path, yaml.safe_dump({"cdiVersion": version, "kind": kind, "devices": [], "containerEdits": edits}))
    return edits


def test_each_name_is_a_cdi_device_with_the_files_of_its_slice_alone(lab):
    parent = f"/dev/nvidia{lab.card()['minor']}"
    assert cdi_devices(lab) == {name: [parent, *each["files"]] for name, each in slices(lab).items()}
    lab.ok("apply", env={"MIGD_CDI": "no"})
    assert (lab.has(SPEC), published(lab)) == (False, uuids(lab))


@pytest.mark.parametrize("command", ["apply", "refresh-cdi"])
def test_the_spec_has_the_shared_edits_and_the_version_of_nvidias(lab, command):
    nvidias_spec(lab, "/etc/cdi/nvidia.yaml")
    nvidias_spec(lab, "/var/run/cdi/k8s.yaml", kind="management.nvidia.com/gpu")
    lab.write("/var/run/cdi/broken.yaml", "kind: nvidia.com/gpu\n{")
    edits = nvidias_spec(lab)
    assert "broken.yaml" in lab.ok(command).err
    spec = json.loads(lab.host.path(SPEC).read_text())
    assert (spec["kind"], spec["cdiVersion"], spec["containerEdits"]) == ("migd.local/slice", "0.7.0", edits)


def test_a_refresh_does_not_bring_back_the_devices_of_a_half_changed_gpu(lab):
    lab.kill_at(3, "switch", "large")
    lab.ok("refresh-cdi")
    assert cdi_devices(lab) == {}


# Pins, export and suggest


def test_a_pin_moves_an_instance_and_assert_knows(node):
    bench = node()
    bench.seed({4: "3g.20gb"})
    pinned = entry("all", {"3g.20gb@0": 1})
    result = bench.migd("assert", "-f", "-", stdin=config(wanted=[pinned]))
    assert (result.code, "not where they are pinned" in result.said) == (1, True)
    assert (bench.apply(pinned).code, bench.placements()) == (0, {0: "3g.20gb"})


@pytest.mark.parametrize(
    ("layout", "problem"),
    [
        ({"3g.20gb@1": 1}, "may start at 0, 4"),
        ({"3g.20gb@0": 1, "1g.5gb@2": 1}, "overlap"),
        ({"3g.20gb@4": 2}, "at most 1"),
        ({"3g.20gb@x": 1}, "after '@' comes"),
        ({"1g.5gb@0": 1, "4g.20gb": 1}, "they would without the pins"),
    ],
)
def test_a_pin_that_cannot_hold_says_why(node, layout, problem):
    bench = node()
    result = bench.apply(entry("all", layout))
    assert (result.code, problem in result.said, bench.changes()) == (2, True, [])


def test_exported_pins_give_another_node_the_same_placements(node):
    source, copy = node(), node()
    source.seed({0: ("3g.20gb", [(0, 0), (0, 1)]), 5: "1g.5gb"})
    assert "@" not in source.ok("export").out
    copy.ok("apply", "-f", "-", stdin=source.ok("export", "--pins").out)
    assert (copy.placements(), copy.layout()) == (source.placements(), source.layout())


@pytest.mark.parametrize("flags", [[], ["--pins"], ["-o", "json"]], ids=str)
def test_applying_an_export_keeps_every_name_on_its_slice(lab, flags):
    bind_chat(lab)
    before = published(lab)
    lab.ok("apply", "-f", "-", stdin=lab.ok("export", *flags).out)
    assert published(lab) == before
    assert lab.unit_log() == []


def test_an_export_with_no_names_has_only_the_keys_of_mig_parted(lab):
    lab.ok("switch", "plain")
    (exported,) = yaml.safe_load(lab.ok("export").out)["mig-configs"]["current"]
    assert exported.keys() == {"devices", "mig-enabled", "mig-devices"}


def test_export_has_short_types_for_slurm_only(lab):
    assert "Type=3g.20gb " in lab.ok("export", "-o", "gres", "--short-types").out
    assert "Type=3g.20gb " not in lab.ok("export", "-o", "gres").out
    assert [lab.migd("export", *flags).code for flags in (["--short-types"], ["-o", "gres", "--pins"])] == [2, 2]


@pytest.mark.parametrize(
    ("gpus", "names"),
    [
        ("a100-40gb", {"big", "chat-1", "chat-2"}),
        ("a100-40gb,h100-80gb", {"big-0", "chat-0-1", "chat-0-2", "big-1", "chat-1-1", "chat-1-2"}),
    ],
)
def test_suggest_names_the_needs_on_request(node, gpus, names):
    bench, needs = node(gpus), ("suggest", "big=20gb", "chat=5gb*2", "5gb")
    assert "names" not in bench.ok(*needs).out
    bench.ok("apply", "-f", "-", stdin=bench.ok(*needs, "--names").out)
    assert published(bench).keys() == names


@pytest.mark.parametrize("needs", [["my model=5gb"], ["a=5gb*2", "a-1=5gb"]])
def test_suggest_refuses_needs_that_cannot_be_names(node, needs):
    bench = node()
    assert [bench.migd("suggest", *needs, *flags).code for flags in ([], ["--names"])] == [0, 2]


# With rolls, `set` and `undo`


@pytest.mark.parametrize("label", ["swapped", "plain"])
def test_other_names_by_hand_are_not_the_selection(lab, label):
    before = published(lab)
    daemon = lab.daemon()
    daemon.says("in place")
    assert "not saved" in lab.ok("apply", "-c", label).said
    daemon.says("by hand")
    assert not lab.changes() and lab.status()["state"] == "manual" and published(lab) != before
    lab.ok("apply")
    assert lab.status()["state"] == "in-place" and published(lab) == before


def test_names_that_nobody_has_given_yet_are_not_in_place(lab):
    lab.select("swapped")
    assert lab.status()["state"] == "pending"


def test_a_bound_service_follows_a_roll_an_undo_and_a_set_round_a_lease(node):
    bench = node("2xa100-40gb", quirks=["fresh-uuids"])
    bench.host.path("/proc/locks").symlink_to("/proc/locks")
    bench.labels(
        old=[named(MIXED, [0], chat="1g.5gb"), named(MIXED, [1], web="3g.20gb")],
        new=[named({"3g.20gb": 2}, [0], chat="3g.20gb"), named(SEVEN, [1], web="1g.5gb")],
    )
    bench.ok("switch", "old")
    bind_chat(bench)
    before, web = places(bench), published(bench)["web"]
    job = bench.start("run", "web", "--", "sh", "-c", "echo leased; exec sleep 3600")
    eventually(lambda: job.text(1))

    assert bench.migd("switch", "new", "--rolling").code == 3
    assert places(bench)["chat"][0] == "3g.20gb" and f"stop {CHAT}" in bench.unit_log() and bench.active(CHAT)
    bench.ok("undo")
    assert bench.migd("set", "1", "7g.40gb").code == 3
    bench.ok("set", "0", "7g.40gb")
    assert not bench.active(CHAT)
    bench.ok("undo")
    assert places(bench) == before and bench.active(CHAT) and bench.status()["state"] == "in-place"
    assert published(bench)["web"] == web and not job.ended()
