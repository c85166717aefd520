"""Only a migd that the boot itself has started may reboot."""

from pathlib import Path

import pytest

from migd.run.reboot import START_MARK
from tests.support.waiting import eventually


@pytest.fixture
def guest(node):
    made = node(passthrough=True)
    made.select("all-1g", "MIGD_ALLOW_REBOOT=yes")
    made.unit("migd.service")
    made.unit(START_MARK, ActiveEnterTimestampMonotonic=1)
    made.unit("sysinit.target", ActiveEnterTimestampMonotonic=2)
    made.set_systemd(system="starting")
    return made


def systemctl(guest, *words):
    guest.write(f"/proc/{guest.holder(command='systemctl').pid}/cmdline", "\0".join(["systemctl", *words, ""]))


@pytest.mark.parametrize("script", ["starts it", "restarts it", "waits for it", "has another unit file"])
def test_there_is_no_reboot_under_a_first_boot_script(guest, script):
    {
        "starts it": lambda: guest.unit(START_MARK, ActiveEnterTimestampMonotonic=3),
        "restarts it": lambda: guest.unit("migd.service", InactiveEnterTimestampMonotonic=3),
        "waits for it": lambda: systemctl(guest, "enable", "--now", "migd"),
        "has another unit file": lambda: guest.unit(START_MARK, ActiveEnterTimestampMonotonic=0),
    }[script]()
    daemon = guest.daemon()
    eventually(lambda: "rebooting" in daemon.text())
    assert "not started by the boot alone" in daemon.text()
    assert not guest.unit_log()
    assert not guest.has("/var/lib/migd/reboot-guard.json")  # so the next boot still may


def test_a_script_that_waits_for_another_unit_does_not_hold_the_reboot_back(guest):
    systemctl(guest, "start", "sshd")
    guest.daemon()
    assert eventually(guest.unit_log) == ["reboot"]


def test_the_unit_wants_the_slice_by_which_its_start_is_dated():
    assert f"\nWants={START_MARK}\n" in (Path(__file__).parents[2] / "systemd/migd.service").read_text()
