"""The shipped hooks, inside the unit's sandbox. Slurm and promtool are real; crictl and nvidia-ctk stand in."""

import pytest
from harness import eventually

SLURM_CONF = """ClusterName=test
SlurmctldHost=guest(127.0.0.1)
SlurmUser=root
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=n1 NodeHostname=guest NodeAddr=127.0.0.1 CPUs=1 Gres={}
PartitionName=all Nodes=n1 Default=YES
"""
BALANCED = "gpu:nvidia_a100_2g.10gb:2,gpu:nvidia_a100_1g.5gb:4,gpu:nvidia_a100_3g.20gb:2"
SEVENS = "gpu:nvidia_a100_1g.5gb:14"


def write_slurm_conf(node, gres):
    node.write("/etc/slurm/slurm.conf", SLURM_CONF.format(gres))
    node.write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")  # unused; detection fails on a hybrid host


def configure_slurm(node, gres):
    write_slurm_conf(node, gres)
    node.sh("systemctl restart munge slurmctld slurmd")


def slurm_state(node):
    return node.ask("sinfo -h -n n1 -o '%T %E'")


@pytest.fixture
def slurm(node):
    node.sh("ip link add fake0 type veth; ip address add 192.0.2.1/24 dev fake0")  # or getaddrinfo finds nothing
    node.write("/etc/slurm/gres.conf", "Include /var/lib/migd/gres.conf\n")
    node.settle("all-balanced", "MIGD_SLURM=yes")
    eventually(node.path("/var/lib/migd/gres.conf").exists)
    configure_slurm(node, BALANCED)
    eventually(lambda: slurm_state(node) == "idle none")
    return node


def test_slurmd_accepts_the_gres_lines_for_slices_and_whole_gpus(machines):
    node = machines()
    node.write("/etc/migd/config.yaml", "mig-configs: {half: [{devices: 0, mig-enabled: true, mig-devices: {3g: 2}}]}")
    node.settle("half")
    lines = node.sh("migd export -o gres | tee /etc/slurm/gres.conf").split("\n")
    assert lines[1].endswith("=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap147,/dev/nvidia-caps/nvidia-cap148")
    write_slurm_conf(node, lines[0].partition("Gres=")[2])
    node.sh("for file in /dev/nvidia? /dev/nvidia-caps/*; do mount --bind /dev/null $file; done")  # real devices
    said = node.sh("slurmd -G 2>&1")
    assert said.count("Type=nvidia_a100_3g.20gb Count=1") == 2, said
    assert "Type=nvidia_a100-sxm4-40gb Count=1" in said and "error" not in said


def test_slurm_is_drained_for_a_change_and_resumed_once_slurm_conf_agrees(slurm):
    job = slurm.sh("sbatch --parsable --gres=gpu:1 -o /dev/null --wrap 'sleep 600'")
    eventually(lambda: slurm.ask("squeue -h -o %T") == "RUNNING")
    slurm.select("all-1g.5gb", "MIGD_SLURM=yes", "MIGD_HOOK_TIMEOUT=5")
    slurm.says(f"Slurm job {job} of root")
    assert (slurm_state(slurm), slurm.slices()) == ("draining migd: changing the MIG layout", 8)

    slurm.select("all-balanced")  # even with the hook turned off
    eventually(lambda: slurm_state(slurm) == "allocated none")

    slurm.select("all-1g.5gb", "MIGD_SLURM=yes")
    slurm.says("waiting")
    slurm.sh(f"scancel {job}")
    slurm.says(f"n1 stays drained: slurm.conf needs Gres={SEVENS}")
    assert slurm.sh("grep -c 1g.5gb.M /var/lib/migd/gres.conf") == "14"
    configure_slurm(slurm, SEVENS)
    eventually(lambda: slurm_state(slurm) == "idle none", 90)
    slurm.sh("rm /var/lib/migd/gres.conf")
    slurm.reboot()
    assert slurm.sh("grep -c 1g.5gb.M /var/lib/migd/gres.conf") == "14"


def test_a_node_that_someone_else_drained_stays_drained(slurm):
    configure_slurm(slurm, "gpu:8")
    slurm.sh("scontrol update NodeName=n1 State=DRAIN Reason=repairs")
    slurm.sh("migd switch all-1g.10gb")
    assert slurm_state(slurm) == "drained repairs"
