"""The tracer's process, which sees held calls through and freezes jobs.

It is not a thread of the daemon because only its death frees the threads that a stuck tracer has stopped.
A kernel timer sees to that.
"""

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Coroutine

from watchdogd.base import libc, proc
from watchdogd.daemon.tracer.holds import Holds
from watchdogd.daemon.tracer.memory import Memory
from watchdogd.daemon.tracer.messages import LEASE_S, MAX_BYTES, READY, Freeze, Verdict, from_daemon
from watchdogd.daemon.tracer.threads import Threads, until

_STUCK_AFTER_S = 1.5
_IDLE_TURN_S = 1.0  # only to set the timer again
_TASKS_PER_TIMER = 16
_FINISH_WITHIN_S = 0.5
_NICENESS_STEP = -5  # ahead of the daemon, since a held thread uses a CPU until it is seized
Task = Coroutine[float, None, None]  # it yields how long it may be left waiting


class Tracer:
    def __init__(self, channel: int, ledger_fds: list[int]) -> None:
        """A daemon with no probes gives no descriptors, and asks only for freezes."""
        self._channel = channel
        self._threads = Threads()
        self._memory = Memory()
        self._stops = libc.signal_fd(signal.SIGCHLD)  # a handler would interrupt us for each thread that we seize
        self._timer = libc.SignalTimer(signal.SIGKILL)
        self._poll = select.poll()
        self._wait_s = _IDLE_TURN_S
        self._holds = Holds(self._threads, self._memory, self._send, ledger_fds) if ledger_fds else None
        self._tasks: list[Task] = []
        self._to_freeze: set[proc.Identity] = set()
        self._frozen: set[proc.Identity] = set()
        self._thaw_at = 0.0

    def run(self) -> None:
        """Serve until the daemon's end of the channel closes. Our exit then lets every thread go."""
        for fd in (self._stops, self._memory.wake_fd, self._channel):
            self._poll.register(fd, select.POLLIN)
        if self._holds:
            self._poll.register(self._holds.ring.fd, select.POLLIN)
        self._send(READY)
        while True:
            self._await_news()
            if not self._read_mail():
                break
            self._step_tasks()
        self._finish()

    def _finish(self) -> None:
        """Let the tasks end by themselves, so that no debugger is left in the middle of our request."""
        self._poll.unregister(self._channel)
        self._to_freeze.clear()
        if self._holds:
            self._holds.end_lease()
        deadline = time.monotonic() + _FINISH_WITHIN_S
        self._step_tasks()
        while self._tasks and time.monotonic() < deadline:
            self._await_news()
            self._step_tasks()

    def _await_news(self) -> None:
        self._timer.set(self._wait_s + _STUCK_AFTER_S)
        ready = dict(self._poll.poll(self._wait_s * 1000))
        if self._memory.wake_fd in ready:
            os.eventfd_read(self._memory.wake_fd)
        if self._stops in ready:
            os.read(self._stops, 4096)
            self._threads.collect_stops()
        if self._holds and self._holds.ring.fd in ready:
            self._tasks += map(self._holds.see_through, self._holds.new_holds())

    def _step_tasks(self) -> None:
        """Run each task as far as its next wait, and note how soon the next turn is due."""
        self._wait_s = _IDLE_TURN_S
        waiting = []
        for index, task in enumerate(self._tasks, 1):
            if index % _TASKS_PER_TIMER == 0:  # a long turn on a slow host is not a stuck one
                self._timer.set(_STUCK_AFTER_S)
            with contextlib.suppress(StopIteration):
                self._wait_s = min(self._wait_s, task.send(None))
                waiting.append(task)
        self._tasks = waiting

    def _send(self, message: bytes) -> bool:
        try:
            os.write(self._channel, message)
        except OSError:
            return False
        return True

    def _read_mail(self) -> bool:
        """Take every message that has come. Returns False once the daemon has gone."""
        try:
            while data := os.read(self._channel, MAX_BYTES):
                self._take(from_daemon(data))
        except BlockingIOError:
            return True
        except ConnectionError:
            pass
        return False

    def _take(self, message: Verdict | Freeze) -> None:
        if not isinstance(message, Verdict):
            self._to_freeze = set(message.processes)
            self._thaw_at = time.monotonic() + LEASE_S
            self._tasks += map(self._freeze, self._to_freeze - self._frozen)
            self._frozen |= self._to_freeze
        elif self._holds:
            self._holds.take_verdict(message)

    async def _freeze(self, process: proc.Identity) -> None:
        """Keep every thread of the process stopped, new ones too, for as long as the daemon asks."""
        pid, start = process
        seized: set[int] = set()

        def is_over() -> bool:
            if process not in self._to_freeze or time.monotonic() >= self._thaw_at or not proc.is_running(pid, start):
                return True
            seized.update([tid for tid in proc.threads(pid) if tid not in seized and self._threads.seize(tid)])
            return False

        await until(is_over, float("inf"))
        self._frozen.remove(process)
        for tid in seized:
            self._threads.release(tid)


def main(channel: int, *ledger_fds: int) -> None:
    libc.prctl(libc.PR_SET_NAME, b"gpu-wd-tracer")
    # It outlives the daemon's own SIGTERM, and leaves when the daemon does.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were inherited as ignored, stops would not send it
    with contextlib.suppress(OSError):
        libc.lock_memory()
    with contextlib.suppress(OSError):
        os.nice(_NICENESS_STEP)
    os.set_blocking(channel, False)
    Tracer(channel, list(ledger_fds)).run()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
