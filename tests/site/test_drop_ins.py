"""/etc/migd.conf.d, and `migd check` of a conf."""

import errno
import os

import pytest

from migd.system import files
from tests.support.harness import BALANCED, SEVEN, THIRDS, config, entry
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture
def bench(node):
    made = node("2xa100-40gb")
    made.select("all-balanced")
    return made


def drop_in(bench, name, *lines):
    return bench.write(f"/etc/migd.conf.d/{name}", "".join(f"{line}\n" for line in lines))


def test_drop_ins_outrank_the_conf_in_the_order_of_their_names_and_the_daemon_follows(bench):
    bench.daemon().ready()
    last = drop_in(bench, "90-node.conf", "MIG_PARTED_SELECTED_CONFIG=all-1g")
    first = drop_in(bench, "10-fleet.conf", "MIGD_SELECTED_CONFIG=all-2g")
    eventually(lambda: bench.layout() == [SEVEN] * 2)
    assert bench.status()["source"] == f"{last}:1"
    last.unlink()
    eventually(lambda: bench.layout() == [THIRDS] * 2)
    first.unlink()
    eventually(lambda: bench.layout() == [BALANCED] * 2)


def test_the_environment_outranks_a_drop_in(bench):
    file = drop_in(bench, "site.conf", "MIGD_SELECTED_CONFIG=all-2g")
    bench.daemon(MIGD_SELECTED_CONFIG="all-1g").ready().says(f"overrides {file}:1")
    assert bench.layout() == [SEVEN] * 2


def test_what_editors_and_packages_leave_behind_is_not_read(bench):
    for name in ("a.conf~", "a.conf.rpmsave", "a.conf.dpkg-old", ".a.conf", "README"):
        drop_in(bench, name, "nonsense")
    bench.host.path("/etc/migd.conf.d/masked.conf").symlink_to(os.devnull)
    bench.ok("apply")
    assert bench.layout() == [BALANCED] * 2


def test_an_empty_value_brings_the_default_back(bench):
    bench.select("all-balanced", "MIGD_IGNORE_GPUS=0")
    drop_in(bench, "node.conf", "MIGD_IGNORE_GPUS=")
    bench.ok("apply")
    assert bench.layout() == [BALANCED] * 2


def test_a_switch_heeds_a_drop_in_and_writes_only_the_conf(bench):
    file = drop_in(bench, "node.conf", "MIGD_IGNORE_GPUS=0")
    bench.ok("switch", "all-1g")
    assert bench.layout() == [None, SEVEN]
    assert bench.lines("/etc/migd.conf") == ["MIGD_SELECTED_CONFIG=all-1g"]
    assert file.read_text() == "MIGD_IGNORE_GPUS=0\n"


@pytest.mark.parametrize(
    ("command", "label"), [("switch all-1g", "all-2g"), ("switch all-1g", ""), ("set 0 off", "all-2g")]
)
def test_a_command_promises_nothing_that_a_drop_in_outranks(bench, command, label):
    file = drop_in(bench, "site.conf", f"MIGD_SELECTED_CONFIG={label}")
    refused = bench.migd(*command.split())
    assert refused.code == 2
    assert str(file) in refused.said
    assert bench.changes() == []


def test_a_switch_to_the_label_that_a_drop_in_selects_names_that_file(bench):
    file = drop_in(bench, "site.conf", "MIGD_SELECTED_CONFIG=all-2g")
    assert f"selected for every boot by {file}" in bench.ok("switch", "all-2g").said
    assert bench.lines("/etc/migd.conf") == ["MIGD_SELECTED_CONFIG=all-balanced"]


def test_a_mistake_in_a_drop_in_is_told_with_its_line_and_the_boot_falls_back(bench):
    bench.ok("apply")
    file = drop_in(bench, "site.conf", "MIGD_SELECTED_CONFIG=all-1g", "MIGD_SLRUM=yes")
    bench.boot().says(f"{file}:2: unknown setting")
    assert bench.layout() == [BALANCED] * 2


def test_a_drop_in_that_made_the_selection_and_is_emptied_costs_the_boot_no_layout(bench):
    bench.write("/etc/migd.conf", "# See migd.conf.d\n")
    file = drop_in(bench, "site.conf", "MIGD_SELECTED_CONFIG=all-1g")
    bench.ok("apply")
    file.write_text("")
    bench.boot().says(f"{file} is empty")
    assert bench.layout() == [SEVEN] * 2
    file.unlink()
    eventually(lambda: bench.status()["state"] == "unselected")


@pytest.mark.parametrize("folder", ["/etc/migd.conf.d", "/etc/migd/config.d"])
def test_files_on_a_late_mount_are_applied_when_they_come_and_the_fallback_until_then(bench, folder):
    drop_in(bench, "site.conf", "MIGD_SELECTED_CONFIG=mine")
    bench.write("/etc/migd/config.d/site.yaml", config(mine=[entry("all", SEVEN)]))
    bench.ok("apply")
    link, unmounted, mounted = map(bench.host.path, (folder, "/unmounted", "/mounted"))
    link.rename(unmounted)
    link.symlink_to(mounted)
    daemon = bench.boot()
    daemon.says("fallback")
    assert bench.layout() == [SEVEN] * 2
    unmounted.rename(mounted)
    daemon.says("mine: in place")


