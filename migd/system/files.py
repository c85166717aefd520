"""Reading and writing files safely.

Root follows a link or opens a pipe only where root alone could have put it, or if it is `named` on the command line.
"""

import errno
import fcntl
import os
import re
import signal
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from migd.core.errors import BadInput, unreadable
from migd.system import trust

MOST_BYTES = 4 * 2**20
_UNTRUSTED = "it leads to a link, a pipe or a device in a folder that is writable by users other than root"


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


def has_writer(path: Path) -> bool:
    """Whether anybody has it open for writing. Only its owner can tell, and only on most file systems."""
    try:
        descriptor = open_file(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        # The kernel grants no read lease beside a writer. One who comes meanwhile must not end us with SIGIO.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN and not _is_remote(descriptor)
    finally:
        os.close(descriptor)
    return False


def _is_remote(descriptor: int) -> bool:
    """NFS and SMB refuse a lease in the same words whenever their server has delegated nothing."""
    device = os.fstat(descriptor).st_dev
    row = rf"(?m)^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (nfs4?|cifs|smb3) "
    return bool(re.search(row, kernel_text(Path("/proc/self/mountinfo"))))


def open_file(path: Path, flags: int = os.O_RDONLY) -> int:
    """With O_CREAT, a missing file is made for root alone, with its folders."""
    start, rest = trust.split(path)
    if not rest:
        if flags & os.O_CREAT:
            make_folder(Path(start).parent)
        return os.open(start, flags, 0o600)
    with _folder(start, rest[:-1], make=bool(flags & os.O_CREAT)) as folder:
        _refuse_unless_plain(folder, rest[-1])
        # It may be swapped after that look. These flags make that harmless.
        return os.open(rest[-1], flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, 0o600, dir_fd=folder)


def content(path: Path, most: int = -1) -> bytes:
    """Raises OSError."""
    with open(path, "rb", opener=lambda *_: open_file(path)) as file:
        return file.read(most) or b""


def read(path: Path | str, named: bool = False) -> bytes:
    """A file that a user wrote. `-` is standard input."""
    try:
        if named or path == "-":
            with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
                data = file.read(MOST_BYTES + 1)
        else:
            data = content(Path(path), MOST_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(data) > MOST_BYTES:
        raise BadInput(f"{path}: larger than {MOST_BYTES // 2**20} MiB")
    return data


def text_if_any(path: Path) -> str:
    """Another program's file. Empty if it cannot be read."""
    try:
        return content(path).decode(errors="replace").strip()
    except OSError:
        return ""


def kernel_text(path: Path) -> str:
    """A file under /sys or /proc, which may vanish at any moment. Empty if it has."""
    try:
        return path.read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""


def write(path: Path, data: bytes, durable: bool = True, named: bool = False) -> None:
    """Replace a file whole or not at all, keeping its owner and mode and root's links to it.

    Whatever somebody else has put in its place is replaced, and never opened.
    """
    start, rest = (str(path), []) if named else trust.split(path)
    if not rest and path.exists() and not path.is_file():
        path.write_bytes(data)  # a pipe or a device
        return
    if not rest:
        start, name = os.path.split(os.path.realpath(start))
        rest = [name]
        make_folder(Path(start))
    with _folder(start, rest[:-1], make=True) as folder:
        _replace(folder, rest[-1], data, durable)
        if durable:
            os.fsync(folder)


def update(path: Path, data: bytes, durable: bool = True) -> bool:
    """Write a file unless it has these bytes already. Says whether it did."""
    with suppress(OSError):
        if content(path) == data:
            return False
    write(path, data, durable)
    return True


def remove(path: Path, durable: bool = False) -> None:
    """It is no error if there is no such file."""
    if not os.path.lexists(path):
        return
    with suppress(FileNotFoundError), _folder(*trust.split(path.parent), make=False) as folder:
        os.unlink(path.name, dir_fd=folder)
        if durable:
            os.fsync(folder)


def _replace(folder: int, name: str, data: bytes, durable: bool) -> None:
    draft = f".{name}.{os.urandom(4).hex()}.tmp"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
            os.fchmod(file.fileno(), 0o644)
            with suppress(FileNotFoundError):
                old = os.lstat(name, dir_fd=folder)
                if stat.S_ISREG(old.st_mode):
                    os.fchmod(file.fileno(), old.st_mode & 0o777)
                    if os.geteuid() == 0:
                        os.fchown(file.fileno(), old.st_uid, old.st_gid)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise


@contextmanager
def _folder(start: str, names: list[str], make: bool) -> Iterator[int]:
    """The folder that these names lead to from `start`, through no link. It stays the same whatever is renamed."""
    folder = os.open(start, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in names:
            _refuse_unless_plain(folder, name)
            is_new = False
            if make:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
                    is_new = True
            outer, folder = folder, os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            os.close(outer)
            if is_new:
                os.fchmod(folder, 0o755)
        yield folder
    finally:
        os.close(folder)


def _refuse_unless_plain(folder: int, name: str) -> None:
    with suppress(FileNotFoundError):
        mode = os.lstat(name, dir_fd=folder).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise PermissionError(errno.EPERM, _UNTRUSTED)


def make_folder(path: Path) -> None:
    """Readable by all whatever the umask, since `migd status` works without root."""
    if not path.is_dir():
        make_folder(path.parent)
        with suppress(FileExistsError):
            path.mkdir()
            path.chmod(0o755)
