"""The commands and their flags."""

import argparse
import os
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from migd import __version__
from migd.core import settings
from migd.core.errors import BadInput, nearest, quote

WAIT_DEFAULT = 3600.0


class Flag(NamedTuple):
    names: str
    help: str
    value: str = ""  # what its value is called; a flag without one is a switch
    variable: str = ""  # after MIG_PARTED_

    @property
    def dest(self) -> str:
        return self.names.split()[-1].lstrip("-").replace("-", "_")


class Command(NamedTuple):
    handler: str
    help: str
    example: str
    flags: tuple[Flag, ...] = ()
    operand: dict[str, Any] | None = None
    second_operand: dict[str, Any] | None = None

    @property
    def operands(self) -> list[dict[str, Any]]:
        return [operand for operand in (self.operand, self.second_operand) if operand]


DEBUG = Flag("-d --debug", "log every step", variable="DEBUG")
SIMULATE = Flag("--simulate", "use a simulated node, such as 8xa100-40gb or a30,h200", "GPUS")
FILE = Flag("-f --config-file", "read the labels from this file or folder; - is standard input", "FILE")
LABEL = Flag("-c --selected-config", "the label, if not the selected one", "LABEL")
HOOKS = Flag("-k --hooks-file", "run the hooks in this file", "FILE")
MODE_ONLY = Flag("-m --mode-only", "only the MIG mode counts, not the instances", variable="MODE_CHANGE_ONLY")
SKIP_RESET = Flag("-s --skip-reset", "leave a mode change pending instead of resetting", variable="SKIP_RESET")
FORMAT = Flag("-o --output-format", "yaml (default) or json", "FORMAT", "OUTPUT_FORMAT")
CHECKPOINT = Flag("-f --checkpoint-file", "the checkpoint", "FILE", "CHECKPOINT_FILE")
GPUS = Flag("--gpus", "answer for this hardware, such as 8xh100-80gb; or: here", "GPUS")
JSON = Flag("--json", "print JSON")
WAIT = Flag("--wait", "wait for busy GPUs, at most this long, such as 90, 30s or 5m (default 1h)", "TIME")
DRY_RUN = Flag("--dry-run", "draw what it would change, as `migd plan` does, and change nothing")
ROLLING = Flag("--rolling", "change the free GPUs now, even if others are busy")

