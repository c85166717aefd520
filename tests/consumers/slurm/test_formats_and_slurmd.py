"""Slurm's formats and files, and finding slurmd. tests/guests has the tests with a real Slurm."""

import pytest

from migd.consumers.slurm import files as slurm_files
from migd.consumers.slurm import gres, slurmd
from migd.consumers.slurm.parse import Topology, declared_topology, parse_conf
from migd.system.systemd import Systemd
from tests.support.harness import BALANCED_AT, entry
from tests.support.slurm_node import fake_slurmd

LONG = {"nvidia_a100_1g.5gb": 6, "nvidia_a100_1g.5gb+me": 1}


@pytest.mark.parametrize(
    ("configured", "static", "detected"),
    [
        ("gpu:nvidia_a100_1g.5gb+me:1,gpu:nvidia_a100_1g.5gb:6(S:0-1),shard:14", True, True),
        ("gpu:7", True, True),
        ("gpu:6", False, False),
        ("gpu:8", False, False),
        ("gpu:nvidia_a100_1g.5gb:5,gpu:nvidia_a100_1g.5gb+me:1", False, False),
        ("gpu:nvidia_a100_1g.5gb:6", False, False),
        ("gpu:1g.5gb:6,gpu:1g.5gb+me:1", False, True),
        ("gpu:a100:7", False, True),
        ("gpu:2g.10gb:7", False, False),
        ("(null)", False, False),
    ],
)
def test_which_counts_agree(configured, static, detected):
    counts = gres.parse(configured)
    assert (gres.agrees(counts, LONG), gres.agrees(counts, LONG, LONG)) == (static, detected)


@pytest.mark.parametrize("short", ["no", "yes"])
def test_plan_gives_the_gres_value_that_the_change_then_writes(node, short):
    bench = node("3xa100-40gb,t4,rtx-pro-6000")
    bench.seed(BALANCED_AT, 0, 2)
    bench.labels(mine=[entry([0], {"1c.3g": 2, "1g": 2}), entry([2], None)])
    bench.write("/etc/migd.conf", f"MIGD_SLURM=dynamic\nMIGD_SLURM_SHORT_TYPES={short}\n")
    value = bench.ok("plan", "-c", "mine", "--json").json["advice"][0].partition("Gres=")[2]
    bench.ok("switch", "mine")
    assert f"\nMIGD_GRES={value}\n" in bench.host.path("/var/lib/migd/gres.env").read_text()
    assert f"Gres={value}\n" in bench.host.path("/var/lib/migd/gres.conf").read_text()
    if short == "yes":
        assert value == "gpu:1g.5gb:2,gpu:1c.3g.20gb:2,gpu:a100:2,gpu:t4:1,gpu:rtx_pro_6000:1"


def test_the_lines_are_left_alone_while_a_selected_gpu_is_lost(node):
    bench = node("2xa100-40gb")
    bench.select("all-balanced", "MIGD_SLURM=yes")
    bench.ok("apply")
    lines = bench.host.path("/var/lib/migd/gres.conf").read_text()
    bench.set(1, lost=True)
    bench.seed({}, 0)
    assert (bench.migd("apply").code, bench.host.path("/var/lib/migd/gres.conf").read_text()) == (1, lines)


@pytest.mark.parametrize(
    ("text", "topology"),
    [
        ("NodeName=login,gpu[01-04,07] Sockets=2 CoresPerSocket=8", (2, 8)),
        ("nodename=DEFAULT CoresPerSocket=4 ThreadsPerCore=2\nNodeName=gpu0[6-9] \\\n CPUs=16 # Sockets=9", (2, 4)),
        ("NodeName=gpu07 Boards=2 SocketsPerBoard=2 CoresPerSocket=3", (4, 3)),
        ("NodeName=gpu07 CPUs=8", (8, 1)),
        ("NodeName=gpu[1-9] CPUs=8\nNodeName=gpu[08-99999999999] CPUs=8", None),
        ("NodeName=gpu07 CPUs=many", None),
    ],
)
def test_the_declared_topology_is_read_as_slurm_reads_it(text, topology):
    assert declared_topology(parse_conf(text), "gpu07") == topology


def two_sockets(bench):
    """Eight CPUs with the kernel's usual interleaving, on two sockets of two cores. GPU 1 is beside the second."""
    bench.write("/sys/devices/system/cpu/online", "0-7")
    for cpu in range(8):
        bench.write(f"/sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id", str(cpu % 2))
        bench.write(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 4},{cpu % 4 + 4}")
    for gpu, near in enumerate(("0,4", "1,3,5,7")):
        bench.write(f"/sys/bus/pci/devices/{bench.card(gpu)['address']}/local_cpulist", near)


def test_cores_are_whole_sockets_in_slurms_numbering_or_left_out(node):
    bench = node("2xa100-40gb")
    two_sockets(bench)
    addresses = [bench.card(gpu)["address"] for gpu in range(2)]
    assert [slurm_files.slurm_cores(bench.host, each, Topology(2, 2)) for each in addresses] == ["0-1", "2-3"]
    assert [slurm_files.slurm_cores(bench.host, addresses[0], each) for each in (Topology(1, 1), Topology(8, 1))] == [
        "",
        "",
    ]
    bench.write(f"/sys/bus/pci/devices/{addresses[0]}/numa_node", "-1")
    assert slurm_files.slurm_cores(bench.host, addresses[0], Topology(2, 2)) == ""


