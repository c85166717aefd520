"""/etc/migd.conf and the environment: reading the settings, and changing one line."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from migd.core.errors import MOST_PROBLEMS_SHOWN, nearest, quote
from migd.core.settings import ENVIRONMENT, KEYS, MIG_MANAGER_FILES, PARSERS, Settings, unit_names
from migd.formats.text import LINE_END, decode, decode_as_saved, encode, plain_spaces

_LINE = re.compile(r"\s*(?:export\s+)?([A-Za-z_][A-Za-z0-9_-]*)\s*=(.*)", re.IGNORECASE)
_VALUE = re.compile(r"""((?:'[^']*'|"(?:[^"\\]|\\.)*")+)\s*(#.*)?""")

_ALIASES = {
    "MIG_PARTED_SELECTED_CONFIG": "selected_config",
    "MIG_PARTED_CONFIG_FILE": "config_file",
    "MIG_PARTED_HOOKS_FILE": "hooks_file",
    "MIG_PARTED_MODE_CHANGE_ONLY": "mode_only",
}
NAMES = _ALIASES | KEYS  # the setting that each key stands for, in rising rank
_FLAGS = "DEBUG SKIP_RESET VALID_CONFIG OUTPUT_FORMAT CONFIG_LABEL OUTPUT_FILE CHECKPOINT_FILE"
_VARIABLES = (*NAMES, *(f"MIG_PARTED_{flag}" for flag in _FLAGS.split()))


class _Given(NamedTuple):
    key: str
    value: str
    origin: str
    file: str = ""


def relevant(environment: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in environment.items() if re.match(r"MIGD_(?!RUN_|DEVICE$)|MIG_PARTED_", key)}


def is_conf(file: str, data: bytes) -> bool:
    """As opposed to a config. The name alone will not do, since Ansible validates a copy that has none."""
    text = plain_spaces(decode(file, data))
    lines = [line for line in text.split("\n") if line.strip() and not line.lstrip().startswith("#")]
    if lines and _LINE.fullmatch(lines[0]):
        return True
    if any("mig-configs" in line for line in lines):
        return False
    return file.endswith(".conf") or bool(re.search(r"(?i)\bMIG(D|_PARTED)_\w{1,40} {0,9}=", text))


def parse(
    data: bytes, file: str, *environments: Mapping[str, str], drop_ins: Sequence[tuple[str, bytes]] = ()
) -> Settings:
    """Each drop-in, and then each environment, outranks the file and those before it.

    What is wrong in a line goes to `problems`, so that the other lines can still serve a fallback.
    """
    text = plain_spaces(decode(file, data))
    given: list[_Given] = []
    problems: list[str] = []
    for name, lines in [(file, text), *((name, plain_spaces(decode(name, more))) for name, more in drop_ins)]:
        in_file, mistakes = _read_lines(lines, name)
        given += [in_file[key] for key in NAMES if key in in_file]
        problems += mistakes
    warnings = []
    for environment in environments:
        for key in relevant(environment):
            if key not in _VARIABLES:
                warnings.append(f"{key} in the environment is not a setting{nearest(key, _VARIABLES)}")
        for key in NAMES:
            value = environment.get(key, "").strip()
            if key in _ALIASES and value in MIG_MANAGER_FILES:
                warnings.append(f"ignoring {key}={value}: it names a stock file of nvidia-mig-manager")
            elif value:
                given.append(_Given(key, value, ENVIRONMENT))

    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    overridden = []
    files: dict[str, str] = {}
    for key, value, origin, source in given:
        name = NAMES[key]
        if not value and PARSERS[name] is not unit_names:
            # An empty value means the default, except that an empty list of units means none.
            if files.get(name) != source:
                values.pop(name, None)
                origins.pop(name, None)
            files[name] = source
            continue
        try:
            values[name] = _parse_value(name, value)
        except ValueError as error:
            problems.append(f"{origin}: {key} {error}, not {quote(value)}")
            continue
        if origin == ENVIRONMENT and origins.get(name, ENVIRONMENT) != ENVIRONMENT:
            overridden.append(f"{key} in the environment overrides {origins[name]}")
        origins[name], files[name] = origin, source
    return Settings(
        **values,
        origins=origins,
        files={name: source for name, source in files.items() if source},
        overridden=tuple(overridden),
        problems=tuple(problems),
        warnings=tuple(warnings),
        blank=not text.strip(),
    )


def _parse_value(name: str, value: str) -> object:
    if not value.replace("\t", " ").isprintable():
        raise ValueError("must be printable text in UTF-8")
    return PARSERS[name](value)


def _read_lines(text: str, file: str) -> tuple[dict[str, _Given], list[str]]:
    given: dict[str, _Given] = {}
    problems: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        if len(problems) > MOST_PROBLEMS_SHOWN:
            break
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        origin, match = f"{file}:{number}", _LINE.fullmatch(line)
        if not match:
            problems.append(f"{origin}: expected KEY=value, not {quote(line.strip())}")
        elif (key := match[1].upper()) not in NAMES:
            problems.append(f"{origin}: unknown setting {quote(match[1])}{nearest(key, NAMES)}")
        elif key in given:
            problems.append(f"{origin}: {key} is given twice; first at {given[key].origin}")
        elif (value := _split_value(match[2])[0]) is None:
            problems.append(f"{origin}: the quotes around the value of {key} do not pair up")
        else:
            given[key] = _Given(key, value, origin, file)
    return given, problems


def _split_value(raw: str) -> tuple[str | None, str]:
    """A value and its trailing comment. Nothing is expanded: `$` and backquotes are plain text."""
    if raw.lstrip().startswith(("'", '"')):
        match = _VALUE.fullmatch(raw.strip()) if len(raw) < 2**16 else None
        return ("".join(shlex.split(match[1])).strip(), match[2] or "") if match else (None, "")
    value, *comment = re.split(r"\s(?=#)", raw, maxsplit=1)
    return value.strip(), "".join(comment)


def assign(data: bytes, file: str, name: str, value: str) -> bytes:
    """A conf with one setting changed. Its other lines, its encoding and its kind of line end stay."""
    text, codec = decode_as_saved(file, data)
    lines = LINE_END.split(text)
    if not lines[-1]:
        lines.pop()

    own_key = f"MIGD_{name.upper()}"
    wanted = f"{own_key}={shlex.quote(value)}"
    readable = [*map(plain_spaces, lines)]  # as `parse` sees them
    assignments = {
        match[1].upper(): (row, match[2]) for row, line in enumerate(readable) if (match := _LINE.fullmatch(line))
    }
    keys = [key for key in NAMES if NAMES[key] == name and key in assignments]
    if keys:
        row, old_value = assignments[keys[-1]]  # the one that ranks highest
        export = "export " if readable[row].lstrip().lower().startswith("export") else ""
        comment = _split_value(old_value)[1]
        lines[row] = f"{export}{wanted}  {comment}".rstrip()
    else:
        examples = [row for row, line in enumerate(lines) if re.match(rf"#\s*{own_key}=", line)]
        lines.insert(examples[0] + 1 if examples else len(lines), wanted)

    first_end = LINE_END.search(text)
    line_end = first_end[0] if first_end else "\n"
    return encode("".join(line + line_end for line in lines), codec)
