"""The types that commands rely on in an incident's `process`, `host` and `details`. Other fields may be anything."""

from typing import Any, TypedDict

import msgspec

from watchdogd.evidence.stored import Time


class _Process(TypedDict, total=False):
    pid: int | None
    uid: int | None
    job: int | None
    name: str
    title: str
    public_title: str
    user: str
    notebook: str | None
    unit: str | None
    container: str | None
    container_name: str | None
    slurm_job: str | None
    pod: str | None
    cgroup: str | None
    gpu_bytes: float
    host_bytes: float
    growth_bytes_per_s: float
    torch: dict[str, float] | None


class _Host(TypedDict, total=False):
    total_bytes: int
    available_bytes: float
    reserve_bytes: int
    breakdown: dict[str, float]


class _HolderCache(TypedDict, total=False):
    cache_bytes: float


class _Holder(_HolderCache):
    label: str
    user: str | None
    gpu_bytes: float
    host_bytes: float


class _Candidate(TypedDict, total=False):
    job: int
    host_bytes: float
    past_peak_bytes: float
    recent_bytes: float
    grown_bytes: float


class _Grower(TypedDict):
    pid: int
    uid: int
    gpu_bytes: float
    host_bytes: float
    grown_bytes: float


class _Details(TypedDict, total=False):
    size_bytes: float
    last_size_bytes: float
    headroom_bytes: float | None
    touched_bytes: float
    limit: str | None
    limit_bytes: int | None
    growth_bytes_per_s: float
    leak_bytes_per_s: float
    leak_memory: str
    leak_pid: int
    leak_bound: str  # set if the growth will end by itself, as a load does, or a buffer that is being filled
    seconds_to_exhaustion: float | None
    holders: list[_Holder]
    held_by: list[_Holder]
    would_fit: str
    guaranteed_bytes: float
    needed_bytes: float
    returned_bytes: float
    returned_gpu_bytes: float | None
    candidates: list[_Candidate]
    unseen_bytes: float
    verdict: str
    why: str
    line_of: str


class _PostmortemDetails(TypedDict, total=False):
    ended: Time  # other kinds list the PIDs that were ended under this name
    stack_time: Time
    growers: list[_Grower]
    kernel_lines: dict[str, int]


class _Record(TypedDict, total=False):
    time: Time
    last_time: Time | None
    process: _Process
    host: _Host
    details: _Details


def check_fields(record: dict[str, Any]) -> None:
    """Raise ValueError, with the field's place, if one has the wrong type. Any of them may be absent."""
    msgspec.convert(record, _Record)
    if record.get("kind") == "postmortem":
        msgspec.convert(record.get("details", {}), _PostmortemDetails)
