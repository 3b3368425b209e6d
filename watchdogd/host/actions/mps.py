"""Talking to MPS control daemons. Every call blocks up to its deadline, so none belongs on the decision loop.

Killing a busy MPS client can break the other clients of its server. So `detach_clients` comes before any signal.
"""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from watchdogd.base import proc
from watchdogd.base.children import spawn
from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import decode, printable
from watchdogd.host.actions.scope import Scope
from watchdogd.host.sensors.details import pid_namespace

PROGRAM = "nvidia-cuda-mps-control"
PID_FILE = f"{PROGRAM}.pid"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
LOG_VARIABLE = "CUDA_MPS_LOG_DIRECTORY"
DEFAULT_PIPE_FOLDER = "/tmp/nvidia-mps"
# The kernel keeps 15 characters of a process's name.
_DAEMON_COMM = PROGRAM[:15]

# A query touches no GPU, so a healthy daemon answers at once.
LIST_DEADLINE_S = 3.0
# Starting, quitting and terminate_client wait for work on the GPU to end.
ACTION_DEADLINE_S = 10.0
# For all the daemons and clients of one `detach_clients` together.
_DETACH_DEADLINE_S = 30.0

# Any process can pose as a control daemon, so whatever one says is capped.
_MAX_ANSWER_BYTES = 65536
_MAX_PID_FILE_BYTES = 32
_MAX_PID_DIGITS = 9
_MAX_SERVERS = 64
_MAX_QUOTED_ANSWER_CHARS = 80
_MAX_QUOTED_ERROR_CHARS = 200
_NOGROUP_GID = 65534


class MpsError(WatchdogError):
    pass


def find_program() -> str:
    """Find the control program on our own PATH. Another process's copy is that process's choice, and not trusted."""
    import shutil  # only now, since the daemon would keep it in locked memory

    program = shutil.which(PROGRAM)
    if not program:
        raise MpsError(f"{PROGRAM} is not on PATH", "Install the driver's compute utilities")
    return os.path.abspath(program)


@dataclass(frozen=True)
class Control:
    """The control daemon of one pipe folder. PIDs are in that daemon's namespace. A failed call raises MpsError."""

    program: str
    pipe_folder: str
    env: Mapping[str, str] = field(default_factory=dict)  # the control program's, besides the pipe folder
    options: Mapping[str, Any] = field(default_factory=dict)  # for Popen

    def start(self) -> None:
        """Start the daemon. It takes its log folder and its GPUs from `env`."""
        self._run("", ACTION_DEADLINE_S, "-d")

    def pid(self) -> int | None:
        """Read the daemon's PID file, which may be stale."""
        return _read_pid_file(self.pipe_folder)

    def servers(self, deadline_s: float = LIST_DEADLINE_S) -> list[int]:
        return _parse_pids(self._run("get_server_list", deadline_s))

    def clients(self, server: int, deadline_s: float = LIST_DEADLINE_S) -> list[int]:
        return _parse_pids(self._run(f"get_client_list {server}", deadline_s))

    def terminate_client(self, server: int, client: int, deadline_s: float = ACTION_DEADLINE_S) -> None:
        """End a client's work on the GPU. After that, killing the client cannot harm the server's other clients."""
        answer = self._run(f"terminate_client {server} {client}", deadline_s)
        if answer != "0":
            quoted = printable(answer[:_MAX_QUOTED_ANSWER_CHARS]) or "nothing"
            raise MpsError(f"terminate_client answered {quoted}")

    def quit(self, deadline_s: float = ACTION_DEADLINE_S) -> None:
        self._run("quit", deadline_s)

    def _run(self, request: str, deadline_s: float, *flags: str) -> str:
        """Run the control program with `request` as its input, and return what it prints."""
        label = " ".join([PROGRAM, *flags, *request.split()[:1]])
        deadline_s = max(0, deadline_s)
        child = self._spawn(flags)
        assert child.stdin and child.stdout
        with child.stdout:
            with contextlib.suppress(BrokenPipeError), child.stdin:
                if request:
                    child.stdin.write(f"{request}\n".encode())
            try:
                exit_status = child.wait(deadline_s)
            except subprocess.TimeoutExpired:
                child.kill()
                raise MpsError(f"{label} did not answer in {deadline_s:.2g} s") from None
            # Take only what is in the pipe, since a daemon started with -d may keep the pipe open.
            os.set_blocking(child.stdout.fileno(), False)
            output = child.stdout.read(_MAX_ANSWER_BYTES) or b""
        answer = decode(output).strip()
        if exit_status:
            first_line = answer.partition("\n")[0]
            cause = printable(first_line[:_MAX_QUOTED_ERROR_CHARS]) or f"exit status {exit_status}"
            raise MpsError(f"{label} failed: {cause}")
        return answer

    def _spawn(self, flags: Sequence[str]) -> "subprocess.Popen[bytes]":
        try:
            return spawn(
                [self.program, *flags],
                env={**self.env, PIPE_VARIABLE: self.pipe_folder},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                **self.options,
            )
        except OSError as error:
            raise MpsError(f"cannot run {self.program}: {error.strerror}") from None


