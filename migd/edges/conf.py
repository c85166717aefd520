"""/etc/migd.conf on disk."""

import os
from collections.abc import Mapping
from dataclasses import replace

from migd.core import settings
from migd.core.errors import BadInput, MigdError
from migd.edges import files
from migd.edges.host import Host
from migd.formats import conf


def load_settings(host: Host, *environments: Mapping[str, str]) -> settings.Settings:
    path = host.path(settings.CONF)
    try:
        return conf.parse(_read(host), str(path), *environments)
    except BadInput as error:
        return replace(conf.parse(b"", str(path), *environments), problems=(str(error),))


def save_selection(host: Host, label: str) -> None:
    path, old = host.path(settings.CONF), _read(host)
    new = conf.assign(old, str(path), "selected_config", label)
    try:
        if new != old:
            files.write(path, new)
    except OSError as error:
        raise MigdError(f"cannot save {path}: {error.strerror}") from None


def require_writable(host: Host) -> None:
    path = host.path(settings.CONF)
    if not os.access(os.path.dirname(os.path.realpath(path)), os.W_OK):
        raise MigdError(f"cannot save {path}: its folder is read-only")


def _read(host: Host) -> bytes:
    path = host.path(settings.CONF)
    return files.read(path) if os.path.exists(path) else b""
