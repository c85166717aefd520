"""Moving in: the files, the selection and the changes to units that let migd take over without changing a GPU."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from migd.core import labels, settings
from migd.core.entries import Labels
from migd.core.errors import BadInput, Impossible, MigdError, quote, refuse
from migd.core.frozen import frozen
from migd.core.model import Gpu
from migd.core.planner import plan_node
from migd.core.settings import MIG_MANAGER_FILES, MIG_MANAGER_FOLDER
from migd.edit import mig_manager
from migd.edit.unit_files import UnitLine
from migd.formats import config, export
from migd.formats import hooks as hooks_format
from migd.formats.hooks import Hook, Hooks
from migd.site import inputs
from migd.state import names as stored_names
from migd.state.journal import Journal
from migd.system import files, log, trust
from migd.system.host import Host
from migd.system.systemd import MIG_MANAGER

LIVE_LABEL = "imported"

# Every release's hooks have this form: one function of hooks.sh, which may be given the label.
_STOCK_CALL = re.compile(
    r"""(source|\.) +\S*hooks\.sh *(;|&&) *[\w-]+( +"?\$\{?MIG_PARTED_SELECTED_CONFIG\}?"?)?( *; *refresh-cdi)? *;?"""
)

Observe = Callable[[], Sequence[Gpu]]
Files = dict[Path, bytes]

_DAEMON = "migd.service"
# Whoever required the old service wanted its layout. Requiring the daemon would restart them with each upgrade.
_GATE = "migd-ready.service"
_HARD = ("Requires", "Requisite", "BindsTo", "PartOf")
# The old service's own unit names these, and so does migd's.
_USUAL = ("nvidia-persistenced.service", "nvidia-fabricmanager.service", "nvidia-gpu-reset.target")
_ENABLED_IN = ("multi-user.target.wants", "nvidia-gpu-reset.target.wants")  # `systemctl disable` removes these


@frozen
class Takeover:
    label: str
    mode_only: bool
    files: Files
    from_mig_manager: bool  # else there was nothing to take over but the GPUs as they are


def prepare(host: Host, observe: Observe) -> Takeover:
    """Only reads."""
    seen = inputs.Inputs(host).daemon_settings  # this shell's variables may name the old files
    refuse(seen.problems)
    if Journal(host).gpus:
        advice = "`systemctl restart migd` puts it back, and `migd apply -c LABEL` finishes it"
        raise MigdError(f"a run of migd has left a GPU half done; {advice}; then import again")
    layouts = {path: files.read(path) for path in inputs.expand(inputs.config_paths(host, seen)) if path.exists()}
    new: Files = {}
    label, from_mig_manager = None, mig_manager.installed(host)
    mode_only = False
    if from_mig_manager:
        theirs = mig_manager.environment(host)
        with suppress(ValueError):
            mode_only = settings.boolean(theirs.get("MIG_PARTED_MODE_CHANGE_ONLY", ""))
        their_config = theirs.get("MIG_PARTED_CONFIG_FILE") or f"{MIG_MANAGER_FOLDER}/config.yaml"
        if custom := _custom_config(host, their_config):
            main = host.setting_path(seen, "config_file", settings.CONFIG_FILE)
            new[main] = layouts[main] = custom
        if hooks := _site_hooks(host, theirs.get("MIG_PARTED_HOOKS_FILE") or f"{MIG_MANAGER_FOLDER}/hooks.yaml"):
            new[inputs.hooks_path(host, seen)] = export.render(hooks_format.document(hooks)).encode()
        if their_config in MIG_MANAGER_FILES or custom is not None:
            label = _label_in_place(
                theirs.get("MIG_PARTED_SELECTED_CONFIG") or "all-disabled", mode_only, layouts, observe
            )
    elif seen.selected_config not in ("", LIVE_LABEL):
        # Adopting the GPUs would replace a label that may name slices, and services may be bound to those.
        raise BadInput(
            f"there is nothing to import: nvidia-mig-manager is not installed, and migd has "
            f"{quote(seen.selected_config)} selected already; `migd export --pins` writes the present layout down"
        )
    else:
        log.info("nvidia-mig-manager is not installed, so there is only the GPUs' present layout to adopt")

    if label is None:
        label, path = LIVE_LABEL, host.path(f"{settings.CONFIG_FOLDER}/{LIVE_LABEL}.yaml")
        new[path] = _present_layout(host, observe())
        _parse(layouts | {path: new[path]})  # another file may have a label of that name
    if taken := [str(path) for path, data in new.items() if path.exists() and files.read(path) != data]:
        raise BadInput(f"not overwriting {', '.join(taken)}; move that away and import again")
    return Takeover(label, mode_only, new, from_mig_manager)


def carry_out(host: Host, takeover: Takeover) -> None:
    """The selection comes last, so that a running daemon never sees it without its files."""
    host.require_root("write to /etc")
    for path, data in takeover.files.items():
        files.write(path, data)
    inputs.Inputs(host).save_selection(takeover.label, mode_only=takeover.mode_only)


def _parse(layouts: Files) -> Labels:
    return config.parse([(str(path), data) for path, data in layouts.items()])


def _custom_config(host: Host, name: str) -> bytes | None:
    """The config, unless it is gone, or is the package's own and holds only labels that migd has built in."""
    path, stock = host.path(name), name in MIG_MANAGER_FILES
    if not path.exists():
        if not stock:
            log.warning(f"{path}, the old service's config, is gone; keeping the GPUs' present layout")
        return None
    data = files.read(path)
    known = _parse({path: data})
    linked_elsewhere = Path(os.path.realpath(path)) not in map(host.path, MIG_MANAGER_FILES)
    if stock and not linked_elsewhere and all(map(labels.is_builtin, known)):
        log.info(f"leaving out {path}: that package regenerates it, and migd has its labels built in")
        return None
    return data


