"""What the daemon's features hand over about an incident: its cause and its outcome. wording/ puts them in words.

A cause's or an outcome's `details()` go into the stored record, and docs/formats.md lists the keys. A field named
`who` or `job` holds a public label, such as "train.py (PID 7)".
"""

import enum
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

Details = dict[str, Any]


class Fact(msgspec.Struct, frozen=True):
    def details(self) -> Details:
        return {}


class UnheldRam(Fact, frozen=True):
    """RAM that no GPU job holds, and that is why the host is short."""

    parts: dict[str, int]
    largest_files: dict[str, int]

    def details(self) -> Details:
        return {"unheld": self.parts, "largest_unheld": self.largest_files}


class UnheldOnGpu(Fact, frozen=True):
    """A discrete GPU's memory that no living process holds."""

    gpu: int
    size_bytes: int
    dead_pids: Sequence[int]

    def details(self) -> Details:
        return {"unheld": {"gpu": self.size_bytes}}


class Gpu(Fact, frozen=True):
    index: int
    uuid: str

    def details(self) -> Details:
        return {"gpu": self.index, "gpu_uuid": self.uuid}


def _details_of(*parts: Fact | None) -> Details:
    details: Details = {}
    for part in parts:
        if part:
            details |= part.details()
    return details


class HostFull(Fact, frozen=True):
    left_bytes: int
    reserve_bytes: int
    cma_bytes: int = 0  # in MemAvailable, but of no use to the GPU
    unevicted_bytes: int = 0  # in ZFS's ARC or for swap, where that would have been enough
    kept_for: dict[str, int] = {}  # what others' guarantees keep from the caller, by their names

    def details(self) -> Details:
        details = {"headroom_bytes": self.left_bytes}
        if self.kept_for:
            details["guaranteed_bytes"] = sum(self.kept_for.values())
        return details


class OverLimit(Fact, frozen=True):
    name: str
    title: str  # the name, for people
    limit_bytes: int
    left_bytes: int

    def details(self) -> Details:
        return {"headroom_bytes": self.left_bytes, "limit": self.name, "limit_bytes": self.limit_bytes}


class DriverFull(Fact, frozen=True):
    gpu: Gpu | None = None
    gpu_is_a_guess: bool = False

    def details(self) -> Details:
        return _details_of(self.gpu)


class Allocation(Fact, frozen=True, kw_only=True):
    """A request for GPU memory that did not fit."""

    who: str
    held_bytes: int
    size_bytes: int
    size_is_exact: bool  # of a request that comes in pieces, only the pieces so far are known
    call_bytes: int
    kind: str
    tid: int
    shortfall: HostFull | OverLimit | DriverFull
    unheld: UnheldRam | UnheldOnGpu | None = None
    obstacle: str = ""  # why the tracer cannot refuse it
    would_fit: str = ""  # for an inference server, a flag and its value

    def details(self) -> Details:
        details = {
            "size_bytes": self.size_bytes,
            "size_is_exact": self.size_is_exact,
            "call_bytes": self.call_bytes,
            "headroom_bytes": None,
            "allocation": self.kind,
            "tid": self.tid,
            "limit": None,
            "limit_bytes": None,
        }
        if self.would_fit:
            details["would_fit"] = self.would_fit
        return details | _details_of(self.shortfall, self.unheld)


class GaveWay(Fact, frozen=True, kw_only=True):
    """A job whose memory a call of higher rank needs."""

    who: str
    held_bytes: int
    level: str
    to: str  # the caller
    needed_bytes: int
    to_level: str
    guarantee: str  # the one that covers the call, if any

    def details(self) -> Details:
        return {"gave_way_to": self.to, "needed_bytes": self.needed_bytes, "guarantee": self.guarantee or None}


class GaveUp(Fact, frozen=True, kw_only=True):
    """An `exec --need` whose time ran out."""

    program: str
    needed_bytes: int
    short_bytes: int
    waited_s: float

    def details(self) -> Details:
        return {"needed_bytes": self.needed_bytes, "short_bytes": self.short_bytes, "waited_s": round(self.waited_s)}


class TouchedPastLimit(Fact, frozen=True, kw_only=True):
    """Managed memory that passed a limit as it was touched, with no call to refuse."""

    who: str
    touched_bytes: int
    limit: str
    limit_title: str
    limit_bytes: int
    used_bytes: int

    def details(self) -> Details:
        return {"touched_bytes": self.touched_bytes, "limit": self.limit, "limit_bytes": self.limit_bytes}


