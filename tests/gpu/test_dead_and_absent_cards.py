"""Cards that are dead, retired or gone, and what `status` can know without root."""

import os
import shutil

import pytest

from tests.support.harness import BALANCED, SEVEN, THIRDS, entry
from tests.support.sweeps import sampled

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def bench(node):
    made = node("3xa100-40gb")
    made.ok("switch", "all-balanced")
    made.changes()
    return made


@pytest.mark.parametrize("by", sampled(["address", "uuid", "index"]))
def test_a_node_with_an_ignored_dead_card_is_well(bench, by):
    bench.set(1, lost=True)
    daemon = bench.daemon().ready()
    assert bench.migd("status").code == 1
    bench.select("all-balanced", f"MIGD_IGNORE_GPUS={bench.card(1).get(by, 1)}")
    daemon.says("in place")
    daemon.stop()
    bench.ok("switch", "all-1g")
    assert bench.layout() == [SEVEN, BALANCED, SEVEN]
    assert [gpu["ignored"] for gpu in bench.status()["gpus"]] == [False, True, False]
    assert "lost, ignored" in bench.ok("status").said
    for command in ("doctor", "plan", "assert", "export", "export -o gres"):
        bench.ok(*command.split())


def test_no_command_touches_an_ignored_card(bench, tmp_path):
    bench.ok("checkpoint", "-f", tmp_path / "before")
    bench.ok("switch", "all-2g")
    bench.select("all-2g", "MIGD_IGNORE_GPUS=0,2")
    bench.changes()
    for command in ("undo", "switch all-1g", f"restore -f {tmp_path}/before", "set all off", "apply -c all-1g"):
        bench.ok(*command.split())
    assert bench.migd("set", "0", "off").code == 2
    assert {gpu for _, gpu in bench.changes()} == {1}


def test_an_ignored_card_is_left_out_of_a_shared_reset(node):
    bench = node("3xa100-40gb", manual_reset=True, nvswitch=True)
    bench.write("/etc/migd.conf", "MIGD_IGNORE_GPUS=2")
    bench.migd("switch", "all-1g")  # whether the rest can be reset without it is the driver's to say
    assert (bench.card(2)["resets"], [gpu for _, gpu in bench.changes() if gpu == 2]) == (0, [])


def test_a_half_done_card_that_is_ignored_is_owed_nothing(bench):
    bench.kill_at(2, "switch", "all-1g")
    bench.set(0, lost=True)
    bench.select("all-balanced", "MIGD_IGNORE_GPUS=0")
    bench.daemon().ready().says("in place")
    assert not bench.has("/var/lib/migd/journal.json")


def test_set_keeps_an_ignored_cards_share_for_the_day_it_is_back(bench):
    bench.set(1, lost=True)
    bench.select("all-2g", "MIGD_IGNORE_GPUS=1")
    bench.ok("set", "0", "off")
    bench.set(1, lost=False)
    bench.select("all-2g-set1")
    bench.boot()
    assert bench.layout() == [None, THIRDS, THIRDS]


def test_a_card_that_has_left_the_bus_is_reported_at_every_boot(bench):
    card = bench.unplug(1)
    for _ in range(2):
        bench.boot().says("absent from the bus")
        status = bench.migd("status", "--json")
        assert (status.code, status.json["ready"], bench.layout()) == (1, True, [BALANCED] * 2)
        assert status.json["absent"] == [{"address": card["address"], "uuid": card["uuid"], "ignored": False}]
    doctor = bench.migd("doctor")
    assert (doctor.code, f"MIGD_IGNORE_GPUS={card['address']}" in doctor.said) == (1, True)

    bench.tidy()
    bench.select("all-balanced", f"MIGD_IGNORE_GPUS={card['uuid']}")
    assert "it is ignored" in bench.ok("status").said


def test_an_index_goes_on_meaning_the_card_that_has_left(bench):
    bench.select("all-balanced", "MIGD_IGNORE_GPUS=1")
    bench.unplug(1)
    bench.boot()
    for label, layout in (("all-1g", SEVEN), ("all-2g", THIRDS)):
        bench.ok("switch", label)
        assert bench.layout() == [layout] * 2
    bench.ok("status", "--wait")


