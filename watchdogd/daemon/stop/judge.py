"""Follows a shortage from the first pause to its verdict. It only reads figures, and never acts.

falls.py says when the host is at its floor, and who is taking the last of the memory. Those jobs are paused, which
saves the host. blame.py then chooses the victim. While it has rivals, they all wait: a load that is over fades from
the figures, a leak takes its next step, or memory comes back.

The lower the host goes, the less is waited for. Below half of the floor a fall `is_critical`, and every job that may
be ended is paused. Below a quarter it `leaves_no_time`, and the likeliest cause is ended in spite of its rivals.

On each pass `StopJudge.observe` looks for a fall, and opens a `_Shortage` at the first. `StopJudge.rule` comes next.
An ordinary stop then needs only the shortage's `rule`, `_suspect` and `_verdict`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from watchdogd.daemon.stop.blame import (
    Choice,
    Standing,
    StopVerdict,
    Suspect,
    choose,
    goes_on,
    largest,
    largest_kept,
    runs,
    victim_for,
    with_loads,
)
from watchdogd.daemon.stop.falls import SETTLE_S, Fall, Falls, UnseenGrowth, main_takers
from watchdogd.daemon.stop.unseen import PastInquiries, UnseenMemory
from watchdogd.daemon.view.trend import Trend
from watchdogd.evidence.facts import Grounds
from watchdogd.host.model import NO_RUN, Job, Run
from watchdogd.host.series import Series


class Scene(NamedTuple):
    """What the judge is told on each pass."""

    now: float
    jobs: Sequence[Job]
    is_gate_armed: bool  # it then deals with the growth that the probes count
    standing_of: Callable[[Job], Standing]
    measure_work: Callable[[], Mapping[Job, float]]  # the share of a core that each job has just used
    longest_pause_s: float
    are_still: Callable[[], bool]  # whether the paused jobs have stopped
    may_pause: bool = True


class Ruling(NamedTuple):
    """The state of a shortage on one pass."""

    opened_at: float
    fall: Fall  # the latest
    choice: Choice
    paused: list[Job]
    verdict: StopVerdict | None
    is_over: bool


@dataclass
class _Evidence:
    """What outlasts a `resume` or a lull, until the reserve is back or a job has been stopped."""

    continuing: dict[Job | None, Run] = field(default_factory=dict)  # or growth that a pause has ended would fade
    inquiries: PastInquiries = field(default_factory=PastInquiries)


class StopJudge:
    """Says on each pass who is paused, and who is to be ended."""

    def __init__(self, trend: Trend) -> None:
        self._trend = trend
        self.falls = Falls(trend)
        self._shortage: _Shortage | None = None
        self._evidence = _Evidence()

    def observe(self, scene: Scene) -> list[Job]:
        """Look for a new fall, and return the jobs that must be paused for it at once, whatever the ruling."""
        self.falls.observe(scene.now, scene.jobs)
        available_bytes = self._trend.level.available
        if available_bytes >= self._trend.thresholds.reserve_bytes:
            self._shortage = None
            self._evidence = _Evidence()
        elif self._shortage and self._shortage.has_eased():
            self.let_go(scene.now)
        self._evidence.inquiries.follow(available_bytes)
        fall = self.falls.find(scene.now, scene.jobs, scene.is_gate_armed)
        if not fall:
            return []
        if not self._shortage:
            self._shortage = _Shortage(self._trend, self.falls.unseen, self._evidence, fall, scene)
        self._shortage.record(fall)
        return self._shortage.paused_at_once(scene)

    def rule(self, scene: Scene) -> Ruling | None:
        """Return the state of the shortage, or None if there is none."""
        if not self._shortage:
            return None
        ruling = self._shortage.rule(scene)
        if ruling.is_over:
            self._shortage = None
        return ruling

    def let_go(self, now: float) -> None:
        """Let all jobs run until the next fall."""
        self._shortage = None
        self.falls.count_from(now)

    def start_afresh(self, now: float) -> None:
        """Let all jobs run after a stop. None is blamed for it a second time, even if no memory has come back."""
        self.let_go(now)
        self._evidence = _Evidence()


class _Shortage:
    """One spell of pausing. Where a job is None, it stands for the memory that no job's figures show."""

    def __init__(self, trend: Trend, unseen: UnseenGrowth, evidence: _Evidence, fall: Fall, scene: Scene) -> None:
        self._trend = trend
        self._thresholds = trend.thresholds
        self._evidence = evidence
        self._opened_at = scene.now
        self._fall = fall
        self._takers: dict[Job | None, Run] = {}  # each with what it took just before it was paused
        work = scene.measure_work()  # now, before any job is paused
        self._unseen = UnseenMemory(trend, unseen, evidence.inquiries, work)

    def record(self, fall: Fall) -> None:
        """Add the jobs behind a new fall to the takers, who are paused."""
        self._fall = fall
        for taker, taken_bytes in fall.takers.items():
            if not fall.is_stall and self._may_run_on(taker):
                continue
            self._takers[taker] = Run(fall.since, fall.until, taken_bytes)
            if not taker:
                self._unseen.record_growth(fall.since)
        if None in fall.takers:
            self._unseen.record_fall()

    def has_eased(self) -> bool:
        """Tell whether enough memory has come back since the last fall for the jobs to run on, well above the floor."""
        margin_bytes = self._thresholds.margin_bytes
        above_floor_bytes = self._trend.level.available - self._thresholds.floor_bytes
        return min(above_floor_bytes, self._trend.available_with_swap.change_since(self._fall.until)) >= margin_bytes

    def rule(self, scene: Scene) -> Ruling:
        """Rank the suspects, decide whether one is to be ended now, and say who waits meanwhile."""
        unseen = self._unseen
        unseen.update(scene.now, scene.now - self._opened_at, scene.jobs, scene.are_still)
        self._find_late_takers(scene)
        choice = choose(self._suspects(scene), self._short_bytes, self._is_longest_pause_over(scene))
        verdict = self._verdict(choice, scene) or unseen.guess(scene.now, choice, self._fall, scene.are_still)
        if not verdict and unseen.needs_inquiry(choice, self._fall, self._takers):
            self._start_inquiry(choice, scene)
        paused = self._paused(choice) if scene.may_pause else []
        is_settled = not paused and not unseen.is_being_traced and scene.now - self._fall.until >= SETTLE_S
        is_only_a_stall = self._fall.is_stall and self._opened_at == scene.now  # a pause would hide it, not cure it
        if is_settled or is_only_a_stall or unseen.is_out_of_time:
            return Ruling(self._opened_at, self._fall, choice, [], verdict, is_over=True)
        return Ruling(self._opened_at, self._fall, choice, paused, verdict, is_over=False)

    @property
    def _short_bytes(self) -> int:
        """How much a victim must hold. A host can stall with its reserve intact."""
        if self._fall.is_stall:
            return self._fall.bytes
        return self._thresholds.reserve_bytes - self._trend.level.available

    @property
    def _has_plenty_available(self) -> bool:
        """Whether the host is above its warning level, so that the shortage can only be a stall."""
        return self._trend.level.available >= self._thresholds.warn_bytes

    def _is_longest_pause_over(self, scene: Scene) -> bool:
        return scene.now - self._opened_at >= scene.longest_pause_s

    # Who is paused.

    def paused_at_once(self, scene: Scene) -> list[Job]:
        """List the takers that may be paused. In a stall or an inquiry, that is left to the ruling."""
        if not scene.may_pause or self._fall.is_stall or self._unseen.is_being_traced:
            return []
        return [job for job in scene.jobs if job in self._takers and scene.standing_of(job).may_end]

    def _may_run_on(self, taker: Job | None) -> bool:
        """Tell whether a job has grown little past its earlier peak, and the host could bear all of that peak."""
        if taker:
            peaks, sizes = self._history(taker)
        else:
            peaks = sizes = self._unseen.size
        to_come_bytes = peaks.latest - sizes.latest + self._thresholds.noise_bytes  # a sample can miss the very top
        left_at_peak_bytes = self._trend.level.available - to_come_bytes
        grown_bytes = max(largest(runs(peaks, self._fall.until)).bytes, peaks.change_since(self._fall.since))
        little_bytes = self._thresholds.noise_bytes if self._fall.is_critical else self._thresholds.least_blamed_bytes
        return grown_bytes < little_bytes and left_at_peak_bytes > self._thresholds.critical_bytes

    def _paused(self, choice: Choice) -> list[Job]:
        """List the jobs that are taking the last of the memory, or all that may be ended if the host is critical."""
        endable = _endable_jobs(choice)
        held = {job for job in endable if job in self._takers or self._unseen.is_traced_to(job)}
        if held and self._fall.is_critical:
            held.update(endable)
        held = self._unseen.with_trials(held)
        return [job for job in endable if job in held]

    # The evidence against each.

    def _history(self, job: Job | None) -> tuple[Series, Series]:
        """Return a suspect's peaks and its sizes. Memory that nobody shows has no peak that it is known to need."""
        if job:
            return job.growth.peaks, job.growth.measured
        return self._unseen.without_dips, self._unseen.without_dips

    def _suspects(self, scene: Scene) -> list[Suspect]:
        """List the memory that no figure shows and every job, each with the evidence against it."""
        suspects = [self._suspect(job, scene) for job in (None, *scene.jobs)]
        if not self._has_plenty_available:
            suspects = with_loads(suspects, self._takers_fitted_at(), scene.now, self._thresholds.least_blamed_bytes)
        return self._unseen.charge_to_found(suspects)

    def _takers_fitted_at(self) -> float | None:
        """Find the last time at which a paused job first had all that it needs now. Return None if all need more.

        A server that reached 40 GiB at noon, and is paused on its way there again, fitted at noon. So whoever has
        loaded since noon has taken its room.
        """
        times = []
        for job, taken in self._takers.items():
            if job:
                peaks = job.growth.peaks
                reached_at = peaks.reached_at(peaks.latest - self._thresholds.noise_bytes)
                if reached_at < min(taken.since, self._opened_at):
                    times.append(reached_at)
        return max(times, default=None)

    def _suspect(self, job: Job | None, scene: Scene) -> Suspect:
        """Measure a job's steady growth, and remember what has been seen to go on."""
        peaks, sizes = self._history(job)
        taken = self._takers.get(job) or Run(self._fall.since, scene.now, 0)
        if self._has_plenty_available:  # in a mere stall, earlier growth has done no harm
            recent_runs = [taken]
            continuing_runs = [taken]
        else:
            recent_runs = list(runs(peaks, scene.now))
            continuing_runs = self._continuing_runs(job, taken, recent_runs, scene.is_gate_armed)

        least_bytes = self._thresholds.least_blamed_bytes
        continuing = largest_kept(continuing_runs, sizes, least_bytes)
        recent = largest_kept(continuing_runs + recent_runs, sizes, least_bytes)
        self._evidence.continuing[job] = continuing
        standing = scene.standing_of(job) if job else Standing()
        return Suspect(job, standing, continuing, recent, taken.bytes)

    def _continuing_runs(self, job: Job | None, taken: Run, recent_runs: list[Run], is_gate_armed: bool) -> list[Run]:
        """List a job's periods of growth that still go on, or that only a pause or a refusal has ended."""
        peaks, _ = self._history(job)
        past_peak_bytes = peaks.change_since(taken.since)
        if job and is_gate_armed:  # what the gate has admitted is known to go on only once it has refused more
            past_peak_bytes -= max(0, job.growth.gated.change_since(taken.since))
        in_the_fall = taken._replace(bytes=int(past_peak_bytes))
        ended_by_pause = self._evidence.continuing.get(job, NO_RUN)
        ended_by_refusal = job.refused_growth if job else NO_RUN
        kept_up_in_the_fall = [run for run in recent_runs if goes_on(run, in_the_fall)]
        return [in_the_fall, ended_by_pause, ended_by_refusal, *kept_up_in_the_fall]

    # The verdict.

    def _verdict(self, choice: Choice, scene: Scene) -> StopVerdict | None:
        """Decide to end a job if the cause is clear, or if there can be no more waiting."""
        cause = choice.ranking[0]
        waiting = [each for each in choice.ranking if each.job and (each.taken_bytes or each.is_found_by_pausing)]
        if not waiting:
            return None  # no job is known to need more. The daemon's own helpers can dip under a small host's floor.
        unseen = self._unseen
        if self._is_longest_pause_over(scene) and not unseen.is_being_traced and not unseen.is_out_of_time:
            return self._verdict_at_last(choice, waiting)
        if not choice.victim or unseen.may_be_found_by_chance(cause):
            return None
        if choice.is_clear:
            return StopVerdict(choice.victim, cause, "clear")
        if self._fall.leaves_no_time and self._takers and not unseen.is_being_traced:
            return StopVerdict(choice.victim, cause, "no_time")
        return None

    def _verdict_at_last(self, choice: Choice, waiting: list[Suspect]) -> StopVerdict | None:
        """End the likeliest cause. If that may not be ended, one of the paused jobs goes, since none waits for good."""
        paused = [suspect for suspect in waiting if suspect.standing.may_end]
        if not paused:
            return None
        cause = choice.ranking[0]
        if choice.victim:
            grounds: Grounds = "untried" if self._unseen.lacks_trials(cause) else "time_is_up"
            if cause.continuing.bytes >= cause.resting_bytes:
                return StopVerdict(choice.victim, cause, grounds)
            return StopVerdict(choice.victim, cause._replace(continuing=cause.recent), grounds, cause.has_only_loaded)
        victim = victim_for(paused[0], choice.ranking, self._short_bytes)
        return StopVerdict(victim, paused[0], "crowded") if victim else None

    # Memory that no figure shows. An ordinary stop has none, and unseen.py has the rest.

    def _find_late_takers(self, scene: Scene) -> None:
        """Charge a fall that no figure showed to the jobs whose figures have since caught up with it."""
        unseen_fall = self._takers.get(None)
        if not unseen_fall or scene.now - unseen_fall.until > SETTLE_S:
            return
        # From the fall's end, since a job's figure at its start may still have held a batch that was already freed.
        late = {job: job.growth.change_since(unseen_fall.until).driver for job in scene.jobs}
        if not self._unseen.is_mostly_explained_by(sum(late.values())):
            return
        for job, late_bytes in main_takers(late).items():
            if not self._may_run_on(job):
                self._takers.setdefault(job, unseen_fall._replace(bytes=late_bytes))
        still_unseen_bytes = self._unseen.without_dips.change_since(unseen_fall.since)
        if not self._unseen.is_mostly_explained_by(still_unseen_bytes):
            del self._takers[None]
            self._unseen.stop_tracing()

    def _start_inquiry(self, choice: Choice, scene: Scene) -> None:
        jobless = next(suspect for suspect in choice.ranking if not suspect.job)
        growth = largest([jobless.recent, self._takers.get(None, NO_RUN)])
        self._evidence.continuing[None] = jobless.recent
        pausable = _endable_jobs(choice) if scene.may_pause else []
        self._unseen.start_inquiry(pausable, growth, self._takers)


def _endable_jobs(choice: Choice) -> list[Job]:
    return [suspect.job for suspect in choice.ranking if suspect.job and suspect.standing.may_end]
