"""Has other jobs make room for a held call, one step at a time. The gate judges the call again after each.

rules.py chooses who gives way, and asking.py does the asking. A job that is ended goes on to ending/terminator.py.
"""

import asyncio
import math
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from watchdogd.base import tasks
from watchdogd.config.values import PRIORITIES
from watchdogd.daemon.ending.terminator import Terminator
from watchdogd.daemon.giveway import rules
from watchdogd.daemon.giveway.asking import Asker
from watchdogd.daemon.giveway.rules import Neighbour, Shortfall
from watchdogd.daemon.idle.reminders import Reminders
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.host.model import Job, Process
from watchdogd.host.selectors import first_rule, is_protected, priority

IDLE_FOR_S = 5.0  # longer than a training step waits for its data
_RETURNS_WITHIN_S = 2.0  # the pages of a process that has ended may take this long to show as available
_LONGEST_ENDING_S = 60.0


class Plea(NamedTuple):
    """A call that does not fit, and the rank that it has."""

    process: Process
    size_bytes: int
    shortfalls: Sequence[Shortfall]
    guarantee: str = ""  # the one that covers the call, if any. That outranks every priority.
    fellows: Collection[Process] = ()  # under the caller's own guarantee, where only priority counts
    guaranteed: Collection[Job] = ()  # the jobs that are within other guarantees
    is_retry: bool = False


