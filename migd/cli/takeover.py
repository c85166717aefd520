"""`migd import`: from an installed nvidia-mig-manager to migd's own files."""

import os
import re
import shlex
from pathlib import Path

from migd.cli import output
from migd.cli.context import Context
from migd.core import labels, settings
from migd.core.errors import BadInput, Impossible, MigdError, quote, refuse
from migd.core.hooks import Hooks
from migd.core.model import Gpu
from migd.core.planner import plan_node
from migd.core.settings import RIVAL_FILES, RIVAL_FOLDER
from migd.core.text import printable
from migd.edges import conf, files, log
from migd.edges.host import Host
from migd.edges.systemd import RIVAL, UNIT_FOLDERS
from migd.flow import inputs
from migd.formats import config, export
from migd.formats import hooks as hooks_format
from migd.formats.text import decode

LIVE_LABEL = "imported"


def take_over(context: Context) -> None:
    host, seen = context.host, inputs.daemon_settings(context.host)  # this shell's variables may name the old files
    refuse(seen.problems)
    theirs = _their_environment(host)
    label = theirs.get("MIG_PARTED_SELECTED_CONFIG") or "all-disabled"
    config_path = host.setting_path(seen, "config_file", settings.CONFIG_FILE)
    hooks_path = host.setting_path(seen, "hooks_file", settings.HOOKS_FILE)
    writes: dict[Path, bytes] = {}
    if custom := _custom_config(host, theirs.get("MIG_PARTED_CONFIG_FILE") or f"{RIVAL_FOLDER}/config.yaml"):
        writes[config_path] = custom
    if hooks := _site_hooks(host, theirs.get("MIG_PARTED_HOOKS_FILE") or f"{RIVAL_FOLDER}/hooks.yaml"):
        writes[hooks_path] = export.render(hooks_format.document(hooks)).encode()

    ours = {path: files.read(path) for path in conf.expand(conf.config_paths(host, seen)) if path.exists()}
    ours |= {config_path: custom} if custom else {}
    layout = labels.find(label, config.parse([(str(path), data) for path, data in ours.items()]), RIVAL)
    label = layout.label
    if live := _differing_layout(context, layout):
        log.warning(f"the GPUs are not as {label} says; selecting their present layout, so that nothing changes")
        label, text = LIVE_LABEL, export.render(export.document({LIVE_LABEL: export.current(live)}))
        writes[host.path(f"{settings.CONFIG_FOLDER}/{LIVE_LABEL}.yaml")] = text.encode()
    if taken := [str(path) for path, data in writes.items() if path.exists() and files.read(path) != data]:
        raise BadInput(f"not overwriting {', '.join(taken)}; move that away and import again")

    if context.options.write:
        host.require_root("write to /etc")
        for path, data in writes.items():
            files.write(path, data)
        conf.save_selection(host, label)
    verb = "Wrote" if context.options.write else "Would write"
    selection = f"MIGD_SELECTED_CONFIG={shlex.quote(label)}".encode()
    for path, data in (*writes.items(), (host.path(settings.CONF), selection)):
        output.say(f"{verb} {'this line to ' * (data is selection)}{path}:", colour="bold")
        print("".join(f"  {printable(line)}\n" for line in decode(str(path), data).rstrip().split("\n")))
    next_step = (
        f"systemctl disable {RIVAL} && systemctl reload migd" if context.options.write else "migd import --write"
    )
    output.say(next_step, "Next: ")


def _their_environment(host: Host) -> dict[str, str]:
    """The variables that the unit and its drop-ins set, in systemd's order."""
    units = [path for folder in UNIT_FOLDERS if (path := host.path(f"{folder}/{RIVAL}")).is_file()]
    drop_ins = {path.name: path for folder in UNIT_FOLDERS for path in host.path(f"{folder}/{RIVAL}.d").glob("*.conf")}
    if not (units or drop_ins or host.path(RIVAL_FOLDER).is_dir()):
        raise BadInput(f"nvidia-mig-manager is not installed: there is no {RIVAL} and no {RIVAL_FOLDER}")
    found: dict[str, str] = {}
    from_files: dict[str, str] = {}
    for path in units[-1:] + [drop_ins[name] for name in sorted(drop_ins)]:
        text = decode(str(path), files.read(path)).replace("\\\n", " ")
        for is_file, value in re.findall(r"(?m)^[ \t]*Environment(File)? *= *(.*?) *$", text):
            if not is_file:
                found = found | _assignments(path, value) if value else {}
            elif not value:
                from_files = {}
            elif (named := host.path(value.removeprefix("-"))).exists():
                from_files |= _assignments(named, decode(str(named), files.read(named)))
    return found | from_files


def _assignments(path: Path, text: str) -> dict[str, str]:
    try:
        return dict(word.partition("=")[::2] for word in shlex.split(re.sub(r"(?m)^[ \t]*[#;].*", "", text)))
    except ValueError as error:
        raise BadInput(f"{path}: cannot read its variables: {error}") from None


def _custom_config(host: Host, name: str) -> bytes | None:
    """The config, unless it is the package's own and holds only labels that migd has built in."""
    path, stock = host.path(name), name in RIVAL_FILES
    if stock and not path.exists():
        return None
    data = files.read(path)
    known = config.parse([(str(path), data)])
    linked_elsewhere = Path(os.path.realpath(path)) not in map(host.path, RIVAL_FILES)
    if stock and not linked_elsewhere and all(map(labels.is_builtin, known)):
        log.info(f"leaving out {path}: that package regenerates it, and migd has its labels built in")
        return None
    return data


def _site_hooks(host: Host, name: str) -> Hooks:
    path = host.path(name)
    if name in RIVAL_FILES and not path.exists():
        return {}
    if host.runs_hooks:
        files.require_trusted(path, "a hooks file")
    kept: Hooks = {}
    for event, listed in hooks_format.parse(str(path), files.read(path)).items():
        for hook in listed:
            words = re.split(r"""[\s;&|'"]+""", " ".join((hook.command, *hook.args)))
            named = {os.path.normpath(os.path.join(hook.workdir or "/", word)) for word in words}
            if f"{RIVAL_FOLDER}/hooks.sh" in named:
                if re.fullmatch(r"(source|\.) \S*hooks\.sh *(;|&&) *[\w-]+", "".join(hook.args[-1:]).strip()):
                    log.info(
                        f"leaving out the stock {event.value} hook; units added to hooks.sh belong in MIGD_STOP_UNITS"
                    )
                else:
                    whole = " ".join(map(quote, (hook.command, *hook.args)))
                    log.warning(
                        f"leaving out a changed stock {event.value} hook; add what is your own by hand: {whole}"
                    )
                continue
            if any(each.startswith(RIVAL_FOLDER) for each in named):
                log.warning(f"an {event.value} hook uses {RIVAL_FOLDER}; move its files before you remove that package")
            kept.setdefault(event, []).append(hook)
    return kept


def _differing_layout(context: Context, layout: labels.Layout) -> tuple[Gpu, ...] | None:
    """The GPUs, if the label would change them."""
    try:
        gpus = context.gpus()
    except MigdError as error:
        log.warning(f"cannot check that {layout.label} is in place: {error}")
        return None
    try:
        if not plan_node(gpus, layout.select(gpus)).changes:
            return None
    except Impossible as error:
        log.warning(str(error))
    if any(gpu.mode != gpu.pending or not all(each.computes for each in gpu.instances) for gpu in gpus):
        raise MigdError(
            "\n".join([*export.inexpressible(gpus), "settle that first, so that migd has nothing to change"])
        )
    return gpus
