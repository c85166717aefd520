"""The services that a boot may start before migd, as `doctor` names them."""

import pytest

from migd.consumers import ordering

DISABLED = {"UnitFileState": "disabled"}


@pytest.fixture
def bench(node):
    made = node()
    made.unit("migd.service", After=["nvidia-persistenced.service", "first.service"])
    return made


def warnings(bench):
    findings = bench.migd("doctor", "--json").json["findings"]
    return {each["text"].split()[0].removesuffix(".service"): each for each in findings if each["check"] == "order"}


def test_an_enabled_service_that_has_a_gpu_open_or_is_listed_is_named_with_its_drop_in(bench):
    bench.write("/etc/migd.conf", "MIGD_STOP_UNITS=stopped orderly absent some.timer\nMIGD_RESTART_UNITS=restarted\n")
    bench.unit("serve.service", bench.monitor())
    bench.unit("quadlet.service", bench.monitor(), **DISABLED)
    bench.unit("default.target", Wants="quadlet.service", **DISABLED)
    bench.unit("by-hand.service", bench.monitor(), **DISABLED)
    bench.unit("orderly.service", bench.monitor(), After="migd.service")
    for name in ("stopped.service", "restarted.service", "unrelated.service", "some.timer"):
        bench.unit(name, state="inactive")
    found = warnings(bench)
    assert list(found) == ["quadlet", "restarted", "serve", "stopped"]
    assert "has a GPU open" in found["serve"]["text"]
    assert "MIGD_STOP_UNITS" in found["stopped"]["text"]
    assert "`systemctl edit serve.service`" in found["serve"]["remedy"]
    assert "`After=migd.service`" in found["serve"]["remedy"]


def test_order_passes_only_through_units_that_start_too(bench):
    between = {"enabled": {}, "pulled": DISABLED, "disabled": DISABLED, "masked": {"load": "masked"}}
    for name, settings in between.items():
        bench.unit(f"{name}.service", After="migd.service", **settings)
        bench.unit(f"after-{name}.service", After=f"{name}.service", Wants=[f"{name}.service"] * (name == "pulled"))
    bench.write("/etc/migd.conf", f"MIGD_STOP_UNITS='{' '.join(f'after-{name}' for name in between)}'\n")
    assert list(warnings(bench)) == ["after-disabled", "after-masked"]


def test_a_service_that_migd_waits_for_is_named_only_if_it_runs_a_job(bench):
    bench.unit("nvidia-persistenced.service", bench.monitor())
    bench.unit("first.service", bench.job())
    found = warnings(bench)
    assert list(found) == ["first"]
    assert found["first"]["remedy"].startswith("remove what orders it first")


def test_the_remedy_for_an_instance_is_a_drop_in_for_its_template():
    assert "`systemctl edit vllm@.service`" in ordering.remedy("vllm@llama-3.1.service")
