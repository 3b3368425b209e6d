"""Decides when the host needs a stop: at each new low under its floor, or in a stall that reclaim has not cured.

The figures here are those of a DGX Spark. It has a reserve of 1 GiB and a floor of 512 MiB, and a change of less than
64 MiB is noise. `trend.level` is the host now. Its `available` is RAM that can be had at once, and its
`available_with_swap` adds what swap could give, so that this falls only when memory is taken. A job's `growth` is its
`measured` RAM over time, of which the `gated` part came from calls that the probes count.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from watchdogd.daemon.view.trend import REACTION_S, STALL_SHARE, STALL_WINDOW_S, Trend, is_over_half_of, last_stretch
from watchdogd.host.memory import swap_room
from watchdogd.host.model import Job
from watchdogd.host.series import Series

T = TypeVar("T")
_RATE_WINDOWS_S = (REACTION_S, 0.25)  # growth is fast if it is so in both: neither one late sample, nor just over
_SWAP_LAGS_S = 2.0  # pages go to swap in batches, so a shorter stretch may not show that they can
_TAKER_SHARE = 1 / 8  # of what the largest taker took. A job with less runs on, until it is judged at the next low.
_ENDING_TAKES_S = 1.0  # from a freeze that does not stop the growth to the job's end, on a host that is short

SETTLE_S = 1.0  # NVML shows a change within this time, so a shortage stays open for that long after its last fall

RECLAIM_TAKES_S = 5.0  # how long a stall is given to end after a reclaim
_RECLAIM_AGAIN_S = 6 * STALL_WINDOW_S  # a stall after this long is a new one, so reclaim is tried first again
_STALL_GOES_ON_S = 2.0  # the window that shows whether a stall has outlasted the reclaim
_WHILE_SWAPPING_SHARE = 0.8  # writing to swap stalls the writer, so it is left alone up to this share of stall


class Fall(NamedTuple):
    """The last stretch of a loss of memory."""

    since: float
    until: float
    bytes: int
    takers: dict[Job | None, int]  # who took much of it, and how much. None stands for what no job's figures show.
    is_critical: bool  # half of the floor has gone too, so that there is no room for another job to grow
    leaves_no_time: bool  # three quarters have, so that there is no time to wait
    is_stall: bool = False

    def is_new(self, now: float) -> bool:
        """Tell whether it was found in the pass that began at `now`."""
        return self.until == now


class UnseenGrowth:
    """The memory in use that no job's figures show, over time. Only its changes have a meaning.

    NVML is late both ways. What a job has just taken is unseen for a moment, and what it has just freed makes `size`
    dip. The way back up from a dip is no growth, so blame goes by `without_dips`. Pausing goes by `size`, since a dip
    may also be a real free that a runaway is using up.
    """

    def __init__(self) -> None:
        self.size = Series()
        self.without_dips = Series()

    def observe(self, now: float, trend: Trend, jobs: Sequence[Job]) -> None:
        """Take the jobs' present sizes off the memory that the host has in use."""
        unseen_bytes = -trend.level.available_with_swap - sum(job.measured_bytes for job in jobs)
        if not self.size.times:
            self.size.first = unseen_bytes
            self.without_dips.first = unseen_bytes

        # A call in flight may have taken any part of its pages, so the last size stands while that could explain it.
        at_least = unseen_bytes - sum(job.in_flight_bytes for job in jobs if trend.thresholds.unified)
        size_bytes = max(at_least, min(self.size.latest, unseen_bytes))
        self.size.record(now, size_bytes)

        # If the host has just got 2 GiB back, a dip of up to 2 GiB may be a free that NVML has yet to show.
        regained_bytes = trend.level.available_with_swap - trend.available_with_swap.lowest_since(now - SETTLE_S)
        at_most = size_bytes + regained_bytes
        self.without_dips.record(now, max(size_bytes, min(self.without_dips.latest, at_most)))


