"""Finding a slice or whole GPUs for `migd run`. migd's records say what there is, and the driver what runs on it."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from migd.core import sizes
from migd.core.errors import BadInput, Busy, nearest, quote
from migd.core.model import OUT_OF_REACH, Holder, by_owner, name_gpus
from migd.core.profiles import Name
from migd.gpu.usage import RESET_DUE, Processes, UsageQuery
from migd.slices import availability, leases
from migd.slices.availability import Leasable, Withheld
from migd.state import needs, pool
from migd.state.node import present_driver_load
from migd.system import log, process
from migd.system.host import Host

if TYPE_CHECKING:
    from migd.core.settings import Settings

POLL = 0.2
QUERY_AGAIN = 30.0  # while the processes that the driver listed live on; each query opens the GPUs
CHANGE_GRACE = 5.0  # most changes are over by then, and one that only found a busy GPU takes a moment
RESET_GRACE = 2 * needs.RESET_CLAIM  # by then a change that waits for a reset has read the GPUs anew, or let go
END_GRACE, END_POLL = 1.0, 0.02  # a lease outlives its command by a moment, and a script's next line may be as quick
MOST_HOLDERS_NAMED = 3

DeviceGroup = tuple[Leasable, ...]  # the first is given to the job, and the others are kept from everybody else


class LeaseRequest(NamedTuple):
    """What a word means on the node as it is."""

    what: str  # for messages
    groups: Sequence[DeviceGroup]  # each would do, and the best comes first
    number: int = 1
    size: float | Name | None = None  # if it is a size or a profile
    is_whole: bool = False  # it is for whole GPUs, and not by a name


def meaning(word: str, there: Sequence[Leasable], is_coming: Callable[[str, bool], bool]) -> LeaseRequest:
    """A name outranks every other meaning. `is_coming` says whether the selection has a name that has no slice yet."""
    if named := [device for device in there if word == device.name or word.lower() == device.uuid.lower()]:
        return LeaseRequest(word, [(named[0],)], is_whole=not named[0].slice)
    thing, count = sizes.split_count(word)
    size = sizes.parse_size_or_profile(word)
    if is_coming(word, size is not None or thing in ("gpu", "gpus")):
        return LeaseRequest(word, [])
    if thing in ("gpu", "gpus") and count:
        whole = [(device,) for device in there if not device.slice]
        return LeaseRequest("a whole GPU" if count == 1 else f"{count} whole GPUs", whole, count, is_whole=True)
    unnamed = [device for device in there if device.slice and not device.name]
    if isinstance(size, Name):
        return LeaseRequest(f"an unnamed {size}", [(device,) for device in unnamed if _is_a(device, size)], size=size)
    if size is not None:
        # A size is memory that the job has to itself, so those that would share it go with the lease.
        large = [device for device in unnamed if device.rank[0] >= size]
        groups = [(device, *(other for other in device.sharing if other != device)) for device in large]
        own = [group for group in groups if not any(other.name for other in group)]
        return LeaseRequest(f"an unnamed slice of at least {word}", own, size=size)
    guess = nearest(word, [device.name for device in there if device.name])
    advice = guess or "; give a name that `migd status` shows, a size such as 10gb, a profile, or gpu"
    raise BadInput(f"no slice is called {quote(word)}{advice}")


def _is_a(device: Leasable, wanted: Name) -> bool:
    return device.slice is not None and wanted.means(device.slice.profile)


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
        self._queried, self._load = 0.0, ""

    def wanted(self) -> LeaseRequest:
        return meaning(self._word, availability.leasables(availability.stored_gpus(self._host)), self._is_coming)

    def take(self, timeout: float, gives_way: Callable[[LeaseRequest], bool]) -> list[Leasable]:
        """Lease for the life of this process. Empty if `gives_way` says that this is for somebody else to serve."""
        began, told = time.monotonic(), False
        while not gives_way(wanted := self.wanted()):
            if taken := self._try(wanted):
                return taken
            withheld = Withheld.now(self._host)
            is_changing = any(group[0].gpu.uuid in withheld.closed for group in wanted.groups)
            grace = RESET_GRACE if RESET_DUE in self._unknown.values() else CHANGE_GRACE if is_changing else 0
            left = began + max(timeout, grace) - time.monotonic()
            if left <= 0:
                refusal, is_passing = self._refusal(wanted, withheld)
                if left < -END_GRACE or not is_passing:
                    raise Busy([], refusal)
            if timeout and not told:
                log.info(f"waiting: {self._refusal(wanted, withheld)[0]}")
                told = True
            time.sleep(min(POLL, max(left, END_POLL)))
        return []

    def _try(self, wanted: LeaseRequest) -> list[Leasable]:
        host, withheld = self._host, Withheld.now(self._host)
        load = present_driver_load(host)  # UUIDs repeat, so what went with one load may be back with the next
        if time.monotonic() - self._queried > QUERY_AGAIN or load != self._load:
            self._jobs, self._gone, self._queried, self._load = {}, set(), time.monotonic(), load
            self._unknown = {}
        self._unknown = {address: why for address, why in self._unknown.items() if why != RESET_DUE}
        likely = [group for group in wanted.groups if all(self._may_be_free(device, withheld) for device in group)]
        if len(likely) < wanted.number:
            return []  # with no query, or a waiter for two GPUs would keep opening the one that is free
        taken: list[Leasable] = []
        locks: list[int] = []
        with UsageQuery(host, self._settings) as query, ExitStack() as held:
            for group in likely:
                if not self._is_idle(group, query):
                    continue
                with ExitStack() as trying:
                    descriptors = [trying.enter_context(leases.attempt(host, device.uuid)) for device in group]
                    if None not in descriptors and self._still_stands(group):
                        held.enter_context(trying.pop_all())
                        taken.append(group[0])
                        locks += [descriptor for descriptor in descriptors if descriptor is not None]
                if len(taken) == wanted.number:
                    query.let_go()
                    for descriptor in locks:
                        leases.sign(descriptor)
                    leases.keep_for_life(locks)
                    return taken
        return []

    def _may_be_free(self, device: Leasable, withheld: Withheld) -> bool:
        """As far as can be told without the driver."""
        if withheld.has(device) or device.uuid in self._gone or not leases.can_be_had(self._host, device.uuid):
            return False
        if device.gpu.address in self._unknown or device.is_out_of_reach(self._host):
            return False
        return not any(map(process.exists, self._jobs.get(device.uuid, ())))

    def _is_idle(self, group: DeviceGroup, query: UsageQuery) -> bool:
        address = group[0].gpu.address
        running = query.at(address)
        if query.unknown.get(address) == RESET_DUE:
            running = self._as_the_change_saw_it(address)
        if running is None:
            self._unknown[address] = query.unknown[address]
            return False  # not knowing is not idle
        self._jobs |= running
        self._gone |= {device.uuid for device in group} - running.keys()
        return all(running.get(device.uuid) == [] for device in group)

    def _as_the_change_saw_it(self, address: str) -> Processes | None:
        """A change may wait hours for its reset, and leases of other GPUs go on. Only a new reading will do for one."""
        if self._waits_since is None:
            self._waits_since = time.monotonic()
        newer = [need for need in needs.living(self._host) if need.awaits_reset and need.read_at > self._waits_since]
        return newer[0].jobs.get(address) if newer else None

    def _still_stands(self, group: DeviceGroup) -> bool:
        """In this order: a run stores the new slices before it opens their GPU again."""
        if any(map(Withheld.now(self._host).has, group)):
            return False
        return (group[0].uuid, group[0].place) in [(other[0].uuid, other[0].place) for other in self.wanted().groups]

    def _refusal(self, wanted: LeaseRequest, withheld: Withheld) -> tuple[str, bool]:
        """One message, however many slices there are, and whether its cause may be gone in a moment."""
        if len(wanted.groups) < wanted.number:
            there = f"only {len(wanted.groups)}" if wanted.groups else "none"
            lack = "it has no slice now" if wanted.what == self._word else f"this node has {there}"
            return f"cannot lease {wanted.what}: {lack}; `migd status` shows what there is", False
        holders: list[Holder] = []
        others: dict[str, list[int]] = {}
        for device in {device.uuid: device for group in wanted.groups for device in group}.values():
            if holder := self._holder(device):
                holders.append(holder)
            elif why := self._hindrance(device, withheld):
                others.setdefault(why, []).append(device.gpu.index)
        reasons = [holder.describe() for holder in holders]
        if len(holders) > MOST_HOLDERS_NAMED:
            reasons = [f"of the {len(holders)} that are taken, {by_owner(holders)}"]
        for why, indexes in others.items():
            reasons.append(f"{name_gpus(indexes)} {'are' if len(set(indexes)) > 1 else 'is'} {why}")
        why = "; ".join(reasons) or "it was taken just now, or is locked without a lease; try again"
        # In a container, the kernel's table of locks stops naming a process as soon as it has ended.
        may_have_ended = any(not holder.pid or not process.exists(holder.pid) for holder in holders)
        return f"cannot lease {wanted.what}: {why}", may_have_ended or not reasons

    def _holder(self, device: Leasable) -> Holder | None:
        from migd.gpu import holders

        if job := pool.whole_gpu_jobs(self._host).get(device.uuid):
            return job.as_holder(self._host, device.gpu.index)
        if lease := leases.holder(self._host, device.gpu.index, device.uuid, device.place):
            return lease
        jobs = self._jobs.get(device.uuid)
        return holders.job_of(self._host, device.gpu.index, jobs[0], device.place) if jobs else None

    def _hindrance(self, device: Leasable, withheld: Withheld) -> str:
        if device.gpu.uuid in withheld.closed:
            return "being changed"
        if device.uuid in withheld.needed:
            return "kept for a change that waits"
        unknown = self._unknown.get(device.gpu.address)
        if unknown == OUT_OF_REACH or device.is_out_of_reach(self._host):
            return OUT_OF_REACH
        if unknown:
            return f"not known to be free: {unknown}"
        if device.uuid in self._gone:
            return "lost, or no longer as migd last saw"
        if not leases.path(self._host, device.uuid).exists():
            return "not on offer yet; `systemctl reload migd` mends that"
        return ""
