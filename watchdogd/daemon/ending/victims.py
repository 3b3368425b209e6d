"""Chooses which of a blamed job's processes to end, and says what stands in the way. terminator.py ends them."""

import enum
import itertools
from collections.abc import Collection, Mapping, Sequence

from watchdogd.daemon.view.trend import RECENT_S, is_over_half_of
from watchdogd.evidence.facts import Reason
from watchdogd.host.model import Job, Process, Run
from watchdogd.host.roles import is_shell
from watchdogd.host.series import Series

# A process that grew by less than this share of the largest grower's growth is a bystander.
_GROWER_SHARE = 1 / 8


class Reach(enum.IntEnum):
    """How much of a job goes. Each is tried only when the one before has not cured the shortage."""

    GROWERS = 0
    STARTERS = 1  # also the process that started the growers, since it has started more
    JOB = 2


def victims(
    job: Job,
    allowed: Collection[Process],
    since: float,
    now: float,
    noise_bytes: int,
    reach: Reach = Reach.GROWERS,
    steady: Mapping[Process, float] = {},
) -> list[Process]:
    """Choose the smallest part of the job that did the growing, with its descendants. The largest grower is first.

    Choose nobody if most growth is in processes that are not `allowed`: ending the rest would free nothing.
    `steady`, from `_steady_growers`, takes the place of the growth since `since`.
    """
    grown = steady or {member: _grown_bytes(member, since) for member in job.members}
    allowed_bytes = sum(grown.get(process, 0) for process in allowed)
    if 2 * allowed_bytes < sum(grown.values()):
        return []
    ranked = [process for process in job.growers(since) if process in allowed]
    ranked.sort(key=lambda process: -grown[process])
    core = _gpu_users_and_ancestors(job)
    helpers = [process for process in ranked if process not in core]
    chosen = _main_growers(ranked, helpers, grown)

    # A fall's last stretch is too short for 16 compilers to have all run, so those of the same name go too.
    names = {process.name for process in chosen - core}
    for helper in helpers:
        if helper.name in names and helper.growth and helper.growth.change_since(now - RECENT_S) >= noise_bytes:
            chosen.add(helper)

    if reach == Reach.JOB and core:  # a job with no GPU may be all that a service has started, so it never goes whole
        return ranked
    if reach != Reach.GROWERS:
        chosen |= {_starter(process, job) for process in chosen}
    return [process for process in ranked if process in chosen or chosen.intersection(_ancestors_in(job, process))]


def victims_of_run(
    job: Job, allowed: Collection[Process], run: Run, now: float, noise_bytes: int, reach: Reach = Reach.GROWERS
) -> list[Process]:
    """Choose the processes behind a run of growth: those that grew all through it, or else in its last third."""
    last_third_from = run.until - (run.until - run.since) / 3
    steady = _steady_growers(job, run.since, run.until)
    return victims(job, allowed, last_third_from, now, noise_bytes, reach, steady)


def _grown_bytes(process: Process, since: float) -> float:
    """Return a process's growth, with what its calls to the driver are taking at this moment."""
    grown = max(0, process.growth.change_since(since)) if process.growth else 0
    in_flight = process.gpu.account.in_flight if process.gpu else 0
    return grown + in_flight


def _gpu_users_and_ancestors(job: Job) -> set[Process]:
    found = set()
    for member in job.members:
        if member.gpu:
            found.add(member)
            found.update(member.ancestors())
    return found


def _main_growers(ranked: list[Process], helpers: list[Process], grown: Mapping[Process, float]) -> set[Process]:
    """Pick those that grew nearly as much as any. A server whose compilers did most of the growing stays."""
    helpers_bytes = sum(grown[helper] for helper in helpers)
    candidates = helpers if 2 * helpers_bytes > sum(grown.values()) else ranked
    if not candidates:
        return set()
    least_bytes = grown[candidates[0]] * _GROWER_SHARE
    return {process for process in candidates if grown[process] >= least_bytes}


def _starter(process: Process, job: Job) -> Process:
    """Return the nearest ancestor in the job that is not a shell, or else the process itself."""
    for ancestor in _ancestors_in(job, process):
        if not is_shell(ancestor):
            return ancestor
    return process


def _ancestors_in(job: Job, process: Process) -> list[Process]:
    return list(itertools.takewhile(lambda ancestor: ancestor.job is job, process.ancestors()))


def _steady_growers(job: Job, since: float, until: float) -> dict[Process, float]:
    """Measure each member's part in a slow leak. Return nothing if members that come and go did most of it.

    A part is the least growth in any third of the period, so a load that happens once adds nothing to it.
    """
    moments = [since + (until - since) * third / 3 for third in range(4)]

    def least_growth(series: Series) -> float:
        sizes = [series.at(moment) for moment in moments]
        rises = [later - earlier for earlier, later in itertools.pairwise(sizes)]
        return max(0, min(rises))

    parts = {member: least_growth(member.growth) if member.growth else 0 for member in job.members}
    if is_over_half_of(sum(parts.values()), least_growth(job.growth.measured)):
        return parts
    return {}


def obstacle(job: Job, chosen: Sequence[Process], may_stop: bool, any_job: bool, in_scope: bool) -> Reason | None:
    """Say why the job cannot be stopped. Return None if it can."""
    if not may_stop:
        return Reason.STOPPING_IS_OFF
    if not job.holds_gpu and not any_job:
        return Reason.HOLDS_NO_GPU
    if not chosen:
        return Reason.PROTECTED if in_scope else Reason.OUT_OF_SCOPE
    return None
