"""`migd import`: taking over from nvidia-mig-manager, or from a boot script."""

import json

import pytest
import yaml

from tests.support.harness import BALANCED, BALANCED_AT, SEVEN, config, entry

OLD = "nvidia-mig-manager.service"
DROP_IN = f"/etc/systemd/system/{OLD}.d/override.conf"
SCATTERED = {1: "1g.5gb", 2: "2g.10gb", 6: "1g.5gb"}  # not where the planner would put them


def install_manager(bench, *settings):
    stock = {
        "workdir": "/etc/nvidia-mig-manager",
        "command": "/bin/bash",
        "args": ["-c", "source hooks.sh; apply-start"],
    }
    hooks = {"version": "v1", "hooks": {"apply-start": [stock, {"command": "/bin/true", "args": ["site"]}]}}
    bench.write("/etc/nvidia-mig-manager/hooks.yaml", json.dumps(hooks))
    bench.write("/etc/nvidia-mig-manager/config.yaml", config(**{"all-1g.5gb": [entry("all", SEVEN)]}))
    bench.write(DROP_IN, "[Service]\n" + "".join(f'Environment="MIG_PARTED_{each}"\n' for each in settings))


def test_import_shows_then_writes_and_the_first_run_changes_nothing(node):
    bench = node()
    bench.seed(BALANCED_AT)
    custom = bench.write("/opt/site.yaml", "# ours\n" + config(site=[entry("all", BALANCED)]))
    install_manager(bench, "SELECTED_CONFIG=site", "CONFIG_FILE=/opt/site.yaml")
    conf = bench.write("/etc/migd.conf", "# kept\n")
    assert "MIGD_SELECTED_CONFIG=site" in bench.ok("import").out
    assert (conf.read_text(), list(bench.host.path("/etc/migd").iterdir())) == ("# kept\n", [])
    for _ in range(2):
        bench.ok("import", "--write", env={"MIG_PARTED_CONFIG_FILE": str(custom)})
    assert bench.host.path("/etc/migd/config.yaml").read_text() == custom.read_text()
    hooks = yaml.safe_load(bench.host.path("/etc/migd/hooks.yaml").read_text())["hooks"]
    assert hooks == {"apply-start": [{"command": "/bin/true", "args": ["site"]}]}
    bench.daemon().ready().says("site: in place")
    assert (bench.changes(), conf.read_text()) == ([], "# kept\nMIGD_SELECTED_CONFIG=site\n")


def test_import_keeps_the_gpus_as_they_are_when_their_selection_is_not_in_place(node):
    bench = node()
    bench.seed(BALANCED_AT)
    install_manager(bench)
    assert "not as all-disabled says" in bench.ok("import", "--write").err
    assert not bench.host.path("/etc/migd/config.yaml").exists()
    assert bench.ok("apply", "--json").json["changed"] is False


def test_import_follows_an_environment_file_and_tells_of_a_changed_stock_hook(node):
    bench = node()
    bench.seed(BALANCED_AT)
    install_manager(bench, "SELECTED_CONFIG=all-disabled")
    bench.write(DROP_IN.replace("override", "site"), "[Service]\nEnvironmentFile=-/etc/default/mig\n")
    bench.write("/etc/default/mig", "# it's ours\nMIG_PARTED_SELECTED_CONFIG='all-balanced'\n")
    hooks = bench.host.path("/etc/nvidia-mig-manager/hooks.yaml")
    hooks.write_text(hooks.read_text().replace("; apply-start", "; apply-start; resume-node"))
    result = bench.ok("import")
    assert "MIGD_SELECTED_CONFIG=all-balanced" in result.out and "resume-node" in result.err


def test_import_overwrites_nothing(node):
    bench = node()
    install_manager(bench)
    ours = bench.hooks(apply_exit="true")
    before = ours.read_text()
    assert (bench.migd("import", "--write").code, ours.read_text()) == (2, before)


