"""Ask one host. It runs a few lines of sh around its own `status` and `incidents`."""

import asyncio
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from watchdogd import NAME
from watchdogd.base.text import decode
from watchdogd.base.units import format_duration, format_size
from watchdogd.commands.fleet.reports import HostReport, State, from_status, with_incidents
from watchdogd.commands.fleet.ssh import MOST_BYTES, Ended, Flooded, Ssh, command_line
from watchdogd.commands.status import EXIT_NO_DAEMON

# Divides the host's output. It stands on a line of its own, which no string in JSON can hold. What a login prints
# before the first mark is skipped.
_MARK = f"@{NAME}-fleet@"
_SSH_FAILED = 255  # ssh's exit status for its own failures
_NOT_FOUND = 127  # sh's exit status for an unknown command
_LONGEST_PROBLEM = 300  # characters
_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)
# What ssh adds after a jump host's or a proxy's failure, which hides the cause.
_AFTERMATH = re.compile(r"(kex_exchange_identification: Connection closed|Connection closed by UNKNOWN|stdio forw).*")
# By what ssh says. Its exit status is the same for all.
_REMEDIES = {
    "Host key verification failed": "Log in once with ssh, to check its key.",
    "Permission denied (": "It needs a key that works with no prompt, such as one in ssh-agent.",
}


@dataclass(frozen=True)
class Question:
    """What every host is asked, and how."""

    program: str  # as sh on the host reads it
    flags: tuple[str, ...]
    since_s: int  # an age rather than a time, since the hosts' clocks may differ
    rows: int  # how many jobs and incidents to keep
    timeout_s: float
    ssh_config: Path | None

    @property
    def remote_command(self) -> str:
        """The script for the host. It answers at once and again for each line of input, so --watch logs in only once.

        For each command it prints the output, a mark, the exit status with the messages, and another mark.
        It has no newline, backslash or `!`, which fish or csh as the login shell would not pass on.
        """
        script = (
            f"mark() {{ echo; echo {_MARK}; }}; "
            f'ask() {{ {{ said=$({self.program} "$@" --json {shlex.join(self.flags)} 2>&1 >&3 3>&- </dev/null); '
            'code=$?; } 3>&1; mark; printf "%s %s" $code "$said"; mark; }; '
            f"while mark; ask status; ask incidents --since={self.since_s}s; read -r line; do :; done"
        )
        return shlex.join(["sh", "-c", script])


class _Problem(Exception):
    """Why a host gave no answer, and the state that its row shows."""

    def __init__(self, state: State, text: str) -> None:
        self.state = state
        self.text = text.rstrip()
        if len(self.text) > _LONGEST_PROBLEM:
            self.text = self.text[: _LONGEST_PROBLEM - 3] + "..."


class RemoteHost:
    """One host, and the connection to it, which stays open between questions."""

    def __init__(self, name: str, question: Question) -> None:
        self._name = name
        self._question = question
        self._ssh: Ssh | None = None
        self._logged_in = False
        self._deadline = 0.0

    @property
    def connected(self) -> bool:
        return self._ssh is not None

    async def ask(self) -> HostReport:
        """Ask for the status and the incidents. Return within the timeout, with whatever has come by then."""
        self._deadline = asyncio.get_running_loop().time() + self._question.timeout_s
        try:
            await self._begin()
            report = from_status(self._name, await self._output(), self._question.rows)
        except _Problem as problem:
            report = HostReport(self._name, problem.state, problem.text)
        except _UNREADABLE as error:
            report = HostReport(self._name, "failed", _not_understood("status", error))
        if not self._ssh:
            return report
        # Incidents are read from disk, so a host whose daemon has gone may still say why.
        try:
            return with_incidents(report, await self._output(), self._question.rows)
        except _Problem as problem:
            return replace(report, incidents_problem=problem.text)
        except _UNREADABLE as error:
            return replace(report, incidents_problem=_not_understood("incidents", error))

    async def close(self) -> None:
        if self._ssh:
            await self._ssh.close()
        self._ssh = None
        self._logged_in = False

    async def _begin(self) -> None:
        """Have the host start an answer, logging in first if there is no connection."""
        if self._ssh and self._ssh.exit_status is None:
            self._ssh.send(b"\n")
        else:
            await self.close()
            question = self._question
            command = command_line(self._name, question.remote_command, question.ssh_config, question.timeout_s)
            try:
                self._ssh = await Ssh.start(command)
            except OSError as error:
                raise _Problem("failed", f"ssh could not be started: {error.strerror}.") from None
        await self._section()
        self._logged_in = True

    async def _output(self) -> bytes:
        """Return what the host's next command printed. Raise _Problem if it failed."""
        printed = await self._section()
        outcome = decode(await self._section())
        exit_status, _, messages = outcome.partition(" ")
        if exit_status == "0":
            return printed
        program = self._question.program
        if exit_status == str(_NOT_FOUND):
            raise _Problem("not_installed", f"`{program}` was not found. Install it there, or give --remote-command.")
        if exit_status == str(EXIT_NO_DAEMON):
            raise _Problem("no_daemon", _last_line(messages))
        raise _Problem("failed", _last_line(messages) or f"`{program}` ended with status {exit_status}.")

    async def _section(self) -> bytes:
        """Read up to the next mark. If it does not come, close the connection, which is of no more use."""
        assert self._ssh
        left_s = self._deadline - asyncio.get_running_loop().time()
        try:
            return await asyncio.wait_for(self._ssh.read_until(f"\n{_MARK}\n".encode()), left_s)
        except asyncio.TimeoutError:
            within = f"within {format_duration(self._question.timeout_s)}"
            if self._logged_in:
                problem = _Problem("slow", f"Logged in, but no answer came {within}.")
            else:
                problem = _Problem("unreachable", f"No login {within}. {_last_line(self._ssh.stderr)}")
        except Flooded:
            problem = _Problem("failed", f"It printed more than {format_size(MOST_BYTES)}.")
        except Ended:
            problem = _why_ended(self._ssh)
        await self.close()
        raise problem


def _why_ended(ssh: Ssh) -> _Problem:
    """Explain why ssh exited before the answer was complete."""
    if ssh.exit_status != _SSH_FAILED:  # such as a forced command, or nologin
        said = _last_line(ssh.stderr) or _last_line(ssh.unread)
        return _Problem("failed", f"The session ended with status {ssh.exit_status} and no answer. {said}")
    said = _last_line(_AFTERMATH.sub("", ssh.stderr)).removeprefix("ssh: ")
    for symptom, remedy in _REMEDIES.items():
        if symptom in said:
            return _Problem("unreachable", f"{said} {remedy}")
    return _Problem("unreachable", said or "The connection was lost.")


def _not_understood(command: str, error: Exception) -> str:
    return f"Its `{command} --json` was not understood: {error}. Check that it runs the same release of {NAME}."


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()