COMMANDS = {
    "status": Command(
        "status:status",
        "show the selection, how it stands, and every slice",
        "migd status --wait 60",
        (
            Flag(
                "--wait", "wait until the daemon is done, at most this long, such as 90, 30s or 5m (default 1h)", "TIME"
            ),
            Flag("--ready", "exit 0 if the selected layout or the fallback is in place"),
            JSON,
        ),
    ),
    "list": Command(
        "listing:list_things",
        "list the labels, a GPU's profiles, or its full layouts",
        "migd list profiles --gpus h200",
        (
            FILE,
            GPUS,
            Flag("--all", "also list layouts with +me, -me and +gfx profiles"),
            Flag("--names", "print only the labels, without asking the driver"),
            JSON,
        ),
        {"dest": "what", "nargs": "?", "default": "labels", "choices": ("labels", "profiles", "layouts")},
    ),
    "plan": Command(
        "plan:plan",
        "draw what a label would change",
        "migd plan -c all-balanced",
        (
            FILE,
            LABEL,
            HOOKS,
            MODE_ONLY,
            ROLLING._replace(help="also show which GPUs a rolling change would take now"),
            Flag("--exit-code", "exit 1 if there are changes, 3 if they are blocked"),
            JSON,
        ),
        {"dest": "label", "nargs": "?", "metavar": "LABEL", "help": "the same as -c LABEL"},
    ),
    "switch": Command(
        "change:switch",
        "apply a label and keep it across reboots",
        "migd switch all-balanced --wait",
        (ROLLING, WAIT, JSON),
        {"dest": "label", "metavar": "LABEL"},
    ),
    "set": Command(
        "change:set_gpus",
        "change some GPUs, and keep that across reboots",
        "migd set 1 4g.40gb,2g.20gb,19",
        (DRY_RUN, WAIT, JSON),
        {"dest": "devices", "metavar": "GPUS", "help": "indexes, ranges such as 4-7, PCI addresses, UUIDs, or all"},
        {
            "dest": "profiles",
            "metavar": "PROFILES",
            "help": "profile names or ids, with commas between; or off; or on, for MIG with no instances",
        },
    ),
    "undo": Command(
        "change:undo",
        "go back to the selection and placements before the last change",
        "migd undo --dry-run",
        (DRY_RUN, WAIT, JSON),
    ),
    "history": Command("history:history", "list each change, and who made it", "migd history --json", (JSON,)),
    "apply": Command(
        "change:apply",
        "apply a label without saving it as the selection",
        "migd apply -f layouts.yaml -c teaching",
        (
            *(FILE, LABEL, HOOKS, MODE_ONLY, SKIP_RESET),
            Flag("--driverless", "with --mode-only: set an A100's mode with no driver loaded"),
            *(ROLLING, WAIT, JSON),
        ),
    ),
    "run": Command(
        "run:run",
        "lease a slice by name or size, and run a command on it",
        "migd run 10gb -- python train.py",
        (WAIT._replace(help="wait for a free slice, at most this long, such as 90, 30s or 5m (default 1h)"),),
        {
            "dest": "slice",
            "metavar": "NAME|SIZE -- COMMAND",
            "help": "a slice's name, or the least memory, such as 10gb. A lease is cooperative: it confines nobody",
        },
    ),
    "assert": Command(
        "verify:assert_applied",
        "exit 0 if a label is in place, else 1",
        "migd assert -c all-balanced",
        (FILE, LABEL, MODE_ONLY, Flag("-a --valid-config", "check the syntax only", variable="VALID_CONFIG")),
    ),
    "check": Command(
        "verify:check",
        "check a file's syntax and fit, with no GPU or root",
        "migd check layouts.yaml --gpus 8xh100-80gb",
        (GPUS, Flag("-c --selected-config", "only this label has to fit", "LABEL"), JSON),
        {"dest": "files", "nargs": "+", "metavar": "FILE"},
    ),
    "suggest": Command(
        "suggest:suggest",
        "turn needs into a config",
        "migd suggest training=40gb 'inference=10gb*3' --gpus h100-80gb",
        (
            GPUS,
            Flag("-l --config-label", "the label to write (default suggested)", "LABEL"),
            Flag("--names", "name the slices after the needs"),
            JSON,
        ),
        {
            "dest": "needs",
            "nargs": "+",
            "metavar": "NEED",
            "help": "for each GPU: NAME=40gb, NAME=10gb*3, NAME=10gb*max or NAME=50%%",
        },
    ),
    "doctor": Command("doctor:doctor", "look for what would get in migd's way", "migd doctor --json", (JSON,)),
    "export": Command(
        "export:export",
        "print the current layout as a config, or for Slurm",
        "migd export -l mine > /etc/migd/config.d/mine.yaml",
        (
            FORMAT._replace(help="yaml (default), json or gres"),
            Flag("-l --config-label", "the label to write (default current)", "LABEL", "CONFIG_LABEL"),
            Flag("--pins", "pin each instance to its placement, as in 3g.40gb@4"),
            Flag("--short-types", "with -o gres: name the types 1g.10gb, without the model"),
        ),
    ),
    "generate-config": Command(
        "export:generate_config",
        "print the built-in labels as a config",
        "migd generate-config -f layouts.yaml",
        (Flag("-f --output-file", "write to this file", "FILE", "OUTPUT_FILE"), FORMAT, GPUS),
    ),
    "checkpoint": Command(
        "export:checkpoint", "save the exact placements", "migd checkpoint -f before.json", (CHECKPOINT,)
    ),
    "restore": Command(
        "change:restore",
        "go back to a checkpoint",
        "migd restore -f before.json",
        (CHECKPOINT, HOOKS, MODE_ONLY, WAIT, JSON),
    ),
    "import": Command(
        "takeover:take_over",
        "take over from nvidia-mig-manager, or adopt the present layout",
        "migd import --write",
        (Flag("--write", "write the files, instead of showing them"),),
    ),
    "refresh-cdi": Command("change:refresh_cdi", "write the CDI devices of named slices again", "migd refresh-cdi"),
    "daemon": Command("change:daemon", "keep the selection in place; migd.service runs this", "migd daemon"),
}

_EPILOG = """example:
  migd --simulate 8xa100-40gb plan -c all-balanced

exit status:
  0 done   1 another layout, or a failure   2 bad input or impossible layout
  3 a GPU is busy   4 a reboot is needed"""


