"""When the site's files are at rest. A file that is being saved says nothing, to the daemon and to a command alike."""

import time
from functools import cached_property

from migd.state import store
from migd.state.settings import Rested
from migd.system import files, log, process
from migd.system.host import Host

Stamps = tuple[files.Stamp | None, ...]

QUIET = 1.0  # an editor may save in several writes, or take the file away for a moment
EMPTY_QUIET = 8.0  # a generator may empty the file first, and write to it only once it has its answer
OPEN_FILE_TIMEOUT = 30.0  # some programs keep a file open for as long as they run, and the boot has to go on
POLL = 0.1


def note_rest(host: Host, stamps: Stamps, still_open: Stamps) -> None:
    """So that a file which stays open or empty is waited for once, and not by every run."""
    empty = [_spell(stamp) for stamp in stamps if stamp and not stamp.size]
    store.save(host, Rested(empty, [_spell(stamp) for stamp in still_open if stamp]))


def _spell(stamp: files.Stamp) -> str:
    return " ".join(map(str, stamp))


class SaveWait:
    """One wait. With no `known` stamps it is for a command's first try, whose user is done with the files."""

    def __init__(self, host: Host, known: Stamps | None) -> None:
        self._host = host
        self._is_wary, self._stamps = known is not None, known
        self._began = time.monotonic()
        self._changed: float | None = None  # when the stamps were last seen to change
        self.still_open: Stamps = ()

    def is_over(self, stamps: Stamps, is_whole: bool) -> bool:
        """For one reading, which `is_whole` if no file changed in the middle of it. If it will not do, this pauses."""
        now = time.monotonic()
        if not is_whole or self._stamps not in (None, stamps):
            self._changed = now
        self._stamps = stamps
        present = [stamp for stamp in stamps if stamp]
        open_ones = [stamp for stamp in present if files.has_writer(stamp.path)]
        # A file's time says nothing of how long it has been open: the clock may have been set, or be a file server's.
        awaited = [stamp for stamp in open_ones if _spell(stamp) not in self._rested.still_open]
        if self._is_wary or self._changed:
            awaited += [stamp for stamp in present if self._is_just_emptied(stamp)]
        is_quiet = self._changed is None or now - self._changed >= QUIET
        if (is_quiet and not awaited) or now - self._began >= OPEN_FILE_TIMEOUT:
            self.still_open = tuple(open_ones)  # what has stood so long is taken as it is
            return True
        if awaited and now - self._began > QUIET:
            log.warning(f"waiting until {awaited[0].path} has been saved")
        process.pause(POLL)
        return False

    def _is_just_emptied(self, stamp: files.Stamp) -> bool:
        if stamp.size or not stamp.path.is_file():  # a link to /dev/null has no text to come
            return False
        age = time.monotonic() - (self._changed or self._began)
        # Its time counts only if a run has seen it as it is, or at a boot, which must not wait for an old empty file.
        seen = self._rested.empty
        if (seen is None and not self._changed) or _spell(stamp) in (seen or ()):
            age = max(age, time.time() - stamp.changed_ns / 1e9)
        return age < EMPTY_QUIET

    @cached_property
    def _rested(self) -> Rested:
        return store.load(self._host, Rested)
