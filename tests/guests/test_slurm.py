"""Real jobs across a change, under a real Slurm: 22.05 on Debian 12 and 24.11 on Debian 13."""

import json
import re
import shutil
import time

import pytest

from tests.guests.gpu_node import GpuNode, add_fake_gpus
from tests.guests.slurm_conf import ADDRESS, SLURM_CONF
from tests.support import harness

BALANCED = "gpu:nvidia_a100_2g.10gb:2,gpu:nvidia_a100_1g.5gb:4,gpu:nvidia_a100_3g.20gb:2"
SEVENS = "gpu:nvidia_a100_1g.5gb:14"
WHOLE = "gpu:nvidia_a100-sxm4-40gb:2"
EXAMPLES = "/usr/share/doc/migd/examples/slurm"


def eventually(condition, seconds=30):
    """Each look starts processes in the guest, so it pauses between them."""
    return harness.eventually(lambda: condition() or time.sleep(0.2), seconds)


class Cluster(GpuNode):
    """The guest is the controller and its only node, and has all-balanced in place."""

    name, etc, shell = "n1", "/etc/slurm", ""

    def set_up(self, deb, old):
        self.old = old
        add_fake_gpus(self.path("/"), "2xa100-40gb")
        self.write("/etc/systemd/system/address.service", ADDRESS)
        self.write("/etc/slurm/gres.conf", "Include /var/lib/migd/gres.conf\n")
        # The guest cannot confine jobs, and Slurm's detection of cgroups fails on some hosts.
        self.write("/etc/slurm/cgroup.conf", f"CgroupPlugin={'cgroup/v1' if old else 'disabled'}\n")
        self.boot()
        shutil.copy(deb, self.path("/root/migd.deb"))
        self.sh("dpkg -i /root/migd.deb; systemctl enable --now address munge")

    def static(self, gres=BALANCED, *settings):
        self.settle("all-balanced", *(settings or ["MIGD_SLURM=yes"]))
        self.configure(gres)
        eventually(self.in_service)

    def configure(self, gres):
        line = f"NodeName={self.name} NodeHostname=guest NodeAddr=127.0.0.1 CPUs=1 Gres={gres}\n"
        self.write(f"{self.etc}/slurm.conf", SLURM_CONF + line)
        self.sh("systemctl reset-failed; systemctl enable slurmctld slurmd; systemctl restart slurmctld")
        self.sh("systemctl restart slurmd")

    def dynamic(self, drop_in=None, more=""):
        self.name = "guest"
        self.settle("all-balanced", "MIGD_SLURM=dynamic")
        self.write(f"{self.etc}/slurm.conf", f"{SLURM_CONF}MaxNodeCount=4\n{more}\n")
        text = drop_in or self.sh(f"cat {EXAMPLES}/slurmd-dynamic.conf")
        self.write(
            "/etc/systemd/system/slurmd.service.d/migd.conf", text.replace("--systemd", "-D -s") if self.old else text
        )
        self.sh("systemctl daemon-reload; systemctl enable --now slurmctld; systemctl enable --now slurmd")
        eventually(self.in_service)

    def slurm(self, command):
        return self.ask(self.shell + command)

    def field(self, key):
        found = re.search(rf"(?m)^ +{key}=(.*)", self.slurm(f"scontrol show node {self.name}"))
        return re.sub(r" \[.*|\(S:.*?\)", "", found[1]) if found else ""

    def in_service(self):
        return re.match(r"(IDLE|MIXED|ALLOCATED)(\+DYNAMIC_NORM)? ", self.field("State"))

    def offers(self, gres):
        return self.in_service() and self.field("Gres") == gres

    def drained_for(self, reason):
        return "DRAIN" in self.field("State") and reason in self.field("Reason")

    def submit(self, script, gres="gpu:1"):
        options = f"--parsable --no-requeue -D /tmp -o /dev/null {gres and f'--gres={gres}'}"
        return self.sh(f"{self.shell}sbatch {options} --wrap '{script}'").split()[-1]

    def job_state(self, job):
        return self.slurm(f"squeue -h -t all -j {job} -o %T")

    def long_job(self, gres="gpu:1"):
        """It has its device, and never opens it."""
        job = self.submit("until rm /run/finish; do sleep 0.2; done", gres)
        eventually(lambda: self.job_state(job) == "RUNNING")
        return job

    def finish(self, job):
        self.sh("touch /run/finish")
        eventually(lambda: self.job_state(job) == "COMPLETED")

    def runs_a_job(self, gres):
        job = self.submit("true", gres)
        return eventually(lambda: self.job_state(job) == "COMPLETED")

    def boot_into(self, label):
        self.sh("systemctl stop migd")
        self.select(label, "MIGD_SLURM=dynamic")
        self.run("systemctl --no-block reboot")
        self.process.wait(120)
        self.power_off()
        self.power_on()
        eventually(lambda: self.active("migd-ready"))

    def status(self):
        return json.loads(self.ask("migd status --json"))

    def is_done(self):
        """A layout is in place before Slurm has heard of it. Until then `status` has a note."""
        status = self.status()
        return status["ok"] and "the node is still drained for a change" not in status["notes"]


