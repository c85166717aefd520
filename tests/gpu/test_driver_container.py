"""Device files and CDI specs, on the host and under the GPU Operator's driver container."""

import os
from pathlib import Path

import pytest
import yaml

from migd.slices.toolkit import MANAGEMENT_SPEC
from migd.system import programs
from migd.system.host import Host

ROOT = "/run/nvidia/driver"
CAPS = "/dev/nvidia-caps"


@pytest.fixture
def bench(node, monkeypatch):
    """A node on which migd makes the device files. Plain files stand for them, so that this needs no root."""
    monkeypatch.setattr(os, "mknod", lambda path, *_: Path(path).touch(exist_ok=False))
    made = node()
    made.write("/proc/devices", "Character devices:\n234 nvidia-caps\n")
    return made


def files_of_slices(bench):
    return {file for slice_ in bench.status()["gpus"][0]["slices"] for file in slice_["files"]}


def files_in(bench, root):
    return {f"{CAPS}/{path.name}" for path in bench.host.path(root + CAPS).glob("*")}


def test_new_slices_get_their_files_in_the_containers_dev(bench):
    bench.write(f"{ROOT}/dev/nvidiactl", "")
    bench.select("", f"MIGD_DRIVER_ROOT={ROOT}")
    bench.ok("switch", "all-3g.20gb")
    assert len(files_of_slices(bench)) == 4
    assert files_in(bench, ROOT) == files_of_slices(bench)


def test_a_root_that_has_only_the_drivers_files_gets_no_dev(bench):
    bench.write(f"{ROOT}/usr/lib64/libnvidia-ml.so.1", "")
    bench.select("", f"MIGD_DRIVER_ROOT={ROOT}")
    bench.ok("switch", "all-3g.20gb")
    assert not bench.has(f"{ROOT}/dev")


def test_the_files_that_migd_makes_are_labelled_and_a_failure_to_is_only_a_warning(bench):
    bench.program("restorecon", 'ls "$2" >>labelled; exit 1')
    bench.ok("switch", "all-3g.20gb")
    assert not bench.has("/labelled")  # the simulated driver has made them itself
    for path in bench.host.path(CAPS).glob("*"):
        path.unlink()
    assert "SELinux" in bench.ok("apply").said
    assert {f"{CAPS}/{name}" for name in bench.lines("/labelled")} == files_of_slices(bench)


@pytest.mark.parametrize("whole_tree", [True, False])
def test_the_containers_nvidia_smi_runs_inside_its_tree(tmp_path, monkeypatch, whole_tree):
    host, calls = Host(), []
    host.root, host.driver_root = tmp_path, ROOT
    for name in ("usr/bin/nvidia-smi", "usr/lib64/libnvidia-ml.so.1", *["dev/nvidiactl"] * whole_tree):
        host.path(f"{ROOT}/{name}").parent.mkdir(parents=True)
        host.path(f"{ROOT}/{name}").touch()

    def note(argv, timeout, environment, **_):
        calls.append((argv, environment.get("LD_PRELOAD")))
        return programs.Exit(0, "", "")

    monkeypatch.setattr(programs, "run", note)
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    host.run(["nvidia-smi", "-r"], 1)
    root = host.path(ROOT)
    inside = (["chroot", str(root), "nvidia-smi", "-r"], None)
    outside = ([f"{root}/usr/bin/nvidia-smi", "-r"], f"{root}/usr/lib64/libnvidia-ml.so.1")
    assert calls == [inside if whole_tree else outside]


@pytest.mark.parametrize("root", [ROOT, ""], ids=["a container's driver", "the host's"])
def test_the_operators_management_spec_gains_the_new_files_and_keeps_the_rest(bench, root):
    """The spec is as version 1.20 of the toolkit writes it, by its pkg/nvcdi/management.go."""
    for path in ("/dev/nvidiactl", f"{CAPS}/nvidia-cap2"):
        bench.write(root + path, "")
    listed = ("/dev/nvidiactl", f"{CAPS}/nvidia-cap2", f"{CAPS}/nvidia-cap4000")
    nodes = [{"path": path, "major": 1} | ({"hostPath": root + path} if root else {}) for path in listed]
    spec = {"cdiVersion": "0.5.0", "kind": "management.nvidia.com/gpu", "containerEdits": {"env": ["A=b"]}}
    devices = [{"name": "all", "containerEdits": {"deviceNodes": nodes}}]
    path = bench.write(MANAGEMENT_SPEC, yaml.safe_dump(spec | {"devices": devices}))
    bench.select("", f"MIGD_DRIVER_ROOT={ROOT}" if root else "")
    bench.ok("switch", "all-3g.20gb")

    after = yaml.safe_load(path.read_text())
    now = after.pop("devices")[0]["containerEdits"]["deviceNodes"]
    assert after == spec
    assert now[:2] == nodes[:2]
    assert {node.get("hostPath", node["path"]) for node in now[2:]} == {root + file for file in files_of_slices(bench)}
    assert stale_specs(bench) == []


@pytest.mark.parametrize("text", ["", "[", "devices: []", "devices: [{containerEdits: {deviceNodes: [3]}}]"])
def test_a_management_spec_that_is_not_understood_is_left_as_it_is(bench, text):
    path = bench.write(MANAGEMENT_SPEC, text)
    assert "is not refreshed" in bench.ok("switch", "all-3g.20gb").said
    assert path.read_text() == text


def stale_specs(bench):
    return [found["text"] for found in bench.migd("doctor", "--json").json["findings"] if found["check"] == "cdi"]


@pytest.mark.parametrize(
    ("path", "kind", "by"),
    [
        ("/var/run/cdi/nvidia.yaml", "nvidia.com/gpu", "uuid"),
        ("/var/run/cdi/nvidia.yaml", "nvidia.com/gpu", "files"),
        ("/etc/cdi/nvidia.json", "nvidia.com/gpu", "files"),
        ("/var/run/cdi/plugin.json", "k8s.device-plugin.nvidia.com/gpu", "uuid"),
    ],
)
def test_doctor_finds_a_spec_that_offers_slices_that_are_gone(bench, path, kind, by):
    bench.ok("switch", "all-balanced")
    devices = [slice_[by] for slice_ in bench.status()["gpus"][0]["slices"]]
    bench.write(path, f"kind: {kind}\ndevices: {devices}\nmonitor: {CAPS}/nvidia-cap2\n")
    assert stale_specs(bench) == []
    bench.ok("switch", "all-enabled")
    (text,) = stale_specs(bench)
    assert path in text


def test_doctor_finds_a_stale_spec_though_a_gpu_is_lost(node):
    bench = node("2xa100-40gb")
    bench.ok("switch", "all-3g.20gb")
    uuid = bench.status()["gpus"][0]["slices"][0]["uuid"]
    bench.write("/var/run/cdi/nvidia.yaml", f"kind: nvidia.com/gpu\ndevices: [name: {uuid}]\n")
    bench.ok("switch", "all-enabled")
    bench.set(1, lost=True)
    assert len(stale_specs(bench)) == 1
