"""Loading what the administrator wrote: settings, labels, hooks and the selection."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from migd.core import labels
from migd.core import settings as conf
from migd.core.entries import Labels
from migd.core.errors import BadInput, refuse
from migd.core.hooks import Hook, Hooks
from migd.core.settings import Settings
from migd.edges import files, process, store
from migd.edges.host import SYSTEM_PATH, Host
from migd.edges.systemd import UNIT_FOLDERS
from migd.formats import config
from migd.formats import hooks as hooks_format

SHIPPED = {
    "cdi": ("post-apply",),
    "slurm": ("drain", "inspect", "post-apply", "undrain"),
    "kubernetes": ("inspect", "pre-apply-mode", "pre-apply-config"),
}


class Selection(NamedTuple):
    """What the daemon is to keep in place."""

    label: str
    source: str
    layout: labels.Layout | None
    error: BadInput | None

    @property
    def fingerprint(self) -> str:
        return self.layout.fingerprint if self.layout else ""


def daemon_environment(host: Host) -> Mapping[str, str] | None:
    """The settings in the running daemon's environment, or None if none is running."""
    daemon = store.load(host, store.DaemonInfo)
    return daemon.environment if process.alive(daemon.process) else None


def config_paths(host: Host, settings: Settings) -> list[Path]:
    """Every file that may hold labels, whether or not the first exists."""
    extra = map(Path, _yaml_files(host.path(conf.CONFIG_FOLDER)))
    return list(dict.fromkeys([host.setting_path(settings, "config_file", conf.CONFIG_FILE), *extra]))


def load_labels(host: Host, settings: Settings, file: str = "") -> Labels:
    """The labels of one file, or else those of the node's own files."""
    if file or settings.config_file == "-":
        return read_labels([file or "-"])
    paths = config_paths(host, settings)
    if settings.config_file in ("", conf.CONFIG_FILE) and not os.path.lexists(paths[0]):
        del paths[0]
    return read_labels(map(str, paths))


def read_labels(names: Iterable[str]) -> Labels:
    """`-` is standard input, and a folder stands for the YAML files in it."""
    found = [file for name in names for file in (_yaml_files(Path(name)) if os.path.isdir(name) else [name])]
    return config.parse([("<stdin>" if file == "-" else file, files.read(file)) for file in found])


def _yaml_files(folder: Path) -> list[str]:
    return sorted(str(path) for path in folder.glob("[!.]*") if path.suffix in (".yaml", ".yml"))


def load_selection(host: Host, settings: Settings) -> Selection:
    label, source = settings.selected_config, settings.origins.get("selected_config", "")
    problems, layout = list(settings.problems), None
    try:
        if label:
            layout = labels.find(label, load_labels(host, settings), source)
            _require_definition(host, settings, layout)
    except BadInput as error:
        problems += str(error).split("\n")
    try:
        refuse(problems)
    except BadInput as error:
        return Selection(label, source, None, error)
    return Selection(label, source, layout, None)


def _require_definition(host: Host, settings: Settings, layout: labels.Layout) -> None:
    """A file that overrode a built-in label must not hand over to it by being emptied or lost."""
    if layout.entries is not None:
        return
    last = store.load(host, store.LastGood)
    if (last.label.lower(), last.selected, last.from_file) == (layout.label, True, True):
        found = [path for path in config_paths(host, settings) if path.exists()]
        if not found or any(not files.read(path).strip() for path in found):
            raise BadInput(
                f"the file that defined {layout.label} is empty or missing; "
                f"`migd switch {layout.label}` selects the built-in layout instead"
            )


def load_hooks(host: Host, settings: Settings, file: str = "") -> Hooks:
    """The site's hooks, after those that ship with migd."""
    hooks = shipped_hooks(host, settings)
    path = Path(file) if file else host.setting_path(settings, "hooks_file", conf.HOOKS_FILE)
    if file or settings.hooks_file not in ("", conf.HOOKS_FILE) or os.path.lexists(path):
        if host.runs_hooks:
            if not file and settings.origins.get("hooks_file", conf.ENVIRONMENT) != conf.ENVIRONMENT:
                files.require_trusted(host.path(conf.CONF), "which names a hooks file")
            files.require_trusted(path, "a hooks file")
        for name, listed in hooks_format.parse(str(path), files.read(path)).items():
            hooks.setdefault(name.value, []).extend(listed)
    return hooks


def shipped_hooks(host: Host, settings: Settings) -> Hooks:
    hooks: Hooks = {}
    for module, names in SHIPPED.items():
        if getattr(settings, module) and (module != "cdi" or _has_container_toolkit(host)):
            for name in names:
                hooks.setdefault(name, []).append(shipped_hook(module, name))
    return hooks


def shipped_hook(module: str, name: str) -> Hook:
    """It finds its modules where this process found them, and nowhere else."""
    start = f"import sys; sys.path[:] = {[*filter(None, sys.path)]!r}; import migd_hooks.{module} as hook; hook.main()"
    return Hook(sys.executable, ("-I", "-c", start, name), (("PATH", SYSTEM_PATH),), "/", module)


def _has_container_toolkit(host: Host) -> bool:
    signs = [f"{folder}/nvidia-cdi-refresh.service" for folder in UNIT_FOLDERS]
    signs += [f"{folder}/nvidia-ctk" for folder in SYSTEM_PATH.split(":")]
    return any(os.path.exists(host.path(sign)) for sign in signs)
