"""Collect one incident's stacks and snapshot. It all blocks, so it runs on a worker thread."""

import contextlib
import enum
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, NamedTuple

from watchdogd.base import proc
from watchdogd.base.children import ChildFailed
from watchdogd.base.text import decode, printable
from watchdogd.base.units import KIB, MIB
from watchdogd.daemon.incidents.collect import sources, stacks
from watchdogd.daemon.incidents.collect.shim_dump import (
    COUNTERS,
    NAMES,
    SNAPSHOT,
    STACKS,
    SUMMARY,
    request_dump,
    rescue_stacks,
)
from watchdogd.daemon.incidents.store import Store
from watchdogd.daemon.sockets.shims import Link
from watchdogd.evidence.artefacts import parse_sites, with_cells
from watchdogd.evidence.incidents import Artefact, Incident, Line
from watchdogd.kernel.layout import Hold

KERNEL_STACK = "kernel-stack.txt"
_CAPS = {STACKS: MIB, COUNTERS: 256 * KIB, SUMMARY: 256 * KIB}  # these are kept in the daemon's locked memory
# Shares of a dump's time. The rest is kept for reading from outside, should the shim fall silent.
_FIRST_ANSWER_SHARE = 0.25
_WHOLE_DUMP_SHARE = 0.85
_RESCUE_WITHIN_S = 1.0  # faulthandler needs no GIL, so it answers at once or never
_SOURCE_LEAST_S = 1.0  # taken from the disk's time, after a dump that used all of its own
_SOURCE_MOST_S = 3.0


class Depth(enum.Enum):
    """How much the process's shim is asked for."""

    OUTSIDE = "the process was not asked"  # it is stopped, or must not be touched
    STACKS = "stacks"
    FULL = "full"


@dataclass(frozen=True)
class Target:
    """A process whose stacks are wanted."""

    stat: proc.Stat
    link: Link | None = None
    held: Hold | None = None
    thread_pointer: int = 0


class OtherLine(NamedTuple):
    """The line that another process of the job was at."""

    pid: int
    line: Line