@pytest.fixture
def cluster(deb, tmp_path, request):
    version = getattr(request, "param", "24.11")
    guest = Cluster(tmp_path / "guest", {"22.05": "bookworm", "24.11": "trixie-slurm"}[version])
    try:
        guest.set_up(deb, old=version == "22.05")
        yield guest
    finally:
        if guest.process and guest.process.poll() is None:
            journal = "journalctl -b -o short-monotonic | grep -v 'fix your gres.conf' | tail -n 80"
            print(guest.ask(f"{guest.shell}timeout 2 scontrol show node || true; {journal}"))
        guest.power_off()


on_both = pytest.mark.parametrize("cluster", ["22.05", "24.11"], indirect=True)


@on_both
def test_a_job_is_waited_for_and_the_node_returns_once_slurm_conf_agrees(cluster):
    cluster.static()
    assert f"slurm.conf will need Gres={SEVENS}" in " ".join(cluster.sh("migd plan -c all-1g.5gb").split())
    job = cluster.long_job()
    cluster.select("all-1g.5gb", "MIGD_SLURM=yes")
    cluster.says(f"Slurm job {job} of root")
    assert (cluster.drained_for("migd: changing"), cluster.slices()) == (True, 8)

    cluster.select("all-balanced", "MIGD_SLURM=no")  # withdrawn, even with the setting turned off
    eventually(cluster.in_service)

    cluster.select("all-1g.5gb", "MIGD_SLURM=yes")
    cluster.says("waiting")
    cluster.finish(job)
    cluster.says(f"n1 stays drained: slurm.conf needs Gres={SEVENS}")
    assert SEVENS in cluster.status()["reason"] and f"Gres={SEVENS}" in cluster.ask("migd doctor")

    # Only the controller learns of the mended file. slurmd, which still has the old one, is left to migd.
    cluster.sh("systemctl restart migd")
    cluster.sh(f"sed -i 's/Gres=.*/Gres={SEVENS}/' /etc/slurm/slurm.conf; systemctl restart slurmctld")
    eventually(lambda: cluster.offers(SEVENS), 60)
    assert cluster.runs_a_job("gpu:nvidia_a100_1g.5gb:1")
    eventually(lambda: cluster.status()["ok"])


