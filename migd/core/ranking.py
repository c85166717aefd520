"""From the lines of the conf, its drop-ins and the environment to the settings, with stored lines for those lost."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from migd.core.errors import Trouble
from migd.core.frozen import frozen
from migd.core.settings import ENVIRONMENT, NAMES, PARSERS, UNIT_LISTS, Settings, parse_value


@frozen
class Line:
    """One that can be read."""

    key: str
    value: str
    origin: str
    file: str = ""  # empty for the environment
    adds: bool = False  # it has `+=`

    @property
    def name(self) -> str:
        return NAMES.get(self.key, "")


@frozen
class Source:
    """What one file or one environment says."""

    file: str = ""
    lines: tuple[Line, ...] = ()  # in rising rank
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    trouble: Trouble = Trouble.OTHER
    mistaken: frozenset[str] = frozenset()  # the settings for which it has a line that cannot be read
    badly_added: frozenset[str] = frozenset()  # the lists for which that line has `+=`, and so replaces nothing
    is_garbled: bool = False  # it has a line that may have been meant for any setting
    is_lost: bool = False  # none of it can be read
    is_blank: bool = False  # it is missing or holds nothing, not even a comment

    def gave(self, line: Line) -> bool:
        """A folder that cannot be listed stands for the files in it."""
        return line.file == self.file or (self.is_lost and os.path.dirname(line.file) == self.file)


def combine(sources: Sequence[Source], stored: Sequence[Line] | None = None) -> Settings:
    """Each source outranks those before it. `stored` has the last good lines, and is given only beside a mistake."""
    values: dict[str, Any] = {}
    last_lines: dict[str, Line] = {}
    overridden, kept, unknown = [], set(), set()
    for name in PARSERS:
        old = [line for line in stored or () if line.name == name]
        read = [line for source in sources for line in source.lines if line.name == name]
        for line in read if stored is None else _with_stored(name, sources, old):
            with suppress(ValueError):  # a stored line may be damaged, or come from another release
                value = parse_value(name, line.value)
                before = values.get(name, getattr(Settings, name))
                if line.adds:
                    value = tuple(dict.fromkeys((*before, *value))) if isinstance(value, tuple) else before
                values[name] = value
                if not line.file and (earlier := last_lines.get(name)) and earlier.file and _has_value(earlier):
                    overridden.append(f"{line.key} in the environment overrides {earlier.origin}")
                last_lines[name] = line
        if name in last_lines and last_lines[name] not in read:
            kept.add(name)
        if not old and _is_unread(name, sources, has_stored=stored is not None):
            unknown.add(name)
    troubles = {source.trouble for source in sources if source.problems}
    return Settings(
        **values,
        origins={name: line.origin for name, line in last_lines.items() if _has_value(line)},
        files={name: line.file for name, line in last_lines.items() if line.origin != ENVIRONMENT},
        overridden=tuple(overridden),
        problems=tuple(problem for source in sources for problem in source.problems),
        trouble=troubles.pop() if len(troubles) == 1 else Trouble.OTHER,
        warnings=tuple(warning for source in sources for warning in source.warnings),
        kept=frozenset(kept),
        unknown=frozenset(unknown),
    )


def _has_value(line: Line) -> bool:
    """As opposed to one that brings the default back."""
    return bool(line.value) or line.adds or line.name in UNIT_LISTS


def _with_stored(name: str, sources: Sequence[Source], old: Sequence[Line]) -> list[Line]:
    """The lines for one setting. A stored line keeps its file's rank, or a mistake would hand over to a lower file."""
    in_files = [line for line in old if line.file]
    is_set = any(line.name == name and line.file and not line.adds for source in sources for line in source.lines)
    lines = [] if is_set else [*in_files]
    for source in sources:
        own = [line for line in source.lines if line.name == name]
        was = [line for line in old if source.gave(line)]
        if source.file and not is_set:
            lines += own
        elif name in source.mistaken:
            # Of a key that is given twice, neither line is sure. And the file may have been renamed.
            sure = was or (in_files if source.file else [])
            lines += [*_setting(own), *sure, *_adding(own)]
        elif source.is_garbled or source.is_lost or name in source.badly_added:
            lines += [*_setting(was), *_setting(own), *_adding(was), *_adding(own)]
        else:
            lines += own
    return lines


def _setting(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if not line.adds]


def _adding(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if line.adds]


def _is_unread(name: str, sources: Sequence[Source], has_stored: bool) -> bool:
    """Whether the last word on a setting may be one that cannot be read. Stored lines tell what a lost file had."""
    for source in reversed(sources):
        if name in source.mistaken | source.badly_added or (source.is_lost and not has_stored):
            return True
        if any(line.name == name and not line.adds for line in source.lines):
            return False
    return False
