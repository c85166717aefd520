"""Named slices and leases with real systemd, a real Podman and real users. The GPUs and NVIDIA's spec stand in."""

import json
import shutil
import subprocess

import pytest
from gpu_node import GpuNode, add_fake_gpus
from harness import config, entry, eventually

BOUND = "\n".join(f"{relation}=migd-slice@chat.service" for relation in ("Requires", "PartOf", "After"))
ENVIRONMENT = "EnvironmentFile=/run/migd/names/chat.env"
LABELS = {
    "lab": [entry([0], {"3g.20gb": 1, "1g.5gb": 3}) | {"names": {"chat": "1g.5gb", "training": "3g.20gb"}}],
    "small": [entry([0], {"1g.5gb": 7}) | {"names": {"chat": "1g.5gb"}}],
    "large": [entry([0], {"3g.20gb": 2}) | {"names": {"chat": "3g.20gb"}}],
}
# A user namespace lets crun bind the device nodes, which a guest may not create. It shares the guest's /proc.
PODMAN = "podman run --rm --network=none --uidmap=0:0:65536 --ulimit=host --cgroups=disabled -v /proc:/proc"
BOX = "--rootfs /opt/box /busybox"
STUDENTS = [f"student{number}" for number in range(12)]


@pytest.fixture
def lab(deb, tmp_path):
    """One A100 with `lab` in place. Each slice that is made has a new UUID, so that a stale one shows."""
    guest = GpuNode(tmp_path / "guest", "podman")
    add_fake_gpus(guest.path("/"), "a100-40gb", quirks=["fresh-uuids"])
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


def add_chat(guest):
    """A bound service, which has a job on its slice. It logs the UUID at each start, and the slices at each stop."""
    find_start = "[s['start'] for s in json.load(sys.stdin)['gpus'][0]['slices'] if s['name'] == 'chat']"
    script = f"""#!/bin/sh
        echo $CUDA_VISIBLE_DEVICES >>/run/given
        exec fake-gpus hold 0 $(python3 -c "import json, sys; print(*{find_start})" </run/migd/gpus.json)
    """
    guest.write("/usr/bin/chat", script, 0o755)
    at_stop = "ExecStopPost=/bin/sh -c 'fake-gpus count >>/run/stops'"
    guest.unit("chat", f"Type=notify\nNotifyAccess=all\n{ENVIRONMENT}\nExecStart=/usr/bin/chat\n{at_stop}", BOUND)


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
    assert "no slice is called" not in lab.ask("journalctl -b")  # it waited for migd, and needed no second try

    lab.sh("migd switch all-2g")
    lab.reboot()  # it ends, although chat has no slice
    assert not lab.active("chat") and given(lab) == []
    lab.settle("small")
    eventually(lambda: lab.active("chat"))
    assert given(lab) == [named(lab, "chat")["uuid"]]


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
    guest.sh("for file in /dev/nvidia0 /dev/nvidia-caps/*; do test -c $file || mount --bind /dev/null $file; done")


def test_podman_takes_a_slice_by_name(lab):
    def seen_inside(name, library):
        make_device_files_real(lab)
        script = f"echo /dev/nvidia0* /dev/nvidia-caps/* $NVIDIA_VISIBLE_DEVICES; /busybox cat {library}"
        return lab.sh(f"{PODMAN} --device migd.local/slice={name} {BOX} sh -c '{script}'").split()

    def expected(name):
        return ["/dev/nvidia0", *sorted(named(lab, name)["files"]), "void", "library"]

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
        refusal = jobs[user].communicate()[0]
        assert jobs[user].returncode == 3 and all(f"user {winner}" in refusal for winner in winners), refusal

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


def test_a_user_can_plant_nothing_and_no_lock_of_theirs_holds_migd_up(lab):
    lab.sh("useradd mallory; echo precious >/root/precious")
    folders = "/run/migd /run/migd/leases /run/migd/names /run/cdi /var/lib/migd"
    assert lab.sh(as_user("mallory", f"find {folders} -writable -o ! -user root")) == ""
    for folder in folders.split():
        for plant in (f"ln -s /root/precious {folder}/chat.env.new", f"mkfifo {folder}/MIG-new"):
            assert "Permission denied" in lab.run(as_user("mallory", plant)).stderr
    lease = lab.sh("ls /run/migd/leases/* | head -n 1")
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
