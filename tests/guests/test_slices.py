"""Named slices and leases with real systemd, a real Podman and real users. The GPUs and NVIDIA's spec stand in."""

import json
import shutil
import subprocess

import pytest

from tests.guests.gpu_node import GpuNode, add_fake_gpus
from tests.support.harness import config, entry
from tests.support.waiting import eventually

BOUND = "\n".join(f"{relation}=migd-slice@chat.service" for relation in ("Requires", "PartOf", "After"))
ENVIRONMENT = "EnvironmentFile=/run/migd/names/chat.env"
LABELS = {
    "lab": [entry([0], {"3g.20gb": 1, "1g.5gb": 3}) | {"names": {"chat": "1g.5gb", "training": "3g.20gb"}}],
    "small": [entry([0], {"1g.5gb": 7}) | {"names": {"chat": "1g.5gb"}}],
    "large": [entry([0], {"3g.20gb": 2}) | {"names": {"chat": "3g.20gb"}}],
    "spare": [entry([1], {"7g.80gb": 1}) | {"names": {"chat": "7g.80gb"}}],
    "slip": [entry([0], {"3g.20gb": 1, "1g.5gb": 3}) | {"names": {"caht": "1g.5gb", "training": "3g.20gb"}}],
}
# A user namespace lets crun bind the device nodes, which a guest may not create. It shares the guest's /proc.
PODMAN = "podman run --rm --network=none --uidmap=0:0:65536 --ulimit=host --cgroups=disabled -v /proc:/proc"
BOX = "--rootfs /opt/box /busybox"
STUDENTS = [f"student{number}" for number in range(12)]


@pytest.fixture
def lab(deb, tmp_path):
    """An A100 with `lab` in place, and a spare H100. Each new slice has a new UUID, so that a stale one shows."""
    guest = GpuNode(tmp_path / "guest", "podman")
    add_fake_gpus(guest.path("/"), "a100-40gb,h100-80gb", quirks=["fresh-uuids"])
    try:
        guest.boot()
        shutil.copy(deb, guest.path("/root/migd.deb"))
        guest.sh("dpkg -i /root/migd.deb")
        guest.write("/etc/migd/config.yaml", config(**LABELS))
        guest.settle("lab")
        yield guest
        print(guest.ask("journalctl -b -o short-monotonic | tail -n 120"))
    finally:
        guest.power_off()
        shutil.rmtree(guest.folder)


def slices(guest):
    return json.loads(guest.ask("migd status --json"))["gpus"][0]["slices"]


def named(guest, name):
    return next(each for each in slices(guest) if each["name"] == name)


def add_chat(guest, more="", start="/usr/bin/chat"):
    """A bound service, which has a job on its slice. It logs the UUID at each start, and the slices at each stop."""
    place = "[n for g in json.load(sys.stdin)['gpus'] for s in g['slices'] "
    place += "if s['name'] == 'chat' for n in (g['index'], s['start'])]"
    script = f"""#!/bin/sh
        echo $CUDA_VISIBLE_DEVICES >>/run/given
        exec fake-gpus hold $(python3 -c "import json, sys; print(*{place})" </run/migd/gpus.json)
    """
    guest.write("/usr/bin/chat", script, 0o755)
    at_stop = "ExecStopPost=/bin/sh -c 'fake-gpus count >>/run/stops'"
    guest.unit("chat", f"Type=notify\nNotifyAccess=all\n{ENVIRONMENT}\nExecStart={start}\n{at_stop}\n{more}", BOUND)


def given(guest):
    return guest.ask("cat /run/given").split()


def test_a_bound_service_stays_follows_or_stops_as_its_name_does(lab):
    add_chat(lab)
    first, pid = named(lab, "chat"), lab.show("chat", "MainPID")
    assert (given(lab), first["users"][0]["unit"]) == ([first["uuid"]], "chat.service")

    lab.sh("migd switch small; systemctl restart migd")
    assert (lab.show("chat", "MainPID"), named(lab, "chat")["uuid"]) == (pid, first["uuid"])

    lab.settle("large")  # by the daemon, from inside its sandbox
    eventually(lambda: lab.active("chat"))
    assert (given(lab), lab.ask("cat /run/stops")) == ([first["uuid"], named(lab, "chat")["uuid"]], "7")

    lab.sh("migd switch all-2g; migd apply")
    assert (lab.show("chat", "ActiveState"), lab.ask("ls /run/migd/names")) == ("inactive", "")
    lab.sh("migd switch lab")
    assert lab.active("chat") and given(lab)[2:] == [named(lab, "chat")["uuid"]]