@pytest.mark.parametrize("by", sampled(["address", "uuid"], quick=[1]))
def test_only_forget_writes_a_card_off(bench, by):
    card = bench.unplug(0)
    bench.ok("switch", "all-balanced")
    assert [kind for kind, _ in bench.conditions()] == ["gpu-absent"]
    renumbered = bench.ok("forget", card[by].upper(), "--json").json["renumbered"]
    assert [(each["before"], each["after"]) for each in renumbered] == [(1, 0), (2, 1)]
    assert bench.ok("status", "--json").json["absent"] == []
    assert card["address"] in bench.ok("history").said
    assert bench.changes() == []


@pytest.mark.parametrize(
    ("card", "said"), [(None, "is here"), ("0", "by its PCI address"), ("0000:ee:00.0", "remembers no card")]
)
def test_only_a_card_that_has_left_can_be_forgotten(bench, card, said):
    bench.set(1, lost=True)
    result = bench.migd("forget", card or bench.card(1)["address"])
    assert result.code == 2
    assert said in result.err


@pytest.mark.parametrize("ignored", [0, 1], ids=["the absent card", "a later one"])
def test_a_card_is_not_forgotten_while_an_ignored_index_counts_on_it(bench, ignored):
    bench.select("all-balanced", f"MIGD_IGNORE_GPUS={ignored}")
    result = bench.migd("forget", bench.unplug(0)["address"])
    assert result.code == 2
    assert "MIGD_IGNORE_GPUS would say something else" in result.err


def test_a_node_whose_cards_are_all_forgotten_is_well(node):
    bench = node()
    bench.ok("switch", "all-1g")
    address = bench.unplug(0)["address"]
    bench.sim.load_driver(False)
    bench.ok("forget", address)
    assert bench.status()["state"] == "no-gpu"


def test_cards_at_other_addresses_are_no_loss(bench):
    bench.write("/var/lib/migd/cards.json", '{"version": 1, "uuids": {"0001:00:00.0": "GPU-0", "0002:00:00.0": ""}}')
    assert bench.ok("status", "--json").json["absent"] == []


def test_a_slip_in_the_list_is_pointed_out(bench):
    bench.select("all-balanced", "MIGD_IGNORE_GPUS=7")
    assert all("lists 7, and this node has no such GPU" in bench.ok(each).said for each in ("status", "doctor"))
    bench.select("all-balanced", "MIGD_IGNORE_GPUS=second")
    assert "MIGD_IGNORE_GPUS must be indexes" in bench.migd("switch", "all-1g").said
    assert bench.changes() == []


@pytest.mark.parametrize("mishap", ["lost", "emptied"])
def test_what_status_sees_without_root_counts(bench, monkeypatch, mishap):
    bench.set(1, lost=True) if mishap == "lost" else bench.seed({}, 1)
    monkeypatch.setattr(bench.host, "simulated", False)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    status = bench.migd("status", "--json")
    assert status.code == 1
    assert not status.json["ready"]
    assert "GPU 1" in status.json["reason"]


def test_status_without_root_does_not_call_a_busy_slice_idle(bench, monkeypatch):
    job = bench.job(0, 4)
    monkeypatch.setattr(bench.host, "simulated", False)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert [user["pid"] for slice_ in bench.status()["gpus"][0]["slices"] for user in slice_["users"]] == [job.pid]

    bench.fault("NO_PERMISSION", on="init", times=10**6)
    assert {slice_["users"] for gpu in bench.status()["gpus"] for slice_ in gpu["slices"]} == {None}
    assert "who uses them without a lease is unknown" in bench.ok("status").said


@pytest.mark.parametrize("trait", [{"excluded": True}, {"bound_to": "pci-stub"}], ids=str)
def test_an_index_goes_on_meaning_a_card_that_was_taken_from_the_driver(bench, trait):
    bench.select("all-balanced", "MIGD_IGNORE_GPUS=1")
    bench.sim.alter(1, **trait)
    for label, layout in (("all-1g", SEVEN), ("all-2g", THIRDS)):
        bench.ok("switch", label)
        assert bench.layout()[2] == layout
    assert "no such GPU" not in bench.ok("status").said


def test_a_card_that_leaves_does_not_move_an_index_to_a_healthy_one(bench):
    bench.select("all-balanced", "MIGD_IGNORE_GPUS=1")
    bench.unplug(0)
    for label, layout in (("all-1g", SEVEN), ("all-2g", THIRDS)):
        bench.ok("switch", label)
        assert bench.layout() == [BALANCED, layout]