def _read_pid_file(pipe_folder: str) -> int | None:
    """Read the PID file without following a link or waiting on a FIFO, since the folder may be another user's."""
    try:
        fd = os.open(f"{pipe_folder}/{PID_FILE}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return int(os.read(fd, _MAX_PID_FILE_BYTES))
        finally:
            os.close(fd)
    except (OSError, ValueError):
        return None


def _parse_pids(answer: str) -> list[int]:
    lines = [line.strip() for line in answer.splitlines()]
    return [int(line) for line in lines if line.isdecimal() and len(line) <= _MAX_PID_DIGITS]


@dataclass
class Detachment:
    """The outcome of `detach_clients`. PIDs are in our namespace."""

    detached: list[int] = field(default_factory=list)
    # Clients that could not be detached while others share their server, each with the cause.
    unsafe: dict[int, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def detach_clients(victims: Sequence[proc.Stat], scope: Scope, deadline_s: float = _DETACH_DEADLINE_S) -> Detachment:
    """Send terminate_client for each victim that is an MPS client. Call this before any signal.

    A worker that sets its title overwrites its environment, so each daemon is asked who its clients are.
    """
    result = Detachment()
    deadline = time.monotonic() + deadline_s
    for daemon in _control_daemons():
        try:
            possible_clients = _possible_clients(daemon, victims, scope)
            if not possible_clients:
                continue
            folder = _pipe_folder(daemon, scope)
            if not folder:
                continue
            with _connect(daemon, folder) as control:
                if control:
                    _detach(control, possible_clients, deadline, result)
        except (FileNotFoundError, ProcessLookupError):
            continue  # the daemon has gone
        except (MpsError, OSError) as error:
            result.problems.append(f"MPS daemon {daemon.pid}: {printable(str(error))}")
    return result


def _control_daemons() -> Iterator[proc.Stat]:
    """Yield the processes that bear the control daemon's name."""
    for pid in proc.pids():
        stat = proc.stat(pid)
        if stat and stat.comm == _DAEMON_COMM and not stat.ended:
            yield stat


def _detach(control: Control, victims: Mapping[int, proc.Stat], deadline: float, result: Detachment) -> None:
    """Detach the victims that are this daemon's clients, and add the outcome to `result`."""

    def time_left_s(at_most_s: float) -> float:
        return min(at_most_s, deadline - time.monotonic())

    servers = control.servers(time_left_s(LIST_DEADLINE_S))
    for server in servers[:_MAX_SERVERS]:
        clients = set(control.clients(server, time_left_s(LIST_DEADLINE_S)))
        bystanders = clients - victims.keys()
        for client in sorted(clients & victims.keys()):
            victim = victims[client]
            if not proc.is_running(victim.pid, victim.start):
                continue
            try:
                control.terminate_client(server, client, time_left_s(ACTION_DEADLINE_S))
                result.detached.append(victim.pid)
            except MpsError as error:
                result.problems.append(f"MPS client {victim.pid}: {error}")
                if bystanders:
                    result.unsafe[victim.pid] = str(error)


def _possible_clients(daemon: proc.Stat, victims: Sequence[proc.Stat], scope: Scope) -> dict[int, proc.Stat]:
    """Select the victims that could be this daemon's clients, keyed by the PIDs that it knows them by."""
    daemon_uid = proc.owner(daemon.pid)
    in_nested_namespace = len(proc.status_field(f"/proc/{daemon.pid}/status", b"NSpid")) > 1
    found = {}
    for victim in victims:
        # Root's daemon serves every user, and any other serves only its own.
        if daemon_uid not in (0, proc.owner(victim.pid)) or not scope.contains(victim.pid):
            continue
        if not in_nested_namespace:
            found[victim.pid] = victim
            continue
        namespace = pid_namespace(victim.pid)
        if namespace and namespace == pid_namespace(daemon.pid):
            found[proc.inner_id(victim.pid, victim.pid)] = victim
    return found


def _environment_of(pid: int) -> dict[str, str]:
    with open(f"/proc/{pid}/environ", "rb") as file:
        entries = os.fsdecode(file.read()).split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def _pipe_folder(daemon: proc.Stat, scope: Scope) -> str | None:
    """Find a daemon's pipe folder. Return None for a private daemon outside --only-under, which we must not ask."""
    our_folder = os.environ.get(PIPE_VARIABLE) or DEFAULT_PIPE_FOLDER
    try:
        env = _environment_of(daemon.pid)
    except PermissionError:
        # An ordinary user cannot read the operator's daemon, and would reach it as a client does.
        return our_folder
    folder = env.get(PIPE_VARIABLE) or DEFAULT_PIPE_FOLDER
    if scope.contains(daemon.pid) or folder == our_folder:
        return folder
    return None


@contextlib.contextmanager
def _connect(daemon: proc.Stat, folder: str) -> Iterator[Control | None]:
    """Make a Control for a process that bears the daemon's name. Yield None if it is no daemon, as for an MPS server.

    Any process can take that name. So its folder is opened without following a link, and the control program is ours
    and runs with no more rights than that process has.
    """
    daemon_uid = proc.owner(daemon.pid)
    if os.geteuid() not in (0, daemon_uid):
        start = "/"  # we may not enter the daemon's view of the file system
    elif folder.startswith("/"):
        start = f"/proc/{daemon.pid}/root"
    else:
        start = f"/proc/{daemon.pid}/cwd"

    fd = _open_without_links(start, folder)
    try:
        path = f"/proc/self/fd/{fd}"
        if _read_pid_file(path) != proc.inner_id(daemon.pid, daemon.pid):
            yield None
            return
        with os.scandir(path) as entries:
            if any(entry.is_symlink() for entry in entries):
                raise MpsError("its pipe folder holds a link")
        options: dict[str, Any] = {"pass_fds": [fd]}
        if os.geteuid() == 0 and daemon_uid != 0:
            options |= {"user": daemon_uid, "group": _group_of(daemon.pid), "extra_groups": []}
        yield Control(find_program(), path, {"PATH": os.environ.get("PATH", os.defpath)}, options)
    finally:
        os.close(fd)


def _open_without_links(start: str, folder: str) -> int:
    """Open a folder below `start` one component at a time, and fail at any symbolic link."""
    fd = os.open(start, os.O_PATH | os.O_DIRECTORY)
    for name in PurePosixPath(folder.lstrip("/")).parts:
        parent_fd = fd
        try:
            fd = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)
        finally:
            os.close(parent_fd)
    return fd


def _group_of(pid: int) -> int:
    gids = proc.status_field(f"/proc/{pid}/status", b"Gid")
    if not gids:
        return _NOGROUP_GID
    return int(gids[0])
