"""Who uses the GPUs: jobs from NVML's lists, and everyone else from open device files."""

import json
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from migd.core.blockers import is_persistenced
from migd.core.errors import MigdError, TimedOut, printable
from migd.core.model import Gpu, Holder
from migd.gpu import caps
from migd.system import files, process, procfs, sysfs
from migd.system.files import kernel_text
from migd.system.host import Host

WORKER_NAME = "migd-nvml"
DRM = "nvidia_drm"
NAME_TIMEOUT = 2.0  # a directory server that is away must not hold up a change; the user's number will do
NAME_LIFE = 600.0  # in a process that stays, since an account can be renamed

QUERY_EXIT_TIMEOUT = 5.0  # for the `migd run` of a user to finish asking the driver
GPU_MAJOR = 195
_DYNAMIC_UIDS = range(61184, 65520)  # systemd's, for DynamicUser=
_CONTAINER = re.compile(r"/(?:docker[-/]|libpod-|nerdctl-)([0-9a-f]{64})")
_FABRIC_MANAGER = "nv-fabricmanage"  # the kernel cuts names at 15 characters
_FABRIC_MANAGER_UNIT = "nvidia-fabricmanager.service"
_EVERYDAY_DEVICE = re.compile(r"/dev/(null|zero|u?random|tty\w*|ptmx|pts/.*|shm/[^/]*)")
# These answer stat() from memory. A network or FUSE file system asks its server, and may wait for ever.
_LOCAL_FILE_SYSTEMS = ("devtmpfs", "tmpfs", "ramfs", "rootfs", "ext4", "xfs", "btrfs", "zfs")

Use = tuple[int, int, int | None, int | None]  # pid, GPU index, instance id, compute id

_user_names: dict[str, str] = {}
_kept_at: dict[str, float] = {}


def jobs(host: Host, gpus: Sequence[Gpu]) -> list[Holder]:
    """Where the driver does not list them, whoever has the GPU open may be one."""
    uses = [(job.pid, gpu.index, job.instance, job.compute) for gpu in gpus for job in gpu.processes]
    unknown = [gpu for gpu in gpus if gpu.jobs_unknown]
    possible = [holder for holder in _others(host, unknown) if not is_persistenced(holder)] if unknown else []
    return _holders(host, gpus, uses, job=True) + [holder._replace(job=True) for holder in possible]


def find(host: Host, gpus: Sequence[Gpu]) -> list[Holder]:
    """Jobs first. Leaves out migd's own readers, which give way, and the fabric manager, which a reset needs."""
    others = _others(host, gpus)
    return jobs(host, gpus) + others


def _others(host: Host, gpus: Sequence[Gpu]) -> list[Holder]:
    found = _holders(host, gpus, list(_open_files(host, gpus)), job=False)
    return without_usage_queries([holder for holder in found if not _is_no_holder(holder)])


def without_usage_queries(found: Sequence[Holder]) -> list[Holder]:
    """Anybody can take the worker's name, so all that it earns a process is a moment in which to end."""
    querying = {holder.pid for holder in found if holder.command == WORKER_NAME and holder.pid}
    process.wait_until(lambda: not any(map(process.exists, querying)), QUERY_EXIT_TIMEOUT, every=0.05)
    return [holder for holder in found if holder.pid not in querying or process.exists(holder.pid or 0)]


def _is_no_holder(holder: Holder) -> bool:
    by_name = holder.hosts_own and holder.command in (WORKER_NAME, _FABRIC_MANAGER)
    return by_name or holder.unit == _FABRIC_MANAGER_UNIT


def fabric_manager_runs(host: Host) -> bool:
    """Its unit may run it as another user than root."""
    named = [pid for pid in procfs.pids(host) if procfs.command(host, pid) == _FABRIC_MANAGER]
    units = [procfs.unit_of(procfs.cgroup(host, pid)) for pid in named]
    return _FABRIC_MANAGER_UNIT in units or any(procfs.is_hosts_own(host, pid) for pid in named)


def drm_may_hold(host: Host) -> bool:
    """Without modeset the module never opens a GPU. With it, whether it is in the way depends on the driver."""
    loaded = sysfs.module_users(host, DRM) is not None
    return loaded and kernel_text(host.path(f"/sys/module/{DRM}/parameters/modeset")) != "N"


def drm_holder(remedy: str) -> Holder:
    return Holder(None, f"the kernel module {DRM}; {remedy}", module=DRM)


def traces(holders: Sequence[Holder]) -> tuple[str, ...]:
    """Names by which `remains` can tell, with no driver call, whether these processes and modules are gone."""
    processes = [process.identity(holder.pid) for holder in holders if holder.pid]
    modules = [holder.module for holder in holders if holder.module]
    return (*processes, *modules)


def remains(host: Host, trace: str) -> bool:
    return drm_may_hold(host) if trace == DRM else process.alive(trace)