def test_a_dead_card_that_no_longer_tells_its_uuid_is_still_known_by_it(bench):
    card = bench.card(1)
    bench.select("all-balanced", f"MIGD_IGNORE_GPUS={card['uuid']}")
    bench.sim.alter(1, unlisted=True)
    bench.write(f"/proc/driver/nvidia/gpus/{card['address']}/information", "GPU UUID: GPU-????????\n")
    assert "no such GPU" not in bench.ok("status").said


def test_a_card_that_only_the_driver_still_counts_is_not_written_off(bench):
    address = bench.card(1)["address"]
    bench.set(1, lost=True)
    shutil.rmtree(bench.host.path("/sys/bus/pci/devices") / address)
    assert bench.status()["conditions"][0]["remedy"] == "see `dmesg`, and reboot"  # it has no address to be ignored by
    bench.select("all-balanced", "MIGD_IGNORE_GPUS=1")
    bench.ok("switch", "all-2g")
    bench.sim.alter(1)
    bench.unplug(1)
    assert [gpu["address"] for gpu in bench.status()["absent"]] == [address]


def test_a_card_of_another_driver_does_not_hide_a_loss(node):
    bench = node("3xa100-40gb")
    bench.sim.alter(0, bound_to="vfio-pci")
    bench.ok("switch", "all-balanced")
    card = bench.unplug(2)
    assert [each["address"] for each in bench.status()["absent"]] == [card["address"]]


def test_an_upgrade_learns_the_cards_before_the_next_boot(bench):
    bench.host.path("/var/lib/migd/cards.json").unlink()
    bench.write("/run/migd/upgraded", "")
    bench.daemon().ready().stop()
    bench.unplug(1)
    bench.boot().says("absent from the bus")


def test_no_lease_is_offered_on_an_ignored_card(node):
    bench = node("2xa100-40gb")
    bench.ok("switch", "all-7g")
    bench.select("all-7g", "MIGD_IGNORE_GPUS=0")
    bench.ok("apply")
    leased = bench.ok("run", "5gb", "--", "printenv", "CUDA_VISIBLE_DEVICES").out.strip()
    assert leased == bench.status()["gpus"][1]["slices"][0]["uuid"]


def test_leases_are_offered_after_an_upgrade_with_no_run(bench):
    shutil.rmtree(bench.host.path("/run/migd/leases"))
    bench.write("/run/migd/upgraded", "")
    bench.daemon().ready()
    assert bench.ok("run", "5gb", "--", "printenv", "CUDA_VISIBLE_DEVICES").out.startswith("MIG-")


NEW_UUID = "GPU-00000000-0000-0000-0000-000000000000"


@pytest.fixture
def site(node):
    """Each of its GPUs has a layout of its own, by index."""
    made = node("4xa100-40gb")
    named = entry([2], THIRDS) | {"names": {"batch-%i": "2g.10gb"}}
    made.labels(site=[entry([0], None), entry([1], SEVEN), named, entry([3], BALANCED)])
    made.ok("switch", "site")
    return made


def plug_in(bench, gpu, card):
    with bench.sim.edit() as state:
        state["cards"].insert(gpu, card)


@pytest.mark.parametrize("setting", ["", "MIGD_IGNORE_GPUS=0"], ids=["missed", "ignored"])
def test_a_layout_and_its_names_stay_with_their_cards_at_every_boot(site, setting):
    site.select("site", setting)
    site.unplug(0)
    for _ in range(2):
        site.boot()
        assert site.layout() == [SEVEN, THIRDS, BALANCED]
        assert site.has("/run/migd/names/batch-2.env")


def test_they_stay_when_a_second_card_leaves_and_when_one_is_replaced(site):
    first = site.unplug(0)
    site.boot()
    site.unplug(1)
    site.boot()
    assert site.layout() == [SEVEN, BALANCED]
    plug_in(site, 0, first | {"uuid": NEW_UUID})
    site.boot()
    assert site.layout() == [None, SEVEN, BALANCED]


def test_they_stay_when_a_card_is_handed_to_another_driver(site):
    site.sim.alter(0, bound_to="vfio-pci")
    site.boot()
    assert site.layout()[1:] == [SEVEN, THIRDS, BALANCED]


def test_a_typed_index_means_what_status_shows_and_the_others_keep_their_layouts(site):
    site.unplug(0)
    site.ok("set", "0", "off")
    site.boot()
    assert site.layout() == [None, THIRDS, BALANCED]
    site.ok("undo")
    assert site.layout() == [SEVEN, THIRDS, BALANCED]