@on_both
def test_a_dynamic_node_changes_unattended_and_keeps_an_administrators_drain(cluster):
    cluster.dynamic()
    job = cluster.long_job()
    cluster.sh(f"cp {EXAMPLES}/migd-* /etc/systemd/system; systemctl daemon-reload")
    cluster.sh("systemd-analyze verify migd-day.timer; systemctl start --no-block migd-switch@all-disabled")
    eventually(lambda: cluster.drained_for("migd:"))
    cluster.finish(job)
    eventually(lambda: cluster.offers(WHOLE) and cluster.show("migd-switch@all-disabled", "ActiveState") == "inactive")
    assert cluster.runs_a_job("gpu:nvidia_a100-sxm4-40gb:1")

    reason = 'the "big" fan; $(touch x)'
    cluster.sh(f"scontrol update NodeName=guest State=DRAIN 'Reason={reason}'")
    queued = cluster.submit("true")
    cluster.sh("migd switch all-1g.5gb")
    assert (cluster.field("Gres"), cluster.field("Reason"), cluster.job_state(queued)) == (SEVENS, reason, "PENDING")
    assert "DRAIN" not in cluster.sh("cat /var/lib/migd/gres.env")

    # A boot into another layout. The controller is up first, as it is where it has a machine of its own.
    late = "[Unit]\nAfter=slurmctld.service munge.service\n"
    cluster.write("/etc/systemd/system/slurmd.service.d/late.conf", late)
    cluster.boot_into("all-disabled")
    eventually(lambda: cluster.field("Gres") == WHOLE and cluster.is_done(), 60)
    assert (cluster.field("Reason"), cluster.job_state(queued)) == (reason, "PENDING")

    # A boot into another layout, while the controller is away.
    cluster.sh("scontrol update NodeName=guest State=RESUME")
    eventually(lambda: cluster.job_state(queued) == "COMPLETED")
    cluster.sh("systemctl disable slurmctld")
    cluster.boot_into("all-balanced")
    cluster.sh("systemctl start slurmctld")
    eventually(lambda: cluster.offers(BALANCED), 90)


@on_both
def test_a_node_with_a_full_domain_name_is_drained_for_each_change_and_keeps_its_pending_reboot(cluster):
    cluster.name = "guest.example.org"
    cluster.write("/etc/hosts", f"127.0.0.1 {cluster.name} guest\n")
    cluster.settle("all-balanced", "MIGD_SLURM=yes")
    line = f"NodeName={cluster.name} NodeAddr=127.0.0.1 CPUs=1 Gres={BALANCED}\n"
    cluster.write("/etc/slurm/slurm.conf", f"{SLURM_CONF}RebootProgram=/bin/true\n{line}")
    cluster.sh("systemctl start slurmctld; systemctl start slurmd")
    eventually(cluster.in_service)
    job = cluster.long_job()
    assert f"Slurm job {job}" in cluster.run("migd switch all-1g.5gb").stderr
    eventually(cluster.in_service)

    cluster.select("all-1g.5gb", "MIGD_SLURM=yes")
    eventually(lambda: cluster.drained_for("migd: changing"))
    cluster.sh(f"scontrol reboot {cluster.name}")
    cluster.select("all-balanced", "MIGD_SLURM=yes")
    eventually(lambda: "DRAIN" not in cluster.field("State"))
    assert "REBOOT_REQUESTED" in cluster.field("State")
    assert cluster.slices() == 8


def test_a_node_without_migd_starts_on_the_shared_gres_conf_once_it_has_the_examples_empty_file(cluster):
    cluster.sh(f"cp {EXAMPLES}/migd-gres.conf /etc/tmpfiles.d; dpkg --purge migd; rm -rf /var/lib/migd")
    cluster.sh("systemd-tmpfiles --create migd-gres.conf")
    cluster.configure("gpu:0")
    eventually(cluster.in_service)
    cluster.write("/var/lib/migd/gres.conf", "# lines\n")
    assert cluster.sh("systemd-tmpfiles --create migd-gres.conf; cat /var/lib/migd/gres.conf") == "# lines"


def test_a_dynamic_node_survives_a_crash_right_after_its_deletion(cluster):
    start = 'ExecStart=\nExecStart=/usr/sbin/slurmd --systemd -Z --conf "Gres=${MIGD_GRES}"'
    cluster.dynamic(f"[Service]\nEnvironmentFile=/var/lib/migd/gres.env\n{start}\n")
    cluster.sh("scontrol update NodeName=guest State=DRAIN Reason=repairs; mv /usr/bin/scontrol /usr/bin/real")
    cluster.write("/usr/bin/scontrol", '#!/bin/sh\nreal "$@" || exit\n[ "$1" != delete ] || kill -9 $PPID\n', 0o755)
    assert cluster.run("migd switch all-1g.5gb").returncode not in (0, 1)
    eventually(lambda: cluster.field("Gres") == SEVENS and cluster.drained_for("repairs"), 60)
    eventually(lambda: cluster.status()["ok"])


