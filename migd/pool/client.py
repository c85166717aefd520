"""A user's side of a request to the pool. It needs no root, and imports little."""

import errno
import math
import os
import socket
import time
from contextlib import ExitStack, suppress
from typing import Any

from migd.core.errors import BadInput, Busy, MigdError
from migd.pool import keeper, wire
from migd.slices import leases
from migd.state import pool
from migd.state.node import run_in_progress
from migd.system import log, process, procfs
from migd.system.host import Host

GRACE = 120.0  # beyond the user's own timeout, for the requests before it and for the driver
ORDER_TIMEOUT = 30.0  # the service answers an order at once, but may have to be started first
RETRY = 0.5
MOST_SILENCES = 8
_NO_ANSWER = "the pool does not answer; tell your administrator, for whom `migd doctor` says why"


def request_slice(host: Host, word: str, timeout: float, limit: float) -> dict[str, Any]:
    """Have this process moved into a job. Gives the grant."""
    if not host.path("/run/systemd/system").is_dir():
        raise MigdError("a pool needs systemd to confine its jobs, and none runs here")
    with keeper.start(host) as channel, ExitStack() as held:
        grant = _await_grant(host, word, timeout, limit)
        locks = [held.enter_context(leases.attempt(host, uuid)) for uuid in grant.get("leases", ())]
        taken = [lock for lock in locks if lock is not None]
        if len(taken) < len(locks):
            raise Busy([], f"somebody has leased {word} just now; try again")
        for lock in taken:
            leases.sign(lock)
        keeper.hand_over(channel, grant["scope"], grant.get("is_main", False), taken)
    _prove_confinement(grant["files"])
    return grant


def give_order(host: Host, order: wire.Order) -> str:
    """Gives what the service says that it has done. It is sent once, since time must not be added twice."""
    answer = _converse(host, wire.encode_order(order), time.monotonic() + ORDER_TIMEOUT)
    if answer.get("kind") == wire.DONE:
        return str(answer["text"])
    if not answer and not pool.exists(host) and not pool.jobs(host):
        raise BadInput(f"there is no job {order.id}, since this node has no pool")
    raise _refusal(answer) if answer else MigdError(_NO_ANSWER)


def _await_grant(host: Host, word: str, timeout: float, limit: float) -> dict[str, Any]:
    deadline, own_group, silences = time.monotonic() + timeout, procfs.cgroup(host, "self"), 0
    while True:
        left = max(deadline - time.monotonic(), 0)
        answer = _converse(host, wire.encode_request(word, math.ceil(left), math.ceil(limit)), deadline + GRACE)
        if answer.get("kind") == wire.GRANTED:
            return answer
        if answer.get("kind") == wire.REFUSED:
            raise _refusal(answer)
        if not pool.exists(host):
            raise Busy([], "this node no longer has a pool")
        # A run opens the socket only at its end, and a restart of the service drops every connection.
        silences = 0 if answer or run_in_progress(host) else silences + 1
        if (silences >= MOST_SILENCES and not left) or procfs.cgroup(host, "self") != own_group:  # moved already
            raise MigdError(_NO_ANSWER)
        if silences == MOST_SILENCES:
            log.info(f"waiting: {_NO_ANSWER}")
        process.pause(RETRY)


def _refusal(answer: dict[str, Any]) -> MigdError:
    error = MigdError(answer["text"])
    error.exit_code = answer["status"]
    return error


def _address(host: Host) -> str:
    return str(host.path(pool.SOCKET))


def _converse(host: Host, packet: bytes, deadline: float) -> dict[str, Any]:
    """Gives the last answer, which settles nothing if the service went away."""
    last: dict[str, Any] = {}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        try:
            connection.connect(_address(host))
        except OSError:
            return last
        with suppress(OSError):  # a refusal may have come first
            connection.send(packet)
        while True:
            connection.settimeout(max(deadline - time.monotonic(), 1))
            try:
                data = connection.recv(4096)
            except TimeoutError:
                raise MigdError(_NO_ANSWER) from None
            except ConnectionResetError:
                continue  # it closed with our packet unread, and its own last one follows
            if not data:
                return last
            answer = wire.parse_answer(data)
            if answer["kind"] == wire.PLACE:
                log.info(f"waiting: number {answer['place']} in the pool's line; {answer['why']}")
                last = answer
            elif answer["kind"] == wire.TURN:
                with suppress(OSError):
                    connection.send(wire.HERE)
            else:
                return answer


def _prove_confinement(own_files: list[str]) -> None:
    """systemd takes a filter even where the kernel cannot enforce one. Only the filter gives EPERM."""
    try:
        os.close(os.open(pool.PROBE, os.O_RDONLY))
    except OSError as error:
        if error.errno == errno.EPERM and all(os.access(file, os.R_OK) for file in own_files):
            return
    raise MigdError("the job's device filter cannot be shown to hold, so the command is not started")
