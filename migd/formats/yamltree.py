"""YAML as a tree of text with line numbers, within fixed limits.

Scalars stay text, so a label `010` or `no` and a filter `0x20B010DE` mean what they say. Repeated keys are
kept for the reader to report, where PyYAML would drop all but the last.
"""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

from migd.core.errors import MOST_PROBLEMS_SHOWN, BadInput, nearest, quote
from migd.formats.text import leftover_in_text, leftover_in_value

MOST_DEPTH = 32
MOST_NODES = 1_000_000  # with aliases expanded; a 4 MiB config without any has about half as many
MOST_CHARACTERS = 32 * 2**20  # likewise
MOST_TEXTS = 1000  # within one file; each takes a parser of its own, which costs far more than a node
_UNREADABLE = "\ufffd"


class NotYaml(BadInput):
    """The text cannot be read as YAML at all."""


class YamlNode:
    __slots__ = ("line",)
    line: int


class Scalar(YamlNode):
    __slots__ = ("text",)

    def __init__(self, line: int, text: str) -> None:
        self.line, self.text = line, text


class Null(Scalar):
    """Nothing, `~` or `null`. It keeps its text for where a name is expected."""

    __slots__ = ()


class Block(Scalar):
    """Text after a `|`. Each of its lines is a line of the file, which is not so for quoted text."""

    __slots__ = ()


class Items(YamlNode):
    __slots__ = ("items",)

    def __init__(self, line: int, items: list[YamlNode]) -> None:
        self.line, self.items = line, items


class Map(YamlNode):
    __slots__ = ("pairs",)

    def __init__(self, line: int, pairs: list[tuple[Scalar, YamlNode]]) -> None:
        self.line, self.pairs = line, pairs

    def get(self, key: str) -> YamlNode | None:
        return next((value for name, value in self.pairs if word(name) == key), None)


def word(node: YamlNode) -> str:
    """A keyword, without regard to stray spaces and letter case."""
    return node.text.strip().lower() if isinstance(node, Scalar) else ""


def show(node: YamlNode) -> str:
    if isinstance(node, Scalar):
        return "nothing" if isinstance(node, Null) else quote(node.text)
    return "a list" if isinstance(node, Items) else "a mapping"


