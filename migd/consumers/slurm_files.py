"""The files that migd shares with slurmd: the gres lines, and for a dynamic node, its variables and a note."""

import os
from contextlib import suppress

from migd.consumers.slurm_drain import PLACEHOLDER
from migd.core.errors import MigdError
from migd.edges import files, log, store
from migd.edges.host import Host
from migd.edges.slurmd import Slurmd
from migd.formats import gres, slurm
from migd.formats.slurm import Node

LINES = f"{store.STATE}/gres.conf"
VARIABLES = f"{store.STATE}/gres.env"
NOTE = f"{store.RUNTIME}/slurm-node"
_HEADING = "# Written by migd at each boot and change.\n"


def has_lines(host: Host, text: str) -> bool:
    return files.text_if_any(host.path(LINES)) == (_HEADING + text).strip()


def write_lines(host: Host, text: str) -> None:
    _write(host, LINES, _HEADING + text)


def write_variables(host: Host, value: str, drained: bool) -> None:
    """The reason here only holds the place, as an administrator's text is not safe on slurmd's command line."""
    state = f"State=DRAIN Reason={PLACEHOLDER}" if drained else ""
    _write(host, VARIABLES, f'{_HEADING}MIGD_GRES={value}\nMIGD_NODE_STATE="{state}"\n')


def ask_for_note(host: Host) -> None:
    """Have the example drop-in note how the node stands, just before slurmd's registration replaces its reason.

    migd cannot do that itself. It runs before the network and munge are up, and a boot must not wait for them.
    """
    with suppress(OSError):
        os.close(files.open_file(host.path(NOTE), os.O_RDONLY | os.O_CREAT))


def note(host: Host) -> Node | None:
    """The node as the drop-in saw it, if it did."""
    text = files.text_if_any(host.path(NOTE))
    return slurm.node(text) if " State=" in text else None


def drop_note(host: Host) -> None:
    with suppress(OSError):
        files.remove(host.path(NOTE))


def _write(host: Host, name: str, text: str) -> None:
    path = host.path(name)
    try:
        if files.update(path, text.encode()):
            log.info(f"wrote {path}")
    except OSError as error:
        raise MigdError(f"cannot write {path}: {error.strerror}") from None


def detects(host: Host, slurmd: Slurmd, name: str) -> bool:
    """Whether slurmd asks NVML for the devices."""
    return "nvml" in slurm.setting(slurmd.read(host, "gres.conf"), "autodetect", name).lower()


def declared(host: Host, slurmd: Slurmd, name: str) -> gres.Counts | None:
    """The counts in this node's copy of slurm.conf. None if that has no line for the node."""
    line = slurm.node_line(slurmd.read(host, "slurm.conf"), name)
    return None if line is None else gres.parse(line.get("gres", ""))


def agrees(host: Host, slurmd: Slurmd, name: str, configured: gres.Counts, gpus: gres.Gpus, short: bool) -> bool:
    detected = gres.counts(gpus) if detects(host, slurmd, name) else None
    return gres.agrees(configured, gres.counts(gpus, short), detected)
