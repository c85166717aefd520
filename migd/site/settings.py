"""The settings of the conf and its drop-ins, for which the last good ones stand in while there is a mistake."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from migd.core.errors import BadInput, Trouble
from migd.core.ranking import Line, Source, combine
from migd.core.settings import CONF, ENVIRONMENT, Settings
from migd.formats import conf
from migd.state import cluster as stored_cluster
from migd.state import store
from migd.state.settings import LastGoodSettings, Mistakes
from migd.system import trust
from migd.system.host import Host

Environment = Mapping[str, str]

_ROOTS_PATHS = ("driver_root", "kubeconfig", "metrics_file")


def is_privileged(host: Host) -> bool:
    return host.simulated or os.geteuid() == 0


class Confs:
    """One reading of the conf and its drop-ins."""

    def __init__(self, host: Host, paths: Sequence[Path], read: Callable[[Path], bytes]) -> None:
        self._host = host
        self._as_written = [self._source(path, read) for path in paths]

    def _source(self, path: Path, read: Callable[[Path], bytes]) -> Source:
        is_conf = path == self._host.path(CONF)
        try:
            data = b"" if is_conf and not os.path.lexists(path) else read(path)
            source = conf.read_file(str(path), data, is_drop_in=not is_conf)
        except BadInput as error:
            with suppress(OSError):
                if os.path.isfile(path) and not os.path.getsize(path):  # which needs no right to read it
                    return Source(str(path), is_blank=True)
            return Source(str(path), problems=(str(error),), trouble=error.trouble, is_lost=True)
        is_masked = source.is_blank and not is_conf and not os.path.isfile(path)  # by a link to /dev/null
        return Source(str(path)) if is_masked else source

    @cached_property
    def stored(self) -> list[Line] | None:
        """It is read only beside a mistake or a blank file, since checking it would slow every command's start."""
        return store.load(self._host, LastGoodSettings).lines

    @property
    def blank(self) -> list[str]:
        return [source.file for source in self._as_written if source.is_blank]

    @cached_property
    def _emptied(self) -> dict[str, str]:
        """The mistake of each blank file that had settings."""
        found = {}
        for file in self.blank:
            if keys := dict.fromkeys(line.key for line in self.stored or () if line.file == file):
                state = "empty or missing" if file == str(self._host.path(CONF)) else "empty"
                found[file] = (
                    f"{file} is {state}, and had {', '.join(keys)}; "
                    "put that back, or run `systemctl reload migd` or `migd switch` to do without"
                )
        return found

    def settings(self, *environments: Environment) -> Settings:
        sources = [
            replace(source, problems=(self._emptied[source.file],), is_lost=True)
            if source.file in self._emptied
            else source
            for source in self._as_written
        ]
        sources += map(conf.read_environment, environments)
        stored = self.stored if any(source.problems for source in sources) else None
        return self._finished(replace(combine(sources, stored), emptied=self._emptied))

    def daemons(self, environment: Environment) -> Settings:
        """That a user may not read a file is no mistake in it. Root's last run tells what it has."""
        settings = self.settings(environment)
        denied = [source.problems[0] for source in self._as_written if source.trouble is Trouble.DENIED]
        if not denied or is_privileged(self._host) or self.stored is None:
            return settings
        seen = [problem for problem in settings.problems if problem not in denied]
        problems = dict.fromkeys([*store.load(self._host, Mistakes).in_settings, *seen])
        return replace(settings, problems=tuple(problems), trouble=Trouble.OTHER)

    def as_written(self, environment: Environment) -> Settings:
        """With no stored value."""
        return self._finished(combine([*self._as_written, conf.read_environment(environment)]))

    def _finished(self, settings: Settings) -> Settings:
        return _with_node_label(self._host, _without_untrusted_paths(self._host, settings))

    def store(self, environment: Environment, accepting: bool) -> None:
        """Make these the last good settings if they have no mistake. If `accepting`, an emptied file is none."""
        sources = [*self._as_written, conf.read_environment(environment)]
        if self._emptied and not accepting:
            return
        if not any(source.problems for source in sources):
            lines = [line for source in sources for line in source.lines if self._may_store(line)]
            store.save(self._host, LastGoodSettings(lines))
        elif self._emptied:
            lines = [line for line in self.stored or () if line.file not in self._emptied]
            store.save(self._host, LastGoodSettings(lines))

    def _may_store(self, line: Line) -> bool:
        """Root believes a stored line, whatever has become of its file."""
        if self._host.runs_hooks and line.file and line.name in (*_ROOTS_PATHS, "hooks_file"):
            with suppress(OSError):
                return not trust.weak_part(line.file)
            return False
        return True


def _without_untrusted_paths(host: Host, chosen: Settings) -> Settings:
    """Whoever may write the conf may choose a layout, but not what root loads or writes."""
    for name in _ROOTS_PATHS:
        if host.runs_hooks and name in chosen.files and name not in chosen.kept and getattr(chosen, name):
            try:
                trust.require(chosen.files[name], f"for the setting MIGD_{name.upper()}")
            except BadInput as error:
                unset: dict[str, Any] = {name: ""}
                chosen = replace(chosen, **unset, warnings=(*chosen.warnings, str(error)))
    return chosen


def _with_node_label(host: Host, chosen: Settings) -> Settings:
    """The environment outranks the node's label, and the label outranks the conf."""
    label = stored_cluster.node_label(host, chosen)
    if not label.value or chosen.origins.get("selected_config") == ENVIRONMENT:
        return chosen
    sources = {name: file for name, file in chosen.files.items() if name != "selected_config"}
    origins = {**chosen.origins, "selected_config": f"{stored_cluster.LABEL_SOURCE} {label.key}"}
    return replace(chosen, selected_config=label.value, origins=origins, files=sources)
