"""The two ways to run a command of migd's: in a fork of the test's process, or in that process itself.

A fork costs several times as much. It is for a command that runs beside the test, or that is killed.
"""

import copy
import importlib
import json
import os
import pkgutil
import signal
import socket
import sys
import tempfile
import threading
import traceback
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import migd
from migd.cli.main import main
from migd.gpu import holders
from migd.system import log, process
from tests.support.waiting import eventually

LONGEST = 120  # seconds, for any command
_numbers = count()


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def said(self):
        return " ".join((self.out + self.err).split())

    @property
    def json(self):
        return json.loads(self.out)


class Run:
    def __init__(self, host, args, env, stdin):
        self.code = None
        self.streams = [tempfile.TemporaryFile("a+", encoding="utf-8") for _ in range(3)]  # noqa: SIM115
        self.streams[0].write(stdin)
        self.streams[0].seek(0)
        self.pid = os.fork()
        if self.pid == 0:
            self._become(host, args, env)

    def _become(self, host, args, env):
        code = 70
        try:
            os.setsid()
            for number, stream in enumerate(self.streams):
                os.dup2(stream.fileno(), number)
            sys.stdin, sys.stdout, sys.stderr = (os.fdopen(n, mode, encoding="utf-8") for n, mode in enumerate("rww"))
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # migd would go on ignoring it if the tests ran under nohup
            os.environ.clear()
            os.environ.update({"PATH": os.defpath, **env})
            code = main(list(map(str, args)), host)
        except SystemExit as ending:
            code = ending.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)

    def text(self, number=2):
        return os.pread(self.streams[number].fileno(), 2**24, 0).decode()

    def ended(self):
        if self.code is None and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.code = os.waitstatus_to_exitcode(found[1])
        return self.code is not None

    def wait(self):
        eventually(self.ended, LONGEST)
        result = Result(self.code, self.text(1), self.text(2))
        assert "Traceback" not in result.err, result.err
        return result

    def stop(self, number=signal.SIGTERM):
        if not self.ended():
            os.kill(self.pid, number)
        return self.wait()

    def children(self):
        """The living processes of its session."""
        found = []
        for pid in process.pids():
            with suppress(OSError):
                if os.getsid(pid) == self.pid and process.identity(pid):
                    found.append(pid)
        return found

    def end_children(self):
        """A pass outlives a daemon that is killed, and would go on writing to the test's folder."""

        def end_any():
            for pid in (left := self.children()):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            return left

        eventually(lambda: not end_any())


class Daemon(Run):
    """With a socket in systemd's place."""

    def __init__(self, host, env):
        name = f"migd-test-{os.urandom(8).hex()}"
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(f"\0{name}")
        self.socket.settimeout(0.05)
        self.heard = []
        super().__init__(host, ["daemon"], {"NOTIFY_SOCKET": f"@{name}", **env}, "")
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        with self.socket:
            while self.code is None:
                with suppress(TimeoutError):
                    self.heard += self.socket.recv(4096).decode("ascii").split("\n")

    def ready(self):
        eventually(lambda: "READY=1" in self.heard)
        return self

    def says(self, text):
        """Wait until the current STATUS has this text."""
        eventually(lambda: any(text in each for each in [s for s in self.heard if s.startswith("STATUS=")][-1:]))


def run_in_this_process(host, args, env, stdin):
    with ExitStack() as stack:
        streams = [stack.enter_context(tempfile.TemporaryFile("a+", encoding="utf-8")) for _ in range(3)]
        streams[0].write(stdin)
        streams[0].seek(0)
        with _as_a_new_process(env), _with_streams(streams):
            try:
                code = main(list(map(str, args)), copy.copy(host))
            except SystemExit as ending:
                code = ending.code or 0
        result = Result(code, *(os.pread(stream.fileno(), 2**24, 0).decode() for stream in streams[1:]))
    assert "Traceback" not in result.err, result.err
    return result


@contextmanager
def _as_a_new_process(env):
    """With its own environment, signals and memories, and an identity that counts as ended afterwards."""
    identity, alive = f"{os.getpid()}:command{next(_numbers)}", process.alive

    def too_long(*_):
        raise AssertionError(f"the command still runs after {LONGEST} s")

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        signal.signal(signal.SIGALRM, too_long)
        signal.alarm(LONGEST)
        stack.callback(signal.alarm, 0)
        stack.enter_context(patch.dict(os.environ, {"PATH": os.defpath, **env}, clear=True))
        for module, name, value in [
            (process, "own_identity", lambda: identity),
            (process, "alive", lambda known: known == identity or alive(known)),
            (process, "_stop_signals", []),
            (log, "_warned", set()),
            (log, "_lowest", log._INFO),
            (holders, "_user_names", dict(holders._user_names)),
        ]:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


@contextmanager
def _with_streams(streams):
    with ExitStack() as stack:
        for number, name in enumerate(("stdin", "stdout", "stderr")):
            saved = os.dup(number)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, number)
            stack.callback(setattr, sys, name, getattr(sys, name))
            os.dup2(streams[number].fileno(), number)
            setattr(sys, name, stack.enter_context(open(number, "rww"[number], encoding="utf-8", closefd=False)))
        yield


def import_everything():
    """Once, so that no fork has to."""
    for module in pkgutil.walk_packages(migd.__path__, "migd."):
        if module.name != "migd.__main__":
            importlib.import_module(module.name)
    for name in ("dacite", "difflib", "textwrap", "httpcore", "h2.connection", "encodings.idna"):
        importlib.import_module(name)
