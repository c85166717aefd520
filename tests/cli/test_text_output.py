"""What people see of a server: a user's `status`, `plan`, refusals and notes, on a terminal of 80 columns."""

import json
import os
import re

import pytest

from migd.gpu import holders
from migd.system import procfs
from tests.support.harness import SEVEN, entry
from tests.support.leases import SAY_AND_STAY
from tests.support.sweeps import sampled
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

PEOPLE = {"1000": "alice", "1001": "bob", "1002": "carol.longname"}
NAMES = {"names": {"chat": "1g.5gb", "embeddings-large": "1g.5gb"}}
LAB = [entry("all", SEVEN), entry([0], SEVEN) | NAMES]


@pytest.fixture
def as_a_user(monkeypatch):
    def migd(bench, *args):
        bench.set(needs_root=True)
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: 1000)
            patch.setattr(bench.host, "simulated", False)
            result = bench.migd(*args)
        bench.set(needs_root=False)
        return result

    return migd


@pytest.fixture
def uids(monkeypatch):
    """The user of each process, for a test to fill in."""
    known = {}
    monkeypatch.setattr(procfs, "uid", lambda host, pid: known.get(pid, ""))
    monkeypatch.setattr(holders, "_user_names", dict(PEOPLE))
    return known


def serving(bench, entries):
    bench.labels(lab=entries)
    bench.ok("switch", "lab")
    return bench


def rows(result):
    return [re.split(" {2,}", line) for line in result.out.partition("\n\n")[2].splitlines()]


@pytest.mark.exhaustive
def test_a_full_node_of_56_slices_is_told_briefly_and_in_80_columns(node, uids, as_a_user):
    bench = serving(node("8xa100-40gb"), LAB)
    for number in range(56):
        uids[bench.job(*divmod(number, 7)).pid] = list(PEOPLE)[number % 3]
    status, plan = as_a_user(bench, "status"), bench.ok("plan", "all-7g")
    assert [row[-1] for row in rows(status)] == ["user", "alice", "bob", *PEOPLE.values()]
    assert rows(status)[3][:2] == ["0-7", "18 x 1g.5gb"]
    assert plan.out.count("In the way") == 1
    lines = (status.out + plan.out + bench.ok("status").out).splitlines()
    assert [line for line in lines if len(line) > 80 and "migd.conf" not in line] == []
    for refused in (bench.migd("run", "5gb", "--", "true"), bench.migd("switch", "all-7g")):
        assert refused.code == 3
        (error,) = [line for line in refused.err.splitlines() if line.startswith("error")]
        assert all(person in error for person in PEOPLE.values())
    assert len(bench.migd("switch", "all-7g", "--json").json["holders"]) == 56


def test_a_user_sees_what_is_free_and_who_has_the_rest_since_when(node, uids, as_a_user):
    bench = serving(node("3xa100-40gb"), [entry([0], SEVEN) | NAMES, entry([1, 2], None)])
    uids[bench.job(0, 6).pid], uids[bench.job(1).pid] = "1000", "1001"
    status = as_a_user(bench, "status")
    assert "Free:     4 x 1g.5gb + 1 x whole GPU\n" in status.out
    assert "MIG-" not in status.out
    assert [[*row[:3], row[-1]] for row in rows(status)[1:]] == [
        ["0", "1g.5gb", "chat", "free"],
        ["0", "1g.5gb", "embeddings-large", "free"],
        ["0", "1g.5gb", "-", "alice"],
        ["1", "whole GPU", "-", "bob"],
    ]
    assert re.search(r"\d\d:\d\d$", rows(status)[-1][3])


def test_a_lease_shows_its_user_where_proc_hides_the_process(node, as_a_user, monkeypatch):
    bench = serving(node(), [entry("all", {"7g.40gb": 1})])
    monkeypatch.setattr(os, "getuid", lambda: 1001)
    monkeypatch.setattr(holders, "_user_names", dict(PEOPLE))
    job = bench.start("run", "40gb", "--", *SAY_AND_STAY)
    eventually(lambda: job.text(1))
    lease = as_a_user(bench, "status", "--json").json["gpus"][0]["slices"][0]["lease"]
    assert lease["owner"] == "bob"
    assert lease["since"]


@pytest.mark.parametrize("how", ["lost", "destroyed", "needed"])
def test_a_user_is_not_told_that_what_cannot_be_leased_is_free(node, as_a_user, how):
    bench = serving(node("2xa100-40gb"), [entry("all", SEVEN)])
    if how == "lost":
        bench.set(0, lost=True)
    elif how == "destroyed":
        bench.seed({}, 0)
    else:
        bench.job(0, 0)
        change = bench.start("set", "--wait=60", "0", "7g")
        eventually(lambda: "waiting" in change.text())
    assert "Free:     7 x 1g.5gb\n" in as_a_user(bench, "status").out


