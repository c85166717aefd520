"""`migd set`: some GPUs change for good, and the others stay as the selection says."""

import pytest

from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, config, entry
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

OWN = "/etc/migd/config.d/migd-set.yaml"
MIXED = {"4g.20gb": 1, "2g.10gb": 1, "1g.5gb": 1}


@pytest.fixture
def bench(node):
    made = node("3xa100-40gb")
    made.ok("switch", "all-balanced")
    made.changes()
    return made


def etc(bench):
    return {path: path.read_bytes() for path in bench.host.path("/etc").rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "profiles", sampled(["4g.20gb,2g.10gb,19", "5,14,19", "MIG 4g.20gb, 2G.10GB ,1g", "5:0,14@4,19"], quick=[0, 3])
)
def test_it_changes_one_gpu_and_lasts(bench, profiles):
    result = bench.ok("set", "1", profiles, "--json").json
    assert (result["label"], result["changed_gpus"], result["saved"]) == ("all-balanced-set1", [1], True)
    assert bench.layout() == [BALANCED, MIXED, BALANCED]
    bench.boot().says("all-balanced-set1: in place")
    assert bench.layout() == [BALANCED, MIXED, BALANCED]


def test_sets_add_up_and_one_that_changes_nothing_writes_nothing(bench):
    bench.ok("set", "1-2", "off")
    bench.ok("set", bench.card(2)["address"], "on")
    assert bench.layout() == [BALANCED, None, {}]
    before = etc(bench)
    assert bench.ok("set", "1", "off", "--json").json["changed"] is False
    assert etc(bench) == before


def test_the_administrators_file_and_what_it_says_of_the_others_stay(bench):
    pinned = entry([bench.card(0)["uuid"]], {"3g.20gb@0": 1, "1g.5gb": 2}) | {"names": {"chat": "1g.5gb"}}
    file = bench.labels(site=[pinned | {"device-filter": "0x20B010DE"}, entry([1], SEVEN)])
    bench.ok("switch", "site")
    text, name = file.read_bytes(), bench.lines("/run/migd/names/chat.env")
    bench.changes()
    result = bench.ok("set", "1", "off")
    assert "overridden" not in result.said
    assert (file.read_bytes(), bench.lines("/run/migd/names/chat.env")) == (text, name)
    assert {gpu for _, gpu in bench.changes()} == {1}
    assert bench.ok("plan", "--json").json["untouched"] == [2]
    assert all(word in bench.host.path(OWN).read_text() for word in ("3g.20gb@0", bench.card(0)["uuid"], "0x20B010DE"))


def test_a_name_stays_if_its_kind_of_slice_does(bench):
    bench.labels(site=[entry([0], BALANCED) | {"names": {"big": "3g.20gb", "middle": "2g.10gb"}}])
    bench.ok("switch", "site")
    big = bench.lines("/run/migd/names/big.env")
    bench.ok("set", "0", "3g.20gb,1g.5gb")
    assert (bench.lines("/run/migd/names/big.env"), bench.has("/run/migd/names/middle.env")) == (big, False)


def test_it_warns_of_each_name_that_it_drops_and_of_no_other(bench):
    bench.labels(site=[entry([0], BALANCED) | {"names": {"big": "3g.20gb", "middle": "2g.10gb"}}])
    bench.ok("switch", "site")
    said = bench.ok("set", "0", "9,19", "--dry-run").err
    assert "drops the name 'middle'" in said
    assert "drops the name 'big'" not in said
    assert "drops the name" not in bench.migd("set", "0", "4g,4g").err
    said = bench.ok("set", "0", "off").err
    assert said.index("drops the name 'big'") < said.index("changed GPU 0")


def test_ids_and_the_names_beside_them_outlast_a_driver_that_renames_the_profiles(node):
    bench = node("gb300")
    bench.labels(site=[entry([0], {"3g.139gb": 1}) | {"names": {"chat": "3g.139gb"}}])
    bench.ok("switch", "site")
    chat = bench.lines("/run/migd/names/chat.env")
    bench.ok("set", "0", "9,3x19")
    assert bench.lines("/run/migd/names/chat.env") == chat
    bench.ok("check", bench.host.path(OWN), "--gpus", "gb300-252gb")


def test_a_name_beside_an_id_keeps_its_size_where_that_tells_two_profiles_apart(bench):
    bench.labels(site=[entry([0], {"1g.10gb": 1}) | {"names": {"chat": "1g.10gb"}}])
    bench.ok("switch", "site")
    bench.ok("set", "0", "15,19")
    assert "chat: 1g.10gb" in bench.host.path(OWN).read_text()


