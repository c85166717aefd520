"""`migd run`. It imports little, since its time is added to the command's."""

import os
import signal
from argparse import Namespace
from pathlib import Path

from migd.core.errors import quote
from migd.slices import pick
from migd.system import files, log
from migd.system.host import Host

NOT_EXECUTABLE, NOT_FOUND = 126, 127  # as in the shell


def run(options: Namespace, host: Host) -> int:
    """Become the command, so that its streams, signals and exit status need no passing on. Returns only if it fails."""
    uuid = pick.take(host, options.slice, options.wait or 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and the command would inherit that
    program = options.program
    try:
        os.execvpe(program[0], program, {**_callers_environment(), "CUDA_VISIBLE_DEVICES": uuid})
    except OSError as error:
        log.error(f"cannot run {quote(program[0])}: {error.strerror}")
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE


def _callers_environment() -> dict[str, str]:
    """In the C locale, Python sets LC_CTYPE for itself. The kernel still has what the caller gave."""
    environment = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    for line in files.kernel_text(Path("/proc/self/environ")).split("\0"):
        name, _, value = line.partition("=")
        if name == "LC_CTYPE":
            environment[name] = value
    return environment
