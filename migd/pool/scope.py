"""Confining a job: a scope of systemd's, with a filter that bars every other GPU and slice, and nothing else."""

import os
import re
import select
from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import NamedTuple

from migd.core.errors import BadInput, MigdError
from migd.core.model import Gpu
from migd.gpu import caps, grants
from migd.gpu.holders import GPU_MAJOR
from migd.state.pool import Job
from migd.system import process, procfs
from migd.system.bus import CallRefused
from migd.system.files import kernel_text
from migd.system.host import Host
from migd.system.systemd import Systemd

PREFIX = "migd-job-"
MOVE_TIMEOUT = 25.0  # for systemd to move the caller; a daemon-reload can keep it for seconds
KILL_AFTER = 30  # seconds from the SIGTERM at the end of a job's time to the SIGKILL
_SHARED_MINORS = (254, 255)  # nvidia-modeset and nvidiactl, which have the GPUs' major
NESTED = "this runs under a device filter already, as in a pool job or a container, and a new job would escape that"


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
            raise MigdError("the process that asked has ended, or is no longer that user's")


def group_for(came_from: str, name: str) -> str:
    """In the caller's own slice of systemd's, so that a user's limits go on holding."""
    slices = list(takewhile(lambda part: part.endswith(".slice"), came_from.strip("/").split("/")))
    return f"/{'/'.join(slices or ['system.slice'])}/{PREFIX}{name}.scope"


def require_no_filter(systemd: Systemd, came_from: str) -> None:
    for unit in systemd.units(filter(None, [procfs.unit_of(came_from)])):
        kind = unit.name.rpartition(".")[2].title()
        if systemd.get(unit, "DevicePolicy", kind) != "auto" or systemd.get(unit, "DeviceAllow", kind):
            raise BadInput(NESTED)


def load_uvm(host: Host, timeout: float) -> None:
    """A filter knows only the kinds of device that exist when it is made, and CUDA needs this one."""
    if not host.path("/sys/module/nvidia_uvm").exists():
        for command in (["nvidia-modprobe", "-u", "-c", "0"], ["modprobe", "nvidia-uvm"]):
            try:
                if host.run(command, timeout)[0] == 0:
                    return
            except TimeoutError:
                break
        raise MigdError("the kernel module nvidia-uvm cannot be loaded, and CUDA needs it")


def move_in(host: Host, systemd: Systemd, caller: Caller, job: Job, gpu: Gpu, limit: int) -> None:
    """`systemd` must send the caller's pidfd along with its calls."""
    folder, name = os.path.split(job.scope)
    properties: dict[str, tuple[str, object]] = {
        "Description": ("s", f"A {job.place.profile} slice of GPU {gpu.index} for uid {job.uid}"),
        "Slice": ("s", os.path.basename(folder)),
        "CollectMode": ("s", "inactive-or-failed"),
        "DevicePolicy": ("s", "closed"),
        "DeviceAllow": (
            "a(ss)",
            [[device, "rwm"] for device in allowed_devices(host, gpu, job.grants, job.device_files)],
        ),
        "TimeoutStopUSec": ("t", KILL_AFTER * 10**6),
    }
    if limit:
        properties["RuntimeMaxUSec"] = ("t", limit * 10**6)
    caller.require_unchanged(host)
    try:
        systemd.start_scope(name, properties | {"PIDFDs": ("ah", [0])})
    except CallRefused:  # an older systemd, such as 252, lacks that property
        caller.require_unchanged(host)
        systemd.start_scope(name, properties | {"PIDs": ("au", [caller.pid])})

    def is_in() -> bool:
        caller.require_unchanged(host)
        return procfs.cgroup(host, caller.pid) == job.scope

    if not process.wait_until(is_in, MOVE_TIMEOUT, every=0.003):
        raise MigdError(f"systemd did not move the job into {name}")
    # The filter is put on the cgroup as part of the same start, which is over once the scope is active.
    if not process.wait_until(lambda: systemd.units([name])[0].state == "active", MOVE_TIMEOUT, every=0.003):
        raise MigdError(f"{name} did not start")


def allowed_devices(host: Host, gpu: Gpu, given: grants.Grants, device_files: Collection[str] = ()) -> Iterator[str]:
    """By number wherever that is possible, since systemd resolves a path anew at each daemon-reload."""
    caps_major = caps.major(host)
    yield from (f"/dev/char/{GPU_MAJOR}:{minor}" for minor in (gpu.minor, *_SHARED_MINORS))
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
