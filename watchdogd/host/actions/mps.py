"""Talking to MPS control daemons. Every call blocks up to its deadline, so none belongs on the decision loop."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import psutil

from watchdogd.base import proc
from watchdogd.base.children import spawn
from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import decode, printable
from watchdogd.host.actions.scope import Scope
from watchdogd.host.sensors.details import pid_namespace

PROGRAM = "nvidia-cuda-mps-control"
PID_FILE = f"{PROGRAM}.pid"
PIPE_VARIABLE, LOG_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"
DEFAULT_PIPE_FOLDER = "/tmp/nvidia-mps"
LIST_DEADLINE_S = 3.0
# These wait for work on the GPU to end.
ACTION_DEADLINE_S = 10.0
_DETACH_DEADLINE_S = 30.0


class MpsError(WatchdogError):
    pass


def find_program() -> str:
    """From our own PATH only: where another process found its copy is that process's choice."""
    if program := shutil.which(PROGRAM):
        return os.path.abspath(program)
    raise MpsError(f"{PROGRAM} is not on PATH", "Install the driver's compute utilities")


@dataclass(frozen=True)
class Control:
    """The control daemon of one pipe folder. PIDs are in that daemon's namespace. Calls raise MpsError."""

    program: str
    pipe_folder: str
    env: Mapping[str, str] = field(default_factory=dict)  # the control program's, besides the pipe folder
    options: Mapping[str, Any] = field(default_factory=dict)  # for Popen

    def start(self) -> None:
        """Start the daemon. It takes its log folder and its GPUs from `env`."""
        self._ask("", ACTION_DEADLINE_S, "-d")

    def pid(self) -> int | None:
        """What the pid file says, which may be stale."""
        with contextlib.suppress(OSError, ValueError):
            fd = os.open(f"{self.pipe_folder}/{PID_FILE}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                return int(os.read(fd, 32))
            finally:
                os.close(fd)
        return None

    def servers(self, deadline_s: float = LIST_DEADLINE_S) -> list[int]:
        return _numbers(self._ask("get_server_list", deadline_s))

    def clients(self, server: int, deadline_s: float = LIST_DEADLINE_S) -> list[int]:
        return _numbers(self._ask(f"get_client_list {server}", deadline_s))

    def terminate_client(self, server: int, client: int, deadline_s: float = ACTION_DEADLINE_S) -> None:
        """Once this has returned, killing the client cannot harm the server's other clients."""
        answer = self._ask(f"terminate_client {server} {client}", deadline_s)
        if answer != "0":
            raise MpsError(f"terminate_client answered {printable(answer[:80]) or 'nothing'}")

    def quit(self, deadline_s: float = ACTION_DEADLINE_S) -> None:
        self._ask("quit", deadline_s)

    def _ask(self, request: str, deadline_s: float, *flags: str) -> str:
        what = " ".join([PROGRAM, *flags, *request.split()[:1]])
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
        env = {**self.env, PIPE_VARIABLE: self.pipe_folder}
        try:
            child = spawn([self.program, *flags], env=env, **streams, **self.options)
        except OSError as error:
            raise MpsError(f"cannot run {self.program}: {error.strerror}") from None
        assert child.stdin and child.stdout
        with child.stdout:
            with contextlib.suppress(BrokenPipeError), child.stdin:
                child.stdin.write(f"{request}\n".encode() if request else b"")
            # Not read to its end: the pipe caps the answer, and a daemon started with -d may keep it open.
            try:
                status = child.wait(max(0, deadline_s))
            except subprocess.TimeoutExpired:
                child.kill()
                raise MpsError(f"{what} did not answer in {max(0, deadline_s):.2g} s") from None
            os.set_blocking(child.stdout.fileno(), False)
            answer = decode(child.stdout.read(65536) or b"").strip()
        if status:
            cause = printable(answer.partition("\n")[0][:200]) or f"exit status {status}"
            raise MpsError(f"{what} failed: {cause}")
        return answer


def _numbers(answer: str) -> list[int]:
    return [int(line) for line in map(str.strip, answer.splitlines()) if line.isdecimal() and len(line) < 10]


@dataclass
class Detachment:
    detached: list[int] = field(default_factory=list)
    # Clients that could not be detached while others share their server, with the cause.
    unsafe: dict[int, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def detach_clients(victims: Sequence[proc.Stat], scope: Scope, deadline_s: float = _DETACH_DEADLINE_S) -> Detachment:
    """Send terminate_client for each victim that is an MPS client. Call this before any signal.

    A titled worker has overwritten its environment, so the daemons are asked who their clients are.
    """
    result, end = Detachment(), time.monotonic() + deadline_s
    for daemon in filter(None, map(proc.stat, proc.pids())):
        if daemon.comm != PROGRAM[:15] or daemon.ended:
            continue
        try:
            if (theirs := _as_seen_by(daemon, victims, scope)) and (folder := _pipe_folder(daemon, scope)):
                with _reach(daemon, folder) as control:
                    if control:
                        _detach(control, theirs, end, result)
        except (FileNotFoundError, psutil.NoSuchProcess):
            continue
        except (MpsError, OSError, psutil.Error) as error:
            result.problems.append(f"MPS daemon {daemon.pid}: {printable(str(error))}")
    return result


def _detach(control: Control, victims: Mapping[int, proc.Stat], end: float, result: Detachment) -> None:
    def left_s(most_s: float) -> float:
        return min(most_s, end - time.monotonic())

    for server in control.servers(left_s(LIST_DEADLINE_S))[:64]:
        clients = set(control.clients(server, left_s(LIST_DEADLINE_S)))
        for client in sorted(clients & victims.keys()):
            victim = victims[client]
            try:
                if proc.is_running(victim.pid, victim.start):
                    control.terminate_client(server, client, left_s(ACTION_DEADLINE_S))
                    result.detached.append(victim.pid)
            except MpsError as error:
                result.problems.append(f"MPS client {victim.pid}: {error}")
                if clients - victims.keys():
                    result.unsafe[victim.pid] = str(error)


def _as_seen_by(daemon: proc.Stat, victims: Sequence[proc.Stat], scope: Scope) -> dict[int, proc.Stat]:
    """The victims that could be its clients, by the PIDs that it knows them by."""
    owner, nested = proc.owner(daemon.pid), len(proc.status_field(f"/proc/{daemon.pid}/status", b"NSpid")) > 1
    found = {}
    for victim in victims:
        if owner in (0, proc.owner(victim.pid)) and scope.contains(victim.pid):
            if not nested:
                found[victim.pid] = victim
            elif (namespace := pid_namespace(victim.pid)) and namespace == pid_namespace(daemon.pid):
                found[proc.inner_id(victim.pid, victim.pid)] = victim
    return found


def _pipe_folder(daemon: proc.Stat, scope: Scope) -> str | None:
    """None for a private daemon outside --only-under, which is somebody else's business."""
    ours = os.environ.get(PIPE_VARIABLE) or DEFAULT_PIPE_FOLDER
    try:
        folder = psutil.Process(daemon.pid).environ().get(PIPE_VARIABLE) or DEFAULT_PIPE_FOLDER
    except psutil.AccessDenied:
        return ours  # the operator's, seen by an ordinary user
    return folder if scope.contains(daemon.pid) or folder == ours else None


@contextlib.contextmanager
def _reach(daemon: proc.Stat, folder: str) -> Iterator[Control | None]:
    """Any process can take the daemon's name, so its folder is opened without following a link, and the
    control program is ours and runs with no more rights than that process has. None for an MPS server.
    """
    owner = proc.owner(daemon.pid)
    start = f"/proc/{daemon.pid}/{'root' if folder.startswith('/') else 'cwd'}"
    fd = os.open(start if os.geteuid() in (0, owner) else "/", os.O_PATH | os.O_DIRECTORY)
    try:
        for part in PurePosixPath(folder.lstrip("/")).parts:
            outer, fd = fd, os.open(part, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            os.close(outer)
        path = f"/proc/self/fd/{fd}"
        if Control("", path).pid() != proc.inner_id(daemon.pid, daemon.pid):
            yield None
            return
        with os.scandir(path) as entries:
            if any(entry.is_symlink() for entry in entries):
                raise MpsError("its pipe folder holds a link")
        options: dict[str, Any] = {"pass_fds": [fd]}
        if os.geteuid() == 0 and owner:
            group = int(b"".join(proc.status_field(f"/proc/{daemon.pid}/status", b"Gid")[:1]) or 65534)
            options |= {"user": owner, "group": group, "extra_groups": []}
        yield Control(find_program(), path, {"PATH": os.environ.get("PATH", os.defpath)}, options)
    finally:
        os.close(fd)