def _holders(host: Host, gpus: Sequence[Gpu], uses: Sequence[Use], job: bool) -> list[Holder]:
    uids = {pid: procfs.uid(host, pid) for pid, *_ in uses}
    _look_up_users(host, set(uids.values()))
    found = []
    for pid, index, instance_id, compute_id in dict.fromkeys(uses):
        instances = (
            instance
            for gpu in gpus
            if gpu.index == index
            for instance in (*gpu.instances, *gpu.pooled)
            if instance.id == instance_id
        )
        device = next((f"{instance.profile.name} at slice {instance.start}" for instance in instances), "")
        command, group = procfs.command(host, pid) or "unknown", procfs.cgroup(host, pid)
        user, unit = _user_names.get(uids[pid], ""), procfs.unit_of(group)
        own = not job and procfs.is_hosts_own(host, pid)
        holder = Holder(index, command, pid, user, unit, group, instance_id, compute_id, job, device, own)
        found.append(holder._replace(alias=_alias(host, uids[pid], group), since=procfs.started(host, pid)))
    return found


def job_of(host: Host, index: int, pid: int, device: str) -> Holder:
    return _holders(host, (), [(pid, index, None, None)], job=True)[0]._replace(device=device)


def user_name(host: Host, uid: int) -> str:
    _look_up_users(host, {str(uid)})
    return _user_names[str(uid)]


def keep_user_name(uid: int, name: str) -> None:
    """One that a child has looked up, so that the next child need not."""
    if name != str(uid) and str(uid) not in _user_names:
        _user_names[str(uid)], _kept_at[str(uid)] = name, time.monotonic()


def forget_old_user_names() -> None:
    for uid in [uid for uid, since in _kept_at.items() if time.monotonic() > since + NAME_LIFE]:
        del _user_names[uid], _kept_at[uid]


def _alias(host: Host, uid: str, group: str) -> str:
    if container := _CONTAINER.search(group):
        return f"container {_container_name(host, container[1])}"
    is_dynamic = uid.isdecimal() and int(uid) in _DYNAMIC_UIDS
    return f"service {procfs.unit_of(group).removesuffix('.service')}" if is_dynamic else ""


def _container_name(host: Host, container: str) -> str:
    """Only root can read the engines' records. Anybody else gets the id as `docker ps` shows it."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if docker := files.text_if_any(host.path(f"/var/lib/docker/containers/{container}/config.v2.json")):
            return printable(str(json.loads(docker)["Name"]).lstrip("/"))
        podman = files.text_if_any(host.path("/var/lib/containers/storage/overlay-containers/containers.json"))
        return printable(str({row["id"]: row for row in json.loads(podman)}[container]["names"][0]))
    return container[:12]


def _look_up_users(host: Host, uids: set[str]) -> None:
    """Through getent, since a look-up inside this process could not be given a deadline."""
    new = sorted(uids - _user_names.keys() - {""})
    _user_names.update({uid: uid for uid in new})
    for uid in new:
        try:
            _user_names[uid] = host.ask(["getent", "passwd", uid], NAME_TIMEOUT).partition(":")[0]
        except TimedOut:
            return  # the others would wait as long
        except MigdError:
            continue  # a container's user often has no name here


def _open_files(host: Host, gpus: Sequence[Gpu]) -> Iterator[Use]:
    indexes = {gpu.minor: gpu.index for gpu in gpus}
    capabilities: dict[int, caps.CapabilityKey] = {}
    for pid, is_capability, minor in _open_devices(host):
        if is_capability and not capabilities:
            capabilities = {number: key for key, number in caps.minors(host).items()}
        key = capabilities.get(minor) if is_capability else (minor, None, None)
        if key and key[0] in indexes:
            yield pid, indexes[key[0]], key[1], key[2]


def _open_devices(host: Host) -> Iterator[tuple[int, bool, int]]:
    """Each open GPU device: by whom, whether it is a capability, and its minor."""
    by_name = re.compile(re.escape(str(host.path("/dev"))) + r"/nvidia(-caps/nvidia-cap)?(\d+)( \(deleted\))?")
    majors = (GPU_MAJOR, caps.major(host))
    for pid in procfs.pids(host):
        for target, device in _open_below_dev(host, pid):
            # The number outranks the name, since a container may know the device by another name.
            if device and os.major(device) in majors:
                yield pid, os.major(device) != GPU_MAJOR, os.minor(device)
            elif named := by_name.fullmatch(target):
                yield pid, bool(named[1]), int(named[2])


def _open_below_dev(host: Host, pid: int) -> Iterator[tuple[str, int | None]]:
    """The path of each file that a process has open below some /dev, and its device number if it has one."""
    folder = host.path(f"/proc/{pid}/fd")
    try:
        descriptors = os.listdir(folder)
    except OSError:
        return
    mounts = None
    for descriptor in descriptors:
        try:
            target = os.readlink(f"{folder}/{descriptor}")
            if "/dev/" not in target or _EVERYDAY_DEVICE.fullmatch(target):
                continue
            mounts = mounts or procfs.mounts(host, pid)
            mount_id = re.search(r"(?m)^mnt_id:\s*(\d+)", procfs.text(host, pid, f"fdinfo/{descriptor}"))
            mount = mounts.get(mount_id[1]) if mount_id else None
            found = os.stat(f"{folder}/{descriptor}") if mount and mount.kind in _LOCAL_FILE_SYSTEMS else None
        except OSError:
            continue  # it has closed the file, or ended
        yield target, found.st_rdev if found and stat.S_ISCHR(found.st_mode) else None
