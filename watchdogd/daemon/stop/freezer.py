"""Keeps processes still. The tracer does the freezing, and lets go unless the order is repeated."""

from collections.abc import Iterable

from watchdogd.base import proc
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.daemon.tracer.messages import LEASE_S, Freeze
from watchdogd.host.model import Process

_STILL_STATES = "tTZX"  # in /proc/PID/stat: traced, stopped, zombie and dead
_FREE_STATES = "RS"  # running, and in a sleep that a freeze would have ended
_REPEAT_EVERY_S = LEASE_S / 10


class Freezer:
    """Tells the tracer which processes to keep frozen."""

    def __init__(self, tracer: TracerLink) -> None:
        self._tracer = tracer
        self._frozen: set[Process] = set()
        self._sent_at = 0.0
        self._added_at = 0.0
        self._is_still = True

    def keep(self, now: float, processes: Iterable[Process]) -> None:
        """Freeze these processes, and thaw all others. Call it on every pass for as long as any is frozen."""
        wanted = set(processes)
        for process in self._frozen - wanted:
            process.release(now)
        for process in wanted - self._frozen:
            process.restrain()
            self._added_at = now
            self._is_still = False
        is_repeat_due = wanted and now - self._sent_at >= _REPEAT_EVERY_S
        if wanted != self._frozen or is_repeat_due:
            self._frozen = wanted
            self._sent_at = now
            self._tracer.send(Freeze([process.stat.identity for process in wanted]))

    def has_taken_hold(self, now: float, within_s: float) -> bool:
        """Tell whether every frozen thread has been seen stopped, or has had that long to stop."""
        if now - self._added_at > within_s:
            return True
        if not self._is_still:
            self._is_still = all(map(_is_still, self._frozen))
        return self._is_still


def runs_on(process: Process) -> bool:
    """Tell whether a thread is free to run. One in uninterruptible sleep is not: it stops as it leaves the kernel."""
    return any(state in _FREE_STATES for state in _thread_states(process))


def _is_still(process: Process) -> bool:
    return all(state in _STILL_STATES for state in _thread_states(process))


def _thread_states(process: Process) -> list[str]:
    return [thread.state for thread in map(proc.stat, proc.threads(process.pid)) if thread]
