"""Root believes only the host's root: not another's link or pipe, and not a process's name."""

import os
import struct

import pytest

from migd.consumers.slurm import slurmd
from migd.core.errors import MigdError
from migd.gpu import holders
from migd.system import files, procfs
from migd.system.host import Host
from tests.support.harness import SEVEN, config, entry
from tests.support.slurm_node import fake_slurmd

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root distrusts other users' files")
NOBODY = 65534
METRICS = "/var/lib/exporter/text/migd.prom"


def somebodys_folder(bench, inside):
    folder = bench.host.path(inside)
    folder.mkdir(parents=True)
    os.chown(folder, NOBODY, NOBODY)
    return folder


@needs_root
@pytest.mark.parametrize("planted", ["link", "pipe"])
def test_what_somebody_put_in_the_place_of_the_metrics_is_replaced_and_not_opened(node, planted):
    bench = node()
    bystander = bench.write("/etc/bystander", "kept\n")
    path = somebodys_folder(bench, "/var/lib/exporter/text") / "migd.prom"
    path.symlink_to(bystander) if planted == "link" else os.mkfifo(path)
    bench.write("/etc/migd.conf", f"MIGD_METRICS_FILE={METRICS}\n")
    bench.ok("switch", "all-1g")
    assert bystander.read_text() == "kept\n"
    assert path.is_file() and not path.is_symlink()
    assert "migd_layout_in_place 1" in path.read_text()


@needs_root
def test_somebodys_link_on_the_way_to_the_metrics_is_not_followed(node):
    bench = node()
    (somebodys_folder(bench, "/var/lib/exporter") / "text").symlink_to(bench.host.path("/etc"))
    bench.write("/etc/migd.conf", f"MIGD_METRICS_FILE={METRICS}\n")
    assert "writable by users other than root" in bench.ok("switch", "all-1g").said
    assert not bench.has("/etc/migd.prom")


@needs_root
def test_somebodys_link_in_a_sticky_folder_is_not_followed(node):
    bench = node()
    bystander = bench.write("/etc/bystander", "kept\n")
    bench.host.path("/shared").mkdir()
    bench.host.path("/shared").chmod(0o1777)
    bench.host.path("/shared/migd.prom").symlink_to(bystander)
    os.lchown(bench.host.path("/shared/migd.prom"), NOBODY, NOBODY)
    bench.write("/etc/migd.conf", "MIGD_METRICS_FILE=/shared/migd.prom\n")
    bench.ok("switch", "all-1g")
    assert bystander.read_text() == "kept\n"


@needs_root
@pytest.mark.parametrize("planted", ["link", "pipe"])
def test_somebodys_link_or_pipe_among_the_layouts_is_refused_unread(node, planted):
    bench = node()
    path = somebodys_folder(bench, "/etc/migd/config.d") / "theirs.yaml"
    path.symlink_to(bench.write("/etc/secret", "mig-configs: {hunter2: 1}")) if planted == "link" else os.mkfifo(path)
    result = bench.migd("switch", "all-1g")
    assert result.code == 2
    assert "writable by users other than root" in result.said
    assert "hunter2" not in result.said


@needs_root
@pytest.mark.parametrize(("link", "target"), [("inner", "/etc"), ("inner/secret", "/etc/secret")])
def test_a_link_that_is_swapped_in_after_the_look_is_not_followed(node, monkeypatch, link, target):
    bench = node()
    bench.write("/etc/secret", "hunter2")
    folder = somebodys_folder(bench, "/home/ann")
    (folder / link).parent.mkdir(exist_ok=True)
    (folder / link).symlink_to(bench.host.path(target))
    monkeypatch.setattr(files, "_refuse_unless_plain", lambda *_: None)
    with pytest.raises(OSError, match=r"symbolic links|Not a directory"):
        files.content(folder / "inner/secret")


@needs_root
def test_a_link_that_is_named_on_the_command_line_is_followed(node):
    bench = node()
    folder = somebodys_folder(bench, "/home/ann")
    (folder / "in.yaml").symlink_to(bench.write("/in.yaml", config(mine=[entry("all", SEVEN)])))
    (folder / "out.json").symlink_to(bench.write("/out.json", ""))
    bench.ok("apply", "-f", folder / "in.yaml")
    bench.ok("checkpoint", "-f", folder / "out.json")
    assert "MigState" in bench.host.path("/out.json").read_text()


@needs_root
def test_a_conf_that_root_linked_into_somebodys_folder_selects_but_chooses_no_path(node):
    bench = node()
    real = somebodys_folder(bench, "/srv/site") / "migd.conf"
    real.write_text("MIGD_METRICS_FILE=/etc/bystander\n")
    bench.host.path("/etc/migd.conf").symlink_to(real)
    said = bench.ok("switch", "all-1g").said
    assert "MIGD_SELECTED_CONFIG=all-1g" in real.read_text()
    assert bench.host.path("/etc/migd.conf").is_symlink()
    assert "MIGD_METRICS_FILE" in said
    assert not bench.has("/etc/bystander")


