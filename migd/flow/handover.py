"""What an administrator has to change in systemd, so that migd takes nvidia-mig-manager's place."""

from migd.edges import rival
from migd.edges.host import Host
from migd.edges.systemd import RIVAL

_DAEMON = "migd.service"
# Whoever required the old service wanted its layout. Requiring the daemon would restart them with each upgrade.
_GATE = "migd-ready.service"
_HARD = ("Requires", "Requisite", "BindsTo", "PartOf")
# The old service's own unit names these, and so does migd's.
_USUAL = ("nvidia-persistenced.service", "nvidia-fabricmanager.service", "nvidia-gpu-reset.target")
_ENABLED_IN = ("multi-user.target.wants", "nvidia-gpu-reset.target.wants")  # `systemctl disable` removes these


def unit_changes(host: Host) -> list[str]:
    """One sentence for each line or link that ties another unit to the old service."""
    lines = rival.lines_naming_it(host)
    links = [each for each in rival.links_to_it(host) if each.path.parent.name not in _ENABLED_IN]
    requiring = {each.unit for each in lines if each.key in _HARD}
    requiring |= {each.unit for each in links if each.path.parent.suffix == ".requires"}
    changes = []
    for line in lines:
        ours = _GATE if line.unit in requiring and line.key in (*_HARD, "After") else _DAEMON
        old = line.value.split()
        new = [ours if each == RIVAL else each for each in old]
        changes.append(
            f"{line.unit}: in {line.path}:{line.number}, "
            f"change `{line.key}={' '.join(old)}` to `{line.key}={' '.join(new)}`{_how_to_edit(host, line)}"
        )
    for link in links:
        relation = f"Requires={_GATE}` and `After={_GATE}" if link.unit in requiring else f"Wants={_DAEMON}"
        changes.append(f"{link.unit}: remove the link {link.path}, and give the unit `{relation}`")
    for line in rival.lines_added_to_it(host):
        if others := " ".join(each for each in line.value.split() if each not in _USUAL):
            changes.append(
                f"{others}: {line.path}:{line.number} ties the old service to this; "
                f"if that is still needed, add `{line.key}={others}` with `systemctl edit migd`"
            )
    return changes


def _how_to_edit(host: Host, line: rival.Line) -> str:
    """A drop-in can add a dependency but not take one away, and an upgrade would undo an edit of a package's file."""
    if line.path.is_relative_to(host.path("/etc")):
        return ""
    if line.path.suffix == ".conf":
        return f", in a copy at /etc/systemd/system/{line.path.parent.name}/{line.path.name}"
    return f", with `systemctl edit --full {line.unit}`"


def last_commands(host: Host) -> list[str]:
    """Disabling is not enough, since systemd starts a disabled unit for any other that depends on it."""
    unit = rival.unit_file(host)
    commands = [f"systemctl disable {RIVAL}"] if unit else []
    if unit and unit.is_relative_to(host.path("/etc")):
        commands.append(f"mv {unit} {unit}.old")  # the mask is a link in this very place
    return [*commands, f"systemctl mask {RIVAL}", "systemctl reload migd"]
