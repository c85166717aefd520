"""What a run works with: the host, its settings, the driver and systemd."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from migd.core.model import Gpu
from migd.core.settings import Settings
from migd.gpu import cards
from migd.gpu.driver import Driver
from migd.state import store
from migd.state.node import Progress
from migd.system import locks, log, process
from migd.system.host import Host
from migd.system.systemd import Systemd

Listener = Callable[[str, bool], None]  # hears each step, and whether it is part of a run and not of a mere look


class Machine:
    def __init__(self, host: Host, settings: Settings, listener: Listener | None = None) -> None:
        self.host, self._listener = host, listener
        self.use(settings)
        self.driver = Driver(host, settings.driver_timeout)
        bus = host.system_bus()
        self.systemd = Systemd(bus) if bus else None
        self._locked = self._looking = False

    def __enter__(self) -> "Machine":
        return self

    def __exit__(self, *_: object) -> None:
        self.driver.release()
        if self.systemd:
            self.systemd.close()

    def use(self, settings: Settings) -> None:
        self.settings, self.host.driver_root = settings, settings.driver_root

    def report(self, step: str, quietly: bool = False) -> None:
        """Tell the log, `migd status` and systemd what happens now."""
        if quietly:
            log.debug(step)
        else:
            log.info(step)
            self._looking = False
        if self._locked:
            store.save(self.host, Progress(process.own_identity(), step, self._looking))
        if self._listener:
            self._listener(step, self._locked)

    @contextmanager
    def locked(self, looking: bool = False) -> Iterator[None]:
        """The right to change GPUs and units. One who is `looking` may well find nothing to do, and shows as idle."""
        self.host.require_root("change GPUs")
        with locks.run_lock(self.host, self.settings.lock_timeout), store.under_the_lock():
            self._locked, self._looking = True, looking
            self.report("reading the GPUs", quietly=True)
            try:
                yield
            finally:
                self.driver.release()
                self._locked = False
                store.save(self.host, Progress())

    def observe(self) -> tuple[Gpu, ...]:
        """The GPUs now. Outside the lock, this waits for a change in progress and lets go at once."""
        return cards.recognise(self.host, self._read_the_driver(), self.settings.ignore_gpus)

    def _read_the_driver(self) -> tuple[Gpu, ...]:
        if self._locked:
            return self.driver.observe()
        with locks.gpus_lock(self.host, self.settings.lock_timeout, changing=False):
            try:
                return self.driver.observe()
            finally:
                self.driver.release()
