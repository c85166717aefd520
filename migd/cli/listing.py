"""`migd list`: labels, profiles and full layouts."""

from collections.abc import Sequence
from typing import Any

from migd.cli import output
from migd.cli.context import Context
from migd.cli.verify import fit
from migd.core import capacity, catalogue, labels
from migd.core.errors import MigdError
from migd.core.model import Gpu, Profile, name_gpus, summarise
from migd.system import log, sysfs


def list_things(context: Context) -> None:
    if context.options.what == "labels":
        return _labels(context)
    gpus, wants_profiles = context.gpus(), context.options.what == "profiles"
    found = []
    for equal in by_model(gpus):
        profiles = equal[0].profiles
        using = [profile for profile in profiles if profile.plain or context.options.all]
        facts: dict[str, Any] = {"name": equal[0].name, "gpus": [gpu.index for gpu in equal]}
        if wants_profiles:
            facts["profiles"] = [profile_facts(profile, profiles) for profile in profiles]
        else:
            full = capacity.full_layouts(profiles, using)
            full.sort(
                key=lambda layout: [
                    -profile.slices - profile.size / 99 for profile in layout for _ in range(layout[profile])
                ]
            )
            facts["layouts"] = [{profile.name: count for profile, count in layout.items()} for layout in full]
        found.append(facts)
    if context.options.json:
        return output.emit(context.host, {"models": found})
    for number, facts in enumerate(found):
        print("\n" * bool(number), end="")
        output.say(f"{name_gpus(facts['gpus'])}: {facts['name']}", colour="bold")
        if wants_profiles:
            heading = ("profile", "id", "most", "memory", "SMs", "memory slices", "may start at")
            output.table([heading, *map(_profile_row, facts["profiles"])], "  ")
        for layout in facts.get("layouts", ()):
            output.say(summarise(layout), "  ")


def _profile_row(facts: dict[str, Any]) -> tuple[object, ...]:
    memory, starts = output.gib(facts["memory_mib"]), " ".join(map(str, facts["starts"]))
    return facts["name"], facts["id"], facts["most"], memory, facts["sm"], facts["size"], starts


def by_model(gpus: Sequence[Gpu]) -> list[list[Gpu]]:
    """The GPUs whose profiles are known, with equal ones together."""
    groups: dict[object, list[Gpu]] = {}
    for gpu in gpus:
        if gpu.profiles and not gpu.fault:
            groups.setdefault((gpu.name, tuple((profile.name, profile.id) for profile in gpu.profiles)), []).append(gpu)
        elif gpu.mode is not None:
            log.warning(f"{gpu} is left out: {gpu.fault or 'the driver lists its profiles only while MIG is on'}")
    if not groups and (displays := [gpu.index for gpu in gpus if gpu.display_mode]):
        raise MigdError(f"{name_gpus(displays)} {labels.DISPLAY_MODE}")
    if not groups:
        raise MigdError("no GPU here lists MIG profiles; --gpus MODEL answers for other hardware")
    return list(groups.values())


def profile_facts(profile: Profile, profiles: Sequence[Profile]) -> dict[str, Any]:
    return {
        "name": profile.name,
        "enum": profile.enum,
        "id": profile.id,
        "most": capacity.most(profile, profiles),
        "compute_slices": profile.slices,
        "memory_mib": profile.memory_mib,
        "sm": profile.sm,
        "engines": dict(zip(("decoders", "encoders", "jpeg", "ofa"), profile.engines, strict=True)),
        "size": profile.size,
        "starts": list(profile.starts),
    }


def _labels(context: Context) -> None:
    known = context.inputs.labels(context.settings, context.options.config_file or "")
    if context.options.names and not context.options.json:
        models = filter(None, (catalogue.by_pci_id(card.pci_id) for card in sysfs.gpus(context.host)))
        builtins = labels.builtins([Gpu(0, "", profiles=model.profiles) for model in models])
        return print("\n".join(dict.fromkeys([*known, *(layout.label for layout in builtins)])))
    try:
        gpus = context.gpus()
    except MigdError as error:
        log.warning(f"cannot tell which labels fit: {error}; --gpus MODEL answers without a driver")
        gpus = ()
    layouts = [labels.Layout(*pair) for pair in known.items()]
    layouts += [layout for layout in labels.builtins(gpus) if layout.label not in known]
    selected = context.inputs.daemon_settings.selected_config.lower()
    rows = [fit(layout, gpus) | {"selected": layout.label.lower() == selected} for layout in layouts]
    if context.options.json:
        return output.emit(context.host, {"labels": rows})

    def remark(row: dict[str, Any]) -> str:
        facts = [word for word in ("builtin", "selected", "in_place") if row[word]]
        words = [word.replace("_", " ").replace("builtin", "built in") for word in facts]
        partly = row["fits"] and len(row["gpus"]) < len(gpus)
        where = [name_gpus(row["gpus"]) if row["gpus"] else "selects no GPU"] if partly else []
        return ", ".join(words + where + (row["notes"][:1] if row["fits"] is False else []))

    answers = {True: "yes", False: "no", None: "?"}
    output.table([("label", "fits", "notes"), *((row["label"], answers[row["fits"]], remark(row)) for row in rows)])
