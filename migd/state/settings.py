"""What runs as root have read in the site's files."""

from dataclasses import field

from migd.core.frozen import frozen
from migd.core.ranking import Line
from migd.state.store import RUNTIME, STATE, Record


@frozen
class LastGoodSettings(Record):
    """The values as they last were with no mistake. Anybody may read it, so it has no comment and no other text."""

    PATHS = (f"{STATE}/last-good-settings.json", f"{RUNTIME}/last-good-settings.json")
    lines: list[Line] | None = None  # in rising rank; None if nothing is stored


@frozen
class Rested(Record):
    """The stamps of the files that looked unfinished, and that a run has taken as they were."""

    PATHS = (f"{RUNTIME}/rested.json",)
    empty: list[str] | None = None  # None until the first run of a boot
    still_open: list[str] = field(default_factory=list)


@frozen
class Mistakes(Record):
    """Those that the last run found, for a user who may not read one of the files."""

    PATHS = (f"{RUNTIME}/mistakes.json",)
    in_settings: list[str] = field(default_factory=list)
    in_selection: list[str] = field(default_factory=list)
