"""A report fit for publishing.

Searching text for secrets would miss those that nobody listed. So the report is built again from its numbers, and
a field that is not named here does not survive.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from watchdogd.base.units import format_duration, format_size
from watchdogd.commands.report.gather import Evidence, Report
from watchdogd.commands.report.public import Aliases
from watchdogd.evidence.incidents import Artefact, Incident
from watchdogd.evidence.leaks import Site, Watch
from watchdogd.evidence.samples import PARTS
from watchdogd.host.killers import KERNEL, RIVALS

_ARTEFACT = re.compile(r"[a-z-]+(-\d+)?\.\w+", re.ASCII)
# The daemon names a process only as "name (PID n)". An outcome with no brackets, quotes or slashes is its own words.
_OWN_WORDS = re.compile(r"[\w ,.-]*", re.ASCII)
_VERDICTS = {
    "exhausted": "It ran out of memory.",
    "falling": "Memory was running out.",
    "low": "Memory was low but steady.",
    "fine": "Memory was fine.",
    "unknown": "The end was not recorded.",
}
_ROLES = {"orphan": "was an orphan", "stopped": "was the cause", "postmortem": "was the cause"}


def redact(report: Report) -> Report:
    aliases = Aliases()
    bands = [dataclasses.replace(band, name=aliases.program(band.name), title="") for band in report.timeline.jobs]
    return Report(
        focus=_incident(report.focus, aliases) if report.focus else None,
        since=report.since,
        until=report.until,
        timeline=dataclasses.replace(report.timeline, jobs=bands),
        evidence=[_evidence(evidence, aliases) for evidence in report.evidence],
        events=[_incident(incident, aliases) for incident in report.events],
        counts=report.counts,
        redacted=True,
        withheld=report.withheld,
    )


def _evidence(evidence: Evidence, aliases: Aliases) -> Evidence:
    texts = {name: aliases.text(text) for name, text in evidence.texts.items() if _ARTEFACT.fullmatch(name)}
    watch = _watch(evidence.watch, aliases) if evidence.watch else None
    return Evidence(_incident(evidence.incident, aliases), list(map(aliases.line, evidence.sites)), texts, watch)


def _watch(watch: Watch, aliases: Aliases) -> Watch:
    return Watch(
        pid=watch.pid,
        seconds=watch.seconds,
        tensors=watch.tensors,
        driver_calls=watch.driver_calls,
        sites=[
            Site(aliases.line(site.line), site.blocks, site.growth_bytes_per_s, site.stacks) for site in watch.sites
        ],
        frames=list(map(aliases.line, watch.frames)),
    )


def _numbers(record: dict[str, Any]) -> dict[str, Any]:
    """Keep only a record's numbers and flags, less the uid."""
    return {name: value for name, value in record.items() if isinstance(value, int | float) and name != "uid"}


def _incident(incident: Incident, aliases: Aliases) -> Incident:
    process = _numbers(incident.process)
    if "name" in incident.process:
        process["name"] = aliases.program(incident.process["name"])
    process["torch"] = _numbers(incident.process.get("torch") or {})

    host = _numbers(incident.host)
    host["breakdown"] = {name: size for name, size in incident.host.get("breakdown", {}).items() if name in PARTS}

    details = _numbers(incident.details)
    if incident.details.get("verdict") in _VERDICTS:
        details["verdict"] = incident.details["verdict"]
    if incident.details.get("killer") in (KERNEL, *RIVALS):
        details["killer"] = incident.details["killer"]

    artefacts = [
        Artefact(artefact.name, artefact.state, artefact.bytes)
        for artefact in incident.artefacts
        if _ARTEFACT.fullmatch(artefact.name)
    ]
    public = Incident(
        id=incident.id,
        kind=incident.kind,
        pid=incident.pid,
        uid=0,
        time=incident.time,
        summary="",
        action=_action(incident),
        dry_run=incident.dry_run,
        line=aliases.line(incident.line) if incident.line else None,
        count=incident.count,
        last_time=incident.last_time,
        process=process,
        host=host,
        details=details,
        artefacts=artefacts,
    )
    public.summary = " ".join(_summary(public))
    return public


def _action(incident: Incident) -> str:
    """Keep what the daemon did, unless its wording may name a process."""
    if incident.action and _OWN_WORDS.fullmatch(incident.action):
        return incident.action
    if incident.details.get("unkillable"):
        return "It was still there after SIGKILL."
    return ""


def _summary(incident: Incident) -> Iterator[str]:
    """Write a summary from a redacted incident's figures. The daemon's own names processes, users and containers."""
    details = incident.details
    if incident.kind == "postmortem":
        if details.get("watchdog_reset"):
            yield "The hardware watchdog reset the host."
        else:
            yield "The host did not shut down cleanly."
        if "verdict" in details:
            yield _VERDICTS[details["verdict"]]
    if "name" in incident.process:
        yield _process_sentence(incident)
    if "size_bytes" in details:
        yield _request_sentence(incident)
    if incident.kind == "killed":
        yield f"It was killed by {details.get('killer', 'another program')}."
    if incident.kind == "shortage":
        yield "The host was short of memory, and no one job explained it."
    if "touched_bytes" in details:
        yield f"It touched managed memory past its {format_size(details.get('limit_bytes', 0))} limit."
    if "gpu" in details:
        yield f"This was on GPU {details['gpu']}."
    if "growth_bytes_per_s" in details:
        yield _growth_sentence(details)
    if details.get("last_dump"):
        yield "This was a last dump, as the host was stalling or about to be reset."
    if details.get("stalled"):
        yield "The host was stalling in reclaim."
    if "available_bytes" in incident.host:
        yield f"{format_size(incident.host['available_bytes'])} was available."


def _process_sentence(incident: Incident) -> str:
    who = f"{incident.process['name']} (PID {incident.pid})"
    held = f"held {format_size(incident.process.get('gpu_bytes', 0))} of GPU memory"
    if "needed_bytes" in incident.details:
        needed = format_size(incident.details["needed_bytes"])
        if incident.kind == "gave_up":
            return f"{who} gave up waiting for {needed}."
        return f"{who} {held}, and gave way to a call of higher rank for {needed}."
    if incident.kind in _ROLES:
        return f"{who} {_ROLES[incident.kind]}, and {held}."
    return f"{who} {held}."


def _request_sentence(incident: Incident) -> str:
    details = incident.details
    asked = f"It asked for {format_size(details['size_bytes'])}"
    if incident.kind == "failed":
        return f"{asked}, and the driver had no memory for it."
    limit = details.get("limit_bytes")
    bound = f"its {format_size(limit)} limit" if limit else "the host's reserve"
    return f"{asked}, with {format_size(details.get('headroom_bytes', 0))} left before {bound}."


def _growth_sentence(details: dict[str, Any]) -> str:
    text = f"Its job was growing by {format_size(details['growth_bytes_per_s'])}/s"
    if left_s := details.get("seconds_to_exhaustion"):
        end = "a full GPU" if "gpu" in details else "the reserve"
        text += f", {format_duration(left_s)} from {end}"
    return f"{text}."