class Reader:
    """Reads one file's documents and collects the problems found in them."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.problems: list[str] = []
        self.aliased: set[YamlNode] = set()
        self._nodes = self._characters = self._texts = 0

    def at(self, node: YamlNode) -> str:
        return f"{self.file}:{node.line}"

    def problem(self, node: YamlNode, text: str) -> None:
        message = f"{self.at(node)}: {text}"
        if len(self.problems) > 20 * MOST_PROBLEMS_SHOWN:
            raise BadInput("\n".join([*dict.fromkeys(self.problems[:MOST_PROBLEMS_SHOWN]), "more problems follow"]))
        self.problems.append(message)

    def fields(self, node: Map, valid: tuple[str, ...], required: tuple[str, ...] = ()) -> dict[str, YamlNode]:
        """A mapping's values by key. Unknown, repeated and missing keys are problems."""
        found: dict[str, YamlNode] = {}
        advice = ""
        for key, value in node.pairs:
            if word(key) in found:
                self.problem(key, f"{quote(key.text)} is given twice")
            elif word(key) in valid:
                found[word(key)] = value
            else:
                guess = nearest(key.text, valid)
                advice += guess
                self.problem(key, f"unknown key {quote(key.text)}{guess or '; expected ' + ', '.join(valid)}")
        for name in required:
            if name not in found and quote(name) not in advice:
                self.problem(node, f"{quote(name)} is missing")
        return found

    def check_version(self, node: YamlNode | None) -> None:
        if node and word(node) != "v1":
            self.problem(node, f"unknown version {show(node)}; did you mean 'v1'?")

    def check_encoding(self, node: Scalar) -> None:
        """For text that is used as it stands, such as a label or a hook's argument."""
        if _UNREADABLE in node.text:
            self.problem(node, f"{show(node)} is not UTF-8; save the file as UTF-8")

    def documents(self, text: str, within: Scalar | None = None) -> list[YamlNode]:
        """Those of the file, or those of a text `within` it. All count towards the same limits."""
        import yaml

        self._text, self._within = text, within
        self._texts += bool(within)
        if within and self._texts > MOST_TEXTS:
            raise BadInput(f"{self.at(within)}: more than {MOST_TEXTS} texts in this file may hold a config")
        if text.lstrip().startswith("{"):
            text = text.replace("\t", " ")  # JSON may be indented with tabs
        if bad := re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]", text):
            line = self._line(text.count("\n", 0, bad.start()))
            raise NotYaml(f"{self.file}:{line}: control character {bad[0]!a}; is this a text file?")
        # Bytes that are not UTF-8, or what a wrong decoding left of them. They are harmless in a comment, but YAML
        # forbids them even there.
        text = re.sub(r"[\x80-\x9f\udc80-\udcff]", _UNREADABLE, text)
        self._anchors: dict[str, tuple[YamlNode, int, int]] = {}
        try:
            events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
            starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
            trees = (self._node(next(events), events, 1) for _ in starts)
            return [tree for tree in trees if not isinstance(tree, Null)]
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            raise NotYaml(self._syntax_error(error, text)) from None

    @property
    def _lines_are_the_files(self) -> bool:
        return self._within is None or isinstance(self._within, Block)

    def _line(self, row: int) -> int:
        """The file's line for a row of the text that is being read."""
        start = self._within.line if self._within else 0
        return start + 1 + row if self._lines_are_the_files else start

    def _syntax_error(self, error: Exception, text: str) -> str:
        mark = getattr(error, "problem_mark", None)
        lines = text.split("\n")
        row = min(mark.line, len(lines) - 1) if mark else 0
        what = getattr(error, "problem", None) or str(error).partition("\n")[0]
        if "nesting depth" in what:  # the scanner reads ahead, and can reach its own limit first
            return f"{self.file}:{self._line(row)}: nested more than {MOST_DEPTH} deep"
        findings = {row: f"not valid YAML: {what}"}
        if "\t" in lines[row]:
            tabs = [n for n, line in enumerate(lines) if n == row or re.match(r" *\t[ \t]*[^\s#]", line)]
            findings = dict.fromkeys(tabs[:MOST_PROBLEMS_SHOWN], "a tab where YAML needs spaces; indent with spaces")
        if leftover := leftover_in_text(text, row):
            findings[leftover[0]] = leftover[1]
        return "\n".join(f"{self.file}:{self._line(n)}: {findings[n]}" for n in sorted(findings))

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> YamlNode:
        kind, line = type(event).__name__, self._line(event.start_mark.line)
        nodes, characters = self._nodes, self._characters
        node: YamlNode
        if kind == "AliasEvent":
            if event.anchor not in self._anchors:
                guess = nearest(event.anchor, self._anchors)
                raise NotYaml(f"{self.file}:{line}: no anchor {quote(event.anchor)} comes before this alias{guess}")
            node, nodes, characters = self._anchors[event.anchor]
            self._count(line, nodes, characters)
            self.aliased.add(node)
            return node
        if kind == "ScalarEvent":
            self._count(line, 1, len(event.value))
            null = not event.style and event.value in ("", "~", "null", "Null", "NULL")
            block = event.style == "|" and self._lines_are_the_files
            node = (Null if null else Block if block else Scalar)(line, event.value)
        elif depth > MOST_DEPTH:
            raise BadInput(f"{self.file}:{line}: nested more than {MOST_DEPTH} deep")
        else:
            self._count(line, 2, 0)
            children = []
            while not type(child := next(events)).__name__.endswith("EndEvent"):
                children.append(self._node(child, events, depth + 1))
            node = Items(line, children) if kind == "SequenceStartEvent" else self._map(line, children)
        if event.anchor:
            self._anchors[event.anchor] = node, self._nodes - nodes, self._characters - characters
            self._count(line, 2, 0)
        return node

    def _count(self, line: int, nodes: int, characters: int) -> None:
        self._nodes += nodes
        self._characters += characters
        if self._nodes > MOST_NODES or self._characters > MOST_CHARACTERS:
            raise BadInput(f"{self.file}:{line}: too large once its aliases and lists are expanded")

    def _refuse_key(self, key: YamlNode) -> NoReturn:
        """To YAML, `{{ count }}` is a mapping whose key is a mapping."""
        source = "".join(text for row, text in enumerate(self._text.split("\n")) if self._line(row) == key.line)
        why = leftover_in_value(source) if "{{" in source else f"a key must be text, not {show(key)}"
        raise NotYaml(f"{self.at(key)}: {why}")

    def _map(self, line: int, children: list[YamlNode]) -> Map:
        pairs: list[tuple[Scalar, YamlNode]] = []
        merged: list[YamlNode] = []
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Scalar):
                self._refuse_key(key)
            elif key.text == "<<":
                merged += value.items if isinstance(value, Items) else [value]
            else:
                pairs.append((key, value))
        taken = {word(key) for key, _ in pairs} if merged else set()
        for source in merged:
            if isinstance(source, Map):
                pairs += [pair for pair in source.pairs if word(pair[0]) not in taken]
                taken.update(word(key) for key, _ in source.pairs)
            else:
                self.problem(source, f"'<<' merges mappings, not {show(source)}")
        return Map(line, pairs)
