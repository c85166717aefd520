"""Messages on standard error, with priorities when that is the journal."""

import os
import sys
from contextlib import suppress

from migd.core.errors import printable

_ERROR, _WARNING, _INFO, _DEBUG = 3, 4, 6, 7
_PREFIXES = {_ERROR: "error: ", _WARNING: "warning: ", _INFO: "", _DEBUG: "debug: "}
_warned: set[str] = set()
_lowest = _INFO


def show_debug() -> None:
    global _lowest
    _lowest = _DEBUG


def error(text: str) -> None:
    _write(_ERROR, text)


def warning(text: str) -> None:
    """Each warning is given once per process, however often its cause is met."""
    if text not in _warned:
        _warned.add(text)
        _write(_WARNING, text)


def warnings_given() -> list[str]:
    return sorted(_warned)


def forget_warnings(except_for: list[str]) -> None:
    _warned.clear()
    _warned.update(except_for)


def info(text: str) -> None:
    _write(_INFO, text)


def debug(text: str) -> None:
    _write(_DEBUG, text)


def _write(priority: int, text: str) -> None:
    if priority > _lowest:
        return
    # A closed terminal or a full disk must not break off a change.
    with suppress(OSError, ValueError):
        stream = os.fstat(2)
        journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
        prefix = f"<{priority}>" if journal else _PREFIXES[priority]
        lines = [prefix + printable(line) for line in text.split("\n")]
        if os.isatty(2):
            lines = [piece for line in lines for piece in _wrap(line, os.get_terminal_size(2).columns or 80)]
        os.write(2, "".join(f"{line}\n" for line in lines).encode(sys.getfilesystemencoding(), "backslashreplace"))


def _wrap(line: str, width: int) -> list[str]:
    import textwrap

    return textwrap.wrap(line, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
