"""What `migd run` may hand out, on the simulator: only what is really free, and what is yet to come."""

import json
import os
import signal

import pytest

from migd.gpu.usage import UsageQuery
from migd.slices import pick
from migd.system import process
from tests.support.harness import SEVEN, entry
from tests.support.leases import SAY, SAY_AND_STAY, is_free, prepared
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

WHOLE, HALVES = {"7g.40gb": 1}, {"3g.20gb": 2}


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    monkeypatch.setattr(pick, "CHANGE_GRACE", 0)
    monkeypatch.setattr(pick, "POLL", 0.05)


def named(index, layout, **names):
    return entry([index], layout) | {"names": names}


def served(bench, **labels):
    """The daemon keeps the first label. Each of its tries closes a GPU for a moment, which a lease has to outlast."""
    pick.CHANGE_GRACE = 60  # `no_grace` puts it back
    bench.labels(**labels)
    bench.ok("switch", next(iter(labels)))
    bench.daemon().ready()
    return bench


def place_of(bench, uuid):
    """The GPU and the start of a slice, or of a whole GPU with None."""
    for gpu in bench.status()["gpus"]:
        starts = {gpu["uuid"]: None} | {each["uuid"]: each["start"] for each in gpu["slices"]}
        if uuid.strip() in starts:
            return gpu["index"], starts[uuid.strip()]
    return None


def offered(bench, wanted):
    return place_of(bench, bench.migd("run", wanted, "--", *SAY).out)


def hold(bench, wanted, *flags):
    job = bench.start("run", *flags, wanted, "--", *SAY_AND_STAY)
    eventually(lambda: job.text(1) or job.ended())
    assert not job.ended(), job.text()
    return job


def waiter(bench, wanted):
    job = bench.start("run", "--wait", "60", wanted, "--", *SAY)
    eventually(lambda: "waiting" in job.text() or job.ended())
    assert not job.ended(), job.text()
    return job


# What runs, and what is gone


@pytest.mark.parametrize("wanted", ["20gb", "3g.20gb"])
def test_a_user_is_given_no_slice_on_which_anything_runs(node, monkeypatch, wanted):
    bench = prepared(node(), entry("all", HALVES))
    first = bench.job(0, 0)
    bench.set(needs_root=True)
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: 1000)
        given = bench.ok("run", wanted, "--", *SAY)
        second = bench.job(0, 4)
        refused = bench.migd("run", wanted, "--", "true")
    bench.set(needs_root=False)
    assert given.err == ""
    assert place_of(bench, given.out) == (0, 4)
    assert refused.code == 3
    assert all(f"PID {job.pid} " in refused.err for job in (first, second))


def test_a_name_is_not_leased_from_under_its_service(node):
    bench = prepared(node(), named(0, HALVES, chat="3g.20gb"))
    job = bench.job(*offered(bench, "chat"))
    assert not is_free(bench, "chat")
    waiting = waiter(bench, "chat")
    bench.end(job)
    assert waiting.wait().code == 0


def test_no_slice_of_a_lost_card_is_given_although_no_run_has_seen_the_loss(node):
    bench = prepared(node("2xa100-40gb"), named(0, HALVES, chat="3g.20gb"), entry([1], HALVES))
    bench.set(0, lost=True)
    assert offered(bench, "20gb")[0] == 1
    refused = bench.migd("run", "chat", "--", "true")
    assert refused.code == 3
    assert "GPU 0 is lost" in refused.err


def test_no_slice_of_an_ignored_card_is_given(node):
    bench = prepared(node("2xa100-40gb"), entry("all", WHOLE))
    bench.select("all-7g", "MIGD_IGNORE_GPUS=0")
    bench.ok("apply")
    assert offered(bench, "40gb") == (1, 0)


@pytest.mark.parametrize("how", ["reloaded", "unloaded", "destroyed"])
def test_no_slice_is_given_that_has_gone_behind_migds_back(node, how):
    bench = prepared(node(), entry("all", SEVEN))
    if how == "destroyed":
        bench.seed({})
    else:
        bench.sim.load_driver(how == "reloaded")
    assert bench.migd("run", "5gb", "--", *SAY)[:2] == (3, "")


def test_the_list_of_an_earlier_load_counts_for_nothing_even_if_the_driver_does_not_answer(node):
    bench = prepared(node(), entry("all", SEVEN))
    bench.sim.load_driver()
    bench.fault("UNKNOWN", on="init", times=99)
    assert not is_free(bench, "5gb")


