"""Runs leak watches as children, and adds what they find to an incident."""

from functools import partial

import msgspec

from watchdogd.base import tasks
from watchdogd.base.children import ChildFailed
from watchdogd.base.errors import WatchdogError
from watchdogd.base.tasks import Latch
from watchdogd.base.units import MIB
from watchdogd.base.workers import in_thread
from watchdogd.daemon.incidents.open_incidents import Incidents, OpenIncident
from watchdogd.daemon.leaks import launch
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.incidents import Artefact, Incident
from watchdogd.evidence.leaks import LEAKS, SHORTEST_S, Watch
from watchdogd.host.actions.scope import Scope
from watchdogd.host.model import Process

_WATCH_BYTES = {"libbpf": 48 * MIB, "bcc": 256 * MIB}
_WARNINGS_AT_ONCE = 2
_UNHARMED = "Nothing has been stopped."


class Watches:
    def __init__(self, mode: Mode, view: HostView, scope: Scope, incidents: Incidents, loader: str) -> None:
        self._mode, self._view, self._scope, self._incidents = mode, view, scope, incidents
        self._warnings: dict[Latch, Incident] = {}  # that have a watch, by what makes their alert due
        self._unfiled: list[OpenIncident] = []  # warnings whose alert waits for their dump
        self._loader = loader
        incidents.on_open = self._make_way

    async def run(self, record: Incident, seconds: float) -> Watch:
        """Of the record's process. Raises ChildFailed."""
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
            incident.record.line = leak.line
            incident.record.details["leak_bytes_per_s"] = leak.growth_bytes_per_s
        self._incidents.save(incident, {LEAKS: msgspec.json.encode(watch)})

    def conclude_warning(self, incident: OpenIncident, grower: Process, seconds_left: float) -> None:
        """Where the job happens to be says little, so the alert waits for a watch, if there is time for one."""
        config = self._mode.config
        self._unfiled = [warning for warning in (*self._unfiled, incident) if not warning.filed.done()]
        seconds = min(config.warn_watch_s, seconds_left / 3)
        allowed = config.dump and grower.gpu and self._scope.contains(grower.pid)
        if not allowed or seconds < SHORTEST_S or len(self._warnings) >= _WARNINGS_AT_ONCE:
            return self._incidents.conclude(incident, _UNHARMED)
        due = Latch()
        self._warnings[due] = incident.record

        async def watch() -> None:
            try:
                await incident.filed  # a dump holds the job still, which would read as no growth
                self.add(incident, await self.run(incident.record, seconds))
            except ChildFailed as error:
                incident.record.artefacts.append(Artefact(LEAKS, "missing", 0, str(error)))
                self._incidents.save(incident)
            finally:
                del self._warnings[due]
                due.set()

        async def conclude() -> None:
            await tasks.within(seconds_left / 2, due)
            self._incidents.conclude(incident, incident.record.action or _UNHARMED)

        tasks.spawn(watch())
        tasks.spawn(conclude())
        return None

    def _make_way(self, later: Incident) -> None:
        """A warning goes out before the news that its job was refused or stopped, or else points to it."""

        def is_overtaken(warning: Incident) -> bool:
            return later.kind != "snapshot" and later.process.get("job") == warning.process.get("job")

        for incident in self._unfiled:
            if not incident.filed.done() and is_overtaken(incident.record):
                incident.record.action = f"Incident {later.id} tells what followed."
                self._incidents.save(incident)
        for due, warning in list(self._warnings.items()):
            if is_overtaken(warning):
                due.set()  # its watch goes on

    def give_up_all(self) -> None:
        """So that a daemon that is stopping still sends those alerts."""
        for due in list(self._warnings):
            due.set()
