"""Start daemons by forking a process that has imported the daemon, since the imports are half of what a start costs.

Each is the real `run` command from its arguments on, in a session of its own, and a child of the test's process.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time

from watchdogd.base.children import module_command, spawn

_MAX_MESSAGE_BYTES = 1 << 18
_POLL_S = 0.01


class ForkServer:
    """The test's end. Its process must be a subreaper, to become the parent of each daemon."""

    def __init__(self):
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._server = spawn(module_command(__name__, theirs.fileno()), pass_fds=[theirs.fileno()])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._channel.close()
        self._server.kill()
        self._server.wait()

    def start(self, words, env, log):
        """Run `python -m` with these words, and with the open file `log` as its stderr."""
        socket.send_fds(self._channel, [json.dumps([words, env]).encode()], [log.fileno()])
        return Forked(int(self._channel.recv(_MAX_MESSAGE_BYTES)))


class Forked:
    """A child process, with as much of Popen's interface as the tests use."""

    def __init__(self, pid):
        self.pid = pid
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            ended, status = os.waitpid(self.pid, os.WNOHANG)
            if ended:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self, timeout=None):
        began_at = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began_at > timeout:
                raise subprocess.TimeoutExpired("the daemon", timeout)
            time.sleep(_POLL_S)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _fork_orphan():
    """Fork twice, so that the subreaper adopts the new process. Return its PID once it has, and 0 in the process."""
    reading, writing = os.pipe()
    with open(reading, "rb") as answer, open(writing, "wb", buffering=0) as report:
        middle = os.fork()
        if middle == 0:
            pid = os.fork()
            if pid == 0:
                return 0
            report.write(b"%d\n" % pid)
            os._exit(0)
        os.waitpid(middle, 0)
        return int(answer.readline())


def _serve(channel):
    """Fork for each request. This returns only in a daemon, with its words."""
    with channel:
        while True:
            request, fds, _, _ = socket.recv_fds(channel, _MAX_MESSAGE_BYTES, 1)
            if not request:
                sys.exit(0)
            (log,) = fds
            pid = _fork_orphan()
            if pid == 0:
                break
            os.close(log)
            channel.send(b"%d" % pid)
    words, env = json.loads(request)
    os.setsid()
    os.dup2(log, sys.stderr.fileno())
    os.close(log)
    os.environ.clear()
    os.environ.update(env)
    return words


def main():
    sys.modules["ssl"] = None  # as `run` does before the same import
    for module in ("watchdogd.commands.run", "watchdogd.daemon.main"):
        importlib.import_module(module)
    del sys.modules["ssl"]
    gc.freeze()  # or each daemon's collector would copy every page
    sys.argv = _serve(socket.socket(fileno=int(sys.argv[1])))
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
