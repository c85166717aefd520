"""Confining a job: a scope of systemd's, with a filter that bars every other GPU and slice, and nothing else."""

import os
import re
import select
import signal
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from migd.core.errors import MigdError
from migd.core.model import Gpu, name_gpus
from migd.gpu import caps, grants
from migd.gpu.holders import GPU_MAJOR
from migd.pool.origin import UNLIMITED, Origin, unit_named
from migd.pool.tasks import Outage
from migd.state.pool import SCOPE_PREFIX, Job
from migd.system import process, procfs
from migd.system.bus import BusOutage, CallRefused
from migd.system.files import kernel_text
from migd.system.host import Host
from migd.system.scopes import Property, Scopes, tell_log_of

MOVE_TIMEOUT = 25.0  # for systemd to move the caller; a daemon-reload can keep it for seconds
_SHARED_MINORS = (254, 255)  # nvidia-modeset and nvidiactl, which have the GPUs' major
# Names of systemd's errors.
_UNKNOWN_PROPERTY = "PropertyReadOnly"
_SHORTAGES = ("ENOSPC", "EROFS", "NoMemory", "LimitsExceeded")


class CallerGone(MigdError):
    """Nobody is left to give a job to."""


class Caller(NamedTuple):
    """Who asks, by the kernel's word."""

    uid: int
    pid: int
    pidfd: int  # it goes on meaning this process, whoever gets the id next

    def require_unchanged(self, host: Host) -> None:
        """Root must never move somebody else's process. The status is read first, and then vouched for."""
        uids = re.search(r"(?m)^Uid:(.*)", procfs.text(host, self.pid, "status"))
        has_ended = select.poll()
        has_ended.register(self.pidfd, select.POLLIN)
        if not uids or set(uids[1].split()) != {str(self.uid)} or has_ended.poll(0):
            raise CallerGone("the process that asked has ended, or is no longer that user's")


def group_for(origin: Origin, name: str) -> str:
    """In the caller's own slice of systemd's, so that a user's limits go on holding.

    If the caller's unit has limits of its own, its jobs share one more slice inside that, which has them too.
    """
    slices = list(takewhile(lambda part: part.endswith(".slice"), origin.group.strip("/").split("/")))
    slices = slices or ["system.slice"]
    if origin.set_limits:
        # A dash would begin a further slice, and the checksum keeps two units apart that differ only in such a sign.
        own = f"{re.sub('[^A-Za-z0-9]', '_', origin.unit)[:60]}_{zlib.crc32(origin.unit.encode()):08x}"
        slices.append(f"{unit_named(slices[-1]).removesuffix('.slice')}-migd_{own}.slice")
    return f"/{'/'.join(slices)}/{SCOPE_PREFIX}{name}.scope"


def load_uvm(host: Host, timeout: float) -> None:
    """A filter knows only the kinds of device that exist when it is made, and CUDA needs this one."""
    if not host.path("/sys/module/nvidia_uvm").exists():
        for command in (["nvidia-modprobe", "-u", "-c", "0"], ["modprobe", "nvidia-uvm"]):
            try:
                if host.run(command, timeout)[0] == 0:
                    return
            except TimeoutError:
                break
        raise Outage("the kernel module nvidia-uvm cannot be loaded, and CUDA needs it")


