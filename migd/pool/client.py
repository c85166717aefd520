"""A user's side of a request to the pool. It needs no root, and imports little."""

import errno
import math
import os
import signal
import socket
import time
from contextlib import suppress
from typing import Any

from migd.core.errors import Busy, MigdError
from migd.pool import wire
from migd.state import pool
from migd.state.node import run_in_progress
from migd.system import log, process, procfs
from migd.system.host import Host

GRACE = 120.0  # beyond the user's own timeout, for the requests before it and for the driver
RETRY = 0.5
MOST_SILENCES = 8
CROWDED_RETRY = 2.0
KEEPER_POLL = 1.0
_CROWDED = "you have as many requests in the pool's line as one user may"
_NO_ANSWER = "the pool does not answer; tell your administrator, for whom `migd doctor` says why"


def request_slice(host: Host, word: str, timeout: float, limit: float) -> dict[str, str]:
    """Have this process moved into a job with a new slice. Gives the variables for its command."""
    if not host.path("/run/systemd/system").is_dir():
        raise MigdError("a pool needs systemd to confine its jobs, and none runs here")
    keeper = _start_keeper(host)
    try:
        grant = _await_grant(host, word, timeout, limit)
        os.write(keeper, grant["scope"].encode())
    finally:
        os.close(keeper)
    _prove_confinement(grant["files"])
    if grant["note"]:
        log.warning(grant["note"])
    return {"CUDA_VISIBLE_DEVICES": grant["uuid"], **({"MIGD_DEVICE": grant["device"]} if grant["device"] else {})}


def _await_grant(host: Host, word: str, timeout: float, limit: float) -> dict[str, Any]:
    deadline, own_group = time.monotonic() + timeout, procfs.cgroup(host, "self")
    silences, has_told = 0, False
    while True:
        left = max(deadline - time.monotonic(), 0)
        answer = _converse(host, wire.encode_request(word, math.ceil(left), math.ceil(limit)), deadline + GRACE)
        kind = answer.get("kind")
        if kind == wire.GRANTED:
            return answer
        if kind == wire.REFUSED:
            error = MigdError(answer["text"])
            error.exit_code = answer["status"]
            raise error
        if not pool.exists(host):
            raise Busy([], "this node no longer has a pool")
        if kind == wire.CROWDED:
            # Unless they all wait for room, this user's other requests are about to be served.
            if time.monotonic() > deadline + (0 if answer["all_wait"] else GRACE):
                raise Busy([], _CROWDED)
            if answer["all_wait"] and not has_told:
                log.info(f"waiting: {_CROWDED}")
                has_told = True
        # A run opens the socket only at its end, and a restart of the service drops every connection.
        silences = 0 if answer or run_in_progress(host) else silences + 1
        if silences > MOST_SILENCES or procfs.cgroup(host, "self") != own_group:  # or it has been moved already
            raise MigdError(_NO_ANSWER)
        process.pause(CROWDED_RETRY if kind == wire.CROWDED else RETRY)


def _converse(host: Host, packet: bytes, deadline: float) -> dict[str, Any]:
    """Gives the last answer, which settles nothing if the service went away."""
    last: dict[str, Any] = {}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        try:
            connection.connect(str(host.path(pool.SOCKET)))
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


def _start_keeper(host: Host) -> int:
    """A small process that stays in the caller's unit. Gives the pipe through which it hears of the job's scope.

    It keeps the login alive, or logind would delete the job's files in /dev/shm, and it passes that unit's SIGTERM on.
    """
    reading, writing = os.pipe()
    # A second SIGTERM could cut a job's last work short. systemd signals a service's main process wherever that is,
    # and signals the rest of the unit again once that process has ended.
    told = {os.getpid()} if os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()) else set()

    def keep() -> None:
        group = os.read(reading, 4096).decode()
        while group and procfs.members(host, group):
            sent = signal.sigtimedwait([signal.SIGTERM], KEEPER_POLL)
            # In `ps` it looks like a waiter, so a user who cancels those by name must not end a job by that.
            if sent and (sent.si_pid == 1 or procfs.command(host, sent.si_pid) == "systemd"):
                for pid in set(procfs.members(host, group)) - told:
                    told.add(pid)
                    with suppress(OSError):
                        os.kill(pid, signal.SIGTERM)

    process.detach(keep, [reading])
    os.close(reading)
    return writing
