"""Reading and writing files safely."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from migd.core.errors import BadInput

MOST_BYTES = 4 * 2**20


class Stamp(NamedTuple):
    path: Path
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def stamp(path: Path) -> Stamp | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return Stamp(path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def read(path: Path | str) -> bytes:
    """A file that a user wrote. `-` is standard input."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise BadInput(f"{path}: larger than {MOST_BYTES // 2**20} MiB")
    return data


def kernel_text(path: Path) -> str:
    """A file under /sys or /proc, which may vanish at any moment. Empty if it has."""
    try:
        return path.read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""


def write(path: Path, data: bytes, durable: bool = True) -> None:
    """Replace a file whole or not at all, keeping its owner and mode and any symlink to it."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # a pipe or a device
        return
    path = Path(os.path.realpath(path))
    make_folder(path.parent)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            old = path.stat() if path.exists() else None
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode) if old else 0o644)
            if old and os.geteuid() == 0:
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()
    if durable:
        sync_folder(path.parent)


def make_folder(path: Path) -> None:
    """Readable by all whatever the umask, since `migd status` works without root."""
    if not path.is_dir():
        make_folder(path.parent)
        with suppress(FileExistsError):
            path.mkdir()
            path.chmod(0o755)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def require_trusted(path: Path, role: str) -> None:
    """As root, refuse a file that decides what root runs if anyone else could change it."""
    if os.geteuid() != 0:
        return
    given, real = path.absolute(), Path(os.path.realpath(path))
    for part in dict.fromkeys((given, *given.parents, *real.parents)):
        try:
            found = part.stat()
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from None
        sticky = stat.S_ISDIR(found.st_mode) and found.st_mode & stat.S_ISVTX
        if found.st_uid != 0 or part.lstat().st_uid != 0 or (found.st_mode & 0o022 and not sticky):
            raise BadInput(
                f"refusing {path}, {role}: {part} is writable by users other than root; "
                "make root its owner and run `chmod go-w` on it"
            )
