"""The keeper is the job's parent and subreaper. It outlives the supervisor, however that ends, and ends the tree.

It talks to the supervisor in numbers:

1. The keeper sends READY once the job's process exists, and the supervisor answers GO.
2. The supervisor sends signals to pass on. A negative one has already gone to the supervisor's process group.
3. The keeper sends the job's wait statuses. It sends the last one when the whole tree has gone.
"""

import contextlib
import os
import signal
from collections.abc import Iterable
from functools import partial

from watchdogd.base import libc
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.exec import forks
from watchdogd.commands.exec.forks import Channel
from watchdogd.commands.exec.job import GuardedCommand
from watchdogd.commands.exec.messages import FAILED, say

READY = 1
GO = 1
# The wait status of a process that exited with FAILED.
_FAILED_WAIT_STATUS = FAILED << 8


def keep(job: GuardedCommand, signal_mask: Iterable[int], supervisor: Channel) -> None:
    """Start the job, follow it to its end or to the supervisor's, and end whatever is left."""
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    supervisors_group = os.getpgrp()
    job_pid, job_channel = forks.fork("gpu-job", partial(_execute_on_go, job, signal_mask), [supervisor])
    # The job stays in the supervisor's group, with its terminal. We leave, so that killpg spares us. A new
    # group would not do: a parent elsewhere in the session lets Ctrl-Z stop a job that no shell will resume.
    os.setsid()
    forks.drop_streams()

    wait_status = None
    try:
        if job.mps:
            job.mps.start()
        supervisor.send(READY)
        if supervisor.receive() == GO:
            job_channel.send(GO)
            wait_status = _follow_job(job_pid, supervisors_group, supervisor)
    except WatchdogError as error:
        say(error)

    # After SIGKILL to the whole group, the job's death can reach us before the supervisor's.
    killed = wait_status is None or wait_status == signal.SIGKILL
    job.clean_up(at_once=killed)
    if wait_status is None:
        wait_status = _FAILED_WAIT_STATUS
    supervisor.send(wait_status, deadline_s=None)


def _execute_on_go(job: GuardedCommand, signal_mask: Iterable[int], keeper: Channel) -> None:
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    if keeper.receive() == GO:
        job.execute(signal_mask)


def _follow_job(job_pid: int, supervisors_group: int, supervisor: Channel) -> int | None:
    """Pass signals down and stops up. Return the job's last wait status, or None if the supervisor ends first."""
    supervisor.enable_sigio()
    while True:
        for message in supervisor.pending():
            _pass_on_signal(message, job_pid, supervisors_group)
        if supervisor.hung_up:
            return None
        for pid, wait_status in forks.collect_children():
            if pid != job_pid:
                continue
            if forks.has_ended(wait_status):
                return wait_status
            supervisor.send(wait_status)
        signal.sigwait(forks.ALL_SIGNALS)  # they are blocked, so one that has already come is not lost


def _pass_on_signal(message: int, job_pid: int, supervisors_group: int) -> None:
    """Signal the job, unless it has already had the signal as a member of the supervisor's group."""
    went_to_group = message < 0
    # The job is a child that we have not collected, so its PID is still its own.
    with contextlib.suppress(PermissionError):
        if not went_to_group or os.getpgid(job_pid) != supervisors_group:
            os.kill(job_pid, abs(message))
