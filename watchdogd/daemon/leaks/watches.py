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

_WATCH_BYTES = {"libbpf": 48 * MIB, "bcc": 256 * MIB}
_WARNINGS_AT_ONCE = 2


class Watches:
    def __init__(self, mode: Mode, view: HostView, incidents: Incidents, loader: str) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._loader = loader
        self._watching: set[Latch] = set()  # for each warning that has a watch, what makes its alert due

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
        if leak := watch.leak:
            incident.found_leak(leak.line, leak.growth_bytes_per_s)
        self._incidents.save(incident, {LEAKS: msgspec.json.encode(watch)})

    def conclude_warning(self, incident: OpenIncident, grower: Process, seconds_left: float) -> None:
        """Where the job happens to be says little, so the alert waits for a watch, if there is time for one."""
        config = self._mode.config
        self._incidents.watch_for_sequel(incident)
        seconds = min(config.warn_watch_s, seconds_left / 3)
        allowed = config.dump and grower.gpu and self._view.scope.contains(grower.pid)
        if not allowed or seconds < SHORTEST_S or len(self._watching) >= _WARNINGS_AT_ONCE:
            self._incidents.conclude(incident, Result.NOTHING_STOPPED)
            return
        due = Latch()
        self._watching.add(due)

        async def watch() -> None:
            try:
                await incident.filed  # a dump holds the job still, which would read as no growth
                self.add(incident, await self.run(incident.record, seconds))
            except ChildFailed as error:
                incident.note_missing(LEAKS, str(error))
                self._incidents.save(incident)
            finally:
                self._watching.remove(due)
                due.set()

        async def conclude() -> None:
            await tasks.within(seconds_left / 2, due, incident.superseded)  # the watch goes on
            self._incidents.conclude(incident, incident.outcome or Result.NOTHING_STOPPED)

        tasks.spawn(watch())
        tasks.spawn(conclude())

    def give_up_all(self) -> None:
        """Send the warnings that wait for a watch, since the daemon is stopping."""
        for due in self._watching:
            due.set()
