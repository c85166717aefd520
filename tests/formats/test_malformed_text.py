"""Other programs' output, and lists that people type, at their worst. None may take long or give a traceback."""

import subprocess
import sys

import pytest

from migd.consumers.kubernetes import podresources
from migd.consumers.slurm import gres, parse

# With a limit on the processor's time, and not the clock's, so that a busy machine does not fail it.
LONG_RUNS = """
import resource
from contextlib import suppress
from migd.consumers.slurm import gres, parse
from migd.core.entries import parse_devices
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for character in " ([@a1,-:":
    run = character * 200_000
    with suppress(ValueError):
        parse_devices(f"0{run}1")
    gres.parse(f"gpu:{run}")
    parse.parse_node(f" Gres={run}\\n GresUsed={run}\\n Reason=[{run}\\n Sockets={run}")
    parse.parse_conf(run)
    parse.is_listed("gpu1", run)
"""


def test_a_long_run_of_one_character_costs_little():
    subprocess.run([sys.executable, "-c", LONG_RUNS], check=True)


@pytest.mark.parametrize("hosts", ["gpu[1-2-3]", "gpu[-]", "gpu[1", f"gpu[1-{'9' * 5000}]"], ids=lambda text: text[:12])
def test_a_bad_host_list_has_no_node_in_it(hosts):
    assert not parse.is_listed("gpu1", hosts)


def test_a_huge_number_from_slurm_is_no_crash():
    huge = "9" * 5000
    assert gres.parse(f"gpu:a:{huge}") == {}
    assert parse.parse_node(f" GresUsed=gpu:a:{huge}\n Sockets={huge}").gpus_in_use > 0


def test_a_deeply_nested_checkpoint_is_refused():
    with pytest.raises(ValueError, match="unexpected content"):
        podresources.parse_checkpoint(b"[" * 100_000)


def test_two_ranges_of_a_host_list_may_follow_each_other():
    assert parse.is_listed("gpu0102", "gpu[01-02][01-04]") and not parse.is_listed("gpu0105", "gpu[01-02][01-04]")
