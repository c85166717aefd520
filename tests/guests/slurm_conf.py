"""What every Slurm guest needs."""

SLURM_CONF = """ClusterName=test
SlurmctldHost=guest(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
PartitionName=all Nodes=ALL Default=YES
"""
# Slurm resolves no address at all on a machine that has only a loopback interface.
ADDRESS = """[Unit]
Before=munge.service migd.service
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -ec 'ip link add fake0 type veth; ip address add 192.0.2.1/24 dev fake0'
[Install]
WantedBy=multi-user.target
"""
