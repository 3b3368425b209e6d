"""The process that the user started. To its shell it stands for the job: in signals, stops and exit status."""

import contextlib
import math
import os
import resource
import signal
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from watchdogd.base import libc
from watchdogd.commands.exec import ending, forks, keeper, tree
from watchdogd.commands.exec.forks import Line
from watchdogd.commands.exec.group_signal_detector import GroupSignalDetector
from watchdogd.commands.exec.job import Launch
from watchdogd.commands.exec.messages import FAILED, say
from watchdogd.host.roles import KEEPER

_TERMINAL_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_TERMINAL_SIGNALS = _TERMINAL_STOPS | {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
_SENT_BY_KERNEL = 0x80
# Some programs answer Ctrl-Z by tidying the terminal and raising SIGSTOP.
_STOP_FOLLOWS_WITHIN_S = 2.0


def supervise(job: Launch, chores: Sequence[Callable[[int], object]], runtime_dir: Path) -> int:
    """Run the job to its end, and end as it did. Each chore gets a thread, and the PID that the tree is under."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there are no wait statuses
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, forks.ALL_SIGNALS)
    # The shell's, from `helper & exec ...` or `> >(tee log)`.
    strangers = tree.descendants(os.getpid())
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    keeper_pid, line = forks.fork(KEEPER, lambda supervisor: keeper.keep(job, supervisor, blocked))
    forks.drop_streams()
    # The job exists by then, and shares every signal that the detector gets.
    status = line.receive()
    if status == keeper.READY:
        detector = GroupSignalDetector(line)
        for chore in chores:
            threading.Thread(target=chore, args=(keeper_pid,), daemon=True).start()
        status = _Relay(line, detector).run()
        detector.close()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(detector.pid, os.WUNTRACED)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(keeper_pid, 0)
    if status is None:
        say("the job's keeper was killed, so the job is ended.")
        job.clear_away(at_once=True, spared=strangers)
        return FAILED
    ending.explain(runtime_dir, status)
    return _end_like(status)


class _Relay:
    def __init__(self, line: Line, detector: GroupSignalDetector) -> None:
        self._line, self._detector = line, detector
        self._early = signal.sigpending()  # perhaps from before the job existed
        self._job_stopped_by = 0
        self._asked_to_stop_at = -math.inf

    def run(self) -> int | None:
        """The job's last wait status, or None if the keeper died."""
        self._line.ring()
        self._line.send(keeper.GO)
        while True:
            for status in self._line.waiting():
                if forks.has_ended(status):
                    return status
                self._job_stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else 0
            if self._line.hung_up:
                return None
            self._follow_stop()
            self._take(signal.sigwaitinfo(forks.ALL_SIGNALS))

    def _take(self, info: signal.struct_siginfo) -> None:
        number = info.si_signo
        if number == signal.SIGCHLD:
            list(forks.reap())  # as a container's PID 1, we inherit every orphan
        elif number != signal.SIGIO and info.si_pid != os.getpid():  # ours: SIGPIPE from a message
            # The detector merges a burst of Ctrl-Cs, but the terminal never signals one process alone.
            typed = number in _TERMINAL_SIGNALS and info.si_code == _SENT_BY_KERNEL and number not in self._early
            self._early.discard(number)
            self._line.send(-number if self._detector.also_had(number) or typed else number)
            if number in _TERMINAL_STOPS:
                self._asked_to_stop_at = time.monotonic()

    def _follow_stop(self) -> None:
        """A shell takes the terminal back from a child that stops, so only a stop from the terminal is shown."""
        asked = time.monotonic() - self._asked_to_stop_at < _STOP_FOLLOWS_WITHIN_S
        if self._job_stopped_by in _TERMINAL_STOPS or (self._job_stopped_by and asked):
            _raise(self._job_stopped_by if self._job_stopped_by in _TERMINAL_STOPS else signal.SIGTSTP)
            self._job_stopped_by, self._asked_to_stop_at = 0, -math.inf


def _raise(number: int) -> None:
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _end_like(status: int) -> int:
    if os.WIFEXITED(status):
        return os.WEXITSTATUS(status)
    number = os.WTERMSIG(status)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the job's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    _raise(number)
    return 128 + number  # PID 1 cannot be killed from inside its container
