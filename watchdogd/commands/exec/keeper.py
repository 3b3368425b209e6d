"""The job's parent and subreaper. It outlives the supervisor, however that ends, and then ends the tree."""

import contextlib
import os
import signal
from collections.abc import Iterable

from watchdogd.base import libc
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.exec import forks
from watchdogd.commands.exec.forks import Line
from watchdogd.commands.exec.job import Launch
from watchdogd.commands.exec.messages import FAILED, say

READY = GO = 1


def keep(job: Launch, supervisor: Line, blocked: Iterable[int]) -> None:
    """Sends READY, awaits GO, and then sends the job's wait statuses: the last once all is cleared away.

    It receives signals to pass on. A negative one has already gone to the supervisor's process group.
    """
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    group = os.getpgrp()

    def start(keeper: Line) -> None:
        libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
        if keeper.receive():
            job.execute(blocked)

    pid, starter = forks.fork("gpu-job", start, supervisor)
    # The job stays in the supervisor's group, with its terminal. We leave, so that killpg spares us. A new
    # group would not do: a parent elsewhere in the session lets Ctrl-Z stop a job that no shell will resume.
    os.setsid()
    forks.drop_streams()
    status = None
    try:
        if job.mps:
            job.mps.start()
        supervisor.send(READY)
        if supervisor.receive() == GO:
            starter.send(GO)
            status = _follow(pid, group, supervisor)
    except WatchdogError as error:
        say(error)
    # After killpg, the job's death can reach us before the supervisor's.
    job.clear_away(at_once=status in (None, signal.SIGKILL))
    supervisor.send(FAILED << 8 if status is None else status, deadline_s=None)


def _follow(pid: int, group: int, supervisor: Line) -> int | None:
    """The job's last wait status, or None if the supervisor went first."""
    supervisor.ring()
    while True:
        for number in supervisor.waiting():
            # The job is an unreaped child, so its PID is still its own.
            with contextlib.suppress(PermissionError):
                if number > 0 or os.getpgid(pid) != group:
                    os.kill(pid, abs(number))
        if supervisor.hung_up:
            return None
        for child, status in forks.reap():
            if child == pid:
                if forks.has_ended(status):
                    return status
                supervisor.send(status)
        signal.sigwait(forks.ALL_SIGNALS)
