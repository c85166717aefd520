"""The one way to have a forked child do some work, and to exchange objects with it."""

import io
import os
import pickle
import select
import signal
import struct
from collections.abc import Callable
from typing import Any, NoReturn

from migd.system import process

EXIT_GRACE = 1.0  # one that is stuck in the driver cannot die
_LENGTH = struct.Struct("I")  # before each message


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("only numbers, text and their containers are expected")


class Channel:
    """One end of a pair of pipes. Unless the other end `is_trusted`, nothing that it sends can run code here."""

    def __init__(self, reading: int, writing: int, is_trusted: bool = True) -> None:
        self._reading, self._writing = reading, writing
        self._unpickler = pickle.Unpickler if is_trusted else _PlainUnpickler
        self._unread = b""

    def fileno(self) -> int:
        return self._reading

    def send(self, message: object) -> None:
        """Raises OSError if the other end has gone."""
        data = pickle.dumps(message)
        with open(self._writing, "wb", closefd=False) as pipe:
            pipe.write(_LENGTH.pack(len(data)) + data)

    def has_message(self, timeout: float | None) -> bool:
        """Waits at most so long for each piece of one. Raises EOFError if none is left, and the other end has gone."""
        ready = select.poll()
        ready.register(self._reading, select.POLLIN)
        while not self._whole_length():
            if not ready.poll(None if timeout is None else timeout * 1000):
                return False
            if not (piece := os.read(self._reading, 2**16)):
                raise EOFError
            self._unread += piece
        return True

    def receive(self) -> Any:
        """Waits for as long as it takes. Raises EOFError likewise."""
        self.has_message(None)
        end = self._whole_length()
        data, self._unread = self._unread[_LENGTH.size : end], self._unread[end:]
        return self._unpickler(io.BytesIO(data)).load()

    def close(self) -> None:
        os.close(self._reading)
        os.close(self._writing)

    def _whole_length(self) -> int:
        """Of the first message, or 0 while part of it is still to come."""
        if len(self._unread) < _LENGTH.size:
            return 0
        end: int = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
        return end if len(self._unread) >= end else 0


class Child(Channel):
    """`work` runs in the child, and is given the other end. The child gets `if_orphaned` when this process dies."""

    def __init__(
        self,
        work: Callable[[Channel], object],
        name: str = "",
        if_orphaned: int = signal.SIGKILL,
        is_trusted: bool = True,
    ) -> None:
        (orders_in, orders_out), (replies_in, replies_out) = os.pipe(), os.pipe()
        super().__init__(replies_in, orders_out, is_trusted)
        other_end = Channel(orders_in, replies_out)

        def in_the_child() -> None:
            self.close()
            work(other_end)

        try:
            self.pid = process.fork(in_the_child, name, if_orphaned)
        except OSError:
            self.close()
            raise
        finally:
            other_end.close()

    def has_ended(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def signal(self, number: int) -> None:
        os.kill(self.pid, number)

    def wait(self) -> int:
        """Gives its exit status, or minus the signal that ended it."""
        status = os.waitpid(self.pid, 0)[1]
        self.close()
        return os.waitstatus_to_exitcode(status)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        with process.uninterrupted():
            process.wait_until(lambda: os.waitpid(self.pid, os.WNOHANG)[0], EXIT_GRACE, every=0.001)
        self.close()
