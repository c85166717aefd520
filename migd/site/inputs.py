"""What the administrator wrote: the conf, the labels, the hooks, and the selection that they add up to."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

from migd.core.entries import Labels
from migd.core.errors import BadInput, MigdError, Trouble, errors_of, refuse
from migd.core.frozen import frozen
from migd.core.labels import Layout, find
from migd.core.settings import (
    CONF,
    CONFIG_FILE,
    CONFIG_FOLDER,
    DROP_INS,
    ENVIRONMENT,
    HOOKS_FILE,
    NAMES,
    OWN_LABELS,
    PARSERS,
    Settings,
)
from migd.formats import conf, config
from migd.formats import hooks as hooks_format
from migd.formats.hooks import Hooks
from migd.site.saving import SaveWait, note_rest
from migd.site.saving import Stamps as Stamps
from migd.site.settings import Confs, Environment, is_privileged
from migd.state import cluster as stored_cluster
from migd.state import store
from migd.state.node import DaemonInfo, load_last_good, running_daemon
from migd.state.settings import Mistakes
from migd.system import files, log, process, procfs, trust, unitenv
from migd.system.host import Host
from migd.system.systemd import DAEMON, Systemd

NUMBERED_LABEL = re.compile(r"(.+)-(?:set|undo)([0-9]{1,9})")  # as `set` and `undo` call their labels

# A command checks its request before it waits for the lock, and mostly finds the same bytes once it has that.
_parse_labels = lru_cache(maxsize=1)(config.parse)


@frozen
class Selection:
    """What the daemon is to keep in place."""

    settings: Settings  # the daemon's
    layout: Layout | None = None
    problem: BadInput | None = None  # why it cannot be used, which need not hide the layout
    notes: tuple[str, ...] = ()
    idle_problem: str = ""  # a mistake in the layouts or the hooks while nothing is selected

    @property
    def label(self) -> str:
        return self.settings.selected_config

    @property
    def source(self) -> str:
        return self.settings.origins.get("selected_config", "")

    @property
    def mode_only(self) -> bool:
        return self.settings.mode_only

    @property
    def fingerprint(self) -> str:
        return self.layout.fingerprint if self.layout else ""


class Inputs:
    """One reading of the site's files. Each is read when it is first needed, and not again."""

    def __init__(self, host: Host, daemons: Environment | None = None, if_no_daemon: Environment | None = None) -> None:
        """The daemon gives its own environment as `daemons`. Anybody else finds that out."""
        self.host = host
        self._daemons, self._if_no_daemon = daemons, if_no_daemon or {}
        self._files: dict[Path, bytes] = {}
        self.stamps: Stamps = ()  # of the files, if they were read at rest
        self._still_open: Stamps = ()

    @property
    def unfinished(self) -> list[str]:
        """Of the files that never came to rest, only an empty one is certain not to be finished."""
        empty = [stamp.path for stamp in self._still_open if stamp and not stamp.size]
        return [f"{path} is empty, and still open for writing" for path in empty]

    def read(self, path: Path) -> bytes:
        if path not in self._files:
            self._files[path] = files.read(path)
        return self._files[path]

    def afresh(self) -> "Inputs":
        """For another reading of the files. A daemon may have come or gone too."""
        return Inputs(self.host, self._daemons, self._if_no_daemon)

    def _with_same_files(self) -> "Inputs":
        inputs = self.afresh()
        inputs._files, inputs.stamps, inputs._still_open = self._files, self.stamps, self._still_open
        return inputs

    def at_rest(self, settings_of: Callable[["Inputs"], Settings], known: Stamps | None = None) -> "Inputs":
        """A reading of which no part was being saved. `known` has the stamps that an earlier one went by."""

        save_wait = SaveWait(self.host, known)
        while True:
            inputs, of_confs = self.afresh(), tuple(map(files.stamp, conf_paths(self.host)))
            unchanged = [stamp.path for stamp in self.stamps if stamp and stamp == files.stamp(stamp.path)]
            inputs._files = {path: self._files[path] for path in unchanged if path in self._files}
            settings = settings_of(inputs)
            inputs.stamps = file_stamps(self.host, settings)
            for stamp in filter(None, inputs.stamps):
                with suppress(BadInput):  # whoever needs that file meets the error again
                    inputs.read(stamp.path)
            is_whole = inputs.stamps[: len(of_confs)] == of_confs and inputs.stamps == file_stamps(self.host, settings)
            if save_wait.is_over(inputs.stamps, is_whole):
                inputs._still_open = save_wait.still_open
                return inputs

    @cached_property
    def daemon(self) -> DaemonInfo | None:
        """Its own record may be out of this user's reach, or a full /run may have refused it."""
        recorded = running_daemon(self.host)
        return recorded or (None if self._daemons is not None else self._unit[0])

    @cached_property
    def _unit(self) -> tuple[DaemonInfo | None, dict[str, unitenv.Variable]]:
        """What systemd says of the daemon: its process, and the variables that its next start will have."""
        if not (bus := self.host.system_bus()):
            return None, {}
        try:
            with closing(Systemd(bus)) as systemd:
                unit = systemd.units([DAEMON])[0]
                variables = unitenv.variables(self.host, systemd, unit) if unit.load == "loaded" else {}
                pid = systemd.get(unit, "MainPID", "Service") if unit.state == "active" else 0
        except MigdError as error:
            log.warning(f"cannot tell whether the environment of {DAEMON} has settings: {error}")
            return None, {}
        environment = conf.relevant({name: variable.value for name, variable in variables.items()})
        return DaemonInfo(process.identity(pid), environment) if pid else None, variables

    def place_of(self, name: str) -> str:
        """Where the daemon has a setting from, as precisely as can be told."""
        origin = self.daemon_settings.origins.get(name, "")
        if origin != ENVIRONMENT:
            return self.daemon_settings.files.get(name, origin)
        places = [self._unit[1][key].place for key in NAMES if NAMES[key] == name and key in self._unit[1]]
        return places[-1] if places else "the environment with which the daemon was started"

    @cached_property
    def _daemon_environment(self) -> Environment:
        if self._daemons is not None:
            return self._daemons
        if self.daemon:
            return self.daemon.environment
        return {**self._if_no_daemon, **{name: variable.value for name, variable in self._unit[1].items()}}

    @cached_property
    def daemon_settings(self) -> Settings:
        """As the daemon sees them, whose environment is not this shell's."""
        return self._confs.daemons(self._daemon_environment)

    @cached_property
    def written_settings(self) -> Settings:
        """The daemon's with no stored value, as they will be once a switch has accepted the emptied files."""
        return self._confs.as_written(self._daemon_environment)

    @cached_property
    def command_settings(self) -> Settings:
        """A command is as careful as the daemon, unless its own environment says otherwise."""
        return self.settings(_without(self._daemon_environment, "selected_config"), os.environ)

    @cached_property
    def switch_settings(self) -> Settings:
        """The daemon has to keep what a switch makes, so its environment outranks the shell's."""
        shell = _without(os.environ, "selected_config", "config_file", "mode_only")
        return self.settings(shell, self._daemon_environment)

    def settings(self, *environments: Environment) -> Settings:
        return self._confs.settings(*environments)

    @cached_property
    def _confs(self) -> Confs:
        return Confs(self.host, conf_paths(self.host), self.read)

    def store_settings(self, accepting: bool = False) -> "Inputs":
        """For whoever acts on them. If `accepting`, emptied confs are meant. Gives the inputs as they are then."""
        if not is_privileged(self.host):
            return self
        if self.stamps:
            note_rest(self.host, self.stamps, self._still_open)
        if not self.unfinished and (accepting or not self._emptied_with_none_stored()):
            self._confs.store(self._daemon_environment, accepting)
        return self._with_same_files() if accepting else self

    def store_mistakes(self) -> None:
        if is_privileged(self.host):
            problem = self.selection.problem
            in_selection = str(problem).split("\n") if problem else []
            store.save(self.host, Mistakes([*self.daemon_settings.problems], in_selection))

    def _conf(self) -> bytes:
        path = self.host.path(CONF)
        return self.read(path) if path in self._files or os.path.exists(path) else b""

    def labels(self, settings: Settings, file: str = "") -> Labels:
        """The labels of one file, or else those of the node's own files and its ConfigMap."""
        if file or settings.config_file == "-":
            return read_labels([file or "-"])
        paths = config_paths(self.host, settings)
        if settings.config_file in ("", CONFIG_FILE) and not os.path.lexists(paths[0]):
            del paths[0]
        own = [(str(path), self.read(path)) for path in expand(paths)]
        return _parse_labels((*own, *self._configmap_files(settings)))

    def _configmap_files(self, settings: Settings) -> list[tuple[str, bytes]]:
        stored = stored_cluster.configmap_files(self.host, settings)
        return [(name, text.encode(errors="replace")) for name, text in stored.items()]

    def hooks(self, settings: Settings, file: str = "") -> Hooks:
        """Those of one file, or else the node's own."""
        path = Path(file) if file else hooks_path(self.host, settings)
        if not file and settings.hooks_file in ("", HOOKS_FILE) and not os.path.lexists(path):
            return {}
        if self.host.runs_hooks:
            if not file and settings.hooks_file and "hooks_file" in settings.files.keys() - settings.kept:
                trust.require(settings.files["hooks_file"], "which names a hooks file")
            trust.require(path, "a hooks file")
        return hooks_format.parse(str(path), self.read(path))

    @cached_property
    def selection(self) -> Selection:
        """Never raises."""
        host, settings = self.host, self.daemon_settings
        label, trouble, layout = settings.selected_config, settings.trouble, None
        problems = [*settings.problems, *self.unfinished] or self._emptied_with_none_stored()
        try:
            self.require_daemon_sees(conf_paths(host))
            if label:
                self.require_daemon_sees(expand(config_paths(host, settings)))
                found = find(label, self.labels(settings), settings.origins["selected_config"])
                self.require_definition(found)
                layout = None if self.unfinished else found
                self.require_daemon_sees([hooks_path(host, settings)])
                self.hooks(settings)
        except BadInput as error:
            is_unseen = error.trouble is Trouble.DENIED and not is_privileged(host)
            if is_unseen:  # which is no mistake, and must not hide one
                problems += store.load(host, Mistakes).in_selection
            if not (is_unseen and problems):
                problems += str(error).split("\n")
                trouble = error.trouble if trouble is Trouble.OTHER else trouble
            if stored_cluster.followed_configmap(settings) and not self._configmap_files(settings):
                why = store.load(host, stored_cluster.WatchTrouble).configmap
                problems.append(why or f"migd has no layouts from the ConfigMap {settings.configmap}")
        try:
            refuse(problems)
        except BadInput as error:
            return Selection(settings, layout, error.caused_by(trouble))
        if layout:
            return Selection(settings, layout, notes=self._notes_on(layout))
        errors = errors_of(lambda: self.labels(settings)) + errors_of(lambda: self.hooks(settings))
        return Selection(settings, idle_problem="\n".join(str(it) for it in errors if it.trouble is not Trouble.DENIED))

    def _emptied_with_none_stored(self) -> list[str]:
        """An earlier release stored no settings, but its last good layout shows that some file made a selection."""
        blank = self._confs.blank
        if not blank or self._confs.stored is not None or self.daemon_settings.selected_config:
            return []
        return [f"{file} is empty or missing" for file in blank] if load_last_good(self.host).selected else []

    def _notes_on(self, layout: Layout) -> tuple[str, ...]:
        copy = NUMBERED_LABEL.fullmatch(layout.label)
        if not copy or not layout.entries or not layout.entries[0].origin.startswith(str(self.host.path(OWN_LABELS))):
            return ()
        if copy[1] not in self.labels(self.daemon_settings):
            return ()  # it is built in, so nobody can edit it
        return (f"{layout.label} is migd's own copy of {copy[1]}, whose edits have no effect until you switch to it",)

    def require_daemon_sees(self, paths: Iterable[Path]) -> None:
        """A command is not sandboxed, so it would find all well with a file that the daemon cannot read at boot."""
        for path in paths:
            if self.daemon and not procfs.sees(self.host, self.daemon.process.partition(":")[0], path):
                raise BadInput(
                    f"the daemon's sandbox hides {os.path.realpath(path)}; move the file below /etc/migd, "
                    "or widen the sandbox with `systemctl edit migd`"
                )

    def require_definition(self, layout: Layout) -> None:
        """A file that overrode a built-in label must not hand over to it by being lost or emptied."""
        if layout.entries is not None:
            return
        last = load_last_good(self.host)
        if not (last.selected and last.from_file and last.label.lower() == layout.label):
            return
        if os.path.exists(last.file) and config.parse([(last.file, self.read(Path(last.file)))]):
            return  # the label was taken out of the file on purpose
        if config.parse([file for file in self._configmap_files(self.daemon_settings) if file[0] == last.file]):
            return  # or out of the ConfigMap
        raise BadInput(
            f"{last.file or 'the file'}, which defined {layout.label}, is empty or missing; "
            f"`migd switch {layout.label}` or `systemctl reload migd` selects the built-in layout instead"
        )

    def save_selection(self, label: str, own_labels: bytes = b"", mode_only: bool = False) -> "Inputs":
        """Gives the inputs as they are then. The conf is read anew, so that an edit made during the run is kept."""
        after, path = self.at_rest(lambda inputs: inputs.daemon_settings, self.stamps or None), self.host.path(CONF)
        refuse(after.unfinished)
        heeded, written = after.daemon_settings, after.written_settings
        if emptied := [file for file in heeded.emptied if file not in self.daemon_settings.emptied]:
            raise MigdError(f"{emptied[0]} has been emptied meanwhile, and its settings must not be lost unseen")
        selecting_file = written.files.get("selected_config", str(path))
        is_selected_elsewhere = selecting_file != str(path)
        if is_selected_elsewhere and written.selected_config.lower() != label.lower():
            raise MigdError(f"{written.origins['selected_config']} selects another label, and outranks {path}")
        if own_labels:
            after._write(self.host.path(OWN_LABELS), own_labels)
        old = after._conf()
        new = conf.assign(old, str(path), "selected_config", label)
        if mode_only:
            new = conf.assign(new, str(path), "mode_only", "yes")
        if new != old and not is_selected_elsewhere:
            after._write(path, new)
        saved = after._with_same_files().store_settings(accepting=True)
        if heeded.emptied:  # the run goes by the stored values to its end
            values = {name: getattr(heeded, name) for name in PARSERS if name != "selected_config"}
            saved.daemon_settings = replace(saved.daemon_settings, **values, kept=heeded.kept)
        saved.store_mistakes()
        return saved

    def _write(self, path: Path, data: bytes) -> None:
        try:
            files.write(path, data)
        except OSError as error:
            raise MigdError(f"cannot save {path}: {error.strerror}") from None
        self._files[path] = data


