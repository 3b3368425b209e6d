"""Runs leak watches as children, and adds what they find to an incident."""

from functools import partial

import msgspec

from watchdogd.base import tasks
from watchdogd.base.children import ChildFailed
from watchdogd.base.errors import WatchdogError
from watchdogd.base.tasks import Latch
from watchdogd.base.units import MIB
from watchdogd.base.workers import in_thread
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.leaks import launch
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.facts import Result
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.leaks import LEAKS, SHORTEST_S, Watch
from watchdogd.host.model import Process

_WATCH_BYTES = {"libbpf": 48 * MIB, "bcc": 256 * MIB}  # the room that a watch needs, by its loader
_WATCHES_AT_ONCE = 2  # for warnings. Each is a process, on a host that is running short.
# Of the time that a growing job has left, so that its warning still arrives in time to be of use.
_WATCH_SHARE = 1 / 3
_ALERT_DELAY_SHARE = 1 / 2


class Watches:
    """Finds the line that leaks, for a warning or for the `leaks` command."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents, loader: str) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._loader = loader
        self._running = 0  # watches for warnings
        self._unsent: list[OpenIncident] = []  # the warnings that wait for their watch

    async def run(self, record: Incident, seconds: float) -> Watch:
        """Watch the record's process for leaks. Raise ChildFailed if that cannot be done."""
        if not self._view.can_spare(_WATCH_BYTES[self._loader], record.kind):
            raise ChildFailed("the host has too little memory for a watch")
        notebook = record.process.get("notebook") or ""
        watch = partial(launch.watch, record.pid or 0, seconds, self._loader, record.uid, notebook)
        try:
            return await in_thread("watch", watch)
        except WatchdogError as error:
            raise ChildFailed(str(error)) from None

    def add(self, incident: OpenIncident, watch: Watch) -> None:
        """Store a watch with an incident, and name the line that leaks, if there is one."""
        if leak := watch.leak:
            incident.found_leak(leak.line, leak.growth_bytes_per_s)
        self._incidents.save(incident, {LEAKS: msgspec.json.encode(watch)})

    def conclude_warning(self, incident: OpenIncident, grower: Process, seconds_left: float) -> None:
        """Watch a growing job if there is time for that, and then pass its warning to `Incidents.conclude`.

        The line at which the job happens to be says little about what leaks, so the alert is worth the wait.
        """
        config = self._mode.config
        self._incidents.watch_for_sequel(incident)
        seconds = min(config.warn_watch_s, seconds_left * _WATCH_SHARE)
        allowed = config.dump and grower.gpu and self._view.scope.contains(grower.pid)
        if not allowed or seconds < SHORTEST_S or self._running >= _WATCHES_AT_ONCE:
            self._incidents.conclude(incident, Result.NOTHING_STOPPED)
            return
        self._unsent.append(incident)
        watched = Latch()
        tasks.spawn(self._watch(incident, seconds, watched))
        tasks.spawn(self._send_when_due(incident, watched, seconds_left * _ALERT_DELAY_SHARE))

    async def _watch(self, warning: OpenIncident, seconds: float, watched: Latch) -> None:
        self._running += 1
        try:
            await warning.filed  # a dump holds the job still, which would read as no growth
            watch = await self.run(warning.record, seconds)
            self.add(warning, watch)
        except ChildFailed as error:
            warning.note_missing(LEAKS, str(error))
            self._incidents.save(warning)
        finally:
            self._running -= 1
            watched.set()

    async def _send_when_due(self, warning: OpenIncident, watched: Latch, longest_s: float) -> None:
        """Send a warning after its watch, or before the job's next incident. A late watch is still stored."""
        await tasks.within(longest_s, watched, warning.superseded)
        if warning in self._unsent:
            self._send(warning)

    def _send(self, warning: OpenIncident) -> None:
        self._unsent.remove(warning)
        self._incidents.conclude(warning, warning.outcome or Result.NOTHING_STOPPED)

    def give_up_all(self) -> None:
        """Send the warnings that wait for a watch, now: the daemon is stopping, and its loop may not turn again."""
        for warning in list(self._unsent):
            self._send(warning)
