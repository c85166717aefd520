"""Finding slurmd, and from it Slurm's programs, its conf and the node's name. Sites put all three anywhere."""

import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from pathlib import Path

from migd.consumers.slurm.parse import ConfLine, parse_conf
from migd.core.frozen import frozen
from migd.system import files, procfs, trust
from migd.system.host import SYSTEM_PATH, Host
from migd.system.systemd import Systemd

UNIT = "slurmd.service"
MOST_INCLUDE_DEPTH = 8
_CONFIGLESS_CONF = "/run/slurm/conf/slurm.conf"  # where slurmd shows what it has fetched
_BUNDLE = re.compile(r"-([bcDhMsvZ]+)(.*)")  # options that take no value, and what follows them in the same word
_USUAL_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl")


@frozen
class Slurmd:
    """How slurmd is run, or how its unit would run it."""

    program: str = ""
    arguments: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    unit: str = UNIT
    process: str = ""  # tells it from any earlier or later slurmd; empty if it does not run
    started: float = 0.0  # seconds since the epoch

    def option(self, name: str) -> str:
        """The value of an option, given as `-N x`, `-Nx`, `--conf-server x` or `--conf-server=x`."""
        for word, following in zip(self.arguments, [*self.arguments[1:], ""], strict=False):
            if word == name:
                return following
            if word.startswith(f"{name}=" if name.startswith("--") else name):
                return word.removeprefix(name).removeprefix("=")
        return ""

    @property
    def is_dynamic(self) -> bool:
        return "-Z" in self.arguments

    @property
    def is_named_by_controller(self) -> bool:
        """`slurmd -F` is given one of the nodes that slurm.conf has as FUTURE."""
        return any(word.startswith("-F") for word in self.arguments)

    def is_known_offline(self, host: Host) -> bool:
        """Whether its conf and its node's name can be had without the controller, which a boot must not wait for."""
        return bool(self.conf(host)) and not self.is_named_by_controller

    @property
    def pid(self) -> int:
        return int(self.process.partition(":")[0] or 0)

    def is_configless(self, host: Host) -> bool:
        return self.conf(host) == _CONFIGLESS_CONF

    @property
    def prefix(self) -> str:
        """Such as /opt/slurm."""
        return os.path.dirname(os.path.dirname(self.program)) or "/usr"

    def conf(self, host: Host) -> str:
        """The path of slurm.conf, as slurmd picks it. Empty if there is none on this node."""
        if self.option("--conf-server"):
            return _CONFIGLESS_CONF if host.path(_CONFIGLESS_CONF).exists() else ""
        if named := self.option("-f") or self.environment.get("SLURM_CONF"):
            return named
        usual = [f"{folder}/slurm.conf" for folder in (f"{self.prefix}/etc", *_USUAL_FOLDERS)]
        return next((path for path in (*usual, _CONFIGLESS_CONF) if host.path(path).exists()), "")

    def client_environment(self, host: Host) -> dict[str, str]:
        """What scontrol and squeue need to talk to the same cluster."""
        libraries = self.environment.get("LD_LIBRARY_PATH", "").split(":")
        found = {
            "PATH": f"{self.prefix}/bin:{self.environment.get('PATH', SYSTEM_PATH)}:{SYSTEM_PATH}",
            "LD_LIBRARY_PATH": ":".join(filter(trust.is_trusted_folder, libraries)),
            "SLURM_CONF_SERVER": self.option("--conf-server") or self.environment.get("SLURM_CONF_SERVER", ""),
            "SLURM_TIME_FORMAT": "%s",
        }
        # A path that was only guessed is left to the programs, which have the right one built in.
        if self.option("-f") or self.option("--conf-server") or "SLURM_CONF" in self.environment:
            found["SLURM_CONF"] = self.conf(host)
        return {key: value for key, value in found.items() if value}

    def read(self, host: Host, name: str) -> list[ConfLine]:
        """The lines of slurm.conf, or of a file beside it, with what they include."""
        conf = self.conf(host)
        if not conf:
            return []
        return _read_conf(host, conf if name == "slurm.conf" else os.path.join(os.path.dirname(conf), name))


def running(host: Host) -> list[Slurmd]:
    """One for each node that this host serves. The order does not depend on which was restarted last."""
    found: dict[str, Slurmd] = {}
    pids = procfs.hosts_own(host, "slurmd")
    for daemon in sorted(filter(None, (_from_process(host, pid) for pid in pids)), key=lambda daemon: daemon.started):
        found.setdefault(daemon.option("-N"), daemon)  # a younger one is a fork, or somebody's `slurmd -G`
    return sorted(found.values(), key=lambda daemon: (daemon.unit != UNIT, daemon.option("-N")))


