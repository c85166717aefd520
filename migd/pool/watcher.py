"""How the pool stands, for a loop that asks twice a second. A file is read again only once it has changed."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from migd.core.settings import Settings
from migd.pool.queue import Obstacle, PoolSnapshot
from migd.site.inputs import Inputs, conf_paths
from migd.slices import availability
from migd.state import pool
from migd.state.node import DaemonInfo, LastGood, Seen, present_driver_load
from migd.state.pool import Job, Terms
from migd.state.settings import LastGoodSettings
from migd.system import files
from migd.system.host import Host

T = TypeVar("T")


class Watcher:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._known: dict[str, tuple[object, Any]] = {}
        self._settings: Settings | None = None
        self._jobs: list[Job] = []
        self.has_lost_jobs = False  # both records are damaged, and `jobs` gives what they last said

    def snapshot(self, obstacles: Sequence[Obstacle], terms: Terms, with_whole_gpus: bool) -> PoolSnapshot:
        host, load = self._host, present_driver_load(self._host)
        paths = [host.path(record.PATHS[0]) for record in (pool.PoolGpus, pool.Pools, LastGood)]
        pool_gpus = self._fresh("gpus", paths, load, partial(pool.open_gpus, host))
        seen = [host.path(Seen.PATHS[0])]
        whole = self._fresh("whole", seen, load, partial(availability.whole_gpus, host)) if with_whole_gpus else []
        running = [job for job in self.jobs() if job.counts_in(load)]
        strays = {pool_gpu.uuid: pool.strays(host, pool_gpu, running) for pool_gpu in pool_gpus}
        closed = pool.closed_gpus(host)
        escaped = {job.name for job in running if job.has_left_its_scope(host)}
        return PoolSnapshot(pool_gpus, running, self.settings(), closed, obstacles, whole, strays, terms, escaped)

    def jobs(self) -> list[Job]:
        paths = [self._host.path(record.PATHS[0]) for record in (pool.Jobs, pool.SpareJobs)]
        stored: list[Job] = self._fresh("jobs", paths, None, partial(pool.stored_jobs, self._host))
        self.has_lost_jobs = bool(self._jobs) and not stored and pool.are_jobs_damaged(self._host)
        if not self.has_lost_jobs:
            self._jobs = stored
        return self._jobs

    def is_over(self, job: Job) -> bool:
        return not job.counts_in(present_driver_load(self._host)) or not job.pids(self._host)

    def settings(self) -> Settings:
        """The daemon's. They are stored, so that a limit outlasts a mistake even where no daemon has seen it."""
        host = self._host
        confs = conf_paths(host)
        if not self._settings or not any(map(files.has_writer, confs)):
            paths = [*confs, *map(host.path, (*DaemonInfo.PATHS, *LastGoodSettings.PATHS))]
            self._settings = self._fresh("settings", paths, None, lambda: Inputs(host).store_settings().daemon_settings)
        return self._settings

    def _fresh(self, key: str, paths: Sequence[Path], more: object, read: Callable[[], T]) -> T:
        stamps = ([*map(files.stamp, paths)], more)
        if key not in self._known or self._known[key][0] != stamps:
            self._known[key] = stamps, read()
        value: T = self._known[key][1]
        return value
