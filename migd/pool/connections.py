"""The users' connections to the pool's service. Nothing here waits for one of them."""

import os
import socket
import struct
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from migd.pool import wire
from migd.pool.queue import QueueEntry
from migd.pool.scope import Caller
from migd.system import process

PLACES_PER_USER = 500
# Beyond their places, so that a user is told that those are taken, and can still cancel one.
SPARE_PER_USER = 100
MOST_CONNECTIONS = 60_000  # each takes two of the descriptors that the unit's LimitNOFILE= allows
MOST_AT_ONCE = 200
_SO_PEERPIDFD = 77  # from Linux 6.5 on


@dataclass(eq=False)
class Client:
    connection: socket.socket
    caller: Caller
    came: float = field(default_factory=time.monotonic)
    since: float = field(default_factory=time.time)
    # These come with its request.
    entry: QueueEntry | None = None
    number: str = ""
    identity: str = ""
    group: str = ""
    told: tuple[int, str] | None = None  # its place, and why it has to wait
    told_at: float = 0.0
    awaits_vetting: bool = False  # its wait is over, and its unit decides how it is refused

    def send(self, kind: str, **fields: object) -> None:
        with suppress(OSError):  # one who has left is dropped when that is heard, and one who does not read loses out
            self.connection.send(wire.encode_answer(kind, **fields))

    def receive(self) -> bytes | None:
        """Empty if it has left, and None if it has said nothing."""
        try:
            return self.connection.recv(wire.MOST_BYTES + 1)
        except BlockingIOError:
            return None
        except OSError:
            return b""


class Connections:
    def __init__(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self.listener = listener
        self.clients: dict[int, Client] = {}  # by descriptor
        self._counts: Counter[int] = Counter()  # by uid

    def accept_all(self) -> None:
        """Up to a bound, so that a stream of connections does not keep the loop from those that it has."""
        with suppress(OSError):
            for _ in range(MOST_AT_ONCE):
                self._accept(self.listener.accept()[0])

    def drop(self, client: Client) -> None:
        if self.clients.pop(client.connection.fileno(), None):
            self._counts[client.caller.uid] -= 1
            client.connection.close()
            os.close(client.caller.pidfd)

    def close_in_a_child(self) -> None:
        """A user who leaves must be seen to have left, and a child that hangs must not keep the socket open."""
        for connection in (self.listener, *(client.connection for client in self.clients.values())):
            connection.close()

    def _accept(self, connection: socket.socket) -> None:
        """One that is closed unanswered tries again."""
        connection.setblocking(False)
        pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        with suppress(OSError):
            if self._counts[uid] < PLACES_PER_USER + SPARE_PER_USER and len(self.clients) < MOST_CONNECTIONS:
                self.clients[connection.fileno()] = Client(connection, Caller(uid, pid, _pidfd(connection, pid)))
                self._counts[uid] += 1
                return
        connection.close()


def _pidfd(connection: socket.socket, pid: int) -> int:
    """Where the kernel cannot tell which process connected, the one with that id has to prove to be the same user's."""
    try:
        return connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
    except OSError:
        return process.pidfd(pid)
