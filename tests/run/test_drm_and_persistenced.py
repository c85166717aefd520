"""A node as NVIDIA's packages leave it: migd tries, and explains a refusal if one comes."""

import os
import shutil
import subprocess
import sys

import pytest

from migd.system import process
from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, THIRDS, entry
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

PERSISTENCED, CDI = "nvidia-persistenced.service", "nvidia-cdi-refresh.service"
CONTAINER = "/system.slice/docker-0123.scope"


def findings(bench, check):
    result = bench.migd("doctor", "--json")
    return result.code, [each["text"] for each in result.json["findings"] if each["check"] == check and each["remedy"]]


@pytest.mark.parametrize(
    ("traits", "code"), [({"driver": 595}, 0), ({"driver": 580}, 3), ({"passthrough": True}, 4)], ids=str
)
def test_nvidia_drm_is_named_only_once_the_driver_has_refused(node, traits, code):
    bench = node(**traits)
    bench.write("/sys/module/nvidia_drm/parameters/modeset", "Y")
    assert "nvidia_drm" not in str(bench.migd("plan", "-c", "all-1g", "--json").json["blockers"])
    result = bench.migd("switch", "all-1g")
    assert (result.code, "MIGD_UNLOAD_DRM=yes" in result.err) == (code, code == 3)
    assert bench.card()["pending"] == (code != 3)


@pytest.mark.parametrize("in_the_way", [False, True])
def test_persistenced_is_stopped_only_after_a_reset_has_failed_as_in_use(node, in_the_way):
    bench = node()
    daemon = bench.holder("/dev/nvidia0", command="nvidia-persistenced")
    bench.set(**{"clients" if in_the_way else "persistenced": [process.identity(daemon.pid)]})
    bench.unit(PERSISTENCED, daemon)
    bench.ok("switch", "all-1g")
    assert bench.unit_log() == ([f"stop {PERSISTENCED}", f"start {PERSISTENCED}"] if in_the_way else [])


def test_persistenced_is_not_stopped_if_a_job_would_go_with_it(node):
    bench = node("a100-40gb,h100-80gb")
    bench.unit(PERSISTENCED, bench.monitor(command="nvidia-persistenced"))
    bench.unit("training.service", bench.job(1), Requires=PERSISTENCED)
    result = bench.apply(entry([0], SEVEN))
    assert (result.code, bench.ended_by_units(), "nvidia-persiste" in result.err) == (3, [], True)


def test_in_use_names_whoever_has_that_gpu_open(node):
    bench = node("2xa100-40gb")
    bench.seed(BALANCED_AT)
    display, elsewhere = bench.monitor(0, command="Xorg"), bench.monitor(1)
    bench.fault("IN_USE", on="destroy-gi", times=1000)
    result = bench.apply(entry([0], SEVEN), flags=["--json"])
    assert (result.code, [each["pid"] for each in result.json["holders"]]) == (3, [display.pid])
    assert ("Xorg" in result.err, f"PID {elsewhere.pid}" in result.err, bench.layout()[0]) == (True, False, BALANCED)


@pytest.mark.parametrize("command", ["plan -c mine", "switch mine", "doctor"])
@pytest.mark.parametrize("devices", ["all", ["0000:0a:00.0"]], ids=["all", "by-address"])
def test_a_card_that_another_driver_has_is_not_called_absent(node, command, devices):
    bench = node("2xa100-40gb")
    bench.sim.alter(1, bound_to="vfio-pci")
    bench.labels(mine=[entry(devices, SEVEN)])
    assert "vfio-pci" in bench.migd(*command.split()).said