@pytest.mark.parametrize(
    ("call", "stock"),
    [
        ("source hooks.sh; apply-start ${MIG_PARTED_SELECTED_CONFIG}", True),
        ('. ./hooks.sh && persist-config "$MIG_PARTED_SELECTED_CONFIG"', True),
        ("source hooks.sh; stop_driver_services", True),
        ("source hooks.sh; apply-exit; refresh-cdi", True),
        ("source hooks.sh; apply-start $(pick-label)", False),
        ("warn-users; source hooks.sh; apply-start", False),
    ],
)
def test_only_a_changed_stock_hook_is_called_changed(node, call, stock):
    bench = node()
    install_manager(bench)
    hook = {"workdir": "/etc/nvidia-mig-manager", "command": "/bin/bash", "args": ["-x", "-c", call]}
    bench.write("/etc/nvidia-mig-manager/hooks.yaml", json.dumps({"hooks": {"apply-start": [hook]}}))
    said = bench.ok("import", "--write").said
    assert ("a changed stock" not in said, bench.has("/etc/migd/hooks.yaml")) == (stock, False)


LOST_LABELS = {
    "unknown-label": ["SELECTED_CONFIG=from-a-playbook"],
    "files-are-gone": ["SELECTED_CONFIG=site", "CONFIG_FILE=/opt/gone.yaml", "HOOKS_FILE=/opt/gone-too.yaml"],
    "not-in-its-own-file": ["SELECTED_CONFIG=gone", "CONFIG_FILE=/opt/site.yaml"],
    "bad-filter": ["SELECTED_CONFIG=site", "CONFIG_FILE=/opt/site.yaml"],
}


@pytest.mark.parametrize("name", LOST_LABELS)
def test_the_present_layout_is_kept_if_the_label_cannot_be_had(node, name):
    bench = node()
    bench.seed(SCATTERED)
    bench.write("/opt/site.yaml", config(site=[entry("all", SEVEN) | {"device-filter": "A100"}]))
    install_manager(bench, *LOST_LABELS[name])
    assert "keeping the GPUs' present layout" in bench.ok("import", "--write").err
    bench.boot().says("imported: in place")
    assert bench.placements() == SCATTERED


def test_a_built_in_label_does_not_stand_in_unseen_for_a_config_that_is_gone(node):
    bench = node()
    install_manager(bench, "SELECTED_CONFIG=all-balanced", "CONFIG_FILE=/opt/gone.yaml")
    bench.sim.load_driver(False)
    assert (bench.migd("import", "--write").code, bench.has("/etc/migd/hooks.yaml")) == (1, False)


def test_without_mig_parted_the_present_layout_is_adopted_with_its_placements(node):
    bench = node("3xa100-40gb,t4")
    bench.seed(SCATTERED, 0)
    bench.seed({0: ("3g.20gb", [(0, 0)]), 4: ("3g.20gb", [(1, 0), (0, 2)])}, 2)
    bench.changes()
    before = bench.layout(), [*map(bench.placements, range(3))]
    assert ("1g.5gb@6" in bench.ok("import").out, bench.has("/etc/migd/config.d/imported.yaml")) == (True, False)
    for _ in range(2):
        said = bench.ok("import", "--write").said
    assert ("script of nvidia-smi commands" in said, "mask" in said, bench.changes()) == (True, False, [])
    bench.boot().says("imported: in place")
    assert (bench.layout(), [*map(bench.placements, range(3))]) == before


def test_a_node_that_migd_keeps_already_has_nothing_to_import(node):
    bench = node()
    bench.ok("switch", "all-balanced")
    result = bench.migd("import", "--write")
    assert (result.code, "nothing to import" in result.err, bench.status()["label"]) == (2, True, "all-balanced")


def test_a_layout_that_cannot_be_kept_as_it_is_is_not_adopted(node):
    empty, pending, clash, no_mig = node(), node(), node(), node("t4")
    empty.seed({0: ("2g.10gb", [])})
    pending.set(0, pending=True)
    clash.labels(imported=[entry("all", SEVEN)])
    causes = {empty: "an empty 2g.10gb", pending: "pending change", clash: "given twice", no_mig: "no layout to adopt"}
    for bench, cause in causes.items():
        result = bench.migd("import", "--write")
        assert (bool(result.code), cause in result.said) == (True, True), result.said
        assert not bench.has("/etc/migd/config.d/imported.yaml")
        assert not bench.status()["label"]


