"""Work that may have to wait, done by a child of the pool's service while the loop goes on."""

from collections.abc import Callable
from typing import Any

from migd.core.errors import MigdError
from migd.system import process
from migd.system.child import Channel, Child


class Outage(MigdError):
    """A fault that would fail any request, and that may pass."""


class Task:
    """`then` is called in the service, with what `work` gave or with the error that it raised."""

    def __init__(self, prepare: Callable[[], None], work: Callable[[], object], then: Callable[[Any], None]) -> None:
        def in_the_child(service: Channel) -> None:
            prepare()
            with process.uninterrupted():
                try:
                    service.send((None, work(), None))
                except OSError as error:
                    service.send((Outage, str(error), {}))
                except MigdError as error:  # in parts, since pickle would call its class with the wrong arguments
                    service.send((type(error), str(error), vars(error)))

        self._child, self._then = Child(in_the_child), then

    def fileno(self) -> int:
        return self._child.fileno()

    def finish(self) -> None:
        """Once there is something to read. The child sends its answer as it ends."""
        try:
            kind, answer, attributes = self._child.receive()
        except EOFError:
            kind, answer, attributes = MigdError, "the pool's service failed", {}
        if kind:
            answer = kind.__new__(kind, answer)
            vars(answer).update(attributes)
        self._then(answer)
        self._child.wait()  # only now, since its exit takes milliseconds, and a user waits
