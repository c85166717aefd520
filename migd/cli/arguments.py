"""Reads the command line, and the variables that stand for flags."""

import argparse
import os
import shlex
from collections.abc import Collection
from functools import partial
from typing import Any

from migd import __version__
from migd.cli.commands import COMMANDS, DEBUG, GROUPS, SIMULATE, Flag
from migd.core import settings, times
from migd.core.errors import BadInput, nearest, quote
from migd.system import log

WAIT_DEFAULT = 3600.0
_NO_TIME = "\0"  # the value of a --wait that stands alone; no real argument can hold this
_LIKELY_INDEXES = 16  # few nodes have more GPUs, and few people wait fewer seconds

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
            how: dict[str, Any] = {"type": _limit} if operand["dest"] == "time" else {}
            sub.add_argument(**operand, **how)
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
