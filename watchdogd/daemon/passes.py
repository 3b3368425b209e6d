"""The decision loop: sense, decide, act, and rest until there is reason to look again."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from watchdogd.base import tasks
from watchdogd.base.tasks import Latch, log_errors
from watchdogd.daemon.blackbox.flight_recorder import FlightRecorder
from watchdogd.daemon.gate.gate import Gate
from watchdogd.daemon.view.devices import FILLING_S
from watchdogd.daemon.view.trend import CALM_PAUSE_S
from watchdogd.daemon.view.view import HostView

# Resting twice as long as each pass took caps the CPU near a third of a core, until the floor is near.
_REST_PER_WORK = 2.0
_SKIM_FOR_S = 3.5
Step = Callable[[float], object]


class Bell:
    """Rung by whoever has news for the next pass."""

    def __init__(self) -> None:
        self.rung = Latch()

    def ring(self) -> None:
        self.rung.set()

    def reset(self) -> bool:
        """Returns whether it had been rung."""
        if was_rung := self.rung.done():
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
        self._pause_s = self._beat_at = self._full_at = 0.0
        self._fingerprint = b""

    def start_deciding(self) -> None:
        """Make the first pass that decides, now."""
        self._is_deciding = True
        self.one(time.monotonic())

    async def run(self) -> None:
        trend = self._view.trend
        while True:
            started, self._pause_s = time.monotonic(), CALM_PAUSE_S
            log_errors(partial(self.one, started))
            finished = time.monotonic()
            rest_s = min(0.1, (finished - started) * _REST_PER_WORK, self._pause_s if trend.nears_floor(started) else 1)
            await tasks.within(max(rest_s, self._pause_s), self._bell.rung)
            if self._bell.rung.done():
                await asyncio.sleep(finished + rest_s - time.monotonic())

    def one(self, now: float) -> None:
        """One pass. While nothing at all moves, it reads only the host. A fault in one step spares the others."""
        view, gate = self._view, self._gate
        rung = self._bell.reset()
        with gate.following_sample() if gate else contextlib.nullcontext():
            view.sample(now)
        fingerprint = view.tracker.fingerprint()
        if rung or fingerprint != self._fingerprint or not self._is_still(now):
            self._full_at, self._fingerprint = now, fingerprint
            log_errors(view.refresh)
            if self._is_deciding:
                for step in self._steps.deciders:
                    log_errors(partial(step, now))
            if gate:
                log_errors(partial(gate.update, now))
        self._pause_s = 0 if view.tracker.is_behind else view.trend.pause_s(now)
        if view.devices.is_filling(now):
            self._pause_s = min(self._pause_s, FILLING_S)
        if self._is_deciding:
            log_errors(partial(self._record, now))
            if gate:
                gate.renew_lease()
        if now - self._beat_at > CALM_PAUSE_S / 2:  # from the pass itself, so that a stuck loop counts as dead
            self._beat_at = now
            self._steps.heartbeat(now)

    def _record(self, now: float) -> None:
        self._pause_s = min(self._pause_s, self._recorder.update(now))

    def _is_still(self, now: float) -> bool:
        view, since = self._view, self._full_at - CALM_PAUSE_S
        if now - self._full_at >= _SKIM_FOR_S or view.moved_at > since or view.tracker.is_behind:
            return False
        steady = abs(view.trend.fall_since(since)) < view.thresholds.noise_bytes / 8
        return steady and not view.trend.stall_share(now, 2) and not self._steps.needs_watching()
