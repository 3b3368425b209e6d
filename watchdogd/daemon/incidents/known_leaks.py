"""Keeps each leak that a watch has found with its job, for that job's later incidents to lead with."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from watchdogd.base import proc
from watchdogd.base.tasks import Latch
from watchdogd.base.workers import Workers
from watchdogd.daemon.incidents.leak_rules import Progress
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import known_leaks
from watchdogd.evidence.known_leaks import KnownLeak
from watchdogd.evidence.leaks import Watch
from watchdogd.host.model import Process

_STORE_EVERY_S = 1.0  # a job that lives at its limit is blocked and free in turn
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Search:
    """A watch that is under way."""

    process: Process
    uid: int  # who may read what it finds, besides root
    wanted_at: float  # from then on, it is to end as soon as it has a line
    has_hit_wall: bool = False  # the job can grow no further, so it is to end now
    over: Latch = field(default_factory=Latch)
    watch: Watch | None = None
    failure: str = ""


def _are_of_one_job(one: Process, other: Process) -> bool:
    return one is other or (one.job is not None and one.job is other.job)


def _is_affected(process: Process, leaker: Process) -> bool:
    """Tell whether a leak concerns a process. One that has ended says nothing of the next trial of a sweep."""
    return _are_of_one_job(leaker, process) and (leaker.alive or process.stat.start <= leaker.stat.start)


class KnownLeaks:
    """A job has at most one, the latest. It is kept under the process that leaks."""

    def __init__(self, mode: Mode, view: HostView, writer: Workers) -> None:
        self._state_dir = mode.config.state_dir
        self._view = view
        self._writer = writer
        self._boot_id = proc.boot_id()
        self._searches: list[Search] = []
        self._leaks: dict[Process, tuple[KnownLeak, Progress]] = {}
        self._stored = known_leaks.read(self._state_dir, self._boot_id)
        self._stored_at = 0.0
        self._is_restored = False

    @contextlib.contextmanager
    def searching(self, search: Search) -> Iterator[None]:
        """Let incidents wait for a watch that runs inside this context, and then keep what it has found."""
        self._searches.append(search)
        try:
            yield
            if search.watch:
                self.remember(search.process, search.uid, search.watch)
        finally:
            self._searches.remove(search)
            search.over.set()

    def search_of(self, process: Process) -> Search | None:
        return next((search for search in self._searches if _are_of_one_job(search.process, process)), None)

    def remember(self, process: Process, uid: int, watch: Watch) -> None:
        """Keep the leak that a watch of the process found, if any, in place of its job's earlier one."""
        site = watch.leak
        if not site:
            return
        now = time.monotonic()
        job_pid = process.job.root.pid if process.job else process.pid
        before_bytes = max(0, self._size_of_job(process) - int(site.growth_bytes_per_s * watch.seconds))
        members = process.job.members if process.job else []
        leaker = next((member for member in members if member.pid == site.pid), process)
        leak = KnownLeak(leaker.pid, leaker.stat.start, job_pid, uid, now, before_bytes, 0, watch)
        self._leaks = {each: entry for each, entry in self._leaks.items() if not _are_of_one_job(each, process)}
        self._follow(now, leaker, leak)
        self._store(now)

    def leak_of(self, process: Process) -> KnownLeak | None:
        """Return the leak of the process's job."""
        return next((leak for each, (leak, _) in self._leaks.items() if _is_affected(process, each)), None)

    def record_wall(self, process: Process) -> None:
        """Note that the job can grow no further, which is no sign that its leak has ended."""
        for each, (_, progress) in self._leaks.items():
            if _are_of_one_job(each, process):
                progress.blocked_bytes = self._size_of_job(each)
        if search := self.search_of(process):
            search.has_hit_wall = True

    def update(self, now: float) -> None:
        """Forget the leaks that no longer hold, and store what has changed."""
        if not self._is_restored:
            self._restore(now)
        for process, (_, progress) in list(self._leaks.items()):
            # A job that has ended keeps its last figures, and a leak's memory goes with its process.
            size_bytes = self._size_of_job(process) if process.alive else 0
            progress.follow(now, size_bytes, self._view.thresholds.noise_bytes)
            if not progress.holds(now):
                del self._leaks[process]
        if now - self._stored_at >= _STORE_EVERY_S:
            self._store(now)

    def _restore(self, now: float) -> None:
        self._is_restored = True
        for leak in self._stored:
            process = self._view.tracker.find(leak.pid)
            if process and process.stat.start == leak.start:
                self._follow(now, process, leak)

    def _follow(self, now: float, process: Process, leak: KnownLeak) -> None:
        site = leak.watch.leak
        rate = site.growth_bytes_per_s if site else 1
        progress = Progress(
            bytes_per_s=rate,
            round_s=max(leak.watch.seconds, self._view.thresholds.noise_bytes / rate),
            found_at=leak.found_at,
            start_bytes=leak.job_bytes,
            held_at=now,
            mark_bytes=max(leak.job_bytes, self._size_of_job(process)),
            blocked_bytes=leak.blocked_bytes,
        )
        self._leaks[process] = (leak, progress)

    def _size_of_job(self, process: Process) -> int:
        return self._view.size_of(process.job) if process.job else 0

    def _store(self, now: float) -> None:
        leaks = [replace(leak, blocked_bytes=progress.blocked_bytes) for leak, progress in self._leaks.values()]
        if leaks != self._stored and self._writer.submit(partial(self._write, leaks)):
            self._stored = leaks
            self._stored_at = now

    def _write(self, leaks: list[KnownLeak]) -> None:
        try:
            known_leaks.write(self._state_dir, self._boot_id, leaks)
        except OSError as error:
            log.warning(f"Cannot store the known leaks in {self._state_dir}: {error.strerror}.")