def build(names: Iterable[str]) -> argparse.ArgumentParser:
    formatter = partial(argparse.RawDescriptionHelpFormatter, width=80)
    style: dict[str, Any] = {"formatter_class": formatter, "allow_abbrev": False}
    about = "Keep this node's NVIDIA GPUs partitioned (MIG) as /etc/migd.conf says."
    parser = argparse.ArgumentParser("migd", description=about, epilog=_EPILOG, **style)
    parser.add_argument("-v", "--version", action="version", version=f"migd version {__version__}")
    _add(parser, (DEBUG, SIMULATE), None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name in names:
        command = COMMANDS[name]
        about, epilog = f"{command.help[0].upper()}{command.help[1:]}.", f"example:\n  {command.example}"
        sub = commands.add_parser(name, help=command.help, description=about, epilog=epilog, **style)
        sub.set_defaults(handler=command.handler)
        for operand in command.operands:
            sub.add_argument(**operand)
        _add(sub, command.flags, None)
        _add(sub, (DEBUG, SIMULATE), argparse.SUPPRESS)
    return parser


def _add(parser: argparse.ArgumentParser, flags: tuple[Flag, ...], default: object) -> None:
    for flag in flags:
        how: dict[str, Any] = {"metavar": flag.value} if flag.value else {"action": "store_true"}
        if flag.dest == "wait":
            how |= {"nargs": "?", "const": WAIT_DEFAULT, "type": _time}
        parser.add_argument(*flag.names.split(), help=flag.help, default=default, **how)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = build(argv[:1] if argv and argv[0] in COMMANDS else COMMANDS)  # building them all takes 10 ms
    if argv[:1] in (["help"], ["h"]):
        argv = [*argv[1:2], "--help"]
    bare = _bare_words(argv)
    if bare and bare[0] not in COMMANDS:
        parser.error(f"unknown command {quote(bare[0])}{nearest(bare[0], COMMANDS)}")
    program: list[str] = []
    if bare[:1] == ["run"]:
        # What follows `--` is the command's own, and no flag of migd's.
        split = argv.index("--") if "--" in argv else len(argv)
        argv, program = argv[:split], argv[split + 1 :]
        if not any(program[:1]) and not {"-h", "--help"} & set(argv):
            parser.error("run needs a command after `--`, as in: migd run 10gb -- python train.py")
    words, switched_off = _respell(argv)
    options = parser.parse_args(words)
    options.program = program
    if not options.command:
        parser.print_help()
        parser.exit(2)
    if options.command == "plan" and options.label:
        options.selected_config = options.label
    for dest in switched_off:
        setattr(options, dest, False)
    return options


def _respell(argv: list[str]) -> tuple[list[str], list[str]]:
    """Accept what Go's flag package does for mig-parted: `-mode-only`, `--f x` and `--mode-only=false`."""
    command = next((COMMANDS[word] for word in argv if word in COMMANDS), None)
    flags = {
        name.lstrip("-"): flag for flag in (DEBUG, *(command.flags if command else ())) for name in flag.names.split()
    }
    words, switched_off = [], []
    for word in argv:
        name, equals, value = word.lstrip("-").partition("=")
        flag = flags.get(name) if word.startswith("-") else None
        if flag and equals and not flag.value and value.lower() in ("false", "f", "0"):
            switched_off.append(flag.dest)
        elif flag and (flag.value or value.lower() in ("", "true", "t", "1")):
            words.append(flag.names.split()[-1] + (equals + value if flag.value else ""))
        else:
            words.append(word)
        if word == "--wait" and command and command.operand and _label_follows_wait(argv):
            words[-1] += f"={WAIT_DEFAULT:g}"
    return words, switched_off


def _label_follows_wait(argv: list[str]) -> bool:
    """`--wait` may have a time or not. In `switch --wait 5m` the 5m is the label, since nothing else could be."""
    position = argv.index("--wait") + 1
    if position == len(argv) or argv[position].replace(".", "").isdecimal():
        return False
    return not (argv[position][:1].isdecimal() and len(_bare_words(argv)) > 2)


def _bare_words(argv: list[str]) -> list[str]:
    return [word for before, word in zip(["", *argv], argv, strict=False) if word[:1] != "-" and before != "--simulate"]


def _time(text: str) -> float:
    try:
        return settings.seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, not {quote(text)}") from None


def fill_from_environment(options: argparse.Namespace) -> None:
    """Each of mig-parted's flags has a variable. Those of -f, -c and -k are settings, and read with the rest."""
    for flag in (DEBUG, *COMMANDS[options.command].flags):
        key = f"MIG_PARTED_{flag.variable}"
        if flag.variable and getattr(options, flag.dest) is None and (text := os.environ.get(key, "").strip()):
            try:
                setattr(options, flag.dest, text if flag.value else settings.boolean(text))
            except ValueError as error:
                raise BadInput(f"{key} {error}, not {quote(text)}") from None