def test_a_user_sees_each_job_of_a_pool_with_its_end(node, as_a_user):
    bench = node()
    bench.ok("switch", "all-pool")
    for flags in (["--time", "2h"], []):
        job = bench.start("run", *flags, "10gb", "--", *SAY_AND_STAY)
        eventually(lambda job=job: job.text(1))
    status = as_a_user(bench, "status")
    assert "the largest size that is free is 20gb" in status.out
    assert rows(status)[0] == ["GPU", "slice", "since", "until", "user"]
    assert [row[3] == "-" for row in rows(status)[1:]] == [False, True]


def test_containers_and_dynamic_users_go_by_their_names(node, uids):
    bench = serving(node(), [entry("all", SEVEN)])
    docker, podman, unknown = (letter * 64 for letter in "abc")
    bench.write(f"/var/lib/docker/containers/{docker}/config.v2.json", json.dumps({"Name": "/web"}))
    listed = json.dumps([{"id": podman, "names": ["llm"]}])
    bench.write("/var/lib/containers/storage/overlay-containers/containers.json", listed)
    for start, unit in enumerate([f"docker-{docker}.scope", f"libpod-{podman}.scope", f"docker-{unknown}.scope"]):
        bench.job(0, start, cgroup=f"/system.slice/{unit}")
    uids[bench.job(0, 3, cgroup="/system.slice/chat.service").pid] = "61234"
    owners = [user["owner"] for each in bench.status()["gpus"][0]["slices"] for user in each["users"]]
    assert owners == ["container web", "container llm", f"container {unknown[:12]}", "service chat"]


def test_plan_draws_names_and_users_and_folds_the_gpus_that_stay(node, uids):
    bench = serving(node("4xa100-40gb"), LAB)
    uids[bench.job(1, 0).pid] = "1000"
    renamed = entry([0], SEVEN) | {"names": {"caht": "1g.5gb"}}
    bench.labels(lab=LAB, next=[entry("all", SEVEN), renamed, entry([1], {"1g.5gb": 1, "3g.20gb": 1})])
    drawn = bench.ok("plan", "next").out
    assert re.findall(r"(?m)^GPUs? ([^:]*):", drawn) == ["0", "1"]
    assert "No change: GPUs 2-3" in drawn
    assert all(re.search(rf"\| *{word} *\|", drawn) for word in ("chat", "caht", "alice"))


def test_plan_does_not_give_a_pool_jobs_user_to_the_slice_that_will_take_its_place(node):
    bench = node()
    bench.ok("switch", "all-pool")
    job = bench.start("run", "40gb", "--", *SAY_AND_STAY)
    eventually(lambda: job.text(1))
    (gpu,) = bench.ok("plan", "all-7g", "--json").json["gpus"]
    assert [(each["action"], each["busy"]) for each in gpu["before"]["instances"]] == [("await", True)]
    assert [(each["action"], each["busy"]) for each in gpu["after"]["instances"]] == [("create", False)]


def test_display_mode_is_given_as_the_cause_where_no_other_card_has_mig(node, as_a_user):
    bench = node("rtx-pro-6000")
    bench.sim.alter(0, display_mode=True)
    for command in ("doctor", "status", "list", "list profiles", "set all 1g"):
        assert "display mode" in bench.migd(*command.split()).said, command
    bench.ok("switch", "all-disabled")
    assert "display mode" in as_a_user(bench, "status").said


@pytest.mark.parametrize(("gpus", "is_likely"), [("rtx-pro-6000", True), ("h100-80gb", False)])
def test_display_mode_is_the_likely_cause_when_a_workstation_card_refuses_mig(node, gpus, is_likely):
    result = node(gpus, answers={"DeviceSetMigMode": "NOT_SUPPORTED"}).migd("switch", "all-enabled")
    assert result.code == 1
    assert ("display mode" in result.err) == is_likely


@pytest.mark.parametrize(("label", "is_told"), sampled([("lab", True), ("all-1g", False)]))
def test_after_set_the_status_and_the_daemon_say_that_edits_of_the_label_have_no_effect(node, label, is_told):
    bench = serving(node("2xa100-40gb"), [entry("all", SEVEN)])
    bench.ok("switch", label)
    bench.ok("set", "1", "7g")
    daemon = bench.daemon().ready()
    assert ("edits have no effect" in bench.ok("status").said) == is_told
    assert ("edits have no effect" in daemon.text()) == is_told
    bench.ok("switch", label)
    assert "no effect" not in bench.ok("status").said


@pytest.mark.parametrize(
    ("first", "then", "warns"),
    [("all", [0], False), ([0, 1, 2], [0], False), ([0, 1], [1, 2], True), ([0], "all", True)],
)
def test_all_gpus_but_one_earns_no_warning_and_a_likely_slip_does(node, first, then, warns):
    bench = node("3xa100-40gb")
    bench.labels(lab=[entry(first, SEVEN), entry(then, None)])
    said = [bench.migd(*command).said for command in (["switch", "lab"], ["status"], ["doctor"])]
    assert ["overridden" in text for text in said] == [warns] * 3
