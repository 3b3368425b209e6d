"""Group incidents into cases. A case is one thing that happened to one user's program, however often."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from watchdogd.commands.render import title_of
from watchdogd.commands.summary.advice import Advice, advise
from watchdogd.config import Config
from watchdogd.evidence.incidents import Incident
from watchdogd.protocol import limits

_FIRST_KINDS = ("stopped", "refused", "orphan")  # the daemon's actions, gravest first


@dataclass(frozen=True)
class Case:
    """One row of `summary`, and one entry of its JSON."""

    kind: str
    only_reported: bool
    user: str | None
    title: str | None
    limit: str | None
    count: int
    last_time: float
    incidents: list[str]  # their ids, newest first
    advice: Advice | None


class _Key(NamedTuple):
    """What the incidents of one case have in common."""

    kind: str
    only_reported: bool
    user: str | None
    title: str | None
    limit: str | None


def cases(incidents: Iterable[Incident], config: Config) -> list[Case]:
    """Group incidents, given newest first. The daemon's actions come first, and then the most frequent."""
    groups: defaultdict[_Key, list[Incident]] = defaultdict(list)
    for incident in incidents:
        if incident.kind != "snapshot":  # a snapshot only shows that somebody asked for one
            groups[_key(incident)].append(incident)
    found = [
        Case(
            *key,
            count=sum(incident.count for incident in group),
            last_time=max(incident.last_time or incident.time for incident in group),
            incidents=[incident.id for incident in group],
            advice=advise(group, config),
        )
        for key, group in groups.items()
    ]
    return sorted(found, key=_rank)


def _key(incident: Incident) -> _Key:
    limit = incident.details.get("limit")
    if limit and limit.startswith(limits.JOB_PREFIX):
        limit = "the job"  # each run has another PID
    return _Key(
        kind="backed_off" if incident.details.get("backed_off") else incident.kind,
        # Outside a dry run too, an orphan is left alone if reap.enabled is off or MPS makes a signal unsafe.
        only_reported=incident.dry_run or bool(incident.details.get("only_reported")),
        user=incident.process.get("user"),
        title=title_of(incident.process) if incident.process else None,
        limit=limit,
    )


def _rank(case: Case) -> tuple[int, int]:
    if case.kind in _FIRST_KINDS:
        return _FIRST_KINDS.index(case.kind), -case.count
    return len(_FIRST_KINDS), -case.count
