"""Calls to NVIDIA's library, with its errors as migd's. It is the one importer of pynvml, and runs in the worker."""

import os
import time
from collections.abc import Callable, Collection
from ctypes import byref, c_uint
from typing import Any

import pynvml

from migd.core.errors import DriverError, VersionMismatch
from migd.core.model import DriverCall

# Refusals often clear within tenths of a second. UNKNOWN gets one more try only.
BACKOFF = (0.05, 0.1, 0.2, 0.4, 0.8, 1.5)
PASSING = ("IN_USE", "INSUFFICIENT_SIZE", "TIMEOUT", "NOT_READY")
NO_SUCH_PROFILE = ("NOT_SUPPORTED", "INVALID_ARGUMENT")
UNAVAILABLE = ("NOT_SUPPORTED", "FUNCTION_NOT_FOUND")
NO_SUCH_NUMBER = ("NOT_FOUND", "INVALID_ARGUMENT")  # of an index or an id; drivers differ

# NO_GPUS lets the library start on a node that has none. NO_ATTACH would leave the session without any.
_NO_GPUS = 1
_ARRAY_LENGTH = 64  # not a profile's count, which some drivers understate

_CODES: dict[int, str] = {value: name[11:] for name, value in vars(pynvml).items() if name.startswith("NVML_ERROR_")}
_CODES |= {0: "SUCCESS", 27: "NOT_READY"}
_MEANINGS = {
    "DRIVER_NOT_LOADED": "the NVIDIA driver is not loaded",
    "LIBRARY_NOT_FOUND": "the NVIDIA driver's library, libnvidia-ml.so.1, is not installed",
    "NO_PERMISSION": "the driver refused permission; root is needed",
    "OPERATING_SYSTEM": "the operating system blocks access to the GPU",
    "GPU_IS_LOST": "the GPU has fallen off the bus",
    "IN_USE": "in use by another client",
    "INSUFFICIENT_RESOURCES": "the driver has no room for it",
    "RESET_REQUIRED": "the GPU needs a reset or a reboot",
}
_ROOT_REFUSED = (
    "the driver refused permission, although this process runs as root; the likely causes are a container that "
    "was not given the driver's MIG capabilities, or a missing CAP_SYS_ADMIN"
)

InstanceHandle, InstancePlacement = pynvml.c_nvmlGpuInstance_t, pynvml.c_nvmlGpuInstancePlacement_t
ComputeHandle, ComputePlacement = pynvml.c_nvmlComputeInstance_t, pynvml.c_nvmlComputeInstancePlacement_t


class Nvml:
    """The library, started. `announce` hears the name of each call before it is made, and `record` its answer."""

    def __init__(
        self, library: object | None, announce: Callable[[str], None], record: list[DriverCall] | None = None
    ) -> None:
        self._announce, self._record = announce, record
        self.waits_if_in_use = True
        if library is not None:
            pynvml.nvmlLib = library
        self.call("InitWithFlags", _NO_GPUS)

    def call(self, name: str, *args: Any, skip: Collection[str] = (), **options: Any) -> Any:
        """A call that changes nothing, and so can be repeated. Gives None for the errors in `skip`."""
        for attempt, delay in enumerate((*BACKOFF, None)):
            code, result = self._once(name, *args, **options)
            if code == "SUCCESS" or code in skip:
                return result
            if delay is None or not (code in PASSING or (code == "UNKNOWN" and attempt == 0)):
                break
            time.sleep(delay)
        raise _error(name, code)

    def change(self, name: str, *args: Any, skip: Collection[str] = ()) -> Any:
        """As `call`. Only IN_USE says that nothing was done, so after any other error the GPU must be read again."""
        for delay in (*(BACKOFF if self.waits_if_in_use else ()), None):
            code, result = self._once(name, *args)
            if code == "SUCCESS" or code in skip:
                return result
            if delay is None or code != "IN_USE":
                break
            time.sleep(delay)
        raise _error(name, code)

    def array(self, name: str, owner: Any, profile_id: int, kind: Any, skip: Collection[str] = ()) -> list[Any]:
        """A call that lists instances or placements. Gives none for the errors in `skip`."""
        array, count = (kind * _ARRAY_LENGTH)(), c_uint(_ARRAY_LENGTH)
        if self.call(name, owner, profile_id, array, byref(count), skip=skip) is None:
            return []
        return list(array[: count.value])

    def device(self, address: str) -> Any:
        """A handle may die with a change of mode or a reset, so none is kept from one order to the next."""
        return self.call("DeviceGetHandleByPciBusId", address)

    def _once(self, name: str, *args: Any, **options: Any) -> tuple[str, Any]:
        self._announce(name)
        began = time.monotonic()
        code, result = _invoke(name, *args, **options)
        if self._record is not None:
            self._record.append(DriverCall(name, code, time.monotonic() - began))
        return code, result


def status_name(value: int) -> str:
    return _CODES.get(value) or f"error {value}"


def text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _invoke(name: str, *args: Any, **options: Any) -> tuple[str, Any]:
    """NVML's name for the answer, and the result if there is one."""
    if not (function := getattr(pynvml, f"nvml{name}", None)):
        return "FUNCTION_NOT_FOUND", None
    try:
        result = function(*args, **options)
    except pynvml.NVMLError as error:
        return status_name(error.value), None
    return "SUCCESS", True if result is None else result  # None is for a call that was skipped


def _error(name: str, code: str) -> DriverError | VersionMismatch:
    if code == "LIB_RM_VERSION_MISMATCH":
        return VersionMismatch("the loaded NVIDIA driver and its library differ in version; a reboot is needed")
    is_root_refused = code == "NO_PERMISSION" and os.geteuid() == 0
    meaning = _ROOT_REFUSED if is_root_refused else _MEANINGS.get(code, "the driver failed")
    return DriverError(f"{meaning} ({code} from nvml{name})", code)
