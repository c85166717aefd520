"""The entry point: parse, pick the host, run a command, and turn errors into an exit status."""

import gc
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from importlib import import_module
from typing import NoReturn

from migd.cli import arguments
from migd.core.errors import MigdError
from migd.system import log
from migd.system.host import Host


def main(argv: list[str], host: Host | None = None) -> int:
    options = arguments.parse(argv)
    host = host or Host()
    try:
        arguments.fill_from_environment(options)
        if options.debug:
            log.show_debug()
        if options.simulate is not None:
            from migd.sim.host import open_node

            host = open_node(options.simulate)
            log.info(f"simulating {options.simulate} in {host.root}")
        status = _dispatch(options, host)
        sys.stdout.flush()
        return int(status or 0)
    except MigdError as error:
        return _fail(options, host, str(error), error.exit_code)
    except KeyboardInterrupt:
        if options.command == "run":
            _end_by_interrupt()
        return _fail(options, host, "interrupted", 1)
    except OSError as error:
        # Whatever standard output still holds must not fail again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1 if isinstance(error, BrokenPipeError) else _fail(options, host, str(error), 1)


def _end_by_interrupt() -> None:
    """As the command would have. A shell ends its loop only for a child that has died of the signal."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGINT)


def _dispatch(options: Namespace, host: Host) -> int | None:
    module, function = options.handler.split(":")
    handler: Callable[..., int | None] = getattr(import_module(f"migd.cli.{module}"), function)
    if options.command in ("run", "pool", "jobs", "cancel", "extend"):
        return handler(options, host)  # it needs no settings, labels or driver, and saves the time to import them
    from migd.cli.context import Context

    return handler(Context(options, host))


def _fail(options: Namespace, host: Host, message: str, status: int) -> int:
    log.error(message)
    if getattr(options, "json", False):
        from migd.cli import output

        output.emit(host, {"error": message, "exit_code": status})
    return status


def open_closed_streams() -> None:
    """Or the next file to be opened, such as the lock, would take a stream's number and get its text."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # the lowest free number, which is this stream's
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if number else "r"))


def run() -> NoReturn:
    open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(50_000)  # most of a short run is imports, which leave no garbage
    status = main(sys.argv[1:])
    gc.freeze()  # spares the interpreter a last collection of everything imported
    sys.exit(status)