def test_root_that_is_refused_is_not_advised_to_be_root(node, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(os, "fchown", lambda *_: None)
    bench = node(answers={"InitWithFlags": "NO_PERMISSION"})
    for said in (bench.migd("switch", "all-1g").said, bench.migd("doctor").said):
        assert ("container" in said, "run this as root" in said, "root is needed" in said) == (True, False, False)


def with_cdi(node, **settings):
    bench = node()
    bench.seed(BALANCED_AT)
    bench.program("nvidia-ctk", "touch generated")
    bench.program("systemd-run", "touch generated")
    bench.unit(CDI, state="inactive", **settings)
    return bench


def test_cdi_is_refreshed_after_a_change_and_not_after_a_wait(node):
    bench = with_cdi(node)
    job = bench.job(0, 4)
    assert (bench.migd("switch", "all-1g").code, bench.unit_log()) == (3, [])
    bench.end(job)
    assert (bench.migd("switch", "all-1g").code, bench.unit_log()) == (0, [f"start {CDI}"])
    assert (bench.migd("switch", "all-1g").code, bench.unit_log()) == (0, [])


@pytest.mark.parametrize(("load", "generated"), [("masked", False), ("not-found", True)])
def test_a_masked_cdi_unit_is_not_worked_around(node, load, generated):
    bench = with_cdi(node, load=load)
    bench.ok("switch", "all-1g")
    assert (bench.unit_log(), bench.has("/generated")) == ([], generated)


@pytest.mark.parametrize("name", ["nvidia-dcgm", "dcgm", "cuda-dcgm"])
def test_dcgm_is_stopped_under_each_of_its_names(node, name):
    bench = node()
    bench.unit(f"{name}.service", bench.monitor())
    assert bench.ok("switch", "all-1g", "--json").json["stopped_units"] == [f"{name}.service"]


@pytest.mark.parametrize("watches", [True, False])
def test_a_listed_unit_that_wraps_docker_run_is_stopped_if_its_container_only_watches(node, watches):
    bench = node()
    inside = bench.monitor() if watches else bench.job()
    bench.unit("dcgm-exporter.service", bench.holder(), inside, ExecStart="/usr/bin/docker run --rm exporter")
    bench.write(f"/proc/{inside.pid}/cgroup", f"0::{CONTAINER}\n")
    result = bench.migd("switch", "all-1g")
    assert (result.code, inside.pid in bench.ended_by_units()) == ((0, True) if watches else (3, False))


@pytest.mark.parametrize("setting", ["MIGD_MODE_ONLY=yes", "MIG_PARTED_MODE_CHANGE_ONLY=true"])
def test_with_mode_only_another_programs_instances_are_neither_destroyed_nor_drift(node, setting):
    bench = node()
    bench.select("all-1g", setting, "MIGD_DRIFT_INTERVAL=0.1", "MIGD_DRIFT_ACTION=repair")
    bench.daemon().ready()
    assert bench.layout() == [{}]
    bench.seed(dict.fromkeys((0, 2, 4), "2g.10gb"))
    assert bench.status()["state"] == "in-place"
    bench.tidy()
    bench.daemon().ready().says("in place")
    bench.ok("apply")
    bench.ok("switch", "all-balanced")
    assert bench.layout() == [THIRDS]


def test_doctor_finds_mig_on_with_no_instances(node):
    bench = node("2xa100-40gb")
    bench.seed(BALANCED_AT, 0)
    bench.seed({}, 1)
    assert findings(bench, "mode")[1] == ["GPU 1: MIG is on with no instances, so CUDA finds no device there"]


def test_doctor_fails_on_an_ordering_cycle_that_migds_unit_would_close(node):
    bench = node()
    bench.unit("migd.service", After=PERSISTENCED)
    bench.unit("docker.service", After="migd.service")
    bench.unit(PERSISTENCED)
    assert findings(bench, "unit") == (0, [])
    bench.unit(PERSISTENCED, After="docker.service")
    code, (text,) = findings(bench, "unit")
    assert (code, text.endswith(f"migd.service after {PERSISTENCED} after docker.service after migd.service")) == (1, 1)


def test_doctor_finds_a_spec_in_etc_cdi_once_it_is_stale(node):
    bench = node()
    bench.ok("switch", "all-balanced")
    devices = [name for each in bench.status()["gpus"][0]["slices"] for name in (each["uuid"], *each["files"])]
    bench.write("/etc/cdi/nvidia.yaml", f"kind: nvidia.com/gpu\ndevices: {devices}\n")
    assert findings(bench, "cdi")[1] == []
    bench.ok("switch", "all-1g")
    assert "nvidia.yaml is stale" in findings(bench, "cdi")[1][0]


@pytest.mark.parametrize("event", ["stop", "unload"])
def test_the_metrics_do_not_go_on_saying_in_place(node, event):
    bench = node()
    bench.select("all-1g", "MIGD_METRICS_FILE=/migd.prom")
    daemon = bench.daemon().ready()
    assert "migd_layout_in_place 1" in bench.lines("/migd.prom")
    daemon.stop() if event == "stop" else bench.sim.load_driver(False)
    eventually(lambda: "migd_layout_in_place 0" in bench.lines("/migd.prom"), 10)
    assert not any('state="in-place"' in line for line in bench.lines("/migd.prom"))


def test_the_bus_library_imports_without_the_decorator_that_python_3_15_removed():
    script = (
        "import typing; vars(typing).pop('no_type_check_decorator', None)\n"
        "from migd.system import bus; print(bus.import_library()[0].__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "Message\n"


def test_the_simulated_node_does_not_see_the_hosts_processes(node, tmp_path):
    bench = node("2xa100-40gb", nvswitch=True, manual_reset=True)
    (program := tmp_path / "nv-fabricmanager").symlink_to(shutil.which("sh"))
    with open(bench.host.path("/dev/nvidia0")) as device:
        for shell in (program, "sh"):
            bench.helpers.append(subprocess.Popen([shell, "-c", "read _"], stdin=subprocess.PIPE, stdout=device))
    assert bench.ok("switch", "all-1g").err.count("resetting") == 1  # together, as with no fabric manager