def test_a_configless_node_in_a_reservation_stays_drained_until_it_can_be_deleted(cluster):
    start = 'ExecStart=\nExecStart=/usr/sbin/slurmd --systemd -Z --conf-server guest --conf "Gres=${MIGD_GRES}"'
    cluster.sh("mv /etc/slurm /etc/head; mkdir /etc/slurm")
    cluster.etc, cluster.shell = "/etc/head", "SLURM_CONF=/etc/head/slurm.conf "
    unit = "[Unit]\nConditionPathExists=\n[Service]\n"
    cluster.write("/etc/systemd/system/slurmctld.service.d/head.conf", f"{unit}Environment={cluster.shell}\n")
    cluster.dynamic(f"{unit}EnvironmentFile=/var/lib/migd/gres.env\n{start}\n", "SlurmctldParameters=enable_configless")
    cluster.sh(f"{cluster.shell}scontrol create reservation=r StartTime=now Duration=60 Users=root Nodes=guest")
    eventually(lambda: "RESERVED" in cluster.field("State"))
    done = cluster.run("migd switch all-1g.5gb")
    assert (done.returncode, "scontrol delete" in done.stderr, cluster.drained_for("migd:")) == (1, True, True)
    cluster.sh(f"{cluster.shell}scontrol delete reservation=r")
    eventually(lambda: cluster.offers(SEVENS))
    assert cluster.runs_a_job("gpu:nvidia_a100_1g.5gb:1")


def test_a_drain_made_during_the_wait_stays_and_gets_its_reason_back(cluster):
    cluster.static()
    job = cluster.long_job()
    cluster.select("all-disabled", "MIGD_SLURM=yes")
    eventually(lambda: cluster.drained_for("migd:"))
    cluster.sh("scontrol update NodeName=n1 State=DRAIN Reason=repairs")
    cluster.finish(job)
    eventually(lambda: "INVALID_REG" in cluster.field("State"))
    cluster.configure(WHOLE)
    eventually(cluster.is_done, 60)
    assert cluster.drained_for("repairs")


def test_a_drain_of_slurms_own_is_not_lifted_and_the_command_is_given(cluster):
    cluster.static()
    cluster.configure(SEVENS)
    eventually(lambda: cluster.drained_for("gres/gpu"))
    command = "scontrol update NodeName=n1 State=RESUME"
    done = cluster.run("migd switch all-1g.5gb")
    assert (done.returncode, command in done.stderr) == (1, True)
    eventually(lambda: command in cluster.ask("migd status"))  # the daemon may be looking at the node just then
    assert not cluster.in_service()
    cluster.sh(command)
    eventually(lambda: cluster.status()["ok"])


def test_a_lost_gpu_or_driver_drains_the_node_until_the_slices_are_back(cluster):
    cluster.static()
    job, lines, cards = cluster.long_job(), cluster.sh("cat /var/lib/migd/gres.conf"), cluster.sim()["cards"]
    cluster.set_cards([cards[0], cards[1] | {"lost": True}])
    cluster.sh("systemctl reload migd")
    eventually(lambda: cluster.drained_for("GPU 1 (0000:0a:00.0): the GPU has fallen off the bus"))
    assert (cluster.job_state(job), cluster.sh("cat /var/lib/migd/gres.conf")) == ("RUNNING", lines)
    cluster.set_cards(cards)
    cluster.sh("systemctl reload migd")
    eventually(cluster.in_service)

    cluster.sh("mv /sys/module/nvidia /sys/module/gone")
    eventually(lambda: cluster.drained_for("driver is gone"))
    cluster.sh("mkdir /sys/module/nvidia")
    eventually(cluster.in_service)
    cluster.finish(job)


