"""Errors an operator can act on. The type decides the exit status and whether the daemon retries."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import TypeVar

from migd.core.model import Holder, describe_holders

MOST_PROBLEMS_SHOWN = 50
E = TypeVar("E", bound="MigdError")


class Trouble(Enum):
    """What caused an error, where a later reader must know that. It is stored, so that no code reads a message."""

    OTHER = ""
    CLUSTER_AWAY = "cluster away"  # it passes by itself
    NO_DRIVER = "no driver"
    DENIED = "denied"  # this user may not read a file
    REFUSED = "refused"  # by a scheduler, which may come to take the layout with no edit on this node
    UNITS_DOWN = "units down"
    UNREAD = "unread"  # the GPUs could not be read, which the next good reading puts an end to


class MigdError(Exception):
    exit_code = 1
    trouble = Trouble.OTHER

    def caused_by(self: E, trouble: Trouble) -> E:
        self.trouble = trouble
        return self


class BadInput(MigdError):
    """Bad usage, or mistakes in a file. Trying again does not help."""

    exit_code = 2


class Impossible(BadInput):
    """The layout cannot be built on this hardware."""


class Busy(MigdError):
    exit_code = 3

    def __init__(self, holders: Sequence[Holder], refusal: str = "") -> None:
        """`refusal` is what the driver said, where migd had not foreseen that these were in the way."""
        lines = [refusal] if refusal else []
        super().__init__("\n".join(lines + describe_holders(holders)))
        self.holders = tuple(holders)


class OnTrial(Busy):
    """Another command's layout is on trial, and nothing else may change the node meanwhile."""

    def __init__(self, text: str) -> None:
        super().__init__([], text)


class RebootNeeded(MigdError):
    exit_code = 4


class VersionMismatch(RebootNeeded):
    """The driver and its library differ. In the middle of an upgrade, that passes with no reboot."""

    trouble = Trouble.UNREAD


class ModePending(RebootNeeded):
    """The new MIG mode is stored, and waits for a reset that migd cannot or may not do."""


class Interrupted(MigdError):
    """SIGTERM or Ctrl-C, noticed at a safe point."""


class TimedOut(MigdError):
    """A program that migd asked did not answer in time."""


class ProgramFailed(MigdError):
    def __init__(self, command: str, said: str) -> None:
        super().__init__(f"`{command}` failed: {said}")
        self.said = said


class HookFailed(MigdError):
    """One of the site's hooks."""


class UnitsDown(MigdError):
    """Units did not come up after a change. Another run would not help them."""

    trouble = Trouble.UNITS_DOWN


class ClusterOutage(MigdError):
    """Kubernetes cannot be asked just now."""

    trouble = Trouble.CLUSTER_AWAY


class NotReady(MigdError):
    """A scheduler cannot take the node back yet. The drain stays, and the daemon asks again every few seconds."""


class DevicesLate(NotReady):
    """All that migd had paused is resumed, and the scheduler does not offer the devices yet."""


DEAD_CARD = ("GPU_IS_LOST", "IRQ_ISSUE", "INSUFFICIENT_POWER")  # NVML's codes for one that is lost


class DriverError(MigdError):
    """A driver call failed. `code` is NVML's name for the cause, such as IN_USE."""

    def __init__(self, message: str, code: str = "", taken: int = 0) -> None:
        super().__init__(message)
        self.code, self.taken = code, taken
        if code in ("DRIVER_NOT_LOADED", "LIBRARY_NOT_FOUND"):
            self.trouble = Trouble.NO_DRIVER


class GpuFault(DriverError):
    """A selected GPU is lost, or cannot be read."""


class OutOfReach(MigdError):
    """This process may not open some GPU. What it sees says nothing of the node, and must not be recorded."""


class DriverHung(MigdError):
    """A call passed its deadline and may still finish, so nothing may be tried beside it."""


def exit_code(errors: Iterable[MigdError]) -> int:
    """The lowest code wins: a failure outranks bad input, a busy GPU and a needed reboot, in that order."""
    return min((error.exit_code for error in errors), default=0)


def trouble_of(errors: Iterable[MigdError]) -> Trouble:
    """The cause that they all have. That a drain stays open meanwhile is no further trouble."""
    causes = {
        error.trouble for error in errors if error.trouble is not Trouble.OTHER or not isinstance(error, NotReady)
    }
    return causes.pop() if len(causes) == 1 else Trouble.OTHER


def unreadable(path: object, error: OSError) -> BadInput:
    trouble = Trouble.DENIED if isinstance(error, PermissionError) else Trouble.OTHER
    return BadInput(f"cannot read {path}: {error.strerror}").caused_by(trouble)


def errors_of(action: Callable[[], object]) -> tuple[MigdError, ...]:
    """Run a step whose failure must not keep the next steps from running."""
    try:
        action()
    except MigdError as error:
        return (error,)
    return ()


def refuse(problems: Sequence[str], kind: type[BadInput] = BadInput) -> None:
    """Raise every problem at once, if there are any."""
    if problems:
        shown = list(dict.fromkeys(problems))
        if len(shown) > MOST_PROBLEMS_SHOWN:
            shown[MOST_PROBLEMS_SHOWN:] = ["more problems follow"]
        raise kind("\n".join(shown))


def quote(text: str) -> str:
    """A user's text, shortened and made safe to print inside a message."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def nearest(word: str, valid: Iterable[str]) -> str:
    """A suggestion to end a message with, or nothing if no valid word is close."""
    from difflib import get_close_matches

    choices = {choice.lower(): choice for choice in valid if len(choice) <= 80}
    text = word[:80].lower()
    close = [choice for choice in choices if choice.startswith(f"{text}-")] or get_close_matches(text, choices, n=1)
    return f"; did you mean {quote(choices[close[0]])}?" if close else ""


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot forge a log line or drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
