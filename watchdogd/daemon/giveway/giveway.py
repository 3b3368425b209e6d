"""Has other jobs make room for a held call, one step at a time. The gate keeps judging the call meanwhile.

rules.py chooses who gives way, and asking.py does the asking. A job that is ended goes on to ending/terminator.py.
"""

import asyncio
import math
import time
from collections.abc import Coroutine
from typing import Any

from watchdogd.base import tasks
from watchdogd.config.values import PRIORITIES
from watchdogd.daemon.ending.rank_finder import RankFinder
from watchdogd.daemon.ending.terminator import Terminator
from watchdogd.daemon.giveway import rules
from watchdogd.daemon.giveway.asking import Asker
from watchdogd.daemon.giveway.request import RoomRequest, Wait
from watchdogd.daemon.giveway.rules import Neighbour
from watchdogd.daemon.idle.reminders import Reminders
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.host.model import Job, Process
from watchdogd.host.selectors import is_protected, priority

IDLE_FOR_S = 5.0  # longer than a training step waits for its data
_RETURNS_WITHIN_S = 2.0  # the pages of a process that has ended may take this long to show as available


class GiveWay:
    def __init__(
        self,
        mode: Mode,
        view: HostView,
        incidents: Incidents,
        terminator: Terminator,
        ranks: RankFinder,
        reminders: Reminders,
    ) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._terminator = terminator
        self._ranks = ranks
        self._reminders = reminders
        self._asker = Asker(mode, view, incidents)
        self._steps: dict[Job, asyncio.Future[None]] = {}  # those under way
        self._reported: set[Job] = set()  # in a dry run
        self._returns_by = -math.inf  # until then, more memory may yet come back
        self.steps_done = 0
        self.asked_bytes = 0  # the most that all the asking so far can have freed

    async def is_making_room(self, request: RoomRequest, wait: Wait, evictable_bytes: int) -> bool:
        """Start the mildest step that is left, if all of them together would make the call fit.

        Return whether the call should wait. Nobody is ended for the `evictable_bytes` that swap and ZFS can give.
        """
        if not request.shortfalls or time.monotonic() >= wait.deadline:
            return False
        if not wait.for_jobs.isdisjoint(self._steps):
            return True
        steps_before = self.steps_done
        neighbours = await self._neighbours(request, wait)
        if self.steps_done != steps_before or not wait.is_held():
            return True  # the request is out of date

        beyond_eviction = request.less_on_host(evictable_bytes).shortfalls
        giving = [each for each in neighbours if each.job in self._steps and rules.could_help(each, request.shortfalls)]
        most = rules.offers(neighbours) | rules.everything_of([*rules.endable(neighbours), *giving])
        if not rules.is_enough(beyond_eviction, most):
            return bool(wait.for_jobs) and time.monotonic() < self._returns_by
        if giving:
            wait.for_jobs.update(neighbour.job for neighbour in giving)
            return True
        return self._start_mildest_step(request, wait, neighbours, rules.victims(neighbours, beyond_eviction))

    def _start_mildest_step(
        self, request: RoomRequest, wait: Wait, neighbours: list[Neighbour], victims: list[Neighbour]
    ) -> bool:
        asking_s = wait.deadline - time.monotonic()
        if victims:
            asking_s -= self._ending_s()
        asked = rules.next_to_ask(neighbours, request.shortfalls) if asking_s > 0 else None
        if asked and asked.cache_bytes:
            self.asked_bytes += asked.cache_bytes
            self._start(asked, wait, self._asker.empty_cache(asked.job, request.process))
        elif self._can_help_itself(request, wait):
            return False
        elif asked:
            self._start(asked, wait, self._run_command(asked, request, asking_s))
        elif not self._is_memory_on_its_way():
            for victim in victims:
                self._start(victim, wait, self._end(victim, request, wait))
        return bool(asked or victims)

    def would_end_jobs(self, request: RoomRequest) -> bool:
        """Tell whether ending jobs of lower rank would make the call fit."""
        return bool(rules.victims(self._rank_jobs(request, Wait()), request.shortfalls))

    def endable_bytes(self, request: RoomRequest) -> int:
        """Return the RAM that ending every job of lower rank, and under no guarantee, would give."""
        lower = rules.endable(self._rank_jobs(request, Wait()))
        return sum(neighbour.ram_bytes for neighbour in lower if not neighbour.surplus)

    async def would_make_room(self, request: RoomRequest) -> bool:
        """Tell whether others would have given way in a dry run, and report those that would have been ended."""
        neighbours = await self._neighbours(request, Wait())
        if rules.is_enough(request.shortfalls, rules.offers(neighbours)):
            return True
        victims = rules.victims(neighbours, request.shortfalls)
        self._reported = {job for job in self._reported if job.root.alive}
        for victim in victims:
            if victim.job not in self._reported:
                self._reported.add(victim.job)
                outcome = facts.WouldHave("stopped", self._mode.why_not_acting)
                incident = self._open_incident(victim, request, math.inf, is_dry_run=True)
                self._incidents.conclude(incident, outcome)
        return bool(victims)

    # Who could give way.

    async def _neighbours(self, request: RoomRequest, wait: Wait) -> list[Neighbour]:
        """List the jobs that could give way, and find out which of them are idle."""
        neighbours = self._rank_jobs(request, wait)
        if not neighbours or any(neighbour.job in self._steps for neighbour in neighbours):
            return neighbours
        if len(rules.endable(neighbours)) > 1:
            await self._ranks.read()
        self._view.refresh()
        idle = await self._reminders.idle_among([neighbour.job for neighbour in neighbours], IDLE_FOR_S)
        return [neighbour._replace(is_idle=neighbour.job in idle) for neighbour in self._rank_jobs(request, wait)]

    def _rank_jobs(self, request: RoomRequest, wait: Wait) -> list[Neighbour]:
        """List the other jobs that rank below the call, or that are its equals and can be asked."""
        own_level = self._level(request.process)
        neighbours = []
        for job in self._view.jobs:
            holders = _gpu_users(job)
            surplus = request.surpluses.get(job)
            if not holders or job is request.process.job or (surplus and surplus.bytes <= 0):
                continue
            level = max(map(self._level, holders))
            shares_guarantee = any(holder in request.same_guarantee for holder in holders)
            is_lower = level < own_level or (bool(request.guarantee) and not shares_guarantee)
            if not is_lower and level > own_level:
                continue
            if neighbour := self._describe(Neighbour(job, 0, level, is_lower, surplus=surplus), wait):
                neighbours.append(neighbour)
        return neighbours

    def _describe(self, neighbour: Neighbour, wait: Wait) -> Neighbour | None:
        """Fill in the ways in which a job could give way. Return None if it has none."""
        job = neighbour.job
        holders = _gpu_users(job)
        cache_bytes = self._asker.cache_to_ask_for(job, wait.since)
        release = self._asker.command_to_run(job, wait.since)
        has_way = neighbour.is_lower or cache_bytes or release or job in self._steps
        if not has_way or not self._terminator.may_signal(holders[0].pid):
            return None
        is_kept = any(is_protected(holder, self._mode.config.protected) for holder in holders)
        if is_kept and not neighbour.is_lower:
            cache_bytes = 0  # a server needs it for its next request, and an equal would not give it back
        is_ending = any(holder.is_ending for holder in holders)
        may_end = self._view.thresholds.may_stop and not (is_kept or is_ending or wait.only_asks)
        if may_end and neighbour.is_lower:
            neighbour = neighbour._replace(takes_along=self._jobs_going_with(holders))
        return neighbour._replace(ram_bytes=_ram_bytes(job), may_end=may_end, cache_bytes=cache_bytes, release=release)

    def _jobs_going_with(self, holders: list[Process]) -> frozenset[Job]:
        """Find the jobs whose GPU processes would all be ended with these, as ranks of the same run."""
        ranks = set(self._ranks.going_with(holders))
        return frozenset(rank.job for rank in ranks if rank.job and ranks.issuperset(_gpu_users(rank.job)))

    def _level(self, process: Process) -> int:
        return PRIORITIES.index(priority(process, self._mode.config.priorities))

    def _can_help_itself(self, request: RoomRequest, wait: Wait) -> bool:
        """Tell whether the caller's own cache would do. torch answers a refusal by emptying that, and asks again."""
        job = request.process.job
        link = self._incidents.shim_of(request.process)
        if request.guarantee or wait.is_retry or not job or not link:
            return False
        return rules.is_enough(request.shortfalls, {Neighbour(job, _ram_bytes(job)): link.cache_bytes})

    def _ending_s(self) -> float:
        config = self._mode.config
        return config.stack_deadline_s + config.stop_grace_s + _RETURNS_WITHIN_S

    def _is_memory_on_its_way(self) -> bool:
        """Tell whether a job that gave way, an orphan or a stopped job is about to give memory back."""
        now = time.monotonic()
        if now < self._returns_by or any(not job.gpu_bytes for job in self._steps):
            return True
        is_recent = now < self._terminator.signalled_at + self._ending_s()
        return is_recent and any(process.is_ending for process in self._view.tracker.gpu_processes)

    # The steps.

    def _start(self, neighbour: Neighbour, wait: Wait, step: Coroutine[Any, Any, None]) -> None:
        def finish(_: object) -> None:
            del self._steps[neighbour.job]
            self.steps_done += 1

        wait.for_jobs.add(neighbour.job)
        self._steps[neighbour.job] = tasks.spawn(step)
        self._steps[neighbour.job].add_done_callback(finish)

    async def _run_command(self, neighbour: Neighbour, request: RoomRequest, within_s: float) -> None:
        assert neighbour.release
        held_bytes = neighbour.job.gpu_bytes
        self.asked_bytes += neighbour.all_bytes
        await self._asker.run_command(neighbour.job, neighbour.release, request.process, within_s)
        if neighbour.job.gpu_bytes < held_bytes:
            self._returns_by = time.monotonic() + _RETURNS_WITHIN_S

    async def _end(self, victim: Neighbour, request: RoomRequest, wait: Wait) -> None:
        """End a job's GPU processes in time for the call. A front end or a launcher is left to clean up."""
        holders = _gpu_users(victim.job)
        incident = self._open_incident(victim, request, (wait.deadline - time.monotonic()) / 2)
        await incident.gathered
        if not wait.is_held():
            incident.downgrade_to_warning()
            self._incidents.cancel_notice(incident.process or holders[0])
            self._incidents.conclude_quietly(incident, facts.NotStopped(facts.Reason.CALL_HAS_GONE))
            return
        # Telling its owner takes time too, so the SIGKILL goes by the clock and not by a shorter grace period.
        time_to_kill = tasks.Latch()
        tasks.later(wait.deadline - _RETURNS_WITHIN_S - time.monotonic(), time_to_kill.set)
        termination = await self._terminator.terminate(incident, holders, self._mode.config.stop_grace_s, time_to_kill)
        await tasks.within(math.inf, termination.over, termination.stuck)
        self._returns_by = time.monotonic() + _RETURNS_WITHIN_S

    def _open_incident(
        self, victim: Neighbour, request: RoomRequest, stacks_within_s: float, is_dry_run: bool = False
    ) -> OpenIncident:
        holder = victim.job.largest_holder
        cause = facts.GaveWay(
            who=holder.label,
            held_bytes=victim.job.gpu_bytes,
            level=PRIORITIES[victim.level],
            to=request.process.label,
            needed_bytes=request.size_bytes,
            to_level=PRIORITIES[self._level(request.process)],
            guarantee=request.guarantee,
        )
        draft = self._incidents.draft("stopped", holder, cause, is_dry_run=is_dry_run)
        deadline_s = min(self._mode.config.stack_deadline_s, stacks_within_s)
        return self._incidents.open(draft, depth=Depth.OUTSIDE, deadline_s=deadline_s)


def _gpu_users(job: Job) -> list[Process]:
    return [member for member in job.members if member.gpu]


def _ram_bytes(job: Job) -> int:
    """Sum the RAM of a job's GPU processes and their descendants."""
    holders = set(_gpu_users(job))
    going = [member for member in job.members if member in holders or holders.intersection(member.ancestors())]
    return sum(member.footprint.total for member in going if member.footprint)
