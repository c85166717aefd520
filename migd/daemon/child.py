"""A pass in a process of its own, which the daemon can abandon and whose memory it does not keep."""

import os
import pickle
import signal
import time
from typing import NoReturn

from migd.daemon.messages import Crashed, Finished, Job, Message
from migd.edges import log, process
from migd.edges.host import Host


class Child:
    def __init__(self, host: Host, job: Job) -> None:
        self.job = job
        self.heard = time.monotonic()
        self.pipe, writing = os.pipe()
        parent = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            os.close(self.pipe)
            _run(host, job, parent, writing)
        os.close(writing)
        self.identity = process.identity(self._pid)
        self.settled = False  # it has done its work on the GPUs
        self.ended = ""  # how
        os.set_blocking(self.pipe, False)
        self._unread = b""

    def messages(self) -> list[Message]:
        """What has arrived. Once the process is gone, `ended` is set, and this was the last of it."""
        gone = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        try:
            while data := os.read(self.pipe, 2**16):
                self._unread += data
        except BlockingIOError:
            pass
        else:
            time.sleep(0.002)  # the pipe closes just before the exit can be seen
        *lines, self._unread = self._unread.split(b"\n")
        if lines:
            self.heard = time.monotonic()
        if gone:
            status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self.ended = f"signal {-status}" if status < 0 else f"status {status}"
            os.close(self.pipe)
        return [pickle.loads(bytes.fromhex(line.decode())) for line in lines]

    def signal(self, number: int) -> None:
        os.kill(self._pid, number)


def _run(host: Host, job: Job, parent: int, pipe: int) -> NoReturn:
    def send(message: Message) -> None:
        try:
            with open(pipe, "w", closefd=False) as stream:
                stream.write(pickle.dumps(message).hex() + "\n")
        except OSError:  # the daemon is gone; what was begun must still be finished
            pass

    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        process.defer_stop_signals()
        process.end_with(parent, signal.SIGTERM)
        log.forget_warnings(except_for=list(job.warned))
        from migd.daemon import passes

        result = passes.run(host, job, send)
        send(Finished(result, tuple(log.warnings_given())))
    except BaseException as error:
        import traceback

        log.error(traceback.format_exc())
        send(Crashed(repr(error)))
    finally:
        os._exit(0)
