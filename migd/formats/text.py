"""Files as people save and paste them: any encoding and line end, and what web pages and templates leave in them.

A leftover is only ever named as the cause of a mistake. Where a file can be read as it is, it is read.
"""

import json
import re

from migd.core.errors import BadInput, quote

LINE_END = re.compile(r"\r\n|\r|\n")
_PASTED_SPACES = str.maketrans("\u00a0\udca0\u2007\u202f", "    ", "\u200b\ufeff")

_FENCE = re.compile(r"^[ \t]*(```|~~~)|```[ \t]*$", re.MULTILINE)
_DIRECTIVE = re.compile(r"\{\{|\{%|\{#|<%|%\{")  # Helm, Jinja, ERB and Terraform
_VARIABLE = r"\$[{(A-Za-z_]"  # envsubst, kustomize and shells
_COMMENT = re.compile(r"(?:^|\s)#")


def plain_spaces(text: str) -> str:
    """Without the no-break and zero-width spaces that web pages hand out, and that no editor shows."""
    return text.translate(_PASTED_SPACES)


def decode_as_saved(file: str, data: bytes) -> tuple[str, str]:
    """The text with its own line ends, and the codec with which `encode` gives the bytes back.

    A byte that is not UTF-8, as in a Latin-1 comment, is carried through as it is.
    """
    codec = json.detect_encoding(data)
    try:
        return data.decode(codec, "surrogateescape"), codec
    except UnicodeDecodeError as error:
        raise BadInput(f"{file}: it starts as {codec}, but byte {error.start} is not; save it as UTF-8") from None


def decode(file: str, data: bytes) -> str:
    return LINE_END.sub("\n", decode_as_saved(file, data)[0])


def encode(text: str, codec: str) -> bytes:
    return text.encode(codec, "surrogateescape")


def leftover_in_value(text: str) -> str:
    """Why this text is not what it should be, or nothing."""
    if _FENCE.search(text):
        return "a Markdown code fence is not YAML; remove the fences and any text outside them"
    if match := re.search(f"{_DIRECTIVE.pattern}|{_VARIABLE}", text):
        return f"{quote(text[match.start() :].strip())} is an unrendered template; render the file first"
    return ""


def leftover_in_text(text: str, stopped_at: int | None = None) -> tuple[int, str] | None:
    """The row and the cause of the first leftover. `stopped_at` is the row that could not be read, if any.

    A variable counts only on that row, since scripts within a file are full of them.
    """
    if fence := _FENCE.search(text):
        return text.count("\n", 0, fence.end()), leftover_in_value("```")
    for row, line in enumerate(text.split("\n")):
        if row == stopped_at or _DIRECTIVE.search(line):
            code = _COMMENT.split(line, maxsplit=1)[0]
            if (row == stopped_at or _DIRECTIVE.search(code)) and (cause := leftover_in_value(code)):
                return row, cause
    return None
