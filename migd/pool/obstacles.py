"""What starts have run into: room that could not be used, and GPUs that have failed."""

import time
from collections import Counter
from collections.abc import Iterable

from migd.core.pool import PoolGpu
from migd.pool.jobs import InTheWay
from migd.pool.queue import Obstacle
from migd.state import pool, store
from migd.state.node import present_driver_load
from migd.state.pool import FaultyGpu, FaultyGpus
from migd.system import log
from migd.system.host import Host

OBSTACLE_TIME = 10.0  # before room that could not be used is tried again
# A GPU that has failed is left alone for twice as long after each failure, since a try can take as long as a hang.
FIRST_REST, LONGEST_REST = 5.0, 600.0


class Obstacles:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._met: list[Obstacle] = []
        self._failures: Counter[str] = Counter()  # in a row, by GPU
        self._load = present_driver_load(host)

    def standing(self, now: float) -> list[Obstacle]:
        if self._load != (load := present_driver_load(self._host)):
            self._met, self._failures, self._load = [], Counter(), load
        self._met = [obstacle for obstacle in self._met if obstacle.until > now]
        return self._met

    def add(self, error: InTheWay, now: float) -> None:
        log.warning(str(error))
        gpu, rest = error.gpu, OBSTACLE_TIME
        if error.is_fault:
            rest = min(FIRST_REST * 2 ** min(self._failures[gpu.uuid], 10), LONGEST_REST)
            self._failures[gpu.uuid] += 1
            self._record_fault(gpu, str(error))
        others = [old for old in self._met if (old.gpu, old.mask) != (gpu.uuid, error.mask)]
        self._met = [*others, Obstacle(gpu.uuid, error.mask, str(error), now, now + rest, error.exit_code)]

    def note_success(self, uuids: Iterable[str], mask: int) -> None:
        for uuid in uuids:
            self._met = [old for old in self._met if old.gpu != uuid or not old.mask & mask]
            del self._failures[uuid]
            self._record_fault(None, "", uuid)

    def _record_fault(self, gpu: PoolGpu | None, text: str, mended: str = "") -> None:
        old = {fault.uuid: fault for fault in pool.faulty_gpus(self._host)}
        new = {uuid: fault for uuid, fault in old.items() if uuid != mended}
        if gpu:
            new[gpu.uuid] = FaultyGpu(
                gpu.uuid, gpu.index, text, old[gpu.uuid].since if gpu.uuid in old else time.time()
            )
        if new != old:
            store.save(self._host, FaultyGpus([*new.values()], self._load) if new else FaultyGpus())