def test_cores_are_added_on_request_at_boot_and_never_to_the_export(node):
    bench = node("2xa100-40gb")
    two_sockets(bench)
    bench.unit("slurmd.service", state="inactive", ExecStart="slurmd -N gpu07")
    bench.write("/etc/slurm/slurm.conf", "Include nodes.conf\n")
    bench.write("/etc/slurm/nodes.conf", "NodeName=gpu[01-08] Sockets=2 CoresPerSocket=2 Gres=gpu:2\n")
    lines = bench.host.path("/var/lib/migd/gres.conf")
    bench.select("all-7g", "MIGD_SLURM=yes")
    bench.ok("apply")
    assert "Cores=" not in lines.read_text()
    bench.select("all-7g", "MIGD_SLURM=yes", "MIGD_SLURM_CORES=yes")
    bench.ok("apply")
    assert [line.split()[-1] for line in lines.read_text().splitlines()[2:]] == ["Cores=0-1", "Cores=2-3"]
    assert "Cores=" not in bench.ok("export", "-o", "gres").out


def test_a_users_process_named_slurmd_does_not_choose_what_root_runs(node):
    bench = node()
    fake_slurmd(bench, 1000)
    assert slurmd.running(bench.host) == []


def test_bundled_options_and_the_variables_of_a_unit_are_understood(node):
    bench = node()
    bench.write("/etc/default/slurmd", 'NODE=gpu07\nOPTIONS="-DZf /opt/my.conf"\n')
    files = [["/etc/default/slurmd", True]]
    bench.unit("slurmd.service", state="inactive", ExecStart="slurmd -N ${NODE} $OPTIONS", EnvironmentFiles=files)
    found = slurmd.find(bench.host, Systemd(bench.host.systemd))
    assert (found.option("-N"), found.is_dynamic, found.conf(bench.host)) == ("gpu07", True, "/opt/my.conf")


def test_a_count_of_one_may_be_left_out():
    assert [gres.parse(each) for each in ("gpu", "gpu:a100", "gpu:2,gpux:3")] == [{"": 1}, {"a100": 1}, {"": 2}]


def test_a_configless_slurmd_gives_its_server_its_name_and_its_cached_conf(node):
    bench = node()
    fake_slurmd(bench, 0, "-D", "-Ngpu07", "--conf-server", "head:6817", environment="SLURM_CONF=/stale\0")
    (found,) = slurmd.running(bench.host)
    variables = found.client_environment(bench.host)
    assert (found.option("-N"), variables["SLURM_CONF_SERVER"], "SLURM_CONF" in variables) == (
        "gpu07",
        "head:6817",
        False,
    )
    assert variables["PATH"].startswith("/opt/slurm/bin:")
    bench.write("/run/slurm/conf/slurm.conf", "")
    assert found.client_environment(bench.host)["SLURM_CONF"] == "/run/slurm/conf/slurm.conf"


@pytest.mark.parametrize(
    ("gres_conf", "cgroup_conf", "faults"),
    [
        ("Include /var/lib/migd/gres.conf", "ConstrainDevices=yes", []),
        ("NodeName=gpu07 AutoDetect=nvml", "", []),
        ("AutoDetect=full", "", []),
        ("NodeName=gpu07 AutoDetect=nvml\nAutoDetect=off", "", []),
        ("NodeName=gpu07 AutoDetect=off\nAutoDetect=nvml", "ConstrainDevices=yes", ["neither includes"]),
        ("include /var/lib/migd/gres.conf", "#ConstrainDevices=yes", ["lacks ConstrainDevices=yes"]),
        ("NodeName=other AutoDetect=nvml", "ConstrainDevices=yes", ["neither includes"]),
    ],
)
def test_doctor_checks_the_include_and_the_confinement(node, gres_conf, cgroup_conf, faults):
    bench = node()
    bench.select("all-disabled", "MIGD_SLURM=yes")
    fake_slurmd(bench, 0, "-N", "gpu07")
    bench.program("scontrol", "echo '   Gres=gpu:1'")
    bench.write("/var/lib/migd/gres.conf", "")
    for name, text in {"slurm": "TaskPlugin=task/cgroup", "gres": gres_conf, "cgroup": cgroup_conf}.items():
        bench.write(f"/opt/slurm/etc/{name}.conf", text)
    findings = bench.migd("doctor", "--json").json["findings"]
    failed = [each["text"] for each in findings if each["check"] == "slurm" and each["level"] != "ok"]
    assert len(failed) == len(faults) and all(fault in text for fault, text in zip(faults, failed, strict=True))


def test_with_the_setting_absent_a_controller_that_is_away_blocks_and_no_turns_that_off(node):
    bench = node()
    fake_slurmd(bench, 0, "-N", "gpu07")
    bench.program("scontrol", "echo Unable to contact slurm controller >&2; exit 1")
    result = bench.migd("switch", "all-1g")
    assert (result.code, "Unable to contact" in result.err, bench.changes()) == (3, True, [])
    assert "MIGD_SLURM" not in bench.ok("switch", "all-1g", env={"MIGD_SLURM": "no"}).err


def test_export_warns_of_a_gpu_with_mig_on_and_no_slices(node):
    bench = node("2xa100-40gb")
    bench.seed({0: "7g.40gb"}, 0)
    assert not bench.ok("export", "-o", "gres").err
    bench.seed({}, 1)
    assert "warning: GPU 1" in bench.ok("export", "-o", "gres").err