def move_in(
    host: Host,
    scopes: Scopes,
    caller: Caller,
    origin: Origin,
    job: Job,
    gpus: Sequence[Gpu],
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """`scopes` must send the caller's pidfd along with its calls. The kernel takes 10 ms or more over the move."""
    folder, name = os.path.split(job.scope)
    slice_, properties = unit_named(folder), _properties(host, origin, job, gpus)
    is_new = bool(origin.set_limits) and not procfs.cgroup_folder(host, folder).exists()
    about = {"Description": Property("s", f"The pool's jobs of {origin.unit}"), "StopWhenUnneeded": Property("b", True)}
    with_units = {slice_: {**about, **origin.set_limits}} if is_new else {}
    # As in a login, one process that is killed for lack of memory does not end the others.
    survives, by_id = {"OOMPolicy": Property("s", "continue")}, {"PIDs": Property("au", [caller.pid])}
    # An older systemd lacks PIDFDs, as 252 does. One that is older still has no OOMPolicy for a scope, and needs none.
    for way in ({"PIDFDs": Property("ah", [0])} | survives, by_id | survives, by_id):
        caller.require_unchanged(host)
        try:
            scopes.start(name, way | properties, with_units)
            break
        except CallRefused as error:
            if error.name in _SHORTAGES:
                raise Outage(f"systemd cannot make a scope: {error}") from None
            if way is by_id or error.name != _UNKNOWN_PROPERTY:
                raise

    def is_in() -> bool:
        caller.require_unchanged(host)
        return procfs.cgroup(host, caller.pid) == job.scope

    def is_active() -> bool:
        with suppress(BusOutage):  # the caller has left its unit, and could not join the line again
            return bool(scopes.get(name, "ActiveState") == "active")
        return False

    meanwhile()
    if not process.wait_until(is_in, MOVE_TIMEOUT, every=0.001):
        raise MigdError(f"systemd did not move the job into {name}")
    # The filter is put on the cgroup as part of the same start, which is over once the scope is active.
    if not process.wait_until(is_active, MOVE_TIMEOUT, every=0.001):
        raise MigdError(f"{name} did not start")
    if origin.set_limits and not is_new:
        # The unit's limits may have changed. Or the slice went with its last job just now, and has come back bare.
        present = scopes.settings(slice_)
        if differing := {key: limit for key, limit in origin.limits.items() if present.get(key) != limit}:
            scopes.change(slice_, differing)
    if origin.service and origin.service == origin.unit:  # the keeper tells a user's own service
        text = f"job {job.id} of the pool has begun, and its output is in `journalctl -u {name}`"
        tell_log_of(host, origin.service, text)


def _properties(host: Host, origin: Origin, job: Job, gpus: Sequence[Gpu]) -> dict[str, Property]:
    allowed = allowed_devices(host, gpus, job.grants, job.device_files)
    properties = {
        "Description": Property("s", f"Job {job.id} of uid {job.uid}, on {job.profile} of {name_gpus(job.indexes)}"),
        "Slice": Property("s", unit_named(os.path.dirname(job.scope))),
        "CollectMode": Property("s", "inactive-or-failed"),
        "DevicePolicy": Property("s", "closed"),
        "DeviceAllow": Property("a(ss)", [[device, "rwm"] for device in allowed]),
    }
    if origin.unit:
        # At a shutdown that unit is then stopped first, and its keeper's SIGTERM is the only one. A stronger tie would
        # miss a restart, or end what the unit's KillMode= spares.
        properties["Before"] = Property("as", [origin.unit])
        properties["TasksMax"] = Property("t", UNLIMITED)  # in place of systemd's default; the slice has the unit's
    if origin.stop_time is not None:
        properties["TimeoutStopUSec"] = Property("t", origin.stop_time)
    if origin.ends_at_shutdown:
        # What is left after that service's stop has had its time, and the pool's service is not there to kill it.
        properties["KillSignal"] = Property("i", int(signal.SIGKILL))
    return properties


def allowed_devices(
    host: Host, gpus: Sequence[Gpu], given: grants.Grants, device_files: Collection[str] = ()
) -> Iterator[str]:
    """By number wherever that is possible, since systemd resolves a path anew at each daemon-reload."""
    caps_major = caps.major(host)
    yield from (f"/dev/char/{GPU_MAJOR}:{minor}" for minor in (*(gpu.minor for gpu in gpus), *_SHARED_MINORS))
    yield from (f"/dev/char/{caps_major}:{grants.minor_of(name)}" for name in given)
    yield "block-*"
    # The GPUs' major has several names, and any one of them would allow every GPU.
    kinds = re.findall(r"(?m)^ *(\d+) (.+)$", kernel_text(host.path("/proc/devices")).partition("Block devices")[0])
    barred = {name for major, name in kinds if int(major) in (GPU_MAJOR, caps_major)} | {"drm"}
    yield from sorted({f"char-{name}" for _, name in kinds if name not in barred and re.fullmatch(r"[\w/.:+-]+", name)})
    for folder in host.path("/sys/class/drm").glob("*"):
        is_nvidias, number = kernel_text(folder / "device/vendor") == "0x10de", kernel_text(folder / "dev")
        if number and (not is_nvidias or f"/dev/dri/{folder.name}" in device_files):
            yield f"/dev/char/{number}"
