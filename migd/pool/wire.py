"""What a user and the pool's service tell each other. Root gets a size, a timeout and a time limit, and no more."""

import json
import re
from typing import Any, NamedTuple

from migd.core import sizes
from migd.core.profiles import Name

MOST_BYTES = 64  # of anything that a user sends
MOST_SECONDS = 999_999_999
HERE = b"here"  # the answer to TURN
_REQUEST = re.compile(rb"1 ([0-9]{1,9}) ([0-9]{1,9}) ([ -~]{1,40})")  # the version comes first

# The kinds of answer.
PLACE, TURN, CROWDED, REFUSED, GRANTED = "place", "turn", "crowded", "refused", "granted"


class SliceRequest(NamedTuple):
    word: str  # as it was typed
    wanted: float | Name
    timeout: int
    limit: int  # in seconds; 0: none


def encode_request(word: str, timeout: int, limit: int) -> bytes:
    return f"1 {min(timeout, MOST_SECONDS)} {min(limit, MOST_SECONDS)} {word}".encode()


def parse_request(data: bytes) -> SliceRequest | None:
    match = _REQUEST.fullmatch(data)
    wanted = sizes.parse_size_or_profile(match[3].decode()) if match else None
    return (
        SliceRequest(match[3].decode(), wanted, int(match[1]), int(match[2])) if match and wanted is not None else None
    )


def encode_answer(kind: str, **fields: object) -> bytes:
    return json.dumps({"kind": kind, **fields}).encode()


def parse_answer(data: bytes) -> dict[str, Any]:
    """Only root can listen at the socket, so this is believed."""
    return dict(json.loads(data))
