"""How the pool stands, for a loop that asks twice a second. A file is read again only once it has changed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from migd.core.settings import Settings
from migd.pool import jobs
from migd.pool.queue import Obstacle, PoolSnapshot
from migd.site.inputs import Inputs, conf_paths
from migd.state import pool, store
from migd.state.node import DaemonInfo, present_driver_load
from migd.state.pool import Job
from migd.system import files
from migd.system.host import Host

T = TypeVar("T")


class Watcher:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._known: dict[str, tuple[object, Any]] = {}
        self._settings: Settings | None = None

    def snapshot(self, obstacles: Sequence[Obstacle]) -> PoolSnapshot:
        host, load = self._host, present_driver_load(self._host)
        paths = [host.path(record.PATHS[0]) for record in (pool.PoolGpus, pool.Pools)]
        pool_gpus = self._fresh(
            "gpus",
            paths,
            load,
            lambda: [pool_gpu for pool_gpu in pool.pool_gpus(host) if pool_gpu.uuid in pool.open_uuids(host)],
        )
        running = [job for job in self.jobs() if job.driver == load]
        return PoolSnapshot(pool_gpus, running, self.settings(), pool.closed_gpus(host), obstacles)

    def jobs(self) -> list[Job]:
        """Also those of an earlier load of the driver, whose device files are still to be removed."""
        path = self._host.path(pool.Jobs.PATHS[0])
        return self._fresh("jobs", [path], None, lambda: store.load(self._host, pool.Jobs).jobs)

    def is_over(self, job: Job) -> bool:
        return job.driver != present_driver_load(self._host) or jobs.has_ended(self._host, job)

    def settings(self) -> Settings:
        """The daemon's. A conf that is being saved, emptied or mistaken leaves the limits as they were."""
        host = self._host
        confs = conf_paths(host)
        if self._settings and any(map(files.has_writer, confs)):
            return self._settings
        new = self._fresh(
            "settings", [*confs, host.path(DaemonInfo.PATHS[0])], None, lambda: Inputs(host).daemon_settings
        )
        if not self._settings or not (new.problems or (new.blank and not self._settings.blank)):
            self._settings = new
        return self._settings

    def _fresh(self, key: str, paths: Sequence[Path], more: object, read: Callable[[], T]) -> T:
        stamps = ([*map(files.stamp, paths)], more)
        if key not in self._known or self._known[key][0] != stamps:
            self._known[key] = stamps, read()
        value: T = self._known[key][1]
        return value