def replace_in_proc(bench, process, name, content):
    bench.host.path(f"/proc/{process.pid}/{name}").unlink(missing_ok=True)
    bench.write(f"/proc/{process.pid}/{name}", content)


def move_to_root(bench, process, inside):
    bench.host.path(inside).mkdir(parents=True, exist_ok=True)
    bench.host.path(f"/proc/{process.pid}/root").unlink()
    bench.host.path(f"/proc/{process.pid}/root").symlink_to(bench.host.path(inside))


DISGUISES = {
    "a user's": lambda bench, it: replace_in_proc(bench, it, "status", "Uid:\t54321\n"),
    "a user's sudo": lambda bench, it: replace_in_proc(bench, it, "auxv", struct.pack("4L", 11, 54321, 0, 0)),
    "with its own pids": lambda bench, it: replace_in_proc(bench, it, "status", "Uid:\t0\nNSpid:\t99\t1\n"),
    "with its own root": lambda bench, it: move_to_root(bench, it, "/var/image"),
    "a pod's": lambda bench, it: replace_in_proc(bench, it, "cgroup", "0::/kubepods/pod1/1\n"),
}


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("name", ["slurmd", "slurmstepd"])
def test_a_process_that_only_has_slurms_name_blocks_nothing_and_has_nothing_run(node, name, disguise):
    bench = node()
    bench.program("scontrol", "touch ran; exit 1")
    DISGUISES[disguise](bench, bench.holder(command=name))
    assert "slurm" not in bench.ok("switch", "--rolling", "all-1g").said.lower()
    assert not bench.has("/ran")


def test_a_real_job_step_blocks_and_is_named_while_slurm_cannot_be_asked(node):
    bench = node()
    step = bench.holder(command="slurmstepd")
    result = bench.migd("switch", "all-1g")
    assert result.code == 3
    assert f"PID {step.pid}, slurmstepd" in result.said


@pytest.mark.parametrize("name", ["migd-nvml", "nv-fabricmanager", "nvidia-persistenced"])
def test_a_users_holder_is_not_excused_by_its_name(node, name):
    bench = node()
    holder = bench.holder("/dev/nvidia0", command=name)
    assert bench.ok("plan", "all-1g", "--json").json["blockers"] == []
    DISGUISES["a user's"](bench, holder)
    assert [blocker["pid"] for blocker in bench.ok("plan", "all-1g", "--json").json["blockers"]] == [holder.pid]
    assert not holders.fabric_manager_runs(bench.host)


def test_roots_processes_in_the_drivers_container_are_the_hosts_own(node):
    bench = node()
    manager = bench.holder(command="nv-fabricmanager", cgroup="/kubepods/pod1/1")
    move_to_root(bench, manager, "/run/nvidia/driver")
    assert not holders.fabric_manager_runs(bench.host)
    bench.host.driver_root = "/run/nvidia/driver"
    assert holders.fabric_manager_runs(bench.host)


def test_a_cgroup_that_a_user_named_is_no_pod(node):
    bench = node()
    process = bench.holder(cgroup="/user.slice/user-1000.slice/user@1000.service/kubepods.slice/run.scope")
    assert not procfs.is_in_a_pod(bench.host, process.pid)


@needs_root
def test_a_program_that_others_could_have_written_is_not_run(node):
    bench = node()
    fake_slurmd(bench, 0, "-N", "gpu07")
    bench.program("scontrol", "touch ran")
    os.chown(bench.host.path("/usr/bin/scontrol"), NOBODY, NOBODY)
    result = bench.migd("switch", "all-1g")
    assert result.code == 3
    assert "writable by users other than root" in result.said
    assert not bench.has("/ran")


@needs_root
def test_slurmd_lends_no_folder_of_libraries_that_others_could_write(node):
    bench = node()
    theirs = somebodys_folder(bench, "/home/ann/lib")
    fake_slurmd(bench, 0, environment=f"LD_LIBRARY_PATH={theirs}::lib:{bench.host.root}\0")
    (found,) = slurmd.running(bench.host)
    assert found.client_environment(bench.host)["LD_LIBRARY_PATH"] == str(bench.host.root)


@needs_root
def test_a_program_gets_no_folder_on_its_path_that_others_could_write(node):
    """A script of root's, such as a wrapper of scontrol, would otherwise run what a user has put there."""
    bench = node()
    theirs, roots = somebodys_folder(bench, "/home/ann/bin"), bench.host.path("/usr/bin")
    bench.program("scontrol", 'echo "$PATH"')
    bench.write("/home/ann/bin/scontrol", "#!/bin/sh\necho planted\n").chmod(0o755)
    assert Host().ask(["scontrol"], 10, {"PATH": f"{theirs}::bin:{roots}", "ROOT": "/"}) == f"{roots}\n"


def test_only_root_may_change_a_real_node(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: NOBODY)
    with pytest.raises(MigdError, match="root is needed to change GPUs"):
        Host().require_root("change GPUs")
