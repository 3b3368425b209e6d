"""A status as Prometheus's text format. prometheus-client would bring ssl and an HTTP stack into locked memory."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, get_args

from watchdogd.base.text import printable
from watchdogd.evidence.incidents import ACTIONS, IncidentKind
from watchdogd.host.sensors.subuids import QuotaOwner
from watchdogd.kernel.layout import KINDS
from watchdogd.protocol.status import DeviceStatus, JobStatus, Status

PREFIX = "gpu_watchdogd_"
INCIDENT_KINDS = get_args(IncidentKind)
MAX_PROGRAMS, MAX_PROGRAMS_PER_USER = 100, 25
FORGET_AFTER_S = 3600.0

Samples = Iterable[tuple[Mapping[str, str], float]]


def _family(name: str, explanation: str, samples: Samples | float) -> str:
    lines = [f"# HELP {PREFIX}{name} {explanation}"]
    lines.append(f"# TYPE {PREFIX}{name} {'counter' if name.endswith('_total') else 'gauge'}")
    for labels, value in [({}, samples)] if isinstance(samples, int | float) else samples:
        escaped = (printable(text).replace("\\", "\\\\").replace('"', '\\"') for text in labels.values())
        pairs = ",".join(f'{key}="{text}"' for key, text in zip(labels, escaped, strict=True))
        lines.append(f"{PREFIX}{name}{f'{{{pairs}}}' if pairs else ''} {'+Inf' if value == math.inf else value + 0}")
    return "\n".join(lines) + "\n"


def _by(label: str, values: Mapping[str, float]) -> Samples:
    return (({label: name}, value) for name, value in values.items())


def _of_gpus(gpus: Mapping[str, DeviceStatus], field: Literal["total_bytes", "used_bytes"]) -> Samples:
    return _by("gpu", {name: size for name, gpu in gpus.items() if (size := gpu[field]) is not None})


class _JobLabels:
    """Never by PID, and only so many names at a time, so the number of series is bounded."""

    def __init__(self, label: str, name_of: Callable[[JobStatus], str], quota_owner: QuotaOwner) -> None:
        self._label, self._name_of, self._quota_owner = label, name_of, quota_owner
        self._admitted: dict[tuple[str, str], tuple[int, float]] = {}  # with whose they are, and when last seen

    def admit(self, jobs: list[JobStatus], now: float) -> None:
        # In a copy: the endpoint and the text file are rendered on different threads.
        admitted = {key: seen for key, seen in self._admitted.items() if now - seen[1] < FORGET_AFTER_S}
        taken = Counter(share for share, _ in admitted.values())
        for job in jobs:
            key, share = (self._name_of(job), job["user"]), self._quota_owner(job["uid"])
            if key in admitted or (len(admitted) < MAX_PROGRAMS and taken[share] < MAX_PROGRAMS_PER_USER):
                taken[share] += key not in admitted
                admitted[key] = (share, now)
        self._admitted = admitted

    def of(self, job: JobStatus) -> tuple[str, str]:
        return key if (key := (self._name_of(job), job["user"])) in self._admitted else ("other", "other")

    def sums(self, jobs: list[JobStatus], field: Literal["gpu_bytes", "host_bytes"]) -> Samples:
        sums: Counter[tuple[str, str]] = Counter()
        for job in jobs:
            sums[self.of(job)] += job[field]
        return [({self._label: name, "user": user}, size) for (name, user), size in sums.items()]


class Exposition:
    def __init__(self, quota_owner: QuotaOwner) -> None:
        self._programs = _JobLabels("program", lambda job: job["name"], quota_owner)
        # The public one, since anyone may scrape.
        self._titles = _JobLabels("title", lambda job: job.get("public_title", job["name"]), quota_owner)

    def render(self, status: Status, now: float) -> bytes:
        jobs, programs, titles = status["jobs"], self._programs, self._titles
        programs.admit(jobs, now)
        titles.admit(jobs, now)
        host, gate, processes = status["host"], status["gate"], status["processes"]
        kinds = {kind: sum(process["kinds"][kind] for process in processes) for kind in (*KINDS, "other")}
        kinds["managed"] = sum(process["managed_resident_bytes"] for process in processes)
        gpus = {str(gpu["index"]): gpu for gpu in status["nvml"]["devices"] if host["memory_model"] == "discrete"}
        full_in = {name: gpu["seconds_to_exhaustion"] for name, gpu in gpus.items()}
        outlooks = [s for job in status["jobs"] if (s := job["seconds_to_exhaustion"]) is not None]
        levels = {"warn": host["warn_bytes"], "reserve": host["reserve_bytes"], "floor": host["floor_bytes"]}
        # Counters start at 0, since Prometheus sees no increase in one that first appears as 1.
        dry_runs = dict.fromkeys(ACTIONS, 0) | status["dry_run_counts"]
        incidents = dict.fromkeys(INCIDENT_KINDS, 0) | status["incident_counts"]
        stall = math.nan if host["stall_share"] is None else host["stall_share"]
        build = {"version": status["version"], "memory_model": host["memory_model"]}
        families: list[tuple[str, str, Samples | float]] = [
            ("build_info", "The release, and the memory model in use.", [(build, 1)]),
            ("start_time_seconds", "When the daemon started, in Unix time.", status["started"]),
            ("acting", "0 in a dry run or a pause.", not (status["dry_run"] or status["paused"])),
            ("degraded", "1 for each part that is missing.", _by("feature", dict.fromkeys(status["missing"], 1))),
            ("host_memory_bytes", "All of RAM, by part.", _by("part", host["breakdown"])),
            ("host_available_bytes", "MemAvailable, less free CMA where GPU memory is RAM.", host["available_bytes"]),
            ("host_stall_ratio", "The share of the last 10 s with every task stalled.", stall),
            ("threshold_bytes", "The levels of available RAM at which the daemon acts.", _by("level", levels)),
            (
                "exhaustion_seconds",
                "The time until a growing job reaches the reserve.",
                min(outlooks, default=math.inf),
            ),
            ("gpu_memory_bytes", "Live GPU memory, by kind.", _by("kind", kinds)),
            ("gpu_processes", "Processes that use a GPU.", len(processes)),
            ("job_gpu_bytes", "GPU memory of the jobs of each program and user.", programs.sums(jobs, "gpu_bytes")),
            ("job_host_bytes", "RAM of the jobs of each program and user.", programs.sums(jobs, "host_bytes")),
            ("job_device_bytes", "What those jobs have on each GPU.", self._jobs_by_gpu(status)),
            ("title_gpu_bytes", "GPU memory of the jobs of each title and user.", titles.sums(jobs, "gpu_bytes")),
            ("title_host_bytes", "RAM of the jobs of each title and user.", titles.sums(jobs, "host_bytes")),
            ("device_total_bytes", "The memory of each discrete GPU.", _of_gpus(gpus, "total_bytes")),
            ("device_used_bytes", "How much of it is in use.", _of_gpus(gpus, "used_bytes")),
            (
                "device_exhaustion_seconds",
                "The time until a growing job fills each discrete GPU.",
                _by("gpu", {name: math.inf if seconds is None else seconds for name, seconds in full_in.items()}),
            ),
            ("orphans", "Orphans that are still alive.", status["orphans"]),
            ("incidents_total", "Incidents, counted once their outcome is known.", _by("kind", incidents)),
            ("dry_run_incidents_total", "Actions that were only reported.", _by("kind", dry_runs)),
            ("gate_armed", "1 while the gate can hold calls.", gate["armed"]),
            ("gate_held_calls_total", "Calls held for a second look.", gate["held"]),
            ("gate_refused_calls_total", "Calls refused, or in a dry run reported.", gate["refused"]),
            ("gate_recovered_calls_total", "Refused calls whose retry succeeded.", gate["recovered"]),
            ("ledger_lost_updates_total", "Updates that a full map dropped.", status["probes"]["lost"]),
            ("nvml_stale", "1 while NVML does not answer.", status["nvml"]["stale"]),
        ]
        return "".join(_family(*family) for family in families).encode()

    def _jobs_by_gpu(self, status: Status) -> Samples:
        sums: Counter[tuple[str, ...]] = Counter()
        for job in status["jobs"]:
            sums.update({(*self._programs.of(job), str(share["index"])): share["bytes"] for share in job["gpus"]})
        return [(dict(zip(("program", "user", "gpu"), key, strict=True)), size) for key, size in sums.items()]