def test_a_folder_that_may_not_be_read_is_not_taken_for_an_empty_one(bench, monkeypatch):
    folder = drop_in(bench, "site.conf", "MIGD_SELECTED_CONFIG=all-1g").parent
    bench.ok("apply")

    def refusing(real):
        def call(path, *args, **options):
            if str(path) == str(folder):
                raise PermissionError(errno.EACCES, "Permission denied")
            return real(path, *args, **options)

        return call

    for name in ("listdir", "scandir", "open"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    monkeypatch.setattr(bench.host, "simulated", False)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert bench.ok("status", "--json").json["label"] == "all-1g"


def test_status_without_root_needs_no_hooks_file(bench, monkeypatch):
    file, real = bench.hooks(apply_exit="true"), files.content
    bench.ok("apply")

    def content(path, *args):
        if path == file:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *args)

    monkeypatch.setattr(files, "content", content)
    monkeypatch.setattr(bench.host, "simulated", False)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert bench.ok("status", "--json").json["state"] == "in-place"


def test_a_drop_in_that_others_may_write_chooses_nothing_for_root_to_write(bench):
    drop_in(bench, "site.conf", "MIGD_METRICS_FILE=/migd.prom").chmod(0o666)
    assert "writable by users other than root" in bench.ok("apply").said
    assert not bench.has("/migd.prom")


@pytest.mark.parametrize(
    ("text", "code", "said"),
    [
        ("MIGD_SELECTED_CONFIG=mine\nMIGD_POOL_MAX_TIME=2d\n", 0, "settings are valid"),
        ("# Ansible managed\nexport migd_rolling = yes\r\n", 0, "settings are valid"),
        ("#MIGD_ROLLING=yes\n", 0, "settings are valid"),
        ("MIGD_CONFIGMAP=gpu-operator/mig-configs\n", 0, "settings are valid"),
        ("MIGD_SELECTED_CONFIG=mien\n", 2, "did you mean 'mine'"),
        ("MIDG_ROLLING=yes\n", 2, "source:1: unknown setting"),
        ("MIGD_CDI=no\nMIGD_DRIFT_INTERVAL=often\n", 2, "source:2: MIGD_DRIFT_INTERVAL must be"),
        ("# Select it with MIGD_SELECTED_CONFIG=a\nmig-configs: {a: [{devices: all, mig-enabled: no}]}", 0, "a: fits"),
        ("MIGD_STOP_UNITS+=vllm@*\n", 0, "settings are valid"),
        ("MIGD_SELECTED_CONFIG=\n", 0, "settings are valid"),
        ("MIGD_HOOKS_FILE=/etc/migd/hooks.yaml\n", 0, "settings are valid"),
        ("MIGD_HOOKS_FILE=/etc/hoks.yaml\n", 2, "source:1: the hooks file cannot be used: cannot read"),
    ],
)
def test_check_knows_a_conf_by_what_is_in_it(bench, text, code, said):
    bench.labels(mine=[entry("all", SEVEN)])
    result = bench.migd("check", bench.write("/staged/source", text))
    assert result.code == code
    assert said in result.said


@pytest.mark.parametrize(("label", "code"), [("all-1g.10gb", 0), ("all-balanced", 0), ("all-3g.10gb", 2)])
def test_check_refuses_a_built_in_label_that_no_gpu_can_have(bench, monkeypatch, label, code):
    monkeypatch.setattr(bench.host, "simulated", False)  # or it would check against the simulated GPUs
    result = bench.migd("check", bench.select(label))
    assert result.code == code
    assert (f"no GPU that migd knows can have {label}" in result.said) == bool(code)


def test_check_finds_the_mistakes_of_a_conf_though_a_label_is_given(bench):
    assert bench.migd("check", bench.select("all-1g", "MIGD_CDI=perhaps"), "-c", "all-2g").code == 2


def test_check_knows_a_drop_in_by_its_folder(bench):
    file = drop_in(bench, "site.conf", "MIGD_SELECTED_CONFIG=")
    assert f"{file}:1: MIGD_SELECTED_CONFIG is empty" in bench.migd("check", file).said


def test_check_takes_a_conf_with_its_drop_ins_and_layouts(bench):
    layouts = bench.labels(small=[entry("all", SEVEN)], large=[entry("all", {"7g.80gb": 1})])
    given = [layouts, bench.select("large")]
    assert bench.migd("check", *given, "--gpus", "a100-40gb").code == 2
    given.append(drop_in(bench, "node.conf", "MIGD_SELECTED_CONFIG=small"))
    assert "small: fits" in bench.ok("check", *given, "--gpus", "a100-40gb").said


def test_a_switch_does_not_claim_a_selection_that_a_drop_in_has_taken_meanwhile(node):
    bench = node()
    bench.host.path("/etc/migd.conf.d").mkdir(parents=True, exist_ok=True)
    bench.hooks(pre_apply_config="echo MIGD_SELECTED_CONFIG=all-7g >etc/migd.conf.d/node.conf")
    result = bench.migd("switch", "all-1g")
    assert result.code == 1 and "selects another label, and outranks" in result.said
