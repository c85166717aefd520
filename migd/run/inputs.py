"""What the administrator wrote: the conf, the labels, the hooks, and the selection that they add up to."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from migd.core import labels, settings
from migd.core.entries import Labels
from migd.core.errors import BadInput, MigdError, refuse
from migd.core.settings import CONF, CONFIG_FILE, ENVIRONMENT, HOOKS_FILE, Settings
from migd.formats import conf, config
from migd.formats import hooks as hooks_format
from migd.formats.conf import NAMES
from migd.formats.hooks import Hooks
from migd.state import cluster as stored_cluster
from migd.state import store
from migd.state.node import daemon_environment, load_last_good, running_daemon
from migd.system import files, procfs, trust
from migd.system.host import Host

Stamps = tuple[files.Stamp | None, ...]


def load_settings(host: Host, *environments: Mapping[str, str]) -> settings.Settings:
    path = host.path(settings.CONF)
    try:
        chosen = conf.parse(_read_conf(host), str(path), *environments)
        return _with_node_label(host, _without_untrusted_paths(host, chosen))
    except BadInput as error:
        return replace(conf.parse(b"", str(path), *environments), problems=(str(error),))


def _without_untrusted_paths(host: Host, chosen: settings.Settings) -> settings.Settings:
    """Whoever may write the conf may choose a layout, but not what root loads or writes."""
    for name in ("driver_root", "kubeconfig", "metrics_file"):
        if host.runs_hooks and chosen.origins.get(name, settings.ENVIRONMENT) != settings.ENVIRONMENT:
            try:
                trust.require(host.path(settings.CONF), f"for the setting MIGD_{name.upper()}")
            except BadInput as error:
                unset: dict[str, Any] = {name: ""}
                chosen = replace(chosen, **unset, warnings=(*chosen.warnings, str(error)))
    return chosen


def _with_node_label(host: Host, chosen: settings.Settings) -> settings.Settings:
    """The environment outranks the node's label, and the label outranks the conf."""
    label = stored_cluster.node_label(host, chosen)
    if not label.value or chosen.origins.get("selected_config") == settings.ENVIRONMENT:
        return chosen
    origins = {**chosen.origins, "selected_config": f"{stored_cluster.LABEL_SOURCE} {label.key}"}
    return replace(chosen, selected_config=label.value, origins=origins)


def save_selection(host: Host, label: str) -> None:
    path, old = host.path(settings.CONF), _read_conf(host)
    new = conf.assign(old, str(path), "selected_config", label)
    try:
        if new != old:
            files.write(path, new)
    except OSError as error:
        raise MigdError(f"cannot save {path}: {error.strerror}") from None


def save_own_labels(host: Host, data: bytes) -> None:
    path = host.path(settings.OWN_LABELS)
    try:
        files.write(path, data)
    except OSError as error:
        raise MigdError(f"cannot save {path}: {error.strerror}") from None


def require_writable(host: Host, name: str = settings.CONF) -> None:
    path = host.path(name)
    nearest_folder = next(filter(os.path.exists, Path(os.path.realpath(path)).parents))
    if not os.access(nearest_folder, os.W_OK):
        raise MigdError(f"cannot save {path}: its folder is read-only")


def _read_conf(host: Host) -> bytes:
    path = host.path(settings.CONF)
    return files.read(path) if os.path.exists(path) else b""


def yaml_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix in (".yaml", ".yml"))


def config_paths(host: Host, chosen: settings.Settings) -> list[Path]:
    """Every file or folder that may hold labels, whether or not the first exists."""
    main = host.setting_path(chosen, "config_file", settings.CONFIG_FILE)
    return list(dict.fromkeys([main, *yaml_files(host.path(settings.CONFIG_FOLDER))]))


def hooks_path(host: Host, chosen: settings.Settings) -> Path:
    return host.setting_path(chosen, "hooks_file", settings.HOOKS_FILE)


