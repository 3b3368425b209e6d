"""Whether a job is working, and whether its idling deserves a reminder."""

from collections.abc import Mapping
from typing import NamedTuple

from watchdogd.config import Config
from watchdogd.host.model import Job, Process
from watchdogd.host.selectors import is_protected

# Of one core. Feeding a GPU or spinning on it takes far more, and a runtime's heartbeats should take less.
_WORKING_SHARE = 0.01


class Effort(NamedTuple):
    """A job's running totals."""

    at: float
    cpu_s: Mapping[Process, float]
    calls: int  # to the driver's allocators


def has_worked(earlier: Effort, later: Effort) -> bool:
    """By process, so that one that ends does not take the others' work with it."""
    spent_s = sum(cpu_s - earlier.cpu_s.get(process, 0) for process, cpu_s in later.cpu_s.items())
    return later.calls != earlier.calls or spent_s > _WORKING_SHARE * (later.at - earlier.at)


def deserves_reminder(job: Job, config: Config, total_bytes: int) -> bool:
    """A protected job is meant to stay, as a server that waits for requests is."""
    if config.idle_after_s is None or (job.idle_s or 0) < config.idle_after_s:
        return False
    unprotected = (process for process in job.members if not is_protected(process, config.protected))
    return sum(process.gpu_bytes for process in unprotected) >= config.idle_min_size.of(total_bytes)
