"""`migd run`. It imports little, since its time is added to the command's."""

import os
import signal
from argparse import Namespace

from migd.core.errors import quote
from migd.edges import log
from migd.edges.host import Host
from migd.flow import lease

NOT_EXECUTABLE, NOT_FOUND = 126, 127  # as in the shell


def run(options: Namespace, host: Host) -> int:
    """Become the command, so that its streams, signals and exit status need no passing on. Returns only if it fails."""
    uuid = lease.take(host, options.slice, options.wait or 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and the command would inherit that
    program = options.program
    try:
        os.execvpe(program[0], program, {**os.environ, "CUDA_VISIBLE_DEVICES": uuid})
    except OSError as error:
        log.error(f"cannot run {quote(program[0])}: {error.strerror}")
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE
