"""The answer to `status`, which docs/formats.md explains. Fields that an older daemon lacks are optional."""

from typing import TypedDict


class _Titled(TypedDict, total=False):
    title: str
    public_title: str  # what other users get as `title`


class _Placed(_Titled, total=False):
    container_name: str | None
    slurm_job: str | None
    pod: str | None
    notebook: str | None


class Identity(_Placed):
    name: str
    command: str | None
    user: str
    unit: str | None
    container: str | None
    cgroup: str | None


class GpuShare(TypedDict):
    index: int
    bytes: int


class _OnGpus(TypedDict, total=False):
    gpus: list[GpuShare]


class _Aged(TypedDict, total=False):
    age_s: int
    idle_s: int | None  # of the whole job


class _Measured(_OnGpus, _Aged, total=False):
    managed_measured_bytes: int


class ProcessStatus(Identity, _Measured):
    pid: int
    uid: int
    job: int
    gpu_bytes: int
    kinds: dict[str, int]
    in_flight_bytes: int
    managed_resident_bytes: int
    nvml_bytes: int | None
    devices: tuple[str, ...]
    anonymous_bytes: int
    shared_bytes: int
    host_bytes: int
    growth_bytes_per_s: int
    calls: dict[str, int]
    exact: bool
    protected: bool
    shim: bool
    torch: dict[str, int] | None


class MemberStatus(_Titled):
    pid: int
    name: str
    gpu_bytes: int
    host_bytes: int


class JobStatus(MemberStatus, _OnGpus, _Aged):
    uid: int
    user: str
    growth_bytes_per_s: int
    seconds_to_exhaustion: float | None
    members: list[MemberStatus]


class UserStatus(TypedDict):
    uid: int
    user: str
    jobs: int
    gpu_bytes: int
    host_bytes: int


class _Room(TypedDict, total=False):
    cma_free_bytes: int
    swap_room_bytes: int
    arc_bytes: int
    driver_accounting: str | None


class HostStatus(_Room):
    memory_model: str
    total_bytes: int
    available_bytes: int
    swap_free_bytes: int
    warn_bytes: int
    reserve_bytes: int
    floor_bytes: int
    stall_share: float | None
    breakdown: dict[str, int]


class _Filling(TypedDict, total=False):
    seconds_to_exhaustion: float | None
    growing_job: int | None


class DeviceStatus(_Filling):
    index: int
    uuid: str
    name: str
    total_bytes: int | None
    used_bytes: int | None


class NvmlStatus(TypedDict):
    available: bool
    stale: bool
    age_s: float | None
    driver: str | None
    devices: list[DeviceStatus]


class ProbesStatus(TypedDict):
    loader: str | None
    libraries: list[str]
    lost: int


class LimitStatus(_Titled):
    name: str
    limit_bytes: int
    used_bytes: int


class RoomStatus(TypedDict):
    uid: int
    bytes: int
    free_bytes: int  # before any limit
    limit: str | None  # the name of the one that binds
    limits: list[LimitStatus]
    process_limit_bytes: int | None


class _Recovered(TypedDict, total=False):
    method: str | None  # registers or ptrace
    recovered: int


class GateStatus(_Recovered):
    armed: bool
    headroom_bytes: int | None
    held: int
    refused: int
    limits: list[LimitStatus]


class RecorderStatus(TypedDict):
    enabled: bool
    danger: bool
    synced_time: float | None
    temperature_c: float | None
    watchdog: dict[str, object] | None
    dump_deadline_s: float


class _Totals(TypedDict, total=False):
    room: RoomStatus | None
    users: list[UserStatus]
    dry_run_counts: dict[str, int]


class Status(_Totals):
    version: str
    pid: int
    time: float
    started: int
    dry_run: bool
    paused: bool
    resumes_in_s: float | None
    recorder: RecorderStatus
    host: HostStatus
    processes: list[ProcessStatus]
    jobs: list[JobStatus]
    nvml: NvmlStatus
    probes: ProbesStatus
    gate: GateStatus
    helpers: dict[str, int | None]
    orphans: int
    incident_counts: dict[str, int]
    missing: dict[str, str]
