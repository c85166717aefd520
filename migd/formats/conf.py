"""/etc/migd.conf and the environment: reading the settings, and changing one line."""

import re
import shlex
from collections.abc import Mapping, Sequence

from migd.core.errors import MOST_PROBLEMS_SHOWN, nearest, quote
from migd.core.ranking import Line, Source, combine
from migd.core.settings import ALIASES, ENVIRONMENT, LISTS, MIG_MANAGER_FILES, NAMES, Settings, parse_value
from migd.core.times import doubt_about_limit
from migd.formats.text import LINE_END, decode, decode_as_saved, encode, plain_spaces

_LINE = re.compile(r"\s*(?:export\s+)?(?P<key>[A-Za-z_][A-Za-z0-9_-]*)\s*(?P<plus>\+?)=(?P<rest>.*)", re.IGNORECASE)
_VALUE = re.compile(r"""((?:'[^']*'|"(?:[^"\\]|\\.)*")+)\s*(#.*)?""")

_FLAGS = "DEBUG SKIP_RESET VALID_CONFIG OUTPUT_FORMAT CONFIG_LABEL OUTPUT_FILE CHECKPOINT_FILE"
_VARIABLES = (*NAMES, *(f"MIG_PARTED_{flag}" for flag in _FLAGS.split()))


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
    return file.endswith(".conf") or bool(re.search(r"(?i)\bMIG(D|_PARTED)_\w{1,40} {0,9}\+?=", text))


def parse(
    data: bytes, file: str, *environments: Mapping[str, str], drop_ins: Sequence[tuple[str, bytes]] = ()
) -> Settings:
    """Each drop-in, and then each environment, outranks the file and those before it."""
    sources = [read_file(file, data), *(read_file(name, more, is_drop_in=True) for name, more in drop_ins)]
    return combine([*sources, *map(read_environment, environments)])


def read_environment(environment: Mapping[str, str]) -> Source:
    lines, problems, mistaken = [], [], set()
    warnings = [
        f"{key} in the environment is not a setting{nearest(key, _VARIABLES)}"
        for key in relevant(environment)
        if key not in _VARIABLES
    ]
    for key, name in NAMES.items():
        value = environment.get(key, "").strip()
        if key in ALIASES and value in MIG_MANAGER_FILES:
            warnings.append(f"ignoring {key}={value}: it names a stock file of nvidia-mig-manager")
        elif fault := _fault_of_value(key, value):
            problems.append(f"{ENVIRONMENT}: {fault}")
            mistaken.add(name)
        elif value:
            lines.append(Line(key, value, ENVIRONMENT))
    return Source("", tuple(lines), tuple(problems), (*warnings, *_doubts(lines)), mistaken=frozenset(mistaken))


def _doubts(lines: Sequence[Line]) -> tuple[str, ...]:
    limits = [line for line in lines if line.name == "pool_max_time"]
    return tuple(
        f"{line.origin}: in {line.key}, {doubt}" for line in limits if (doubt := doubt_about_limit(line.value))
    )


def read_file(file: str, data: bytes, is_drop_in: bool = False) -> Source:
    """What is wrong in a line goes to `problems`, and the other lines still count."""
    text = plain_spaces(decode(file, data))
    lines: list[Line] = []
    first_at: dict[str, str] = {}
    problems: list[str] = []
    strays: list[str] = []
    mistaken: set[str] = set()
    badly_added: set[str] = set()
    for number, row in enumerate(text.split("\n"), 1):
        if not row.strip() or row.lstrip().startswith("#"):
            continue
        origin, match = f"{file}:{number}", _LINE.fullmatch(row)
        if not match or (key := match["key"].upper()) not in NAMES:
            if len(strays) <= MOST_PROBLEMS_SHOWN:  # each guess takes time, and the file may be anything
                strays.append(row)
                problems.append(f"{origin}: {_fault_of_stray(row)}")
            continue
        value = _split_value(match["rest"])[0]
        line = Line(key, value or "", origin, file, adds=bool(match["plus"]))
        if value is None:
            fault = f"the quotes around the value of {key} do not pair up"
        else:
            fault = _fault_of_line(line, first_at.get(key, ""), is_drop_in)
        first_at.setdefault(key, origin)
        if fault:
            problems.append(f"{origin}: {fault}")
            (badly_added if line.adds and line.name in LISTS else mistaken).add(line.name)
        else:
            lines.append(line)
    mistaken |= {name for row in strays for name in _meant_by(row)} - {line.name for line in lines}
    return Source(
        file,
        _ranked(lines),
        tuple(problems[: MOST_PROBLEMS_SHOWN + 1]),
        _doubts(lines),
        mistaken=frozenset(mistaken),
        badly_added=frozenset(badly_added),
        is_garbled=bool(strays),
        is_blank=not text.strip(),
    )


def _ranked(lines: Sequence[Line]) -> tuple[Line, ...]:
    """migd's own key outranks mig-parted's in the same file, unless it is empty."""
    given = {line.name for line in lines if line.key in ALIASES and line.value}
    counting = [line for line in lines if line.value or line.name not in given]
    return tuple(sorted(counting, key=lambda line: line.key not in ALIASES))


def _fault_of_line(line: Line, first_at: str, is_drop_in: bool) -> str:
    if line.adds and line.name not in LISTS:
        return f"{line.key} is not a list, so += cannot add to it; write {line.key}="
    if first_at and not line.adds:
        advice = "; += adds to a list" if line.name in LISTS else ""
        return f"{line.key} is given twice; first at {first_at}{advice}"
    if is_drop_in and line.name == "selected_config" and not line.value:
        # A template whose variable is unset writes this, and the next boot would then make no slices.
        return f"{line.key} is empty, which a drop-in may not have; give a label, or remove the line"
    return _fault_of_value(line.key, line.value)


def _fault_of_value(key: str, value: str) -> str:
    try:
        parse_value(NAMES[key], value)
    except ValueError as error:
        return f"{key} {error}, not {quote(value)}"
    return ""


def _fault_of_stray(row: str) -> str:
    if match := _LINE.fullmatch(row):
        return f"unknown setting {quote(match['key'])}{nearest(match['key'], NAMES)}"
    return f"expected KEY=value, not {quote(row.strip())}"


def _meant_by(row: str) -> list[str]:
    """The setting that a line with no known key was probably for. The prefix is left out, since all have it."""
    from difflib import get_close_matches

    word = re.search(r"(?:export\s+)?(?:migd_)?([\w-]+)", row[:200].lower())
    return get_close_matches(word[1], set(NAMES.values()), n=1, cutoff=0.75) if word else []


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
        match["key"].upper(): (row, match["rest"])
        for row, line in enumerate(readable)
        if (match := _LINE.fullmatch(line))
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
