"""The job list: its order, which jobs are open, and where the cursor is."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from watchdogd.commands.render import gpus_of
from watchdogd.protocol.status import JobStatus, MemberStatus, ProcessStatus, Status


@dataclass(frozen=True, kw_only=True)
class Row:
    """A line of the list: a job, or one process under its open job."""

    job: int  # the PID of the job's root
    is_member: bool
    pid: int
    name: str
    user: str = ""
    gpu_bytes: int
    host_bytes: int
    growth_bytes_per_s: int | None = None
    seconds_left: float | None = None
    processes: int = 0
    gpus: str = ""
    age_s: int | None = None
    idle_s: int | None = None
    protected: bool = False
    paused: bool = False

    @property
    def identity(self) -> tuple[int, int, bool]:
        return self.job, self.pid, self.is_member


# The sort key for each column. The arrow keys step through them in this order.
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
        self._first_visible = 0

    @property
    def selected(self) -> Row | None:
        return self.rows[self.cursor] if self.rows else None

    def update(self, status: Status) -> None:
        """Rebuild the rows. The cursor stays with its row, so a key meant for one job cannot land on another."""
        previous = self.selected
        processes = {process["pid"]: process for process in status["processes"]}
        self._members = {}
        for job in status["jobs"]:
            self._members[job["pid"]] = [_member_row(job, member, processes) for member in job["members"]]
        self.opened &= self._members.keys()

        sort_key = ORDERS[self.order]
        job_rows = [_job_row(job, status) for job in status["jobs"]]
        self.rows = []
        for row in sorted(job_rows, key=sort_key):
            self.rows.append(row)
            if row.job in self.opened:
                self.rows.extend(sorted(self._members[row.job], key=sort_key))
        if previous:
            self._follow(previous)
        self.move(0)

    def _follow(self, previous: Row) -> None:
        """Put the cursor on the row that it was on, or if that has gone, on the row of its job."""
        for index, row in enumerate(self.rows):
            if row.identity == previous.identity:
                self.cursor = index
                return
            if row.job == previous.job and not row.is_member:
                self.cursor = index

    def move(self, steps: int) -> None:
        self.cursor = max(0, min(self.cursor + steps, len(self.rows) - 1))

    def toggle(self) -> None:
        """Open or close the selected job."""
        if self.selected:
            self.opened ^= {self.selected.job}

    def shift_order(self, steps: int) -> None:
        names = list(ORDERS)
        self.order = names[(names.index(self.order) + steps) % len(names)]

    def snapshot_target(self) -> int | None:
        """Choose the PID to snapshot. For a job it is the process that holds most, as the root is often a launcher."""
        row = self.selected
        if not row:
            return None
        if row.is_member:
            return row.pid
        return min(self._members[row.job], key=ORDERS["gpu"], default=row).pid

    def visible(self, height: int) -> range:
        """Return the indexes of the rows that fit, scrolling no more than the cursor needs."""
        first = min(self._first_visible, self.cursor, len(self.rows) - height)
        first = max(first, self.cursor - height + 1, 0)
        self._first_visible = first
        return range(first, min(len(self.rows), first + height))


def _job_row(job: JobStatus, status: Status) -> Row:
    on_gpu = [process for process in status["processes"] if process["job"] == job["pid"]]
    return Row(
        job=job["pid"],
        is_member=False,
        pid=job["pid"],
        name=job["title"],
        user=job["user"],
        gpu_bytes=job["gpu_bytes"],
        host_bytes=job["host_bytes"],
        growth_bytes_per_s=job["growth_bytes_per_s"],
        seconds_left=_seconds_left(job, status),
        processes=len(job["members"]),
        gpus=gpus_of(job),
        age_s=job["age_s"],
        idle_s=job["idle_s"],
        paused=job["pid"] in status["paused_jobs"],
        protected=bool(on_gpu) and all(process["protected"] for process in on_gpu),
    )


def _seconds_left(job: JobStatus, status: Status) -> float | None:
    """Return the time until the job exhausts RAM or fills a GPU, whichever comes first."""
    forecasts = [job["seconds_to_exhaustion"]]
    for gpu in status["nvml"]["devices"]:
        if gpu["growing_job"] == job["pid"]:
            forecasts.append(gpu["seconds_to_exhaustion"])
    return min((seconds for seconds in forecasts if seconds is not None), default=None)


def _member_row(job: JobStatus, member: MemberStatus, processes: dict[int, ProcessStatus]) -> Row:
    row = Row(
        job=job["pid"],
        is_member=True,
        pid=member["pid"],
        name=member["title"],
        gpu_bytes=member["gpu_bytes"],
        host_bytes=member["host_bytes"],
    )
    process = processes.get(member["pid"])
    if not process:  # only of GPU processes does the daemon tell more
        return row
    return replace(
        row,
        name=process["title"],
        user=process["user"],
        growth_bytes_per_s=process["growth_bytes_per_s"],
        gpus=gpus_of(process),
        protected=process["protected"],
    )
