"""The decision loop: sense, decide, act, and rest until there is reason to look again."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from watchdogd.base import tasks
from watchdogd.base.tasks import Latch, log_errors
from watchdogd.daemon.blackbox.flight_recorder import FlightRecorder
from watchdogd.daemon.gate.gate import Gate
from watchdogd.daemon.view.devices import FILLING_S
from watchdogd.daemon.view.trend import CALM_SLEEP_S
from watchdogd.daemon.view.view import HostView

# Resting twice as long as each pass took caps the CPU near a third of a core, until the floor is near.
_REST_PER_WORK = 2.0
_LONGEST_REST_S = 0.1
# While nothing moves, a pass reads only the host. A full one is still made this often.
_FULL_PASS_EVERY_S = 3.5
_STILL_SHARE_OF_NOISE = 1 / 8  # a smaller change in available memory is no movement
_STALL_WINDOW_S = 2.0
_HEARTBEAT_EVERY_S = CALM_SLEEP_S / 2  # so that even the slowest passes each give one

Step = Callable[[float], object]


class Bell:
    """Rung by whoever has news for the next pass."""

    def __init__(self) -> None:
        self.rung = Latch()

    def ring(self) -> None:
        self.rung.set()

    def reset(self) -> bool:
        """Get ready for the next ring, and return whether there has been one."""
        was_rung = self.rung.done()
        if was_rung:
            self.rung = Latch()
        return was_rung


class Steps(NamedTuple):
    """What a pass does once it has sensed the host."""

    deciders: Sequence[Step]  # in order, whenever something has moved
    heartbeat: Step  # regularly, even before the daemon is ready
    needs_watching: Callable[[], bool]  # whether something is awaited that no figure of the host would announce


class Passes:
    """Runs the passes. Until `start_deciding` they only sense, and keep the gate's figures true."""

    def __init__(self, view: HostView, bell: Bell, gate: Gate | None, recorder: FlightRecorder, steps: Steps) -> None:
        self._view = view
        self._bell = bell
        self._gate = gate
        self._recorder = recorder
        self._steps = steps
        self._is_deciding = False
        self._sleep_s = 0.0  # until the next pass, unless the bell rings
        self._heartbeat_at = 0.0
        self._full_pass_at = 0.0
        self._fingerprint = b""

    def start_deciding(self) -> None:
        """Make the first pass that decides, now."""
        self._is_deciding = True
        self._make_pass(time.monotonic())

    async def run(self) -> None:
        """Make passes for ever. The bell cuts the sleep after a pass short, but not the rest that caps the CPU."""
        while True:
            started = time.monotonic()
            self._sleep_s = CALM_SLEEP_S  # in case the pass fails
            log_errors(partial(self._make_pass, started))
            finished = time.monotonic()
            earned_rest_s = (finished - started) * _REST_PER_WORK
            rest_s = min(earned_rest_s, _LONGEST_REST_S, self._view.trend.longest_wait_s(started))
            await tasks.within(max(rest_s, self._sleep_s), self._bell.rung)
            if self._bell.rung.done():
                await asyncio.sleep(finished + rest_s - time.monotonic())

    def _make_pass(self, now: float) -> None:
        """Sample the host, and unless nothing at all has moved, read the jobs and decide."""
        view = self._view
        was_rung = self._bell.reset()
        self._sample(now)
        fingerprint = view.tracker.fingerprint()
        if was_rung or fingerprint != self._fingerprint or not self._is_still(now):
            self._full_pass_at = now
            self._fingerprint = fingerprint
            self._refresh_and_decide(now)

        self._sleep_s = 0 if view.tracker.is_behind else view.trend.sleep_s(now)
        if view.devices.is_filling(now):
            self._sleep_s = min(self._sleep_s, FILLING_S)
        if self._is_deciding:
            log_errors(partial(self._record, now))
            if self._gate:
                self._gate.renew_lease()
        # The heartbeat comes from the pass itself, so that a stuck loop counts as dead.
        if now - self._heartbeat_at > _HEARTBEAT_EVERY_S:
            self._heartbeat_at = now
            self._steps.heartbeat(now)

    def _sample(self, now: float) -> None:
        if self._gate:
            with self._gate.following_sample():
                self._view.sample(now)
        else:
            self._view.sample(now)

    def _refresh_and_decide(self, now: float) -> None:
        """Run each step of a full pass. A fault in one does not keep the others from running."""
        log_errors(self._view.refresh)
        if self._is_deciding:
            for step in self._steps.deciders:
                log_errors(partial(step, now))
        if self._gate:
            log_errors(partial(self._gate.update, now))

    def _record(self, now: float) -> None:
        wanted_in_s = self._recorder.update(now)
        self._sleep_s = min(self._sleep_s, wanted_in_s)

    def _is_still(self, now: float) -> bool:
        """Tell whether nothing has moved since a little before the last full pass, so that none is needed."""
        view = self._view
        since = self._full_pass_at - CALM_SLEEP_S
        if now - self._full_pass_at >= _FULL_PASS_EVERY_S or view.moved_at > since or view.tracker.is_behind:
            return False
        if abs(view.trend.fall_since(since)) >= view.thresholds.noise_bytes * _STILL_SHARE_OF_NOISE:
            return False
        return not view.trend.stall_share(now, _STALL_WINDOW_S) and not self._steps.needs_watching()
