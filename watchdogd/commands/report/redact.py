"""A report fit for publishing.

Searching text for secrets would miss those that nobody listed. So the report is built again from its numbers, and
a field that is not named here does not survive.
"""

import dataclasses
import re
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
    watch = evidence.watch and _watch(evidence.watch, aliases)
    return Evidence(_incident(evidence.incident, aliases), list(map(aliases.line, evidence.sites)), texts, watch)


def _watch(watch: Watch, aliases: Aliases) -> Watch:
    return Watch(
        pid=watch.pid,
        seconds=watch.seconds,
        tensors=watch.tensors,
        driver_calls=watch.driver_calls,
        sites=[Site(aliases.line(s.line), s.blocks, s.growth_bytes_per_s, s.stacks) for s in watch.sites],
        frames=list(map(aliases.line, watch.frames)),
    )


def _numbers(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if isinstance(value, int | float) and name != "uid"}


def _incident(incident: Incident, aliases: Aliases) -> Incident:
    process, host, details = map(_numbers, (incident.process, incident.host, incident.details))
    if "name" in incident.process:
        process["name"] = aliases.program(incident.process["name"])
    process["torch"] = _numbers(incident.process.get("torch") or {})
    host["breakdown"] = {name: size for name, size in incident.host.get("breakdown", {}).items() if name in PARTS}
    if incident.details.get("verdict") in _VERDICTS:
        details["verdict"] = incident.details["verdict"]
    if incident.details.get("killer") in (KERNEL, *RIVALS):
        details["killer"] = incident.details["killer"]
    action = incident.action if _OWN_WORDS.fullmatch(incident.action) else ""
    public = Incident(
        id=incident.id,
        kind=incident.kind,
        pid=incident.pid,
        uid=0,
        time=incident.time,
        summary="",
        action="It was still there after SIGKILL." if incident.details.get("unkillable") and not action else action,
        dry_run=incident.dry_run,
        line=aliases.line(incident.line) if incident.line else None,
        count=incident.count,
        last_time=incident.last_time,
        process=process,
        host=host,
        details=details,
        artefacts=[Artefact(a.name, a.state, a.bytes) for a in incident.artefacts if _ARTEFACT.fullmatch(a.name)],
    )
    public.summary = " ".join(_retold(public))
    return public


def _retold(incident: Incident) -> list[str]:
    """The daemon's own summary names processes, users, units and containers, in any wording."""
    process, details, sentences = incident.process, incident.details, []
    if incident.kind == "postmortem":
        reset = details.get("watchdog_reset")
        sentences.append("The hardware watchdog reset the host." if reset else "The host did not shut down cleanly.")
        sentences += [_VERDICTS[details["verdict"]]] if "verdict" in details else []
    if "name" in process:
        role = {"orphan": "was an orphan, and ", "stopped": "was the cause, and ", "postmortem": "was the cause, and "}
        held = f"held {format_size(process.get('gpu_bytes', 0))} of GPU memory"
        sentences.append(f"{process['name']} (PID {incident.pid}) {role.get(incident.kind, '')}{held}.")
    if incident.kind == "failed" and "size_bytes" in details:
        sentences.append(f"It asked for {format_size(details['size_bytes'])}, and the driver had no memory for it.")
    elif "size_bytes" in details:
        bound = f"its {format_size(limit)} limit" if (limit := details.get("limit_bytes")) else "the host's reserve"
        left = format_size(details.get("headroom_bytes", 0))
        sentences.append(f"It asked for {format_size(details['size_bytes'])}, with {left} left before {bound}.")
    if incident.kind == "killed":
        sentences.append(f"It was killed by {details.get('killer', 'another program')}.")
    if incident.kind == "shortage":
        sentences.append("The host was short of memory, and no one job explained it.")
    if "touched_bytes" in details:
        sentences.append(f"It touched managed memory past its {format_size(details.get('limit_bytes', 0))} limit.")
    if "gpu" in details:
        sentences.append(f"This was on GPU {details['gpu']}.")
    if "growth_bytes_per_s" in details:
        left_s = details.get("seconds_to_exhaustion")
        end = "a full GPU" if "gpu" in details else "the reserve"
        outlook = f", {format_duration(left_s)} from {end}" if left_s else ""
        sentences.append(f"Its job was growing by {format_size(details['growth_bytes_per_s'])}/s{outlook}.")
    if details.get("last_dump"):
        sentences.append("This was a last dump, as the host was stalling or about to be reset.")
    if details.get("stalled"):
        sentences.append("The host was stalling in reclaim.")
    if "available_bytes" in incident.host:
        sentences.append(f"{format_size(incident.host['available_bytes'])} was available.")
    return sentences
