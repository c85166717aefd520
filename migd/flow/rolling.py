"""Whether a change rolls. Which of its GPUs then go ahead is decided in `admit`."""

from migd.core.errors import BadInput
from migd.core.settings import Settings, SlurmMode
from migd.edges import log, procfs
from migd.edges.host import Host

NO_ROLL_UNDER_SLURM = (
    "a change cannot roll under Slurm, which kills a node's running jobs when its GPU counts change; "
    "leave out --rolling and MIGD_ROLLING, and use --wait"
)


def for_a_command(host: Host, settings: Settings, asked: bool) -> bool:
    rolls = asked or settings.rolling
    if rolls and under_slurm(host, settings):
        raise BadInput(NO_ROLL_UNDER_SLURM)
    return rolls


def for_the_daemon(host: Host, settings: Settings, asked: bool) -> bool:
    try:
        return for_a_command(host, settings, asked)
    except BadInput as refusal:
        log.warning(str(refusal))  # the boot still needs its layout, so the daemon goes on, all or nothing
        return False


def under_slurm(host: Host, settings: Settings) -> bool:
    if settings.slurm is SlurmMode.ABSENT:
        return bool(procfs.hosts_own(host, "slurmd", "slurmstepd"))
    return settings.manages_slurm
