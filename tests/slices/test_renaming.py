"""A name is part of the layout: it shows in plans and in the history, and takes its services along."""

import pytest

from tests.support.harness import SEVEN, entry
from tests.support.leases import SAY_AND_STAY
from tests.support.names import CHAT, LABELS, MIXED, SLICE, bind_chat, job_on, named, places, published, slices
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

RENAMED = {
    "comes": [named(MIXED, chat="1g.5gb", training="3g.20gb", more="1g.5gb")],
    "goes": [named(MIXED, caht="1g.5gb", training="3g.20gb")],
    "moves": [named(MIXED, chat="3g.20gb", training="1g.5gb")],
}
WHOLE = {"7g.40gb": 1}
SCOPE = f"/system.slice/docker-{'a' * 64}.scope"


@pytest.fixture
def lab(node):
    bench = node(quirks=["fresh-uuids"])
    bench.labels(**LABELS, **RENAMED)
    bench.ok("switch", "lab")
    bench.changes()
    return bench


def history(bench):
    return bench.ok("history", "--json").json["changes"]


def findings(bench, check):
    found = bench.migd("doctor", "--json").json["findings"]
    return [each["text"] for each in found if each["check"] == check and each["level"] != "ok"]


@pytest.mark.parametrize("what", RENAMED)
def test_a_mere_renaming_is_a_change_for_plan_switch_and_history(lab, what):
    bind_chat(lab)
    plan = lab.migd("plan", what, "--exit-code", "--json")
    assert plan.code == 1
    assert any(what in text for text in plan.json["renamings"])
    assert (CHAT in plan.json["stop_units"]) == (what != "comes")
    assert "nothing to change" not in lab.ok("plan", what).out

    done = lab.ok("switch", what, "--json").json
    assert (done["changed"], done["changed_gpus"]) == (True, [])
    assert done["renamings"] == history(lab)[-1]["names"] == plan.json["renamings"]
    assert done["stopped_units"] == plan.json["stop_units"]
    assert lab.migd("plan", what, "--exit-code").code == 0


def test_an_edit_that_renames_is_in_the_history_and_a_boot_renames_nothing(lab):
    lab.daemon().ready()
    lab.labels(lab=RENAMED["comes"])
    eventually(lambda: history(lab)[-1]["cause"] == "edit")
    assert history(lab)[-1]["gpus"] == []
    lab.boot()
    eventually(lambda: history(lab)[-1]["cause"] == "boot")
    assert history(lab)[-1]["names"] == []


@pytest.mark.parametrize("reboots", [False, True])
def test_undo_goes_back_past_a_mere_renaming_and_says_so(lab, reboots):
    lab.ok("switch", "small")
    lab.labels(**LABELS | {"small": [named(SEVEN, caht="1g.5gb")]})
    lab.ok("switch", "small")
    if reboots:
        lab.boot().stop()
    assert "only renamed" in lab.ok("undo").err
    assert lab.layout() == [MIXED]
    assert "only renamed" not in lab.ok("undo").err


def test_undo_gives_a_name_back_to_the_gpu_that_had_it_in_the_middle_of_a_roll(node):
    bench = node("2xa100-40gb")
    bench.labels(
        first=[named(SEVEN, [0], chat="1g.5gb"), entry([1], SEVEN)],
        second=[entry([0], WHOLE), named(SEVEN, [1], chat="1g.5gb")],
        third=[entry([0], MIXED), entry([1], SEVEN)],
    )
    bench.ok("switch", "first")
    before, job = published(bench), bench.job(0, 3)
    assert bench.migd("switch", "second", "--rolling").code == 3
    bench.end(job)
    bench.ok("switch", "third")
    bench.ok("undo")
    assert bench.layout() == [SEVEN, SEVEN]
    assert published(bench) == before


@pytest.mark.parametrize("when", ["while it ran", "before the boot"])
def test_status_and_doctor_name_a_service_whose_name_is_gone(lab, when):
    if when == "while it ran":
        bind_chat(lab)
        assert CHAT not in lab.ok("status").said
        assert findings(lab, "names") == []
        lab.ok("switch", "goes")
    else:
        lab.ok("switch", "goes")
        lab.unit(SLICE, state="failed")
        lab.unit(CHAT, state="inactive", Requires=SLICE)
    (finding,) = findings(lab, "names")
    assert CHAT in finding
    assert finding in lab.status()["notes"]
    lab.ok("switch", "lab")
    assert findings(lab, "names") == []