def test_a_colon_stays_a_pin_and_says_how_to_ask_for_a_count(bench):
    said = bench.ok("set", "0", "1g.5gb:", "4").said
    assert bench.placements() == {4: "1g.5gb"}
    assert "is a pin" in said
    assert "4x1g.5gb" in said
    assert "is a pin" not in bench.ok("set", "0", "1g.5gb@4").said


def test_with_no_selection_the_other_gpus_are_taken_as_they_are(node):
    bench = node("4xa100-40gb,t4")
    bench.seed({1: "1g.5gb", 4: ("3g.20gb", [(1, 0), (0, 2)])}, 0)
    bench.apply(entry([3], {"2g.10gb": 1}) | {"names": {"chat": "2g.10gb"}, "pool": True})
    before = bench.layout(), bench.placements(0), bench.lines("/run/migd/names/chat.env")
    result = bench.ok("set", "1", "7g.40gb", "--json")
    assert (result.json["label"], result.json["changed_gpus"]) == ("custom-set1", [1])
    assert "warning" not in result.err
    before[0][1] = {"7g.40gb": 1}
    bench.boot()
    assert (bench.layout(), bench.placements(0), bench.lines("/run/migd/names/chat.env")) == before
    assert [gpu["after"]["pool"] for gpu in bench.ok("plan", "--json").json["gpus"]] == [False, False, False, True]


def test_with_no_selection_a_gpu_that_no_label_could_keep_is_left_out_and_alone(node):
    bench = node("5xa100-40gb")
    bench.seed({0: ("2g.10gb", []), 4: "3g.20gb"}, 1)
    bench.set(2, pending=True)
    bench.set(3, lost=True)
    bench.write("/etc/migd.conf", "MIGD_IGNORE_GPUS=4\n")
    said = bench.ok("set", "0", "7g").err
    assert {gpu for _, gpu in bench.changes()} == {0}
    assert said.count("is left out of the new label") == 2
    assert "devices: [0]\n" in bench.host.path(OWN).read_text()
    assert bench.host.path(OWN).read_text().count("- devices") == 1


def test_with_no_selection_a_half_done_gpu_is_taken_as_it_was(node):
    bench = node("2xa100-40gb")
    bench.seed(BALANCED_AT, 0)
    bench.kill_at(2, "apply", "-f", "-", stdin=config(other=[entry([0], {"7g.40gb": 1})]))
    assert bench.ok("set", "1", "off", "--dry-run", "--json").json["gpus"][0]["after"]["devices"] == BALANCED


def test_with_no_selection_and_mode_only_it_takes_only_the_others_modes(node):
    bench = node("2xa100-40gb")
    bench.seed(BALANCED_AT, 0)
    bench.write("/etc/migd.conf", "MIGD_MODE_ONLY=yes\n")
    bench.ok("set", "1", "on")
    assert "devices: [0, 1]" in bench.host.path(OWN).read_text()
    assert bench.layout() == [BALANCED, {}]


def test_it_makes_a_gpu_a_pool_and_fixed_again(bench):
    def pools():
        return [gpu["before"]["pool"] for gpu in bench.ok("plan", "--json").json["gpus"]]

    bench.ok("set", "2", "pool")
    assert (bench.layout(), pools()) == ([BALANCED, BALANCED, {}], [False, False, True])
    assert bench.ok("set", "2", "Pool", "--json").json["label"] == "all-balanced-set1"
    bench.ok("set", "2", "on")
    assert pools() == [False] * 3


def test_a_label_that_leaves_out_a_gpu_with_slices_gets_a_warning(bench):
    bench.labels(one=[entry([1], SEVEN)])
    warning = "warning: label 'one' leaves out GPUs 0, 2, whose slices it will not bring back at boot"
    assert warning in bench.ok("plan", "-c", "one").err
    assert warning in bench.ok("switch", "one").err
    bench.ok("set", "0", "off")
    bench.select("one", "MIGD_IGNORE_GPUS=2")
    assert bench.ok("plan", "--json").json["warnings"] == []


@pytest.mark.parametrize(
    ("gpus", "profiles", "cause"),
    [
        ("1", "4g.20gb,4g.20gb", "GPU 1"),
        ("1", "77", "no profile with the id 77"),
        ("1", "3g.40gb", "use 3g.20gb"),
        ("1", "3g20gb", "did you mean '3g.20gb'"),
        ("1", "3g.20gb@1", "GPU 1"),
        ("1", "", "is not a profile"),
        ("1", "19," * 100, "more than 64"),
        ("1", "2x3g@0", "is one placement"),
        ("1", "19*65", "more than 64"),
        ("1", "0x1g.5gb", "asks for no slice"),
        ("1", "1g.5gb 5", "a count or a profile's id"),
        ("1", "2 off", "stands alone"),
        ("1", "19,pool", "stands alone"),
        ("1", "10gb", "it is a size"),
        ("1", "1g.5gb:7", "write 7x1g.5gb"),
        ("2-3", "off", "no GPU 3"),
        ("0000:99:00.0", "off", "no GPU 0000:99:00.0"),
        ("one", "off", "must be indexes"),
        (" ", "off", "name the GPUs"),
    ],
)
def test_what_cannot_be_changes_no_gpu_and_no_file(bench, gpus, profiles, cause):
    before = etc(bench)
    result = bench.migd("set", gpus, profiles)
    assert (result.code, bench.changes(), etc(bench)) == (2, [], before)
    assert cause in result.said and "migd-set.yaml" not in result.said


