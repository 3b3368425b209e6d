"""Writing up a boot that ended uncleanly. It blocks, so it runs on a worker thread."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from watchdogd.base.users import user_name
from watchdogd.daemon.blackbox.rules import Diagnosis, diagnose
from watchdogd.daemon.incidents.collect.shim_dump import STACKS
from watchdogd.evidence import facts, history, incidents, samples
from watchdogd.evidence.artefacts import read_artefact
from watchdogd.evidence.history import Boot
from watchdogd.evidence.incidents import Artefact, Incident
from watchdogd.evidence.postmortem import KERNEL_LOG, LAST_MINUTES
from watchdogd.evidence.samples import Sample
from watchdogd.evidence.wording import sentences
from watchdogd.host.sensors import kernel_log

SPAN_S = 600.0


class Draft(NamedTuple):
    incident: Incident
    files: dict[str, bytes]


def draft(state_dir: Path, boot: Boot, by_watchdog: bool = False) -> Draft | None:
    """None if the daemon was stopped or the host shut down, or if this boot has its post-mortem."""
    series = _thinned(history.read_end(state_dir, boot, SPAN_S))
    if not series or series[-1].event == "stop":
        return None
    if any(incident.details.get("boot_id") == boot.id for incident in incidents.readable(state_dir)):
        return None
    last, log = series[-1], kernel_log.read(boot.id)
    outlived_s = max(0, log.ended_s - last.uptime_s) if log.ended_s else 0
    if log.shut_down and outlived_s:
        return None
    verdict = diagnose(series, outlived_s)
    was_reset = by_watchdog or any(s.event == "reset" and s.uptime_s > last.uptime_s - 60 for s in series)
    culprit = verdict.process or verdict.job
    incident = Incident(
        id="",
        kind="postmortem",
        pid=culprit.pid if culprit else None,
        uid=0,  # it has the kernel's log, and may have any user's stack
        time=time.time(),
        summary="",
        process=_process(verdict),
        host={
            "total_bytes": last.total_bytes,
            "available_bytes": last.available_bytes,
            "swap_free_bytes": last.swap_free_bytes,
            "warn_bytes": last.warn_bytes,
            "reserve_bytes": last.reserve_bytes,
            "stall_share": last.stall_share,
            "breakdown": last.breakdown,
        },
        details={
            "verdict": verdict.name,
            "boot_id": boot.id,
            "ended": last.time,
            "temperature_c": last.temperature_c,
            "watchdog_reset": by_watchdog,
            "growers": [msgspec.structs.asdict(g.job) | {"grown_bytes": g.grown_bytes} for g in verdict.growers[:10]],
            "kernel_lines": log.counts,
        },
    )
    files = {LAST_MINUTES: b"".join(map(samples.encode, series))}
    if log.problem:
        incident.artefacts.append(Artefact(KERNEL_LOG, "missing", reason=log.problem))
    else:
        files[KERNEL_LOG] = "".join(f"{line}\n" for line in log.lines or ["No driver or OOM lines."]).encode()
    stack_age_s = 0.0
    if found := _last_stack(state_dir, last, verdict):
        source, files[STACKS] = found
        incident.line = source.line if culprit else None
        if incident.line and last.time - source.time > SPAN_S:
            stack_age_s = last.time - source.time
        incident.details |= {"stack_incident": source.id, "stack_pid": source.pid, "stack_time": source.time}
    else:
        incident.artefacts.append(Artefact(STACKS, "missing", reason="none was taken before the end"))
    incident.artefacts[:0] = [Artefact(name, "present", len(data)) for name, data in files.items()]
    cause = facts.UncleanEnd(
        by_watchdog=was_reset, last_record_time=last.time, diagnosis=verdict.text, stack_age_s=stack_age_s
    )
    sentences.record_cause(incident, cause)
    return Draft(incident, files)


def _thinned(series: Iterable[Sample]) -> list[Sample]:
    """Coarser with age, since the daemon's memory is locked."""
    kept: list[Sample] = []
    for count, sample in enumerate(series, 1):
        kept.append(sample)
        if count % 128 == 0:
            sparse = kept[:1]
            for other in kept[1:-1]:
                gap_s = other.uptime_s - sparse[-1].uptime_s
                if other.event or gap_s >= min(5, (sample.uptime_s - other.uptime_s) / 100):
                    sparse.append(other)
            kept = [*sparse, sample]
    return kept


def _process(verdict: Diagnosis) -> dict[str, Any]:
    culprit = verdict.process or verdict.job
    if not culprit:
        return {}
    job = {"job": verdict.job.pid, "uid": verdict.job.uid, "user": user_name(verdict.job.uid)} if verdict.job else {}
    return {name: getattr(culprit, name) for name in ("pid", "name", "title", "gpu_bytes", "host_bytes")} | job


def _last_stack(state_dir: Path, last: Sample, verdict: Diagnosis) -> tuple[Incident, bytes] | None:
    """The culprit's latest, or with no culprit anyone's from the last minutes."""
    job = verdict.job
    # A slow leak is warned about once, perhaps long before the end.
    since = last.time - (last.uptime_s if job else min(last.uptime_s, SPAN_S))
    for incident in incidents.readable(state_dir):
        ours = not job or incident.process.get("job") == job.pid
        if ours and incident.kind != "postmortem" and since <= incident.time <= last.time + 60:
            stacks = read_artefact(incidents.incidents_dir(state_dir) / incident.id / STACKS)
            if stacks is not None:
                return incident, stacks
    return None