def expand(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for the YAML files in it."""
    return [file for path in paths for file in (yaml_files(path) if os.path.isdir(path) else [path])]


def file_stamps(host: Host, chosen: settings.Settings) -> Stamps:
    """Differs after any edit of the conf, the layouts or the hooks, and of what is followed in Kubernetes.

    A few stat calls see through renames and symlinks, where inotify would need a watch for each.
    """
    paths = [host.path(settings.CONF), hooks_path(host, chosen), *expand(config_paths(host, chosen))]
    paths += map(host.path, stored_cluster.followed_paths(chosen))
    return tuple(map(files.stamp, paths))


@dataclass(frozen=True)
class Selection:
    """What the daemon is to keep in place."""

    label: str = ""
    source: str = ""
    layout: labels.Layout | None = None
    problem: BadInput | None = None  # why it cannot be used; a mistake in the hooks leaves the layout known
    mode_only: bool = False

    @property
    def fingerprint(self) -> str:
        return self.layout.fingerprint if self.layout else ""


def daemon_settings(host: Host, if_no_daemon: Mapping[str, str] | None = None) -> Settings:
    """As the daemon sees them, whose environment is not this shell's."""
    environment = daemon_environment(host)
    return load_settings(host, (if_no_daemon or {}) if environment is None else environment)


def command_settings(host: Host, shell: Mapping[str, str]) -> Settings:
    """A command is as careful as the daemon, unless its own environment says otherwise."""
    return load_settings(host, _without(daemon_environment(host) or {}, "selected_config"), shell)


def switch_settings(host: Host, shell: Mapping[str, str]) -> Settings:
    """The daemon has to keep what a switch makes, so its environment outranks the shell's."""
    shell = _without(shell, "selected_config", "config_file", "mode_only")
    return load_settings(host, shell, daemon_environment(host) or {})


def _without(environment: Mapping[str, str], *names: str) -> dict[str, str]:
    return {key: value for key, value in environment.items() if NAMES.get(key) not in names}


def load_labels(host: Host, settings: Settings, file: str = "") -> Labels:
    """The labels of one file, or else those of the node's own files and its ConfigMap."""
    if file or settings.config_file == "-":
        return read_labels([file or "-"])
    paths = config_paths(host, settings)
    if settings.config_file in ("", CONFIG_FILE) and not os.path.lexists(paths[0]):
        del paths[0]
    return config.parse([*_read_files(map(str, paths)), *_configmap_files(host, settings)])


def read_labels(names: Iterable[str]) -> Labels:
    """Of files that are named on the command line."""
    return config.parse(_read_files(names, named=True))


def _read_files(names: Iterable[str], named: bool = False) -> list[tuple[str, bytes]]:
    """`-` is standard input, and a folder stands for the YAML files in it."""
    found = []
    for name in names:
        if os.path.isdir(name):
            found += [(str(path), files.read(path)) for path in yaml_files(Path(name))]
        else:
            found.append(("<stdin>" if name == "-" else name, files.read(name, named)))
    return found


def _configmap_files(host: Host, settings: Settings) -> list[tuple[str, bytes]]:
    stored = stored_cluster.configmap_files(host, settings)
    return [(name, text.encode(errors="replace")) for name, text in stored.items()]


def load_hooks(host: Host, settings: Settings, file: str = "") -> Hooks:
    """Those of one file, or else the node's own."""
    path = Path(file) if file else hooks_path(host, settings)
    if not file and settings.hooks_file in ("", HOOKS_FILE) and not os.path.lexists(path):
        return {}
    if host.runs_hooks:
        if not file and settings.origins.get("hooks_file", ENVIRONMENT) != ENVIRONMENT:
            trust.require(host.path(CONF), "which names a hooks file")
        trust.require(path, "a hooks file")
    return hooks_format.parse(str(path), files.read(path))


def load_selection(host: Host, settings: Settings) -> Selection:
    """Never raises. `settings` must be the daemon's."""
    label, source = settings.selected_config, settings.origins.get("selected_config", "")
    problems, layout = list(settings.problems), None
    if settings.blank and not label and not problems and load_last_good(host).selected:
        problems.append(f"{host.path(CONF)} is empty or missing")  # commenting a selection out is what removes it
    try:
        if label:
            require_daemon_sees(host, expand(config_paths(host, settings)))
            found = labels.find(label, load_labels(host, settings), source)
            require_definition(host, found)
            layout = None if problems else found
            require_daemon_sees(host, [hooks_path(host, settings)])
            load_hooks(host, settings)
    except BadInput as error:
        problems += str(error).split("\n")
        if stored_cluster.followed_configmap(settings) and not stored_cluster.configmap_files(host, settings):
            trouble = store.load(host, stored_cluster.WatchTrouble).configmap
            problems.append(trouble or f"migd has no layouts from the ConfigMap {settings.configmap}")
    try:
        refuse(problems)
    except BadInput as error:
        return Selection(label, source, layout, error, settings.mode_only)
    return Selection(label, source, layout, None, settings.mode_only)


def require_daemon_sees(host: Host, paths: Iterable[Path]) -> None:
    """A command is not sandboxed, so it would find all well with a file that the daemon cannot read at boot."""
    running = running_daemon(host)
    for path in paths:
        if running and not procfs.sees(host, running.process.partition(":")[0], path):
            raise BadInput(
                f"the daemon's sandbox hides {os.path.realpath(path)}; move the file below /etc/migd, "
                "or widen the sandbox with `systemctl edit migd`"
            )


def require_definition(host: Host, layout: labels.Layout) -> None:
    """A file that overrode a built-in label must not hand over to it by being lost or emptied."""
    if layout.entries is not None:
        return
    last = load_last_good(host)
    if not (last.selected and last.from_file and last.label.lower() == layout.label):
        return
    if os.path.exists(last.file) and config.parse(_read_files([last.file])):
        return  # the label was taken out of the file on purpose
    if config.parse([each for each in _configmap_files(host, daemon_settings(host)) if each[0] == last.file]):
        return  # or out of the ConfigMap
    raise BadInput(
        f"{last.file or 'the file'}, which defined {layout.label}, is empty or missing; "
        f"`migd switch {layout.label}` or `systemctl reload migd` selects the built-in layout instead"
    )
