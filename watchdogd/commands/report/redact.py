"""A report fit for publishing.

Searching text for secrets would miss those that nobody listed. So the report is built again from its numbers, and
a field that is not named here does not survive.
"""

import dataclasses
import re
from typing import Any

from watchdogd.commands.report.gather import Evidence, PageData
from watchdogd.commands.report.public import Aliases
from watchdogd.evidence.incidents import Artefact, Incident
from watchdogd.evidence.leaks import Site, Watch
from watchdogd.evidence.samples import PARTS
from watchdogd.evidence.wording import redacted
from watchdogd.host.killers import KERNEL, RIVALS

_ARTEFACT = re.compile(r"[a-z-]+(-\d+)?\.\w+", re.ASCII)


def redact(report: PageData) -> PageData:
    aliases = Aliases()
    bands = [dataclasses.replace(band, name=aliases.program(band.name), title="") for band in report.timeline.jobs]
    return PageData(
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
        pids=watch.pids,
        seconds=watch.seconds,
        rounds=watch.rounds,
        tensors=watch.tensors,
        driver_calls=watch.driver_calls,
        books=watch.books,
        creep_bytes=watch.creep_bytes,
        settled=watch.settled,
        sites=[_site(site, aliases) for site in watch.sites],
        frames=list(map(aliases.line, watch.frames)),
    )


def _site(site: Site, aliases: Aliases) -> Site:
    return Site(
        aliases.line(site.line), site.blocks, site.growth_bytes_per_s, site.stacks, site.memory, bound=site.bound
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
    if incident.details.get("verdict") in redacted.VERDICTS:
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
        action=redacted.action(incident),
        dry_run=incident.dry_run,
        line=aliases.line(incident.line) if incident.line else None,
        stack_line=aliases.line(incident.stack_line) if incident.stack_line else None,
        count=incident.count,
        last_time=incident.last_time,
        process=process,
        host=host,
        details=details,
        artefacts=artefacts,
    )
    public.summary = redacted.summary(public)
    return public
