"""Gathering one incident's artefacts. It blocks, so it runs on a worker thread."""

import contextlib
import enum
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
_CAPS = {STACKS: MIB, COUNTERS: 256 * KIB, SUMMARY: 256 * KIB}
_FIRST_ANSWER_SHARE = 0.25
_SOURCE_WITHIN_S = (1.0, 3.0)  # the first comes out of the disk's time, after a dump that took all of its own


class Depth(enum.Enum):
    OUTSIDE = "the process was not asked"  # it is stopped, or must not be touched
    STACKS = "stacks"
    FULL = "full"


@dataclass(frozen=True)
class Target:
    stat: proc.Stat
    link: Link | None = None
    held: Hold | None = None
    thread_pointer: int = 0


class OtherLine(NamedTuple):
    """The line that another process of the job was at."""

    pid: int
    line: Line


class Collection:
    def __init__(
        self,
        store: Store,
        incident: Incident,
        snapshot_cap: int,
        signal: Callable[[Link, int], bool],
        may_read_source: Callable[[], bool] = lambda: True,
    ) -> None:
        self._store, self._incident, self._signal = store, incident, signal
        self._may_read_source = may_read_source
        self._caps = _CAPS | {SNAPSHOT: snapshot_cap}
        self.texts: dict[str, bytes] = {}
        self.problems: dict[str, str] = {}
        self.only_native: dict[str, str] = {}  # stacks that lack their Python frames, and why
        self.asked: Callable[[], object] = lambda: None  # called once the shim has the request
        self._snapshot: BinaryIO | None = None
        self._standpoint: sources.Standpoint | None = None
        self.has_its_stacks = False
        self.other_line: OtherLine | None = None  # only if the first target gave no line

    def keep_stacks(self, earlier: "Collection") -> None:
        """Takes over the stacks of the moment that the incident is about. By now the process is somewhere else."""
        self.texts |= earlier.texts
        self.only_native |= earlier.only_native
        self.problems |= {name: why for name, why in list(earlier.problems.items()) if name not in self.texts}
        self._standpoint, self.has_its_stacks = earlier._standpoint, True
        self.other_line = earlier.other_line

    def gather(self, targets: Sequence[Target], depth: Depth, deadline: float) -> Line | None:
        """Dumps the first target, takes the others' stacks, and returns the guilty line unless that was known."""
        own = self._incident.pid is not None  # a shortage has only suspects
        for target in targets[:own]:
            if not self._standpoint and proc.is_running(*target.stat.identity):
                notebook = self._incident.process.get("notebook") or ""
                self._standpoint = sources.standpoint_of(target.stat.pid, self._incident.uid, notebook)
            self._dump(target, depth, deadline)
        for target in targets[own:]:
            if time.monotonic() < deadline:
                name = f"stacks-{target.stat.pid}.txt"
                self.read_from_outside(name, target, deadline)
                if own and not self.other_line and not self.line():
                    self._take_other_line(name, target.stat.pid)
        return None if self.has_its_stacks else self.line()

    def _take_other_line(self, name: str, pid: int) -> None:
        """Keep a further target's line, for when the first has already ended, as a compiler's child soon does."""
        line = stacks.guilty_line(printable(decode(self.texts.get(name, b"")), keep="\n"))
        if line:
            self.other_line = OtherLine(pid, line)
            self._standpoint = sources.standpoint_of(pid, self._incident.uid) or self._standpoint

    def _dump(self, target: Target, depth: Depth, deadline: float) -> None:
        """Only the snapshot touches the disk, and it comes last."""
        link = target.link
        if link and depth != Depth.OUTSIDE:
            now = time.monotonic()
            # The rest is kept for reading from outside, should the shim fall silent.
            limits = (now + (deadline - now) * _FIRST_ANSWER_SHARE, now + (deadline - now) * 0.85)
            problems = request_dump(
                link, depth == Depth.FULL, limits, lambda n: self._signal(link, n), self._take, self._caps, self.asked
            )
            self.problems.pop(SNAPSHOT, None)
            self.problems |= {n: why for n, why in problems.items() if not (n == STACKS and self.has_its_stacks)}
        else:
            self.problems[SNAPSHOT] = (
                "the process was stopped, or left untouched" if link else "the process has no shim"
            )
            if not proc.is_running(target.stat.pid, target.stat.start):
                self.problems[SNAPSHOT] = "the process had ended"
            if link and self._incident.dry_run:
                self.problems[SNAPSHOT] = "this is a dry run"
        if self.has_its_stacks:
            return
        if not self.texts.get(STACKS):
            self.read_from_outside(STACKS, target, deadline, may_rescue=depth != Depth.OUTSIDE)
        if kernel := stacks.kernel_stacks(target.stat.pid):
            self.texts[KERNEL_STACK] = kernel.encode()

    def read_from_outside(self, name: str, target: Target, deadline: float, may_rescue: bool = False) -> None:
        pid, link, failures, text = target.stat.pid, target.link, [], ""
        try:
            text = stacks.python_stacks(pid, deadline - time.monotonic(), target.held, target.thread_pointer)
        except ChildFailed as error:
            failures.append(str(error))
        if not text and link and may_rescue:
            text = decode(rescue_stacks(link, lambda n: self._signal(link, n), min(deadline, time.monotonic() + 1)))
        if not text and stacks.runs_python(pid):
            self.only_native[name] = printable(failures[0])
        if not text or (target.held and not text.startswith((stacks.ALLOCATING, stacks.WAITING))):
            try:
                native = stacks.native_stacks(pid, deadline - time.monotonic(), target.held)
                # With no thread pointer, the allocating thread may well be among the Python ones.
                text = native + text if target.thread_pointer else f"{text}\n{native}".lstrip()
            except ChildFailed as error:
                failures.append(str(error))
        if not proc.is_running(pid, target.stat.start):
            self.problems[name] = "the process had ended"
        elif text:
            self.texts[name] = text.encode()[: _CAPS[STACKS]]
            self.problems.pop(name, None)
        else:
            self.problems[name] = printable("; ".join(failures))

    def line(self) -> Line | None:
        if not self.has_its_stacks and (sites := parse_sites(self.texts.get(SUMMARY, b""))):
            return sites[0]
        return stacks.guilty_line(printable(decode(self.texts.get(STACKS, b"")), keep="\n"))

    def with_source(self, line: Line, deadline: float) -> Line:
        """The process is not needed for this, so it is neither held nor spared meanwhile."""
        if not self._may_read_source():  # asked only now, since the job may have grown while its stack was read
            return line
        least_s, most_s = _SOURCE_WITHIN_S
        allowed_s = min(max(deadline - time.monotonic(), 0) + least_s, most_s)
        line, *sites = sources.read_from(
            self._standpoint, [line, *parse_sites(self.texts.get(SUMMARY, b""))], allowed_s
        )
        with contextlib.suppress(KeyError, ValueError, RecursionError):
            self.texts[SUMMARY] = with_cells(self.texts[SUMMARY], sites)
        return line

    def save(self) -> list[Artefact]:
        sizes = {}
        if self._snapshot:
            try:
                with self._snapshot as file:
                    file.flush()
                    os.fsync(file.fileno())
                    sizes[SNAPSHOT] = file.tell()
            except OSError as error:
                self.problems[SNAPSHOT] = str(error)
            if SNAPSHOT in self.problems:  # half a pickle is of no use
                sizes.pop(SNAPSHOT, None)
                self._store.discard(self._incident, SNAPSHOT)
        for name, data in self.texts.items():
            if name.endswith(".txt"):
                data = printable(decode(data), keep="\n\t").encode()
            self._store.write(self._incident, name, data)
            sizes[name] = len(data)
        found = {name: Artefact(name, "present", size) for name, size in sizes.items()}
        for name, why in (self.only_native | self.problems).items():
            found[name] = Artefact(name, "truncated" if name in sizes else "missing", sizes.get(name, 0), why)
        return [found[name] for name in (*NAMES, *sorted(found.keys() - set(NAMES))) if name in found]

    def _take(self, name: str, data: bytes) -> None:
        if name == SNAPSHOT:
            self._snapshot = self._snapshot or self._store.create(self._incident, name)
            self._snapshot.write(data)
        elif not (name == STACKS and self.has_its_stacks):
            self.texts[name] = self.texts.get(name, b"") + data
