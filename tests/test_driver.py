"""Drivers and cards as they come, seen through the driver edge and through the commands."""

import time
from contextlib import contextmanager

import pytest

from migd.core.errors import DriverError
from migd.core.model import Compute
from migd.core.planner import Step
from migd.edges import process
from migd.edges.driver import Driver


@contextmanager
def attached(bench, timeout=30):
    """The driver, and its first GPU."""
    driver = Driver(bench.host, timeout)
    try:
        yield driver, driver.observe()[0]
    finally:
        driver.release()


@pytest.mark.parametrize(("modeset", "release", "blocks"), [("Y", 580, True), ("N", 580, False), ("Y", 595, False)])
def test_the_drm_module_blocks_a_reset_only_with_modeset_on_older_drivers(node, modeset, release, blocks):
    bench = node(driver=release)
    bench.write("/sys/module/nvidia_drm/parameters/modeset", f"{modeset}\n")
    with attached(bench) as (driver, gpu):
        driver.set_mode(gpu, True)
        assert driver.refresh(gpu).mode != blocks
        if blocks:
            with pytest.raises(DriverError, match="In use"):
                driver.reset([gpu])


def test_the_persistence_daemon_gives_way_to_a_reset_but_not_to_a_mode_switch(node):
    bench = node()
    bench.set(persistenced=[process.identity(bench.holder().pid)])
    with attached(bench) as (driver, gpu):
        driver.set_mode(gpu, True)
        assert (bench.card()["mode"], bench.card()["pending"]) == (False, True)
        driver.reset([gpu])
        assert driver.refresh(gpu).mode


def test_an_ignored_call_answers_well_and_changes_nothing(node):
    bench = node("2xa100-40gb")
    bench.seed({0: ("3g.20gb", [(0, 0)])}, 0)
    before = bench.sim.read()["cards"]
    bench.fault("ignore", times=4)
    with attached(bench) as (driver, gpu):
        instance = gpu.instances[0]
        driver.take(gpu, Step("destroy", instance, instance.computes[0]))
        driver.take(gpu, Step("create", instance, Compute(1, 1)))
        driver.set_mode(driver.observe()[1], True)
        driver.reset([gpu])
    assert (bench.struck(), bench.changes(), bench.sim.read()["cards"]) == (True, [], before)


def test_a_slow_call_works_in_the_end(node):
    bench = node("h200")
    bench.fault("slow", on="set-mode", seconds=0.3)
    with attached(bench) as (driver, gpu):
        began = time.monotonic()
        driver.set_mode(gpu, True)
        assert time.monotonic() - began >= 0.3 and driver.refresh(gpu).mode
