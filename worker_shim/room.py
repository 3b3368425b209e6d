"""Has psutil give a GPU process its own room, since on unified memory vLLM and SGLang size themselves by psutil."""

from __future__ import annotations

import functools
import json
import os
import socket
from typing import Any

from .imports import when_imported
from .log import guarded

_DEADLINE_S = 1.0  # A stuck daemon delays each reading by this much.
_MAX_ANSWER_BYTES = 256


def correct_psutil(runtime_dir: str) -> None:
    """Wrap psutil.virtual_memory(), now or once the worker imports psutil."""

    def wrap(psutil: Any) -> None:
        with guarded("correcting psutil"):
            psutil.virtual_memory = _corrected(psutil.virtual_memory, runtime_dir)

    when_imported("psutil", wrap)


def _corrected(virtual_memory: Any, runtime_dir: str) -> Any:
    @functools.wraps(virtual_memory)
    def corrected() -> Any:
        real = virtual_memory()
        room = _ask_daemon(runtime_dir)
        if "free_bytes" not in room:
            return real
        total = room["total_bytes"]
        available = room["free_bytes"]
        used = total - available
        percent = round(100 * used / total, 1)
        return real._replace(
            total=total, available=available, free=min(real.free, available), used=used, percent=percent
        )

    return corrected


def _ask_daemon(runtime_dir: str) -> dict[str, int]:
    """Ask for this process's room. The daemon gives none unless it uses a GPU whose memory is RAM."""
    try:
        folder = os.open(runtime_dir, os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return {}
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_DEADLINE_S)
            connection.connect(f"/proc/self/fd/{folder}/control.sock")  # The real path may not fit in sun_path.
            connection.sendall(b'{"command":"room"}\n', socket.MSG_NOSIGNAL)
            answer: dict[str, int] = json.loads(connection.recv(_MAX_ANSWER_BYTES))
            return answer
    except (OSError, ValueError):
        return {}
    finally:
        os.close(folder)
