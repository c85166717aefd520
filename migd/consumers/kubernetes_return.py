"""The end of a pause: resume the operands, restart a plain device plugin, and wait until the devices are offered.

All that it needs is in the stored Pause, so any run can finish what another began, or left when it crashed.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from migd.consumers import kubernetes_devices, kubernetes_node
from migd.core.errors import DevicesLate, MigdError, NotReady
from migd.edges import process, store
from migd.edges.kubestore import Pause
from migd.edges.machine import Machine

if TYPE_CHECKING:
    from migd.edges.kubeapi import Api

POLL = 0.25
OUTAGE_POLL = 1.0


class Return:
    def __init__(self, machine: Machine, api: Callable[[], "Api"]) -> None:
        """`api` is called only if something is owed."""
        self._machine, self._host, self._api = machine, machine.host, api

    def is_owed(self) -> bool:
        return self._owed() is not None

    def is_another_runs(self) -> bool:
        return _is_another_runs(store.load(self._host, Pause))

    def patience_left(self) -> float:
        """One deadline for each change, however many runs wait for its devices."""
        timeout, resumed = self._machine.settings.unit_timeout, store.load(self._host, Pause).resumed
        return max(0.0, min(timeout, resumed + timeout - time.time())) if resumed else timeout

    def resume(self) -> None:
        """Safe to repeat. Each debt is struck off as it is paid, so that no later pause or pod is taken for ours."""
        if (record := self._owed()) and record.labels:
            kubernetes_node.resume(self._api(), record.labels)
            self._amend(record, replace(record, labels=[]))
        if (record := self._owed()) and record.restart_plugin:
            for pod in self._api().pods():
                if pod.is_plain_plugin and not pod.finished:
                    self._machine.report(f"restarting the device plugin, pod {pod}")
                    self._api().delete(pod)
            self._amend(record, replace(record, restart_plugin=False))
        if (record := self._owed()) and not record.resumed:
            self._amend(record, replace(record, resumed=time.time()))

    def await_devices(self, seconds: float, outlast_outage: bool = True) -> None:
        """Until the pause is over in full. The daemon and a command may both be here, and either may end it."""
        deadline = time.monotonic() + seconds
        while self.is_owed():
            kind: type[NotReady] = DevicesLate
            try:
                why, pause = self._end_if_ready(), POLL
            except MigdError as error:
                why, pause, kind = str(error), OUTAGE_POLL, NotReady
                deadline = deadline if outlast_outage else 0.0
            if not why:
                return
            if time.monotonic() >= deadline:
                raise kind(f"the node stays cordoned until it offers its devices: {why}")
            process.pause(pause)

    def _end_if_ready(self) -> str:
        """Gives the reason if it is not."""
        self.resume()
        if not (record := self._owed()):
            return ""
        why = kubernetes_devices.gap(self._host, self._api(), record)
        # A plugin may be gone for good. An administrator ends that wait by uncordoning the node by hand.
        if why and (self.patience_left() or self._api().node().cordoned):
            return why
        self._amend(record, Pause())
        return ""

    def _owed(self) -> Pause | None:
        record = store.load(self._host, Pause)
        return None if record == Pause() or _is_another_runs(record) else record

    def _amend(self, old: Pause, new: Pause) -> None:
        """This runs outside the lock, so the next run may have begun a pause of its own, which must stay on record."""
        if store.load(self._host, Pause) == old:
            store.save(self._host, new)


def _is_another_runs(record: Pause) -> bool:
    return record.process != process.own_identity() and process.alive(record.process)
