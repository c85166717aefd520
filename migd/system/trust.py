"""Which paths nobody but root has had a say in. For any other user, every path counts as such."""

import os
import stat
from pathlib import Path

from migd.core.errors import BadInput, unreadable

MOST_LINKS = 40  # the kernel's own limit


def split(path: Path | str) -> tuple[str, list[str]]:
    """The start of a path that only root can alter, and the names that follow it.

    Nobody else can swap any part of that start, so it is safe to open by name. The rest may be anything.
    """
    if os.geteuid() != 0:
        return str(path), []
    start, rest, links, is_shared = "/", _names(_absolute(path)), 0, False
    while rest and links < MOST_LINKS:
        step = os.path.dirname(start) if rest[0] == ".." else f"{start.rstrip('/')}/{rest[0]}"
        if step == "/proc/self":  # as from /dev/stdin: the caller opened it for us, and it may have no name
            return os.path.join(step, *rest[1:]), []
        try:
            found = os.lstat(step)
        except OSError:
            break
        if is_shared and found.st_uid != 0:
            break
        if stat.S_ISLNK(found.st_mode):
            target, links = os.readlink(step), links + 1
            rest[:1] = _names(target)
            if target.startswith("/"):
                start, is_shared = "/", False
            continue
        start, rest = step, rest[1:]
        if not _is_roots(found):
            break
        is_shared = bool(found.st_mode & 0o022)  # such as /tmp, in which root's own entries are safe
    return start, rest


def weak_part(path: Path | str) -> str:
    """The part of a path through which somebody else could change that file, or nothing. Raises OSError."""
    found = os.stat(path)
    if os.geteuid() != 0:
        return ""
    start, rest = split(path)
    is_null = stat.S_ISCHR(found.st_mode)  # anyone may write to /dev/null, which changes nothing
    return start if rest or found.st_uid != 0 or (found.st_mode & 0o022 and not is_null) else ""


def is_trusted_folder(folder: str) -> bool:
    """For an item of a search path. One that is relative or missing could come to mean anything."""
    try:
        return folder.startswith("/") and not weak_part(folder)
    except OSError:
        return False


def require(path: Path | str, role: str) -> None:
    """Refuse a file that decides what root runs or writes if anyone else could change it."""
    try:
        part = weak_part(path)
    except OSError as error:
        raise unreadable(path, error) from None
    if part:
        raise BadInput(
            f"refusing {path}, {role}: {part} is writable by users other than root; "
            "make root its owner and run `chmod go-w` on it"
        )


def _is_roots(found: os.stat_result) -> bool:
    return found.st_uid == 0 and (not found.st_mode & 0o022 or bool(found.st_mode & stat.S_ISVTX))


def _absolute(path: Path | str) -> str:
    """Unlike `os.path.abspath`, it leaves `..` to be followed after any link before it."""
    text = os.fspath(path)
    return text if text.startswith("/") else f"{os.getcwd()}/{text}"


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]
