"""NVML in a child process, because a driver call can hang and only an exit lets go of the GPUs for sure."""

import mmap
import os
import signal
import struct
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from migd.core.errors import DriverError, DriverHung, MigdError
from migd.core.model import DriverCall
from migd.gpu.holders import WORKER_NAME
from migd.system import process
from migd.system.child import Channel, Child
from migd.system.host import Host

STOP_GRACE = 8.0  # how long a reading may still take after SIGTERM
_CALL = struct.Struct("d64s")  # when the current call began, and its name


class Worker:
    def __init__(self, host: Host, timeout: Callable[[], float], record: list[DriverCall] | None = None) -> None:
        """`timeout` is asked only once a call is slow, since `migd run` has not read the settings before."""
        import migd.gpu.session  # noqa: F401  (once here, not in every child; this does not load the library)

        self._timeout, self._record = timeout, record
        self._current = mmap.mmap(-1, _CALL.size)
        self._child = Child(partial(self._serve, host), WORKER_NAME)

    def call(self, method: str, *args: object, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """Run a method of `Session`. The deadline holds for each driver call within it. `meanwhile` may raise."""
        self._announce(method)
        try:
            self._child.send((method, args))
            while not self._child.has_message(0.1):
                meanwhile()
                began, name = _CALL.unpack(self._current)
                limit = min(self._timeout(), STOP_GRACE) if process.stopping() else self._timeout()
                if time.monotonic() - began > limit:
                    call = name.rstrip(b"\0").decode()
                    raise DriverHung(f"the driver did not answer nvml{call} within {limit:g} s (MIGD_DRIVER_TIMEOUT)")
            reply, calls = self._child.receive()
        except (EOFError, OSError):
            advice = "" if os.geteuid() == 0 else "; root is needed to read the GPUs"
            raise DriverError(f"the driver's library crashed{advice}", "CRASHED") from None
        if self._record is not None:
            self._record.extend(calls)
        if isinstance(reply, MigdError):
            raise reply
        return reply

    def end(self) -> None:
        self._child.kill()

    def _announce(self, name: str) -> None:
        _CALL.pack_into(self._current, 0, time.monotonic(), name.encode())

    def _serve(self, host: Host, parent: Channel) -> NoReturn:
        from migd.gpu.nvml import Nvml
        from migd.gpu.session import Session

        # The parent picks the moment to stop. Ignoring these would not do, since the library gives SIGINT its default
        # action again when it changes a mode.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        # Whoever reads migd's output must not wait for a worker that is stuck in the kernel.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nowhere, descriptor)
        session = None
        calls: list[DriverCall] = []
        record = None if self._record is None else calls
        while True:
            method, args = parent.receive()
            try:
                session = session or Session(Nvml(host.nvml_library(), self._announce, record))
                reply = getattr(session, method)(*args)
            except MigdError as error:
                reply = error
            except Exception as error:
                reply = DriverError(f"the driver's binding failed in {method}: {error!r}")
            parent.send((reply, calls))
            calls.clear()