class GiveWay:
    def __init__(
        self, mode: Mode, view: HostView, incidents: Incidents, terminator: Terminator, reminders: Reminders
    ) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._terminator = terminator
        self._reminders = reminders
        self._asker = Asker(view, incidents)
        self._step: asyncio.Future[None] | None = None  # one at a time, since it may make room for other calls too
        self._reported: set[Job] = set()  # in a dry run
        self.acted_at = -math.inf
        self.returns_by = -math.inf  # until then, more memory may yet come back

    async def take_step(self, plea: Plea, evictable_bytes: int, deadline: float) -> bool:
        """Take the mildest step that is left, if all of them together would make the call fit. Return False if not.

        Nobody is ended for what swap and ZFS's cache can give, which is `evictable_bytes` of the host.
        """
        neighbours = await self._neighbours(plea)
        if not neighbours:
            return False
        if not self._step or self._step.done():
            step = self._start_step(plea, neighbours, evictable_bytes)
            if not step:
                return False
            self._step = step
        await tasks.within(deadline - time.monotonic(), self._step)
        self.acted_at = time.monotonic()
        return True

    def _start_step(self, plea: Plea, neighbours: list[Neighbour], evictable_bytes: int) -> asyncio.Future[None] | None:
        shortfalls = _after_eviction(plea.shortfalls, evictable_bytes)
        most = rules.offers(neighbours) | rules.everything_of(rules.endable(neighbours))
        if not rules.is_enough(shortfalls, most):
            return None
        asked = rules.next_to_ask(neighbours, plea.shortfalls)
        if asked and asked.cache_bytes:
            return tasks.spawn(self._asker.empty_cache(asked.job, plea.process))
        if self._can_help_itself(plea):
            return None
        if asked:
            return tasks.spawn(self._run_command(asked, plea))
        victims = rules.victims(neighbours, shortfalls)
        return tasks.spawn(self._end(victims, plea)) if victims else None

    async def would_make_room(self, plea: Plea) -> bool:
        """Tell whether others would have given way in a dry run, and report those that would have been ended."""
        neighbours = await self._neighbours(plea)
        if rules.is_enough(plea.shortfalls, rules.offers(neighbours)):
            return True
        victims = rules.victims(neighbours, plea.shortfalls)
        self._reported = {job for job in self._reported if job.root.alive}
        for victim in victims:
            if victim.job not in self._reported:
                self._reported.add(victim.job)
                outcome = facts.WouldHave("stopped", self._mode.why_not_acting)
                self._incidents.conclude(self._open_incident(victim, plea), outcome)
        return bool(victims)

    def endable_bytes(self, plea: Plea) -> int:
        """Return the RAM that ending every job of lower rank would give."""
        return sum(neighbour.job.host_bytes for neighbour in rules.endable(self._rank_jobs(plea)))

    def _can_help_itself(self, plea: Plea) -> bool:
        """Tell whether the caller's own cache would do. torch answers a refusal by emptying that, and asks again."""
        job = plea.process.job
        if plea.guarantee or plea.is_retry or not job:
            return False
        link = self._incidents.shim_of(plea.process)
        return link is not None and rules.is_enough(plea.shortfalls, {job: link.cache_bytes})

    async def _neighbours(self, plea: Plea) -> list[Neighbour]:
        """List the jobs that could give way, and find out which of them are idle."""
        neighbours = [each for each in self._rank_jobs(plea) if each.is_lower or each.cache_bytes or each.release]
        if not neighbours:
            return []
        self._view.refresh()
        idle = await self._reminders.idle_among([neighbour.job for neighbour in neighbours], IDLE_FOR_S)
        # Ranked again, since another call's step may have ended meanwhile.
        return [neighbour._replace(is_idle=neighbour.job in idle) for neighbour in self._rank_jobs(plea)]

    def _rank_jobs(self, plea: Plea) -> list[Neighbour]:
        own_level = self._level(plea.process)
        neighbours = []
        for job in self._view.jobs:
            holders = _gpu_users(job)
            if not job.gpu_bytes or job is plea.process.job or job in plea.guaranteed:
                continue
            level = max(map(self._level, holders), default=0)
            is_fellow = any(holder in plea.fellows for holder in holders)
            is_lower = level < own_level or (bool(plea.guarantee) and not is_fellow)
            if is_lower or level == own_level:
                neighbours.append(self._describe(job, holders, level, is_lower))
        return neighbours

    def _describe(self, job: Job, holders: list[Process], level: int, is_lower: bool) -> Neighbour:
        config = self._mode.config
        cache_bytes = self._asker.cache_bytes(job)
        matching = (first_rule(config.releases, holder) for holder in holders)
        release = next(filter(None, matching), None)
        if not (is_lower or cache_bytes or release) or not self._terminator.may_signal(holders[0].pid):
            return Neighbour(job, level, is_lower=False, may_end=False, cache_bytes=0, release=None)
        # A protected server needs its cache for its next request, and an equal would not give that memory back.
        keeps_cache = not is_lower and any(is_protected(holder, config.protected) for holder in holders)
        if keeps_cache or not config.reclaim or not self._asker.may_empty_cache(job):
            cache_bytes = 0
        if not self._asker.may_run_command(job):
            release = None
        # One that has outlived SIGKILL gives nothing.
        may_end = all(self._terminator.may_end(holder) and not holder.is_ending for holder in holders)
        return Neighbour(job, level, is_lower, may_end and self._view.thresholds.may_stop, cache_bytes, release)

    def _level(self, process: Process) -> int:
        return PRIORITIES.index(priority(process, self._mode.config.priorities))

    async def _run_command(self, neighbour: Neighbour, plea: Plea) -> None:
        assert neighbour.release
        held_bytes = neighbour.job.gpu_bytes
        await self._asker.run_command(neighbour.job, neighbour.release, plea.process)
        if neighbour.job.gpu_bytes < held_bytes:
            self.returns_by = time.monotonic() + _RETURNS_WITHIN_S

    async def _end(self, victims: list[Neighbour], plea: Plea) -> None:
        """End the jobs together, and wait until they have gone."""
        endings = [tasks.spawn(self._end_one(victim, plea)) for victim in victims]
        for ending in endings:
            await ending
        self.returns_by = time.monotonic() + _RETURNS_WITHIN_S

    async def _end_one(self, victim: Neighbour, plea: Plea) -> None:
        """End the processes of a job that use the GPU. A server's front end or a launcher is left to clean up."""
        holders = _gpu_users(victim.job)
        incident = self._open_incident(victim, plea)
        await incident.gathered
        termination = await self._terminator.terminate(incident, holders, self._mode.config.stop_grace_s)
        await tasks.within(_LONGEST_ENDING_S, termination.over, termination.stuck)

    def _open_incident(self, victim: Neighbour, plea: Plea) -> OpenIncident:
        holder = max(victim.job.members, key=lambda member: member.gpu_bytes)
        cause = facts.GaveWay(
            who=holder.label,
            held_bytes=victim.job.gpu_bytes,
            level=PRIORITIES[victim.level],
            to=plea.process.label,
            needed_bytes=plea.size_bytes,
            to_level=PRIORITIES[self._level(plea.process)],
            guarantee=plea.guarantee,
        )
        draft = self._incidents.draft("stopped", holder, cause)
        return self._incidents.open(draft, depth=Depth.OUTSIDE, deadline_s=self._mode.config.stack_deadline_s)


def _gpu_users(job: Job) -> list[Process]:
    return [member for member in job.members if member.gpu]


def _after_eviction(shortfalls: Sequence[Shortfall], evictable_bytes: int) -> list[Shortfall]:
    """Take what eviction can give off the host's shortfall. It does nothing for a limit."""
    return [Shortfall(each.bytes - evictable_bytes) if each.processes is None else each for each in shortfalls]
