"""The Ansible role, its playbook and their collection, with real Ansible on guests."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

import migd
from tests.guests.gpu_node import REPOSITORY
from tests.support.waiting import eventually

LAYOUTS = "mig-configs: {thirds: [{devices: all, mig-enabled: true, mig-devices: {2g.10gb: 3}}]}  # {{ stays text }}\n"


def ansible(tmp_path, *command, **how):
    environment = {**os.environ, "ANSIBLE_HOME": str(tmp_path / "home"), "LC_ALL": "C.UTF-8"}
    done = subprocess.run(command, env=environment, input="", capture_output=True, text=True, **how)
    print(done.stdout, done.stderr)
    return done


def fleet(guests, tmp_path, playbook=REPOSITORY / "ansible/rollout.yml", **variables):
    """Gives a function that runs the playbook, and tells for each host whether it changed and whether it failed."""
    hosts = {}
    for name, guest in guests.items():
        # In ssh's place: the last argument is the command.
        door = tmp_path / f"enter-{name}"
        door.write_text(f'#!/bin/sh\nfor last; do :; done\nexec {shlex.join(guest.enter())} sh -c "$last"\n')
        door.chmod(0o755)
        hosts[name] = {"ansible_ssh_executable": str(door)}
    shared = {"ansible_ssh_transfer_method": "piped", "ansible_pipelining": True, "ansible_become": False}
    shared |= {"ansible_python_interpreter": "/usr/bin/python3", "migd_wait": 2, "migd_label": "thirds"}
    shared |= {"migd_layouts": str(tmp_path / "layouts.yaml"), **variables}
    (tmp_path / "hosts.json").write_text(json.dumps({"gpu": {"hosts": hosts, "vars": shared}}))
    (tmp_path / "layouts.yaml").write_text(LAYOUTS)

    def play(*flags):
        said = ansible(tmp_path, "ansible-playbook", "-i", tmp_path / "hosts.json", playbook, *flags).stdout
        recap = re.findall(r"(?m)^(\S+) +: ok=\d+ +changed=(\d+) .* failed=(\d+)", said)
        return said, {name: (changed != "0", failed != "0") for name, changed, failed in recap}

    return play


def test_a_rollout_previews_changes_once_and_stops_at_the_first_failure(machines, deb, tmp_path):
    guests = {"good": machines(bare=True), "other-gpus": machines("h200", bare=True), "later": machines(bare=True)}
    play, layouts = fleet(guests, tmp_path, migd_package=str(deb)), tmp_path / "layouts.yaml"
    good = guests["good"]
    assert play("--check", "--limit=good")[1] == {"good": (True, False)}
    said, recap = play()
    assert recap == {"good": (True, False), "other-gpus": (True, True)}
    assert "use 2g.35gb" in said
    assert (good.slices(), good.path("/etc/migd/config.yaml").read_text()) == (6, LAYOUTS)
    assert not guests["other-gpus"].path("/etc/migd/config.yaml").exists()
    assert not guests["later"].path("/usr/bin/migd").exists()
    assert play("--limit=good")[1] == {"good": (False, False)}

    layouts.write_text(LAYOUTS.replace("2g.10gb: 3", "7g: 1"))
    said, recap = play("--check", "--diff", "--limit=good")
    assert (recap, good.slices(), "thirds: 2 to create, 6 to destroy" in said) == ({"good": (True, False)}, 6, True)
    good.holder("training", "0 0")
    assert play("--limit=good")[1] == {"good": (False, True)}
    assert good.path("/etc/migd/config.yaml").read_text() == LAYOUTS


def test_a_roll_that_leaves_a_busy_gpu_to_the_daemon_is_no_failure(node, deb, tmp_path):
    play, conf = fleet({"node": node}, tmp_path, migd_package=str(deb)), node.path("/etc/migd.conf")
    node.settle("all-balanced", "MIGD_ROLLING=no")
    wanted = conf.read_text().replace("all-balanced", "thirds")
    node.holder("training", "0 4")
    said, recap = play("-e", "migd_rolling=true")
    assert (recap, "A roll to thirds is in progress" in said) == ({"node": (True, False)}, True)
    assert (node.slices(), node.active("training")) == (4 + 3, True)
    assert conf.read_text() == wanted
    assert "MIGD_ROLLING=yes" in node.sh("cat /etc/migd.conf.d/*.conf")
    assert play("-e", "migd_rolling=true")[1] == {"node": (False, False)}

    node.sh("systemctl stop training")
    eventually(lambda: node.slices() == 6)
    said, recap = play()
    assert (recap, "is in progress" in said) == ({"node": (True, False)}, False)
    assert conf.read_text() == wanted
    assert node.sh("ls -A /etc/migd.conf.d") == ""


def test_a_switch_that_fails_saves_nothing(node, deb, tmp_path):
    play, everything = fleet({"node": node}, tmp_path, migd_package=str(deb)), "grep -r '' /etc/migd*"
    node.write("/etc/migd/hooks.yaml", "{version: v1, hooks: {apply-start: [{command: /bin/false}]}}")
    before = node.sh(everything)
    said, recap = play("-e", "migd_rolling=true")
    assert "migd switch failed" in said
    assert recap["node"][1]
    assert node.sh(everything) == before
    assert node.slices() == 8


def test_a_trial_leaves_a_node_that_it_harms_as_it_was_and_never_changes_the_selected_label(node, deb, tmp_path):
    play, everything = fleet({"node": node}, tmp_path, migd_package=str(deb), migd_trial=0), "grep -r '' /etc/migd*"
    node.write("/etc/migd/hooks.yaml", "{version: v1, hooks: {verify: [{command: /bin/false}]}}")
    before = node.sh(everything)
    said, recap = play()
    assert "has failed its trial" in said
    assert recap == {"node": (True, True)}
    assert node.slices() == 8

    (tmp_path / "layouts.yaml").write_text(LAYOUTS + "---\n" + LAYOUTS.replace("thirds", "all-balanced"))
    assert "a trial cannot change all-balanced" in play()[0]
    assert node.sh(everything) == before


def test_a_drop_in_that_selects_another_label_fails_the_node_even_in_check_mode(node, deb, tmp_path):
    play = fleet({"node": node}, tmp_path, migd_package=str(deb))
    node.write("/etc/migd.conf.d/90-node.conf", "MIGD_SELECTED_CONFIG=all-balanced\n")
    said, recap = play("--check")
    assert recap["node"][1]
    assert "/etc/migd.conf.d/90-node.conf:1 selects all-balanced" in said


def test_the_fleets_template_is_checked_and_a_nodes_own_drop_in_outranks_it(node, deb, tmp_path):
    template = tmp_path / "fleet.conf.j2"
    play = fleet({"node": node}, tmp_path, migd_package=str(deb), migd_conf=str(template))
    node.write("/etc/migd.conf.d/90-node.conf", "MIGD_IGNORE_GPUS=0\n")
    template.write_text("MIGD_IGNORE_GPUS=\nMIGD_CONFIG_FILE=/srv/{{ inventory_hostname }}/layouts.yaml\n")
    assert play()[1] == {"node": (True, False)}
    assert node.slices() == 4 + 3
    assert node.path("/srv/node/layouts.yaml").read_text() == LAYOUTS
    assert not node.path("/etc/migd/config.yaml").exists()
    assert play()[1] == {"node": (False, False)}

    before = node.sh("cat /etc/migd.conf.d/50-fleet.conf")
    template.write_text("MIGD_DRIFT_ACTION=mend\n")
    said, recap = play()
    assert recap == {"node": (False, True)}
    assert "must be report or repair" in said
    assert node.sh("cat /etc/migd.conf.d/50-fleet.conf") == before


def test_the_layouts_go_into_the_folder_that_the_node_reads(node, deb, tmp_path):
    node.write("/srv/layouts/config.yaml", LAYOUTS.replace("2g.10gb: 3", "7g: 1"))
    node.write("/srv/layouts/site.yml", LAYOUTS.replace("thirds", "halves").replace("2g.10gb: 3", "3g: 2"))
    node.settle("thirds", "MIGD_CONFIG_FILE=/srv/layouts")
    play = fleet({"node": node}, tmp_path, migd_package=str(deb))
    assert play()[1] == {"node": (True, False)}
    assert node.slices() == 6
    assert play("-e", "migd_label=halves")[1] == {"node": (True, False)}
    assert node.slices() == 4


@pytest.mark.parametrize("source", ["archive", "git"])
def test_the_collection_installs_and_rolls_a_layout_out(machines, deb, tmp_path, source):
    tree = tmp_path / "tree"
    shutil.copytree(REPOSITORY / "ansible", tree / "ansible", symlinks=True)
    if source == "archive":
        assert ansible(tmp_path, "ansible-galaxy", "collection", "build", "ansible", cwd=tree).returncode == 0
        where = tree / f"migd-migd-{migd.__version__}.tar.gz"
    else:
        commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
        subprocess.run(commit, shell=True, cwd=tree, check=True)
        where = f"git+file://{tree}"
    assert ansible(tmp_path, "ansible-galaxy", "collection", "install", "--offline", where).returncode == 0
    shutil.rmtree(tree)

    guest = machines(bare=True)
    assert fleet({"node": guest}, tmp_path, "migd.migd.rollout", migd_package=str(deb))()[1] == {"node": (True, False)}
    assert guest.slices() == 6
    (tmp_path / "site.yml").write_text("[{hosts: gpu, roles: [migd.migd.migd]}]")
    assert fleet({"node": guest}, tmp_path, tmp_path / "site.yml", migd_package=str(deb))()[1] == {
        "node": (False, False)
    }


def test_ansible_lint_accepts_the_collection(tmp_path):
    shutil.copytree(REPOSITORY / "ansible", tmp_path / "ansible", symlinks=True)
    assert ansible(tmp_path, "ansible-lint", "--offline", "--strict", cwd=tmp_path / "ansible").returncode == 0