class Falls:
    """Follows the host's memory, and reports each fall once."""

    def __init__(self, trend: Trend) -> None:
        self._trend = trend
        self.unseen = UnseenGrowth()
        self._counts_from = -math.inf
        self._lowest_bytes = math.inf
        self._reclaimed_at = -math.inf

    def observe(self, now: float, jobs: Sequence[Job]) -> None:
        """Bring the unseen memory and the host's last low up to date."""
        self.unseen.observe(now, self._trend, jobs)
        # The low follows a recovery, or one deep dip would hide every later fall.
        trailing_bytes = self._trend.level.available_with_swap - self._trend.thresholds.noise_bytes
        self._lowest_bytes = max(self._lowest_bytes, trailing_bytes)

    def count_from(self, now: float) -> None:
        """Report only what is lost from now on."""
        self._counts_from = now
        self._lowest_bytes = self._trend.level.available_with_swap

    def find(self, now: float, jobs: Sequence[Job], is_gate_armed: bool) -> Fall | None:
        """Return a fall that calls for action. An armed gate deals with the growth that the probes count."""
        fall = self._to_floor(now, jobs, is_gate_armed) or self._in_stall(now, jobs)
        if fall:
            self.count_from(now)
        return fall

    def _to_floor(self, now: float, jobs: Sequence[Job], is_gate_armed: bool) -> Fall | None:
        """Report a new low if the room that is left, with any swap that the growth can use, is under the floor.

        Fast growth raises the floor by what it would take before it can be stopped.
        """
        trend = self._trend
        thresholds = trend.thresholds
        least_bytes = thresholds.noise_bytes / 2
        is_new_low = trend.level.available_with_swap <= self._lowest_bytes - least_bytes
        if trend.level.available >= thresholds.reserve_bytes or not is_new_low:
            return None
        since, fall_bytes = self._unreported_fall()
        if fall_bytes < least_bytes:
            return None  # low, but flat

        taken = self._taken(jobs, since, is_gate_armed)
        if not trend.level.available and swap_room(trend.level) > thresholds.reserve_bytes:
            taken.pop(None, None)  # MemAvailable stops at 0, so pages that go to swap there read as lost
        if not taken:
            return None  # nobody has grown, except by calls that the gate admitted

        room_bytes = self._room_bytes(now, since, sum(taken.values()))
        slower_rate, faster_rate = self._growth_rates(now, jobs, is_gate_armed)
        unpausable_bytes = sum(_unpausable_bytes(now, job) for job in jobs)
        if room_bytes - unpausable_bytes >= trend.floor_at(slower_rate):
            return None  # it can still be stopped above the floor

        # How grave it is goes by the faster rate, since a mistake here only pauses more jobs.
        is_critical = self._is_critical(room_bytes, faster_rate)
        leaves_no_time = room_bytes < thresholds.no_time_bytes
        return Fall(since, now, fall_bytes, _takers(taken, fall_bytes), is_critical, leaves_no_time)

    def _unreported_fall(self) -> tuple[float, int]:
        """Find when the host began to lose the last of its memory, and how much it has lost since.

        The last of the memory is 512 MiB on a Spark, or as much of that as has gone since the last report.
        """
        trend = self._trend
        newest_first = trend.available_with_swap.newest_first()
        unreported = itertools.takewhile(lambda point: point[0] >= self._counts_from, newest_first)
        stretch_bytes = 2 * trend.thresholds.margin_bytes  # by default, from the reserve to the floor
        since, fall_bytes = last_stretch(unreported, trend.level.available_with_swap, stretch_bytes)
        if since is None:
            return self._counts_from, trend.fall_since(self._counts_from)
        return since, fall_bytes

    def _growth_rates(self, now: float, jobs: Sequence[Job], is_gate_armed: bool) -> list[float]:
        """Measure the bytes a second that all takers have just taken, over two windows. The slower comes first."""
        rates = []
        for window_s in _RATE_WINDOWS_S:
            taken = self._taken(jobs, now - window_s, is_gate_armed)
            rates.append(sum(taken.values()) / window_s)
        return sorted(rates)

    def _is_critical(self, room_bytes: int, bytes_per_s: float) -> bool:
        """Tell whether the room is under the floor, and will be under half of it before this growth can be frozen."""
        thresholds = self._trend.thresholds
        reaction_bytes = self._trend.floor_at(bytes_per_s) - thresholds.floor_bytes
        return room_bytes < thresholds.floor_bytes and room_bytes - reaction_bytes < thresholds.critical_bytes

    def _room_bytes(self, now: float, since: float, taken_bytes: int) -> int:
        """Work out what is left for the growth since a time: available RAM, and swap if that growth can use it."""
        trend = self._trend
        room_bytes = trend.room_for_growth(since, taken_bytes)
        lately = now - _SWAP_LAGS_S
        if trend.fall_since(lately) > 0:
            room_bytes = max(room_bytes, trend.room_for_growth(lately, trend.fall_since(lately)))
        return room_bytes

    def _taken(self, jobs: Sequence[Job], since: float, without_gated: bool) -> dict[Job | None, int]:
        """Find who has grown since then. `without_gated` leaves out what the gate has admitted."""
        taken: dict[Job | None, int] = {None: int(self.unseen.size.change_since(since))}
        for job in jobs:
            grown = job.growth.change_since(since)
            if without_gated:
                taken[job] = grown.measured - grown.gated
            elif job.in_flight_bytes and self._trend.thresholds.unified:
                taken[job] = grown.measured + min(job.in_flight_bytes, self._trend.fall_since(since))
            else:
                taken[job] = grown.measured
        return {taker: size for taker, size in taken.items() if size > 0}

    def claim_reclaim(self, now: float) -> bool:
        """Tell whether a stall calls for a reclaim, which is then taken to have begun."""
        is_due = self._trend.stalled(now) and now - self._reclaimed_at > _RECLAIM_AGAIN_S
        if is_due:
            self._reclaimed_at = now
        return is_due

    def _in_stall(self, now: float, jobs: Sequence[Job]) -> Fall | None:
        """Report a stall that has outlasted the reclaim, with whoever has grown since it began."""
        trend = self._trend
        thresholds = trend.thresholds
        has_waited = now - max(self._reclaimed_at, self._counts_from) >= RECLAIM_TAKES_S
        if not has_waited or not trend.stalled(now) or trend.stall_share(now, _STALL_GOES_ON_S) <= STALL_SHARE:
            return None
        since = now - STALL_WINDOW_S - RECLAIM_TAKES_S
        fall_bytes = trend.fall_since(since)

        # Writing to swap ends with the load, or once the swap is full.
        taken_bytes = sum(self._taken(jobs, since, without_gated=True).values())
        swap_bytes = trend.room_for_growth(since, taken_bytes) - trend.level.available
        is_swapping = trend.level.available < thresholds.warn_bytes and swap_bytes > thresholds.reserve_bytes
        if is_swapping and trend.stall_share(now, STALL_WINDOW_S) < _WHILE_SWAPPING_SHARE:
            return None
        taken = {
            job: size
            for job, size in self._taken(jobs, since, without_gated=False).items()
            if size >= thresholds.noise_bytes
        }
        return Fall(
            since, now, fall_bytes, _takers(taken, fall_bytes), is_critical=True, leaves_no_time=True, is_stall=True
        )


def _unpausable_bytes(now: float, job: Job) -> int:
    """Estimate how much more managed memory a queued GPU kernel may fill before its job can be ended."""
    driver_growth_bytes = job.growth.change_since(now - _ENDING_TAKES_S).driver  # which has contexts in it too
    filled_bytes = min(job.touched_managed_bytes, driver_growth_bytes)
    return max(0, min(filled_bytes, job.unmeasured_managed_bytes))


def main_takers(taken: Mapping[T, int]) -> dict[T, int]:
    """Keep those that took much, beside the one that took most."""
    least_bytes = _TAKER_SHARE * max(taken.values(), default=0)
    return {taker: size for taker, size in taken.items() if size >= least_bytes}


def _takers(taken: dict[Job | None, int], fall_bytes: int) -> dict[Job | None, int]:
    """Name a fall's takers. A reading of the host jitters, so what no figure shows must be most of the fall."""
    takers = main_takers(taken)
    if not is_over_half_of(taken.get(None, 0), fall_bytes):
        takers.pop(None, None)
    return takers