@pytest.mark.parametrize("wanted", ["40gb", "gpu*2"])
def test_a_waiter_does_not_keep_opening_the_gpus(node, monkeypatch, tmp_path, wanted):
    bench = prepared(node("3xa100-40gb"), entry([0], WHOLE), entry([1, 2], None))
    bench.job(0, 0)
    bench.job(1)
    counted, ask = tmp_path / "asked", UsageQuery._ask

    def counting(query, address):
        with counted.open("a") as file:
            print(address, file=file)
        return ask(query, address)

    monkeypatch.setattr(UsageQuery, "_ask", counting)
    assert bench.migd("run", "--wait", "0.5", wanted, "--", "true").code == 3
    asked = counted.read_text().split()
    assert len(asked) == len(set(asked))


def test_a_waiter_is_not_in_the_way_of_a_reset(node):
    bench = prepared(node("2xa100-40gb"), entry([0], WHOLE), entry([1], None))
    bench.job(0, 0)
    waiting = waiter(bench, "40gb")
    assert not bench.attached()
    assert bench.apply(entry([1], WHOLE)).code == 0
    assert place_of(bench, waiting.wait().out) == (1, 0)


@pytest.mark.parametrize("is_named", [True, False])
def test_the_next_line_of_a_script_gets_the_slice_although_the_last_lease_is_slow_to_end(node, monkeypatch, is_named):
    bench = prepared(node(), entry("all", WHOLE))
    if not is_named:
        bench.host.path("/proc/locks").unlink()
    gate, detach = bench.gate(), process.detach

    def slow(work, descriptors):
        detach(lambda: (os.system(gate.script), work()), descriptors)

    with monkeypatch.context() as patch:
        patch.setattr(process, "detach", slow)
        bench.ok("run", "40gb", "--", "true")
    refusal = pick.Picker._refusal
    monkeypatch.setattr(pick.Picker, "_refusal", lambda *args: (refusal(*args), gate.open())[0])
    assert is_free(bench, "40gb")


# Changes that wait


@pytest.mark.parametrize("how", sampled(["edit", "roll", "wait"], quick=[0, 2]))
def test_new_leases_pass_over_what_a_waiting_change_needs_until_it_gives_up(node, how):
    night = [entry([0], WHOLE), entry([1], SEVEN)]
    bench = served(node("2xa100-40gb"), day=[entry("all", SEVEN)], night=night)
    bench.job(0, 6)
    if how == "edit":
        bench.select("night")
    else:
        command = bench.start("switch", "night", "--rolling" if how == "roll" else "--wait")
    eventually(lambda: offered(bench, "5gb") == (1, 0))
    if how == "wait":
        command.stop(signal.SIGKILL)
    else:
        eventually(lambda: bench.status()["state"] == "waiting")
        assert offered(bench, "5gb") == (1, 0)
        bench.select("day")
    eventually(lambda: offered(bench, "5gb") == (0, 0))


def test_a_waiting_change_leaves_the_slices_that_stay_on_offer(node):
    before, after = {"3g.20gb@0": 1, "1g.5gb": 3}, {"3g.20gb@0": 1, "3g.20gb@4": 1}
    bench = served(node(), day=[entry("all", before)], night=[entry("all", after)])
    bench.job(0, 4)
    assert bench.migd("switch", "night", "--rolling").code == 3
    assert offered(bench, "5gb") == (0, 0)
    assert "kept for a change that waits" in bench.migd("run", "1g.5gb", "--", "true").err


def test_a_name_that_a_roll_holds_back_can_still_be_leased(node):
    day, night = [named(0, HALVES, chat="3g.20gb"), entry([1], SEVEN)], [entry([0], SEVEN), named(1, WHOLE, chat="7g")]
    bench = served(node("2xa100-40gb"), day=day, night=night)
    job = bench.job(1, 0)
    assert bench.migd("switch", "night", "--rolling").code == 3
    assert not is_free(bench, "20gb")
    lease = hold(bench, "chat", "--wait=20")  # a try that the daemon sees holds the slice back until its next probe
    assert place_of(bench, lease.text(1))[0] == 0
    bench.end(job)
    lease.stop()
    eventually(lambda: bench.layout() == [SEVEN, WHOLE] and offered(bench, "chat") == (1, 0))


# Memory of one's own


def test_a_size_takes_all_that_shares_its_memory(node):
    bench = prepared(node(), entry("all", {"1c.3g.20gb": 3}))
    job = hold(bench, "20gb")
    assert [is_free(bench, wanted) for wanted in ("20gb", "1gb", "1c.3g.20gb")] == [False] * 3
    job.stop()
    eventually(lambda: is_free(bench, "1c.3g.20gb"))


@pytest.mark.parametrize("neighbour", ["name", "job", "lease"])
def test_memory_that_a_neighbour_shares_is_no_size(node, neighbour):
    bench = prepared(node(), named(0, {"1c.3g.20gb": 3}, **({"chat": "1c.3g.20gb"} if neighbour == "name" else {})))
    if neighbour == "job":
        bench.job(0, min(bench.placements()), compute=2)
    elif neighbour == "lease":
        hold(bench, "1c.3g.20gb")
    assert not is_free(bench, "20gb")
    assert is_free(bench, "1c.3g.20gb")


