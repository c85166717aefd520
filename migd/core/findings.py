"""What `migd doctor` reports."""

from enum import Enum
from typing import NamedTuple


class Level(Enum):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"


class Finding(NamedTuple):
    check: str
    level: Level
    text: str
    remedy: str = ""
