"""What an install or an upgrade does with the conf, the stored state and the enabled units."""

import json

import pytest

from migd import __version__
from tests.guests.gpu_node import REPOSITORY
from tests.guests.releases import NEW_SETTING, Releases

CONF = "/etc/migd.conf"
SHIPPED = (REPOSITORY / "packaging/migd.conf").read_text()
REMOVE = {"deb": "dpkg -r migd", "rpm": "rpm -e migd"}
ENABLED = "systemctl is-enabled migd migd-ready"
each_kind = pytest.mark.parametrize("kind", REMOVE)


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    return Releases(tmp_path_factory)


def conf_as_it_stands(node):
    """The kind, mode, owner and link target of the conf and of what it points to, and its bytes."""
    return node.sh(f"stat -c '%F %a %u:%g %N' {CONF}; stat -Lc '%a %u:%g' {CONF}; sha256sum {CONF}")


def make_conf_the_sites(node, form):
    node.sh(f"chown 0:4 {CONF}; chmod 640 {CONF}")
    if form == "symlink":
        node.sh(f"mv {CONF} /srv/site.conf; ln -s /srv/site.conf {CONF}")


@each_kind
@pytest.mark.parametrize(
    ("old", "form"), [("0.1.0", "file"), ("0.1.0", "symlink"), ("0.2.0", "file"), ("0.3.0", "file")]
)
def test_upgrades_from_each_release_ask_nothing_and_keep_everything(machines, releases, kind, old, form):
    node = machines(bare=True)
    releases.install(node, kind, old)
    node.sh(f"echo MIGD_METRICS_FILE=/run/migd.prom >>{CONF}")  # so that the daemon makes a pass as it stops
    make_conf_the_sites(node, form)
    node.sh("migd switch all-balanced")
    node.says("all-balanced: in place")
    node.sh("migd apply -c all-1g.5gb")
    node.says("all-1g.5gb was applied by hand")

    def kept():
        return conf_as_it_stands(node), node.sh("cat /var/lib/migd/last-good.json"), node.sim()["changes"]

    before = kept()
    for name in ("next",) if old == __version__ else ("this", "next"):  # rpm does not upgrade to the same version
        daemon = node.show("migd", "MainPID")
        said = releases.install(node, kind, name)
        assert ("Configuration file" in said, "scriptlet" in said) == (False, False), said
        assert node.active("migd") and node.show("migd", "MainPID") != daemon
        node.says("all-1g.5gb was applied by hand")
        status = json.loads(node.ask("migd status --json"))
        assert (status["state"], status["label"], node.slices()) == ("manual", "all-balanced", 14)
        assert kept() == before
        assert "Traceback" not in node.log()
        assert "unexpectedly" not in node.log()
    assert node.path("/usr/share/migd/migd.conf").read_text() == SHIPPED + NEW_SETTING

    node.reboot()  # which ends a manual apply, so the selection shows
    node.says("all-balanced: in place")
    assert node.slices() == 8

    node.sh(REMOVE[kind])
    assert not node.path("/usr/share/migd").exists(), node.ask("find /usr/share/migd")
    if kind == "deb":
        releases.install(node, kind, "next")
        assert kept()[0] == before[0]
        node.sh("dpkg -P migd")
        assert node.sh("find /etc /var/lib/systemd -name 'migd*' ! -name migd.service.d") == ""
    else:
        assert "MIGD_SELECTED_CONFIG=all-balanced" in node.sh(f"cat {CONF}.rpmsave")


@each_kind
def test_a_start_by_hand_after_an_upgrade_of_a_disabled_daemon_applies_the_selection(machines, releases, kind):
    node = machines(bare=True)
    node.select("all-balanced")
    releases.install(node, kind, "this")
    node.sh("systemctl disable --now migd")
    cards = node.sim()["cards"]
    cards[0]["instances"].pop()
    node.set_cards(cards)
    releases.install(node, kind, "next")
    assert node.ask(ENABLED).split() == ["disabled"] * 2
    assert not node.active("migd")
    node.sh("systemctl start migd")
    assert node.slices() == 8


def test_apt_takes_this_release_for_an_upgrade(machines, releases):
    node = machines(bare=True)
    releases.install(node, "deb", "0.2.0")
    node.sh("migd switch all-balanced")
    node.path("/root/this.deb").write_bytes(releases.package("deb", "this").read_bytes())
    assert "1 upgraded" in node.sh("apt-get install -y /root/this.deb </dev/null")
    node.says("all-balanced: in place")


@each_kind
@pytest.mark.parametrize("form", ["file", "symlink"])
def test_a_provisioned_conf_is_applied_and_stays(machines, releases, kind, form):
    node = machines(bare=True)
    node.select("all-balanced")
    make_conf_the_sites(node, form)
    before = conf_as_it_stands(node)
    for name in ("this", "next"):
        releases.install(node, kind, name)
        node.says("all-balanced: in place")
        assert (conf_as_it_stands(node), node.slices()) == (before, 8)
    if kind == "deb":
        node.sh("dpkg -r migd")
        releases.install(node, kind, "next")
        assert conf_as_it_stands(node) == before
        node.sh(f"dpkg -P migd; test ! -e {CONF}; test ! -L {CONF}")
        assert node.path("/srv/site.conf").exists() == (form == "symlink")


@each_kind
def test_a_link_to_a_conf_that_is_not_there_yet_stays(machines, releases, kind):
    node = machines(bare=True)
    node.sh(f"ln -s /srv/site.conf {CONF}")
    releases.install(node, kind, "this")
    assert node.sh(f"readlink {CONF}; ls /srv") == "/srv/site.conf"


@each_kind
@pytest.mark.parametrize(("old", "new"), [("0.1.0", "this"), ("this", "next")])
def test_an_upgrade_does_not_bring_a_deleted_conf_back(machines, releases, kind, old, new):
    node = machines(bare=True)
    releases.install(node, kind, old)
    node.sh(f"migd switch all-balanced; rm {CONF}")
    releases.install(node, kind, new)
    assert not node.path(CONF).exists()
    node.reboot()
    assert node.slices() == 8  # the last good layout; the commented conf would have left the GPUs empty


@each_kind
def test_a_fresh_install_gets_the_commented_conf(machines, releases, kind):
    node = machines(bare=True)
    releases.install(node, kind, "this")
    assert (node.path(CONF).read_text(), node.sh(f"stat -c '%a %U' {CONF}")) == (SHIPPED, "644 root")


def test_the_rpm_enables_the_units_against_the_presets_but_only_once(machines, releases):
    node = machines(bare=True)
    node.write("/usr/lib/systemd/system-preset/99-default-disable.preset", "disable *\n")  # as on RHEL
    node.write("/etc/systemd/system-preset/00-early.preset", "disable migd*\n")
    releases.install(node, "rpm", "this")
    assert node.ask(ENABLED).split() == ["enabled"] * 2

    node.sh("rm /etc/systemd/system-preset/00-early.preset; systemctl preset-all")
    assert node.ask(ENABLED).split() == ["enabled"] * 2

    node.sh("systemctl disable --now migd")
    releases.install(node, "rpm", "next")
    assert (node.ask(ENABLED).split(), node.active("migd")) == (["disabled"] * 2, False)
