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
from migd.system import log, process, procfs
from migd.system.host import Host

GRACE = 120.0  # beyond the user's own patience, for the requests before it and for the driver
RETRY = 0.3  # while the service is being restarted, or this user has all of their places
MOST_RESTARTS = 5
KEEPER_POLL = 1.0


def request(host: Host, word: str, patience: float, limit: float) -> dict[str, str]:
    """Have this process moved into a job with a new slice. Gives the variables for its command."""
    if not host.path("/run/systemd/system").is_dir():
        raise MigdError("a pool needs systemd to confine its jobs, and none runs here")
    keeper = _start_keeper(host)
    try:
        grant = _await_grant(host, word, patience, limit)
        os.write(keeper, grant["scope"].encode())
    finally:
        os.close(keeper)
    _prove_confinement(grant["files"])
    if grant["note"]:
        log.warning(grant["note"])
    return {"CUDA_VISIBLE_DEVICES": grant["uuid"], **({"MIGD_DEVICE": grant["device"]} if grant["device"] else {})}


def _await_grant(host: Host, word: str, patience: float, limit: float) -> dict[str, Any]:
    deadline, restarts, own_group = time.monotonic() + patience, 0, procfs.cgroup(host, "self")
    while True:
        left = max(deadline - time.monotonic(), 0)
        answer = _converse(host, wire.encode_ask(word, math.ceil(left), math.ceil(limit)), deadline + GRACE)
        if answer.get("kind") == wire.GRANTED:
            return answer
        if answer.get("kind") == wire.REFUSED:
            error = MigdError(answer["text"])
            error.exit_code = answer["status"]
            raise error
        if not pool.exists(host):
            raise Busy([], "this node no longer has a pool")
        if answer and time.monotonic() > deadline + GRACE / 4:
            raise Busy([], "you have as many requests in the pool's line as one user may")
        restarts += not answer
        if restarts > MOST_RESTARTS or procfs.cgroup(host, "self") != own_group:  # or it has been moved already
            raise MigdError("the pool's service ended before it had answered; see `journalctl -u migd-pool`")
        time.sleep(RETRY)


def _converse(host: Host, ask: bytes, deadline: float) -> dict[str, Any]:
    """Gives the last answer, or nothing if the service went away."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        try:
            connection.connect(str(host.path(pool.SOCKET)))
        except OSError as error:
            if not pool.exists(host):
                return {}
            raise MigdError(f"the pool does not answer ({error.strerror}); `migd doctor` says why") from None
        with suppress(OSError):  # a refusal may have come first
            connection.send(ask)
        while True:
            connection.settimeout(max(deadline - time.monotonic(), 1))
            try:
                data = connection.recv(4096)
            except TimeoutError:
                raise MigdError("the pool's service does not answer; see `journalctl -u migd-pool`") from None
            except ConnectionResetError:
                continue  # it closed with our packet unread, and its own last one follows
            answer = wire.parse_answer(data) if data else {}
            if answer.get("kind") == wire.PLACE:
                log.info(f"waiting: number {answer['place']} in the pool's line, since {answer['why']}")
            elif answer.get("kind") == wire.TURN:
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

    def keep() -> None:
        group = os.read(reading, 4096).decode()
        while group and procfs.members(host, group):
            if signal.sigtimedwait([signal.SIGTERM], KEEPER_POLL):
                for pid in procfs.members(host, group):
                    with suppress(OSError):
                        os.kill(pid, signal.SIGTERM)

    process.detach(keep, [reading])
    os.close(reading)
    return writing
