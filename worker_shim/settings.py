"""The shim's environment variables. Empty means unset. A bad value is named on stderr and then counts as unset."""

from __future__ import annotations

import math
import os
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from .log import say

T = TypeVar("T")
D = TypeVar("D")

_DEFAULT_TRACE_ENTRIES = 100_000
_DEFAULT_STATS_INTERVAL_S = 15.0

# Uncatchable, raised by faults, or part of how a process is stopped and runs its children.
_RESERVED_SIGNALS = {
    signal.SIGKILL,
    signal.SIGSTOP,
    signal.SIGSEGV,
    signal.SIGFPE,
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGILL,
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGCONT,
    signal.SIGCHLD,
    signal.SIGPIPE,
}


@dataclass(frozen=True)
class Settings:
    runtime_dir: str
    signum: int | None
    fraction: float | None
    trace_dir: str | None
    trace_entries: int
    stats_dir: str | None
    stats_interval_s: float

    @classmethod
    def from_environment(cls) -> Settings:
        return cls(
            runtime_dir=runtime_dir(),
            signum=_read("GPU_WATCHDOGD_SIGNAL", _signal, signal.SIGUSR1.value, "a spare signal such as USR2, or none"),
            fraction=_read("TORCH_MEM_FRACTION", _fraction, None, "a number above 0 and at most 1"),
            trace_dir=_read("TORCH_MEM_TRACE_DIR", _folder, None, "a writable folder"),
            trace_entries=_read("TORCH_MEM_TRACE_ENTRIES", _count, _DEFAULT_TRACE_ENTRIES, "a whole number above 0"),
            stats_dir=_read("TORCH_MEM_STATS_DIR", _folder, None, "a writable folder"),
            stats_interval_s=_read(
                "TORCH_MEM_STATS_INTERVAL", _seconds, _DEFAULT_STATS_INTERVAL_S, "a number of seconds above 0"
            ),
        )


def runtime_dir() -> str:
    """Return the daemon's runtime folder."""
    return _read("GPU_WATCHDOGD_RUNTIME_DIR", os.path.abspath, "/run/gpu-watchdogd", "a folder")


def device_index(device: object) -> int | None:
    """Extract the index from 1, "cuda:1" or torch.device("cuda", 1). None stands for whichever device is in use."""
    if device is None or str(device) == "cuda":
        return None
    match = re.fullmatch(r"(?:cuda:)?([0-9]+)", str(device))
    if match is None:
        say(f"ignoring device={device!r}: expected an index or a CUDA device such as 'cuda:0'")
        return None
    return int(match[1])


def _read(name: str, parse: Callable[[str], T], default: D, expected: str) -> T | D:
    """Parse a variable, or fall back to `default` if it is unset or bad."""
    text = os.environ.get(name, "")
    if not text.strip():
        return default
    try:
        return parse(text)
    except ValueError:
        say(f"ignoring {name}={text!r}: expected {expected}")
    except OSError as error:
        say(f"ignoring {name}={text!r}: expected {expected} ({error.strerror})")
    return default


def _signal(text: str) -> int | None:
    """Parse a signal such as USR2, SIGRTMIN+3 or 12. "none" gives None."""
    name = text.strip().upper().removeprefix("SIG")
    if name == "NONE":
        return None
    real_time = re.fullmatch(r"(RTMIN|RTMAX)([+-][0-9]+)", name)
    if real_time:
        signum = signal.Signals[f"SIG{real_time[1]}"].value + int(real_time[2])
    elif f"SIG{name}" in signal.Signals.__members__:
        signum = signal.Signals[f"SIG{name}"].value
    else:
        signum = int(name)
    if signum not in signal.valid_signals() or signum in _RESERVED_SIGNALS:
        raise ValueError(text)
    return signum


def _fraction(text: str) -> float:
    fraction = float(text)
    if not 0 < fraction <= 1:
        raise ValueError(text)
    return fraction


def _count(text: str) -> int:
    count = int(text)
    if not 0 < count <= sys.maxsize:
        raise ValueError(text)
    return count


def _seconds(text: str) -> float:
    seconds = float(text)
    if not 0 < seconds < math.inf:
        raise ValueError(text)
    return seconds


def _folder(text: str) -> str:
    """Create a folder, check that it is writable, and return its absolute path."""
    path = os.path.abspath(text)  # The worker may change its working folder later.
    os.makedirs(path, exist_ok=True)
    if not os.access(path, os.W_OK | os.X_OK):
        raise ValueError(text)
    return path
