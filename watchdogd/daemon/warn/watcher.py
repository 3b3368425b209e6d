"""Starts the leak watches that nobody asked for, and holds a warning back until its watch has named the line."""

import time
from functools import partial

from watchdogd.base import proc, tasks
from watchdogd.base.children import ChildFailed
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.known_leaks import Search
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.leaks.running import RunningWatch
from watchdogd.daemon.leaks.watches import Watches
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.forecast import Forecast
from watchdogd.daemon.view.reports import age_s, identity_of
from watchdogd.daemon.view.view import HostView
from watchdogd.daemon.warn.rules import LONGEST_WATCH_S, Past, has_time_for_a_watch, is_loading
from watchdogd.evidence.facts import Result
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.leaks import Watch
from watchdogd.host.actions import file_cache
from watchdogd.host.model import Process

# Each watch is a process, on a host that may be running short. Quiet ones leave places for those of warnings.
_QUIET_AT_ONCE = 2
_MOST_AT_ONCE = 4
_FRESH_S = 10.0  # an older finding may be of some earlier growth
_FILES_WITHIN_S = 2.0
_LOOK_EVERY_S = 0.1
# Of the time that a growing job has left, so that its warning still arrives in time to be of use.
_WATCH_SHARE = 1 / 3
_ALERT_DELAY_SHARE = 1 / 2
_RESULT_WITHIN_S = 3.0  # from telling a watch to end, on a busy host


class Watcher:
    """A watch makes no alert and no incident. What it finds goes to incidents/known_leaks.py."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents, watches: Watches) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._leaks = incidents.leaks
        self._watches = watches
        self._running = 0
        self._unsent: list[OpenIncident] = []  # the warnings that wait for their watch

    def watch_quietly(self, grower: Process, forecast: Forecast, past: Past) -> None:
        if self._running < _QUIET_AT_ONCE and self._may_watch(grower, forecast):
            tasks.spawn(self._search(grower, forecast, past))

    def watch_for_warning(self, grower: Process, forecast: Forecast, past: Past) -> None:
        """Watch a job that is about to be warned about, unless its leak has only just been found."""
        leak = self._leaks.leak_of(grower)
        if leak and time.monotonic() - leak.found_at < _FRESH_S:
            return
        if self._running < _MOST_AT_ONCE and self._may_watch(grower, forecast):
            tasks.spawn(self._search(grower, forecast, past))

    def _may_watch(self, grower: Process, forecast: Forecast) -> bool:
        config = self._mode.config
        if not config.dump or not config.warn_watch_s or not has_time_for_a_watch(forecast):
            return False
        if not grower.job or not grower.job.holds_gpu or self._leaks.search_of(grower):
            return False
        return self._view.scope.contains(grower.pid)

    async def _search(self, grower: Process, forecast: Forecast, past: Past) -> None:
        search = Search(grower, proc.owner(grower.pid), time.monotonic() + forecast.seconds_left * _WATCH_SHARE)
        self._running += 1
        try:
            with self._leaks.searching(search):
                if await self._is_loading(grower):
                    past.record_loading(time.monotonic())
                    return
                try:
                    search.watch = await self._watch(search)
                except ChildFailed as error:
                    search.failure = str(error)
                finally:
                    past.record_watch(time.monotonic())
        finally:
            self._running -= 1

    async def _is_loading(self, process: Process) -> bool:
        read = partial(file_cache.large_files, process.pid, self._view.thresholds.noise_bytes)
        files = await self._view.read_processes(_FILES_WITHIN_S, read)
        if files is None:
            return True  # it is busy mapping or faulting, so ask again later
        return is_loading(age_s(process), [file.path for file in files])

    async def _watch(self, search: Search) -> Watch:
        """Run a watch until it has seen enough, or what it has seen is needed. Raises ChildFailed."""
        process = search.process
        subject = Incident(id="", kind="warning", pid=process.pid, uid=search.uid, time=0, summary="")
        subject.process = dict(identity_of(process))
        running = self._watches.prepare(subject, LONGEST_WATCH_S)
        tasks.spawn(self._finish_when_needed(search, running))
        return await running.result()

    async def _finish_when_needed(self, search: Search, running: RunningWatch) -> None:
        while not await tasks.within(_LOOK_EVERY_S, search.over):
            has_leak = running.so_far is not None and running.so_far.leak is not None
            is_wanted = has_leak and time.monotonic() >= search.wanted_at
            if search.has_hit_wall or is_wanted:
                running.finish()

    def conclude_warning(self, warning: OpenIncident, past: Past) -> None:
        """Send a warning after its watch, or before the job's next incident. A late watch is still stored.

        The line at which the job happens to be says little about what leaks, so the alert is worth the wait.
        """
        warning.watch_for_sequel()
        self._unsent.append(warning)
        tasks.spawn(self._send_when_due(warning, past))

    async def _send_when_due(self, warning: OpenIncident, past: Past) -> None:
        opened_at = time.monotonic()

        async def wait(longest_s: float, share: float) -> None:
            """Wait for at most a share of the job's time. A young trend can be far off, so ask the latest forecast."""
            give_up_at = time.monotonic() + longest_s
            while time.monotonic() < min(give_up_at, opened_at + share * (past.wall_at - opened_at)):
                if await tasks.within(_LOOK_EVERY_S, warning.searched, warning.superseded):
                    return

        await wait(self._mode.config.warn_watch_s, _WATCH_SHARE)
        if warning.process and (search := self._leaks.search_of(warning.process)):
            search.wanted_at = time.monotonic()
        await wait(_RESULT_WITHIN_S, _ALERT_DELAY_SHARE)
        if warning in self._unsent:
            self._send(warning)

    def _send(self, warning: OpenIncident) -> None:
        self._unsent.remove(warning)
        self._incidents.conclude(warning, warning.outcome or Result.NOTHING_STOPPED)

    def give_up_all(self) -> None:
        """Send the warnings that wait for a watch, now: the daemon is stopping, and its loop may not turn again."""
        for warning in list(self._unsent):
            self._send(warning)
