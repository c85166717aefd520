"""The commands that answer yes or no: assert and check."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from migd.cli import output
from migd.cli.context import Context
from migd.core import catalogue, labels
from migd.core.entries import Entry, Labels
from migd.core.errors import BadInput, Impossible, MigdError, Trouble, refuse
from migd.core.model import Gpu, devices, faults, summarise
from migd.core.planner import Change, grouped, plan_node
from migd.core.settings import DROP_INS, HOOKS_FILE, Settings
from migd.formats import conf, config, hooks
from migd.site import inputs
from migd.system import files, log, sysfs


def assert_applied(context: Context) -> None:
    options = context.options
    if options.valid_config:
        layout = context.layout_if_any()
        for warning in layout.warnings if layout else ():
            log.warning(warning)
        return print("Selected MIG configuration is valid")
    request, gpus = context.manual_request(), context.gpus()
    assert request.layout
    selected = request.layout.select(gpus, sysfs.foreign(context.host))
    plan = plan_node(gpus, selected.modes_only() if request.mode_only else selected)
    for warning in plan.warnings:
        log.warning(warning)
    differences: dict[tuple[str, str, str], list[int]] = {}
    for change in plan.changes:
        differences.setdefault(("", change.gpu.name, _difference(change)), []).append(change.gpu.index)
    if found := grouped(differences) + faults(plan.faulty):
        raise MigdError("\n".join([f"{request.label} is not currently applied", *found]))
    subject = "mode settings from configuration" if request.mode_only else "configuration"
    print(f"Selected MIG {subject} currently applied")


def _difference(change: Change) -> str:
    if change.gpu.fault:
        return change.gpu.fault
    if change.switches_mode:
        return f"MIG is {'on' if change.gpu.mode else 'off'}"
    if change.sets_mode:
        return "a change of MIG mode is pending"
    if change.is_pool != change.gpu.is_pool:
        return "is a pool" if change.gpu.is_pool else "is no pool"
    now, wanted = summarise(devices(change.gpu.instances)), summarise(devices(change.after))
    if now != wanted:
        return f"has {now}, not {wanted}"
    if all(instance.computes for instance in change.gpu.instances):
        return "has the right instances, but not where they are pinned"
    return "has an empty GPU instance"


def fit(layout: labels.Layout, gpus: Sequence[Gpu]) -> dict[str, Any]:
    """Whether a label fits, as `list` and `check` report it."""
    result = {"label": layout.label, "builtin": layout.entries is None}
    if not gpus:
        return result | {"fits": None, "in_place": False, "gpus": [], "notes": []}
    try:
        is_imagined = not any(gpu.uuid for gpu in gpus)
        may_select = bool(layout.entries and is_imagined and _check_unmatched(layout.label, layout.entries, gpus))
        plan = plan_node(gpus, layout.select(gpus))
        if not plan.indexes and not may_select:
            raise Impossible("\n".join(["it selects no GPU", *plan.warnings]))
    except Impossible as error:
        return result | {"fits": False, "in_place": False, "gpus": [], "notes": str(error).split("\n")}
    in_place = bool(plan.indexes) and plan.in_place and all(gpu.uuid for gpu in gpus)
    return result | {"fits": True, "in_place": in_place, "gpus": plan.indexes, "notes": list(plan.warnings)}


def _check_unmatched(label: str, entries: Sequence[Entry], gpus: Sequence[Gpu]) -> bool:
    """An imagined GPU has one of its model's PCI ids, and no real address or UUID. Check such entries anyway.

    Says whether any of them could select such a GPU.
    """

    def usual(pci_id: int) -> int:
        return model.pci_ids[0] if (model := catalogue.by_pci_id(pci_id)) else pci_id

    may_select = False
    for entry in entries:
        by_name = any(isinstance(device, str) for device in entry.devices or ())
        if by_name or any(usual(pci_id) != pci_id for pci_id, _ in entry.filters):
            filters = tuple((usual(pci_id), None) for pci_id, _ in entry.filters)
            alone = entry._replace(devices=None if by_name else entry.devices, filters=filters)
            candidates, misfits = [gpu for gpu in gpus if alone.selects(gpu) and gpu.profiles], []
            for gpu in candidates:
                try:
                    plan_node(gpus, labels.Layout(label, (alone._replace(devices=(gpu.address,)),)).select(gpus))
                except Impossible as error:
                    misfits.append(error)
            if misfits and (not by_name or len(misfits) == len(candidates)):
                raise misfits[0]
            may_select = may_select or bool(candidates)
    return may_select


def _settings_of(context: Context, confs: Sequence[tuple[str, bytes]]) -> Settings:
    """The first is the conf itself, unless it lies in a folder of drop-ins."""
    (name, data), *drop_ins = confs
    if Path(name).absolute().parent.name == Path(DROP_INS).name:
        data, drop_ins = b"", [*confs]
    settings = conf.parse(data, name, drop_ins=drop_ins)
    refuse([*settings.problems, *_problems_of_the_hooks(context, settings)])
    return settings


def _problems_of_the_hooks(context: Context, settings: Settings) -> list[str]:
    """Only the default file may be missing. One that this user may not read is there, at least."""
    if settings.hooks_file in ("", HOOKS_FILE):
        return []
    path = inputs.hooks_path(context.host, settings)
    try:
        hooks.parse(str(path), files.read(path))
    except BadInput as error:
        if error.trouble is not Trouble.DENIED:
            return [f"{settings.origins['hooks_file']}: the hooks file cannot be used: {error}"]
    return []


def _require_some_model_fits(layout: labels.Layout) -> None:
    """Any name of the form all-PROFILE is a built-in label, so a slip in its size shows only beside a GPU."""
    if not any(fit(layout, catalogue.imagine(model))["fits"] for model in catalogue.models()):
        raise Impossible(
            f"no GPU that migd knows can have {layout.label}; `migd list` shows the labels of this node, "
            "and --gpus here checks against its own GPUs"
        )


def _selected_by(context: Context, settings: Settings, given: Labels) -> list[labels.Layout]:
    """The label that a conf selects, from the configs that come with it, or else from this node's own."""
    if not settings.selected_config or (settings.configmap and not given):
        return []
    own = context.inputs.daemon_settings  # a drop-in may leave it to another file to say where the layouts are
    known = given or context.inputs.labels(settings if settings.config_file else own)
    return [labels.find(settings.selected_config, known, settings.origins["selected_config"])._replace(warnings=())]


