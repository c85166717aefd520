"""The simulator has the habits of NVIDIA's library, so that migd's other tests mean something."""

import signal
from contextlib import contextmanager

import pynvml
import pytest

from migd.core.errors import DriverError
from migd.gpu import nvml
from migd.sim.node import cap_minor

NO_ATTACH = 2


@pytest.fixture
def session(monkeypatch):
    """The real pynvml above a node's simulated library, in this process."""

    def start(bench):
        monkeypatch.setattr(pynvml, "nvmlLib", None)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        return nvml.Nvml(bench.host.nvml_library(), lambda name: None)

    interrupt = signal.getsignal(signal.SIGINT)
    yield start
    signal.signal(signal.SIGINT, interrupt)


@contextmanager
def refused(code):
    with pytest.raises(DriverError) as caught:
        yield
    assert caught.value.code == code


def first_gpu(library):
    return library.call("DeviceGetHandleByIndex", 0)


def smallest_instances(library):
    profile = library.call("DeviceGetGpuInstanceProfileInfo", first_gpu(library), 0)
    return library.array("DeviceGetGpuInstances", first_gpu(library), profile.id, nvml.InstanceHandle)


def ask_for_a_compute_profile(library, instance):
    return library.call("GpuInstanceGetComputeInstanceProfileInfo", instance, 0, 0, version=1)


def test_a_compute_profiles_id_counts_only_for_the_instance_that_was_asked(node, session):
    bench = node()
    bench.seed({0: ("1g.5gb", []), 1: ("1g.5gb", [])})
    library = session(bench)
    asked, other = smallest_instances(library)
    profile = ask_for_a_compute_profile(library, asked)
    library.change("GpuInstanceCreateComputeInstance", asked, profile.id)
    with refused("NOT_SUPPORTED"):
        library.change("GpuInstanceCreateComputeInstance", other, profile.id)
    with refused("NOT_SUPPORTED"):
        library.array("GpuInstanceGetComputeInstances", other, profile.id, nvml.ComputeHandle)


def test_a_profiles_id_counts_only_for_the_gpu_that_was_asked(node, session):
    bench = node("2xa100-40gb")
    bench.seed({})
    library = session(bench)
    profile = library.call("DeviceGetGpuInstanceProfileInfo", first_gpu(library), 0)
    with refused("NOT_SUPPORTED"):
        second = library.call("DeviceGetHandleByIndex", 1)
        library.array("DeviceGetGpuInstances", second, profile.id, nvml.InstanceHandle)


def test_a_session_that_begins_with_no_attach_has_no_gpus(node, session, monkeypatch):
    monkeypatch.setattr(nvml, "_NO_GPUS", NO_ATTACH)
    bench = node()
    library = session(bench)
    assert library.call("DeviceGetCount") == 0
    with refused("NOT_FOUND"):
        library.device(bench.card()["address"])


def test_root_cannot_enter_an_instance_whose_file_is_gone_and_may_not_be_made(node, session):
    bench = node()
    bench.seed({0: "1g.5gb"})
    library = session(bench)
    (instance,) = smallest_instances(library)
    bench.host.path(f"/dev/nvidia-caps/nvidia-cap{cap_minor(bench.card(), 1)}").unlink()
    ask_for_a_compute_profile(library, instance)
    bench.write("/proc/driver/nvidia/capabilities/gpu0/mig/gi1/access", "DeviceFileModify: 0\n")
    with refused("NO_PERMISSION"):
        ask_for_a_compute_profile(library, instance)


def test_a_gpu_that_may_not_be_opened_is_not_found(node, session):
    bench = node(barred=["/dev/nvidia0"])
    with refused("NOT_FOUND"):
        session(bench).device(bench.card()["address"])


def test_a_change_of_mode_on_ampere_spoils_the_session_and_its_sigint(node, session):
    library = session(node())
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    library.change("DeviceSetMigMode", first_gpu(library), 1)
    assert signal.getsignal(signal.SIGINT) == signal.SIG_DFL
    assert library.call("DeviceGetMigMode", first_gpu(library)) == [1, 1]
    with refused("RESET_REQUIRED"):
        smallest_instances(library)


def test_a_card_that_is_pulled_during_a_session_is_lost(node, session):
    bench = node()
    library = session(bench)
    device = first_gpu(library)
    bench.unplug(0)
    with refused("GPU_IS_LOST"):
        library.call("DeviceGetMigMode", device)
