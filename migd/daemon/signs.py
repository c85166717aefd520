"""Signs of change that cost no driver call. They prove nothing, and only tell the daemon when to ask."""

import os
import time
from collections.abc import Iterator

from migd.core.pool import CAPABILITIES
from migd.core.seen import SeenGpu
from migd.core.settings import Settings
from migd.gpu import cards
from migd.slices import availability
from migd.state import pool, store
from migd.state.node import Applied, Counters, StoredLayout, is_same_driver, run_in_progress
from migd.status.assess import is_in_the_way_still
from migd.system import systemd
from migd.system.host import Host

POLL = 10.0

Instances = frozenset[tuple[int | None, int | None]]  # the ids of GPU instances, alone and with each compute instance


class Signs:
    def __init__(self, host: Host) -> None:
        self._host, self._next = host, time.monotonic() + POLL
        self._rival, self._faults = systemd.mig_manager_enabled(host), self._faults_now()
        self._unexpected: dict[str, object] = {}

    def are_due(self) -> bool:
        if time.monotonic() < self._next:
            return False
        self._next = time.monotonic() + POLL
        return True

    def rival_changed(self) -> bool:
        before, self._rival = self._rival, systemd.mig_manager_enabled(self._host)
        return self._rival != before

    def faults_changed(self) -> bool:
        """Those that come and go with no run of migd."""
        before, self._faults = self._faults, self._faults_now()
        return self._faults != before

    def _faults_now(self) -> object:
        return cards.absent(self._host, None), is_in_the_way_still(self._host, store.load(self._host, StoredLayout))

    def instances_changed(self, settings: Settings) -> bool:
        """True once for each way in which the kernel's list differs from the slices that migd last saw."""
        host = self._host
        if (
            settings.mode_only
            or not host.path(CAPABILITIES).is_dir()
            or run_in_progress(host)
            or not is_same_driver(host)
        ):
            return False
        selected = store.load(host, Applied).targets or {}
        watched = [gpu for gpu in availability.stored_gpus(host) if gpu.uuid in selected and not gpu.ignored]
        before, last_change = self._unexpected, store.load(host, Counters).last_apply
        self._unexpected = {
            gpu.uuid: (odd, last_change) for gpu in watched if not gpu.fault and (odd := self._difference(gpu))
        }
        return not self._unexpected.items() <= before.items()

    def _difference(self, gpu: SeenGpu) -> tuple[Instances, Instances] | None:
        """The instances that have gone, and those that have come."""
        known = frozenset((it.gpu_instance, compute) for it in gpu.slices for compute in (None, it.compute_instance))
        jobs = self._jobs_on(gpu)
        listed: Instances = frozenset(self._listed(gpu))
        gone, come = known - listed, listed - known
        # A job is on record from before its slice is made until that is gone.
        if gpu.pool and len({instance for instance, _ in come}) <= max(jobs, self._jobs_on(gpu)):
            come = frozenset()
        return (gone, come) if gone or come else None

    def _jobs_on(self, gpu: SeenGpu) -> int:
        return sum(job.gpu == gpu.uuid for job in pool.jobs(self._host)) if gpu.pool else 0

    def _listed(self, gpu: SeenGpu) -> Iterator[tuple[int, int | None]]:
        folder = f"{self._host.path(CAPABILITIES)}/gpu{gpu.minor}/mig"
        for instance in _numbered(folder, "gi"):
            yield instance, None
            yield from ((instance, compute) for compute in _numbered(f"{folder}/gi{instance}", "ci"))


def _numbered(folder: str, prefix: str) -> list[int]:
    try:
        numbers = [name.removeprefix(prefix) for name in os.listdir(folder)]
    except OSError:
        return []
    return [int(number) for number in numbers if number.isdecimal()]
