"""/etc/migd.conf on disk, and where the files are that it names."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from migd.core import settings
from migd.core.errors import BadInput, MigdError
from migd.edges import files, kubestore, trust
from migd.edges.host import Host
from migd.formats import conf

Stamps = tuple[files.Stamp | None, ...]


def load_settings(host: Host, *environments: Mapping[str, str]) -> settings.Settings:
    path = host.path(settings.CONF)
    try:
        chosen = conf.parse(_read(host), str(path), *environments)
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
    label = kubestore.node_label(host, chosen)
    if not label.value or chosen.origins.get("selected_config") == settings.ENVIRONMENT:
        return chosen
    origins = {**chosen.origins, "selected_config": f"{kubestore.LABEL_SOURCE} {label.key}"}
    return replace(chosen, selected_config=label.value, origins=origins)


def save_selection(host: Host, label: str) -> None:
    path, old = host.path(settings.CONF), _read(host)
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


def _read(host: Host) -> bytes:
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


def stamps(host: Host, chosen: settings.Settings) -> Stamps:
    """Differs after any edit of the conf, the layouts or the hooks, and of what is followed in Kubernetes.

    A few stat calls see through renames and symlinks, where inotify would need a watch for each.
    """
    paths = [host.path(settings.CONF), hooks_path(host, chosen), *expand(config_paths(host, chosen))]
    paths += map(host.path, kubestore.followed_paths(chosen))
    return tuple(map(files.stamp, paths))
