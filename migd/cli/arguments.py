"""The commands and their flags."""

import argparse
import os
import shlex
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

from migd import __version__
from migd.core import settings, times
from migd.core.errors import BadInput, nearest, quote
from migd.system import log

WAIT_DEFAULT = 3600.0
_NO_TIME = "\0"  # the value of a --wait that stands alone; no real argument can hold this
_LIKELY_INDEXES = 16  # few nodes have more GPUs, and few people wait fewer seconds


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
TRIAL = Flag("--trial", "save the change only if the services stay up this long, such as 5m; else go back", "TIME")
ROLLING = Flag("--rolling", "change the free GPUs now, even if others are busy")
_JOB_ID = {"dest": "id", "metavar": "ID", "help": "as `migd jobs` shows it"}

COMMANDS = {
    "status": Command(
        "status:status",
        "show the selection, every fault and every slice",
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
        (TRIAL, ROLLING, WAIT, JSON),
        {"dest": "label", "metavar": "LABEL"},
    ),
    "set": Command(
        "change:set_gpus",
        "change some GPUs, and keep that across reboots",
        "migd set 1 4g.40gb,2g.20gb,19",
        (DRY_RUN, TRIAL, WAIT, JSON),
        {"dest": "devices", "metavar": "GPUS", "help": "indexes, ranges such as 4-7, PCI addresses, UUIDs, or all"},
        {
            "dest": "profiles",
            "metavar": "PROFILES",
            "nargs": "+",
            "help": "profile names or ids, each with a count if you like, as in 2x1g.10gb,9; or off; or on, for MIG "
            "with no instances; or pool",
        },
    ),
    "undo": Command(
        "change:undo",
        "go back to how things were before the last change",
        "migd undo --dry-run",
        (DRY_RUN, WAIT, JSON),
    ),
    "forget": Command(
        "forget:forget",
        "write off a card that has left the node",
        "migd forget 0000:3b:00.0",
        (JSON,),
        {"dest": "card", "metavar": "CARD", "help": "its PCI address or UUID, as `migd status` shows them"},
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
        "run a command on a slice, or on whole GPUs",
        "migd run 10gb -- python train.py",
        (
            WAIT._replace(
                help="wait for a free slice, at most this long, such as 90, 30s or 5m (default 1h; in a pool, a day)"
            ),
            Flag("--time", "in a pool, end the job after this long, such as 8h, 1h30m or 2:00:00", "TIME"),
        ),
        {
            "dest": "slice",
            "metavar": "NAME|SIZE|PROFILE|UUID|gpu[*N] -- COMMAND",
            "help": "a slice's name, the least memory, such as 10gb, a profile, a slice's UUID, or N whole GPUs",
        },
    ),
    "jobs": Command(
        "jobs:jobs",
        "list the pool's jobs, and those who wait",
        "migd jobs --since 30d",
        (Flag("--since", "add the jobs that have ended within this time, and each user's hours", "TIME"), JSON),
    ),
    "cancel": Command(
        "jobs:cancel", "end a job of the pool, or take a request out of the line", "migd cancel 12", (), _JOB_ID
    ),
    "extend": Command(
        "jobs:extend",
        "give a job of the pool more time",
        "migd extend 12 1h30m",
        (),
        _JOB_ID,
        {"dest": "time", "metavar": "TIME", "type": lambda text: _limit(text), "help": "how much more, such as 1h30m"},
    ),
    "assert": Command(
        "verify:assert_applied",
        "exit 0 if a label is in place, else 1",
        "migd assert -c all-balanced",
        (FILE, LABEL, MODE_ONLY, Flag("-a --valid-config", "check the syntax only", variable="VALID_CONFIG")),
    ),
    "check": Command(
        "verify:check",
        "check layouts or a conf, with no GPU or root",
        "migd check layouts.yaml --gpus 8xh100-80gb",
        (GPUS, Flag("-c --selected-config", "only this label has to fit", "LABEL"), JSON),
        {
            "dest": "files",
            "nargs": "+",
            "metavar": "FILE",
            "help": "a file of layouts, or a conf such as /etc/migd.conf",
        },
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
            "help": "for each GPU: NAME=40gb, NAME=3g.40gb, NAME=10gb*3, NAME=10gb*max or NAME=50%%",
        },
    ),
    "doctor": Command("doctor:doctor", "look for what would get in migd's way", "migd doctor --json", (JSON,)),
    "selftest": Command(
        "selftest:selftest",
        "try migd on a real GPU, and write a report",
        "migd selftest --read-only",
        (
            Flag("--read-only", "change nothing, and report what can be read; this is safe beside jobs"),
            Flag("--report", "write the report to this file, not to one in the current folder", "FILE"),
        ),
        {
            "dest": "gpu",
            "nargs": "?",
            "metavar": "GPU",
            "help": "a spare GPU, whose instances the test destroys and makes again; with --read-only, any GPUs",
        },
    ),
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
        "take over from nvidia-mig-manager, or adopt the layout",
        "migd import --write",
        (Flag("--write", "write the files, instead of showing them"),),
    ),
    "refresh-cdi": Command("change:refresh_cdi", "write the CDI devices of named slices again", "migd refresh-cdi"),
    "daemon": Command("change:daemon", "keep the selection in place; migd.service runs this", "migd daemon"),
    "pool": Command(
        "pool:pool",
        "serve slices on demand; migd-pool.service runs this",
        "migd pool",
        (Flag("--give-back", "make the jobs' device files everybody's again, as removing the package does"),),
    ),
}

