"""What goes into a report, read from the state folder."""

import math
import socket
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from watchdogd.commands.report.timeline import Timeline, reduce
from watchdogd.evidence import history, incidents, leaks
from watchdogd.evidence.artefacts import call_sites, text_artefacts
from watchdogd.evidence.incidents import Incident, Line
from watchdogd.evidence.postmortem import last_minutes

_BEFORE_S, _AFTER_S = 600.0, 120.0
MOST_EVENTS = 200
_MOST_WITH_EVIDENCE = 5
_MOST_TEXT_CHARACTERS = 32768


@dataclass(frozen=True)
class Evidence:
    incident: Incident
    sites: list[Line]
    texts: dict[str, str]
    watch: leaks.Watch | None = None


@dataclass(frozen=True)
class Report:
    focus: Incident | None  # None for a time range
    since: float
    until: float
    timeline: Timeline
    events: list[Incident]  # oldest first
    evidence: list[Evidence]
    counts: dict[str, int] = field(default_factory=dict)  # by kind, with those that `events` had no room for
    host_name: str = ""
    redacted: bool = False
    withheld: str = ""  # says that its writer may not read some incidents


def moment_of(incident: Incident) -> float:
    """A post-mortem is filed after the reboot, but belongs where the record ends."""
    return float(incident.details.get("ended", incident.time) if incident.kind == "postmortem" else incident.time)


def pids_of(incident: Incident) -> set[int]:
    """Its process and that one's job. With neither, as in a shortage, the jobs that it suspects."""
    own = filter(None, (incident.pid, incident.process.get("job")))
    suspects = incident.details.get("candidates", [])[:3]
    return set(own) or {suspect["job"] for suspect in suspects if "job" in suspect}


def gather(
    state_dir: Path, stored: Iterable[Incident], focus: Incident | None, since: float | None, until: float | None
) -> Report:
    """`stored` is newest first. A bound that is not given lies around the focus, or is open."""
    own_copy = []
    if focus and focus.kind == "postmortem" and since is None and until is None:
        own_copy = last_minutes(incidents.incidents_dir(state_dir) / focus.id)
    if since is None:
        since = moment_of(focus) - _BEFORE_S if focus else -math.inf
    if until is None:
        after_s = 0 if own_copy else _AFTER_S
        until = (focus.last_time or moment_of(focus)) + after_s if focus else max(since, time.time())
    within = [i for i in stored if moment_of(i) <= until and (i.last_time or moment_of(i)) >= since]
    series = history.with_notebooks(own_copy or history.read(state_dir, since, until), (i.process for i in within))
    named = {pid for incident in within if incident.kind != "snapshot" for pid in pids_of(incident)}
    timeline = reduce(series, pids_of(focus) if focus else set(), named)
    events = within[:MOST_EVENTS]
    if focus and focus.id not in {event.id for event in events}:
        events.append(focus)
    return Report(
        focus,
        since,
        until,
        timeline,
        sorted(events, key=moment_of),
        [_evidence(state_dir, incident) for incident in ([focus] if focus else within[:_MOST_WITH_EVIDENCE])],
        dict(Counter(incident.kind + " (dry run)" * incident.dry_run for incident in within)),
        socket.gethostname(),
        withheld=incidents.withheld(state_dir),
    )


def _evidence(state_dir: Path, incident: Incident) -> Evidence:
    folder = incidents.incidents_dir(state_dir) / incident.id
    texts = {name: _shortened(text) for name, text in text_artefacts(folder, incident).items()}
    return Evidence(incident, call_sites(folder), texts, leaks.read(folder))


def _shortened(text: str) -> str:
    if len(text) <= _MOST_TEXT_CHARACTERS:
        return text
    return f"{text[:_MOST_TEXT_CHARACTERS]}\n[cut here: the incident's folder has all of it]\n"
