"""`migd import`: from nvidia-mig-manager, or from GPUs that a script has partitioned, to migd's own files."""

import shlex
from functools import cache

from migd.cli import output
from migd.cli.context import Context
from migd.core.errors import printable
from migd.core.settings import CONF
from migd.edit import rivals, takeover
from migd.formats.text import decode


def take_over(context: Context) -> None:
    host, write = context.host, context.options.write
    found = takeover.prepare(host, cache(context.gpus))
    if write:
        takeover.carry_out(host, found)

    verb = "Wrote" if write else "Would write"
    for path, data in found.files.items():
        _show(f"{verb} {path}:", decode(str(path), data).rstrip().split("\n"))
    lines = [f"MIGD_SELECTED_CONFIG={shlex.quote(found.label)}", *(["MIGD_MODE_ONLY=yes"] if found.mode_only else [])]
    _show(f"{verb} {'these lines' if found.mode_only else 'this line'} to {host.path(CONF)}:", lines)
    if changes := takeover.unit_changes(host):
        _show("These units are tied to the old service. Change them before you mask it:", changes)
    if others := rivals.find(host, found.mode_only):
        advice = [line for rival in others for line in (rival.text, f"  {rival.remedy}")]
        _show("These units change MIG too, and would undo what you select. Turn them off after the import:", advice)

    if not write:
        output.say("migd import --write", "Next: ")
    if found.from_mig_manager:
        why = "A unit that depends on the old service starts it even while it is disabled, so mask it too:"
        _show(f"{'Next' if write else 'Then'}: turn the old service off. {why}", takeover.last_commands(host))
    elif not others:
        what = "turn off whatever made this layout at boot, such as a script of nvidia-smi commands; migd makes it now"
        output.say(what, "Next: " if write else "Then: ")


def _show(heading: str, lines: list[str]) -> None:
    """The lines are not wrapped, since they are there to be copied."""
    output.say(heading, colour="bold")
    print("".join(f"  {printable(line)}\n" for line in lines))