def test_slurm_is_found_below_opt_with_its_own_conf_and_name(cluster):
    cluster.name, cluster.etc = "gpu07", "/opt/slurm/conf"
    cluster.shell = "PATH=/opt/slurm/bin:$PATH SLURM_CONF=/opt/slurm/conf/slurm.conf "
    cluster.sh("mkdir -p /opt/slurm/bin /opt/slurm/sbin; mv /etc/slurm /opt/slurm/conf")
    cluster.sh("cd /usr/bin; mv scontrol squeue sbatch /opt/slurm/bin; mv /usr/sbin/slurmd /opt/slurm/sbin")
    where = "[Unit]\nConditionPathExists=\n[Service]\nEnvironment=SLURM_CONF=/opt/slurm/conf/slurm.conf\n"
    start = "ExecStart=\nExecStart=/opt/slurm/sbin/slurmd --systemd -N gpu07\n"
    cluster.write("/etc/systemd/system/slurmctld.service.d/opt.conf", where)
    cluster.write("/etc/systemd/system/slurmd.service.d/opt.conf", where + start)
    cluster.sh("systemctl daemon-reload")
    cluster.static("gpu:8", "MIGD_SLURM=yes", "MIGD_SLURM_SHORT_TYPES=yes")
    job, slurmd = cluster.long_job(), cluster.show("slurmd", "MainPID")
    assert f"Slurm job {job}" in cluster.run("migd switch all-1g.10gb").stderr
    cluster.finish(job)
    cluster.sh("migd switch all-1g.10gb")  # eight devices again, which agrees with an untyped count
    eventually(cluster.in_service)  # Slurm shows a resumed node as not responding until it has heard from it
    assert cluster.show("slurmd", "MainPID") != slurmd
    assert cluster.sh("grep -c 'Type=1g.10gb ' /var/lib/migd/gres.conf") == "8"
    assert "/opt/slurm/conf/gres.conf" not in cluster.ask("migd doctor") and cluster.runs_a_job("gpu:1")


@on_both
def test_with_the_setting_absent_only_a_job_with_a_gpu_blocks_and_nothing_is_drained(cluster):
    cluster.settle("all-balanced")
    cluster.sh("migd export -o gres >/etc/slurm/gres.conf")
    cluster.configure(BALANCED)
    eventually(cluster.in_service)
    job, slurmd = cluster.long_job(), cluster.show("slurmd", "MainPID")
    done = cluster.run("migd switch all-1g.5gb")
    assert (done.returncode, f"Slurm job {job}" in done.stderr, "MIGD_SLURM=yes" in done.stderr) == (3, True, True)
    assert cluster.run("MIGD_SLURM=no migd plan --exit-code -c all-1g.5gb").returncode == 1
    cluster.finish(job)
    job = cluster.long_job(gres="")
    cluster.sh("migd switch all-1g.5gb")
    time.sleep(2)  # for the daemon's own pass
    assert cluster.in_service() and (cluster.show("slurmd", "MainPID"), cluster.job_state(job)) == (slurmd, "RUNNING")


@pytest.mark.parametrize("cluster", ["22.05"], indirect=True)
def test_slurmd_accepts_the_gres_lines_for_slices_and_whole_gpus(cluster):
    layouts = "mig-configs: {half: [{devices: 0, mig-enabled: true, mig-devices: {3g: 2}}]}"
    cluster.write("/etc/migd/config.yaml", layouts)
    cluster.settle("half")
    lines = cluster.sh("migd export -o gres | tee /etc/slurm/gres.conf").split("\n")
    assert lines[1].endswith("=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap147,/dev/nvidia-caps/nvidia-cap148")
    cluster.configure(lines[0].partition("Gres=")[2])
    cluster.sh("for file in /dev/nvidia? /dev/nvidia-caps/*; do mount --bind /dev/null $file; done")  # real devices
    said = cluster.sh("slurmd -G 2>&1")
    assert said.count("Type=nvidia_a100_3g.20gb Count=1") == 2, said
    assert "Type=nvidia_a100-sxm4-40gb Count=1" in said and "error" not in said
