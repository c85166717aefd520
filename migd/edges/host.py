"""The seam between migd and the machine it runs on. The simulator puts another in its place."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from migd.core.errors import MigdError, TimedOut
from migd.core.settings import ENVIRONMENT, Settings
from migd.edges import process
from migd.edges.bus import Bus, SystemBus

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def search_path() -> str:
    """The caller's PATH, then the system's, which cron and sudo may leave out."""
    return f"{os.environ.get('PATH') or SYSTEM_PATH}:{SYSTEM_PATH}"


class Host:
    root = Path("/")
    simulated = False
    runs_hooks = True

    def path(self, absolute: str) -> Path:
        """Where a fixed path, such as /etc/migd.conf or /sys/module, is found."""
        return self.root / absolute.lstrip("/")

    def setting_path(self, settings: Settings, name: str, default: str = "") -> Path:
        """A path from the conf is the host's own; one from the environment is as the caller sees it."""
        value = getattr(settings, name) or default
        return Path(value) if settings.origins.get(name) == ENVIRONMENT else self.path(value)

    def nvml_library(self) -> object | None:
        """What pynvml should call in place of libnvidia-ml.so.1, if anything."""
        return None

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
        import subprocess

        try:
            # In a session of its own, so that Ctrl-C cannot cut a GPU reset short.
            child = subprocess.Popen(
                argv,
                env={**os.environ, "PATH": search_path()},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                pass_fds=process.held_locks,
            )
        except OSError as error:
            return 127, f"{argv[0]}: {error.strerror}"
        try:
            output = child.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            child.kill()  # and do not wait: one that is stuck in the driver cannot die
            raise TimeoutError from None
        return child.returncode, " ".join(output.decode(errors="replace").split())

    def ask(self, argv: Sequence[str], timeout: float, environment: Mapping[str, str] | None = None) -> str:
        """Run a program that does not touch the GPUs, and give its standard output. It must succeed in time."""
        import subprocess

        command = " ".join(argv)
        try:
            done = subprocess.run(
                argv,
                env={"PATH": SYSTEM_PATH, **(environment or {})},
                cwd="/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                start_new_session=True,
                timeout=timeout,
            )
        except OSError as error:
            raise MigdError(f"cannot run {argv[0]}: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            raise TimedOut(f"`{command}` did not finish within {timeout:g} s") from None
        if done.returncode:
            raise MigdError(f"`{command}` failed: {' '.join((done.stderr or done.stdout).split())}")
        return done.stdout
