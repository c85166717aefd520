"""`migd run`. It imports little, since its time is added to the command's."""

import os
import signal
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from migd.core import sizes
from migd.core.errors import BadInput, Busy, quote
from migd.core.model import name_gpus
from migd.core.times import spell_seconds
from migd.slices import availability, cdi
from migd.slices.pick import LeaseRequest, Picker
from migd.state import names as stored_names
from migd.state import needs, pool, store
from migd.state.node import Cards, is_same_driver, load_last_good
from migd.system import files, log, process, procfs, sysfs
from migd.system.host import Host

if TYPE_CHECKING:
    from migd.core.settings import Settings

POOL_WAIT = 86400.0
POOL_POLL = 0.5
NOT_EXECUTABLE, NOT_FOUND = 126, 127  # as in the shell


def run(options: Namespace, host: Host) -> int:
    """Become the command, so that its streams, signals and exit status need no passing on. Returns only if it fails."""
    if _is_in_a_job(host):
        raise BadInput(pool.NESTED)
    picker = Picker(host, options.slice, partial(_is_coming, host), partial(_settings, host))
    began, timeout = time.monotonic(), POOL_WAIT if options.wait_is_default else (options.wait or 0)

    def is_for_the_pool(wanted: LeaseRequest) -> bool:
        return (wanted.size is not None or wanted.is_whole) and pool.exists(host)

    # Before the pool is open, a whole GPU's UUID would get a lease, and escape the pool's limits.
    if options.wait and (options.time or options.slice.lower().startswith("gpu-")):
        _await_pool(host, options.slice, timeout)
    if options.time is not None and not (options.time and is_for_the_pool(picker.wanted())):
        raise BadInput("--time must be more than 0, and is for a size, a profile or whole GPUs on a node with a pool")
    if not (taken := picker.take(options.wait or 0, is_for_the_pool)):
        left = max(timeout - (time.monotonic() - began), 0)
        return _become(options.program, _from_the_pool(host, options.slice, left, options.time or 0))
    slice_, size = taken[0].slice, sizes.parse_size(options.slice)
    if slice_ and not slice_.name and size and (short := sizes.shortfall(size, slice_.profile, slice_.memory_mib)):
        log.warning(short)
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(device.uuid for device in taken)}
    devices = [cdi.device_name(host, device.uuid, device.name) for device in taken]
    if all(devices):
        variables["MIGD_DEVICE"] = " ".join(devices)
    return _become(options.program, variables)


def _is_in_a_job(host: Host) -> bool:
    if host.simulated and "MIGD_DEVICE" in os.environ:
        from migd.pool.simulated import is_in_a_job

        return is_in_a_job(host)
    return pool.is_in_a_job(procfs.cgroup(host, "self"))


def _await_pool(host: Host, word: str, timeout: float) -> None:
    """As at boot, when the layout is yet to be applied. A lease would not do meanwhile, since it has no time limit."""
    from migd.pool import wire

    def is_settled() -> bool:
        is_open = pool.exists(host) and availability.stored_gpus(host)
        return bool(is_open) or not _is_pool_coming(host)

    if wire.parse_wanted(sizes.plain(word)) is not None and not is_settled():
        log.info("waiting: the pool is not open yet")
        if not process.wait_until(is_settled, timeout, POOL_POLL):
            raise Busy([], "the pool has not opened in time; `migd status` says how the node stands")


def _is_pool_coming(host: Host) -> bool:
    """From the selection, or from the last good layout, which a boot falls back on."""
    from migd.core.labels import ALL_POOL
    from migd.site.inputs import Inputs

    if not is_same_driver(host) and any(gpu.pool for gpu in load_last_good(host).devices.values()):
        return True
    if not (layout := Inputs(host).selection.layout):
        return False
    return layout.label == ALL_POOL if layout.entries is None else any(entry.pool for entry in layout.entries)


def _from_the_pool(host: Host, word: str, timeout: float, limit: float) -> dict[str, str]:
    from migd.pool import wire

    if not wire.parse_request(wire.encode_request(word, 0, 0)):
        word = sizes.plain(word)  # as with a pasted space, which root does not take
    if not wire.parse_request(wire.encode_request(word, 0, 0)):
        raise BadInput(f"the pool does not take {quote(word)}; give a size such as 10gb, a profile, or gpu")
    if host.simulated:
        from migd.pool.simulated import request_slice
    else:
        from migd.pool.client import request_slice
    grant = request_slice(host, word, timeout, limit)
    if grant["note"]:
        log.warning(grant["note"])
    if os.isatty(2) and "id" in grant:  # in the middle of an upgrade, the service may be one that does not say
        what = "all" if grant["leases"] else grant["profile"]
        end = f"a time limit of {spell_seconds(grant['limit'])}" if grant["limit"] else "no time limit"
        log.info(f"job {grant['id']} has {what} of {name_gpus(grant['gpus'])}, with {end}")
    return {"CUDA_VISIBLE_DEVICES": grant["uuid"], **({"MIGD_DEVICE": grant["device"]} if grant["device"] else {})}


def _settings(host: Host) -> "Settings":
    from migd.site.inputs import Inputs

    return Inputs(host).command_settings


def _is_coming(host: Host, name: str, has_other_meaning: bool) -> bool:
    """Whether a name that has no slice now is to get one: again, from a change that waits, or from the selection."""
    known = [*stored_names.named_slices(host, stored_names.CurrentNames)]
    known += [] if is_same_driver(host) else stored_names.named_slices(host, stored_names.LastGoodNames)
    if name in known or any(name in need.names for need in needs.living(host)):
        return True
    if has_other_meaning:
        return False  # reading the site's files would double the time of every `migd run 10gb`
    from migd.site.inputs import Inputs

    layout = Inputs(host).selection.layout
    given = [named for entry in (layout and layout.entries) or () for named in entry.slice_names]
    indexes = range(max(len(sysfs.gpus(host)), len(store.load(host, Cards).uuids), 1))
    return any(named.on_gpu(index).name == name for named in given for index in indexes)


def _become(program: list[str], variables: dict[str, str]) -> int:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, and the command would inherit that
    try:
        os.execvpe(program[0], program, {**_callers_environment(), **variables})
    except OSError as error:
        log.error(f"cannot run {quote(program[0])}: {error.strerror}")
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE


def _callers_environment() -> dict[str, str]:
    """In the C locale, Python sets LC_CTYPE for itself. The kernel still has what the caller gave."""
    environment = {name: value for name, value in os.environ.items() if name not in ("LC_CTYPE", "MIGD_DEVICE")}
    for line in files.kernel_text(Path("/proc/self/environ")).split("\0"):
        name, _, value = line.partition("=")
        if name == "LC_CTYPE":
            environment[name] = value
    return environment
