"""What is left in a file that was copied from a web page, or was meant to go through a template engine first.

Such text is only ever named as the cause of a mistake. Where a file can be read as it is, it is read.
"""

import re

from migd.core.errors import quote

_FENCE = re.compile(r"^[ \t]*(```|~~~)|```[ \t]*$", re.MULTILINE)
_DIRECTIVE = re.compile(r"\{\{|\{%|\{#|<%|%\{")  # Helm, Jinja, ERB and Terraform
_VARIABLE = r"\$[{(A-Za-z_]"  # envsubst, kustomize and shells
_COMMENT = re.compile(r"(?:^|\s)#")


def in_value(text: str) -> str:
    """Why this text is not what it should be, or nothing."""
    if _FENCE.search(text):
        return "a Markdown code fence is not YAML; remove the fences and any text outside them"
    if match := re.search(f"{_DIRECTIVE.pattern}|{_VARIABLE}", text):
        return f"{quote(text[match.start() :].strip())} is an unrendered template; render the file first"
    return ""


def in_text(text: str, stopped_at: int | None = None) -> tuple[int, str] | None:
    """The row and the cause of the first leftover. `stopped_at` is the row that could not be read, if any.

    A variable counts only on that row, since scripts within a file are full of them.
    """
    if fence := _FENCE.search(text):
        return text.count("\n", 0, fence.end()), in_value("```")
    for row, line in enumerate(text.split("\n")):
        if row == stopped_at or _DIRECTIVE.search(line):
            code = _COMMENT.split(line, maxsplit=1)[0]
            if (row == stopped_at or _DIRECTIVE.search(code)) and (cause := in_value(code)):
                return row, cause
    return None
