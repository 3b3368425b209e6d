"""What the operator's settings mean for a job in a shortage: whether it may be ended, and its rank."""

from watchdogd.config.values import PRIORITIES
from watchdogd.daemon.ending.terminator import Terminator
from watchdogd.daemon.ending.victims import obstacle, victims, victims_of_run
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.stop.blame import RANKS, Standing, largest, runs
from watchdogd.daemon.view.trend import RECENT_S
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.facts import Reason
from watchdogd.host.model import Job, Process
from watchdogd.host.selectors import first_rule, priority

_KEPT_FOR_S = 0.25


class Standings:
    """Works out each job's standing, and keeps it for a moment, since a shortage asks on every pass."""

    def __init__(self, mode: Mode, view: HostView, terminator: Terminator) -> None:
        self._mode = mode
        self._view = view
        self._terminator = terminator
        self._known: dict[Job, Standing] = {}
        self._known_at = 0.0
        self._config = mode.config

    def of(self, now: float, job: Job) -> Standing:
        if now - self._known_at > _KEPT_FOR_S or self._config is not self._mode.config:
            self._known = {}
            self._known_at = now
            self._config = self._mode.config
        if job not in self._known:
            self._known[job] = Standing(self.obstacle(now, job) is None, self._rank(now, job))
        return self._known[job]

    def endable_members(self, job: Job) -> list[Process]:
        """List the members that may be paused or ended, and are not ending already."""
        return [member for member in job.members if not member.is_ending and self._terminator.may_end(member)]

    def endable_growers(self, now: float, job: Job) -> list[Process]:
        """List the members behind the job's latest growth. There are none if most of it is in those that must stay."""
        allowed = set(self.endable_members(job))
        noise_bytes = self._view.thresholds.noise_bytes
        if job.growth.measured.change_since(now - RECENT_S) < noise_bytes:
            earlier = largest([job.refused_growth, *runs(job.growth.peaks, now)])
            if earlier.bytes:
                return victims_of_run(job, allowed, earlier, now, noise_bytes)
        return victims(job, allowed, now - RECENT_S, now, noise_bytes)

    def obstacle(self, now: float, job: Job) -> Reason | None:
        """Say why the part of the job that is growing cannot be stopped. Return None if it can."""
        growers = self.endable_growers(now, job)
        in_scope = self._terminator.may_signal(job.root.pid)
        return obstacle(job, growers, self._view.thresholds.may_stop, self._mode.config.stop_any_job, in_scope)

    def _rank(self, now: float, job: Job) -> int:
        if self._is_within_guarantee(now, job):
            return RANKS.index("guaranteed")
        holders = [member for member in job.members if member.gpu] or [job.root]
        return max(PRIORITIES.index(priority(holder, self._mode.config.priorities)) for holder in holders)

    def _is_within_guarantee(self, now: float, job: Job) -> bool:
        """Tell whether a guarantee covers its owners' GPU memory, and the ordinary memory that this one is gaining."""
        rules = self._mode.config.guarantees
        rule = first_rule(rules, job.largest_holder)
        if not rule:
            return False
        owners = [process for process in self._view.tracker.gpu_processes if first_rule(rules, process) is rule]
        run = largest(runs(job.growth.peaks, now))
        gained_bytes = max(0, job.growth.anonymous.change_since(run.since)) if run.bytes else 0
        return sum(owner.gpu_bytes for owner in owners) + gained_bytes <= rule.size.of(self._view.host.total)