def test_each_unit_that_is_tied_to_the_old_service_is_named_with_its_line(node):
    bench = node()
    install_manager(bench)
    etc, lib = "/etc/systemd/system", "/usr/lib/systemd/system"
    units = {
        f"{lib}/{OLD}": "[Unit]\nBefore=basic.target\n",
        f"{etc}/{OLD}.d/order.conf": "[Unit]\nAfter=sriov.service nvidia-persistenced.service\n",
        f"{etc}/serve.service": f"[Unit]\nRequires={OLD}\nAfter=network.target \\\n# why\n  {OLD}\n",
        f"{etc}/slurmd.service.d/mig.conf": f"[Unit]\r\nAfter = {OLD}\r\n",
        f"{lib}/vendor.service": f"[Unit]\nBefore={OLD}\n",
        f"{lib}/replaced.service": f"[Unit]\nRequires={OLD}\n",
        f"{etc}/replaced.service": f"[Unit]\n#Requires={OLD}\nDescription=like {OLD}\nAfter=my-{OLD}\n",
        f"{etc}/serve.service.bak": f"[Unit]\nRequires={OLD}\n",
    }
    for path, text in units.items():
        bench.write(path, text)
    bench.host.path(f"{etc}/alias.service").symlink_to("serve.service")
    for folder in ("multi-user.target.wants", "batch.service.requires"):
        bench.host.path(f"{etc}/{folder}").mkdir()
        bench.host.path(f"{etc}/{folder}/{OLD}").symlink_to(f"{lib}/{OLD}")

    out = bench.ok("import").out.replace(str(bench.host.root), "").replace(OLD, "OLD")
    listed = out.split("you mask it:\n")[1].split("\n\n")[0]
    assert [line.strip() for line in listed.split("\n")] == [
        f"serve.service: in {etc}/serve.service:2, change `Requires=OLD` to `Requires=migd-ready.service`",
        f"serve.service: in {etc}/serve.service:3, "
        "change `After=network.target OLD` to `After=network.target migd-ready.service`",
        f"vendor.service: in {lib}/vendor.service:2, "
        "change `Before=OLD` to `Before=migd.service`, with `systemctl edit --full vendor.service`",
        f"slurmd.service: in {etc}/slurmd.service.d/mig.conf:2, change `After=OLD` to `After=migd.service`",
        f"batch.service: remove the link {etc}/batch.service.requires/OLD, "
        "and give the unit `Requires=migd-ready.service` and `After=migd-ready.service`",
        f"sriov.service: {etc}/OLD.d/order.conf:2 ties the old service to this; "
        "if that is still needed, add `After=sriov.service` with `systemctl edit migd`",
    ]
    assert "  systemctl disable OLD\n  systemctl mask OLD\n  systemctl reload migd\n" in out


def test_a_unit_file_in_etc_has_to_make_way_for_the_mask(node):
    bench = node()
    install_manager(bench)
    unit = bench.write(f"/etc/systemd/system/{OLD}", "[Service]\n")
    assert f"mv {unit} {unit}.old\n  systemctl mask {OLD}" in bench.ok("import", "--write").out


def test_a_half_done_gpu_is_not_adopted(node):
    bench = node()
    bench.seed(BALANCED_AT)
    bench.kill_at(3, "apply", "-c", "all-7g")
    result = bench.migd("import", "--write")
    assert result.code == 1
    assert "half done" in result.said
    assert not bench.has("/etc/migd.conf")


def test_a_service_that_set_only_the_mode_hands_that_on(node):
    bench = node()
    bench.seed(BALANCED_AT)
    install_manager(bench, "SELECTED_CONFIG=all-1g.5gb", "MODE_CHANGE_ONLY=true")
    bench.ok("import", "--write")
    assert bench.lines("/etc/migd.conf") == ["MIGD_SELECTED_CONFIG=all-1g.5gb", "MIGD_MODE_ONLY=yes"]
