"""The job list: its order, which jobs are open, and where the cursor is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from watchdogd.commands.render import gpus_of, title_of
from watchdogd.protocol.status import JobStatus, ProcessStatus, Status


@dataclass(frozen=True)
class Row:
    job: int
    member: bool  # one process, under its job
    pid: int
    name: str
    user: str
    gpu_bytes: int
    host_bytes: int
    growth_bytes_per_s: int | None
    seconds_left: float | None = None
    processes: int = 0
    gpus: str = ""
    age_s: int | None = None
    idle_s: int | None = None
    protected: bool = False

    @property
    def identity(self) -> tuple[int, int, bool]:
        return self.job, self.pid, self.member


ORDERS: dict[str, Callable[[Row], Any]] = {
    "ram": lambda row: (-row.host_bytes, -row.gpu_bytes),
    "growth": lambda row: (-(row.growth_bytes_per_s or 0), -row.host_bytes),
    "left": lambda row: (math.inf if row.seconds_left is None else row.seconds_left, -row.host_bytes),
    "pid": lambda row: row.pid,
    "name": lambda row: row.name.casefold(),
    "user": lambda row: row.user,
    "gpu": lambda row: (-row.gpu_bytes, -row.host_bytes),
}


class JobList:
    def __init__(self, order: str) -> None:
        self.order = order
        self.rows: list[Row] = []
        self.opened: set[int] = set()
        self.cursor = 0
        self._members: dict[int, list[Row]] = {}
        self._first = 0

    @property
    def selected(self) -> Row | None:
        return self.rows[self.cursor] if self.rows else None

    def update(self, status: Status) -> None:
        """The cursor stays with its row, so a key meant for one job cannot land on another."""
        before, key = self.selected, ORDERS[self.order]
        processes = {process["pid"]: process for process in status["processes"]}
        self._members = {job["pid"]: _member_rows(job, processes) for job in status["jobs"]}
        self.opened &= self._members.keys()
        self.rows = []
        for row in sorted((_job_row(job, status) for job in status["jobs"]), key=key):
            self.rows += [row, *sorted(self._members[row.job], key=key)] if row.job in self.opened else [row]
        places = {row.identity: index for index, row in enumerate(self.rows)}
        if before:
            self.cursor = places.get(before.identity, places.get((before.job, before.job, False), self.cursor))
        self.move(0)

    def move(self, steps: int) -> None:
        self.cursor = max(0, min(self.cursor + steps, len(self.rows) - 1))

    def toggle(self) -> None:
        if self.selected:
            self.opened ^= {self.selected.job}

    def shift_order(self, steps: int) -> None:
        names = list(ORDERS)
        self.order = names[(names.index(self.order) + steps) % len(names)]

    def snapshot_target(self) -> int | None:
        """A job's root is often a launcher, so for a job it is the process that holds most."""
        if not (row := self.selected):
            return None
        return row.pid if row.member else min(self._members[row.job], key=ORDERS["gpu"], default=row).pid

    def visible(self, height: int) -> range:
        """The rows that fit, scrolled no more than the cursor needs."""
        first = max(min(self._first, self.cursor, len(self.rows) - height), self.cursor - height + 1, 0)
        self._first = first
        return range(first, min(len(self.rows), first + height))


def _job_row(job: JobStatus, status: Status) -> Row:
    sizes = job["gpu_bytes"], job["host_bytes"], job["growth_bytes_per_s"]
    filling = (gpu for gpu in status["nvml"]["devices"] if gpu.get("growing_job") == job["pid"])
    ends = (job["seconds_to_exhaustion"], *(gpu["seconds_to_exhaustion"] for gpu in filling))
    left_s = min((seconds for seconds in ends if seconds is not None), default=None)
    who, times = (job["pid"], title_of(job), job["user"]), (job.get("age_s"), job.get("idle_s"))
    on_gpu = [process for process in status["processes"] if process["job"] == job["pid"]]
    protected = bool(on_gpu) and all(process["protected"] for process in on_gpu)
    return Row(job["pid"], False, *who, *sizes, left_s, len(job["members"]), gpus_of(job), *times, protected)


def _member_rows(job: JobStatus, processes: dict[int, ProcessStatus]) -> list[Row]:
    rows = []
    for member in job["members"]:
        known = processes.get(member["pid"])  # only GPU processes have more than sizes
        sizes = member["gpu_bytes"], member["host_bytes"], known["growth_bytes_per_s"] if known else None
        user, gpus = (known["user"], gpus_of(known)) if known else ("", "")
        title = title_of(known or member)
        protected = bool(known and known["protected"])
        rows.append(Row(job["pid"], True, member["pid"], title, user, *sizes, gpus=gpus, protected=protected))
    return rows
