"""Lengths of time, as people write them in the conf and on the command line."""

import re

_DURATION = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,6})?) ?(s|m|min|h|d|)")
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def spell_seconds(time: float) -> str:
    unit, length = next((pair for pair in (("d", 86400), ("h", 3600), ("m", 60)) if not time % pair[1]), ("s", 1))
    return f"{time / length:g}{unit}"


def seconds(text: str) -> float:
    match = _DURATION.fullmatch(text.lower())
    if not match:
        raise ValueError("must be a number of seconds, or a time such as 30s, 5m or 2h")
    return float(match[1]) * _SECONDS_IN[match[2]]
