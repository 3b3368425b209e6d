"""Processes and jobs, as the sensors fill them in and the policy reads them."""

from __future__ import annotations

import enum
import itertools
import math
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from watchdogd.base.proc import COMM_CHARS, Stat, Usage
from watchdogd.base.text import printable
from watchdogd.host.programs import PYTHON
from watchdogd.host.sensors.cgroups import Placement, with_place
from watchdogd.host.sensors.connections import Connections
from watchdogd.host.sensors.details import Details
from watchdogd.host.sensors.subuids import Owner
from watchdogd.host.series import Series
from watchdogd.kernel.layout import Account

_LONGEST_NAME_CHARS = 64
_MOST_ANCESTORS = 512  # stale links could form a ring
# Of one core. Feeding a GPU or spinning on it takes far more, and a runtime's heartbeats should take less.
WORKING_SHARE = 0.01
# A peak that a job has left is remembered until the job is this many times as old as it was then. So regular
# checkpoints and batches count as its needs, and what it staged while it loaded does not for long.
_PEAK_LASTS_AGES = 3
_TORCH_THREAD_NAMES = ("pt_main_thread", "pt_elastic")  # what torch renames a Python process to


class Footprint(NamedTuple):
    """Host RAM, split by what can limit its growth."""

    gated: int = 0  # allocations that the probes count, and so the gate can refuse
    driver: int = 0  # the rest of the driver's: contexts, modules and measured managed pages
    anonymous: int = 0  # the process's own, which can swap
    guessed: int = 0  # unexplained RAM that is taken for its managed pages

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def measured(self) -> int:
        return self.total - self.guessed

    def plus(self, other: Footprint) -> Footprint:
        return Footprint(*map(operator.add, self, other))

    def minus(self, other: Footprint) -> Footprint:
        return Footprint(*map(operator.sub, self, other))


class Duplicates(NamedTuple):
    """The part of a process's own memory that is counted for other processes, which map the same pages."""

    anonymous: int = 0  # with swap
    shared: int = 0  # for a fork, this includes its parent's shared pages that it has yet to touch
    own_shared: int = 0  # what a fork was measured to have for itself. Only what it maps beyond that can be `shared`.


class Accounting(enum.Enum):
    """Which of a process's own counters the driver adds its device memory to."""

    NONE = "none"
    SHARED = "shared"  # RssShmem
    ANONYMOUS = "anonymous"  # RssAnon


class Touched(NamedTuple):
    """The pages that back a process's managed ranges."""

    measured: int = 0
    guessed: int = 0  # unexplained RAM that could be nobody else's
    confirmed: int = 0  # what smaps last gave for `measured`, less what has gone since
    other_files: int | None = None  # the rest of RssFile, at that time

    @property
    def total(self) -> int:
        return self.measured + self.guessed


@dataclass(slots=True, eq=False)
class GpuUse:
    """What the probes, the driver and smaps say of one process's GPU memory."""

    account: Account = field(default_factory=Account)
    nvml_bytes: int | None = None
    other_bytes: int = 0  # what NVML counts and the probes did not see
    touched: Touched = field(default_factory=Touched)
    managed_at: float = 0.0  # when it last made a managed range
    accounting: Accounting = Accounting.NONE
    pins_shared: bool = True  # whether its pinned memory is shared memory, and not the driver's own
    devices: tuple[str, ...] = ()  # UUIDs
    on_gpus: dict[str, Series] = field(default_factory=dict)  # its bytes on each of them, as NVML gives them
    listed: bool = False  # by NVML, at its last answer
    ancestors: tuple[Process, ...] = ()  # when it was first seen to use a GPU

    @property
    def bytes(self) -> int:
        """All of its GPU memory, with what is pinned. A managed range counts only as far as it has been touched."""
        return self.account.live_bytes - self.account.managed + self.touched.total + self.other_bytes