class Growing(Fact, frozen=True, kw_only=True):
    """A job that will soon have filled the host, a discrete GPU or a limit."""

    who: str
    job: str  # empty if the process is what the job is known by
    in_gpu_memory: bool  # what the next two figures count
    held_bytes: int
    job_bytes: int
    bytes_per_s: float  # of the whole job
    seconds_left: float
    free_bytes: int
    gpu: Gpu | None = None
    limit: OverLimit | None = None
    unheld: UnheldRam | UnheldOnGpu | None = None
    is_a_guess: bool = False  # the growth is of unexplained RAM, which is taken for its managed pages

    def details(self) -> Details:
        details = {"growth_bytes_per_s": int(self.bytes_per_s), "seconds_to_exhaustion": round(self.seconds_left, 2)}
        if self.gpu:
            details["gpu_free_bytes"] = self.free_bytes
        if self.is_a_guess:
            details["growth_is_a_guess"] = True
        return details | _details_of(self.gpu, self.limit, self.unheld)


class Candidate(Fact, frozen=True, kw_only=True):
    """A job, with the figures by which it is ranked as the cause of a shortage."""

    job: int
    name: str
    label: str
    standing: str  # its priority, or "guaranteed"
    may_end: bool
    host_bytes: int
    past_peak_bytes: int  # its growth past its earlier peak, if that goes on
    past_peak_s: float  # how long that took
    recent_bytes: int  # such growth, even if it may be over
    grown_bytes: int  # what it took of the last of the memory
    was_refused: bool  # which ended its growth
    found_by_pausing: bool


Grounds = Literal[
    "clear",  # no other job comes close
    "unclear",  # another does, and this one is only reported
    "no_time",  # the host cannot wait
    "time_is_up",  # the longest pause is over
    "crowded",  # it is over too, and the cause is one that may not be ended
    "untried",  # it is over too, and room or time ran out for the trials that would have shown whose the memory is
    "guess",  # no pause stops the fall
]


class Shortage(Fact, frozen=True, kw_only=True):
    """A host that is short of memory."""

    available_bytes: int
    stalled: bool
    fall_bytes: int
    candidates: Sequence[Candidate]  # the likeliest first
    unseen_bytes: int = 0  # the growth of memory that no job's figures show
    unheld: UnheldRam | None = None

    def details(self) -> Details:
        ranked = [msgspec.structs.asdict(candidate) for candidate in self.candidates]
        details = {"fall_bytes": self.fall_bytes, "candidates": ranked, "unseen_bytes": self.unseen_bytes}
        return details | _details_of(self.unheld)


class Unexplained(Fact, frozen=True):
    """A shortage that no one job explains."""

    shortage: Shortage
    suspects: Sequence[int]

    def details(self) -> Details:
        own = {"available_bytes": self.shortage.available_bytes, "suspects": list(self.suspects)}
        return own | self.shortage.details()


class Blamed(Fact, frozen=True, kw_only=True):
    """A shortage, and the job that is ended for it."""

    shortage: Shortage
    who: str
    job: str  # empty if the process is what the job is known by
    cause: Candidate
    is_outranked: bool  # the victim goes in place of the cause
    grounds: Grounds
    waited_s: float
    is_for_a_load: bool = False  # the cause's growth was not steady
    fell_while_frozen: bool = False

    def details(self) -> Details:
        details: Details = {"grounds": self.grounds, "cause": self.cause.job, "stalled": self.shortage.stalled}
        details["waited_s"] = round(self.waited_s, 2)
        details["grown_bytes"] = 0
        if not self.is_outranked and self.grounds not in ("guess", "untried"):
            details["grown_bytes"] = self.cause.past_peak_bytes or self.cause.grown_bytes
            if self.cause.past_peak_s and not self.is_for_a_load:
                details["growth_bytes_per_s"] = int(self.cause.past_peak_bytes / self.cause.past_peak_s)
        return details | self.shortage.details()


class Killed(Fact, frozen=True, kw_only=True):
    """A GPU process that the kernel or another program killed for memory."""

    who: str
    gpu_bytes: int
    own_bytes: int
    killer: str
    killer_pid: int | None
    signal: str
    available_bytes: int

    def details(self) -> Details:
        return {"killer": self.killer, "killer_pid": self.killer_pid, "signal": self.signal}


class Orphaned(Fact, frozen=True, kw_only=True):
    who: str
    is_certain: bool
    reason: str
    held_bytes: int
    children_bytes: int  # the part of that which its children hold
    members: Sequence[int]
    waited_s: float
    memory_is_needed: bool = False  # which cut its grace period short
    mps_detached: Sequence[int] = ()
    mps_problems: Sequence[str] = ()

    def details(self) -> Details:
        details = {"held_bytes": self.held_bytes, "reason": self.reason, "members": list(self.members)}
        if self.mps_detached:
            details["mps_detached"] = list(self.mps_detached)
        return details


