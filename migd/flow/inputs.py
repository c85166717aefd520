"""Loading what the administrator wrote: settings, labels, hooks and the selection."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from migd.core import labels
from migd.core.entries import Labels
from migd.core.errors import BadInput, refuse
from migd.core.hooks import Hooks
from migd.core.settings import CONF, CONFIG_FILE, ENVIRONMENT, HOOKS_FILE, Settings
from migd.edges import conf, files, kubestore, procfs, store, trust
from migd.edges.host import Host
from migd.flow import recall
from migd.formats import config
from migd.formats import hooks as hooks_format
from migd.formats.conf import NAMES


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
    environment = recall.daemon_environment(host)
    return conf.load_settings(host, (if_no_daemon or {}) if environment is None else environment)


def command_settings(host: Host, shell: Mapping[str, str]) -> Settings:
    """A command is as careful as the daemon, unless its own environment says otherwise."""
    return conf.load_settings(host, _without(recall.daemon_environment(host) or {}, "selected_config"), shell)


def switch_settings(host: Host, shell: Mapping[str, str]) -> Settings:
    """The daemon has to keep what a switch makes, so its environment outranks the shell's."""
    shell = _without(shell, "selected_config", "config_file", "mode_only")
    return conf.load_settings(host, shell, recall.daemon_environment(host) or {})


def _without(environment: Mapping[str, str], *names: str) -> dict[str, str]:
    return {key: value for key, value in environment.items() if NAMES.get(key) not in names}


def load_labels(host: Host, settings: Settings, file: str = "") -> Labels:
    """The labels of one file, or else those of the node's own files and its ConfigMap."""
    if file or settings.config_file == "-":
        return read_labels([file or "-"])
    paths = conf.config_paths(host, settings)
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
            found += [(str(path), files.read(path)) for path in conf.yaml_files(Path(name))]
        else:
            found.append(("<stdin>" if name == "-" else name, files.read(name, named)))
    return found


def _configmap_files(host: Host, settings: Settings) -> list[tuple[str, bytes]]:
    stored = kubestore.configmap_files(host, settings)
    return [(name, text.encode(errors="replace")) for name, text in stored.items()]


def load_hooks(host: Host, settings: Settings, file: str = "") -> Hooks:
    """Those of one file, or else the node's own."""
    path = Path(file) if file else conf.hooks_path(host, settings)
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
    if settings.blank and not label and not problems and recall.last_good(host).selected:
        problems.append(f"{host.path(CONF)} is empty or missing")  # commenting a selection out is what removes it
    try:
        if label:
            require_daemon_sees(host, conf.expand(conf.config_paths(host, settings)))
            found = labels.find(label, load_labels(host, settings), source)
            require_definition(host, found)
            layout = None if problems else found
            require_daemon_sees(host, [conf.hooks_path(host, settings)])
            load_hooks(host, settings)
    except BadInput as error:
        problems += str(error).split("\n")
        if kubestore.followed_configmap(settings) and not kubestore.configmap_files(host, settings):
            trouble = store.load(host, kubestore.WatchTrouble).configmap
            problems.append(trouble or f"migd has no layouts from the ConfigMap {settings.configmap}")
    try:
        refuse(problems)
    except BadInput as error:
        return Selection(label, source, layout, error, settings.mode_only)
    return Selection(label, source, layout, None, settings.mode_only)


def require_daemon_sees(host: Host, paths: Iterable[Path]) -> None:
    """A command is not sandboxed, so it would find all well with a file that the daemon cannot read at boot."""
    running = recall.daemon(host)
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
    last = recall.last_good(host)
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