def test_a_bound_service_starts_at_boot_or_as_soon_as_its_name_comes(lab):
    add_chat(lab)
    lab.reboot()
    assert lab.active("chat") and given(lab) == [named(lab, "chat")["uuid"]]
    assert "no slice is called" not in lab.journal()  # it waited for migd, and needed no second try

    lab.sh("migd switch all-2g")
    lab.reboot()  # it ends, although chat has no slice
    assert not lab.active("chat") and given(lab) == []
    lab.settle("small")
    eventually(lambda: lab.active("chat"))
    assert given(lab) == [named(lab, "chat")["uuid"]]


@pytest.mark.parametrize("crashes", [False, True], ids=["hangs", "crashes"])
def test_a_bound_service_follows_its_name_off_a_dead_card(lab, crashes):
    add_chat(lab)
    dead, spare = lab.sim()["cards"]
    lab.set_cards([dead | {"lost": True}, spare])
    if crashes:
        lab.sh("systemctl kill -s KILL chat")
        eventually(lambda: lab.show("chat", "ActiveState") == "failed")
    lab.sh("migd switch spare")
    (new,) = json.loads(lab.ask("migd status --json"))["gpus"][1]["slices"]
    assert given(lab)[1:] == [new["uuid"]]
    assert new["users"][0]["unit"] == "chat.service"


def test_a_service_that_is_slow_to_die_on_a_dead_card_follows_its_name_once_it_has(lab):
    add_chat(lab, "ExecStop=/bin/sh -c 'until test -e /run/dead; do sleep 0.1; done'")
    lab.settle("lab", "MIGD_UNIT_TIMEOUT=2")
    dead, spare = lab.sim()["cards"]
    lab.set_cards([dead | {"lost": True}, spare])
    assert "chat.service did not stop" in lab.run("migd switch spare").stderr
    lab.sh("touch /run/dead")
    eventually(lambda: len(given(lab)) == 2 and lab.run("migd status --ready").returncode == 0)
    assert lab.ask("cat /run/migd/names/chat.env").endswith(given(lab)[1])


def test_a_mistyped_name_shows_in_the_plan_the_status_and_the_doctor(lab):
    add_chat(lab)
    assert "chat.service" in json.loads(lab.ask("migd plan slip --json"))["stop_units"]
    lab.sh("migd switch slip")
    for _ in ("as it was stopped", "as it never started"):
        for command in ("migd status", as_user(65534, "migd status"), "migd doctor"):
            assert "chat.service is bound to the name chat" in lab.ask(command)
        lab.reboot()


def test_the_node_is_well_once_a_slow_service_is_up(lab):
    add_chat(lab, "ExecStartPost=/bin/sh -c 'while test -e /run/loading; do sleep 0.1; done'")
    lab.sh("touch /run/loading")
    lab.select("large", "MIGD_UNIT_TIMEOUT=2")
    lab.says("chat.service did not start")
    lab.sh("rm /run/loading")
    eventually(lambda: lab.run("migd status").returncode == 0)
    lab.says("large: in place")
    assert len(given(lab)) == 2


def test_a_bound_service_may_start_its_container_from_a_script(lab):
    """A scope stands in for the container, which an engine puts outside the service in just that way."""
    scope = f"libpod-{'c' * 64}.scope"
    lab.write("/usr/bin/start-chat", f"#!/bin/sh\nsystemd-run --scope --unit={scope} chat\n", 0o755)
    add_chat(lab, f"Type=simple\nExecStop=/usr/bin/systemctl stop {scope}", start="/usr/bin/start-chat")
    assert eventually(lambda: named(lab, "chat")["users"])[0]["owner"] == f"container {'c' * 12}"
    findings = json.loads(lab.ask("migd doctor --json"))["findings"]
    assert [each["level"] for each in findings if each["check"] == "holders"] == ["ok"]
    lab.sh("migd switch large")
    eventually(lambda: named(lab, "chat")["users"])
    assert given(lab)[1:] == [named(lab, "chat")["uuid"]]


