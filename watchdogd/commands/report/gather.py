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
from watchdogd.evidence.samples import Sample

# How much history surrounds an incident.
_BEFORE_S = 600.0
_AFTER_S = 120.0
# These keep the page small enough to attach to a bug report.
_MOST_EVENTS = 200
_MOST_WITH_EVIDENCE = 5
_MOST_TEXT_CHARACTERS = 32768
_MOST_SUSPECTS = 3


@dataclass(frozen=True)
class Evidence:
    """An incident, with what its folder holds."""

    incident: Incident
    sites: list[Line]
    texts: dict[str, str]  # by the artefact's name
    watch: leaks.Watch | None = None


@dataclass(frozen=True)
class PageData:
    """All that a page is made from."""

    focus: Incident | None  # the incident that it is about, or None for a time range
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
    """Place an incident in time. A post-mortem is filed after the reboot, but belongs where the record ends."""
    if incident.kind == "postmortem":
        return float(incident.details.get("ended", incident.time))
    return incident.time


def overlaps(incident: Incident, since: float, until: float) -> bool:
    """Tell whether an incident or any of its repeats falls in a time range."""
    return moment_of(incident) <= until and _end_of(incident) >= since


def pids_of(incident: Incident) -> set[int]:
    """Return the PIDs of an incident's process and job. With neither, as in a shortage, return its suspects'."""
    own = {pid for pid in (incident.pid, incident.process.get("job")) if pid}
    if own:
        return own
    suspects = incident.details.get("candidates", [])[:_MOST_SUSPECTS]
    return {suspect["job"] for suspect in suspects if "job" in suspect}


def gather(
    state_dir: Path, stored: Iterable[Incident], focus: Incident | None, since: float | None, until: float | None
) -> PageData:
    """Read what a report needs. `stored` is newest first. A bound that is not given lies near the focus, or is open."""
    # A post-mortem has its own copy of the last minutes, which outlasts the history.
    own_copy = []
    if focus and focus.kind == "postmortem" and since is None and until is None:
        own_copy = last_minutes(incidents.incidents_dir(state_dir) / focus.id)
        if own_copy:
            until = _end_of(focus)
    if since is None:
        since = moment_of(focus) - _BEFORE_S if focus else -math.inf
    if until is None:
        until = _end_of(focus) + _AFTER_S if focus else max(since, time.time())

    within = [incident for incident in stored if overlaps(incident, since, until)]
    events = within[:_MOST_EVENTS]
    if focus and not any(event.id == focus.id for event in events):
        events.append(focus)
    detailed = [focus] if focus else within[:_MOST_WITH_EVIDENCE]
    return PageData(
        focus=focus,
        since=since,
        until=until,
        timeline=_timeline(own_copy or history.read(state_dir, since, until), focus, within),
        events=sorted(events, key=moment_of),
        evidence=[_evidence(state_dir, incident) for incident in detailed],
        counts=dict(Counter(map(_counted_as, within))),
        host_name=socket.gethostname(),
        withheld=incidents.withheld(state_dir),
    )


def _end_of(incident: Incident) -> float:
    return incident.last_time or moment_of(incident)


def _counted_as(incident: Incident) -> str:
    return f"{incident.kind} (dry run)" if incident.dry_run else incident.kind


def _timeline(series: Iterable[Sample], focus: Incident | None, within: list[Incident]) -> Timeline:
    named: set[int] = set()
    for incident in within:
        if incident.kind != "snapshot":
            named |= pids_of(incident)
    series = history.with_notebooks(series, [incident.process for incident in within])
    return reduce(series, pids_of(focus) if focus else set(), named)


def _evidence(state_dir: Path, incident: Incident) -> Evidence:
    folder = incidents.incidents_dir(state_dir) / incident.id
    texts = {name: _shortened(text) for name, text in text_artefacts(folder, incident).items()}
    return Evidence(incident, call_sites(folder), texts, leaks.read(folder))


def _shortened(text: str) -> str:
    if len(text) <= _MOST_TEXT_CHARACTERS:
        return text
    return f"{text[:_MOST_TEXT_CHARACTERS]}\n[cut here: the incident's folder has all of it]\n"