class Collection:
    """The artefacts of one incident, and the reason for each that is missing."""

    def __init__(
        self,
        store: Store,
        incident: Incident,
        snapshot_cap: int,
        signal: Callable[[Link, int], bool],
        may_read_source: Callable[[], bool] = lambda: True,
        *,
        asked: Callable[[], object] = lambda: None,
    ) -> None:
        self._store = store
        self._incident = incident
        self._signal = signal
        self._may_read_source = may_read_source
        self._caps = _CAPS | {SNAPSHOT: snapshot_cap}
        self._snapshot: BinaryIO | None = None
        self._file_access: sources.FileAccess | None = None
        self.asked = asked  # called once the shim has the request
        self.texts: dict[str, bytes] = {}
        self.problems: dict[str, str] = {}
        self.only_native: dict[str, str] = {}  # stacks that lack their Python frames, and why
        self.has_earlier_stacks = False  # they were taken earlier, and are not to be replaced
        self.other_line: OtherLine | None = None  # only if the first target gave no line

    def keep_stacks(self, earlier: "Collection") -> None:
        """Take over the stacks of the moment that the incident is about. By now the process is somewhere else."""
        self.texts |= earlier.texts
        self.only_native |= earlier.only_native
        for name, why in list(earlier.problems.items()):  # a copy, since its thread may still be running
            if name not in self.texts:
                self.problems[name] = why
        self._file_access = earlier._file_access
        self.other_line = earlier.other_line
        self.has_earlier_stacks = True

    def gather(self, targets: Sequence[Target], depth: Depth, deadline: float) -> Line | None:
        """Dump the first target, and take the others' stacks. Return the first's line, unless that was known."""
        has_culprit = self._incident.pid is not None  # a shortage has only suspects
        others = targets
        if has_culprit and targets:
            self._dump(targets[0], depth, deadline)
            others = targets[1:]
        for target in others:
            if time.monotonic() >= deadline:
                break
            name = f"stacks-{target.stat.pid}.txt"
            self.read_from_outside(name, target, deadline)
            if has_culprit and not self.other_line and not self.line():
                self._take_other_line(name, target.stat.pid)
        return None if self.has_earlier_stacks else self.line()

    def line(self) -> Line | None:
        """Find the line to name: the one that holds most by torch's history, or else the one in the stacks."""
        if not self.has_earlier_stacks and (sites := self._sites()):
            return sites[0]
        return self._line_in(STACKS)

    def with_source(self, line: Line, deadline: float) -> Line:
        """Add the line's text and notebook cell. This needs only the job's files, so the job is not held for it."""
        was_read = bool(line.blanked_source)  # as a refusal's line is, for its notice
        if was_read and not self._sites():
            return line
        if not self._may_read_source():  # asked only now, since the job may have grown while its stack was read
            return line
        left_s = max(deadline - time.monotonic(), 0)
        allowed_s = min(left_s + _SOURCE_LEAST_S, _SOURCE_MOST_S)
        line, *sites = sources.read_from(self._file_access, [line, *self._sites()], allowed_s)
        with contextlib.suppress(KeyError, ValueError, RecursionError):
            self.texts[SUMMARY] = with_cells(self.texts[SUMMARY], sites)
        return line

    def save(self) -> list[Artefact]:
        """Write what was collected to the store, and list every artefact as present, truncated or missing."""
        sizes = {}
        snapshot_bytes = self._finish_snapshot()
        if snapshot_bytes is not None:
            sizes[SNAPSHOT] = snapshot_bytes
        for name, data in self.texts.items():
            if name.endswith(".txt"):
                data = printable(decode(data), keep="\n\t").encode()
            self._store.write(self._incident, name, data)
            sizes[name] = len(data)

        artefacts = {name: Artefact(name, "present", size) for name, size in sizes.items()}
        for name, why in (self.only_native | self.problems).items():
            artefacts[name] = Artefact(name, "truncated" if name in sizes else "missing", sizes.get(name, 0), why)
        order = [*NAMES, *sorted(artefacts.keys() - set(NAMES))]
        return [artefacts[name] for name in order if name in artefacts]

    def read_from_outside(self, name: str, target: Target, deadline: float, may_signal: bool = False) -> None:
        """Take a process's stacks without its help: with py-spy, or else its faulthandler, or else as native frames."""
        pid = target.stat.pid
        failures = []
        text = ""
        try:
            text = stacks.python_stacks(pid, deadline - time.monotonic(), target.held, target.thread_pointer)
        except ChildFailed as error:
            failures.append(str(error))
        if not text and target.link and may_signal:
            rescue_deadline = min(deadline, time.monotonic() + _RESCUE_WITHIN_S)
            text = decode(rescue_stacks(target.link, partial(self._signal, target.link), rescue_deadline))
        if not text and stacks.runs_python(pid):
            self.only_native[name] = printable(failures[0])

        lacks_held_thread = target.held and not text.startswith((stacks.ALLOCATING, stacks.WAITING))
        if not text or lacks_held_thread:
            try:
                native = stacks.native_stacks(pid, deadline - time.monotonic(), target.held)
                # With no thread pointer, the allocating thread may well be among the Python ones.
                text = native + text if target.thread_pointer else f"{text}\n{native}".lstrip()
            except ChildFailed as error:
                failures.append(str(error))

        if not proc.is_running(*target.stat.identity):
            self.problems[name] = "the process had ended"
        elif text:
            self.texts[name] = text.encode()[: _CAPS[STACKS]]
            self.problems.pop(name, None)
        else:
            self.problems[name] = printable("; ".join(failures))

    def _dump(self, target: Target, depth: Depth, deadline: float) -> None:
        """Take all that `depth` allows from the incident's own process."""
        if not self._file_access and proc.is_running(*target.stat.identity):
            notebook = self._incident.process.get("notebook") or ""
            self._file_access = sources.file_access_of(target.stat.pid, self._incident.uid, notebook)
        may_signal = depth != Depth.OUTSIDE  # asking the shim takes a signal, which a held or frozen job must not get
        if target.link and may_signal:
            self._ask_shim(target.link, depth, deadline)
        else:
            self.problems[SNAPSHOT] = self._why_not_asked(target)
        if self.has_earlier_stacks:
            return
        if not self.texts.get(STACKS):
            self.read_from_outside(STACKS, target, deadline, may_signal=may_signal)
        if kernel := stacks.kernel_stacks(target.stat.pid):
            self.texts[KERNEL_STACK] = kernel.encode()

    def _ask_shim(self, link: Link, depth: Depth, deadline: float) -> None:
        now = time.monotonic()
        left_s = deadline - now
        deadlines = (now + left_s * _FIRST_ANSWER_SHARE, now + left_s * _WHOLE_DUMP_SHARE)
        send_signal = partial(self._signal, link)
        problems = request_dump(link, depth == Depth.FULL, deadlines, send_signal, self._take, self._caps, self.asked)
        if self.has_earlier_stacks:
            problems.pop(STACKS, None)
        self.problems.pop(SNAPSHOT, None)
        self.problems |= problems

    def _why_not_asked(self, target: Target) -> str:
        if target.link and self._incident.dry_run:
            return "this is a dry run"
        if not proc.is_running(*target.stat.identity):
            return "the process had ended"
        if target.link:
            return "the process was stopped, or left untouched"
        return "the process has no shim"

    def _take(self, name: str, data: bytes) -> None:
        """Keep a chunk from the shim. Only the snapshot touches the disk, and the shim sends it last."""
        if name == SNAPSHOT:
            if not self._snapshot:
                self._snapshot = self._store.create(self._incident, name)
            self._snapshot.write(data)
        elif name != STACKS or not self.has_earlier_stacks:
            self.texts[name] = self.texts.get(name, b"") + data

    def _finish_snapshot(self) -> int | None:
        """Sync the snapshot, and return its size. Discard an incomplete one, since half a pickle is of no use."""
        if not self._snapshot:
            return None
        try:
            with self._snapshot as file:
                file.flush()
                os.fsync(file.fileno())
                size = file.tell()
        except OSError as error:
            self.problems[SNAPSHOT] = str(error)
        if SNAPSHOT in self.problems:
            self._store.discard(self._incident, SNAPSHOT)
            return None
        return size

    def _take_other_line(self, name: str, pid: int) -> None:
        """Keep a further target's line, for when the first has already ended, as a compiler's child soon does."""
        if line := self._line_in(name):
            self.other_line = OtherLine(pid, line)
            self._file_access = sources.file_access_of(pid, self._incident.uid) or self._file_access

    def _line_in(self, name: str) -> Line | None:
        text = decode(self.texts.get(name, b""))
        return stacks.guilty_line(printable(text, keep="\n"))

    def _sites(self) -> list[Line]:
        return parse_sites(self.texts.get(SUMMARY, b""))