# By what a person came to do, for --help and the man page. The first group is all that most people need.
GROUPS = {
    "start here": ("status", "list", "switch", "run"),
    "change the layout": ("plan", "set", "undo", "history"),
    "in a pool": ("jobs", "cancel", "extend"),
    "write a layout": ("suggest", "check", "export", "generate-config"),
    "set up a node, or find a fault": ("doctor", "forget", "selftest", "import"),
    "in scripts, as with nvidia-mig-parted": ("apply", "assert", "checkpoint", "restore"),
    "for systemd": ("daemon", "pool", "refresh-cdi"),
}

_EPILOG = """example:
  migd --simulate 8xa100-40gb plan -c all-balanced

`migd COMMAND --help` shows a command's own flags.

exit status:
  0 done   1 another layout, or a failure   2 bad input or impossible layout
  3 a GPU is busy   4 a reboot is needed"""


def _overview() -> str:
    lines = ["Keep this node's NVIDIA GPUs partitioned (MIG) as /etc/migd.conf says."]
    width = max(map(len, COMMANDS))
    for title, names in GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:{width}}  {COMMANDS[name].help}" for name in names)]
    return "\n".join(lines)


def _build(names: Collection[str]) -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """migd's own parser, and those of these commands."""
    formatter = partial(argparse.RawDescriptionHelpFormatter, width=80)
    style: dict[str, Any] = {"formatter_class": formatter, "allow_abbrev": False}
    usage = "migd [-h] [-v] [-d] [--simulate GPUS] COMMAND ..."
    parser = argparse.ArgumentParser("migd", usage, _overview(), _EPILOG, **style)
    parser.add_argument("-v", "--version", action="version", version=f"migd version {__version__}")
    _add(parser, (DEBUG, SIMULATE), None)
    commands = parser.add_subparsers(prog="migd", metavar="COMMAND", dest="command", help=argparse.SUPPRESS)
    parsers = {}
    for name in names:
        command = COMMANDS[name]
        about, epilog = f"{command.help[0].upper()}{command.help[1:]}.", f"example:\n  {command.example}"
        sub = parsers[name] = commands.add_parser(name, description=about, epilog=epilog, **style)
        sub.set_defaults(handler=command.handler)
        for operand in command.operands:
            sub.add_argument(**operand)
        _add(sub, command.flags, None)
        _add(sub, (DEBUG, SIMULATE), argparse.SUPPRESS)
    return parser, parsers


def _add(parser: argparse.ArgumentParser, flags: tuple[Flag, ...], default: object) -> None:
    for flag in flags:
        how: dict[str, Any] = {"metavar": flag.value} if flag.value else {"action": "store_true"}
        if flag.value == "TIME":
            how["type"] = _limit if flag.dest == "time" else _time
        if flag.dest == "wait":
            how |= {"nargs": "?", "const": _NO_TIME}
        parser.add_argument(*flag.names.split(), help=flag.help, default=default, **how)


