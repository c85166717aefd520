"""What earlier releases stored still opens. 0.1.0 wrote stored/v1, and the other folders name their release."""

import json
import re
import shutil
from pathlib import Path

import pytest

from migd.core import labels
from migd.formats import config
from migd.system import sysfs
from tests.support.harness import SEVEN, THIRDS, entry
from tests.support.names import CHAT, SLICE, bind_chat, published
from tests.support.waiting import eventually

STORED = Path(__file__).with_name("stored") / "v1"
MINE = {"3g.20gb": 1, "1g.5gb": 3}
MINE_AT = {0: "3g.20gb", 4: "1g.5gb", 5: "1g.5gb", 6: "1g.5gb"}
EVERY_KIND = """[
  {devices: [0, 2-3, "3b:00.0", GPU-00000000-0000-0000-0000-000000000000], mig-enabled: true,
   device-filter: [0x20B010DE, "0x233010DE:0x134F10DE"], mig-devices: {1c.3g: 2, 1g.5gb+me: 1}},
  {devices: 7, mig-enabled: true, mig-devices: {}}]"""


def upgraded(node, name, **traits):
    """A node as that release left it, with the driver still loaded."""
    bench = node("2xa100-40gb", **traits)
    bench.labels(mine=[entry("all", MINE)])
    bench.select("mine")
    shutil.copytree(STORED / name, bench.host.root, dirs_exist_ok=True)
    applied = bench.host.path("/run/migd/applied.json")
    if applied.exists():
        applied.write_text(json.dumps(json.loads(applied.read_text()) | {"driver": sysfs.driver_identity(bench.host)}))
    return bench


@pytest.mark.parametrize(
    ("label", "body", "fingerprint"),
    [
        ("all-balanced", None, "7dff310ee9abfc60"),
        ("mine", json.dumps([entry("all", MINE)]), "cedce49fd09491e0"),
        ("größe", json.dumps([entry("all", None)]), "fb7e54c740b0ab09"),
        ("mine", EVERY_KIND, "cadb03eb8ee96568"),
        ("one", json.dumps([entry([1], {"2g": 3})]), "1c943e1e4bf55b10"),
    ],
)
def test_fingerprints_keep_their_values(label, body, fingerprint):
    known = config.parse([("f", f"mig-configs: {{{label}: {body}}}".encode())]) if body else {}
    assert labels.find(label, known).fingerprint == fingerprint


def test_a_manual_apply_still_stands(node):
    bench = upgraded(node, "manual")
    bench.seed(dict.fromkeys((0, 2, 4), "2g.10gb"))
    daemon = bench.daemon().ready()
    daemon.says("all-2g.10gb was applied by hand")
    assert (bench.changes(), bench.layout(), "warning" in daemon.text()) == ([], [THIRDS] * 2, False)


@pytest.mark.parametrize("conf", ["MIGD_SELECTED_CONFIG=mine", "MIGD_SELECTED_CONFIG=mien"])
def test_the_last_good_placements_return_at_boot(node, conf):
    bench = upgraded(node, "manual")
    bench.write("/etc/migd.conf", conf)
    bench.sim.reboot()
    bench.daemon().ready()
    assert bench.placements(0) == bench.placements(1) == MINE_AT


@pytest.mark.parametrize("conf", ["MIGD_SELECTED_CONFIG=mine", "# nothing is selected"])
def test_a_killed_runs_gpu_unit_and_drain_are_all_seen_to(node, conf):
    bench = upgraded(node, "killed")
    bench.write("/etc/migd.conf", conf)
    bench.seed({0: "2g.10gb"}, 0)
    bench.seed(MINE_AT, 1)
    bench.unit("nvidia-dcgm.service", state="inactive")
    bench.hooks(post_apply="echo told of $MIGD_RUN_GPUS >>log", undrain="echo undrained >>log")
    bench.daemon().ready()
    eventually(lambda: not bench.has("/var/lib/migd/drained.json"))
    assert (bench.layout(), bench.unit_log()) == ([MINE] * 2, ["start nvidia-dcgm.service"])
    assert (bench.lines("/log"), bench.has("/var/lib/migd/journal.json")) == (["told of 0", "undrained"], False)


