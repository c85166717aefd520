"""Whether the site runs Slurm on this node, as its settings say or its processes show."""

from migd.core.settings import Settings, SlurmMode
from migd.system import procfs
from migd.system.host import Host

NO_ROLL_UNDER_SLURM = (
    "a change cannot roll under Slurm, which kills a node's running jobs when its GPU counts change; "
    "leave out --rolling and MIGD_ROLLING, and use --wait"
)


def under_slurm(host: Host, settings: Settings) -> bool:
    if settings.slurm is SlurmMode.ABSENT:
        return bool(procfs.hosts_own(host, "slurmd", "slurmstepd"))
    return settings.manages_slurm