def test_an_export_means_the_same_cards_when_it_is_applied(site):
    site.unplug(0)
    exported = site.ok("export").out
    site.changes()
    site.ok("apply", "-f", "-", stdin=exported)
    assert site.changes() == []


def test_a_card_is_not_forgotten_if_another_absent_one_would_come_back_to_its_neighbours_layout(node):
    bench = node("3xa100-40gb")
    bench.labels(site=[entry([0, 1], BALANCED), entry([2], SEVEN)])
    bench.ok("switch", "site")
    last, first = (bench.unplug(gpu)["address"] for gpu in (2, 0))
    assert [bench.migd("forget", address).code for address in (first, last, first)] == [2, 0, 0]


def test_the_indexes_close_up_only_when_the_card_is_forgotten_under_a_label_without_any(site):
    address = site.unplug(0)["address"]
    refusal = site.migd("forget", address)
    assert refusal.code == 2
    assert "name its GPUs by address" in refusal.err
    for label in ("all-1g", "site"):
        site.ok("switch", label)
    assert site.layout() == [SEVEN, THIRDS, BALANCED]
    for command in ("switch all-1g", f"forget {address}", "switch site"):
        site.ok(*command.split())
    assert site.layout() == [None, SEVEN, THIRDS]


@pytest.mark.parametrize("driver_loads", [True, False])
def test_a_node_that_has_lost_every_gpu_has_failed_until_they_are_ignored(bench, driver_loads):
    addresses = ",".join(bench.unplug(0)["address"] for _ in range(3))
    bench.sim.reboot()
    bench.sim.load_driver(driver_loads)
    daemon = bench.daemon().ready()
    daemon.says("failed")
    status = bench.migd("status", "--ready")
    assert status.code == 1
    assert f"MIGD_IGNORE_GPUS={addresses}" in status.said
    bench.select("all-balanced", f"MIGD_IGNORE_GPUS={addresses}")
    daemon.says("no NVIDIA GPU")


@pytest.mark.parametrize("gpus", ["2xh100-80gb", ""], ids=["fewer cards", "no card"])
def test_a_cloned_disk_misses_none_of_the_first_nodes_cards(node, gpus):
    first, clone = node("4xa100-40gb"), node(gpus, loaded=bool(gpus))
    first.write("/etc/machine-id", "1" * 32)
    first.ok("switch", "all-balanced")
    for folder in ("/etc", "/var/lib/migd"):
        shutil.copytree(first.host.path(folder), clone.host.path(folder), dirs_exist_ok=True)
    if not gpus:  # else the cards' UUIDs tell, even if the machine id was cloned too
        clone.write("/etc/machine-id", "2" * 32)
    clone.daemon().ready()
    assert clone.ok("status", "--json").json["absent"] == []


@pytest.mark.parametrize("selector", sampled(["the conf", "a drop-in", "the environment"], quick=[2]))
def test_each_way_out_that_is_named_for_an_absent_card_works(bench, selector):
    if selector == "a drop-in":
        bench.write("/etc/migd.conf.d/site.conf", "MIGD_SELECTED_CONFIG=all-balanced")
    file = bench.write("/etc/migd.conf.d/node.conf", "MIGD_IGNORE_GPUS=0")
    address = bench.unplug(2)["address"]
    bench.boot(**{"MIGD_SELECTED_CONFIG": "all-balanced"} if selector == "the environment" else {})
    said = bench.migd("status").said
    assert f"MIGD_IGNORE_GPUS=0,{address} in {file}" in said
    assert f"`migd forget {address}`" in said
    bench.ok("forget", address)
    bench.runs[-1].says("in place")


@pytest.mark.parametrize("by", sampled(["address", "index"]))
def test_a_new_card_in_an_ignored_place_is_pointed_out_at_every_boot(bench, by):
    bench.select("all-balanced", f"MIGD_IGNORE_GPUS={bench.card(1).get(by, 1)}")
    assert "new card" not in bench.ok("status").said
    bench.set(1, uuid=NEW_UUID)
    for _ in range(2):
        assert "is a new card" in bench.boot().text()
    assert "is a new card" in bench.migd("doctor").said
    bench.select("all-balanced", f"MIGD_IGNORE_GPUS={NEW_UUID}")
    assert "new card" not in bench.migd("status").said
