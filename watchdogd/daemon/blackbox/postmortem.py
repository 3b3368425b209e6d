"""Writing up a boot that ended uncleanly. It blocks, so it runs on a worker thread."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from watchdogd.base.users import user_name
from watchdogd.daemon.blackbox.rules import Diagnosis, diagnose
from watchdogd.daemon.incidents.collect.shim_dump import STACKS
from watchdogd.evidence import digest, facts, history, incidents, known_leaks, samples
from watchdogd.evidence.artefacts import read_artefact
from watchdogd.evidence.history import Boot
from watchdogd.evidence.incidents import Artefact, Incident
from watchdogd.evidence.leaks import LEAKS
from watchdogd.evidence.postmortem import KERNEL_LOG, LAST_MINUTES
from watchdogd.evidence.samples import Sample
from watchdogd.evidence.wording import sentences
from watchdogd.host.sensors import kernel_log

SPAN_S = 600.0  # how much of the boot's end is examined
# The daemon's memory is locked, so only the last records are kept whole. The diagnosis needs those unthinned.
_WHOLE_RECORDS = 128
_THINNED_RECORDS = 256
_RESET_WITHIN_S = 60.0  # an earlier warning of a reset by the hardware watchdog did not end the boot
_STACK_AFTER_END_S = 60.0  # an incident may have been filed a little after the last record
_MOST_GROWERS = 10


class DraftPostmortem(NamedTuple):
    """A post-mortem that is ready to be filed."""

    incident: Incident
    files: dict[str, bytes]


def draft(state_dir: Path, boot: Boot, by_watchdog: bool = False) -> DraftPostmortem | None:
    """Write up a boot. Return None if the daemon was stopped, the host shut down, or it has its post-mortem."""
    series = _thinned(history.read_end(state_dir, boot, SPAN_S))
    if not series or series[-1].event == "stop":
        return None
    if any(incident.details.get("boot_id") == boot.id for incident in incidents.readable(state_dir)):
        return None
    last = series[-1]
    log = kernel_log.read(boot.id)
    outlived_s = 0.0  # how long the host went on after the last record
    if log.ended_s:
        outlived_s = max(0, log.ended_s - last.uptime_s)
    if log.shut_down and outlived_s:
        return None

    verdict = diagnose(series, outlived_s)
    incident = _incident(last, verdict)
    incident.details = {
        "verdict": verdict.name,
        "boot_id": boot.id,
        "ended": last.time,
        "temperature_c": last.temperature_c,
        "watchdog_reset": by_watchdog,
        "growers": _growers(verdict),
        "kernel_lines": log.counts,
    }
    files = {LAST_MINUTES: b"".join(map(samples.encode, series))}
    missing = []
    if log.problem:
        missing.append(Artefact(KERNEL_LOG, "missing", reason=log.problem))
    else:
        lines = log.lines or ["No driver or OOM lines."]
        files[KERNEL_LOG] = "".join(f"{line}\n" for line in lines).encode()

    stack_age_s = 0.0
    if found := _last_stack(state_dir, last, verdict):
        source, stacks = found
        files[STACKS] = stacks
        incident.details.update(stack_incident=source.id, stack_pid=source.pid, stack_time=source.time)
        if verdict.process or verdict.job:
            incident.line = source.dumped_line
        if incident.line and last.time - source.time > SPAN_S:
            stack_age_s = last.time - source.time
    else:
        missing.append(Artefact(STACKS, "missing", reason="none was taken before the end"))
    for leak in known_leaks.read(state_dir, boot.id):
        site = leak.watch.leak
        if site and verdict.job and leak.job == verdict.job.pid:
            sentences.record_leak(incident, site)
            files[LEAKS] = msgspec.json.encode(leak.watch)
    present = [Artefact(name, "present", len(data)) for name, data in files.items()]
    incident.artefacts = present + missing

    cause = facts.UncleanEnd(
        by_watchdog=by_watchdog or _ends_in_a_reset(series),
        last_record_time=last.time,
        diagnosis=verdict.text,
        stack_age_s=stack_age_s,
    )
    sentences.record_cause(incident, cause)
    return DraftPostmortem(incident, files)


def _thinned(series: Iterable[Sample]) -> list[Sample]:
    """Keep the first record and the last ones, and thin those between as they are read."""
    rest = iter(series)
    first = next(rest, None)  # growth is measured from here
    if first is None:
        return []
    latest: deque[Sample] = deque()

    def all_but_the_latest() -> Iterator[Sample]:
        for sample in rest:
            latest.append(sample)
            if len(latest) > _WHOLE_RECORDS:
                yield latest.popleft()

    between, _ = digest.fitted(all_but_the_latest(), _THINNED_RECORDS, lambda sample: sample.available_bytes)
    return [first, *between, *latest]


def _ends_in_a_reset(series: list[Sample]) -> bool:
    """Tell whether the boot ended just after the hardware watchdog was seen to be near its reset."""
    since_s = series[-1].uptime_s - _RESET_WITHIN_S
    return any(sample.event == "reset" and sample.uptime_s > since_s for sample in series)


def _incident(last: Sample, verdict: Diagnosis) -> Incident:
    """Start the incident with the culprit, and the host as the last record has it."""
    culprit = verdict.process or verdict.job
    process: dict[str, Any] = {}
    if culprit:
        process = {name: getattr(culprit, name) for name in ("pid", "name", "title", "gpu_bytes", "host_bytes")}
    if job := verdict.job:
        process.update(job=job.pid, uid=job.uid, user=user_name(job.uid))
    return Incident(
        id="",
        kind="postmortem",
        pid=culprit.pid if culprit else None,
        uid=0,  # it has the kernel's log, and may have any user's stack
        time=time.time(),
        summary="",
        process=process,
        host={
            "total_bytes": last.total_bytes,
            "available_bytes": last.available_bytes,
            "swap_free_bytes": last.swap_free_bytes,
            "arc_bytes": last.arc_bytes,
            "warn_bytes": last.warn_bytes,
            "reserve_bytes": last.reserve_bytes,
            "stall_share": last.stall_share,
            "breakdown": last.breakdown,
        },
    )


def _growers(verdict: Diagnosis) -> list[dict[str, Any]]:
    rows = []
    for grower in verdict.growers[:_MOST_GROWERS]:
        row = msgspec.structs.asdict(grower.job)
        row["grown_bytes"] = grower.grown_bytes
        rows.append(row)
    return rows


def _last_stack(state_dir: Path, last: Sample, verdict: Diagnosis) -> tuple[Incident, bytes] | None:
    """Find the culprit's latest stack and its incident. With no culprit, take anyone's from the last minutes."""
    job = verdict.job
    # A slow leak is warned about once, perhaps long before the end, so a culprit's stack may be from any time.
    span_s = last.uptime_s if job else min(last.uptime_s, SPAN_S)
    for incident in incidents.readable(state_dir):
        if incident.kind == "postmortem":
            continue
        if job and incident.process.get("job") != job.pid:
            continue
        if not last.time - span_s <= incident.time <= last.time + _STACK_AFTER_END_S:
            continue
        stacks = read_artefact(incidents.incidents_dir(state_dir) / incident.id / STACKS)
        if stacks is not None:
            return incident, stacks
    return None
