"""Which of a guilty job's processes to stop, and what can stand in the way."""

import enum
import itertools
from collections.abc import Collection, Mapping, Sequence

from watchdogd.daemon.view.trend import RECENT_S, explains
from watchdogd.evidence.facts import Reason
from watchdogd.host.model import Job, Process
from watchdogd.host.roles import is_shell
from watchdogd.host.series import Series


class Reach(enum.IntEnum):
    """How much of a job goes. Each is tried only when the one before has not cured the shortage."""

    GROWERS = 0
    STARTERS = 1  # with what started them, which has started more
    JOB = 2


def steady_growers(job: Job, since: float, until: float) -> dict[Process, float]:
    """Each member's part in a leak, to which a load adds nothing. Empty if members that come and go did most."""
    marks = [since + (until - since) * third / 3 for third in range(4)]

    def least(series: Series) -> float:
        return max(0, min(later - earlier for earlier, later in itertools.pairwise(map(series.at, marks))))

    parts = {process: least(process.growth) if process.growth else 0 for process in job.members}
    return parts if explains(sum(parts.values()), least(job.growth.measured)) else {}


def victims(
    job: Job,
    allowed: Collection[Process],
    since: float,
    now: float,
    noise_bytes: int,
    reach: Reach = Reach.GROWERS,
    steady: Mapping[Process, float] = {},
) -> list[Process]:
    """The smallest part of the job that did the growing, with what it has started. Whoever grew most is first.

    Nobody, if the growth is in processes that are not `allowed`: ending the rest would free nothing.
    """
    grown = steady or {p: max(0, p.growth.since(since) if p.growth else 0) + _in_flight(p) for p in job.members}
    if 2 * sum(grown.get(process, 0) for process in allowed) < sum(grown.values()):
        return []
    ranked = sorted((p for p in job.growers(since) if p in allowed), key=lambda process: -grown[process])
    core = {process for member in job.members if member.gpu for process in (member, *member.ancestors())}
    helpers = [process for process in ranked if process not in core]
    # A server whose compilers did most of it stays, although it may have grown too.
    pool = helpers if 2 * sum(map(grown.__getitem__, helpers)) > sum(grown.values()) else ranked
    chosen = {process for process in pool if 8 * grown[process] >= grown[pool[0]]}
    # A fall's last stretch is too short for 16 compilers to have all run.
    names = {process.name for process in chosen - core}
    chosen |= {p for p in helpers if p.name in names and p.growth and p.growth.since(now - RECENT_S) >= noise_bytes}
    # The other ranks could only wait for the one that went. A job with no GPU may be all that a service has started.
    is_rank = any(p.gpu and p.details and "TORCHELASTIC_RUN_ID" in p.details.rank for p in chosen)
    if is_rank or (reach == Reach.JOB and core):
        return ranked
    if reach:
        chosen |= {next(itertools.filterfalse(is_shell, _above(process, job)), process) for process in chosen}
    return [process for process in ranked if chosen & {process, *_above(process, job)}]


def _in_flight(process: Process) -> int:
    return process.gpu.account.in_flight if process.gpu else 0


def _above(process: Process, job: Job) -> list[Process]:
    return list(itertools.takewhile(lambda ancestor: ancestor.job is job, process.ancestors()))


def obstacle(job: Job, chosen: Sequence[Process], may_stop: bool, any_job: bool, in_scope: bool) -> Reason | None:
    """Say why the job cannot be stopped. Return None if it can."""
    if not may_stop:
        return Reason.STOPPING_IS_OFF
    if not job.holds_gpu and not any_job:
        return Reason.HOLDS_NO_GPU
    if not chosen:
        return Reason.PROTECTED if in_scope else Reason.OUT_OF_SCOPE
    return None