@dataclass(slots=True, eq=False)
class Process:
    """One process of the host. A field that is None has not been read, or does not apply."""

    stat: Stat
    parent: Process | None = None
    first_parent: Process | None = None  # kept after its death, which is what makes an orphan
    children: set[Process] | None = None
    alive: bool = True
    wait_status: int | None = None  # how it ended, where that was seen
    details: Details | None = None
    connections: Connections | None = None  # read only for what may be an orphan
    connected_ranks: Collection[Process] = ()  # of its run, with itself. Read only when an ending may be near
    placement: Placement | None = None
    usage: Usage | None = None
    subuid_owner: Owner | None = None  # whose rootless container its uid belongs to
    gpu: GpuUse | None = None
    used_gpu: bool = False  # ever, or said by arming the shim that it would
    is_ending: bool = False  # the daemon has begun to end it
    restraints: int = 0  # how many of the daemon's features are holding its calls or freezing it
    released_at: float = -math.inf  # when the last of them let go
    may_be_orphan: bool = False  # the daemon has found it to be one, or in doubt
    grower: bool = False  # it is watched for its growth alone
    root_forked: bool = False  # the probes saw the root of --only-under start it, so that did not adopt it
    footprint: Footprint | None = None  # without its duplicates
    duplicates: Duplicates = field(default_factory=Duplicates)
    last_whole: tuple[Usage, Footprint] | None = None  # from before its death began to unmap its memory
    growth: Series | None = None
    job: Job | None = None

    @property
    def pid(self) -> int:
        return self.stat.pid

    @property
    def uid(self) -> int:
        return self.usage.uid if self.usage else 0

    @property
    def name(self) -> str:
        """The kernel's name for the process. Where the kernel has cut it short, the command line has all of it."""
        comm = printable(self.stat.comm)
        if len(comm) != COMM_CHARS or not self.details:
            return comm
        argv = self.details.shown_argv or self.details.argv
        if argv and argv[0].startswith(comm):
            return argv[0][:_LONGEST_NAME_CHARS]
        return comm

    @property
    def user(self) -> str:
        """Name its present user, or give the number until that user's name has been read."""
        if not self.details:
            return str(self.uid)
        if self.usage and self.usage.uid != self.details.uid:
            return str(self.uid)
        return self.details.user

    @property
    def command(self) -> str | None:
        """The command line, with secrets masked."""
        return " ".join(self.details.shown_argv) if self.details else None

    @property
    def namesake(self) -> Process:
        """The process that gives this one its title.

        That is itself, unless it is a worker whose command line says nothing. Then it is the program that started it.
        """
        if not self.job or not self.details or any(self.details.program):
            return self
        is_worker = "::" in self.name or self._is_just_python  # Ray and vLLM name their workers with ::
        if not is_worker:
            return self
        for child, parent in itertools.pairwise((self, *self.ancestors())):
            if parent.job is not self.job or parent.uid != self.uid or child is self.job.command:
                break
            if parent.details and any(parent.details.program):
                return parent
        return self

    @property
    def _is_just_python(self) -> bool:
        return bool(PYTHON.fullmatch(self.stat.comm)) or self.stat.comm in _TORCH_THREAD_NAMES

    def title(self, private: bool = False) -> str:
        """Name the process as people know it. Unless `private`, tell nothing that `ps` would not tell any user."""
        name = self.name
        namesake = self.namesake
        details = namesake.details
        if not details or not any(details.program):
            return name
        if not private and not details.public:
            return name
        program, model = details.program
        if private and details.notebook:
            program = details.notebook.rpartition("/")[2]

        name_adds_nothing = self._is_just_python
        if namesake is self and (model or name.startswith(("ray::", program[:COMM_CHARS]))):
            name_adds_nothing = True
        if name_adds_nothing:
            return f"{program} {model}".rstrip()
        # A name that it gave itself says which of the program's workers it is.
        return f"{name} {model or program}"

    def placed_title(self, private: bool = False) -> str:
        """Return the title, followed by the process's container, pod or Slurm job."""
        title = self.title(private)
        if not self.placement:
            return title
        return with_place(title, vars(self.placement))

    @property
    def label(self) -> str:
        """The title and the PID. The title is the public one, since one user's incident may name another's job."""
        return f"{self.title()} (PID {self.pid})"

    @property
    def gpu_bytes(self) -> int:
        return self.gpu.bytes if self.gpu else 0

    @property
    def holds_gpu(self) -> bool:
        return self.gpu is not None or bool(self.details and self.details.devices)

    def mark_ending(self) -> None:
        self.is_ending = True

    def unmark_ending(self) -> None:
        self.is_ending = False

    def restrain(self) -> None:
        self.restraints += 1

    def release(self, now: float) -> None:
        self.restraints -= 1
        self.released_at = now

    def was_restrained_since(self, then: float) -> bool:
        """Tell whether the daemon has kept it still at any time since, so that a rest was not its own."""
        return self.restraints > 0 or self.released_at >= then

    def record_suspicion(self, may_be_orphan: bool) -> None:
        self.may_be_orphan = may_be_orphan

    def record_exit(self, wait_status: int | None) -> None:
        self.wait_status = wait_status

    def record_connections(self, connections: Connections | None) -> None:
        self.connections = connections

    def record_connected_ranks(self, ranks: Collection[Process]) -> None:
        self.connected_ranks = ranks

    def restore_last_whole(self) -> None:
        """Go back to the figures from before its death began to unmap its memory."""
        if self.last_whole:
            self.usage, self.footprint = self.last_whole

    def ancestors(self) -> Iterator[Process]:
        process = self.parent
        for _ in range(_MOST_ANCESTORS):
            if process is None:
                return
            yield process
            process = process.parent


