"""The driver's session in the process that asks, which spares each command a fork."""

import os
import signal

import pynvml

from migd.gpu.nvml import Nvml
from migd.gpu.session import Session
from migd.gpu.worker import Worker
from migd.system import process


def worker_for(host, timeout, record=None):
    """A call that hangs, crashes or takes its time needs the real one."""
    faults = host.node.read()["faults"] if host.simulated else None
    if faults is None or any(fault["times"] and fault["do"] in ("hang", "crash", "slow") for fault in faults):
        return Worker(host, timeout, record)
    return DirectWorker(host, record)


class DirectWorker:
    def __init__(self, host, record):
        self._host, self._record, self._session = host, record, None

    def call(self, method, *args, meanwhile=None):
        interrupt = signal.getsignal(signal.SIGINT)  # which the library may change
        try:
            self._session = self._session or Session(Nvml(self._host.nvml_library(), lambda name: None, self._record))
            return getattr(self._session, method)(*args)
        finally:
            if signal.getsignal(signal.SIGINT) is not interrupt:
                signal.signal(signal.SIGINT, interrupt)

    def end(self):
        """Does what the end of a process would."""
        pynvml.nvmlLib = None
        pynvml._nvmlGetFunctionPointer_cache.clear()
        own = process.identity(os.getpid())
        if own in self._host.node.read()["clients"]:
            with self._host.node.edit() as state:
                state["clients"] = [client for client in state["clients"] if client != own]