@pytest.mark.parametrize("settings", [[], ["MIGD_ROLLING=yes"]])
def test_what_is_blocked_changes_no_gpu_and_no_file(bench, settings):
    bench.select("all-balanced", *settings)
    bench.job(1, 4)
    before = etc(bench)
    assert (bench.migd("set", "0-1", "off").code, bench.changes(), etc(bench)) == (3, [], before)
    bench.ok("set", "0", "off")


def test_what_fails_is_not_saved(bench):
    before = etc(bench)
    bench.fault("UNKNOWN", skip=8, times=2)
    assert (bench.migd("set", "1", "7g").code, bench.layout(), etc(bench)) == (1, [BALANCED] * 3, before)


def test_a_dead_card_elsewhere_is_refused_before_anything_changes(bench):
    bench.set(2, lost=True)
    before, result = etc(bench), bench.migd("set", "0", "off")
    assert (result.code, bench.changes(), etc(bench)) == (2, [], before)
    assert "MIGD_IGNORE_GPUS" in result.said


def test_one_that_fails_after_its_first_gpu_goes_back_and_says_that_it_is_not_saved(bench):
    bench.fault("UNKNOWN", skip=12, times=2)
    assert "is not saved" in bench.migd("set", "0-1", "7g").said
    assert (bench.layout()[:2], bench.status()["state"]) == ([BALANCED] * 2, "in-place")


def test_with_mode_only_it_takes_only_on_or_off(bench):
    bench.select("all-balanced", "MIGD_MODE_ONLY=yes")
    assert (bench.migd("set", "0", "7g").code, bench.changes()) == (2, [])
    assert (bench.migd("set", "0", "pool").code, bench.changes()) == (2, [])
    bench.ok("set", "0", "off")
    assert bench.layout() == [None, BALANCED, BALANCED]


def test_a_dry_run_draws_the_plan(bench):
    before = etc(bench)
    planned = bench.ok("set", "1", "7g", "--dry-run", "--json").json
    assert [each["changes"] for each in planned["gpus"]] == [False, True, False]
    assert (bench.changes(), etc(bench)) == ([], before)


def test_it_goes_ahead_in_the_middle_of_a_roll(bench):
    job = bench.job(0, 4)
    bench.migd("switch", "all-1g", "--rolling")
    assert (bench.migd("set", "2", "off").code, bench.layout()) == (3, [BALANCED, SEVEN, None])
    bench.end(job)
    bench.daemon().ready()
    assert bench.layout() == [SEVEN, SEVEN, None]


def test_two_at_once_both_last(bench):
    gate = bench.gate_in_driver()
    first = bench.start("set", "0", "7g")
    gate.reached()
    second = bench.start("set", "1", "off")
    gate.open()
    assert (first.wait().code, second.wait().code) == (0, 0)
    bench.boot()
    assert bench.layout() == [{"7g.40gb": 1}, None, BALANCED]


def test_the_file_keeps_only_the_latest_labels(bench):
    for number in range(12):
        bench.ok("set", "0", ",".join(["19"] * (number % 2 + 1)))
    labels = bench.ok("list", "--names").out.split()
    assert [each for each in labels if "-set" in each] == [f"all-balanced-set{number}" for number in range(3, 13)]


def test_a_file_of_that_name_which_is_not_migds_is_left_alone(bench):
    file = bench.write(OWN, "version: v1\nmig-configs: {}\n")
    result = bench.migd("set", "0", "off")
    assert (result.code, file.read_text(), bench.changes()) == (2, "version: v1\nmig-configs: {}\n", [])


def test_it_refuses_while_the_selection_is_broken(bench):
    bench.select("all-balance")
    assert (bench.migd("set", "0", "off").code, bench.changes()) == (2, [])


def test_a_first_one_that_waits_takes_the_other_gpus_as_they_are_by_then(node, quick):
    bench = node("2xa100-40gb")
    bench.seed({0: "7g.40gb"})
    job = bench.job(0, 0)
    run = bench.start("set", "0", "off", "--wait")
    eventually(lambda: "waiting:" in run.text())
    bench.seed({0: "3g.20gb"}, 1)
    bench.end(job)
    assert run.wait().code == 0
    assert bench.placements(1) == {0: "3g.20gb"}