class Growth:
    """A job's footprint over time, counted from 0 when the daemon first saw it."""

    def __init__(self) -> None:
        self.gated = Series()
        self.driver = Series()
        self.anonymous = Series()
        self.guessed = Series()
        self.parts = (self.gated, self.driver, self.anonymous, self.guessed)  # in the order of a Footprint
        self.measured = Series()  # the sum of all parts but the guessed one
        self.peaks = Series()  # the highest that `measured` has been, for as long as that is remembered
        self.departed = Series()  # the growth that members have taken with them as they ended
        self.first_seen_at = math.inf
        self._peak_lasts_until = -math.inf

    def add(self, now: float, change: Footprint) -> None:
        self.first_seen_at = min(self.first_seen_at, now)
        if now > self._peak_lasts_until:
            self.reset_peak(now)
        for series, amount in zip(self.parts, change, strict=True):
            if amount:
                series.record(now, series.latest + amount)
        if measured := change.measured:
            self.measured.record(now, self.measured.latest + measured)
            if self.measured.latest >= self.peaks.latest:
                self.reset_peak(now)

    def remove_member(self, now: float, grown: Footprint) -> None:
        """Undo the growth of a member that has ended, since its memory is free."""
        self.add(now, Footprint().minus(grown))
        self.departed.record(now, self.departed.latest + grown.total)

    def reset_peak(self, now: float) -> None:
        """Take the present size for the job's peak."""
        self.peaks.record(now, self.measured.latest)
        self._peak_lasts_until = self.first_seen_at + _PEAK_LASTS_AGES * (now - self.first_seen_at)

    def change_since(self, then: float) -> Footprint:
        return Footprint(*(int(series.change_since(then)) for series in self.parts))

    @property
    def total(self) -> int:
        return int(sum(series.latest for series in self.parts))


class Run(NamedTuple):
    """A period of growth."""

    since: float
    until: float
    bytes: int

    @property
    def bytes_per_s(self) -> float:
        return self.bytes / (self.until - self.since) if self.until > self.since else 0


NO_RUN = Run(0, 0, 0)


@dataclass(eq=False)
class Job:
    """A tree of processes that is measured, blamed and stopped as one. host/jobs.py finds its root."""

    root: Process
    members: list[Process] = field(default_factory=list)
    growth: Growth = field(default_factory=Growth)
    command: Process | None = None  # what `exec` runs, where that is the root
    growth_at_refusal: Run = NO_RUN
    refused_size_bytes: float = 0  # the size, in `growth`, that the host would not let it reach
    idle_s: float | None = None  # 0 while it works. None until that is known, and with no GPU

    @property
    def largest_holder(self) -> Process:
        """The member with the most GPU memory."""
        return max(self.members, key=lambda member: member.gpu_bytes)

    @property
    def name(self) -> str:
        return (self.command or self.root).name

    @property
    def namesake(self) -> Process:
        """The process that the job is named after: one that uses the GPU, since the root is often a launcher."""
        for member in self.members:
            if member.used_gpu:
                return member.namesake
        return (self.command or self.root).namesake

    @property
    def label(self) -> str:
        return f"{self.namesake.title()} (PID {self.root.pid})"

    @property
    def holds_gpu(self) -> bool:
        return any(member.holds_gpu for member in self.members)

    @property
    def gpu_bytes(self) -> int:
        return sum(member.gpu_bytes for member in self.members)

    @property
    def host_bytes(self) -> int:
        return sum(member.footprint.total for member in self.members if member.footprint)

    @property
    def measured_bytes(self) -> int:
        return sum(member.footprint.measured for member in self.members if member.footprint)

    @property
    def touched_managed_bytes(self) -> int:
        return sum(member.gpu.touched.measured for member in self.members if member.gpu)

    @property
    def unmeasured_managed_bytes(self) -> int:
        """The part of its managed ranges that is not known to have been touched."""
        managed_bytes = sum(member.gpu.account.managed for member in self.members if member.gpu)
        return managed_bytes - self.touched_managed_bytes

    @property
    def in_flight_bytes(self) -> int:
        return sum(member.gpu.account.in_flight for member in self.members if member.gpu)

    @property
    def refused_growth(self) -> Run:
        """The growth that a refusal ended, unless the job has since been given that memory."""
        return self.growth_at_refusal if self.growth.gated.latest < self.refused_size_bytes else NO_RUN

    def record_refusal(self, growth: Run, asked_bytes: int) -> None:
        """Keep its growth at a refusal, so that it can be blamed after it has stopped growing."""
        self.growth_at_refusal = max(self.refused_growth, growth, key=lambda run: run.bytes)
        self.refused_size_bytes = self.growth.gated.latest + asked_bytes

    def forget_refusal(self) -> None:
        self.growth_at_refusal = NO_RUN

    def record_stop(self, now: float) -> None:
        """Note that a part of it has been ended, so that the rest is not blamed for that part's growth."""
        self.growth.peaks = Series(self.growth.measured.latest)
        self.growth.reset_peak(now)
        self.forget_refusal()

    def record_activity(self, has_worked: bool, elapsed_s: float) -> None:
        if has_worked:
            self.idle_s = 0
        else:
            self.idle_s = (self.idle_s or 0) + elapsed_s

    def forget_activity(self) -> None:
        """Make its idle time unknown. That is only measured while it holds a GPU."""
        self.idle_s = None

    def growers(self, since: float) -> list[Process]:
        """List the members, starting with the one that has grown most since a time."""

        def rank(process: Process) -> tuple[float, int]:
            grown_bytes = process.growth.change_since(since) if process.growth else 0
            return grown_bytes, process.gpu_bytes

        return sorted(self.members or [self.root], key=rank, reverse=True)