def parse(argv: list[str]) -> argparse.Namespace:
    parser, parsers = _build(argv[:1] if argv and argv[0] in COMMANDS else COMMANDS)  # building them all takes 10 ms
    if argv[:1] in (["help"], ["h"]):
        argv = [*argv[1:2], "--help"]
    name = next(iter(_bare_words(argv)), None)
    if name is not None and name not in COMMANDS:
        parser.error(f"unknown command {quote(name)}{nearest(name, COMMANDS)}")
    own_parser = parsers[name] if name else parser  # whose usage a mistake is shown with
    program: list[str] = []
    if name == "run":
        # What follows `--` is the command's own, and no flag of migd's.
        split = argv.index("--") if "--" in argv else len(argv)
        argv, program = argv[:split], argv[split + 1 :]
        if not any(program[:1]) and not {"-h", "--help"} & set(argv):
            own_parser.error("run needs a command after `--`, as in: migd run 10gb -- python train.py")
    words, switched_off = _respell(argv)
    for position, word in enumerate(words[:-1] if name in ("switch", "set", "run") else ()):
        if word == "--wait" and _operand_follows_wait(words, position, own_parser):
            words[position] += f"={_NO_TIME}"  # or argparse would take the operand for its time
    options, unknown = parser.parse_known_args(words)
    if unknown:
        own_parser.error(f"unrecognized arguments: {' '.join(map(quote, unknown[:8]))}")
    if not options.command:
        parser.print_help()
        parser.exit(2)
    options.program = program
    options.wait_is_default = getattr(options, "wait", None) == _NO_TIME
    if options.wait_is_default:
        options.wait = WAIT_DEFAULT
    if options.command == "plan" and options.label:
        options.selected_config = options.label
    if options.command == "set":
        options.devices, options.profiles = _gpus_and_profiles([options.devices, *options.profiles])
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
    return words, switched_off


def _operand_follows_wait(words: list[str], flag_at: int, parser: argparse.ArgumentParser) -> bool:
    """`--wait` may have a time or not. In `switch --wait 5m` the 5m is the label, since nothing else could be."""
    position = flag_at + 1
    following = words[position]
    if not following[:1].isdecimal():
        return True
    name, *operands = _bare_words(words)
    if name != "set":
        return len(operands) == 1 and not following.replace(".", "").isdecimal()
    # A GPU's index and a profile's id look like times, so the reading that makes sense is taken.
    others = _bare_words(words[:position] + words[position + 1 :])[1:]
    if not (_is_a_time(following) and _is_set_request(others)):
        return len(others) < 2 or _is_set_request(operands)
    could_be_the_gpu = following in map(str, range(_LIKELY_INDEXES)) and not _bare_words(words[:position])[1:]
    if could_be_the_gpu and _is_set_request(operands):
        as_time, as_gpu = shlex.join([f"--wait={following}", *others]), shlex.join([*operands, "--wait"])
        parser.error(f"{following} could be a time or a GPU; write `migd set {as_time}` or `migd set {as_gpu}`")
    return False


def _is_a_time(word: str) -> bool:
    try:
        times.seconds(word)
    except ValueError:
        return False
    return True


def _is_set_request(operands: list[str]) -> bool:
    from migd.edit.set import parse_set_request

    if len(operands) < 2:
        return False
    try:
        parse_set_request(*_gpus_and_profiles(operands))
    except BadInput:
        return False
    return True


def _gpus_and_profiles(operands: list[str]) -> tuple[str, str]:
    """A list of GPUs goes on after a comma. Otherwise the 5 in `set 0, 5 19` would be a profile's id."""
    end = 1
    while end < len(operands) - 1 and (operands[end - 1].endswith(",") or operands[end].startswith(",")):
        end += 1
    return " ".join(operands[:end]), " ".join(operands[end:])


def _bare_words(argv: list[str]) -> list[str]:
    """The command and its operands, as far as that matters for `--wait`. Its own time is among them."""
    pairs = zip(["", *argv], argv, strict=False)
    return [word for before, word in pairs if word[:1] != "-" and before not in ("--simulate", "--time", "--trial")]


def _time(text: str) -> float | str:
    if text == _NO_TIME:
        return text
    try:
        return times.seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, not {quote(text)}") from None


def _limit(text: str) -> float | str:
    if doubt := times.doubt_about_limit(text):
        log.warning(doubt)
    return _time(text)


def fill_from_environment(options: argparse.Namespace) -> None:
    """Each of mig-parted's flags has a variable. Those of -f, -c and -k are settings, and read with the rest."""
    for flag in (DEBUG, *COMMANDS[options.command].flags):
        key = f"MIG_PARTED_{flag.variable}"
        if flag.variable and getattr(options, flag.dest) is None and (text := os.environ.get(key, "").strip()):
            try:
                setattr(options, flag.dest, text if flag.value else settings.boolean(text))
            except ValueError as error:
                raise BadInput(f"{key} {error}, not {quote(text)}") from None
