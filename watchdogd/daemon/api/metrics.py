"""A status as Prometheus's text format. prometheus-client would bring ssl and an HTTP stack into locked memory."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, get_args

from watchdogd.base.text import printable
from watchdogd.evidence.incidents import ACTIONS, IncidentKind
from watchdogd.host.sensors.subuids import QuotaOwner
from watchdogd.kernel.layout import KINDS
from watchdogd.protocol.status import JobStatus, Status

PREFIX = "gpu_watchdogd_"
INCIDENT_KINDS = get_args(IncidentKind)
# Each name is a series in Prometheus, and users choose the names. Jobs past these caps are summed as "other".
MAX_PROGRAMS = 100
MAX_PROGRAMS_PER_USER = 25
FORGET_AFTER_S = 3600.0  # a name that no job has had for this long gives up its place

Samples = Iterable[tuple[Mapping[str, str], float]]  # labels and a value


class _Admission(NamedTuple):
    owner: int
    seen_at: float


class _JobLabels:
    """Labels jobs by a name and their user. Never by PID, and with only so many names, so the series are bounded."""

    def __init__(self, label: str, field: Literal["name", "public_title"], quota_owner: QuotaOwner) -> None:
        self._label = label
        self._field: Literal["name", "public_title"] = field
        self._quota_owner = quota_owner
        self._admitted: dict[tuple[str, str], _Admission] = {}

    def admit(self, jobs: list[JobStatus], now: float) -> None:
        """Give the jobs' names labels of their own, as far as the caps allow."""
        # In a copy, since the endpoint and the text file are rendered on different threads.
        admitted = {key: entry for key, entry in self._admitted.items() if now - entry.seen_at < FORGET_AFTER_S}
        counts = Counter(entry.owner for entry in admitted.values())
        for job in jobs:
            key = (job[self._field], job["user"])
            owner = self._quota_owner(job["uid"])
            if key not in admitted:
                if len(admitted) >= MAX_PROGRAMS or counts[owner] >= MAX_PROGRAMS_PER_USER:
                    continue
                counts[owner] += 1
            admitted[key] = _Admission(owner, now)
        self._admitted = admitted

    def sums(self, jobs: list[JobStatus], field: Literal["gpu_bytes", "host_bytes"]) -> Samples:
        sums: Counter[tuple[str, str]] = Counter()
        for job in jobs:
            sums[self._name_and_user(job)] += job[field]
        return [({self._label: name, "user": user}, size) for (name, user), size in sums.items()]

    def sums_by_gpu(self, jobs: list[JobStatus]) -> Samples:
        sums: Counter[tuple[str, str, int]] = Counter()
        for job in jobs:
            name, user = self._name_and_user(job)
            for share in job["gpus"]:
                sums[name, user, share["index"]] += share["bytes"]
        return [({self._label: name, "user": user, "gpu": str(gpu)}, size) for (name, user, gpu), size in sums.items()]

    def _name_and_user(self, job: JobStatus) -> tuple[str, str]:
        key = (job[self._field], job["user"])
        return key if key in self._admitted else ("other", "other")


class Exposition:
    """Renders statuses, and remembers between them which jobs' names have labels."""

    def __init__(self, quota_owner: QuotaOwner) -> None:
        self._programs = _JobLabels("program", "name", quota_owner)
        self._titles = _JobLabels("title", "public_title", quota_owner)  # the public one, since anyone may scrape

    def render(self, status: Status, now: float) -> bytes:
        """Write the status in Prometheus's format, after giving labels to the new jobs that there is room for."""
        self._programs.admit(status["jobs"], now)
        self._titles.admit(status["jobs"], now)
        families = [
            *_daemon_families(status),
            *_host_families(status),
            *self._job_families(status["jobs"]),
            *_device_families(status),
            *_sharing_families(status),
            *_action_families(status),
        ]
        return "".join(families).encode()

    def _job_families(self, jobs: list[JobStatus]) -> Iterator[str]:
        programs = self._programs
        titles = self._titles
        yield _family(
            "job_gpu_bytes", "GPU memory of the jobs of each program and user.", programs.sums(jobs, "gpu_bytes")
        )
        yield _family("job_host_bytes", "RAM of the jobs of each program and user.", programs.sums(jobs, "host_bytes"))
        yield _family("job_device_bytes", "What those jobs have on each GPU.", programs.sums_by_gpu(jobs))
        yield _family(
            "title_gpu_bytes", "GPU memory of the jobs of each title and user.", titles.sums(jobs, "gpu_bytes")
        )
        yield _family("title_host_bytes", "RAM of the jobs of each title and user.", titles.sums(jobs, "host_bytes"))


def _daemon_families(status: Status) -> Iterator[str]:
    build = {"version": status["version"], "memory_model": status["host"]["memory_model"]}
    missing = dict.fromkeys(status["missing"], 1)
    yield _family("build_info", "The release, and the memory model in use.", [(build, 1)])
    yield _single("start_time_seconds", "When the daemon started, in Unix time.", status["started"])
    yield _single("acting", "0 in a dry run or a pause.", int(not status["dry_run"] and not status["paused"]))
    yield _family("degraded", "1 for each part that is missing.", _by("feature", missing))


