"""Finding a slice or whole GPUs for `migd run`. migd's records say what there is, and the driver what runs on it."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from migd.core import sizes
from migd.core.errors import BadInput, Busy, nearest, quote
from migd.core.model import OUT_OF_REACH, Holder, by_owner, name_gpus
from migd.core.profiles import Name
from migd.gpu.glance import RESET_DUE, Glance, Processes
from migd.slices import leases, stock
from migd.slices.stock import Article, Withheld
from migd.state import needs
from migd.state.node import present_driver_load
from migd.system import log, process
from migd.system.host import Host

if TYPE_CHECKING:
    from migd.core.settings import Settings

POLL = 0.2
GLANCE_AGAIN = 30.0  # while the processes that the driver listed live on; each glance opens the GPU
CHANGE_GRACE = 5.0  # most changes are over by then, and one that only found a busy GPU takes a moment
RESET_GRACE = 10.0  # a change that waits for a reset reads the GPUs every 2 or 3 s
END_GRACE, END_POLL = 1.0, 0.02  # a lease outlives its command by a moment, and a script's next line may be as quick
MOST_HOLDERS_NAMED = 3

Lot = tuple[Article, ...]  # the first is given to the job, and the others are kept from everybody else


class Wanted(NamedTuple):
    """What a word means on the node as it is."""

    what: str  # for messages
    lots: Sequence[Lot]  # each would do, and the best comes first
    number: int = 1
    size: float | Name | None = None  # if it is a size or a profile


def meaning(word: str, there: Sequence[Article], is_coming: Callable[[str, bool], bool]) -> Wanted:
    """A name outranks every other meaning. `is_coming` says whether the selection has a name that has no slice yet."""
    if named := [article for article in there if word == article.name or word.lower() == article.uuid.lower()]:
        return Wanted(word, [(named[0],)])
    thing, count = sizes.split_count(word)
    size = sizes.parse_size_or_profile(word)
    if is_coming(word, size is not None or thing in ("gpu", "gpus")):
        return Wanted(word, [])
    if thing in ("gpu", "gpus") and count:
        whole = [(article,) for article in there if not article.slice]
        return Wanted("a whole GPU" if count == 1 else f"{count} whole GPUs", whole, count)
    unnamed = [article for article in there if article.slice and not article.name]
    if isinstance(size, Name):
        return Wanted(f"an unnamed {size}", [(article,) for article in unnamed if _is_a(article, size)], size=size)
    if size is not None:
        # A size is memory that the job has to itself, so those that would share it go with the lease.
        large = [article for article in unnamed if article.rank[0] >= size]
        lots = [(article, *(other for other in article.sharing if other != article)) for article in large]
        own = [lot for lot in lots if not any(other.name for other in lot)]
        return Wanted(f"an unnamed slice of at least {word}", own, size=size)
    guess = nearest(word, [article.name for article in there if article.name])
    advice = guess or "; give a name that `migd status` shows, a size such as 10gb, a profile, or gpu"
    raise BadInput(f"no slice is called {quote(word)}{advice}")


def _is_a(article: Article, wanted: Name) -> bool:
    return article.slice is not None and wanted.means(article.slice.profile)


class Picker:
    """One `migd run`. Between its tries it has nothing open."""

    def __init__(
        self, host: Host, word: str, is_coming: Callable[[str, bool], bool], settings: Callable[[], "Settings"]
    ) -> None:
        self._host, self._word, self._is_coming, self._settings = host, word, is_coming, settings
        self._unknown: dict[str, str] = {}  # by address, why nothing could be told of a GPU
        self._waits_since: float | None = None  # for a reading by the change that needs a reset
        self._jobs: dict[str, list[int]] = {}  # by UUID, what the driver last listed
        self._gone: set[str] = set()  # on a lost card, or destroyed behind migd's back
        self._glanced, self._load = 0.0, ""

    def wanted(self) -> Wanted:
        return meaning(self._word, stock.articles(stock.stored_gpus(self._host)), self._is_coming)

    def take(self, patience: float, gives_way: Callable[[Wanted], bool]) -> list[Article]:
        """Lease for the life of this process. Empty if `gives_way` says that this is for somebody else to serve."""
        began, told = time.monotonic(), False
        while not gives_way(wanted := self.wanted()):
            if taken := self._try(wanted):
                return taken
            withheld = Withheld.now(self._host)
            is_changing = any(lot[0].gpu.uuid in withheld.closed for lot in wanted.lots)
            grace = RESET_GRACE if RESET_DUE in self._unknown.values() else CHANGE_GRACE if is_changing else 0
            left = began + max(patience, grace) - time.monotonic()
            if left <= 0:
                refusal, is_passing = self._refusal(wanted, withheld)
                if left < -END_GRACE or not is_passing:
                    raise Busy([], refusal)
            if patience and not told:
                log.info(f"waiting: {self._refusal(wanted, withheld)[0]}")
                told = True
            time.sleep(min(POLL, max(left, END_POLL)))
        return []

    def _try(self, wanted: Wanted) -> list[Article]:
        host, withheld = self._host, Withheld.now(self._host)
        load = present_driver_load(host)  # UUIDs repeat, so what went with one load may be back with the next
        if time.monotonic() - self._glanced > GLANCE_AGAIN or load != self._load:
            self._jobs, self._gone, self._glanced, self._load = {}, set(), time.monotonic(), load
            self._unknown = {}
        self._unknown = {address: why for address, why in self._unknown.items() if why != RESET_DUE}
        likely = [lot for lot in wanted.lots if all(self._may_be_free(article, withheld) for article in lot)]
        if len(likely) < wanted.number:
            return []  # with no glance, or a waiter for two GPUs would keep opening the one that is free
        taken: list[Article] = []
        locks: list[int] = []
        with Glance(host, self._settings) as glance, ExitStack() as held:
            for lot in likely:
                if not self._is_idle(lot, glance):
                    continue
                with ExitStack() as trying:
                    descriptors = [trying.enter_context(leases.attempt(host, article.uuid)) for article in lot]
                    if None not in descriptors and self._still_stands(lot):
                        held.enter_context(trying.pop_all())
                        taken.append(lot[0])
                        locks += [descriptor for descriptor in descriptors if descriptor is not None]
                if len(taken) == wanted.number:
                    glance.let_go()
                    for descriptor in locks:
                        leases.sign(descriptor)
                    leases.keep_for_life(locks)
                    return taken
        return []

    def _may_be_free(self, article: Article, withheld: Withheld) -> bool:
        """As far as can be told without the driver."""
        if withheld.has(article) or article.uuid in self._gone or not leases.can_be_had(self._host, article.uuid):
            return False
        if article.gpu.address in self._unknown or article.is_out_of_reach(self._host):
            return False
        return not any(map(process.exists, self._jobs.get(article.uuid, ())))

    def _is_idle(self, lot: Lot, glance: Glance) -> bool:
        address = lot[0].gpu.address
        running = glance.at(address)
        if glance.unknown.get(address) == RESET_DUE:
            running = self._as_the_change_saw_it(address)
        if running is None:
            self._unknown[address] = glance.unknown[address]
            return False  # not knowing is not idle
        self._jobs |= running
        self._gone |= {article.uuid for article in lot} - running.keys()
        return all(running.get(article.uuid) == [] for article in lot)

    def _as_the_change_saw_it(self, address: str) -> Processes | None:
        """A change may wait hours for its reset, and leases of other GPUs go on. Only a new reading will do for one."""
        if self._waits_since is None:
            self._waits_since = time.monotonic()
        since = max(self._waits_since, time.monotonic() - RESET_GRACE)
        return next((need.jobs.get(address) for need in needs.living(self._host) if need.read_at > since), None)

    def _still_stands(self, lot: Lot) -> bool:
        """In this order: a run stores the new slices before it opens their GPU again."""
        if any(map(Withheld.now(self._host).has, lot)):
            return False
        return (lot[0].uuid, lot[0].place) in [(other[0].uuid, other[0].place) for other in self.wanted().lots]

    def _refusal(self, wanted: Wanted, withheld: Withheld) -> tuple[str, bool]:
        """One message, however many slices there are, and whether its cause may be gone in a moment."""
        if len(wanted.lots) < wanted.number:
            there = f"only {len(wanted.lots)}" if wanted.lots else "none"
            lack = "it has no slice now" if wanted.what == self._word else f"this node has {there}"
            return f"cannot lease {wanted.what}: {lack}; `migd status` shows what there is", False
        holders: list[Holder] = []
        others: dict[str, list[int]] = {}
        for article in {article.uuid: article for lot in wanted.lots for article in lot}.values():
            if holder := self._holder(article):
                holders.append(holder)
            elif why := self._hindrance(article, withheld):
                others.setdefault(why, []).append(article.gpu.index)
        reasons = [holder.describe() for holder in holders]
        if len(holders) > MOST_HOLDERS_NAMED:
            reasons = [f"of the {len(holders)} that are taken, {by_owner(holders)}"]
        for why, indexes in others.items():
            reasons.append(f"{name_gpus(indexes)} {'are' if len(set(indexes)) > 1 else 'is'} {why}")
        why = "; ".join(reasons) or "it was taken just now, or is locked without a lease; try again"
        # In a container, the kernel's table of locks stops naming a process as soon as it has ended.
        may_have_ended = any(not holder.pid or not process.exists(holder.pid) for holder in holders)
        return f"cannot lease {wanted.what}: {why}", may_have_ended or not reasons

    def _holder(self, article: Article) -> Holder | None:
        from migd.gpu import holders

        if lease := leases.holder(self._host, article.gpu.index, article.uuid, article.place):
            return lease
        jobs = self._jobs.get(article.uuid)
        return holders.job_of(self._host, article.gpu.index, jobs[0], article.place) if jobs else None

    def _hindrance(self, article: Article, withheld: Withheld) -> str:
        if article.gpu.uuid in withheld.closed:
            return "being changed"
        if article.uuid in withheld.needed:
            return "kept for a change that waits"
        unknown = self._unknown.get(article.gpu.address)
        if unknown == OUT_OF_REACH or article.is_out_of_reach(self._host):
            return OUT_OF_REACH
        if unknown:
            return f"not known to be free: {unknown}"
        if article.uuid in self._gone:
            return "lost, or no longer as migd last saw"
        if not leases.path(self._host, article.uuid).exists():
            return "not on offer yet; `systemctl reload migd` mends that"
        return ""
