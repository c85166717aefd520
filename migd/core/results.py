"""What became of each GPU in a run."""

from dataclasses import dataclass
from enum import Enum

from migd.core.errors import MigdError
from migd.core.model import Gpu


class Ending(Enum):
    KEPT = "kept"  # it already matched, or was only reset with its peers
    CHANGED = "changed"
    MODE_PENDING = "mode pending"  # the new mode is stored, and waits for a reset or a reboot
    PUT_BACK = "put back"  # the change failed, and it has its old placements
    STRANDED = "stranded"  # neither as wanted nor as before; the journal keeps it for the next run
    NOT_BEGUN = "not begun"  # something blocked the change, or ended it earlier
    LOST = "lost"  # the driver cannot reach it


@dataclass(frozen=True)
class GpuResult:
    before: Gpu
    after: Gpu
    ending: Ending
    error: MigdError | None = None
    touched: bool = False  # the driver was asked to change it, even if it was put back since
    created: int = 0  # GPU instances
    destroyed: int = 0

    @property
    def index(self) -> int:
        return self.before.index

    @property
    def as_wanted(self) -> bool:
        return self.ending in (Ending.KEPT, Ending.CHANGED)

    @property
    def changed(self) -> bool:
        return self.touched and self.ending in (Ending.CHANGED, Ending.MODE_PENDING)
