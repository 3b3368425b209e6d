"""The control socket: one JSON line in, and one out."""

import contextlib
import math
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.protocol.status import Status

SOCKET = "control.sock"
# A flood can fill the other socket's queue, which the kernel shares among all users.
ROOT_SOCKET = "control-root.sock"


class Request(msgspec.Struct, omit_defaults=True):
    command: str
    pid: Annotated[int, msgspec.Meta(ge=0, le=1 << 22)] = 0
    seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    size: Annotated[int, msgspec.Meta(ge=0, le=1 << 52)] = 0


@contextlib.contextmanager
def short_path(folder: Path, name: str) -> Iterator[str]:
    """A socket's address may have only 108 bytes, however deep its folder."""
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)


class NoDaemon(WatchdogError):
    pass


def ask(runtime_dir: Path, request: Request, deadline_s: float = 10.0) -> dict[str, Any]:
    with socket.socket(socket.AF_UNIX) as connection:
        # Not settimeout() yet: a non-blocking connect fails at a full queue, where this one waits its turn.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("2q", math.ceil(deadline_s), 0))
        try:
            with short_path(runtime_dir, SOCKET if os.geteuid() else ROOT_SOCKET) as address:
                connection.connect(address)
            connection.settimeout(deadline_s)
            with contextlib.suppress(BrokenPipeError):  # turned away, and the reason is waiting
                connection.sendall(msgspec.json.encode(request) + b"\n")
            answer = connection.makefile("rb").readline()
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


def ask_status(runtime_dir: Path, deadline_s: float = 10.0) -> Status:
    return cast(Status, ask(runtime_dir, Request("status"), deadline_s))


def status_if_any(runtime_dir: Path) -> Status | None:
    """For a command that can do without a daemon."""
    try:
        return ask_status(runtime_dir)
    except WatchdogError:
        return None
