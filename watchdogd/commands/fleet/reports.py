"""What `fleet` says of a host, which is also what `fleet --json` prints.

A host may run another release, or something else altogether. Its answer must fit the one schema of status, and the
figures that are shown must be within bounds.
"""

import re
from typing import Annotated, Literal

import msgspec

from watchdogd import __version__
from watchdogd.commands.status import discrete_gpus
from watchdogd.evidence.incidents import Line
from watchdogd.protocol.limits import limited_uid
from watchdogd.protocol.status import RoomStatus, Status

State = Literal["ok", "waiting", "unreachable", "slow", "not_installed", "no_daemon", "failed"]
_Number = Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)]  # as a date, within what datetime takes


class Memory(msgspec.Struct):
    memory_model: str
    total_bytes: _Number
    available_bytes: _Number
    reserve_bytes: _Number
    warn_bytes: _Number


class Gpu(msgspec.Struct):
    index: _Number
    total_bytes: _Number | None
    used_bytes: _Number | None


class Job(msgspec.Struct):
    pid: _Number
    name: str
    user: str
    gpu_bytes: _Number
    host_bytes: _Number
    growth_bytes_per_s: _Number
    seconds_to_exhaustion: Annotated[float, msgspec.Meta(ge=0)] | None
    title: str


class Process(msgspec.Struct):
    """The process of an incident. A shortage has none."""

    name: str | None = None
    title: str | None = None
    user: str | None = None


class Incident(msgspec.Struct):
    id: str
    kind: str  # a later release may have more
    time: _Seconds
    summary: str
    pid: _Number | None = None
    action: str = ""
    dry_run: bool = False
    count: _Number = 1
    last_time: _Seconds | None = None
    line: Line | None = None
    process: Process = msgspec.field(default_factory=Process)


class _AnyStatus(msgspec.Struct):
    """What the status of every release has."""

    version: Annotated[str, msgspec.Meta(max_length=100)]


class Daemon(msgspec.Struct):
    version: str
    older_release: bool  # than the one that asks
    gate_armed: bool
    dry_run: bool
    paused: bool
    missing: dict[str, str]


class HostReport(msgspec.Struct):
    """All that is known of one host."""

    host: str
    state: State
    problem: str | None = None
    daemon: Daemon | None = None
    room_bytes: int | None = None
    room_limit: str | None = None
    memory: Memory | None = None
    gpus: list[Gpu] = []
    job_count: int | None = None
    jobs: list[Job] = []
    incident_count: int | None = None
    incidents: list[Incident] = []
    incidents_problem: str | None = None
    room_limit_title: str | msgspec.UnsetType = msgspec.UNSET  # for the table, and left out of the JSON


def from_status(host: str, printed: bytes, most_jobs: int) -> HostReport:
    """Make a report from a host's `status --json`.

    Raise msgspec's error if that does not fit the schema, unless an older release is the reason.
    """
    try:
        status = msgspec.json.decode(printed, type=Status)
    except msgspec.ValidationError:
        version = msgspec.json.decode(printed, type=_AnyStatus).version
        if not _is_older(version):
            raise
        return HostReport(host, "failed", f"Older release: {version}. Upgrade it, since its status cannot be read.")
    gpus = msgspec.convert(discrete_gpus(status), list[Gpu])
    jobs = msgspec.convert(status["jobs"], list[Job])
    if gpus:
        jobs.sort(key=lambda job: (job.gpu_bytes, job.host_bytes), reverse=True)
    else:
        jobs.sort(key=lambda job: job.host_bytes, reverse=True)
    daemon = Daemon(
        version=status["version"],
        older_release=_is_older(status["version"]),
        gate_armed=status["gate"]["armed"],
        dry_run=status["dry_run"],
        paused=status["paused"],
        missing=status["missing"],
    )
    memory = msgspec.convert(status["host"], Memory)
    report = HostReport(host, "ok", daemon=daemon, memory=memory, gpus=gpus, job_count=len(jobs), jobs=jobs[:most_jobs])
    if room := status["room"]:
        report.room_bytes = max(0, msgspec.convert(room["bytes"], _Number))
        report.room_limit = room["limit"]
        report.room_limit_title = _limit_title(room, status)
    return report


def with_incidents(report: HostReport, printed: bytes, most: int) -> HostReport:
    """Add the latest incidents from a host's `incidents --json` to a copy of its report."""
    found = msgspec.json.decode(printed, type=list[Incident])
    found.sort(key=lambda incident: incident.last_time or incident.time, reverse=True)
    return msgspec.structs.replace(report, incident_count=len(found), incidents=found[:most])


def _is_older(version: str) -> bool:
    return _release(version) < _release(__version__)


def _release(version: str) -> list[int]:
    """Return a version's major, minor and patch numbers, which compare in order."""
    return [int(number) for number in re.findall(r"[0-9]{1,9}", version)[:3]]


def _limit_title(room: RoomStatus, status: Status) -> str:
    """Name the limit that sets the room.

    A uid may be someone else's on this machine, so a user's name must come from the host. The host gives one only for
    a user with a job.
    """
    name = room["limit"] or ""
    if limited_uid(name) != room["uid"]:
        return name
    for user in status["users"]:
        if user["uid"] == room["uid"]:
            return f"user {user['user']}"
    return "your user"