def check(context: Context) -> int:
    options = context.options
    given = inputs.read_named(options.files)
    confs = [file for file in given if conf.is_conf(*file)]
    known = config.parse([file for file in given if file not in confs])
    settings = _settings_of(context, confs) if confs else None
    if settings and not options.selected_config:
        layouts = _selected_by(context, settings, known)
    elif options.selected_config or len(known) == 1:
        layouts = [labels.find(options.selected_config or next(iter(known)), known)._replace(warnings=())]
    else:
        layouts = [labels.Layout(*pair) for pair in known.items()]
    for warning in labels.unusable(known):
        log.warning(warning)
    if not layouts and not confs:
        raise BadInput(f"{', '.join(options.files)}: there is no label; 'mig-configs' is missing or empty")
    offline = options.gpus is not None
    gpus = context.gpus() if offline or context.host.simulated else ()
    for layout in layouts:
        if layout.entries is None and not gpus:
            _require_some_model_fits(layout)
    results = [fit(layout, gpus) for layout in layouts] if gpus else []
    status = 0 if all(result["fits"] for result in results) else Impossible.exit_code
    if options.json:
        unchecked: list[object] = [fit(layout, ()) for layout in layouts]
        output.emit(context.host, {"ok": not status, "labels": results or unchecked})
        return status
    for result in results:
        output.say(
            f"{result['label']}: {'fits' if result['fits'] else 'does not fit'}", colour="" if result["fits"] else "red"
        )
        for note in result["notes"]:
            output.say(note, "  ")
    if confs:
        output.say("The settings are valid.")
    if layouts and not results:
        output.say(f"The syntax of {output.plural(len(layouts), 'label')} is valid. Add --gpus MODEL to check the fit.")
    return status
