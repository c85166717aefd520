"""What a user and the pool's service tell each other. Root gets a size, a job's id and times, and no more."""

import json
import re
from typing import Any, NamedTuple

from migd.core import sizes
from migd.core.profiles import Name
from migd.state.pool import Job

MOST_BYTES = 64  # of anything that a user sends
MOST_SECONDS = 999_999_999
HERE = b"here"  # the answer to TURN
JOB_ID = "[0-9a-f]{1,16}"
_REQUEST = re.compile(rb"1 ([0-9]{1,9}) ([0-9]{1,9}) ([ -~]{1,40})")  # the version comes first
_ORDER = re.compile(rf"1 (cancel|extend) ({JOB_ID}) ([0-9]{{1,9}})".encode())
_GPU_UUID = re.compile(r"gpu-[0-9a-f-]{8,36}")

# The kinds of answer.
PLACE, TURN, REFUSED, GRANTED, DONE = "place", "turn", "refused", "granted", "done"
CANCEL, EXTEND = "cancel", "extend"


class WholeGpus(NamedTuple):
    number: int
    uuid: str = ""  # in lower case, if only that one will do


Wish = float | Name | WholeGpus


class SliceRequest(NamedTuple):
    word: str  # as it was typed
    wanted: Wish
    timeout: int
    limit: int  # in seconds; 0: none

    @property
    def is_whole(self) -> bool:
        return isinstance(self.wanted, WholeGpus)

    @property
    def number(self) -> int:
        return self.wanted.number if isinstance(self.wanted, WholeGpus) else 1


class Order(NamedTuple):
    """About a job or a request that there is."""

    verb: str
    id: str
    seconds: int = 0


def parse_wanted(word: str) -> Wish | None:
    thing, count = sizes.split_count(word)
    if _GPU_UUID.fullmatch(word.lower()):
        return WholeGpus(1, word.lower())
    return WholeGpus(count) if thing in ("gpu", "gpus") and count else sizes.parse_size_or_profile(word)


def encode_request(word: str, timeout: int, limit: int) -> bytes:
    return f"1 {min(timeout, MOST_SECONDS)} {min(limit, MOST_SECONDS)} {word}".encode()


def parse_request(data: bytes) -> SliceRequest | None:
    match = _REQUEST.fullmatch(data)
    if not match or (wanted := parse_wanted(match[3].decode())) is None:
        return None
    return SliceRequest(match[3].decode(), wanted, int(match[1]), int(match[2]))


def encode_order(order: Order) -> bytes:
    return f"1 {order.verb} {order.id} {min(order.seconds, MOST_SECONDS)}".encode()


def parse_order(data: bytes) -> Order | None:
    match = _ORDER.fullmatch(data)
    return Order(match[1].decode(), match[2].decode(), int(match[3])) if match else None


def grant(job: Job, wanted: Wish, device: str) -> dict[str, Any]:
    """The fields of GRANTED. A waiter that an earlier release started reads the first five."""
    place = job.place
    return {
        "uuid": (job.slice.uuid or "") if job.slice else ",".join(job.whole),
        "device": device,
        "scope": job.scope,
        "files": [*job.grants] or job.device_files[:1],
        "note": sizes.shortfall(wanted, place.profile, place.memory_mib) if isinstance(wanted, float) else "",
        "id": job.id,
        "profile": job.profile,
        "gpus": job.indexes,
        "limit": round(job.until - job.since) if job.until else 0,
        "leases": [*job.whole],
        "is_main": job.is_main,
    }


def encode_answer(kind: str, **fields: object) -> bytes:
    return json.dumps({"kind": kind, **fields}).encode()


def parse_answer(data: bytes) -> dict[str, Any]:
    """Only root can listen at the socket, so this is believed."""
    return dict(json.loads(data))
