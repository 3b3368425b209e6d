"""A dump's four files, which go to the daemon or, if it does not ask for them, to a local folder."""

from __future__ import annotations

import json
import os
import pickle
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from . import torch_state
from .files import atomic_write
from .log import describe, say
from .summary import summarise
from .threads import format_stacks

STACKS = "stacks.txt"
COUNTERS = "counters.json"
SUMMARY = "summary.json"
SNAPSHOT = "snapshot.pickle"

_PICKLE_PROTOCOL = 4  # The unpickler in torch's memory visualiser is written for this one.


class Writer(Protocol):
    def write(self, data: bytes, /) -> object: ...


class Sink(Protocol):
    """Where a dump goes."""

    def artefact(self, name: str) -> AbstractContextManager[Writer]:
        """Open one of the dump's files for writing."""

    def missing(self, reason: str, *names: str) -> None:
        """Record why the dump lacks these files."""


def write_dump(sink: Sink, full: bool) -> None:
    """Write the stacks and, if `full`, torch's counters, summary and snapshot."""
    # Stacks go out first: every torch call below waits while another thread is inside cudaMalloc.
    _write_artefact(sink, STACKS, lambda: format_stacks().encode(errors="backslashreplace"))

    if not full:
        sink.missing("stacks only, because memory is short", COUNTERS, SUMMARY, SNAPSHOT)
        return
    reason = torch_state.why_unavailable()
    if reason is not None:
        sink.missing(reason, COUNTERS, SUMMARY, SNAPSHOT)
        return

    _write_artefact(sink, COUNTERS, lambda: json.dumps(torch_state.counters()).encode())
    try:
        snapshot = torch_state.snapshot()
    except Exception as error:
        sink.missing(describe(error), SUMMARY, SNAPSHOT)
        return
    _write_artefact(sink, SUMMARY, lambda: summarise(snapshot, torch_state.package_dir()))
    with sink.artefact(SNAPSHOT) as out:
        write_pickle(snapshot, out)


def write_pickle(snapshot: dict[str, Any], out: Writer) -> None:
    """Stream a snapshot, so that it is not in memory twice."""
    pickle.dump(snapshot, out, protocol=_PICKLE_PROTOCOL)


def _write_artefact(sink: Sink, name: str, produce: Callable[[], bytes]) -> None:
    """Write what `produce` returns, or mark the file missing if it raises."""
    try:
        data = produce()
    except Exception as error:
        sink.missing(describe(error), name)
        return
    with sink.artefact(name) as out:
        out.write(data)


def dump_locally(parent: str) -> None:
    """Write a full dump to a new folder in `parent`, and name that folder on stderr."""
    os.makedirs(parent, mode=0o700, exist_ok=True)
    timestamp = time.strftime("%Y%m%dT%H%M%S")
    path = tempfile.mkdtemp(prefix=f"dump-pid{os.getpid()}-{timestamp}-", dir=parent)
    say(f"dumping to {path}")  # Said first, as torch may never answer.
    sink = _FolderSink(path)
    write_dump(sink, full=True)
    say("; ".join(["dump complete", *sink.gaps]))


class _FolderSink:
    def __init__(self, path: str) -> None:
        self._path = path
        self.gaps: list[str] = []

    def artefact(self, name: str) -> AbstractContextManager[Writer]:
        return atomic_write(os.path.join(self._path, name))

    def missing(self, reason: str, *names: str) -> None:
        self.gaps.append(f"no {', '.join(names)}: {reason}")
