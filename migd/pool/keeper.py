"""The keeper: a small process of the user's that stays in the caller's login or service while the job lives.

It keeps the login alive, or logind would delete the job's files in /dev/shm. It passes on what that unit is sent, and
since it stays until the job has ended, the unit gives the job its whole time to stop. It also holds the job's leases.
"""

import json
import os
import signal
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress

from migd.state import pool, store
from migd.system import process, procfs
from migd.system.host import Host

SLOW_POLL = 1.0
QUICK_POLL = 0.1  # while somebody may be waiting: the unit that stops, or the next job for the leases
MOST_LEASES = 64
JOURNAL = "/run/systemd/journal/socket"
# systemd signals a unit again once its main process has ended, and a second one could cut a job's last work short.
_ONLY_ONCE = (signal.SIGTERM, signal.SIGINT)


def start(host: Host) -> socket.socket:
    """Before the caller is moved. It ends if the socket is closed with nothing said."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)

    def keep() -> None:
        data, leases, _, _ = socket.recv_fds(theirs, 4096, MOST_LEASES)
        if data:
            scope, spared = json.loads(data)
            _tell_a_users_service(host, scope)
            _pass_signals_on(host, scope, spared, QUICK_POLL if leases else SLOW_POLL)

    with theirs:
        process.detach(keep, [theirs.fileno()])
    return ours


def hand_over(keeper: socket.socket, scope: str, is_main: bool, leases: Sequence[int]) -> None:
    """systemd signals a service's main process wherever that is. The variable tells of a user's own service too."""
    is_main = is_main or os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())
    socket.send_fds(keeper, [json.dumps([scope, [os.getpid()] if is_main else []]).encode()], leases)


def _tell_a_users_service(host: Host, scope: str) -> None:
    """Where the job's output is. Root tells a system's service, but users cannot read what root has logged."""
    units = [part for part in procfs.cgroup(host, "self").split("/") if part.endswith((".service", ".scope"))]
    if len(units) > 1 and units[-1].endswith(".service"):
        text = f"a job of the pool has begun, and its output is in `journalctl -u {os.path.basename(scope)}`"
        entry = f"MESSAGE={text}\nPRIORITY=5\nSYSLOG_IDENTIFIER=migd\nUSER_UNIT={units[-1].removeprefix('_')}\n"
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as journal:
            journal.sendto(entry.encode(errors="replace"), str(host.path(JOURNAL)))


def _pass_signals_on(host: Host, scope: str, spared: Collection[int], poll: float) -> None:
    numbers = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    if procfs.cgroup(host, "self").endswith(".scope"):
        # A login's end comes with a SIGHUP for its shell. A job that is to save its work at SIGTERM would die of that.
        numbers.remove(signal.SIGHUP)
    told: set[tuple[int, int]] = set()
    while procfs.members(host, scope):
        sent = signal.sigtimedwait(numbers, poll)
        # In `ps` it looks like a waiter, so a user who cancels those by name must not end a job by that.
        if not sent or not (sent.si_pid == 1 or procfs.command(host, sent.si_pid) == "systemd"):
            continue
        poll = QUICK_POLL
        if sent.si_signo == signal.SIGTERM and _is_being_ended(host, scope):
            continue  # root has sent it one, and the unit stops because of that
        for pid in procfs.members(host, scope):
            if pid not in spared and (pid, sent.si_signo) not in told:
                told |= {(pid, sent.si_signo)} if sent.si_signo in _ONLY_ONCE else set()
                with suppress(OSError):
                    os.kill(pid, sent.si_signo)


def _is_being_ended(host: Host, scope: str) -> bool:
    name = os.path.basename(scope).removeprefix(pool.SCOPE_PREFIX).removesuffix(".scope")
    term = store.load(host, pool.Terms).changed.get(name)
    return bool(term and term.why)
