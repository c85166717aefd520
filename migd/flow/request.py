"""What a run is asked to do, and what came of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from migd.core.errors import Busy, MigdError, ModePending
from migd.core.hooks import Hooks
from migd.core.model import Gpu, Holder
from migd.core.planner import Selected

Select = Callable[[Sequence[Gpu]], Selected]


@dataclass(frozen=True)
class Request:
    label: str
    select: Select | None  # None: only finish what an earlier run left
    hooks: Hooks = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)  # for the hooks' environment
    mode_only: bool = False
    skip_reset: bool = False
    owner: str = ""  # the process of a command, for the daemon to notice if it dies
    patient: bool = False  # the caller will try again if a GPU is busy, so a drain should stay


@dataclass
class Outcome:
    request: Request
    errors: list[MigdError] = field(default_factory=list)
    gpus: tuple[Gpu, ...] | None = None  # as they are afterwards, if they could be read
    selected: list[int] = field(default_factory=list)
    reached: bool = False  # every selected GPU that can be reached is as wanted
    in_place: bool = False  # and none is lost
    touched: list[int] = field(default_factory=list)  # even if put back since
    news: set[int] = field(default_factory=set)  # those, and any that an earlier run did not get to tell hooks of
    half_done: bool = False  # the journal still holds a GPU
    changed: list[int] = field(default_factory=list)
    created: int = 0
    destroyed: int = 0
    stopped: list[str] = field(default_factory=list)
    starting: list[str] = field(default_factory=list)
    unstarted: list[str] = field(default_factory=list)
    disturbed: bool = False  # units, hooks or GPUs were acted on, so a retry is not free
    seconds: float = 0.0

    @property
    def failures(self) -> list[MigdError]:
        return [each for each in self.errors if not (self.request.skip_reset and isinstance(each, ModePending))]

    @property
    def exit_code(self) -> int:
        return min((each.exit_code for each in self.failures), default=0)

    @property
    def reason(self) -> str:
        return "\n".join(dict.fromkeys(map(str, self.failures)))

    @property
    def holders(self) -> list[Holder]:
        return [holder for each in self.errors if isinstance(each, Busy) for holder in each.holders]