class Idle(Fact, frozen=True, kw_only=True):
    job: str
    gpu_bytes: int
    cache_bytes: int = 0  # the part of that which is torch's cache
    idle_s: int
    age_s: int

    def details(self) -> Details:
        return {"idle_s": self.idle_s, "age_s": self.age_s, "cache_bytes": self.cache_bytes}


SnapshotTrigger = Literal["request", "signal", "all"]


class Snapshot(Fact, frozen=True):
    who: str
    gpu_bytes: int
    trigger: SnapshotTrigger


class LastDump(Fact, frozen=True):
    """A dump that is taken because the host may be about to end."""

    who: str
    reset_is_near: bool  # or else the host is stalling

    def details(self) -> Details:
        return {"last_dump": True}


class LeakWatch(Fact, frozen=True):
    who: str
    verdict: str = ""  # of a watch that found no leak


class UncleanEnd(Fact, frozen=True, kw_only=True):
    """An earlier boot that ended without a shutdown."""

    by_watchdog: bool
    last_record_time: float
    diagnosis: str
    stack_age_s: float = 0  # at the end, if the stack is too old to be taken for the last moments


Cause = (
    Allocation
    | GaveWay
    | GaveUp
    | TouchedPastLimit
    | Growing
    | Unexplained
    | Blamed
    | Killed
    | Orphaned
    | Idle
    | Snapshot
    | LastDump
    | LeakWatch
    | UncleanEnd
)


class Reason(enum.Enum):
    """Why the daemon held back."""

    DRY_RUN = enum.auto()
    PAUSED = enum.auto()
    STOPPING_IS_OFF = enum.auto()
    REAPING_IS_OFF = enum.auto()
    HOLDS_NO_GPU = enum.auto()
    PROTECTED = enum.auto()
    OUT_OF_SCOPE = enum.auto()
    HOST_HAS_ROOM = enum.auto()
    CALL_HAS_GONE = enum.auto()


class Result(enum.Enum):
    """The outcomes that have no figures."""

    RECORDED = enum.auto()  # there was nothing to do
    REFUSED = enum.auto()
    FAILED = enum.auto()
    BACKED_OFF = enum.auto()  # the call got an error, and its program went on with less
    ESCAPED = enum.auto()  # the call left the probe before it could be refused
    NOTHING_STOPPED = enum.auto()
    LEFT_ALONE = enum.auto()
    TERMINATING = enum.auto()


class WouldHave(Fact, frozen=True):
    action: Literal["refused", "stopped", "reaped"]
    reason: Reason


class WentAhead(Fact, frozen=True):
    """A call that could not be refused, and whose job was not stopped."""

    reason: Reason


class NotStopped(Fact, frozen=True):
    reason: Reason


class Thawed(Fact, frozen=True):
    """A job that was frozen for a stop and runs on: for a reason, or else because memory came back."""

    reason: Reason | None
    available_bytes: int


class NotKilled(Fact, frozen=True):
    """A termination that a pause or a new protection called off."""

    reason: Reason
    was_signalled: bool


class Ended(Fact, frozen=True, kw_only=True):
    pids: Sequence[int]
    other_ranks: int = 0  # how many of them went only because their run did
    last_signal: str
    took_s: float
    ram_bytes: int  # that came back
    gpu_held_bytes: int = 0  # on discrete GPUs
    gpu_bytes: int | None = None  # how much of that came back, if NVML says

    def details(self) -> Details:
        details: Details = {"returned_bytes": self.ram_bytes, "ended": list(self.pids)}
        if self.gpu_held_bytes:
            details["returned_gpu_bytes"] = self.gpu_bytes
        return details


class Unkillable(Fact, frozen=True, kw_only=True):
    pids: Sequence[int]
    labels: Sequence[str]
    waited_s: float
    stack_file: str

    def details(self) -> Details:
        return {"unkillable": list(self.pids)}


class UnsafeForMps(Fact, frozen=True):
    retry_in_s: float


class StacksKept(Fact, frozen=True):
    labels: Sequence[str]


class Paused(Fact, frozen=True):
    """Jobs that wait for the cause of a shortage to become clear."""

    labels: dict[int, str]  # by their PIDs
    longest_s: float

    def details(self) -> Details:
        return {"paused": list(self.labels)}


class PauseEnded(Fact, frozen=True):
    paused_s: float
    available_bytes: int

    def details(self) -> Details:
        return {"paused_s": round(self.paused_s, 2)}


class Superseded(Fact, frozen=True):
    """A warning whose job had another incident before the warning could be sent."""

    incident_id: str


Outcome = (
    Result
    | WouldHave
    | WentAhead
    | NotStopped
    | Thawed
    | NotKilled
    | Ended
    | Unkillable
    | UnsafeForMps
    | StacksKept
    | Paused
    | PauseEnded
    | Superseded
)
