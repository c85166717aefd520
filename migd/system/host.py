"""The seam between migd and the machine it runs on. The simulator puts another in its place."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from migd.core.errors import BadInput, DriverError, MigdError, ProgramFailed, TimedOut
from migd.core.settings import ENVIRONMENT, Settings
from migd.system import programs, trust
from migd.system.bus import Bus, SystemBus

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Where a driver container has its library, by the distribution that it is built on.
_LIBRARY_FOLDERS = ("usr/lib64", "usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib", "lib64")


def search_path() -> str:
    """The caller's PATH, then the system's, which cron and sudo may leave out."""
    return f"{os.environ.get('PATH') or SYSTEM_PATH}:{SYSTEM_PATH}"


@lru_cache(maxsize=256)
def _below(root: Path, absolute: str) -> Path:
    """The daemon asks for the same few paths at each tick, and pathlib takes longer than the system call."""
    return root / absolute.lstrip("/")


class Host:
    root = Path("/")
    simulated = False
    runs_hooks = True
    driver_root = ""  # MIGD_DRIVER_ROOT, which the Machine passes on
    records_below = ""  # a folder that stands for / in the paths of migd's own records, so that a test leaves none

    def path(self, absolute: str) -> Path:
        """Where a fixed path, such as /etc/migd.conf or /sys/module, is found."""
        if self.records_below and absolute.startswith(("/run/migd/", "/var/lib/migd/")):
            absolute = self.records_below + absolute
        return _below(self.root, absolute)

    def is_barred(self, device_file: str) -> bool:
        """Whether its mode or a device filter keeps this process from a file that exists. This reaches no driver."""
        path = self.path(device_file)
        return not os.access(path, os.R_OK) and os.path.lexists(path)

    def setting_path(self, settings: Settings, name: str, default: str = "") -> Path:
        """A path from the conf is the host's own; one from the environment is as the caller sees it."""
        value = getattr(settings, name) or default
        return Path(value) if settings.origins.get(name) == ENVIRONMENT else self.path(value)

    def nvml_library(self) -> object | None:
        """What pynvml should call in place of libnvidia-ml.so.1, if anything."""
        library = self.container_library(self.driver_root)
        if not library:
            return None
        import ctypes

        try:
            return ctypes.CDLL(str(library))
        except OSError as error:
            raise DriverError(f"the NVIDIA driver's library cannot be loaded: {error}", "LIBRARY_NOT_FOUND") from None

    def container_library(self, driver_root: str) -> Path | None:
        """The library of a driver container, once that has started."""
        return self._in_container(driver_root, [f"{folder}/libnvidia-ml.so.1" for folder in _LIBRARY_FOLDERS])

    def _in_container(self, driver_root: str, names: Sequence[str]) -> Path | None:
        for name in names if driver_root else ():
            path = self.path(f"{driver_root}/{name}")
            with suppress(OSError):
                if (target := os.readlink(path)).startswith("/"):  # from the container's root, not the host's
                    path = self.path(driver_root + target)
            if os.path.isfile(path):
                return path
        return None

    def container_smi(self, driver_root: str) -> Path | None:
        return self._in_container(driver_root, [f"{folder}/nvidia-smi" for folder in SYSTEM_PATH.split(":")])

    def container_has_dev(self) -> bool:
        """Whether the driver's root is a container's whole tree, and not only a folder of the driver's files."""
        return bool(self.driver_root) and os.path.isdir(self.path(f"{self.driver_root}/dev"))

    def system_bus(self) -> Bus | None:
        """None where systemd does not run."""
        return SystemBus() if self.path("/run/systemd/system").is_dir() else None

    def find_program(self, name: str) -> Path | None:
        candidates = (self.path(f"{folder}/{name}") for folder in SYSTEM_PATH.split(":"))
        return next((path for path in candidates if os.access(path, os.X_OK)), None)

    def require_root(self, purpose: str) -> None:
        if os.geteuid() != 0:
            raise MigdError(f"root is needed to {purpose}; use sudo, or try `migd --simulate 8xa100-40gb ...`")

    def run(self, argv: list[str], timeout: float) -> tuple[int, str]:
        """Run a system tool. Gives its exit status and output; 127 if it is missing. May raise TimeoutError."""
        environment = {**os.environ, "PATH": search_path()}
        if argv[0] == "nvidia-smi" and (tool := self.container_smi(self.driver_root)):
            if self.container_has_dev():
                # A reset fails as in use unless it reaches persistenced, whose socket is in the container's own /run.
                argv = ["chroot", str(self.path(self.driver_root)), *argv]
            else:
                argv = [str(tool), *argv[1:]]
                # Only this one library. The container's whole folder would bring its C library too.
                environment["LD_PRELOAD"] = str(self.container_library(self.driver_root) or "")
        try:
            ended = programs.run(argv, timeout, environment, keeps_lock=True)
        except OSError as error:
            return 127, f"{argv[0]}: {error.strerror}"
        if ended.status is None:
            raise TimeoutError
        return ended.status, ended.said

    def ask(self, argv: Sequence[str], timeout: float, environment: Mapping[str, str] | None = None) -> str:
        """Run a program that does not touch the GPUs, and give its standard output. It must succeed in time.

        Such a program is often found through another process, so only one that is root's alone is run.
        """
        import shutil

        command, variables = " ".join(argv), {"PATH": SYSTEM_PATH, **(environment or {})}
        trusted_path = ":".join(filter(trust.is_trusted_folder, variables["PATH"].split(":"))) or SYSTEM_PATH
        program = shutil.which(argv[0], path=trusted_path) or shutil.which(argv[0], path=variables["PATH"])
        if not program:
            raise MigdError(f"cannot run {argv[0]}: No such file or directory")
        try:
            trust.require(program, "a program")
        except BadInput as refusal:
            raise MigdError(str(refusal)) from None
        try:
            ended = programs.run([os.path.abspath(program), *argv[1:]], timeout, variables | {"PATH": trusted_path})
        except OSError as error:
            raise MigdError(f"cannot run {argv[0]}: {error.strerror}") from None
        if ended.status is None:
            raise TimedOut(f"`{command}` did not finish within {timeout:g} s")
        if ended.status:
            raise ProgramFailed(command, " ".join((ended.errors or ended.output).split()))
        return ended.output
