"""These tests need root and the packages that .ci/run installs. They fail without them; they never skip."""

import os
import shutil
import subprocess

import pytest

from tests.guests.gpu_node import GpuNode, add_fake_gpus, build

IMAGE = os.environ.get("GUEST_IMAGE", "bookworm")


@pytest.fixture(scope="session")
def deb(tmp_path_factory):
    assert os.geteuid() == 0, "the system tests boot guests, which needs root"
    return build("deb", tmp_path_factory.mktemp("deb"))


@pytest.fixture(scope="session")
def installed(deb, tmp_path_factory):
    """The files of a guest on which the deb has been installed."""
    guest = GpuNode(tmp_path_factory.mktemp("installed"), IMAGE)
    try:
        guest.boot()
        shutil.copy(deb, guest.path("/root/migd.deb"))
        guest.sh("dpkg -i /root/migd.deb")
    finally:
        guest.power_off()
    shutil.rmtree(guest.path("/var/log/journal"), ignore_errors=True)
    return guest.path("/")


@pytest.fixture
def machines(request, tmp_path):
    """Boots guests with simulated GPUs, and with migd unless `bare`."""
    made = []

    def boot(gpus="2xa100-40gb", bare=False, **traits):
        guest = GpuNode(tmp_path / f"guest{len(made)}", IMAGE)
        made.append(guest)
        if not bare:
            subprocess.run(["cp", "-a", f"{request.getfixturevalue('installed')}/.", guest.path("/")], check=True)
        add_fake_gpus(guest.path("/"), gpus, **traits)
        guest.boot()
        return guest

    yield boot
    for guest in made:
        if guest.process and guest.process.poll() is None:
            print(guest.ask("journalctl -b -o short-monotonic | tail -n 120"))
        guest.power_off()
        shutil.rmtree(guest.folder)


@pytest.fixture
def node(machines):
    """Two A100s with all-balanced in place: eight slices."""
    guest = machines()
    guest.settle("all-balanced")
    return guest
