"""Which commands change MIG, in a command line and in the scripts that it names. Nothing is ever run."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from migd.edit.unit_files import followed
from migd.formats import scripts
from migd.system import files
from migd.system.host import SYSTEM_PATH, Host

MOST_DEPTH = 6  # of scripts and shells that call one another
MOST_BYTES = 2**18  # of a script; an installer may carry an archive after its commands

_TOOLS = ("nvidia-smi", "nvidia-mig-parted")
_MODE_FLAGS = ("-mig", "--multi-instance-gpu")
_SLICE_FLAG = re.compile(r"-[cd][gc]i|--(create|destroy)-(gpu|compute)-instance")
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "source", ".")
_COMMAND_FLAG = re.compile(r"-[a-z]*c[a-z]*|--command")
_PYTHON = re.compile(r"python[0-9.]*")
# These run a script that is among their words. Others, such as cp and chmod, only name it.
_WRAPPERS = re.compile(r"sudo|su|runuser|flock|env|exec|time(out)?|(io)?nice|nohup|setsid|xargs|systemd-(cat|run)")
# What follows one of these is text, or runs on another machine.
_TAKES_TEXT = re.compile(
    r"echo|printf|logger|_?log(_\w+)?|info|warn(ing)?|error|die|[ep]?grep|pkill|which|man|ssh|pdsh"
)
# How a script speaks of the folder that it is in.
_OWN_FOLDER = re.compile(r"^(\$\(|`|\$\{0|\$\{BASH_SOURCE).*[)`}]/")


class MigCommand(NamedTuple):
    words: str  # only the program and the word that makes it a change, since the rest may hold a secret
    file: Path
    sets_mode: bool


class CommandSearch:
    """For the commands of one unit, which start with these variables and in this folder."""

    def __init__(self, host: Host, variables: dict[str, str], folder: str) -> None:
        self._host, self._variables, self._folder = host, dict(variables), folder
        self._read: set[Path] = set()

    def in_text(self, text: str, file: Path, depth: int = 0) -> Iterator[MigCommand]:
        for words in scripts.shell_commands(text, self._variables) if depth < MOST_DEPTH else ():
            yield from self._in_words(words, file, depth + 1)

    def _in_words(self, words: Sequence[str], file: Path, depth: int) -> Iterator[MigCommand]:
        """The tools count at any position, since sites wrap them in functions of their own, such as `retry`."""
        may_run = True
        for position, word in enumerate(words):
            program, rest = os.path.basename(word), words[position + 1 :]
            if program in _TOOLS:
                yield from _changes(program, rest, file)
            elif program == "eval":
                yield from self.in_text(" ".join(rest), file, depth)
            elif (program in _SHELLS and (may_run or program != ".")) or _PYTHON.fullmatch(program):
                yield from self._in_interpreter(program, rest, file, depth)
            elif word == "-c" and os.path.basename(words[0]) in ("su", "runuser", "flock"):
                yield from self.in_text("".join(rest[:1]), file, depth)
            elif program == "cd" and rest and not position:
                self._folder = self._absolute(f"{rest[-1]}/", file)
            elif may_run and (script := self._script(word, file, is_program=not position)):
                yield from self._in_script(script, "", depth)
            elif not _TAKES_TEXT.fullmatch(program):
                may_run = may_run and (bool(position) or bool(_WRAPPERS.fullmatch(program)))
                continue
            return

    def _in_interpreter(self, program: str, words: Sequence[str], file: Path, depth: int) -> Iterator[MigCommand]:
        for position, word in enumerate(words):
            if _COMMAND_FLAG.fullmatch(word):
                yield from self.in_text("".join(words[position + 1 : position + 2]), file, depth)
                return
            is_an_option = position > 0 and re.fullmatch("[-+][a-zA-Z]*[oO]", words[position - 1]) and word.isalpha()
            if not word.startswith(("-", "+")) and not is_an_option:
                script = self._script(word, file, is_program=True, also_here=True)
                yield from self._in_script(script, program, depth) if script else ()
                return

    def _absolute(self, word: str, file: Path) -> str:
        own_folder = os.path.join("/", os.path.relpath(file.parent, self._host.root))
        return os.path.normpath(os.path.join(self._folder, _OWN_FOLDER.sub(lambda _: f"{own_folder}/", word)))

    def _script(self, word: str, file: Path, is_program: bool, also_here: bool = False) -> Path | None:
        """The plain file that a word would run. A wrapper's other words, such as a lock's file, cannot be executed."""
        names = [self._absolute(word, file)] if "/" in word or also_here else []
        names += [] if "/" in word else [f"{folder}/{word}" for folder in SYSTEM_PATH.split(":")]
        paths = (followed(self._host, self._host.path(name)) for name in names)
        return next((path for path in paths if os.path.isfile(path) and (is_program or os.access(path, os.X_OK))), None)

    def _in_script(self, path: Path, interpreter: str, depth: int) -> Iterator[MigCommand]:
        if path in self._read:
            return
        self._read.add(path)
        text = ""
        with suppress(OSError):
            text = files.content(path, MOST_BYTES).decode(errors="replace")
        first = text.partition("\n")[0]
        named = [os.path.basename(word) for word in first[2:].split()] if first.startswith("#!") else ["sh"]
        named = [interpreter] if interpreter else named
        if "\0" in text[:1024]:
            return  # a compiled program
        if any(map(_PYTHON.fullmatch, named)):
            for words in scripts.python_commands(text):
                yield from self._in_words(words, path, depth + 1)
        elif any(name in _SHELLS for name in named):
            yield from self.in_text(text, path, depth)


def _changes(tool: str, arguments: Sequence[str], file: Path) -> Iterator[MigCommand]:
    flags = [word.partition("=")[0] for word in arguments]
    if "-h" in flags or "--help" in flags:
        return
    if tool == "nvidia-mig-parted":
        verb = next((word for word in arguments if not word.startswith("-")), "")
        if verb in ("apply", "restore"):
            yield MigCommand(f"{tool} {verb}", file, sets_mode=True)
        return
    for flag in flags:
        if flag in _MODE_FLAGS:
            yield MigCommand(f"{tool} {flag}", file, sets_mode=True)
        elif _SLICE_FLAG.fullmatch(flag) and "mig" in flags:
            yield MigCommand(f"{tool} mig {flag}", file, sets_mode=False)