def _site_hooks(host: Host, name: str) -> Hooks:
    """All but those that call the package's hooks.sh, whose work migd does itself."""
    path = host.path(name)
    if not path.exists():
        if name not in MIG_MANAGER_FILES:
            log.warning(f"{path}, the old service's hooks file, is gone; importing no hooks")
        return {}
    if host.runs_hooks:
        trust.require(path, "a hooks file")
    kept: Hooks = {}
    for point, listed in hooks_format.parse(str(path), files.read(path)).items():
        for hook in listed:
            named = _paths_in(hook)
            if f"{MIG_MANAGER_FOLDER}/hooks.sh" not in named:
                if any(name.startswith(MIG_MANAGER_FOLDER) for name in named):
                    log.warning(
                        f"an {point.value} hook uses {MIG_MANAGER_FOLDER}; "
                        "move its files before you remove that package"
                    )
                kept.setdefault(point, []).append(hook)
            elif hook.args and _STOCK_CALL.fullmatch(hook.args[-1].strip()):
                log.info(f"leaving out the stock {point.value} hook; units added to hooks.sh belong in MIGD_STOP_UNITS")
            else:
                whole = " ".join(map(quote, (hook.command, *hook.args)))
                log.warning(f"leaving out a changed stock {point.value} hook; add what is your own by hand: {whole}")
    return kept


def _paths_in(hook: Hook) -> set[str]:
    """Each word of a hook, as the file that it would name."""
    words = re.split(r"""[\s;&|'"]+""", " ".join((hook.command, *hook.args)))
    return {os.path.normpath(os.path.join(hook.workdir or "/", word)) for word in words}


