"""Finding the configs in a file, whatever a deployment tool has wrapped around them.

There is one rule. A mapping with the key `mig-configs` is a config, at any depth, and text that mentions that key is
read as YAML and searched in the same way.
"""

import re
from collections.abc import Iterator, Sequence

from migd.core.errors import BadInput, nearest, quote
from migd.formats.text import leftover_in_text
from migd.formats.yamltree import Items, Map, NotYaml, Reader, Scalar, YamlNode, word

KEY = "mig-configs"
MOST_TEXT_DEPTH = 8  # a policy that holds an Application that holds values that hold a config needs 3

# Near misses count, so that a misspelt key is reported and not passed over.
_NEAR_KEY = r"mig[-_]?(?:configs?|enabled)"
_MENTION = re.compile(rf"""{_NEAR_KEY}[\\"']* *:""", re.IGNORECASE)  # even behind the escapes of further quoting
_AS_A_KEY = re.compile(rf"""(?:^|[{{,]) *["']?{_NEAR_KEY}["']? *:""", re.IGNORECASE | re.MULTILINE)
_FILE_NAME = re.compile(r"\A[\w.-]+=")  # `config.yaml=TEXT`, as kustomize and kubectl write a file


def configs(reader: Reader, text: str) -> list[Map]:
    """Every config in a file. What is wrong on the way to them goes to the reader."""
    documents = reader.documents(text)
    found = list(_search(reader, documents, text_depth=0))
    if documents and not found and not reader.problems:
        _explain_absence(reader, documents[0], text)
    return found


def _search(reader: Reader, documents: Sequence[YamlNode], text_depth: int) -> Iterator[Map]:
    for document in documents:
        found: list[Map] = []
        others: list[Map] = []
        for node in _nodes(document):
            if isinstance(node, Map):
                (found if _is_config(node) else others).append(node)
            elif isinstance(node, Scalar) and _MENTION.search(node.text):
                found += _search(reader, _read_text(reader, node, text_depth + 1), text_depth + 1)
        for mapping in () if found else others:
            _report_misspelt_key(reader, mapping)
        yield from found


def _is_config(node: Map) -> bool:
    body = node.get(KEY)
    # A ConfigMap may use the same word for the name of a file.
    return body is not None and not (isinstance(body, Scalar) and _MENTION.search(body.text))


def _nodes(document: YamlNode) -> Iterator[YamlNode]:
    """All that is not inside a config, in the file's order.

    Each node comes once, however many aliases it has. There is no recursion, as a chain of aliases can be very deep.
    """
    stack, seen = [document], set()
    while stack:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        yield node
        if isinstance(node, Items):
            stack += reversed(node.items)
        elif isinstance(node, Map) and not _is_config(node):
            stack += [_without_copies(key, value) for key, value in reversed(node.pairs)]


def _without_copies(key: Scalar, value: YamlNode) -> YamlNode:
    """kubectl and its like keep a copy of an object's older version in `metadata.annotations`."""
    if word(key) == "metadata" and isinstance(value, Map):
        return Map(value.line, [pair for pair in value.pairs if word(pair[0]) != "annotations"])
    return value


def _read_text(reader: Reader, node: Scalar, text_depth: int) -> list[YamlNode]:
    if text_depth > MOST_TEXT_DEPTH:
        raise BadInput(f"{reader.at(node)}: text within text is nested more than {MOST_TEXT_DEPTH} deep")
    try:
        documents = reader.documents(_FILE_NAME.sub("", node.text), within=node)
    except NotYaml:
        if _AS_A_KEY.search(node.text):
            raise
        return []  # a description or a command that only speaks of the key
    # Plain words read as themselves, again and again.
    return [item for item in documents if not (isinstance(item, Scalar) and item.text == node.text)]


def _report_misspelt_key(reader: Reader, node: Map) -> None:
    """A key is judged by what it holds too, since charts have keys of their own such as `mig` and `config`."""
    for key, value in node.pairs:
        holds_lists = isinstance(value, Map) and any(isinstance(node, Items) for _, node in value.pairs)
        suspect = holds_lists and (_holds_labels(value) or re.fullmatch(_NEAR_KEY, word(key)))
        if suspect and (guess := nearest(key.text, [KEY])):
            reader.problem(key, f"unknown key {quote(key.text)}{guess}")


def _holds_labels(node: YamlNode) -> bool:
    return isinstance(node, Map) and any(_holds_entries(value) for _, value in node.pairs)


def _holds_entries(node: YamlNode) -> bool:
    return isinstance(node, Items) and any(isinstance(item, Map) and item.get("mig-enabled") for item in node.items)


def _explain_absence(reader: Reader, first: YamlNode, text: str) -> None:
    if any(_holds_entries(node) for node in _nodes(first)):
        reader.problem(first, f"a level is missing: there is no '{KEY}' to hold the labels")
        return
    advice = "if these are Helm values that name a ConfigMap, give migd that ConfigMap"
    reader.problems.append(f"{reader.at(first)}: this file has no layouts, as there is no '{KEY}' in it; {advice}")
    if leftover := leftover_in_text(text):
        reader.problems.append(f"{reader.file}:{1 + leftover[0]}: {leftover[1]}")
