"""Turns the judge's rulings into the facts of a stop or a shortage."""

from watchdogd.daemon.stop.blame import RANKS, StopVerdict, Suspect
from watchdogd.daemon.stop.judge import Ruling
from watchdogd.evidence import facts
from watchdogd.host.model import Job, Process

_MOST_CANDIDATES = 8  # a shortage keeps the stacks of each


def of_shortage(ruling: Ruling, available_bytes: int, unheld: facts.UnheldRam | None) -> facts.Shortage:
    """Describe how low the host is, and the suspects in their order."""
    victim = ruling.verdict.victim if ruling.verdict else None
    jobs = [suspect for suspect in ruling.choice.ranking if suspect.job]
    listed = [suspect for place, suspect in enumerate(jobs) if place < _MOST_CANDIDATES or suspect.job is victim]
    return facts.Shortage(
        available_bytes=available_bytes,
        stalled=ruling.fall.is_stall,
        fall_bytes=ruling.fall.bytes,
        candidates=[_candidate(suspect.job, suspect) for suspect in listed if suspect.job],
        unseen_bytes=sum(suspect.recent.bytes for suspect in ruling.choice.ranking if not suspect.job),
        unheld=unheld,
    )


def of_blame(grower: Process, verdict: StopVerdict, shortage: facts.Shortage, waited_s: float) -> facts.Blamed:
    """Describe why a job is the victim."""
    job = verdict.victim
    cause = verdict.cause.job or job
    return facts.Blamed(
        shortage=shortage,
        who=grower.label,
        job="" if grower in (job.root, job.command) else job.label,
        cause=_candidate(cause, verdict.cause),
        is_outranked=cause is not job,
        is_for_a_load=verdict.is_for_a_load,
        grounds=verdict.grounds,
        waited_s=waited_s,
    )


def _candidate(job: Job, suspect: Suspect) -> facts.Candidate:
    continuing = suspect.continuing
    return facts.Candidate(
        job=job.root.pid,
        name=job.name,
        label=job.label,
        standing=RANKS[suspect.standing.rank],
        may_end=suspect.standing.may_end,
        host_bytes=job.host_bytes,
        past_peak_bytes=continuing.bytes,
        past_peak_s=round(continuing.until - continuing.since, 2),
        recent_bytes=suspect.recent.bytes,
        grown_bytes=suspect.taken_bytes,
        was_refused=continuing.bytes > 0 and continuing.until == job.refused_growth.until,
        found_by_pausing=suspect.is_found_by_pausing,
    )
