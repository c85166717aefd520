"""The records of faults that leave no other trace. Each has a file of its own, so that mending one clears no other."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from migd.core.errors import HookFailed, MigdError, Trouble
from migd.core.frozen import frozen
from migd.state.store import RUNTIME, Record, RunRecord


@frozen
class Failure:
    text: str
    since: float
    is_hook: bool = False
    trouble: Trouble = Trouble.OTHER


def failures_of(errors: Iterable[MigdError], earlier: Sequence[Failure]) -> list[Failure]:
    """One that has merely happened again keeps its time."""
    since = {failure.text: failure.since for failure in earlier}
    return [
        Failure(str(error), since.get(str(error), time.time()), isinstance(error, HookFailed), error.trouble)
        for error in errors
    ]


@frozen
class FailedSteps(RunRecord):
    """What failed around a change, and does not show on the GPUs. It stands until a run takes that step again."""

    PATHS = (f"{RUNTIME}/failed-steps.json",)
    opening: list[Failure] = field(default_factory=list)
    closing: list[Failure] = field(default_factory=list)


@frozen
class Unread(RunRecord):
    """Why the GPUs could not be read. The next good reading ends it."""

    PATHS = (f"{RUNTIME}/unread.json",)
    reason: str = ""
    since: float = 0.0
    trouble: Trouble = Trouble.OTHER
    needs_reboot: bool = False
    driver: str = ""  # the load of the driver in which that was


@dataclass
class Crash(Record):
    """A pass of the daemon died, and none has done its work since."""

    PATHS = (f"{RUNTIME}/crash.json",)
    reason: str = ""
    since: float = 0.0
