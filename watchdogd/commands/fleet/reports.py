"""What `fleet` says of a host, made from what the host printed. docs/fleet.md explains the fields.

The host may run any release, or something else altogether, so its JSON is checked for the fields that are used.
"""

from typing import Annotated, Literal

import msgspec

from watchdogd.evidence.incidents import Line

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
    title: str | None = None


class Process(msgspec.Struct):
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


class Daemon(msgspec.Struct):
    version: str
    older_release: bool
    gate_armed: bool
    dry_run: bool
    paused: bool
    missing: dict[str, str]


class Report(msgspec.Struct):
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


class _Gate(msgspec.Struct):
    armed: bool


class _Nvml(msgspec.Struct):
    devices: list[Gpu]


class _Room(msgspec.Struct):
    bytes: _Number
    limit: str | None = None
    uid: _Number | None = None


class _User(msgspec.Struct):
    uid: _Number
    user: str


class _Status(msgspec.Struct):
    version: str
    dry_run: bool
    paused: bool
    host: Memory
    jobs: list[Job]
    gate: _Gate
    nvml: _Nvml
    missing: dict[str, str]
    room: _Room | None = None
    users: list[_User] | None = None


def from_status(host: str, printed: bytes, most_jobs: int) -> Report:
    status = msgspec.json.decode(printed, type=_Status)
    memory = status.host
    gpus = [gpu for gpu in status.nvml.devices if memory.memory_model == "discrete" and gpu.total_bytes]
    free = ((gpu.total_bytes or 0) - (gpu.used_bytes or 0) for gpu in gpus)
    room = status.room or _Room(max(free, default=memory.available_bytes - memory.reserve_bytes))
    known = status.room or gpus or memory.memory_model != "discrete"  # RAM is no measure of a discrete GPU
    jobs = sorted(status.jobs, key=lambda job: (job.gpu_bytes if gpus else 0, job.host_bytes), reverse=True)
    older = status.users is None  # the version number does not tell the first release from the next
    return Report(
        host,
        "ok",
        daemon=Daemon(status.version, older, status.gate.armed, status.dry_run, status.paused, status.missing),
        room_bytes=max(0, room.bytes) if known else None,
        room_limit=room.limit,
        memory=memory,
        gpus=gpus,
        job_count=len(jobs),
        jobs=jobs[:most_jobs],
        room_limit_title=_limit_title(room, status.users or []),
    )


def _limit_title(room: _Room, users: list[_User]) -> str:
    """A uid may be someone else's here, so the name is the host's. It gives one only for a user with a job."""
    if room.limit != f"user {room.uid}":
        return room.limit or ""
    return next((f"user {each.user}" for each in users if each.uid == room.uid), "your user")


def with_incidents(report: Report, printed: bytes, most: int) -> Report:
    found = msgspec.json.decode(printed, type=list[Incident])
    found.sort(key=lambda incident: incident.last_time or incident.time, reverse=True)
    return msgspec.structs.replace(report, incident_count=len(found), incidents=found[:most])
