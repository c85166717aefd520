"""The loop of migd-pool.service on a simulated node, and users who speak to it through its socket."""

import os
import select
import signal
import socket
import sys

from migd.pool import service, wire
from migd.pool.scope import Caller
from migd.system import process
from tests.support.waiting import eventually


class Asker:
    def __init__(self, address, word=None, timeout=0, limit=0):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(30)
        self.socket.connect(address)
        if word:
            self.socket.send(wire.encode_request(word, timeout, limit))

    def hears(self):
        data = self.socket.recv(4096)
        return wire.parse_answer(data) if data else {"kind": "nothing"}

    def answers_a_call(self):
        if select.select([self.socket], [], [], 0)[0] and self.hears()["kind"] == wire.TURN:
            self.socket.send(wire.HERE)

    def waits(self):
        """Gives the first answer that is no call to its turn."""
        while (answer := self.hears())["kind"] == wire.TURN:
            self.socket.send(wire.HERE)
        return answer

    def outcome(self):
        while (answer := self.waits())["kind"] == wire.PLACE:
            pass
        return answer


class Desk:
    """Keeps the socket open, as systemd does, whether or not the service runs."""

    def __init__(self, bench):
        self.bench, self.address, self.askers, self.pid = bench, f"\0migd-test-{os.urandom(8).hex()}", [], 0
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(self.address)
        self.listener.listen(64)

    def speak_as(self, uid):
        """From the next connection on."""
        self.bench.write("/uid", str(uid))

    def caller(self, uid, *process):
        return Caller(int(next(iter(self.bench.lines("/uid")), uid)), *process)

    def start(self):
        self.pid = os.fork()
        if not self.pid:
            try:
                os.setsid()
                for asker in self.askers:
                    asker.socket.close()
                service.Service(self.bench.host, self.listener).run()
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(0)
        eventually(lambda: os.getpgid(self.pid) == self.pid)  # or a kill at once would find no such group

    def kill(self):
        os.killpg(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)

    def request(self, *args):
        self.askers.append(Asker(self.address, *args))
        return self.askers[-1]

    def waiter(self, word):
        """One that has been told its place."""
        asker = self.request(word, 600)
        asker.answer = asker.waits()
        return asker

    def order(self, *order):
        asker = self.request()
        asker.socket.send(wire.encode_order(wire.Order(*order)))
        return asker.hears()

    def job(self, word, limit=0, ignores_sigterm=False):
        """A process that has been given a slice. The service knows it by its connection."""
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            try:
                signal.signal(signal.SIGTERM, signal.SIG_IGN if ignores_sigterm else signal.SIG_DFL)
                os.write(writing, Asker(self.address, word, 0, limit).outcome()["kind"].encode())
                os.execvp("sleep", ["sleep", "3600"])
            finally:
                os._exit(1)
        os.close(writing)
        self.bench.helpers.append(Child(pid))
        with open(reading) as pipe:
            assert pipe.read() == wire.GRANTED
        return self.bench.helpers[-1]

    def jobs(self, *flags):
        return self.bench.ok("jobs", "--json", *flags).json["jobs"]

    def line(self):
        return [waiter["wanted"] for waiter in self.bench.status()["waiting"]]


class Child:
    def __init__(self, pid):
        self.pid, self.is_gone = pid, False

    def kill(self):
        if not self.is_gone:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.is_gone = True

    def wait(self):
        pass

    def ending_signal(self):
        eventually(lambda: not process.exists(self.pid))
        self.is_gone = True
        return os.WTERMSIG(os.waitpid(self.pid, 0)[1])