def _label_in_place(label: str, mode_only: bool, layouts: Files, observe: Observe) -> str | None:
    """The old service's label, unless it cannot be used or would change a GPU."""
    known = _parse(layouts)
    try:
        layout = labels.find(label, known, MIG_MANAGER)
    except BadInput as error:
        # The stock hooks save the label of any `apply`, but not the file that it came from.
        log.warning(f"{error}\nthe old service's config cannot supply {quote(label)}; keeping the GPUs' present layout")
        return None
    try:
        gpus = observe()
    except MigdError as error:
        log.warning(f"cannot check that {layout.label} is in place: {error}")
        return layout.label
    try:
        selected = layout.select(gpus)
        if not plan_node(gpus, selected.modes_only() if mode_only else selected).changes:
            return layout.label
    except Impossible as error:
        log.warning(str(error))
    log.warning(f"the GPUs are not as {layout.label} says; selecting their present layout, so that nothing changes")
    return None


def _present_layout(host: Host, gpus: Sequence[Gpu]) -> bytes:
    """A config of the GPUs as they are. It pins the placements, since MIG UUIDs depend on them."""
    if all(gpu.mode is None or gpu.fault for gpu in gpus):
        raise BadInput("there is no layout to adopt, as migd can reach no GPU with MIG here")
    named = stored_names.named_slices(host, stored_names.CurrentNames)
    data = export.render(export.document({LIVE_LABEL: export.current(gpus, pins=True, named=named)})).encode()
    notes = export.inexpressible(gpus, pins=True)
    layout = labels.find(LIVE_LABEL, config.parse([(LIVE_LABEL, data)]))
    if plan_node(gpus, layout.select(gpus)).changes:
        raise MigdError("\n".join([*notes, "settle that first, so that migd has nothing to change"]))
    for note in notes:
        log.warning(note)
    return data


def unit_changes(host: Host) -> list[str]:
    """One sentence for each line or link that ties another unit to the old service."""
    lines = mig_manager.lines_naming_it(host)
    links = [link for link in mig_manager.links_to_it(host) if link.path.parent.name not in _ENABLED_IN]
    requiring = {line.unit for line in lines if line.key in _HARD}
    requiring |= {link.unit for link in links if link.path.parent.suffix == ".requires"}
    changes = []
    for line in lines:
        ours = _GATE if line.unit in requiring and line.key in (*_HARD, "After") else _DAEMON
        old = line.value.split()
        new = [ours if unit == MIG_MANAGER else unit for unit in old]
        changes.append(
            f"{line.unit}: in {line.path}:{line.number}, "
            f"change `{line.key}={' '.join(old)}` to `{line.key}={' '.join(new)}`{_how_to_edit(host, line)}"
        )
    for link in links:
        relation = f"Requires={_GATE}` and `After={_GATE}" if link.unit in requiring else f"Wants={_DAEMON}"
        changes.append(f"{link.unit}: remove the link {link.path}, and give the unit `{relation}`")
    for line in mig_manager.lines_added_to_it(host):
        if others := " ".join(unit for unit in line.value.split() if unit not in _USUAL):
            changes.append(
                f"{others}: {line.path}:{line.number} ties the old service to this; "
                f"if that is still needed, add `{line.key}={others}` with `systemctl edit migd`"
            )
    return changes


def _how_to_edit(host: Host, line: UnitLine) -> str:
    """A drop-in can add a dependency but not take one away, and an upgrade would undo an edit of a package's file."""
    if line.path.is_relative_to(host.path("/etc")):
        return ""
    if line.path.suffix == ".conf":
        return f", in a copy at /etc/systemd/system/{line.path.parent.name}/{line.path.name}"
    return f", with `systemctl edit --full {line.unit}`"


def last_commands(host: Host) -> list[str]:
    """Disabling is not enough, since systemd starts a disabled unit for any other that depends on it."""
    unit = mig_manager.unit_file(host)
    commands = [f"systemctl disable {MIG_MANAGER}"] if unit else []
    if unit and unit.is_relative_to(host.path("/etc")):
        commands.append(f"mv {unit} {unit}.old")  # the mask is a link in this very place
    return [*commands, f"systemctl mask {MIG_MANAGER}", "systemctl reload migd"]
