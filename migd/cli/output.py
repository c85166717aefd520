"""Text for a terminal of 80 columns, and JSON for programs."""

import json
import os
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence

from migd.core.errors import printable
from migd.system.host import Host

JSON_VERSION = 1
WIDTH = 80
_COLOURS = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}


def emit(host: Host, data: Mapping[str, object]) -> None:
    """A dataclass becomes an object with its fields."""
    print(json.dumps({"version": JSON_VERSION, "simulated": host.simulated, **data}, indent=2, default=vars))


def paint(text: str, colour: str) -> str:
    coloured = colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if coloured else text


def wrap(text: str, room: int) -> list[str]:
    """Safe lines that never break a path, a label, `7 x 1g.5gb` or `PID 123`."""
    glued = (printable(line).replace(" x ", "\0x\0").replace("PID ", "PID\0") for line in text.split("\n"))
    wrapper = textwrap.TextWrapper(room, break_long_words=False, break_on_hyphens=False)
    return [piece.replace("\0", " ") for line in glued for piece in wrapper.wrap(line)]


def say(text: str, head: str = "", colour: str = "") -> None:
    """Wrapped text under a hanging `head`. The colour goes to the head if it has words, else to the text."""
    lines = wrap(text, max(WIDTH - len(head), 30))
    for row, line in enumerate(lines or [""]):
        start = " " * len(head) if row else printable(head)
        print((paint(start, colour) + line if head.strip() else start + paint(line, colour)).rstrip())


def table(rows: Sequence[Sequence[object]], indent: str = "", below: Sequence[Sequence[str]] = ()) -> None:
    """The first row is the heading. Only the last column wraps. `below` has lines to go under each row."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        head = indent + "".join(f"{cell:{width}}  " for cell, width in zip(row[:-1], widths, strict=False))
        if number == 0:
            print(paint(head + row[-1], "dim"))
        elif len(head) > WIDTH - 30 and len(head + row[-1]) > WIDTH:
            print(head.rstrip())
            say(row[-1], indent + "  ")
        else:
            say(row[-1], head)
        for line in below[number] if below else ():
            print(paint(indent + " " * (widths[0] + 2) + printable(line), "dim"))


def gib(mib: int) -> str:
    return f"{mib / 1024:.1f} GiB"


def moment(when: float) -> str:
    """In local time, with the day unless that is today."""
    then = time.localtime(when)
    return time.strftime("%H:%M" if then[:3] == time.localtime()[:3] else "%b %d %H:%M", then)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
