"""`migd forget`."""

from migd.cli import output
from migd.cli.change import user_name
from migd.cli.context import Context
from migd.edit import forget as forgetting
from migd.run.goal import GoalKind


def forget(context: Context) -> None:
    context.host.require_root("forget a card")
    with context.machine(GoalKind.SWITCH) as machine:
        card, renumbered = forgetting.forget(machine, context.options.card, user_name())
    if context.options.json:
        moves = [each._asdict() for each in renumbered]
        return output.emit(context.host, {"address": card.address, "uuid": card.uuid, "renumbered": moves})
    output.say(f"The GPU at {card.address} is written off, and the node counts as whole without it.")
    for each in renumbered:
        output.say(f"In layouts and settings, the GPU at {each.address} is now {each.after}, not {each.before}.")
    if not renumbered:
        output.say("No GPU gets a new index.")
