"""The client of the control socket. A request is one line of JSON, and so is its answer."""

import contextlib
import math
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec

from watchdogd import NAME, __version__
from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import LARGEST_SIZE
from watchdogd.protocol.status import Status

SOCKET = "control.sock"
# Root has a socket of its own, because any user can flood the queue of the public one.
ROOT_SOCKET = "control-root.sock"
_DEADLINE_S = 10.0
LONGEST_PROGRAM_CHARS = 64
_LARGEST_PID = 1 << 22  # the kernel's PID_MAX_LIMIT


class Request(msgspec.Struct, omit_defaults=True):
    """A command for the daemon. Any user may send one, so each figure is bounded."""

    command: str
    pid: Annotated[int, msgspec.Meta(ge=0, le=_LARGEST_PID)] = 0
    seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    size: Annotated[int, msgspec.Meta(ge=0, le=LARGEST_SIZE)] = 0
    program: Annotated[str, msgspec.Meta(max_length=LONGEST_PROGRAM_CHARS)] = ""  # that the client is about to start
    # The rest is for `exec --need`.
    gpus: list[str] = []  # UUIDs
    short: Annotated[int, msgspec.Meta(ge=0, le=LARGEST_SIZE)] = 0  # what it lacks of `size`
    is_limited: bool = False  # whether it lacks that because of a limit


@contextlib.contextmanager
def short_path(folder: Path, name: str) -> Iterator[str]:
    """Give an address for a socket that fits the kernel's 108 bytes, however deep its folder."""
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)


class NoDaemon(WatchdogError):
    """No daemon listens in the runtime folder."""


class OtherRelease(WatchdogError):
    """The daemon's status does not fit the schema, as when an older one is still running after an upgrade."""


def ask(runtime_dir: Path, request: Request, deadline_s: float = _DEADLINE_S) -> dict[str, Any]:
    """Send a request to the daemon and return its answer. Raise WatchdogError if it refuses or does not answer."""
    try:
        answer = _exchange(runtime_dir, msgspec.json.encode(request) + b"\n", deadline_s)
    except (FileNotFoundError, ConnectionRefusedError, NotADirectoryError):
        remedy = f"Run `sudo {NAME} install` or `sudo systemctl start {NAME}`, or give its --runtime-dir."
        raise NoDaemon(f"no daemon is running in {runtime_dir}", remedy) from None
    except PermissionError:
        raise WatchdogError(f"this user may not enter {runtime_dir}", "Run as root.") from None
    except OSError:
        answer = b""
    if not answer.endswith(b"\n"):
        raise WatchdogError(f"the daemon in {runtime_dir} did not answer", f"See `journalctl -u {NAME}`.")
    result: dict[str, Any] = msgspec.json.decode(answer)
    if "error" in result:
        raise WatchdogError(result["error"])
    return result


def _exchange(runtime_dir: Path, line: bytes, deadline_s: float) -> bytes:
    name = ROOT_SOCKET if os.geteuid() == 0 else SOCKET
    with socket.socket(socket.AF_UNIX) as connection:
        # settimeout() would make connect() fail at once on a full queue. With SO_SNDTIMEO it waits its turn.
        timeval = struct.pack("2q", math.ceil(deadline_s), 0)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
        with short_path(runtime_dir, name) as address:
            connection.connect(address)
        connection.settimeout(deadline_s)
        with contextlib.suppress(BrokenPipeError):  # the daemon turned us away, and its reason can still be read
            connection.sendall(line)
        return connection.makefile("rb").readline()


def ask_status(runtime_dir: Path, deadline_s: float = _DEADLINE_S, program: str = "") -> Status:
    """Ask for the status. Raise OtherRelease if it lacks something that this release's commands rely on."""
    answer = ask(runtime_dir, Request("status", program=program), deadline_s)
    try:
        msgspec.convert(answer, Status)
    except msgspec.ValidationError:
        release = answer.get("version", "unknown")
        problem = f"the running daemon is release {release}, whose status this command ({__version__}) cannot read"
        raise OtherRelease(problem, f"Run `sudo systemctl restart {NAME}`.") from None
    return cast(Status, answer)  # not the converted copy, which would drop the fields of a later release


def status_if_any(runtime_dir: Path, program: str = "") -> Status | None:
    """Ask for the status, and return None if no daemon gives one."""
    try:
        return ask_status(runtime_dir, program=program)
    except WatchdogError:
        return None
