"""Files as editors save them: UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ending."""

import json
import re

from migd.core.errors import BadInput

LINE_END = re.compile(r"\r\n|\r|\n")
_PASTED_SPACES = str.maketrans("\u00a0\udca0\u2007\u202f", "    ", "\u200b\ufeff")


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