def steps(host: Host) -> list[int]:
    """Job steps outlive slurmd. The slurmstepd that only keeps their cgroup alive is none."""
    return [pid for pid in procfs.hosts_own(host, "slurmstepd") if "infinity" not in procfs.text(host, pid, "cmdline")]


def unanswered(host: Host, trouble: str) -> str:
    """The blocker that stands for Slurm's jobs while they cannot be listed. It names the process behind it."""
    pids = steps(host) or procfs.hosts_own(host, "slurmd")
    process = f" (PID {pids[0]}, {procfs.command(host, pids[0])})" if pids else ""
    return f"Slurm{process}, for all that migd can tell ({trouble})"


def find(host: Host, systemd: Systemd | None) -> Slurmd:
    """The slurmd whose node has the GPUs: that of slurmd.service, or else the first by name."""
    found = running(host)
    if found and found[0].unit == UNIT:
        return found[0]
    is_between_two = systemd is not None and any(unit.job for unit in systemd.units([UNIT]))
    return found[0] if found and not is_between_two else _from_unit(host, systemd)


def is_starting(systemd: Systemd | None) -> bool:
    return systemd is not None and any(unit.job or unit.running for unit in systemd.units([UNIT]))


def _from_process(host: Host, pid: int) -> Slurmd | None:
    try:
        program = os.readlink(host.path(f"/proc/{pid}/exe")).removesuffix(" (deleted)")
        ticks = int(procfs.text(host, pid, "stat").rpartition(")")[2].split()[19])
    except (OSError, IndexError):
        return None  # it has just ended
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    called, *arguments = procfs.text(host, pid, "cmdline").split("\0")
    # If it was started through a symlink, Slurm's other programs may lie at either end of that.
    if called.startswith("/") and not _has_clients(host, program) and _has_clients(host, called):
        program = called
    environment = _variables(procfs.text(host, pid, "environ").split("\0"))
    unit = procfs.unit_of(procfs.cgroup(host, pid))
    # Started from a login or from some other service, it has no unit that migd may restart.
    own_unit = unit if "slurm" in unit and unit.endswith(".service") else ""
    return Slurmd(program, _unbundled(arguments), environment, own_unit, f"{pid}:{ticks}", time.time() - age)


def _has_clients(host: Host, program: str) -> bool:
    return host.path(f"{Slurmd(program).prefix}/bin/scontrol").exists()


def _from_unit(host: Host, systemd: Systemd | None) -> Slurmd:
    units = [unit for unit in systemd.units([UNIT]) if unit.load == "loaded"] if systemd else []
    commands = systemd.get(units[0], "ExecStart", "Service") if systemd and units else []
    if not systemd or not commands:
        return Slurmd()
    environment = _variables(systemd.get(units[0], "Environment", "Service"))
    for path, _ in systemd.get(units[0], "EnvironmentFiles", "Service"):
        with suppress(ValueError):  # quotes that do not pair up
            environment |= _variables(shlex.split(files.text_if_any(host.path(path)), comments=True))
    program, argv, *_ = commands[0]
    arguments: list[str] = []
    for word in argv[1:]:
        if re.fullmatch(r"\$\w+", word):  # systemd splits $NAME into words, and leaves ${NAME} whole
            arguments += environment.get(word[1:], "").split()
        else:
            arguments.append(re.sub(r"\$\{(\w+)\}", lambda name: environment.get(name[1], ""), word))
    return Slurmd(program, _unbundled(arguments), environment)


def _unbundled(arguments: Sequence[str]) -> list[str]:
    """`-DZNgpu07` as `-D -Z -Ngpu07`."""
    words = []
    for word in arguments:
        if bundle := _BUNDLE.fullmatch(word):
            words += [f"-{option}" for option in (*bundle[1], bundle[2]) if option]
        else:
            words.append(word)
    return words


def _variables(assignments: Sequence[str]) -> dict[str, str]:
    return dict(assignment.split("=", 1) for assignment in assignments if "=" in assignment)


def _read_conf(host: Host, path: str, depth: int = 0) -> list[ConfLine]:
    found = []
    # Any link will do here. slurmd follows it as root and runs what the file names, so its owner is root's equal.
    real = Path(os.path.realpath(host.path(path)))
    for line in parse_conf(files.text_if_any(real) if real.is_file() else ""):
        found.append(line)
        if "include" in line and depth < MOST_INCLUDE_DEPTH:
            found += _read_conf(host, str(Path(path).parent / line["include"]), depth + 1)
    return found
