"""Keeping the CDI specs fresh, which list the devices that containers can ask for."""

import os

from migd.consumers.protocol import Consumer, News
from migd.core.errors import MigdError
from migd.core.settings import Settings
from migd.edges import cdi, files, leases, locks, log, namebook, store
from migd.edges.host import Host
from migd.edges.machine import Machine
from migd.edges.systemd import UNIT_FOLDERS

UNIT = "nvidia-cdi-refresh.service"
GENERATE = ("cdi", "generate", "--output=/var/run/cdi/nvidia.yaml")
WATCH = "migd-cdi"  # a transient path unit, and the service that it starts
TRIES = 5  # to find NVIDIA's spec unchanged after copying from it


class Cdi(Consumer):
    name = "cdi"

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def publish(self, news: News) -> None:
        try:
            self._watch_nvidias_spec()
        except MigdError as error:
            log.warning(f"the CDI devices of named slices will not follow NVIDIA's spec: {error}")
        # A refresh opens every GPU. After a run that only waited, it would be the next thing in the way.
        if not news.touched and (news.waited or not news.first):
            return
        try:
            self._refresh()
        except MigdError as error:  # it can fail with MIG on and no instances, which is no fault of the layout
            log.warning(f"the CDI spec is not refreshed: {error}")

    def _watch_nvidias_spec(self) -> None:
        """The named devices repeat a part of that spec, which at boot or after an upgrade is written after migd."""
        host, systemd = self._machine.host, self._machine.systemd
        program = host.find_program("migd") if systemd and namebook.uuids(host) else None
        if not systemd or not program or systemd.units([f"{WATCH}.path"])[0].running:
            return
        command = ["systemd-run", "--collect", f"--unit={WATCH}", "--description=Refresh the CDI devices of MIG slices"]
        # Whole folders: with two files of one folder to watch, systemd 252 misses it when one is replaced.
        command += [f"--path-property=PathChanged={folder}" for folder in cdi.FOLDERS]
        command += ["--property=StartLimitIntervalSec=0", str(program), "refresh-cdi"]
        host.ask(command, self._machine.settings.unit_timeout)

    def _refresh(self) -> None:
        """Queued and never awaited: the unit is ordered after migd, and in some releases after the whole boot."""
        host, systemd, timeout = self._machine.host, self._machine.systemd, self._machine.settings.hook_timeout
        toolkit = host.find_program("nvidia-ctk")
        if not toolkit and not any(os.path.lexists(host.path(f"{folder}/{UNIT}")) for folder in UNIT_FOLDERS):
            return
        load = systemd.units([UNIT])[0].load if systemd else ""
        if load == "masked":
            log.debug(f"{UNIT} is masked, so the CDI spec is left alone")
        elif systemd and load == "loaded":
            systemd.restart(UNIT)
        elif systemd and toolkit:
            outside_the_sandbox = ["systemd-run", "--no-block", "--collect", "--description=Refresh the CDI spec"]
            host.ask([*outside_the_sandbox, str(toolkit), *GENERATE], timeout)
        elif toolkit:
            host.ask([str(toolkit), *GENERATE], timeout)


def refresh_names(host: Host, settings: Settings) -> None:
    """Write the devices of the named slices again, from what the last run saw. It makes no driver call."""
    with locks.run_lock(host, settings.lock_timeout):
        closed = store.load(host, leases.Closed).uuids  # a run died there, so its slices are not known
        gpus = [gpu for gpu in store.load(host, store.Seen).gpus if gpu["uuid"] not in closed and settings.cdi]
        # systemd drops a change that comes while the service of its path unit still runs.
        for _ in range(TRIES):
            before = [*map(files.stamp, cdi.other_specs(host))]
            cdi.publish(host, gpus)
            if before == [*map(files.stamp, cdi.other_specs(host))]:
                return
