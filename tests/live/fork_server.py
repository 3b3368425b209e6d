"""Start daemons by forking a process that has imported the daemon, since the imports are half of what a start costs.

Each is the real `run` command from its arguments on, in a session of its own, and a child of the test's process.

A server that merely stood by would be within --only-under, and large enough to be a suspect when memory falls. So the
server itself becomes the daemon, and leaves its fork as the next server. A daemon takes its children for its helpers.
Once the daemon has ended, the test's process, which is a subreaper, adopts that server.
"""

import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import watchdogd
from tests.live import altered
from watchdogd import commands
from watchdogd.base import proc

_MAX_MESSAGE_BYTES = 1 << 18
_POLL_S = 0.01
_ROOT = Path(__file__).parents[2]
_STAND_IN = Path(watchdogd.ARCH_DIR, "libcuda.so.1")
_FEW_ENTRIES = 16
_MAIN_BY_MODULE = {"watchdogd": commands.main, altered.__name__: altered.main}


class ForkServer:
    """The test's end. It starts a server whenever it has none to use."""

    def __init__(self):
        self._channel = None
        self._server = None  # its proc.Stat

    @property
    def pid(self):
        return self._server and self._server.pid

    def start(self, words, env, log):
        """Run `python -m` with these words, and with the open file `log` as its stderr."""
        if not self._is_our_child():
            self.stop()
            self._spawn()
        daemon = Forked(self._server.pid)
        socket.send_fds(self._channel, [json.dumps([words, env]).encode()], [log.fileno()])
        self._server = proc.stat(int(self._channel.recv(_MAX_MESSAGE_BYTES)))
        return daemon

    def stop(self):
        if not self._channel:
            return
        if self._is_our_child():
            os.kill(self._server.pid, signal.SIGKILL)
            os.waitpid(self._server.pid, 0)
        self._channel.close()  # which ends a server that is a daemon's child
        self._channel = None
        self._server = None

    def _is_our_child(self):
        """Tell whether the server lives and is free. It is not while the last daemon runs."""
        now = self._server and proc.stat(self._server.pid)
        return bool(now) and now.identity == self._server.identity and not now.ended and now.ppid == os.getpid()

    def _spawn(self):
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            theirs.set_inheritable(True)
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            env = os.environ | {"PYTHONPATH": str(_ROOT)}
            # Not Popen, which would reap the process by itself.
            self._server = proc.stat(os.posix_spawn(sys.executable, command, env, setsid=True))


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


def _serve(channel):
    """Wait for a request, and fork the next server. This returns only in a daemon, with its words."""
    with channel:
        while True:
            request, fds, _, _ = socket.recv_fds(channel, _MAX_MESSAGE_BYTES, 1)
            if not request:
                os._exit(0)
            (log,) = fds
            if os.fork():
                break
            os.close(log)
            os.setsid()
            channel.send(b"%d" % os.getpid())
    words, env = json.loads(request)
    os.dup2(log, sys.stderr.fileno())
    os.close(log)
    os.environ.clear()
    os.environ.update(env)
    return words


def _work_out_once():
    """Answer what is the same for every daemon: where the stand-in's probes go, and whether return probes are safe.

    A daemon that is not forked finds its own answers.
    """
    from watchdogd.daemon import startup
    from watchdogd.daemon.libraries import libraries
    from watchdogd.kernel.canary import return_probes_are_safe
    from watchdogd.kernel.ledger import Ledger
    from watchdogd.kernel.placement.points import find_points

    stand_in = _STAND_IN.read_bytes()
    with open(_STAND_IN, "rb") as file:
        points = find_points(file.fileno())

    def recall_points(fd, spare_patchers):
        if spare_patchers and os.pread(fd, len(stand_in) + 1, 0) == stand_in:
            return points
        return find_points(fd, spare_patchers)

    if not (child := os.fork()):  # so that no daemon inherits its probes
        try:
            os._exit(not return_probes_are_safe(Ledger(max_entries=_FEW_ENTRIES).programs))
        finally:
            os._exit(1)
    are_returns_safe = os.waitpid(child, 0)[1] == 0
    altered.replace(libraries, "find_points", recall_points)
    if are_returns_safe:
        altered.replace(startup, "return_probes_are_safe", lambda programs, detach: True)


def main():
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    unwanted = importlib.import_module("watchdogd.commands.run").UNWANTED_MODULES
    sys.modules.update(dict.fromkeys(unwanted))  # as `run` does before the same import
    importlib.import_module("watchdogd.daemon.main")
    _work_out_once()
    gc.freeze()  # or each daemon's collector would copy every page
    sys.argv = _serve(socket.socket(fileno=int(sys.argv[1])))
    sys.exit(_MAIN_BY_MODULE[sys.argv[0]]())


if __name__ == "__main__":
    main()
