"""Giving the device files of one slice to one user, and taking them back.

Root too enters an instance through its files, and while they are given, the driver makes no missing one again. So a
file stays for as long as its instance does.
"""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress

from migd.core.errors import DriverError, MigdError
from migd.core.model import Gpu, Instance
from migd.core.pool import instance_folder
from migd.gpu import caps
from migd.state import pool
from migd.system import files
from migd.system.host import Host

# Everybody may read the probe, so it must be no capability. The driver has 8192, of which 0 manages the NVLink fabric.
PROBE_MINOR = 2**16 - 1

Grants = Mapping[str, str]  # the driver's access file for each device file


def files_of(host: Host, gpu: Gpu, instance: Instance) -> dict[str, str]:
    """Those of the GPU instance and of its one compute instance."""
    table, compute, folder = caps.minors(host), instance.computes[0].id, instance_folder(gpu, instance)
    try:
        return {
            caps.node(table[gpu.minor, instance.id, None]): f"{folder}/access",
            caps.node(table[gpu.minor, instance.id, compute]): f"{folder}/ci{compute}/access",
        }
    except KeyError:
        raise DriverError("the driver does not tell the slice's device files") from None


def minor_of(device_file: str) -> int:
    return int(device_file.removeprefix(f"{caps.FOLDER}/nvidia-cap"))


def give(host: Host, grants: Grants, uid: int) -> None:
    """Afterwards only that user and root can open them. That is read back."""
    try:
        _make(host, pool.PROBE, PROBE_MINOR, 0o444, os.geteuid())
        for name, access in grants.items():
            # Or any user's CUDA program would have nvidia-modprobe give the file back to everybody.
            _let_the_driver_modify(host, access, False)
            _make(host, name, minor_of(name), 0o400, uid)
            is_kept = re.search(r"DeviceFileModify: *0", files.kernel_text(host.path(access)))
            if not is_kept or not is_given(host, name, uid):
                raise DriverError(f"{name} does not read back as the user's alone")
    except OSError as error:
        raise MigdError(f"cannot give the slice's device files to its user: {error}") from None
    caps.label(host)


def is_given(host: Host, name: str, uid: int) -> bool:
    found = os.lstat(host.path(name))
    is_the_device = host.simulated or (stat.S_ISCHR(found.st_mode) and found.st_rdev == _device(host, minor_of(name)))
    return is_the_device and (found.st_uid, stat.S_IMODE(found.st_mode)) == (uid, 0o400)


def take_back(host: Host, job: pool.Job) -> None:
    """Before the slice is destroyed. Afterwards only root can open them. One that is missing is made again."""
    try:
        for name in _own_files(host, job):
            _make(host, name, minor_of(name), 0o400, os.geteuid())
    except OSError as error:
        raise MigdError(f"cannot take the slice's device files back: {error}") from None


def remove(host: Host, job: pool.Job) -> None:
    """Once the slice is gone. A later slice gets the same numbers, and must inherit neither the owner nor the mode."""
    for name, access in _own_files(host, job).items():
        if host.path(access).exists():  # that slice is there already, as after a crash or a reload of the driver
            _give_to_everybody(host, name, access)
            continue
        try:
            files.remove(host.path(name))
        except OSError as error:
            raise MigdError(f"cannot remove {name}: {error.strerror}") from None


def _own_files(host: Host, job: pool.Job) -> Grants:
    """Less those that another job has been given since."""
    given = {name for other in pool.jobs(host) if other.name != job.name for name in other.grants}
    return {name: access for name, access in job.grants.items() if name not in given}


def forget_earlier_loads(host: Host) -> bool:
    """The slices went with the driver, and their device files did not. Says if any did. The caller holds the lock."""
    present = pool.jobs(host)
    earlier = [job for job in pool.stored_jobs(host) if job not in present]
    for job in earlier:
        remove(host, job)
        pool.save_job(host, job, is_over=True)
    return bool(earlier)


def give_back_all(host: Host) -> None:
    """When migd leaves the node. The jobs run on, and their files become as the driver would have them."""
    for job in pool.stored_jobs(host):
        for name, access in job.grants.items():
            _give_to_everybody(host, name, access)
    with suppress(OSError):
        files.remove(host.path(pool.PROBE))


def _give_to_everybody(host: Host, name: str, access: str) -> None:
    with suppress(OSError):
        _let_the_driver_modify(host, access, True)
    with suppress(OSError, MigdError):
        _make(host, name, minor_of(name), 0o444, os.geteuid())


def _let_the_driver_modify(host: Host, access: str, allowed: bool) -> None:
    with open(os.open(host.path(access), os.O_WRONLY), "w") as file:
        file.write(f"DeviceFileModify: {int(allowed)}\n")


def _device(host: Host, minor: int) -> int:
    if (major := caps.major(host)) is None:
        raise MigdError("the driver has no device for MIG's capabilities")
    return os.makedev(major, minor)


def _make(host: Host, name: str, minor: int, mode: int, uid: int) -> None:
    path = host.path(name)
    files.make_folder(path.parent)
    if host.simulated:
        path.touch()
    else:
        device = _device(host, minor)
        with suppress(FileNotFoundError):
            if os.lstat(path).st_rdev != device:  # the major differs from one load of the driver to the next
                path.unlink()
        with suppress(FileExistsError):
            os.mknod(path, stat.S_IFCHR, device)
    path.chmod(mode)
    os.chown(path, uid, os.getegid())
