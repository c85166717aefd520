"""A service that fails after a change, a trial, and the gate through a reload of the driver, on real systemd."""

import json

from tests.guests.gpu_node import REPOSITORY
from tests.support.waiting import eventually

NEEDS_8_SLICES = (
    "ExecStart=/bin/sh -c 'sleep 1; test $(fake-gpus count) = 8 && exec sleep 1d; "
    "seq 40; echo no room; false'"  # more lines than a trial shows
)
EXITS_BADLY = """Type=notify
NotifyAccess=all
KillMode=mixed
ExecStart=/bin/sh -c 'trap "exit 3" TERM; systemd-notify --ready; while sleep 0.2; do :; done'"""


def units_down(node):
    conditions = json.loads(node.ask("migd status --json"))["conditions"]
    return sorted(each["text"].partition(".")[0] for each in conditions if each["kind"] == "unit-down")


def test_a_service_that_dies_while_it_loads_is_a_condition_and_fails_a_trial(node):
    node.unit("dies", NEEDS_8_SLICES)
    node.unit("loops", f"{NEEDS_8_SLICES}\nRestart=always", "StartLimitIntervalSec=0")
    node.unit("stopped", EXITS_BADLY)
    node.settle("all-balanced", "MIGD_STOP_UNITS=dies loop* stopped")
    trial = node.run("migd switch all-1g.5gb --trial 5m")
    assert trial.returncode == 1
    assert "no room" in trial.stderr
    assert node.slices() == 8
    node.sh("migd status --wait 30")

    node.run("migd switch all-1g.5gb")  # on a slow host it sees a service die, and exits 1
    eventually(lambda: node.active("stopped"))
    node.sh("systemctl stop stopped")
    assert node.show("stopped", "ActiveState") == "failed"
    eventually(lambda: units_down(node) == ["dies", "loops"])
    node.says("dies.service")
    node.sh("systemctl reset-failed dies")
    assert units_down(node) == ["loops"]


def test_a_service_cannot_pass_the_gate_while_the_driver_is_reloaded_and_none_is_stopped(node):
    for name in ("running", "early"):
        drop_in = (REPOSITORY / "examples/systemd/wait-for-migd.conf").read_text()
        node.write(f"/etc/systemd/system/{name}.service.d/wait-for-migd.conf", drop_in)
        node.idler(name, enable=name == "running")
    node.sh("fake-gpus driver unload")
    eventually(lambda: not node.active("migd-ready"))
    assert node.run("systemctl start early").returncode
    node.sh("fake-gpus driver load")
    eventually(lambda: node.active("migd-ready"), 60)
    assert node.starts("running") == [8]
    assert set(node.starts("early")) <= {8}
