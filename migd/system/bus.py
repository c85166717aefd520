"""The system bus, behind a synchronous call. The one importer of dbus_next."""

import time
import typing
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from migd.core.errors import MigdError

CALL_TIMEOUT = 25.0  # as in libdbus; a daemon-reload can keep systemd from answering for seconds
RECONNECT_TIMEOUT = 5.0
_BUS_TROUBLE = ("ServiceUnknown", "NoReply", "Disconnected", "NameHasNoOwner", "TimedOut")


class CallRefused(MigdError):
    """The service answered with an error."""

    def __init__(self, text: str, name: str = "") -> None:
        super().__init__(text)
        self.name = name.rpartition(".")[2]  # such as NoSuchUnit


class BusOutage(MigdError):
    """The bus cannot be reached."""


class Bus(Protocol):
    def call(self, service: str, path: str, interface: str, member: str, signature: str, *body: Any) -> Any:
        """The first value of the reply. Raises CallRefused or BusOutage."""

    def close(self) -> None: ...


def import_library() -> tuple[Any, Any]:
    """dbus-next's Message class, and a function that makes an unconnected system bus."""
    # dbus-next imports this decorator, which Python 3.15 removed. It only marks functions for type checkers.
    vars(typing).setdefault("no_type_check_decorator", lambda decorator: decorator)

    from dbus_next.aio.message_bus import MessageBus
    from dbus_next.constants import BusType
    from dbus_next.message import Message

    return Message, lambda descriptors=False: MessageBus(bus_type=BusType.SYSTEM, negotiate_unix_fd=descriptors)


def variant(signature: str, value: object) -> object:
    import_library()
    from dbus_next.signature import Variant

    return Variant(signature, value)


class SystemBus:
    """Connects at the first call, and again whenever the bus has been restarted."""

    def __init__(self, descriptors: Sequence[int] = ()) -> None:
        """`descriptors` go along with each call, whose body refers to them by their position."""
        self._descriptors = list(descriptors)
        self._loop: Any = None
        self._bus: Any = None

    def call(self, service: str, path: str, interface: str, member: str, signature: str, *body: Any) -> Any:
        import asyncio
        import logging

        message, new_bus = import_library()

        async def call() -> Any:
            if not (self._bus and self._bus.connected):
                self._bus = await new_bus(bool(self._descriptors)).connect()
            content = {"signature": signature, "body": [*body], "unix_fds": self._descriptors}
            return await self._bus.call(message(service, path, interface, member, **content))

        if not self._loop:
            logging.disable()  # both libraries print tracebacks for a lost connection, which is handled here
            self._loop = asyncio.new_event_loop()
        deadline = time.monotonic() + RECONNECT_TIMEOUT
        while True:
            try:
                reply = self._loop.run_until_complete(asyncio.wait_for(call(), CALL_TIMEOUT))
            except Exception as error:  # dbus-next lets socket, EOF, auth and its own errors through
                trouble = str(error) or type(error).__name__
                self._disconnect()
            else:
                if not reply.error_name:
                    first = reply.body[0] if reply.body else None
                    return getattr(first, "value", first)  # a property comes wrapped in a variant
                trouble = str(reply.body[0] if reply.body else reply.error_name)
                if not reply.error_name.endswith(_BUS_TROUBLE):
                    raise CallRefused(trouble, reply.error_name)
            if time.monotonic() > deadline:
                raise BusOutage(f"systemd runs, but the system bus cannot be reached: {trouble}")
            time.sleep(0.2)

    def close(self) -> None:
        self._disconnect()
        if self._loop:
            self._loop.close()
            self._loop = None

    def _disconnect(self) -> None:
        bus, self._bus = self._bus, None
        if bus:
            with suppress(Exception):
                if bus.connected:
                    bus.disconnect()
                self._loop.run_until_complete(bus.wait_for_disconnect())
