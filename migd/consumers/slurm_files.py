"""The two files that migd keeps for slurmd: the gres lines, and for a dynamic node, its variables."""

from migd.consumers.slurm_drain import MARK
from migd.core.errors import MigdError
from migd.edges import files, log, store
from migd.edges.host import Host
from migd.edges.slurmd import Slurmd
from migd.formats import gres, slurm
from migd.formats.slurm import Node

LINES = f"{store.STATE}/gres.conf"
VARIABLES = f"{store.STATE}/gres.env"
_HEADING = "# Written by migd at each boot and change.\n"


def write_lines(host: Host, text: str) -> None:
    _write(host, LINES, _HEADING + text)


def write_variables(host: Host, value: str, drained: bool) -> None:
    """The reason here only holds the place, as an administrator's text is not safe on slurmd's command line."""
    state = f"State=DRAIN Reason={MARK}" if drained else ""
    _write(host, VARIABLES, f'{_HEADING}MIGD_GRES={value}\nMIGD_NODE_STATE="{state}"\n')


def _write(host: Host, name: str, text: str) -> None:
    path = host.path(name)
    try:
        if not path.exists() or path.read_bytes() != text.encode():
            files.write(path, text.encode())
            log.info(f"wrote {path}")
    except OSError as error:
        raise MigdError(f"cannot write {path}: {error.strerror}") from None


def detects(host: Host, slurmd: Slurmd, name: str) -> bool:
    """Whether slurmd asks NVML for the devices."""
    return "nvml" in slurm.setting(slurmd.read(host, "gres.conf"), "autodetect", name).lower()


def agrees(host: Host, slurmd: Slurmd, name: str, node: Node, gpus: gres.Gpus, short: bool) -> bool:
    detected = gres.counts(gpus) if detects(host, slurmd, name) else None
    return gres.agrees(node.gpus, gres.counts(gpus, short), detected)
