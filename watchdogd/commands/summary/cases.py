"""Grouping incidents into cases: one thing that befell one user's program, however often."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from watchdogd.commands.render import title_of
from watchdogd.commands.summary.advice import Advice, advise
from watchdogd.evidence.incidents import Incident

_ACTIONS = ("stopped", "refused", "orphan")


@dataclass(frozen=True)
class Case:
    kind: str
    only_reported: bool
    user: str | None
    title: str | None
    limit: str | None
    count: int
    last_time: float
    incidents: list[str]
    advice: Advice | None


def cases(incidents: Iterable[Incident]) -> list[Case]:
    """Actions first, and then the most frequent."""
    groups: defaultdict[tuple[str, bool, str | None, str | None, str | None], list[Incident]] = defaultdict(list)
    for each in incidents:
        if each.kind != "snapshot":  # somebody asked for it
            limit, title = each.details.get("limit"), title_of(each.process) if each.process else None
            if limit and limit.startswith("the job of PID"):
                limit = "the job"  # each run has another PID
            # Outside a dry run too, an orphan stays if reap.enabled is off or MPS makes a signal unsafe.
            reported = each.dry_run or each.action.startswith(("It would have been", "It is left running"))
            groups[each.kind, reported, each.process.get("user"), title, limit].append(each)
    found = [
        Case(
            *key,
            count=sum(each.count for each in group),
            last_time=max(each.last_time or each.time for each in group),
            incidents=[each.id for each in group],
            advice=advise(group),
        )
        for key, group in groups.items()
    ]
    return sorted(found, key=lambda case: ((*_ACTIONS, case.kind).index(case.kind), -case.count))