def write_nvidias_spec(guest, library):
    """By a rename, as nvidia-ctk does."""
    edits = {
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "mounts": [{"hostPath": "/opt/libcuda", "containerPath": library, "options": ["ro", "bind"]}],
    }
    devices = [{"name": "all", "containerEdits": {"env": ["ALL=1"]}}]
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": edits}
    guest.write("/run/cdi/draft", json.dumps(spec))
    guest.sh("mv /run/cdi/draft /run/cdi/nvidia.yaml")
    eventually(lambda: library in guest.ask("cat /run/cdi/migd.json"))


def make_device_files_real(guest):
    """CDI takes only real device nodes, and the simulator makes plain files."""
    guest.sh("for file in /dev/nvidia1 /dev/nvidia-caps/*; do test -c $file || mount --bind /dev/null $file; done")


def test_podman_takes_a_slice_by_name(lab):
    def seen_inside(name, library):
        make_device_files_real(lab)
        script = f"echo /dev/nvidia[01]* /dev/nvidia-caps/* $NVIDIA_VISIBLE_DEVICES; /busybox cat {library}"
        return lab.sh(f"{PODMAN} --device migd.local/slice={name} {BOX} sh -c '{script}'").split()

    def expected(name):
        return ["/dev/nvidia1", *sorted(named(lab, name)["files"]), "void", "library"]

    lab.write("/etc/containers/storage.conf", '[storage]\ndriver="vfs"\nrunroot="/run/c"\ngraphroot="/var/lib/c"\n')
    lab.write("/etc/containers/containers.conf", "[containers]\ndefault_sysctls=[]\n")  # a guest may set none
    lab.sh("mkdir -p /opt/box; cp /bin/busybox /opt/box; echo library >/opt/libcuda")
    write_nvidias_spec(lab, "/libcuda.so.1")
    assert seen_inside("chat", "/libcuda.so.1") == expected("chat") != expected("training")
    assert seen_inside("training", "/libcuda.so.1") == expected("training")

    write_nvidias_spec(lab, "/libcuda.so.2")  # as after an upgrade of the driver
    ask_too_late = f"{PODMAN} --device migd.local/slice=chat {BOX} true >/run/during 2>&1; fake-gpus count >/run/count"
    hook = {"command": "/bin/sh", "args": ["-c", ask_too_late], "envs": {"PATH": "/usr/sbin:/usr/bin"}}
    lab.write("/root/hooks.yaml", json.dumps({"version": "v1", "hooks": {"pre-apply-config": [hook]}}))
    lab.sh("migd apply -c large -k /root/hooks.yaml")
    assert "unresolvable CDI devices" in lab.sh("cat /run/during") and lab.sh("cat /run/count") == "4"
    assert seen_inside("chat", "/libcuda.so.2") == expected("chat")
    assert "unresolvable CDI devices" in lab.run(f"{PODMAN} --device migd.local/slice=training {BOX} true").stderr


def as_user(user, script):
    return f"setpriv --reuid={user} --regid={user} --clear-groups {script}"


@pytest.fixture
def background(lab):
    """Starts a script in the guest. It ends with the guest."""
    started = []

    def start(script):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started.append(subprocess.Popen([*lab.enter(), "sh", "-c", f"exec {script}"], text=True, **streams))
        return started[-1]

    yield start
    for each in started:
        each.kill()
        each.wait()
        each.stdout.close()


def test_a_class_starts_at_once_and_each_slice_goes_to_one_student(lab, background):
    lab.sh(f"migd switch small; for user in {' '.join(STUDENTS)}; do useradd $user; done")
    job = "migd run 5gb -- sh -c 'echo $CUDA_VISIBLE_DEVICES $$; exec sleep infinity'"
    jobs = {user: background(as_user(user, job)) for user in STUDENTS}
    first_words = {user: job.stdout.readline().split() for user, job in jobs.items()}
    winners = {user: (words[0], int(words[1])) for user, words in first_words.items() if words[0].startswith("MIG-")}
    assert sorted(uuid for uuid, _ in winners.values()) == sorted(s["uuid"] for s in slices(lab) if not s["name"])
    for user in jobs.keys() - winners.keys():
        assert (jobs[user].communicate()[0], jobs[user].returncode) == ("", 3)
        assert "of the 6 that are taken, student" in " ".join(first_words[user])

    shown = json.loads(lab.ask(as_user(STUDENTS[0], "migd status --json")))["gpus"][0]["slices"]
    assert {s["lease"]["user"]: (s["uuid"], s["lease"]["pid"]) for s in shown if s["lease"]} == winners

    uuid, pid = next(iter(winners.values()))
    waiter = background(as_user(STUDENTS[0], "migd run --wait 60 5gb -- printenv CUDA_VISIBLE_DEVICES"))
    assert waiter.stdout.readline().startswith("waiting")
    lab.sh(f"kill -9 {pid}")
    assert (waiter.communicate()[0].split()[-1], waiter.returncode) == (uuid, 0)

    lab.select("large")
    lab.says("user student")
    assert lab.slices() == 7
    lab.sh(f"kill -9 {' '.join(str(other) for _, other in winners.values() if other != pid)}")
    lab.says("large: in place")


