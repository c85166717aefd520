"""Root believes only the host's root: not another's link or pipe, and not a process's name."""

import os

import pytest
from harness import SEVEN, config, entry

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