def _host_families(status: Status) -> Iterator[str]:
    host = status["host"]
    stall = math.nan if host["stall_share"] is None else host["stall_share"]
    levels = {"warn": host["warn_bytes"], "reserve": host["reserve_bytes"], "floor": host["floor_bytes"]}
    soonest_s = min((_or_never(job["seconds_to_exhaustion"]) for job in status["jobs"]), default=math.inf)
    yield _family("host_memory_bytes", "All of RAM, by part.", _by("part", host["breakdown"]))
    yield _single(
        "host_available_bytes", "MemAvailable, less free CMA where GPU memory is RAM.", host["available_bytes"]
    )
    yield _single("host_stall_ratio", "The share of the last 10 s with every task stalled.", stall)
    yield _family("threshold_bytes", "The levels of available RAM at which the daemon acts.", _by("level", levels))
    yield _single("exhaustion_seconds", "The time until a growing job reaches the reserve.", soonest_s)

    processes = status["processes"]
    kinds = {}
    for kind in (*KINDS, "other"):
        kinds[kind] = sum(process["kinds"][kind] for process in processes)
    kinds["managed"] = sum(process["managed_resident_bytes"] for process in processes)
    yield _family("gpu_memory_bytes", "Live GPU memory, by kind.", _by("kind", kinds))
    yield _single("gpu_processes", "Processes that use a GPU.", len(processes))


def _device_families(status: Status) -> Iterator[str]:
    total = {}
    used = {}
    full_in_s = {}
    if status["host"]["memory_model"] == "discrete":
        for gpu in status["nvml"]["devices"]:
            index = str(gpu["index"])
            total[index] = gpu["total_bytes"]
            used[index] = gpu["used_bytes"]
            full_in_s[index] = _or_never(gpu["seconds_to_exhaustion"])
    yield _family("device_total_bytes", "The memory of each discrete GPU.", _by("gpu", total))
    yield _family("device_used_bytes", "How much of it is in use.", _by("gpu", used))
    yield _family(
        "device_exhaustion_seconds", "The time until a growing job fills each discrete GPU.", _by("gpu", full_in_s)
    )


def _sharing_families(status: Status) -> Iterator[str]:
    guarantees = status["gate"]["guarantees"]
    sizes = {guarantee["name"]: guarantee["size_bytes"] for guarantee in guarantees}
    used = {guarantee["name"]: guarantee["used_bytes"] for guarantee in guarantees}
    needed_bytes = sum(waiter["size_bytes"] for waiter in status["waiting"])
    yield _family("guarantee_bytes", "The GPU memory that each guarantee keeps.", _by("guarantee", sizes))
    yield _family("guarantee_used_bytes", "What the jobs under it hold.", _by("guarantee", used))
    yield _single("waiting_jobs", "Jobs that wait for room with `exec --need`.", len(status["waiting"]))
    yield _single("waiting_bytes", "What those jobs need together.", needed_bytes)


def _action_families(status: Status) -> Iterator[str]:
    # Counters start at 0, since Prometheus sees no increase in one that first appears as 1.
    incidents = dict.fromkeys(INCIDENT_KINDS, 0) | status["incident_counts"]
    dry_runs = dict.fromkeys(ACTIONS, 0) | status["dry_run_counts"]
    gate = status["gate"]
    yield _single("orphans", "Orphans that are still alive.", status["orphans"])
    yield _family("incidents_total", "Incidents, counted once their outcome is known.", _by("kind", incidents))
    yield _family("dry_run_incidents_total", "Actions that were only reported.", _by("kind", dry_runs))
    yield _single("gate_armed", "1 while the gate can hold calls.", int(gate["armed"]))
    yield _single("gate_held_calls_total", "Calls held for a second look.", gate["held"])
    yield _single("gate_refused_calls_total", "Calls refused, or in a dry run reported.", gate["refused"])
    yield _single("gate_recovered_calls_total", "Refused calls whose retry succeeded.", gate["recovered"])
    yield _single("ledger_lost_updates_total", "Updates that a full map dropped.", status["probes"]["lost"])
    yield _single("nvml_stale", "1 while NVML does not answer.", int(status["nvml"]["stale"]))


def _or_never(seconds: float | None) -> float:
    return math.inf if seconds is None else seconds


def _by(label: str, values: Mapping[str, float | None]) -> Samples:
    """Make a sample of each value that is known, with its key as the one label."""
    return [({label: name}, value) for name, value in values.items() if value is not None]


def _single(name: str, explanation: str, value: float) -> str:
    return _family(name, explanation, [({}, value)])


def _family(name: str, explanation: str, samples: Samples) -> str:
    name = PREFIX + name
    kind = "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP {name} {explanation}", f"# TYPE {name} {kind}"]
    for labels, value in samples:
        number = "+Inf" if value == math.inf else str(value)
        lines.append(f"{name}{_format_labels(labels)} {number}")
    return "\n".join(lines) + "\n"


def _format_labels(labels: Mapping[str, str]) -> str:
    if not labels:
        return ""
    pairs = []
    for key, text in labels.items():
        escaped = printable(text).replace("\\", "\\\\").replace('"', '\\"')
        pairs.append(f'{key}="{escaped}"')
    return "{" + ",".join(pairs) + "}"
