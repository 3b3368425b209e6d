"""Thread stacks in faulthandler's layout, but with the main thread first and paths unescaped."""

from __future__ import annotations

import gc
import sys
import threading
from types import FrameType

from .threads import ShimThread

_MAX_FRAMES = 200


def format_stacks() -> str:
    frames = current_frames()
    for thread in threading.enumerate():
        if isinstance(thread, ShimThread) and thread.ident is not None:
            frames.pop(thread.ident, None)
    main = threading.main_thread().ident
    return "\n".join(
        f"Thread {ident:#018x} (most recent call first):\n{format_frames(frames[ident])}"
        for ident in sorted(frames, key=lambda ident: ident != main)
    )


def format_frames(frame: FrameType | None) -> str:
    lines: list[str] = []
    while frame is not None and len(lines) < _MAX_FRAMES:
        code = frame.f_code
        line = f'  File "{code.co_filename}", line {frame.f_lineno or 0} in {code.co_name}'
        lines.append(line.replace("\n", "\\n") + "\n")
        frame = frame.f_back
    return "".join(lines) + ("" if frame is None else "  ...\n")


def current_frames() -> dict[int, FrameType]:
    # Python 3.11 can deadlock if a collection starts inside this call, which holds the thread list's lock.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()