def _without(environment: Environment, *names: str) -> dict[str, str]:
    return {key: value for key, value in environment.items() if NAMES.get(key) not in names}


def require_writable(host: Host, name: str = CONF) -> None:
    path = host.path(name)
    nearest_folder = next(filter(os.path.exists, Path(os.path.realpath(path)).parents))
    if not os.access(nearest_folder, os.W_OK):
        raise MigdError(f"cannot save {path}: its folder is read-only")


def conf_paths(host: Host) -> list[Path]:
    """In rising rank. A link that leads nowhere, as to a late mount, must not pass for a folder with no drop-ins."""
    folder = host.path(DROP_INS)
    is_away = os.path.islink(folder) and not os.path.exists(folder)
    return [host.path(CONF), *([folder] if is_away else _files_in(folder, ".conf"))]


def yaml_files(folder: Path) -> list[Path]:
    return _files_in(folder, ".yaml", ".yml")


def _files_in(folder: Path, *endings: str) -> list[Path]:
    """A folder that cannot be listed stands for itself, so that whoever reads it meets the error."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError:
        return [folder]
    return [folder / name for name in sorted(names) if name.endswith(endings) and not name.startswith(".")]


def config_paths(host: Host, settings: Settings) -> list[Path]:
    """Every file or folder that may hold labels, whether or not the first exists."""
    main = host.setting_path(settings, "config_file", CONFIG_FILE)
    return list(dict.fromkeys([main, *yaml_files(host.path(CONFIG_FOLDER))]))


def hooks_path(host: Host, settings: Settings) -> Path:
    return host.setting_path(settings, "hooks_file", HOOKS_FILE)


def expand(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for the YAML files in it."""
    return [file for path in paths for file in (yaml_files(path) if os.path.isdir(path) else [path])]


def file_stamps(host: Host, settings: Settings) -> Stamps:
    """Differs after any edit of the conf, the layouts or the hooks, and of what is followed in Kubernetes.

    A few stat calls see through renames and symlinks, where inotify would need a watch for each.
    """
    paths = [*conf_paths(host), hooks_path(host, settings), *expand(config_paths(host, settings))]
    paths += map(host.path, stored_cluster.followed_paths(settings))
    return tuple(map(files.stamp, paths))


def read_labels(names: Iterable[str]) -> Labels:
    return config.parse(read_named(names))


def read_named(names: Iterable[str]) -> list[tuple[str, bytes]]:
    """Files that are named on the command line. `-` is standard input, and a folder stands for its YAML files."""
    found = []
    for name in names:
        if os.path.isdir(name):
            found += [(str(path), files.read(path)) for path in yaml_files(Path(name))]
        else:
            found.append(("<stdin>" if name == "-" else name, files.read(name, named=True)))
    return found
