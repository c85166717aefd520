"""Refreshing the CDI spec, which lists the devices that containers can ask for."""

import os

from migd.consumers.protocol import Consumer, News
from migd.core.errors import MigdError
from migd.edges import log
from migd.edges.machine import Machine
from migd.edges.systemd import UNIT_FOLDERS

UNIT = "nvidia-cdi-refresh.service"
GENERATE = ("cdi", "generate", "--output=/var/run/cdi/nvidia.yaml")


class Cdi(Consumer):
    name = "cdi"

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def publish(self, news: News) -> None:
        # A refresh opens every GPU. After a run that only waited, it would be the next thing in the way.
        if not news.touched and (news.waited or not news.first):
            return
        try:
            self._refresh()
        except MigdError as error:  # it can fail with MIG on and no instances, which is no fault of the layout
            log.warning(f"the CDI spec is not refreshed: {error}")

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
