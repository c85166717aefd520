"""When the site's files are at rest. A file that is being saved says nothing, to the daemon and to a command alike."""

import time

from migd.system import files, log, process

Stamps = tuple[files.Stamp | None, ...]

QUIET = 1.0  # an editor may save in several writes, or take the file away for a moment
EMPTY_QUIET = 8.0  # a generator may empty the file first, and write to it only once it has its answer
OPEN_FILE_TIMEOUT = 30.0  # some programs keep a file open for as long as they run, and the boot has to go on
POLL = 0.1


class SaveWait:
    """One wait. With no `known` stamps it is for a command's first try, whose user is done with the files."""

    def __init__(self, known: Stamps | None) -> None:
        self._is_wary, self._stamps = known is not None, known
        self._began = time.monotonic()
        self._changed: float | None = None  # when the stamps were last seen to change
        self.unfinished: tuple[str, ...] = ()

    def is_over(self, stamps: Stamps, is_whole: bool) -> bool:
        """For one reading, which `is_whole` if no file changed in the middle of it. If it will not do, this pauses."""
        now = time.monotonic()
        if not is_whole or self._stamps not in (None, stamps):
            self._changed = now
        self._stamps = stamps
        present = [stamp for stamp in stamps if stamp]
        open_ones = [stamp for stamp in present if files.has_writer(stamp.path)]
        awaited = [stamp for stamp in open_ones if self._age(stamp) < OPEN_FILE_TIMEOUT]
        if self._is_wary or self._changed:
            awaited += [stamp for stamp in present if not stamp.size and self._age(stamp) < EMPTY_QUIET]
        is_quiet = self._changed is None or now - self._changed >= QUIET
        if (is_quiet and not awaited) or now - self._began >= OPEN_FILE_TIMEOUT:
            # What has stood so long is taken as it is. Only an empty file is certain not to be finished.
            unfinished = [stamp for stamp in open_ones if not stamp.size]
            self.unfinished = tuple(f"{stamp.path} is empty, and still open for writing" for stamp in unfinished)
            return True
        if awaited and now - self._began > QUIET:
            log.warning(f"waiting until {awaited[0].path} has been saved")
        process.pause(POLL)
        return False

    def _age(self, stamp: files.Stamp) -> float:
        """A file server's clock may be ahead of ours, so the wait so far counts too."""
        return max(time.time() - stamp.changed_ns / 1e9, time.monotonic() - (self._changed or self._began))
