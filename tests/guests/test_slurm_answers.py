"""The contract of the stand-in for Slurm, held against a real Slurm 24.11. No migd is installed."""

import os
import shlex
import time

import pytest

from migd.core.errors import ProgramFailed
from tests.guests.guest import Guest
from tests.guests.slurm_conf import ADDRESS, SLURM_CONF
from tests.support.fake_slurm import HOST
from tests.support.slurm_contract import TWO, Contract, Site
from tests.support.waiting import eventually

MORE_CONF = "MaxNodeCount=4\nRebootProgram=/bin/true\nMessageTimeout=4\n"


class RealSite(Site):
    def __init__(self, guest):
        self._guest, self.write, self._user = guest, guest.write, ""

    def start(self, name="n1", hostname="box", options=None):
        self.name, self._hostname = name, hostname
        self._options = ["-N", name] if options is None else options
        command = shlex.join(["/usr/sbin/slurmd", "--systemd", *self._options])
        if "-Z" in self._options:
            command += ' --conf "Gres=${MIGD_GRES} ${MIGD_NODE_STATE}"'
        unit = f"[Service]\nEnvironmentFile=/var/lib/migd/gres.env\nExecStart=\nExecStart={command}\n"
        self.write("/etc/systemd/system/slurmd.service.d/test.conf", unit)
        self._guest.sh("systemctl daemon-reload")
        self.set_gpus(2)
        self.configure(TWO)
        self.restart_slurmd()
        self.becomes(lambda node: "IDLE" in node.flags and node.slurmd_started)

    def ask(self, argv, timeout=15, environment=None):
        done = self._guest.run(f"SLURM_TIME_FORMAT=%s {self._user} {shlex.join(argv)}")
        if done.returncode:
            raise ProgramFailed(argv[0], done.stderr or done.stdout)
        return done.stdout

    def configure(self, value):
        line = f"NodeName={self.name} NodeHostname={self._hostname} NodeAddr=127.0.0.1 CPUs=1 Gres={value}\n"
        if "-Z" in self._options:
            line = ""
        elif "-F" in self._options:
            line = f"NodeName={self.name} State=FUTURE Features=any Gres={value} {self._hardware()}\n"
        self.write("/etc/slurm/slurm.conf", SLURM_CONF.replace("=guest(", "=box(") + MORE_CONF + line)
        self._guest.sh("systemctl reset-failed; systemctl restart slurmctld")
        eventually(lambda: "is UP" in self._guest.ask("scontrol ping"))

    def _hardware(self):
        """A future node is given only to a host that has exactly its processors."""
        return " ".join(self._guest.sh("slurmd -C").split()[1:6])

    def restart_slurmd(self):
        """Waits until the controller has heard of the new one, whose start it knows to the second."""
        eventually(lambda: not (node := self.node()) or node.slurmd_started < int(time.time()))
        began = int(time.time())
        self._guest.sh("systemctl reset-failed; systemctl restart slurmd")
        self.becomes(lambda node: node.slurmd_started >= began)

    def start_job(self):
        job = self._guest.sh("sbatch --parsable -D /tmp -o /dev/null --gres=gpu:1 --wrap 'sleep 600'")
        eventually(lambda: self._guest.ask(f"squeue -h -j {job} -o %T") == "RUNNING")
        return job

    def reserve(self):
        self._guest.sh(f"scontrol create reservation=r StartTime=now Duration=60 Users=root Nodes={self.name}")
        self.becomes(lambda node: "RESERVED" in node.flags)

    def stop_controller(self):
        self._guest.sh("systemctl stop slurmctld")

    def lose_rights(self):
        self._user = "setpriv --reuid=nobody --regid=nogroup --clear-groups"

    def controller(self, *options):
        system = os.uname()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "uname", lambda: os.uname_result((system[0], HOST, *system[2:])))
            controller = super().controller(*options)
            assert controller.name  # which it keeps
        return controller


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    guest = Guest(tmp_path_factory.mktemp("guest"), "trixie-slurm")
    guest.write("/etc/hostname", f"{HOST}\n")
    guest.write("/etc/hosts", f"127.0.0.1 localhost\n192.0.2.1 {HOST} box.cluster\n192.0.2.1 box\n")
    guest.write("/etc/host.conf", "multi off\n")
    guest.write("/etc/systemd/system/address.service", ADDRESS)
    guest.write("/etc/slurm/gres.conf", "Include /var/lib/migd/gres.conf\n")
    guest.write("/etc/slurm/cgroup.conf", "CgroupPlugin=disabled\n")
    try:
        guest.boot()
        guest.sh(f"hostname {HOST}; systemctl start address munge; touch /dev/nvidia0 /dev/nvidia1 /dev/nvidia2")
        yield guest
    finally:
        guest.power_off()


@pytest.fixture
def site(guest):
    yield RealSite(guest)
    print(guest.ask("journalctl -b -o cat -u slurmd -u slurmctld | grep -v 'fix your gres.conf' | tail -n 40"))
    guest.run("systemctl kill -s KILL slurmd slurmctld")  # with the jobs
    guest.sh("systemctl stop slurmd slurmctld; rm -rf /var/lib/slurm/slurmctld/* /var/lib/slurm/slurmd/*")


class TestTheRealSlurm(Contract):
    pass
