"""The process that the user started. To its shell it stands for the job: in signals, stops and exit status."""

import contextlib
import math
import os
import resource
import select
import signal
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from watchdogd.base import libc
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.exec import forks, keeper, tree
from watchdogd.commands.exec.forks import Channel
from watchdogd.commands.exec.job import GuardedCommand
from watchdogd.commands.exec.messages import FAILED, NOT_FOUND, NOT_RUNNABLE, SIGNAL_STATUS_BASE, STDERR, say
from watchdogd.host.roles import KEEPER
from watchdogd.protocol.control import Request, ask

# It runs in a thread while the job runs, and is given the PID of the keeper, which the job's tree is under.
BackgroundTask = Callable[[int], object]

_TERMINAL_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_TERMINAL_SIGNALS = _TERMINAL_STOPS | {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
_SI_KERNEL = 0x80
# Some programs answer Ctrl-Z by tidying the terminal and then raising SIGSTOP.
_STOP_FOLLOWS_WITHIN_S = 2.0
# systemd and `timeout` signal the main process first, and the rest just after.
_SAME_SIGNAL_WITHIN_S = 0.05
# The witness may have been stopped. The signal is then passed on without its answer.
_WITNESS_DEADLINE_S = 2.0
# Neither a stuck daemon nor a full stderr may hold up the exit for longer. Signals are blocked by then.
_DAEMON_DEADLINE_S = 3.0
_STDERR_DEADLINE_S = 1.0


def supervise(job: GuardedCommand, tasks: Sequence[BackgroundTask], runtime_dir: Path) -> int:
    """Run the job to its end. Die by the signal that ended the job, or return its exit status."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # While SIGCHLD is ignored, there are no wait statuses.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, forks.ALL_SIGNALS)
    # A shell can leave us children that are no part of the job, as in `helper & exec ...` or `> >(tee log)`.
    inherited_children = tree.descendants(os.getpid())
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    keeper_pid, to_keeper = forks.fork(KEEPER, partial(keeper.keep, job, inherited_mask))
    forks.drop_streams()

    # In place of READY comes the last wait status if the job could not be started, or None if the keeper died.
    first_message = to_keeper.receive()
    if first_message == keeper.READY:
        # The job's process exists by now, so it shares every signal that the witness gets.
        witness = _Witness(to_keeper)
        for task in tasks:
            threading.Thread(target=task, args=(keeper_pid,), daemon=True).start()
        wait_status = _Relay(to_keeper, witness).run()
        witness.close()
    else:
        wait_status = first_message
    with contextlib.suppress(ChildProcessError):
        os.waitpid(keeper_pid, 0)

    if wait_status is None:
        say("the job's keeper was killed, so the job is ended.")
        job.clean_up(at_once=True, spared=inherited_children)
        return FAILED
    _explain_ending(runtime_dir, wait_status)
    return _end_like_job(wait_status)


class _Witness:
    """Tells a signal sent to the supervisor alone from one that the job has had too.

    A receiver cannot tell kill from killpg. So an idle process in the same group collects what the group is sent.
    """

    def __init__(self, to_keeper: Channel) -> None:
        self._pid, self._channel = forks.fork("gpu-job-witness", _run_witness, [to_keeper])

    def also_received(self, number: int) -> bool:
        # Anything waiting is an answer that came too late.
        self._channel.discard_pending()
        self._channel.send(number)
        return self._channel.receive(_WITNESS_DEADLINE_S) == number

    def close(self) -> None:
        self._channel.close()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, os.WUNTRACED)


def _run_witness(supervisor: Channel) -> None:
    """Answer each signal number with the same number if this process got that signal too, or else with 0."""
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    forks.drop_streams()
    os.close(STDERR)
    while number := supervisor.receive():
        if signal.sigtimedwait([number], _SAME_SIGNAL_WITHIN_S):
            supervisor.send(number)
        else:
            supervisor.send(0)


class _Relay:
    """Passes the supervisor's signals on to the job, and shows the job's stops to the shell."""

    def __init__(self, to_keeper: Channel, witness: _Witness) -> None:
        self._keeper = to_keeper
        self._witness = witness
        # These may date from before the job's process existed.
        self._early_signals = signal.sigpending()
        self._job_stop_signal: int | None = None
        self._stop_requested_at = -math.inf

    def run(self) -> int | None:
        """Let the job start. Return its last wait status, or None if the keeper dies."""
        self._keeper.enable_sigio()
        self._keeper.send(keeper.GO)
        while True:
            for wait_status in self._keeper.pending():
                if forks.has_ended(wait_status):
                    return wait_status
                if os.WIFSTOPPED(wait_status):
                    self._job_stop_signal = os.WSTOPSIG(wait_status)
                else:
                    self._job_stop_signal = None
            if self._keeper.hung_up:
                return None
            self._stop_with_job()
            self._handle_signal(signal.sigwaitinfo(forks.ALL_SIGNALS))

    def _handle_signal(self, info: signal.struct_siginfo) -> None:
        number = info.si_signo
        if number == signal.SIGCHLD:
            # As a container's PID 1, we inherit every orphan.
            forks.collect_children()
            return
        # SIGIO only announces a message from the keeper. One from ourselves is SIGPIPE, from writing to stderr.
        if number == signal.SIGIO or info.si_pid == os.getpid():
            return

        # The witness merges a burst of Ctrl-Cs into one, but a terminal never signals one process alone.
        from_terminal = number in _TERMINAL_SIGNALS and info.si_code == _SI_KERNEL
        job_existed = number not in self._early_signals
        self._early_signals.discard(number)
        # Ask the witness first in any case, so that it uses up its copy of the signal.
        went_to_group = self._witness.also_received(number) or (from_terminal and job_existed)
        if went_to_group:
            self._keeper.send(-number)
        else:
            self._keeper.send(number)
        if number in _TERMINAL_STOPS:
            self._stop_requested_at = time.monotonic()

    def _stop_with_job(self) -> None:
        """Stop this process until it is continued, if the terminal has stopped the job.

        Any other stop is hidden, because a shell takes the terminal back from a child that stops.
        """
        if self._job_stop_signal is None:
            return
        if self._job_stop_signal in _TERMINAL_STOPS:
            _deliver_to_self(self._job_stop_signal)
        elif time.monotonic() - self._stop_requested_at < _STOP_FOLLOWS_WITHIN_S:
            _deliver_to_self(signal.SIGTSTP)
        else:
            return
        self._job_stop_signal = None
        self._stop_requested_at = -math.inf


def _deliver_to_self(number: int) -> None:
    """Let a blocked signal take effect on this process once."""
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _explain_ending(runtime_dir: Path, wait_status: int) -> None:
    """Say how the job ended and what the daemon knows of the cause, unless all went well."""
    exit_code = os.waitstatus_to_exitcode(wait_status)
    cause = _ask_for_cause(runtime_dir, failed=exit_code != 0)
    # Whoever could not start a command has already said so.
    if not cause and exit_code in (0, NOT_RUNNABLE, NOT_FOUND):
        return
    if exit_code < 0:
        message = f"the job was ended by {_signal_name(-exit_code)}. {cause}"
    else:
        message = f"the job exited with status {exit_code}. {cause}"
    _, writable, _ = select.select([], [STDERR], [], _STDERR_DEADLINE_S)
    if writable:
        say(message.strip())


def _ask_for_cause(runtime_dir: Path, failed: bool) -> str:
    """Return the daemon's sentence on a refusal or a stop that hit the job, or "" if there is none."""
    try:
        answer = ask(runtime_dir, Request("ending"), _DAEMON_DEADLINE_S)
    except (WatchdogError, OSError):
        return ""
    # A job that succeeds has got over its refusal. But a server that was stopped answers SIGTERM with status 0.
    if failed or answer.get("ended"):
        return str(answer.get("cause", ""))
    return ""


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _end_like_job(wait_status: int) -> int:
    """Die by the signal that ended the job, if one did. Otherwise return the status to exit with."""
    if os.WIFEXITED(wait_status):
        return os.WEXITSTATUS(wait_status)
    number = os.WTERMSIG(wait_status)
    # Our core dump would overwrite the job's.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    _deliver_to_self(number)
    # Only a container's PID 1 gets here, since it cannot be killed from inside.
    return SIGNAL_STATUS_BASE + number
