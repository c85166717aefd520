"""Lengths of time, as people write them in the conf and on the command line."""

import re

_SECONDS_IN = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}
_NUMBER = r"[0-9]{1,6}(?:\.[0-9]{1,6})?"
_PART = re.compile(rf"({_NUMBER}) ?(d|h|min|m|s) ?")
_PARTS = re.compile(rf"(?:{_PART.pattern}){{1,4}}")
# Slurm's. Its DAYS-HOURS is left out, since `migd set --wait 0-3` means four GPUs by that.
_CLOCKS = (
    re.compile(r"(?P<m>[0-9]{1,6}):(?P<s>[0-5]?[0-9])"),
    re.compile(r"(?P<h>[0-9]{1,6}):(?P<m>[0-5]?[0-9]):(?P<s>[0-5]?[0-9])"),
    re.compile(r"(?P<d>[0-9]{1,4})-(?P<h>[0-9]{1,2}):(?P<m>[0-5]?[0-9])(?::(?P<s>[0-5]?[0-9]))?"),
)


def spell_seconds(time: float) -> str:
    """Such as `2d` or `1h30m`, which `seconds` reads back."""
    parts = []
    for unit in "dhm":
        count, time = divmod(time, _SECONDS_IN[unit])
        parts += [f"{count:.0f}{unit}"] if count else []
    return "".join(parts) + (f"{round(time, 3):g}s" if time or not parts else "")


def seconds(text: str) -> float:
    text = text.lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if _PARTS.fullmatch(text):
        parts = [(float(number), _SECONDS_IN[unit]) for number, unit in _PART.findall(text)]
        units = [unit for _, unit in parts]
        if units == sorted(set(units), reverse=True):  # `1m1m` is a slip, such as for `1h1m`
            return sum(number * unit for number, unit in parts)
    for clock in _CLOCKS:
        if match := clock.fullmatch(text):
            return float(sum(int(number or 0) * _SECONDS_IN[unit] for unit, number in match.groupdict().items()))
    raise ValueError("must be a number of seconds, or a time such as 30s, 5m, 1h30m or 2:00:00")


def doubt_about_limit(text: str) -> str:
    """What to tell somebody who may have meant minutes, as Slurm would, or nothing."""
    if re.fullmatch(_NUMBER, text) and 0 < float(text) < 60:
        return f"{text} means {text} seconds; write {text}m for minutes, or {text}s to go without this warning"
    return ""
