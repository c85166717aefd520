"""The example drop-in that makes a service wait for migd-ready.service."""

from tests.guests.gpu_node import REPOSITORY
from tests.support.waiting import eventually

DROP_IN = (REPOSITORY / "examples/systemd/wait-for-migd.conf").read_text()


def add_waiting_services(node, *names):
    for name in names:
        node.idler(name)
        node.write(f"/etc/systemd/system/{name}.service.d/wait-for-migd.conf", DROP_IN)
        node.sh(f"systemctl enable {name}")


def test_a_service_that_was_held_back_starts_by_itself_once_the_layout_is_there(node):
    add_waiting_services(node, "work", "retired")
    node.sh("systemctl disable retired")
    node.fault("NO_PERMISSION", times=1000)
    node.reboot()
    assert node.show("migd-ready", "ActiveState") == "failed"
    assert node.starts("work") == []

    node.fault("NO_PERMISSION", times=0)
    eventually(lambda: node.active("work"), 60)
    assert node.starts("work") == [8]
    assert node.starts("retired") == []


def test_a_service_that_was_stopped_by_hand_stays_down(node):
    add_waiting_services(node, "work", "other")
    node.reboot()
    assert node.starts("work") == [8]

    node.sh("systemctl stop work; systemctl restart migd; systemctl restart other")
    node.settle("all-1g.5gb")
    assert node.starts("work") == [8]
    assert node.starts("other") == [8, 8]