@pytest.mark.parametrize("card", sampled(["lost", "ignored", "lost and ignored", "unplugged"], quick=[0, 3]))
@pytest.mark.parametrize("service", ["hung", "crashed"])
def test_a_service_follows_its_name_off_a_dead_card(node, card, service):
    bench = node("2xa100-40gb")
    bench.labels(here=[named(WHOLE, [0], chat="7g.40gb")], there=[named(WHOLE, [1], chat="7g.40gb")])
    bench.ok("switch", "here")
    bind_chat(bench, bench.job(0, 0))
    settings = [f"MIGD_IGNORE_GPUS={bench.card(0)['address']}"] if card != "lost" else []
    spare = bench.card(1)["address"]
    if card == "unplugged":
        bench.unplug(0)
    else:
        bench.set(0, lost="lost" in card)
    bench.select("here", *settings)
    bench.migd("apply")
    if service == "crashed":
        bind_chat(bench, state="failed")
    bench.unit_log()

    bench.ok("switch", "there")
    (new,) = [gpu["slices"][0] for gpu in bench.status()["gpus"] if gpu["address"] == spare]
    assert published(bench) == {"chat": new["uuid"]}
    assert f"start {CHAT}" in bench.unit_log()
    assert bench.active(CHAT)


def test_adopting_the_present_layout_keeps_its_names(node):
    bench = node()
    assert bench.apply(*LABELS["lab"]).code == 0
    before = places(bench)
    bench.ok("import", "--write")
    bench.boot()
    assert places(bench) == before


def test_a_roll_keeps_a_name_until_its_new_slice_can_be_made(node):
    bench = node("4xa100-40gb")
    before = [named(SEVEN, [0], chat="1g.5gb"), named(SEVEN, [1], other="1g.5gb"), entry([2, 3], SEVEN)]
    after = [entry([0, 3], WHOLE), named(WHOLE, [1], chat="7g.40gb"), named(WHOLE, [2], other="7g.40gb")]
    bench.labels(before=before, after=after)
    bench.ok("switch", "before")
    bind_chat(bench)
    names, job = published(bench), bench.job(2, 0)
    assert bench.ok("plan", "after", "--rolling", "--json").json["free_gpus"] == [3]
    assert bench.migd("switch", "after", "--rolling").code == 3
    assert bench.layout() == [SEVEN, SEVEN, SEVEN, WHOLE]
    assert (published(bench), bench.unit_log()) == (names, [])
    bench.end(job)
    bench.daemon().ready()
    eventually(lambda: places(bench) == dict.fromkeys(names, ("7g.40gb", 0)) and bench.active(CHAT))


def test_a_roll_moves_a_name_at_once_if_its_new_slice_is_there(node):
    bench = node("3xa100-40gb")
    before = [named(SEVEN, [0], chat="1g.5gb"), entry([1, 2], SEVEN)]
    bench.labels(before=before, after=[entry([0, 2], WHOLE), named(SEVEN, [1], chat="1g.5gb")])
    bench.ok("switch", "before")
    bind_chat(bench)
    bench.job(2, 0)
    assert bench.migd("switch", "after", "--rolling").code == 3
    assert published(bench)["chat"] == bench.status()["gpus"][1]["slices"][0]["uuid"]
    assert bench.active(CHAT)


@pytest.mark.parametrize("kind", ["job", "lease", "lease of shared memory"])
@pytest.mark.parametrize("command", sampled(["plan", "switch"], quick=[1]))
def test_a_name_that_must_land_on_a_job_says_whose(node, kind, command):
    bench, shared = node(), "shared" in kind
    bench.host.path("/proc/locks").symlink_to("/proc/locks")
    layout = {"1c.3g.20gb": 1, "2c.3g.20gb": 1} if shared else MIXED
    kinds = list(layout) if shared else ["3g.20gb"]
    bench.labels(plain=[entry([0], layout)], named=[named(layout, **{f"n{at}": k for at, k in enumerate(kinds)})])
    bench.ok("switch", "plain")
    if kind == "job":
        job = bench.job(0, next(start for start, name in bench.placements().items() if name == "3g.20gb"))
    else:
        job = bench.start("run", "20gb", "--", *SAY_AND_STAY)
        eventually(lambda: job.text(1))
    said = bench.ok(command, "named").said
    assert said.count("gets a slice that is not free") == said.count(f"PID {job.pid} ") == len(kinds)


