"""What a caller has from its login or its service. A job leaves that unit, so it has to be given the same again."""

import os
import signal
from dataclasses import field

from migd.core.errors import BadInput
from migd.core.frozen import frozen
from migd.state.pool import Tie
from migd.system import procfs
from migd.system.host import Host
from migd.system.scopes import Properties, Scopes

UNLIMITED = 2**64 - 1
# A slice can have these too, and then they hold for all that is in it.
LIMITS = (
    *("MemoryMax", "MemoryHigh", "MemorySwapMax", "MemoryLimit", "TasksMax"),
    *("CPUQuotaPerSecUSec", "CPUQuotaPeriodUSec", "AllowedCPUs", "AllowedMemoryNodes"),
    *("IOReadBandwidthMax", "IOWriteBandwidthMax", "IOReadIOPSMax", "IOWriteIOPSMax"),
    *("IPAddressAllow", "IPAddressDeny"),
)
# Any value that is not empty is a filter.
_FILTERS = (
    *("DeviceAllow", "IPIngressFilterPath", "IPEgressFilterPath", "BPFProgram"),
    *("SocketBindAllow", "SocketBindDeny", "NFTSet"),
)


@frozen
class Origin:
    group: str = ""  # the caller's cgroup
    unit: str = ""  # the system's unit that has it
    limits: Properties = field(default_factory=dict)  # each of LIMITS that this systemd knows
    stop_time: int | None = None  # in microseconds
    tie: Tie | None = None
    ends_at_shutdown: bool = False  # by the time that its job's scope is stopped, this has had the job signalled
    is_main: bool = False  # systemd signals the caller wherever that is

    @property
    def set_limits(self) -> Properties:
        return {name: limit for name, limit in self.limits.items() if limit.value not in (UNLIMITED, [], b"")}

    @property
    def service(self) -> str:
        """The service that the caller is part of, which may be its user's own. Empty for a login."""
        name = unit_named(_innermost_unit(self.group))
        return name if name.endswith(".service") else ""


def read(host: Host, scopes: Scopes, group: str, pid: int) -> Origin:
    """Raises BadInput if a job could not be given what this caller has."""
    if not (unit := unit_named(procfs.unit_of(group))):
        return Origin(group)
    settings = scopes.settings(unit)
    values = {name: setting.value for name, setting in settings.items()}
    filters = ["DevicePolicy"] if values.get("DevicePolicy", "auto") != "auto" else []
    filters += [name for name in _FILTERS if values.get(name)]
    filters += ["RestrictNetworkInterfaces"] if any(values.get("RestrictNetworkInterfaces", ())) else []
    if filters:
        kind = "a device filter" if filters[0].startswith("Device") else "a filter"
        raise BadInput(f"{unit} has {kind}, which a job would escape: {', '.join(f'{name}=' for name in filters)}")
    # Only while it starts. A shell in a tmux that such a service has started long ago loses nothing.
    seeks_a_daemon = values.get("PIDFile") or values.get("GuessMainPID", True)  # rc.local does not
    if values.get("Type") == "forking" and seeks_a_daemon and scopes.get(unit, "SubState") == "start":
        raise BadInput(f"{unit} has Type=forking, and systemd would not find its daemon in a job; use Type=exec")

    tie, inner = None, _innermost_unit(group)
    if inner.endswith(".service") and os.path.basename(inner) != procfs.unit_of(group):
        # Only its user's manager knows how it is stopped. If that spares its processes, it spares the keeper too.
        tie = _tie(host, inner, "")
    elif inner.endswith(".service") and _kills_all(values):
        tie = _tie(host, inner, bytes(scopes.get(unit, "InvocationID")).hex())
    return Origin(
        group,
        unit,
        limits={name: settings[name] for name in LIMITS if name in settings},
        stop_time=values.get("TimeoutStopUSec"),
        tie=tie,
        ends_at_shutdown=tie is not None and "shutdown.target" in scopes.get(unit, "Conflicts"),
        is_main=pid in (values.get("MainPID"), values.get("ControlPID")),
    )


def has_lapsed(host: Host, tie: Tie) -> bool:
    """Whether the service has stopped since, and has killed all that it had. The keeper keeps its cgroup until then."""
    try:
        if procfs.cgroup_folder(host, tie.group).stat().st_ino != tie.inode:
            return True
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    # With RestartMode=direct the next life has the same cgroup. A link that is missing says nothing.
    link = host.path(f"/run/systemd/units/invocation:{unit_named(tie.group)}")
    try:
        return bool(tie.invocation) and os.readlink(link) != tie.invocation
    except OSError:
        return False


def unit_named(group: str) -> str:
    """systemd puts `_` before a name that the kernel might want for a file, such as memory.service."""
    return os.path.basename(group).removeprefix("_")


def _kills_all(values: dict[str, object]) -> bool:
    is_sure = values.get("SendSIGKILL") and values.get("FinalKillSignal", signal.SIGKILL) == signal.SIGKILL
    return bool(is_sure) and values.get("KillMode") in ("control-group", "mixed")


def _innermost_unit(group: str) -> str:
    while group.strip("/") and not group.endswith((".service", ".scope")):
        group = os.path.dirname(group)
    return group


def _tie(host: Host, group: str, invocation: str) -> Tie | None:
    try:
        return Tie(group, procfs.cgroup_folder(host, group).stat().st_ino, invocation)
    except OSError:
        return None