# Names that are to come


@pytest.mark.parametrize("gap", sampled(["first boot", "reboot", "driver reload", "fallback"], quick=[0, 2]))
def test_a_waiter_gets_a_name_once_the_daemon_has_made_its_slice(node, gap):
    bench = node()
    bench.labels(lab=[entry("all", HALVES) | {"names": {"chat-%i": "3g.20gb"}}])
    bench.select("lab")
    if gap != "first boot":
        bench.ok("switch", "lab")
        (bench.sim.load_driver if gap == "driver reload" else bench.sim.reboot)()
    if gap == "fallback":
        bench.labels(lab=[entry("all", {"3g.20gb": 3})])
    assert [bench.migd("run", name, "--", "true").code for name in ("chat-0", "chat-9", "caht-0")] == [3, 2, 2]
    waiting = waiter(bench, "chat-0")
    bench.daemon().ready()
    given = waiting.wait().out.strip()
    assert bench.lines("/run/migd/names/chat-0.env") == [f"CUDA_VISIBLE_DEVICES={given}"]


@pytest.mark.parametrize("flag", sampled(["--rolling", "--wait"], quick=[1]))
@pytest.mark.parametrize("name", ["big", "2g"])
def test_a_waiter_gets_a_name_that_a_waiting_change_will_bring(node, flag, name):
    bench = served(node(), day=[entry("all", SEVEN)], night=[named(0, WHOLE, **{name: "7g.40gb"})])
    job = bench.job(0, 0)
    change = bench.start("switch", "night", flag)
    eventually(lambda: change.ended() or "waiting" in change.text())
    waiting = waiter(bench, name)
    assert f"cannot lease {name}: it has no slice" in waiting.text()
    bench.end(job)
    assert place_of(bench, waiting.wait().out) == (0, 0)


# Whole GPUs


def test_whole_gpus_are_leased_all_or_none_and_only_with_mig_off(node):
    bench = prepared(node("4xa100-40gb"), entry([0], WHOLE), entry([1, 2, 3], None))
    bench.job(1)
    assert not is_free(bench, "gpu*3")
    assert "this node has only 3" in bench.migd("run", "gpu*4", "--", "true").err
    pair = hold(bench, "gpu*2")
    assert pair.text(1).strip().split(",") == [bench.card(gpu)["uuid"] for gpu in (2, 3)]
    assert not is_free(bench, "gpu")
    assert [bool(gpu["lease"]) for gpu in bench.status()["gpus"]] == [False, False, True, True]


def test_the_lease_of_a_whole_gpu_keeps_mig_off(node):
    bench = prepared(node("h100-80gb"), entry("all", None))
    job = hold(bench, "gpu")
    refused = bench.migd("switch", "all-1g")
    assert (refused.code, bench.changes()) == (3, [])
    assert f"PID {job.pid}" in refused.err


def test_a_gpu_whose_mig_was_turned_on_behind_migds_back_is_not_whole(node):
    bench = prepared(node(), entry("all", None))
    bench.seed({0: "7g.40gb"})
    assert not is_free(bench, "gpu")


def test_a_slice_that_is_called_gpu_keeps_that_meaning(node):
    bench = prepared(node("2xa100-40gb"), named(0, WHOLE, gpu="7g.40gb"), entry([1], None))
    assert offered(bench, "gpu") == (0, 0)
    assert offered(bench, "gpu*1") == (1, None)


# Containers


def test_a_lease_names_its_cdi_device_where_a_spec_has_one(node):
    def device(wanted):
        result = bench.migd("run", wanted, "--", "printenv", "MIGD_DEVICE", env={"MIGD_DEVICE": "of-an-outer-lease"})
        return result.out.strip()

    bench = prepared(node("2xa100-40gb"), named(0, HALVES, chat="3g.20gb"), entry([1], None))
    assert [*map(device, ("chat", "20gb", "gpu"))] == ["migd.local/slice=chat", "", ""]
    uuids = [bench.ok("run", wanted, "--", *SAY).out.strip() for wanted in ("20gb", "gpu")]
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": uuid} for uuid in uuids]}
    bench.write("/etc/cdi/nvidia.json", json.dumps(spec))
    assert [*map(device, ("20gb", "gpu"))] == [f"nvidia.com/gpu={uuid}" for uuid in uuids]


def test_a_uuid_in_any_case_and_a_profile_that_another_driver_rounds_otherwise(node):
    bench = node("h100-80gb")
    bench.ok("switch", "all-7g.80gb")
    uuid = bench.status()["gpus"][0]["slices"][0]["uuid"]
    for word in (uuid.lower(), "7g.79gb"):
        assert uuid in bench.start("run", word, "--", "printenv", "CUDA_VISIBLE_DEVICES").wait().said