def test_a_reboot_that_was_tried_is_not_tried_again(node):
    bench = upgraded(node, "rebooted", passthrough=True)
    bench.booting()
    daemon = bench.daemon(MIGD_ALLOW_REBOOT="yes").ready()
    assert (bench.unit_log(), "a reboot has been tried" in daemon.text()) == ([], True)


@pytest.fixture
def mid_roll(node):
    """`switch all-1g.5gb --rolling --wait` had changed GPU 0, and was killed while it waited behind its drain."""
    bench = node("2xa100-40gb")
    bench.labels(mine=[entry("all", MINE) | {"names": {"big-%i": "3g.20gb"}}])
    bench.select("all-1g.5gb")
    bench.hooks(drain="true", undrain="echo undrained >>log")
    bench.seed(dict.fromkeys(range(7), "1g.5gb"), 0)
    bench.seed(MINE_AT, 1)
    stored = STORED.with_name("v1-0.2.0") / "rolling"
    for path in stored.rglob("*.json*"):
        bench.write(str(path.relative_to(stored)), path.read_text().replace("/srv/node", str(bench.host.root)))
    return bench


def test_a_roll_and_its_drain_are_finished(mid_roll, quick):
    job = mid_roll.job(1, 0)
    daemon = mid_roll.daemon()
    daemon.says("still to change: GPU 1")
    assert [slice_["name"] for slice_ in mid_roll.status()["gpus"][1]["slices"]] == ["big-1", None, None, None]
    mid_roll.end(job)
    eventually(lambda: mid_roll.lines("/log") == ["undrained"])
    assert mid_roll.layout() == [SEVEN] * 2
    assert "warning: ignoring" not in daemon.text()
    assert [change["who"] for change in mid_roll.ok("history", "--json").json["changes"]] == ["ada (migd switch)"] * 2


def test_an_undo_point_brings_back_its_placements_and_names(mid_roll):
    mid_roll.ok("undo")
    assert mid_roll.placements(0) == mid_roll.placements(1) == MINE_AT
    assert mid_roll.has("/run/migd/names/big-0.env")


def left_by_0_3_0(bench, name):
    """With the driver still loaded."""
    stored, driver = STORED.with_name("v1-0.3.0") / name, f'"{sysfs.driver_identity(bench.host)}"'
    for path in filter(Path.is_file, stored.rglob("*")):
        text = re.sub(r'("(?:driver|begun)": )"\d+"', rf"\g<1>{driver}", path.read_text())
        bench.write(str(path.relative_to(stored)), text)


def test_a_pool_a_failed_unit_and_one_that_waits_for_its_name_are_all_known(node):
    bench = node("3xa100-40gb")
    chat = entry([0], {"3g": 1}) | {"names": {"chat": "3g"}}
    bench.labels(lab=[chat, entry([1], {}) | {"pool": True}, entry([2], SEVEN)])
    for gpu, placements in enumerate([{0: "7g.40gb"}, {}, dict.fromkeys(range(7), "1g.5gb")]):
        bench.seed(placements, gpu)
    bench.unit("nvidia-dcgm.service", state="failed")
    bind_chat(bench, state="inactive")
    bench.unit(SLICE, state="inactive")
    left_by_0_3_0(bench, "lab")

    status = bench.migd("status", "--json")
    assert "warning" not in status.err
    assert [each["kind"] for each in status.json["conditions"]] == ["unit-down"]
    assert [len(gpu["slices"]) for gpu in status.json["gpus"] if gpu["pool"]] == [1]
    bench.ok("undo")
    assert "chat" in published(bench)
    assert bench.active(CHAT)
    assert bench.active("nvidia-dcgm.service")


def test_a_card_that_a_switch_wrote_off_is_not_missed_and_an_index_still_counts_it(node):
    bench = node("3xa100-40gb")
    bench.unplug(0)
    left_by_0_3_0(bench, "written-off")
    bench.boot().says("in place")
    assert bench.layout() == [THIRDS, None]
