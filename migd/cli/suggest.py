"""`migd suggest`."""

from typing import Any

from migd.cli import output
from migd.cli.context import Context
from migd.cli.listing import by_model
from migd.core import suggest as needs
from migd.core.errors import Impossible
from migd.core.model import name_gpus, summarise
from migd.formats import export


def suggest(context: Context) -> int:
    wanted, gpus = needs.parse(context.options.needs), context.gpus()
    models: list[dict[str, Any]] = []
    names: dict[int, dict[str, str]] = {}
    groups = by_model(gpus)
    for equal in groups:
        try:
            offer, nearest = needs.best(wanted, equal[0].profiles)
        except Impossible as error:
            raise Impossible(f"{name_gpus(gpu.index for gpu in equal)} ({equal[0].name}): {error}") from None
        if offer and context.options.names:
            named = needs.slice_names(offer, many_gpus=sum(map(len, groups)) > 1)
            names |= {gpu.index: named for gpu in equal}
        offers = [_facts(layout) for layout in ([offer] if offer else nearest)]
        models.append({"name": equal[0].name, "gpus": [g.index for g in equal], "met": bool(offer), "layouts": offers})
    met = all(model["met"] for model in models)
    counts = {index: model["layouts"][0]["devices"] for model in models if met for index in model["gpus"]}
    config = export.document({context.options.config_label or "suggested": export.entries(gpus, counts, names)})
    if context.options.json:
        output.emit(context.host, {"met": met, "models": models, "config": config if met else None})
    else:
        for model in models:
            _show(model, "# " if met else "")
        print(export.render(config) if met else "", end="")
    return 0 if met else Impossible.exit_code


def _facts(offer: needs.Offer) -> dict[str, Any]:
    grants = [
        {
            "need": grant.need.name,
            "profile": grant.profile.name,
            "count": grant.count,
            "memory_mib": grant.profile.memory_mib,
            "shortfall": grant.shortfall or None,
            "compute_percent": round(grant.compute_share, 1),
            "memory_percent": round(grant.memory_share, 1),
        }
        for grant in offer
    ]
    return {"devices": {profile.name: count for profile, count in needs.counts(offer).items()}, "grants": grants}


def _show(model: dict[str, Any], margin: str) -> None:
    def line(text: str) -> None:
        for piece in output.wrap(text, output.WIDTH - len(margin)):
            print(margin + piece)

    verdict = "on each GPU" if model["met"] else "one GPU cannot do that; the nearest are"
    line(
        f"{name_gpus(model['gpus'])} ({model['name']}): {verdict if model['layouts'] else 'too many needs for one GPU'}"
    )
    for layout in model["layouts"]:
        if not model["met"]:
            line(f"  {summarise(layout['devices'])}")
        for grant in layout["grants"]:
            apiece = "each " if grant["count"] > 1 else ""
            shares = f"{grant['compute_percent']:.0f}% of compute, {grant['memory_percent']:.0f}% of memory"
            indent = "  " if model["met"] else "    "
            line(f"{indent}{grant['need']}: {grant['count']} x {grant['profile']}, {apiece}{shares}")
            if grant["shortfall"]:
                line(f"{indent}  {grant['shortfall']}")