@pytest.mark.parametrize("restart", ["reboot", "reload", "fallback"])
def test_names_keep_their_places_when_a_new_driver_renames_the_profiles(node, restart):
    bench = node("gb300")
    layout = {"1g.35gb": 3, "3g.139gb": 1}
    for names in ({"chat": "1g.35gb"}, {"aardvark": "1g.35gb", "chat": "1g.35gb"}):
        bench.labels(lab=[named(layout, **names)])
        bench.ok("switch", "lab")
    starts = {name: start for name, (_, start) in places(bench).items()}
    bench.set(0, model="gb300-252gb")
    if restart == "fallback":
        bench.write("/etc/migd/config.yaml", "{")
    (bench.sim.load_driver if restart == "reload" else bench.sim.reboot)()
    bench.daemon().ready()
    assert places(bench) == {name: ("1g.31gb", start) for name, start in starts.items()}
    assert published(bench).keys() == starts.keys()
    eventually(lambda: len(history(bench)) == 3)
    assert history(bench)[-1]["names"] == []


def test_a_name_that_goes_to_a_profile_with_more_memory_at_the_same_place_has_moved(node):
    bench = node()
    assert bench.apply(named({"1g.5gb@0": 1}, chat="1g.5gb")).code == 0
    assert bench.apply(named({"1g.10gb@0": 1}, chat="1g.10gb")).code == 0
    assert history(bench)[-1]["names"] == ["the name chat moves to GPU 0, 1g.10gb at slice 0"]


@pytest.mark.parametrize("is_its_own", [True, False])
def test_a_service_that_starts_a_container_from_a_script_is_stopped_for_a_second_look(lab, is_its_own):
    container = job_on(lab, "chat", cgroup=SCOPE)
    bind_chat(lab, lab.holder(), *[container] * is_its_own, ExecStart="/opt/chat/start.sh")
    lab.write(f"/proc/{container.pid}/cgroup", f"0::{SCOPE}\n")
    assert findings(lab, "holders") == []
    before = slices(lab)["chat"]["uuid"]
    assert lab.migd("switch", "large").code == (0 if is_its_own else 3)
    assert (published(lab)["chat"] == before) != is_its_own
    assert f"stop {CHAT}" in lab.unit_log()
    assert lab.active(CHAT)


def test_a_container_on_another_slice_is_a_blocker_and_stops_no_service(lab):
    bind_chat(lab, lab.holder(), ExecStart="/opt/chat/start.sh")
    container = job_on(lab, "training", cgroup=SCOPE)
    assert f"PID {container.pid}" in findings(lab, "holders")[0]
    assert (lab.migd("switch", "all-7g").code, lab.unit_log()) == (3, [])


def test_the_node_is_well_once_a_service_that_was_late_is_up(lab):
    bind_chat(lab, fault="start")
    lab.daemon().ready()
    assert CHAT in lab.migd("switch", "large").err
    assert lab.migd("status").code == 1
    bind_chat(lab)
    eventually(lambda: lab.status()["ok"])


@pytest.mark.parametrize(
    ("version", "settings", "is_missing"),
    [("27.5.1", "{}", True), ("27.5.1", '{"features": {"cdi": true}}', False), ("28.2.0", "{}", False)],
)
def test_doctor_finds_a_docker_that_does_not_read_the_devices_of_names(lab, version, settings, is_missing):
    lab.program("dockerd", f"echo Docker version {version}, build 1")
    lab.write("/etc/docker/daemon.json", settings)
    assert any("Docker" in text for text in findings(lab, "cdi")) == is_missing


def test_a_roll_is_undone_as_one_change_though_its_names_were_edited_meanwhile(node):
    bench = node("3xa100-40gb")
    bench.ok("switch", "all-balanced")
    before, job = bench.layout(), bench.job(1, 4)
    bench.labels(small=[entry("all", {"1g.5gb": 7})])
    assert bench.migd("switch", "small", "--rolling").code == 3
    bench.labels(small=[entry("all", {"1g.5gb": 7}) | {"names": {"chat-%i": "1g.5gb"}}])
    bench.end(job)
    bench.daemon().ready()
    bench.tidy()
    bench.ok("undo")
    assert bench.layout() == before