def test_a_user_sees_who_has_what_also_where_proc_hides_other_users(lab, background):
    def owners():
        status = json.loads(lab.ask(as_user("bob", "migd status --json")))
        assert status["daemon"]
        users = [user for each in status["gpus"][0]["slices"] for user in each["users"]]
        return sorted(user["owner"] for user in users)

    lab.sh("useradd alice; useradd bob")
    lab.sh("systemd-run --unit=model -p DynamicUser=yes migd run training -- sleep infinity")
    assert background(as_user("alice", "migd run 5gb -- sh -c 'echo; exec sleep infinity'")).stdout.readline() == "\n"
    eventually(lambda: owners() == ["alice", "service model"])
    (unleased,) = [each["start"] for each in slices(lab) if not each["name"] and not each["lease"]]
    lab.holder("skipper", f"0 {unleased}")

    lab.sh("mount -o remount,hidepid=2 /proc")
    assert len(owners()) == 3 and "alice" in owners()
    assert "no unnamed slice or whole GPU" not in lab.ask(as_user("bob", "migd status"))  # the spare GPU is free
    refused = lab.run(as_user("bob", "migd run 5gb -- true"))
    assert (refused.returncode, "alice" in refused.stderr) == (3, True)
    assert lab.sh(as_user("bob", "migd run gpu -- printenv CUDA_VISIBLE_DEVICES")) == lab.sim()["cards"][1]["uuid"]


def test_a_user_can_plant_nothing_and_no_lock_of_theirs_holds_migd_up(lab):
    lab.sh("useradd mallory; echo precious >/root/precious")
    folders = "/run/migd /run/migd/leases /run/migd/names /run/cdi /var/lib/migd"
    assert lab.sh(as_user("mallory", f"find {folders} -writable -o ! -user root")) == ""
    for folder in folders.split():
        for plant in (f"ln -s /root/precious {folder}/chat.env.new", f"mkfifo {folder}/MIG-new"):
            assert "Permission denied" in lab.run(as_user("mallory", plant)).stderr
    lease = lab.sh("ls /run/migd/leases/MIG-* | head -n 1")
    for plant in (f"ln -sf /root/precious {lease}", f"chmod 666 {lease}", f"truncate -s 1 {lease}"):
        assert lab.run(as_user("mallory", plant)).returncode

    lock_all = f"""
import fcntl, os, pathlib, signal
for folder in map(pathlib.Path, "{folders}".split()):
    for path in filter(lambda path: os.access(path, os.R_OK), (folder, *folder.iterdir())):
        try:
            fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
os.system("systemd-notify --ready")
signal.pause()
"""
    lab.write("/usr/bin/lock-all", f"#!/usr/bin/python3{lock_all}", 0o755)
    lab.sh("systemd-run --unit=locks --uid=mallory -p Type=notify -p NotifyAccess=all lock-all")
    pid = lab.show("locks", "MainPID")

    # Those on the lease files count as leases. That is all that they do.
    lab.sh("migd apply; systemctl restart migd; migd status --wait 30")
    refused = lab.run("migd switch large")
    assert (refused.returncode, f"PID {pid} (lock-all, user mallory" in refused.stderr) == (3, True)
    lab.select("large")
    lab.sh("systemctl restart migd")
    lab.says("user mallory")
    lab.reboot()
    assert (named(lab, "chat")["profile"], lab.sh("cat /root/precious")) == ("3g.20gb", "precious")
