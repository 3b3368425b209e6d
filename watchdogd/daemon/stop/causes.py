"""Turns the judge's decisions into the facts of a stop or a shortage."""

from watchdogd.daemon.stop.judge import Decision
from watchdogd.evidence import facts
from watchdogd.host.model import Job, Process

_SHORTEST_GROWTH_S = 0.001  # so that a rate can be given


def of_shortage(decision: Decision, available_bytes: int, unheld: facts.UnheldRam | None) -> facts.Shortage:
    """Describe how low the host is, and which jobs grew in the last stretch of its fall."""
    return facts.Shortage(
        available_bytes=available_bytes,
        stalled=decision.stalled,
        fall_bytes=decision.fall_bytes,
        candidates=[facts.Candidate(job.root.pid, job.name, job.label, size) for job, size in decision.candidates],
        unheld=unheld,
    )


def of_blame(job: Job, grower: Process, decision: Decision, shortage: facts.Shortage, now: float) -> facts.Blamed:
    """Describe why a job is blamed. One that the gate refused is described by its growth up to the refusal."""
    grew_until = now
    was_refused = False
    if job.growth_at_refusal and job.growth_at_refusal.run.since == decision.since:
        grew_until = job.growth_at_refusal.run.until
        was_refused = True
    took_s = max(grew_until - decision.since, _SHORTEST_GROWTH_S)
    return facts.Blamed(
        shortage=shortage,
        who=grower.label,
        job=_label_if_other(job, grower),
        is_certain=not decision.unclear,
        grown_bytes=decision.grown_bytes,
        took_s=took_s,
        job_bytes=job.host_bytes,
        bytes_per_s=int(decision.grown_bytes / took_s or decision.bytes_per_s),
        was_refused=was_refused,
        found_by_pausing=bool(decision.bytes_per_s) and not decision.grown_bytes,
        also_growing=[other.label for other in decision.also_growing],
    )


def _label_if_other(job: Job, process: Process) -> str:
    """Label the job, unless it is known by this very process."""
    return "" if process in (job.root, job.command) else job.label
